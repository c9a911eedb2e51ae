"""Choosing one of k answers, and AUROC among the answers to one question.

Each row is a group of answers. `said` numbers their predictions, with -1 for none. A tie counts as
the mean of the tied choices, so no result depends on the answers' order.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from math import comb

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.ranking import ratio


class Ballots:
    """[groups, k] Each method gives, for each group, the chance that its choice is right."""

    def __init__(self, said: Ints, right: Bools) -> None:
        self.said, self.right, self.takes_part = said, right, said >= 0
        self._alike = said[:, :, None] == said[:, None, :]

    def majority(self, among: Bools | None = None) -> Floats:
        among = self.takes_part if among is None else among
        votes = (self._alike & among[:, None, :]).sum(-1) * among
        return self._mean(among & (votes == votes.max(1, keepdims=True)))

    def lowest(self, score: Floats) -> Floats:
        """An answer that lacks the score comes last."""
        score = np.where(self.takes_part & ~np.isnan(score), score, np.inf)
        return self._mean(self.takes_part & (score == score.min(1, keepdims=True)))

    def filtered(self, score: Floats) -> Floats:
        """The majority of the lower half, rounded up."""
        score = np.where(self.takes_part & ~np.isnan(score), score, np.inf)
        half = (self.takes_part.sum(1) + 1) // 2
        cut = np.take_along_axis(np.sort(score), np.maximum(half - 1, 0)[:, None], 1)
        below, at = self.takes_part & (score < cut), self.takes_part & (score == cut)
        values, seats = self.majority(below | at), half - below.sum(1)
        for row in np.flatnonzero((at.sum(1) > seats) & (half > 1)):
            said, right = self.said[row], self.right[row]
            sure, tied = Counter(said[below[row]].tolist()), Counter(said[at[row]].tolist())
            is_in = below[row] | at[row]
            parties = [(sure[n], tied[n], right[is_in & (said == n)].mean()) for n in sure | tied]
            values[row] = _over_tied_seats(tuple(sorted(parties)), int(seats[row]))
        return np.where(half == 1, self._mean(at), values)

    def _mean(self, chosen: Bools) -> Floats:
        return np.nan_to_num(ratio((chosen & self.right).sum(1), chosen.sum(1)))


@lru_cache(maxsize=2**16)
def _over_tied_seats(parties: tuple[tuple[int, int, float], ...], seats: int) -> float:
    """The majority's mean worth over all ways to give `seats` to the answers that tie at the cut.

    A party is a prediction: its sure votes, its tied answers, and how far it is right. The ways are
    counted one party at a time, since there can be far too many to list.
    """
    # By seats given, the most votes and how many parties have those: the ways, and their worth.
    states: dict[tuple[int, int, int], tuple[float, float]] = {(0, 0, 0): (1, 0)}
    for sure, tied, worth in parties:
        after: dict[tuple[int, int, int], tuple[float, float]] = defaultdict(lambda: (0, 0))
        for (given, most, leaders), (ways, total) in states.items():
            for taken in range(min(tied, seats - given) + 1):
                votes, more = sure + taken, comb(tied, taken)
                key = given + taken, max(most, votes), leaders * (most >= votes) + (votes >= most)
                gained = total * (most >= votes) + ways * worth * (votes >= most)
                after[key] = after[key][0] + more * ways, after[key][1] + more * gained
        states = after
    ends = [(ways, total / n) for (given, _, n), (ways, total) in states.items() if given == seats]
    return sum(total for _, total in ends) / sum(ways for ways, _ in ends)


def within_auroc(wrong: Bools, score: Floats) -> Floats:
    """[items] from [items, answers], with NaN for no answer. NaN without both kinds."""
    of_wrong, of_right = np.where(wrong, score, np.nan), np.where(wrong, np.nan, score)
    first, second = of_wrong[:, :, None], of_right[:, None, :]
    won, tied, lost = (one.sum((1, 2)) for one in (first > second, first == second, first < second))
    return ratio(won + tied / 2, won + tied + lost)
