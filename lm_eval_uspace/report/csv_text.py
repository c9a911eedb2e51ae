"""Keep a spreadsheet from running text as a formula, in a way that our reader can undo."""

import re

_FORMULA = re.compile(r"'*\s*[=+\-@]")


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
