"""Read one value from a user's table of questions as a text, a list or labelled options.

A value is a string, or a list or dictionary if the file is JSON or Parquet. In a CSV file a list is
written inside a string, and people do that in many ways. A `ValueError` tells the user what to
mend, and the caller adds the file and line.
"""

import ast
import json
import re
import unicodedata
import warnings
from typing import Any

from lm_eval_uspace.data.tables.table import Value, as_value
from lm_eval_uspace.matching.letters import LETTERS

# A string in double or single quotation marks, which may hold backslash escapes.
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# A list of strings as pandas saves it, ['a', 'b'], or as NumPy does, ['a' 'b'].
_QUOTED_LIST = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)*\]")
# The start of an object that is written as text: {"A":
_OBJECT_START = re.compile(rf"\s*\{{\s*{_QUOTED}\s*:")
# What JSON makes of \boxed, \frac, \times, \theta, \text and \right with a single backslash. This
# is not a raw string: the pattern holds a real backspace, form feed, tab and carriage return.
# So "\right" is a carriage return and "ight". `ext[{b]` is for \text{ and \textbf.
_LOST_LATEX = re.compile("[\b\f]|\t(?:imes|heta|ext[{b])|\right")
# Half of a UTF-16 surrogate pair, which JSON can hold but UTF-8 cannot.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# Maths that could also be a list: [0, 1], or a bar that lacks a space on either side, as in |x|.
_AMBIGUOUS_MATH = re.compile(r"^\[.*\]$|(?<! )\||\|(?! )")
# The separator between two intervals: "] | [" in "[0, 1] | [1, 2]". An open interval has a round
# bracket there, and a line break may stand for the bar.
_BETWEEN_INTERVALS = re.compile(r"[\])]\s?[|\n]\s?[\[(]")
# A pair of round, curly or square brackets with their content.
_BRACKETED = re.compile(r"\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]")
# What NumPy adds when pandas saves a nested value as text, as in array(['a'], dtype=object), and
# the gap that it leaves between two objects in place of a comma. Quoted text is matched too, so
# that nothing inside it is changed.
_NUMPY_NOTATION = re.compile(
    rf"(?P<quoted>{_QUOTED})|array(?=\()|,\s*dtype=[\w'<]+|(?P<gap>(?<=\}})\s+(?=\{{))"
)
_WRITE_AS_JSON = 'Write a JSON list, as in ["first", "second"]'


def as_text(value: Value) -> str:
    """Return a value as one text without outer spaces.

    Line endings and accents are normalised, so the text is the same whichever system saved it.
    """
    if not isinstance(value, str):
        what = "a list" if isinstance(value, list) else "an object"
        raise ValueError(f"{value!s:.80} is {what} where one text is expected")
    if _LOST_LATEX.search(value):
        raise ValueError(
            f"{value[:80]!r} holds a control character. In JSON, double each backslash: \\\\frac"
        )
    if _LONE_SURROGATE.search(value):
        raise ValueError(f"{value[:80]!r} holds half of a character. Remove it or type it again")
    with_plain_newlines = re.sub(r"\r\n?", "\n", value)
    return unicodedata.normalize("NFC", with_plain_newlines).strip()


def quoted_list(value: Value) -> list[str] | None:
    """Return the entries of a real list, or of a text such as ["a", "b"]. Otherwise return None."""
    if isinstance(value, list):
        return [as_text(entry) for entry in value]
    if isinstance(value, dict) or not _QUOTED_LIST.fullmatch(value.strip()):
        return None
    return [as_text(_unquote(entry)) for entry in re.findall(_QUOTED, value)]


def parse_structure(value: Value) -> list[Value] | dict[str, Value] | None:
    """Return a list or an object, also one that JSON or Python wrote as text, or else None."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text.startswith(("[", "{")):
        return None
    try:
        # Numbers stay texts, so that 2.50 keeps its spelling. `strict=False` allows real line
        # breaks within a string.
        parsed = json.loads(text, parse_float=str, parse_int=str, strict=False)
    except (ValueError, RecursionError):  # It is no JSON, but Python or pandas may have written it.
        parsed = _python_literal(_NUMPY_NOTATION.sub(_without_numpy_notation, text))
    if not isinstance(parsed, list | dict):
        return None
    structure = as_value(parsed)  # This turns every number and the like within it into text.
    assert not isinstance(structure, str)
    return structure


def _without_numpy_notation(match: re.Match[str]) -> str:
    """Replace a match of `_NUMPY_NOTATION`: add the missing comma, keep a quote, drop the rest."""
    if match["gap"]:
        return ", "
    return match["quoted"] or ""


def _python_literal(text: str) -> object:
    """Return the value that a text spells in Python, or None if it is no valid literal."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Python only warns of an unknown escape such as \s.
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def is_object(value: Value) -> bool:
    """Return whether a value is a dictionary, or one that JSON or Python has written as text."""
    return isinstance(value, dict) or bool(_OBJECT_START.match(str(value)))


