"""The tables that a report offers as CSV files, and `analyze` as DataFrames.

Each table is called a *view*. There are three groups of views:

- `items` has a row for every answer, with its verdict and its scores.
- The *answer views* show the answers' texts, for a person to label or review.
- The *result views* hold numbers such as metrics, and each comes from a `Topic`. The *long table*
  stacks all result views into one table.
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
_ANSWER_KEY_COLUMNS = ["model", "task", "seed", "id"]


class Views:
    """A report's tables by name. They are computed on demand, and all but `items` are cached.

    The DataFrames have `dtype=object`. Otherwise pandas would convert a column of ints and floats
    to floats, and a CSV file would show a count of 5 as 5.0.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._frames: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name == "items":  # This view has every score of every answer, and is too large to cache.
            # `analysis.table` is the answer table `analysis.inputs.table` plus the fitted scores.
            # The answer views show no scores, so they use `analysis.inputs.table`.
            return items_frame(self._analysis.table)
        if name not in self._frames:
            row_functions = _ANSWER_VIEWS | _result_views()
            # Each function yields the column names first, and then the rows.
            header, *rows = row_functions[name](self._analysis)
            names = pd.Index(header, dtype=object)
            self._frames[name] = pd.DataFrame(rows, columns=names, dtype=object)
        return self._frames[name]

    def long_table(self) -> pd.DataFrame:
        """Stack all result views. A row is blank in the columns that its view does not have."""
        frames = {name: self[name] for name in _result_views() if len(self[name])}
        stacked = pd.concat(frames, names=[TABLE])  # The index is (view's name, row number).
        with_name_column = stacked.reset_index(TABLE)
        return with_name_column.reset_index(drop=True)


def view_names() -> list[str]:
    """Return the name of each table, such as "items". Its CSV file is then items.csv."""
    return ["items", *_result_views(), *_ANSWER_VIEWS]


def _result_views() -> dict[str, Callable[[Analysis], Rows]]:
    return {name: rows for topic in TOPICS for name, rows in topic.results.items()}


def _answer_rows(analysis: Analysis) -> Rows:
    """Yield each stored answer's texts and its verdict, for a person to label.

    The verdict is written twice: 1 for right, 0 for wrong, or blank. The person edits the column
    `correct`. `REPORTED_COLUMN` keeps the original, so that we can tell which rows were edited.
    """
    yield [*_ANSWER_KEY_COLUMNS, *TEXT_COLUMNS, "correct", REPORTED_COLUMN]
    for cell in analysis.inputs.table.cells:
        model, task, seed = cell.info.key
        # `cell.answers` has an entry for every row, or is empty if the cell is from a score table.
        for row, answer in enumerate(cell.answers):
            correct = int(not cell.wrong[row]) if cell.has_verdict[row] else None
            yield [model, task, seed, answer.item.id, *answer.texts, correct, correct]


def _rows_to_label(analysis: Analysis) -> Rows:
    """Yield a random sample of each cell's unlabelled answers, in the form of answers.csv."""
    yield [*_ANSWER_KEY_COLUMNS, *TEXT_COLUMNS, "correct", REPORTED_COLUMN]
    for cell in analysis.inputs.table.cells:
        sample = counting.rows_to_label(cell.rows)
        for item_id, answer in zip(sample[columns.ID], sample[columns.STORED_ANSWER], strict=True):
            # The texts are (question, golds, answer). A score table's row has no stored answer, so
            # the person has to look up its texts by the id.
            texts = answer.texts if answer else (None, None, None)
            yield [*cell.info.key, item_id, *texts, None, None]  # Both verdict columns are blank.


def _dispute_rows(analysis: Analysis) -> Iterator[list[str | float | None]]:
    """Yield the answers on which the grading rules disagree, with one row for each rule."""
    yield [*_ANSWER_KEY_COLUMNS, *TEXT_COLUMNS, "rule", "verdict", "reason"]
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
