"""`combined` and `probe`: scores that are fitted on the labels, never on those of their own item.

Their features and regularisation are fixed. Nothing is chosen by how well it does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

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
from lm_eval_uspace.scores.registry import OURS, Score, register
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and, remove_tag
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.parallel import in_parallel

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


@dataclass(frozen=True)
class _Recipe:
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
        f"Not used in the fit, {why}: {join_with_and(names)}.{hint}"
        for why, names in group_by(reasons, reasons.__getitem__).items()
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
    lacking = {
        n: sum(int((c.scored & ~np.isfinite(c.column(n))).sum()) for c in cells) for n in names
    }
    sparse = [name for name in names if lacking[name] > MOST_LACKING * total]
    if len(sparse) < len(names):
        reasons |= dict.fromkeys(sparse, "as over a quarter of the answers lack a finite value")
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
    jobs: dict[tuple[str, tuple[ScoredCell, ...]], Callable[[], list[Floats]]] = {}
    for own in group_by([cell for cell in cells if cell.ids], lambda cell: cell.model).values():
        for name, recipe_of in ((COMBINED, partial(_combined, chosen=chosen)), (PROBE, _probe)):
            if any(name in cell.scores for cell in own):
                continue
            # Without ids it is not known which rows of two seeds are one item, so each is alone.
            for task in group_by(own, lambda c: (c.task, "" if c.has_ids else c.seed)).values():
                if recipe := recipe_of(task):
                    jobs[name, (*task,)] = partial(_fit_within, recipe, task)
            # Two sets of items of one task overlap, so neither is fitted on the other.
            tasks = group_by(own, lambda cell: remove_tag(cell.task)).values()
            if len(tasks) > 1 and (recipe := recipe_of(own)):
                for task in tasks:
                    jobs[f"{name}_transfer", (*task,)] = partial(_fit_on_others, recipe, task, own)
    if jobs:
        import_module("sklearn.linear_model")  # Once, and not in each process.
    added: dict[ScoredCell, dict[str, Floats]] = {cell: {} for cell in cells}
    for (name, own_cells), columns in in_parallel("Fitting", jobs).items():
        for cell, values in zip(own_cells, columns, strict=False):
            added[cell][name] = values
    return [
        replace(c, scores=added[c] | c.scores, fitted=c.fitted | (added[c].keys() - c.scores))
        for c in cells
    ]


def _without_combined(cell: ScoredCell) -> ScoredCell:
    old = {name for name in cell.fitted if name.startswith(COMBINED)}
    scores = {name: values for name, values in cell.scores.items() if name not in old}
    return replace(cell, scores=scores, fitted=cell.fitted - old)


def _combined(cells: list[ScoredCell], chosen: Sequence[str] | None) -> _Recipe | None:
    names = feature_names(cells, chosen)
    return _Recipe(partial(features_of, names=names), Logistic.fit) if names or chosen else None


def _probe(cells: list[ScoredCell]) -> _Recipe | None:
    """With C = 1 / d the prior on the logit has variance 1, however wide the model is."""
    widths = {None if cell.states is None else cell.states.shape[1] for cell in cells}
    width = widths.pop() if len(widths) == 1 else None
    fit = partial(Logistic.fit, strength=width or 1, on_ranks=False)
    return _Recipe(lambda cell: np.asarray(cell.states), fit) if width else None


def _fit_within(recipe: _Recipe, cells: list[ScoredCell]) -> list[Floats]:
    """A column for each of one task's cells, or none if nothing can be fitted."""
    ids = [id_ for names in question_names(cells).values() for _, id_ in names]
    found = cross_fitted(*_joined(cells, recipe), ids, recipe.fit)
    return [] if found is None else np.split(found, np.cumsum([len(c.ids) for c in cells])[:-1])


def _fit_on_others(recipe: _Recipe, own: list[ScoredCell], every: list[ScoredCell]) -> list[Floats]:
    """Likewise, from the other tasks' answers to other questions."""
    others = [cell for cell in every if cell not in own]
    names, (features, wrong, labelled) = question_names(every), _joined(others, recipe)
    asked = {name for cell in own for name in names[cell]}
    is_new = np.array([name not in asked for cell in others for name in names[cell]])
    seen = labelled & is_new & is_finite(features)
    if not is_enough(wrong[seen]):
        return []
    fit = recipe.fit(features[seen], wrong[seen])
    return [fit.probability(recipe.features(cell)).astype(np.float64) for cell in own]


def _joined(cells: list[ScoredCell], recipe: _Recipe) -> tuple[Features, Bools, Bools]:
    return (
        np.concatenate([recipe.features(cell) for cell in cells]),
        np.concatenate([cell.wrong for cell in cells]),
        np.concatenate([cell.scored for cell in cells]),
    )
