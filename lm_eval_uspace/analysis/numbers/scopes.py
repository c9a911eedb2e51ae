"""Define `Scope`, the set of cells that one table of a report averages. `layout.py` builds them.

There is a `Scope` for each model and task, one for each model's mean over its tasks, and one for
the mean across models. A task that is left out of its model's mean, such as an outdated version of
a question file, is *set apart*. The report states one main result, a *finding*, for each mean and
for each task that is set apart.

A task is *small* if any of its cells has no length-controlled AUROC, usually for lack of answers.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell, model_and_task
from lm_eval_uspace.analysis.numbers.estimates import Estimate, Estimates
from lm_eval_uspace.analysis.score_names import fitted_names, score_names
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC
from lm_eval_uspace.analysis.stats.bins import is_one_bin
from lm_eval_uspace.analysis.stats.intervals import why_undefined
from lm_eval_uspace.analysis.table import AnswerTable, RunFolderCell
from lm_eval_uspace.utils.grouping import group_by

ALL_MODELS = "all models"
ALL_TASKS = "mean over tasks"
ALL_OPTION_RANKING_TASKS = "mean over multiple-choice tasks"
"""The name of a second mean, in a report that has both generated and option-ranking tasks.

The two types of task are never averaged together. This mean covers the tasks in which the model
ranks given options by likelihood.
"""


@dataclass(frozen=True, eq=False)
class Scope:
    """The cells that one table averages."""

    model: str
    """The model's name, or `ALL_MODELS` for a mean across models."""
    task: str
    """The task's name, or the name of a mean, such as `ALL_TASKS`."""
    cells: list[ScoredCell]
    estimates: Estimates
    """Computes and caches the cells' metrics. All scopes of one `ScopeLayout` share it."""
    table: AnswerTable
    """The answer table that the cells were taken from."""
    why_set_apart: str | None = None
    """Why this task is in no average. None if it is in one, or if this scope is itself a mean."""
    remarks: Sequence[str] = ()
    """Caveats about this average, for the reader of the report."""
    show: Sequence[str] | None = None
    """The scores that `--show` has chosen for tables and plots, or None without that flag."""

    @property
    def name(self) -> str:
        return model_and_task(self.model, self.task)

    @property
    def n_scored(self) -> int:
        return sum(cell.n_scored for cell in self.cells)

    @property
    def resamples(self) -> int:
        return self.estimates.resamples

    @property
    def seed(self) -> int:
        """The bootstrap's random seed, computed from the task's name so that models share it."""
        return zlib.crc32(self.task.encode(errors="replace"))

    @property
    def run_folder_cells(self) -> list[RunFolderCell]:
        """The cells that were read from run folders, with the facts about their runs."""
        return self.table.run_folder_cells(self.cells)

    def estimate(self, score: str, metric: str) -> Estimate:
        """Return the mean of one score's metric over the cells, with its confidence interval.

        Accuracy belongs to no score, so it is filed under the name "answers", as in
        `estimate("answers", "acc")`.
        """
        cells = self.cells_for(metric)
        # Small tasks still enter the metrics that need no length bins, such as the raw AUROC. Their
        # resamples are often NaN, which would leave the mean without an interval. `fill_nans`
        # replaces each NaN with its cell's value on the full data.
        return self.estimates.average(cells, score, metric, fill_nans=self.has_small_tasks)

    def cells_for(self, metric: str) -> list[ScoredCell]:
        """Return the cells that a metric is averaged over.

        If the metric needs length bins, small tasks are left out, unless every task is small.
        """
        # In a metric's name, "_lc" means length-controlled, as in `auroc_lc`. A "_drop" is the loss
        # under that control: `auroc_drop` is `auroc` minus `auroc_lc`.
        needs_bins = metric == BALANCED_AUROC or "_lc" in metric or metric.endswith("_drop")
        if needs_bins and self.has_small_tasks:
            large_cells = [cell for cell in self.cells if cell not in self._small_cells]
            return large_cells or self.cells  # With only small tasks, the estimate is NaN.
        return self.cells

    @cached_property
    def has_small_tasks(self) -> bool:
        """Whether this scope averages several tasks, and at least one of them is small."""
        return len({cell.task for cell in self.cells}) > 1 and bool(self._small_cells)

    @cached_property
    def scores(self) -> list[str]:
        """The scores that are present in every model and task, though not always in every seed."""
        # Other scores are omitted, since a mean over only some models or tasks would mislead.
        by_model_and_task = group_by(self.cells, lambda cell: (cell.model, cell.task))
        name_sets = [set(score_names(cells)) for cells in by_model_and_task.values()]
        shared = set.intersection(*name_sets)
        return [name for name in score_names(self.cells) if name in shared]

    @cached_property
    def constant_scores(self) -> list[str]:
        """The scores, other than length, that are constant for at least one model.

        A score is constant for a model if it has a single value within each of the model's cells.
        """
        by_model = group_by(self.cells, lambda cell: cell.model).values()
        names = [name for name in self.scores if name != "length"]
        return [name for name in names if any(_is_constant(name, cells) for cells in by_model)]

    @cached_property
    def duplicate_of(self) -> dict[str, str]:
        """Maps each duplicate score to the first score that it equals on every scored answer."""
        if self.n_scored < 2:
            return {}  # With so few answers, two scores could be equal by chance.
        values_by_score = {
            name: np.concatenate([cell.scores[name][cell.scored] for cell in self.cells])
            for name in self.scores
            if all(name in cell.scores for cell in self.cells)  # Some seeds may lack the score.
        }
        duplicate_of: dict[str, str] = {}
        for first, second in combinations(values_by_score, 2):
            first_values, second_values = values_by_score[first], values_by_score[second]
            # The tolerance allows only for rounding errors.
            if np.allclose(first_values, second_values, rtol=1e-9, atol=0, equal_nan=True):
                duplicate_of.setdefault(second, first)
        return duplicate_of

    @property
    def rankable_scores(self) -> list[str]:
        """The scores that are ranked against length. Fitted and constant scores are left out."""
        unranked = ("length", *fitted_names(self.cells), *self.constant_scores)
        return [name for name in self.scores if name not in unranked]

    @property
    def lacks_many_answers(self) -> bool:
        """Whether any cell lacks so many answers that no finding can be stated."""
        return any(cell.lacks_many_answers for cell in self.cells)

    @property
    def has_severe_label_bias(self) -> bool:
        """Whether any cell gets no metrics because its labels are both biased and sparse.

        Bias alone is not enough: a cell that lacks only a few labels is still measured.
        """
        return any(cell.info.shortfall.is_too_biased_to_measure for cell in self.cells)

    @property
    def has_constant_length(self) -> bool:
        """Whether all scored answers within each cell have the same length."""
        return all(len(np.unique(cell.length[cell.scored])) == 1 for cell in self.cells)

    @cached_property
    def has_single_length_bin(self) -> bool:
        """Whether any cell has all its answers in one length bin, so the control has no effect."""
        return any(
            is_one_bin(cell.wrong[cell.scored], cell.length[cell.scored]) for cell in self.cells
        )

    @cached_property
    def _small_cells(self) -> set[ScoredCell]:
        """The cells of the tasks in which some model or seed has no length-controlled AUROC."""
        small_cells = set()
        for task_cells in group_by(self.cells, lambda cell: cell.task).values():
            if why_no_length_control(task_cells):
                small_cells.update(task_cells)
        return small_cells


