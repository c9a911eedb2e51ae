"""`--compare-models A:B`: two runs on the items that both have, under the same resamples."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import compress
from pathlib import PurePosixPath

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import (
    ACCURACIES,
    ANSWERS,
    LEVEL,
    BootstrapSeries,
    Estimates,
)
from lm_eval_uspace.analysis.numbers.scopes import ALL_TASKS, ScopeLayout
from lm_eval_uspace.analysis.scored import ScoredCell, how_to_complete, score_names, why_unfair
from lm_eval_uspace.analysis.stats.arrays import METRICS, Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import Interval, summarise
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import digest
from lm_eval_uspace.utils.formatting import remove_tag
from lm_eval_uspace.utils.grouping import group_by

MEAN_LENGTH, ANCHOR_RATE = "length", "anchor_rate"
Key = tuple[str, str]
CellPair = tuple[ScoredCell, ScoredCell]


@dataclass(frozen=True)
class ModelComparison:
    """The first model minus the second."""

    first: str
    second: str
    gaps: dict[str, dict[Key, Interval]]
    """By task, and then by score and metric. With several tasks, their mean comes last."""
    sides: dict[str, dict[Key, tuple[float, float]]]
    """Each model's own figure on the same items."""


def compare_models(asked: str, layout: ScopeLayout) -> ModelComparison:
    cells = [cell for scope in layout.tasks for cell in scope.cells]
    names = _two_models(asked, cells)
    if unfair := [cell for cell in cells if cell.model in names and cell.lacks_many]:
        why = f"{why_unfair(unfair)}. {how_to_complete(unfair)}"
        raise UspaceError(f"Cannot compare {asked} yet: {why}")
    tasks = _shared_tasks(names, layout)
    shared = list(dict.fromkeys(c for pairs in tasks.values() for pair in pairs for c in pair))
    estimates = Estimates(shared, layout.estimates.resamples)
    series = {cell: estimates.series[cell] | _of_texts(cell, estimates) for cell in shared}
    scopes = {task: [pairs] for task, pairs in tasks.items()}
    if len(tasks) > 1:
        scopes[ALL_TASKS] = list(tasks.values())
    gaps: dict[str, dict[Key, Interval]] = {task: {} for task in scopes}
    sides: dict[str, dict[Key, tuple[float, float]]] = {task: {} for task in scopes}
    keys = [(ANSWERS, metric) for metric in (*ACCURACIES, MEAN_LENGTH, ANCHOR_RATE)]
    keys += [(name, metric) for name in score_names(shared) for metric in METRICS]
    for task, own in scopes.items():
        used = {cell for pairs in own for pair in pairs for cell in pair}
        for key in [key for key in keys if all(key in series[cell] for cell in used)]:
            values = {cell: series[cell][key].values for cell in used}
            a, b = np.mean([_weighted(pairs, values) for pairs in own], axis=0)
            gaps[task][key] = summarise(a - b, LEVEL, _having(used, key))
            sides[task][key] = float(a[0]), float(b[0])
    return ModelComparison(*names, gaps, sides)


def _weighted(pairs: list[CellPair], values: dict[ScoredCell, Floats]) -> Floats:
    """[2, 1 + resamples] Each side's mean over the pairs, which count by their items."""
    each = [(values[first], values[second]) for first, second in pairs]
    return np.average(each, axis=0, weights=[len(first.ids) for first, _ in pairs])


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
    for model, own in group_by(cells, lambda cell: cell.model).items():
        tags = model.removeprefix(remove_tag(model)).strip(" []")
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


def _shared_tasks(names: tuple[str, str], layout: ScopeLayout) -> dict[str, list[CellPair]]:
    """Two sets of items of one task are paired too, on the questions that both have."""
    first, second = ([s for s in layout.tasks if s.model == name] for name in names)
    tasks = {}
    for task, ours in group_by(first, lambda scope: remove_tag(scope.task)).items():
        theirs = [scope for scope in second if remove_tag(scope.task) == task]
        pairs = [(a, b) for a in ours for b in theirs]
        if pairs:
            a, b = min(
                pairs, key=lambda p: (p[0].task != p[1].task, bool(p[0].apart or p[1].apart))
            )
            name = a.task if a.task == b.task else task
            if cell_pairs := _cell_pairs(a.cells, b.cells, name):
                tasks[name] = cell_pairs
    if not tasks:
        own = [f"{s.model} has {s.task}" for s in (*first, *second)]
        raise UspaceError(
            f"{names[0]} and {names[1]} share no item: {'; '.join(own)}. Items are paired by task "
            "and id, so a table needs a column `id`, and any `question` must be the same. If two "
            "tasks are one, add --same-task A=B."
        )
    return tasks


