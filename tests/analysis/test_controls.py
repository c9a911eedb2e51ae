"""Controls other than length, and the built-in control `difficulty`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_cell, make_run
from reference_data import reference_file
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, analyze, length_controlled
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.difficulty import difficulty, weights_names
from lm_eval_uspace.analysis.numbers.pools import make_resamplers
from lm_eval_uspace.analysis.options import ReportOptions
from lm_eval_uspace.analysis.read.inputs import read_inputs


def simulate(seed, models="abcdef", n=300, seeds=(1,)):
    """Make answers to questions of varying hardness, with ties, gaps and truncated answers."""
    rng = np.random.default_rng(seed)
    hardness = 1.5 * rng.normal(size=n)
    frames = []
    for model in models:
        for sample in seeds:
            own_error = rng.normal(size=n)
            columns = {
                "model": model,
                "seed": sample,
                "id": np.arange(n),
                "status": np.where(rng.random(n) < 0.05, "truncated", "scored"),
                "correct": hardness + own_error < 0,
                "length": rng.integers(1, 500, n),
                "doubt": (hardness + own_error + rng.normal(size=n)).round(),
                "level": np.where(rng.random(n) < 0.05, np.nan, (3 * hardness).round()),
            }
            frames.append(pd.DataFrame(columns)[rng.random(n) < 0.97])
    return pd.concat(frames, ignore_index=True)


def slow_difficulty(answers, model, left_out=()):
    """Return for each id the mean, over the other models, of their share of wrong answers."""
    others = answers[(answers.status == "scored") & ~answers.model.isin([model, *left_out])]
    by_model = (~others.correct).groupby([others.id, others.model]).mean()
    return by_model.groupby("id").mean().round(9)


def slow_binned_auroc(wrong, score, control):
    """Average the AUROC over the control's deciles, as the length control does."""
    edges = np.quantile(control, np.linspace(0, 1, 11))
    bins = np.digitize(control, edges[1:-1])
    aurocs = []
    sizes = []
    for number in np.unique(bins):
        rows = bins == number
        if rows.sum() >= 20 and 0 < wrong[rows].sum() < rows.sum():
            aurocs.append(roc_auc_score(wrong[rows], score[rows]))
            sizes.append(rows.sum())
    return np.average(aurocs, weights=sizes)


def controls_of(data, **options):
    table = analyze(data, resamples=100, **options).controls
    return table.set_index(["model", "control", "score", "metric"]).sort_index()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_controlled_aurocs_equal_slow_versions(seed):
    answers = simulate(seed, seeds=(1, 2))
    results = controls_of(answers, control="Level")
    scored = answers[(answers.model == "c") & (answers.status == "scored")]
    scored = scored.assign(difficulty=scored.id.map(slow_difficulty(answers, "c")))
    for control in ("level", "difficulty"):
        usable = scored.dropna(subset=control)
        for score in ("doubt", "length", control):
            binned = []
            balanced = []
            for _, cell in usable.groupby("seed"):
                arrays = ~cell.correct.to_numpy(), cell[score].to_numpy(), cell[control].to_numpy()
                binned.append(slow_binned_auroc(*arrays))
                balanced.append(length_controlled(*arrays, balanced=True))
            rows = results.loc["c", control, score]
            assert rows.value["auroc_lc"] == pytest.approx(np.mean(binned))
            assert rows.value["auroc_bal"] == pytest.approx(np.mean(balanced))
            assert rows.n["auroc_lc"] == len(usable)


def test_the_control_length_gives_the_length_controlled_results():
    report = analyze(simulate(0, models="a"), control="length", resamples=100)
    both = report.controls.merge(report.metrics, on=["score", "metric"], suffixes=("", "_usual"))
    assert len(both) == 6
    for column in ("value", "low", "high", "n"):
        assert both[column].tolist() == pytest.approx(both[f"{column}_usual"].tolist())


def test_difficulty_can_leave_out_a_family():
    answers = simulate(0, models="abcdefg", n=40, seeds=(1, 2, 3))
    cells = read_inputs([answers]).table.cells
    families = {model: model for model in "abcdefg"} | {"b": "a"}
    values = difficulty(make_resamplers(cells), group_of=families)
    expected = slow_difficulty(answers, "a", left_out=["b"])[list(map(int, cells[0].ids))]
    assert values[cells[0].info.key] == pytest.approx(expected.to_numpy())


def test_another_setting_of_the_same_weights_does_not_count():
    answers = simulate(0)
    again = answers[answers.model == "a"].assign(model="a [block=2]")
    with_copy = controls_of(pd.concat([answers, again]))
    pd.testing.assert_frame_equal(with_copy.drop("a [block=2]"), controls_of(answers))


