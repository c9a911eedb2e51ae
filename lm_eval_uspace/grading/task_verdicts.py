"""A stock task's own verdicts: those of its per-item metrics that are 0 or 1.

Each is named as in lm-eval's results, `metric,filter`.
"""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import numpy as np

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import digest
from lm_eval_uspace.grading.rules import JUDGE, LABELS, RULES
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.slot import Slot

SHELF = "verdicts/task"
FIRST = "task"
"""In place of a name: the first metric that is 0 or 1 on every item."""
Verdicts = Mapping[str, bool | None]
"""One item's, by name. None where the metric is there, but is not 0 or 1."""
HOW_TO_LABEL = (
    "To supply labels, fill the column `correct` of the report's answers.csv with 1 and 0, run "
    "`uspace grade FOLDER --labels answers.csv`, and report with --grading labels."
)
NO_VERDICT = f"none of its metrics is 0 or 1 on every item. {HOW_TO_LABEL}"


def as_verdict(value: object, higher_is_better: bool | None = True) -> bool | None:
    if not isinstance(value, Real | np.bool_) or value not in (0, 1):
        return None
    return bool(value) != (higher_is_better is False)


def usable_names(items: Sequence[Verdicts]) -> list[str]:
    """In the task's own order. A metric that some items lack still serves for the others."""
    names = dict.fromkeys(name for verdicts in items for name in verdicts)
    return [n for n in names if all(verdicts.get(n, True) is not None for verdicts in items)]


def choose_name(usable: Sequence[str], *wishes: str | None) -> str | None:
    """The first of `wishes` that is usable, else the first that is."""
    return next((name for name in (*wishes, *usable) if name in usable), None)


def verdict_slot(cell: Cell, item_id: str, response: object) -> Slot:
    """The items' hash covers the task's documents, filters and metrics."""
    return cell.slot(SHELF, item_id, digest([cell.items.content_sha256, response]))


def stored_verdicts(cell: Cell, item_id: str, response: object) -> Verdicts:
    """Empty if the task has not judged this response."""
    record = verdict_slot(cell, item_id, response).read()
    return record["verdicts"] if record else {}


def cell_rule(cell: Cell, asked: str | None) -> str:
    """The rule or the task's verdict that a cell is judged by. `FIRST` if it has none."""
    if not cell.items.is_stock:
        return asked if asked in RULES else cell.grading
    if asked == LABELS and cell.has_verdicts(LABELS):
        return LABELS
    return choose_name(stored_names(cell), asked, cell.grading) or FIRST


def under_labels(cell: Cell) -> str:
    """What an answer without a person's label is judged by."""
    rule = cell_rule(cell, None)
    return "paper" if rule == LABELS else rule


def stored_names(cell: Cell) -> list[str]:
    return usable_names([record["verdicts"] for record in cell.records(SHELF).values()])


def check_asked(asked: str | None, cells: Sequence[Cell], others: Iterable[str] = ()) -> None:
    """--grading must apply to something. `others` are names that are not stored in a cell."""
    if asked is None:
        return
    if asked in (JUDGE, LABELS) and not any(c.has_verdicts(asked) for c in cells):
        option = "--rule judge" if asked == JUDGE else "--labels FILE"
        raise UspaceError(
            f"No verdict of {asked} is stored. First run `uspace grade FOLDER {option}`."
        )
    names = [
        name for cell in cells for name in (stored_names(cell) if cell.items.is_stock else RULES)
    ]
    if asked not in (*names, *others, LABELS):
        choices = ", ".join(f'"{name}"' for name in dict.fromkeys([*names, *others])) or "nothing"
        raise UspaceError(
            f"Nothing here can be graded by {asked!r}. For --grading, choose from {choices}."
        )
