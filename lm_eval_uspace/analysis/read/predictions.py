"""Several answers to one item: which of them agree, and `disagreement`, the score from that."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.scored import DISAGREEMENT, PREDICTION, ScoredCell
from lm_eval_uspace.grading.rules import cluster_predictions
from lm_eval_uspace.scores.registry import OURS, Score, register
from lm_eval_uspace.utils.grouping import group_by

register(
    Score(
        DISAGREEMENT,
        "Disagreement",
        "The share of the other answers to the same question that end in another prediction. It "
        "costs further samples.",
        OURS,
    )
)
# A vote counts an answer without a prediction as wrong, so few right ones may lack theirs.
_MOST_LACKING = 0.05


def are_samples(cells: Sequence[ScoredCell]) -> bool:
    """Whether these cells, of one model and task, are independent answers to known items."""
    is_greedy = any(cell.facts and cell.facts.greedy for cell in cells)
    return len(cells) > 1 and all(cell.has_ids for cell in cells) and not is_greedy


def can_vote(cells: Sequence[ScoredCell]) -> bool:
    if not are_samples(cells) or not any(PREDICTION in cell.columns for cell in cells):
        return False
    of_right = np.concatenate([_predictions(c)[c.scored & ~c.wrong] for c in cells])
    return bool((of_right == "").sum() <= _MOST_LACKING * len(of_right))


def _predictions(cell: ScoredCell) -> NDArray:
    return cell.columns.get(PREDICTION, np.full(len(cell.ids), "", object))


def with_disagreement(cells: list[ScoredCell], notes: list[str]) -> list[ScoredCell]:
    """A table that has a column of that name keeps it."""
    changed: dict[ScoredCell, ScoredCell] = {}
    for own in group_by([cell for cell in cells if cell.ids], lambda c: (c.model, c.task)).values():
        if can_vote(own):
            changed |= dict(zip(own, _with_score(_spelt_alike(own)), strict=True))
        elif are_samples(own) and any(PREDICTION in cell.columns for cell in own):
            notes.append(
                f"{own[0].model}, {own[0].task} has no votes and no disagreement, since many of "
                "its right answers are free text with no prediction."
            )
    return [changed.get(cell, cell) for cell in cells]


def _spelt_alike(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Maths predictions that the grader takes as equal get the spelling of the item's first."""
    columns = {cell: _predictions(cell).tolist() for cell in cells}
    places = defaultdict(list)
    for cell in cells:
        for row, answer in enumerate(cell.answers):
            if answer.item.kind == "math" and columns[cell][row]:
                places[answer.item.id].append((cell, row))
    for own in places.values():
        texts = [columns[cell][row] for cell, row in own]
        clusters = cluster_predictions("math", texts)
        for (cell, row), cluster in zip(own, clusters, strict=True):
            columns[cell][row] = texts[clusters.index(cluster)]
    return [
        replace(c, columns=c.columns | {PREDICTION: np.array(columns[c], object)}) for c in cells
    ]


def _with_score(cells: list[ScoredCell]) -> list[ScoredCell]:
    said = {cell: [*zip(cell.ids, cell.columns[PREDICTION], strict=True)] for cell in cells}
    answers = Counter(id_ for cell in cells for id_ in cell.ids)
    alike = Counter(pair for pairs in said.values() for pair in pairs)

    def disagreement(id_: str, prediction: str) -> float:
        agreeing = alike[id_, prediction] - 1 if prediction else 0
        return 1 - agreeing / (answers[id_] - 1) if answers[id_] > 1 else np.nan

    values = {cell: np.array([disagreement(*pair) for pair in said[cell]]) for cell in cells}
    if all(np.isnan(own).all() for own in values.values()):
        return cells
    return [
        cell
        if DISAGREEMENT in cell.scores
        else replace(cell, scores=cell.scores | {DISAGREEMENT: values[cell]})
        for cell in cells
    ]
