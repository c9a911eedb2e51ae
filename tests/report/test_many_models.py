"""A report on several or many models: its summary, its first screen and its size."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_columns, write_table
from report.test_page import Page

from lm_eval_uspace.report.content import answers
from lm_eval_uspace.report.content.notes import _set_similar_apart
from lm_eval_uspace.scores.choices import CHOICE_SCORES
from lm_eval_uspace.utils.formatting import percent


def report_on(folder, columns, *flags, figures=0):
    return Report(folder / "out", write_table(folder / "t.csv", columns), *flags, figures=figures)


def models_columns(n_models, n=250):
    return make_columns([(f"m{number:02}", "t", 1) for number in range(n_models)], n)


def mixed_columns():
    """Three models, of which only the first has U-Lens."""
    frame = pd.DataFrame(models_columns(3))
    frame["ulens"] = np.where(frame.model == "m00", frame.good + 0.5 * frame.noise, "")
    return frame.to_dict("list")


@pytest.mark.slow
def test_many_models_open_with_a_summary_and_one_plot(tmp_path, capsys):
    report = report_on(tmp_path, models_columns(10), figures=24)
    terminal = capsys.readouterr().out
    rows = report.rows("metrics", score="good", metric="auroc")
    aurocs = [100 * float(row["value"]) for row in rows]
    expected = f"{np.median(aurocs):.1f} ({min(aurocs):.1f} to {max(aurocs):.1f})"
    assert re.search(rf"^good +{re.escape(expected)}", terminal, re.MULTILINE)
    controlled = report.rows("controls", score="good", control="difficulty", metric="auroc_lc")
    median = 100 * np.median([float(row["value"]) for row in controlled])
    assert re.search(rf"^good .*  {median:.1f} \(.*\) +10$", terminal, re.MULTILINE)
    assert len(terminal.splitlines()) <= 36

    verdicts = [row["verdict"] for row in report.rows("best") if row["model"] != "all models"]
    n_better = verdicts.count("better")
    assert f"good is the score tested in all 10 models. It beats Length in {n_better} " in terminal

    first_screen = report.html.partition("<body>")[2].partition("<details")[0]
    plotted = re.findall(r'class="name"><a href="#model-\d+">(.*?)</a>', first_screen)
    assert plotted == [rows[index]["model"] for index in np.argsort(aurocs)[::-1]]
    assert not re.search("<details[^>]* open", report.html)
    plots = {path.name for path in (report.out / "figures").glob("*.pdf")}
    assert plots == {"auroc-across-models.pdf"}


@pytest.mark.slow
def test_the_terminal_keeps_the_summary_beside_two_means_over_models(tmp_path, capsys):
    cells = [(f"m{number}", task, 1) for number in range(9) for task in ("written", "ranked")]
    frame = pd.DataFrame(make_columns(cells, 250))
    for name in CHOICE_SCORES:
        frame[name] = np.where(frame.task == "ranked", frame.good, "")
    report_on(tmp_path, frame.to_dict("list"), "--compare", "good:noise")
    terminal = capsys.readouterr().out
    assert len(re.findall(r"^  all models", terminal, re.MULTILINE)) == 2
    assert "good is the score tested in all 18 pairs of model and task" in terminal


@pytest.mark.slow
def test_a_shown_fitted_score_does_not_lower_the_count_of_hidden_scores(tmp_path):
    columns = models_columns(9)
    captions = []
    for shown in ("length,good", "length,good,combined"):
        text = report_on(tmp_path, columns, "--show", shown).text
        captions.append(re.search(r"The report has \d+ more scores?", text)[0])
    assert captions[0] == captions[1]


@pytest.mark.slow
def test_a_controls_summary_blames_the_missing_answers_and_not_their_number(tmp_path):
    frame = pd.DataFrame(models_columns(7, n=400))
    is_missing = np.random.default_rng(0).random(len(frame)) < 0.1
    frame["status"] = np.where(is_missing, "missing", "scored")
    text = report_on(tmp_path, frame.to_dict("list"), "--control", "difficulty").text
    assert "Too many answers are missing or ungraded" in text
    assert "needs about 200" not in text


def test_each_line_names_the_score_that_it_judges(tmp_path, capsys):
    report = report_on(tmp_path, mixed_columns())
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Does a score beat length?"
    assert re.match(r"  m00, t: [\w ]+ for U-Lens", lines[1])
    assert re.match(r"  m01, t: [\w ]+ for good", lines[2])
    assert "| undefined" not in report.text
    assert report.rows("comparisons", model="m01", first="ulens", verdict="undefined")


def test_the_comparison_that_was_asked_for_leads(tmp_path, capsys):
    report = report_on(tmp_path, mixed_columns(), "--compare", "ulens:noise:auroc_lc")
    lines = capsys.readouterr().out.splitlines()
    gap = report.number("comparisons", "difference", model="m00", second="noise")
    assert lines[0] == "Does U-Lens beat noise in length-controlled AUROC?"
    assert lines[1].startswith(f"  m00, t: Yes for U-Lens: {100 * gap:+.1f} (")
    assert lines[2] == "  m01, t: Cannot be said for U-Lens: this model lacks U-Lens."
    assert "Does U-Lens beat length?" in report.text


@pytest.mark.slow
def test_the_highest_of_many_useless_scores_is_not_called_the_best(tmp_path):
    columns = models_columns(1, n=400)
    del columns["good"]
    rng = np.random.default_rng(0)
    columns |= {f"noise{number}": rng.normal(size=400).round(4) for number in range(40)}
    report = report_on(tmp_path, columns)
    assert "Which score is best? None is clearly better than chance." in report.text
    assert "best score" not in report.text


@pytest.mark.parametrize(
    ("n_wrong", "n_right", "answer"),
    [
        (2, 6, "Cannot be said. There are too few answers: a verdict needs 20 wrong answers"),
        (40, 19, "Cannot be said. There are too few answers: a verdict needs 20 right answers"),
        (20, 20, "mine. Its AUROC is 100.0"),
    ],
)
def test_no_score_is_the_best_on_too_few_answers(n_wrong, n_right, answer, tmp_path):
    rows = range(n_wrong + n_right)
    columns = {
        "id": rows,
        "correct": [0] * n_wrong + [1] * n_right,
        "length": [10 + row % 7 for row in rows],
        "mine": [1 - row / 100 for row in rows],
    }
    assert f"Which score is best? {answer}" in report_on(tmp_path, columns).text


def test_beating_a_length_that_is_below_chance_says_so(tmp_path):
    columns = models_columns(1, n=400)
    del columns["good"]
    columns["length"] = 100_000 // (columns["length"] + 1)
    report = report_on(tmp_path, columns)
    assert "Yes for noise, though it may be no better than chance" in report.text


def test_the_models_stand_side_by_side_with_intervals(tmp_path):
    report = report_on(tmp_path, models_columns(2))
    section = report.text.partition("## The models side by side")[2].partition("\n## ")[0]
    for metric in ("auroc", "auroc_lc"):
        (row,) = report.rows("metrics", model="m01", score="good", metric=metric)
        value, low, high = (100 * float(row[part]) for part in ("value", "low", "high"))
        assert f"| {value:.1f} ({low:.1f}, {high:.1f}) |" in section


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.047, "+4.7"), (0.0003, "+0.03"), (-0.000004, "-0.0004"), (0, "0.0"), (-1e-17, "0.0")],
)
def test_a_difference_has_enough_digits_to_show_its_sign(value, text):
    assert percent(value, signed=True) == text


def test_a_sample_of_the_answers_says_what_it_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "MOST_ANSWERS", 20)
    page = Page(report_on(tmp_path, models_columns(2, n=40)).html)
    assert len(json.loads(page.scripts[0])["rows"]) == 20
    assert "holds 20 of 80 answers: one in 4 of each model" in page.text
    assert "Every answer" not in page.text


def test_a_note_on_many_models_does_not_bury_the_others():
    models = [f"m-{letter}" for letter in "abcde"]
    repeated = [f"{model}: {n + 9} answers lack it." for n, model in enumerate(models)]
    main_notes, similar_notes = _set_similar_apart([*repeated, "Another."], set(models))
    assert main_notes == [*repeated[:3], "Another."]
    assert similar_notes == repeated[3:]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_budget_says_whether_the_finding_changes(is_reversed, tmp_path):
    columns = models_columns(1, n=800)
    del columns["noise"]
    if is_reversed:  # Then the score is useless on short answers, and perfect on long ones.
        wrong = 1 - columns["correct"]
        useless = 0.5 + 0.01 * (columns["good"] - 2 * wrong)
        columns["good"] = np.where(columns["length"] > 128, wrong, useless)
    report = report_on(tmp_path, columns)

    def gap(budget):
        where = {"budget": budget, "column": "auroc"}
        good, length = (report.number("budgets", score=s, **where) for s in ("good", "length"))
        return 100 * (good - length)

    assert gap("") > 0
    assert (gap("128") < 0) == is_reversed
    outcome = "changes with the budget" if is_reversed else "holds under smaller budgets"
    assert f"The finding {outcome}: good's AUROC minus Length's is {gap(''):+.1f}" in report.text
