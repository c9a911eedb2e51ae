"""The fitted scores, and the gate from labelled answers to a decision."""

import csv
import json
import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from driving import run_process
from made_runs import Report, make_cell, make_columns, make_run, write_table
from places import TESTS
from reference_data import reference_file
from scipy.stats import binom, norm
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lm_eval_uspace import UspaceError, auroc, load_gate
from lm_eval_uspace.analysis import gate_description
from lm_eval_uspace.analysis.cell_info import CellInfo
from lm_eval_uspace.analysis.gate_threshold import CalibrationData, calibrate
from lm_eval_uspace.analysis.numbers.fitted import with_fitted_scores
from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.stats import logistic, risk
from lm_eval_uspace.cli import main

pytestmark = pytest.mark.slow


def seeds_of_one_task(seed=0, *, seeds="123", own_ids=False, has_ids=True, reversed_item=None):
    """Labels are coin flips, but an item has the same label and features under each seed.

    With `own_ids`, each seed names the items otherwise.
    """
    n, width = 300, 200
    rng = np.random.default_rng(seed)
    wrong = rng.random(n) < 0.5
    states = rng.normal(size=(n, width)).astype(np.float32)
    scores = {"length": rng.integers(5, 99, n)} | {f"s{k}": states[:, k] for k in range(width)}
    if reversed_item is not None:
        wrong[reversed_item] ^= True
    cells = []
    for name in seeds:
        info = CellInfo("m", "t", name, Path(), has_ids=has_ids, states=states)
        ids = [f"{name if own_ids else ''}q{i}" for i in range(n)]
        status = ["scored"] * n
        cells.append(RawCell.from_columns(info, ids=ids, status=status, wrong=wrong, scores=scores))
    return build_table(cells)


def fitted_aurocs(table):
    cells = with_fitted_scores(table).cells
    return [
        np.mean([auroc(cell.wrong, cell.scores[name]) for cell in cells])
        for name in ("combined", "probe")
    ]


def test_shuffled_labels_are_at_chance_and_a_leak_across_seeds_would_show():
    """One cross-fitted AUROC of 300 items has an s.d. of about 0.05, so ten are averaged."""

    def mean_aurocs(**layout):
        return np.mean([fitted_aurocs(seeds_of_one_task(seed, **layout)) for seed in range(10)], 0)

    assert np.abs(mean_aurocs(seeds="1") - 0.5).max() < 0.04
    assert np.abs(mean_aurocs() - 0.5).max() < 0.04
    assert np.abs(mean_aurocs(own_ids=True, has_ids=False) - 0.5).max() < 0.04
    assert mean_aurocs(own_ids=True).min() > 0.65


def test_an_items_own_labels_never_reach_its_score():
    before = with_fitted_scores(seeds_of_one_task()).cells[1]
    after = with_fitted_scores(seeds_of_one_task(reversed_item=7)).cells[1]
    for name in ("combined", "probe"):
        same = before.scores[name] == after.scores[name]
        assert same[7]
        assert same.mean() < 0.3


def test_combined_is_scikit_learns_pipeline_on_ranks_within_and_across_tasks(tmp_path):
    columns = make_columns([("m", "a", 1), ("m", "a", 2), ("m", "b", 1)])
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    rows = report.rows("items")
    x = np.array(
        [[float(r["good"]), float(r["noise"]), math.log1p(float(r["length"]))] for r in rows]
    )
    y, is_a = (np.array([r[k] == v for r in rows]) for k, v in (("correct", "0"), ("task", "a")))
    held = logistic.hash_buckets([r["id"] for r in rows], 5, "fold") == 2
    for name, seen, tested in (
        ("combined", is_a & ~held, is_a & held),
        ("combined_transfer", ~is_a, is_a),
    ):
        mid_ranks = ((x[:, None] > x[seen]) + (x[:, None] == x[seen]) / 2).sum(1) + 0.5
        normal = norm.ppf(mid_ranks / (seen.sum() + 1))
        if name == "combined":  # Two seeds give it 20 wrong answers for each of six weights.
            normal = np.hstack([normal, normal**2])
        fit = make_pipeline(StandardScaler(), LogisticRegression()).fit(normal[seen], y[seen])
        found = np.array([float(row[name]) for row in rows])[tested]
        assert found == pytest.approx(fit.predict_proba(normal[tested])[:, 1], abs=1e-6)
    assert "needs labels" in report.text
    assert "do not include how the fit would vary" in report.text
    assert {row["first"] for row in report.rows("comparisons")} == {"good", "noise"}
    again = Report(tmp_path / "again", tmp_path / "out" / "items.csv")
    assert again.rows("items") == rows
    assert "needs labels" in again.text

    chance = np.array([float(row["combined"]) for row in rows])[~is_a]
    bins = report.rows("calibration", task="b")
    assert float(bins[0]["brier"]) == pytest.approx(np.mean((chance - y[~is_a]) ** 2))
    gaps = [abs((chance - y[~is_a])[(chance * 10).astype(int) == k].sum()) for k in range(10)]
    assert float(bins[0]["calibration_error"]) == pytest.approx(sum(gaps) / 250)
    errors = np.cumsum(y[~is_a][np.argsort(x[~is_a, 0])]) / np.arange(1, 251)
    expected = (np.flatnonzero(errors <= 0.1).max() + 1) / 250
    assert report.number("risks", "kept", task="b", score="good", risk="0.1") == expected


