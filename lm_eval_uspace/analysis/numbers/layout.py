"""Decide which cells each table of a report averages, and make a `Scope` of them.

A task that cannot enter its model's mean is *set apart*, and gets its own finding. A task is
*small* if it has no length-controlled AUROC, which usually means that it has too few answers.

One task can have been run on several *sets of items*, such as two versions of a file. Their names
differ by a tag, as in `task [1a2b3c4d]`, which `remove_tag` takes off.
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
    why_set_apart = {
        task: why for task, cells in by_task.items() if (why := why_no_length_control(cells))
    }
    # If most tasks are too small for length control, as subtasks often are, they are averaged
    # anyway. Then only a task without any AUROC is left out. A task's sets of items count once.
    controlled = {
        remove_tag(task) for task in by_task if task not in why_set_apart and task not in earlier
    }
    task_count = len(set(map(remove_tag, by_task)))
    with_auroc = {task for task, cells in by_task.items() if all(map(_has_both_verdicts, cells))}
    most_are_small = len(controlled) < task_count / 2
    several_have_auroc = len(set(map(remove_tag, with_auroc))) > 1
    if most_are_small and several_have_auroc:
        why_set_apart = {task: why for task, why in why_set_apart.items() if task not in with_auroc}

    for task, latest in earlier.items():
        why_set_apart.setdefault(task, f"{latest} stands for this task, as the latest version")
    # Sets of items of one task overlap, so averaging two of them would count questions twice.
    usable = [task for task in by_task if task not in why_set_apart]
    for item_sets in group_by(usable, remove_tag).values():
        chosen = max(item_sets, key=lambda task: _precedence(by_task[task]))
        for task in item_sets:
            if task != chosen:
                why_set_apart[task] = f"{chosen} stands for this task in the averages"
    return why_set_apart


def _has_both_verdicts(cell: ScoredCell) -> bool:
    return 0 < cell.wrong[cell.scored].sum() < cell.n_scored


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
    large = [task for task, cells in by_task.items() if not why_no_length_control(cells)]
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
