"""Generations on disk, read and checked whole before any of them is imported."""

import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.data.tables.formats import json_values
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.grading.task_verdicts import Verdicts
from lm_eval_uspace.sources.chat.answers import Answer

logger = logging.getLogger(__name__)

MOST_BYTES = 2**31
TRACES, COMPLETIONS, SAMPLES = "traces", "chat completions", "logged samples"
Records = Iterator[tuple[str, Json]]
"""JSON objects, each with where it stands."""
_JSON_FILE = re.compile(r"[^.].*(?<!\.meta)\.jsonl?(\.gz)?", re.IGNORECASE)


@dataclass
class Found:
    """One model's answers to one task under one seed."""

    kind: str
    model: str
    task: str
    seed: int
    item_set: ItemSet
    answers: list[Answer] = field(default_factory=list)
    model_args: Json = field(default_factory=dict)
    """What the files themselves say of the model. --model_args win over it."""
    gen_kwargs: Json = field(default_factory=dict)
    results: Json = field(default_factory=dict)
    """For logged samples, lm-eval's results file."""
    verdicts: dict[str, Verdicts] = field(default_factory=dict)
    """For logged samples, the task's own, by item id."""


def json_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if _JSON_FILE.fullmatch(file.name))


def records(path: Path) -> Records:
    try:
        with path.open("rb") as file:
            is_gzip = file.peek().startswith(b"\x1f\x8b")
            if path.stat().st_size > MOST_BYTES:
                raise UspaceError("it is over the limit of 2 GiB. Split it.")
            data = bytearray()
            source: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
            while chunk := source.read(2**24):
                data += chunk
                if len(data) > MOST_BYTES:
                    raise UspaceError("uncompressed it is over the limit of 2 GiB. Split it.")
        text = data.decode(json.detect_encoding(data))
        del data
        for line, value in json_values(text, json.JSONDecoder()):
            if not isinstance(value, dict):
                raise UspaceError(f"line {line}: this is no JSON object. Write one on each line.")
            yield f"{path}, line {line}", value
    except UspaceError as error:
        raise UspaceError(f"{path}, {error}") from error
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UspaceError(
            f"Cannot read {path} ({error}). Check the path, and save it as JSON or JSONL in UTF-8."
        ) from error
