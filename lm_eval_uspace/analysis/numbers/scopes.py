"""Which cells each table averages, and how."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import Estimate, Estimates, seeds_by_task
from lm_eval_uspace.analysis.scored import ScoredCell, fitted_names, score_names
from lm_eval_uspace.analysis.stats.bins import is_one_bin
from lm_eval_uspace.analysis.stats.intervals import why_undefined
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.utils.formatting import counted, join_with_and, remove_tag
from lm_eval_uspace.utils.grouping import group_by

ALL_MODELS = "all models"
ALL_TASKS = "mean over tasks"


@dataclass(frozen=True, eq=False)
class Scope:
    """The cells that one table averages."""

    model: str
    task: str
    cells: list[ScoredCell]
    estimates: Estimates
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

    @property
    def resamples(self) -> int:
        return self.estimates.resamples

    @property
    def seed(self) -> int:
        """For resamples of its task's items, which are then the same for every model."""
        return zlib.crc32(self.task.encode(errors="replace"))

    def estimate(self, score: str, metric: str) -> Estimate:
        return self.estimates.of(self.cells, score, metric)

    @cached_property
    def scores(self) -> list[str]:
        """Those that every model and task here has. A mean over only some is not comparable."""
        parts = group_by(self.cells, lambda cell: (cell.model, cell.task)).values()
        names = score_names(self.cells)
        return [n for n in names if all(any(n in cell.scores for cell in own) for own in parts)]

    @cached_property
    def constant(self) -> list[str]:
        """The scores, other than length, that have one value in each cell of some model."""

        def is_constant(name: str, cells: list[ScoredCell]) -> bool:
            sizes = [len(set(c.scores[name][c.covers(name)])) for c in cells if name in c.scores]
            return sum(cell.n_scored for cell in cells) > len(cells) and max(sizes) == 1

        models = group_by(self.cells, lambda cell: cell.model).values()
        names = [name for name in self.scores if name != "length"]
        return [name for name in names if any(is_constant(name, own) for own in models)]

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
    def is_equally_long(self) -> bool:
        return all(len(set(cell.length[cell.scored])) == 1 for cell in self.cells)

    @property
    def uncontrolled(self) -> bool:
        """Whether any cell's lengths tie into one bin."""
        return any(is_one_bin(c.wrong[c.scored], c.length[c.scored]) for c in self.cells)


@dataclass(frozen=True)
class ScopeLayout:
    """The scopes of some cells."""

    cells: list[ScoredCell]
    estimates: Estimates
    tasks: list[Scope]
    """One per model and task."""
    means: list[Scope]
    """One per model that has a task to average. With only one, it is that task's own scope."""
    overall: Scope | None

    @property
    def by_model(self) -> list[Scope]:
        """Each model's mean, and the tasks that it leaves out. Every cell is in one of them."""
        own = [*self.means, *(scope for scope in self.tasks if scope.apart)]
        return sorted(own, key=lambda scope: scope.model)

    @property
    def main(self) -> list[Scope]:
        """The scopes that get findings and comparisons."""
        return self.by_model + ([self.overall] if self.overall else [])

    @property
    def every(self) -> list[Scope]:
        return list(dict.fromkeys([*self.main, *self.tasks]))

    @property
    def unscored_models(self) -> list[str]:
        by_model = group_by(self.cells, lambda cell: cell.model)
        return [model for model, own in by_model.items() if not any(c.n_scored for c in own)]


def lay_out(cells: list[ScoredCell], resamples: int) -> ScopeLayout:
    """Nothing is resampled until a scope is asked for an estimate."""
    tasks, means, estimates = [], [], Estimates(cells, resamples)
    for model, own in group_by([cell for cell in cells if cell.ids], lambda c: c.model).items():
        scopes = _task_scopes(model, own, estimates)
        tasks += scopes
        used = [scope for scope in scopes if not scope.apart]
        if len(used) > 1:
            averaged = [cell for scope in used for cell in scope.cells]
            means.append(
                Scope(model, ALL_TASKS, averaged, estimates, remarks=_unequal_seeds(averaged))
            )
        else:
            means += used
    return ScopeLayout(
        cells, estimates, tasks, means, _across_models(means) if len(means) > 1 else None
    )


def _task_scopes(model: str, cells: list[ScoredCell], estimates: Estimates) -> list[Scope]:
    by_task = group_by(cells, lambda cell: cell.task)
    apart = {task: _too_few(own) for task, own in by_task.items()}
    # Item sets of one task overlap, so averaging two of them would count questions twice.
    for sets in group_by(by_task, remove_tag).values():
        earlier = earlier_versions({task: by_task[task] for task in sets})
        for task, latest in earlier.items():
            apart[task] = apart[task] or f"{latest} stands for this task, as the latest version"
        if usable := [task for task in sets if not apart[task]]:
            chosen = max(usable, key=lambda task: _standing(by_task[task]))
            apart |= {
                t: f"{chosen} stands for this task in the averages" for t in usable if t != chosen
            }
    return [Scope(model, task, own, estimates, apart[task]) for task, own in by_task.items()]


def earlier_versions(sets: dict[str, list[ScoredCell]]) -> dict[str, str]:
    """For each set that was run from an own file which has changed since, the latest set."""
    files = {task: facts.cell.items.source for task, own in sets.items() if (facts := own[0].facts)}
    earlier: dict[str, str] = {}
    for (_, source), versions in group_by(files, lambda t: (remove_tag(t), files[t])).items():
        if source.startswith(OWN_FILE_PREFIX):
            latest = max(versions, key=lambda task: _latest_date(sets[task]))
            earlier |= {task: latest for task in versions if task != latest}
    return earlier


def _latest_date(cells: Sequence[ScoredCell]) -> float:
    """As a timestamp, and 0 for tables."""
    return max((cell.facts.date.timestamp() for cell in cells if cell.facts), default=0)


def _standing(cells: list[ScoredCell]) -> tuple[bool, int, float]:
    is_paper = any(cell.facts and cell.facts.cell.items.is_paper for cell in cells)
    return is_paper, sum(cell.n_scored for cell in cells), _latest_date(cells)


def _too_few(cells: list[ScoredCell]) -> str | None:
    for cell in cells:
        if not cell.usable_share > 0:
            where = f"with seed {cell.seed}, " if len(cells) > 1 else ""
            return where + why_undefined(cell.wrong[cell.scored], "auroc_lc")
    return None


def _unequal_seeds(cells: list[ScoredCell]) -> list[str]:
    seeds = seeds_by_task(cells)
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
            f"{join_with_and(sorted(others - shared))}."
        )
    seeds = [seeds_by_task(own) for own in group_by(cells, lambda cell: cell.model).values()]
    if len({own for model in seeds for own in model.values()}) > 1:
        remarks.append(
            "The models or tasks have unequal seeds. Each model and task still counts once."
        )
    for name, same in group_by(means, lambda scope: remove_tag(scope.model)).items():
        if len(same) > 1:
            remarks.append(f"{counted(len(same), 'setting')} of {name} count as a model each.")
    task = ALL_TASKS if len(shared) > 1 else shared.pop()
    return Scope(ALL_MODELS, task, cells, means[0].estimates, remarks=remarks)
