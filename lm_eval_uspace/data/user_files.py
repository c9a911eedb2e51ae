"""Read a user's file, gzipped or not, as bytes, as text or as JSON objects.

Only `read_text` and `read_records` name the file in their error messages. A caller of the other
functions must put the path in front, for example with `naming_errors`. That is why their messages
start in lower case, as in "line 3: ...".
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, TextIOWrapper
from pathlib import Path

from lm_eval_uspace.data.tables.json_format import json_values
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

READ_ERRORS = (OSError, EOFError, zlib.error)
"""The errors that reading a missing, incomplete or damaged file raises."""
SAVE_AS_UTF8 = "Save it as UTF-8"
LocatedRecords = Iterator[tuple[str, Json]]
"""Pairs of a place, such as "q.jsonl, line 3", and the JSON object at that place."""

_MIB = 2**20
_GIB = 2**30
MOST_TEXT_BYTES = 256 * _MIB
"""The size limit of `read_text`, which holds the whole file in memory."""
_CHUNK_BYTES = 16 * _MIB
_CHUNK_CHARACTERS = 4 * _MIB
_MAX_REST_OF_LINE = 64 * _MIB
"""The most extra characters that `text_chunks` reads to complete the last line of a chunk."""
# The error handler "surrogateescape" decodes an invalid byte (0x80 to 0xFF) as the character
# 0xDC00 + byte. `text_chunks` searches for such characters, to report the byte's line number.
_ESCAPED_BYTES_START = 0xDC00
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_GZIP_SIGNATURE = b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file for reading, and unpack it if it is gzipped."""
    with path.open("rb") as file:
        # `peek` returns the first bytes without advancing the file position.
        is_gzipped = file.peek().startswith(_GZIP_SIGNATURE)
        yield gzip.GzipFile(fileobj=file) if is_gzipped else file


def read_bytes(path: Path, limit: int) -> bytearray:
    """Return a file's unpacked content, or raise an error if it is over `limit` bytes.

    The file is read in chunks, so that a huge one is refused before it fills the memory.
    """
    data = bytearray()
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            data += chunk
            check_size(len(data), limit)
    return data


def check_size(size: int, limit: int) -> None:
    """Raise an error if a file's unpacked size is over the limit. Both are in bytes."""
    if size > limit:
        shown = f"{limit // _GIB} GiB" if limit >= _GIB else f"{limit // _MIB} MiB"
        raise UspaceError(f"its uncompressed size is over the limit of {shown}. Split it.")


def decode(data: bytes | bytearray, encoding: str | None = None, fix: str = SAVE_AS_UTF8) -> str:
    """Decode a file's bytes, and turn every kind of line ending into a plain newline.

    Args:
        data: The file's content.
        encoding: The encoding that the user named. Without one, the file must be UTF-8, UTF-16 or
            UTF-32. Other encodings cannot be detected reliably, so such a file is refused.
        fix: The advice that ends the error message if the bytes cannot be decoded.
    """
    try:
        # `json.detect_encoding` chooses among UTF-8, UTF-16 and UTF-32 from the first bytes. It
        # also works for text that is not JSON.
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError as error:
        raise UspaceError(f"there is no encoding {encoding!r}. Name one such as cp1252.") from error
    except UnicodeDecodeError as error:
        # `error.object` is the bytes that were being decoded. The text before the invalid byte
        # gives that byte's line number.
        text_before_error = error.object[: error.start].decode(error.encoding, "replace")
        line = len(re.split("\r\n?|\n", text_before_error))
        raise UspaceError(
            f"line {line}: the byte 0x{error.object[error.start]:02x} is not valid in "
            f"{encoding or error.encoding.upper()}. {fix}."
        ) from error
    return re.sub("\r\n?", "\n", text)


def text_chunks(path: Path) -> Iterator[str]:
    """Yield the text of a Unicode file in chunks. All line endings become plain newlines."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))  # It needs only the first four bytes.
        file.seek(0)
        text = TextIOWrapper(file, encoding, errors="surrogateescape")  # type: ignore[type-var]
        chunk_start_line = 1
        # Each chunk is extended to the end of its last line, unless that line is extremely long.
        while chunk := text.read(_CHUNK_CHARACTERS) + text.readline(_MAX_REST_OF_LINE):
            # An ASCII chunk has no invalid byte, and `isascii` is much faster than the search.
            invalid = None if chunk.isascii() else _ESCAPED_BYTE.search(chunk)
            if invalid:
                line = chunk_start_line + chunk.count("\n", 0, invalid.start())
                byte = ord(invalid[0]) - _ESCAPED_BYTES_START
                raise UspaceError(
                    f"line {line}: the byte 0x{byte:02x} is not valid in {encoding.upper()}. "
                    f"{SAVE_AS_UTF8}."
                )
            chunk_start_line += chunk.count("\n")
            yield chunk


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Turn an error in reading a file into a `UspaceError` that names the file."""
    try:
        yield
    except UspaceError as error:
        raise UspaceError(f"{path}, {error}") from error
    # `text_chunks` raises `UnicodeError` for a damaged UTF-16 file if the invalid bytes are below
    # 0x80, because its error handler "surrogateescape" cannot escape such bytes.
    except (*READ_ERRORS, UnicodeError) as error:
        raise UspaceError(f"Cannot read {path} ({error}). Check the path.") from error


def read_text(path: Path) -> str:
    """Return the text of a Unicode file."""
    with naming_errors(path):
        return decode(read_bytes(path, MOST_TEXT_BYTES))


def read_records(path: Path) -> LocatedRecords:
    """Yield `(place, object)` for each object in a JSON or JSONL file of any size.

    `place` names the file and line, for messages.
    """
    with naming_errors(path):
        # `json_values` yields each value with the number of its first line. If the file is one
        # JSON array of objects, it yields the array's elements.
        for line, value in json_values(text_chunks(path), json.JSONDecoder()):
            if not isinstance(value, dict):
                raise UspaceError(f"line {line}: this is no JSON object. Write one on each line.")
            yield f"{path}, line {line}", value
            del value  # An object can be large, so release it before the next one is read.
