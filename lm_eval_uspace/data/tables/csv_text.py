"""Keep a spreadsheet from running text as a formula, in a way that our reader can undo."""

import re

from lm_eval_uspace.utils.formatting import without_escapes

_FORMULA = re.compile(r"'*\s*[=+\-@]")
_MOST_IN_CELL = 16_000  # Excel counts some characters as two.


def guarded(text: str) -> str:
    text = without_escapes(text)
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def in_one_cell(text: str) -> str:
    """Without what a spreadsheet cannot hold: control characters, or over 32,767 in a cell."""
    text = without_escapes(text).strip()
    return text if len(text) <= _MOST_IN_CELL else f"...{text[-_MOST_IN_CELL:]}"
