"""Measure the scores under a control other than length: any column, or the question's difficulty.

The statistics are those of the length control. Only the column that the answers are binned by
changes. Fitted scores are not measured here.

An answer's *difficulty* is the share of the other models that got its question wrong.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.cell_info import CellKey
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
# The names of the two scores whose product is U-Lens.
A_CONE = "a_cone"
ENTROPY = "think_entropy"


@dataclass(frozen=True, eq=False)
class Control:
    """A control column, and the scores' metrics within bins of that column.

    The cells are resampled when the first result is asked for.
    """

    name: str
    values: Mapping[CellKey, Floats]
    """The column's values in each cell that has it. An answer whose value is NaN is left out."""
    resamplers: Mapping[ScoredCell, Resampler]
    """The object that computes metrics on bootstrap resamples, for each cell."""
    resamples: int
    only_scores: Sequence[str] | None = None
    """The scores to measure, or None for all except the fitted scores.

    The control column itself is always measured as a score too. Its AUROC shows how well it still
    predicts errors within its own bins.
    """

    def scores(self, scope: Scope) -> list[str]:
        """Return the names of the scores that are measured in a scope, with the control last.

        The list is empty if any cell of the scope lacks the control column.
        """
        if not all(cell.info.key in self.values for cell in scope.cells):
            return []
        other_scores = self._scores_besides_control(scope.cells)
        # `scope.scores` omits a score that only some of the scope's models or tasks have.
        return [name for name in other_scores if name in scope.scores] + [self.name]

    def estimate(self, scope: Scope, score: str, metric: str) -> Estimate:
        """Return a score's metric, averaged over a scope's cells, or NaN if it was not measured.

        Args:
            scope: The cells to average.
            score: One of the names that `scores` returns.
            metric: One of `CONTROLLED_METRICS`, or `auroc` for the raw AUROC of the same answers,
                without bins. The raw AUROC has no confidence interval.
        """
        series = {}
        if score in self.scores(scope):
            # For a metric within bins, `cells_for` leaves out tasks that are too small to bin. It
            # judges that by the length bins, so a mean omits the same tasks under every control.
            for cell in scope.cells_for(metric):
                results = self._results[cell.info.key]
                if (score, metric) in results:  # Some seeds may lack the score.
                    series[cell] = results[score, metric]
        estimate = average_with_interval(series, LEVEL)  # `LEVEL` is the confidence level.
        # If few answers have the score, all resamples can agree by chance. The resulting interval
        # of zero width is dropped.
        cells = list(series)
        if score == self.name:
            # The control may be a computed difficulty, which the cells do not hold as a score. So
            # count all scored answers, without requiring them to have any score.
            return without_zero_width_on_few_answers(estimate, cells, scores=[])
        return without_zero_width_on_few_answers(estimate, cells, scores=[score])

    @cached_property
    def _results(self) -> dict[CellKey, dict[ResultKey, BootstrapSeries]]:
        """Each cell's series, by (score, metric).

        A cell's key is its model, task and seed. Unlike the cell object, the key also matches a
        copy of the cell, which a caller's scope may hold.
        """
        resamplers_with_control = [
            resampler for cell, resampler in self.resamplers.items() if cell.info.key in self.values
        ]
        by_cell = map_cells(self._measure_cell, resamplers_with_control)
        return {cell.info.key: results for cell, results in by_cell.items()}

    def _scores_besides_control(self, cells: Sequence[ScoredCell]) -> list[str]:
        names = [name for name in unfitted_names(cells) if name != self.name]
        return [name for name in names if self.only_scores is None or name in self.only_scores]

    def _measure_cell(self, resampler: Resampler) -> dict[ResultKey, BootstrapSeries]:
        """Compute each score's raw and controlled AUROCs in one cell."""
        cell = resampler.cell
        control = self.values[cell.info.key]
        # `measured_rows` is a mask of the answers that metrics may use, normally all scored ones.
        is_measured = cell.measured_rows & ~np.isnan(control)
        scores = {name: cell.scores[name] for name in self._scores_besides_control([cell])}
        scores[self.name] = control
        # NaN leaves an answer out of a score's metrics.
        values = np.where(is_measured, np.array(list(scores.values())), np.nan)  # [scores, rows]

        # The metrics within bins of the control, as [scores, metrics, 1 + resamples].
        controlled = resampler.series(
            list(values), CONTROLLED_METRICS, self.resamples, control=_clip_infinities(control)
        )
        # `Observations` requires lengths, but the raw AUROC does not read them.
        unused_lengths = np.zeros(len(is_measured))
        observations = Observations(cell.wrong, unused_lengths, values)
        raw_aurocs = measure(observations, ["auroc"])[:, 0]  # [scores, 1 metric] -> [scores]
        # The raw AUROC is not resampled, so its series is its value followed by NaNs.
        no_resamples = np.full(self.resamples, np.nan)
        results = {}
        for index, name in enumerate(scores):
            n_answers = int((~np.isnan(values[index])).sum())
            raw_series = np.append(raw_aurocs[index], no_resamples)
            results[name, "auroc"] = BootstrapSeries(raw_series, n_answers)
            for metric, series in zip(CONTROLLED_METRICS, controlled[index], strict=True):
                results[name, metric] = BootstrapSeries(series, n_answers)
        return results


