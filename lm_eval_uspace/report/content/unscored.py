"""Words for a verdict that changes when the unscored answers are counted too.

A comparison of two scores is made on the scored answers, and again in each other `CountingWay`:
with the model's failures, such as truncated answers, and with the undecided answers as right and as
wrong. If the verdicts differ, the comparison *depends on* those kinds of answer.
"""

from collections.abc import Sequence

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import CountingWay, failure_statuses
from lm_eval_uspace.analysis.stats.intervals import Comparison
from lm_eval_uspace.utils.formatting import format_with_interval, join_with_and

# A sentence names at most this many kinds of answer. More are summed up in one word.
_MOST_KINDS_NAMED = 2


def named_kinds(comparison: ScoreComparison) -> Sequence[str]:
    """Return the kinds of answer that `verdict_text` names, such as `truncated`."""
    return comparison.depends_on if len(comparison.depends_on) <= _MOST_KINDS_NAMED else ()


def verdict_text(comparison: ScoreComparison) -> str:
    """Return a comparison's verdict, without a long list of the answers that it depends on."""
    if comparison.depends_on and not named_kinds(comparison):
        return "depends on the unscored answers"
    return comparison.result.verdict


def describe_gap_change(comparison: ScoreComparison) -> str:
    """Give the gap on the scored answers, and in the simplest way that changes its verdict."""
    result = comparison.result
    others = comparison.other_results  # The simplest ways come first.
    way = next(way for way in others if _conclusion(others[way]) != _conclusion(result))
    return (
        f"The gap is {format_with_interval(result, signed=True)} on the scored answers "
        "alone. Counting "
        f"{describe_way(way, comparison.scope)}, it is "
        f"{format_with_interval(others[way], signed=True)}."
    )


def _conclusion(result: Comparison) -> tuple[bool, bool]:
    """Return whether an interval reaches down to 0, and whether it reaches up to 0.

    The two differ for any two verdicts. An undefined interval does neither.
    """
    return result.low <= 0, result.high >= 0


def describe_way(way: CountingWay, scope: Scope) -> str:
    """Name a way of counting answers, as in "truncated answers as wrong"."""
    parts = []
    if way.failures:
        statuses = failure_statuses(scope.cells)
        kinds = join_with_and(statuses) if len(statuses) <= _MOST_KINDS_NAMED else "failed"
        parts.append(f"{kinds} answers {_how_failures_count(scope.cells)}")
    if way.undecided_right is not None:
        parts.append(f"undecided answers as {'right' if way.undecided_right else 'wrong'}")
    return " and ".join(parts)


def _how_failures_count(cells: Sequence[ScoredCell]) -> str:
    """Say how the model's failures count: as wrong, unless a built-in task has graded them."""
    n_failed = sum(int(cell.failed.sum()) for cell in cells)
    n_graded = sum(int(cell.task_judged_failures.sum()) for cell in cells)
    if not n_graded:
        return "as wrong"
    if n_graded == n_failed:
        return "as the task grades them"
    return "as the task grades them (wrong if it does not)"
