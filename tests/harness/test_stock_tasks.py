"""`record=True`, held against `--model hf`."""

import gzip
import json
import math
import shutil
from pathlib import Path

import lm_eval
import numpy as np
import plain
import pytest
import tiny
import torch
from driving import command, two_ranks
from forks import run_forked
from made_runs import Report
from places import TESTS
from reference_data import reference_file
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, load_answers, load_runs, scorer
from lm_eval_uspace.analysis.columns import ALL_STATUSES
from lm_eval_uspace.cli import main
from lm_eval_uspace.model.lens.basis import Basis
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.stored_scores import stored_scores

pytestmark = pytest.mark.slow

METRIC = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
FIRST_WORD = [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]
SAY = {
    "generation_kwargs": {"until": [" 7", "B"], "max_gen_toks": 12, "do_sample": False},
    "metric_list": [METRIC],
    "filter_list": [
        {"name": "whole", "filter": FIRST_WORD[1:]},
        {"name": "word", "filter": FIRST_WORD},
    ],
}
PICK = {
    "output_type": "multiple_choice",
    "doc_to_choice": ["no", "yes", "so so"],
    "doc_to_target": "n",
}
SAMPLED = ["--gen_kwargs", "do_sample=True,temperature=1.0"]


class Bench:
    """Task files and data in a folder, and lm_eval on them."""

    def __init__(self, folder):
        self.folder = folder
        self.runs = folder / "runs"
        self.write_rows()
        Basis(torch.eye(32, 4), {}).save(folder / "lens.safetensors")

    def write_rows(self, word="Is"):
        rows = [{"q": f"{word} {n * 7} odd?", "a": "Paris", "n": n % 3} for n in range(90)]
        (self.folder / f"{word}.json").write_text("\n".join(map(json.dumps, rows)))
        self.data = str(self.folder / f"{word}.json")

    def task(self, name, **config):
        files = {
            "data_files": {"test": self.data, "train": self.data},
            "cache_dir": str(self.folder),
        }
        common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        common |= {"training_split": "train", "doc_to_text": "Q: {{q}}\nA:", "doc_to_target": "a"}
        (self.folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **config}))
        return name

    def words(self, model, tasks, *flags, args="", kind="uspace-hf"):
        base_args = f"pretrained={model}"
        if kind != "hf":
            base_args += f",record=True,run_dir={self.runs},lens={self.folder}/lens.safetensors"
        args = f"{base_args},{args}".rstrip(",")
        common = ["--include_path", self.folder, "--log_samples", "--device", "cpu"]
        words = ["--model", kind, "--model_args", args, "--tasks", tasks, *common, *flags]
        return [str(word) for word in words]

    def __call__(self, *words, limit=12, **options):
        return command(*self.words(*words, **options), limit=limit)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def logged(results):
    keys = ("doc_id", "filter", "arguments", "resps", "filtered_resps", "exact_match", "acc")
    return sorted(json.dumps([sample.get(key) for key in keys]) for sample in results["samples"])


def assert_as_hf(recorded, under_hf):
    assert logged(recorded) == logged(under_hf)
    assert under_hf["samples"]
    for name, metrics in under_hf["results"].items():
        assert metrics.items() <= recorded["results"][name].items()


def forbid_weights(monkeypatch):
    monkeypatch.setattr(Recorder, "loaded", property(lambda _: pytest.fail("loaded the weights")))


