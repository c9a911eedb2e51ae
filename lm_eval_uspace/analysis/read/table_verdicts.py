"""Read from a score table which answers are finished, and which of those are wrong.

The verdicts are a column `correct` or `error`, or else follow from `gold` and `prediction`. A
column `status` can mark answers as unfinished. `from_table.py` reads the rest of the table.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.read.golds import BLANK_SPELLINGS, grade_by_gold, is_graded_by_gold
from lm_eval_uspace.analysis.read.score_tables import ScoreTable, is_among, without_zero_decimals
from lm_eval_uspace.analysis.stats.arrays import Bools
from lm_eval_uspace.grading.verdict import UNGRADED


class TableVerdicts(NamedTuple):
    """Three columns with a value for each row of a score table."""

    status: NDArray
    wrong: Bools
    """True also for a row that is not scored."""
    predictions: NDArray
    """Empty where there is none."""


def read_verdicts(
    table: ScoreTable, named: Collection[str], notes: list[str], *, needs_labels: bool
) -> TableVerdicts:
    """Return each row's status, verdict and prediction.

    Args:
        table: The file or DataFrame.
        named: The columns that the user named in options such as `--column`, in lower case.
        notes: Gets a sentence on how the table was graded, and on a column that is ignored.
        needs_labels: Whether it is an error if the table cannot give the verdicts.
    """
    predictions = table.converted_texts(columns.PREDICTION, _clean_prediction)
    # Golds without a column `prediction` make `grade_by_gold` raise an error. So where labels are
    # optional, such a table goes to the other branch, and gets no verdicts.
    if is_graded_by_gold(table) and (needs_labels or columns.PREDICTION in table.columns):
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
    status = _statuses(table, right, unanswered, notes, needs_labels=needs_labels)
    wrong = (status != columns.SCORED) | ~np.array(right, dtype=bool)
    return TableVerdicts(status, wrong, predictions)


def _clean_prediction(text: str) -> str:
    """Turn a mark for "no value", such as `NA`, into an empty text, and `70.0` into `70`."""
    return "" if text in BLANK_SPELLINGS else without_zero_decimals(text)


def _stated_verdicts(table: ScoreTable, named: Collection[str]) -> list[bool | None]:
    """Return whether each row is right by its column `correct` or `error`, or None for a blank.

    If the table has both columns, the one that the user named in `--column` is used. If neither
    was named, they must be opposites.
    """
    has_correct, has_error = "correct" in table.columns, "error" in table.columns
    if not (has_correct or has_error):
        return [None] * table.size
    if not has_error or ("correct" in named and "error" not in named):
        return table.booleans("correct")
    right = [None if error is None else not error for error in table.booleans("error")]
    if has_correct and "error" not in named:
        clashes = np.array([a != b for a, b in zip(right, table.booleans("correct"), strict=True)])
        table.refuse(clashes, "`correct` and `error` are not opposites. Keep one of the columns")
    return right


def _statuses(
    table: ScoreTable,
    right: list[bool | None],
    unanswered: Bools,
    notes: list[str],
    *,
    needs_labels: bool,
) -> NDArray:
    """Return each row's status.

    A column `status` is used if it holds our statuses. Otherwise every answer counts as finished.
    A finished answer is `scored` if it has a verdict in `right`, and else `ungraded`.

    A row that is `unanswered` has no prediction to compare with its gold.
    """
    has_label = np.array([is_right is not None for is_right in right])
    stated = table.converted_texts(columns.STATUS, str.lower)
    is_known = is_among(stated, columns.ALL_STATUSES)
    if is_known.any():
        choices = ", ".join(columns.ALL_STATUSES)
        table.refuse(~is_known, f"`status` must be one of {choices}. Mend or remove it")
        status = stated
        if needs_labels:
            complaint = "the row is scored but has no verdict. Add it, or say ungraded"
            table.refuse((status == columns.SCORED) & ~has_label & ~unanswered, complaint)
    else:
        if columns.STATUS in table.columns:
            notes.append(f"The status column of {table.path.name} is not ours, and is ignored.")
        status = np.full(table.size, UNGRADED, dtype=object)
    # A label that the user has entered in an `ungraded` row counts.
    is_finished = (status == columns.SCORED) | (status == UNGRADED)
    status[is_finished & has_label] = columns.SCORED
    status[is_finished & ~has_label] = UNGRADED
    status[is_finished & unanswered] = "no_answer"
    return status
