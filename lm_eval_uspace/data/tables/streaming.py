"""Read a user's table row by row, for files that may be larger than the memory.

`uspace import` reads tables of saved answers this way. The formats and the checks on each row are
those of `read_table`, but no row is kept, and so there is no limit on the size.
"""

from collections.abc import Iterator
from pathlib import Path

from lm_eval_uspace.data.tables import formats, json_format
from lm_eval_uspace.data.tables.reading import (
    JSON_START,
    PARQUET_SIGNATURE,
    SAVE_AS_ADVICE,
    ZIP_SIGNATURE,
    TableBuilder,
    naming_table_errors,
)
from lm_eval_uspace.data.tables.table import ColumnSpec, Row
from lm_eval_uspace.data.user_files import open_bytes, text_chunks
from lm_eval_uspace.utils.errors import UspaceError

# Zip archives and Parquet files each start with four fixed bytes. An xlsx file is a zip archive.
_SIGNATURE_BYTES = 4


def table_format(path: Path) -> str:
    """Return "xlsx", "parquet", "json" or "text" (CSV or TSV), from how the file begins."""
    with naming_table_errors(path):
        with open_bytes(path) as file:
            signature = file.read(_SIGNATURE_BYTES)
        if signature == ZIP_SIGNATURE:
            return "xlsx"
        if signature == PARQUET_SIGNATURE:
            return "parquet"
        start = next(text_chunks(path), "")
        if "\0" in start:  # A binary file can decode without an error, but text has no NUL.
            # `naming_table_errors` puts the file's path in front of this message.
            raise UspaceError(f"it is not text. {SAVE_AS_ADVICE}")
        return "json" if JSON_START.match(start) else "text"  # JSON tables start with { or [{.


def stream_rows(path: Path, columns: ColumnSpec) -> Iterator[Row]:
    """Yield a table's rows.

    In a JSON file, rows can have different keys. Missing keys are not filled in with blanks.

    Raises:
        UspaceError: If the file is malformed or lacks a required column.
    """
    file_format = table_format(path)
    with naming_table_errors(path), open_bytes(path) as file:
        if file_format == "xlsx":
            raw_rows = formats.workbook_rows(file, columns)
        elif file_format == "parquet":
            raw_rows = formats.parquet_rows(file)
        elif file_format == "json":
            raw_rows = json_format.json_rows(text_chunks(path))
        else:
            chunks = text_chunks(path)
            first_chunk = next(chunks, "")  # The header and the delimiter are detected in it.
            delimiter, raw_rows = formats.delimited_rows(first_chunk, columns, rest=chunks)
            file_format = delimiter  # `TableBuilder` expects "," or "\t", for example, not "text".
        builder = TableBuilder(path, file_format, columns, is_limited=False)  # No size limits.
        yield from builder.rows(raw_rows)
