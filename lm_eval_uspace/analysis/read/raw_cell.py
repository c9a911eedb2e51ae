"""Define `RawCell`: one cell's answers, as read from a run folder, a score table or a log.

`build.py` later joins the raw cells into the answer table. It matches their items across seeds and
models, and gives each answer its class.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell_info import CellInfo
from lm_eval_uspace.analysis.table import RunFacts
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.trace import MISSING

NORMALISED_PREDICTION = "prediction_key"
"""The column with the prediction in the form that a built-in task's metric compares.

For example, "$1,000" and "1,000" both become "1000", and so count as the same prediction. This
column is ignored in rows whose `PREDICTION` is empty. The finished answer table does not have it.
"""

# If the caller omits these columns, they are filled with "" (texts) or with False (flags).
_TEXT_COLUMNS = (columns.QUESTION, columns.WHY_UNGRADED, columns.PREDICTION, NORMALISED_PREDICTION)
_FLAG_COLUMNS = (
    columns.FORCED,  # `think_budget` ended the answer's thinking.
    columns.FAILED_BUT_GRADED,  # The answer failed, but a built-in task's metric graded it anyway.
)


@dataclass(frozen=True, eq=False)
class RawCell:
    """The answers of one model, task and seed as they were read."""

    info: CellInfo
    rows: pd.DataFrame
    """One row per answer, sorted by id, with the missing answers last.

    It has the answer table's columns, except the two that name an answer's cell and its class.
    """
    run_facts: RunFacts | None = None
    """None unless the cell was read from a run folder."""

    @classmethod
    def from_columns(
        cls,
        info: CellInfo,
        *,
        ids: Sequence[str],
        status: Sequence[str],
        wrong: ArrayLike,
        scores: Mapping[str, ArrayLike],
        optional: Mapping[str, Any] | None = None,
        missing_ids: Sequence[str] = (),
        run_facts: RunFacts | None = None,
    ) -> "RawCell":
        """Build a cell from its columns, with defaults for those that the input does not have.

        Args:
            info: The facts about the whole cell. Its field `scores` is replaced by the keys of the
                argument `scores`.
            ids: The sorted ids of the answers, without `missing_ids`. The other columns have one
                value for each of these ids.
            status: Each answer's status, such as `scored` or `truncated`. It is never `missing`.
            wrong: Whether each answer is wrong. It must be True if the answer has no verdict.
            scores: Maps each score's name to its values. It must include `length`.
            optional: Any further columns of `columns.py`, by name.
            missing_ids: The items whose request broke off. Each gets a row with status `missing`.
            run_facts: Facts about the run, if the cell is read from a run folder.
        """
        rows = _build_rows(ids, status, wrong, scores, optional or {})
        if missing_ids:
            count = len(missing_ids)
            # Like any answer without a verdict, a missing one has True in the column `wrong`.
            missing = _build_rows(
                missing_ids, status=[MISSING] * count, wrong=[True] * count, scores={}, optional={}
            )
            # `concat` fills the missing answers' scores with NaN.
            rows = pd.concat([rows, missing], ignore_index=True)
        return cls(replace(info, scores=tuple(scores)), rows, run_facts)

    def renamed(self, **names: str) -> "RawCell":
        """Return a copy with another model or task name, as in `cell.renamed(task="gsm8k")`."""
        # Without `Any`, mypy would object that some fields of `CellInfo` cannot take a string.
        changes: dict[str, Any] = names
        return replace(self, info=replace(self.info, **changes))


def _build_rows(
    ids: Sequence[str],
    status: Sequence[str],
    wrong: ArrayLike,
    scores: Mapping[str, ArrayLike],
    optional: Mapping[str, Any],
) -> pd.DataFrame:
    size = len(ids)
    values: dict[str, Any] = {
        columns.ID: columns.text_column(ids),
        # By default, an item is matched across seeds and models by its own id.
        columns.MATCHED_ID: columns.text_column(optional.get(columns.MATCHED_ID, ids)),
        columns.STATUS: columns.text_column(status),
        # The *live status* is the status before grading, which is what a deployed gate sees. An
        # answer in which grading finds no prediction has the status `no_answer`, but the live
        # status `scored`. If the caller gives no live status, it is the same as the status.
        columns.STATUS_BEFORE_GRADING: columns.text_column(
            optional.get(columns.STATUS_BEFORE_GRADING, status)
        ),
        columns.WRONG: np.asarray(wrong, dtype=bool),
        # An object with the answer's item, text and verdicts. Only a run folder provides these.
        columns.STORED_ANSWER: pd.Series(
            optional.get(columns.STORED_ANSWER, [None] * size), dtype=object
        ),
        # Each answer's index in the per-answer arrays of `CellInfo`, such as `states`. It stays
        # valid when the rows are filtered. It has no meaning for a missing answer.
        columns.ARRAY_ROW: np.arange(size),
    }
    for name in _TEXT_COLUMNS:
        values[name] = columns.text_column(optional.get(name, [""] * size))
    for name in _FLAG_COLUMNS:
        values[name] = np.asarray(optional.get(name, np.zeros(size)), dtype=bool)
    # Four columns that sum to 1: the share of each category of doubt in the read-out. They have
    # no default, and are left out if the caller does not give them.
    for name in columns.DOUBT_SHARES:
        if name in optional:
            values[name] = np.asarray(optional[name], dtype=np.float64)
    for name, score_values in scores.items():
        values[columns.score_column(name)] = np.asarray(score_values, dtype=np.float64)
    rows = pd.DataFrame(values)

    # An *ungraded* answer is complete, but has no verdict. Only such an answer gets a reason in
    # `WHY_UNGRADED`. If the caller gave none, the reason is that nobody has labelled the answer.
    is_ungraded = rows[columns.STATUS] == UNGRADED
    rows.loc[~is_ungraded, columns.WHY_UNGRADED] = ""
    lacks_reason = is_ungraded & (rows[columns.WHY_UNGRADED] == "")
    rows.loc[lacks_reason, columns.WHY_UNGRADED] = counting.NO_LABEL

    # An answer that the model did not complete counts as having no prediction.
    is_finished = rows[columns.STATUS].isin(columns.FINISHED_STATUSES)
    rows.loc[~is_finished, columns.PREDICTION] = ""
    return rows
