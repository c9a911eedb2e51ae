"""The budget curve: what the paper's protocol would have kept and found under smaller budgets.

That protocol leaves out every answer that hits the token budget. So a smaller budget can be tried
on stored answers, by leaving out the longer ones.
"""

from dataclasses import dataclass

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.bins import MIN_BIN_SIZE
from lm_eval_uspace.utils.formatting import counted

MOST_BUDGETS = 7
"""How many smaller budgets are tried at most."""
FEWEST_OF_EACH = 5
"""The fewest right, and the fewest wrong, answers for an AUROC. With fewer it is mostly noise."""
_POWERS_OF_TWO = [2**power for power in range(1, 40)]


@dataclass(frozen=True)
class BudgetResult:
    """One model and task, on the scored answers within a budget. Means are over seeds."""

    budget: int | None
    """The greatest length that is kept. None for the run as it is, with no further limit."""
    n: int
    """The number of scored answers within the budget, summed over the seeds."""
    kept: float
    """Their share of all answers, the model's failures included."""
    accuracy: float
    aurocs: dict[str, float]
    """By score. It is NaN if there are too few answers, or if some answers lack the score."""
    why_too_few_answers: str
    """Which seed keeps too few answers for an AUROC, as in "seed 2 keeps 3 wrong answers".

    Empty if every seed keeps enough.
    """


def budget_curve(scope: Scope) -> list[BudgetResult]:
    """Return the results under a few smaller budgets, followed by those of the run as it is.

    The budgets are the largest powers of two that cut off at least one answer, and still leave
    `MIN_BIN_SIZE` answers in every cell. The list is empty if there is no such budget, or if too
    many answers are lacking.
    """
    if scope.lacks_many_answers:
        return []
    longest = max(np.nan_to_num(cell.length).max() for cell in scope.cells)
    budgets = [
        budget
        for budget in _POWERS_OF_TWO
        if budget < longest
        and all(_within(cell, budget).sum() >= MIN_BIN_SIZE for cell in scope.cells)
    ]
    if not budgets:
        return []
    return [_result_at(scope, budget) for budget in [*budgets[-MOST_BUDGETS:], None]]


def _within(cell: ScoredCell, budget: int | None) -> Bools:
    """Return which rows are scored and no longer than the budget."""
    return cell.scored & (cell.length <= (budget or np.inf))


def _result_at(scope: Scope, budget: int | None) -> BudgetResult:
    names = unfitted_names(scope.cells)
    kept = {cell: _within(cell, budget) for cell in scope.cells}
    aurocs = np.mean([_aurocs(cell, rows, names) for cell, rows in kept.items()], axis=0)
    return BudgetResult(
        budget=budget,
        n=sum(int(rows.sum()) for rows in kept.values()),
        # `counted` marks the scored, failed and undecided answers.
        kept=float(np.mean([rows.sum() / cell.counted.sum() for cell, rows in kept.items()])),
        accuracy=float(np.mean([1 - cell.wrong[rows].mean() for cell, rows in kept.items()])),
        aurocs=dict(zip(names, aurocs.tolist(), strict=True)),
        why_too_few_answers=_describe_shortage(kept),
    )


def _describe_shortage(kept: dict[ScoredCell, Bools]) -> str:
    """Name the first cell that keeps too few right or wrong answers, or return "" if none does."""
    for cell, rows in kept.items():
        wrong = cell.wrong[rows]
        for kind, count in (("wrong", int(wrong.sum())), ("right", int((~wrong).sum()))):
            if count < FEWEST_OF_EACH:
                subject = f"seed {cell.seed}" if len(kept) > 1 else "it"
                return f"{subject} keeps {counted(count, f'{kind} answer')}"
    return ""


def _aurocs(cell: ScoredCell, rows: Bools, names: list[str]) -> Floats:
    """Return each score's AUROC on some rows.

    It is NaN for a score that some of the rows lack. That score would be measured on other answers
    than length is, and the two could not be compared.
    """
    wrong = cell.wrong[rows]
    if min(wrong.sum(), (~wrong).sum()) < FEWEST_OF_EACH:
        return np.full(len(names), np.nan)
    # `scored_rows_with` marks the scored answers that have the score. `measure` gives [scores,
    # metrics].
    is_complete = [cell.scored_rows_with(name)[rows].all() for name in names]
    return np.where(is_complete, cell.measure(names, ["auroc"], rows)[:, 0], np.nan)
