"""Find each scope's best score, and test whether it beats length.

The best of many scores looks good partly by luck. So the test has a Bonferroni correction for the
number of scores that were ranked. The exception is a comparison that the report had planned in
advance: it is reused with its own correction, so that one difference never gets two intervals.

Scores are ranked on the *shared answers*, which are the answers that have a value for every ranked
score. All scopes are processed together, so that their resampling can run on several CPU cores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison, compare_in_scopes
from lm_eval_uspace.analysis.numbers.estimates import Estimates, average, resample_aurocs
from lm_eval_uspace.analysis.numbers.families import ComparisonFamily, ScorePair
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import CountingWay, other_ways
from lm_eval_uspace.utils.grouping import group_by

ENOUGH_COVERAGE = 0.95
"""A score is ranked only if its coverage is at least this share of the highest coverage.

A score's *coverage* is the number of scored answers for which it has a value.
"""
# Two metrics count as tied if they differ by at most this much, which allows for rounding errors.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class ScoreRanking:
    """The ranking of a scope's scores on its shared answers."""

    ranked: list[str]
    """The scores, best first. This omits length, fitted or constant scores, and `sparse_scores`."""
    metric: str
    """The metric that they are ranked by: "auroc_lc" (length-controlled), or else "auroc"."""
    against_length: ScoreComparison
    """The best score's AUROC minus that of length. Its scope holds only the shared answers."""
    sparse_scores: list[str]
    """The scores that are not ranked because their coverage is too low."""
    best_by_way: dict[CountingWay, str]
    """The best score under each way of counting in which another score beats `ranked[0]`."""


class _Order(NamedTuple):
    """The part of a `ScoreRanking` that is known before the comparison with length."""

    shared: Scope
    """The scope, reduced to its shared answers."""
    ranked: list[str]
    metric: str

    @property
    def pair(self) -> ScorePair:
        """The comparison of the best score with length.

        It uses the raw AUROC even if the ranking does not, because length control would push
        length's own AUROC towards chance.
        """
        return ScorePair(self.ranked[0], "length", "auroc")


def rank_scores(
    scopes: Sequence[Scope], planned: Sequence[ScoreComparison]
) -> dict[Scope, ScoreRanking | None]:
    """Rank the scores of each scope. The result is None for a scope in which none can be ranked.

    `planned` holds the comparisons that were chosen in advance, such as U-Lens against length. If
    one of them compares the best score with length on the same answers, it is reused unchanged.
    """
    names = {scope: _scores_with_enough_coverage(scope) for scope in scopes}
    shared = {scope: _on_shared_answers(scope, names[scope]) for scope in scopes if names[scope]}
    # A scope that lost no answer is the same object as before, and needs no new resamples.
    new_estimates = [shared[scope].estimates for scope in shared if shared[scope] is not scope]
    if new_estimates:
        resample_aurocs(new_estimates, scopes[0].resamples)

    orders = {}
    for scope in shared:
        order = _order(shared[scope], names[scope])
        if order:
            orders[scope] = order
    against_length = _compare_with_length(list(orders.values()), planned)

    rankings: dict[Scope, ScoreRanking | None] = dict.fromkeys(scopes)
    for scope, (shared_scope, ranked, metric) in orders.items():
        ways = other_ways(shared_scope.cells)
        winners = {way: _winner(shared_scope, way, ranked, metric) for way in ways}
        rankings[scope] = ScoreRanking(
            ranked=ranked,
            metric=metric,
            against_length=against_length[shared_scope],
            sparse_scores=[name for name in scope.rankable_scores if name not in names[scope]],
            best_by_way={way: name for way, name in winners.items() if name != ranked[0]},
        )
    return rankings


def _scores_with_enough_coverage(scope: Scope) -> list[str]:
    """Return the scores whose coverage is high enough to be ranked."""
    if scope.lacks_many_answers:  # The scope is too incomplete for any finding.
        return []
    # `scope.rankable_scores` are the scores other than length that are neither fitted nor constant.
    coverage = {
        name: sum(int(cell.scored_rows_with(name).sum()) for cell in scope.cells)
        for name in scope.rankable_scores
    }
    # At least 1, so that a score without any value is never ranked.
    enough = max(ENOUGH_COVERAGE * max(coverage.values(), default=0), 1)
    return [name for name, count in coverage.items() if count >= enough]


