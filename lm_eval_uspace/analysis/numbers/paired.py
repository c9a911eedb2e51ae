"""`--compare-models A:B`: compare two models on the items that both have, under the same resamples.

If both models have the same seeds, their cells are paired by seed. Otherwise, every seed of A is
paired with every seed of B. The two cells of a pair are cut to their shared items. Each model's
results are then averaged over the pairs and tasks. A *gap* is A's average minus B's.

A `CellPairs` holds two lists of cells with the same items: `first` for A and `second` for B. It
stands for every pair of one cell from each list. When cells are paired by seed, each list has one
cell. Otherwise, a list can hold several of a model's seeds.

A result's key is (score, metric), such as `("length", "auroc")`. A result that involves no score
has the constant `ANSWERS` in the score's place, as in `(ANSWERS, "acc")`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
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
    NEITHER_FAILED,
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
"""The metric in the key `(ANSWERS, "length")`: the answers' mean length, not the score `length`."""
ANCHOR_RATE = "anchor_rate"
"""The share of the generated words, including the thinking, that are anchors (words of doubt)."""
UNDECIDED_RIGHT = "acc_undecided_right"
"""The accuracy if undecided answers count as right. It is omitted if none is undecided."""
UNDECIDED_WRONG = "acc_undecided_wrong"
"""The accuracy if undecided answers count as wrong. It is omitted if none is undecided."""
_ALL_ACCURACIES = (*ACCURACIES, UNDECIDED_RIGHT, UNDECIDED_WRONG)
# A word, with any apostrophes and hyphens within it, such as `isn't` or `ill-defined`.
_WORD = re.compile(r"\w+(?:['-]\w+)*")


@dataclass(frozen=True)
class ModelComparison:
    """The first model minus the second."""

    first: str
    second: str
    gaps: dict[str, dict[ResultKey, Interval]]
    """The gaps by task and result. With several tasks, a last entry `ALL_TASKS` has their mean."""
    model_values: dict[str, dict[ResultKey, tuple[float, float]]]
    """The two values behind each gap: the first model's result and the second model's."""
    length_units: dict[str, set[str]]
    """The units of length in each task's cells, such as "tokens". An unknown unit is ""."""


def compare_models(names: tuple[str, str], layout: ScopeLayout) -> ModelComparison:
    """Compare two models on each task that they share, and on the mean over those tasks.

    Raises:
        UspaceError: If one of them lacks many answers, or if they share no item.
    """
    nonempty_cells = [cell for cell in layout.cells if cell.model in names and cell.ids]
    incomplete = [cell for cell in nonempty_cells if cell.lacks_many_answers]
    if incomplete:
        raise UspaceError(
            f"Cannot compare {names[0]} and {names[1]} yet: "
            f"{describe_lacking_answers(incomplete)}. {describe_how_to_complete(incomplete)}"
        )
    pairs_by_task = pair_cells_by_task(names, layout)
    all_cells = _cells_of(chain.from_iterable(pairs_by_task.values()))
    # The paired cells hold only the shared items, so the layout's estimates do not apply to them.
    estimates = Estimates(all_cells, layout.estimates.resamples)
    has_undecided = any(cell.rows[ANY_UNDECIDED].any() for cell in all_cells)
    row_values = {cell: _row_values(cell, has_undecided) for cell in all_cells}
    series = {cell: _result_series(cell, estimates, row_values[cell]) for cell in all_cells}

    # The tasks that each entry of the comparison averages. For example:
    # {"a": ["a"], "b": ["b"], ALL_TASKS: ["a", "b"]}.
    tasks_by_entry = {task: [task] for task in pairs_by_task}
    if len(pairs_by_task) > 1:
        tasks_by_entry[ALL_TASKS] = list(pairs_by_task)
    comparison = ModelComparison(*names, gaps={}, model_values={}, length_units={})
    for entry, tasks in tasks_by_entry.items():
        all_pairs = [pairs for task in tasks for pairs in pairs_by_task[task]]
        cells = _cells_of(all_pairs)
        units = {cell.info.unit for cell in cells}
        known_units = units - {""}  # An unknown unit is assumed to match the others.
        are_identical = all(_have_identical_results(pairs) for pairs in all_pairs)
        gaps, model_values = {}, {}
        for key in _result_keys(cells, has_one_unit=len(known_units) <= 1):
            # A cell can lack a result, such as a score that was computed for one model only.
            if not all(key in series[cell] for cell in cells):
                continue
            by_cell = {cell: series[cell][key] for cell in cells}
            task_means = [_mean_over_pairs(pairs_by_task[task], by_cell) for task in tasks]
            # Average over the tasks. This leaves one series for each model.
            first_series, second_series = np.mean(task_means, axis=0)
            n_items = _count_items(cells, key, row_values)
            gap = percentile_interval(first_series - second_series, LEVEL, n_items)
            gap = _adjust_for_few_answers(gap, key, all_pairs, row_values)
            # On few items, an interval of zero width can arise by chance, so it is removed. But if
            # the models gave identical results, the gap really is 0 and the interval stays.
            gaps[key] = gap if are_identical else without_zero_width_on_few_items(gap)
            model_values[key] = float(first_series[0]), float(second_series[0])
        comparison.gaps[entry] = gaps
        comparison.model_values[entry] = model_values
        comparison.length_units[entry] = units
    return comparison


