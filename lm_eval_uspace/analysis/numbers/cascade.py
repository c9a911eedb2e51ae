"""`--cascade A:B`: model A answers every question, and hands the doubtful ones on to model B.

This module lines up the two models' answers, task by task. It then tests the best score against two
*nulls*, which are trivial strategies: handing on the questions with the longest answers, and
handing on at random. `stats/cascade.py` has the arithmetic.

A cascade is measured for each seed of A, and the results are averaged. If B has several seeds, its
correctness and length on each question are averaged over them.

A curve shows the accuracy for each share of the *questions* that is handed on. Two scores can cost
different amounts at the same share, so scores are instead ranked at equal numbers of B's *tokens*.
A score's *mean accuracy* is averaged over every number of tokens that B may spend, from none to
enough for all questions.

A `Resampler` holds one cell and the position of each of its answers in a *pool* of items. These
positions line up the two models' answers, and resamples are drawn from the pool. A task usually has
one pool. If its cells fall into groups that have no item in common, each group has its own pool.
Two resamplers belong to the same pool if they have the same `pool_seed`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import (
    ScoredCell,
    describe_how_to_complete,
    describe_lacking_answers,
)
from lm_eval_uspace.analysis.counting import UNDECIDED
from lm_eval_uspace.analysis.numbers.cascade_plan import CascadePlan
from lm_eval_uspace.analysis.numbers.estimates import LEVEL
from lm_eval_uspace.analysis.numbers.pools import Resampler, make_resamplers
from lm_eval_uspace.analysis.numbers.shared_sample import on_shared_sample
from lm_eval_uspace.analysis.numbers.verdicts import UNDECIDED_RIGHT, UNDECIDED_WRONG, depends_on
from lm_eval_uspace.analysis.score_names import unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.cascade import (
    CascadeSample,
    accuracy_series,
    mean_accuracy_series,
    relative_costs,
)
from lm_eval_uspace.analysis.stats.intervals import (
    FEWEST_FOR_VERDICT,
    Comparison,
    Interval,
    bonferroni_level,
    enough_resamples,
    percentile_interval,
    to_comparison,
    without_zero_width,
)
from lm_eval_uspace.analysis.stats.ranking import ratio

RANDOM = "random"
"""The name of a constant score, which hands on questions at random."""
NULL_SCORES = ("length", RANDOM)


class Curve(NamedTuple):
    """One score's results, with an entry for each share of questions handed on: 0, 0.05, ... 1."""

    accuracies: list[Interval]
    costs: Floats
    """Relative to the cost of model B alone."""
    mean_accuracy: float
    """The mean over all numbers of tokens that B may spend. It is not the mean of `accuracies`."""


@dataclass(frozen=True)
class Cascade:
    """The cascade on one task."""

    task: str
    n: int = 0
    """The number of items that both models have answered."""
    curves: dict[str, Curve] = field(default_factory=dict)
    """By score, with the nulls last. Empty if the cascade cannot be measured."""
    best: str | None = None
    """The score with the highest mean accuracy, apart from the nulls and the `costly_scores`."""
    against_nulls: dict[str, Comparison] = field(default_factory=dict)
    """The best score's mean accuracy minus that of each null."""
    costly_scores: Sequence[str] = ()
    """The scores that need extra forward passes.

    `Curve.costs` does not include those passes, so such a score cannot be compared at equal cost.
    """
    reason: str | None = None
    """Why there are no curves, or no comparisons with the nulls."""


def measure_cascades(plan: CascadePlan, resamples: int) -> list[Cascade]:
    """Measure the cascade on each task that both models have."""
    return [_measure_task(plan, task, resamples) for task in plan.tasks]


