"""Parsers for the formats that a user's table may have: CSV, TSV, xlsx and Parquet.

Each parser yields `RawRow`s, with names and values as the file has them. `reading.py` chooses the
parser, checks the rows, and builds a `Table`. A CSV or xlsx file may have title lines above its
header. So the parser looks for the line that best matches a `ColumnSpec`, which describes the
columns that the caller expects. The parser for JSON is in `json_format.py`.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from lm_eval_uspace.data.tables.table import ColumnSpec
from lm_eval_uspace.utils.errors import UspaceError

HEADER_WITHIN_LINES = 100
"""How many lines at the top of a file are searched for the header."""
_DELIMITERS = ",;\t|"
# An example for an error message: how a CSV file must write the text `"Jaws" is by whom?`.
_CSV_QUOTING_EXAMPLE = '"""Jaws"" is by whom?"'
# The non-numeric values that the R language writes to a CSV file: quoted text, and R's constants.
_R_VALUE = re.compile(r'"[^"]*"|NA|TRUE|FALSE|NaN|Inf')
_QUOTED_TEXT_OR_NA = re.compile(r'(?P<quoted>"[^"]*")|NA')
_NUMBER_CHARACTER = r"[\deE]"  # A digit, or the e of an exponent, as in 1e-5.
_LETTER_OF_A_WORD = re.compile(rf"(?!{_NUMBER_CHARACTER})\w")
# Removed from each xlsx value: Excel's escape for a carriage return, and the time of day that
# Python adds to a plain date.
_XLSX_NOISE = re.compile("_x000D_| 00:00:00$")
# Parquet files are read in small pieces, since one row can hold a very long answer.
_PARQUET_BATCH_ROWS = 16
_PARQUET_BUFFER_BYTES = 2**20


class RawRow(NamedTuple):
    """One row as the file has it. In CSV and xlsx files, the first row is the header itself."""

    line: int
    """The line on which the row starts, counted from 1."""
    names: Sequence[str]
    """The names of the columns. In JSON, they can differ from row to row."""
    values: Sequence[object]


class _HeaderRank(NamedTuple):
    """How well a line would do as the header. Ranks compare field by field; higher is better."""

    minus_missing_columns: int
    """The number of required columns that the line lacks, negated, so that fewer is better."""
    has_several_names: bool
    """A title line has only one non-empty field, so a line with several is better."""
    has_any_name: bool
    """A line with one non-empty field is still better than a blank line."""
    minus_line_index: int
    """The line's index, negated, so that the earlier of two otherwise equal lines is better."""
    n_names: int
    """The number of non-empty fields. More is better.

    It comes after the line's index, so it only decides between delimiters for the same line.
    """


def _rank_as_header(columns: ColumnSpec, fields: Sequence[str], line_index: int) -> _HeaderRank:
    # `columns.names` converts the fields to lower case, and applies the user's column renamings.
    # `columns.missing` lists the required columns that are not among the names.
    names = [name for name in columns.names(fields) if name]
    return _HeaderRank(
        minus_missing_columns=-len(columns.missing(names)),
        has_several_names=len(names) > 1,
        has_any_name=len(names) > 0,
        minus_line_index=-line_index,
        n_names=len(names),
    )


def delimited_rows(
    text: str, columns: ColumnSpec, rest: Iterable[str] = ()
) -> tuple[str, Iterator[RawRow]]:
    """Detect a CSV file's header and delimiter, and return the delimiter and the rows.

    `text` is normally the whole file. For a large file, `text` may be only the first chunk, and
    `rest` then yields the other chunks.
    """
    # Only the top lines are split off. The last entry of `lines` holds all the text below them.
    lines = text.split("\n", maxsplit=HEADER_WITHIN_LINES)
    candidates = []
    for index, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            rank = _rank_as_header(columns, fields, index)
            candidates.append((rank, index, delimiter, fields))
    # Every line was tried with every delimiter. The rank comes first in each tuple, so it decides.
    _, header_index, delimiter, header = max(candidates)

    table_text = "\n".join(lines[header_index:])
    reader = csv.reader(
        _csv_lines(table_text, iter(rest)),
        delimiter=delimiter,
        # A header such as "id, answer" shows that a space follows each delimiter.
        skipinitialspace=f"{delimiter} " in lines[header_index],
        strict=True,  # Otherwise one stray quotation mark would swallow all the rows below it.
    )

    def rows() -> Iterator[RawRow]:
        line_number = header_index + 1
        try:
            for fields in reader:
                yield RawRow(line_number, header, fields)
                # A quoted value can span lines, so ask the reader how many lines it has read.
                line_number = header_index + reader.line_num + 1
        except csv.Error as error:
            raise UspaceError(
                f"line {line_number}: a value opens with a quotation mark but does not end with "
                f"one. Quote the whole value and double the marks inside it: {_CSV_QUOTING_EXAMPLE}"
            ) from error

    return delimiter, rows()


