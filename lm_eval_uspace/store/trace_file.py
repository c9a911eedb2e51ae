"""Writing and reading a trace as one safetensors file.

The trace's arrays are stored as tensors under their own names. Two more tensors hold raw bytes:
`fields` is the rest of the trace as JSON, and `sha256` is a checksum of all other tensors.
"""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.store.trace import UNKNOWN_TOKEN_ID, AnswerOrigin, Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import write_atomically

# All the names below are attributes of `Trace`, and are documented there.
INT_ARRAYS = ("prompt_ids", "token_ids", "text_ends")
FLOAT_ARRAYS = ("logprob", "entropy", "mean_logprob", "top_logprob", "coordinates", "state")
# These arrays describe each token's 20 likeliest alternatives. They are stored only for a trace
# from a server, and are None otherwise.
SERVER_ARRAYS = {"top_entropy": np.float32, "topk_logprobs": np.float32, "topk_ids": np.int32}
# Every file has these values in its `fields`. `_json_fields` adds more, such as the item.
FIELDS = ("task", "seed", "finish", "thinking", "markers", "readout", "text", "vocab_size")
# These values are stored in `fields` only if they differ from their defaults (False, 0 and None).
RARE_FIELDS = ("retokenised", "unlisted", "problem")


class DamagedTraceError(UspaceError):
    """A trace file cannot be parsed, or fails its checksum.

    `store/cell.py` also raises this error for a file that holds the wrong item, task or seed.
    """


def write_trace(path: Path, trace: Trace) -> None:
    """Write a trace to `path` atomically."""
    arrays: dict[str, Any] = {}
    for name in INT_ARRAYS:
        arrays[name] = np.ascontiguousarray(getattr(trace, name), np.int32)
    for name in FLOAT_ARRAYS:
        arrays[name] = np.ascontiguousarray(getattr(trace, name), np.float32)
    for name, dtype in SERVER_ARRAYS.items():
        if getattr(trace, name) is not None:
            arrays[name] = np.ascontiguousarray(getattr(trace, name), dtype)
    if "topk_ids" in arrays and (arrays["topk_ids"] == UNKNOWN_TOKEN_ID).all():
        # Most servers give no token ids. To save space, the array of placeholders is not stored,
        # and `read_trace` rebuilds it.
        del arrays["topk_ids"]

    text = json.dumps(_json_fields(trace), ensure_ascii=False)
    # A server's text can contain a lone surrogate such as "\ud83d", which is half of an emoji.
    # Encoding it would raise an error without "surrogatepass".
    arrays["fields"] = np.frombuffer(text.encode("utf-8", "surrogatepass"), np.uint8)
    arrays["sha256"] = np.frombuffer(_checksum(arrays), np.uint8)
    write_atomically(path, save(arrays))


def _json_fields(trace: Trace) -> dict[str, Any]:
    """Return the trace's fields other than its arrays, in a form that JSON can hold."""
    fields = {name: getattr(trace, name) for name in FIELDS}
    fields["item"] = trace.item.to_dict()
    fields["answer"] = trace.answer
    if trace.forced:  # The positions of the tokens that we inserted to end the thinking.
        fields["forced"] = [trace.forced.start, trace.forced.stop]
    if trace.lacks:  # The signals that the source did not give, each with the reason.
        fields["lacks"] = dict(trace.lacks)
    for name in RARE_FIELDS:
        if getattr(trace, name):
            fields[name] = getattr(trace, name)
    return fields


def read_trace(path: Path, origin: AnswerOrigin | None = None) -> Trace:
    """Read the trace at `path`.

    `origin` describes the model and settings that produced the trace. The file does not store it,
    so `trace.origin` is None unless the caller passes it in.

    Raises:
        DamagedTraceError: If the file cannot be parsed, or fails its checksum.
    """
    try:
        arrays: dict[str, Any] = load(path.read_bytes())
        stored_checksum = arrays.pop("sha256").tobytes()
        if stored_checksum != _checksum(arrays):
            raise ValueError("its checksum does not match")
        fields = json.loads(arrays.pop("fields").tobytes().decode("utf-8", "surrogatepass"))
        forced_start, forced_stop = fields.get("forced", (0, 0))
        fields["forced"] = range(forced_start, forced_stop)
        fields["item"] = Item.from_dict(fields["item"])
        if "topk_logprobs" in arrays and "topk_ids" not in arrays:
            arrays["topk_ids"] = np.full(arrays["topk_logprobs"].shape, UNKNOWN_TOKEN_ID, np.int32)
        return Trace(**fields, **arrays, origin=origin)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedTraceError(f"The trace file {path} is damaged ({error}).") from error


def _checksum(arrays: dict[str, Any]) -> bytes:
    """Return the SHA-256 of the arrays' names, types, shapes and contents."""
    checksum = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} {_dtype_name(array.dtype)} {array.shape}".encode())
        checksum.update(array.tobytes())
    return checksum.digest()


@cache
def _dtype_name(dtype: np.dtype) -> str:
    """Return a dtype's name. It is cached, since `str(dtype)` is the slow part of `_checksum`."""
    return str(dtype)
