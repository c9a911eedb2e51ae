"""Each format as records: the line, the column names, and the values as they were typed."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from lm_eval_uspace.data.tables.table import ColumnSpec
from lm_eval_uspace.utils.errors import UspaceError

TypedRows = Iterator[tuple[int, Sequence[str], Sequence[object]]]
HEADER_WITHIN_LINES = 100
# Comments and the fences of a chat reply are passed over, as title rows are in a CSV file.
JSON_GAP = r"(?:[\s,\ufeff]|(?:#|//|```).*(?:\n|$))*"


def delimited(text: str, columns: ColumnSpec) -> tuple[str, TypedRows]:
    """The delimiter is the one that finds the most required names in a line."""
    lines = text.split("\n", HEADER_WITHIN_LINES)
    _, number, mark, header = max(
        (_rank(columns, fields, number), number, mark, fields)
        for number, line in enumerate(lines[:HEADER_WITHIN_LINES])
        for mark in ",;\t|"
        for fields in csv.reader([line], delimiter=mark, skipinitialspace=True)
    )
    text = "\n".join(lines[number:])
    # R quotes all text. So where no other word stands bare, NA is a missing value.
    if not re.search(r"[^\W\deE]", re.sub(r'"[^"]*"|NA|TRUE|FALSE|NaN|Inf', "", text)):
        text = re.sub(r'("[^"]*")|NA', r"\1", text)
    spaced = f"{mark} " in lines[number]
    # Strict, or one stray quotation mark would swallow all the rows below it.
    reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=spaced, strict=True)

    def records(line: int) -> TypedRows:
        try:
            for fields in reader:
                yield line, header, fields
                line = number + reader.line_num + 1
        except csv.Error as error:
            raise UspaceError(
                f"line {line}: a value opens with a quotation mark but does not end with one. "
                'Quote the whole value and double the marks inside it: """Jaws"" is by whom?"'
            ) from error

    return mark, records(number + 1)


def workbook(file: io.BytesIO, columns: ColumnSpec) -> TypedRows:
    import openpyxl

    tables = []
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # Some programs state them wrongly, which would cut rows off.
        top = [[*map(_as_shown, row)] for row in islice(sheet.rows, HEADER_WITHIN_LINES)] or [[]]
        rank, number = max((_rank(columns, row, n), n) for n, row in enumerate(top))
        tables.append((rank[0], sheet.sheet_state == "visible", top[number], number + 1, sheet))
    best = max(table[:2] for table in tables)
    (_, _, header, first, sheet), *others = (table for table in tables if table[:2] == best)
    if others and not columns.missing(columns.names(header)):
        raise UspaceError(f"{len(others) + 1} sheets hold a table. Save each as a file of its own.")
    for line, row in enumerate(sheet.iter_rows(min_row=first), first):
        yield line, header, [*map(_as_shown, row)]


def _as_shown(cell: Any) -> str:
    if type(cell.value) in (int, float) and cell.number_format.endswith("%"):
        return f"{100 * cell.value:.15g}%"
    text = "" if cell.value is None else re.sub("_x000D_| 00:00:00$", "", str(cell.value))
    return text.upper() if isinstance(cell.value, bool) else text


def _rank(columns: ColumnSpec, fields: Sequence[str], number: int) -> tuple[int, ...]:
    """The header is the first line with the most required names. Titles may stand above it."""
    names = [*filter(None, columns.names(fields))]
    return -len(columns.missing(names)), min(len(names), 2), -number, len(names)


def parquet(file: io.BytesIO) -> TypedRows:
    from pyarrow.parquet import ParquetFile

    rows = (row for part in ParquetFile(file).iter_batches(64) for row in part.to_pylist())
    return ((line, [*row], [*row.values()]) for line, row in enumerate(rows, 1))


def json_objects(text: str) -> TypedRows:
    """One to a line, in one array, or one object of whole columns, as pandas saves by default."""
    # Numbers stay text, so that 1.50 is not turned into 1.5. Pairs show a key that stands twice.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=tuple)
    for line, pairs in json_values(text, decoder):
        if not isinstance(pairs, tuple):
            raise UspaceError(f'line {line}: a row must be an object, {{"name": value}}.')
        names, values = [name for name, _ in pairs], [value for _, value in pairs]
        if values and all(isinstance(value, tuple) for value in values):
            whole = [*map(dict, values)]
            yield from ((line, names, [one.get(key) for one in whole]) for key in whole[0])
        else:
            yield line, names, values


def json_values(text: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Each with its line: those that follow one another, or those of one array of objects."""
    gap, line, start, end = re.compile(rf"{JSON_GAP}(?:\[(?=\s*{{)|\])?{JSON_GAP}"), 1, 0, 0
    while (skipped := gap.match(text, end)) and skipped.end() < len(text):
        line, start = line + text.count("\n", start, skipped.end()), skipped.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            fix = "Write one object per line, with double quotation marks and backslashes doubled"
            raise UspaceError(f"line {line}: this is not valid JSON ({error}). {fix}.") from error
        yield line, value
    if re.match(rf"{JSON_GAP}\[", text) and "]" not in text[end:]:
        raise UspaceError("it opens with [ but does not end with ]. Is it cut short?")
