"""Line up cells by item, so that one draw of items serves every score, seed and model.

The cells of a task that share items form a *pool*. A resample draws from the pool, and each cell
then counts its own answers to the drawn items. That is what makes comparisons paired.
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
# A fitted score is *weak* if it is not clearly above chance. Its folds depend on each other, which
# doubles a metric's variance, and the bootstrap cannot see that. So its intervals are widened by
# this factor. It is also measured on *aligned* values, without the offsets between its folds.
_WEAK_FIT_WIDENING = math.sqrt(2)


@dataclass(frozen=True, eq=False)
class Resampler:
    """Resamples one cell, by drawing from its pool.

    Its methods give a *series*: the value itself, then its value in each resample. Sums and
    differences of series are series too, which is how averages and gaps get their intervals.
    """

    cell: ScoredCell
    positions: Ints
    """The place of each of the cell's rows among the pool's items."""
    size: int
    """The number of items in the pool."""
    seed: int
    """The seed of the bootstrap draws. All cells of one pool have the same."""
    questions: Ints | None
    """A question number for each of the pool's items. None if no two ask the same question.

    The items of one question are drawn together.
    """

    def score_series(
        self, names: Sequence[str], rows: Bools, metrics: Sequence[str], resamples: int
    ) -> Floats:
        """Measure some of the cell's scores on some rows.

        Returns:
            An array of the shape [scores, metrics, 1 + resamples].
        """
        values = [np.where(rows, self.cell.scores[name], np.nan) for name in names]
        results = self.series(values, metrics, resamples)
        # A weak fitted score's results are replaced. It has one aligned column for the raw metrics,
        # and one for the controlled ones. Any other score has none.
        for controlled in (False, True):
            places = [n for n, metric in enumerate(metrics) if is_controlled(metric) == controlled]
            for number, name in enumerate(names):
                aligned = self.cell.aligned_column(name, controlled=controlled)
                if places and aligned is not None:
                    chosen = [metrics[place] for place in places]
                    weak = self.series([np.where(rows, aligned, np.nan)], chosen, resamples)[0]
                    results[number, places] = _widened(weak, chosen)
        return results

    def series(
        self,
        scores: Sequence[Floats],
        metrics: Sequence[str],
        resamples: int,
        *,
        control: Floats | None = None,
    ) -> Floats:
        """Measure any values, with one for each row. A NaN leaves its row out.

        The controlled metrics bin the rows by `control`, which is their length by default.

        Returns:
            An array of the shape [scores, metrics, 1 + resamples].
        """
        # Items that the cell has no answer to have NaN scores, so their verdicts and lengths are
        # never used.
        data = Observations(
            # `_in_pool_order` gives floats, and `== 1` turns them back into booleans.
            self._in_pool_order(self.cell.wrong) == 1,
            np.nan_to_num(self._in_pool_order(self.cell.length if control is None else control)),
            np.array([self._in_pool_order(values) for values in scores]),
            self.questions,
        )
        return metric_series(data, metrics, resamples, self.seed)

    def mean_series(self, values: Floats, resamples: int) -> Floats:
        """Return the series of the mean of the values that are not NaN."""
        pooled = self._in_pool_order(values)
        return mean_series(pooled[None], resamples, self.seed, self.questions)[0]

    def _in_pool_order(self, values: np.ndarray) -> Floats:
        """Return one value for each of the pool's items, with NaN where the cell has no answer."""
        pooled = np.full(self.size, np.nan)
        pooled[self.positions] = values
        return pooled


class _Pool(NamedTuple):
    items: set[str]
    cells: list[ScoredCell]


def is_controlled(metric: str) -> bool:
    """Return whether a metric compares answers only within bins of length."""
    return metric == BALANCED_AUROC or metric.endswith("_lc")


def make_resamplers(cells: Sequence[ScoredCell]) -> dict[ScoredCell, Resampler]:
    """Return a resampler for each cell that has any answer."""
    resamplers = {}
    answered = [cell for cell in cells if cell.ids]
    for task, task_cells in group_by(answered, lambda cell: cell.task).items():
        for number, pool in enumerate(_find_pools(task_cells)):
            places = {item: place for place, item in enumerate(sorted(pool.items))}
            # A seed of its own keeps a task's draws independent of the other tasks'.
            seed = zlib.crc32(f"{number} {task}".encode(errors="replace"))
            question_of: dict[str, str] = {}
            for cell in pool.cells:
                # `cell.questions` is None if the source does not tell the questions.
                question_of.update(zip(cell.matched_ids, cell.questions or (), strict=False))
            # An item whose question is not known counts as a question of its own.
            questions = number_questions([question_of.get(item, f"id {item}") for item in places])
            for cell in pool.cells:
                positions = np.array([places[item] for item in cell.matched_ids])
                resamplers[cell] = Resampler(cell, positions, len(places), seed, questions)
    return resamplers


def map_cells(
    work: Callable[[Resampler], T], resamplers: Iterable[Resampler]
) -> dict[ScoredCell, T]:
    """Do some work for each cell, on several cores. Their order changes no result."""
    jobs = {resampler.cell: partial(work, resampler) for resampler in resamplers}
    return in_parallel("Resampling", jobs)


def _find_pools(cells: list[ScoredCell]) -> list[_Pool]:
    """Group one task's cells. Cells that share no item are resampled on their own."""
    pools: list[_Pool] = []
    for cell in cells:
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


def _widened(results: Floats, metrics: Sequence[str]) -> Floats:
    """Move the resamples of [metrics, 1 + resamples] further from their value."""
    values = results[:, :1]
    # The metrics must stay in their range. All end at 1, and only PRR can be negative.
    lowest = np.array([[-np.inf if metric == "prr" else 0] for metric in metrics])
    return np.clip(values + _WEAK_FIT_WIDENING * (results - values), lowest, 1)
