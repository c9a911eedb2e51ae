"""From a user's file, gzipped or not, to bytes, text or JSON objects."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from lm_eval_uspace.data.tables.formats import json_values
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

READ_ERRORS = (OSError, EOFError, zlib.error)
"""What reading a missing, cut or damaged file raises."""
MOST_JSON_BYTES = 2**31
MOST_TEXT_BYTES = 2**28
SAVE_AS_UTF8 = "Save it as UTF-8"
Records = Iterator[tuple[str, Json]]
"""JSON objects, each with its file and line."""


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file for reading, and unpack it if it is gzipped."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file


def read_bytes(path: Path, limit: int) -> bytearray:
    """The unpacked content. It is read in parts, so that a huge file is refused at the limit."""
    data = bytearray()
    with open_bytes(path) as file:
        while part := file.read(2**24):
            data += part
            check_size(len(data), limit)
    return data


def check_size(size: int, limit: int) -> None:
    if size > limit:
        shown = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
        raise UspaceError(f"uncompressed it is over the limit of {shown}. Split it.")


def decode(data: bytes | bytearray, encoding: str | None = None, fix: str = SAVE_AS_UTF8) -> str:
    """Text in `encoding`, or else in Unicode. Other bytes could be any alphabet, and are refused.

    Args:
        fix: What the error tells the user to do.
    """
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding or json.detect_encoding(data)))
    except LookupError as error:
        raise UspaceError(f"there is no encoding {encoding!r}. Name one such as cp1252.") from error
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = len(re.split("\r\n?|\n", before))
        raise UspaceError(
            f"line {line}: the byte 0x{error.object[error.start]:02x} is not valid in "
            f"{encoding or error.encoding.upper()}. {fix}."
        ) from error


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Tell whatever goes wrong in reading the file with its path."""
    try:
        yield
    except UspaceError as error:
        raise UspaceError(f"{path}, {error}") from error
    except READ_ERRORS as error:
        raise UspaceError(f"Cannot read {path} ({error}). Check the path.") from error


def read_text(path: Path) -> str:
    with naming_errors(path):
        return decode(read_bytes(path, MOST_TEXT_BYTES))


def read_records(path: Path) -> Records:
    """The objects of a JSON or JSONL file."""
    with naming_errors(path):
        text = decode(read_bytes(path, MOST_JSON_BYTES))
        for line, value in json_values(text, json.JSONDecoder()):
            if not isinstance(value, dict):
                raise UspaceError(f"line {line}: this is no JSON object. Write one on each line.")
            yield f"{path}, line {line}", value
