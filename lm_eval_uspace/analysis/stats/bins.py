"""The length bins of the length control.

The answers are divided into ten bins at the deciles of their lengths. A bin holds the lengths from
its lower edge up to, but not including, its upper edge. The last bin includes its upper edge too.
Tied lengths can make edges coincide, and so leave some bins empty.

The bootstrap bins many resamples at once with `resampled_bins` or `bin_boundaries`, and averages
the bins with `mean_over_bins`. For a large sample, it saves time by rounding the bins' edges with
`AnchoredEdges`. `length_bins` and the functions that call it describe the bins of the original
sample, for the report and lm-eval's table.

Messages call the length-controlled AUROC `auroc_lc`. In shapes, n is the number of items and R the
number of resamples.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.ranking import ratio

BINS = 10
MIN_BIN_SIZE = 20
"""The fewest items that a bin must hold to be *usable*. `usable_bins` has the other conditions."""
LOW_USABLE_SHARE = 0.75
"""The report warns its reader if a smaller share of the items than this lies in usable bins."""

# The quantiles 0.1, 0.2, ..., 0.9, at which one bin ends and the next begins.
_INNER_QUANTILES = np.linspace(0, 1, BINS + 1)[1:-1]


class ResampledBin(NamedTuple):
    """One length bin in all resamples. Its edges differ from one resample to the next."""

    items: slice
    """The shortest slice of sorted items that covers the bin in all resamples. It has m items."""
    counts: Ints
    """[m, R] How often each of those items is in this bin, in each resample."""


def resampled_bins(length: Floats, counts: Ints) -> Iterator[ResampledBin]:
    """Bin each resample at its own deciles, and yield the bins from the shortest to the longest.

    Args:
        length: [n] The answers' lengths, which must be in rising order.
        counts: [n, R] How often each item is in each resample.
    """
    for starts, stops in pairwise(bin_boundaries(length, counts)):
        is_always_empty = (starts >= stops).all()
        if not is_always_empty:
            yield resampled_bin(counts, starts, stops)


def resampled_bin(counts: Ints, starts: Ints, stops: Ints) -> ResampledBin:
    """Return the bin that covers the items from `starts` [R] up to `stops` [R] in each resample."""
    items = slice(starts.min(), stops.max())
    positions = np.arange(items.start, items.stop)[:, None]  # [m, 1]
    is_inside = (positions >= starts) & (positions < stops)  # [m, R]
    return ResampledBin(items, counts[items] * is_inside)


def bin_boundaries(length: Floats, counts: Ints) -> Ints:
    """Return where each resample's bins start and stop in the sorted `length`, as [BINS + 1, R].

    In resample r, bin b covers the items from `boundaries[b, r]` up to `boundaries[b + 1, r]`.
    """
    n_items, n_resamples = counts.shape
    boundaries = np.zeros((BINS + 1, n_resamples), np.intp)
    # A bin starts at the first item whose length is at least the bin's lower edge.
    boundaries[1:-1] = np.searchsorted(length, _inner_edges(length, counts))
    boundaries[-1] = n_items
    return boundaries


class AnchoredEdges:
    """Rounds the resamples' bin edges to a few positions, so that many resamples share their bins.

    The approximate bootstrap for large samples then does its costly work once for each distinct
    bin, and not once for each resample.

    A resample's edges lie up to about sqrt(n) items away from those of the original sample. If few
    lengths tie, this shift only moves a few items to a neighbouring bin, and barely changes the
    mean over the bins. But an edge can also jump over a large group of equal lengths, which does
    change the mean. Such groups are common if `length` holds a control with few distinct values,
    such as a question's difficulty.

    So each edge of a resample is moved to the nearest *anchor*. The anchors are the edges of the
    original sample, and both ends of each large group of equal lengths. They are unrelated to the
    anchor words of the basis.

    Args:
        length: [n] The answers' lengths, which must be in rising order.
    """

    def __init__(self, length: Floats) -> None:
        n_items = len(length)
        every_item_once = np.ones((n_items, 1), np.int16)
        sample_boundaries = bin_boundaries(length, every_item_once)[:, 0]

        _, starts, sizes = np.unique(length, return_index=True, return_counts=True)
        # Across resamples, an edge's position has a standard deviation of at most sqrt(n) / 2
        # items. A group of equal lengths is large if it spans at least four standard deviations.
        is_large = sizes >= 2 * np.sqrt(n_items)
        large_starts = starts[is_large]
        large_stops = large_starts + sizes[is_large]
        self._anchors = np.unique(np.concatenate([sample_boundaries, large_starts, large_stops]))

    def snap(self, boundaries: Ints) -> Ints:
        """Move each position in the result of `bin_boundaries` to the nearest anchor."""
        # A position between midpoints i - 1 and i is nearest to anchor i.
        midpoints = (self._anchors[:-1] + self._anchors[1:]) / 2
        return self._anchors[np.searchsorted(midpoints, boundaries)]


def mean_over_bins(bin_values: Sequence[Floats] | Floats, sizes: Ints) -> Floats:
    """Average a metric over the bins, weighted by the bins' `sizes` [bins, R].

    `bin_values` holds an array [scores, R] for each bin, and the result is [scores, R]. A bin is
    left out if it has fewer than `MIN_BIN_SIZE` items, or if its value is NaN. The mean is NaN if
    no bin remains.
    """
    values = np.array(bin_values)  # [bins, scores, R]
    large_enough_sizes = np.where(sizes >= MIN_BIN_SIZE, sizes, 0)
    has_value = ~np.isnan(values)
    weights = large_enough_sizes[:, None] * has_value  # [bins, scores, R]
    # `ratio` divides, with NaN where the weights sum to 0.
    shares = ratio(weights, weights.sum(axis=0))
    return (np.nan_to_num(values) * shares).sum(axis=0)


def length_bins(length: Floats) -> Ints:
    """Return each item's bin [n] in the sample itself, as a number from 0 to `BINS` - 1."""
    if len(length) == 0:
        return np.zeros(0, np.intp)
    every_item_once = np.ones((len(length), 1), np.intp)
    edges = _inner_edges(np.sort(length), every_item_once)[:, 0]
    # An item's bin is the number of inner edges that are at or below its length.
    return np.searchsorted(edges, length, side="right")


