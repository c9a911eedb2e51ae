"""Compute AUROC, AUPRC, AURC and PRR for many scores and many resamples at once.

AURC is the area under the risk-coverage curve: the mean, over every t, of the error rate among the
t answers with the lowest scores. PRR, the prediction-rejection ratio, rescales AURC so that a
random order gets 0 and the best order gets 1.

`bootstrap.py` calls `ranking_metrics`, for a whole sample or for one length bin. A resample only
changes how often each item counts, so the items are sorted just once by each score. Every metric is
then a sum over the wrong answers, of a term that depends on how many answers score lower.

In shapes, n is the number of items, w of wrong items, k of scores and R of resamples. H[t] is the
harmonic number 1 + 1/2 + ... + 1/t.
"""

from collections.abc import Collection
from functools import lru_cache
from math import isqrt
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

# The work is done in chunks of about this many counts, which fit in a processor's cache.
_COUNTS_PER_CHUNK = 250_000
# A chunk has at least this many resamples, so that each NumPy call has enough to work on.
_MIN_RESAMPLES_PER_CHUNK = 32
# For resamples smaller than this, the sum of two ranks fits in int16, which is faster than int32.
_INT16_SIZE_LIMIT = 2**14


def ratio(numerator: Floats | Ints, denominator: Floats | Ints) -> Floats:
    """Divide element by element, with NaN wherever the denominator is not above 0."""
    result = np.full(numerator.shape, np.nan)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def ranking_metrics(
    wrong: Bools, scores: Floats, counts: Ints, metrics: Collection[str]
) -> dict[str, Floats]:
    """Compute the given metrics of each score in each resample.

    Args:
        wrong: [n] Whether each answer is wrong.
        scores: [k, n] The scores, without NaN.
        counts: [n, R] How often each item is in each resample.
        metrics: Any of `auroc`, `auprc`, `aurc` and `prr`.

    Returns:
        For each metric its values [k, R], which are NaN where it is undefined.
    """
    n_answers = counts.sum(axis=0, dtype=np.int64)  # [R]
    n_wrong = counts[wrong].sum(axis=0, dtype=np.int64)
    sums = _sum_in_chunks(
        wrong, scores, counts, n_answers=n_answers, n_wrong=n_wrong, metrics=metrics
    )
    results = metrics_from_sums(sums, n_answers=n_answers, n_wrong=n_wrong)
    return {metric: results[metric] for metric in metrics}


def metrics_from_sums(sums: Floats, *, n_answers: Ints, n_wrong: Ints) -> dict[str, Floats]:
    """Compute all four metrics, each [k, R], from three sums over the wrong answers.

    Args:
        sums: [3, k, R] The sums that `_SortedItems.sum_over_wrong` describes.
        n_answers: [R] The size of each resample.
        n_wrong: [R] The number of wrong answers in each resample.
    """
    rank_sums, precision_sums, harmonic_sums = sums
    n_right = n_answers - n_wrong
    # `bit_length` picks a table that is just long enough: t goes up to the next power of two.
    harmonic = harmonic_tables(int(n_answers.max()).bit_length()).harmonic

    # This is the Mann-Whitney formula. The rank sum counts every answer below a wrong one twice,
    # and every tied one once. The wrong answers account for n_wrong**2 of that among themselves.
    auroc = ratio(rank_sums - n_wrong**2, 2 * n_wrong * n_right)

    auprc = ratio(precision_sums, n_wrong)

    # A wrong answer adds 1/t to the error rate of the lowest t answers, for every t from its rank
    # on. In all it adds H[n_answers] - H[rank - 1]. Clipping only removes rounding errors.
    error_rate_sums = n_wrong * harmonic[n_answers] - harmonic_sums
    aurc = np.clip(ratio(error_rate_sums, n_answers), 0, 1)

    # A gain is how far an AURC lies below that of a random order, which is the error rate. The best
    # order puts every wrong answer last. Both gains are multiplied by n_answers.
    gain = n_wrong - n_answers * aurc
    # In the best order, the lowest t answers have the error rate (t - n_right) / t for each t above
    # n_right. Summing that and subtracting it from n_wrong gives this.
    best_gain = n_right * (harmonic[n_answers] - harmonic[n_right])
    prr = ratio(gain, best_gain)

    return {"auroc": auroc, "auprc": auprc, "aurc": aurc, "prr": prr}


