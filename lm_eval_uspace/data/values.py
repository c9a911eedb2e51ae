"""Text and lists in the values of a user's questions. A ValueError says what to mend."""

import ast
import json
import re
import unicodedata
import warnings

from lm_eval_uspace.data.tables.table import Value
from lm_eval_uspace.matching.letters import LETTERS

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# As pandas saves a list, and NumPy an array, which has no commas.
_PYTHON_LIST = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)*\]")
_AS_JSON = 'Write a JSON list, as in ["first", "second"]'


def text(typed: Value) -> str:
    """The value without outer spaces, and the same whichever system saved it."""
    if not isinstance(typed, str):
        what = "a list" if isinstance(typed, list) else "an object"
        raise ValueError(f"{typed!s:.80} is {what} where one text is expected")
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
    if isinstance(typed, dict) or not _PYTHON_LIST.fullmatch(typed.strip()):
        return None
    return [text(_unquote(entry)) for entry in re.findall(_QUOTED, typed)]


def is_object(typed: Value) -> bool:
    """Also where JSON or Python has written it as text."""
    return isinstance(typed, dict) or bool(re.match(rf"\s*\{{\s*{_QUOTED}\s*:", str(typed)))


def labelled(typed: Value) -> dict[str, str]:
    """Options by their labels, from {"A": "Sun", ...} or {"text": [...], "label": [...]}."""
    try:
        given = ast.literal_eval(typed.strip()) if isinstance(typed, str) else typed
        assert isinstance(given, dict)
        if {"text", "label"} <= given.keys():
            pairs = list(zip(given["label"], given["text"], strict=True))
        else:
            pairs = sorted(given.items(), key=lambda pair: (len(str(pair[0])), str(pair[0])))
        found = {str(label).upper(): text(one) for label, one in pairs}
        if len(found) == len(pairs) and all(re.fullmatch(r"[A-Z]|\d+", label) for label in found):
            return {label: one for label, one in found.items() if one}
    except (ValueError, SyntaxError, TypeError, RecursionError):
        pass
    raise ValueError(f"{typed!s:.80} is an object, but not of options by letter. {_AS_JSON}")


def entries(typed: Value, *, maths: bool = False) -> list[str]:
    """A list in any of the ways that people write one: quoted, with | between, or a line each."""
    if (listed := quoted_list(typed)) is not None:
        return listed
    if is_object(typed):
        raise ValueError(f"{typed!s:.80} is an object, not a list. {_AS_JSON}")
    value = text(typed)
    if maths and re.search(r"^\[.*\]$|(?<! )\||\|(?! )", value):
        raise ValueError(f"{value[:80]!r} could be one expression or several. {_AS_JSON}")
    is_intervals = re.search(r"[\])]\s?[|\n]\s?[\[(]", value)  # [0, 1] | [1, 2]
    if value.startswith("[") and value.endswith("]") and not is_intervals:
        return _json_entries(value)
    return [entry.strip() for entry in re.split(_separator(value), value)] if value else []


def without_letters(options: list[str]) -> list[str]:
    """If they begin with A), B), ... The prompt adds the letters, so those would be doubled."""
    found = [
        re.match(rf"\(?{a}[.):]\s+", one, re.I) for a, one in zip(LETTERS, options, strict=False)
    ]
    bare = [label.string[label.end() :] for label in found if label]
    return bare if len(bare) == len(options) else options


def _separator(value: str) -> str:
    """A line break within an entry, and a bar within one as in P(A|B) or |x|, separate nothing."""
    if "\n" not in value:
        return r" \| " if " | " in value else r"\|"
    lines = value.split("\n")
    outside = re.sub(r"\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]", "", value)
    if "|" not in outside or without_letters(lines) != lines:
        return "\n"
    if re.search(r"\s\|\s", outside):
        return r"\s\|\s"
    if all(line.count("|") % 2 == 0 for line in outside.split("\n")):
        return "\n"
    raise ValueError(f"{value[:80]!r} could be split at its bars or at its lines. {_AS_JSON}")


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
