"""The names of the columns in an `AnswerTable` and in a score table, and the values they hold."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.trace import DOUBT_KINDS, MISSING, STATUSES

# Values of the column `STATUS`.
SCORED = "scored"
TRUNCATED = "truncated"
FAILURE_STATUSES = tuple(status for status in STATUSES if status != SCORED)
"""The statuses of an answer in which the model failed, such as `truncated` or `no_marker`."""
FINISHED_STATUSES = (SCORED, UNGRADED)
"""The statuses of an answer that neither failed nor is missing. `ungraded` has no verdict."""
ALL_STATUSES = (*STATUSES, UNGRADED, MISSING)  # `MISSING` means that no answer has arrived.

# The columns of `AnswerTable.rows`. There is also a column for each score: see `score_column`.
CELL = "cell"
"""The index of the answer's cell in `AnswerTable.infos`, the list that describes each cell."""
ID = "id"
"""The item's id, as the run or the score table gives it."""
MATCHED_ID = "matched_id"
"""A name that is equal for the answers to one item, across seeds and models. Usually the id."""
QUESTION = "question"
"""A key for the question's content, such as its hash. Empty if the question is not known."""
STATUS = "status"
"""The status after grading. In this column, `scored` means that the answer has a verdict."""
STATUS_BEFORE_GRADING = "live_status"
"""The status before grading, which is all that a deployed gate can see.

In this column, `scored` means only that the model finished its answer. If the grading rule then
finds no prediction in that answer, `STATUS` is `no_answer` while this column stays `scored`.
"""
WHY_UNGRADED = "why_ungraded"
"""Why an `ungraded` answer has no verdict, such as a missing label. Empty for other answers."""
COUNTS_AS = "counts_as"
"""The answer's class, such as `scored`, `failed` or `lacking`, which `counting.py` assigns."""
WRONG = "wrong"
"""False for an answer that was graded as right. True for all others, even those never graded."""
FAILED_BUT_GRADED = "task_judged"  # Despite this name, no judge model is involved.
"""Whether the answer failed, but a built-in task's metric graded it anyway.

For example, a truncated answer can already contain the right number. Its `WRONG` is then False.
"""
FORCED = "forced"
"""Whether the thinking was ended by `think_budget`."""
PREDICTION = "prediction"
"""What the grading rule extracted, such as a letter or a formula.

It is empty for an answer of the kind `short` to one of our tasks, since that is free text.
"""
DOUBT_SHARES = tuple(f"share_{kind}" for kind in DOUBT_KINDS)
"""Four optional columns that sum to 1: the share of each category of doubt at the read-out."""
STORED_ANSWER = "stored"
"""The `StoredAnswer` object of an answer that was generated into a run folder, or else None."""
ARRAY_ROW = "array_row"
"""The answer's row in arrays that its cell keeps outside the table, such as the hidden states."""

N_TENTHS = 10
"""The number of equal parts into which an answer's thinking is split.

For each part, a cell keeps the mean share of each category of doubt, in an array outside the table.
"""

# Further columns of the exported tables: a report's items.csv, and the result of `load_answers`.
GOLD = "gold"
TASK_CORRECT = "task_correct"
"""A built-in task's own verdict, True if right. It also covers the `FAILED_BUT_GRADED` answers."""
LENGTH_UNIT = "length_unit"
QUESTION_KEY = "question_key"
"""The exported name of the column `QUESTION`.

`load_answers` renames that column, because its column "question" holds the question's text.
"""
IDENTITY_PREFIX = "identity:"
"""The prefix of a `QUESTION_KEY` that is a hash of the item itself, rather than of its prompt.

Such a key is the same in every run, whatever wording the run used.
"""

# Values of the column `LENGTH_UNIT`.
TOKENS = "tokens"
CHARACTERS = "characters"

# Names in a score table.
NOT_SCORES = (
    *("model", "task", "seed", ID, MATCHED_ID, STATUS, WHY_UNGRADED, "correct", "error"),
    *(QUESTION, QUESTION_KEY, GOLD, PREDICTION, LENGTH_UNIT, *DOUBT_SHARES),
)
"""The reserved column names, which are never read as scores.

A table can give its verdicts as "correct" (True if right) or as "error" (True if wrong).
"""
UNNAMED_TASK = "items"
"""The task name for the rows of a score table that names no task."""


def score_column(score: str) -> str:
    """Return a score's column name, with a prefix that prevents clashes with other columns."""
    return f"score:{score}"


def aligned_column(score: str, *, controlled: bool) -> str:
    """Return the name of the column that holds a fitted score's values, aligned across folds.

    Each cross-validation fold is fitted separately, so one fold's values can be higher overall than
    another's. That distorts the metrics of a weak score, so `numbers/folds.py` removes the offsets.
    The length-controlled metrics (`controlled=True`) and the raw metrics use separate columns.
    """
    return f"aligned for {'controlled' if controlled else 'raw'} metrics:{score}"


def text_column(texts: Iterable[str], index: pd.Index | None = None) -> pd.Series:
    """Build a column of texts in which equal texts share one `str` object, to save memory.

    The type is `object`, since pandas' own string type rejects lone surrogates, which a model's
    text can hold.
    """
    shared: dict[str, str] = {}
    values = [shared.setdefault(text, text) for text in texts]
    return pd.Series(np.array(values, dtype=object), index=index, dtype=object)
