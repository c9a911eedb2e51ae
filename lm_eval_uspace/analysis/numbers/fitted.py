"""Fit the scores `combined` and `probe`, which give an answer's chance of being wrong.

Both scores are fitted on graded answers. In this file, "labels" has its machine-learning meaning:
the training targets, which are the answers' verdicts. An answer's value never comes from a fit that
saw the same question. Within a task, the questions are split into folds, and each fold is scored by
a fit on the other folds (*cross-fitting*).

Both are logistic regressions. `combined` is fitted on the ranks of the other scores and of length,
and `probe` on the read-out's values. Their features and regularisation are fixed in advance, and
are not tuned. If there are several tasks, both scores also have a `_transfer` version, whose values
for one task come from a fit on the other tasks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell, comparable_groups
from lm_eval_uspace.analysis.numbers.folds import aligned_columns, fold_ids
from lm_eval_uspace.analysis.questions import question_names
from lm_eval_uspace.analysis.score_names import COMBINED, PROBE, fitted_names, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import (
    Features,
    Fitter,
    Logistic,
    cross_fit,
    has_enough_verdicts,
    is_finite,
    with_log_length,
)
from lm_eval_uspace.analysis.table import AnswerTable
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

_MAX_MISSING_SHARE = 0.25
"""By default, `combined` leaves out a score that is missing for more than this share of answers.

The reason is that an answer gets no fitted value if any of its features is missing.
"""


@dataclass(frozen=True)
class _Recipe:
    """How to make one fitted score: a function that gives a cell's features, and one that fits."""

    features: Callable[[ScoredCell], Features]
    fit: Fitter


class _Target(NamedTuple):
    """One fitted score, and the cells that one fit gives values for."""

    score: str
    cells: tuple[ScoredCell, ...]


class _TrainingData(NamedTuple):
    """The rows of several cells, concatenated."""

    features: Features
    wrong: Bools
    labelled: Bools
    """Whether each row may be fitted on."""


def with_fitted_scores(table: AnswerTable, chosen: Sequence[str] | None = None) -> AnswerTable:
    """Return the table with every fitted score for which it has enough labels.

    Each of the `comparable_groups` is fitted separately. A group holds a model's cells of all tasks
    in which it generates text, or of all tasks in which it ranks options.

    Args:
        table: The answers. A cell that already has a score `combined` or `probe` keeps it, and
            that score is then not fitted for the other cells of its group either.
        chosen: The scores to use as features of `combined`, or None for the default features. If
            scores are given, any `combined` that an earlier report fitted is fitted again.
    """
    if chosen is not None:
        table = table.without_fitted([COMBINED, f"{COMBINED}_transfer"])
    fits: dict[_Target, Callable[[], list[Floats]]] = {}
    for cells in comparable_groups(_non_empty(table.cells)):
        fits |= _planned_fits(COMBINED, partial(_combined_recipe, chosen=chosen), cells)
        fits |= _planned_fits(PROBE, _probe_recipe, cells)
    if fits:
        # This import is slow, so do it once before forking, and not in every worker.
        import_module("sklearn.linear_model")
    new_scores: dict[ScoredCell, dict[str, Floats]] = {cell: {} for cell in table.cells}
    for target, cell_values in in_parallel("Fitting", fits).items():
        # `cell_values` is empty if there were too few labels for the fit.
        for cell, values in zip(target.cells, cell_values, strict=False):
            # `_planned_fits` does not check for an existing `_transfer` score, so keep it here.
            if target.score not in cell.scores:
                new_scores[cell][target.score] = values
    return _with_aligned_columns(table.with_scores(new_scores, fitted=True))


def feature_names(cells: Sequence[ScoredCell], chosen: Sequence[str] | None = None) -> list[str]:
    """Return the features of `combined` other than length: `chosen`, or else the defaults."""
    if chosen is None:
        return [name for name, why in _why_unused(cells).items() if not why]
    return [name for name in chosen if name != "length"]


def features_of(cell: ScoredCell, names: list[str]) -> Floats:
    """Return the features of `combined`, [rows, len(names) + 1]: the scores, then log length."""
    return with_log_length([cell.column(name) for name in names], cell.length)


def unused_score_sentences(cells: Sequence[ScoredCell], chosen: Sequence[str] | None) -> list[str]:
    """Return sentences that name the scores which the fit leaves out, and say why."""
    used = feature_names(cells, chosen)
    reasons = {name: why for name, why in _why_unused(cells).items() if name not in used}
    if chosen is None:
        hint = " --scores A,B chooses what is fitted."
    else:
        hint = ""
        reasons = dict.fromkeys(reasons, "as --scores leaves it out")
    names_by_reason = group_by(reasons, lambda name: reasons[name])
    return [
        f"Not used in the fit, {why}: {join_with_and(names)}.{hint}"
        for why, names in names_by_reason.items()
    ]


