"""The budget curve: the accuracy and the AUROCs that a run would have had with smaller budgets.

The paper leaves out every answer that reaches the token budget. Under that convention, a smaller
budget can be simulated on stored answers by leaving out those that are longer than it.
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
"""An AUROC needs this many right answers and this many wrong ones, or it is mostly noise."""
_POWERS_OF_TWO = [2**power for power in range(1, 40)]
"""The candidate budgets. The upper end is arbitrary, and far beyond any answer's length."""


@dataclass(frozen=True)
class BudgetResult:
    """The results of one model on one task, using only the scored answers within a budget.

    `kept`, `accuracy` and `aurocs` are computed for each seed and then averaged.
    """

    budget: int | None
    """The greatest length that is kept. None for the run as it is, with no further limit."""
    n: int
    """The number of scored answers within the budget, summed over the seeds."""
    kept: float
    """The scored answers within the budget, as a share of all scored, failed and undecided ones."""
    accuracy: float
    aurocs: dict[str, float]
    """The AUROC of each score that is not fitted.

    It is NaN if any seed has too few answers within the budget, or has one that lacks the score.
    """
    why_too_few_answers: str
    """Which seed keeps too few answers for an AUROC, as in "seed 2 keeps 3 wrong answers".

    Empty if every seed keeps enough.
    """


def budget_curve(scope: Scope) -> list[BudgetResult]:
    """Return the results under a few smaller budgets, followed by those of the run as it is.

    Each budget is a power of two. It must cut off at least one answer, and leave every cell at
    least `MIN_BIN_SIZE` scored answers. That minimum is borrowed from length control, although no
    bins are used here. Of the budgets that qualify, the `MOST_BUDGETS` largest are used. The list
    is empty if none qualifies, or if too many of the scope's answers are lacking.
    """
    if scope.lacks_many_answers:
        return []
    # An unknown length is NaN. It is replaced with 0, so that it does not make the maximum NaN.
    longest = max(np.nan_to_num(cell.length).max() for cell in scope.cells)
    budgets = [
        budget
        for budget in _POWERS_OF_TWO
        if budget < longest
        and all(_within(cell, budget).sum() >= MIN_BIN_SIZE for cell in scope.cells)
    ]
    if not budgets:
        return []
    largest_budgets = budgets[-MOST_BUDGETS:]
    results = [_result_at(scope, budget) for budget in largest_budgets]
    return [*results, _result_at(scope, budget=None)]


def _within(cell: ScoredCell, budget: int | None) -> Bools:
    """Return a mask of the rows that are scored and within the budget. None means no limit."""
    limit = budget or np.inf
    return cell.scored & (cell.length <= limit)


def _result_at(scope: Scope, budget: int | None) -> BudgetResult:
    """Compute the results under one budget. Each cell of the scope is one seed."""
    names = unfitted_names(scope.cells)  # All score names except the fitted scores.
    kept_rows = {cell: _within(cell, budget) for cell in scope.cells}
    aurocs_by_seed = [_aurocs(cell, rows, names) for cell, rows in kept_rows.items()]
    aurocs = np.mean(aurocs_by_seed, axis=0)  # [seeds, scores] -> [scores]
    # `cell.counted` is a mask of the scored, failed and undecided answers.
    kept_shares = [rows.sum() / cell.counted.sum() for cell, rows in kept_rows.items()]
    accuracies = [1 - cell.wrong[rows].mean() for cell, rows in kept_rows.items()]
    return BudgetResult(
        budget=budget,
        n=sum(int(rows.sum()) for rows in kept_rows.values()),
        kept=float(np.mean(kept_shares)),
        accuracy=float(np.mean(accuracies)),
        aurocs=dict(zip(names, aurocs.tolist(), strict=True)),
        why_too_few_answers=_describe_shortage(kept_rows),
    )


def _describe_shortage(kept_rows: dict[ScoredCell, Bools]) -> str:
    """Name the first cell that keeps too few right or wrong answers, or return "" if none does."""
    for cell, rows in kept_rows.items():
        wrong = cell.wrong[rows]
        for outcome, count in (("wrong", int(wrong.sum())), ("right", int((~wrong).sum()))):
            if count < FEWEST_OF_EACH:
                # With a single seed, the report prints "under 256, it keeps 3 wrong answers", where
                # "it" is the run.
                subject = f"seed {cell.seed}" if len(kept_rows) > 1 else "it"
                answers = counted(count, f"{outcome} answer")  # Such as "3 wrong answers".
                return f"{subject} keeps {answers}"
    return ""


def _aurocs(cell: ScoredCell, rows: Bools, names: list[str]) -> Floats:
    """Return the AUROC of each named score on the rows that the mask `rows` selects.

    A score gets NaN if any of these rows lacks it. Its AUROC would otherwise come from fewer
    answers than the AUROC of answer length, with which it is compared.
    """
    wrong = cell.wrong[rows]
    if min(wrong.sum(), (~wrong).sum()) < FEWEST_OF_EACH:
        return np.full(len(names), np.nan)
    all_rows_have_score = [cell.scored_rows_with(name)[rows].all() for name in names]
    aurocs = cell.measure(names, ["auroc"], rows)[:, 0]  # [scores, 1 metric] -> [scores]
    return np.where(all_rows_have_score, aurocs, np.nan)
