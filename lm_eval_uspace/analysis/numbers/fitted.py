"""`combined` and `probe`: scores that are fitted on the labels, never on those of their own item.

Their features and regularisation are fixed. Nothing is chosen by how well it does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lm_eval_uspace.analysis.scored import (
    COMBINED,
    PROBE,
    ScoredCell,
    question_names,
    unfitted_names,
)
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import (
    Features,
    Logistic,
    cross_fitted,
    is_enough,
    is_finite,
    with_log_length,
)
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.scores.registry import OURS, Score, free_scores, register
from lm_eval_uspace.words import listed, untagged

register(
    Score(
        "combined",
        "Combined",
        "The chance of being wrong, fitted from the other scores and length on the labels of "
        "other items.",
        OURS,
    )
)
register(
    Score(
        "probe",
        "Probe",
        "The chance of being wrong, fitted from the hidden state on the labels of other items.",
        OURS,
    )
)
register(
    Score(
        "combined_transfer",
        "Combined (other tasks)",
        "Combined, fitted only on the labels of the other tasks.",
        OURS,
    )
)
register(
    Score(
        "probe_transfer",
        "Probe (other tasks)",
        "Probe, fitted only on the labels of the other tasks.",
        OURS,
    )
)

MOST_LACKING = 0.25
Added = dict[ScoredCell, dict[str, Floats]]


@dataclass(frozen=True)
class _Kind:
    """How some cells give their features, and how strongly a fit on them is regularised."""

    features: Callable[[ScoredCell], Features]
    strength: float


def feature_names(cells: Sequence[ScoredCell]) -> list[str]:
    """Beside length: a run's single-pass scores, or all of a table's but those fitted before."""
    sparse = too_sparse(cells)
    return [name for name in _candidates(cells) if name not in sparse]


def too_sparse(cells: Sequence[ScoredCell]) -> list[str]:
    """Scores that are left out, since every answer that lacks one would get no value at all."""
    names, total = _candidates(cells), sum(cell.n_scored for cell in cells)
    lacking = {n: total - sum(int(cell.covers(n).sum()) for cell in cells) for n in names}
    sparse = [name for name in names if lacking[name] > MOST_LACKING * total]
    return sparse if len(sparse) < len(names) else []


def sparse_sentences(cells: Sequence[ScoredCell]) -> list[str]:
    names = too_sparse(cells)
    return (
        [f"Left out of the fit, as over a quarter of the answers lack it: {listed(names)}."]
        if names
        else []
    )


def _candidates(cells: Sequence[ScoredCell]) -> list[str]:
    return [
        name
        for name in unfitted_names(cells)
        if name != "length"
        and all(name in cell.scores for cell in cells if cell.ids)
        and (name in free_scores() or not any(cell.facts for cell in cells))
    ]


def features_of(cell: ScoredCell, names: list[str]) -> Floats:
    return with_log_length([cell.scores.get(name, cell.length) for name in names], cell.length)


def with_fitted(cells: list[ScoredCell]) -> list[ScoredCell]:
    """A cell that has a column of such a name keeps it."""
    added: Added = {cell: {} for cell in cells}
    for own in grouped([cell for cell in cells if cell.ids], lambda cell: cell.model).values():
        for name, kind_of in ((COMBINED, _combined), (PROBE, _probe)):
            if not any(name in cell.scores for cell in own):
                _fit_within_tasks(name, kind_of, own, added)
                _fit_across_tasks(f"{name}_transfer", kind_of(own), own, added)
    return [
        replace(
            c,
            scores=added[c] | c.scores,
            fitted=c.fitted | (added[c].keys() - c.scores),
        )
        for c in cells
    ]


def _combined(cells: list[ScoredCell]) -> _Kind | None:
    names = feature_names(cells)
    return _Kind(partial(features_of, names=names), 1) if names else None


def _probe(cells: list[ScoredCell]) -> _Kind | None:
    """With C = 1 / d the prior on the logit has variance 1, however wide the model is."""
    widths = {None if cell.states is None else cell.states.shape[1] for cell in cells}
    width = widths.pop() if len(widths) == 1 else None
    return _Kind(lambda cell: np.asarray(cell.states), width) if width else None


def _fit_within_tasks(
    name: str,
    kind_of: Callable[[list[ScoredCell]], _Kind | None],
    cells: list[ScoredCell],
    added: Added,
) -> None:
    # Without ids it is not known which rows of two seeds are one item, so each seed is alone.
    for own in grouped(cells, lambda c: (c.task, "" if c.has_ids else c.seed)).values():
        if kind := kind_of(own):
            ids = [id_ for names in question_names(own).values() for _, id_ in names]
            found = cross_fitted(*_joined(own, kind), ids, kind.strength)
            if found is not None:
                ends = np.cumsum([len(cell.ids) for cell in own])[:-1]
                for cell, values in zip(own, np.split(found, ends), strict=True):
                    added[cell][name] = values


def _fit_across_tasks(name: str, kind: _Kind | None, cells: list[ScoredCell], added: Added) -> None:
    """Two sets of items of one task overlap, so neither is fitted on the other."""
    by_task = grouped(cells, lambda cell: untagged(cell.task))
    if kind is None or len(by_task) < 2:
        return
    names = question_names(cells)
    for own in by_task.values():
        others = [cell for cell in cells if cell not in own]
        features, wrong, labelled = _joined(others, kind)
        asked = {name for cell in own for name in names[cell]}
        is_new = np.array([name not in asked for cell in others for name in names[cell]])
        seen = labelled & is_new & is_finite(features)
        if is_enough(wrong[seen]):
            fit = Logistic.fit(features[seen], wrong[seen], kind.strength)
            for cell in own:
                added[cell][name] = fit.probability(kind.features(cell)).astype(np.float64)


def _joined(cells: list[ScoredCell], kind: _Kind) -> tuple[Features, Bools, Bools]:
    return (
        np.concatenate([kind.features(cell) for cell in cells]),
        np.concatenate([cell.wrong for cell in cells]),
        np.concatenate([cell.scored for cell in cells]),
    )