def usable_bins(sizes: Ints, errors: Ints, metric: str) -> Bools:
    """Return whether each bin is large enough, and holds the answers that a metric needs.

    Args:
        sizes: The number of items in each bin.
        errors: The number of wrong answers in each bin.
        metric: `auroc`, `auprc` or `aurc`.
    """
    has_wrong_answer = errors > 0
    has_right_answer = errors < sizes
    is_defined = {
        "auroc": has_wrong_answer & has_right_answer,
        "auprc": has_wrong_answer,
        "aurc": sizes > 0,
    }
    return (sizes >= MIN_BIN_SIZE) & is_defined[metric]


def bin_sizes(wrong: Bools, length: Floats, metric: str = "auroc") -> tuple[Ints, Bools]:
    """Return the number of items in each bin, and whether each bin is usable for `metric`."""
    bins = length_bins(length)
    sizes = np.bincount(bins, minlength=BINS)
    errors = np.bincount(bins[wrong], minlength=BINS)
    return sizes, usable_bins(sizes, errors, metric)


def usable_share(wrong: Bools, length: Floats) -> float:
    """Return the share of the items that lie in the bins that length-controlled AUROC uses."""
    if len(wrong) == 0:
        return np.nan
    sizes, is_usable = bin_sizes(wrong, length)
    return float(sizes[is_usable].sum() / len(wrong))


def is_one_bin(wrong: Bools, length: Floats) -> bool:
    """Return whether all items share one bin, so that the controlled AUROC equals the raw AUROC.

    The result is False if that bin is not usable, because there is then no controlled AUROC.
    """
    sizes, is_usable = bin_sizes(wrong, length)
    return bool(is_usable.any() and np.count_nonzero(sizes) == 1)


