"""Only like is compared with like: one rule, one question, one unit, one formula and one model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_cell, make_columns, make_run, make_trace, write_table
from reference_data import reference_file
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, analyze, compare, load_answers, load_gate
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.data.task_results import task_predictions

pytestmark = pytest.mark.slow

BUILTIN_ITEMS = ItemSet("lm-eval task sums, 0-shot", 60, 0, "ids", "content", is_paper=False)
STRICT, FLEXIBLE = "exact_match,strict", "exact_match,flexible"
GSM8K_METRICS = [
    {"metric": "exact_match", "ignore_case": True, "regexes_to_ignore": [",", r"\$", r"\.$"]}
]


def builtin_cell(run, judge, *, grading="task", seed=1):
    """Store 60 answers to a built-in task. `judge(n)` gives item n's verdicts and predictions."""
    rng = np.random.default_rng(seed)
    cell = run.cell("sums", seed, BUILTIN_ITEMS, grading)
    cell.plan(map(str, range(60)))
    for n in range(60):
        trace = make_trace(rng, str(n), wrong=False, task="sums", seed=seed)
        cell.write(trace)
        cell.save_task_verdicts(str(n), trace.answer, *judge(n))
    return cell


def write_log(folder, responses, *, model="logged", seed=1, verdicts=None, metric_list=None):
    """Write a log of the task `sums`. By default a response is right if it holds 1 and 0."""
    folder.mkdir()
    lines = []
    for n, response in enumerate(responses):
        by_filter = verdicts(n) if verdicts else {"none": response.strip("$.") in ("1000", "1,000")}
        for name, is_right in by_filter.items():
            sample = {"doc_id": n, "doc": {}, "arguments": [[f"Sum {n}?", {}]], "filter": name}
            sample |= {"resps": [[response]], "filtered_resps": [response]}
            lines.append(json.dumps(sample | {"exact_match": int(is_right)}))
    date = "2026-01-01T00-00-00.1"
    (folder / f"samples_sums_{date}.jsonl").write_text("\n".join(lines))
    results = {"model_name": model, "config": {"torch_seed": seed}}
    results["configs"] = {"sums": {"metric_list": metric_list}}
    (folder / f"results_{date}.json").write_text(json.dumps(results))
    return folder


def two_metrics(n):
    return {STRICT: n < 10, FLEXIBLE: n < 40}, None


def test_runs_that_recorded_different_metrics_are_graded_by_one(tmp_path):
    builtin_cell(make_run(tmp_path, "a"), two_metrics, grading=FLEXIBLE)
    builtin_cell(make_run(tmp_path, "b"), two_metrics, grading=STRICT)
    for grading, accuracy in ((None, 10 / 60), (FLEXIBLE, 40 / 60)):
        report = analyze(tmp_path, compare_models="a:b", grading=grading, resamples=100)
        assert report.models.query("metric == 'acc'").value.tolist() == [0]
        assert report.metrics.query("metric == 'acc'").value.tolist() == [accuracy] * 2


def test_runs_without_a_metric_in_common_are_not_compared(tmp_path):
    builtin_cell(make_run(tmp_path, "a"), lambda n: ({STRICT: n < 10}, None))
    builtin_cell(make_run(tmp_path, "b"), lambda n: ({FLEXIBLE: n < 40}, None))
    with pytest.raises(UspaceError, match="graded by different metrics"):
        _ = analyze(tmp_path, compare_models="a:b", resamples=100).models


def test_a_run_and_a_log_share_their_metric_but_not_their_lengths(tmp_path):
    builtin_cell(make_run(tmp_path / "runs", "a"), two_metrics, grading=FLEXIBLE)
    texts = ["so " * n for n in range(60)]
    log = write_log(
        tmp_path / "log", texts, verdicts=lambda n: {"strict": n < 10, "flexible": n < 40}
    )
    paths = [tmp_path / "runs", log]
    report = Report(tmp_path / "out", *paths, "--compare-models", "a:logged")
    assert report.number("models", metric="acc") == 0
    assert "some are in tokens and some in characters" in report.text
    loaded_apart = pd.concat(map(load_answers, paths))
    for data in (paths, report.out / "items.csv", load_answers(*paths), loaded_apart):
        gaps = analyze(data, compare_models="a:logged", resamples=100).models
        assert gaps.metric.tolist() == ["acc", "acc_all"]


