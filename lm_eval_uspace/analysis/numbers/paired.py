"""`--compare-models A:B`: compare two models on the items that both have, under the same resamples.

Each cell of A is paired with a cell of B, and both are cut to their shared items (`cell_pairs.py`).
The results of the cut cells are then averaged over the pairs and tasks, and subtracted.

That difference is called a *gap*. A *series* is a value followed by its values in the resamples.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import chain, compress

import numpy as np

from lm_eval_uspace.analysis.cell import (
    ScoredCell,
    describe_how_to_complete,
    describe_lacking_answers,
)
from lm_eval_uspace.analysis.numbers.cell_pairs import (
    ANY_UNDECIDED,
    BOTH_FINISHED,
    CellPairs,
    pair_cells_by_task,
)
from lm_eval_uspace.analysis.numbers.estimates import (
    ACCURACIES,
    ANSWERS,
    LEVEL,
    Estimates,
    ResultKey,
)
from lm_eval_uspace.analysis.numbers.scopes import ALL_TASKS, ScopeLayout
from lm_eval_uspace.analysis.numbers.verdicts import (
    why_too_few_for_verdict,
    with_sign_test,
    without_zero_width_on_few_items,
)
from lm_eval_uspace.analysis.score_names import score_names
from lm_eval_uspace.analysis.stats.arrays import METRICS, Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import Interval, percentile_interval
from lm_eval_uspace.utils.errors import UspaceError

MEAN_LENGTH = "length"
ANCHOR_RATE = "anchor_rate"
"""The share of an answer's words, with its thinking, that are among the paper's words of doubt."""
UNDECIDED_RIGHT = "acc_undecided_right"
UNDECIDED_WRONG = "acc_undecided_wrong"
"""Accuracy with the undecided answers as right and as wrong, given only if there are any."""
_ALL_ACCURACIES = (*ACCURACIES, UNDECIDED_RIGHT, UNDECIDED_WRONG)
# A word, with any apostrophes and hyphens within it, such as `isn't` or `ill-defined`.
_WORD = re.compile(r"\w+(?:['-]\w+)*")


@dataclass(frozen=True)
class ModelComparison:
    """The first model minus the second."""

    first: str
    second: str
    gaps: dict[str, dict[ResultKey, Interval]]
    """By task, and then by score and metric. With several tasks, their mean comes last."""
    model_values: dict[str, dict[ResultKey, tuple[float, float]]]
    """Each model's own result on the same items, under the same keys."""
    length_units: dict[str, set[str]]
    """By task, the units of its lengths. An empty text stands for one that is not known."""


def compare_models(names: tuple[str, str], layout: ScopeLayout) -> ModelComparison:
    """Compare two models on each task that they share, and on the mean over those.

    Raises:
        UspaceError: If one of them lacks many answers, or if they share no item.
    """
    unfair = [
        cell
        for cell in layout.cells
        if cell.model in names and cell.ids and cell.lacks_many_answers
    ]
    if unfair:
        raise UspaceError(
            f"Cannot compare {names[0]} and {names[1]} yet: {describe_lacking_answers(unfair)}. "
            f"{describe_how_to_complete(unfair)}"
        )
    pairs_by_task = pair_cells_by_task(names, layout)
    all_cells = _cells_of(list(pairs_by_task.values()))
    estimates = Estimates(all_cells, layout.estimates.resamples)
    has_undecided = any(cell.rows[ANY_UNDECIDED].any() for cell in all_cells)
    row_values = {cell: _row_values(cell, has_undecided) for cell in all_cells}
    series: dict[ScoredCell, dict[ResultKey, Floats]] = {}
    for cell in all_cells:
        series[cell] = {key: result.values for key, result in estimates.series[cell].items()}
        for metric, values in row_values[cell].items():
            mean = estimates.resamplers[cell].mean_series(values, estimates.resamples)
            series[cell][ANSWERS, metric] = mean

    averaged_tasks = {task: [pairs] for task, pairs in pairs_by_task.items()}
    if len(pairs_by_task) > 1:
        averaged_tasks[ALL_TASKS] = list(pairs_by_task.values())
    comparison = ModelComparison(*names, gaps={}, model_values={}, length_units={})
    for task, task_pairs in averaged_tasks.items():
        cells = _cells_of(task_pairs)
        units = {cell.info.unit for cell in cells}
        are_copies = all(_are_copies(pairs) for pairs in chain.from_iterable(task_pairs))
        gaps, model_values = {}, {}
        for key in _result_keys(cells, has_one_unit=len(units - {""}) <= 1):
            if not all(key in series[cell] for cell in cells):
                continue
            by_cell = {cell: series[cell][key] for cell in cells}
            first, second = np.mean([_weighted(pairs, by_cell) for pairs in task_pairs], axis=0)
            gap = percentile_interval(first - second, LEVEL, _count_items(cells, key, row_values))
            gap = _checked(gap, key, task_pairs, row_values)
            gaps[key] = gap if are_copies else without_zero_width_on_few_items(gap)
            model_values[key] = float(first[0]), float(second[0])
        comparison.gaps[task] = gaps
        comparison.model_values[task] = model_values
        comparison.length_units[task] = units
    return comparison


