"""Compute the value that each metric would have without each single item: the jackknife.

`linearised.py` turns these leave-one-out values into approximate bootstrap resamples. Recomputing a
metric once for each left-out item would be far too slow. But each metric is made of sums over the
items or their pairs, so it is enough to work out how those sums change when an item is removed.
`ranking.py` and `balanced.py` then turn the sums into metrics.

In shapes, n is the number of items, k the number of scores and G the number of tie groups. A *tie
group* holds all items with the same score. H[t] is the harmonic number 1 + 1/2 + ... + 1/t.
"""

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.balanced import (
    EQUAL,
    LONGER,
    SHORTER,
    balance_kinds,
    middle_split,
    pairwise_signs,
)
from lm_eval_uspace.analysis.stats.ranking import harmonic_tables, metrics_from_sums

# `_item_leads` splits the items in half recursively. With at most this many items, it is faster to
# list all their pairs and compare each pair directly.
_MOST_BY_LISTING = 400


def ranking_metrics_without_each(wrong: Bools, scores: Floats) -> dict[str, Floats]:
    """Compute `auroc`, `auprc`, `aurc` and `prr` without each item, each as [k, n].

    These are the areas under the ROC, precision-recall and risk-coverage curves, and the
    prediction-rejection ratio. All four follow from three sums, which `_terms` describes.

    Args:
        wrong: [n] Whether each answer is wrong.
        scores: [k, n] The scores, without NaN.
    """
    n_scores, n_items = scores.shape
    sums = np.zeros((3, n_scores, n_items))
    for row, score in enumerate(scores):
        groups = _TieGroups(wrong, score)
        for is_wrong in (False, True):
            items = np.flatnonzero(wrong == is_wrong)
            group_sums = groups.sums_without_one(is_wrong)  # [3, G]
            sums[:, row, items] = group_sums[:, groups.group_of_item[items]]
    # Entry i describes the sample without item i, which has one wrong answer fewer if i is wrong.
    n_answers = np.full(n_items, n_items - 1)
    n_wrong = wrong.sum() - wrong
    return metrics_from_sums(sums, n_answers=n_answers, n_wrong=n_wrong)


class _TieGroups:
    """One score's tie groups, from the lowest score to the highest.

    Attributes:
        group_of_item: [n] The index of each item's group.
        n_wrong: [G] The number of wrong answers in each group.
        n_lower: [G] The number of answers in lower groups.
        n_lower_or_equal: [G] The number of answers in this group and in lower ones.
    """

    def __init__(self, wrong: Bools, score: Floats) -> None:
        _, self.group_of_item, sizes = np.unique(score, return_inverse=True, return_counts=True)
        self.n_wrong = np.bincount(self.group_of_item[wrong], minlength=len(sizes))
        self.n_lower_or_equal = np.cumsum(sizes)
        self.n_lower = self.n_lower_or_equal - sizes

    def sums_without_one(self, is_wrong: bool) -> Floats:
        """Compute the sums [3, G] for `metrics_from_sums`, if each group in turn loses one answer.

        Column g holds the sums after one answer is removed from group g. Each sum has a term for
        every group. A group's term depends only on whether the lost answer was in a lower group,
        in the group itself, or in a higher group.

        Args:
            is_wrong: Whether the lost answer is a wrong one. The result for a group that has no
                such answer is meaningless.
        """
        lost_wrong = int(is_wrong)
        n_answers = self.n_lower_or_equal[-1]
        n_higher_or_equal = n_answers - self.n_lower
        n_wrong_higher_or_equal = _reverse_cumsum(self.n_wrong)
        # A group's precision is the share of wrong answers in it and in all higher groups.
        precision = n_wrong_higher_or_equal / n_higher_or_equal
        # `maximum` avoids dividing by 0 when the highest group loses its only answer.
        precision_after_loss = (n_wrong_higher_or_equal - lost_wrong) / np.maximum(
            n_higher_or_equal - 1, 1
        )

        # A group holds the ranks from `n_lower + 1` to `n_lower_or_equal`.
        # - A loss in a lower group lowers all these ranks by 1, and leaves the precision as it is.
        # - A loss in the group itself removes its highest rank, and changes the precision.
        # - A loss in a higher group changes only the precision.
        # The lowest group's `if_lost_below` (where `n_lower - 1` is -1) and the highest group's
        # `if_lost_above` describe impossible cases. The sums below skip these two terms.
        if_lost_below = _terms(self.n_wrong, self.n_lower - 1, self.n_lower_or_equal - 1, precision)
        if_lost_here = _terms(
            self.n_wrong - lost_wrong, self.n_lower, self.n_lower_or_equal - 1, precision_after_loss
        )
        if_lost_above = _terms(
            self.n_wrong, self.n_lower, self.n_lower_or_equal, precision_after_loss
        )

        # Column g is the sum of three parts. The first is the term of group g itself.
        sums = if_lost_here
        # The second is `if_lost_above`, summed over the groups below g.
        sums[:, 1:] += np.cumsum(if_lost_above[:, :-1], axis=1)
        # The third is `if_lost_below`, summed over the groups above g.
        sums[:, :-1] += _reverse_cumsum(if_lost_below[:, 1:])
        return sums


