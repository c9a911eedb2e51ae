"""Which answers count: unlabelled, failed and undecided ones, in every kind of result."""

import csv
import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_run, make_trace, write_table
from scipy.special import expit
from scipy.stats import mannwhitneyu
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, analyze, load_answers, load_gate
from lm_eval_uspace.analysis import counting, label_bias
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.rules import RULES, GradingRule
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.report.content.summary import summary_tables
from lm_eval_uspace.store.verdicts import VerdictStore

pytestmark = pytest.mark.slow


def uspace(*words):
    return main([str(word) for word in words])


def said(capsys):
    """Return all that was printed since the last call, on one line."""
    captured = capsys.readouterr()
    return " ".join((captured.out + captured.err).split())


def row_of(frame, **where):
    (row,) = frame[(frame[list(where)] == pd.Series(where)).all(axis=1)].itertuples()
    return row


def made_answers(n, seed=0, skill=2.0):
    """Return a score table in which `doubt` tells who is wrong, and length does not."""
    rng = np.random.default_rng(seed)
    doubt = rng.normal(size=n)
    wrong = rng.random(n) < expit(skill * doubt - 1.5)
    columns = {"id": np.arange(n), "status": "scored", "correct": 1.0 - wrong}
    return pd.DataFrame(columns | {"length": rng.integers(20, 400, n), "doubt": doubt})


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


def unlabelled(frame, rows):
    """Return a score table without the labels of those of some rows that have one."""
    frame = frame.copy()
    frame.loc[rows & (frame.status == "scored"), ["status", "correct"]] = ["ungraded", np.nan]
    return frame


def write_cell(run, traces, *, seed=41, grading="careful"):
    """Store some traces as a cell of the task `own`."""
    items = ItemSet("made up", len(traces), 0, "ids", "content", is_paper=False)
    cell = run.cell("own", seed, items, grading)
    cell.plan(trace.item_id for trace in traces)
    for trace in traces:
        cell.write(replace(trace, task="own", seed=seed))
    return cell


def answers_without_golds(texts):
    """Return a trace for each text. Its scores are noise, and so cannot reveal a biased sample."""
    rng = np.random.default_rng(len(set(texts)))
    traces = [make_trace(rng, f"q{n}", wrong=False, answer=text) for n, text in enumerate(texts)]
    return [replace(trace, item=replace(trace.item, gold="")) for trace in traces]


def store_labels(runs, rows):
    """Label rows of answers.csv: an answer is right if it names Oman."""
    columns = {name: [row[name] for row in rows] for name in ("model", "seed", "id")}
    columns["correct"] = [int("Oman" in row["answer"]) for row in rows]
    assert uspace("grade", runs, "--labels", write_table(runs.parent / "l.csv", columns)) == 0


@pytest.mark.parametrize("other", ["model", "seed"])
def test_labels_that_only_came_over_give_no_result_until_a_sample_is_labelled(
    other, tmp_path, capsys, monkeypatch
):
    """Both name Oman on the even items. Where they are wrong, each has its own words."""
    monkeypatch.setattr(counting, "OFFERED_LABELS", 70)
    runs = tmp_path / "runs"
    first_texts = ["Oman." if n % 2 == 0 else "Rome." for n in range(300)]
    second_texts = ["Oman." if n % 2 == 0 else "Bern." for n in range(300)]
    first_run = make_run(runs, "a")
    write_cell(first_run, answers_without_golds(first_texts), seed=1)
    second_run = make_run(runs, "b") if other == "model" else first_run
    write_cell(second_run, answers_without_golds(second_texts), seed=2)
    store_labels(runs, Report(tmp_path / "out", runs).rows("answers", seed="1"))

    report = Report(tmp_path / "out", runs)
    assert report.number("metrics", seed="1", metric="acc") == 0.5
    (accuracy,) = report.rows("metrics", seed="2", metric="acc")
    assert [accuracy[name] for name in ("value", "low", "high")] == ["", "0.5", "1.0"]
    assert math.isnan(report.number("metrics", seed="2", score="msp", metric="auroc"))
    verdicts = {row["verdict"] for row in report.rows("comparisons", model=second_run.model)}
    assert verdicts == {"undefined"}
    assert not report.rows("budgets", model=second_run.model)
    capsys.readouterr()
    assert uspace("calibrate", second_run.path, "--risk", 0.1, "--out", tmp_path / "gate") == 1
    assert "a biased sample" in said(capsys)
    for again in (analyze(load_answers(runs)), analyze(report.out / "items.csv")):
        assert math.isnan(row_of(again.metrics, seed=2, metric="acc").value)

    assert len(report.rows("to_label", seed="2")) == 70
    store_labels(runs, report.rows("to_label"))
    labelled = Report(tmp_path / "out", runs)
    assert labelled.number("metrics", seed="2", metric="acc") == pytest.approx(0.5, abs=0.1)
    assert 100 <= labelled.number("metrics", "n", seed="2", metric="acc") < 200


