"""Arrange the answers of several seeds by item, and average a value over the items.

Each seed gives one answer to each item. `pivot` arranges a task's answers in arrays of the shape
[items, answers]. `votes.py` and `within_questions.py` compute their results from such arrays.

A dataset may repeat the same question in several items. A resample draws such items together.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.estimates import LEVEL
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.arrays import (
    Floats,
    Ints,
    count_not_nan,
    number_questions,
)
from lm_eval_uspace.analysis.stats.bootstrap import mean_series
from lm_eval_uspace.analysis.stats.intervals import (
    Interval,
    percentile_interval,
)

# The columns that `indexed_rows` adds. They give an answer's place in an [items, answers] array.
ITEM_INDEX = "item_number"
_ANSWER_INDEX = "answer_number"


def indexed_rows(cells: Sequence[ScoredCell]) -> pd.DataFrame:
    """Return the rows of all seeds in turn, each with its place in an [items, answers] array."""
    rows = pd.concat([cell.rows for cell in cells])
    _, item_indices = np.unique(rows[columns.MATCHED_ID].to_numpy(), return_inverse=True)
    answer_indices = rows.groupby(item_indices).cumcount()
    return rows.assign(**{ITEM_INDEX: item_indices, _ANSWER_INDEX: answer_indices})


def pivot(rows: pd.DataFrame, values: pd.Series | NDArray, padding: object) -> NDArray:
    """Arrange `values`, one for each row, as [items, answers]. Unused places hold `padding`."""
    item_indices, answer_indices = rows[ITEM_INDEX].to_numpy(), rows[_ANSWER_INDEX].to_numpy()
    values = np.asarray(values)
    array = np.full((item_indices.max() + 1, answer_indices.max() + 1), padding, dtype=values.dtype)
    array[item_indices, answer_indices] = values
    return array


def answer_classes(rows: pd.DataFrame) -> pd.Series:
    """Return each answer's class, such as `counting.SCORED` or `counting.UNDECIDED`."""
    return rows[columns.COUNTS_AS]


def question_numbers(rows: pd.DataFrame) -> Ints | None:
    """Return a number for each item, which items with the same question share.

    Return None if no question repeats.
    """
    question_by_item = {}
    for item_index, question, matched_id in zip(
        rows[ITEM_INDEX], rows[columns.QUESTION], rows[columns.MATCHED_ID], strict=True
    ):
        # `question` is "" if it is not known. The item is then treated as a separate question.
        question_by_item[item_index] = question or matched_id
    return number_questions([question_by_item[index] for index in sorted(question_by_item)])


def mean_intervals(
    scope: Scope, item_arrays: Sequence[Floats], questions: Ints | None
) -> list[Interval]:
    """Return each array's mean with its interval. An array has a value, or NaN, for each item."""
    all_series = mean_series(np.array(item_arrays), scope.resamples, scope.seed, questions)
    return [
        percentile_interval(series, LEVEL, count_not_nan(item_values))
        for item_values, series in zip(item_arrays, all_series, strict=True)
    ]