@pytest.mark.parametrize(
    ("flags", "args"),
    [
        (["--num_fewshot", "2"], ""),
        (["--num_fewshot", "3"], "max_length=50"),
        (
            ["--apply_chat_template", "--system_instruction", "Hm.", "--num_fewshot", "1"],
            "enable_thinking=False",
        ),
        (["--samples", '{"say": [3, 9, 40], "pick": [5, 6]}'], "add_bos_token=False"),
    ],
)
def test_the_task_stays_the_task(bench, random_thinker, flags, args):
    # Stop strings that a random model meets, also as its very first token.
    until = {"until": ["e", "<unused1", " un", "\n"], "max_gen_toks": 5}
    tasks = (
        f"{bench.task('say', **SAY | {'generation_kwargs': until})},{bench.task('pick', **PICK)}"
    )
    options = {"args": args, "limit": None if "--samples" in flags else 25}
    under_hf = bench(random_thinker, tasks, *flags, kind="hf", **options)
    assert_as_hf(bench(random_thinker, tasks, *flags, **options), under_hf)
    (run,) = [run for run in load_runs(bench.runs) if not run.settings.is_option_ranking_run]
    traces = {trace.item_id: trace for trace in run.traces()}
    assert traces.keys() == {str(s["doc_id"]) for s in under_hf["samples"] if "exact_match" in s}
    if flags[0] == "--num_fewshot":
        assert {t.finish for t in traces.values()} == {"stop", "length"}
    for trace in traces.values():
        plain.assert_trace_matches(trace, tiny.random_model(), run.block, run.basis)


def test_a_users_score_reaches_a_recorded_task(bench, random_thinker):
    @scorer(needs=("topk",))
    def from_top(trace):
        return trace.topk_logprobs.mean()

    tasks = f"{bench.task('say', **SAY)},{bench.task('pick', **PICK)}"
    results = bench(random_thinker, tasks)["results"]
    assert "auroc,from_top" in results["say"]
    assert "auroc,from_top" not in results["pick"]
    answers = load_answers(bench.runs).query("task == 'say'")
    assert answers["from_top"].count() == 12
    np.testing.assert_allclose(answers["from_top"], answers["deepconf"], atol=1e-4)


