"""What each score could keep at a risk, and how true `combined`'s chances are."""

from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import COMBINED, ScoredCell, score_names
from lm_eval_uspace.analysis.stats.risk import Reliability, most_kept
from lm_eval_uspace.grading.verdict import UNGRADED

RISKS = (0.02, 0.05, 0.1, 0.2)


class HindsightResult(NamedTuple):
    """Of one model and task, with thresholds that were chosen on its own labels."""

    kept: dict[str, list[float]]
    """By score, the share of all answers at each of `RISKS`, as the mean over seeds."""
    reliability: Reliability | None


def hindsight(scope: Scope) -> HindsightResult | None:
    cells = scope.cells
    if scope.lacks_many or not all(cell.n_scored for cell in cells):
        return None
    names = [name for name in score_names(cells) if all(name in cell.scores for cell in cells)]
    kept = {name: np.mean([_shares(cell, name) for cell in cells], 0).tolist() for name in names}
    if not all(COMBINED in cell.fitted for cell in cells):
        return HindsightResult(kept, None)
    wrong = np.concatenate([cell.wrong[cell.covers(COMBINED)] for cell in cells])
    chance = np.concatenate([cell.scores[COMBINED][cell.covers(COMBINED)] for cell in cells])
    # An items.csv may have been edited.
    is_chance = len(chance) and ((chance >= 0) & (chance <= 1)).all()
    return HindsightResult(kept, Reliability.of(wrong, chance) if is_chance else None)


def _shares(cell: ScoredCell, name: str) -> list[float]:
    """An unfinished answer is handed over, as by a gate. One without a verdict does not count."""
    wrong, score = cell.wrong[cell.scored], cell.scores[name][cell.scored]
    return [most_kept(wrong, score, risk) / (cell.status != UNGRADED).sum() for risk in RISKS]
