"""Compare text that has been through a spreadsheet with the text that we wrote.

People label answers by editing the report's answers.csv. Saving that file can change values that
they never touched. These functions let `label_rows.py` recognise such values.
"""

import re

from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.data.tables.table import parse_boolean

# A number with a decimal point or comma. The groups leave out a plus and the padding zeros, so
# "-02,50" has the sign "-", the whole part "2" and the decimals "5".
_NUMBER = re.compile(r"\+?(?P<sign>-?)0*(?P<whole>\d+?)(?:[.,](?P<decimals>\d*?)0*)?")
# The last character that takes only one unit in UTF-16, which Windows uses.
_LAST_BASIC_PLANE_CHARACTER = 0xFFFF


def normalise_number(text: str) -> str:
    """Return one spelling for a number, and any other text unchanged.

    A spreadsheet saves 007 as 7, and 2.50 as 2.5 or 2,5.
    """
    number = _NUMBER.fullmatch(text)
    if not number:
        return text
    whole_part = f"{number['sign']}{int(number['whole'])}"
    if number["decimals"]:
        return f"{whole_part}.{number['decimals']}"
    return whole_part


def is_same_text(saved: str, original: str) -> bool:
    """Return whether `saved` could be `original` after a spreadsheet has opened and saved it.

    Saving may change white space, the spelling of numbers and truth values, and characters that
    the file's encoding lacks. It may also keep or drop the apostrophe that we put before text that
    looks like a formula, which `unescape_formula` removes.
    """
    original = " ".join(original.split())
    for variant in (saved, unescape_formula(saved)):
        text = " ".join(variant.split())
        if normalise_number(text) == normalise_number(original):
            return True
        # A spreadsheet may save true as TRUE. `parse_boolean` reads any such spelling.
        if original.lower() in ("true", "false") and parse_boolean(text) == parse_boolean(original):
            return True
        # Saving writes "?" for each character that the file's encoding lacks.
        if "?" in text and re.fullmatch(_pattern_allowing_lost_characters(original), text):
            return True
    return False


def _pattern_allowing_lost_characters(text: str) -> str:
    """Return a pattern for `text` in which any character outside ASCII may have become "?"."""
    parts = []
    for character in text:
        if character.isascii():
            parts.append(re.escape(character))
        elif ord(character) <= _LAST_BASIC_PLANE_CHARACTER:
            parts.append(rf"(?:{character}|\?)")
        else:  # Windows counts such a character, an emoji for example, as two.
            parts.append(rf"(?:{character}|\?|\?\?)")
    return "".join(parts)
