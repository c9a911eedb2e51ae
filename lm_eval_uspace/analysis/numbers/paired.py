"""`--compare-models A:B`: two runs on the items that both have, under the same resamples."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import (
    ACCURACIES,
    ANSWERS,
    LEVEL,
    Estimates,
    Series,
    average,
)
from lm_eval_uspace.analysis.numbers.scopes import ALL_TASKS, Layout
from lm_eval_uspace.analysis.scored import HOW_TO_COMPLETE, ScoredCell, score_names, why_unfair
from lm_eval_uspace.analysis.stats.arrays import METRICS, Floats
from lm_eval_uspace.analysis.stats.intervals import Interval, summarise
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.words import untagged

MEAN_LENGTH, ANCHOR_RATE = "length", "anchor_rate"
Key = tuple[str, str]
Sides = tuple[list[ScoredCell], list[ScoredCell]]


@dataclass(frozen=True)
class Paired:
    """The first model minus the second."""

    first: str
    second: str
    gaps: dict[str, dict[Key, Interval]]
    """By task, and then by score and metric. With several tasks, their mean comes last."""
    sides: dict[str, dict[Key, tuple[float, float]]]
    """Each model's own figure on the same items."""


def compare_models(asked: str, layout: Layout) -> Paired:
    cells = [cell for scope in layout.tasks for cell in scope.cells]
    names = _two_models(asked, cells)
    tasks = _shared_tasks(names, layout)
    shared = [cell for sides in tasks.values() for side in sides for cell in side]
    if unfair := [cell for cell in cells if cell.model in names and cell.lacks_many]:
        raise UspaceError(f"Cannot compare {asked} yet: {why_unfair(unfair)}. {HOW_TO_COMPLETE}")
    estimates = Estimates(shared, layout.estimates.resamples)
    series = {cell: estimates.series[cell] | _of_texts(cell, estimates) for cell in shared}
    if len(tasks) > 1:
        first, second = ([c for c in shared if c.model == name] for name in names)
        tasks[ALL_TASKS] = first, second
    gaps: dict[str, dict[Key, Interval]] = {task: {} for task in tasks}
    sides: dict[str, dict[Key, tuple[float, float]]] = {task: {} for task in tasks}
    keys = [(ANSWERS, metric) for metric in (*ACCURACIES, MEAN_LENGTH, ANCHOR_RATE)]
    keys += [(name, metric) for name in score_names(shared) for metric in METRICS]
    for task, (first, second) in tasks.items():
        n = len({(cell.task, id_) for cell in first for id_ in cell.ids})
        for key in [key for key in keys if all(key in series[c] for c in (*first, *second))]:
            a, b = (average({c: series[c][key].values for c in own}) for own in (first, second))
            having = n if key[0] == ANSWERS else _having(first + second, key[0])
            gaps[task][key] = summarise(a - b, LEVEL, having)
            sides[task][key] = float(a[0]), float(b[0])
    return Paired(*names, gaps, sides)


def _two_models(asked: str, cells: list[ScoredCell]) -> tuple[str, str]:
    """A name may hold colons of its own, as in `steer=ambiguity:2`, so each place is tried."""
    splits = [(asked[:n], asked[n + 1 :]) for n, sign in enumerate(asked) if sign == ":"]
    pairs = {(_model(first, cells), _model(second, cells)) for first, second in splits}
    found = [(first, second) for first, second in pairs if first and second and first != second]
    if len(found) != 1:
        known = ", ".join(map(repr, dict.fromkeys(cell.model for cell in cells)))
        raise UspaceError(
            f"Cannot read --compare-models {asked}. Write two different models with a colon "
            f"between, each by its name, its run folder or a part that no other has: {known}."
        )
    return found[0]


def _model(typed: str, cells: list[ScoredCell]) -> str | None:
    """By its whole name, or else by a folder, a setting in its tag, or any part."""
    typed, aliases = typed.strip(), {}
    for model, own in grouped(cells, lambda cell: cell.model).items():
        tags = model.removeprefix(untagged(model)).strip(" []")
        folders = [part.run.path.name for c in own if c.facts for part in c.facts.parts]
        aliases[model] = {PurePosixPath(model).name, tags, *tags.split(", "), *folders}
    for matches in (
        [model for model in aliases if model == typed],
        [m for m, own in aliases.items() if {typed, PurePosixPath(typed).name} & own],
        [model for model in aliases if typed.lower() in model.lower()],
    ):
        if typed and matches:
            return None if matches[1:] else matches[0]
    return None


