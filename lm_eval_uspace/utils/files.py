"""Hashing, and writes that leave either the whole file or none of it."""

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
from typing import Any

from lm_eval_uspace.utils.errors import UspaceError

Json = dict[str, Any]
"""An object as a JSON file holds it."""

library_version = cache(metadata.version)


def digest(value: object) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256 of a file. A large one is read only once while its size and times stay the same."""
    path = path.resolve()
    stat = path.stat()
    key = digest([str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    remembered = cache_dir() / "checksums" / key
    if remembered.is_file():
        return remembered.read_text()
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum.update(chunk)
    if stat.st_size > 1 << 26:
        with suppress(UspaceError):  # Without a cache it is only slower.
            write_atomically(remembered, checksum.hexdigest().encode())
    return checksum.hexdigest()


def bundled_folder(folder: str) -> Path:
    """`tasks` or `configs`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def cache_dir() -> Path:
    """Where bases and checksums are kept. All of it can be made again."""
    if chosen := os.environ.get("USPACE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lm-eval-uspace"


def write_atomically(path: Path, data: bytes) -> None:
    """Write under a temporary name, then rename, so that no reader ever sees half a file."""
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
            "Free some space or mend the folder's permissions, then run the same command again."
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_json(path: Path, value: object) -> None:
    write_atomically(path, (json.dumps(value, indent=1, sort_keys=True) + "\n").encode())


@contextmanager
def locked(path: Path, waiting_for: str = "") -> Iterator[None]:
    """Keep processes that start together from doing the same work. The holder's death frees it.

    It only saves work, so on a file system without locks each process goes ahead.
    """
    with ExitStack() as stack:
        with suppress(OSError, ImportError):
            import fcntl  # Windows has none.

            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if waiting_for:
                    logging.getLogger(__name__).info("%s, so this one waits for it.", waiting_for)
                fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
