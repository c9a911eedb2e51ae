"""Through the lm_eval command."""

import csv
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import plain
import pytest
import tiny
from driving import assert_same_traces, command, evaluate, run_process, traces_by_id
from plain import PAPER_SCORES
from stub_server import Stub

from lm_eval_uspace import UspaceError, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.harness.metrics import Aggregations
from lm_eval_uspace.model.placement import choose_device
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.trace import STATUSES
from lm_eval_uspace.utils.files import bundled_folder

pytestmark = pytest.mark.slow


@pytest.fixture
def run(thinker, tmp_path):
    def run(*flags, args="", tasks="uspace_demo", model="uspace-hf", **options):
        our_args = f",run_dir={tmp_path / 'runs'},max_gen_toks=16" if model != "hf" else ""
        model_args = f"pretrained={thinker}{our_args},{args}".rstrip(",")
        return command(
            "--model", model, "--model_args", model_args, "--tasks", tasks, *flags, **options
        )

    return run


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Recorder, "loaded", property(lambda _: pytest.fail("loaded the weights")))


def test_the_installed_command_reaches_every_status_and_the_report_agrees(thinker, tmp_path):
    rows = [
        {"question": f"Which is no. {i}?", "options": ["x", "y"], "answer": "A"} for i in range(700)
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = run_process(
        Path(sys.executable).with_name("lm_eval"), "--model", "uspace-hf",
        "--tasks", "uspace_custom", "--model_args", f"pretrained={thinker},max_gen_toks=14",
        "--metadata", '{"file": "q.jsonl"}', "--output_path", "out", cwd=tmp_path,
    )  # fmt: skip
    (folder,) = (tmp_path / "uspace_runs").iterdir()
    assert done.stderr.rstrip().endswith(f"uspace report {folder}")
    assert all(name in done.stdout for name in PAPER_SCORES)
    assert "trace/s" in done.stderr
    results = json.loads(next(tmp_path.glob("out/*/results_*.json")).read_text())
    table = results["results"]["uspace_custom"]
    ending = done.stderr.rpartition("uspace_custom: ")[2]
    raw, controlled = (100 * table[f"{metric},ulens"] for metric in ("auroc", "auroc_lc"))
    assert re.search(rf"^U-Lens +{raw:.1f} +{controlled:.1f}$", ending, re.MULTILINE)
    assert "Does U-Lens beat length?" in ending
    assert len(ending.splitlines()) < 22
    shares = [table[f"{status},answers"] for status in STATUSES]
    assert min(shares) > 0
    assert sum(shares) == pytest.approx(1)
    assert table["acc_all,answers"] == pytest.approx(table["acc,answers"] * shares[0])
    assert results["config"]["uspace_runs"][0]["generation"]["temperature"] == 1

    assert (
        main(["report", str(folder), "--out", str(tmp_path / "report"), "--resamples", "100"]) == 0
    )
    with (tmp_path / "report/metrics.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["seed"] == "1234"]
    reported = {f"{row['metric']},{row['score']}": row["value"] for row in rows}
    for name in PAPER_SCORES:
        for metric in ("auroc", "auroc_lc"):
            assert float(reported[f"{metric},{name}"]) == pytest.approx(table[f"{metric},{name}"])
            assert 0 < table[f"{metric}_stderr,{name}"] < 0.2


def test_the_installed_command_ends_with_an_errors_message_and_prints_no_secret(tmp_path):
    with Stub(lambda _: (401, {"error": "bad sk-from-environment or sk-from-body"})) as stub:
        args = {"base_url": stub.url, "model": "m", "extra_body": {"api_key": "sk-from-body"}}
        program = Path(sys.executable).with_name("lm_eval")
        words = [
            "--model",
            "uspace-api",
            "--model_args",
            json.dumps(args),
            "--tasks",
            "uspace_demo",
        ]
        done = subprocess.run(
            [program, *words],
            cwd=tmp_path,
            env=os.environ | {"OPENAI_API_KEY": "sk-from-environment"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    assert done.returncode == 1
    assert done.stdout.rstrip().endswith("Check OPENAI_API_KEY.")
    assert "sk-from" not in done.stdout


@pytest.mark.parametrize("thinking", [True, False])
def test_signals_and_all_nine_scores_equal_a_plain_pass(thinking, thinker, tmp_path):
    model = tiny.scripted_thinker()
    evaluate(thinker, tmp_path, limit=30, batch_size=7, model_args={"thinking": thinking})
    (run,) = load_runs(tmp_path)
    marker = tiny.tokenizer().convert_tokens_to_ids("</think>") if thinking else None
    traces = [trace for trace in run.traces() if trace.finish != "non_finite"]
    assert len(traces) > 25
    assert any(trace.markers for trace in traces) == thinking
    for trace in traces:
        logprobs, states = plain.assert_trace_matches(trace, model, run.block, run.basis)
        expected = plain.nine_scores(logprobs, states, run.basis, trace.token_ids.tolist(), marker)
        assert {name: score(trace)[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_an_undefined_metric_is_nan_with_one_line_that_says_why(run, caplog):
    assert math.isnan(run()["results"]["uspace_demo"]["auroc_lc,ulens"])
    assert caplog.text.count("auroc_lc of uspace_demo is NaN") == 1


def test_the_manifest_names_a_hub_models_commit(thinker, tmp_path, monkeypatch):
    commit, cached = "ab" * 20, tmp_path / "hub" / "models--lab--thinker"
    shutil.copytree(thinker, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for folder, model, expected in (("named", "lab/thinker", commit), ("local", thinker, None)):
        evaluate(model, tmp_path / folder, limit=1, bootstrap_iters=0)
        assert load_runs(tmp_path / folder)[0].manifest["provenance"]["commit"] == expected


def test_a_model_in_memory_works(tmp_path):
    args = {"tokenizer": tiny.tokenizer()}
    evaluate(tiny.random_model(), tmp_path, limit=3, model_args=args)
    assert len(traces_by_id(tmp_path)) == 3


def test_lm_evals_caches_never_hand_back_another_runs_answers(run, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path / "requests"))
    flags = ["--use_cache", tmp_path / "db", "--cache_requests", "true", "--log_samples"]
    for budget in (3, 5):
        results = run(*flags, "--gen_kwargs", f"max_gen_toks={budget},temperature=0")
        lengths = {sample["length"] for sample in results["samples"]}
        assert lengths == {budget}


def test_unsorted_samples_keep_their_labels(run):
    def ids(results):
        return {sample["doc_id"]: sample["doc"]["id"] for sample in results["samples"]}

    all_ids = ids(run("--log_samples"))
    chosen_ids = ids(run("--log_samples", "--samples", '{"uspace_demo": [9, 2, 5, 2]}', limit=None))
    assert chosen_ids == {i: all_ids[i] for i in (2, 5, 9)}


def test_predict_only_keeps_traces_and_logs_answers_without_thinking(run, tmp_path):
    samples, traces = run("--predict_only")["samples"], traces_by_id(tmp_path / "runs")
    assert {s["doc"]["id"]: s["filtered_resps"][0] for s in samples} == {
        key: trace.answer for key, trace in traces.items()
    }
    assert any(t.answer for t in traces.values())
    assert "hmm" not in str(samples)


def test_a_stop_string_within_thinking_does_not_stop(run, tmp_path):
    run("--gen_kwargs", '{"until": ["hmm", "ome"]}', limit=60)
    traces = traces_by_id(tmp_path / "runs").values()
    assert any("hmm" in trace.text and trace.answer for trace in traces)
    assert any(t.text.endswith(" Rome") and t.finish == "stop" for t in traces)
    assert not any("Rome" in trace.answer for trace in traces)


def test_the_template_and_system_instruction_are_applied_once(run, tmp_path):
    run()
    run("--apply_chat_template")
    assert len(load_runs(tmp_path / "runs")) == 1
    shutil.rmtree(tmp_path / "runs")
    run("--apply_chat_template", "--system_instruction", "Be brief.")
    for trace in traces_by_id(tmp_path / "runs").values():
        expected = f"<bos><system>Be brief.<eos><user>{trace.item.prompt}<eos><assistant><think>"
        assert tiny.tokenizer().decode(trace.prompt_ids) == expected


def test_the_seed_decides_the_traces_and_the_batch_does_not(run, tmp_path):
    for folder, flags in {"a": ["7"], "b": ["7", "--batch_size", "3"], "c": ["8"]}.items():
        run("--seed", *flags, args=f"run_dir={tmp_path / folder}")
    a, b, c = (traces_by_id(tmp_path / folder) for folder in "abc")
    assert_same_traces(a, b)
    assert {t.seed for t in c.values()} == {8}
    assert sum(a[k].text != c[k].text for k in a) > 9


@pytest.mark.parametrize(
    ("flags", "args", "fix"),
    [
        (["--num_fewshot", "2"], "", "zero-shot"),
        (["--gen_kwargs", "repetition_penalty=1.1"], "", "Unknown key 'repetition_penalty'"),
        (["--gen_kwargs", "max_gen_toks=5000"], "", "do not fit"),
        (["--metadata", '{"item": 5}'], "", "Did you mean items"),
        (["--metadata", '{"grading": "carefull"}'], "", "careful"),
        (["--apply_chat_template", "tools"], "", "chat_template_args"),
        (["--device", "cuda:7"], "", "no device"),
        ([], "thinkng=True", "Did you mean thinking"),
        ([], "items=5", "--metadata"),
        ([], "block=9", "from 0 to 3"),
        ([], "lens=missing.pt", "lens=fit"),
        ([], "dtype=bf16", "bfloat16"),
        ([], "tp_plan=auto", "parallelize"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(flags, args, fix, run, no_weights):
    with pytest.raises(UspaceError, match=fix):
        run(*flags, args=args)


@pytest.mark.parametrize(
    ("line", "fix"), [("repeats: 3", "--seed"), ("description: Be sure.", "`prompt` in")]
)
def test_a_variant_of_our_task_cannot_change_it_silently(line, fix, run, tmp_path, no_weights):
    base = bundled_folder("tasks") / "uspace_demo.yaml"
    (tmp_path / "mine.yaml").write_text(f"include: {base}\ntask: mine\n{line}\n")
    with pytest.raises(UspaceError, match=fix):
        run("--include_path", tmp_path, tasks="mine")


def test_a_run_without_a_seed_is_refused(run, monkeypatch, no_weights):
    monkeypatch.setattr("torch.initial_seed", lambda: 2**60)
    with pytest.raises(UspaceError, match="no seed"):
        run("--seed", "None")


def test_our_task_under_a_stock_model_names_the_fix(run):
    with pytest.raises(UspaceError, match="--model uspace-hf"):
        run("--device", "cpu", model="hf")


@pytest.mark.parametrize("flags", [[], ["--apply_chat_template", "--batch_size", "2"]])
def test_stock_tasks_give_exactly_what_hf_gives(flags, run, tmp_path):
    rows = [{"q": f"Is {n} odd?", "a": n % 2} for n in range(5)]
    (tmp_path / "rows.json").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.json")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    common |= {"doc_to_text": "q", "doc_to_target": "a"}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": ["no", "yes"]},
        "say": {"generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False}},
    }
    for name, config in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **config}))
    flags = [*flags, "--include_path", tmp_path, "--log_samples", "--device", "cpu"]
    under_hf = run(*flags, tasks="pick,say", model="hf")
    under_uspace = run(*flags, tasks="uspace_demo,pick,say")

    def responses(results):
        return sorted(
            str([s["arguments"], s["resps"]]) for s in results["samples"] if "q" in s["doc"]
        )

    assert responses(under_uspace) == responses(under_hf)
    assert len(responses(under_hf)) == 10
    assert {name: under_uspace["results"][name] for name in tasks} == under_hf["results"]


def test_the_smoke_run_file_works(thinker, tmp_path):
    args = f"pretrained={thinker},run_dir={tmp_path}"
    command("--config", bundled_folder("configs") / "smoke.yaml", "--model_args", args, limit=None)
    assert len(traces_by_id(tmp_path)) == 32


def test_parallelize_works_and_the_device_is_chosen(run, tmp_path):
    run(args="parallelize=True")
    assert len(traces_by_id(tmp_path / "runs")) == 12
    assert choose_device("cuda:0") == choose_device(None)


def test_check_shows_everything_without_weights_and_fails_on_a_problem(thinker, tmp_path, capsys):
    folder = shutil.copytree(thinker, tmp_path / "model", ignore=shutil.ignore_patterns("*.safet*"))
    assert main(["check", str(folder), "--gen_kwargs", "max_gen_toks=99"]) == 0
    shown = capsys.readouterr().out
    for fact in ("block 2", "'</think>'", "temperature 1.0", "SHA-256", "GB", "<assistant><think>"):
        assert fact in shown
    assert main(["check", str(folder), "--tasks", "uspace_dem", "--model_args", "lens=x.pt"]) == 1
    problems = capsys.readouterr().err
    assert "Did you mean uspace_demo" in problems
    assert "lens=fit" in problems


def test_lm_evals_run_says_when_tied_lengths_leave_one_bin(caplog):
    points = [(i % 3 == 0, i, 2 if i % 20 else 50, str(i)) for i in range(300)]
    Aggregations("task").by_metric()["auroc_lc"](points)
    assert "collapse to one bin" in caplog.text
    Aggregations("task").by_metric()["auroc_lc"](
        [(w, i, i % 3, q) for w, i, _, q in points[:150]]
        + [(not w, i, i % 3, q) for w, i, _, q in points[150:]]
    )
    assert "leave 3 bins in place of 10" in caplog.text


def test_a_lacking_standard_error_is_explained_once_and_not_as_a_nan_value(caplog):
    aggregate = Aggregations("task").by_metric()
    for size in (4, 5, 6):
        points = [(i == 0, -i, 3, str(i)) for i in range(size)]
        assert aggregate["auroc"](points) == 1
        assert math.isnan(aggregate["auroc_stderr"](points))
    (message,) = caplog.messages
    assert "no standard error" in message
    assert "NaN" not in message


def test_a_share_that_is_nan_has_no_standard_error():
    aggregate = Aggregations("task").by_metric()
    values = [True, False, True, None]
    with_questions = list(zip(values, "abcd", strict=True))
    assert math.isnan(aggregate["acc_all"](values))
    assert math.isnan(aggregate["acc_all_stderr"](with_questions))
    assert aggregate["acc_stderr"](with_questions) == pytest.approx(1 / 3)


def test_a_model_argument_in_gen_kwargs_is_sent_to_its_place(thinker, tmp_path):
    with pytest.raises(UspaceError, match="think_end_token.*Move it to --model_args"):
        evaluate(thinker, tmp_path, gen_kwargs={"think_end_token": "</think>"})