def _measure_task(plan: CascadePlan, task: str, resamples: int) -> Cascade:
    first_cells, second_cells = plan.cells_of(task)
    cells = first_cells + second_cells
    if any(cell.lacks_many_answers for cell in cells):
        sentences = f"{describe_lacking_answers(cells)}. {describe_how_to_complete(cells)}"
        return Cascade(task, reason=sentences.rstrip(". "))  # A reason has no final full stop.
    resamplers = make_resamplers(cells)
    first = [resamplers[cell] for cell in first_cells]
    second = [resamplers[cell] for cell in second_cells]
    scores = _score_columns(first_cells)
    samples = _samples(first, second, scores)
    if not samples:
        return Cascade(task, reason="no question has a usable answer from both models")

    # `accuracies` is [scores, shares handed on, 1 + resamples]. `costs` is [scores, shares].
    accuracies = np.mean([accuracy_series(sample, resamples) for sample in samples], axis=0)
    costs = np.mean([relative_costs(sample, *plan.prices) for sample in samples], axis=0)
    # Ranking the scores needs no resamples. Column 0 holds the value on the original data.
    mean_accuracies = _mean_accuracies(samples, resamples=0)[:, 0]
    n = _count_items(samples)
    curves = {}
    for number, name in enumerate(scores):
        # If all resamples have the same accuracy, as when every answer is right, the interval has
        # zero width. That would overstate the certainty, so its bounds become NaN.
        intervals = [
            without_zero_width(percentile_interval(series, LEVEL, n))
            for series in accuracies[number]
        ]
        curves[name] = Curve(intervals, costs[number], float(mean_accuracies[number]))
    costly_scores = []
    for name, column in scores.items():
        if any(column in cell.info.costly_scores for cell in first_cells):
            costly_scores.append(name)
    cascade = Cascade(task, n, curves, costly_scores=costly_scores)

    candidates = [name for name in scores if name not in (*NULL_SCORES, *costly_scores)]
    reason = _why_no_verdict(samples, candidates)
    if reason:
        return replace(cascade, reason=reason)
    best = max(candidates, key=lambda name: curves[name].mean_accuracy)
    best_and_nulls = {name: scores[name] for name in (best, *NULL_SCORES)}
    # `best` was picked from all candidates, so the Bonferroni correction counts every pair of a
    # candidate and a null.
    n_comparisons = len(candidates) * len(NULL_SCORES)
    against_nulls = _compare_in_every_way(first, second, best_and_nulls, n_comparisons, resamples)
    return replace(cascade, best=best, against_nulls=against_nulls)


def _score_columns(cells: Sequence[ScoredCell]) -> dict[str, str | None]:
    """Map each score's displayed name to its column in the answer table, with the nulls last.

    A score is included if it is not a fitted score and has values in every cell. `RANDOM` has no
    column, and maps to None. A user's score named "random" is displayed as `random_score`, to tell
    it from that null.
    """
    columns: dict[str, str | None] = {}
    for name in unfitted_names(cells):
        if name != "length" and all(cell.scored_rows_with(name).any() for cell in cells):
            columns[f"{name}_score" if name == RANDOM else name] = name
    return columns | {"length": "length", RANDOM: None}


def _samples(
    first: Sequence[Resampler], second: Sequence[Resampler], scores: dict[str, str | None]
) -> list[CascadeSample]:
    """Pair each cell of model A with B's answers. Skip a cell if B has none of its questions."""
    samples = []
    for resampler in first:
        second_in_pool = [other for other in second if other.pool_seed == resampler.pool_seed]
        sample = _pair_answers(resampler, second_in_pool, scores)
        if sample is not None:
            samples.append(sample)
    return samples


def _pair_answers(
    first: Resampler, second: Sequence[Resampler], scores: dict[str, str | None]
) -> CascadeSample | None:
    """Pair one cell of A with B's cells in the same pool. Return None if no item has a pair."""
    first, *second = _counting_same_items([first, *second])
    cell = first.cell
    second_right, second_length = _means_by_item(second, pool_size=first.size)
    second_has_answer = ~np.isnan(second_right[first.positions])
    # `counted` marks A's scored, failed and undecided answers.
    is_paired = cell.counted & second_has_answer
    if not is_paired.any():
        return None
    positions = first.positions[is_paired]
    # Under `RANDOM`, all answers tie. Results are averaged over every order of tied answers.
    all_tied = np.zeros(len(cell.rows))
    values = [cell.column(column) if column else all_tied for column in scores.values()]
    return CascadeSample(
        first_right=_right(cell)[is_paired],
        second_right=second_right[positions],
        first_length=_lengths(cell)[is_paired],
        second_length=second_length[positions],
        # [scores, paired rows] A failed or undecided answer gets NaN, and is handed on first.
        scores=np.where(cell.scored, np.array(values), np.nan)[:, is_paired],
        positions=positions,
        pool_size=first.size,
        # Items that ask the same question share a number here, and are resampled together.
        pool_questions=first.questions,
        pool_seed=first.pool_seed,
    )


def _counting_same_items(resamplers: Sequence[Resampler]) -> list[Resampler]:
    """If only some answers are labelled, make all cells count the same random subset of items.

    The other rows are marked as not counted. They are not removed, so `positions` stays valid.
    """
    cells = on_shared_sample([resampler.cell for resampler in resamplers])
    return [
        replace(resampler, cell=cell) for resampler, cell in zip(resamplers, cells, strict=True)
    ]


