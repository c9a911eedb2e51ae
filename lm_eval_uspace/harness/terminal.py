"""The closing lines of an evaluation: a summary of the results, and the command for the report.

Our lm-eval model class (`model.py`) calls `print_summary_after_table` once lm-eval has its results.
The summary is printed only if the user ran the `lm_eval` command. A Python program that calls
lm-eval as a library gets a short log message instead.
"""

import atexit
import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.run_cell import read_cell
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.report.content.summary import summary_tables
from lm_eval_uspace.report.write.text import terminal_table
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.formatting import without_control_codes

logger = logging.getLogger(__name__)


class AnsweredCell(NamedTuple):
    """The part of a cell that one evaluation asked for. The cell may hold more answers."""

    cell: Cell
    ids: Sequence[str] | None
    """The ids of the items that were asked for, or None to summarise the whole cell.

    It is None if several processes share the evaluation, because no process knows all the ids.
    """
    grading: str | None
    """The grading rule that the user chose, or None for the default."""


def print_summary_after_table(folders: Sequence[Path], answered: Sequence[AnsweredCell]) -> None:
    """Arrange for the main results and the next command to be printed after lm-eval's table.

    Args:
        folders: The run folders that the evaluation used. If there are none, nothing is printed.
        answered: The answers to summarise. If there are none, only the run folders and the next
            command are printed.
    """
    if not folders:
        return
    names = [str(folder) for folder in folders]
    next_step = f"Run folder: {', '.join(names)}\nFull report: uspace report {shlex.join(names)}"
    if not _is_lm_eval_command():
        logger.info("%s", next_step)
        return
    text = "\n\n".join([*_summary_tables(answered), next_step])
    # Names from the user, such as a task's, may contain control codes that a terminal would obey.
    text = without_control_codes(text)
    # lm-eval prints its table after its last call to the model. To appear below that table, our
    # text is printed when the process exits.
    atexit.register(_print_after_stdout, text)


def _summary_tables(answered: Sequence[AnsweredCell]) -> list[str]:
    """Grade and score the answers as the report does, and return its summary tables as text."""
    if not answered:
        return []
    store = VerdictStore(part.cell.run for part in answered)
    # An older release stored labels without the conversation or instruction that they belong to.
    # Such labels are *unsettled*. They are not used, and the user is warned.
    store.labels.warn_of_unsettled()
    graded_cells = []
    for part in answered:
        # Both calls take a list, because a report can merge cells of several runs. We pass one.
        grader = Grader([part.cell], store, part.grading)
        graded_cells.append(read_cell([part.cell], grader, only=part.ids))
    answer_table = build_table(graded_cells)
    return [terminal_table(table) for table in summary_tables(answer_table)]


def _print_after_stdout(text: str) -> None:
    """Flush stdout, which may still hold lm-eval's table, and then print the text to stderr."""
    sys.stdout.flush()
    print(text, file=sys.stderr)  # Our text thus stays out of a file that stdout is redirected to.


def _is_lm_eval_command() -> bool:
    """Return whether this process was started as `lm_eval`, `lm-eval` or `python -m lm_eval`."""
    main_file = getattr(sys.modules["__main__"], "__file__", None)
    if not main_file:  # An interactive session has no file.
        return False
    program = Path(main_file)
    # Under `python -m lm_eval`, the file is lm_eval/__main__.py.
    name = program.parent.name if program.stem == "__main__" else program.stem
    return name in ("lm_eval", "lm-eval")