def test_a_users_own_column_named_probe_is_an_ordinary_score(tmp_path):
    columns = make_columns([("m", "a", 1)])
    columns["probe"] = columns.pop("good")
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    assert report.rows("comparisons", first="probe")
    assert report.number("metrics", score="combined", metric="auroc") > 0.8


def test_a_score_that_many_answers_lack_is_left_out_of_the_fit_and_named(tmp_path, capsys):
    columns = make_columns([("m", "t", 1)], n=600)
    columns["rare"] = ["" if i % 3 else value for i, value in enumerate(columns["noise"])]
    columns["noise"] = ["" if i % 10 == 0 else value for i, value in enumerate(columns["noise"])]
    report = Report(tmp_path / "out", path := write_table(tmp_path / "t.csv", columns))
    assert report.number("metrics", "n", score="combined", metric="auroc") == 540
    assert calibrated(path, tmp_path / "g.json").fields["scores"] == ["good", "noise"]
    assert "lack a finite value: rare" in report.text
    assert "lack a finite value: rare" in capsys.readouterr().out


def test_a_run_gets_a_probe_on_its_states(tmp_path):
    make_cell(make_run(tmp_path / "runs"), 250)
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert report.number("metrics", score="probe", metric="auroc") > 0.8
    assert report.number("metrics", score="length", metric="auroc_bal") == 0.5


def test_p_values_are_exact_and_the_error_is_handed_on_only_by_tests_that_pass():
    kept, errors = np.array([0, 30, 500]), np.array([0, 0, 41])
    assert risk.p_values(kept, errors, 0.1) == pytest.approx([1, 0.9**30, binom.cdf(41, 500, 0.1)])
    assert risk.highest_passing_threshold(np.array([0, 0.04, 0.04, 0.09, 0.2, 0]), [1, 2], 0.9) == 3
    assert risk.highest_passing_threshold(np.array([0, 0.06, 0.04, 0.09, 0.2, 0]), [1, 2], 0.9) == 2
    assert risk.highest_passing_threshold(np.array([0, 0.06, 0.06, 0]), [1, 2], 0.9) is None


@pytest.mark.parametrize("seeds", [1, 5])
def test_the_true_risk_is_missed_no_more_often_than_the_level_allows(seeds):
    """The score is useless and the error rate just above the risk, so any gate is a miss."""
    rng, misses = np.random.default_rng(0), 0
    items = [("t", str(i)) for i in range(300)] * seeds
    names = [str(seed) for seed in range(seeds) for _ in range(300)]
    for _ in range(200):
        wrong, features = (
            np.tile(rng.random(300) < 0.201, seeds),
            np.tile(rng.normal(size=(300, 2)), (seeds, 1)),
        )
        misses += (
            calibrate(CalibrationData(features, wrong, items, names), 0.2, 0.9).threshold
            is not None
        )
    assert misses <= 20


def test_on_real_answers_it_keeps_half_and_holds_its_risk(tmp_path):
    script = TESTS.parent / "benchmarks" / "gate.py"
    published = pd.read_csv(reference_file("qwen3_mmlu_pro/Qwen3-8B-think.csv.gz"))
    # In this file, a blank verdict stands for a reply without a final answer.
    published["status"] = np.where(published.correct.isna(), "no_answer", "scored")
    table = tmp_path / "answers.csv"
    published.to_csv(table, index=False)
    said = run_process(sys.executable, script, table, "--column", "length=token_length").stdout
    _, _, kept, _, misses, _ = said.splitlines()[-1].split("|")
    assert float(kept.split()[0]) >= 50
    assert int(misses) <= 10


@pytest.fixture
def table(tmp_path):
    columns = make_columns([("m", "t", 1)], n=1500)
    columns["sure"], columns["tokens"] = -columns.pop("good"), columns.pop("length")
    return write_table(tmp_path / "t.csv", columns)


