"""The score that comes highest, and whether it beats length once that choice is allowed for."""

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

ENOUGH_COVERAGE = 0.95


@dataclass(frozen=True)
class ScoreRanking:
    """A scope's ranking, made on the answers that all the ranked scores have."""

    ranked: list[str]
    """The scores that need no fit and cover the answers, best first. Length is not among them."""
    metric: str
    """What they are ranked by: length-controlled AUROC, where there is one."""
    against_length: ScoreComparison
    """Its scope has just those answers."""
    sparse: list[str]
    """The scores that too many answers lack to be ranked."""
    with_truncated: str | None
    """Another score, if that comes first once the truncated answers count as wrong."""


def best_score(scope: Scope, planned: Sequence[ScoreComparison]) -> ScoreRanking | None:
    """If its gap to length is among the `planned` comparisons, it keeps their interval."""
    covered = {name: sum(int(c.covers(name).sum()) for c in scope.cells) for name in scope.rivals}
    most = max(covered.values(), default=0)
    names = [name for name, n in covered.items() if n and n >= ENOUGH_COVERAGE * most]
    if scope.lacks_many or not names:
        return None
    if any((cell.scored != cell.covers(*names)).any() for cell in scope.cells):
        cells = [
            c.only(c.covers(*names) | ~c.scored) for c in scope.cells if c.covers(*names).any()
        ]
        if not cells:
            return None
        scope = replace(scope, cells=cells, estimates=Estimates(cells, scope.resamples))
    is_controlled = not math.isnan(scope.estimate("length", "auroc_lc").value)
    metric = "auroc_lc" if is_controlled and not scope.uncontrolled else "auroc"
    values = {name: scope.estimate(name, metric).value for name in names}
    ranked = sorted((n for n in names if not math.isnan(values[n])), key=lambda n: -values[n])
    if not ranked:
        return None
    # Any of them might have come first, so the level is that of as many comparisons.
    family = ComparisonFamily("best", [ScorePair(ranked[0], "length", "auroc")], "", len(ranked))
    known = [one for one in planned if one.scope is scope and one.pair == family.pairs[0]]
    compared = (known or compare_scopes(family, [scope]))[0]
    sparse = [name for name in covered if name not in names]
    return ScoreRanking(
        ranked, metric, compared, sparse, _first_with_truncated(scope, ranked, metric)
    )


def _first_with_truncated(scope: Scope, ranked: list[str], metric: str) -> str | None:
    cut = {cell: cell.truncated for cell in scope.cells}
    names = [n for n in ranked if not any(np.isnan(c.scores[n][cut[c]]).any() for c in cut)]
    if not any(rows.any() for rows in cut.values()) or ranked[0] not in names:
        return None
    counted = {cell: (cell.scored | cell.truncated) & ~np.isnan(cell.length) for cell in cut}
    means = average({c: c.measure(names, [metric], rows)[:, 0] for c, rows in counted.items()})
    # Scores that are equal by construction differ by rounding.
    return names[int(means.argmax())] if means.max() > means[0] + 1e-9 else None
