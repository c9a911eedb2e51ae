"""The one store for all that is derived from a trace: a file for each thing, under a key.

The key is a hash of what the thing was made from. Under any other key it counts as missing, as it
does if its file is damaged, and is then made again.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.trace import Floats32
from lm_eval_uspace.utils.files import Json, write_atomically


@dataclass(frozen=True)
class Artifact:
    """The place of one record, as JSON, or of one array, as safetensors."""

    path: Path
    key: str

    def read(self) -> Json | None:
        try:
            record = json.loads(self.path.read_bytes())
            return record if self.key.startswith(legacy.record_key(record)) else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def write(self, record: Json) -> None:
        write_atomically(self.path, json.dumps({**record, "key": self.key}).encode())

    def read_array(self, part: slice) -> Floats32 | None:
        """Only `part` of its first axis is read from the disk."""
        try:
            with safe_open(self.path, "numpy") as file:
                return (
                    file.get_slice("states")[part]
                    if file.metadata() == {"trace": self.key}
                    else None
                )
        except (OSError, SafetensorError):
            return None

    def write_array(self, array: Floats32) -> None:
        write_atomically(
            self.path, save({"states": np.ascontiguousarray(array)}, {"trace": self.key})
        )

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)
