"""Turn a lack of space for temporary files into one clear error."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from lm_eval_uspace.utils.errors import UspaceError

# The size of the trial file. A report needs less: its only temporary file is one small font.
_TRIAL_BYTES = 100_000


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """Raise an `UspaceError` that names the fix, in place of any `OSError` in the block."""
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
        file.write(bytes(_TRIAL_BYTES))