def _means_by_item(resamplers: Sequence[Resampler], pool_size: int) -> tuple[Floats, Floats]:
    """Average correctness and length over the cells, as [pool_size]. NaN for unanswered items."""
    answers = np.zeros(pool_size)
    right = np.zeros(pool_size)
    length = np.zeros(pool_size)
    for resampler in resamplers:
        cell = resampler.cell
        positions = resampler.positions[cell.counted]
        answers[positions] += 1
        right[positions] += _right(cell)[cell.counted]
        length[positions] += _lengths(cell)[cell.counted]
    return ratio(right, answers), ratio(length, answers)


def _right(cell: ScoredCell) -> Floats:
    """Return 1 for each right answer, and 0 for any other, even a failed or undecided one."""
    return (cell.scored & ~cell.wrong).astype(np.float64)


def _lengths(cell: ScoredCell) -> Floats:
    """Return the answers' lengths, with the unknown ones filled in.

    An unknown length becomes the greatest known one if the answer is truncated, and else the mean.
    """
    is_known = ~np.isnan(cell.length)
    if not is_known.any():
        return cell.length
    known = cell.length[is_known]
    return np.where(is_known, cell.length, np.where(cell.truncated, known.max(), known.mean()))


def _count_items(samples: Sequence[CascadeSample], *, only_differing: bool = False) -> int:
    """Count the samples' distinct items, or only those on which the models' correctness differs."""
    items: set[tuple[int, int]] = set()
    for sample in samples:
        positions = sample.positions
        if only_differing:
            positions = positions[sample.first_right != sample.second_right]
        items.update((sample.pool_seed, position) for position in positions.tolist())
    return len(items)


def _why_no_verdict(samples: Sequence[CascadeSample], candidates: Sequence[str]) -> str | None:
    if not candidates:
        return "apart from length, the first model has no score that needs no extra model calls"
    # The mean accuracy needs B's lengths. Unknown lengths sum to NaN, and `NaN > 0` is False.
    second_has_lengths = all(sample.second_length.sum() > 0 for sample in samples)
    if not second_has_lengths:
        return "the second model's answers have no length"
    count = _count_items(samples, only_differing=True)
    if count < FEWEST_FOR_VERDICT:
        needed = FEWEST_FOR_VERDICT
        return f"a verdict needs {needed} questions on which the models differ, and has {count}"
    return None


def _mean_accuracies(samples: Sequence[CascadeSample], resamples: int) -> Floats:
    """Return each score's mean accuracy, averaged over A's seeds, as [scores, 1 + resamples]."""
    return np.mean([mean_accuracy_series(sample, resamples) for sample in samples], axis=0)


def _compare_in_every_way(
    first: Sequence[Resampler],
    second: Sequence[Resampler],
    scores: dict[str, str | None],
    n_comparisons: int,
    resamples: int,
) -> dict[str, Comparison]:
    """Compare the best score with each null.

    Failed answers always count as wrong, and A hands them on first. Undecided answers, if there are
    any, are counted in three ways:

    1. As wrong, and handed on first. This way gives the numbers that are returned.
    2. As right, and handed on according to their scores.
    3. As wrong, and handed on according to their scores.

    If the ways give different verdicts, the verdict becomes "depends on the undecided answers".

    Args:
        first, second: For each of the two models, one resampler per cell.
        scores: The best score, and then `NULL_SCORES`.
        n_comparisons: The number of comparisons in the Bonferroni correction.
        resamples: The number of resamples that the rest of the report uses.
    """
    level = bonferroni_level(n_comparisons)
    # The bounds of a corrected interval lie further out in the tails, so they need more resamples.
    # We use at least twice as many as usual, which is an arbitrary choice.
    resamples = enough_resamples(2 * resamples, n_comparisons)

    def compare(samples: list[CascadeSample]) -> dict[str, Comparison]:
        n = _count_items(samples)
        best_series, *series_per_null = _mean_accuracies(samples, resamples)
        results = {}
        for null, null_series in zip(NULL_SCORES, series_per_null, strict=True):
            # Rounding removes floating-point noise, so that equal curves have a gap of exactly 0.
            gap = (best_series - null_series).round(12)
            results[null] = to_comparison(percentile_interval(gap, level, n), "accuracy", level)
        return results

    results = compare(_samples(first, second, scores))
    if not any(resampler.cell.undecided.any() for resampler in (*first, *second)):
        return results
    for way in (UNDECIDED_RIGHT, UNDECIDED_WRONG):
        # `way.apply` returns a copy of the cell, with its undecided answers as right or as wrong.
        recounted_first = [replace(each, cell=way.apply(each.cell)) for each in first]
        recounted_second = [replace(each, cell=way.apply(each.cell)) for each in second]
        for null, other in compare(_samples(recounted_first, recounted_second, scores)).items():
            if other.verdict != results[null].verdict:
                results[null] = replace(results[null], verdict=depends_on([UNDECIDED]))
    return results
