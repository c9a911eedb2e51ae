"""Text and lists in the values of a user's questions. A ValueError says what to mend."""

import ast
import json
import re
import unicodedata
import warnings

from lm_eval_uspace.tables.table import Value

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# As pandas saves a list, and NumPy an array, which has no commas.
_PYTHON_LIST = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)*\]")
_AS_JSON = 'Write a JSON list, as in ["first", "second"]'


def text(typed: Value) -> str:
    """The value without outer spaces, and the same whichever system saved it."""
    if isinstance(typed, list):
        raise ValueError(f"{typed} is a list where one text is expected")
    # What JSON makes of \boxed, \frac, \times and the like when the backslash is single.
    if re.search("[\b\f]|\t(?:imes|heta|ext[{b])|\right", typed):
        raise ValueError(
            f"{typed[:80]!r} holds a control character. In JSON, double each backslash: \\\\frac"
        )
    if re.search("[\ud800-\udfff]", typed):
        raise ValueError(f"{typed[:80]!r} holds half of a character. Remove it or type it again")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", typed)).strip()


def quoted_list(typed: Value) -> list[str] | None:
    """The entries of a JSON array, or of text such as ["a", "b"]. None for anything else."""
    if isinstance(typed, list):
        return [text(entry) for entry in typed]
    if not _PYTHON_LIST.fullmatch(typed.strip()):
        return None
    return [text(_unquote(entry)) for entry in re.findall(_QUOTED, typed)]


def entries(typed: Value, *, maths: bool = False) -> list[str]:
    """A list in any of the ways that people write one: quoted, with | between, or a line each."""
    if (listed := quoted_list(typed)) is not None:
        return listed
    value = text(typed)
    if maths and re.search(r"^\[.*\]$|(?<! )\||\|(?! )", value):
        raise ValueError(f"{value[:80]!r} could be one expression or several. {_AS_JSON}")
    if value.startswith('{"'):
        raise ValueError(f"{value[:80]!r} is an object, not a list. {_AS_JSON}")
    is_intervals = re.search(r"[\])]\s?[|\n]\s?[\[(]", value)  # [0, 1] | [1, 2]
    if value.startswith("[") and value.endswith("]") and not is_intervals:
        return _json_entries(value)
    # The spaced bar goes first, so that P(A|B) | P(B|A) is two entries.
    for separator in ("\n", " | ", "|"):
        if separator in value:
            return [entry.strip() for entry in value.split(separator)]
    return [value] if value else []


def _json_entries(value: str) -> list[str]:
    try:
        listed = json.loads(value, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        listed = None
    if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
        raise ValueError(f"{value[:80]!r} is not a list of texts. {_AS_JSON}")
    return [text(entry) for entry in listed]


def _unquote(entry: str) -> str:
    try:
        if entry.startswith('"'):
            return json.loads(entry, strict=False)
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Python only warns of an unknown escape such as \s.
            return ast.literal_eval(entry)
    except (ValueError, SyntaxError):
        raise ValueError(f"{entry[:80]} is not valid in a list. Double each backslash") from None