@pytest.mark.parametrize("task", ["gsm8k", "hendrycks_math500"])
def test_stock_maths_gives_what_hf_gives(task, bench, random_thinker, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(reference_file("stock"), tmp_path / "stock"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", str(tmp_path / "cache"))
    folder = Path(lm_eval.__file__).parent / "tasks" / task.removesuffix("500")
    flags = ["--include_path", folder, "--gen_kwargs", "max_gen_toks=8"]
    under_hf, recorded = (
        bench(random_thinker, task, *flags, kind=k, limit=3) for k in ("hf", "uspace-hf")
    )
    assert_as_hf(recorded, under_hf)
    assert "auroc,mean_nll" in recorded["results"][task]


def test_thinking_is_hidden_and_results_report_and_scikit_learn_agree(
    bench, thinker, caplog, monkeypatch
):
    flags = [
        bench.task("say", **SAY),
        "--apply_chat_template",
        *SAMPLED,
        "--use_cache",
        bench.folder / "db",
    ]
    chosen = ["--metadata", '{"grading": "exact_match,word"}']
    results = bench(thinker, *flags, *chosen, limit=None)
    assert "budget of only 12 tokens" in caplog.text
    assert "right by exact_match,word" in caplog.text
    (run,) = load_runs(bench.runs)
    table = results["results"]["say"]
    assert not any(
        word in str(s["resps"]) for s in results["samples"] for word in [*tiny.THOUGHTS, " 7"]
    )

    report = Report(bench.folder / "out", bench.runs)
    rows = report.rows("items")
    scored = report.rows("items", status="scored")
    assert table["truncated,answers"] == len(report.rows("items", status="truncated")) / 90 > 0
    judged = [row for row in rows if row["task_correct"]]
    for metric, metric_rows, column in (
        ("auroc", scored, "correct"),
        ("auroc_all", judged, "task_correct"),
    ):
        expected = roc_auc_score(
            [r[column] == "0" for r in metric_rows], [float(r["mean_nll"]) for r in metric_rows]
        )
        assert table[f"{metric},mean_nll"] == pytest.approx(expected)
        assert report.number("metrics", score="mean_nll", metric=metric) == pytest.approx(expected)
    assert report.number("metrics", metric="acc_all") == pytest.approx(table["exact_match,word"])
    assert Report(bench.folder / "again", report.out / "items.csv").rows("averages") == report.rows(
        "averages"
    )
    other = Report(bench.folder / "out", bench.runs, "--grading", "exact_match,whole")
    assert other.number("metrics", metric="acc_all") == pytest.approx(table["exact_match,whole"])
    assert table["exact_match,whole"] != table["exact_match,word"]
    with pytest.raises(UspaceError, match='choose from "exact_match,whole"'):
        Report(bench.folder / "out", bench.runs, "--grading", "careful")

    assert (
        main(
            ["score", str(bench.runs), "--add", "p_true,tokur,feature_gaps", "--tokur_passes", "2"]
        )
        == 0
    )
    for added in stored_scores(run.cells()[0]):
        assert any(None not in record["values"].values() for record in added.records().values())
    forbid_weights(monkeypatch)
    assert bench(thinker, *flags, *chosen, limit=None)["results"]["say"] == pytest.approx(
        table, nan_ok=True
    )


def test_a_stop_string_does_not_fire_within_thinking(bench, thinker):
    settings = {"until": ["hmm"], "max_gen_toks": 30}
    bench(
        thinker,
        bench.task("say", **SAY | {"generation_kwargs": settings}),
        "--apply_chat_template",
        *SAMPLED,
    )
    assert any("hmm" in t.text and t.answer for t in load_runs(bench.runs)[0].traces())


@pytest.mark.parametrize(
    ("config", "flags", "args", "thinks"),
    [
        ({}, [], "", False),
        ({}, [], "think_end_token=</think>", True),
        ({}, ["--apply_chat_template"], "", True),
        ({}, ["--apply_chat_template"], "thinking=False", False),
        ({"gen_prefix": "It is"}, ["--apply_chat_template"], "", False),
    ],
)
def test_whether_it_thinks_follows_the_tasks_real_prompt(
    bench, thinker, config, flags, args, thinks
):
    bench(thinker, bench.task("say", **SAY, **config), *flags, args=args, limit=1)
    assert next(load_runs(bench.runs)[0].traces()).thinking == thinks


def test_a_task_that_ends_at_its_budget_is_not_emptied(bench, random_thinker):
    task = bench.task("say", **SAY | {"generation_kwargs": {"until": [], "max_gen_toks": 2}})
    first = bench(random_thinker, task, kind="hf", limit=40)["samples"]
    answers = [sample["resps"][0][0] for sample in first]
    common = max(set(answers), key=answers.count)
    bench.task(
        "say",
        **SAY | {"generation_kwargs": {"until": [], "max_gen_toks": 2}},
        doc_to_target="{{" + json.dumps(common) + "}}",
    )
    table = bench(random_thinker, task, limit=40)["results"]["say"]
    report = Report(bench.folder / "out", bench.runs)
    assert table["truncated,answers"] == 1
    assert math.isnan(table["auroc,msp"])
    actual = report.number("averages", items="with_truncated", score="msp", metric="auroc")
    assert actual == pytest.approx(table["auroc_all,msp"])
    assert "as the task grades them, the accuracy" in report.text


def test_multiple_choice_resumes_and_its_logs_give_the_same_report(
    bench, random_thinker, monkeypatch, tmp_path
):
    metrics = [{"metric": name} for name in ("acc", "acc_mutual_info")]
    task = bench.task("pick", **PICK | {"doc_to_choice": ["a", "b", "c"]}, metric_list=metrics)
    results = bench(random_thinker, task, limit=None)
    shares = np.sort(
        [softmax([float(r[0]) for r in s["filtered_resps"][:3]]) for s in results["samples"]]
    )
    wrong = [not sample["acc"] for sample in results["samples"]]
    expected = {"choice_prob": -shares[:, 2], "choice_margin": shares[:, 1] - shares[:, 2]}
    expected["choice_entropy"] = -(shares * np.log(shares)).sum(1)
    log = tmp_path / "logs" / "samples_pick_2026-01-01T00-00-00.1.jsonl"
    log.parent.mkdir()
    log.write_text("\n".join(map(json.dumps, results["samples"])))
    for source in (bench.runs, log.parent):
        report = Report(tmp_path / "out", source, figures=1)
        assert "length control has nothing to control" in report.text
        for name, values in expected.items():
            assert sorted(float(row[name]) for row in report.rows("items")) == pytest.approx(
                sorted(values)
            )
            actual = report.number("metrics", score=name, metric="auroc")
            assert actual == pytest.approx(roc_auc_score(wrong, values))
            assert actual == pytest.approx(results["results"]["pick"][f"auroc,{name}"])
    assert not list(load_runs(bench.runs)[0].traces())
    forbid_weights(monkeypatch)
    assert logged(bench(random_thinker, task, limit=None)) == logged(results)


def test_other_data_prompts_or_shots_never_reuse_a_trace(bench, thinker, caplog):
    def generated(*flags, limit=4, **config):
        caplog.clear()
        bench(thinker, bench.task("say", **SAY | config), *flags, limit=limit)
        return next(m for m in caplog.messages if "to generate" in m).partition(": ")[2]

    assert generated() == "4 to generate, 0 already done."
    assert generated(limit=6) == "2 to generate, 4 already done."
    assert generated(doc_to_target="q") == "0 to generate, 4 already done."
    assert "4 to continue; 0 to generate" in generated("--gen_kwargs", "max_gen_toks=15")
    for flags, config in ((["--num_fewshot", "1"], {}), ([], {"description": "Go. "})):
        assert generated(*flags, **config) == "4 to generate, 0 already done."
    assert generated("--num_fewshot", "1", "--seed", "0,1234,1234,7").startswith("4 to generate")
    bench.write_rows("Was")
    assert generated() == "4 to generate, 0 already done."
    assert not list(bench.runs.rglob("set-aside"))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (PICK | {"repeats": 2}, "it has repeats"),
        ({"output_type": "loglikelihood_rolling"}, "it asks for loglikelihood_rolling"),
        (
            SAY | {"generation_kwargs": {"max_gen_toks": 4, "repetition_penalty": 1.5}},
            "its repetition_penalty=1.5",
        ),
    ],
)
def test_what_cannot_be_recorded_runs_as_under_hf(bench, random_thinker, config, reason, caplog):
    task = bench.task("other", **config)
    recorded, under_hf = (
        bench(random_thinker, task, kind=kind, limit=3) for kind in ("uspace-hf", "hf")
    )
    assert logged(recorded) == logged(under_hf)
    assert recorded["results"] == under_hf["results"]
    assert caplog.text.count(f"other is not recorded, and runs as with --model hf: {reason}") == 1


