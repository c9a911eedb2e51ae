"""Grade a score table that has `gold` and `prediction` in place of `correct`.

A prediction is the result that was extracted from the model's answer, such as a letter. It is right
if it equals the gold, apart from case, spacing, the punctuation around an option's letter, and how
a number is written. This module cannot grade an answer's whole text. `uspace import` does that.
"""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import cache

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.read.predictions import as_number
from lm_eval_uspace.analysis.read.score_tables import ScoreTable
from lm_eval_uspace.data.values import quoted_list
from lm_eval_uspace.utils.errors import UspaceError

MISSING_VALUE_TEXTS = ("", "NA", "#N/A", "<NA>", "nan", "NaN", "null", "NULL")
"""How tools write a missing gold or prediction. "None" is not among them: it may be an answer."""

# An option's letter in lower case, bare or with its usual punctuation: `b`, `(b)`, `b)` or `b.`.
_OPTION_LETTER = re.compile(r"\(?([a-z])[.)]?")
# A table with at least this many rows is refused if no prediction equals any gold. A smaller table
# is accepted, because all of its few predictions may really be wrong.
_MIN_ROWS_TO_EXPECT_MATCH = 10
_MAX_EXAMPLE_CHARACTERS = 40


def is_graded_by_gold(table: ScoreTable) -> bool:
    """Return whether a table has golds, and no verdicts of its own."""
    # The column `error` is the opposite of `correct`: it is true for a wrong answer.
    has_verdicts = "correct" in table.columns or "error" in table.columns
    return columns.GOLD in table.columns and not has_verdicts


def grade_by_gold(table: ScoreTable, predictions: Sequence[str]) -> list[bool | None]:
    """Return whether each row's prediction equals its gold, or None if either is missing.

    A gold can also be a list, such as `["Paris", "City of Light"]`. Any entry then counts as right.
    The caller must already have replaced each missing prediction, such as "NA", with "".

    Raises:
        UspaceError: If there is no column of predictions, or it cannot be compared with the golds.
    """
    if columns.PREDICTION not in table.columns:
        raise UspaceError(
            f"{table.path} has `gold`, but no column `prediction` to compare with it, and no "
            "`correct`. Add one, or name yours, as in --column prediction=NAME."
        )
    golds = table.texts(columns.GOLD)

    @cache  # A table of a million rows may have just a hundred different pairs.
    def is_right(gold: str, prediction: str) -> bool | None:
        if gold in MISSING_VALUE_TEXTS or not prediction:
            return None
        return _comparable(prediction) in map(_comparable, _accepted_answers(gold))

    if table.size >= _MIN_ROWS_TO_EXPECT_MATCH:
        distinct_golds = set(golds).difference(MISSING_VALUE_TEXTS)
        distinct_predictions = set(predictions) - {""}
        _require_any_match(table, distinct_golds, distinct_predictions)
    return list(map(is_right, golds, predictions))


def _accepted_answers(gold: str) -> list[str]:
    """Return the gold itself, followed by its entries if it is a list such as `["a", "b"]`.

    The gold itself is included because the right answer may be the whole list.
    """
    try:
        entries = quoted_list(gold)  # None if the gold is not a list.
    except ValueError:  # An entry cannot be parsed, for example because of a stray backslash.
        return [gold]
    return [gold, *entries] if entries else [gold]


def _comparable(answer: str) -> Decimal | str:
    """Normalise an answer, so that spellings such as "(B)" and "b" compare as equal."""
    text = " ".join(unicodedata.normalize("NFC", answer).casefold().split())
    text = text.replace("\N{MINUS SIGN}", "-")
    letter = _OPTION_LETTER.fullmatch(text)
    # `as_number` gives equal numbers for "1,000" and "1000.0", and returns other text unchanged.
    return letter[1] if letter else as_number(text)


def _require_any_match(table: ScoreTable, golds: set[str], predictions: set[str]) -> None:
    """Raise an error if no prediction equals any gold, not even the gold of another row.

    The two columns are then probably written differently, such as "B" in one and "1" in the other.
    """
    accepted = {_comparable(answer) for gold in golds for answer in _accepted_answers(gold)}
    if golds and predictions and accepted.isdisjoint(map(_comparable, predictions)):
        # A set has no fixed order, so `min` is used to show the same examples every time.
        example_prediction = repr(min(predictions))[:_MAX_EXAMPLE_CHARACTERS]
        example_gold = repr(min(golds))[:_MAX_EXAMPLE_CHARACTERS]
        raise UspaceError(
            f"{table.path}: no prediction equals any gold, so they seem to be written differently, "
            f"as {example_prediction} and {example_gold} are. Write both alike, or add a "
            "column `correct`. To have whole answers graded, use `uspace import`."
        )