def test_labels_on_the_surest_answers_make_no_gate_but_the_offered_sample_does(tmp_path, capsys):
    truth = made_answers(4000)
    frame = unlabelled(truth, truth.doubt > truth.doubt.quantile(0.4))
    gate = ["--risk", 0.15, "--out", tmp_path / "gate.json"]
    assert uspace("calibrate", saved(frame, tmp_path / "t.csv"), *gate) == 1
    message = said(capsys)
    assert "doubt predicts which answers are labelled" in message
    assert "random sample" in message
    assert not (tmp_path / "gate.json").exists()

    offered = analyze(frame).to_label.id.astype(int)
    assert len(offered) == 500
    assert frame.correct[offered].isna().all()
    frame.loc[offered, "correct"] = truth.correct[offered]
    accuracy = row_of(analyze(frame, resamples=100).metrics, metric="acc")
    assert accuracy.low < truth.correct.mean() < accuracy.high
    assert uspace("calibrate", saved(frame, tmp_path / "t.csv"), *gate) == 0
    kept = ~load_gate(tmp_path / "gate.json").defers(truth)
    assert 0.5 < kept.mean() < 0.9
    assert 1 - truth.correct[kept].mean() <= 0.15


def test_a_random_tenth_stands_for_all_with_the_failures_in_proportion(tmp_path, capsys):
    rng = np.random.default_rng(1)
    truth = made_answers(12_000)
    truth.loc[rng.random(12_000) < 0.1, ["status", "correct", "length"]] = [
        "truncated",
        np.nan,
        500,
    ]
    frame = unlabelled(truth, rng.random(12_000) > 0.1)
    path = saved(frame, tmp_path / "t.csv")
    assert uspace("calibrate", path, "--risk", 0.2, "--out", tmp_path / "gate.json") == 0
    stated = float(re.search(r"keeps ([\d.]+)% of the answers", said(capsys))[1])
    real = (~load_gate(tmp_path / "gate.json").defers(truth)).mean()
    assert stated / 100 == pytest.approx(real, abs=0.03)
    sample, whole = (analyze(table, resamples=100) for table in (frame, truth))
    kept = [row_of(each.risks, score="doubt", risk=0.2).kept for each in (sample, whole)]
    assert kept[0] == pytest.approx(kept[1], abs=0.04)
    assert sample.budgets.kept.max() == pytest.approx(0.9, abs=0.01)
    assert sample.comparisons.verdict.tolist() == whole.comparisons.verdict.tolist()


def test_the_test_for_biased_labels_is_mann_and_whitneys():
    rng = np.random.default_rng(0)
    values = rng.integers(6, size=200).astype(float)
    labelled = rng.random(200) < 0.3 + 0.03 * values
    gap, standard_error = label_bias._auroc_gap(values, labelled)
    expected = mannwhitneyu(values[labelled], values[~labelled], use_continuity=False)
    assert gap == pytest.approx(roc_auc_score(labelled, values) - 0.5)
    assert math.erfc(abs(gap) / standard_error / 2**0.5) == pytest.approx(expected.pvalue)


def test_random_blanks_in_many_cells_raise_no_false_alarm():
    """Tested at 5% each, one of these 60 cells would nearly always be called unfair."""
    tables = [made_answers(200, seed).assign(seed=seed) for seed in range(60)]
    frame = pd.concat([unlabelled(table, table.id % 10 == 0) for table in tables])
    cells = read_inputs([frame]).table.cells
    assert not any(cell.lacks_many_answers for cell in cells)


