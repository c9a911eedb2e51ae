"""Define `Scope`, the set of cells that one table of a report averages.

`layout.py` builds a scope for each model and task, for each model's mean over its tasks, and for
the mean across models. A task in which the model generates text is never averaged with one in which
it *ranks options* by likelihood, so each mean can exist once for each of these two types of task.

A task that is left out of its model's mean, such as an outdated version of a question file, is *set
apart*. The report states one main result, a *finding*, for each mean and each set-apart task.

Within a scope, a task is *small* if any of its cells has no usable bin, and thus no
length-controlled AUROC. The usual cause is too few answers. A *raw* metric has no length control.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.cell_info import model_and_task
from lm_eval_uspace.analysis.numbers.estimates import Estimate, Estimates
from lm_eval_uspace.analysis.score_names import fitted_names, score_names
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC
from lm_eval_uspace.analysis.stats.bins import is_one_bin
from lm_eval_uspace.analysis.stats.intervals import why_undefined
from lm_eval_uspace.analysis.table import AnswerTable, RunFolderCell
from lm_eval_uspace.utils.grouping import group_by

ALL_MODELS = "all models"
ALL_TASKS = "mean over tasks"
"""The usual name of a mean over tasks."""
ALL_OPTION_RANKING_TASKS = "mean over multiple-choice tasks"
"""The name of the mean over option-ranking tasks, if the report has both types of task."""


@dataclass(frozen=True, eq=False)
class Scope:
    """The cells that one table of the report averages.

    In each cell, the mask `cell.scored` selects the answers that count as graded right or wrong.
    """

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
    """Why this task is left out of its model's mean. None unless the scope is a set-apart task."""
    remarks: Sequence[str] = ()
    """Sentences that tell the report's reader about the limits of this mean."""
    show: Sequence[str] | None = None
    """The names of the scores to show in tables and plots, or None if `--show` was not given."""

    @property
    def name(self) -> str:
        return model_and_task(self.model, self.task)

    @property
    def n_scored(self) -> int:
        return sum(cell.n_scored for cell in self.cells)

    @property
    def resamples(self) -> int:
        """The number of resamples."""
        return self.estimates.resamples

    @property
    def seed(self) -> int:
        """The random seed for drawing resamples. It is unrelated to the cells' seeds."""
        return zlib.crc32(self.task.encode(errors="replace"))

    @property
    def run_folder_cells(self) -> list[RunFolderCell]:
        """The cells that were read from run folders, with the facts about their runs."""
        return self.table.run_folder_cells(self.cells)

    def estimate(self, score: str, metric: str) -> Estimate:
        """Return the mean of one score's metric over the cells, with its confidence interval.

        For the accuracy, which belongs to no score, pass the placeholder "answers" as `score`:
        `estimate("answers", "acc")`.
        """
        cells = self.cells_for(metric)
        # A raw metric is averaged over small tasks too. Their resamples often have no wrong answer
        # and give NaN, which would leave the mean without an interval. `fill_nans` replaces a NaN
        # in any cell's resample with that cell's value on the full data.
        return self.estimates.average(cells, score, metric, fill_nans=self.has_small_tasks)

    def cells_for(self, metric: str) -> list[ScoredCell]:
        """Return the cells that a metric is averaged over.

        If the scope has both small and other tasks, a metric that needs length bins is averaged
        over only the other tasks. Otherwise all cells are used.
        """
        if _needs_length_bins(metric) and self.has_small_tasks:
            other_cells = [cell for cell in self.cells if cell not in self._cells_of_small_tasks]
            if other_cells:
                return other_cells
        return self.cells

    @cached_property
    def has_small_tasks(self) -> bool:
        """Whether this scope is a mean over several tasks, of which at least one is small."""
        has_several_tasks = len({cell.task for cell in self.cells}) > 1
        return has_several_tasks and bool(self._cells_of_small_tasks)

    @cached_property
    def scores(self) -> list[str]:
        """The names of the scores that every model has on every task, for at least one seed.

        A mean over only some of the models or tasks would mislead.
        """
        by_model_and_task = group_by(self.cells, lambda cell: (cell.model, cell.task))
        name_sets = [set(score_names(cells)) for cells in by_model_and_task.values()]
        shared = set.intersection(*name_sets)
        return [name for name in score_names(self.cells) if name in shared]

    @cached_property
    def constant_scores(self) -> list[str]:
        """The scores, other than length, that are constant in the cells of at least one model."""
        cells_by_model = group_by(self.cells, lambda cell: cell.model)
        return [
            name
            for name in self.scores
            if name != "length"
            and any(_is_constant(name, cells) for cells in cells_by_model.values())
        ]

    @cached_property
    def duplicate_of(self) -> dict[str, str]:
        """Maps each duplicate score to the first score that it equals on every scored answer."""
        if self.n_scored < 2:
            return {}  # It takes more than one answer to show that two scores are the same.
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
        """The candidates for the best score: all except length, fitted scores and constant ones."""
        unranked = ("length", *fitted_names(self.cells), *self.constant_scores)
        return [name for name in self.scores if name not in unranked]

    @property
    def lacks_many_answers(self) -> bool:
        """Whether any cell lacks over 1% of its answers, which is too many to state a finding."""
        return any(cell.lacks_many_answers for cell in self.cells)

    @property
    def has_severe_label_bias(self) -> bool:
        """Whether any cell is a biased sample and also lacks a large share of its answers.

        No score is measured on such a cell. `shortfall` is the summary of what a cell lacks.
        """
        return any(cell.info.shortfall.is_too_biased_to_measure for cell in self.cells)

    @property
    def has_constant_length(self) -> bool:
        """Whether every cell's scored answers have just one length. It may differ between cells."""
        return all(len(np.unique(cell.length[cell.scored])) == 1 for cell in self.cells)

    @cached_property
    def has_single_length_bin(self) -> bool:
        """Whether any cell has all its scored answers in one usable bin.

        That cell's length-controlled AUROC is then just its raw AUROC.
        """
        return any(
            is_one_bin(cell.wrong[cell.scored], cell.length[cell.scored]) for cell in self.cells
        )

    @cached_property
    def _cells_of_small_tasks(self) -> set[ScoredCell]:
        cells = set()
        for task_cells in group_by(self.cells, lambda cell: cell.task).values():
            is_small = not all(_has_usable_bin(cell) for cell in task_cells)
            if is_small:
                cells.update(task_cells)
        return cells


