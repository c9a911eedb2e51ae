"""The metrics of many groups of items at once.

A group is a resample, or one length bin of a resample. An item's group, the rank of its score
and its label are packed into one integer, so a single integer sort orders every group. The
metrics are then sums over runs of tied scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints


def codes(wrong: Bools, score: Floats) -> Ints:
    """[n] Twice the dense rank of the score, plus 1 if wrong. All are below 2n."""
    return 2 * np.unique(score, return_inverse=True)[1] + wrong


@dataclass(frozen=True, eq=False)
class Ranking:
    """The runs of tied scores of every group that has items, by rising score."""

    groups: Ints
    """[g] Which groups have items."""
    size: Floats
    """[g]"""
    errors: Floats
    """[g]"""
    first_run: Ints
    """[g]"""
    runs: Ints
    """[g] How many runs the group has."""
    cuts: Ints
    """[runs + 1] The items ahead of each run, counted through all groups."""
    errors_at: Floats
    """[runs + 1] The errors among them."""

    @classmethod
    def of(cls, keys: Ints, span: int, groups: int) -> "Ranking":
        """`keys` are sorted values of group * span + code, with `span` even and above any code."""
        ties = keys >> 1
        cuts = np.flatnonzero(np.concatenate([[True], ties[1:] != ties[:-1], [True]]))
        errors = np.zeros(len(keys) + 1, keys.dtype)
        np.cumsum(keys & 1, out=errors[1:])
        errors_at = errors.take(cuts).astype(np.float64)
        bounds = np.searchsorted(keys, np.arange(groups + 1, dtype=keys.dtype) * span)
        filled = np.flatnonzero(np.diff(bounds))
        start, end = bounds[filled], bounds[filled + 1]
        first_run = np.searchsorted(cuts, start)
        runs = np.diff(first_run, append=len(cuts) - 1)
        return cls(
            groups=filled,
            size=(end - start).astype(np.float64),
            errors=(errors[end] - errors[start]).astype(np.float64),
            first_run=first_run,
            runs=runs,
            cuts=cuts,
            errors_at=errors_at,
        )

    @cached_property
    def run_errors(self) -> Floats:
        return np.diff(self.errors_at)

    @cached_property
    def before(self) -> Ints:
        """Per run, the items of its group that have a lower score."""
        return self.cuts[:-1] - np.repeat(self.cuts[self.first_run], self.runs)

    @cached_property
    def errors_before(self) -> Floats:
        return self.errors_at[:-1] - np.repeat(self.errors_at[self.first_run], self.runs)

    def values(self, metric: str) -> Floats:
        """[g] Each metric is worked out once."""
        known = vars(self).setdefault("_values", {})
        if metric not in known:
            known[metric] = KERNELS[metric](self)
        return known[metric]

    def total(self, per_run: Floats) -> Floats:
        return np.add.reduceat(per_run, self.first_run)


def ratio(top: Floats | Ints, bottom: Floats | Ints) -> Floats:
    """NaN where `bottom` is 0."""
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


def _auroc(r: Ranking) -> Floats:
    """Mann and Whitney's U from mid-ranks, over the number of (wrong, right) pairs."""
    twice_ranks = r.total(r.run_errors * (r.cuts[:-1] + r.cuts[1:]))
    twice_u = twice_ranks - r.errors * (2 * r.cuts[r.first_run] + r.errors)
    return ratio(twice_u, 2 * r.errors * (r.size - r.errors))


def _auprc(r: Ranking) -> Floats:
    flagged_errors = np.repeat(r.errors, r.runs) - r.errors_before
    flagged = np.repeat(r.size, r.runs) - r.before
    return ratio(r.total(r.run_errors * flagged_errors / flagged), r.errors)


def _aurc(r: Ranking) -> Floats:
    """A run of m items with error rate q, after N items with E errors, adds in expectation

    the sum over j = 1..m of (E + jq) / (N + j), which is mq + (E - Nq) (H[N + m] - H[N]).
    """
    harmonic = _harmonic(int(r.size.max()).bit_length())
    run_size = np.diff(r.cuts)
    steps = harmonic.take(r.before + run_size) - harmonic.take(r.before)
    excess = r.errors_before - r.before * r.run_errors / run_size
    return np.clip((r.errors + r.total(excess * steps)) / r.size, 0, 1)


def _prr(r: Ranking) -> Floats:
    """A random order has the error rate as its AURC, and the best one puts every error last."""
    harmonic, right = _harmonic(int(r.size.max()).bit_length()), r.size - r.errors
    tail = harmonic.take(r.size.astype(np.intp)) - harmonic.take(right.astype(np.intp))
    return ratio(r.errors - r.size * r.values("aurc"), right * tail)


@lru_cache(maxsize=8)
def _harmonic(bits: int) -> Floats:
    """H[k] = 1 + 1/2 + ... + 1/k, for k below 2**bits."""
    return np.concatenate([[0.0], np.cumsum(1 / np.arange(1, 2**bits))])


KERNELS: dict[str, Callable[[Ranking], Floats]] = {
    "auroc": _auroc,
    "auprc": _auprc,
    "aurc": _aurc,
    "prr": _prr,
}
