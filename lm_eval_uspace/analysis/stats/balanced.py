"""The balanced control: within a length bin, pairs count alike whichever answer is the longer.

A resample only changes how often each item counts. So the pairs are laid out once, and all
resamples are weighed against them together. Items are halved by length: between the halves it is
known which answer is longer, and those pairs are counted from ranks. That makes it n log n.
"""

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.ranking import ratio

LONGER, SHORTER, EQUAL = range(3)
"""What the wrong answer of a pair is."""
# Up to this many items, one matrix product over all their pairs is faster than halving again.
_MOST_BY_PRODUCT = 512
Weights = NDArray[np.float32]


def balanced_lead(wrong: Bools, length: Floats, scores: Floats, counts: Ints) -> Floats:
    """[k, R] One bin's balanced AUROC on a scale from -1 to 1, or NaN where it has none.

    Centred on 0, a function of length alone stays exactly there. The items are sorted by length.
    """
    # As a score, the label itself wins every pair, and so counts them.
    leads = _leads(wrong, length, np.vstack([wrong, scores]), counts.astype(np.float32))
    return _bin_value(leads[:, 1:], leads[:, 0])


def _bin_value(leads: Floats, pairs: Floats) -> Floats:
    """[k, R] from -1 to 1, from [3, k, R] and [3, R]."""
    means = ratio(leads, np.broadcast_to(pairs[:, None], leads.shape))
    equal = ratio(pairs[EQUAL], pairs.sum(axis=0))
    both = equal * np.nan_to_num(means[EQUAL]) + (1 - equal) * (means[LONGER] + means[SHORTER]) / 2
    return np.where(np.isnan(both), means[EQUAL], both)


def _leads(wrong: Bools, length: Floats, scores: Floats, weights: Weights) -> Floats:
    """[3, k, R] For each kind of pair, those that the wrong answer wins minus those it loses.

    The items are sorted by length.
    """
    leads = np.zeros((3, len(scores), weights.shape[1]))
    if length[0] == length[-1]:
        leads[EQUAL] = _lead(scores[:, wrong], weights[wrong], scores[:, ~wrong], weights[~wrong])
    elif len(length) <= _MOST_BY_PRODUCT:
        longer = _signs(length[wrong], length[~wrong])
        wins = _signs(scores[:, wrong], scores[:, ~wrong])
        of_right, of_wrong = weights[~wrong], weights[wrong]
        for kind, sign in ((LONGER, 1), (SHORTER, -1), (EQUAL, 0)):
            # Few pairs are equally long, so most rows and columns drop out there.
            rows, columns = ((longer == sign).any(axis) for axis in (1, 0))
            if rows.any():
                pairs = (wins * (longer == sign))[:, rows][:, :, columns]
                beaten = pairs.reshape(-1, pairs.shape[2]) @ of_right[columns]
                beaten = beaten.reshape(len(scores), -1, weights.shape[1])
                leads[kind] = np.einsum("kwr,wr->kr", beaten, of_wrong[rows])
    else:
        steps = np.flatnonzero(np.diff(length)) + 1
        is_long = np.arange(len(length)) >= steps[np.abs(steps - len(length) / 2).argmin()]
        for half in (is_long, ~is_long):
            leads += _leads(wrong[half], length[half], scores[:, half], weights[half])
        for kind, half in ((LONGER, is_long), (SHORTER, ~is_long)):
            wrongs, rights = wrong & half, ~wrong & ~half
            leads[kind] += _lead(
                scores[:, wrongs], weights[wrongs], scores[:, rights], weights[rights]
            )
    return leads


def _signs(first: Floats, second: Floats) -> Weights:
    """Of first minus second, for every pair. Two infinite scores tie."""
    left, right = first[..., :, None], second[..., None, :]
    return (left > right).astype(np.float32) - (left < right)


def _lead(wrongs: Floats, wrong_weights: Weights, rights: Floats, right_weights: Weights) -> Floats:
    """[k, R] Over all pairs of these wrong and these right answers."""
    leads = np.zeros((len(wrongs), wrong_weights.shape[1]))
    # float32 holds counts exactly up to 16 million.
    below = np.zeros((len(right_weights) + 1, right_weights.shape[1]), np.float32)
    for index, (own, others) in enumerate(zip(wrongs, rights, strict=True)):
        order = np.argsort(others)
        np.cumsum(right_weights[order], axis=0, out=below[1:])
        won, not_lost = (np.searchsorted(others[order], own, side) for side in ("left", "right"))
        lead = below[won] + below[not_lost] - below[-1]
        leads[index] = np.einsum("wr,wr->r", lead, wrong_weights, dtype=np.float64)
    return leads