@pytest.mark.parametrize(("blanks", "is_measured"), [(60, True), (200, False)])
def test_biased_labels_give_no_verdict_and_if_sparse_no_auroc(blanks, is_measured):
    frame = made_answers(600).drop(columns="status")
    frame.loc[frame.length.nlargest(blanks).index, "correct"] = np.nan
    result = analyze(frame, resamples=100)
    auroc = row_of(result.metrics, metric="auroc", score="length").value

    labelled = frame.dropna(subset="correct")
    expected = roc_auc_score(1 - labelled.correct, labelled.length) if is_measured else np.nan
    assert auroc == pytest.approx(expected, nan_ok=True)
    assert not result.comparisons.verdict.isin(["better", "worse"]).any()
    assert not result.best.verdict.isin(["better", "worse"]).any()


@pytest.mark.parametrize("blanks", [1, 30])
def test_a_blank_verdict_is_not_wrong(blanks):
    frame = made_answers(300).drop(columns="status")
    frame.loc[: blanks - 1, "correct"] = np.nan
    metrics = analyze(frame, resamples=100).metrics
    assert metrics[metrics.metric.isin(["acc_all", "auroc_all"])].value.isna().all()
    assert row_of(metrics, metric="acc").value == pytest.approx(frame.correct.mean())


@pytest.mark.parametrize("status", ["no_marker", "multi_marker", "no_answer"])
def test_a_finding_that_the_models_failures_would_turn_depends_on_them(status, tmp_path):
    """The failures are the longest and the surest, so with them length beats the score."""
    frame = made_answers(600)
    frame.loc[:89, ["status", "correct", "length", "doubt"]] = [status, np.nan, 999, -9]
    report = Report(tmp_path / "out", saved(frame, tmp_path / "t.csv"))
    (row,) = report.rows("comparisons")
    assert row["verdict"] == f"depends on the {status} answers"
    assert float(row["low"]) > 0
    counted = frame.fillna({"correct": 0})
    gap = roc_auc_score(1 - counted.correct, counted.doubt)
    gap -= roc_auc_score(1 - counted.correct, counted.length)
    assert float(row["difference_with_truncated"]) == pytest.approx(gap)
    assert "Yes for doubt" not in report.text
    assert "A finding depends on" in report.text


def hesitant(text, _gold):
    """A rule that cannot decide an answer with "or", and finds none in one with "Pass"."""
    if " or " in text:
        return Verdict.none(UNGRADED, "it names two")
    return Verdict.none("no_answer") if "Pass" in text else Verdict(text, "Oman" in text)


@pytest.fixture
def hesitant_rule(monkeypatch):
    monkeypatch.setitem(RULES, "hesitant", GradingRule(hesitant, version=1))


def with_entropy(trace, entropy):
    return replace(trace, entropy=np.full_like(trace.entropy, entropy))


@pytest.mark.usefixtures("hesitant_rule")
@pytest.mark.parametrize(
    ("undecided", "verdict"), [(3, "better"), (90, "depends on the undecided")]
)
def test_undecided_answers_are_tried_as_right_and_as_wrong(undecided, verdict, tmp_path):
    """The undecided answers are the longest and the surest."""
    rng = np.random.default_rng(0)
    traces = []
    for n in range(300):
        wrong = n % 3 == 0
        if n < undecided:
            trace = make_trace(rng, f"q{n}", wrong=False, answer="Oman or Rome.", tokens=60)
            traces.append(with_entropy(trace, 0.01))
        else:
            trace = make_trace(rng, f"q{n}", wrong=wrong, tokens=int(rng.integers(10, 50)))
            traces.append(with_entropy(trace, 3 + wrong + 0.5 * rng.normal()))
    write_cell(make_run(tmp_path / "runs"), traces, grading="hesitant")
    assert uspace("grade", tmp_path / "runs", "--rule", "hesitant") == 0  # It stores the verdicts.
    asked = ["--compare", "predictive_entropy:length"]
    report = Report(tmp_path / "out", tmp_path / "runs", *asked)
    (row,) = report.rows("comparisons", family="chosen")
    assert row["verdict"].startswith(verdict)
    assert counting.UNDECIDED_ADVICE in report.text
    assert "lack the judge" not in report.text
    items = pd.read_csv(report.out / "items.csv")
    assert (items.why_ungraded == "undecided").sum() == undecided
    for way, correct in (("undecided_right", 1), ("undecided_wrong", 0)):
        wrong = 1 - items.correct.fillna(correct)
        gap = roc_auc_score(wrong, items.predictive_entropy) - roc_auc_score(wrong, items.length)
        assert float(row[f"difference_{way}"]) == pytest.approx(gap)
    again = Report(tmp_path / "again", report.out / "items.csv", *asked)
    assert again.rows("comparisons") == report.rows("comparisons")


