"""From a path to a table, whatever its format, within the limits."""

import csv
import gzip
import io
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

from charset_normalizer import from_bytes

from lm_eval_uspace.data.tables import formats
from lm_eval_uspace.data.tables.table import Columns, Row, Table, Value
from lm_eval_uspace.errors import UspaceError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 2**20
MAX_VALUE_CHARACTERS = 1_000_000
MAX_COLUMNS = 1000
# In order of preference. With more to choose from, "Où" would pass for the Czech "Oů".
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAVE_AS = 'Save it as "CSV UTF-8", TSV, JSONL, xlsx or Parquet.'


def read_table(path: Path, columns: Columns) -> Table:
    """The content tells the format, as names often mislead."""
    with _opened(path) as data:
        if data.startswith(b"PK\3\4"):
            _check_size(sum(part.file_size for part in ZipFile(io.BytesIO(data)).filelist))
            form, records = "xlsx", formats.workbook(io.BytesIO(data), columns)
        elif data.startswith(b"PAR1"):
            form, records = "parquet", formats.parquet(io.BytesIO(data))
        elif re.match(formats.JSON_GAP + r"(\[\s*)?\{", text := _decode(path, data)):
            form, records = "json", formats.json_objects(text)
        else:
            form, records = formats.delimited(text, columns)
        return _table(path, form, records, columns)


def read_text(path: Path) -> str:
    with _opened(path) as data:
        return _decode(path, data)


@contextmanager
def _opened(path: Path) -> Iterator[bytes]:
    """Whatever goes wrong within is told with the path."""
    usual = csv.field_size_limit(MAX_FILE_BYTES)  # It is the whole process's, so it is put back.
    try:
        with path.open("rb") as file:
            is_gzip = file.peek().startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if is_gzip else file).read(MAX_FILE_BYTES + 1)
        _check_size(len(data))
        if not data.strip():
            raise UspaceError("it is empty.")
        yield data
    except UspaceError as error:
        raise UspaceError(f"{path}, {error}") from error
    except Exception as error:  # Each format's library has errors of its own.
        raise UspaceError(f"Cannot read {path} ({error}). Check the path. {_SAVE_AS}") from error
    finally:
        csv.field_size_limit(usual)


def _decode(path: Path, data: bytes) -> str:
    # With a threshold, LaTeX would look too odd to be text.
    found = from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(found, key=lambda one: ENCODINGS.index(one.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise UspaceError(f"it is not text in UTF-8, UTF-16 or Windows-1252. {_SAVE_AS}")
    if match.encoding == "cp1252":
        word = re.findall(r"\S{0,20}[^\0-\x7f]\S{0,20}", text)[:1]
        logger.info("%s is read as Windows-1252, as in %s. If wrongly, use UTF-8.", path, word)
    return re.sub("\r\n?", "\n", text)


def _table(path: Path, form: str, records: formats.Records, columns: Columns) -> Table:
    blank: dict[str, Value] = {}
    rows, size, header, mapped = [], 0, None, set()
    for line, typed_names, typed in records:
        if typed_names != header:
            header, names = typed_names, columns.names(typed_names)
            mapped |= {columns.ours.get(name.strip().lower(), "") for name in header} - {""}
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
        _check_size(size := size + sum(map(len, texts)))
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
    return Table(path, form, [*blank], [Row(row.line, blank | row.values) for row in rows], mapped)


def _value(typed: object) -> Value:
    if isinstance(typed, list):
        return [*map(_value, typed)]
    if isinstance(typed, dict | tuple):
        return {str(key): _value(one) for key, one in dict(typed).items()}
    if typed is None or typed != typed:  # Only NaN differs from itself.
        return ""
    return str(typed).lower() if isinstance(typed, bool) else str(typed)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UspaceError(
            "uncompressed it is over the limit of 256 MiB. Drop columns, or split it."
        )
