"""Starting one of our modules in a process of its own."""

import os
import sys
from pathlib import Path


def child_command(module: str) -> list[str]:
    """As `python -m`, but not searching the working folder, where a user may keep a random.py."""
    program = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", program]


def child_environment() -> dict[str, str]:
    """Ours, with our search path, so that the child imports the very same libraries."""
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": path}