@pytest.mark.parametrize(("undecided", "is_defined"), [(4, True), (5, False)])
def test_results_on_all_answers_leave_out_up_to_one_percent_of_undecided(undecided, is_defined):
    frame = made_answers(400).assign(status="scored", why_ungraded="")
    frame.loc[380:, ["status", "correct"]] = ["truncated", np.nan]
    frame.loc[: undecided - 1, ["status", "correct"]] = ["ungraded", np.nan]
    frame.loc[: undecided - 1, "why_ungraded"] = "undecided"
    metrics = analyze(frame, resamples=100).metrics
    accuracy = row_of(metrics, metric="acc_all").value
    auroc = row_of(metrics, metric="auroc_all", score="length").value

    decided = frame[undecided:]
    right = decided.correct.fillna(0)
    expected = [right.mean(), roc_auc_score(1 - right, decided.length)]
    assert [accuracy, auroc] == pytest.approx(expected if is_defined else [np.nan] * 2, nan_ok=True)


def test_which_model_is_more_accurate_can_depend_on_undecided_answers(tmp_path):
    first = made_answers(400).assign(model="a", why_ungraded="")
    second = first.assign(model="b")
    first.loc[:99, ["status", "correct", "why_ungraded"]] = ["ungraded", np.nan, "undecided"]
    path = saved(pd.concat([first, second]), tmp_path / "t.csv")
    report = Report(tmp_path / "out", path, "--compare-models", "a:b")
    right = second.correct[:100].sum()
    assert report.number("models", metric="acc") == 0
    assert report.number("models", metric="acc_undecided_wrong") == pytest.approx(-right / 400)
    assert report.number("models", metric="acc_undecided_right") == pytest.approx(
        0.25 - right / 400
    )
    assert "more accurate depends on the undecided answers" in report.text


def choice_traces(seed, *, without_option=0.0, text="The answer is ({})."):
    """Return 400 answers to questions whose gold is A. Some sure-looking ones name no option."""
    rng = np.random.default_rng(seed)
    traces = []
    for n in range(400):
        names_none = rng.random() < without_option
        wrong = not names_none and rng.random() < 0.3
        answer = "that is hard to say." if names_none else text.format("B" if wrong else "A")
        trace = make_trace(rng, f"q{n}", wrong=wrong, answer=answer)
        item = Item(f"q{n}", "choice", f"Question {n} of {seed}?", "A prompt", "A", (), ("x", "y"))
        traces.append(replace(trace, item=item))
    return traces


