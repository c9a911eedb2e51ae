"""Decide which cells each table of a report averages.

There is a `Scope` for each model and task, one for each model's mean over its tasks, and one for
the mean across models. A task that cannot enter a mean is *set apart*, and gets its own finding.

One task can have been run on several *sets of items*, such as two versions of a file. Their names
differ by a tag, as in `task [1a2b3c4d]`, which `remove_tag` takes off. A task is *small* if it has
no length-controlled AUROC, which usually means that it has too few answers.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell, comparable_groups
from lm_eval_uspace.analysis.numbers.estimates import Estimate, Estimates, seeds_by_task
from lm_eval_uspace.analysis.score_names import fitted_names, score_names
from lm_eval_uspace.analysis.stats.arrays import BALANCED
from lm_eval_uspace.analysis.stats.bins import is_one_bin
from lm_eval_uspace.analysis.stats.intervals import why_undefined
from lm_eval_uspace.analysis.table import AnswerTable, RecordedCell
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.utils.formatting import counted, join_with_and, remove_tag
from lm_eval_uspace.utils.grouping import group_by

ALL_MODELS = "all models"
ALL_TASKS = "mean over tasks"
ALL_CHOICE_TASKS = "mean over multiple-choice tasks"
"""The name of the second mean, where a report has generated and multiple-choice tasks."""


@dataclass(frozen=True, eq=False)
class Scope:
    """The cells that one table averages."""

    model: str
    task: str
    cells: list[ScoredCell]
    estimates: Estimates
    table: AnswerTable
    """The table that the cells were taken from."""
    apart: str | None = None
    """Why this task is in no average. None if it is in one, or if this scope is itself a mean."""
    remarks: Sequence[str] = ()
    """What a reader must know about this average."""
    show: Sequence[str] | None = None
    """The scores that `--show` has chosen for tables and plots. No result depends on it."""

    @property
    def name(self) -> str:
        return f"{self.model}, {self.task}"

    @property
    def n_scored(self) -> int:
        return sum(cell.n_scored for cell in self.cells)

    @property
    def resamples(self) -> int:
        return self.estimates.resamples

    @property
    def seed(self) -> int:
        """The seed for resamples of the task's items, which are then the same for every model."""
        return zlib.crc32(self.task.encode(errors="replace"))

    @property
    def recorded(self) -> list[RecordedCell]:
        """The cells that were read from run folders, with the facts about their runs."""
        return self.table.recorded(self.cells)

    def estimate(self, score: str, metric: str) -> Estimate:
        """Return the mean of one score's metric, or of an accuracy, with its interval."""
        cells = self.cells_for(metric)
        return self.estimates.average(cells, score, metric, small_cells=self.has_small_tasks)

    def cells_for(self, metric: str) -> list[ScoredCell]:
        """Return the cells that a metric is averaged over. Small tasks enter only raw metrics."""
        # A `_drop` is a raw metric minus its length-controlled (`_lc`) version.
        needs_bins = metric == BALANCED or "_lc" in metric or metric.endswith("_drop")
        if needs_bins and self.has_small_tasks:
            large_cells = [cell for cell in self.cells if cell not in self._small_cells]
            # If all are small, all are returned, and the result is undefined with its reason.
            return large_cells or self.cells
        return self.cells

    @cached_property
    def has_small_tasks(self) -> bool:
        """Whether this is a mean over a group of tasks, some too small for length control."""
        return len({cell.task for cell in self.cells}) > 1 and bool(self._small_cells)

    @cached_property
    def scores(self) -> list[str]:
        """The scores that every model and task here has. A mean over only some would mislead."""
        parts = group_by(self.cells, lambda cell: (cell.model, cell.task)).values()
        shared = set.intersection(*(set(score_names(cells)) for cells in parts))
        return [name for name in score_names(self.cells) if name in shared]

    @cached_property
    def constant(self) -> list[str]:
        """The scores, other than length, that never vary within any cell of at least one model."""
        by_model = group_by(self.cells, lambda cell: cell.model).values()
        names = [name for name in self.scores if name != "length"]
        return [name for name in names if any(_is_constant(name, cells) for cells in by_model)]

    @cached_property
    def twins(self) -> dict[str, str]:
        """Maps each duplicate score to the first score that it equals on every scored answer."""
        if self.n_scored < 2:
            return {}
        values = {
            name: np.concatenate([cell.scores[name][cell.scored] for cell in self.cells])
            for name in self.scores
            if all(name in cell.scores for cell in self.cells)
        }
        twins: dict[str, str] = {}
        for first, second in combinations(values, 2):
            if np.allclose(values[first], values[second], rtol=1e-9, atol=0, equal_nan=True):
                twins.setdefault(second, first)
        return twins

    @property
    def rivals(self) -> list[str]:
        """The scores that can be ranked against length: those neither fitted nor constant."""
        unranked = ("length", *fitted_names(self.cells), *self.constant)
        return [name for name in self.scores if name not in unranked]

    @property
    def lacks_many(self) -> bool:
        """Whether any cell lacks so many answers that no finding can be stated."""
        return any(cell.lacks_many for cell in self.cells)

    @property
    def has_biased_labels(self) -> bool:
        """Whether any cell's labels are so biased and sparse that no score is measured."""
        return any(cell.info.shortfall.rules_out_scores for cell in self.cells)

    @property
    def is_equally_long(self) -> bool:
        """Whether all scored answers within each cell have the same length."""
        return all(len(np.unique(cell.length[cell.scored])) == 1 for cell in self.cells)

    @cached_property
    def uncontrolled(self) -> bool:
        """Whether any cell's lengths tie into one bin, so that length control does nothing."""
        return any(
            is_one_bin(cell.wrong[cell.scored], cell.length[cell.scored]) for cell in self.cells
        )

    @cached_property
    def _small_cells(self) -> set[ScoredCell]:
        """The cells of the tasks in which some model or seed has no length-controlled AUROC."""
        small_cells = set()
        for task_cells in group_by(self.cells, lambda cell: cell.task).values():
            if _why_no_control(task_cells):
                small_cells.update(task_cells)
        return small_cells


