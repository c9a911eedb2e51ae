"""Which cells each table averages, and how."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from lm_eval_uspace.analysis.scored import ScoredCell, fitted_names, score_names
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.bins import is_one_bin, usable_share
from lm_eval_uspace.analysis.stats.intervals import why_undefined
from lm_eval_uspace.data.item import OWN_FILE
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.words import count, listed, untagged

ALL_MODELS = "all models"
ALL_TASKS = "mean over tasks"


@dataclass(frozen=True, eq=False)
class Scope:
    """The cells that one table averages."""

    model: str
    task: str
    cells: list[ScoredCell]
    apart: str | None = None
    """Why this task is in no average."""
    remarks: Sequence[str] = ()
    """What a reader must know about this average."""

    @property
    def name(self) -> str:
        return f"{self.model}, {self.task}"

    @property
    def n_scored(self) -> int:
        return sum(cell.n_scored for cell in self.cells)

    @cached_property
    def scores(self) -> list[str]:
        """Those that every model and task here has. A mean over only some is not comparable."""
        parts = grouped(self.cells, lambda cell: (cell.model, cell.task)).values()
        names = score_names(self.cells)
        return [n for n in names if all(any(n in cell.scores for cell in own) for own in parts)]

    @cached_property
    def constant(self) -> list[str]:
        """The scores, other than length, that have one value on all answers of each cell."""
        sizes = {
            name: [len(set(c.scores[name][c.covers(name)])) for c in self.cells if name in c.scores]
            for name in self.scores
        }
        enough = self.n_scored > len(self.cells)
        return [name for name in sizes if enough and name != "length" and max(sizes[name]) == 1]

    @cached_property
    def twins(self) -> dict[str, str]:
        """For each score that has the values of an earlier one on every answer, that one."""
        whole = [name for name in self.scores if all(name in c.scores for c in self.cells)]
        values = {n: np.concatenate([c.scores[n][c.scored] for c in self.cells]) for n in whole}
        twins: dict[str, str] = {}
        for first, second in combinations(whole if self.n_scored > 1 else (), 2):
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
        return any(cell.lacks_many for cell in self.cells)

    @property
    def uncontrolled(self) -> bool:
        """Whether any cell's lengths tie into one bin."""
        return any(is_one_bin(c.wrong[c.scored], c.length[c.scored]) for c in self.cells)


@dataclass(frozen=True)
class Layout:
    tasks: list[Scope]
    """One per model and task."""
    means: list[Scope]
    """One per model that has a task to average. With only one, it is that task's own scope."""
    overall: Scope | None

    @property
    def main(self) -> list[Scope]:
        """The scopes that get findings and comparisons. Every cell is in one of them."""
        own = [*self.means, *(scope for scope in self.tasks if scope.apart)]
        return sorted(own, key=lambda s: s.model) + ([self.overall] if self.overall else [])

    @property
    def every(self) -> list[Scope]:
        return list(dict.fromkeys([*self.main, *self.tasks]))


def lay_out(cells: list[ScoredCell]) -> Layout:
    tasks, means = [], []
    for model, own in grouped([cell for cell in cells if cell.ids], lambda c: c.model).items():
        scopes = _task_scopes(model, own)
        tasks += scopes
        used = [scope for scope in scopes if not scope.apart]
        if len(used) > 1:
            averaged = [cell for scope in used for cell in scope.cells]
            means.append(Scope(model, ALL_TASKS, averaged, remarks=_unequal_seeds(averaged)))
        else:
            means += used
    return Layout(tasks, means, _across_models(means) if len(means) > 1 else None)


def _task_scopes(model: str, cells: list[ScoredCell]) -> list[Scope]:
    by_task = grouped(cells, lambda cell: cell.task)
    apart = {task: _too_few(own) for task, own in by_task.items()}
    # Item sets of one task overlap, so averaging two of them would count questions twice.
    for sets in grouped(by_task, untagged).values():
        earlier = earlier_versions({task: by_task[task] for task in sets})
        for task, latest in earlier.items():
            apart[task] = apart[task] or f"{latest} stands for this task, as the latest version"
        if usable := [task for task in sets if not apart[task]]:
            chosen = max(usable, key=lambda task: _standing(by_task[task]))
            apart |= {
                t: f"{chosen} stands for this task in the averages" for t in usable if t != chosen
            }
    return [Scope(model, task, own, apart[task]) for task, own in by_task.items()]


