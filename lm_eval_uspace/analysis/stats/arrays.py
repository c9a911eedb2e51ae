"""Checked arrays, as every statistic takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lm_eval_uspace.utils.errors import UspaceError

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Ints = NDArray[np.signedinteger]

RAW = ("auroc", "auprc", "aurc")
BALANCED = "auroc_bal"
WITHOUT_LENGTH = (*RAW, "prr")
METRICS = (*RAW, "auroc_lc", "auprc_lc", "aurc_lc", BALANCED, "prr")
IN_BINS = tuple(f"{metric}_in_bins" for metric in RAW)
"""The raw metrics on just the items that their controlled figures cover."""


@dataclass(frozen=True, eq=False)
class Observations:
    """n items under k scores."""

    wrong: Bools
    """[n]"""
    length: Floats
    """[n]"""
    scores: Floats
    """[k, n] NaN where an item has no such score: it then takes no part in that score's figures."""
    questions: Ints | None = None
    """[n] Numbers from 0 that are equal for the items of one question. None if none repeats."""

    def take(self, items: Ints) -> "Observations":
        questions = None if self.questions is None else numbered(self.questions[items])
        return Observations(self.wrong[items], self.length[items], self.scores[:, items], questions)

    def complete(self) -> "Observations":
        """The items that have every score, in an order that the caller's order cannot change."""
        kept = self.take(np.flatnonzero(~np.isnan(self.scores).any(axis=0)))
        questions = np.zeros(len(kept.wrong)) if kept.questions is None else kept.questions
        return kept.take(np.lexsort((questions, kept.length, kept.wrong, *kept.scores)))


def numbered(questions: ArrayLike) -> Ints | None:
    """Each item's question as a number from 0, or None if no question stands twice."""
    distinct, numbers = np.unique(np.asarray(questions), return_inverse=True)
    return numbers if len(distinct) < len(numbers) else None


def checked(
    wrong: ArrayLike,
    scores: Sequence[ArrayLike],
    length: ArrayLike | None,
    metric: str,
    questions: ArrayLike | None = None,
) -> Observations:
    if metric not in METRICS:
        raise UspaceError(f"There is no metric {metric!r}. Choose from {', '.join(METRICS)}.")
    labels = _column("wrong", wrong)
    if not np.isin(labels, (0, 1)).all():
        raise UspaceError(
            f"`wrong` holds {labels[~np.isin(labels, (0, 1))][0]}, but takes only booleans or 0 "
            "and 1. Leave out ungraded items, and pass `wrong` before the score."
        )
    values = np.array([_column("score", score, len(labels)) for score in scores])
    lengths = np.zeros(len(labels)) if length is None else _column("length", length, len(labels))
    if questions is not None and np.shape(questions) != labels.shape:
        raise UspaceError("`questions` must hold one text or number for each item.")
    numbers = None if questions is None else numbered(questions)
    if metric in WITHOUT_LENGTH:
        return Observations(labels == 1, np.zeros(len(labels)), values, numbers)
    if length is None:
        raise UspaceError(f"{metric} is length-controlled: pass each item's `length`.")
    if not np.isfinite(lengths).all():
        raise UspaceError("`length` holds a missing or infinite value. Leave that item out.")
    return Observations(labels == 1, lengths, values, numbers)


def _column(name: str, values: ArrayLike, size: int | None = None) -> Floats:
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
