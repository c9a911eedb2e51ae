"""The balanced length control: an AUROC within one length bin that length cannot influence.

AUROC looks at every pair of a wrong and a right answer. The wrong answer *wins* the pair if it has
the higher score, and *loses* it if it has the lower one. The *lead* of a set of pairs is wins minus
losses, and the mean lead per pair is 2 * AUROC - 1.

A *pair's kind* says whether its wrong answer is longer than its right answer, shorter, or equally
long. The balanced control gives the first two kinds the same weight. If a score is just an
increasing function of length, the wrong answer wins all pairs of the first kind, loses all of the
second and ties in the third, so the balanced mean lead is exactly 0.

`bootstrap.py` calls `balanced_lead` for each bin. A resample only changes how often each item
counts, so each pair is compared once, and the outcome is weighted for all resamples together.

In shapes, n is the number of items, k of scores and R of resamples. Each item has one answer, and
of these answers, w are wrong and c are right (correct).
"""

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.ranking import ratio

# The kinds of pair, by the wrong answer's length. They index the first axis of [3, ...] arrays.
LONGER = 0
SHORTER = 1
EQUAL = 2

# Up to this many pairs, `_leads_by_product` is faster than `_leads_by_halving`.
_MOST_PAIRS_BY_PRODUCT = 2**16

# An item's *weight* is how often it is in a resample. Weights are held as float32, for fast matrix
# products. float32 is exact for integers up to 2**24.
Floats32 = NDArray[np.float32]


def balanced_lead(wrong: Bools, length: Floats, scores: Floats, counts: Ints) -> Floats:
    """Compute one bin's balanced mean lead, which is its balanced AUROC on a scale from -1 to 1.

    This scale avoids rounding errors when the caller averages over bins. The score `length` has a
    lead of exactly 0 in every bin, and a weighted mean of zeros is exactly 0, whereas a weighted
    mean of AUROCs of 0.5 need not be exactly 0.5.

    Args:
        wrong: [n] Whether each answer is wrong.
        length: [n] The answers' lengths, which must be in rising order.
        scores: [k, n] The scores, without NaN.
        counts: [n, R] How often each item is in each resample.

    Returns:
        [k, R] The balanced mean lead. It is defined if the resample has an `EQUAL` pair, or both a
        `LONGER` and a `SHORTER` pair. Otherwise it is NaN.
    """
    # To count the pairs in the same pass, `wrong` is put before the scores as an extra score. Under
    # that score the wrong answer wins every pair, so the lead equals the number of pairs.
    wrong_and_scores = np.vstack([wrong, scores])  # [1 + k, n]
    leads = _leads_by_kind(wrong, length, wrong_and_scores, counts.astype(np.float32))
    return balance_kinds(leads=leads[:, 1:], n_pairs=leads[:, 0])


def balance_kinds(leads: Floats, n_pairs: Floats) -> Floats:
    """Combine the leads [3, k, R] and numbers of pairs [3, R] into one mean lead [k, R].

    The result is a weighted mean of the three kinds' mean leads. If 20% of the pairs are `EQUAL`,
    that kind has weight 0.2, and `LONGER` and `SHORTER` have 0.4 each. If `LONGER` or `SHORTER` has
    no pair, nothing balances the other, so the result is the mean lead of the `EQUAL` pairs alone.
    """
    # `ratio` divides, and gives NaN for a kind that has no pair.
    mean_lead = ratio(leads, np.broadcast_to(n_pairs[:, None], leads.shape))  # [3, k, R]
    equal_share = ratio(n_pairs[EQUAL], n_pairs.sum(axis=0))  # [R]
    equal_part = equal_share * np.nan_to_num(mean_lead[EQUAL])  # 0 if there is no `EQUAL` pair.
    unequal_part = (1 - equal_share) * (mean_lead[LONGER] + mean_lead[SHORTER]) / 2
    balanced = equal_part + unequal_part  # NaN where `LONGER` or `SHORTER` has no pair.
    return np.where(np.isnan(balanced), mean_lead[EQUAL], balanced)


def _leads_by_kind(wrong: Bools, length: Floats, scores: Floats, weights: Floats32) -> Floats:
    """Compute the lead [3, k, R] of each kind of pair, for items that are sorted by length.

    `weights` [n, R] says how often each item is in each resample.
    """
    all_equally_long = length[0] == length[-1]
    if all_equally_long:  # Every pair is `EQUAL`. `_leads_by_halving` could not split the items.
        leads = np.zeros((3, len(scores), weights.shape[1]))
        leads[EQUAL] = _lead_between(wrong, ~wrong, scores, weights)
        return leads
    n_pairs = np.count_nonzero(wrong) * np.count_nonzero(~wrong)
    if n_pairs <= _MOST_PAIRS_BY_PRODUCT:
        return _leads_by_product(wrong, length, scores, weights)
    return _leads_by_halving(wrong, length, scores, weights)


