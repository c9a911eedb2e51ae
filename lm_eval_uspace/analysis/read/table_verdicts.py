"""Read from a score table which answers are finished, and which of those are wrong.

The verdicts come from a column `correct` or `error`, or else from comparing `prediction` with
`gold`. A column `status` can mark an answer as failed, as with the value `truncated`.
`from_table.py` reads the rest of the table.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.read.golds import MISSING_VALUE_TEXTS, grade_by_gold, is_graded_by_gold
from lm_eval_uspace.analysis.read.score_tables import ScoreTable, is_among, without_zero_decimals
from lm_eval_uspace.analysis.stats.arrays import Bools
from lm_eval_uspace.grading.verdict import UNGRADED


class TableVerdicts(NamedTuple):
    """Three columns with a value for each row of a score table."""

    status: NDArray
    wrong: Bools
    """True if the answer is wrong, and also if its status is not `scored`."""
    predictions: NDArray
    """The predictions as strings, with "" for a row that has none."""


def read_verdicts(
    table: ScoreTable, named: Collection[str], notes: list[str], *, needs_verdicts: bool
) -> TableVerdicts:
    """Return each row's status, verdict and prediction.

    Args:
        table: The file or DataFrame.
        named: The columns that the user named in options such as `--column`, in lower case. A
            column that `--column` renamed is listed under our name for it, such as "correct".
        notes: Sentences for the user. This function appends one if it grades the table by its
            golds, and one if it ignores the column `status`.
        needs_verdicts: Whether the caller requires verdicts. If so, two things are errors: a row
            whose column `status` says `scored` but which has no verdict, and a table that must be
            graded by its golds but has no predictions.
    """
    predictions = table.converted_texts(columns.PREDICTION, _clean_prediction)
    has_predictions = columns.PREDICTION in table.columns
    # A table with golds but no predictions cannot be graded. If the caller needs verdicts, we still
    # call `grade_by_gold`, which raises the error for that case.
    if is_graded_by_gold(table) and (has_predictions or needs_verdicts):
        right = grade_by_gold(table, predictions.tolist())
        unanswered = predictions == ""
        note = (
            f"An answer in {table.path.name} is right if its prediction equals its reference "
            "answer, the column `gold`."
        )
        if unanswered.any():
            note += f" {unanswered.sum():,} without a prediction are not scored."
        notes.append(note)
    else:
        right = _stated_verdicts(table, named)
        unanswered = np.zeros(table.size, bool)
    status = _statuses(table, right, unanswered, notes, needs_verdicts=needs_verdicts)
    wrong = (status != columns.SCORED) | ~np.array(right, dtype=bool)  # None converts to False.
    return TableVerdicts(status, wrong, predictions)


def _clean_prediction(text: str) -> str:
    """Turn a mark for "no value", such as `NA`, into an empty text, and `70.0` into `70`."""
    return "" if text in MISSING_VALUE_TEXTS else without_zero_decimals(text)


def _stated_verdicts(table: ScoreTable, named: Collection[str]) -> list[bool | None]:
    """Return whether each row is right by its column `correct` or `error`, or None for a blank.

    If the table has both columns, the one that is in `named` is used, or `error` if both are. If
    neither is in `named`, the two columns must be opposites.
    """
    has_correct, has_error = "correct" in table.columns, "error" in table.columns
    if not (has_correct or has_error):
        return [None] * table.size
    user_chose_error = "error" in named
    user_chose_correct = "correct" in named and not user_chose_error
    if user_chose_correct or not has_error:
        return table.booleans("correct")

    right_by_error = [None if error is None else not error for error in table.booleans("error")]
    if has_correct and not user_chose_error:
        right_by_correct = table.booleans("correct")
        clashes = np.array([a != b for a, b in zip(right_by_error, right_by_correct, strict=True)])
        # `refuse` raises an error for the first True row, and does nothing if there is none.
        table.refuse(clashes, "`correct` and `error` are not opposites. Keep one of the columns")
    return right_by_error


def _statuses(
    table: ScoreTable,
    right: list[bool | None],
    unanswered: Bools,
    notes: list[str],
    *,
    needs_verdicts: bool,
) -> NDArray:
    """Return each row's status.

    If the column `status` holds at least one of our statuses, it is used, and any other value in it
    is an error. If it holds none or is absent, every answer counts as finished.

    A finished answer gets the status `no_answer` if `unanswered` marks it as having no prediction.
    Otherwise it is `scored` if it has a verdict in `right`, and `ungraded` if that verdict is None.
    """
    has_verdict = np.array([is_right is not None for is_right in right])
    stated = table.converted_texts(columns.STATUS, str.lower)  # All "" if the column is absent.
    is_known = is_among(stated, columns.ALL_STATUSES)
    if is_known.any():
        choices = ", ".join(columns.ALL_STATUSES)
        table.refuse(~is_known, f"`status` must be one of {choices}. Fix or remove it")
        status = stated
        if needs_verdicts:
            complaint = (
                "the row is scored but has no verdict. Add the verdict, or set `status` to ungraded"
            )
            table.refuse((status == columns.SCORED) & ~has_verdict & ~unanswered, complaint)
    else:
        if columns.STATUS in table.columns:
            notes.append(
                f"The status column of {table.path.name} holds no known status, and is ignored."
            )
        status = np.full(table.size, UNGRADED, dtype=object)  # Rows with a verdict change below.
    # For a finished answer, the verdict decides between `scored` and `ungraded`, whatever the
    # column says. The user may have filled in a verdict without updating the status.
    is_finished = (status == columns.SCORED) | (status == UNGRADED)
    status[is_finished & has_verdict] = columns.SCORED
    status[is_finished & ~has_verdict] = UNGRADED
    status[is_finished & unanswered] = "no_answer"
    return status
