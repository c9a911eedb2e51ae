"""Line up cells by item, so that one draw of items serves every score, seed and model.

The items of a task's cells form a *pool*. If the cells fall into groups that have no item in
common, each group has its own pool. A resample draws items from the pool, and each cell then counts
its own answers to the drawn items. That is what makes comparisons paired.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED_AUROC,
    Bools,
    Floats,
    Ints,
    Observations,
    number_questions,
)
from lm_eval_uspace.analysis.stats.bootstrap import mean_series, metric_series
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.parallel import in_parallel

T = TypeVar("T")
# A fitted score is cross-validated: each fold of the questions is scored by a fit on the other
# folds. This makes the folds depend on each other, which doubles the variance of the metrics if the
# score is *weak*, that is, if its AUROC is not clearly above chance. The bootstrap does not capture
# this dependence, so we widen a weak score's intervals by the square root of 2.
_WEAK_FIT_WIDENING = math.sqrt(2)


@dataclass(frozen=True, eq=False)
class Resampler:
    """Resamples one cell, by drawing from its pool.

    Its methods give a *series*: the value itself, then its value in each resample. Sums and
    differences of series are series too, which is how averages and comparisons get their intervals.
    """

    cell: ScoredCell
    positions: Ints
    """[rows] For each of the cell's answers (rows), the index of its item in the pool."""
    size: int
    """The number of items in the pool."""
    pool_seed: int
    """The seed of the bootstrap draws. All cells of one pool have the same seed."""
    questions: Ints | None
    """A question number for each of the pool's items. None if no two ask the same question.

    Items with different ids can ask the same question. A resample draws such items together.
    """

    def score_series(
        self, names: Sequence[str], rows: Bools, metrics: Sequence[str], resamples: int
    ) -> Floats:
        """Compute the metrics of the named scores, on the answers that the mask `rows` selects.

        Returns:
            An array of the shape [scores, metrics, 1 + resamples].
        """
        values = [np.where(rows, self.cell.scores[name], np.nan) for name in names]
        results = self.series(values, metrics, resamples)
        # Each cross-validation fold has a separate fit, so one fold's values can be higher overall
        # than another's. These offsets are negligible for a good score, but they distort the
        # metrics of a weak one. So we recompute a weak score's metrics from its *aligned* values,
        # which have the offsets removed, and widen their intervals. The metrics with and without
        # length control use different aligned values.
        for controlled in (False, True):
            metric_indices = [
                index for index, metric in enumerate(metrics) if is_controlled(metric) == controlled
            ]
            if not metric_indices:
                continue
            metric_names = [metrics[index] for index in metric_indices]
            for score_index, name in enumerate(names):
                # This is None for any score that is not a weak fitted score.
                aligned = self.cell.aligned_column(name, controlled=controlled)
                if aligned is not None:
                    aligned_values = np.where(rows, aligned, np.nan)
                    aligned_results = self.series([aligned_values], metric_names, resamples)[0]
                    results[score_index, metric_indices] = widened_for_weak_fit(
                        aligned_results, metric_names
                    )
        return results

    def series(
        self,
        scores: Sequence[Floats],
        metrics: Sequence[str],
        resamples: int,
        *,
        control: Floats | None = None,
    ) -> Floats:
        """Compute the metrics of arbitrary score arrays, each with one value per row of the cell.

        A row whose value is NaN is left out of that score's metrics.

        The controlled metrics bin the rows by `control`, which is their length by default.

        Returns:
            An array of the shape [scores, metrics, 1 + resamples].
        """
        if control is None:
            control = self.cell.length
        # An item that the cell did not answer has NaN scores, so the metrics skip it. Its `wrong`
        # (False) and its `length` (0) are only placeholders.
        data = Observations(
            # `_in_pool_order` gives 1.0 for wrong, 0.0 for right, and NaN for no answer.
            wrong=self._in_pool_order(self.cell.wrong) == 1,
            # The metrics bin by the field `length`, so the control goes there.
            length=np.nan_to_num(self._in_pool_order(control)),
            scores=np.array([self._in_pool_order(values) for values in scores]),
            questions=self.questions,
        )
        return metric_series(data, metrics, resamples, self.pool_seed)

    def mean_series(self, values: Floats, resamples: int) -> Floats:
        """Return the series of the mean of the values that are not NaN."""
        pooled = self._in_pool_order(values)
        # This calls the function from bootstrap.py, which takes an array [scores, items].
        return mean_series(pooled[None], resamples, self.pool_seed, self.questions)[0]

    def _in_pool_order(self, values: np.ndarray) -> Floats:
        """Return one value for each of the pool's items, with NaN where the cell has no answer."""
        pooled = np.full(self.size, np.nan)
        pooled[self.positions] = values
        return pooled