def test_a_task_without_a_verdict_is_recorded_and_can_be_labelled(bench, thinker, caplog):
    task = bench.task("say", **SAY | {"metric_list": [{"metric": "chrf"}]})
    table = bench(thinker, task, *SAMPLED, "--apply_chat_template", limit=30)["results"]["say"]
    report = Report(bench.folder / "out", bench.runs)
    assert not any("auroc" in key for key in table)
    shares = [table.get(f"{status},answers", 0) for status in ALL_STATUSES]
    assert table["ungraded,answers"] > 0
    assert sum(shares) == pytest.approx(1)
    for text in (caplog.text, report.text):
        assert "has no AUROC" in text
        assert "To supply labels" in text
    labelled = (report.out / "items.csv").read_text().replace("ungraded,,", "ungraded,1,")
    (bench.folder / "labelled.csv").write_text(labelled.replace("ungraded,1,", "ungraded,0,", 5))
    labelled_report = Report(bench.folder / "out", bench.folder / "labelled.csv")
    assert 0 <= labelled_report.number("metrics", score="ulens", metric="auroc") <= 1


def test_an_unknown_verdict_is_refused_before_the_weights_load(bench, thinker, monkeypatch):
    forbid_weights(monkeypatch)
    with pytest.raises(UspaceError, match='choose from "exact_match,whole", "exact_match,word"'):
        bench(thinker, bench.task("say", **SAY), "--metadata", '{"grading": "exact_match,wrod"}')


