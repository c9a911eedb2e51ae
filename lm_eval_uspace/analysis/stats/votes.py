"""Statistics of several sampled answers to the same question.

`Ballots` measures strategies for choosing one answer out of a group of k, such as a majority vote.
`within_auroc` measures how well a score ranks the answers to a single question. The report's
section on repeated samples uses both.

A tie counts as the mean of the tied choices, so no result depends on the order of the answers.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from math import comb
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.ranking import ratio


class Ballots:
    """Groups of k answers, from each of which one answer is to be chosen.

    Each public method is one strategy. It returns, for each group, the chance that the choice
    is right when ties are broken at random. A group without any prediction gets 0.

    Args:
        predictions: [groups, k] Each answer's prediction, as a number that equal predictions share.
            An answer without a prediction has -1, and takes no part.
        right: [groups, k] Whether each answer is right.
    """

    def __init__(self, predictions: Ints, right: Bools) -> None:
        self.predictions = predictions
        self.right = right
        self.takes_part = predictions >= 0
        # [groups, k, k] Whether two answers of a group have the same prediction.
        self._agree = predictions[:, :, None] == predictions[:, None, :]

    def majority(self, voters: Bools | None = None) -> Floats:
        """Choose the most frequent prediction, among the answers in the mask `voters` if given."""
        if voters is None:
            voters = self.takes_part
        agreeing_voters = (self._agree & voters[:, None, :]).sum(axis=-1)
        votes = np.where(voters, agreeing_voters, 0)  # [groups, k]
        # If several predictions tie, each has the same number of voters. So picking one of these
        # predictions at random is the same as picking one of their voters at random.
        has_most_votes = votes == votes.max(axis=1, keepdims=True)
        return self._share_right(voters & has_most_votes)

    def lowest(self, score: Floats) -> Floats:
        """Choose the least uncertain answer: the lowest in `score` [groups, k]. NaN ranks last."""
        score = self._missing_last(score)
        is_lowest = score == score.min(axis=1, keepdims=True)
        return self._share_right(self.takes_part & is_lowest)

    def filtered(self, score: Floats) -> Floats:
        """Choose by a majority vote among the half of the answers with the lowest `score`.

        The number of voters is rounded up. The *cutoff* is the highest score among the voters.
        Answers below the cutoff always vote. The voters' places that are left, called *seats*, go
        at random to answers at the cutoff. For example, the scores [1, 2, 2, 2, 5] give 3 voters
        and a cutoff of 2. The first answer votes, and the next three compete for 2 seats.
        """
        score = self._missing_last(score)
        n_voters = (self.takes_part.sum(axis=1) + 1) // 2
        # [groups] The index of the cutoff in the sorted scores, or 0 for a group without voters.
        cutoff_index = np.maximum(n_voters - 1, 0)
        cutoff = np.take_along_axis(np.sort(score), cutoff_index[:, None], axis=1)  # [groups, 1]
        below_cutoff = self.takes_part & (score < cutoff)
        at_cutoff = self.takes_part & (score == cutoff)
        seats = n_voters - below_cutoff.sum(axis=1)

        # This is the result for the groups in which every answer at the cutoff gets a seat.
        chances = self.majority(below_cutoff | at_cutoff)
        # The other groups need the mean over all possible assignments of the seats. For a group
        # with a single voter, that mean is simply the share of right answers at the cutoff. So such
        # groups skip this slow loop, and are computed together in the last line.
        has_too_few_seats = at_cutoff.sum(axis=1) > seats
        for group in np.flatnonzero(has_too_few_seats & (n_voters > 1)):
            candidates = self._candidates(group, below_cutoff[group], at_cutoff[group])
            chances[group] = _mean_over_seatings(candidates, int(seats[group]))
        return np.where(n_voters == 1, self._share_right(at_cutoff), chances)

    def _candidates(
        self, group: int, below_cutoff: Bools, at_cutoff: Bools
    ) -> tuple["_Candidate", ...]:
        """List the predictions that can get a vote in one group, given its two masks [k].

        They are sorted, so that equivalent groups share an entry in `_mean_over_seatings`'s cache.
        """
        predictions = self.predictions[group]
        sure_votes = Counter(predictions[below_cutoff].tolist())
        tied_answers = Counter(predictions[at_cutoff].tolist())
        can_vote = below_cutoff | at_cutoff

        candidates = []
        for prediction in sure_votes.keys() | tied_answers.keys():
            supporters = can_vote & (predictions == prediction)
            share_right = self.right[group][supporters].mean()
            candidates.append(
                _Candidate(sure_votes[prediction], tied_answers[prediction], share_right)
            )
        return tuple(sorted(candidates))

    def _missing_last(self, score: Floats) -> Floats:
        """Return `score` with infinity for the answers that lack it or take no part."""
        return np.where(self.takes_part & ~np.isnan(score), score, np.inf)

    def _share_right(self, chosen: Bools) -> Floats:
        """Return the share of each group's chosen answers that is right, or 0 if none is chosen."""
        n_right = (chosen & self.right).sum(axis=1)
        return np.nan_to_num(ratio(n_right, chosen.sum(axis=1)))


