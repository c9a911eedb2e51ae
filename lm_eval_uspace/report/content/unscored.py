"""Describe a comparison whose verdict changes when the unscored answers are counted too.

Two scores are first compared on the scored answers. The comparison is then repeated for each
`CountingWay`, which includes the failed answers, or counts the undecided answers as right or as
wrong, or does both. If the verdict changes, `depends_on` names the answers that changed it: by
their status if they failed, such as `truncated`, or else as `undecided`. The *gap* is the
difference between the two scores' metrics.
"""

import math
from collections.abc import Sequence

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import CountingWay, failure_statuses
from lm_eval_uspace.analysis.stats.intervals import Comparison
from lm_eval_uspace.utils.formatting import format_with_interval, join_with_and

# A sentence lists at most this many names, such as "truncated". If there are more, it says
# "unscored answers" or "failed answers".
_MOST_NAMES = 2


def named_causes(comparison: ScoreComparison) -> Sequence[str]:
    """Return the names in `comparison.depends_on`, or () if there are too many to list."""
    return comparison.depends_on if len(comparison.depends_on) <= _MOST_NAMES else ()


def verdict_text(comparison: ScoreComparison) -> str:
    """Return a comparison's verdict, without a long list of the answers that it depends on."""
    if comparison.depends_on and not named_causes(comparison):
        return "depends on the unscored answers"
    return comparison.result.verdict


def describe_gap_change(comparison: ScoreComparison) -> str:
    """State the gap on the scored answers, and under the first way that changes the verdict.

    The comparison must have such a way.
    """
    scored_gap = comparison.result
    gap_by_way = comparison.other_results  # The ways that are simplest to describe come first.
    scored_side = _side_of_zero(scored_gap)
    changing_way = next(way for way, gap in gap_by_way.items() if _side_of_zero(gap) != scored_side)
    return (
        f"The gap is {format_with_interval(scored_gap, signed=True)} on the scored answers alone. "
        f"Counting {describe_way(changing_way, comparison.scope)}, it is "
        f"{format_with_interval(gap_by_way[changing_way], signed=True)}."
    )


def _side_of_zero(result: Comparison) -> str:
    """Return where the gap's confidence interval lies relative to 0."""
    if math.isnan(result.high):  # The gap has no interval.
        return "undefined"
    if result.low > 0:
        return "above 0"
    if result.high < 0:
        return "below 0"
    return "contains 0"


def describe_way(way: CountingWay, scope: Scope) -> str:
    """Name a way of counting answers, as in "truncated answers as wrong"."""
    parts = []
    if way.failures:  # This way includes the failed answers.
        statuses = failure_statuses(scope.cells)
        names = join_with_and(statuses) if len(statuses) <= _MOST_NAMES else "failed"
        parts.append(f"{names} answers {_how_failures_count(scope.cells)}")
    if way.undecided_right is not None:  # None means that undecided answers are left out.
        parts.append(f"undecided answers as {'right' if way.undecided_right else 'wrong'}")
    return " and ".join(parts)


def _how_failures_count(cells: Sequence[ScoredCell]) -> str:
    """Say how the model's failures count: as wrong, unless a built-in task has graded them."""
    n_failed = sum(int(cell.failed.sum()) for cell in cells)
    # A built-in task's metric may grade a failed answer, such as a truncated one, like any other.
    n_graded = sum(int(cell.task_graded_failures.sum()) for cell in cells)
    if not n_graded:
        return "as wrong"
    if n_graded == n_failed:
        return "as the task grades them"
    # The task graded only some of the failures. The others count as wrong.
    return "as the task grades them (wrong if it does not)"
