"""The parser for JSON and JSONL files, whose text may arrive in chunks.

`json_values` yields a file's values one by one, and `json_rows` turns those into a table's rows.
"""

import gc
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lm_eval_uspace.data.tables.formats import RawRow
from lm_eval_uspace.utils.errors import UspaceError

JSON_GAP = r"(?:[\s,\ufeff]|(?:#|//|```).*(?:\n|$))*"
"""A pattern for what is skipped between JSON values.

That is white space, commas, byte order marks, comment lines and Markdown's code fences (```).
"""
_ARRAY_START = r"\[(?=\s*{)"  # A "[" that is followed by "{".
_ARRAY_END = r"\]"
# Skipping the brackets of an array of objects lets us parse the objects one at a time.
_BETWEEN_JSON_VALUES = re.compile(f"{JSON_GAP}(?:{_ARRAY_START}|{_ARRAY_END})?{JSON_GAP}")
_LONGEST_JSON_WORD = len("-Infinity")
"""The length of the longest literal that Python's JSON parser accepts.

A parsing error this close to a chunk's end may only mean that the chunk ends within a literal.
"""
_JsonObject = tuple[tuple[str, Any], ...]
"""A JSON object as `json_rows` decodes it: its keys and values in pairs."""


def json_rows(chunks: Iterable[str], nested_under: Sequence[str] = ()) -> Iterator[RawRow]:
    """Yield the rows of a JSON or JSONL file, given its text in one or more chunks.

    The rows are objects, one to a line or all in one array. The file may instead be one object of
    whole columns, as pandas saves by default: {"question": {"0": "Who?", "1": "When?"}, ...}.

    The rows may also be nested under one of the keys in `nested_under`, as in {"data": [row, row]}.
    Such a file is often a single line, so these rows get 1, 2, ... as their line numbers. Give
    `nested_under` in lower case. The file's keys may be in any case.
    """
    # Numbers stay text, so that 1.50 does not become 1.5. An object is decoded as a tuple of
    # (key, value) pairs, since a dictionary would hide a key that appears twice.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=tuple)
    n_nested_rows = 0
    for line, pairs in json_values(chunks, decoder):
        if not isinstance(pairs, tuple):  # Only objects become tuples. Arrays become lists.
            raise UspaceError(f'line {line}: a row must be an object, {{"name": value}}.')
        if _nesting_key(pairs, nested_under):
            for row in _nested_rows(pairs, nested_under):
                n_nested_rows += 1
                yield RawRow(n_nested_rows, list(row), list(row.values()))
            continue
        names = [name for name, _ in pairs]
        values = [value for _, value in pairs]
        holds_whole_columns = bool(values) and all(isinstance(value, tuple) for value in values)
        if holds_whole_columns:
            columns = [dict(value) for value in values]
            for row_key in columns[0]:
                yield RawRow(line, names, [column.get(row_key) for column in columns])
        else:
            yield RawRow(line, names, values)


def _nesting_key(pairs: _JsonObject, nested_under: Sequence[str]) -> str | None:
    """Return the key under which an object holds a list of rows, or None if it is a row itself."""
    # An object with the key "question" is a row, even if it also holds a list of objects.
    if any(key.lower() == "question" for key, _ in pairs):
        return None
    for key, value in pairs:
        if key.lower() not in nested_under:
            continue
        if isinstance(value, list) and all(isinstance(entry, tuple) for entry in value):
            return key
    return None


def _nested_rows(pairs: _JsonObject, nested_under: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the innermost objects, each with the values of the objects around it.

    For example, SQuAD nests questions in paragraphs, and paragraphs in articles. Each question's
    row then includes its paragraph's `context` and its article's `title`.
    """
    values = dict(pairs)
    key = _nesting_key(pairs, nested_under)
    if key is None:
        yield values
        return
    inner_objects = values.pop(key)
    if key.lower() == "data":
        # The keys next to "data", such as "version", describe the file and do not belong in a row.
        values = {}
    for inner_object in inner_objects:
        for row in _nested_rows(inner_object, nested_under):
            yield values | row


def json_values(chunks: Iterable[str], decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Yield `(line, value)` for JSON values that follow one another or form an array of objects.

    The text comes in chunks, which may end anywhere. Parsed text is dropped when more is read.
    """
    unread = iter(chunks)
    text = next(unread, "")
    opens_array = re.match(rf"{JSON_GAP}\[", text)
    position = 0  # Where the previous value ends in `text`.
    line = 1  # The line of `position`.
    while True:
        gap = _BETWEEN_JSON_VALUES.match(text, position)
        assert gap  # The pattern also matches an empty gap.
        start_line = line + text.count("\n", position, gap.end())
        try:
            value, end = _decode_value(decoder, text, gap.end())
        except (json.JSONDecodeError, RecursionError) as error:  # Invalid, or nested too deeply.
            # The value may continue in the next chunk, so read more and parse it again. Doubling
            # the unparsed text each time keeps the number of retries small for a very long value.
            n_unparsed = len(text) - position
            more = _read_more_than(unread, n_unparsed) if _is_cut_off(error) else ""
            if more:
                text = text[position:] + more
                position = 0
                continue
            # This is the normal end of a file: decoding failed because only a gap was left.
            if gap.end() == len(text):
                break
            raise _invalid_json(error, start_line, gap.end()) from error
        line = start_line + text.count("\n", gap.end(), end)
        position = end
        yield start_line, value
        del value  # Free a large value before the next one is built.

    # `text[position:]` is now the gap after the last value, where the closing bracket belongs.
    if opens_array and "]" not in text[position:]:
        # The caller puts the file's path before this message, so "it" is the file.
        raise UspaceError("it opens with [ but does not end with ]. Is it cut short?")


def _decode_value(decoder: json.JSONDecoder, text: str, start: int) -> tuple[Any, int]:
    """Return the value that begins at index `start`, and the index at which it ends.

    The garbage collector is paused for speed. A saved completion with its log-probabilities can
    have a million objects. The collector would scan them repeatedly while they are built, although
    parsed JSON has no reference cycles.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return decoder.raw_decode(text, start)
    finally:
        if was_enabled:
            gc.enable()


def _is_cut_off(error: Exception) -> bool:
    """Return whether a parser's error may be due only to the text ending too soon."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    is_at_end = len(error.doc) - error.pos <= _LONGEST_JSON_WORD
    return is_at_end or error.msg.startswith("Unterminated string")


def _read_more_than(chunks: Iterator[str], n_characters: int) -> str:
    """Join the next chunks until they have more than this many characters, or none is left."""
    parts = []
    for chunk in chunks:
        parts.append(chunk)
        n_characters -= len(chunk)
        if n_characters < 0:
            break
    return "".join(parts)


def _invalid_json(error: Exception, line: int, start: int) -> UspaceError:
    """Return the error for a value that begins on this line, at index `start` of the text."""
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        # `error.lineno` counts from the start of the text in memory, and not of the file.
        error_line = line + error.doc.count("\n", start, error.pos)
        cause = f"{error.msg}: line {error_line} column {error.colno}"
    fix = "Write one object per line, with double quotation marks and backslashes doubled"
    return UspaceError(f"line {line}: this is not valid JSON ({cause}). {fix}.")
