"""The options of a user's question, and which of them its answer means."""

import re
from collections.abc import Sequence

from lm_eval_uspace.data import values
from lm_eval_uspace.data.tables.table import Row, Table
from lm_eval_uspace.matching.letters import LETTERS

FIRST_NUMBER = {"answer_index": 0, "answer_number": 1}
"""Columns that give the right option by its place, and what they count from."""
HOW_TO_CHOOSE = (
    'Say what the column holds in --metadata: {"columns": {"answer_index": "answer"}} if it counts '
    "options from 0, answer_number if from 1, or answer_text if it has the option's own text"
)
_OPTION_COLUMN = re.compile(r"(?:(?:option|choice)[ _-]?)?([a-z])")


def option_columns(table: Table) -> list[str]:
    """The columns A, B, ... or option_a, option_b, ..., for as long as the letters run on."""
    named = {found[1]: name for name in table.columns if (found := _OPTION_COLUMN.fullmatch(name))}
    run = next((n for n, letter in enumerate(LETTERS.lower()) if letter not in named), len(LETTERS))
    return [named[letter] for letter in LETTERS.lower()[:run]] if run > 1 else []


def read_options(row: Row, columns: list[str]) -> dict[str, str]:
    """In order, under the file's own labels or else their letters."""
    typed = row.values.get("options") or row.values.get("choices", "")
    labelled = values.labelled(typed) if values.is_object(typed) else {}
    options = [*labelled.values()] or values.entries(typed)
    options = options or [values.text(row.values[name]) for name in columns]
    while options and not options[-1]:
        options.pop()
    if options and (not 2 <= len(options) <= len(LETTERS) or not all(options)):
        raise ValueError(
            f"the options read as {str(options)[:200]}, but there must be 2 to {len(LETTERS)} and "
            'none blank. Write them as first | second, or as ["first", "second"]'
        )
    return dict(zip(labelled or LETTERS, values.without_letters(options), strict=False))


def gold_letter(answer: str, options: dict[str, str], column: str) -> str:
    """In `answer` it may be an option's label, its text, or both, as in "B. Paris"."""
    letter_of = dict(zip(options, LETTERS, strict=False))
    if column in FIRST_NUMBER:
        place = _whole(answer)
        if place - FIRST_NUMBER[column] not in range(len(options)):
            raise ValueError(
                f"{answer!r} is none of the {len(options)} options, which {column} counts from "
                f"{FIRST_NUMBER[column]}. {HOW_TO_CHOOSE}"
            )
        return LETTERS[place - FIRST_NUMBER[column]]
    meant = {label for label, text in options.items() if text == answer}
    meant = meant or {label for label, text in options.items() if text.lower() == answer.lower()}
    found = re.fullmatch(r"\(?([A-Za-z]|\d+)(?:[.):]\s*(.*))?", answer, re.DOTALL)
    label = found[1].upper() if found and column == "answer" else ""
    if found and label in options and found[2] in (None, "", options[label]):
        meant.add(label)
    if len(meant) > 1:
        raise ValueError(
            f"the answer {answer!r} could mean option {' or '.join(sorted(meant))}. Write the "
            f"label in brackets, as in ({min(meant)})"
        )
    if not meant:
        fix = f"Write a letter from A to {max(letter_of.values())}, or an option's text"
        raise ValueError(
            f"the answer {answer!r} is not among the {len(options)} options. "
            f"{fix if _whole(answer) < 0 else HOW_TO_CHOOSE}"
        )
    return letter_of[meant.pop()]


def could_be_places(golds: Sequence[tuple[str, Sequence[str]]]) -> int | None:
    """Of answers that were each found among their options: the first that may be a place instead.

    That is so only if every answer of the file is a place, counted from 0 or from 1.
    """
    for first in FIRST_NUMBER.values():
        by_place = [
            dict(enumerate(options, first)).get(_whole(answer)) for answer, options in golds
        ]
        if None not in by_place:
            for number, (option, (answer, _)) in enumerate(zip(by_place, golds, strict=True)):
                if option != answer:
                    return number
    return None


def _whole(text: str) -> int:
    """-1 for any other text. pandas writes 3.0 once a column of whole numbers has a gap."""
    found = re.fullmatch(r"([0-9]{1,2})(?:\.0)?", text)
    return int(found[1]) if found else -1
