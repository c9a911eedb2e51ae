"""Files that are derived from a trace, each stored with a key.

The key is a hash of the inputs that the file was made from. A file that was stored under another
key counts as missing, and so does a damaged one. The caller then makes it again.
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

# The names under which a safetensors file stores the array and the key. Every array is stored as
# "states", whatever it holds. Changing either name would make existing files unreadable.
_ARRAY_NAME = "states"
_KEY_FIELD = "trace"


@dataclass(frozen=True)
class Artifact:
    """The location of one derived file: a JSON record, or an array in safetensors format.

    Attributes:
        path: The file, which need not exist yet.
        key: A hash of the current inputs. Reading checks it, and writing stores it.
    """

    path: Path
    key: str

    def read(self) -> Json | None:
        """Return the stored record, or None if it is missing, damaged or has another key."""
        try:
            record = json.loads(self.path.read_bytes())
            # The stored key is `record["key"]`, except in files from release 0.1. Those files have
            # only the key's first 13 digits, so the keys are compared by prefix.
            stored_key = legacy.record_key(record)
            is_current = self.key.startswith(stored_key)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            # The file is unreadable, is not JSON, or is not a JSON object with a key.
            return None
        return record if is_current else None

    def write(self, record: Json) -> None:
        """Store a record together with the key."""
        write_atomically(self.path, json.dumps({**record, "key": self.key}).encode())

    def read_array(self, part: slice) -> Floats32 | None:
        """Return `array[part]`, or None if the file is missing, damaged or has another key.

        Only that slice of the stored array is read from the disk.
        """
        try:
            with safe_open(self.path, "numpy") as file:
                if file.metadata() != {_KEY_FIELD: self.key}:
                    return None
                return file.get_slice(_ARRAY_NAME)[part]
        except (OSError, SafetensorError):
            return None

    def write_array(self, array: Floats32) -> None:
        """Store an array together with the key."""
        data = save({_ARRAY_NAME: np.ascontiguousarray(array)}, metadata={_KEY_FIELD: self.key})
        write_atomically(self.path, data)

    def clear(self) -> None:
        """Delete the file, if it exists."""
        self.path.unlink(missing_ok=True)