def test_a_group_gets_the_mean_and_each_tasks_prefix_is_computed_once(bench, thinker):
    starts = {"one": "The first preamble. ", "two": "Quite another start. "}
    for name, text in starts.items():
        bench.task(name, **SAY | {"filter_list": SAY["filter_list"][1:]}, description=text)
    group = {
        "group": "both",
        "task": list(starts),
        "aggregate_metric_list": [{"metric": "exact_match"}],
    }
    (bench.folder / "both.yaml").write_text(json.dumps(group))
    fed = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            fed.extend(tiny_words.batch_decode(inputs[0]))

    tiny_words = tiny.tokenizer()
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        results = bench(thinker, "both,uspace_demo", "--apply_chat_template", *SAMPLED, limit=50)
    assert [sum(text in row for row in fed) for text in starts.values()] == [1, 1]
    mean = np.mean([results["results"][name]["auroc,ulens"] for name in starts])
    assert results["groups"]["both"]["auroc,ulens"] == pytest.approx(mean)
    assert "by the task's own exact_match,word" in Report(bench.folder / "out", bench.runs).text


def test_two_processes_give_the_figures_of_one(bench, thinker, tmp_path):
    bench.task("say", **SAY | {"filter_list": SAY["filter_list"][1:]})
    tasks = f"say,{bench.task('pick', **PICK)}"
    flags = [thinker, tasks, "--apply_chat_template", *SAMPLED]
    expected = bench(*flags, limit=41)["results"]
    shutil.rmtree(bench.runs)
    words = bench.words(*flags, "--limit", 41, "--output_path", tmp_path / "out")
    run_forked(TESTS / "driving.py", *words, envs=two_ranks())
    actual = json.loads(next((tmp_path / "out").rglob("results_*.json")).read_text())["results"]
    for name, metrics in expected.items():
        assert actual[name] == pytest.approx(metrics, nan_ok=True)
    assert "41 of 41 answers" in Report(tmp_path / "report", tmp_path / "out").text


def test_real_logs_give_a_report(tmp_path):
    folder = reference_file("sample_logs")
    report = Report(tmp_path, folder)
    counts = {"math_perturbed_full": 10, "negotiationtom_belief": 20, "truthfulqa_gen": 817}
    assert {task: len(report.rows("items", task=task)) for task in counts} == counts
    with gzip.open(next(folder.glob("samples_truthful*"))) as file:
        samples = [json.loads(line) for line in file]
    expected = roc_auc_score(
        [not s["bleu_acc"] for s in samples], [len(s["resps"][0][0]) for s in samples]
    )
    actual = report.number("metrics", task="truthfulqa_gen", score="length", metric="auroc")
    assert actual == pytest.approx(expected)
    for text in (
        "right by bleu_acc,none",
        "record=True --tasks math_perturbed_full",
        "results count 5,000",
    ):
        assert text in report.text
    for path in folder.iterdir():
        assert Report(tmp_path, path).rows("items")


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        ('{"doc_id": 0, "resps": [["-3.5"]], "arguments": [["text"]]}', "measure perplexity"),
        (
            '{"doc_id": 0, "resps": [["a", "b", "c"]], "arguments": [["text", {}]]}',
            "it has repeats",
        ),
        ('{"doc_id": 0, "resps": [["a"]], "argu', "line 1 is not as lm-eval writes it"),
        ("", "it is empty"),
    ],
)
def test_a_log_that_gives_no_report_says_why(tmp_path, sample, reason):
    (tmp_path / "samples_t_2026-01-01T00-00-00.1.jsonl").write_text(sample)
    with pytest.raises(UspaceError, match=reason):
        Report(tmp_path / "out", tmp_path)
