"""The input of the statistics: array types, the metrics' names, and checks of a caller's arrays.

The public functions in `metrics.py` and `intervals.py` pass their arguments through
`check_observations`, which returns `Observations`. The rest of the package computes on those.

In shapes such as [k, n], n is the number of items and k the number of scores. Unlike elsewhere in
the project, an *item* is one graded answer here, so several items can belong to the same question.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lm_eval_uspace.utils.errors import UspaceError

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Ints = NDArray[np.signedinteger]

RAW_METRICS = ("auroc", "auprc", "aurc")
"""The metrics that also have a length-controlled version, whose name ends in `_lc`.

They are the areas under the ROC curve, the precision-recall curve and the risk-coverage curve.
"""
BALANCED_AUROC = "auroc_bal"
"""The name of AUROC under the balanced length control."""
METRICS_WITHOUT_LENGTH = (*RAW_METRICS, "prr")
"""The metrics that do not need the answers' lengths. `prr` is the prediction-rejection ratio."""
METRICS = (*RAW_METRICS, "auroc_lc", "auprc_lc", "aurc_lc", BALANCED_AUROC, "prr")
"""All metrics that a user can ask for."""
IN_BINS_METRICS = tuple(f"{metric}_in_bins" for metric in RAW_METRICS)
"""The raw metrics, computed on only the items that their length-controlled versions use.

Length control leaves out some bins, such as those with too few items. `auroc_in_bins` leaves out
the same items as `auroc_lc`, so their difference shows the effect of the control alone.
"""


@dataclass(frozen=True, eq=False)
class Observations:
    """The verdicts, lengths and k scores of n items."""

    wrong: Bools
    """[n] Whether each answer is wrong."""
    length: Floats
    """[n] Each answer's length, in any unit."""
    scores: Floats
    """[k, n] The scores. NaN marks a missing value, which is left out of that score's metrics."""
    questions: Ints | None = None
    """[n] Each item's question, numbered from 0. None if no two items share a question."""

    def take(self, items: Ints) -> "Observations":
        """Return the items at the given indices, with their questions numbered from 0 again."""
        questions = None if self.questions is None else number_questions(self.questions[items])
        return Observations(
            wrong=self.wrong[items],
            length=self.length[items],
            scores=self.scores[:, items],
            questions=questions,
        )

    def fully_scored(self) -> "Observations":
        """Return the items that have every score, in an order that depends only on their values.

        The bootstrap draws items by position. Sorting makes its result independent of the order
        in which the caller listed them.
        """
        lacks_a_score = np.isnan(self.scores).any(axis=0)
        kept = self.take(np.flatnonzero(~lacks_a_score))
        # Without question numbers, sort by zeros, which has no effect on the order.
        questions = np.zeros(len(kept.wrong)) if kept.questions is None else kept.questions
        # Each key has shape [n]. `lexsort` sorts by the last key first, so `questions` only breaks
        # the ties that all other keys leave.
        sort_keys = (questions, kept.length, kept.wrong, *kept.scores)
        return kept.take(np.lexsort(sort_keys))


def number_questions(questions: ArrayLike) -> Ints | None:
    """Number the distinct questions: ["b", "a", "b"] gives [1, 0, 1]. None if none repeats."""
    distinct, numbers = np.unique(np.asarray(questions), return_inverse=True)
    return numbers if len(distinct) < len(numbers) else None


def count_not_nan(values: Floats) -> int:
    """Return how many of the values are not NaN."""
    return int((~np.isnan(values)).sum())


def check_observations(
    wrong: ArrayLike,
    scores: Sequence[ArrayLike],
    length: ArrayLike | None,
    metric: str,
    questions: ArrayLike | None = None,
) -> Observations:
    """Check a caller's arrays, and return them as `Observations`.

    Args:
        wrong: For each item, whether its answer is wrong, as booleans or as 0 and 1.
        scores: One array for each score, with a value for each item.
        length: Each answer's length. If `metric` does not need lengths, this may be None or hold
            NaN. The result's lengths are then all 0, whatever was passed.
        metric: The metric that will be computed.
        questions: For each item, a text or number that identifies its question. None means that
            every item has a question of its own.

    Raises:
        UspaceError: If the metric is unknown, or an array is missing or malformed.
    """
    if metric not in METRICS:
        raise UspaceError(f"There is no metric {metric!r}. Choose from {', '.join(METRICS)}.")

    verdicts = _float_column("wrong", wrong)
    invalid_verdicts = verdicts[~np.isin(verdicts, (0, 1))]
    if len(invalid_verdicts) > 0:
        # The caller may have passed NaN for an ungraded item, or swapped `wrong` and the score.
        raise UspaceError(
            f"`wrong` holds {invalid_verdicts[0]}, but takes only booleans or 0 "
            "and 1. Leave out ungraded items, and pass `wrong` before the score."
        )
    n_items = len(verdicts)

    score_rows = np.array([_float_column("score", score, n_items) for score in scores])
    lengths = None if length is None else _float_column("length", length, n_items)

    question_numbers = None
    if questions is not None:
        if np.shape(questions) != verdicts.shape:
            raise UspaceError("`questions` must hold one text or number for each item.")
        question_numbers = number_questions(questions)

    if metric in METRICS_WITHOUT_LENGTH:
        lengths = np.zeros(n_items)
    elif lengths is None:
        raise UspaceError(f"{metric} is length-controlled: pass each item's `length`.")
    elif not np.isfinite(lengths).all():
        raise UspaceError("`length` holds a missing or infinite value. Leave that item out.")

    is_wrong = verdicts == 1
    return Observations(
        wrong=is_wrong, length=lengths, scores=score_rows, questions=question_numbers
    )


def _float_column(name: str, values: ArrayLike, size: int | None = None) -> Floats:
    """Convert `values` to a 1-D array, and check its `size` if given. `name` is for messages."""
    try:
        column = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UspaceError(f"`{name}` must be a sequence of numbers ({error}).") from error
    if column.ndim != 1:
        raise UspaceError(f"`{name}` has shape {column.shape}. Pass one value per item.")
    if size is not None and len(column) != size:
        raise UspaceError(
            f"`{name}` has {len(column)} values and `wrong` has {size}. Pass one per item, with "
            "NaN for a missing score."
        )
    return column
