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
    fitted_names,
    question_names,
    unfitted_names,
)
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import (
    Features,
    Fitter,
    Logistic,
    cross_fitted,
    is_enough,
    is_finite,
    with_log_length,
)
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.scores.registry import OURS, Score, register
from lm_eval_uspace.words import listed, untagged

register(
    Score(
        "combined",
        "Combined",
        "The chance of being wrong, fitted from the other scores and length on the labels of "
        "other items.",
        OURS,
    ),
    Score(
        "probe",
        "Probe",
        "The chance of being wrong, fitted from the hidden state on the labels of other items.",
        OURS,
    ),
    Score(
        "combined_transfer",
        "Combined (other tasks)",
        "Combined, fitted only on the labels of the other tasks.",
        OURS,
    ),
    Score(
        "probe_transfer",
        "Probe (other tasks)",
        "Probe, fitted only on the labels of the other tasks.",
        OURS,
    ),
)

MOST_LACKING = 0.25
NewScores = dict[ScoredCell, dict[str, Floats]]


@dataclass(frozen=True)
class _Kind:
    """How some cells give their features, and how those are fitted."""

    features: Callable[[ScoredCell], Features]
    fit: Fitter


def feature_names(cells: Sequence[ScoredCell], chosen: Sequence[str] | None = None) -> list[str]:
    """What is fitted beside length: the scores that `--scores` has chosen, or else the default."""
    if chosen is None:
        return [name for name, why in _why_unused(cells).items() if not why]
    return [name for name in chosen if name != "length"]


def unused_sentences(cells: Sequence[ScoredCell], chosen: Sequence[str] | None) -> list[str]:
    """Names the scores that the fit leaves out, and why."""
    used = feature_names(cells, chosen)
    reasons = {
        name: why if chosen is None else "as --scores leaves it out"
        for name, why in _why_unused(cells).items()
        if name not in used
    }
    hint = " --scores A,B chooses what is fitted." if chosen is None else ""
    return [
        f"Not used in the fit, {why}: {listed(names)}.{hint}"
        for why, names in grouped(reasons, reasons.__getitem__).items()
    ]


def _why_unused(cells: Sequence[ScoredCell]) -> dict[str, str | None]:
    """By default a fit takes a run's single-pass scores, or all of a table's own."""
    reasons: dict[str, str | None] = {}
    for name in [name for name in unfitted_names(cells) if name != "length"]:
        if not all(name in cell.scores for cell in cells if cell.ids):
            reasons[name] = "as not every task and seed has it"
        elif any(cell.is_added(name) for cell in cells):
            reasons[name] = "as a new answer does not come with it"
        else:
            reasons[name] = None
    # An answer that lacks one of the fit's scores gets no value at all.
    names, total = [n for n in reasons if not reasons[n]], sum(cell.n_scored for cell in cells)
    lacking = {n: total - sum(int(cell.covers(n).sum()) for cell in cells) for n in names}
    sparse = [name for name in names if lacking[name] > MOST_LACKING * total]
    if len(sparse) < len(names):
        reasons |= dict.fromkeys(sparse, "as over a quarter of the answers lack it")
    return reasons


def checked_choice(cells: Sequence[ScoredCell], typed: Sequence[str] | None) -> list[str] | None:
    """The names in `--scores` as the cells spell them."""
    if typed is None:
        return None
    known = {name.lower(): name for name in unfitted_names(cells)}
    methods = (added for cell in cells if cell.facts for added in cell.facts.added)
    supervised = [name for added in methods if added.cost["labels"] for name in added.scores]
    for name in typed:
        if name.lower() in (*supervised, *fitted_names(cells)):
            raise UspaceError(
                f"--scores names {name}, which was itself fitted on these labels, so a fit on it "
                "would see those of its own test. Leave it out."
            )
        if name.lower() not in known:
            raise UspaceError(
                f"--scores names {name!r}, which is no score here. Choose from: "
                f"{', '.join(known.values())}."
            )
    return list(dict.fromkeys(known[name.lower()] for name in typed))


def features_of(cell: ScoredCell, names: list[str]) -> Floats:
    return with_log_length([*map(cell.column, names)], cell.length)


def with_fitted(cells: list[ScoredCell], chosen: Sequence[str] | None = None) -> list[ScoredCell]:
    """A cell that has a column of such a name keeps it, unless the fit's scores are `chosen`."""
    if chosen is not None:
        cells = [_without_combined(cell) for cell in cells]
    added: NewScores = {cell: {} for cell in cells}
    for own in grouped([cell for cell in cells if cell.ids], lambda cell: cell.model).values():
        for name, kind_of in ((COMBINED, partial(_combined, chosen=chosen)), (PROBE, _probe)):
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


def _without_combined(cell: ScoredCell) -> ScoredCell:
    old = {name for name in cell.fitted if name.startswith(COMBINED)}
    scores = {name: values for name, values in cell.scores.items() if name not in old}
    return replace(cell, scores=scores, fitted=cell.fitted - old)


def _combined(cells: list[ScoredCell], chosen: Sequence[str] | None) -> _Kind | None:
    names = feature_names(cells, chosen)
    return _Kind(partial(features_of, names=names), Logistic.fit) if names or chosen else None


def _probe(cells: list[ScoredCell]) -> _Kind | None:
    """With C = 1 / d the prior on the logit has variance 1, however wide the model is."""
    widths = {None if cell.states is None else cell.states.shape[1] for cell in cells}
    width = widths.pop() if len(widths) == 1 else None
    fit = partial(Logistic.fit, strength=width or 1, on_ranks=False)
    return _Kind(lambda cell: np.asarray(cell.states), fit) if width else None


def _fit_within_tasks(
    name: str,
    kind_of: Callable[[list[ScoredCell]], _Kind | None],
    cells: list[ScoredCell],
    added: NewScores,
) -> None:
    # Without ids it is not known which rows of two seeds are one item, so each seed is alone.
    for own in grouped(cells, lambda c: (c.task, "" if c.has_ids else c.seed)).values():
        if kind := kind_of(own):
            ids = [id_ for names in question_names(own).values() for _, id_ in names]
            found = cross_fitted(*_joined(own, kind), ids, kind.fit)
            if found is not None:
                ends = np.cumsum([len(cell.ids) for cell in own])[:-1]
                for cell, values in zip(own, np.split(found, ends), strict=True):
                    added[cell][name] = values


def _fit_across_tasks(
    name: str, kind: _Kind | None, cells: list[ScoredCell], added: NewScores
) -> None:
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
            fit = kind.fit(features[seen], wrong[seen])
            for cell in own:
                added[cell][name] = fit.probability(kind.features(cell)).astype(np.float64)


def _joined(cells: list[ScoredCell], kind: _Kind) -> tuple[Features, Bools, Bools]:
    return (
        np.concatenate([kind.features(cell) for cell in cells]),
        np.concatenate([cell.wrong for cell in cells]),
        np.concatenate([cell.scored for cell in cells]),
    )