def calibrated(path, out, *more, risk=0.15):
    assert main(["calibrate", str(path), "--risk", str(risk), "--out", str(out), *more]) == 0
    return load_gate(out)


FLAGS = ("--column", "length=tokens", "--confidence", "sure")


def test_a_gate_takes_values_as_the_table_had_them(table, tmp_path, capsys):
    gate = calibrated(table, tmp_path / "gate.json", *FLAGS)
    said = " ".join(capsys.readouterr().out.split())
    assert "at most 15% of the answers" in said
    assert "1,500 labelled items" in said
    with table.open() as file:
        rows = [{**row, "length": row["tokens"]} for row in csv.DictReader(file)]
    tested = [r for r in rows if logistic.hash_buckets([("t", r["id"])], 3, "gate")[0]]
    kept = [row for row in tested if not gate.defers(row)]
    evidence = json.loads((tmp_path / "gate.json").read_text())["evidence"]
    assert (evidence["kept"], evidence["wrong_among_kept"]) == (
        len(kept),
        sum(r["correct"] == "0" for r in kept),
    )
    assert len(kept) > 300
    assert evidence["wrong_among_kept"] < 0.15 * len(kept)
    sure = {"sure": 3.0, "noise": 0, "length": 100}
    assert gate.probability(sure) < 0.05
    assert gate.defers(sure) is False
    for change in (
        {"sure": math.inf},
        {"noise": None},
        {"length": -2},
        {"sure": math.nan},
        {"status": "truncated"},
    ):
        assert gate.defers(sure | change) is True
        assert math.isnan(gate.probability(sure | change))
    assert gate.defers({"sure": 3.0, "length": 100})
    with pytest.raises(UspaceError, match="one dict"):
        gate.defers([sure])
    code = "import sys, lm_eval_uspace as u; u.load_gate(sys.argv[1]).defers({}); "
    code += "print('torch' in sys.modules)"
    assert run_process(sys.executable, "-c", code, tmp_path / "gate.json").stdout == "False\n"


def test_a_confident_reply_without_an_answer_counts_against_the_risk(tmp_path):
    """Its scores do not show that it has no answer, so a gate that is given them would keep it."""
    rng = np.random.default_rng(0)
    doubt = rng.normal(size=3000)
    status = np.where(rng.random(3000) < 0.3, "no_answer", "scored")
    correct = np.where(status == "scored", (doubt < 1).astype(int).astype(str), "")
    columns = {"id": range(3000), "status": status, "correct": correct, "length": [9] * 3000}
    table = write_table(tmp_path / "t.csv", {**columns, "doubt": doubt})
    sure = {"doubt": -1, "length": 9}
    assert calibrated(table, tmp_path / "strict.json", risk=0.1).defers(sure)
    lax = calibrated(table, tmp_path / "lax.json", risk=0.4)
    assert not lax.defers(sure)
    assert lax.defers(sure | {"status": "no_answer"})


@pytest.mark.parametrize(
    ("n", "risk", "need"),
    [(12, 0.1, "at least 44"), (900, 0.001, "too weak"), (150, 0.1, "too few")],
)
def test_a_gate_that_keeps_nothing_says_what_is_needed(n, risk, need, tmp_path, capsys):
    columns = make_columns([("m", "t", 1)], n=n)
    if need == "too weak":
        del columns["good"]
    gate = calibrated(write_table(tmp_path / "t.csv", columns), tmp_path / "g.json", risk=risk)
    said = " ".join(capsys.readouterr().out.split())
    assert "keeps nothing" in said
    assert need in said
    assert gate.defers({"good": -9, "noise": 0, "length": 1})


@pytest.mark.parametrize(
    ("n_kept", "rate", "advice"),
    [
        (30, 0.1, "too close"),
        (30, 5 / 30, "too close"),
        (30, 0.2, "too weak"),
        (3000, 0.12, "too weak"),
    ],
)
def test_scores_are_called_too_weak_only_if_the_errors_show_it(n_kept, rate, advice):
    """At a rate of 10%, the chance of at least 5 errors in 30 is 0.18, and of 6 it is 0.07."""
    candidates = [gate_description._Candidate(n_kept, rate)]
    assert advice in gate_description._advise_for_high_error_rate(candidates, risk=0.1, level=0.9)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "Cannot read"),
        (lambda text: "[]", "Cannot read"),
        (lambda text: text.replace('"threshold": 0.', '"threshold": 0.9'), "has changed"),
        (lambda text: text.replace('"weights"', '"w"'), "has changed"),
        (lambda text: text.replace('"length_unit": "', '"length_unit": "words'), "has changed"),
        (lambda text: text.replace('"length_unit"', '"unit"'), "has changed"),
        (lambda text: text.replace('"columns": {', '"columns": {"x": "y", '), "has changed"),
        (lambda text: text.replace('"format": 3', '"format": 2'), "has changed"),
        (lambda text: text.replace('"fit"', '"f"'), "has no 'fit'"),
        (lambda text: text.replace('"format": 3', '"format": 4'), "Upgrade"),
    ],
)
def test_a_damaged_gate_is_a_clear_error(damage, cause, table, tmp_path):
    calibrated(table, path := tmp_path / "gate.json", *FLAGS)
    path.write_text(text := json.dumps(json.loads(path.read_text())), encoding="utf-16")
    assert load_gate(path).defers({})
    path.write_text(damage(text))
    with pytest.raises(UspaceError, match=cause):
        load_gate(path)


