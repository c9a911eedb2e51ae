"""How many answers a threshold can keep at a given error rate, and how well chances are stated."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

THRESHOLDS = 100
RELIABILITY_BINS = 10


def kept_and_errors(wrong: Bools, score: Floats, thresholds: Floats) -> tuple[Ints, Ints]:
    """A threshold keeps the answers that score at most that. NaN is never kept."""
    kept = np.searchsorted(np.sort(score), thresholds, "right")
    return kept, np.searchsorted(np.sort(score[wrong]), thresholds, "right")


def most_kept(wrong: Bools, score: Floats, risk: float) -> int:
    """In hindsight: the most answers that a threshold keeps with at most `risk` of them wrong."""
    kept, errors = kept_and_errors(wrong, score, np.unique(score[~np.isnan(score)]))
    return int(kept[errors <= risk * kept + 1e-9].max(initial=0))


def p_values(kept: Ints, errors: Ints, risk: float) -> Floats:
    """The exact binomial chance of so few errors, were the true rate as high as `risk`."""
    return np.where(kept > 0, bdtr(errors, np.maximum(kept, 1), risk), 1.0)


def candidates(wrong: Bools, chance: Floats, risk: float) -> tuple[Floats, list[int]]:
    """From the answers that were fitted on: rising thresholds, and where to begin testing them.

    The strictest keep too few answers to pass any test. So one start is where the evidence is
    strongest here, and the other keeps half as many, in case the fit flatters these answers.
    """
    finite = chance[~np.isnan(chance)]
    shares = np.arange(1, THRESHOLDS) / THRESHOLDS
    inner = np.quantile(finite, shares, method="inverted_cdf") if len(finite) else np.empty(0)
    thresholds = np.unique([*inner, 1.0])
    kept, errors = kept_and_errors(wrong, chance, thresholds)
    evidence = (risk * kept - errors) / np.sqrt(np.maximum(kept, 1))
    best = int(evidence.argmax())
    return thresholds, [int(np.searchsorted(kept, kept[best] / 2)), best]


def most_generous(p: Floats, starts: list[int], level: float) -> int | None:
    """The last threshold that passes, with the family-wise error held at 1 - `level`.

    This is Learn then Test (Angelopoulos et al. 2021) with the fallback procedure (Wiens 2003):
    each start gets an equal part of the error, and a test that passes hands its part to the next.
    """
    allowed, found = 0.0, None
    for place, value in enumerate(p):
        allowed += starts.count(place) * (1 - level) / len(starts)
        if allowed and value <= allowed:
            found = place
        else:
            allowed = 0
    return found


def kept_needed(rate: float, risk: float, level: float) -> int | None:
    """About how many kept answers with this error rate would pass. None if millions would not."""
    sizes = np.unique(np.geomspace(1, 1e7, 2000).astype(np.int64))
    passing = p_values(sizes, np.ceil(rate * sizes).astype(np.int64), risk) <= (1 - level) / 2
    return int(sizes[passing.argmax()]) if passing.any() else None


@dataclass(frozen=True, eq=False)
class Reliability:
    """Stated chances of being wrong against what happened, in the filled tenths of 0 to 1."""

    n: Ints
    stated: Floats
    observed: Floats
    brier: float
    constant_brier: float
    """Of always stating the error rate, which is the figure to beat."""

    @classmethod
    def of(cls, wrong: Bools, chance: Floats) -> "Reliability":
        bins = np.minimum(chance * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(np.intp)
        n = np.bincount(bins)
        stated, observed = (
            np.bincount(bins, values)[n > 0] / n[n > 0] for values in (chance, wrong)
        )
        return cls(
            n[n > 0], stated, observed, np.mean((chance - wrong) ** 2).item(), wrong.var().item()
        )

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return math.fsum(self.n * np.abs(self.stated - self.observed)) / int(self.n.sum())
