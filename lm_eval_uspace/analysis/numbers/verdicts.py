"""The conditions that a difference must meet before a report states it as real.

In this module, a *verdict* is the outcome of a comparison, such as "better", and not a grade.

A confidence interval that excludes 0 is not enough. The comparison must also have enough answers,
and its verdict must stay the same however the failed and undecided answers are counted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.intervals import (
    FEWEST_FOR_VERDICT,
    Interval,
    IntervalType,
    why_no_verdict,
    without_zero_width,
)
from lm_eval_uspace.utils.formatting import join_with_and


class CountingWay(NamedTuple):
    """One way to count the answers that are not scored."""

    failures: bool
    """Whether failed answers are included.

    A failed answer counts as wrong, unless a built-in task's own metric graded it as right.
    """
    undecided_right: bool | None
    """Whether the undecided answers count as right or as wrong. None leaves them out."""

    def apply(self, cell: ScoredCell) -> ScoredCell:
        """Return a copy of the cell in which the answers that this way includes are scored."""
        included = np.zeros(len(cell.rows), bool)
        wrong = cell.wrong
        if self.failures:
            included |= cell.failed
        if self.undecided_right is not None:
            included |= cell.undecided
            undecided_are_wrong = not self.undecided_right
            wrong = np.where(cell.undecided, undecided_are_wrong, wrong)
        # The column `COUNTS_AS` holds each answer's class, such as "failed". pandas' `mask`
        # replaces the class with `SCORED` in the included rows.
        classes = cell.rows[columns.COUNTS_AS].mask(included, counting.SCORED)
        changes = {columns.COUNTS_AS: classes, columns.WRONG: wrong}
        return cell.with_rows(cell.rows.assign(**changes))


WITH_FAILURES = CountingWay(failures=True, undecided_right=None)
UNDECIDED_RIGHT = CountingWay(failures=False, undecided_right=True)
UNDECIDED_WRONG = CountingWay(failures=False, undecided_right=False)


def other_ways(cells: Sequence[ScoredCell]) -> list[CountingWay]:
    """Return the ways to count these cells' failed and undecided answers, if there are any.

    The main way, which leaves all of them out, is not in the list.
    """
    has_failures = any(cell.failed.any() for cell in cells)
    has_undecided = any(cell.undecided.any() for cell in cells)
    ways = []
    if has_failures:
        ways.append(WITH_FAILURES)
    if has_undecided:
        ways += [UNDECIDED_RIGHT, UNDECIDED_WRONG]
    if has_failures and has_undecided:
        ways += [CountingWay(failures=True, undecided_right=is_right) for is_right in (True, False)]
    return ways


def deciding_answers(
    cells: Sequence[ScoredCell], verdict: object, other_verdicts: Mapping[CountingWay, object]
) -> list[str]:
    """Name the unscored answers that a verdict depends on, as in ["truncated", "undecided"].

    Args:
        cells: The cells that the verdict is about.
        verdict: The verdict on the scored answers alone. It is only tested for equality with the
            other verdicts, so it may have any type.
        other_verdicts: The verdict under each way that `other_ways` returns.
    """
    differing = {way for way, other in other_verdicts.items() if other != verdict}
    by_failures = WITH_FAILURES in differing
    by_undecided = UNDECIDED_RIGHT in differing or UNDECIDED_WRONG in differing
    if differing and not (by_failures or by_undecided):
        # The verdict changes only when failures and undecided answers are both counted.
        by_failures = by_undecided = True
    deciding = failure_statuses(cells) if by_failures else []
    if by_undecided:
        deciding.append(counting.UNDECIDED)
    return deciding


def failure_statuses(cells: Sequence[ScoredCell]) -> list[str]:
    """Return the statuses that the model's failures have in these cells."""
    present = {status for cell in cells for status in cell.status[cell.failed]}
    return [status for status in columns.FAILURE_STATUSES if status in present]


def depends_on(deciding: Sequence[str]) -> str:
    """Return a verdict such as "depends on the truncated answers", for ["truncated"]."""
    return f"depends on the {join_with_and(deciding)} answers"


def why_too_few_for_verdict(cells: Sequence[ScoredCell], scores: Sequence[str]) -> str | None:
    """Return a message if there are too few answers for a verdict, and otherwise None.

    A verdict needs `FEWEST_FOR_VERDICT` wrong answers, and as many right ones, that have all of
    `scores`. Identical answers count once. Greedy decoding gives such answers whenever a question
    is asked again, whether under another seed or in another item.
    """
    for outcome, is_wrong in (("wrong", True), ("right", False)):
        distinct = set()
        for cell in cells:
            # If the input omits the questions, assume that each item asks a different one.
            questions = cell.questions or cell.matched_ids
            for row in np.flatnonzero(cell.scored_rows_with(*scores) & (cell.wrong == is_wrong)):
                values = [cell.scores[name][row] for name in ("length", *scores)]
                # Answers are taken as identical if their question, length and scores are equal.
                distinct.add((cell.task, questions[row], *values))
                if len(distinct) >= FEWEST_FOR_VERDICT:
                    break  # That is enough, and the exact count is not needed.
        if len(distinct) < FEWEST_FOR_VERDICT:
            return why_no_verdict(outcome, len(distinct))
    return None


def without_zero_width_on_few_answers(
    result: IntervalType, cells: Sequence[ScoredCell], scores: Sequence[str]
) -> IntervalType:
    """Set a zero-width interval's bounds to NaN if the answers are too few for a verdict.

    A score that ranks the answers perfectly has the same metric in every resample. With enough
    answers the bounds are kept, because they show that such a score is better than chance.
    """
    if result.has_zero_width and why_too_few_for_verdict(cells, scores):
        return without_zero_width(result)
    return result


def without_zero_width_on_few_items(effect: Interval) -> Interval:
    """Set the bounds of a mean difference to NaN if they are equal, and there are few items.

    With enough items the bounds are kept, because they show that all items have that difference.
    Unlike a metric, a mean does not need both right and wrong answers, so only items are counted.
    """
    return without_zero_width(effect) if effect.n < FEWEST_FOR_VERDICT else effect


def with_sign_test(gap: Interval, question_gaps: Floats, level: float) -> Interval:
    """Widen the interval of a difference in accuracy to include 0, unless a sign test rules 0 out.

    When only a few questions differ, a bootstrap interval excludes 0 far too easily.

    Args:
        gap: The difference, with its bootstrap interval.
        question_gaps: The difference on each question. The test ignores NaN and 0.
        level: The interval's confidence level, which the exact, two-sided test uses too.
    """
    rounded = question_gaps.round(12)  # Rounding errors must not turn a tie into a difference.
    n_positive, n_negative = int((rounded > 0).sum()), int((rounded < 0).sum())
    n_opposite_to_gap = n_negative if gap.value > 0 else n_positive
    n_differing = n_positive + n_negative
    is_significant = False
    if n_differing > 0:
        # `bdtr(k, n, 0.5)` is the probability of at most k heads in n tosses of a fair coin.
        two_sided_p_value = 2 * bdtr(n_opposite_to_gap, n_differing, 0.5)
        is_significant = two_sided_p_value <= 1 - level
    # `gap.low` is NaN if the gap has no interval.
    if is_significant or np.isnan(gap.low):
        return gap
    return replace(gap, low=min(gap.low, 0.0), high=max(gap.high, 0.0))