def test_bad_arguments_and_several_models_are_refused(tmp_path, capsys):
    path = write_table(tmp_path / "t.csv", make_columns([("a", "t", 1), ("b", "t", 1)]))
    for words, fix in (
        (["--risk", "10"], "0.1 for 10%"),
        (["--risk", "0.1"], "'a', 'b'"),
        (["--risk", "0.1", "--out", str(path)], "an input"),
    ):
        assert main(["calibrate", str(path), "--out", str(tmp_path / "g.json"), *words]) == 1
        assert fix in capsys.readouterr().err
    assert calibrated(path, tmp_path / "g.json", "--model", "b").fields["holds_for"]["model"] == "b"


def test_a_monotone_scale_changes_nothing(tmp_path):
    kept = []
    for name in ("heavy_tailed_score", "heavy_tailed_score.logged"):
        gate = calibrated(TESTS / "fixtures/field" / f"{name}.csv", tmp_path / "g.json", risk=0.1)
        kept.append(gate.fields["evidence"]["kept"] / gate.fields["evidence"]["tested_on"])
    assert kept[0] == pytest.approx(kept[1], abs=0.005)
    assert kept[0] > 0.637


def test_own_scores_are_named_or_chosen_and_can_be_removed(tmp_path, capsys):
    make_cell(make_run(runs := tmp_path / "runs"), 600)
    (tmp_path / "mine.py").write_text(
        "def mine(t):\n    return ('Rome' in t.answer) + t.entropy[0] / 99"
    )
    assert main(["score", str(runs), "--add", f"{tmp_path}/mine.py:mine"]) == 0
    plain = calibrated(runs, tmp_path / "g.json", risk=0.1)
    assert "extra step to compute: mine. --scores" in " ".join(capsys.readouterr().out.split())
    gate = calibrated(runs, tmp_path / "g.json", "--scores", "Mine,ulens", risk=0.1)
    assert gate.fields["scores"] == ["mine", "ulens"]
    assert "def " not in json.dumps(gate.fields)
    assert gate.fields["evidence"]["kept"] > plain.fields["evidence"]["kept"]
    assert "extra step to compute: mine" in Report(tmp_path / "out", runs).text
    chosen = Report(tmp_path / "out", runs, "--scores", "mine")
    assert chosen.number("metrics", score="combined", metric="auroc") > 0.99
    again = Report(tmp_path / "again", tmp_path / "out/items.csv", "--scores", "msp")
    assert again.number("metrics", score="combined", metric="auroc") < 0.9
    for words, cause in (
        (["calibrate", runs, "--risk", "0.1", "--scores", "mien"], "Choose from"),
        (["calibrate", again.out / "items.csv", "--risk", "0.1", "--scores", "probe"], "itself"),
        (["score", runs, "--remove", "ulens"], "can be removed: mine"),
    ):
        assert main([*map(str, words)]) == 1
        assert cause in capsys.readouterr().err
    assert main(["score", str(runs), "--remove", "mine"]) == 0
    assert "mine" not in Report(tmp_path / "out", runs).rows("items")[0]


def test_a_dataframe_gets_a_decision_for_each_row(table, tmp_path):
    gate = calibrated(table, tmp_path / "gate.json", *FLAGS)
    frame = pd.read_csv(table).rename(columns={"tokens": "length"})[:50]
    one_by_one = [gate.defers(row) for _, row in frame.iterrows()]
    assert gate.defers(frame).tolist() == one_by_one
    assert len(set(one_by_one)) == 2
    assert [reason is None for reason in gate.reason(frame)] == (~gate.defers(frame)).tolist()
    for bad, cause in (
        (frame.drop(columns="sure"), "no column sure"),
        (frame.to_dict("list"), "lists"),
    ):
        with pytest.raises(UspaceError, match=cause):
            gate.defers(bad)
