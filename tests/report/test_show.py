"""`--show`, and the rows that are left out without it."""

import re

import pandas as pd
import pytest
from made_runs import Report, make_cell, make_columns, make_run

from lm_eval_uspace import UspaceError, analyze, scorer
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.options import ReportOptions
from lm_eval_uspace.report.content.plots import auroc_plot, deferral_plot


@pytest.fixture
def frame():
    columns = pd.DataFrame(make_columns([("m", "t", 1)]))
    return columns.assign(again=columns.good)


def latex_rows(folder):
    """Return the first column of each table of scores in tables.tex."""
    text = (folder / "tables.tex").read_text(encoding="utf-8")
    bodies = re.findall(r"\nScore &.*?\\midrule\n(.*?)\\bottomrule", text, re.DOTALL)
    return [[line.partition(" & ")[0] for line in body.splitlines()] for body in bodies]


def report_on(frame, tmp_path, *flags):
    frame.to_csv(tmp_path / "t.csv", index=False)
    return Report(tmp_path / "out", tmp_path / "t.csv", *flags)


def test_a_row_that_equals_another_is_left_out_and_the_caption_says_so(frame, tmp_path):
    report = report_on(frame, tmp_path)
    assert latex_rows(report.out) == [["Length", "good", "noise", "Combined (needs labels)"]] * 3
    latex = (report.out / "tables.tex").read_text(encoding="utf-8")
    assert latex.count("Left out for being equal to good: again.") == 3
    assert report.rows("metrics", score="again")


def test_show_chooses_and_orders_the_rows_and_changes_no_csv_file(frame, tmp_path):
    report = report_on(frame, tmp_path)
    csv_files = {path: path.read_bytes() for path in report.out.glob("*.csv")}
    report = report_on(frame, tmp_path, "--show", "NOISE, again", "--show", "length,noise")
    assert latex_rows(report.out) == [["noise", "again (equals good)", "Length"]] * 3
    assert "Left out for being equal" not in report.text
    assert "Fitted on labels" not in report.text
    assert {path: path.read_bytes() for path in csv_files} == csv_files


def test_a_users_score_is_shown_under_its_label_as_text(tmp_path):
    @scorer(label="Last & 100% <b>new</b>")
    def last_entropy(trace):
        return trace.entropy[-1]

    make_cell(make_run(tmp_path / "runs"), 30)
    report = Report(tmp_path / "out", tmp_path / "runs", "--show", "last_entropy,ulens")
    label = r"Last \& 100\% \textless{}b\textgreater{}new\textless{}/b\textgreater{}"
    assert latex_rows(report.out)[0] == [label, "U-Lens"]
    assert "<b>new" not in report.html


def test_a_model_without_a_shown_score_says_so(tmp_path):
    frame = pd.DataFrame(make_columns([("a", "t", 1), ("b", "t", 1)]))
    frame["only_a"] = frame.good.abs().where(frame.model == "a")
    report = report_on(frame, tmp_path, "--show", "only_a")
    side_by_side, _, of_first_model, *_ = latex_rows(report.out)
    assert side_by_side == ["Accuracy", "only\\_a"]
    assert of_first_model == ["only\\_a"]
    assert "There is no row for only_a, since these answers have no such values." in report.text


@pytest.mark.parametrize(
    ("show", "message"),
    [
        ("good,god", "--show names the score 'god'. Choose from length, good, noise, again"),
        ("probe", "--show names the score 'probe'"),
        (" , ", "show is empty"),
        ([3], "show takes text"),
    ],
)
def test_an_unknown_name_is_refused_at_once(show, message, frame):
    with pytest.raises(UspaceError, match=message):
        analyze(frame, show=show)


def test_the_plots_have_the_chosen_scores_in_order(frame):
    (scope,) = Analysis([frame], ReportOptions(show=["noise", "good"], resamples=100)).layout.main
    assert [row.label for row in auroc_plot(scope).chart.rows] == ["noise", "good"]
    (legend,) = deferral_plot(scope).figure.legends
    assert [text.get_text() for text in legend.texts] == ["noise", "good"]


@pytest.mark.parametrize("models", ["a", "ab", "abcde"])
def test_the_summary_has_the_chosen_scores_in_order(models):
    frame = pd.DataFrame(make_columns([(model, "t", 1) for model in models], n=60))
    summary = repr(analyze(frame, show="noise,length", resamples=100))
    assert re.findall(r"^(Length|good|noise)  ", summary, re.MULTILINE) == ["noise", "Length"]


def test_models_side_by_side_lose_a_row_only_if_it_equals_another_in_each(tmp_path):
    frame = pd.DataFrame(make_columns([("a", "t", 1), ("b", "t", 1)], n=60))
    frame["again"] = frame.good
    frame["in_a"] = frame.good.where(frame.model == "a", frame.noise.abs())
    side_by_side = latex_rows(report_on(frame, tmp_path).out)[0]
    assert "again" not in side_by_side
    assert "in\\_a" in side_by_side


@pytest.mark.slow
def test_the_printed_comparisons_leave_the_other_ways_of_counting_to_the_page(tmp_path):
    make_cell(make_run(tmp_path / "runs"), 100, truncated=10)
    report = Report(tmp_path / "out", tmp_path / "runs", "--compare", "ulens:length")
    latex = (report.out / "tables.tex").read_text(encoding="utf-8")
    assert "Comparison & Metric & Verdict & Difference (95\\% interval) & Items" in latex
    assert "With truncated as wrong" in report.text


@pytest.mark.parametrize("models", ["a", "ab", "abcde"])
@pytest.mark.parametrize("name", ["noise", "again"])
def test_the_summary_has_a_row_for_a_compared_score(name, models):
    """Eight scores rank above `noise`, and `again` equals another."""
    frame = pd.DataFrame(make_columns([(model, "t", 1) for model in models], n=60))
    frame["again"] = frame.good
    for number in range(1, 9):
        frame[f"mix{number}"] = frame.good + number / 10 * frame.noise
    summary = repr(analyze(frame, compare=f"{name}:length", resamples=100))
    rows = re.findall(r"^(Length|good|again|noise|mix\d) .* \d", summary, re.MULTILINE)
    assert name in rows
    assert "Length" in rows
    assert len(rows) == 8