@dataclass(frozen=True)
class ScopeLayout:
    """All scopes of some cells."""

    cells: list[ScoredCell]
    estimates: Estimates
    tasks: list[Scope]
    """One for each model and task."""
    means: list[Scope]
    """Each model's mean over its tasks. With only one task to average, it is that task's scope."""
    across_models: list[Scope]
    """The mean across models, if there is one. Multiple-choice tasks can have a second."""

    @property
    def by_model(self) -> list[Scope]:
        """Each model's mean, and the tasks that it leaves out. Every cell is in one of them."""
        set_apart = [scope for scope in self.tasks if scope.apart]
        return sorted(self.means + set_apart, key=lambda scope: scope.model)

    @property
    def main(self) -> list[Scope]:
        """The scopes that get findings and comparisons."""
        return self.by_model + self.across_models

    @property
    def all_scopes(self) -> list[Scope]:
        """The main scopes, and then the tasks that they average."""
        return list(dict.fromkeys(self.main + self.tasks))

    @property
    def unscored_models(self) -> list[str]:
        """The models that have no scored answer."""
        scored = {cell.model for cell in self.cells if cell.n_scored}
        return list(dict.fromkeys(cell.model for cell in self.cells if cell.model not in scored))


def lay_out(
    table: AnswerTable,
    resamples: int,
    cells: list[ScoredCell] | None = None,
    *,
    show: Sequence[str] | None = None,
) -> ScopeLayout:
    """Return the scopes of a table, or of cells taken from it. Nothing is resampled yet."""
    cells = table.cells if cells is None else cells
    estimates = Estimates(cells, resamples)
    answered = [cell for cell in cells if cell.ids]
    has_generated = not all(cell.info.ranks_options for cell in answered)

    def mean_name(cells: list[ScoredCell]) -> str:
        return ALL_CHOICE_TASKS if has_generated and cells[0].info.ranks_options else ALL_TASKS

    tasks = []
    means = []
    for group in comparable_groups(answered):
        model = group[0].model
        by_task = group_by(group, lambda cell: cell.task)
        apart = _tasks_set_apart(by_task)
        scopes = [
            Scope(model, task, task_cells, estimates, table, apart.get(task), show=show)
            for task, task_cells in by_task.items()
        ]
        tasks += scopes
        averaged = [scope for scope in scopes if not scope.apart]
        if len(averaged) > 1:
            mean_cells = [cell for scope in averaged for cell in scope.cells]
            mean = Scope(model, mean_name(group), mean_cells, estimates, table, show=show)
            means.append(replace(mean, remarks=_remarks_on_mean(mean)))
        else:
            means += averaged
    across_models = []
    for name, alike in group_by(means, lambda scope: mean_name(scope.cells)).items():
        across_models += _across_models(alike, name)
    return ScopeLayout(cells, estimates, tasks, means, across_models)


def earlier_versions(by_task: dict[str, list[ScoredCell]]) -> dict[str, str]:
    """Map each outdated version of a user's question file to its latest version, by task name.

    Args:
        by_task: One model's cells.
    """
    files = {}
    for task, cells in by_task.items():
        item_set = cells[0].info.item_set
        # `item_set` says which questions a task served, and is None for a score table.
        if item_set and item_set.source.startswith(OWN_FILE_PREFIX):
            files[task] = remove_tag(task), item_set.source
    earlier: dict[str, str] = {}
    for versions in group_by(files, files.__getitem__).values():
        latest = max(versions, key=lambda task: _latest_timestamp(by_task[task]))
        earlier |= {task: latest for task in versions if task != latest}
    return earlier