def test_a_gate_from_lengths_in_characters_defers_lengths_in_tokens(tmp_path):
    texts = ["1000" if n % 4 else "no idea at all" for n in range(400)]
    log = write_log(tmp_path / "log", texts, model="made/model")
    assert main(["calibrate", str(log), "--risk", "0.2", "--out", str(tmp_path / "g")]) == 0
    gate = load_gate(tmp_path / "g")
    assert not gate.defers({"length": 4})
    trace = make_cell(make_run(tmp_path / "runs"), 1).read("q0")
    assert "its length is in tokens" in gate.reason(trace)


SPELLINGS = {1: "1000", 2: "1,000", 3: "$1,000.", 4: "7", 5: "7", 6: "8", 7: "9", 8: "10"}


def majority_of_eight(data):
    votes = analyze(data, resamples=100).votes
    return votes.query("method == 'majority' and k == 8").value.item()


@pytest.mark.parametrize("source", ["earlier run", "log", "table"])
def test_spellings_of_a_number_vote_together(source, tmp_path):
    """Three spellings of the right answer outvote the two equal wrong ones."""
    data = []
    for seed, text in SPELLINGS.items():
        if source == "log":
            folder = tmp_path / str(seed)
            data.append(write_log(folder, [text] * 60, seed=seed, metric_list=GSM8K_METRICS))
        elif source == "table":
            columns = {"model": "m", "seed": seed, "id": range(60), "prediction": text}
            data.append(pd.DataFrame(columns | {"correct": seed <= 3, "length": 5}))
        else:
            judged = {STRICT: seed <= 3}, {"strict": text}
            builtin_cell(
                make_run(tmp_path),
                lambda _, judged=judged: judged,
                seed=seed,
            )
    assert majority_of_eight(data or tmp_path) == 1


def test_predictions_are_equal_as_the_tasks_metric_sees_them(tmp_path):
    from lm_eval.api.metrics import exact_match_hf_evaluate

    options = {"ignore_case": True, "ignore_punctuation": True, "regexes_to_ignore": ["^the "]}
    texts = ["the Paris", "paris!", "The Paris", "1.0", "10", "Paris"]
    metrics = [{"metric": "exact_match", **options}]
    keys = [task_predictions(text, text, "f", metrics)["exact_match,f"] for text in texts]
    for first, first_key in zip(texts, keys, strict=True):
        for second, second_key in zip(texts, keys, strict=True):
            is_equal = exact_match_hf_evaluate([first], [second], **options)["exact_match"]
            assert (first_key == second_key) == bool(is_equal)
    # To GSM8K's metric, 7.0 is not 7. So the wrong answers stay split, and the right ones win.
    spellings = ["1000", "1,000", "7", "7.0", "7.00", "8", "9", "10"]
    logs = [
        write_log(tmp_path / str(seed), [text] * 60, seed=seed, metric_list=GSM8K_METRICS)
        for seed, text in enumerate(spellings)
    ]
    assert majority_of_eight(logs) == 1


def seeds_with_hard_questions():
    """Return four seeds of a model whose `doubt` knows only which questions are hard."""
    rng = np.random.default_rng(0)
    hardness = np.tile(rng.normal(size=200), 4)
    wrong = hardness + 0.7 * rng.normal(size=800) > 0.3
    return pd.DataFrame(
        {
            "model": "a",
            "seed": np.repeat(range(4), 200),
            "id": np.tile(range(200), 4),
            "question": [f"What is number {n % 200}?" for n in range(800)],
            "prediction": np.where(wrong, rng.choice(list("BC"), 800), "A"),
            "correct": ~wrong,
            "length": rng.integers(10, 99, 800),
            "doubt": hardness + 0.1 * rng.normal(size=800),
        }
    )


