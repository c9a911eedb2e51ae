"""CSV and its kin, as spreadsheets save them and people type them."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.tables.table import (
    MAX_VALUE_CHARACTERS,
    Row,
    Table,
    check_distinct,
    column_name,
    value_too_long,
)

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 100
MAX_COLUMNS = 1000


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool
    """Typed as `a, b`: the space after a delimiter is then no part of a value."""


def read_delimited(path: Path, text: str, required: Sequence[Sequence[str]]) -> Table:
    # The limit is the whole process's, so it is put back.
    earlier_limit = csv.field_size_limit(MAX_VALUE_CHARACTERS)
    try:
        header = _find_header(path, text, required)
        columns = [name for name in header.names if name]
        if not all(set(names) & set(columns) for names in required):
            return Table(path, columns, [], header.delimiter)
        check_distinct(columns, path, header.line)
        return Table(path, columns, list(_rows(path, text, header)), header.delimiter)
    finally:
        csv.field_size_limit(earlier_limit)


def _lines(text: str) -> Iterator[str]:
    """Unlike `splitlines`, this ends a line only at CR, LF or both."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="")


def _find_header(path: Path, text: str, required: Sequence[Sequence[str]]) -> _Header:
    """The first line with the most required names, split by the delimiter that finds them."""
    candidates = []
    for number, line in enumerate(islice(_lines(text), HEADER_WITHIN_LINES), 1):
        for delimiter in DELIMITERS if line.strip() else "":
            try:
                fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                raise value_too_long(path, number) from None
            names = [column_name(field) for field in fields]
            while names and not names[-1]:
                names.pop()
            found = sum(bool(set(choices) & set(names)) for choices in required)
            header = _Header(number, names, delimiter, f"{delimiter} " in line)
            candidates.append(((found, len(names) > 1, -number, len(names)), header))
    if not candidates:
        raise UspaceError(f"{path} has no column names in its first {HEADER_WITHIN_LINES} lines.")
    header = max(candidates)[1]
    if len(header.names) > MAX_COLUMNS:
        raise UspaceError(f"{path} is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
    return header


def _rows(path: Path, text: str, header: _Header) -> Iterator[Row]:
    width = len(header.names)
    for line, fields in _records(path, text, header):
        if not any(map(str.strip, fields)) or _repeats(header, fields):
            continue
        if extra := next(filter(str.strip, fields[width:]), None):
            raise UspaceError(
                f"{path}, line {line}: {extra[:80]!r} is beyond the last of the {width} columns. "
                f"Put quotation marks around any value that contains {header.delimiter!r}, or "
                "name the column."
            )
        fields += [""] * (width - len(fields))
        row = Row(line, dict(zip(header.names, fields, strict=False)))
        row.values.pop("", None)  # Such as the index that pandas writes.
        yield row


def _repeats(header: _Header, fields: list[str]) -> bool:
    """Files that were joined end to end hold their header again."""
    return column_name(fields[0]) == header.names[0] and header.names == [
        column_name(field) for field in fields[: len(header.names)]
    ]


def _records(path: Path, text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        islice(_lines(text), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=True,  # Or one stray quotation mark would swallow the rows below it.
    )
    line = header.line + 1
    try:
        for fields in reader:
            yield line, fields
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise value_too_long(path, line) from error
        raise UspaceError(
            f"{path}, line {line}: a value opens with a quotation mark but does not end with one. "
            'Quote the whole value and double the marks inside it: """Jaws"" is by whom?"'
        ) from error
