"""Measure the scores under a control other than length: any column, or the question's difficulty.

The statistics are those of the length control. Only the column that the answers are binned by
changes. The scores that a report fits are not measured here, so nothing needs to be fitted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_eval_uspace.analysis.cell import CellKey, ScoredCell
from lm_eval_uspace.analysis.numbers.difficulty import (
    DIFFICULTY,
    FEWEST_OTHER_MODELS,
    difficulty,
    weights_names,
)
from lm_eval_uspace.analysis.numbers.estimates import (
    LEVEL,
    BootstrapSeries,
    Estimate,
    ResultKey,
    average_with_interval,
)
from lm_eval_uspace.analysis.numbers.pools import Resampler, map_cells
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.numbers.verdicts import without_zero_width_on_few_answers
from lm_eval_uspace.analysis.score_names import unfitted_names
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC, Floats, Observations
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.utils.errors import UspaceError

CONTROLLED_METRICS = ("auroc_lc", BALANCED_AUROC)
"""AUROC within bins, plain and balanced. Here the bins are of the control, and not of length."""
# U-Lens is the product of these two scores.
A_CONE = "a_cone"
ENTROPY = "think_entropy"


@dataclass(frozen=True, eq=False)
class Control:
    """One column, and the scores' results among answers that are alike in it.

    The cells are resampled when the first result is asked for.
    """

    name: str
    values: Mapping[CellKey, Floats]
    """The column, in the cells that have it. An answer with NaN takes no part."""
    resamplers: Mapping[ScoredCell, Resampler]
    resamples: int
    only_scores: Sequence[str] | None = None
    """The scores to measure beside the control itself. None stands for all that need no fit."""

    def scores(self, scope: Scope) -> list[str]:
        """Return the scores that are measured in all of a scope, with the control itself last."""
        if not all(cell.info.key in self.values for cell in scope.cells):
            return []
        other_scores = self._other_scores(scope.cells)
        return [name for name in other_scores if name in scope.scores] + [self.name]

    def estimate(self, scope: Scope, score: str, metric: str) -> Estimate:
        """Return a score's mean result over a scope's cells. It is NaN if the scope lacks it.

        Args:
            scope: The cells to average. They are looked up by model, task and seed, so they may
                come from the table with the fitted scores too.
            score: One of the names that `scores` returns.
            metric: One of `CONTROLLED_METRICS`, or `auroc` for the raw value on the same answers.
                That one has no interval.
        """
        series = {}
        if score in self.scores(scope):
            for cell in scope.cells_for(metric):
                results = self._results[cell.info.key]
                if (score, metric) in results:
                    series[cell] = results[score, metric]
        # The control itself need not be among the cells' scores.
        scores = [] if score == self.name else [score]
        return without_zero_width_on_few_answers(
            average_with_interval(series, LEVEL), list(series), scores
        )

    @cached_property
    def _results(self) -> dict[CellKey, dict[ResultKey, BootstrapSeries]]:
        having = [each for cell, each in self.resamplers.items() if cell.info.key in self.values]
        by_cell = map_cells(self._measure_cell, having)
        return {cell.info.key: results for cell, results in by_cell.items()}

    def _other_scores(self, cells: Sequence[ScoredCell]) -> list[str]:
        names = [name for name in unfitted_names(cells) if name != self.name]
        return [name for name in names if self.only_scores is None or name in self.only_scores]

    def _measure_cell(self, resampler: Resampler) -> dict[ResultKey, BootstrapSeries]:
        cell = resampler.cell
        control = self.values[cell.info.key]
        # `measured_rows` marks the scored answers, or none if the cell's labels are no fair sample.
        rows = cell.measured_rows & ~np.isnan(control)
        scores = {name: cell.scores[name] for name in self._other_scores([cell])}
        scores[self.name] = control
        values = np.where(rows, np.array(list(scores.values())), np.nan)  # [scores, rows]

        controlled = resampler.series(
            list(values), CONTROLLED_METRICS, self.resamples, control=_finite(control)
        )
        # The raw AUROC uses no bins, so zeros stand in for the lengths.
        raw = measure(Observations(cell.wrong, np.zeros(len(rows)), values), ["auroc"])[:, 0]
        # A series is a value followed by its resamples. The raw AUROC has NaN in place of those.
        no_resamples = np.full(self.resamples, np.nan)
        results = {}
        for number, name in enumerate(scores):
            n = int((~np.isnan(values[number])).sum())
            results[name, "auroc"] = BootstrapSeries(np.append(raw[number], no_resamples), n)
            for metric, series in zip(CONTROLLED_METRICS, controlled[number], strict=True):
                results[name, metric] = BootstrapSeries(series, n)
        return results


def control_names(typed: Sequence[str], table: AnswerTable, mapped: Mapping[str, str]) -> list[str]:
    """Return the values of `--control` as the table spells them.

    Args:
        typed: The names, in any case.
        table: The answers, without fitted scores.
        mapped: A score table's own name for each column that `--column` has renamed.
    """
    known = unfitted_names(table.cells)
    spellings = {DIFFICULTY: DIFFICULTY}
    spellings |= {name.lower(): name for name in known}
    for our_name, their_name in mapped.items():
        if our_name in spellings:
            spellings.setdefault(their_name, spellings[our_name])
    names = []
    for text in typed:
        name = text if text in known else spellings.get(text.strip().lower())
        if name is None:
            raise UspaceError(
                f"--control names {text!r}, which is no column of numbers here. Choose from "
                f"{', '.join(dict.fromkeys(spellings.values()))}."
            )
        names.append(name)
    return list(dict.fromkeys(names))


def make_controls(
    names: Sequence[str], table: AnswerTable, layout: ScopeLayout
) -> dict[str, Control]:
    """Return the controls of these names, followed by difficulty if there are enough models.

    Raises:
        UspaceError: If difficulty is asked for, and there are too few models for it.
    """
    weights_of = weights_names(table)  # Runs of the same weights count as one model.
    has_many_models = len(set(weights_of.values())) > FEWEST_OTHER_MODELS
    # A table's own column can be spelt `Difficulty`, so the name is looked up like a typed one.
    default_names = control_names([DIFFICULTY], table, {}) if has_many_models else []
    controls = {}
    for name in dict.fromkeys([*names, *default_names]):
        resamplers = layout.estimates.resamplers
        values = _column(name, layout)
        # A table's own column of that name is used in place of the computed difficulty.
        if name == DIFFICULTY and not values:
            values = difficulty(resamplers, weights_of=weights_of)
        if values:
            controls[name] = Control(name, values, resamplers, layout.estimates.resamples)
        elif name in names:
            raise UspaceError(
                f"--control {name} needs {FEWEST_OTHER_MODELS + 1} models with scored answers to "
                "the same questions, which are matched by `id` or `question`. Runs of the same "
                "weights count as one. Add models, or give the table its own column `difficulty`."
            )
    return controls


def entropy_control(layout: ScopeLayout) -> Control | None:
    """Return the control that measures A-cone among answers of equal entropy, if both are there."""
    values = _column(ENTROPY, layout)
    if not (values and _column(A_CONE, layout)):
        return None
    estimates = layout.estimates
    return Control(ENTROPY, values, estimates.resamplers, estimates.resamples, only_scores=[A_CONE])


def _column(name: str, layout: ScopeLayout) -> dict[CellKey, Floats]:
    """Return a score's values in each cell that has that score."""
    return {cell.info.key: cell.scores[name] for cell in layout.cells if name in cell.scores}


def _finite(values: Floats) -> Floats:
    """Move infinite values to just beyond the finite ones, so that bins can have edges."""
    bound = 2 * np.abs(values[np.isfinite(values)]).max(initial=0) + 1
    return np.clip(values, -bound, bound)