def options_by_label(value: Value) -> dict[str, str]:
    """Return the options in an object by their labels, leaving out blank options.

    The object is {"A": "Sun", "B": "Moon"} or {"label": ["A", "B"], "text": ["Sun", "Moon"]}. Its
    labels must be distinct letters or numbers. `is_object` must hold for the value.
    """
    try:
        pairs = _label_text_pairs(value)
        options = {str(label).upper(): as_text(option) for label, option in pairs}
        are_distinct = len(options) == len(pairs)
        if are_distinct and all(re.fullmatch(r"[A-Z]|\d+", label) for label in options):
            return {label: option for label, option in options.items() if option}
    except (ValueError, SyntaxError, TypeError, RecursionError):
        pass  # A malformed object gets the same message as one with other labels.
    raise ValueError(f"{value!s:.80} is an object, but not of options by letter. {_WRITE_AS_JSON}")


def _label_text_pairs(value: Value) -> list[tuple[Any, Any]]:
    """Return the `(label, text)` pairs of an object of options, in order and not yet checked."""
    mapping = ast.literal_eval(value.strip()) if isinstance(value, str) else value
    assert isinstance(mapping, dict)
    if "label" in mapping and "text" in mapping:
        return list(zip(mapping["label"], mapping["text"], strict=True))
    # Shorter labels come first, so that 2 comes before 10.
    labels = sorted(mapping, key=lambda label: (len(str(label)), str(label)))
    return [(label, mapping[label]) for label in labels]


def as_list(value: Value, *, is_math: bool = False) -> list[str]:
    """Return the entries of a list that is quoted, has | between them, or has one on each line.

    With `is_math`, a value whose bars or brackets could belong to one expression is refused.
    """
    entries = quoted_list(value)
    if entries is not None:
        return entries
    if is_object(value):
        raise ValueError(f"{value!s:.80} is an object, not a list. {_WRITE_AS_JSON}")
    text = as_text(value)
    if not text:
        return []
    if is_math and _AMBIGUOUS_MATH.search(text):
        raise ValueError(f"{text[:80]!r} could be one expression or several. {_WRITE_AS_JSON}")
    is_in_brackets = text.startswith("[") and text.endswith("]")
    # "[1, 2]" is one JSON list. "[0, 1] | [1, 2]" starts and ends alike, but is two entries.
    if is_in_brackets and not _BETWEEN_INTERVALS.search(text):
        return _json_entries(text)
    return [entry.strip() for entry in re.split(_separator_pattern(text), text)]


def without_letters(options: list[str]) -> list[str]:
    """Remove the "A) ", "B) " and so on that start the options, if all options have them.

    The prompt adds the letters itself, so they would be doubled.
    """
    bare_options = []
    for letter, option in zip(LETTERS, options, strict=False):
        prefix = re.match(rf"\(?{letter}[.):]\s+", option, re.IGNORECASE)
        if prefix:
            bare_options.append(option[prefix.end() :])
    return bare_options if len(bare_options) == len(options) else options


def _separator_pattern(text: str) -> str:
    """Return the pattern that separates the entries of a list: a bar or a line break.

    An entry may itself hold a line break, or a bar as in P(A|B) and |x|.
    """
    if "\n" not in text:
        # If some bars have spaces around them, only those separate entries.
        return r" \| " if " | " in text else r"\|"

    lines = text.split("\n")
    are_lines_lettered = without_letters(lines) != lines  # They start with "A) ", "B) " and so on.
    outside_brackets = _BRACKETED.sub("", text)
    if "|" not in outside_brackets or are_lines_lettered:
        return "\n"
    if re.search(r"\s\|\s", outside_brackets):
        return r"\s\|\s"
    # Bars that come in pairs on every line are absolute values.
    if all(line.count("|") % 2 == 0 for line in outside_brackets.split("\n")):
        return "\n"
    raise ValueError(f"{text[:80]!r} could be split at its bars or at its lines. {_WRITE_AS_JSON}")


def _json_entries(text: str) -> list[str]:
    """Return the entries of a JSON list of strings and numbers. Numbers keep their spelling."""
    try:
        entries = json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"{text[:80]!r} is not a list of texts. {_WRITE_AS_JSON}")
    return [as_text(entry) for entry in entries]


def _unquote(entry: str) -> str:
    """Return the content of a quoted string, by JSON's rules if double-quoted and else Python's."""
    try:
        if entry.startswith('"'):
            return json.loads(entry, strict=False)
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Python only warns of an unknown escape such as \s.
            return ast.literal_eval(entry)
    except (ValueError, SyntaxError):
        raise ValueError(f"{entry[:80]} is not valid in a list. Double each backslash") from None