def _tasks_set_apart(by_task: dict[str, list[ScoredCell]]) -> dict[str, str]:
    """Return why each of a model's tasks is left out of its mean, for those that are."""
    earlier = earlier_versions(by_task)
    apart = {task: why for task, cells in by_task.items() if (why := _why_no_control(cells))}
    # If most tasks are too small for length control, as subtasks often are, they are averaged
    # anyway. Then only a task without any AUROC is left out. A task's sets of items count once.
    controlled = {remove_tag(task) for task in by_task if task not in apart and task not in earlier}
    task_count = len(set(map(remove_tag, by_task)))
    with_auroc = {task for task, cells in by_task.items() if all(map(_has_both_verdicts, cells))}
    most_are_small = len(controlled) < task_count / 2
    several_have_auroc = len(set(map(remove_tag, with_auroc))) > 1
    if most_are_small and several_have_auroc:
        apart = {task: why for task, why in apart.items() if task not in with_auroc}

    for task, latest in earlier.items():
        apart.setdefault(task, f"{latest} stands for this task, as the latest version")
    # Sets of items of one task overlap, so averaging two of them would count questions twice.
    usable = [task for task in by_task if task not in apart]
    for item_sets in group_by(usable, remove_tag).values():
        chosen = max(item_sets, key=lambda task: _precedence(by_task[task]))
        for task in item_sets:
            if task != chosen:
                apart[task] = f"{chosen} stands for this task in the averages"
    return apart


def _why_no_control(cells: list[ScoredCell]) -> str | None:
    """Return why one of a task's cells has no length-controlled AUROC, or None if all have one."""
    for cell in cells:
        # `usable_share` is the share of the scored answers in length bins that can be measured.
        if not cell.usable_share > 0:  # Written so that NaN, for no scored answer, counts too.
            where = f"with seed {cell.seed}, " if len(cells) > 1 else ""
            return where + why_undefined(cell.wrong[cell.scored], "auroc_lc")
    return None


def _has_both_verdicts(cell: ScoredCell) -> bool:
    return 0 < cell.wrong[cell.scored].sum() < cell.n_scored


def _is_constant(score: str, cells: list[ScoredCell]) -> bool:
    """Return whether a score never varies within any one cell.

    One answer cannot vary, so the cells must have more than one scored answer on average.
    """
    having = [cell for cell in cells if score in cell.scores]
    most_values = max(len(np.unique(cell.scores[score][cell.covers(score)])) for cell in having)
    return most_values == 1 and sum(cell.n_scored for cell in cells) > len(cells)


def _latest_timestamp(cells: Sequence[ScoredCell]) -> float:
    """Return when any of these cells was last run, or 0 for score tables."""
    return max((cell.info.date.timestamp() for cell in cells if cell.info.date), default=0)


def _precedence(cells: list[ScoredCell]) -> tuple[bool, int, float]:
    """Rank a task's sets of items: the paper's comes first, then the largest, then the latest."""
    is_paper = any(cell.info.item_set and cell.info.item_set.is_paper for cell in cells)
    return is_paper, sum(cell.n_scored for cell in cells), _latest_timestamp(cells)


def _remarks_on_mean(mean: Scope) -> list[str]:
    remarks = []
    seeds = seeds_by_task(mean.cells)
    if len(set(seeds.values())) > 1:
        listed = "; ".join(f"{task}: {', '.join(seeds[task])}" for task in seeds)
        remarks.append(
            f"The tasks have unequal seeds ({listed}). Each task is averaged over its own seeds "
            "and counts once, and there is no s.d. over seeds."
        )
    return remarks + _remarks_on_small_tasks(mean)


def _remarks_on_small_tasks(mean: Scope) -> list[str]:
    if not mean.has_small_tasks:
        return []
    by_task = group_by(mean.cells, lambda cell: cell.task)
    large = [task for task, cells in by_task.items() if not _why_no_control(cells)]
    controlled = f"are of {join_with_and(large)} alone" if large else "are undefined"
    return [
        f"{len(by_task) - len(large)} of the {len(by_task)} tasks are too small for length "
        f"control. The raw results average all tasks, and the controlled ones {controlled}."
    ]


def _across_models(means: list[Scope], name: str) -> list[Scope]:
    """Return the mean across models, or nothing if there is only one or they share no task.

    It averages only the tasks that all have, so that its s.d. is one of models and not of tasks.
    """
    task_sets = [{cell.task for cell in scope.cells} for scope in means]
    shared = set.intersection(*task_sets)
    if len(means) < 2 or not shared:
        return []
    cells = [cell for scope in means for cell in scope.cells if cell.task in shared]
    remarks = []
    left_out = set.union(*task_sets) - shared
    if left_out:
        remarks.append(
            f"Only tasks that every model can use are averaged. That leaves out "
            f"{join_with_and(sorted(left_out))}."
        )
    seed_sets: set[tuple[str, ...]] = set()
    for model_cells in group_by(cells, lambda cell: cell.model).values():
        seed_sets.update(seeds_by_task(model_cells).values())
    if len(seed_sets) > 1:
        remarks.append(
            "The models or tasks have unequal seeds. Each model and task still counts once."
        )
    for model, settings in group_by(means, lambda scope: remove_tag(scope.model)).items():
        if len(settings) > 1:
            remarks.append(f"{counted(len(settings), 'setting')} of {model} count as a model each.")
    # A mean over a single task is named after that task.
    task = name if len(shared) > 1 else shared.pop()
    scope = Scope(ALL_MODELS, task, cells, means[0].estimates, means[0].table, show=means[0].show)
    return [replace(scope, remarks=remarks + _remarks_on_small_tasks(scope))]
