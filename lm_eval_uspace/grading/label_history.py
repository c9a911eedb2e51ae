"""List the current and earlier labels of stored answers, for `uspace grade FOLDER --history`."""

from collections.abc import Iterator

from lm_eval_uspace.data.tables.csv_text import escape_formula, fit_spreadsheet_cell
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.label import Label
from lm_eval_uspace.store.labels import LabelStore
from lm_eval_uspace.store.legacy_labels import UnsettledLabel
from lm_eval_uspace.store.trace import Trace

WITHDRAW = "withdraw"
"""The word that withdraws a label, when written in the column `correct` of a file of labels."""
HISTORY_COLUMNS = (
    "folder", "task", "seed", "id", "label", "state", "date", "source", "question", "answer",
)  # fmt: skip
"""The columns of the history.

The column `label` is deliberately not named `correct`. `uspace grade --labels` requires a column
`correct`, so the history cannot be imported as a file of labels by mistake.
"""


def history_rows(cells: list[Cell], labels: LabelStore) -> Iterator[list[str]]:
    """Yield a row of `HISTORY_COLUMNS` for each label of each answer.

    An answer's labels are listed together, and the current one comes last. Each has a `state`:

    - `counts`: it overrules all the others. If it is a withdrawal, the answer now has no label.
    - `replaced`: another label overrules it.
    - `unsettled`: an older release of this package stored the label without enough detail to
      identify its answer. The label may belong to this answer, but is not used.
    """
    for cell in cells:
        for trace in sorted(_labelled_traces(cell, labels), key=lambda trace: trace.item_id):
            for unsettled in labels.unsettled(cell, trace):
                yield _row(cell, trace, unsettled, "unsettled")
            history = labels.history(cell, trace)  # Each label overrules those before it.
            for label in history:
                is_current = label is history[-1]
                yield _row(cell, trace, label, "counts" if is_current else "replaced")


def _labelled_traces(cell: Cell, labels: LabelStore) -> Iterator[Trace]:
    """Yield the traces that have at least one label."""
    for trace in cell.traces():
        if trace.failure_status:  # A failed answer, such as a truncated one, cannot be labelled.
            continue
        if labels.history(cell, trace) or labels.unsettled(cell, trace):
            yield trace


def _row(cell: Cell, trace: Trace, label: Label | UnsettledLabel, state: str) -> list[str]:
    """Return one row of the history, with each text made safe to open in a spreadsheet.

    A text is shortened if it is too long for a spreadsheet's cell. It is escaped if a spreadsheet
    would run it as a formula, such as `=A1`.
    """
    # The text is "1" for right, "0" for wrong, or "withdraw" if the label withdraws earlier ones.
    label_text = WITHDRAW if label.correct is None else str(int(label.correct))
    texts = [
        cell.run.path.resolve().name,
        cell.task,
        str(cell.seed),
        trace.item_id,
        label_text,
        state,
        label.date,
        label.source,  # Where the label was read, such as "line 7 of answers.csv".
        trace.item.question_with_background,  # The question, then any options and background text.
        trace.answer,
    ]
    return [escape_formula(fit_spreadsheet_cell(text)) for text in texts]
