"""How the `lm_eval` command ends. A program that only calls lm-eval is left alone."""

import atexit
import logging
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

from lm_eval_uspace.analysis.read.from_runs import read_cell
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.report.content.summary import summaries
from lm_eval_uspace.report.write.text import terminal_grid
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import without_escapes

logger = logging.getLogger(__name__)


class AnsweredCell(NamedTuple):
    """What one evaluation asked of a cell."""

    cell: Cell
    ids: Sequence[str] | None
    """None for all, where other processes have the rest."""
    grading: str | None


def close_with_summary(folders: Sequence[Path], answered: Sequence[AnsweredCell]) -> None:
    """The main figures, the finding and the next command, after lm-eval's own table."""
    if not folders:
        return
    names = [*map(str, folders)]
    text = f"Run folder: {', '.join(names)}\nFull report: uspace report {shlex.join(names)}"
    if not _is_the_command():
        logger.info("%s", text)
        return
    _quieten_git()
    store = VerdictStore(one.cell.run for one in answered)
    cells = [read_cell([cell], Grader([cell], store, rule), ids) for cell, ids, rule in answered]
    text = without_escapes("\n\n".join([*map(terminal_grid, summaries(cells)), text]))

    def say_last() -> None:
        sys.stdout.flush()
        print(text, file=sys.stderr)

    # lm-eval prints its table after its last call to the model.
    atexit.register(say_last)


def _quieten_git() -> None:
    """lm-eval asks git for the commit, and outside a repository git prints "fatal: ..."."""
    from lm_eval import evaluator

    def commit() -> str | None:
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always"]
            return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
        return None

    vars(evaluator)["get_git_commit_hash"] = commit


@cache
def shorten_tracebacks() -> None:
    """A mistake in the command needs its message, not forty lines of lm-eval's stack."""
    usual = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, UspaceError):
            print(f"uspace: error: {error}", file=sys.stderr)
        elif isinstance(error, KeyboardInterrupt):
            print("\nuspace: stopped. The same command goes on from here.", file=sys.stderr)
        else:
            usual(kind, error, traceback)

    if _is_the_command():
        sys.excepthook = hook


def _is_the_command() -> bool:
    program = Path(getattr(sys.modules["__main__"], "__file__", None) or "python")
    name = program.parent.name if program.stem == "__main__" else program.stem
    return name in ("lm_eval", "lm-eval")
