"""Turn a lack of space for temporary files into one clear error."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from lm_eval_uspace.utils.errors import UspaceError

# The size of the test file that `check_temporary_space` writes. It is larger than the only
# temporary file that `uspace report` needs, which is a small font.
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
    """Write a small temporary file, so that a command fails before its slow work and not after."""
    with writing_temporary_files(), tempfile.TemporaryFile() as file:
        file.write(bytes(_TEST_FILE_BYTES))
