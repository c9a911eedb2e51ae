"""Compute AUROC, AUPRC, AURC and PRR for many scores and many resamples at once.

AURC is the area under the risk-coverage curve: the mean, over every t, of the error rate among the
t answers with the lowest scores. PRR, the prediction-rejection ratio, rescales AURC so that a
random order gets 0 and the best order gets 1.

`bootstrap.py` calls `ranking_metrics`, for a whole sample or for one length bin. A resample holds
zero or more copies of each item, and every copy is one answer. Resamples differ only in these
counts, so the items are sorted just once by each score. Each metric is then computed from a sum
with one term for each wrong answer. The term depends on how many answers have a lower score.

In shapes, n is the number of items, w of wrong items, k of scores and R of resamples. H[t] is the
harmonic number 1 + 1/2 + ... + 1/t. The answer with the lowest score has *rank* 1.
"""

from collections.abc import Collection
from functools import lru_cache
from math import isqrt
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

# The work is done in *chunks* of a few scores and resamples. A chunk's array of counts has about
# this many elements, so that it fits in a processor's cache.
_COUNTS_PER_CHUNK = 250_000
# A chunk has at least this many resamples, so that each NumPy call has enough to work on.
_MIN_RESAMPLES_PER_CHUNK = 32
# The counts use int16, which is faster than int32, if every resample has fewer answers than this.
# The limit is half of int16's range of 2**15, because `sum_over_wrong` adds two counts of answers.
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
        wrong: [n] Whether each item is wrong.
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
    # Only the sums for `metrics` were computed, so any other result may be meaningless.
    return {metric: results[metric] for metric in metrics}