def anchor_rate(text: str) -> float:
    """Return the share of a text's words that are anchors, or NaN if the text has no words."""
    words = _WORD.findall(text.lower())
    return sum(word in _anchors() for word in words) / len(words) if words else np.nan


@cache
def _anchors() -> frozenset[str]:
    terms = json.loads((files("lm_eval_uspace.model.lens") / "terms.json").read_bytes())
    return frozenset(word.lower() for category in terms.values() for word in category["anchors"])


def _cells_of(all_pairs: Iterable[CellPairs]) -> list[ScoredCell]:
    """Return each cell that is in any pair, once."""
    cells = []
    for pairs in all_pairs:
        cells += pairs.first + pairs.second
    return list(dict.fromkeys(cells))


def _have_identical_results(pairs: CellPairs) -> bool:
    """Return whether all cells have the same verdicts and scores, so that each gap is exactly 0."""
    reference, *others = pairs.first + pairs.second
    for other in others:
        if not np.array_equal(reference.wrong, other.wrong):
            return False
        for name, values in reference.scores.items():
            if not np.array_equal(values, other.column(name), equal_nan=True):
                return False
    return True


def _row_values(cell: ScoredCell, has_undecided: bool) -> dict[str, Floats]:
    """Return the per-answer values of each result that is a mean, such as the accuracy.

    NaN leaves an answer out of the mean. The four accuracies differ in the answers that they cover:

    - `acc` covers the scored answers.
    - `acc_all` adds the failed answers, which count as wrong.
    - `UNDECIDED_WRONG` and `UNDECIDED_RIGHT` add the undecided answers instead.

    Args:
        cell: A cell that `pair_cells_by_task` has cut to the items that both models share.
        has_undecided: Whether any compared cell, not only this one, has an undecided answer.
    """
    # Each mask describes both models' answers to an item, so that both average the same items.
    both_scored = cell.scored  # Pairing leaves an answer scored only if the other model's is too.
    neither_failed = cell.rows[NEITHER_FAILED]
    either_undecided = cell.rows[ANY_UNDECIDED]

    right = (~cell.wrong).astype(np.float64)  # 1 if this cell's own answer is right, and else 0.
    values = {
        "acc": np.where(both_scored, right, np.nan),
        "acc_all": np.where(either_undecided, np.nan, right),
        MEAN_LENGTH: cell.length,
    }
    if has_undecided:
        right_or_undecided = right + cell.undecided  # `right` is 0 for an undecided answer.
        values[UNDECIDED_WRONG] = np.where(neither_failed, right, np.nan)
        values[UNDECIDED_RIGHT] = np.where(neither_failed, right_or_undecided, np.nan)
    # `cell.answers` is empty unless the answers were generated into a run folder.
    if cell.answers:
        values[ANCHOR_RATE] = np.array([anchor_rate(each.trace().text) for each in cell.answers])
    return values


def _result_series(
    cell: ScoredCell, estimates: Estimates, row_values: dict[str, Floats]
) -> dict[ResultKey, Floats]:
    """Return a cell's series for each score's metrics, and for each mean such as the accuracy."""
    series = {key: result.values for key, result in estimates.series[cell].items()}
    resampler = estimates.resamplers[cell]
    for metric, values in row_values.items():
        series[ANSWERS, metric] = resampler.mean_series(values, estimates.resamples)
    return series


