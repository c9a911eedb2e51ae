"""Hashing, and writes that leave either the whole file or none of it."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from lm_eval_uspace.errors import UspaceError


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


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


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1, sort_keys=True) + "\n").encode())