def decisions(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return {row["id"]: row["defer"] == "1" for row in csv.DictReader(file)}


def test_apply_decides_as_the_live_gate_does_and_under_the_gates_rule(tmp_path, capsys):
    gate_file, out = tmp_path / "gate.json", tmp_path / "decisions.csv"
    write_cell(make_run(tmp_path / "runs"), choice_traces(0))
    assert uspace("calibrate", tmp_path / "runs", "--risk", 0.15, "--out", gate_file) == 0
    gate = load_gate(gate_file)

    recent = write_cell(make_run(tmp_path / "recent"), choice_traces(1, without_option=0.3))
    live = {trace.item_id: gate.defers(trace) for trace in recent.traces()}
    items = Report(tmp_path / "out", tmp_path / "recent").out / "items.csv"
    for path in (tmp_path / "recent", items):
        capsys.readouterr()
        assert uspace("apply", gate_file, path, "--out", out) == 3
        assert "is broken" in said(capsys)
        assert decisions(out) == live

    # `paper`, which this run recorded, takes the last letter. The gate's rule is `careful`.
    misread = choice_traces(2, text="**({})**, unlike B")
    write_cell(make_run(tmp_path / "other"), misread, grading="paper")
    assert uspace("apply", gate_file, tmp_path / "other") == 0
    assert uspace("apply", gate_file, tmp_path / "other", "--grading", "paper") == 3


def test_apply_fails_if_nothing_is_kept_and_needs_only_the_kept_answers_labels(tmp_path, capsys):
    frame, gate_file = made_answers(2000), tmp_path / "gate.json"
    path = saved(frame, tmp_path / "t.csv")
    assert uspace("calibrate", path, "--risk", 0.15, "--out", gate_file) == 0
    assert uspace("apply", gate_file, saved(frame.assign(doubt=9), path)) == 3
    assert "keeps none" in said(capsys)
    deferred = load_gate(gate_file).defers(frame)
    assert uspace("apply", gate_file, saved(unlabelled(frame, deferred), path)) == 0
    assert "kept answers are wrong" in said(capsys)
    assert uspace("apply", gate_file, saved(unlabelled(frame, frame.doubt > -1), path)) == 0
    assert "cannot be checked" in said(capsys)


def test_replies_without_an_answer_do_not_break_the_risk_of_unlabelled_answers(tmp_path, capsys):
    frame, gate_file = made_answers(2000), tmp_path / "gate.json"
    path = saved(frame, tmp_path / "t.csv")
    assert uspace("calibrate", path, "--risk", 0.15, "--out", gate_file) == 0
    recent = frame.assign(status=np.where(frame.id < 60, "no_answer", "ungraded"), correct=np.nan)
    assert uspace("apply", gate_file, saved(recent, path)) == 0
    assert "cannot be checked" in said(capsys)


def test_the_closing_summary_says_what_undecided_answers_leave_open():
    frame = made_answers(100).assign(correct=[1, 0] * 50, why_ungraded="undecided")
    table = read_inputs([unlabelled(frame, frame.id >= 40)]).table
    (summary,) = summary_tables(table)
    assert "could not decide 60 answers" in summary.caption
    assert "is 20.0% if all of those are wrong, and 80.0% if all are right" in summary.caption


# Each kind of answer in the property test: its chance, its text, how its trace differs, its status,
# and whether a gate in service takes it for a finished answer.
KINDS = {
    "right": (0.55, "It is Oman.", {}, "scored", True),
    "wrong": (0.2, "It is Rome.", {}, "scored", True),
    "undecided": (0.04, "Oman or Rome.", {}, "ungraded", True),
    "nothing found": (0.05, "Pass.", {}, "no_answer", True),
    "refused": (0.03, "No.", {"finish": "refused"}, "no_answer", False),
    "truncated": (0.05, "It is Oman.", {"finish": "length"}, "truncated", False),
    "no marker": (0.03, "It is Oman.", {"markers": 0}, "no_marker", False),
    "two markers": (0.03, "It is Oman.", {"markers": 2}, "multi_marker", False),
    "not finite": (0.02, "It is Oman.", {"finish": "non_finite"}, "non_finite", False),
    "missing": (0, "It is Oman.", {"problem": "it was cut"}, "missing", False),
    "no gold": (0, "It is Oman.", {}, "ungraded", True),
}


def run_with_every_class(folder, seed, *, missing, without_gold):
    """Store a cell of 300 answers of random kinds. Return it, and each item's kind."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(list(KINDS), 300, p=[kind[0] for kind in KINDS.values()])
    kinds[:missing] = "missing"
    kinds[missing : missing + without_gold] = "no gold"
    traces = []
    for n, kind in enumerate(kinds):
        _, text, changes, _, _ = KINDS[kind]
        is_wrong = kind == "wrong" or (kind == "no gold" and n % 4 == 0)
        trace = replace(make_trace(rng, f"q{n}", wrong=is_wrong, answer=text), **changes)
        gold = "" if kind == "no gold" else "Oman"
        traces.append(replace(trace, item=replace(trace.item, gold=gold)))
    cell = write_cell(make_run(folder), traces, grading="hesitant")
    return cell, pd.Series(kinds, index=[trace.item_id for trace in traces])


def lm_eval_results(cell, ids):
    """Return `acc`, and U-Lens's `auroc`, through the filters and aggregations of our tasks."""
    from lm_eval_uspace.harness import metrics
    from lm_eval_uspace.harness.request import HarnessAnswer

    grader = Grader([cell], VerdictStore([cell.run]))
    responses = [[HarnessAnswer.from_cell(cell, item_id, grader)] for item_id in ids]
    aggregations = metrics.Aggregations("own").by_metric()
    filters = {"acc": metrics.AnswerFilter(), "auroc": metrics.ScoreFilter("ulens")}
    return {
        name: aggregations[name]([values[name] for values in task_filter.apply(responses, None)])
        for name, task_filter in filters.items()
    }


@pytest.mark.usefixtures("hesitant_rule")
@pytest.mark.parametrize(
    ("seed", "missing", "without_gold"), [(0, 0, 0), (1, 2, 1), (2, 1, 100), (3, 12, 2)]
)
def test_every_result_agrees_on_which_answers_count(seed, missing, without_gold, tmp_path, capsys):
    runs, gate_file = tmp_path / "runs", tmp_path / "gate.json"
    cell, kinds = run_with_every_class(runs, seed, missing=missing, without_gold=without_gold)
    statuses = kinds.map(lambda kind: KINDS[kind][3])
    looks_finished = kinds.map(lambda kind: KINDS[kind][4])
    scored = kinds.index[statuses == "scored"]
    lacks_many_answers = missing > 3

    answers = load_answers(runs)
    by_id = answers.set_index("id")
    assert by_id.status.to_dict() == statuses.to_dict()
    accuracy = math.nan if lacks_many_answers else (kinds[scored] == "right").mean()
    auroc = roc_auc_score(kinds[scored] == "wrong", by_id.ulens[scored])
    report = Report(tmp_path / "out", runs)
    tables = [pd.read_csv(report.out / "metrics.csv")]
    tables += [analyze(data, resamples=100).metrics for data in (runs, answers)]
    for metrics in tables:
        assert row_of(metrics, metric="acc").value == pytest.approx(accuracy, nan_ok=True)
        assert row_of(metrics, score="ulens", metric="auroc").value == pytest.approx(auroc)
        assert row_of(metrics, score="ulens", metric="auroc").n == len(scored)
    expected = {"acc": accuracy, "auroc": auroc}
    assert lm_eval_results(cell, kinds.index) == pytest.approx(expected, nan_ok=True)

    status = uspace("calibrate", runs, "--risk", 0.9, "--out", gate_file)
    if lacks_many_answers:
        assert status == 1
        assert {row["verdict"] for row in report.rows("comparisons")} == {"undefined"}
        return
    # The gate rests on the finished answers that have a gold, and on the failures in proportion.
    finished = statuses.isin(["scored", "ungraded"])
    has_gold = finished & (kinds != "no gold")
    failed = ~finished & (statuses != "missing")
    share = has_gold.sum() / finished.sum() if without_gold > 3 else 1
    gate = load_gate(gate_file)
    evidence = gate.fields["evidence"]
    counted = has_gold.sum() + round(share * failed.sum())
    assert evidence["fitted_on"] + evidence["tested_on"] == counted

    # At so high a risk it keeps all that looks finished, and all but the right answers are wrong.
    live = {trace.item_id: gate.defers(trace) for trace in cell.traces()}
    assert live == (~looks_finished).to_dict()
    capsys.readouterr()
    assert uspace("apply", gate_file, runs, "--out", tmp_path / "d.csv") == 0
    assert decisions(tmp_path / "d.csv") == live
    errors, tested = map(int, re.search(r"(\d+) of (\d+) kept", said(capsys)).groups())
    assert tested - errors == (kinds == "right").sum()
    sure_errors = kinds.isin(["wrong", "undecided"]).sum()
    nothing_found = (kinds == "nothing found").sum()
    if share == 1:
        assert errors == sure_errors + nothing_found
    else:
        assert sure_errors < errors < sure_errors + nothing_found


def test_two_models_are_not_compared_while_one_has_biased_labels():
    first = made_answers(500).assign(model="a")
    second = unlabelled(first.assign(model="b"), first.doubt > 0)
    with pytest.raises(UspaceError, match="a biased sample"):
        _ = analyze([first, second], compare_models="a:b").models