def collapsed_bins_note(wrong: Bools, length: Floats) -> str | None:
    """Return a note for the user if tied lengths leave fewer than ten bins.

    The result is None if all bins are filled, or if there is no length-controlled AUROC at all.
    """
    if is_one_bin(wrong, length):
        if length.min() == length.max():
            return (
                "all answers are equally long, as in multiple choice, so length control has "
                "nothing to control. There is one bin, and auroc_lc is the raw number"
            )
        return (
            f"so many lengths tie that the {BINS} bins collapse to one bin. auroc_lc therefore "
            "controls nothing: it is the raw number"
        )
    sizes, is_usable = bin_sizes(wrong, length)
    n_filled = np.count_nonzero(sizes)
    if not is_usable.any() or n_filled == BINS:
        return None
    return (
        f"tied lengths leave {n_filled} bins in place of {BINS}, the largest with "
        f"{sizes.max() / sizes.sum():.0%} of the items. "
        "auroc_lc does not control for length within a bin"
    )


def random_auprc(wrong: Bools, length: Floats) -> float:
    """Return the length-controlled AUPRC that a random order is expected to get in the same bins.

    The result is higher than the error rate, because the precision at a wrong answer counts that
    answer itself. The difference grows as the bins get smaller.
    """
    all_sizes, is_usable = bin_sizes(wrong, length, "auprc")
    if not is_usable.any():
        return np.nan
    sizes = all_sizes[is_usable]
    errors = np.bincount(length_bins(length)[wrong], minlength=BINS)[is_usable]

    # AUPRC is the mean precision at the wrong answers. A wrong answer at rank t has t - 1 answers
    # above it, each of which is wrong with the chance p. Its expected precision is therefore
    # (1 + (t - 1) p) / t, which is p + (1 - p) / t. Every rank is equally likely, and the mean of
    # 1 / t is the harmonic number 1 + 1/2 + ... + 1/size, divided by the size.
    p = (errors - 1) / (sizes - 1)  # The error rate among the bin's other answers.
    harmonic_numbers = np.cumsum(1 / np.arange(1, sizes.max() + 1))
    harmonic_by_bin = harmonic_numbers[sizes - 1]  # Entry k - 1 is 1 + 1/2 + ... + 1/k.
    expected_auprc = p + (1 - p) * harmonic_by_bin / sizes
    return float(np.average(expected_auprc, weights=sizes))


def _inner_edges(length: Floats, counts: Ints) -> Floats:
    """Compute the nine inner bin edges [9, R] of each resample of the sorted `length`.

    The result is what `np.quantile` gives for each resample: a linear interpolation between the
    two lengths around the quantile. The floating-point operations must match NumPy's exactly,
    because rounding decides the bin of an item that lies on an edge.
    """
    n_items, n_resamples = counts.shape
    # Lay the resamples end to end, so that one `searchsorted` call can find a given rank in every
    # resample. Item i of resample r is then at index r * n + i.
    running_count = np.cumsum(counts.T.ravel(), dtype=np.int64)  # [R * n]
    count_at_end = running_count[n_items - 1 :: n_items]  # [R], at each resample's last item.
    count_at_start = np.append(0, count_at_end[:-1])  # [R]
    resample_offsets = n_items * np.arange(n_resamples)  # [R]

    def length_at(rank: Ints) -> Floats:
        """Return the length at each rank [9, R], where 0 is a resample's shortest answer."""
        # The item at a rank is the first whose running count exceeds that rank. For example, the
        # counts [2, 0, 1] have the running counts [2, 2, 3], so ranks 0, 1, 2 are items 0, 0, 2.
        flat_rank = count_at_start + rank
        flat_indices = running_count.searchsorted(flat_rank, side="right")
        items = flat_indices - resample_offsets
        # Resamples are drawn from the task's whole pool, so one may contain none of these items.
        # Its index is then out of range. Clipping picks an arbitrary length, which is harmless
        # because all bins of that resample are empty.
        return length.take(items, mode="clip")

    resample_sizes = count_at_end - count_at_start  # [R]
    last_rank = np.maximum(resample_sizes - 1, 0)
    exact_rank = last_rank * _INNER_QUANTILES[:, None]  # [9, R]
    whole_rank = exact_rank.astype(np.intp)
    fraction = exact_rank - whole_rank

    below = length_at(whole_rank)
    above = length_at(np.minimum(whole_rank + 1, last_rank))
    gap = above - below
    # NumPy interpolates from whichever of the two lengths is nearer.
    return np.where(fraction < 0.5, below + gap * fraction, above - gap * (1 - fraction))
