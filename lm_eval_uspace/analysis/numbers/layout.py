"""Decide which cells each table of a report averages, and make a `Scope` of them.

A task that is left out of its model's mean is *set apart*, and is reported separately. A task is
*small* if it has no length-controlled AUROC, which usually means that it has too few answers.

One task can have been run on several *item sets*, such as two versions of a file. Each item set
then appears as a separate task, with a tag in its name: `task [1a2b3c4d]`. `remove_tag` returns the
plain name.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lm_eval_uspace.analysis.cell import ScoredCell, comparable_groups
from lm_eval_uspace.analysis.numbers.estimates import Estimates, seeds_by_task
from lm_eval_uspace.analysis.numbers.scopes import (
    ALL_MODELS,
    ALL_OPTION_RANKING_TASKS,
    ALL_TASKS,
    Scope,
    ScopeLayout,
    why_no_length_control,
)
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.utils.formatting import join_with_and, remove_tag
from lm_eval_uspace.utils.grouping import group_by


def make_layout(
    table: AnswerTable,
    resamples: int,
    cells: list[ScoredCell] | None = None,
    *,
    show: Sequence[str] | None = None,
) -> ScopeLayout:
    """Return the scopes of the answer table, or only of the given `cells`.

    The `resamples` bootstrap draws are made later, when a scope is asked for an estimate.
    `show` names the scores to put in tables and plots. It is None unless `--show` was given.
    """
    cells = table.cells if cells is None else cells
    estimates = Estimates(cells, resamples)
    answered = [cell for cell in cells if cell.ids]  # A cell without any answer has no ids.
    # `ranks_options` means that the model ranked options by likelihood, and generated no text.
    has_generated_tasks = not all(cell.info.ranks_options for cell in answered)

    def mean_name(mean_cells: list[ScoredCell]) -> str:
        # Generated tasks and option-ranking tasks get separate means. If the report has both types,
        # the mean of the option-ranking tasks needs a name of its own.
        if has_generated_tasks and mean_cells[0].info.ranks_options:
            return ALL_OPTION_RANKING_TASKS
        return ALL_TASKS

    tasks = []
    means = []
    # A group holds one model's cells: either its generated tasks or its option-ranking tasks.
    for group in comparable_groups(answered):
        model = group[0].model
        by_task = group_by(group, lambda cell: cell.task)
        why_set_apart = _tasks_set_apart(by_task)
        scopes = [
            Scope(model, task, task_cells, estimates, table, why_set_apart.get(task), show=show)
            for task, task_cells in by_task.items()
        ]
        tasks += scopes
        averaged = [scope for scope in scopes if not scope.why_set_apart]
        if len(averaged) > 1:
            mean_cells = [cell for scope in averaged for cell in scope.cells]
            mean = Scope(model, mean_name(group), mean_cells, estimates, table, show=show)
            means.append(replace(mean, remarks=_remarks_on_mean(mean)))
        else:
            means += averaged  # If there is one task to average, its scope is used as the mean.
    across_models = []
    for name, model_means in group_by(means, lambda scope: mean_name(scope.cells)).items():
        across_models += _across_models(model_means, name)
    return ScopeLayout(cells, estimates, tasks, means, across_models)


def earlier_versions(by_task: dict[str, list[ScoredCell]]) -> dict[str, str]:
    """Map each outdated version of a user's question file to its latest version, by task name.

    Args:
        by_task: One model's cells, by task name.
    """
    # Two tasks are versions of one file if they have the same untagged name and the same file name.
    file_by_task = {}
    for task, cells in by_task.items():
        item_set = cells[0].info.item_set
        # `item_set` says which questions a task served, and is None for a score table. For a user's
        # file, `item_set.source` is `OWN_FILE_PREFIX` followed by the file's name.
        if item_set and item_set.source.startswith(OWN_FILE_PREFIX):
            file_by_task[task] = (remove_tag(task), item_set.source)
    earlier: dict[str, str] = {}
    for versions in group_by(file_by_task, lambda task: file_by_task[task]).values():
        latest = max(versions, key=lambda task: _latest_timestamp(by_task[task]))
        earlier |= {task: latest for task in versions if task != latest}
    return earlier


def _tasks_set_apart(by_task: dict[str, list[ScoredCell]]) -> dict[str, str]:
    """Map each task that is left out of the model's mean to the reason."""
    outdated = earlier_versions(by_task)
    why_small = {
        task: why for task, cells in by_task.items() if (why := why_no_length_control(cells))
    }
    # A user's file counts as large only if its latest version is large.
    up_to_date = [task for task in by_task if task not in outdated]
    n_large = _count_tasks(task for task in up_to_date if task not in why_small)
    most_are_small = n_large < _count_tasks(by_task) / 2
    with_auroc = {
        task for task, cells in by_task.items() if all(cell.has_both_verdicts for cell in cells)
    }
    has_aurocs_to_average = _count_tasks(with_auroc) > 1
    if most_are_small and has_aurocs_to_average:
        # This is common for a benchmark with many subtasks. The mean then includes small tasks
        # too, provided that they have an AUROC without length control.
        why_set_apart = {task: why for task, why in why_small.items() if task not in with_auroc}
    else:
        why_set_apart = dict(why_small)

    # An outdated version of a user's file is never averaged, even if it is larger than the latest.
    # If it is already set apart for being small, it keeps that reason.
    for task, latest in outdated.items():
        why_set_apart.setdefault(task, f"{latest} is averaged instead, as the latest version")
    # A task may still have several item sets, such as two selections from one benchmark. They can
    # overlap, so averaging two of them would count questions twice.
    usable = [task for task in by_task if task not in why_set_apart]
    for item_sets in group_by(usable, remove_tag).values():
        chosen = max(item_sets, key=lambda task: _precedence(by_task[task]))
        for task in item_sets:
            if task != chosen:
                why_set_apart[task] = f"{chosen} is averaged instead"
    return why_set_apart


