"""The names of the columns in an `AnswerTable` and in a score table, and the values they hold."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.trace import DOUBT_KINDS, MISSING, STATUSES

# Values of the column `STATUS`.
SCORED = "scored"
TRUNCATED = "truncated"
FAILURE_STATUSES = STATUSES[1:]  # All but the first, which is `scored`.
"""The statuses of an answer in which the model failed, such as `truncated` or `no_marker`."""
FINISHED_STATUSES = (SCORED, UNGRADED)
"""The statuses of a complete answer: `scored` with a verdict, and `ungraded` without one."""
ALL_STATUSES = (*STATUSES, UNGRADED, MISSING)

# The columns of `AnswerTable.rows`. Each score has one more, which `score_column` names.
CELL = "cell"
"""The index of the answer's cell in `AnswerTable.infos`, the list that describes each cell."""
ID = "id"
"""The item's id, as its source gives it."""
MATCHED_ID = "matched_id"
"""A name that is equal for the answers to one item, across seeds and models. Usually the id."""
QUESTION = "question"
"""A key that is equal for rows that ask the same question. Empty where that is not known."""
STATUS = "status"
LIVE_STATUS = "live_status"
"""The status before grading, which is all that a deployed gate can see.

For example, a complete answer in which the rule finds no prediction has the `STATUS` `no_answer`,
but the `LIVE_STATUS` `scored`.
"""
WHY_UNGRADED = "why_ungraded"
"""Why an `ungraded` answer has no verdict, such as a missing label. Empty for other answers."""
COUNTS_AS = "counts_as"
"""The answer's class, which decides how it enters every result. See `counting.py`."""
WRONG = "wrong"
"""Whether the answer is wrong. It is True for an answer that has no verdict."""
TASK_JUDGED = "task_judged"
"""Whether a built-in task graded this failed answer anyway. If so, `WRONG` holds that verdict."""
FORCED = "forced"
"""Whether the thinking was ended by `think_budget`."""
PREDICTION = "prediction"
"""What the grading rule extracted from a finished answer. Empty for our kind `short`."""
DOUBT_SHARES = tuple(f"share_{kind}" for kind in DOUBT_KINDS)
"""Four optional columns that sum to 1: the share of each category of doubt at the read-out."""
STORED_ANSWER = "stored"
"""The `StoredAnswer` object of an answer that was generated into a run folder, or else None."""
ARRAY_ROW = "array_row"
"""The answer's index in the arrays that are kept per cell, such as the read-outs' hidden states."""

# Further columns of the exported tables: a report's items.csv, and the result of `load_answers`.
GOLD = "gold"
TASK_CORRECT = "task_correct"
"""A built-in task's own verdict, which it also gives on answers that we do not score."""
LENGTH_UNIT = "length_unit"
"""What `length` counts: `TOKENS` or `CHARACTERS`."""
QUESTION_KEY = "question_key"
"""The name under which `load_answers` exports `QUESTION`. It uses `question` for readable text."""
IDENTITY_PREFIX = "identity:"
"""The prefix of a `QUESTION_KEY` that is a hash of the item itself, rather than of its prompt.

Such a key is the same in every run, whatever wording the run used.
"""
NOT_SCORES = (
    *("model", "task", "seed", ID, MATCHED_ID, STATUS, WHY_UNGRADED, "correct", "error"),
    *(QUESTION, QUESTION_KEY, GOLD, PREDICTION, LENGTH_UNIT, *DOUBT_SHARES),
)
"""The reserved column names of a score table. These columns are never read as scores."""

TOKENS = "tokens"
CHARACTERS = "characters"
TENTHS = 10
"""The thinking is split into this many equal parts, to show how the doubt shares change in it."""


def score_column(score: str) -> str:
    """Return the name of a score's column. The prefix keeps users' names apart from ours."""
    return f"score:{score}"


def aligned_column(score: str, *, controlled: bool) -> str:
    """Return the name of the column that holds a fitted score's values, aligned across folds.

    Each cross-validation fold has its own fit, so the folds' values can be offset from each other.
    The offsets distort the metrics of a weak score, so `numbers/folds.py` removes them. A score has
    one aligned column for the length-controlled metrics, and one for the raw metrics.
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


UNNAMED_TASK = "items"
"""The default task name for the rows of a score table."""
