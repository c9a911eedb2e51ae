"""Keep a spreadsheet from running text as a formula, in a way that our reader can undo."""

import re

_FORMULA = re.compile(r"'*\s*[=+\-@]")
_MOST_IN_CELL = 16_000  # Excel counts some characters as two.


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def in_one_cell(text: str) -> str:
    """Without what a spreadsheet cannot hold: control characters, or over 32,767 in a cell."""
    text = re.sub("[\0-\x08\x0b-\x1f\ud800-\udfff]", " ", text).strip()
    return text if len(text) <= _MOST_IN_CELL else f"...{text[-_MOST_IN_CELL:]}"