def _result_keys(cells: list[ScoredCell], *, has_one_unit: bool) -> list[ResultKey]:
    """Return the keys of the results to compare.

    If the cells measure length in different units, neither the mean length nor the metrics of the
    score `length` are compared.
    """
    keys = [(ANSWERS, metric) for metric in (*_ALL_ACCURACIES, MEAN_LENGTH, ANCHOR_RATE)]
    keys += [(name, metric) for name in score_names(cells) for metric in METRICS]
    if has_one_unit:
        return keys
    return [
        (score, metric) for score, metric in keys if score != "length" and metric != MEAN_LENGTH
    ]


def _mean_over_pairs(all_pairs: list[CellPairs], series: dict[ScoredCell, Floats]) -> Floats:
    """Average each model's series over one task's pairs, weighted by their numbers of items.

    The result has the shape [2 models, 1 + resamples].
    """
    means = []
    weights = []
    for pairs in all_pairs:
        first_mean = np.mean([series[cell] for cell in pairs.first], axis=0)
        second_mean = np.mean([series[cell] for cell in pairs.second], axis=0)
        means.append((first_mean, second_mean))
        n_pairs = len(pairs.first) * len(pairs.second)
        n_items = len(pairs.first[0].ids)
        weights.append(n_pairs * n_items)
    return np.average(means, axis=0, weights=weights)


def _count_items(
    cells: list[ScoredCell], key: ResultKey, row_values: dict[ScoredCell, dict[str, Floats]]
) -> int:
    """Count the distinct items from which a result is computed."""
    score, metric = key
    items: set[tuple[str, str]] = set()
    for cell in cells:
        is_used: Bools
        if score != ANSWERS:
            is_used = cell.scored_rows_with(score)
        elif metric in _ALL_ACCURACIES:
            is_used = ~np.isnan(row_values[cell][metric])
        else:  # The mean length or the anchor rate.
            is_used = np.ones(len(cell.rows), bool)
        items.update((cell.task, item) for item in compress(cell.matched_ids, is_used))
    return len(items)


def _adjust_for_few_answers(
    gap: Interval,
    key: ResultKey,
    all_pairs: list[CellPairs],
    row_values: dict[ScoredCell, dict[str, Floats]],
) -> Interval:
    """Return the gap, with its interval changed if too few answers support a difference.

    - A score's metric loses its interval if either model has too few right or wrong answers.
    - An accuracy's interval is extended to include 0, unless a sign test finds that one model wins
      on significantly more questions than the other. When the models differ on only a few
      questions, the bootstrap alone excludes 0 too easily.
    - The intervals of the mean length and the anchor rate are not changed.
    """
    score, metric = key
    if score != ANSWERS:
        first_cells = [cell for pairs in all_pairs for cell in pairs.first]
        second_cells = [cell for pairs in all_pairs for cell in pairs.second]
        for model_cells in (first_cells, second_cells):
            if too_few := why_too_few_for_verdict(model_cells, [score]):
                return replace(gap, low=np.nan, high=np.nan, reason=too_few)
        return gap
    if metric not in _ALL_ACCURACIES:
        return gap
    return with_sign_test(gap, _question_gaps(all_pairs, metric, row_values), LEVEL)


def _question_gaps(
    all_pairs: list[CellPairs], metric: str, row_values: dict[ScoredCell, dict[str, Floats]]
) -> Floats:
    """Return, for each question, the sum over all pairs of A's right answers minus B's."""
    question_gaps: dict[tuple[str, str], float] = defaultdict(float)
    for pairs in all_pairs:
        any_cell = pairs.first[0]  # All cells in `pairs` have the same items.
        # Items that ask the same question are summed together. If the input does not include the
        # questions, each item counts as a question of its own.
        questions = any_cell.questions or any_cell.matched_ids
        question_of = dict(zip(any_cell.matched_ids, questions, strict=True))
        # A cell of A is added once for each cell of B that it is paired with. Likewise, a cell of B
        # is subtracted once for each cell of A.
        weights = {cell: len(pairs.second) for cell in pairs.first}
        weights |= {cell: -len(pairs.first) for cell in pairs.second}
        for cell, weight in weights.items():
            values = np.nan_to_num(row_values[cell][metric]).tolist()  # Left-out answers add 0.
            for item, value in zip(cell.matched_ids, values, strict=True):
                question_gaps[cell.task, question_of[item]] += weight * value
    return np.array(list(question_gaps.values()))
