"""Decide which cells each table of a report averages, and make a `Scope` of them.

A task that is left out of its model's mean is *set apart*, and is reported separately. A task is
*small* if it has no length-controlled AUROC, which usually means that it has too few answers.

One task can have been run on several *item sets*, such as two versions of a file. Each item set
then appears as a separate task, with a tag in its name: `task [1a2b3c4d]`. `remove_tag` returns the
plain name.
"""

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_uspace.analysis.cell import ScoredCell, comparable_groups
from lm_eval_uspace.analysis.numbers.estimates import Estimates, seeds_by_task
from lm_eval_uspace.analysis.numbers.scopes import (
    ALL_CHOICE_TASKS,
    ALL_MODELS,
    ALL_TASKS,
    Scope,
    ScopeLayout,
    why_no_length_control,
)
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.utils.formatting import counted, join_with_and, remove_tag
from lm_eval_uspace.utils.grouping import group_by


def make_layout(
    table: AnswerTable,
    resamples: int,
    cells: list[ScoredCell] | None = None,
    *,
    show: Sequence[str] | None = None,
) -> ScopeLayout:
    """Return the scopes of a table, or of cells taken from it. Nothing is resampled yet.

    `show` names the scores that `--show` has chosen for tables and plots. It is None by default.
    """
    cells = table.cells if cells is None else cells
    estimates = Estimates(cells, resamples)
    answered = [cell for cell in cells if cell.ids]  # `ids` has an id for each answer.
    # `ranks_options` means that the model ranked options by likelihood, and generated no text.
    has_generated_tasks = not all(cell.info.ranks_options for cell in answered)

    def mean_name(mean_cells: list[ScoredCell]) -> str:
        # A mean over option-ranking tasks needs a distinct name only if there are other tasks too.
        if has_generated_tasks and mean_cells[0].info.ranks_options:
            return ALL_CHOICE_TASKS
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
    # Two tasks are versions of one file if they have the same untagged name and the same source.
    file_by_task = {}
    for task, cells in by_task.items():
        item_set = cells[0].info.item_set
        # `item_set` says which questions a task served, and is None for a score table.
        if item_set and item_set.source.startswith(OWN_FILE_PREFIX):
            file_by_task[task] = (remove_tag(task), item_set.source)
    earlier: dict[str, str] = {}
    for versions in group_by(file_by_task, lambda task: file_by_task[task]).values():
        latest = max(versions, key=lambda task: _latest_timestamp(by_task[task]))
        earlier |= {task: latest for task in versions if task != latest}
    return earlier


def _tasks_set_apart(by_task: dict[str, list[ScoredCell]]) -> dict[str, str]:
    """Map each task that is left out of the model's mean to the reason."""
    earlier = earlier_versions(by_task)
    why_set_apart = {
        task: why for task, cells in by_task.items() if (why := why_no_length_control(cells))
    }
    # Small tasks are normally set apart. But if most tasks are small, as a benchmark's subtasks
    # often are, then every task that has a raw AUROC is averaged. Tasks are counted without their
    # tags, so that the item sets of one task count as one.
    large_tasks = {
        remove_tag(task) for task in by_task if task not in why_set_apart and task not in earlier
    }
    task_count = len(set(map(remove_tag, by_task)))
    with_auroc = {task for task, cells in by_task.items() if all(map(_has_both_verdicts, cells))}
    most_are_small = len(large_tasks) < task_count / 2
    several_have_auroc = len(set(map(remove_tag, with_auroc))) > 1
    if most_are_small and several_have_auroc:
        why_set_apart = {task: why for task, why in why_set_apart.items() if task not in with_auroc}

    for task, latest in earlier.items():
        why_set_apart.setdefault(task, f"{latest} stands for this task, as the latest version")
    # The item sets of one task overlap, so averaging two of them would count questions twice.
    usable = [task for task in by_task if task not in why_set_apart]
    for item_sets in group_by(usable, remove_tag).values():
        chosen = max(item_sets, key=lambda task: _precedence(by_task[task]))
        for task in item_sets:
            if task != chosen:
                why_set_apart[task] = f"{chosen} stands for this task in the averages"
    return why_set_apart


def _has_both_verdicts(cell: ScoredCell) -> bool:
    """Return whether the cell has both right and wrong answers, which an AUROC needs."""
    return 0 < cell.wrong[cell.scored].sum() < cell.n_scored


def _latest_timestamp(cells: Sequence[ScoredCell]) -> float:
    """Return when any of these cells was last run, or 0 for score tables."""
    return max((cell.info.date.timestamp() for cell in cells if cell.info.date), default=0)


def _precedence(cells: list[ScoredCell]) -> tuple[bool, int, float]:
    """Return a sort key that prefers the paper's item set, then the largest, then the latest."""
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
    large = [task for task, cells in by_task.items() if not why_no_length_control(cells)]
    sentence_end = f"are of {join_with_and(large)} alone" if large else "are undefined"
    return [
        f"{len(by_task) - len(large)} of the {len(by_task)} tasks are too small for length "
        f"control. The raw results average all tasks, and the controlled ones {sentence_end}."
    ]


def _across_models(means: list[Scope], name: str) -> list[Scope]:
    """Return a list with the mean across models. It is empty unless several models share a task.

    Only the tasks that every model has are averaged. Otherwise the standard deviation across
    models would also reflect the differences between tasks.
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
            remarks.append(f"{counted(len(settings), 'setting')} of {model} count as a model each.")
    # A mean over a single task is named after that task.
    task = name if len(shared) > 1 else shared.pop()
    scope = Scope(ALL_MODELS, task, cells, means[0].estimates, means[0].table, show=means[0].show)
    return [replace(scope, remarks=remarks + _remarks_on_small_tasks(scope))]
