"""Raw AUROC from how often each item was drawn, with no sort per resample.

Comparisons ask for this metric alone and many times over. It is several times as fast as
`ranking`, and gives the same values to the last bit.
"""

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.ranking import ratio


def times_drawn(draws: Ints) -> Ints:
    """[R, n] from [R, n] item indices."""
    slots = draws + np.arange(len(draws))[:, None] * draws.shape[1]
    return np.bincount(slots.ravel(), minlength=draws.size).reshape(draws.shape)


class CountedAuroc:
    def __init__(self, wrong: Bools, score: Floats) -> None:
        order = np.argsort(score)
        order = order[~np.isnan(score[order])]
        self.rights, self.wrongs = order[~wrong[order]], order[wrong[order]]
        # For each wrong item, how many right ones score below it, and how many not above it.
        self.below = np.searchsorted(score[self.rights], score[self.wrongs], "left")
        self.not_above = np.searchsorted(score[self.rights], score[self.wrongs], "right")

    def __call__(self, counts: Ints) -> Floats:
        rights = np.zeros((len(counts), len(self.rights) + 1), np.int64)
        np.cumsum(counts.take(self.rights, axis=1), axis=1, out=rights[:, 1:])
        wrongs = counts.take(self.wrongs, axis=1)
        twice_beaten = rights.take(self.below, axis=1) + rights.take(self.not_above, axis=1)
        return ratio((wrongs * twice_beaten).sum(axis=1), 2 * wrongs.sum(axis=1) * rights[:, -1])