def test_runs_are_of_the_same_weights_by_their_hash(tmp_path):
    for model in ("first", "second"):
        make_cell(make_run(tmp_path, model=model), 3)
    make_cell(make_run(tmp_path, model="first", temperature=1.0), 3)
    names = weights_names(read_inputs([tmp_path]).table)
    assert len(names) == 3
    assert len(set(names.values())) == 2


def test_difficulty_needs_five_other_models():
    answers = simulate(0, models=["a", "a [block=2]", "b", "c", "d", "e"], n=30)
    assert controls_of(answers).empty
    with pytest.raises(UspaceError, match="needs 6 models"):
        analyze(answers, control="difficulty")


@pytest.mark.slow
def test_a_tables_own_difficulty_is_used():
    answers = simulate(0)
    expected = controls_of(answers, control="level").loc["a", "level", "doubt"]
    actual = controls_of(answers.rename(columns={"level": "Difficulty"}), control="difficulty")
    pd.testing.assert_frame_equal(actual.loc["a", "Difficulty", "doubt"], expected)


def test_a_control_may_look_like_an_id_or_be_infinite():
    answers = simulate(0, models="a").rename(columns={"level": "level_id"})
    expected = controls_of(answers, control="level_id")
    largest = answers.level_id.max()
    infinite = controls_of(answers.replace({"level_id": {largest: np.inf}}), control="level_id")
    assert len(expected) == 6
    assert infinite.value.tolist() == pytest.approx(expected.value.tolist(), abs=0.002)


def test_a_control_that_is_no_column_of_numbers_is_refused():
    with pytest.raises(UspaceError, match="Choose from difficulty, length, doubt, level"):
        analyze(simulate(0, models="a").assign(subject="law"), control="subject")


@pytest.mark.slow
def test_only_a_score_that_knows_the_answers_own_error_survives():
    rng = np.random.default_rng(0)
    answers = simulate(1, models="abcdefgh", n=4000).drop(columns=["doubt", "level"])
    of_model = answers[answers.model == "a"]
    noise = rng.normal(size=(2, len(of_model)))
    answers["only_difficulty"] = of_model.id.map(slow_difficulty(answers, "a")) + 0.2 * noise[0]
    answers["own_error"] = ~of_model.correct + noise[1]
    scored = answers[(answers.model == "a") & (answers.status == "scored")].dropna()
    balanced = controls_of(answers).loc["a", "difficulty"].xs("auroc_bal", level="metric").value

    assert roc_auc_score(~scored.correct, scored.only_difficulty) > 0.8
    assert balanced["only_difficulty"] == pytest.approx(0.5, abs=0.03)
    raw = roc_auc_score(~scored.correct, scored.own_error)
    assert balanced["own_error"] == pytest.approx(raw, abs=0.03)


@pytest.mark.slow
def test_the_report_shows_a_control_and_a_cone_under_equal_entropy(tmp_path, capsys):
    run = make_run(tmp_path / "runs")
    make_cell(run, 260)
    report = Report(tmp_path / "out", run.path, "--control", "msp")
    items = pd.read_csv(tmp_path / "out" / "items.csv")
    expected = length_controlled(
        1 - items.correct, items.a_cone, items.think_entropy, balanced=True
    )
    where = {"control": "think_entropy", "score": "a_cone", "metric": "auroc_bal"}
    assert report.number("controls", **where) == pytest.approx(expected)
    assert f"equal entropy, A-cone has a balanced AUROC of {100 * expected:.1f}" in report.text
    assert "What does a score know beyond MSP?" in capsys.readouterr().out


@pytest.mark.slow
def test_the_published_values_of_two_among_84_models():
    score = "mean_token_probability"
    options = ReportOptions(confidence=[score], control=["length"], resamples=100)
    analysis = Analysis([reference_file("mmlu_pro_84_models.parquet")], options)
    expected = {
        "Qwen3-8B-think": [0.7681, 0.7531, 0.7514, 0.9150, 0.5992],
        "gpt-4o-2024-08-06": [0.6453, 0.6867, 0.5160, 0.9116, 0.6230],
    }
    # Difficulty comes from all models, but only two need to be resampled.
    scopes = [scope for scope in analysis.unfitted_layout.tasks if scope.model in expected]
    keys = [scope.cells[0].info.key for scope in scopes]
    by_length, by_difficulty = (
        replace(control, values={key: control.values[key] for key in keys})
        for control in analysis.controls.values()
    )
    assert len(scopes) == 2
    for scope in scopes:
        estimates = [
            by_length.estimate(scope, score, "auroc"),
            by_length.estimate(scope, score, "auroc_lc"),
            by_difficulty.estimate(scope, score, "auroc_lc"),
            by_difficulty.estimate(scope, "difficulty", "auroc"),
            by_difficulty.estimate(scope, "difficulty", "auroc_lc"),
        ]
        values = [estimate.value for estimate in estimates]
        assert values == pytest.approx(expected[scope.model], abs=5e-5)
