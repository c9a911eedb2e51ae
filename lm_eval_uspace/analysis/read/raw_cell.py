"""What every reader returns: one cell's answers, before they are matched and given a class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import CellInfo
from lm_eval_uspace.analysis.table import RunFacts
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.trace import MISSING

PREDICTION_KEY = "prediction_key"
"""A column that only raw cells have: the prediction as a built-in task's metric compares it."""

# Optional columns that every cell gets anyway, filled with "" or with False.
_TEXT_COLUMNS = (columns.QUESTION, columns.WHY_UNGRADED, columns.PREDICTION, PREDICTION_KEY)
_FLAG_COLUMNS = (columns.FORCED, columns.TASK_JUDGED)


@dataclass(frozen=True, eq=False)
class RawCell:
    """The answers of one model, task and seed as they were read."""

    info: CellInfo
    rows: pd.DataFrame
    """One row per answer, sorted by id, with the missing answers last.

    It has an `AnswerTable`'s columns, apart from `cell` and `counts_as`, which `build.py` adds.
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
        """Build a cell from its columns, with defaults for those that the source does not have.

        Args:
            info: What holds for all answers. Its `scores` are set here.
            ids: Sorted. This and the other columns have one value for each answer that is there.
            status: One of `ALL_STATUSES`, but not `missing`.
            wrong: Whether each answer is wrong. True also for one without a verdict.
            scores: By name, with `length` among them.
            optional: Any further columns of `columns.py`, by name.
            missing_ids: The items whose request failed.
            facts: What the run folder tells, if the source is one.
        """
        rows = _build_rows(ids, status, wrong, scores, optional or {})
        if missing_ids:
            count = len(missing_ids)
            # Like any answer without a verdict, a missing one has True in the column `wrong`.
            missing = _build_rows(missing_ids, [MISSING] * count, [True] * count, {}, {})
            rows = pd.concat([rows, missing], ignore_index=True)
        return cls(replace(info, scores=tuple(scores)), rows, run_facts)

    def renamed(self, **names: str) -> "RawCell":
        """Return the cell under another `model` or `task`."""
        changes: dict[str, Any] = names  # For mypy, which checks the values against every field.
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
        columns.MATCHED_ID: columns.text_column(optional.get(columns.MATCHED_ID, ids)),
        columns.STATUS: columns.text_column(status),
        columns.LIVE_STATUS: columns.text_column(optional.get(columns.LIVE_STATUS, status)),
        columns.WRONG: np.asarray(wrong, dtype=bool),
        columns.STORED_ANSWER: pd.Series(
            optional.get(columns.STORED_ANSWER, [None] * size), dtype=object
        ),
        # Each answer's row in the arrays of `CellInfo`. It stays valid when rows are selected.
        columns.ARRAY_ROW: np.arange(size),
    }
    for name in _TEXT_COLUMNS:
        values[name] = columns.text_column(optional.get(name, [""] * size))
    for name in _FLAG_COLUMNS:
        values[name] = np.asarray(optional.get(name, np.zeros(size)), dtype=bool)
    for name in columns.DOUBT_SHARES:
        if name in optional:
            values[name] = np.asarray(optional[name], dtype=np.float64)
    for name, score_values in scores.items():
        values[columns.score_column(name)] = np.asarray(score_values, dtype=np.float64)
    rows = pd.DataFrame(values)

    # Exactly the ungraded answers have a reason. By default it is that they lack a label.
    is_ungraded = rows[columns.STATUS] == UNGRADED
    rows.loc[~is_ungraded, columns.WHY_UNGRADED] = ""
    rows.loc[is_ungraded & (rows[columns.WHY_UNGRADED] == ""), columns.WHY_UNGRADED] = (
        counting.NO_LABEL
    )
    # An unfinished answer takes no part in a vote, whatever could be read out of it.
    rows.loc[~rows[columns.STATUS].isin(columns.FINISHED_STATUSES), columns.PREDICTION] = ""
    return rows