def check_chosen_scores(
    table: AnswerTable, cells: Sequence[ScoredCell], typed: Sequence[str] | None
) -> list[str] | None:
    """Check the names in `--scores`, ignoring case, and return them as `cells` spell them.

    If the user did not pass `--scores`, then `typed` and the result are both None.

    Raises:
        UspaceError: If a name is unknown, or its score was itself fitted on these labels.
    """
    if typed is None:
        return None
    spellings = {name.lower(): name for name in unfitted_names(cells)}
    supervised = _supervised_names(table, cells)
    for name in typed:
        if name.lower() in supervised:
            raise UspaceError(
                f"--scores names {name}, which was itself fitted on these labels, so using it "
                "would leak the test labels into the fit. Leave it out."
            )
        if name.lower() not in spellings:
            raise UspaceError(
                f"--scores names {name!r}, which is no score here. Choose from: "
                f"{', '.join(spellings.values())}."
            )
    return list(dict.fromkeys(spellings[name.lower()] for name in typed))


def _supervised_names(table: AnswerTable, cells: Sequence[ScoredCell]) -> list[str]:
    """Return the scores that were fitted on verdicts. All are ours, with names in lower case."""
    names = fitted_names(cells)
    for _, run_facts in table.run_folder_cells(cells):
        for method in run_facts.added:  # The methods that `uspace score` added, such as baselines.
            needs_labels = method.stored.cost["labels"]
            if needs_labels:
                names += method.scores
    return names


def _non_empty(cells: Sequence[ScoredCell]) -> list[ScoredCell]:
    return [cell for cell in cells if len(cell.rows) > 0]


def _why_unused(cells: Sequence[ScoredCell]) -> dict[str, str | None]:
    """Return for each score why a default fit leaves it out, or None if the fit uses it.

    A default fit leaves out the *costly* scores, which need further passes or samples.
    """
    reasons: dict[str, str | None] = {}
    for name in unfitted_names(cells):
        if name == "length":
            continue
        if not all(name in cell.scores for cell in _non_empty(cells)):
            reasons[name] = "as not every task and seed has it"
        elif any(name in cell.info.costly_scores for cell in cells):
            reasons[name] = "as it takes an extra step to compute"
        else:
            reasons[name] = None

    candidates = [name for name, why in reasons.items() if not why]
    max_missing = _MAX_MISSING_SHARE * sum(cell.n_scored for cell in cells)
    sparse_scores = [name for name in candidates if _count_missing(cells, name) > max_missing]
    # If every candidate is sparse, keep them all, since there would be no score left to fit on.
    if len(sparse_scores) < len(candidates):
        for name in sparse_scores:
            reasons[name] = "as over a quarter of the answers lack a finite value"
    return reasons


def _count_missing(cells: Sequence[ScoredCell], score: str) -> int:
    """Count the scored answers that have no finite value of a score."""
    return sum(int((cell.scored & ~np.isfinite(cell.column(score))).sum()) for cell in cells)


def _planned_fits(
    score: str, recipe_for: Callable[[list[ScoredCell]], _Recipe | None], cells: list[ScoredCell]
) -> dict[_Target, Callable[[], list[Floats]]]:
    """Return the fits for `score` and for its `_transfer` version, as functions to call later.

    Args:
        score: `combined` or `probe`. If any cell has a score of exactly this name, nothing is
            fitted.
        recipe_for: Returns the recipe for some cells, or None if the score cannot be fitted there.
        cells: One of the `comparable_groups`.
    """
    fits: dict[_Target, Callable[[], list[Floats]]] = {}
    if any(score in cell.scores for cell in cells):
        return fits
    for task_cells in _fitted_together(cells):
        if recipe := recipe_for(task_cells):
            fits[_Target(score, tuple(task_cells))] = partial(_fit_within, recipe, task_cells)
    # Versions of one task, such as `task [1a2b]` and `task [3c4d]`, share questions. So they count
    # as one task here, and neither is fitted on the other.
    tasks = group_by(cells, lambda cell: remove_tag(cell.task)).values()
    recipe = recipe_for(cells) if len(tasks) > 1 else None
    if recipe:
        for task_cells in tasks:
            target = _Target(f"{score}_transfer", tuple(task_cells))
            fits[target] = partial(_fit_on_others, recipe, task_cells, cells)
    return fits