def anchor_rate(text: str) -> float:
    """Return the share of a text's words that are among the paper's words of doubt."""
    words = _WORD.findall(text.lower())
    return sum(word in _anchors() for word in words) / len(words) if words else np.nan


@cache
def _anchors() -> frozenset[str]:
    terms = json.loads((files("lm_eval_uspace.model.lens") / "terms.json").read_bytes())
    return frozenset(word.lower() for kind in terms.values() for word in kind["anchors"])


def _cells_of(task_pairs: Sequence[Sequence[CellPairs]]) -> list[ScoredCell]:
    """Return each cell that is in any pair, once."""
    cells = []
    for pairs in chain.from_iterable(task_pairs):
        cells += pairs.first + pairs.second
    return list(dict.fromkeys(cells))


def _are_copies(pairs: CellPairs) -> bool:
    """Return whether all cells have the same verdicts and scores, so that each gap is exactly 0."""
    first, *others = pairs.first + pairs.second
    for other in others:
        if not np.array_equal(first.wrong, other.wrong):
            return False
        for name, values in first.scores.items():
            if not np.array_equal(values, other.column(name), equal_nan=True):
                return False
    return True


def _row_values(cell: ScoredCell, has_undecided: bool) -> dict[str, Floats]:
    """Return, for each result that is a mean over answers, each row's value or NaN."""
    right = (~cell.wrong).astype(np.float64)
    values = {
        "acc": np.where(cell.scored, right, np.nan),
        "acc_all": np.where(cell.rows[ANY_UNDECIDED], np.nan, right),
        MEAN_LENGTH: cell.length,
    }
    if has_undecided:
        finished = cell.rows[BOTH_FINISHED]
        values[UNDECIDED_WRONG] = np.where(finished, right, np.nan)
        # `right` is 0 for an undecided answer, so the sum is never above 1.
        values[UNDECIDED_RIGHT] = np.where(finished, right + cell.undecided, np.nan)
    # Only a run's generated answers have a text to count words in.
    if cell.answers:
        values[ANCHOR_RATE] = np.array([anchor_rate(each.trace().text) for each in cell.answers])
    return values


def _result_keys(cells: list[ScoredCell], *, has_one_unit: bool) -> list[ResultKey]:
    """Return what is compared, in order. Lengths in different units are not."""
    keys = [(ANSWERS, metric) for metric in (*_ALL_ACCURACIES, MEAN_LENGTH, ANCHOR_RATE)]
    keys += [(name, metric) for name in score_names(cells) for metric in METRICS]
    # "length" is the metric in the key of the mean length, and the score in those of its AUROC and
    # the like.
    return [key for key in keys if has_one_unit or "length" not in key]


def _weighted(all_pairs: list[CellPairs], series: dict[ScoredCell, Floats]) -> Floats:
    """Return [2, 1 + resamples] each model's mean over the pairs, which count by their items."""
    means = []
    weights = []
    for first, second in all_pairs:
        first_mean = np.mean([series[cell] for cell in first], axis=0)
        second_mean = np.mean([series[cell] for cell in second], axis=0)
        means.append((first_mean, second_mean))
        weights.append(len(first) * len(second) * len(first[0].ids))
    return np.average(means, axis=0, weights=weights)


def _count_items(
    cells: list[ScoredCell], key: ResultKey, row_values: dict[ScoredCell, dict[str, Floats]]
) -> int:
    """Count the items that a result rests on."""
    score, metric = key
    items: set[tuple[str, str]] = set()
    for cell in cells:
        rows: Bools = np.ones(len(cell.rows), bool)
        if score != ANSWERS:
            rows = cell.scored_rows_with(score)
        elif metric in _ALL_ACCURACIES:
            rows = ~np.isnan(row_values[cell][metric])
        items.update((cell.task, item) for item in compress(cell.matched_ids, rows))
    return len(items)


def _checked(
    gap: Interval,
    key: ResultKey,
    task_pairs: list[list[CellPairs]],
    row_values: dict[ScoredCell, dict[str, Floats]],
) -> Interval:
    """Return the gap, with its interval changed if too few answers support a difference.

    A score's metric loses its interval if either model has too few right or wrong answers. An
    accuracy's interval is extended to 0 unless the questions pass a sign test.
    """
    score, metric = key
    all_pairs = list(chain.from_iterable(task_pairs))
    if score != ANSWERS:
        for groups in zip(*all_pairs, strict=True):  # The first model's cells, then the second's.
            if too_few := why_too_few_for_verdict(list(chain.from_iterable(groups)), [score]):
                return replace(gap, low=np.nan, high=np.nan, reason=too_few)
        return gap
    if metric not in _ALL_ACCURACIES:
        return gap
    question_gaps: dict[tuple[str, str], float] = defaultdict(float)
    for first, second in all_pairs:
        questions = first[0].questions or first[0].matched_ids
        question_of = dict(zip(first[0].matched_ids, questions, strict=True))
        # A cell counts once for each of its partners, and the second model's are subtracted.
        weights = dict.fromkeys(first, len(second)) | dict.fromkeys(second, -len(first))
        for cell, weight in weights.items():
            values = np.nan_to_num(row_values[cell][metric]).tolist()
            for item, value in zip(cell.matched_ids, values, strict=True):
                question_gaps[cell.task, question_of[item]] += weight * value
    return with_sign_test(gap, np.array(list(question_gaps.values())), LEVEL)
