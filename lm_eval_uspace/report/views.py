"""The tables that a report offers as CSV files, and `analyze` as DataFrames.

Each is called a *view*, and there are two kinds. Some list the answers, such as `items` and
`disputes`. The others hold results, and each comes from a `Topic`. The *long table* is all views of
results stacked into one.
"""

from collections.abc import Callable, Iterator

import pandas as pd

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.export import TEXT_COLUMNS, items_frame
from lm_eval_uspace.analysis.numbers.agreement import is_disputed
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.grading.labels import REPORTED_COLUMN
from lm_eval_uspace.report.content.sections import TOPICS
from lm_eval_uspace.report.content.topic import Rows

TABLE = "table"
"""The column of the long table that names the view to which a row belongs."""
_ANSWER_NAMES = ["model", "task", "seed", "id"]


class Views:
    """A report's tables by name. Each is computed when it is first asked for, and then kept.

    Their columns hold Python's own values, so that a CSV file shows 5 and 5.0 as they were given.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._frames: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name == "items":  # It has a row for every answer, and is too large to keep.
            return items_frame(self._analysis.table)
        if name not in self._frames:
            row_functions = _ANSWER_VIEWS | _result_views()
            header, *rows = row_functions[name](self._analysis)
            names = pd.Index(header, dtype=object)
            self._frames[name] = pd.DataFrame(rows, columns=names, dtype=object)
        return self._frames[name]

    def long_table(self) -> pd.DataFrame:
        """Return all results, one view after another. A column is blank in a view that lacks it."""
        frames = {name: self[name] for name in _result_views() if len(self[name])}
        # `concat` puts each view's name into the index, from where it is moved to a column.
        return pd.concat(frames, names=[TABLE]).reset_index(TABLE).reset_index(drop=True)


def view_names() -> list[str]:
    """Return the name of each table, which is also the name of its CSV file without the ending."""
    return ["items", *_result_views(), *_ANSWER_VIEWS]


def _result_views() -> dict[str, Callable[[Analysis], Rows]]:
    return {name: rows for topic in TOPICS for name, rows in topic.results.items()}


def _answer_rows(analysis: Analysis) -> Rows:
    """Yield each stored answer's texts and its verdict, for a person to label.

    The verdict is written twice. The person edits `correct`, and its copy shows what changed.
    """
    yield [*_ANSWER_NAMES, *TEXT_COLUMNS, "correct", REPORTED_COLUMN]
    for cell in analysis.inputs.table.cells:
        # `cell.answers` is empty for a score table. `cell.info.key` is (model, task, seed).
        for row, answer in enumerate(cell.answers):
            correct = int(not cell.wrong[row]) if cell.has_verdict[row] else None
            yield [*cell.info.key, answer.item.id, *answer.texts, correct, correct]


def _rows_to_label(analysis: Analysis) -> Rows:
    """Yield a random sample of each cell's unlabelled answers, in the form of answers.csv."""
    yield [*_ANSWER_NAMES, *TEXT_COLUMNS, "correct", REPORTED_COLUMN]
    for cell in analysis.inputs.table.cells:
        # The column `STORED_ANSWER` holds a run's answer with its texts.
        sample = counting.rows_to_label(cell.rows)
        for item_id, answer in zip(sample[columns.ID], sample[columns.STORED_ANSWER], strict=True):
            texts = answer.texts if answer else (None, None, None)  # A score table has none.
            yield [*cell.info.key, item_id, *texts, None, None]


def _dispute_rows(analysis: Analysis) -> Iterator[list[str | float | None]]:
    """Yield each rule's verdict on each answer on which the rules differ."""
    yield [*_ANSWER_NAMES, *TEXT_COLUMNS, "rule", "verdict", "reason"]
    for cell in analysis.inputs.table.cells:
        for answer in filter(is_disputed, cell.answers):
            for rule, verdict in answer.verdicts.items():
                correct = None if verdict.correct is None else int(verdict.correct)
                yield [*cell.info.key, answer.item.id, *answer.texts, rule, correct, verdict.reason]


_ANSWER_VIEWS: dict[str, Callable[[Analysis], Rows]] = {
    "answers": _answer_rows,
    "to_label": _rows_to_label,
    "disputes": _dispute_rows,
}
