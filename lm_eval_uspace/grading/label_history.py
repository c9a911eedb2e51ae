"""List every label that some runs' answers have ever had, for `uspace grade FOLDER --history`."""

from collections.abc import Iterator

from lm_eval_uspace.data.tables.csv_text import escape_formula, fit_spreadsheet_cell
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.label import Label
from lm_eval_uspace.store.labels import LabelStore
from lm_eval_uspace.store.legacy_labels import UnsettledLabel
from lm_eval_uspace.store.trace import Trace

WITHDRAW = "withdraw"
"""What a person writes in the column `correct` to withdraw an answer's label."""
HISTORY_COLUMNS = (
    "folder", "task", "seed", "id", "label", "state", "date", "source", "question", "answer",
)  # fmt: skip
"""The columns of the history.

None is named `correct`, so that `uspace grade --labels` refuses the history as a file of labels.
"""


def history_rows(cells: list[Cell], labels: LabelStore) -> Iterator[list[str]]:
    """Yield a row of `HISTORY_COLUMNS` for each label of each answer.

    An answer's labels are listed together, and the one in force comes last. Each has a `state`:

    - `counts`: it is the answer's label now.
    - `replaced`: another label overrules it.
    - `unsettled`: an older release stored it without enough detail to tell which answer it was
      given for, so it counts for none.
    """
    for cell in cells:
        for trace in sorted(_labelled_traces(cell, labels), key=lambda trace: trace.item_id):
            for unsettled in labels.unsettled(cell, trace):
                yield _row(cell, trace, unsettled, "unsettled")
            # The last label of the history is the one in force.
            history = labels.history(cell, trace)
            for label in history:
                yield _row(cell, trace, label, "counts" if label is history[-1] else "replaced")


def _labelled_traces(cell: Cell, labels: LabelStore) -> Iterator[Trace]:
    """Yield the traces that have any label. A failed one, such as a truncated one, has none."""
    for trace in cell.traces():
        if not trace.failure_status and (
            labels.history(cell, trace) or labels.unsettled(cell, trace)
        ):
            yield trace


def _row(cell: Cell, trace: Trace, label: Label | UnsettledLabel, state: str) -> list[str]:
    """Return one row of the history, with each text made safe to open in a spreadsheet.

    A text is fitted into one spreadsheet cell, and is escaped if it looks like a formula.
    """
    texts = [
        cell.run.path.resolve().name,
        cell.task,
        str(cell.seed),
        trace.item_id,
        WITHDRAW if label.correct is None else str(int(label.correct)),
        state,
        label.date,
        label.source,
        trace.item.question_with_background,
        trace.answer,
    ]
    return [escape_formula(fit_spreadsheet_cell(text)) for text in texts]
