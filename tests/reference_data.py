"""Public data that some tests are held against. It is not part of the repository."""

import os
from pathlib import Path

import pytest


def reference_file(name):
    """Return the path of `name` under USPACE_TEST_DATA, or skip the test if it is missing."""
    folder = os.environ.get("USPACE_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"needs {name} in the folder that USPACE_TEST_DATA names")
    return Path(folder).resolve() / name