@dataclass(frozen=True)
class ScopeLayout:
    """All the scopes that are formed from `cells`, from single tasks up to means across models."""

    cells: list[ScoredCell]
    estimates: Estimates
    tasks: list[Scope]
    """One for each model and task."""
    means: list[Scope]
    """Each model's mean over its tasks. With only one task to average, it is that task's scope."""
    across_models: list[Scope]
    """Up to two means across models: over generated tasks, and over option-ranking tasks."""

    @property
    def by_model(self) -> list[Scope]:
        """Each model's mean and its set-apart tasks. Together, these scopes cover every cell."""
        set_apart = [scope for scope in self.tasks if scope.why_set_apart]
        return sorted(self.means + set_apart, key=lambda scope: scope.model)

    @property
    def main(self) -> list[Scope]:
        """The scopes that get findings and comparisons."""
        return self.by_model + self.across_models

    @property
    def all_scopes(self) -> list[Scope]:
        """The scopes in `main`, and then the scopes of the remaining tasks."""
        return list(dict.fromkeys(self.main + self.tasks))  # Some task scopes are in both lists.

    @property
    def unscored_models(self) -> list[str]:
        """The models that have no scored answer."""
        scored = {cell.model for cell in self.cells if cell.n_scored}
        return list(dict.fromkeys(cell.model for cell in self.cells if cell.model not in scored))


def why_no_length_control(cells: list[ScoredCell]) -> str | None:
    """Return why one of a task's cells has no length-controlled AUROC, or None if all have one."""
    # A cell that has no raw AUROC either comes first, since its reason explains both.
    for cell in sorted(cells, key=lambda cell: cell.has_both_verdicts):
        # `usable_share` is the share of the scored answers that lie in usable bins. It is NaN if no
        # answer is scored, and `NaN > 0` is False.
        has_usable_bin = cell.usable_share > 0
        if not has_usable_bin:
            where = f"with seed {cell.seed}, " if len(cells) > 1 else ""
            return where + why_undefined(cell.wrong[cell.scored], "auroc_lc")
    return None


def _is_constant(score: str, cells: list[ScoredCell]) -> bool:
    """Return whether a score has a single value within each cell. It may differ between cells.

    The result is False unless the cells have more than one scored answer on average, since every
    score would look constant in cells of one answer each.
    """
    distinct_value_counts = []
    for cell in cells:
        if score in cell.scores:
            values = cell.scores[score][cell.scored_rows_with(score)]
            distinct_value_counts.append(len(np.unique(values)))
    n_scored = sum(cell.n_scored for cell in cells)
    has_enough_answers = n_scored > len(cells)
    return max(distinct_value_counts) == 1 and has_enough_answers