def _count_tasks(task_names: Iterable[str]) -> int:
    """Return the number of distinct tasks, counting all item sets of one task as one."""
    return len({remove_tag(task) for task in task_names})


def _latest_timestamp(cells: Sequence[ScoredCell]) -> float:
    """Return the latest date of these cells, or 0 if they come from an undated score table."""
    return max((cell.info.date.timestamp() for cell in cells if cell.info.date), default=0)


def _precedence(cells: list[ScoredCell]) -> tuple[bool, int, float]:
    """Return a sort key that prefers the paper's item set, then the largest, then the latest."""
    is_paper = any(cell.info.item_set and cell.info.item_set.is_paper for cell in cells)
    return is_paper, sum(cell.n_scored for cell in cells), _latest_timestamp(cells)


def _remarks_on_mean(mean: Scope) -> list[str]:
    remarks = []
    task_seeds: dict[str, tuple[str, ...]] = seeds_by_task(mean.cells)
    if len(set(task_seeds.values())) > 1:
        listed = "; ".join(f"{task}: {', '.join(seeds)}" for task, seeds in task_seeds.items())
        remarks.append(
            f"The tasks have unequal seeds ({listed}). Each task is averaged over its own seeds "
            "and counts once, and there is no s.d. over seeds."
        )
    return remarks + _remarks_on_small_tasks(mean)


def _remarks_on_small_tasks(mean: Scope) -> list[str]:
    if not mean.has_small_tasks:
        return []
    by_task = group_by(mean.cells, lambda cell: cell.task)
    large = [task for task, cells in by_task.items() if not why_no_length_control(cells)]
    sentence_end = f"are of {join_with_and(large)} alone" if large else "are undefined"
    return [
        f"{len(by_task) - len(large)} of the {len(by_task)} tasks are too small for length "
        f"control. The raw results average all tasks, and the controlled ones {sentence_end}."
    ]


def _across_models(means: list[Scope], name: str) -> list[Scope]:
    """Return the mean across models as a list of one scope, or [] if there is no such mean.

    `means` has one scope for each model. Only the tasks that are in all of them are averaged, or
    else the standard deviation across models would also reflect the differences between tasks.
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
    # One model can appear under several settings, as in `model [block=20]` and `model [block=25]`.
    for model, settings in group_by(means, lambda scope: remove_tag(scope.model)).items():
        if len(settings) > 1:
            remarks.append(f"{len(settings)} settings of {model} are averaged as separate models.")
    # A mean over a single task is named after that task.
    task = name if len(shared) > 1 else shared.pop()
    first = means[0]  # `estimates`, `table` and `show` are the same in every scope.
    scope = Scope(ALL_MODELS, task, cells, first.estimates, first.table, show=first.show)
    return [replace(scope, remarks=remarks + _remarks_on_small_tasks(scope))]
