"""`--cascade`: accuracy against cost, and whether the best score beats length and random choice."""

import numpy as np
import pandas as pd
import pytest
from made_runs import Report
from reference_data import reference_file

from lm_eval_uspace import UspaceError, analyze
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.options import ReportOptions


def simulate(seed, n=120, seeds=(1,), names=("small", "large")):
    """Make two models' answers, with ties, gaps and truncated answers. `good` knows the errors."""
    rng = np.random.default_rng(seed)
    frames = []
    for model, accuracy in zip(names, (0.5, 0.85), strict=True):
        for sample in seeds:
            correct = rng.random(n) < accuracy
            good = (rng.normal(size=n) - 2 * correct).round()
            columns = {
                "model": model,
                "seed": sample,
                "id": np.arange(n),
                "status": np.where(rng.random(n) < 0.08, "truncated", "scored"),
                "correct": correct,
                "length": 10 * rng.integers(1, 20, n),
                "good": np.where(rng.random(n) < 0.05, np.nan, good),
                "noise": np.where(rng.random(n) < 0.05, np.inf, rng.normal(size=n)),
            }
            frames.append(pd.DataFrame(columns)[rng.random(n) < 0.95])
    return pd.concat(frames, ignore_index=True)


def slow_point(answers, seed, score, share, prices=(1, 1)):
    """Return the accuracy and the cost, from each question's chance of being handed on."""
    answers = answers.assign(right=answers.correct & (answers.status == "scored"), random=0.0)
    second = answers[answers.model == "large"].groupby("id")[["right", "length"]].mean()
    first = answers[(answers.model == "small") & (answers.seed == seed)]
    both = first.join(second.add_suffix("_second"), on="id", how="inner")
    goes_first = (both.status != "scored") | both[score].isna()
    keys = [
        (1, 0) if early else (0, value)
        for early, value in zip(goes_first, both[score], strict=True)
    ]
    handed_on = round(round(share * len(both), 9))
    chances = []
    for key in keys:
        ahead = sum(other > key for other in keys)
        chances.append(np.clip((handed_on - ahead) / keys.count(key), 0, 1))
    chance = np.array(chances)
    accuracy = (chance * both.right_second + (1 - chance) * both.right).mean()
    cost = prices[0] * both.length.sum() + prices[1] * (chance * both.length_second).sum()
    return accuracy, cost / (prices[1] * both.length_second.sum())


def analysis_of(answers, cascade="small:large", **options):
    keywords = {"cascade": cascade, "resamples": 100, **options}
    return Analysis([answers], ReportOptions.from_keywords(keywords))


def verdicts(answers):
    (cascade,) = analysis_of(answers).cascades
    return [comparison.verdict for comparison in cascade.against_nulls.values()]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "seeds"), [(0, [1]), (1, [1]), (2, [1, 2])])
def test_accuracy_and_cost_equal_a_slow_version(seed, seeds):
    answers = simulate(seed, n=60, seeds=seeds)
    table = analyze(answers, cascade="small:large", cost={"small": 2, "large": 9}).cascade
    assert list(table.columns) == ["task", "score", "share", "accuracy", "low", "high", "cost"]
    assert list(table.score.unique()) == ["good", "noise", "length", "random"]
    for row in table.itertuples():
        points = [slow_point(answers, each, row.score, row.share, (2, 9)) for each in seeds]
        assert [row.accuracy, row.cost] == pytest.approx(np.mean(points, axis=0))
        assert row.low < row.accuracy < row.high


def test_the_intervals_resample_questions():
    answers = simulate(0, n=400)
    (cascade,) = analysis_of(answers, resamples=1000).cascades
    alone = cascade.curves["good"].accuracies[0]
    binomial = np.sqrt(alone.value * (1 - alone.value) / cascade.n)
    assert alone.stderr == pytest.approx(binomial, rel=0.1)


def test_mean_accuracy_is_the_area_under_accuracy_against_cost():
    columns = {"model": ["small"] * 2 + ["large"] * 2, "id": [1, 2, 1, 2], "correct": [0, 1, 1, 1]}
    answers = pd.DataFrame(columns).assign(length=[1, 1, 30, 10], doubt=[1, 0, 0, 0])
    (cascade,) = analysis_of(answers).cascades
    # Accuracy rises from 0.5 to 1 over three quarters of the budget, and then stays.
    assert cascade.curves["doubt"].mean_accuracy == pytest.approx(0.75 * 0.75 + 0.25)
    assert "needs 20 questions" in cascade.reason


def test_a_score_that_knows_the_errors_beats_both_nulls():
    assert verdicts(simulate(0, n=400)) == ["better", "better"]


@pytest.mark.slow
def test_the_best_of_several_useless_scores_rarely_beats_random_choice():
    wins = 0
    for seed in range(40):
        answers = simulate(seed).drop(columns=["good", "noise"])
        answers[list("wxyz")] = np.random.default_rng(seed + 100).normal(size=(len(answers), 4))
        wins += verdicts(answers)[1] == "better"
    assert wins <= 2