def _shared_tasks(names: tuple[str, str], layout: Layout) -> dict[str, Sides]:
    """Two sets of items of one task are paired too, on the questions that both have."""
    first, second = ([s for s in layout.tasks if s.model == name] for name in names)
    tasks = {}
    for task, ours in grouped(first, lambda scope: untagged(scope.task)).items():
        theirs = [scope for scope in second if untagged(scope.task) == task]
        pairs = [(a, b) for a in ours for b in theirs]
        if pairs:
            a, b = min(
                pairs, key=lambda p: (p[0].task != p[1].task, bool(p[0].apart or p[1].apart))
            )
            name = a.task if a.task == b.task else task
            if all(sides := _on_shared_items(a.cells, b.cells, name)):
                tasks[name] = sides
    if not tasks:
        own = [f"{s.model} has {s.task}" for s in (*first, *second)]
        raise UspaceError(
            f"{names[0]} and {names[1]} share no item: {'; '.join(own)}. Items are paired by task "
            "and id, so a table needs a column `id`. If two tasks are one, add --same-task A=B."
        )
    return tasks


def _on_shared_items(first: list[ScoredCell], second: list[ScoredCell], task: str) -> Sides:
    cells = [*first, *second]
    # Two runs know their questions, so an id that names another one in each is no shared item.
    by_question = all(cell.facts and not cell.facts.cell.items.is_stock for cell in cells)
    items = {
        cell: [*zip(cell.ids, by_question and cell.questions or cell.ids, strict=True)]
        for cell in cells
        if cell.has_ids
    }
    ours, theirs = ({one for c in side for one in items.get(c, ())} for side in (first, second))
    shared = ours & theirs
    cut = [c.only(np.array([one in shared for one in own], bool)) for c, own in items.items()]
    cut = _with_common_scores([replace(cell, task=task) for cell in cut if cell.ids])
    return [c for c in cut if c.model == first[0].model], [
        c for c in cut if c.model != first[0].model
    ]


def _with_common_scores(cells: list[ScoredCell]) -> list[ScoredCell]:
    """A costly score may cover other items in each run, and is compared where both have it."""
    scores = {cell: dict(cell.scores) for cell in cells}
    for name in [name for name in score_names(cells) if name != "length"]:
        having = [cell for cell in cells if name in cell.scores]
        lacking = [id_ for c in having for id_ in np.array(c.ids)[c.scored & ~c.covers(name)]]
        for cell in having if lacking else ():
            scores[cell][name] = np.where(np.isin(cell.ids, lacking), np.nan, cell.scores[name])
    return [replace(cell, scores=scores[cell]) for cell in cells]


def _having(cells: Sequence[ScoredCell], score: str) -> int:
    """How many items have the score in both models."""
    by_model = grouped(cells, lambda cell: cell.model).values()
    items = (
        {(c.task, i) for c in own for i in np.array(c.ids)[c.covers(score)]} for own in by_model
    )
    return len(set.intersection(*items))


def _of_texts(cell: ScoredCell, estimates: Estimates) -> dict[Key, Series]:
    """Means over all answers, the unfinished ones included."""
    columns: dict[str, Floats] = {MEAN_LENGTH: cell.length}
    if cell.answers:
        columns[ANCHOR_RATE] = np.array([anchor_rate(one.trace().text) for one in cell.answers])
    resampler = estimates.resamplers[cell]
    return {
        (ANSWERS, name): Series(resampler.mean_series(values, estimates.resamples), len(values))
        for name, values in columns.items()
    }


def anchor_rate(text: str) -> float:
    """The share of a text's words that are among the paper's words of doubt."""
    words = re.findall(r"\w+(?:['-]\w+)*", text.lower())
    return sum(word in _anchors() for word in words) / len(words) if words else np.nan


@cache
def _anchors() -> frozenset[str]:
    terms = json.loads((files("lm_eval_uspace.model.lens") / "terms.json").read_bytes())
    return frozenset(word.lower() for sides in terms.values() for word in sides["anchors"])