class _Candidate(NamedTuple):
    """One prediction that can get votes in `Ballots.filtered`."""

    sure_votes: int
    """The number of its answers below the cutoff, which always vote."""
    tied_answers: int
    """The number of its answers at the cutoff, which vote only if they get a seat."""
    share_right: float
    """The share of its answers below or at the cutoff that is right.

    This is usually 0 or 1, but a judge or a person can grade two such answers differently.
    """


# The state of the vote after some of the candidates: (seats_given, most_votes, n_leaders). The
# *leaders* are the candidates that have `most_votes` votes. A plain tuple is used for speed.
_State = tuple[int, int, int]


@lru_cache(maxsize=2**16)
def _mean_over_seatings(candidates: tuple[_Candidate, ...], seats: int) -> float:
    """Return the chance that the majority is right, if the seats go to tied answers at random.

    A *seating* is one choice of the tied answers that get a seat. There can be far too many to
    list, so they are counted by dynamic programming, one candidate at a time.
    """
    # `seatings[state]` counts the seatings that lead to a state. `right_sums[state]` adds up the
    # `share_right` of every leader in every one of these seatings.
    seatings: dict[_State, float] = {(0, 0, 0): 1}
    right_sums: dict[_State, float] = {(0, 0, 0): 0}

    for sure_votes, tied_answers, share_right in candidates:
        next_seatings: dict[_State, float] = defaultdict(int)
        next_right_sums: dict[_State, float] = defaultdict(int)
        for state, n_seatings in seatings.items():
            seats_given, most_votes, n_leaders = state
            most_seats = min(tied_answers, seats - seats_given)
            for seats_taken in range(most_seats + 1):
                votes = sure_votes + seats_taken
                if votes > most_votes:  # This candidate becomes the only leader.
                    next_state = (seats_given + seats_taken, votes, 1)
                    right_sum = n_seatings * share_right
                elif votes == most_votes:  # It joins the leaders.
                    next_state = (seats_given + seats_taken, most_votes, n_leaders + 1)
                    right_sum = right_sums[state] + n_seatings * share_right
                else:  # The leaders stay as they are.
                    next_state = (seats_given + seats_taken, most_votes, n_leaders)
                    right_sum = right_sums[state]
                n_choices = comb(tied_answers, seats_taken)
                next_seatings[next_state] += n_choices * n_seatings
                next_right_sums[next_state] += n_choices * right_sum
        seatings = next_seatings
        right_sums = next_right_sums

    # Only seatings that fill every seat count. In each, one of the leaders wins at random.
    chance_sums = []
    total_seatings: float = 0
    for state, n_seatings in seatings.items():
        seats_given, _, n_leaders = state
        if seats_given == seats:
            chance_sums.append(right_sums[state] / n_leaders)
            total_seatings += n_seatings
    return sum(chance_sums) / total_seatings


def within_auroc(wrong: Bools, score: Floats) -> Floats:
    """Compute, for each item, the AUROC of a score among the answers to that item.

    Args:
        wrong: [items, answers] Whether each answer is wrong.
        score: [items, answers] Each answer's score, or NaN where there is no answer.

    Returns:
        [items] The AUROC, or NaN for an item that does not have both right and wrong answers.
    """
    # Broadcasting to [items, answers, answers] compares every pair of an item's answers. Any
    # comparison with NaN is false, so only the pairs (wrong answer, right answer) are counted.
    wrong_scores = np.where(wrong, score, np.nan)[:, :, None]
    right_scores = np.where(wrong, np.nan, score)[:, None, :]
    n_higher = (wrong_scores > right_scores).sum(axis=(1, 2))
    n_tied = (wrong_scores == right_scores).sum(axis=(1, 2))
    n_lower = (wrong_scores < right_scores).sum(axis=(1, 2))
    return ratio(n_higher + n_tied / 2, n_higher + n_tied + n_lower)
