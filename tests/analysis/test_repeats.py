"""A question that stands several times is one question, in folds, splits and resamples."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_cell, make_columns, make_run, write_table
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import interval, load_gate
from lm_eval_uspace.analysis.calibration import make_gate
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.analysis.stats.arrays import Observations, number_questions
from lm_eval_uspace.analysis.stats.bootstrap import mean_series, measure, resample
from lm_eval_uspace.cli import main
from lm_eval_uspace.harness.metrics import Aggregations


def test_a_resample_is_that_of_whole_questions():
    rng = np.random.default_rng(0)
    questions = number_questions(rng.integers(120, size=400))
    wrong, length = rng.random(400) < 0.4, rng.integers(1, 99, 400).astype(float)
    data = Observations(wrong, length, (wrong + rng.normal(size=400))[None], questions)
    metrics, count = ["auroc", "auroc_lc", "auroc_bal", "auprc"], questions.max() + 1
    found, means = (
        resample(data, metrics, 20, 7),
        mean_series(length[None], 20, 7, questions)[0, 1:],
    )
    for number, drawn in enumerate(np.random.default_rng(7).integers(count, size=(20, count))):
        rows = np.concatenate([np.flatnonzero(questions == one) for one in drawn])
        np.testing.assert_allclose(found[0, :, number], measure(data.take(rows), metrics)[0])
        assert found[0, 0, number] == pytest.approx(
            roc_auc_score(wrong[rows], data.scores[0, rows])
        )
        assert means[number] == pytest.approx(length[rows].mean())
    assert resample(data, ["auroc"], 20, 7)[0, 0] == pytest.approx(found[0, 0])


def test_copies_change_no_standard_error_in_lm_evals_table():
    rng, aggregate = np.random.default_rng(0), Aggregations("t").by_metric()
    wrong, score = rng.random(200) < 0.4, rng.normal(size=200)
    answers = [(bool(one), f"q{n}") for n, one in enumerate(wrong)]
    points = [(one, score[n], 5, question) for n, (one, question) in enumerate(answers)]
    assert aggregate["acc_stderr"](answers * 4) == pytest.approx(wrong.std(ddof=1) / 200**0.5)
    assert aggregate["auroc_stderr"](points * 4) == pytest.approx(
        interval(wrong, score).stderr, rel=0.1
    )


@pytest.mark.slow
def test_three_copies_give_the_figures_of_one_also_from_items_csv(tmp_path):
    cell = make_cell(make_run(tmp_path / "runs"), 240)
    once = Report(tmp_path / "once", tmp_path / "runs", "--resamples", 400)
    for trace in list(cell.traces()):
        for id_ in (f"{trace.item_id}-{copy}" for copy in "ab"):
            cell.plan([id_])
            cell.write(replace(trace, item=replace(trace.item, id=id_)))
    thrice = Report(tmp_path / "thrice", tmp_path / "runs", "--resamples", 400)
    assert "480 of 720 items repeat another's question" in thrice.text
    for score in ("ulens", "probe", "combined"):
        rows = [one.rows("metrics", score=score, metric="auroc")[0] for one in (once, thrice)]
        values, widths = zip(
            *((float(r["value"]), float(r["high"]) - float(r["low"])) for r in rows), strict=True
        )
        assert values[1] == pytest.approx(values[0], abs=0.01)
        assert widths[1] == pytest.approx(widths[0], rel=0.2)
    again = Report(tmp_path / "again", thrice.out / "items.csv", "--resamples", 400)
    assert again.rows("metrics") == thrice.rows("metrics")
    assert (
        main(["calibrate", str(tmp_path / "runs"), "--risk", "0.3", "--out", str(tmp_path / "g")])
        == 0
    )
    evidence = load_gate(tmp_path / "g").fields["evidence"]
    assert evidence["fitted_on"] + evidence["tested_on"] == 240


@pytest.mark.slow
def test_with_every_question_five_times_gates_miss_no_more_often_than_their_level():
    """The true risk is taken on a large new sample. By id alone, a fifth of these gates miss."""
    rng = np.random.default_rng(0)

    def sample(n):
        score = rng.normal(size=n)
        return score, rng.random(n) < expit(2 * score - 2)

    score_of_new, wrong_of_new = sample(40_000)
    order, misses, kept_any = np.argsort(score_of_new), 0, 0
    for _ in range(150):
        score, wrong = (np.repeat(column, 5) for column in sample(500))
        columns = {"id": [f"{n:04}" for n in range(2500)], "question": np.arange(2500) // 5}
        columns |= {"error": wrong, "length": 1, "score": score}
        inputs = read_inputs([pd.DataFrame(columns)])
        gate, _ = make_gate(inputs.table.cells, inputs, risk=0.1, level=0.9)
        grid = score_of_new[order][::200]
        kept = 200 * sum(not gate.defers({"length": 1, "score": value}) for value in grid)
        misses += kept and wrong_of_new[order[:kept]].mean() > 0.1
        kept_any += bool(kept)
    assert misses <= 15
    assert kept_any > 100


@pytest.mark.slow
def test_seeds_without_ids_get_an_interval_that_is_wide_enough(tmp_path):
    columns = make_columns([("m", "t", 1)])
    seeds = {name: [*values] * 4 for name, values in columns.items() if name != "id"}
    seeds["seed"] = np.repeat(range(4), 250)
    widths = []
    for name, table in (("one", columns), ("four", seeds)):
        made = Report(
            tmp_path / "out", write_table(tmp_path / f"{name}.csv", table), "--resamples", 400
        )
        (row,) = made.rows("averages", items="own", score="good", metric="auroc")
        widths.append(float(row["high"]) - float(row["low"]))
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def test_answers_to_one_question_give_no_interval():
    wrong = np.arange(40) % 2
    found = interval(wrong, wrong + np.arange(40) / 20, questions=["Why?"] * 40)
    assert found.value > 0.5
    assert np.isnan(found.low)
    assert "too few" in found.reason
