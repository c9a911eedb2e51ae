"""Find a scope's best score, and test whether it beats length once that choice is allowed for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import (
    ComparisonFamily,
    ScoreComparison,
    ScorePair,
    compare_scopes,
)
from lm_eval_uspace.analysis.numbers.estimates import Estimates, average
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import Way, other_ways

ENOUGH_COVERAGE = 0.95
"""A score is ranked only if it covers this share of the answers that the fullest score covers."""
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
    sparse: list[str]
    """The scores that too many answers lack to be ranked."""
    other_winners: dict[Way, str]
    """For each other way of counting under which another score comes first, that score."""


def best_score(scope: Scope, planned: Sequence[ScoreComparison]) -> ScoreRanking | None:
    """Rank a scope's scores, or return None if none can be ranked.

    If the best score's gap to length is among the `planned` comparisons, it keeps that interval.
    """
    coverage = {
        name: sum(int(cell.covers(name).sum()) for cell in scope.cells) for name in scope.rivals
    }
    enough = max(ENOUGH_COVERAGE * max(coverage.values(), default=0), 1)
    names = [name for name, count in coverage.items() if count >= enough]
    if scope.lacks_many or not names:
        return None
    scope = _on_shared_answers(scope, names)
    if not scope.cells:
        return None

    has_control = not math.isnan(scope.estimate("length", "auroc_lc").value)
    is_controlled = has_control and not (scope.uncontrolled or scope.has_small_tasks)
    metric = "auroc_lc" if is_controlled else "auroc"
    values = {name: scope.estimate(name, metric).value for name in names}
    defined = [name for name in names if not math.isnan(values[name])]
    ranked = sorted(defined, key=lambda name: -values[name])
    if not ranked:
        return None

    pair = ScorePair(ranked[0], "length", "auroc")
    comparisons = [each for each in planned if each.scope is scope and each.pair == pair]
    if not comparisons:
        # Any of the scores might have come first, so the level is that of as many comparisons.
        family = ComparisonFamily("best", [pair], "", chosen_from=len(ranked))
        comparisons = compare_scopes(family, [scope])
    winners = {way: _winner(scope, way, ranked, metric) for way in other_ways(scope.cells)}
    return ScoreRanking(
        ranked=ranked,
        metric=metric,
        against_length=comparisons[0],
        sparse=[name for name in coverage if name not in names],
        other_winners={way: name for way, name in winners.items() if name != ranked[0]},
    )


def _on_shared_answers(scope: Scope, names: list[str]) -> Scope:
    """Return the scope without the scored answers that lack any of these scores."""
    if all((cell.scored == cell.covers(*names)).all() for cell in scope.cells):
        return scope
    cells = [
        cell.with_rows(cell.rows[cell.covers(*names) | ~cell.scored])
        for cell in scope.cells
        if cell.covers(*names).any()
    ]
    return replace(scope, cells=cells, estimates=Estimates(cells, scope.resamples))


def _winner(scope: Scope, way: Way, ranked: list[str], metric: str) -> str:
    """Return the score that comes first under another way of counting.

    Only the scores that the newly counted answers have can take part. If the best one is not among
    them, it stays the best.
    """
    cells = [way.apply(cell) for cell in scope.cells]
    # Nothing but length exists where the logits were not finite, so those answers stay out.
    rows = {cell: cell.covers("length") & (cell.status != "non_finite") for cell in cells}
    names = [name for name in ranked if all(cell.covers(name)[rows[cell]].all() for cell in cells)]
    if ranked[0] not in names:
        return ranked[0]
    means = average({cell: cell.measure(names, [metric], rows[cell])[:, 0] for cell in cells})
    return names[int(np.argmax(means))] if means.max() > means[0] + _ROUNDING else ranked[0]
