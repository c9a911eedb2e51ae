"""All the numbers of a report, before any of them is worded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from lm_eval_uspace.analysis.numbers import random_bases, studies
from lm_eval_uspace.analysis.numbers.agreement import graded_by, rules_of
from lm_eval_uspace.analysis.numbers.budgets import AtBudget, budget_curve
from lm_eval_uspace.analysis.numbers.comparisons import (
    Compared,
    compare_scopes,
    lens_against_length,
    lens_family,
    main_family,
)
from lm_eval_uspace.analysis.numbers.decisions import Decision, decision
from lm_eval_uspace.analysis.numbers.estimates import Estimates
from lm_eval_uspace.analysis.numbers.fitted import checked_choice, with_fitted
from lm_eval_uspace.analysis.numbers.headline import Best, best_score
from lm_eval_uspace.analysis.numbers.paired import Paired, compare_models
from lm_eval_uspace.analysis.numbers.samples import Votes, votes, within_questions
from lm_eval_uspace.analysis.numbers.scopes import Layout, Scope, average, lay_out
from lm_eval_uspace.analysis.read.inputs import Inputs
from lm_eval_uspace.analysis.read.predictions import are_samples, can_vote
from lm_eval_uspace.analysis.scored import ScoredCell, fitted_names, score_names, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.groups import grouped

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AmongRandom:
    """a_cone's metric among its values under random bases, each averaged over the same cells."""

    scope: Scope
    metric: str
    value: float
    random: Floats

    @property
    def percentile(self) -> float:
        return random_bases.percentile(self.value, self.random)


@dataclass(frozen=True)
class Subset:
    """The main tables once more, on other answers. It has only the models that it changes."""

    scopes: list[Scope]
    estimates: Estimates
    without_items: list[str]
    """Models of which no answer is left."""


@dataclass(frozen=True)
class Analysis:
    """What was read, and every figure that follows from it."""

    inputs: Inputs
    fit_on: list[str] | None
    """The scores that `--scores` has chosen for `combined`."""
    layout: Layout
    estimates: Estimates
    comparisons: list[Compared]
    against_length: dict[Scope, Compared]
    """U-Lens minus length, in each main scope that has U-Lens."""
    lens: list[Compared]
    among_random: list[AmongRandom]
    like_for_like: Subset
    """On the items that every score covers."""
    unforced: Subset
    """Without the answers that `think_budget` forced."""
    with_truncated: Subset
    """With the unscored answers that a stock task has judged all the same."""
    by_rule: dict[str, Subset]
    """Under each grading rule that gives other verdicts than the chosen one."""
    curves: dict[Scope, list[AtBudget]]
    decisions: dict[Scope, Decision]
    best: dict[Scope, Best | None]
    paired: Paired | None
    """The two models that `--compare-models` names."""
    votes: dict[Scope, Votes]
    within: dict[Scope, dict[str, Interval]]
    """Each score's AUROC among the answers to one question."""
    kinds: dict[Scope, studies.Kinds]
    layers: dict[Scope, studies.Layers]
    padding: dict[Scope, studies.Padding]

    @property
    def cells(self) -> list[ScoredCell]:
        return self.inputs.cells


def analyse(
    inputs: Inputs,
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
    family = main_family(asked, names, fitted_names(cells))
    layout, estimates = lay_out(cells), Estimates(cells, resamples)
    paired = compare_models(models, layout, resamples) if models else None
    sampled = [s for s in layout.tasks if are_samples(s.cells) and not s.lacks_many]
    comparisons = compare_scopes(family, layout.main, estimates)
    against_length = lens_against_length(layout.main, estimates, comparisons)
    planned = [*comparisons, *against_length.values()]
    randoms = {cell: random_bases.random_metrics(cell) for cell in cells}
    return Analysis(
        inputs=inputs,
        fit_on=chosen,
        layout=layout,
        estimates=estimates,
        comparisons=comparisons,
        against_length=against_length,
        lens=compare_scopes(lens_family(names), layout.main, estimates),
        among_random=[
            one for scope in layout.every for one in _among_random(scope, randoms, estimates)
        ],
        like_for_like=_subset(cells, _with_every_score, resamples),
        unforced=_subset(cells, _unforced, resamples),
        with_truncated=_subset(cells, _with_truncated, resamples),
        by_rule={r: _subset(cells, partial(graded_by, r), resamples) for r in rules_of(cells)},
        curves={scope: curve for scope in layout.tasks if (curve := budget_curve(scope))},
        best={scope: best_score(scope, estimates, planned) for scope in layout.main},
        paired=paired,
        votes=_each([scope for scope in sampled if can_vote(scope.cells)], votes, resamples),
        within=_each(sampled, within_questions, resamples),
        kinds=_each(layout.tasks, studies.kinds, resamples),
        layers=_each(layout.tasks, studies.layers, resamples),
        padding=_each(layout.tasks, studies.padding, resamples),
        decisions={scope: found for scope in layout.tasks if (found := decision(scope))},
    )


def _each(
    scopes: list[Scope], figures: Callable[[Scope, int], T | None], resamples: int
) -> dict[Scope, T]:
    """For the scopes that have such figures."""
    return {scope: found for scope in scopes if (found := figures(scope, resamples))}


def _among_random(
    scope: Scope, randoms: dict[ScoredCell, Floats | None], estimates: Estimates
) -> list[AmongRandom]:
    per_cell = {cell: values for cell in scope.cells if (values := randoms[cell]) is not None}
    if len(per_cell) < len(scope.cells):
        return []
    random = average(per_cell)
    return [
        AmongRandom(scope, metric, estimates.of(scope.cells, "a_cone", metric).value, values)
        for metric, values in zip(random_bases.METRICS, random.T, strict=True)
        if not np.isnan(values).any()
    ]


def _with_every_score(cells: list[ScoredCell]) -> list[ScoredCell] | None:
    names = [n for n in unfitted_names(cells) if any(cell.covers(n).any() for cell in cells)]
    kept = [cell.only(cell.covers(*names)) for cell in cells]
    return kept if sum(c.n_scored for c in kept) < sum(c.n_scored for c in cells) else None


def _unforced(cells: list[ScoredCell]) -> list[ScoredCell] | None:
    if not any(cell.n_forced for cell in cells):
        return None
    return [cell if cell.forced is None else cell.only(~cell.forced) for cell in cells]


def _with_truncated(cells: list[ScoredCell]) -> list[ScoredCell] | None:
    if all(cell.judged is None for cell in cells):
        return None
    return [
        cell
        if cell.judged is None
        else replace(cell, status=np.where(cell.judged, "scored", cell.status), judged=None)
        for cell in cells
    ]


def _subset(
    cells: list[ScoredCell],
    choose: Callable[[list[ScoredCell]], list[ScoredCell] | None],
    resamples: int,
) -> Subset:
    """`choose` cuts down one model's cells, or gives None if it would change nothing."""
    cut: list[ScoredCell] = []
    without_items = []
    for model, own in grouped(cells, lambda cell: cell.model).items():
        if (kept := choose(own)) is not None:
            cut += kept
            if not any(cell.n_scored for cell in kept):
                without_items.append(model)
    layout = lay_out(cut)
    scopes = [scope for scope in layout.main if scope is not layout.overall]
    return Subset(scopes, Estimates(cut, resamples), without_items)
