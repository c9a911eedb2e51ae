"""The score that comes highest, and whether it beats length once that choice is allowed for."""

import math
from dataclasses import dataclass

from lm_eval_uspace.analysis.numbers.comparisons import Compared, Family, Pair, compare_scopes
from lm_eval_uspace.analysis.numbers.estimates import Estimates
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import unfitted_names

ENOUGH_COVERAGE = 0.95


@dataclass(frozen=True)
class Best:
    ranked: list[str]
    """The scores that need no fit and cover the answers, best first. Length is not among them."""
    metric: str
    """What they are ranked by: length-controlled AUROC, where there is one."""
    against_length: Compared


def best_score(scope: Scope, estimates: Estimates) -> Best | None:
    is_controlled = not math.isnan(estimates.of(scope.cells, "length", "auroc_lc").value)
    metric = "auroc_lc" if is_controlled and not scope.uncontrolled else "auroc"
    names = [name for name in unfitted_names(scope.cells) if name != "length"]
    found = {name: estimates.of(scope.cells, name, metric) for name in names}
    found = {name: one for name, one in found.items() if not math.isnan(one.value)}
    if not found:
        return None
    # Figures on other answers cannot be ranked, so only the scores that cover the most are.
    most = max(one.interval.n for one in found.values())
    ranked = [name for name, one in found.items() if one.interval.n >= ENOUGH_COVERAGE * most]
    ranked.sort(key=lambda name: -found[name].value)
    # Any of them might have come first, so the level is that of as many comparisons.
    family = Family("best", [Pair(ranked[0], "length", "auroc")], "", len(ranked))
    return Best(ranked, metric, compare_scopes(family, [scope], estimates)[0])
