"""Read a user's table from a file of any supported format, within limits on its size.

`read_table` detects the format from the content, and calls that format's parser. `TableBuilder`
checks the parsed rows and collects them into a `Table`.

The error messages here are fragments, such as "it is empty." `naming_table_errors` puts the path in
front, which gives "scores.csv, it is empty."
"""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

from lm_eval_uspace.data.tables import formats, json_format
from lm_eval_uspace.data.tables.table import ColumnSpec, Row, Table, Value, as_value
from lm_eval_uspace.data.user_files import check_size, decode, read_bytes
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 2**20
MAX_VALUE_CHARACTERS = 1_000_000
MAX_COLUMNS = 1000
SAVE_AS_ADVICE = 'Save it as "CSV UTF-8", TSV, JSONL, xlsx or Parquet.'
_ENCODING_ADVICE = (
    'Save it as "CSV UTF-8", or name its encoding, such as cp1252 for Western Windows: '
    "`encoding` in --metadata for questions, and --encoding for scores and labels"
)
ZIP_SIGNATURE = b"PK\3\4"  # An xlsx file is a zip archive.
PARQUET_SIGNATURE = b"PAR1"
# The start of a JSON table: "{" or "[{". `JSON_GAP` skips any white space and comments before it.
JSON_START = re.compile(json_format.JSON_GAP + r"(\[\s*)?\{")


class MissingColumnError(UspaceError):
    """A table lacks a required column."""


def read_table(path: Path, columns: ColumnSpec, encoding: str | None = None) -> Table:
    """Read a user's table. The format is detected from the content, not from the file's name.

    Args:
        path: A CSV, TSV, JSON, JSONL, xlsx or Parquet file, which may be gzipped.
        columns: The columns that the table must have, and the user's own names for any of them.
        encoding: The encoding of a text file, such as "cp1252". None for Unicode, such as UTF-8.
    """
    with naming_table_errors(path):
        data = read_bytes(path, MAX_FILE_BYTES)
        if not data.strip():
            raise UspaceError("it is empty.")
        file_format, raw_rows = _parse(data, columns, encoding)
        return TableBuilder(path, file_format, columns).build(raw_rows)


def is_parquet(path: Path) -> bool:
    """Return whether a path is a Parquet file."""
    if not path.is_file():  # Do not open a pipe, since its bytes can be read only once.
        return False
    with naming_table_errors(path), path.open("rb") as file:
        return file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE


@contextmanager
def naming_table_errors(path: Path) -> Iterator[None]:
    """Allow long CSV values within the block, and turn any error into one that names the file."""
    # The csv module's limit on a field applies to the whole process, so it is put back afterwards.
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        yield
    except UspaceError as error:
        # Keep the error's class, so that a caller can still catch `MissingColumnError`.
        raise type(error)(f"{path}, {error}") from error
    except Exception as error:  # Each format's library has errors of its own.
        raise UspaceError(
            f"Cannot read {path} ({error}). Check the path. {SAVE_AS_ADVICE}"
        ) from error
    finally:
        csv.field_size_limit(previous_limit)


def _parse(
    data: bytearray, columns: ColumnSpec, encoding: str | None
) -> tuple[str, Iterator[formats.RawRow]]:
    """Return the file's format and its rows.

    The format is "xlsx", "parquet" or "json". For a CSV or TSV file it is the delimiter, like ",".
    """
    if data.startswith(ZIP_SIGNATURE):
        # A small archive can unpack to a huge size, so that size is checked before it is read.
        members = ZipFile(io.BytesIO(data)).filelist
        check_size(sum(member.file_size for member in members), MAX_FILE_BYTES)
        return "xlsx", formats.workbook_rows(io.BytesIO(data), columns)
    if data.startswith(PARQUET_SIGNATURE):
        return "parquet", formats.parquet_rows(io.BytesIO(data))

    text = decode(data, encoding, fix=_ENCODING_ADVICE)
    if "\0" in text:  # A binary file can decode without an error, but text has no NUL character.
        raise UspaceError(f"it is not text. {SAVE_AS_ADVICE}")
    if JSON_START.match(text):
        # With `nested_under=["data"]`, the file may also have the form {"data": [row, row]}.
        return "json", json_format.json_rows(chunks=[text], nested_under=columns.nested_under)
    return formats.delimited_rows(text, columns)