@pytest.mark.parametrize("ids", ["within a seed", "across the file", "none"])
def test_questions_and_not_row_numbers_tell_which_answers_belong_together(ids, tmp_path):
    ordered = seeds_with_hard_questions()
    shuffled = ordered.sample(frac=1, random_state=0).sort_values("seed", kind="stable")
    shuffled["id"] = np.tile(range(200), 4) if ids == "within a seed" else range(800)
    if ids == "none":
        del shuffled["id"]
    expected = analyze(ordered, resamples=100)
    report = analyze(shuffled, resamples=100)
    again = analyze(report.write(tmp_path).with_name("items.csv"), resamples=100)
    assert report.within.query("score == 'doubt'").value.item() == pytest.approx(0.5, abs=0.07)
    for table in (report, again):
        for name, where in (("within", "score != 'combined'"), ("votes", "method == 'majority'")):
            values, right = (getattr(each, name).query(where).value for each in (table, expected))
            assert values.tolist() == pytest.approx(right.tolist())
    both = [ordered, shuffled.assign(model="b")]
    gaps = analyze(both, compare_models="a:b", resamples=100).models.query("metric == 'acc'")
    assert gaps[["value", "low", "high", "n"]].to_numpy().tolist() == [[0, 0, 0, 200]]


@pytest.mark.parametrize("distinct_lengths", [1, 3])
def test_combined_is_at_chance_on_noise_and_its_intervals_hold(distinct_lengths):
    """With the folds simply pooled, the means are 0.44 to 0.48, and a third of intervals miss."""
    rng = np.random.default_rng(0)
    columns = {"model": np.repeat(range(80), 300), "id": np.tile(range(300), 80)}
    columns["correct"] = rng.random(24_000) < 0.6
    columns["length"] = rng.integers(1, 1 + distinct_lengths, 24_000)
    columns["noise"] = rng.normal(size=24_000)
    metrics = analyze(pd.DataFrame(columns), resamples=100).metrics.query("score == 'combined'")
    for metric in ("auroc", "auroc_lc"):
        rows = metrics[metrics.metric == metric]
        assert rows.value.mean() == pytest.approx(0.5, abs=0.015)
        assert ((rows.low > 0.5) | (rows.high < 0.5)).mean() <= 0.1


@pytest.mark.parametrize(
    ("wrong", "seeds", "verdict"), [(19, 1, False), (20, 1, True), (8, 4, False)]
)
def test_a_verdict_on_auroc_needs_twenty_wrong_answers_that_are_no_copies(wrong, seeds, verdict):
    rng = np.random.default_rng(0)
    is_wrong = np.arange(300) < wrong
    frame = pd.DataFrame({"id": range(300), "error": is_wrong, "length": rng.integers(9, 99, 300)})
    frame["doubt"] = 5 * is_wrong + rng.normal(size=300)
    expected = "better" if verdict else "undefined"
    report = analyze([frame.assign(seed=seed) for seed in range(seeds)], resamples=100)
    assert report.comparisons.verdict.tolist() == [expected]
    assert report.best.verdict.tolist() == [expected]
    assert compare(is_wrong, frame.doubt, frame.length).verdict == expected
    assert compare(~is_wrong, -frame.doubt, -frame.length).verdict == expected


@pytest.mark.parametrize(("differing", "is_higher"), [(4, False), (5, False), (6, True)])
def test_a_difference_in_accuracy_must_pass_the_sign_test(differing, is_higher, tmp_path):
    """Six answers that all differ one way have a two-sided p of 0.031, and five of 0.062."""
    columns = make_columns([("a", "t", 1), ("b", "t", 1)], n=1000)
    right = np.arange(1000) < 700
    columns["correct"] = 1 * np.concatenate([right, right & (np.arange(1000) >= differing)])
    table = write_table(tmp_path / "t.csv", columns)
    report = Report(tmp_path / "out", table, "--compare-models", "a:b", "--resamples", 400)
    assert ("A's accuracy is higher" in report.text) == is_higher
    assert (report.number("models", "low", metric="acc") > 0) == is_higher


def test_one_threshold_serves_all_seeds_in_the_kept_shares():
    frame = pd.DataFrame(make_columns([("m", "t", seed) for seed in range(16)], n=30))
    risks = analyze(frame, resamples=100).risks.query("score == 'good'")
    wrong = 1 - frame.sort_values("good").correct.to_numpy()
    error_rates = wrong.cumsum() / np.arange(1, 481)
    for risk, kept in zip(risks.risk, risks.kept, strict=True):
        assert kept == (np.flatnonzero(error_rates <= risk).max(initial=-1) + 1) / 480