def _reverse_cumsum(values: NDArray) -> NDArray:
    """Sum from each position to the end of the last axis, so that [1, 2, 4] becomes [7, 6, 4]."""
    return np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]


def _terms(n_wrong: Ints, n_lower: Ints, n_lower_or_equal: Ints, precision: Floats) -> Floats:
    """Return what each tie group's wrong answers add to the three sums, as [3, G].

    Each wrong answer adds:

    1. To the AUROC sum: 2 points for each answer in a lower group, and 1 for each answer in its own
       group, including itself. `metrics_from_sums` subtracts the points won against wrong answers.
    2. To the AUPRC sum: its group's `precision`.
    3. To the AURC and PRR sum: the mean of H[rank - 1] over the ranks in its group. The lowest
       score has rank 1.

    The third term comes from the definition of AURC: the error rate of the t lowest-scoring
    answers, averaged over t = 1, ..., n. A wrong answer is among those t answers once t >= rank,
    and then adds 1/t to their error rate. Its total is 1/rank + ... + 1/n = H[n] - H[rank - 1].
    Only H[rank - 1] is summed here, and `metrics_from_sums` does the subtraction.
    """
    group_sizes = n_lower_or_equal - n_lower  # 0 for a group that has lost its only answer.
    auroc_points = 2 * n_lower + group_sizes

    largest_index = int(n_lower_or_equal[-1])
    # The tables have 2**bits entries, which is the first power of two above `largest_index`.
    tables = harmonic_tables(bits=largest_index.bit_length())
    cumulative = tables.cumulative  # Entry t is H[0] + ... + H[t - 1].
    harmonic_sums = cumulative[n_lower_or_equal] - cumulative[n_lower]
    mean_harmonic = harmonic_sums / np.maximum(group_sizes, 1)

    terms_per_answer: Floats = np.array([auroc_points, precision, mean_harmonic])
    return n_wrong * terms_per_answer


