"""Make text safe to write into a CSV file that will be opened in a spreadsheet.

A spreadsheet runs a cell that starts with =, +, - or @ as a formula. `escape_formula` puts an
apostrophe before such text when we write it, and `unescape_formula` removes the apostrophe when we
read it back.
"""

import re

from lm_eval_uspace.utils.formatting import without_control_codes

# Matches the start of "=A1", " +1" and "'=A1". The last of these must be escaped too, as "''=A1".
# Otherwise `unescape_formula` would remove the apostrophe that belongs to the original text.
_FORMULA_START = re.compile(r"'*\s*[=+\-@]")
# An Excel cell holds 32,767 characters, but Excel counts a character such as an emoji as two. Our
# limit is therefore a little under half of Excel's.
_MOST_CHARACTERS_IN_CELL = 16_000


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that looks like a formula.

    Control characters become spaces, except for line breaks and tabs.
    """
    text = without_control_codes(text)
    return f"'{text}" if _FORMULA_START.match(text) else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` has added, if any."""
    if text.startswith("'") and _FORMULA_START.match(text):
        return text[1:]
    return text


def fit_spreadsheet_cell(text: str) -> str:
    """Strip the text, and keep only its end if it is too long for a spreadsheet's cell.

    Control characters become spaces, except for line breaks and tabs.
    """
    text = without_control_codes(text).strip()
    if len(text) > _MOST_CHARACTERS_IN_CELL:
        return f"...{text[-_MOST_CHARACTERS_IN_CELL:]}"
    return text
