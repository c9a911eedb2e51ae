"""From a path to a table, whatever its format, within the limits."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

from lm_eval_uspace.data.tables import formats
from lm_eval_uspace.data.tables.table import ColumnSpec, Row, Table, Value
from lm_eval_uspace.data.user_files import check_size, decode, read_bytes
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 2**20
MAX_VALUE_CHARACTERS = 1_000_000
MAX_COLUMNS = 1000
_SAVE_AS = 'Save it as "CSV UTF-8", TSV, JSONL, xlsx or Parquet.'
_NAME_ENCODING = (
    'Save it as "CSV UTF-8", or name its encoding, such as cp1252 for Western Windows: '
    "`encoding` in --metadata for questions, and --encoding for scores and labels"
)


def read_table(path: Path, columns: ColumnSpec, encoding: str | None = None) -> Table:
    """Read a user's table. Its content tells the format, as file names often mislead."""
    with _opened(path) as data:
        if data.startswith(b"PK\3\4"):
            parts = ZipFile(io.BytesIO(data)).filelist
            check_size(sum(part.file_size for part in parts), MAX_FILE_BYTES)
            return _table(path, "xlsx", formats.workbook(io.BytesIO(data), columns), columns)
        if data.startswith(b"PAR1"):
            return _table(path, "parquet", formats.parquet(io.BytesIO(data)), columns)
        if "\0" in (text := decode(data, encoding, _NAME_ENCODING)):
            raise UspaceError(f"it is not text. {_SAVE_AS}")
        if re.match(formats.JSON_GAP + r"(\[\s*)?\{", text):
            return _table(path, "json", formats.json_objects(text), columns)
        return _table(path, *formats.delimited(text, columns), columns)


@contextmanager
def _opened(path: Path) -> Iterator[bytearray]:
    """Whatever goes wrong within is told with the path."""
    usual = csv.field_size_limit(MAX_FILE_BYTES)  # It is the whole process's, so it is put back.
    try:
        data = read_bytes(path, MAX_FILE_BYTES)
        if not data.strip():
            raise UspaceError("it is empty.")
        yield data
    except UspaceError as error:
        raise UspaceError(f"{path}, {error}") from error
    except Exception as error:  # Each format's library has errors of its own.
        raise UspaceError(f"Cannot read {path} ({error}). Check the path. {_SAVE_AS}") from error
    finally:
        csv.field_size_limit(usual)


def _table(path: Path, form: str, records: formats.TypedRows, columns: ColumnSpec) -> Table:
    blank: dict[str, Value] = {}
    spelt: dict[str, str] = {}
    rows, size, header, mapped = [], 0, None, set()
    for line, typed_names, typed in records:
        if typed_names != header:
            header, names = typed_names, columns.names(typed_names)
            mapped |= {columns.ours.get(name.strip().lower(), "") for name in header} - {""}
            spelt |= dict(zip(names, header, strict=True))
            blank |= dict.fromkeys(filter(None, names), "")
            if max(len(blank), sum(map(bool, names))) > MAX_COLUMNS:
                raise UspaceError(f"it is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise UspaceError(f"line {line}: two columns are named {twice[0]!r}. Rename one.")
            if form != "json" and columns.missing(names):
                break
            width = max((n for n, name in enumerate(header, 1) if name.strip()), default=0)
        values = [*map(_value, typed)]
        texts = [*map(str, values)]
        check_size(size := size + sum(map(len, texts)), MAX_FILE_BYTES)
        if max(map(len, texts), default=0) > MAX_VALUE_CHARACTERS:
            raise UspaceError(f"line {line}: a value is over the limit of 1,000,000 characters.")
        if form != "json" and (extra := "".join(texts[width:]).strip()):
            fix = "Quote any value that holds the delimiter, or name the column"
            raise UspaceError(f"line {line}: {extra!r:.80} is beyond the last column. {fix}.")
        lines = form.join(texts).split("\n") if len(form) == 1 else []
        if lines[1:] and all(one.count(form) == len(texts) - 1 for one in lines):
            message = "%s, line %d: a quotation mark joins %d lines that each look like a row."
            logger.warning(f"{message} If they are rows, double the mark.", path, line, len(lines))
        # Files that were joined end to end hold their header again.
        if "".join(texts).strip() and columns.names(texts[:width]) != names[:width]:
            rows.append(Row(line, {k: v for k, v in zip(names, values, strict=False) if k}))
    if missing := columns.missing(blank):
        raise UspaceError(
            f"there is no column named {' or '.join(map(repr, missing[0]))}, only {[*blank]!r:.300}"
            f". Add it, or name yours: --column {missing[0][0]}=NAME, or `columns` in --metadata."
        )
    if not rows:
        raise UspaceError("there are column names but no rows. Add some beneath them.")
    whole = [Row(row.line, blank | row.values) for row in rows]
    return Table(path, form, [*blank], whole, mapped, spelt)


def _value(typed: object) -> Value:
    if isinstance(typed, list):
        return [*map(_value, typed)]
    if isinstance(typed, dict | tuple):
        return {str(key): _value(one) for key, one in dict(typed).items()}
    if typed is None or typed != typed:  # Only NaN differs from itself.
        return ""
    return str(typed).lower() if isinstance(typed, bool) else str(typed)