def test_a_gain_that_only_spends_more_tokens_is_no_gain():
    # The score finds the questions that gain twice as often, and those cost ten times as much.
    is_long = np.arange(2000) % 2 == 0
    wrong = np.random.default_rng(0).random(2000) < np.where(is_long, 0.4, 0.2)
    first = pd.DataFrame({"model": "small", "correct": ~wrong, "length": 1, "doubt": 1.0 * is_long})
    second = first.assign(model="large", correct=True, length=np.where(is_long, 100, 10))
    assert verdicts(pd.concat([first, second]).rename_axis("id")) == ["worse", "worse"]


def test_a_verdict_that_undecided_answers_can_turn_depends_on_them():
    answers = simulate(0, n=600).drop(columns="noise").assign(why_ungraded="")
    undecided = (answers.model == "small") & (answers.id % 2 == 0)
    answers["correct"] = answers.correct.astype(float).mask(undecided)
    answers.loc[undecided, ["status", "why_ungraded", "good"]] = ["ungraded", "undecided", 9]
    assert verdicts(answers) == ["depends on the undecided answers"] * 2


def test_many_lacking_answers_give_no_curve():
    answers = simulate(0)
    answers.loc[:10, "status"] = "missing"
    (cascade,) = analysis_of(answers).cascades
    assert cascade.curves == {}
    assert "are missing" in cascade.reason


@pytest.mark.parametrize(
    ("cost", "prices"),
    [
        ("A=4,B=32", (4, 32)),
        ("qwen:32b=32, qwen:4b [t=0, k=5]=0.4", (0.4, 32)),
        (["4b=4", "32b=32"], (4, 32)),
        ("32b=8", (1, 8)),
    ],
)
def test_names_may_hold_colons_commas_and_equals_signs(cost, prices):
    names = ("qwen:4b [t=0, k=5]", "qwen:32b")
    plan = analysis_of(simulate(0, names=names), ":".join(names), cost=cost).cascade_plan
    assert (plan.first, plan.second) == names
    assert plan.prices == prices


@pytest.mark.parametrize("cost", ["4,32", "A=0,B=1", "A=nan", "A=1,A=2", "other=3", "A=0,5,B=2"])
def test_a_price_that_cannot_be_read_is_refused(cost):
    with pytest.raises(UspaceError, match="Cannot read --cost"):
        analysis_of(simulate(0), cost=cost)


def test_a_price_needs_a_cascade():
    with pytest.raises(UspaceError, match="Add --cascade"):
        analyze(simulate(0), cost="A=1")


def test_lengths_in_two_units_need_both_prices():
    answers = simulate(0)
    answers["length_unit"] = np.where(answers.model == "small", "tokens", "characters")
    with pytest.raises(UspaceError, match="in characters and tokens"):
        analysis_of(answers)
    assert analysis_of(answers, cost="A=4,B=8").cascade_plan.prices == (4, 8)


def test_answers_that_cannot_be_matched_are_refused():
    with pytest.raises(UspaceError, match="they share none"):
        analysis_of(simulate(0).drop(columns="id"))


@pytest.mark.slow
def test_the_report_has_a_sentence_and_a_plot_for_each_task(tmp_path):
    tasks = [simulate(seed, n=300).assign(task=task) for seed, task in enumerate(["law", "maths"])]
    pd.concat(tasks).rename(columns={"noise": "random"}).to_csv(
        tmp_path / "scores.csv", index=False
    )
    report = Report(tmp_path / "out", tmp_path / "scores.csv", "--cascade", "small:large")
    assert "on 2 of 2 tasks" in report.text
    assert report.text.count("the best score, good, beats length and beats random choice") == 2
    assert len(report.rows("cascade", task="law", score="random_score")) == 21
    assert (tmp_path / "out" / "figures" / "cascade-maths.pdf").exists()


@pytest.mark.slow
def test_the_published_values_of_two_qwen_models(tmp_path):
    models = ["Qwen3-4B-think", "Qwen3-32B-think"]
    path = reference_file("mmlu_pro_84_models.parquet")
    answers = pd.read_parquet(path, filters=[("model", "in", models)])
    score = "mean_token_probability"
    options = {"cascade": ":".join(models), "cost": "4B=4,32B=32", "confidence": score}
    table = analyze(answers, resamples=100, **options).cascade.set_index(["score", "share"])
    expected = {score: [0.7241, 0.5109], "length": [0.7005, 0.8297], "random": [0.7027, 0.4598]}
    for name, values in expected.items():
        assert table.loc[(name, 0.3), ["accuracy", "cost"]].tolist() == pytest.approx(
            values, abs=5e-5
        )
    assert table.accuracy["random"][[0, 1]].tolist() == pytest.approx([0.6739, 0.7480], abs=5e-5)
