"""a_cone under random orthonormal bases: the null for "the lens found something"."""

from functools import lru_cache

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Observations
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.scores.cone import CATEGORIES, cone_norm
from lm_eval_uspace.store.trace import Floats as State

BASES = 200
METRICS = ("auroc", "auroc_lc", "auroc_bal")
_BATCH = 256


@lru_cache(maxsize=1)
def random_bases(width: int) -> Floats:
    """[d, BASES, 4] Uniformly drawn, and the same for every cell of a model."""
    normal = np.random.default_rng(0).normal(size=(BASES, width, len(CATEGORIES)))
    q, r = np.linalg.qr(normal)
    # QR's sign convention would favour some directions, and a_cone depends on signs.
    signs = np.sign(np.diagonal(r, axis1=1, axis2=2))
    return np.ascontiguousarray((q * signs[:, None, :]).transpose(1, 0, 2))


class RandomCones:
    """Takes read-out states one by one, and keeps only their a_cone under each basis."""

    def __init__(self) -> None:
        self._waiting: list[State] = []
        self._cones: list[Floats] = [np.empty((0, BASES))]

    def add(self, state: State) -> None:
        self._waiting.append(state)
        if len(self._waiting) == _BATCH:
            self._project()

    def metrics(self, wrong: Bools, length: Floats) -> Floats:
        """[BASES, METRICS] The arguments list the items in the order in which they were added."""
        self._project()
        return measure(Observations(wrong, length, np.concatenate(self._cones).T), METRICS)

    def _project(self) -> None:
        if self._waiting:
            states = np.array(self._waiting, dtype=np.float64)
            self._cones.append(cone_norm(np.tensordot(states, random_bases(states.shape[1]), 1)))
            self._waiting.clear()


def percentile(value: float, others: Floats) -> float:
    """The share of `others` below `value`, with ties counting half."""
    if np.isnan(value) or np.isnan(others).any():
        return np.nan
    return float(np.mean(others < value) + np.mean(others == value) / 2)
