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
"""The position of the answer's cell in `AnswerTable.infos`."""
ID = "id"
"""The item's id, as its source gives it."""
MATCHED_ID = "matched_id"
"""A name that is equal for the answers to one item, across seeds and models. Usually the id."""
QUESTION = "question"
"""A key that is equal for rows that ask the same question. Empty where that is not known."""
STATUS = "status"
LIVE_STATUS = "live_status"
"""The status that a gate sees in service, where no grader looks for an answer in the text."""
WHY_UNGRADED = "why_ungraded"
"""Why an `ungraded` answer has no verdict: one of the reasons in `counting.py`. Else empty."""
COUNTS_AS = "counts_as"
"""The answer's class, which decides how it enters every result. See `counting.py`."""
WRONG = "wrong"
"""Whether the answer is wrong. Without a verdict it is True, unless `TASK_JUDGED` is set."""
TASK_JUDGED = "task_judged"
"""Whether `WRONG` holds a built-in task's own verdict on an answer that is not scored."""
FORCED = "forced"
"""Whether the thinking was ended by `think_budget`."""
PREDICTION = "prediction"
"""What the rule read out of a finished answer. Empty for free text."""
DOUBT_SHARES = tuple(f"share_{kind}" for kind in DOUBT_KINDS)
"""For each direction of the basis, its share of the doubt at the read-out. These are optional."""
STORED_ANSWER = "stored"
"""The `StoredAnswer` behind a generated answer in a run folder. None in every other row."""
ARRAY_ROW = "array_row"
"""The answer's row in its cell's arrays, `CellInfo.states` and `CellInfo.shares_by_tenth`."""

# Further columns that items.csv and the DataFrame of `load_answers` can have.
GOLD = "gold"
TASK_CORRECT = "task_correct"
"""A built-in task's own verdict, which it also gives on answers that we do not score."""
LENGTH_UNIT = "length_unit"
"""What `length` counts: `TOKENS` or `CHARACTERS`."""
QUESTION_KEY = "question_key"
"""Holds the keys of `QUESTION` in `load_answers`, whose column `question` is the readable text."""
IDENTITY_PREFIX = "identity:"
"""Marks a `QUESTION_KEY` that is free of any run's wording, and so can match rows of any run."""
NOT_SCORES = (
    *("model", "task", "seed", ID, MATCHED_ID, STATUS, WHY_UNGRADED, "correct", "error"),
    *(QUESTION, QUESTION_KEY, GOLD, PREDICTION, LENGTH_UNIT, *DOUBT_SHARES),
)
"""The columns of a score table that have a meaning of their own, and so are never scores."""

TOKENS = "tokens"
CHARACTERS = "characters"
TENTHS = 10
"""The thinking is cut into this many stretches, to follow the kinds of doubt along it."""


def score_column(score: str) -> str:
    """Return the name of a score's column. The prefix keeps users' names apart from ours."""
    return f"score:{score}"


def aligned_column(score: str, *, controlled: bool) -> str:
    """Return the name of the column that holds a fitted score's values, aligned across folds.

    Each cross-validation fold has its own fit, so the folds' values can be offset from each other.
    That distorts the metrics of a score with little signal, which is therefore measured on values
    without the offsets (`numbers/folds.py`). There is one such column for the raw metrics, and one
    for the length-controlled ones.
    """
    return f"aligned for {'controlled' if controlled else 'raw'} metrics:{score}"


def text_column(texts: Iterable[str], index: pd.Index | None = None) -> pd.Series:
    """Build a column of texts in which equal texts are one shared object.

    The type is `object`, since pandas' own string type rejects lone surrogates, which a model's
    text can hold.
    """
    shared: dict[str, str] = {}
    values = [shared.setdefault(text, text) for text in texts]
    return pd.Series(np.array(values, dtype=object), index=index, dtype=object)


UNNAMED_TASK = "items"
"""The task of the rows of a score table that names none."""
