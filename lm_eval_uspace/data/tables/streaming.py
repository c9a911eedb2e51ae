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

# A zip archive, which an xlsx file is, and a Parquet file each start with four fixed bytes.
_SIGNATURE_BYTES = 4


def table_format(path: Path) -> str:
    """Return `xlsx`, `parquet`, `json` or `text`, as the start of a file's content shows."""
    with naming_table_errors(path):
        with open_bytes(path) as file:
            signature = file.read(_SIGNATURE_BYTES)
        if signature == ZIP_SIGNATURE:
            return "xlsx"
        if signature == PARQUET_SIGNATURE:
            return "parquet"
        start = next(text_chunks(path), "")
        if "\0" in start:  # A binary file can decode without an error, but text has no NUL.
            raise UspaceError(f"it is not text. {SAVE_AS_ADVICE}")
        return "json" if JSON_START.match(start) else "text"


def stream_rows(path: Path, columns: ColumnSpec) -> Iterator[Row]:
    """Yield a table's rows. In JSON, a row has only the columns that the file gives it.

    Raises:
        UspaceError: If the file is malformed or lacks a required column. The message names it.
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
            # The header and the delimiter are found in the first chunk. `TableBuilder` takes a CSV
            # file's delimiter as its format, so `file_format` changes from "text" to "," or such.
            file_format, raw_rows = formats.delimited_rows(next(chunks, ""), columns, rest=chunks)
        yield from TableBuilder(path, file_format, columns, is_limited=False).rows(raw_rows)