def control_names(typed: Sequence[str], table: AnswerTable, mapped: Mapping[str, str]) -> list[str]:
    """Return the values of `--control` as the table spells them.

    Args:
        typed: The names as the user typed them, in upper or lower case.
        table: The answers, without fitted scores.
        mapped: The `--column` options in lower case, as in {"length": "n_tokens"}. `--control`
            accepts either name of such a column.
    """
    known = unfitted_names(table.cells)
    # Maps each accepted name, in lower case, to the table's spelling. Difficulty is accepted even
    # without a column, because it can be computed.
    spellings = {DIFFICULTY: DIFFICULTY}
    spellings |= {name.lower(): name for name in known}
    for our_name, their_name in mapped.items():
        if our_name in spellings:
            spellings.setdefault(their_name, spellings[our_name])
    names = []
    for text in typed:
        # An exact match comes first, in case two columns differ only in upper and lower case.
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
    """Return the controls that the user named, by name.

    `names` comes from `control_names`, so each is a column of the table, or difficulty. If there
    are enough models, difficulty is added automatically.

    Raises:
        UspaceError: If difficulty is asked for, and there are too few models for it.
    """
    weights_of = weights_names(table)  # Maps each model to a name for its weights.
    n_models = len(set(weights_of.values()))  # Runs of the same weights count as one model.
    # When one model is measured, a question's difficulty comes from the other models' verdicts.
    has_enough_models = n_models - 1 >= FEWEST_OTHER_MODELS
    automatic_names = [_difficulty_name(table)] if has_enough_models else []
    controls = {}
    for name in dict.fromkeys([*names, *automatic_names]):
        resamplers = layout.estimates.resamplers
        values = _column(name, layout)
        if name == DIFFICULTY and not values:  # The table has no difficulty column of its own.
            values = difficulty(resamplers, weights_of=weights_of)
        if values:
            controls[name] = Control(name, values, resamplers, layout.estimates.resamples)
        elif name in names:  # Only difficulty can lack values, as the other names are columns.
            raise UspaceError(
                f"--control {name} needs {FEWEST_OTHER_MODELS + 1} models with scored answers to "
                "the same questions, which are matched by `id` or `question`. Runs of the same "
                "weights count as one. Add models, or give the table its own column `difficulty`."
            )
    return controls


def entropy_control(layout: ScopeLayout) -> Control | None:
    """Return a control that measures A-cone within bins of entropy.

    This shows what A-cone adds to the entropy, which is the other factor of U-Lens. The result is
    None if either score is absent.
    """
    values = _column(ENTROPY, layout)
    if not (values and _column(A_CONE, layout)):
        return None
    estimates = layout.estimates
    return Control(ENTROPY, values, estimates.resamplers, estimates.resamples, only_scores=[A_CONE])


def _difficulty_name(table: AnswerTable) -> str:
    """Return "difficulty", or the table's own spelling of that column, such as "Difficulty"."""
    known = unfitted_names(table.cells)
    if DIFFICULTY in known:
        return DIFFICULTY
    spellings = {name.lower(): name for name in known}
    return spellings.get(DIFFICULTY, DIFFICULTY)


def _column(name: str, layout: ScopeLayout) -> dict[CellKey, Floats]:
    """Return a score's values in each cell that has that score."""
    return {cell.info.key: cell.scores[name] for cell in layout.cells if name in cell.scores}


def _clip_infinities(values: Floats) -> Floats:
    """Replace infinite values by finite ones, so that the bins' edges can be computed."""
    # Any bound above the largest finite magnitude would keep the order of the values.
    bound = 2 * np.abs(values[np.isfinite(values)]).max(initial=0) + 1
    return np.clip(values, -bound, bound)