def _csv_lines(text: str, rest: Iterator[str]) -> Iterator[str]:
    """Yield the lines of a CSV file that begins with `text` and goes on in the chunks `rest`."""
    second_chunk = next(rest, "")
    is_whole_file = not second_chunk
    # Only the whole text shows whether R wrote the file, so a file in several chunks is unchanged.
    if is_whole_file:
        text = _without_r_missing_values(text)
    unfinished_line = ""
    for chunk in chain([text, second_chunk], rest):
        *lines, unfinished_line = (unfinished_line + chunk).split("\n")
        for line in lines:
            yield line + "\n"
    if unfinished_line:
        yield unfinished_line


def _without_r_missing_values(text: str) -> str:
    """Blank each unquoted NA in a CSV file, if the file looks as if R has written it.

    R quotes all text, and writes a missing value as an unquoted NA. In any other file, NA may be
    real text, such as Namibia's country code. A file is taken to be from R if its only unquoted
    words are R's constants, such as NA and TRUE.
    """
    without_r_values = _R_VALUE.sub("", text)
    has_unquoted_words = _LETTER_OF_A_WORD.search(without_r_values)
    if has_unquoted_words:
        return text
    # There is no unquoted word such as NAME, so each NA outside quotes is a missing value.
    return _QUOTED_TEXT_OR_NA.sub(lambda match: match["quoted"] or "", text)


class _SheetTable(NamedTuple):
    """A worksheet, with its likeliest header."""

    sheet: Any
    header: list[str]
    header_line: int
    preference: tuple[int, bool]
    """(Minus the number of missing required columns, whether the sheet is visible).

    Higher is better, so visibility only breaks a tie.
    """


def workbook_rows(file: io.BufferedIOBase, columns: ColumnSpec) -> Iterator[RawRow]:
    """Yield the rows of the one sheet in an xlsx workbook that holds the table."""
    import openpyxl  # Imported here, since it is slow to load.

    # With `data_only`, a cell with a formula gives its stored result.
    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    tables = [_find_table(sheet, columns) for sheet in sheets]
    best_preference = max(table.preference for table in tables)
    best_tables = [table for table in tables if table.preference == best_preference]
    table = best_tables[0]
    has_required_columns = not columns.missing(columns.names(table.header))
    # A tie is an error only between usable sheets. If a required column is missing, the first of
    # the tied sheets is read anyway, so that the caller can tell the user which column to add.
    if len(best_tables) > 1 and has_required_columns:
        raise UspaceError(
            f"{len(best_tables)} sheets hold a table. Save each as a file of its own."
        )

    rows = table.sheet.iter_rows(min_row=table.header_line)
    for line, row in enumerate(rows, start=table.header_line):
        yield RawRow(line, table.header, [_cell_text(cell) for cell in row])


def _find_table(sheet: Any, columns: ColumnSpec) -> _SheetTable:
    # Ignore the sheet's stored size. Some programs write a wrong one, which would cut rows off.
    sheet.reset_dimensions()
    top_rows = []
    for row in islice(sheet.rows, HEADER_WITHIN_LINES):
        top_rows.append([_cell_text(cell) for cell in row])
    if not top_rows:
        top_rows.append([])  # An empty sheet is ranked as one empty row.

    ranks = [_rank_as_header(columns, row, index) for index, row in enumerate(top_rows)]
    best_rank = max(ranks)
    header_index = ranks.index(best_rank)
    return _SheetTable(
        sheet=sheet,
        header=top_rows[header_index],
        header_line=header_index + 1,
        preference=(best_rank.minus_missing_columns, sheet.sheet_state == "visible"),
    )


def _cell_text(cell: Any) -> str:
    """Return an xlsx cell's value as text. Booleans and percentages read as in Excel: TRUE, 50%."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"  # 15 digits hide float noise, as in 7.000000000000001.
    return _XLSX_NOISE.sub("", str(value))


def parquet_rows(file: io.BufferedIOBase) -> Iterator[RawRow]:
    """Yield the rows of a Parquet file. `RawRow.line` holds the row's number."""
    from pyarrow.parquet import ParquetFile  # Imported here, since it is slow to load.

    row_number = 0
    # Without these options, pyarrow would load a whole row group (a large block of rows) at once.
    parquet = ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
    for batch in parquet.iter_batches(_PARQUET_BATCH_ROWS):
        for row in batch.to_pylist():
            row_number += 1
            yield RawRow(row_number, list(row), list(row.values()))