def test_two_formulas_under_one_name_are_kept_apart(tmp_path):
    def add(model, sign):
        (tmp_path / "mine.py").write_text(f"def mine(t):\n    return {sign} * t.entropy.mean()")
        assert main(["score", str(runs[model]), "--add", f"{tmp_path}/mine.py:mine"]) == 0

    runs = {model: make_cell(make_run(tmp_path / "runs", model), 210).run.path for model in "ab"}
    add("a", 1)
    add("b", -1)
    report = Report(tmp_path / "out", tmp_path / "runs", "--compare-models", "a:b")
    names = {row["model"]: row["score"] for row in report.rows("metrics") if "mine" in row["score"]}
    assert names["a"] != names["b"]
    assert not [
        row for row in report.rows("averages", model="all models") if "mine" in row["score"]
    ]
    assert not [row for row in report.rows("models") if "mine" in row["score"]]
    assert "different formulas" in report.text
    add("b", 1)
    assert Report(tmp_path / "out", tmp_path / "runs").rows(
        "averages", model="all models", score="mine"
    )


def test_a_group_of_small_subtasks_gets_one_finding():
    report = analyze(reference_file("field/small_subtasks/scores.csv"), resamples=100)
    mean = report.averages.query("task == 'mean over tasks' and score == 'mean_nll'")
    assert mean.query("metric == 'auroc'").value.item() == pytest.approx(0.795, abs=5e-4)
    assert report.comparisons[["task", "verdict"]].to_numpy().tolist() == [
        ["mean over tasks", "better"]
    ]


def test_among_small_tasks_a_large_one_gives_the_controlled_means_and_a_flawless_one_is_apart():
    small = pd.DataFrame(make_columns([("m", f"small{n}", 1) for n in range(4)], n=40))
    small.loc[small.task == "small0", "correct"] = 1
    small.loc[small.task == "small1", "correct"] = [0] + [1] * 39
    frame = pd.concat([small, pd.DataFrame(make_columns([("m", "large", 1)]))])
    averages = analyze(frame, resamples=100).averages.query("score == 'good'")
    by_key = averages.set_index(["task", "metric"])
    tasks = frame[frame.task != "small0"].groupby("task")
    expected = np.mean([roc_auc_score(1 - task.correct, task.good) for _, task in tasks])
    mean = by_key.loc["mean over tasks", "auroc"]
    assert mean.value == pytest.approx(expected)
    assert mean.low < expected < mean.high
    assert by_key.value["mean over tasks", "auroc_lc"] == by_key.value["large", "auroc_lc"]


def test_one_command_with_generated_and_multiple_choice_tasks_is_one_model(thinker, tmp_path):
    from harness.test_stock_tasks import PICK, SAMPLED, SAY, Bench

    bench = Bench(tmp_path)
    other = SAY | {"generation_kwargs": {"until": ["C"], "max_gen_toks": 14}}
    tasks = [bench.task("say", **SAY), bench.task("tell", **other), bench.task("pick", **PICK)]
    bench(thinker, ",".join(tasks), "--apply_chat_template", *SAMPLED, limit=20)
    assert len(list(bench.runs.glob("*/manifest.json"))) == 3
    report = Report(tmp_path / "out", bench.runs)
    assert {row["model"] for row in report.rows("items")} == {str(thinker)}
    assert not report.rows("averages", model="all models")
    compared = {row["task"]: row["first"] for row in report.rows("comparisons")}
    assert compared.pop("pick").startswith("choice_")
    assert set(compared.values()) == {"ulens"}


def test_runs_of_one_model_on_other_tasks_stay_apart_if_the_user_changed_a_setting(tmp_path):
    make_cell(make_run(tmp_path, temperature=0.6), 5)
    make_cell(make_run(tmp_path, temperature=1.0), 5, task="other")
    builtin = replace(BUILTIN_ITEMS, size=5)
    make_cell(make_run(tmp_path, temperature=1.0), 5, task="sums", items=builtin)
    assert load_answers(tmp_path).model.nunique() == 2