def _order(shared: Scope, names: list[str]) -> _Order | None:
    """Sort the scores, best first. Return None if the metric is undefined for all of them."""
    if not shared.cells:  # No answer has all of the scores.
        return None
    metric = "auroc_lc" if _can_control_length(shared) else "auroc"
    values = {name: shared.estimate(name, metric).value for name in names}
    defined = [name for name in names if not math.isnan(values[name])]
    ranked = sorted(defined, key=lambda name: -values[name])
    return _Order(shared, ranked, metric) if ranked else None


def _can_control_length(scope: Scope) -> bool:
    """Return whether the scope's scores can be ranked by the length-controlled AUROC."""
    # The metric is NaN if, for example, no bin is usable. That does not depend on the score, so we
    # try it on length, which every scope has.
    is_undefined = math.isnan(scope.estimate("length", "auroc_lc").value)
    return not (
        is_undefined
        or scope.has_single_length_bin  # All answers of some cell fall into one bin.
        or scope.has_small_tasks  # Of several tasks, one is too small for length control.
    )


def _compare_with_length(
    orders: list[_Order], planned: Sequence[ScoreComparison]
) -> dict[Scope, ScoreComparison]:
    """Compare the best score of each order with length. The result is keyed by `order.shared`."""
    planned_by_scope_and_pair = group_by(
        planned, lambda comparison: (comparison.scope, comparison.pair)
    )
    comparisons = {}
    unplanned = []
    for order in orders:
        matches = planned_by_scope_and_pair.get((order.shared, order.pair))
        if matches:  # If several planned comparisons match, the one that is listed first is used.
            comparisons[order.shared] = matches[0]
        else:
            unplanned.append(order)
    # Scopes with the same best score and the same number of ranked scores are compared in one call.
    groups = group_by(unplanned, lambda order: (order.pair, len(order.ranked)))
    for (pair, n_ranked), group in groups.items():
        # A family is a group of comparisons that share one Bonferroni correction. Any ranked score
        # might have come first, so correct for `n_ranked` comparisons.
        family = ComparisonFamily(name="best", pairs=[pair], about="", n_corrected_for=n_ranked)
        for comparison in compare_in_scopes(family, [order.shared for order in group]):
            comparisons[comparison.scope] = comparison
    return comparisons


def _on_shared_answers(scope: Scope, names: list[str]) -> Scope:
    """Return the scope without the scored answers that lack any of these scores."""
    if all((cell.scored == cell.scored_rows_with(*names)).all() for cell in scope.cells):
        return scope
    cells = []
    for cell in scope.cells:
        has_all_scores = cell.scored_rows_with(*names)
        if has_all_scores.any():
            # Unscored answers are kept, since the other ways of counting need them.
            cells.append(cell.with_rows(cell.rows[has_all_scores | ~cell.scored]))
    return replace(scope, cells=cells, estimates=Estimates(cells, scope.resamples))


def _winner(scope: Scope, way: CountingWay, ranked: list[str], metric: str) -> str:
    """Return the score that comes first under another way of counting.

    The way adds failed or undecided answers to the scored ones. A score takes part only if it has
    a value for every compared answer. If `ranked[0]` cannot take part, or the metric is undefined
    under this way, nothing can be shown to beat `ranked[0]`, so it is returned.
    """
    # `way.apply` returns a copy of the cell, in which the added answers count as scored.
    cells = [way.apply(cell) for cell in scope.cells]
    # The compared answers are the scored ones with a known length. An answer whose logits became
    # NaN or infinite is left out: length is its only score, so no other score could take part.
    compared_rows = {
        cell: cell.scored_rows_with("length") & (cell.status != "non_finite") for cell in cells
    }

    def has_all_values(name: str) -> bool:
        return all(cell.scored_rows_with(name)[compared_rows[cell]].all() for cell in cells)

    names = [name for name in ranked if has_all_values(name)]
    if ranked[0] not in names:
        return ranked[0]
    # `measure` returns [scores, metrics], and there is only one metric here.
    means = average(
        {cell: cell.measure(names, [metric], compared_rows[cell])[:, 0] for cell in cells}
    )
    if np.isnan(means).any():
        return ranked[0]
    original_winner_mean = means[names.index(ranked[0])]
    has_new_winner = means.max() > original_winner_mean + _ROUNDING
    return names[int(np.argmax(means))] if has_new_winner else ranked[0]
