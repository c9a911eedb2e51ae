"""JSON objects as rows: one to a line, or in one array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.tables.delimited import MAX_COLUMNS
from lm_eval_uspace.tables.table import (
    MAX_VALUE_CHARACTERS,
    Row,
    Table,
    Value,
    check_distinct,
    column_name,
    value_too_long,
)


class _Object(list[tuple[str, Any]]):
    """Key and value pairs, since a dict would hide a key that is given twice."""


# Numbers stay text, so that 1.50 is not turned into 1.5 nor a long id rounded.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_Object
)
# Comments and the fences of a chat reply are passed over, as title rows are in a CSV file.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|(?:#|//|```)[^\r\n]*)*")


def is_json(text: str) -> bool:
    return bool(re.compile(r"(?:\[\s*)?\{").match(text, _skip_gap(text, 0)))


def _skip_gap(text: str, position: int) -> int:
    gap = _BETWEEN_ROWS.match(text, position)
    return gap.end() if gap else position


def read_json_rows(path: Path, text: str) -> Table:
    rows = []
    blank: dict[str, Value] = {}
    names_of: dict[tuple[str, ...], list[str]] = {}
    for line, pairs, size in _objects(path, text):
        keys = tuple(key for key, _ in pairs)
        if keys not in names_of:
            names_of[keys] = [column_name(key) for key in keys]
            check_distinct(names_of[keys], path, line)
            blank |= dict.fromkeys(names_of[keys], "")
            if len(blank) > MAX_COLUMNS:
                raise UspaceError(f"{path} is over the limit of {MAX_COLUMNS:,} keys. Remove some.")
        values = [value if type(value) is str else _value(value) for _, value in pairs]
        if size > MAX_VALUE_CHARACTERS and any(
            len("".join(value)) > MAX_VALUE_CHARACTERS for value in values
        ):
            raise value_too_long(path, line)
        if any(values):
            rows.append(Row(line, dict(zip(names_of[keys], values, strict=True))))
    rows = [
        row if len(row.values) == len(blank) else Row(row.line, blank | row.values) for row in rows
    ]
    return Table(path, list(blank), rows, None)


def _objects(path: Path, text: str) -> Iterator[tuple[int, _Object, int]]:
    """Each object with its line and its length in characters."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip()
    text = text.removesuffix("```").rstrip()
    position, line, counted = _skip_gap(text, 0), 1, 0
    if text.startswith("[", position):
        if not text.endswith("]"):
            raise UspaceError(f"{path} opens with [ but does not end with ]. Is it cut short?")
        text, position = text[:-1], position + 1
    while (position := _skip_gap(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = _DECODER.raw_decode(text, counted)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UspaceError(
                f"{path}, line {line}: this is not valid JSON ({getattr(error, 'msg', error)}). "
                "Write one object per line, with double quotation marks and backslashes doubled."
            ) from error
        if not isinstance(value, _Object):
            raise UspaceError(f'{path}, line {line}: a row must be an object, {{"name": value}}.')
        yield line, value, position - counted


def _value(value: Any) -> Value:
    return [_text(part) for part in value] if type(value) is list else _text(value)


def _text(value: Any, depth: int = 0) -> str:
    """A scalar as typed. Anything nested becomes JSON text, since no column that we use nests."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if depth else value
    if depth > 20:
        return '"..."'
    if isinstance(value, _Object):
        parts = [f"{_text(key, 1)}: {_text(part, depth + 1) or 'null'}" for key, part in value]
        return "{" + ", ".join(parts) + "}"
    return "[" + ", ".join(_text(part, depth + 1) or "null" for part in value) + "]"
