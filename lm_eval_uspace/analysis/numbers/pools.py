"""Line up cells by item id, so that one draw of items serves every score, seed and model."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from lm_eval_uspace.analysis.scored import ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Floats, Ints, Observations, numbered
from lm_eval_uspace.analysis.stats.bootstrap import mean_series, series
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.parallel import in_parallel

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Resampler:
    """Resamples one cell, by drawing from the pool of ids that its task's cells have.

    Its methods give a *series*: the value itself, then its value in each resample. Sums and
    differences of series are series too, which is how averages and drops get their intervals.
    """

    cell: ScoredCell
    positions: Ints
    size: int
    seed: int
    questions: Ints | None
    """Which of the pool's ids ask the same question, and so are drawn together."""

    def series(self, scores: Sequence[Floats], metrics: Sequence[str], resamples: int) -> Floats:
        """[scores, metrics, 1 + resamples] NaN in a score leaves that item out."""
        data = Observations(
            self._spread(self.cell.wrong) == 1,
            np.nan_to_num(self._spread(self.cell.length)),
            np.array([self._spread(values) for values in scores]),
            self.questions,
        )
        return series(data, metrics, resamples, self.seed)

    def mean_series(self, values: Floats, resamples: int) -> Floats:
        """[1 + resamples] The mean of the values that are not NaN."""
        return mean_series(self._spread(values)[None], resamples, self.seed, self.questions)[0]

    def _spread(self, values: np.ndarray) -> Floats:
        pooled = np.full(self.size, np.nan)
        pooled[self.positions] = values
        return pooled


def resamplers(cells: Sequence[ScoredCell]) -> dict[ScoredCell, Resampler]:
    found = {}
    for task, own in group_by([cell for cell in cells if cell.ids], lambda c: c.task).items():
        for number, (ids, members) in enumerate(_pools(own)):
            index = {id_: position for position, id_ in enumerate(sorted(ids))}
            # A seed of its own keeps a task's draws independent of the other tasks'.
            seed = zlib.crc32(f"{number} {task}".encode(errors="replace"))
            asked = {
                i: q
                for c in members
                if c.questions
                for i, q in zip(c.ids, c.questions, strict=True)
            }
            questions = numbered([asked.get(id_, f"id {id_}") for id_ in index])
            for cell in members:
                positions = np.array([index[id_] for id_ in cell.ids])
                found[cell] = Resampler(cell, positions, len(index), seed, questions)
    return found


def _pools(cells: list[ScoredCell]) -> list[tuple[set[str], list[ScoredCell]]]:
    """Cells that share an id share a pool. Cells that share none are resampled on their own."""
    pools: list[tuple[set[str], list[ScoredCell]]] = []
    for cell in cells:
        ids, members, apart = set(cell.ids), [cell], []
        for pool_ids, pool_members in pools:
            if ids.isdisjoint(pool_ids):
                apart.append((pool_ids, pool_members))
            else:
                ids |= pool_ids
                members += pool_members
        pools = [*apart, (ids, members)]
    return pools


def for_each(work: Callable[[Resampler], T], some: Iterable[Resampler]) -> dict[ScoredCell, T]:
    """On several cores. Each resampler has its own seed, so the order changes nothing."""
    return in_parallel("Resampling", {one.cell: partial(work, one) for one in some})