def earlier_versions(sets: dict[str, list[ScoredCell]]) -> dict[str, str]:
    """For each set that was run from an own file which has changed since, the latest set."""
    files = {task: facts.cell.items.source for task, own in sets.items() if (facts := own[0].facts)}
    earlier: dict[str, str] = {}
    for (_, source), versions in grouped(files, lambda t: (untagged(t), files[t])).items():
        if source.startswith(OWN_FILE):
            latest = max(versions, key=lambda task: last_run(sets[task]))
            earlier |= {task: latest for task in versions if task != latest}
    return earlier


def last_run(cells: Sequence[ScoredCell]) -> float:
    """As a timestamp, and 0 for tables."""
    return max((cell.facts.date.timestamp() for cell in cells if cell.facts), default=0)


def _standing(cells: list[ScoredCell]) -> tuple[bool, int, float]:
    is_paper = any(cell.facts and cell.facts.cell.items.is_paper for cell in cells)
    return is_paper, sum(cell.n_scored for cell in cells), last_run(cells)


def _too_few(cells: list[ScoredCell]) -> str | None:
    for cell in cells:
        wrong = cell.wrong[cell.scored]
        if not usable_share(wrong, cell.length[cell.scored]) > 0:
            where = f"with seed {cell.seed}, " if len(cells) > 1 else ""
            return where + why_undefined(wrong, "auroc_lc")
    return None


def _seeds(cells: Sequence[ScoredCell]) -> dict[str, tuple[str, ...]]:
    by_task = grouped(cells, lambda cell: cell.task)
    return {task: tuple(sorted(cell.seed for cell in own)) for task, own in by_task.items()}


def _unequal_seeds(cells: list[ScoredCell]) -> list[str]:
    seeds = _seeds(cells)
    if len(set(seeds.values())) == 1:
        return []
    each = "; ".join(f"{task}: {', '.join(own)}" for task, own in seeds.items())
    return [
        f"The tasks have unequal seeds ({each}). Each task is averaged over its own seeds and "
        "counts once, and there is no s.d. over seeds."
    ]


def _across_models(means: list[Scope]) -> Scope | None:
    """Only the tasks that all these models have, so that the s.d. is of models, not of tasks."""
    tasks = [{cell.task for cell in scope.cells} for scope in means]
    shared, others = set.intersection(*tasks), set.union(*tasks)
    if not shared:
        return None
    cells = [cell for scope in means for cell in scope.cells if cell.task in shared]
    remarks = []
    if others - shared:
        remarks.append(
            f"Only tasks that every model can use are averaged. That leaves out "
            f"{listed(sorted(others - shared))}."
        )
    seeds = [_seeds(own) for own in grouped(cells, lambda cell: cell.model).values()]
    if len({own for model in seeds for own in model.values()}) > 1:
        remarks.append(
            "The models or tasks have unequal seeds. Each model and task still counts once."
        )
    for name, same in grouped(means, lambda scope: untagged(scope.model)).items():
        if len(same) > 1:
            remarks.append(f"{count(len(same), 'setting')} of {name} count as a model each.")
    return Scope(ALL_MODELS, ALL_TASKS if len(shared) > 1 else shared.pop(), cells, None, remarks)


def average(values: Mapping[ScoredCell, Floats]) -> Floats:
    """Each model counts once, and within it each task. One NaN makes the mean NaN.

    With the same seeds in every task, this is the mean over tasks and then over seeds.
    """
    means = []
    for model in grouped(values, lambda cell: cell.model).values():
        tasks = grouped(model, lambda cell: cell.task).values()
        means.append(np.mean([np.mean([values[c] for c in task], 0) for task in tasks], 0))
    return np.mean(means, 0)


def spread(values: Mapping[ScoredCell, Floats]) -> float:
    """The sample s.d. of the models' means or, for a single model, of its seeds' means."""
    parts = grouped(values, lambda cell: cell.model)
    if len(parts) == 1 and len(set(_seeds(list(values)).values())) == 1:
        parts = grouped(values, lambda cell: cell.seed)
    if len(parts) < 2:
        return math.nan
    return float(np.std([average({c: values[c] for c in part}) for part in parts.values()], ddof=1))
