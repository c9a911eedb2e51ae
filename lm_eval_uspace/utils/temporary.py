"""Turn a lack of space for temporary files into one clear error."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from lm_eval_uspace.utils.errors import UspaceError

# `uspace report` calls `check_temporary_space` first, because it later writes one small temporary
# file. The test file is larger than that file.
_TEST_FILE_BYTES = 100_000


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """Convert any `OSError` in the `with` body to an `UspaceError` that says how to fix it."""
    try:
        yield
    except OSError as error:
        raise UspaceError(
            f"Cannot write a temporary file ({error.strerror or error}). Free some space, or set "
            "TMPDIR to a folder with more room, and run this again."
        ) from error


def check_temporary_space() -> None:
    """Write a test file of zeros, so that a full disk stops a command before its slow work."""
    with writing_temporary_files(), tempfile.TemporaryFile() as file:
        file.write(bytes(_TEST_FILE_BYTES))