def metrics_from_sums(sums: Floats, *, n_answers: Ints, n_wrong: Ints) -> dict[str, Floats]:
    """Compute all four metrics, each [k, R], from three sums over the wrong answers.

    Args:
        sums: [3, k, R] The sums that `_SortedItems.sum_over_wrong` describes.
        n_answers: [R] The size of each resample.
        n_wrong: [R] The number of wrong answers in each resample.
    """
    auroc_sums, precision_sums, harmonic_sums = sums
    n_right = n_answers - n_wrong
    harmonic = _harmonic_tables_up_to(int(n_answers.max())).harmonic

    # This is the Mann-Whitney formula. `auroc_sums` compares each wrong answer with every answer,
    # and gives it 2 points for a higher score and 1 for a tie. AUROC needs only the comparisons
    # with right answers. Any two wrong answers win 2 points between them, and each wins 1 against
    # itself, which adds up to:
    points_among_wrong = n_wrong**2
    auroc = ratio(auroc_sums - points_among_wrong, 2 * n_wrong * n_right)

    auprc = ratio(precision_sums, n_wrong)

    # A wrong answer adds 1/t to the error rate of the lowest t answers, for t = rank, ...,
    # n_answers. Its total is H[n_answers] - H[rank - 1]. Clipping only removes rounding errors.
    error_rate_sums = n_wrong * harmonic[n_answers] - harmonic_sums
    aurc = np.clip(ratio(error_rate_sums, n_answers), 0, 1)

    # PRR is the gain of the score's order divided by the gain of the best order. A *gain* is how
    # much lower the sum of the error rates is than in a random order, where that sum is n_wrong.
    gain = n_wrong - n_answers * aurc
    # The best order puts every wrong answer last. Its error rate is 0 up to t = n_right, and then
    # 1 - n_right / t. These n_wrong rates sum to n_wrong - n_right * (H[n_answers] - H[n_right]).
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

    # A chunk gathers an array of counts [scores, n, resamples]. Fit as many resamples as possible
    # into `_COUNTS_PER_CHUNK`, and then use any remaining room for further scores.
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

        # A running maximum copies each group's start to all its items, and a running minimum from
        # the right does the same for each group's stop. For example, the sorted scores [3, 5, 5, 8]
        # give the starts [0, 1, 1, 3] and the stops [1, 3, 3, 4].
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
            score_rows: Which of the scores to use. In this method, k counts only these scores.
            counts: [n, R] How often each item is in each resample.
            n_answers: [R] The size of each resample.
            n_wrong: [R] The number of wrong answers in each resample.
            metrics: The metrics that are wanted. A sum that none of them needs is left at 0.

        Returns:
            [3, k, R] The sums of three terms, which are defined for each wrong answer:
            0. For AUROC: twice the number of answers that score lower, plus the number of answers
               with the same score (itself included).
            1. For AUPRC: the share of wrong answers among the answers that score at least as high.
            2. For AURC and PRR: H[rank - 1].
        """
        starts = self.group_starts[score_rows]
        stops = self.group_stops[score_rows]
        wrong_items = self.wrong_items[score_rows]
        # Only a wrong item's tie group matters, since the sums have no terms for right answers.
        has_ties = (stops - starts > 1).any()

        # These arrays are [k, w, R]. They describe each wrong item in each resample.
        wrong_counts = counts.take(wrong_items, axis=0)
        weights = wrong_counts.astype(np.float64)  # An item's term counts once for each copy.
        prefix_sums = _PrefixSums(counts, self.items[score_rows])
        n_lower = prefix_sums.before(starts)
        # Without ties, each tie group is just the copies of one item, so no look-up is needed.
        n_lower_or_tied = prefix_sums.before(stops) if has_ties else n_lower + wrong_counts

        sums = np.zeros((3, len(starts), counts.shape[1]))
        if "auroc" in metrics:
            auroc_terms = (n_lower + n_lower_or_tied).astype(np.float64)
            sums[0] = np.einsum("kwr,kwr->kr", weights, auroc_terms)

        if "auprc" in metrics:
            wrong_prefix_sums = _PrefixSums(counts, wrong_items)
            n_wrong_lower = wrong_prefix_sums.before(self.wrong_before_group[score_rows])
            # `n_wrong` and `n_answers` are int64. Without the casts, the large [k, w, R]
            # differences would be int64 too, which is slower.
            n_wrong_higher_or_tied = n_wrong.astype(counts.dtype) - n_wrong_lower
            n_higher_or_tied = n_answers.astype(counts.dtype) - n_lower
            precision = n_wrong_higher_or_tied.astype(np.float64)
            # The divisor can be 0 only for an item with no copies, and its weight is then 0.
            precision /= np.maximum(n_higher_or_tied, 1)
            sums[1] = np.einsum("kwr,kwr->kr", weights, precision)

        if "aurc" in metrics or "prr" in metrics:
            # Sum H[rank - 1] over each tie group. `cumulative[t]` is that sum over the t lowest
            # answers, so subtract its value before the group from its value after the group.
            # All indices are in range, so `mode="clip"` changes no value. It is only for speed.
            cumulative = _harmonic_tables_up_to(int(n_answers.max())).cumulative
            harmonic_terms = cumulative.take(n_lower_or_tied.astype(np.intp), mode="clip")
            harmonic_terms -= cumulative.take(n_lower.astype(np.intp), mode="clip")
            # Without ties, a group is one item's copies, so that item gets the whole sum. With
            # ties, every order is equally likely, so the group's answers share the sum equally. An
            # item with 2 copies in a group of 5 answers gets 2/5 of the sum.
            if has_ties:
                group_sizes = n_lower_or_tied - n_lower
                harmonic_terms *= weights / np.maximum(group_sizes, 1)
            sums[2] = harmonic_terms.sum(axis=1)
        return sums


class _PrefixSums:
    """The running totals of the items' counts, along each of k orders of m items.

    This gives the same totals as `np.cumsum`, which is slower because it handles one resample at a
    time. Each order is laid out as a square grid: about sqrt(m) rows of about sqrt(m) columns. The
    totals are first computed within the rows. That takes one vectorised addition for each column,
    which covers all rows, orders and resamples. Then each row gets the total of the earlier rows.

    Args:
        counts: [n, R] How often each item is in each resample.
        orders: [k, m] For each score, the indices of m items.
    """

    def __init__(self, counts: Ints, orders: Ints) -> None:
        n_orders, n_items = orders.shape
        n_resamples = counts.shape[1]
        n_rows = n_columns = isqrt(n_items) + 1  # This gives at least n_items + 1 positions.

        # The items are shifted right by one, so that a running total at position p covers the items
        # before p. The unused positions hold the index 0 as a filler. Those at the end are never
        # read, and the count at position 0 is set to zero below.
        padded_orders = np.zeros((n_orders, n_rows * n_columns), orders.dtype)
        padded_orders[:, 1 : n_items + 1] = orders
        grid = padded_orders.reshape(n_orders, n_rows, n_columns)
        # The column axis goes first, so that each addition below works on contiguous memory.
        totals = counts.take(grid.transpose(2, 0, 1), axis=0)  # [column, k, row, R]
        totals[0, :, 0, :] = 0  # Position 0 (column 0, row 0) has no items before it.

        # First sum within each row.
        for column in range(1, n_columns):
            totals[column] += totals[column - 1]

        # Then add the total of all earlier rows. A row's total is in its last column.
        row_totals = totals[-1].swapaxes(0, 1)  # [row, k, R]
        earlier_rows = np.zeros((n_rows, n_orders, n_resamples), counts.dtype)  # [row, k, R]
        for row in range(1, n_rows):
            np.add(earlier_rows[row - 1], row_totals[row - 1], out=earlier_rows[row])
        row_offsets = np.ascontiguousarray(earlier_rows.swapaxes(0, 1))  # [k, row, R]
        totals += row_offsets  # Every column of a row gets the same offset.

        self._totals = totals  # [column, k, row, R]

    def before(self, positions: Ints) -> Ints:
        """Return the total count [k, w, R] of the items before each of `positions` [k, w]."""
        n_columns, n_orders, n_rows, n_resamples = self._totals.shape
        row, column = np.divmod(positions, n_columns)
        order = np.arange(n_orders)[:, None]  # [k, 1]
        # This is `self._totals[column, order, row]`, but a `take` with one flat index is faster.
        flat_index = (column * n_orders + order) * n_rows + row
        return self._totals.reshape(-1, n_resamples).take(flat_index, axis=0)


class HarmonicTables(NamedTuple):
    """Look-up tables of harmonic numbers, indexed by t from 0."""

    harmonic: Floats
    """H[t], where H[0] is 0."""
    cumulative: Floats
    """H[0] + H[1] + ... + H[t - 1], which equals t * (H[t] - 1)."""


@lru_cache(maxsize=8)
def harmonic_tables(bits: int) -> HarmonicTables:
    """Build the tables for every t below 2**bits.

    The length is a power of two, so that samples of similar sizes share one cached result.
    """
    t = np.arange(2**bits)
    harmonic = np.concatenate([[0.0], np.cumsum(1 / t[1:])])
    return HarmonicTables(harmonic=harmonic, cumulative=t * (harmonic - 1))


def _harmonic_tables_up_to(largest_t: int) -> HarmonicTables:
    """Return tables that are long enough to be indexed by `largest_t`."""
    return harmonic_tables(largest_t.bit_length())
