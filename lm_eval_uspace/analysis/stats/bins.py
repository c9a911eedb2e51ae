"""The length bins, for many resamples at once."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

BINS = 10
MIN_BIN = 20
LOW_USABLE_SHARE = 0.75
"""With fewer of the items in usable bins, a reader is warned."""
_INNER_QUANTILES = np.linspace(0, 1, BINS + 1)[1:-1]


def resampled_bins(length: Floats, counts: Ints) -> Iterator[tuple[slice, Ints]]:
    """For each bin, the items that some resample has in it, and their [m, R] counts there.

    `length` [n] is sorted, and `counts` [n, R] says how often each item is in each resample. A bin
    holds lower <= length < upper, and the last includes its upper edge.
    """
    cuts = np.searchsorted(length, _inner_edges(length, counts))
    cuts = np.pad(cuts, ((1, 1), (0, 0)), constant_values=((0, len(length)), (0, 0)))
    for first, last in pairwise(cuts):
        if (first < last).any():
            places = np.arange(first.min(), last.max())[:, None]
            items = slice(first.min(), last.max())
            yield items, counts[items] * ((places >= first) & (places < last))


def length_bins(length: Floats) -> Ints:
    """[n] Each item's bin in the sample itself, which is the number of edges that it reaches."""
    if not len(length):
        return np.zeros(0, np.intp)
    edges = _inner_edges(np.sort(length), np.ones((len(length), 1), np.intp))[:, 0]
    return np.searchsorted(edges, length, "right")


def usable_bins(size: Ints, errors: Ints, metric: str) -> Bools:
    """Whether each bin is large enough, and has the answers that the raw `metric` needs."""
    defined = {"auroc": (errors > 0) & (errors < size), "auprc": errors > 0, "aurc": size > 0}
    return (size >= MIN_BIN) & defined[metric]


def bin_sizes(wrong: Bools, length: Floats, metric: str = "auroc") -> tuple[Ints, Bools]:
    """[BINS] How many items each bin holds, and whether the control uses it."""
    bins = length_bins(length)
    size = np.bincount(bins, minlength=BINS)
    return size, usable_bins(size, np.bincount(bins[wrong], minlength=BINS), metric)


def usable_share(wrong: Bools, length: Floats) -> float:
    """The share of items in the bins that length-controlled AUROC uses."""
    size, usable = bin_sizes(wrong, length)
    return float(size[usable].sum() / len(wrong)) if len(wrong) else np.nan


def is_one_bin(wrong: Bools, length: Floats) -> bool:
    """Whether there is a controlled figure, and it is just the raw one."""
    size, usable = bin_sizes(wrong, length)
    return bool(usable.any() and (size > 0).sum() == 1)


def collapse_of_bins(wrong: Bools, length: Floats) -> str | None:
    """What a reader must know if ties in length leave fewer than ten bins."""
    size, usable = bin_sizes(wrong, length)
    if is_one_bin(wrong, length) and length.min() == length.max():
        return (
            "all answers are equally long, as in multiple choice, so length control has nothing to "
            "control. There is one bin, and auroc_lc is the raw figure"
        )
    if is_one_bin(wrong, length):
        return (
            f"so many lengths tie that the {BINS} bins collapse to one bin. auroc_lc therefore "
            "controls nothing: it is the raw figure"
        )
    if not usable.any() or size.all():
        return None
    return (
        f"tied lengths leave {(size > 0).sum()} bins in place of {BINS}, the largest with "
        f"{size.max() / size.sum():.0%} of the items. auroc_lc controls no length within a bin"
    )


def _inner_edges(length: Floats, counts: Ints) -> Floats:
    """[9, R] `np.quantile` of each resample of the sorted `length`.

    The arithmetic is NumPy's to the last bit, since rounding decides the bin of an item that
    lies on an edge.
    """
    size, width = counts.shape
    # One running count through all resamples lets one search serve them all.
    running = np.cumsum(counts.T, dtype=np.int64)
    before = np.append(0, running[size - 1 : -1 : size])
    last = np.maximum(running[size - 1 :: size] - before - 1, 0)
    position = last * _INNER_QUANTILES[:, None]
    index = position.astype(np.intp)
    below, above = (
        length.take(
            running.searchsorted(before + rank, "right") - size * np.arange(width), mode="clip"
        )
        for rank in (index, np.minimum(index + 1, last))
    )
    part, gap = position - index, above - below
    return np.where(part < 0.5, below + gap * part, above - gap * (1 - part))


def random_auprc(wrong: Bools, length: Floats) -> float:
    """The length-controlled AUPRC that a random order is expected to get in the same bins.

    It lies above the error rate, and the more so the smaller the bins are.
    """
    size, usable = bin_sizes(wrong, length, "auprc")
    if not usable.any():
        return np.nan
    bins = length_bins(length)
    n, errors = size[usable], np.bincount(bins[wrong], minlength=BINS)[usable]
    harmonic = np.cumsum(1 / np.arange(1, n.max() + 1))[n - 1]
    # An error at rank k has k - 1 answers above it, each an error with a chance of this.
    others = (errors - 1) / (n - 1)
    return float(np.average(others + (1 - others) * harmonic / n, weights=n))
