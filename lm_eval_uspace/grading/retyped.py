"""Compare text that has been through a spreadsheet with the text that we wrote.

People label answers by editing the report's answers.csv. Saving that file can change values that
they never touched. These functions let `label_rows.py` recognise such values.
"""

import re

from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.data.tables.table import parse_boolean

# An integer or a decimal number. In "-02,50", `sign` is "-", `whole` is "2" and `decimals` is "5".
_NUMBER = re.compile(
    r"\+?(?P<sign>-?)"  # A minus sign is captured, but a plus sign is not.
    r"0*(?P<whole>\d+?)"  # `0*` consumes the leading zeros.
    r"(?:[.,](?P<decimals>\d*?)0*)?"  # `\d*?` is lazy, so `0*` consumes the trailing zeros.
)
_LAST_16_BIT_CODE_POINT = 0xFFFF


def normalise_number(text: str) -> str:
    """Return a number in a standard spelling, and any other text unchanged.

    A spreadsheet saves 007 as 7, and 2.50 as 2.5 or 2,5. The standard spellings are "7" and "2.5".
    """
    number = _NUMBER.fullmatch(text)
    if not number:
        return text
    # `int` converts the digits of other scripts, such as Arabic, to ASCII digits.
    whole_part = f"{number['sign']}{int(number['whole'])}"
    if number["decimals"]:
        return f"{whole_part}.{number['decimals']}"
    return whole_part


def is_same_text(saved: str, original: str) -> bool:
    """Return whether `saved` could be `original` after a spreadsheet has opened and saved it.

    Saving may change white space, the spelling of numbers and truth values, and characters that
    the file's encoding lacks.
    """
    original = " ".join(original.split())
    # We write text such as =1+1 as '=1+1, so that a spreadsheet does not run it as a formula. That
    # apostrophe may still be in `saved`, so also try the text without it.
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
        elif ord(character) <= _LAST_16_BIT_CODE_POINT:
            parts.append(rf"(?:{character}|\?)")
        else:
            # Windows stores this character (an emoji, for example) as two 16-bit units, and may
            # write a "?" for each unit.
            parts.append(rf"(?:{character}|\?|\?\?)")
    return "".join(parts)