class TableBuilder:
    """Checks the parsed rows of one file, and collects them into a `Table`.

    Most formats have one header. In JSON each row brings its own keys, so the header can change
    from row to row, and the table gets the columns of all rows.

    The user's *mapping* renames columns. For example, `--column correct=ok` reads the file's column
    "ok" as "correct".

    `is_limited=False` turns off the limits on the number of characters in the table and in each
    value. It is for callers that stream the rows, and so never hold the whole table in memory.
    """

    def __init__(
        self, path: Path, file_format: str, columns: ColumnSpec, *, is_limited: bool = True
    ) -> None:
        self._is_limited = is_limited
        self._path = path
        self._file_format = file_format
        self._has_one_header = file_format != "json"
        self._columns = columns

        # What has been collected so far.
        self._blank_row: dict[str, Value] = {}  # Every column, with an empty value.
        self._spelling_by_column: dict[str, str] = {}  # Each column's name as the file spells it.
        self._mapped_columns: set[str] = set()  # The columns that the user's mapping renamed.
        self._total_characters = 0

        # The current header.
        self._header: Sequence[str] | None = None  # As the file spells it. None before any row.
        self._names: list[str] = []  # In lower case, and after the user's mapping.
        self._width = 0  # The number of columns, up to the last one that has a name.

    def build(self, raw_rows: Iterable[formats.RawRow]) -> Table:
        """Return the table, or raise an error if it lacks a required column or has no rows."""
        rows = list(self.rows(raw_rows))
        if not rows:
            raise UspaceError("there are column names but no rows. Add some beneath them.")
        # A JSON row or a short CSV row can lack some columns, which get an empty value here.
        full_rows = [Row(row.line, self._blank_row | row.values) for row in rows]
        return Table(
            path=self._path,
            file_format=self._file_format,
            columns=list(self._blank_row),
            rows=full_rows,
            mapped=self._mapped_columns,
            original_names=self._spelling_by_column,
        )

    def rows(self, raw_rows: Iterable[formats.RawRow]) -> Iterator[Row]:
        """Check each row and yield it. Raise an error if the table lacks a required column."""
        for raw_row in raw_rows:
            if raw_row.names != self._header:
                self._set_header(raw_row.names, raw_row.line)
                if self._has_one_header:  # All columns are known now, so the check need not wait.
                    self._check_required_columns()
            row = self._checked_row(raw_row)
            if row:
                yield row
        # In JSON, a column may first appear in the last row, so this check must wait until now.
        self._check_required_columns()

    def _set_header(self, header: Sequence[str], line: int) -> None:
        self._header = header
        self._names = self._columns.names(header)
        self._width = 0
        for position, (spelling, name) in enumerate(zip(header, self._names, strict=True), start=1):
            if spelling.strip():
                self._width = position
            self._spelling_by_column[name] = spelling
            mapped_name = self._columns.our_name_by_file_name.get(spelling.strip().lower())
            if mapped_name:
                self._mapped_columns.add(mapped_name)

        named_columns = [name for name in self._names if name]
        self._blank_row.update(dict.fromkeys(named_columns, ""))
        n_in_table = len(self._blank_row)  # Distinct names, over all headers so far.
        # This count includes repeated names. Limiting it keeps the loop below from being slow.
        n_in_header = len(named_columns)
        if max(n_in_table, n_in_header) > MAX_COLUMNS:
            raise UspaceError(f"it is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
        for name in named_columns:
            if named_columns.count(name) > 1:
                raise UspaceError(f"line {line}: two columns are named {name!r}. Rename one.")

    def _check_required_columns(self) -> None:
        column_names = list(self._blank_row)
        missing = self._columns.missing(column_names)
        if missing:
            accepted_names = missing[0]  # All names that the first missing column may have.
            raise MissingColumnError(
                f"there is no column named {' or '.join(map(repr, accepted_names))}, only "
                f"{column_names!r:.300}. Add it, or name yours: --column "
                f"{accepted_names[0]}=NAME, or `columns` in --metadata."
            )

    def _checked_row(self, raw_row: formats.RawRow) -> Row | None:
        """Check one row and return it. Return None if it is blank or is the header."""
        values = [as_value(value) for value in raw_row.values]
        texts = [str(value) for value in values]
        self._check_sizes(texts, raw_row.line)
        self._warn_of_joined_rows(texts, raw_row.line)

        is_blank = not "".join(texts).strip()
        # The CSV and xlsx parsers yield the header as the first row. Every row is compared with the
        # header, because a file that was concatenated from several files repeats it further down.
        is_header = self._columns.names(texts[: self._width]) == self._names[: self._width]
        if is_blank or is_header:
            return None
        # A row may be shorter than the header. A column whose name is "" is ignored.
        pairs = zip(self._names, values, strict=False)
        return Row(raw_row.line, {name: value for name, value in pairs if name})

    def _check_sizes(self, texts: list[str], line: int) -> None:
        """Raise an error if the table or a value is too large, or if a row has too many values."""
        lengths = [len(text) for text in texts]
        self._total_characters += sum(lengths)
        if self._is_limited:
            # The values can be much larger than the file, since Parquet and xlsx compress them. So
            # the limit on a file's bytes is also applied to the values' characters.
            check_size(self._total_characters, MAX_FILE_BYTES)
        if self._is_limited and max(lengths, default=0) > MAX_VALUE_CHARACTERS:
            raise UspaceError(f"line {line}: a value is over the limit of 1,000,000 characters.")
        # A CSV row has surplus values if a value contains the delimiter and is not quoted. That
        # cannot happen in JSON, where each value comes with its key.
        extra_text = "".join(texts[self._width :]).strip()
        if self._has_one_header and extra_text:
            fix = "Quote any value that holds the delimiter, or name the column"
            raise UspaceError(f"line {line}: {extra_text!r:.80} is beyond the last column. {fix}.")

    def _warn_of_joined_rows(self, texts: list[str], line: int) -> None:
        """Warn if a CSV row spans several lines, each with as many delimiters as a whole row.

        That happens when two stray quotation marks turn the rows between them into one value.
        """
        if self._file_format in ("json", "parquet", "xlsx"):
            return
        delimiter = self._file_format  # The format of a CSV or TSV file is named by its delimiter.
        lines = delimiter.join(texts).split("\n")
        delimiters_in_row = len(texts) - 1
        if len(lines) > 1 and all(text.count(delimiter) == delimiters_in_row for text in lines):
            logger.warning(
                "%s, line %d: a quotation mark joins %d lines that each look like a row. If they "
                'are separate rows, write that quotation mark twice ("").',
                self._path,
                line,
                len(lines),
            )
