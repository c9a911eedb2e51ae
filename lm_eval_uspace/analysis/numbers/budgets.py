"""The budget curve: what the paper's protocol would have kept and found under smaller budgets."""

from dataclasses import dataclass

import numpy as np

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import ScoredCell, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.bins import MIN_BIN

MOST_BUDGETS = 7
# With fewer right or wrong answers, single ones decide an AUROC.
FEWEST_OF_EACH = 5


@dataclass(frozen=True)
class BudgetResult:
    """One model and task, on the scored answers within `budget`. Means are over seeds."""

    budget: int | None
    """None for the run as it is."""
    n: int
    kept: float
    """Their share of all answers, the unscored ones included."""
    accuracy: float
    aurocs: dict[str, float]


def budget_curve(scope: Scope) -> list[BudgetResult]:
    """Powers of two that keep a bin's worth of answers, and then the run itself. Or nothing."""
    longest = max(np.nan_to_num(cell.length).max() for cell in scope.cells)
    powers = [2**power for power in range(1, 40) if 2**power < longest]
    budgets = [
        budget
        for budget in powers
        if all((cell.scored & (cell.length <= budget)).sum() >= MIN_BIN for cell in scope.cells)
    ]
    return [_at(scope, budget) for budget in [*budgets[-MOST_BUDGETS:], None]] if budgets else []


def _at(scope: Scope, budget: int | None) -> BudgetResult:
    names = unfitted_names(scope.cells)
    kept = [c.only(c.scored & (c.length <= (budget or np.inf))) for c in scope.cells]
    aurocs = np.mean([_aurocs(cell, names) for cell in kept], axis=0)
    return BudgetResult(
        budget=budget,
        n=sum(len(cell.ids) for cell in kept),
        kept=float(
            np.mean([len(a.ids) / len(b.ids) for a, b in zip(kept, scope.cells, strict=True)])
        ),
        accuracy=float(np.mean([1 - cell.wrong.mean() for cell in kept])),
        aurocs=dict(zip(names, aurocs.tolist(), strict=True)),
    )


def _aurocs(cell: ScoredCell, names: list[str]) -> Floats:
    """NaN for a score that some of these answers lack: it would not be comparable with length's."""
    if min(cell.wrong.sum(), (~cell.wrong).sum()) < FEWEST_OF_EACH:
        return np.full(len(names), np.nan)
    aurocs = cell.measure(names, ["auroc"], cell.scored)[:, 0]
    return np.where([cell.covers(name).all() for name in names], aurocs, np.nan)
