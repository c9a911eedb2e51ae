"""Read one value from a user's table of questions as a text, a list or labelled options.

A value is a string, or a list or dictionary if the file is JSON or Parquet. In a CSV file a list is
written inside a string, and people do that in many ways. A `ValueError` tells the user what to
fix, and the caller adds the file and line.

As in JSON, an *object* is a dictionary. An option's *label* is its letter or number, such as "A".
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
# A LaTeX command that was damaged because its backslash was not doubled in a JSON file. JSON reads
# \frac, for example, as a form feed (\f) followed by "rac". These strings are deliberately not raw,
# so that they contain the control characters themselves. Tabs and carriage returns also occur in
# undamaged text, so they count only if the rest of a command follows.
_DAMAGED_LATEX = re.compile(
    "[\b\f]"  # A backspace or a form feed, as from \boxed or \frac.
    "|\t(?:imes|heta|ext[{b])"  # A tab, and then the rest of \times, \theta, \text{ or \textbf.
    "|\right"  # A carriage return, and then the rest of \right.
)
# Half of a UTF-16 surrogate pair, which JSON can hold but UTF-8 cannot.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# Text that could be either one mathematical expression or a list of several. A bar is a clear
# separator only if it has a space on both sides, as in "1 | 2".
_AMBIGUOUS_MATH = re.compile(
    r"^\[.*\]$"  # A text in square brackets, such as [0, 1].
    r"|(?<! )\|"  # A bar without a space before it, as in |x|.
    r"|\|(?! )"  # A bar without a space after it.
)
# A closing bracket, a bar or a line break, and an opening bracket. This separates two intervals,
# as in "[0, 1] | [1, 2]" or "[0, 1) | (1, 2]".
_BETWEEN_INTERVALS = re.compile(r"[\])]\s?[|\n]\s?[\[(]")
# A pair of round, curly or square brackets with their content.
_BRACKETED = re.compile(r"\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]")
# pandas saves a nested value as text in NumPy's notation, which is not a valid Python literal.
# This pattern finds the parts that `_without_numpy_notation` must keep, remove or replace.
_NUMPY_NOTATION = re.compile(
    rf"(?P<quoted>{_QUOTED})"  # A quoted string. Matching it whole protects its content.
    r"|array(?=\()"  # The word "array" in array(['a'], dtype=object).
    r"|,\s*dtype=[\w'<]+"  # An argument such as ", dtype=object" or ", dtype='<U3'".
    r"|(?P<gap>(?<=\})\s+(?=\{))"  # The space in [{...} {...}], where Python needs a comma.
)
_WRITE_AS_JSON = 'Write a JSON list, as in ["first", "second"]'


def as_text(value: Value) -> str:
    """Return a value as one text without outer spaces.

    Line endings and accents are normalised, so the text is the same whichever system saved it.
    """
    if not isinstance(value, str):
        what = "a list" if isinstance(value, list) else "an object"
        raise ValueError(f"{_excerpt(value)} is {what} where one text is expected")
    if _DAMAGED_LATEX.search(value):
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
    """Return the list or dictionary that a value holds, or None if it holds neither.

    A string is parsed as JSON, or else as a Python literal.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text.startswith(("[", "{")):
        return None
    try:
        # Numbers stay texts, so that 2.50 keeps its spelling. `strict=False` allows real line
        # breaks within a string.
        parsed = json.loads(text, parse_float=str, parse_int=str, strict=False)
    except (ValueError, RecursionError):  # Not JSON, but Python or pandas may have written it.
        parsed = _python_literal(_NUMPY_NOTATION.sub(_without_numpy_notation, text))
    if not isinstance(parsed, list | dict):
        return None
    structure = as_value(parsed)  # This turns nested numbers, booleans and None into strings.
    assert not isinstance(structure, str)  # For mypy: the outer list or dictionary remains one.
    return structure


def _without_numpy_notation(match: re.Match[str]) -> str:
    """Return the Python text that replaces one match of `_NUMPY_NOTATION`."""
    if match["gap"]:
        return ", "
    if match["quoted"]:
        return match["quoted"]
    return ""  # "array" and the dtype are removed. The remaining (['a']) is a valid list.


def _python_literal(text: str) -> object:
    """Parse a text as a Python literal. Return None if it is not a valid one."""
    try:
        with warnings.catch_warnings():
            # Python only warns of an unknown escape such as \s. Reject it, as JSON does.
            warnings.simplefilter("error")
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def is_object(value: Value) -> bool:
    """Return whether a value is a dictionary, or one that JSON or Python has written as text."""
    return isinstance(value, dict) or bool(_OBJECT_START.match(str(value)))


