"""A temporary file that holds values on disk, so that they need not stay in memory.

`uspace import` checks every answer before it stores the first, and its files can be larger than
the memory. So it puts each answer into a `Spool` as it reads, and keeps only a small handle.
"""

import pickle
import tempfile
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lm_eval_uspace.utils.errors import UspaceError

T = TypeVar("T")


class Spool:
    """A private temporary file of pickled values, which is deleted at the end of a `with` block."""

    def __enter__(self) -> "Spool":
        self._file = tempfile.TemporaryFile()
        self._size = 0
        return self

    def __exit__(self, *_error: object) -> None:
        self._file.close()

    def put(self, value: T) -> "Spooled[T]":
        """Write a value to the file, and return the handle that reads it back."""
        data = pickle.dumps(value)
        try:
            # Go back to the end, since `read` may have moved the position.
            self._file.seek(self._size)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise UspaceError(
                f"Cannot write a temporary file in {tempfile.gettempdir()} ({error}). Set TMPDIR "
                "to a folder with more room."
            ) from error
        handle: Spooled[T] = Spooled(self, offset=self._size, size=len(data))
        self._size += len(data)
        return handle

    def read(self, offset: int, size: int) -> Any:
        """Unpickle the value that starts at byte `offset` and is `size` bytes long."""
        self._file.seek(offset)
        return pickle.loads(self._file.read(size))


@dataclass(frozen=True, slots=True)
class Spooled(Generic[T]):
    """The handle of one value in a `Spool`. Its `offset` and `size` are in bytes."""

    spool: Spool
    offset: int
    size: int

    def read(self) -> T:
        """Return a new copy of the value."""
        value: T = self.spool.read(self.offset, self.size)
        return value
