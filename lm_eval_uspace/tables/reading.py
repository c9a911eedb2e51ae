"""From a path to a table, whatever its format."""

import os
from collections.abc import Sequence
from pathlib import Path

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.tables.delimited import read_delimited
from lm_eval_uspace.tables.json_rows import is_json, read_json_rows
from lm_eval_uspace.tables.table import Table

MAX_FILE_BYTES = 256 * 2**20
_SAVE_AS = 'Save it as "CSV UTF-8", or as TSV or JSONL in UTF-8.'


def read_table(path: str | os.PathLike[str], *, required: Sequence[Sequence[str]]) -> Table:
    """Read a CSV, TSV or JSONL file. Its content tells which, as names often mislead.

    Each entry of `required` lists names of which one must be a column. They also tell the header
    from any title rows above it.
    """
    path = Path(path).expanduser()
    text = _read_text(path)
    table = read_json_rows(path, text) if is_json(text) else read_delimited(path, text, required)
    for names in required:
        if not set(names) & set(table.columns):
            raise UspaceError(
                f"{path} has no column named {' or '.join(map(repr, names))}. The columns found "
                f"are {str(table.columns)[:300]}. Add or rename one."
            )
    if not table.rows:
        raise UspaceError(f"{path} has column names but no rows. Add some beneath them.")
    return table


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            too_large = path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UspaceError(
            f"Cannot read {path}: {error.strerror or error}. Give the path of a CSV, TSV or JSONL "
            "file."
        ) from error
    if too_large or len(data) > MAX_FILE_BYTES:
        raise UspaceError(
            f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Remove the columns that "
            "are not needed, or split it."
        )
    if b"\0" in data:
        raise UspaceError(f"{path} is not UTF-8 text: a workbook, an archive or UTF-16? {_SAVE_AS}")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UspaceError(f"{path}, line {line}: this is not UTF-8 text. {_SAVE_AS}") from error
    if not text or text.isspace():
        raise UspaceError(f"{path} is empty. It needs column names and at least one row.")
    return text
