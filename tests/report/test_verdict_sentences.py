"""The sentences on a verdict that depends on how the unscored answers are counted."""

import re

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_columns
from sklearn.metrics import roc_auc_score


def with_truncated_answers(models="m"):
    """The truncated answers are the longest and the surest, so with them length beats `good`."""
    frame = pd.DataFrame(make_columns([(model, "t", 1) for model in models], n=400))
    frame = frame.drop(columns="noise").assign(status="scored", correct=frame.correct * 1.0)
    changes = {"status": "truncated", "correct": np.nan, "length": 99_999, "good": -9}
    frame.loc[frame.index % 400 < 80, list(changes)] = list(changes.values())
    return frame


def report_on(frame, tmp_path, *flags):
    frame.to_csv(tmp_path / "t.csv", index=False)
    return Report(tmp_path / "out", tmp_path / "t.csv", *flags)


@pytest.mark.parametrize(
    ("n_graded", "how"),
    [
        (0, "as wrong"),
        (40, "as the task grades them (wrong if it does not)"),
        (80, "as the task grades them"),
    ],
)
def test_a_sentence_says_how_the_truncated_answers_were_counted(n_graded, how, tmp_path):
    frame = with_truncated_answers()
    frame["task_correct"] = np.where(frame.index < n_graded, 1 * (frame.index % 8 == 0), "")
    text = report_on(frame, tmp_path).text
    is_wrong = (frame.correct != 1) & (frame.task_correct != "1")
    gap = roc_auc_score(is_wrong, frame.good) - roc_auc_score(is_wrong, frame.length)
    assert f"Counting truncated answers {how}, it is {100 * gap:+.1f} (" in text
    assert f"| With truncated {how} |" in text


def test_two_models_accuracy_over_all_answers_is_not_said_to_count_graded_ones_as_wrong(tmp_path):
    frame = with_truncated_answers("ab")
    frame["task_correct"] = np.where(frame.status == "truncated", "1", "")
    text = report_on(frame, tmp_path, "--compare-models", "a:b").text
    accuracy = frame[frame.model == "a"].correct.fillna(1).mean()
    assert f"| Accuracy, all answers (%) | {100 * accuracy:.1f} |" in text


def test_many_kinds_of_unscored_answer_still_make_a_short_sentence(tmp_path):
    frame = with_truncated_answers().assign(why_ungraded="")
    frame.loc[:9, "status"] = "no_marker"
    frame.loc[10:19, "status"] = "no_answer"
    frame.loc[20:22, ["status", "why_ungraded"]] = ["ungraded", "undecided"]
    report = report_on(frame, tmp_path)
    (finding,) = re.findall("^- On AUROC, whether good beats Length .*", report.text, re.MULTILINE)
    assert re.sub(r"[+-][\d.]+ \(.*?\)", "GAP", finding) == (
        "- On AUROC, whether good beats Length depends on the unscored answers. The gap is GAP on "
        "the scored answers alone. Counting failed answers as wrong, it is GAP."
    )
    (row,) = report.rows("comparisons")
    assert row["verdict"] == "depends on the truncated, no_marker and no_answer answers"


@pytest.mark.slow
def test_a_weak_fits_interval_is_as_wide_when_a_failed_answer_is_counted(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(600), "correct": rng.integers(2, size=600) * 1.0})
    frame = frame.assign(length=rng.integers(5, 500, 600), a=rng.random(600), b=rng.random(600))
    frame["status"] = "scored"
    frame.loc[0, ["status", "correct"]] = ["truncated", np.nan]
    (row,) = report_on(frame, tmp_path, "--compare", "combined:a").rows("comparisons", second="a")
    width = float(row["high"]) - float(row["low"])
    rechecked = float(row["high_with_truncated"]) - float(row["low_with_truncated"])
    assert rechecked == pytest.approx(width, rel=0.05)
