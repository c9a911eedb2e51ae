"""Read the golds (reference answers) of well-known data sets, in their published forms.

    GSM8K       a worked solution that ends in "#### 18"
    SQuAD       {"text": ["Nile", "the Nile"], ...}, or [{"text": "Nile", ...}, ...]
    SQuAD 2     as SQuAD, but {"text": []} if the passage does not answer the question
    TriviaQA    {"value": "Nile", "aliases": ["River Nile", ...], ...}

These functions are called on the rows of a user's file. An *object* is a JSON object, which may be
written as text. A `ValueError` has a message for the user, to which the caller adds file and line.
"""

import re

from lm_eval_uspace.data import values
from lm_eval_uspace.data.tables.table import Row, Value, parse_boolean

FLATTENED_COLUMNS = ("answers.text", "answer.text", "answer.value")
"""The names that a column of golds has if pandas or `datasets` has flattened the file.

Flattening turns the key "text" of the objects in `answers` into the column `answers.text`.
"""
UNANSWERABLE_ALIASES = (
    "not answerable",
    "cannot be answered",
    "does not give the answer",
    "does not say",
    "does not mention",
    "not mentioned",
)
"""Phrases that also count as right if the gold is "unanswerable"."""

# The end of a worked solution: "#### 18". The mark must start the text or follow white space.
_MARKED_RESULT = re.compile(r"(?:^|\s)####[ \t]*(?P<result>[^#\n]+)$")
# A number with or without commas between its thousands: 18, -2.5 or 1,250.
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")
# The keys under which an object has golds. They are read in this order, so the main gold is first.
_GOLD_KEYS = ("value", "text", "aliases")
# The standard column for golds. It normally holds a single gold, whereas `answers` holds a list.
_STANDARD_COLUMN = "answer"


def marked_result(answer: str) -> str | None:
    """Return what follows a final #### in a worked solution, or None if there is no such mark.

    A number loses its commas, so "#### 1,250" gives "1250".
    """
    marked = _MARKED_RESULT.search(answer)
    if not marked:
        return None
    result = marked["result"].strip()
    return result.replace(",", "") if is_number(result) else result


def is_number(text: str) -> bool:
    """Return whether a text is one number in decimal digits."""
    return bool(_NUMBER.fullmatch(text))


def nested_golds(value: Value) -> list[str] | None:
    """Return the distinct golds in an object or a list of objects.

    The list is empty if the objects hold no gold, as in {"text": []}. The result is None for any
    other value, such as a plain text or a list of texts, which the caller must read itself.
    """
    # `parse_structure` returns a list or a dictionary, also from a text such as '{"text": "Nile"}'.
    # It returns None for any other value.
    parsed = values.parse_structure(value)
    if parsed is None:
        if values.is_object(value):  # The text begins like an object, but cannot be parsed.
            raise _unknown_object_error(value)
        return None
    entries = parsed if isinstance(parsed, list) else [parsed]
    objects = [entry for entry in entries if isinstance(entry, dict)]
    if len(objects) < len(entries):  # The list has entries that are not objects.
        return None
    # An empty value is left to the caller too, since the text "{}" or "[]" can itself be a gold.
    if not objects or all(entry == {} for entry in objects):
        return None

    golds = []
    for entry in objects:
        value_by_key = {key.lower(): part for key, part in entry.items()}
        if value_by_key.keys().isdisjoint(_GOLD_KEYS):
            raise _unknown_object_error(value)
        for key in _GOLD_KEYS:
            part = value_by_key.get(key, "")
            texts = part if isinstance(part, list) else [part]
            golds += [values.as_text(text) for text in texts]
    return [gold for gold in dict.fromkeys(golds) if gold]


def has_gold(row: Row, answer_column: str) -> bool:
    """Return whether a row gives a gold, or has true in `is_impossible`.

    A file has golds if any of its rows passes this test. An empty list does not pass, because the
    test split of a published data set often has an empty list in every row. Only in a file that has
    golds can an empty list mean that the question is unanswerable (see `is_unanswerable`).
    """
    value = row.values[answer_column]
    try:
        golds = nested_golds(value)
    except ValueError:
        # Count a malformed gold as a gold, so that reading the row later reports the error.
        return True
    if golds is not None:
        gives_gold = bool(golds)
    elif value == []:
        gives_gold = False
    elif value == "[]":
        # This text can be an empty list of golds, or the gold of a programming question whose
        # result is `[]`. It is read as a gold only in the standard column.
        gives_gold = answer_column == _STANDARD_COLUMN
    else:
        gives_gold = bool(str(value).strip())
    return gives_gold or _is_marked_impossible(row)


def _is_marked_impossible(row: Row) -> bool:
    """Return whether a row has true in `is_impossible`, SQuAD 2's column for unanswerable rows."""
    # `parse_boolean` reads words such as TRUE, yes and 0. It gives None for any other text.
    return bool(parse_boolean(str(row.values.get("is_impossible", ""))))


def is_unanswerable(row: Row, answer_column: str) -> bool:
    """Return whether a row states that it has no answer, as SQuAD 2 does.

    Such a row has true in `is_impossible`, the gold {"text": []}, or [] in a flattened column such
    as `answers.text`. A blank gold, or [] in any other column, does not make a row unanswerable.
    """
    if _is_marked_impossible(row):
        return True
    parsed = values.parse_structure(row.values[answer_column])
    if answer_column.endswith(".text"):  # A flattened column holds the list of texts itself.
        return parsed == []
    return isinstance(parsed, dict) and parsed.get("text") == []


def _unknown_object_error(value: Value) -> ValueError:
    return ValueError(
        f"the answer is an object, {value!s:.80}, with no readable `text` or `value`. Write it as "
        "plain text, and put any other accepted answers in the column `aliases`"
    )
