"""A trace as one safetensors file, with a checksum."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.store.trace import AnswerOrigin, Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import write_atomically

INT_ARRAYS = ("prompt_ids", "token_ids", "text_ends")
FLOAT_ARRAYS = ("logprob", "entropy", "mean_logprob", "top_logprob", "coordinates", "state")
FIELDS = ("task", "seed", "finish", "thinking", "markers", "readout", "text", "vocab_size")
RARE_FIELDS = ("retokenised", "unlisted", "problem")


class DamagedTraceError(UspaceError):
    """The file is not what was written."""


def write_trace(path: Path, trace: Trace) -> None:
    arrays: dict[str, Any] = {}
    for names, dtype in ((INT_ARRAYS, np.int32), (FLOAT_ARRAYS, np.float32)):
        arrays |= {name: np.ascontiguousarray(getattr(trace, name), dtype) for name in names}
    fields = {name: getattr(trace, name) for name in FIELDS}
    fields |= {"item": asdict(trace.item), "answer": trace.answer}
    if trace.forced:
        fields["forced"] = [trace.forced.start, trace.forced.stop]
    if trace.lacks:
        fields["lacks"] = dict(trace.lacks)
    fields |= {name: getattr(trace, name) for name in RARE_FIELDS if getattr(trace, name)}
    if trace.top_entropy is not None:
        arrays["top_entropy"] = np.ascontiguousarray(trace.top_entropy, np.float32)
    encoded = json.dumps(fields, ensure_ascii=False).encode("utf-8", "surrogatepass")
    arrays["fields"] = np.frombuffer(encoded, np.uint8)
    arrays["sha256"] = np.frombuffer(_checksum(arrays), np.uint8)
    write_atomically(path, save(arrays))


def read_trace(path: Path, origin: AnswerOrigin | None = None) -> Trace:
    try:
        arrays = load(path.read_bytes())
        if arrays.pop("sha256").tobytes() != _checksum(arrays):
            raise ValueError("its checksum does not match")
        fields = json.loads(arrays.pop("fields").tobytes().decode("utf-8", "surrogatepass"))
        fields["forced"] = range(*fields.get("forced", [0]))
        return Trace(**{**fields, **arrays, "item": Item.from_dict(fields["item"])}, origin=origin)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedTraceError(f"The trace file {path} is damaged ({error}).") from error


def _checksum(arrays: dict[str, Any]) -> bytes:
    checksum = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} {_name(array.dtype)} {array.shape}".encode())
        checksum.update(array.tobytes())
    return checksum.digest()


@cache
def _name(dtype: np.dtype) -> str:
    """NumPy takes longer to name a type than we take to hash an array of it."""
    return str(dtype)
