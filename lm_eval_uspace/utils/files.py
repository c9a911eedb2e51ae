"""Helpers for files: hashes, our data and cache folders, atomic writes and a lock."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

Json = dict[str, Any]
"""A JSON object, as `json.loads` returns it."""
READ_CHUNK_BYTES = 16 * 2**20
"""A file is hashed in pieces of this size, so that it need not fit in memory."""
LARGE_FILE_BYTES = 64 * 2**20
"""The hash of a file above this size is cached. A smaller file is quick to read again."""


@cache
def library_version(name: str) -> str:
    """Return the version of an installed package. The look-up is slow, so it is cached."""
    return metadata.version(name)


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value in hexadecimal, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's contents in hexadecimal.

    The hash of a large file is kept in the cache folder, and used again for as long as the file's
    size and timestamps stay the same.
    """
    path = path.resolve()
    stat = path.stat()
    cache_key = digest([str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    cache_file = cache_dir() / "checksums" / cache_key
    if cache_file.is_file():  # Only for a large file that was hashed before and has not changed.
        return cache_file.read_text()
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(READ_CHUNK_BYTES):
            checksum.update(chunk)
    if stat.st_size > LARGE_FILE_BYTES:
        with suppress(UspaceError):  # If the cache cannot be written, the next call is only slower.
            write_atomically(cache_file, checksum.hexdigest().encode())
    return checksum.hexdigest()


def bundled_folder(folder: str) -> Path:
    """Return the path of a folder that ships with this package, such as `tasks` or `configs`.

    Such a folder is inside the package once that is installed, and next to it in a git checkout.
    """
    package = Path(__file__).parents[1]
    installed = package / folder
    return installed if installed.is_dir() else package.parent / folder


def cache_dir() -> Path:
    """Return the folder for results that can be made again, such as a basis or a file's hash."""
    chosen = os.environ.get("USPACE_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "lm-eval-uspace"


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file under a temporary name and then rename it, so that no reader sees half of it."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise UspaceError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or fix the folder's permissions, then run the same command again."
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_json(path: Path, value: object) -> None:
    """Write a value atomically as indented JSON with sorted keys."""
    text = json.dumps(value, indent=1, sort_keys=True) + "\n"
    write_atomically(path, text.encode())


@contextmanager
def file_lock(path: Path, waiting_for: str = "") -> Iterator[None]:
    """Hold a lock, so that only one process at a time does some work or rewrites a shared file.

    On a system without file locks, every process simply goes ahead. The operating system frees
    the lock if its holder dies.

    Args:
        path: The lock file. It is created here and removed afterwards.
        waiting_for: The start of the message that is logged if another process holds the lock,
            such as "Another process is fitting this basis". With "", nothing is logged.
    """
    with ExitStack() as stack:
        # Go on without a lock if the file cannot be made or locked, or `fcntl` is missing.
        with suppress(OSError, ImportError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab"))
            _wait_for_lock(file, waiting_for)
            # The previous holder deletes the lock file when it finishes, so we may now have locked
            # a deleted file. That would not stop a third process, which creates a new file at
            # `path`. Therefore open and lock again, until the locked file is the one at `path`.
            while not _is_same_file(file, path):
                file.close()
                file = stack.enter_context(path.open("ab"))
                _wait_for_lock(file, waiting_for="")  # Do not log the message a second time.
        try:
            yield
        finally:
            # Delete the file before the lock is released. If we deleted it afterwards, another
            # process might already hold a lock on it.
            with suppress(OSError):
                path.unlink()


def _wait_for_lock(file: BinaryIO, waiting_for: str) -> None:
    """Lock an open file. If that means waiting, log `waiting_for` first, unless it is empty."""
    import fcntl  # Windows does not have this module.

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if waiting_for:
            logger.info("%s, so this one waits for it.", waiting_for)
        fcntl.flock(file, fcntl.LOCK_EX)


def _is_same_file(file: BinaryIO, path: Path) -> bool:
    """Return whether an open file is still the one that `path` names."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
