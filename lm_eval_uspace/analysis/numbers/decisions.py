"""Compute what share of the answers each score could keep at a risk, in hindsight.

The threshold is chosen on the very labels that it is judged by, so these shares are optimistic.
For a threshold whose risk holds on new answers, `calibration.py` makes a gate.

This module also checks the fitted score `combined`, whose values are chances of being wrong. It
compares those chances with the error rates that were observed.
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
    """By score, the share of all answers that could be kept at each of `RISKS`."""
    reliability: Reliability | None
    """`combined`'s chances beside the observed error rates. None if that score was not fitted."""


def kept_in_hindsight(scope: Scope) -> HindsightResult | None:
    """Return the results for one model and task, or None if its answers allow none."""
    cells = scope.cells
    if scope.lacks_many_answers or not all(cell.n_scored for cell in cells):
        return None
    names = [name for name in score_names(cells) if all(name in cell.scores for cell in cells)]
    return HindsightResult({name: _kept_shares(cells, name) for name in names}, _reliability(cells))


def _kept_shares(cells: list[ScoredCell], score: str) -> list[float]:
    """Return the share that one threshold for all seeds keeps at each risk.

    Answers count as they would for a gate. A gate never keeps an unfinished answer, such as a
    truncated one. It can keep any other, which then counts as wrong unless it was graded right.
    """
    # `counted` marks the scored, failed and undecided answers, and `keepable_rows` the finished
    # ones.
    keepable = {cell: cell.counted & cell.keepable_rows for cell in cells}
    wrong = np.concatenate([cell.wrong[rows] for cell, rows in keepable.items()])
    values = np.concatenate([cell.scores[score][rows] for cell, rows in keepable.items()])
    total = sum(int(cell.counted.sum()) for cell in cells)
    return [most_kept(wrong, values, risk) / total for risk in RISKS]


def _reliability(cells: list[ScoredCell]) -> Reliability | None:
    if not all(COMBINED in cell.info.fitted for cell in cells):
        return None
    wrong = np.concatenate([cell.wrong[cell.scored_rows_with(COMBINED)] for cell in cells])
    chance = np.concatenate(
        [cell.scores[COMBINED][cell.scored_rows_with(COMBINED)] for cell in cells]
    )
    # An earlier report's items.csv can supply these values. If it was edited, they may lie
    # outside 0 to 1.
    if len(chance) == 0 or not ((chance >= 0) & (chance <= 1)).all():
        return None
    return Reliability.from_chances(wrong, chance)