def options_by_label(value: Value) -> dict[str, str]:
    """Return the options in an object by their labels, leaving out blank options.

    The object is {"A": "Sun", "B": "Moon"} or {"label": ["A", "B"], "text": ["Sun", "Moon"]}. Its
    labels must be distinct letters or numbers. Call this only if `is_object(value)` is True.
    """
    try:
        pairs = _label_text_pairs(value)
        options = {str(label).upper(): as_text(option) for label, option in pairs}
        are_distinct = len(options) == len(pairs)
        if are_distinct and all(re.fullmatch(r"[A-Z]|\d+", label) for label in options):
            return {label: option for label, option in options.items() if option}
    except (ValueError, SyntaxError, TypeError, RecursionError):
        pass  # A malformed object gets the error below, as an object with invalid labels does.
    raise ValueError(
        f"{_excerpt(value)} is an object, but does not map letters to options. {_WRITE_AS_JSON}"
    )


def _label_text_pairs(value: Value) -> list[tuple[Any, Any]]:
    """Return the `(label, text)` pairs of an object of options, in order and not yet checked.

    An object that is written as text must be a Python literal, as a JSON object of strings is.
    """
    mapping = ast.literal_eval(value.strip()) if isinstance(value, str) else value
    assert isinstance(mapping, dict)
    if "label" in mapping and "text" in mapping:
        return list(zip(mapping["label"], mapping["text"], strict=True))
    # Put the options in the order of their labels. Sorting by length first puts "2" before "10".
    labels = sorted(mapping, key=lambda label: (len(str(label)), str(label)))
    return [(label, mapping[label]) for label in labels]


def as_list(value: Value, *, is_math: bool = False) -> list[str]:
    """Return the entries of a list that is written as ["a", "b"], as a | b, or one entry per line.

    With `is_math`, a text such as [0, 1] or |x| raises an error, because it could be either one
    expression or a list. A list of quoted strings is never ambiguous, and is always accepted.
    """
    entries = quoted_list(value)
    if entries is not None:
        return entries
    if is_object(value):
        raise ValueError(f"{_excerpt(value)} is an object, not a list. {_WRITE_AS_JSON}")
    text = as_text(value)
    if not text:
        return []
    if is_math and _AMBIGUOUS_MATH.search(text):
        raise ValueError(f"{text[:80]!r} could be one expression or several. {_WRITE_AS_JSON}")
    is_in_brackets = text.startswith("[") and text.endswith("]")
    # "[1, 2]" is a JSON list. "[0, 1] | [1, 2]" is in brackets too, but is a list of two intervals.
    if is_in_brackets and not _BETWEEN_INTERVALS.search(text):
        return _json_entries(text)
    return [entry.strip() for entry in re.split(_separator_pattern(text), text)]


def without_letters(options: list[str]) -> list[str]:
    """Remove the "A) ", "B) " and so on that start the options, if all options have them.

    The prompt adds its own letters, and would otherwise show "A) A) Sun".
    """
    bare_options = []
    for letter, option in zip(LETTERS, options, strict=False):
        # For the letter A, this matches "A) ", "(A) ", "A. " and "A: ", also in lower case.
        prefix = re.match(rf"\(?{letter}[.):]\s+", option, re.IGNORECASE)
        if prefix:
            bare_options.append(option[prefix.end() :])
    return bare_options if len(bare_options) == len(options) else options


def _separator_pattern(text: str) -> str:
    """Return the regex that separates the entries of a list: a bar or a line break.

    The choice depends on the text, because an entry may itself hold a line break, or a bar as in
    P(A|B) and |x|.
    """
    if "\n" not in text:
        # If some bars have spaces around them, only those separate entries.
        return r" \| " if " | " in text else r"\|"

    lines = text.split("\n")
    if without_letters(lines) != lines:
        return "\n"  # The lines start with "A) ", "B) " and so on, so each line is one option.
    outside_brackets = _BRACKETED.sub("", text)  # A bar within brackets belongs to an entry.
    if "|" not in outside_brackets:
        return "\n"
    spaced_bar = r"\s\|\s"
    if re.search(spaced_bar, outside_brackets):
        return spaced_bar  # These bars separate the entries, which may span several lines.
    # If every line has an even number of bars, they are taken as absolute values, as in |x|.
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


def _excerpt(value: Value) -> str:
    """Return the start of a value, to quote in an error message."""
    return str(value)[:80]


def _unquote(entry: str) -> str:
    """Return the content of a quoted string. "a" is parsed as JSON, and 'a' as Python."""
    try:
        if entry.startswith('"'):
            return json.loads(entry, strict=False)
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Reject an unknown escape such as \s, as JSON does.
            return ast.literal_eval(entry)
    except (ValueError, SyntaxError):
        raise ValueError(f"{entry[:80]} is not valid in a list. Double each backslash") from None