def _fitted_together(cells: Sequence[ScoredCell]) -> list[list[ScoredCell]]:
    """Group the cells that are cross-fitted together, which are the seeds of a model and task.

    A question must be in the same fold under every seed. So a cell is fitted alone if it has
    neither ids nor question texts by which to match its rows to those of other seeds.
    """

    def group_key(cell: ScoredCell) -> tuple[str, ...]:
        if cell.can_be_matched:
            return cell.model, cell.task
        return cell.model, cell.task, cell.seed

    return list(group_by(cells, group_key).values())


def _with_aligned_columns(table: AnswerTable) -> AnswerTable:
    """Add the columns from which the report computes the metrics of a weak cross-fitted score.

    If one fold has many of the wrong answers, the other folds have few. The fit on those folds then
    gives low values to the very fold in which errors are common, which lowers the AUROC. This bias
    matters only if the score is *weak*, that is, not clearly better than chance. The new columns
    hold such a score's *aligned* values: its logits, minus the differences between the folds.
    """
    aligned: dict[ScoredCell, dict[str, Floats]] = {cell: {} for cell in table.cells}
    for cells in _fitted_together(_non_empty(table.cells)):
        for score in (COMBINED, PROBE):
            if score in fitted_names(cells):
                # `aligned_columns` gives no columns unless the score is weak.
                for cell, cell_columns in aligned_columns(cells, score).items():
                    aligned[cell] |= cell_columns
    return table.with_columns(aligned)


def _combined_recipe(cells: list[ScoredCell], chosen: Sequence[str] | None) -> _Recipe | None:
    """Return how to fit `combined`, or None if there is no score to fit it on.

    Length is always a feature, but a fit on length alone is made only for `--scores length`.
    """
    names = feature_names(cells, chosen)
    is_length_chosen = chosen is not None and "length" in chosen
    if not names and not is_length_chosen:
        return None
    return _Recipe(partial(features_of, names=names), Logistic.fit)


def _probe_recipe(cells: list[ScoredCell]) -> _Recipe | None:
    """Return how to fit the probe, or None unless all cells have read-outs of the same width."""
    widths = set()
    for cell in cells:
        readouts = cell.info.states  # [answers, width], or None if the run stored no read-outs.
        widths.add(0 if readouts is None else readouts.shape[1])
    if len(widths) > 1 or 0 in widths:
        return None
    width = widths.pop()
    # The logit is a weighted sum of `width` standardised features, so its spread would grow with
    # the width. An L2 penalty of strength `width` offsets that: it is a prior of variance 1 / width
    # on each weight, which gives the sum a variance of 1 in every model.
    fit = partial(Logistic.fit, strength=width, on_ranks=False)  # Fit on values, not on ranks.
    # `cell.states` is the part of `cell.info.states` that belongs to the cell's rows.
    return _Recipe(lambda cell: np.asarray(cell.states), fit)


def _fit_within(recipe: _Recipe, cells: list[ScoredCell]) -> list[Floats]:
    """Cross-fit on one task, and return each cell's values, or [] if the labels are too few."""
    data = _training_data(recipe, cells)
    values = cross_fit(data.features, data.wrong, data.labelled, fold_ids(cells), recipe.fit)
    if values is None:
        return []
    cell_ends = np.cumsum([len(cell.rows) for cell in cells])
    return np.split(values, cell_ends[:-1])


def _fit_on_others(
    recipe: _Recipe, targets: list[ScoredCell], all_cells: list[ScoredCell]
) -> list[Floats]:
    """Fit on the other tasks, and return each target cell's values, or [] if labels are too few.

    A question that also occurs in the target cells is left out of the training data.
    """
    others = [cell for cell in all_cells if cell not in targets]
    # `questions[cell]` names each row's question. A question has the same name in every task.
    questions = question_names(all_cells)
    target_questions = {name for cell in targets for name in questions[cell]}
    is_other_question = [
        name not in target_questions for cell in others for name in questions[cell]
    ]
    data = _training_data(recipe, others)
    training = data.labelled & np.array(is_other_question) & is_finite(data.features)
    if not has_enough_verdicts(data.wrong[training]):
        return []
    fit = recipe.fit(data.features[training], data.wrong[training])
    return [fit.probability(recipe.features(cell)).astype(np.float64) for cell in targets]


def _training_data(recipe: _Recipe, cells: list[ScoredCell]) -> _TrainingData:
    return _TrainingData(
        features=np.concatenate([recipe.features(cell) for cell in cells]),
        wrong=np.concatenate([cell.wrong for cell in cells]),
        # `measured_rows` marks a cell's scored answers, or none if they are a biased sample.
        labelled=np.concatenate([cell.measured_rows for cell in cells]),
    )