class _Pool(NamedTuple):
    items: set[str]
    cells: list[ScoredCell]


def is_controlled(metric: str) -> bool:
    """Return whether a metric compares answers only within bins of a control, such as length."""
    # The suffix "_lc", as in "auroc_lc", means "length-controlled".
    return metric == BALANCED_AUROC or metric.endswith("_lc")


def make_resamplers(cells: Sequence[ScoredCell]) -> dict[ScoredCell, Resampler]:
    """Return a resampler for each cell that has any answer."""
    resamplers = {}
    answered = [cell for cell in cells if cell.ids]
    for task, task_cells in group_by(answered, lambda cell: cell.task).items():
        for pool_number, pool in enumerate(_find_pools(task_cells)):
            position_of = {item: position for position, item in enumerate(sorted(pool.items))}
            # Each pool gets a different seed, so that the pools' draws are independent.
            seed = zlib.crc32(f"{pool_number} {task}".encode(errors="replace"))
            question_of: dict[str, str] = {}
            for cell in pool.cells:
                if cell.questions:  # None if the input does not include the questions.
                    question_of.update(zip(cell.matched_ids, cell.questions, strict=True))
            # An item whose question is unknown gets a unique key, so it is drawn separately.
            question_keys = [question_of.get(item, f"id {item}") for item in position_of]
            questions = number_questions(question_keys)
            for cell in pool.cells:
                positions = np.array([position_of[item] for item in cell.matched_ids])
                resamplers[cell] = Resampler(cell, positions, len(position_of), seed, questions)
    return resamplers


def map_cells(
    work: Callable[[Resampler], T], resamplers: Iterable[Resampler]
) -> dict[ScoredCell, T]:
    """Call `work` on each resampler in parallel, and return the results by cell."""
    calls = {resampler.cell: partial(work, resampler) for resampler in resamplers}
    return in_parallel("Resampling", calls)


def _find_pools(cells: list[ScoredCell]) -> list[_Pool]:
    """Group one task's cells into pools, so that cells that share an item are in the same pool."""
    pools: list[_Pool] = []
    for cell in cells:
        # Start a pool for this cell, and merge into it every earlier pool that overlaps it.
        joined = _Pool(set(cell.matched_ids), [cell])
        separate = []
        for pool in pools:
            if joined.items.isdisjoint(pool.items):
                separate.append(pool)
            else:
                joined.items.update(pool.items)
                joined.cells.extend(pool.cells)
        pools = [*separate, joined]
    return pools


def widened_for_weak_fit(results: Floats, metrics: Sequence[str]) -> Floats:
    """Widen the intervals of series, by moving each resample further from the series' first value.

    `results` and the returned array both have the shape [metrics, 1 + resamples].
    """
    values = results[:, :1]  # [metrics, 1]
    # The widened values are clipped to the metric's range. That is 0 to 1, except that PRR, the
    # prediction-rejection ratio, can be negative.
    lowest = np.array([[-np.inf if metric == "prr" else 0] for metric in metrics])
    return np.clip(values + _WEAK_FIT_WIDENING * (results - values), lowest, 1)