@dataclass(frozen=True)
class ScopeLayout:
    """All the scopes that are formed from `cells`, from single tasks up to means across models."""

    cells: list[ScoredCell]
    estimates: Estimates
    tasks: list[Scope]
    """A scope for each model and task."""
    means: list[Scope]
    """Each model's mean over its tasks. With only one task to average, it is that task's scope."""
    across_models: list[Scope]
    """The means across models: at most one for each of the two types of task."""

    @property
    def by_model(self) -> list[Scope]:
        """The `means` and the set-apart tasks, in one list that is sorted by model."""
        set_apart = [scope for scope in self.tasks if scope.why_set_apart]
        return sorted(self.means + set_apart, key=lambda scope: scope.model)

    @property
    def main(self) -> list[Scope]:
        """The scopes that get a main result (a finding), and comparisons."""
        return self.by_model + self.across_models

    @property
    def all_scopes(self) -> list[Scope]:
        """The scopes in `main`, and then the scopes of the remaining tasks."""
        return list(dict.fromkeys(self.main + self.tasks))  # Some task scopes are in both lists.

    @property
    def unscored_models(self) -> list[str]:
        """The models that have no scored answer."""
        all_models = dict.fromkeys(cell.model for cell in self.cells)  # In order, without repeats.
        models_with_scored_answers = {cell.model for cell in self.cells if cell.n_scored}
        return [model for model in all_models if model not in models_with_scored_answers]


def why_no_length_control(cells: list[ScoredCell]) -> str | None:
    """Return why a task with these cells is small, or None if it is not.

    The reason describes a single cell that has no usable bin.
    """
    without_usable_bin = [cell for cell in cells if not _has_usable_bin(cell)]
    if not without_usable_bin:
        return None
    # A cell without both right and wrong answers has no raw AUROC either. Prefer such a cell, so
    # that one reason explains why both AUROCs are undefined.
    without_raw_auroc = [cell for cell in without_usable_bin if not cell.has_both_verdicts]
    cell = (without_raw_auroc or without_usable_bin)[0]
    reason = why_undefined(cell.wrong[cell.scored], "auroc_lc")
    return f"with seed {cell.seed}, {reason}" if len(cells) > 1 else reason


def _has_usable_bin(cell: ScoredCell) -> bool:
    share_of_answers_in_usable_bins = cell.usable_share
    return share_of_answers_in_usable_bins > 0


def _needs_length_bins(metric: str) -> bool:
    is_length_controlled = "_lc" in metric or metric == BALANCED_AUROC
    # A drop, such as `auroc_drop`, is a raw metric minus its length-controlled version.
    is_drop = metric.endswith("_drop")
    return is_length_controlled or is_drop


def _is_constant(score: str, cells: list[ScoredCell]) -> bool:
    """Return whether a score never varies within a cell. It may differ between cells.

    At least one of the cells must have a column for the score.
    """
    n_scored = sum(cell.n_scored for cell in cells)
    if n_scored <= len(cells):
        return False  # With one answer for each cell, every score would look constant.
    distinct_value_counts = []
    for cell in cells:
        if score in cell.scores:
            has_value = cell.scored_rows_with(score)  # The scored answers whose value is not NaN.
            distinct_value_counts.append(len(np.unique(cell.scores[score][has_value])))
    return max(distinct_value_counts) == 1  # 0 would mean that the score has no value at all.
