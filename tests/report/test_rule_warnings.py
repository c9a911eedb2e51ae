"""The first screen warns when the grading rule matters."""

import numpy as np
import pytest
from made_runs import Report, make_cell, make_run, make_trace

pytestmark = pytest.mark.slow

N_ANSWERS = 400
# The `paper` rule finds the gold Oman in this answer, and `careful` does not.
DISPUTED = "It is Romania."


def report_with(tmp_path, answer, n_changed, **trace_options):
    """Report on a run under `careful`, in which the first `n_changed` answers are `answer`."""
    cell = make_cell(make_run(tmp_path / "runs"), N_ANSWERS, grading="careful")
    rng = np.random.default_rng(0)
    for index in range(n_changed):
        cell.write(make_trace(rng, f"q{index}", wrong=True, answer=answer, **trace_options))
    return Report(tmp_path / "report", tmp_path / "runs")


def test_a_few_mistakes_of_the_paper_rule_are_no_warning(tmp_path):
    assert "No warning sign" in report_with(tmp_path, DISPUTED, 4).text


def test_rules_that_disagree_on_over_a_tenth_are_a_warning(tmp_path):
    report = report_with(tmp_path, DISPUTED, 41)
    assert "No warning sign" not in report.text
    assert "The grading rules disagree on 41 of 400 answers." in report.text


def test_a_finding_that_changes_with_the_rule_is_a_warning(tmp_path):
    # Short wrong answers hurt length only under the rule that counts them as wrong.
    report = report_with(tmp_path, DISPUTED, 40, tokens=5)
    assert "No warning sign" not in report.text
    assert "beats Length changes with the grading rule. Under paper:" in report.text


def test_an_undecided_answer_is_neither_right_nor_wrong(tmp_path):
    rows = report_with(tmp_path, "Rome or Oman.", 3).rows("items", status="ungraded")
    assert [row["correct"] for row in rows] == ["", "", ""]