def balanced_lead_without_each(wrong: Bools, length: Floats, scores: Floats) -> Floats:
    """Compute one length bin's balanced lead without each item, as [k, n].

    A *lead* is the number of pairs in which the wrong answer scores higher than the right one,
    minus the number in which it scores lower. Removing an item removes the lead of its own pairs.

    There are three *kinds* of pair: the wrong answer is longer, shorter, or equally long. The
    *balanced* lead is a weighted mean of the three kinds' leads per pair. The weight of the equally
    long pairs is their share of all pairs, and the other two kinds each get half of the rest.

    Args:
        wrong: [n] Whether each answer is wrong.
        length: [n] The answers' lengths, which must be in rising order.
        scores: [k, n] The scores, without NaN.
    """
    # To count the pairs, we add `wrong` as an extra score in row 0. This score is higher for the
    # wrong answer in every pair, so its lead equals the number of pairs.
    item_leads = _item_leads(wrong, length, np.vstack([wrong, scores]))  # [3 kinds, 1 + k, n]
    # Each pair is counted once for its wrong answer, and once for its right answer.
    total_leads = item_leads.sum(axis=-1, keepdims=True) / 2
    leads_without_item = total_leads - item_leads
    n_pairs = leads_without_item[:, 0]
    score_leads = leads_without_item[:, 1:]
    return balance_kinds(leads=score_leads, n_pairs=n_pairs)


def _item_leads(wrong: Bools, length: Floats, scores: Floats) -> Floats:
    """Compute the lead [3, k, n] of the pairs that each item is in, by kind of pair.

    The first axis is indexed by `LONGER`, `SHORTER` and `EQUAL`. A large set of items is split
    into a shorter and a longer half, and each half is solved recursively. If a pair has one answer
    in each half, its kind is already known, so only the scores need comparing.
    """
    if len(length) <= _MOST_BY_LISTING:
        return _item_leads_by_listing(wrong, length, scores)

    leads = np.zeros((3, *scores.shape))
    all_equally_long = length[0] == length[-1]  # The lengths are sorted.
    if all_equally_long:
        leads[EQUAL] = _item_leads_between(wrong, ~wrong, scores)
        return leads

    split = middle_split(length)  # Answers of equal length stay in the same half.
    for half in (slice(None, split), slice(split, None)):
        leads[:, :, half] = _item_leads(wrong[half], length[half], scores[:, half])
    is_long = np.arange(len(length)) >= split
    leads[LONGER] += _item_leads_between(wrong & is_long, ~wrong & ~is_long, scores)
    leads[SHORTER] += _item_leads_between(wrong & ~is_long, ~wrong & is_long, scores)
    return leads


def _item_leads_by_listing(wrong: Bools, length: Floats, scores: Floats) -> Floats:
    """Compute `_item_leads` from a matrix of all pairs, with a row for each wrong answer."""
    length_signs = pairwise_signs(length[wrong], length[~wrong])  # [wrong, right]
    outcomes = pairwise_signs(scores[:, wrong], scores[:, ~wrong])  # [k, wrong, right]
    leads = np.zeros((3, *scores.shape))
    for kind, sign in ((LONGER, 1), (SHORTER, -1), (EQUAL, 0)):
        kind_outcomes = outcomes * (length_signs == sign)
        # `outcomes` is int8. An item is in fewer than `_MOST_BY_LISTING` pairs, so int16 is enough.
        leads[kind][:, wrong] = kind_outcomes.sum(axis=2, dtype=np.int16)
        leads[kind][:, ~wrong] = kind_outcomes.sum(axis=1, dtype=np.int16)
    return leads


def _item_leads_between(wrong_items: Bools, right_items: Bools, scores: Floats) -> Floats:
    """Compute each item's lead [k, n] when `wrong_items` are paired with `right_items`."""
    leads = np.zeros(scores.shape)
    for row, score in enumerate(scores):
        wrong_scores = score[wrong_items]
        right_scores = score[right_items]
        leads[row, wrong_items] = _lower_minus_higher(right_scores, than=wrong_scores)
        # A pair adds to the lead if its wrong answer is the higher one, hence the minus sign.
        leads[row, right_items] = -_lower_minus_higher(wrong_scores, than=right_scores)
    return leads


def _lower_minus_higher(values: Floats, than: Floats) -> Ints:
    """Return, for each number in `than`, how many `values` are lower minus how many are higher."""
    sorted_values = np.sort(values)
    n_lower = np.searchsorted(sorted_values, than, side="left")
    n_higher = len(values) - np.searchsorted(sorted_values, than, side="right")
    return n_lower - n_higher