def _cell_pairs(first: list[ScoredCell], second: list[ScoredCell], task: str) -> list[CellPair]:
    """Seed by seed if both have the same seeds, and else each with each."""
    is_alike = {cell.seed for cell in first} == {cell.seed for cell in second}
    made: dict[tuple[ScoredCell, str], ScoredCell] = {}

    def cut(cell: ScoredCell, other: ScoredCell) -> ScoredCell:
        """A cell that comes out the same beside several others is resampled only once."""
        own = replace(_as_far_as(cell, other), task=task)
        lacking = [np.flatnonzero(np.isnan(values)).tolist() for values in own.scores.values()]
        return made.setdefault((cell, digest([own.ids, own.scored.tolist(), lacking])), own)

    pairs = [(a, b) for a in first for b in second if a.seed == b.seed or not is_alike]
    cuts = [(cut(a, b), cut(b, a)) for a, b in pairs if a.has_ids and b.has_ids]
    return [pair for pair in cuts if pair[0].ids]


def _as_far_as(cell: ScoredCell, other: ScoredCell) -> ScoredCell:
    """The items that both have. An answer is scored, and has a score, only if the other's does.

    Otherwise a larger budget would seem to change answers that are the same in both.
    """
    by_question = _question_form(cell) == _question_form(other) != ""
    ours, theirs = (_graded_items(one, by_question=by_question) for one in (cell, other))
    shared = [item for item in ours if item in theirs]
    kept = cell.only(np.isin(np.arange(len(cell.ids)), [ours[item] for item in shared]))
    rows = [theirs[item] for item in shared]
    status = np.where(kept.scored & ~other.scored[rows], "no_answer", kept.status)
    scores = {
        name: np.where(np.isnan(other.column(name)[rows]), np.nan, values)
        for name, values in kept.scores.items()
    }
    return replace(kept, status=status, scores=scores)


def _graded_items(cell: ScoredCell, *, by_question: bool) -> dict[tuple[str, str], int]:
    """Each item's row. An id that names another question in each run is no shared item."""
    questions = cell.questions if by_question and cell.questions else [""] * len(cell.ids)
    return {
        (id_, _gist(question)): row
        for row, (id_, question) in enumerate(zip(cell.ids, questions, strict=True))
        if cell.status[row] != UNGRADED
    }


def _gist(question: str) -> str:
    """Without case, punctuation and its first word, which for a short one is its task's name."""
    return re.sub(r"\W", "", question.lower().split(" ", 1)[-1])


def _question_form(cell: ScoredCell) -> str:
    """Only questions of one form can be compared. A stock task's, or a log's, hold its prompt."""
    if cell.facts:
        return "" if cell.facts.cell.items.is_builtin else "hash"
    return "text" if cell.questions and not re.fullmatch("[0-9a-f]{24}", cell.questions[0]) else ""


def _having(cells: Iterable[ScoredCell], key: Key) -> int:
    """How many items a figure rests on."""
    score, metric = key

    def rows(cell: ScoredCell) -> Bools:
        if score != ANSWERS:
            return cell.covers(score)
        return cell.scored if metric == "acc" else np.ones(len(cell.ids), bool)

    return len({(cell.task, id_) for cell in cells for id_ in compress(cell.ids, rows(cell))})


def _of_texts(cell: ScoredCell, estimates: Estimates) -> dict[Key, BootstrapSeries]:
    """Means over all answers, the unfinished ones included."""
    columns: dict[str, Floats] = {MEAN_LENGTH: cell.length}
    if cell.answers:
        columns[ANCHOR_RATE] = np.array([anchor_rate(one.trace().text) for one in cell.answers])
    resampler = estimates.resamplers[cell]
    return {
        (ANSWERS, name): BootstrapSeries(
            resampler.mean_series(values, estimates.resamples), len(values)
        )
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
