"""Build the command and environment that run one of our modules in a child process."""

import os
import sys
from pathlib import Path


def child_command(module: str) -> list[str]:
    """Return a command that runs a module as `python -m` does, but more safely.

    `python -m` looks for imports in the working folder first, where a user's file such as
    random.py would shadow a library. This command does not add that folder to the import path.
    """
    program = (
        # `python -c` adds the entry "" to sys.path, and that entry means the working folder.
        # `filter(None, ...)` drops empty strings, and so removes it.
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", program]


def child_environment() -> dict[str, str]:
    """Return an environment in which a child process imports the same libraries as this one."""
    # The entries are made absolute, since the child may run in another folder.
    import_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": import_path}
