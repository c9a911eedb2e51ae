"""The numbers of a report, before any of them is worded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lm_eval_uspace.analysis.numbers.agreement import graded_by, rules_of
from lm_eval_uspace.analysis.numbers.comparisons import (
    ScoreComparison,
    compare_scopes,
    lens_against_length,
    lens_family,
    main_family,
)
from lm_eval_uspace.analysis.numbers.fitted import checked_choice, with_fitted
from lm_eval_uspace.analysis.numbers.headline import ScoreRanking, best_score
from lm_eval_uspace.analysis.numbers.paired import ModelComparison, compare_models
from lm_eval_uspace.analysis.numbers.random_bases import among_random
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout, lay_out
from lm_eval_uspace.analysis.read.inputs import ReportInputs
from lm_eval_uspace.analysis.scored import ScoredCell, fitted_names, score_names, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.parallel import in_parallel

T = TypeVar("T")


@dataclass(frozen=True)
class Analysis:
    """What was read, and the figures that follow from it."""

    inputs: ReportInputs
    fit_on: list[str] | None
    """The scores that `--scores` has chosen for `combined`."""
    layout: ScopeLayout
    comparisons: list[ScoreComparison]
    against_length: dict[Scope, ScoreComparison]
    """U-Lens minus length, in each main scope that has U-Lens."""
    lens: list[ScoreComparison]
    among_random: dict[Scope, dict[str, Floats]]
    subsets: dict[str, ScopeLayout]
    """By its name in `_SUBSETS`, on other answers. Each has only the models that it changes."""
    by_rule: dict[str, ScopeLayout]
    """Likewise, under each grading rule."""
    best: dict[Scope, ScoreRanking | None]
    paired: ModelComparison | None
    """The two models that `--compare-models` names."""
    _by_task: dict[object, Any] = field(default_factory=dict)

    @property
    def cells(self) -> list[ScoredCell]:
        return self.inputs.cells

    def by_task(self, measure: Callable[[Scope], T | None]) -> dict[Scope, T]:
        """For each model and task that has such figures. They are measured only once."""
        if measure not in self._by_task:
            found = in_parallel("Measuring", {s: partial(measure, s) for s in self.layout.tasks})
            self._by_task[measure] = {scope: one for scope, one in found.items() if one}
        return dict(self._by_task[measure])

    def lead(self, scope: Scope) -> ScoreComparison | None:
        """The product's own question: U-Lens against length or, without U-Lens, the best score."""
        best = self.best[scope]
        return self.against_length.get(scope) or (best.against_length if best else None)


def analyse(
    inputs: ReportInputs,
    asked: Sequence[str],
    resamples: int,
    fit_on: Sequence[str] | None = None,
    models: str | None = None,
) -> Analysis:
    chosen = checked_choice(inputs.cells, fit_on)
    inputs = replace(inputs, cells=with_fitted(inputs.cells, chosen))
    cells, names = inputs.cells, score_names(inputs.cells)
    if not any(cell.ids for cell in cells):
        raise UspaceError(
            f"None of the {sum(cell.n_asked for cell in cells):,} items asked for has a readable "
            "trace yet. Let the lm_eval command run, or run it again."
        )
    family, layout = main_family(asked, names, fitted_names(cells)), lay_out(cells, resamples)
    paired = compare_models(models, layout) if models else None
    comparisons = compare_scopes(family, layout.main)
    against_length = lens_against_length(layout.main, comparisons)
    planned = [*comparisons, *against_length.values()]

    def changed(choose: Callable[[list[ScoredCell]], list[ScoredCell] | None]) -> ScopeLayout:
        by_model = group_by(cells, lambda cell: cell.model).values()
        return lay_out([cell for own in by_model for cell in choose(own) or ()], resamples)

    return Analysis(
        inputs=inputs,
        fit_on=chosen,
        layout=layout,
        comparisons=comparisons,
        against_length=against_length,
        lens=compare_scopes(lens_family(names), layout.main),
        among_random=among_random(layout),
        subsets={name: changed(choose) for name, choose in _SUBSETS.items()},
        by_rule={rule: changed(partial(graded_by, rule)) for rule in rules_of(cells)},
        best={scope: best_score(scope, planned) for scope in layout.main},
        paired=paired,
    )


def _with_every_score(cells: list[ScoredCell]) -> list[ScoredCell] | None:
    names = [n for n in unfitted_names(cells) if any(cell.covers(n).any() for cell in cells)]
    kept = [cell.only(cell.covers(*names)) for cell in cells]
    return kept if sum(c.n_scored for c in kept) < sum(c.n_scored for c in cells) else None


def _unforced(cells: list[ScoredCell]) -> list[ScoredCell] | None:
    return [c.only(~c.forced) for c in cells] if any(c.forced.any() for c in cells) else None


def _with_truncated(cells: list[ScoredCell]) -> list[ScoredCell] | None:
    if not any(cell.judged.any() for cell in cells):
        return None
    return [replace(c, status=np.where(c.judged, "scored", c.status)) for c in cells]


_SUBSETS = {
    "like_for_like": _with_every_score,
    "unforced": _unforced,
    "with_truncated": _with_truncated,
}
"""Each gives one model's cells with other answers counted, or None if it would change nothing."""
