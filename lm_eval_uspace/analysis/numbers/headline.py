"""Find each scope's best score, and test whether it beats length.

The best of many scores looks good partly by luck. So the test has a Bonferroni correction for the
number of scores that were ranked.

Each step is taken for all scopes together, so that its resampling is spread over the cores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison, compare_scopes
from lm_eval_uspace.analysis.numbers.estimates import Estimates, average, resample_aurocs
from lm_eval_uspace.analysis.numbers.families import ComparisonFamily, ScorePair
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import CountingWay, other_ways
from lm_eval_uspace.utils.grouping import group_by

ENOUGH_COVERAGE = 0.95
"""To be ranked, a score needs values for this share of the most answers that any score has."""
# Scores that are equal by construction can differ by this much, through rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class ScoreRanking:
    """A scope's ranking, made on the answers that all the ranked scores have."""

    ranked: list[str]
    """The scores that need no fit and cover the answers, best first. Length is not among them."""
    metric: str
    """What they are ranked by: length-controlled AUROC, where there is one."""
    against_length: ScoreComparison
    """The best score minus length. Its scope holds just the answers of the ranking."""
    sparse_scores: list[str]
    """The scores that too many answers lack to be ranked."""
    best_by_way: dict[CountingWay, str]
    """For each other way of counting under which another score comes first, that score."""


class _Order(NamedTuple):
    """The scores of a scope, best first, on the answers that all of them have."""

    shared: Scope
    """The scope with just those answers."""
    ranked: list[str]
    metric: str

    @property
    def pair(self) -> ScorePair:
        """The comparison of the best score with length."""
        return ScorePair(self.ranked[0], "length", "auroc")


def rank_scores(
    scopes: Sequence[Scope], planned: Sequence[ScoreComparison]
) -> dict[Scope, ScoreRanking | None]:
    """Rank the scores of each scope. The result is None for a scope in which none can be ranked.

    If the best score's gap to length is among the `planned` comparisons, it keeps that interval.
    """
    names = {scope: _rankable_scores(scope) for scope in scopes}
    shared = {scope: _on_shared_answers(scope, names[scope]) for scope in scopes if names[scope]}
    # A scope that has lost no answer is the same object as before, and keeps its resamples.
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


def _rankable_scores(scope: Scope) -> list[str]:
    """Return the scores that cover enough answers. A scope that lacks many answers has none."""
    if scope.lacks_many_answers:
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
    """Sort scores by length-controlled AUROC, or else by the raw one. None if none has a value."""
    if not shared.cells:
        return None
    # Rank under length control only if it is defined, has several bins, and covers every task.
    has_control = not math.isnan(shared.estimate("length", "auroc_lc").value)
    is_controlled = has_control and not (shared.has_single_length_bin or shared.has_small_tasks)
    metric = "auroc_lc" if is_controlled else "auroc"
    values = {name: shared.estimate(name, metric).value for name in names}
    defined = [name for name in names if not math.isnan(values[name])]
    ranked = sorted(defined, key=lambda name: -values[name])
    return _Order(shared, ranked, metric) if ranked else None


def _compare_with_length(
    orders: list[_Order], planned: Sequence[ScoreComparison]
) -> dict[Scope, ScoreComparison]:
    """Return each best score minus length, by the scope of the shared answers."""
    planned_in = group_by(planned, lambda comparison: (comparison.scope, comparison.pair))
    comparisons = {}
    unplanned = []
    for order in orders:
        if (order.shared, order.pair) in planned_in:
            comparisons[order.shared] = planned_in[order.shared, order.pair][0]
        else:
            unplanned.append(order)
    alike_orders = group_by(unplanned, lambda order: (order.pair, len(order.ranked)))
    for (pair, n_ranked), alike in alike_orders.items():
        # Any of the scores might have come first, so the level is that of as many comparisons.
        family = ComparisonFamily("best", [pair], "", n_corrected_for=n_ranked)
        for comparison in compare_scopes(family, [order.shared for order in alike]):
            comparisons[comparison.scope] = comparison
    return comparisons


def _on_shared_answers(scope: Scope, names: list[str]) -> Scope:
    """Return the scope without the scored answers that lack any of these scores."""
    if all((cell.scored == cell.scored_rows_with(*names)).all() for cell in scope.cells):
        return scope
    cells = [
        cell.with_rows(cell.rows[cell.scored_rows_with(*names) | ~cell.scored])
        for cell in scope.cells
        if cell.scored_rows_with(*names).any()
    ]
    return replace(scope, cells=cells, estimates=Estimates(cells, scope.resamples))


def _winner(scope: Scope, way: CountingWay, ranked: list[str], metric: str) -> str:
    """Return the score that comes first under another way of counting.

    Only the scores that the newly counted answers have can take part. If the best one is not among
    them, it stays the best.
    """
    cells = [way.apply(cell) for cell in scope.cells]
    # Nothing but length exists where the logits were not finite, so those answers stay out.
    rows = {cell: cell.scored_rows_with("length") & (cell.status != "non_finite") for cell in cells}
    names = [
        name
        for name in ranked
        if all(cell.scored_rows_with(name)[rows[cell]].all() for cell in cells)
    ]
    if ranked[0] not in names:
        return ranked[0]
    means = average({cell: cell.measure(names, [metric], rows[cell])[:, 0] for cell in cells})
    # `means[0]` belongs to the best score so far, which keeps its place in a tie.
    return names[int(np.argmax(means))] if means.max() > means[0] + _ROUNDING else ranked[0]
