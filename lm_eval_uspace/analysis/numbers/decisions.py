"""Compute, for each score, what share of the answers a threshold could keep at a given risk.

The threshold is chosen *in hindsight*: on the same answers on which it is evaluated. The shares are
therefore optimistic. `calibration.py` makes a gate, whose risk is valid for new answers too.

This module also checks the fitted score `combined`, which predicts the probability that an answer
is wrong. The check compares these probabilities with the observed error rates.
"""

from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import COMBINED, score_names
from lm_eval_uspace.analysis.stats.risk import Reliability, most_kept

RISKS = (0.02, 0.05, 0.1, 0.2)
"""The largest shares of wrong answers to allow among those kept."""


class HindsightResult(NamedTuple):
    """The results for one model and task."""

    kept: dict[str, list[float]]
    """By score, the share of the answers that could be kept at each of `RISKS`.

    The total consists of the scored, failed and undecided answers.
    """
    reliability: Reliability | None
    """The predicted and observed error rates of `combined`, or None (see `_reliability`)."""


def kept_in_hindsight(scope: Scope) -> HindsightResult | None:
    """Return the results for one model and task.

    Only the scores that all cells have are included. Return None if many answers are lacking, or
    if any cell has no scored answer.
    """
    cells = scope.cells
    if scope.lacks_many_answers or not all(cell.n_scored for cell in cells):
        return None
    names = [name for name in score_names(cells) if all(name in cell.scores for cell in cells)]
    return HindsightResult({name: _kept_shares(cells, name) for name in names}, _reliability(cells))


def _kept_shares(cells: list[ScoredCell], score: str) -> list[float]:
    """Return the largest share of answers that can be kept at each of `RISKS`.

    One threshold applies to all seeds. Like a gate, it never keeps a failed answer, such as a
    truncated one. Failed answers are still part of the total. A kept answer counts as wrong
    unless it was graded right.
    """
    # A mask of the answers that enter the results, without those that the model did not complete.
    keepable = {cell: cell.counted & cell.finished_rows for cell in cells}
    wrong = np.concatenate([cell.wrong[rows] for cell, rows in keepable.items()])
    values = np.concatenate([cell.scores[score][rows] for cell, rows in keepable.items()])
    total = sum(int(cell.counted.sum()) for cell in cells)
    # `most_kept` returns the number of answers that the best threshold keeps.
    return [most_kept(wrong, values, risk) / total for risk in RISKS]


def _reliability(cells: list[ScoredCell]) -> Reliability | None:
    """Compare the probabilities that `combined` predicts with the observed error rates.

    Return None if that score was not fitted for every cell, has no values, or has a value that is
    not a probability.
    """
    if not all(COMBINED in cell.info.fitted for cell in cells):
        return None
    wrong = np.concatenate([cell.wrong[cell.scored_rows_with(COMBINED)] for cell in cells])
    # The value of `combined` is the predicted probability that the answer is wrong.
    chance = np.concatenate(
        [cell.scores[COMBINED][cell.scored_rows_with(COMBINED)] for cell in cells]
    )
    # The input may be a table that an earlier report exported, and that the user has since edited.
    are_probabilities = ((chance >= 0) & (chance <= 1)).all()
    if len(chance) == 0 or not are_probabilities:
        return None
    return Reliability.from_chances(wrong, chance)