def _sum_in_chunks(
    wrong: Bools,
    scores: Floats,
    counts: Ints,
    *,
    n_answers: Ints,
    n_wrong: Ints,
    metrics: Collection[str],
) -> Floats:
    """Compute `_SortedItems.sum_over_wrong` [3, k, R], for a few scores and resamples at a time."""
    n_scores, n_items = scores.shape
    n_resamples = counts.shape[1]
    sums = np.zeros((3, n_scores, n_resamples))
    if not wrong.any():
        return sums

    count_type = np.int16 if n_answers.max() < _INT16_SIZE_LIMIT else np.int32
    counts = counts.astype(count_type, copy=False)
    sorted_items = _SortedItems(wrong, scores)

    resamples_per_chunk = max(_MIN_RESAMPLES_PER_CHUNK, _COUNTS_PER_CHUNK // n_items)
    counts_per_score = n_items * min(resamples_per_chunk, n_resamples)
    scores_per_chunk = max(1, _COUNTS_PER_CHUNK // counts_per_score)
    for first_resample in range(0, n_resamples, resamples_per_chunk):
        resamples = slice(first_resample, first_resample + resamples_per_chunk)
        chunk_counts = np.ascontiguousarray(counts[:, resamples])
        for first_score in range(0, n_scores, scores_per_chunk):
            score_rows = slice(first_score, first_score + scores_per_chunk)
            sums[:, score_rows, resamples] = sorted_items.sum_over_wrong(
                score_rows,
                chunk_counts,
                n_answers=n_answers[resamples],
                n_wrong=n_wrong[resamples],
                metrics=metrics,
            )
    return sums


class _SortedItems:
    """The items in rising order of each score, and the positions of the wrong ones in that order.

    A *tie group* is a stretch of items with the same score. An item that ties with no other is a
    group by itself.

    Attributes:
        items: [k, n] The indices of all items, in rising order of each score.
        wrong_items: [k, w] The indices of the wrong items, in the same order.
        group_starts: [k, w] For each wrong item, the position at which its tie group starts.
        group_stops: [k, w] For each wrong item, the position just after its tie group.
        wrong_before_group: [k, w] For each wrong item, the number of wrong items that score lower.
    """

    def __init__(self, wrong: Bools, scores: Floats) -> None:
        n_scores, n_items = scores.shape
        self.items = np.argsort(scores, axis=1)
        sorted_scores = np.take_along_axis(scores, self.items, axis=1)
        is_wrong = wrong[self.items]  # [k, n]

        score_changes = sorted_scores[:, 1:] != sorted_scores[:, :-1]
        is_group_first = np.ones((n_scores, n_items), bool)
        is_group_first[:, 1:] = score_changes
        is_group_last = np.ones((n_scores, n_items), bool)
        is_group_last[:, :-1] = score_changes

        # A running maximum carries the start of each group forward to all its items. A running
        # minimum from the right carries its stop backward.
        positions = np.arange(n_items)
        start_marks = np.where(is_group_first, positions, 0)
        starts = np.maximum.accumulate(start_marks, axis=1)
        stop_marks = np.where(is_group_last, positions + 1, n_items)
        stops = np.minimum.accumulate(stop_marks[:, ::-1], axis=1)[:, ::-1]

        wrong_before_item = is_wrong.cumsum(axis=1) - is_wrong
        wrong_before_group = np.take_along_axis(wrong_before_item, starts, axis=1)

        # Every row has the same number of wrong items, so selecting them leaves [k, w].
        self.wrong_items = self.items[is_wrong].reshape(n_scores, -1)
        self.group_starts = starts[is_wrong].reshape(n_scores, -1)
        self.group_stops = stops[is_wrong].reshape(n_scores, -1)
        self.wrong_before_group = wrong_before_group[is_wrong].reshape(n_scores, -1)

    def sum_over_wrong(
        self,
        score_rows: slice,
        counts: Ints,
        *,
        n_answers: Ints,
        n_wrong: Ints,
        metrics: Collection[str],
    ) -> Floats:
        """Compute the three sums over the wrong answers from which the metrics follow.

        Args:
            score_rows: Which of the scores to use.
            counts: [n, R] How often each item is in each resample.
            n_answers: [R] The size of each resample.
            n_wrong: [R] The number of wrong answers in each resample.
            metrics: The metrics that are wanted. A sum that none of them needs is left at 0.

        Returns:
            [3, k, R] The sums of these three terms, in this order:
            for AUROC, the number of answers that score lower plus the number that score no higher;
            for AUPRC, the share of wrong answers among those that score at least as high;
            for AURC and PRR, H[rank - 1], where the lowest score has rank 1.
        """
        starts = self.group_starts[score_rows]
        stops = self.group_stops[score_rows]
        wrong_items = self.wrong_items[score_rows]
        has_ties = (stops - starts > 1).any()

        # These arrays are [k, w, R]. They describe each wrong item in each resample.
        wrong_counts = counts.take(wrong_items, axis=0)
        weights = wrong_counts.astype(np.float64)
        prefix_sums = _PrefixSums(counts, self.items[score_rows])
        n_lower = prefix_sums.before(starts)
        # Without ties, only an item's own copies have its score, which saves a look-up.
        n_no_higher = prefix_sums.before(stops) if has_ties else n_lower + wrong_counts

        sums = np.zeros((3, len(starts), counts.shape[1]))
        if "auroc" in metrics:
            rank_terms = (n_lower + n_no_higher).astype(np.float64)
            sums[0] = np.einsum("kwr,kwr->kr", weights, rank_terms)

        if "auprc" in metrics:
            wrong_prefix_sums = _PrefixSums(counts, wrong_items)
            n_wrong_lower = wrong_prefix_sums.before(self.wrong_before_group[score_rows])
            # The totals are cast so that the large arrays keep their small integer type.
            n_wrong_no_lower = n_wrong.astype(counts.dtype) - n_wrong_lower
            n_no_lower = n_answers.astype(counts.dtype) - n_lower
            precision = n_wrong_no_lower.astype(np.float64)
            precision /= np.maximum(n_no_lower, 1)
            sums[1] = np.einsum("kwr,kwr->kr", weights, precision)

        if "aurc" in metrics or "prr" in metrics:
            # The difference of two cumulative sums is the sum of H[rank - 1] over all ranks of
            # the tie group. No index is out of range; "clip" only spares NumPy the check.
            cumulative = harmonic_tables(int(n_answers.max()).bit_length()).cumulative
            harmonic_terms = cumulative.take(n_no_higher.astype(np.intp), mode="clip")
            harmonic_terms -= cumulative.take(n_lower.astype(np.intp), mode="clip")
            if has_ties:
                # Every order of tied answers is equally likely, so an item gets the part of the
                # group's sum that its copies make up. Without ties, that part is the whole.
                group_sizes = n_no_higher - n_lower
                harmonic_terms *= weights / np.maximum(group_sizes, 1)
            sums[2] = harmonic_terms.sum(axis=1)
        return sums


class _PrefixSums:
    """The running totals of the items' counts, along each of k orders of the items.

    This gives what `np.cumsum` would, but faster, since `np.cumsum` works through one resample at
    a time. It uses square-root decomposition. Each order is cut into about sqrt(m) blocks of about
    sqrt(m) slots. One vectorised addition then advances all blocks, orders and resamples by a slot.

    Args:
        counts: [n, R] How often each item is in each resample.
        orders: [k, m] For each score, the indices of m items.
    """

    def __init__(self, counts: Ints, orders: Ints) -> None:
        n_orders, n_items = orders.shape
        n_resamples = counts.shape[1]
        block_size = isqrt(n_items) + 1
        n_blocks = block_size

        # The items are shifted right by one, so that a running total at position p covers the items
        # before p. Position 0 and the unused positions at the end hold item 0 as a filler.
        padded_orders = np.zeros((n_orders, n_blocks * block_size), orders.dtype)
        padded_orders[:, 1 : n_items + 1] = orders
        items_by_slot = padded_orders.reshape(n_orders, n_blocks, block_size).transpose(2, 0, 1)
        totals = counts.take(items_by_slot, axis=0)  # [slot, k, block, R]
        totals[0, :, 0] = 0  # The filler at position 0 must not count.

        # First sum within each block.
        for slot in range(1, block_size):
            totals[slot] += totals[slot - 1]

        # Then add the total of all earlier blocks. A block's total is in its last slot.
        earlier_blocks = np.zeros((n_blocks, n_orders, n_resamples), counts.dtype)
        for block in range(1, n_blocks):
            previous_total = totals[-1, :, block - 1]
            np.add(earlier_blocks[block - 1], previous_total, out=earlier_blocks[block])
        totals += np.ascontiguousarray(earlier_blocks.swapaxes(0, 1))

        self._totals = totals

    def before(self, positions: Ints) -> Ints:
        """Return the total count [k, w, R] of the items before each of `positions` [k, w]."""
        block_size, n_orders, n_blocks, n_resamples = self._totals.shape
        block, slot = np.divmod(positions, block_size)
        order = np.arange(n_orders)[:, None]
        # This is `self._totals[slot, order, block]`. One `take` of whole rows is faster.
        flat_index = (slot * n_orders + order) * n_blocks + block
        return self._totals.reshape(-1, n_resamples).take(flat_index, axis=0)


class HarmonicTables(NamedTuple):
    """Look-up tables of harmonic numbers, indexed by t from 0."""

    harmonic: Floats
    """H[t], where H[0] is 0."""
    cumulative: Floats
    """H[0] + H[1] + ... + H[t - 1], which equals t * (H[t] - 1)."""


@lru_cache(maxsize=8)
def harmonic_tables(bits: int) -> HarmonicTables:
    """Build the tables for every t below 2**bits. With powers of two, few tables need caching."""
    t = np.arange(2**bits)
    harmonic = np.concatenate([[0.0], np.cumsum(1 / t[1:])])
    return HarmonicTables(harmonic=harmonic, cumulative=t * (harmonic - 1))