def _leads_by_product(wrong: Bools, length: Floats, scores: Floats, weights: Floats32) -> Floats:
    """Compute `_leads_by_kind` from a matrix of all pairs: wrong answers by right answers."""
    n_scores = len(scores)
    n_resamples = weights.shape[1]
    length_signs = pairwise_signs(length[wrong], length[~wrong])  # [w, c]
    outcomes = pairwise_signs(scores[:, wrong], scores[:, ~wrong])  # [k, w, c]; 1 is a win.
    wrong_weights = weights[wrong]  # [w, R]
    right_weights = weights[~wrong]  # [c, R]

    leads = np.zeros((3, n_scores, n_resamples))
    for kind, sign in ((LONGER, 1), (SHORTER, -1), (EQUAL, 0)):
        is_of_kind = length_signs == sign
        if not is_of_kind.any():
            continue
        # `compress` keeps only the rows and columns that have a pair of this kind. That saves most
        # of the work for the few `EQUAL` pairs. Below, w and c count the kept rows and columns.
        rows = is_of_kind.any(axis=1)
        columns = is_of_kind.any(axis=0)
        masked_outcomes = outcomes * is_of_kind  # Pairs of other kinds become 0.
        kind_outcomes = masked_outcomes.compress(rows, axis=1).compress(columns, axis=2)

        # A pair counts as often as the product of its two answers' weights. First sum over the
        # right answers, with all scores stacked into one matrix, and then over the wrong ones.
        stacked_outcomes = kind_outcomes.reshape(-1, kind_outcomes.shape[2])  # [k * w, c]
        lead_per_answer = stacked_outcomes.astype(np.float32) @ right_weights[columns]
        lead_per_answer = lead_per_answer.reshape(n_scores, -1, n_resamples)  # [k, w, R]
        leads[kind] = np.einsum("kwr,wr->kr", lead_per_answer, wrong_weights[rows])
    return leads


def _leads_by_halving(wrong: Bools, length: Floats, scores: Floats, weights: Floats32) -> Floats:
    """Compute `_leads_by_kind` by divide and conquer, without listing the pairs.

    The items are split into a short and a long half, and each half is solved recursively. If a pair
    has one answer in each half, its kind is already known, so only the scores need comparing.
    """
    is_long = np.arange(len(length)) >= middle_split(length)
    is_short = ~is_long

    leads = np.zeros((3, len(scores), weights.shape[1]))
    for half in (is_long, is_short):
        leads += _leads_by_kind(wrong[half], length[half], scores[:, half], weights[half])
    leads[LONGER] += _lead_between(wrong & is_long, ~wrong & is_short, scores, weights)
    leads[SHORTER] += _lead_between(wrong & is_short, ~wrong & is_long, scores, weights)
    return leads


def middle_split(length: Floats) -> int:
    """Return the position nearest the middle at which the sorted `length` changes.

    Splitting there keeps equal lengths together. For [3, 3, 3, 5, 8], the possible positions are 3
    and 4, and the result is 3.
    """
    possible_splits = np.flatnonzero(np.diff(length)) + 1
    distance_to_middle = np.abs(possible_splits - len(length) / 2)
    return int(possible_splits[distance_to_middle.argmin()])


def pairwise_signs(first: Floats, second: Floats) -> NDArray[np.int8]:
    """Return the sign of `first` [..., a] minus `second` [..., b] for every pair, as [..., a, b].

    The values are compared and not subtracted, so that two infinite scores tie.
    """
    # An input such as `scores[:, mask]` is column-major in memory, which makes the comparisons far
    # slower. So the inputs are made C-contiguous.
    as_rows = np.ascontiguousarray(first)[..., :, None]
    as_columns = np.ascontiguousarray(second)[..., None, :]
    return np.subtract(as_rows > as_columns, as_rows < as_columns, dtype=np.int8)


def _lead_between(
    wrong_items: Bools, right_items: Bools, scores: Floats, weights: Floats32
) -> Floats:
    """Compute the lead [k, R] over all pairs of the wrong and right answers that two masks select.

    The right answers are sorted by score. A binary search then finds how many of them each wrong
    answer beats.
    """
    wrong_scores = scores[:, wrong_items]  # [k, w]
    right_scores = scores[:, right_items]  # [k, c]
    wrong_weights = weights[wrong_items]  # [w, R]
    right_weights = weights[right_items]  # [c, R]
    n_resamples = weights.shape[1]

    leads = np.zeros((len(scores), n_resamples))
    # [c + 1, R] Entry i is the total weight of the i right answers with the lowest scores.
    cumulative_weight = np.zeros((len(right_weights) + 1, n_resamples), np.float32)
    for score_index in range(len(scores)):
        order = np.argsort(right_scores[score_index])
        sorted_right_scores = right_scores[score_index][order]
        np.cumsum(right_weights[order], axis=0, out=cumulative_weight[1:])

        n_lower = sorted_right_scores.searchsorted(wrong_scores[score_index], side="left")  # [w]
        n_lower_or_tied = sorted_right_scores.searchsorted(wrong_scores[score_index], side="right")
        wins = cumulative_weight[n_lower]  # [w, R]
        wins_and_ties = cumulative_weight[n_lower_or_tied]
        all_pairs = cumulative_weight[-1]  # [R] Each wrong answer is paired with every right one.
        # The lead is wins - losses, and losses = all_pairs - wins_and_ties.
        lead_per_answer = wins + wins_and_ties - all_pairs
        # This sum can exceed 2**24 in a large bin, so it uses float64. `_leads_by_product` gets
        # few enough pairs for float32.
        leads[score_index] = np.einsum("wr,wr->r", lead_per_answer, wrong_weights, dtype=np.float64)
    return leads
