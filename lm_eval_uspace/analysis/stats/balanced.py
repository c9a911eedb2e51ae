"""The balanced control: within a length bin, pairs count alike whichever answer is the longer.

A resample only changes how often each item counts. So the pairs are laid out once, and all
resamples are weighed against them together. Items are halved by length: between the halves it is
known which answer is longer, and those pairs are counted from ranks. That makes it n log n.
"""

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints, Observations
from lm_eval_uspace.analysis.stats.bins import BINS, MIN_BIN, length_bins
from lm_eval_uspace.analysis.stats.counting import times_drawn
from lm_eval_uspace.analysis.stats.ranking import ratio

LONGER, SHORTER, EQUAL = range(3)
"""What the wrong answer of a pair is."""
# Up to this many items, one matrix product over all their pairs is faster than halving again.
_MOST_BY_PRODUCT = 512
Weights = NDArray[np.float32]


def balanced_auroc(data: Observations, draws: Ints) -> Floats:
    """[k, R] from [R, n] item indices. NaN where no bin can be used."""
    values = np.full((len(data.scores), len(draws)), np.nan)
    alike: dict[bytes, list[int]] = {}
    for index, score in enumerate(data.scores):
        if not np.isnan(score).all():
            alike.setdefault(np.isnan(score).tobytes(), []).append(index)
    counts = times_drawn(draws).T.astype(np.float32)
    for indices in alike.values():
        present = ~np.isnan(data.scores[indices[0]])
        bins = np.full(draws.shape, BINS, np.int8)
        drawn = length_bins(data.length.take(draws), present.take(draws))
        np.put_along_axis(bins, draws, drawn, axis=1)
        # As a score, the label itself wins every pair, and so counts them.
        scores = np.vstack([data.wrong, data.scores[indices]])
        values[indices] = _mean_over_bins(data, scores, counts, np.ascontiguousarray(bins.T))
    return values


def _mean_over_bins(data: Observations, scores: Floats, counts: Weights, bins: Ints) -> Floats:
    by_length = np.argsort(data.length, kind="stable")
    total, weight = np.zeros((len(scores) - 1, counts.shape[1])), np.zeros(counts.shape[1])
    for number in range(BINS):
        items = by_length[(bins == number).any(axis=1)[by_length]]
        if not len(items):
            continue
        weights = counts[items] * (bins[items] == number)
        leads = _leads(data.wrong[items], data.length[items], scores[:, items], weights)
        value, size = _bin_value(leads[:, 1:], leads[:, 0]), weights.sum(axis=0, dtype=np.float64)
        used = (size >= MIN_BIN) & ~np.isnan(value[0])
        total += np.where(used, value * size, 0)
        weight += used * size
    # Leads are centred on 0, so that a function of length alone gives exactly one half.
    return 0.5 + ratio(total, np.broadcast_to(weight, total.shape)) / 2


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
        for kind, sign in ((LONGER, 1), (SHORTER, -1), (EQUAL, 0)):
            if (longer == sign).any():
                beaten = (wins * (longer == sign)) @ weights[~wrong]
                leads[kind] = np.einsum("kwr,wr->kr", beaten, weights[wrong])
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
