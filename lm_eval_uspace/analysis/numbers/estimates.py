"""Compute every metric of every score in every cell, and their averages, with intervals.

A cell's result is kept as a *series*: its value, and then its value in each resample. The series of
an average is the average of the cells' series, so that any set of cells can be averaged without
resampling again.

In a metric's name, the suffix `_lc` means length-controlled, as in `auroc_lc`. The suffix
`_in_bins` means the raw metric, computed on only the answers that the length control uses.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell, describe_lacking_answers
from lm_eval_uspace.analysis.numbers.pools import Resampler, make_resamplers, map_cells
from lm_eval_uspace.analysis.numbers.verdicts import without_zero_width_on_few_answers
from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED_AUROC,
    IN_BINS_METRICS,
    METRICS,
    RAW_METRICS,
    Bools,
    Floats,
)
from lm_eval_uspace.analysis.stats.bins import bin_sizes, is_one_bin, random_auprc
from lm_eval_uspace.analysis.stats.intervals import (
    Interval,
    percentile_interval,
    without_zero_width,
)
from lm_eval_uspace.utils.grouping import group_by

LEVEL = 0.95
DROPS = tuple(f"{metric}_drop" for metric in RAW_METRICS)
"""A *drop* is a raw metric minus its length-controlled version.

Both are computed on only the answers in usable bins, so that they cover the same answers.
"""
AUROC_ALL = "auroc_all"
"""AUROC over all answers, with the model's failures counted as wrong."""
RANDOM_AUPRC = "auprc_lc_random"
"""The length-controlled AUPRC that a random score would get on the same answers and bins."""
ACCURACIES = ("acc", "acc_all")
"""`acc` is the accuracy on the scored answers. `acc_all` also counts failed answers, as wrong."""
ANSWERS = "answers"
"""Takes the place of the score's name in the key of an accuracy, as in `("answers", "acc")`."""
AUROCS = ("auroc", "auroc_lc", BALANCED_AUROC)
"""The metrics that `resample_aurocs` computes ahead of the others."""

ResultKey = tuple[str, str]
"""The pair (score, metric), such as `("length", "auroc")` or `(ANSWERS, "acc")`."""


@dataclass(frozen=True, eq=False)
class BootstrapSeries:
    """One result in one cell."""

    values: Floats
    """[1 + resamples] The value, then its resamples."""
    n: int
    """The number of answers that the value was computed from."""
    in_bins: int | None = None
    """For a controlled metric or a drop, how many of those answers are in usable bins."""


@dataclass(frozen=True)
class Estimate(Interval):
    """The mean of one result over some cells."""

    sd: float = np.nan
    """The s.d. over seeds, or over models. NaN where there is only one."""
    n_cells: int = 0
    """The number of cells that were averaged."""
    in_bins: int | None = None
    """The sum of the cells' `BootstrapSeries.in_bins`. None for a metric that has no such count."""


class _CacheKey(NamedTuple):
    """The arguments of one call to `Estimates.average`."""

    cells: tuple[ScoredCell, ...]
    key: ResultKey
    fill_nans: bool


class Estimates:
    """Computes the series of the given cells on first use, and averages them over any subset."""

    def __init__(self, cells: Sequence[ScoredCell], resamples: int) -> None:
        self.cells = cells
        self.resamples = resamples
        self.auroc_series: dict[ScoredCell, dict[ResultKey, BootstrapSeries]] = {}
        """The `AUROCS` of each cell, if `resample_aurocs` has computed them ahead of the rest."""
        self._averages: dict[_CacheKey, Estimate] = {}

    @cached_property
    def resamplers(self) -> dict[ScoredCell, Resampler]:
        return make_resamplers(self.cells)

    @cached_property
    def series(self) -> dict[ScoredCell, dict[ResultKey, BootstrapSeries]]:
        """Every result of each cell."""
        return map_cells(partial(_cell_series, resamples=self.resamples), self.resamplers.values())

    def average(
        self, cells: Sequence[ScoredCell], score: str, metric: str, *, fill_nans: bool = False
    ) -> Estimate:
        """Return the average over those cells that have the score.

        If many answers are lacking, an accuracy's value is NaN, and `low` and `high` come from
        `accuracy_bounds`. Set `fill_nans` if some cells are so small that their resamples are
        often NaN. `average_with_interval` then fills those in.
        """
        key = (score, metric)
        cache_key = _CacheKey(tuple(cells), key, fill_nans)
        if cache_key not in self._averages:
            is_precomputed = bool(self.auroc_series) and metric in AUROCS
            results = self.auroc_series if is_precomputed else self.series
            series = {cell: results[cell][key] for cell in cells if key in results[cell]}
            estimate = average_with_interval(series, LEVEL, fill_nans=fill_nans)
            if score == ANSWERS and any(cell.lacks_many_answers for cell in cells):
                low, high = accuracy_bounds(cells, metric)
                reason = describe_lacking_answers(cells)
                estimate = Estimate(
                    value=np.nan,
                    low=low,
                    high=high,
                    stderr=np.nan,
                    n=estimate.n,
                    reason=reason,
                    n_cells=len(cells),
                )
            elif score == ANSWERS:
                # If all answers are right, so is every resample. The interval then has zero width,
                # which would overstate the certainty, so it is removed.
                estimate = without_zero_width(estimate)
            elif metric in DROPS and _has_single_bins(list(series), score):
                pass  # This drop is exactly 0, so its interval of zero width is correct.
            else:
                # A score that ranks the answers perfectly also has an interval of zero width. With
                # few answers that can be luck, so the interval is removed. With enough answers it
                # stays, because it shows that the score is better than chance.
                estimate = without_zero_width_on_few_answers(estimate, list(series), [score])
            self._averages[cache_key] = estimate
        return self._averages[cache_key]


def resample_aurocs(all_estimates: Sequence[Estimates], resamples: int) -> None:
    """Compute just the `AUROCS` of several `Estimates`, with all their cells spread over the cores.

    `Estimates.average` can then return an AUROC without computing `Estimates.series`, which holds
    every metric and takes longer. The AUROCs are the same either way.
    """
    resamplers: list[Resampler] = []
    for estimates in all_estimates:
        resamplers += estimates.resamplers.values()
    results = map_cells(partial(_score_results, metrics=AUROCS, resamples=resamples), resamplers)
    for estimates in all_estimates:
        estimates.auroc_series = {cell: results[cell] for cell in estimates.resamplers}


def average_with_interval(
    series: Mapping[ScoredCell, BootstrapSeries], level: float, *, fill_nans: bool = False
) -> Estimate:
    """Average one result over cells, with its interval at some level.

    Args:
        series: The result in each cell.
        level: The interval's confidence level, such as 0.95.
        fill_nans: Whether to replace a NaN in a resample with the cell's value on the full data.
            A small cell's resample often draws no wrong answer, which makes a metric NaN. Without
            the replacement, many small cells would leave the average without an interval.
    """
    if not series:
        return Estimate(np.nan, np.nan, np.nan, np.nan, n=0, reason="no item has it")
    values = {cell: result.values for cell, result in series.items()}
    if fill_nans:  # Each `row` is one cell's series, so `row[0]` is the value on the full data.
        values = {cell: np.where(np.isnan(row), row[0], row) for cell, row in values.items()}
    mean = average(_correlate_unmatched_cells(values))
    interval = percentile_interval(mean, level, sum(result.n for result in series.values()))
    in_bins = [result.in_bins for result in series.values() if result.in_bins is not None]
    return Estimate(
        **vars(interval),
        sd=_sd_over_seeds_or_models(values),
        n_cells=len(series),
        in_bins=sum(in_bins) if in_bins else None,
    )


def accuracy_bounds(cells: Sequence[ScoredCell], metric: str = "acc") -> tuple[float, float]:
    """Return the lowest and the highest possible mean accuracy.

    The lowest counts all lacking and undecided answers as wrong, and the highest as right. `metric`
    is one of `ACCURACIES`.
    """
    bounds = {}
    for cell in cells:
        known = cell.scored if metric == "acc" else (cell.scored | cell.failed)
        right = (known & ~cell.wrong).sum()
        n_lacking = cell.info.shortfall.size  # `shortfall` describes the cell's lacking answers.
        unknown = n_lacking + cell.undecided.sum()
        bounds[cell] = np.array([right, right + unknown]) / max(known.sum() + unknown, 1)
    low, high = average(bounds).tolist()
    return low, high


def average(values: Mapping[ScoredCell, Floats]) -> Floats:
    """Average the cells' arrays over seeds, then over tasks, and then over models.

    All models thus have equal weight, as do all tasks of a model. A NaN in any array gives a NaN
    at that position of the result.
    """
    model_means = []
    for model_cells in group_by(values, lambda cell: cell.model).values():
        task_means = []
        for task_cells in group_by(model_cells, lambda cell: cell.task).values():
            task_means.append(_mean([values[cell] for cell in task_cells]))
        model_means.append(_mean(task_means))
    return _mean(model_means)


def _sd_over_seeds_or_models(series: Mapping[ScoredCell, Floats]) -> float:
    """Return the sample s.d. of the models' means or, for a single model, of its seeds' means.

    Only the first element of each series is used, which is the value on the full data.
    """
    values = {cell: row[:1] for cell, row in series.items()}
    groups = group_by(values, lambda cell: cell.model)
    if len(groups) == 1:
        tasks_have_same_seeds = len(set(seeds_by_task(list(values)).values())) == 1
        if not tasks_have_same_seeds:  # The seeds' means would cover different tasks.
            return math.nan
        groups = group_by(values, lambda cell: cell.seed)
    if len(groups) < 2:
        return math.nan
    means = [average({cell: values[cell] for cell in cells}) for cells in groups.values()]
    return float(np.std(means, ddof=1))


def seeds_by_task(cells: Sequence[ScoredCell]) -> dict[str, tuple[str, ...]]:
    """Return the sorted seeds of each task."""
    by_task = group_by(cells, lambda cell: cell.task)
    return {task: tuple(sorted(cell.seed for cell in by_task[task])) for task in by_task}


def _has_single_bins(cells: Sequence[ScoredCell], score: str) -> bool:
    """Return whether each cell has just one length bin, so that a score's drop is exactly 0."""
    for cell in cells:
        rows = cell.scored_rows_with(score)
        if not is_one_bin(cell.wrong[rows], cell.length[rows]):
            return False
    return True


def _mean(arrays: list[Floats]) -> Floats:
    """Return the element-wise mean. For a few arrays, `sum` is faster than `np.mean`."""
    return sum(arrays[1:], arrays[0]) / len(arrays)


def _correlate_unmatched_cells(values: dict[ScoredCell, Floats]) -> dict[ScoredCell, Floats]:
    """Reorder the resamples of cells whose items cannot be matched, so that they move together.

    Without item ids, it is not known how many questions a task's cells share, and so how strongly
    their results are correlated. Sorting each cell's resamples assumes the strongest correlation,
    which gives their mean the widest interval. The sorted resamples are then shuffled, with one
    permutation per task, so that different tasks stay independent.
    """
    ordered = dict(values)
    for task_index, cells in enumerate(group_by(values, lambda cell: cell.task).values()):
        if len(cells) > 1 and not all(cell.can_be_matched for cell in cells):
            n_resamples = len(values[cells[0]]) - 1
            order = np.random.default_rng(seed=task_index).permutation(n_resamples)
            for cell in cells:
                value, resamples = values[cell][0], values[cell][1:]
                ordered[cell] = np.append(value, np.sort(resamples)[order])
    return ordered


def _cell_series(resampler: Resampler, resamples: int) -> dict[ResultKey, BootstrapSeries]:
    """Compute every result of one cell."""
    cell = resampler.cell
    names = _measured_scores(cell)
    results = _score_results(resampler, (*METRICS, *IN_BINS_METRICS), resamples)

    # `cell.wrong` is also True for a failed answer, unless a built-in task graded it as right.
    right = (~cell.wrong).astype(np.float64)
    accuracy = resampler.mean_series(np.where(cell.scored, right, np.nan), resamples)
    results[ANSWERS, "acc"] = BootstrapSeries(accuracy, cell.n_scored)

    # `acc_all` and `AUROC_ALL` are undefined if any answer awaits a judge or a label, or if many
    # answers are undecided. If only a few are undecided, both metrics skip those.
    if not cell.is_nearly_fully_graded:
        undefined = BootstrapSeries(np.full(1 + resamples, np.nan), 0)
        results[ANSWERS, "acc_all"] = undefined
        return results | {(name, AUROC_ALL): undefined for name in names}

    is_included = ~cell.undecided  # After the check above, these answers are scored or failed.
    accuracy_of_all = resampler.mean_series(np.where(is_included, right, np.nan), resamples)
    results[ANSWERS, "acc_all"] = BootstrapSeries(accuracy_of_all, int(is_included.sum()))
    includes_only_scored = cell.scored[is_included].all()
    if includes_only_scored:  # Without failed answers, `AUROC_ALL` is the ordinary AUROC.
        return results | {(name, AUROC_ALL): results[name, "auroc"] for name in names}
    return results | _auroc_with_failures(resampler, names, is_included, resamples)


def _measured_scores(cell: ScoredCell) -> list[str]:
    """Return the scores for which a cell has results.

    A score is omitted if it is NaN for all scored answers, so that its averages skip this cell.
    But if the cell has no scored answer at all, every score is listed. The results are then NaN,
    and so is any average that includes the cell.
    """
    return [name for name in cell.scores if cell.scored_rows_with(name).any() or not cell.n_scored]


def _score_results(
    resampler: Resampler, metrics: Sequence[str], resamples: int
) -> dict[ResultKey, BootstrapSeries]:
    """Compute each score's metrics on the scored answers.

    A metric's drop is given too if `metrics` has both its `_lc` and its `_in_bins` version.
    """
    cell = resampler.cell
    names = _measured_scores(cell)
    # `measured_rows` normally selects the scored answers. It selects none if many answers lack a
    # label and the labelled ones were not chosen at random, such as only the shortest.
    all_series = resampler.score_series(names, cell.measured_rows, metrics, resamples)
    results = {}
    for name, score_series in zip(names, all_series, strict=True):
        by_metric = dict(zip(metrics, score_series, strict=True))
        covered = cell.scored_rows_with(name) & cell.measured_rows
        wrong, length = cell.wrong[covered], cell.length[covered]
        n = len(wrong)
        for metric in (*RAW_METRICS, BALANCED_AUROC, "prr"):  # prr: prediction-rejection ratio
            if metric in metrics:
                results[name, metric] = BootstrapSeries(by_metric[metric], n)
        # The random score's AUPRC needs no interval, so its resamples are filled with NaN.
        without_interval = np.append(random_auprc(wrong, length), np.full(resamples, np.nan))
        results[name, RANDOM_AUPRC] = BootstrapSeries(without_interval, n)
        for metric in RAW_METRICS:
            if f"{metric}_lc" not in metrics:
                continue
            sizes, usable = bin_sizes(wrong, length, metric)  # Usability depends on the metric.
            in_bins = int(sizes[usable].sum())
            controlled = by_metric[f"{metric}_lc"]
            results[name, f"{metric}_lc"] = BootstrapSeries(controlled, n, in_bins)
            if f"{metric}_in_bins" in metrics:
                drop = by_metric[f"{metric}_in_bins"] - controlled
                results[name, f"{metric}_drop"] = BootstrapSeries(drop, n, in_bins)
    return results


def _auroc_with_failures(
    resampler: Resampler, names: list[str], is_included: Bools, resamples: int
) -> dict[ResultKey, BootstrapSeries]:
    """Compute `AUROC_ALL`. It is undefined for a score that some failed answers lack.

    `is_included` marks the answers that count towards each result's `n`, if they have the score.
    """
    cell = resampler.cell
    # Answers with non-finite logits are exempt, since they never have a score other than length.
    must_have_score = cell.failed & (cell.status != "non_finite")
    undefined = BootstrapSeries(np.full(1 + resamples, np.nan), 0)
    results = {(name, AUROC_ALL): undefined for name in names}
    complete = [name for name in names if not np.isnan(cell.scores[name][must_have_score]).any()]
    if complete:
        scored_or_failed = cell.scored | cell.failed
        # The shape [scores, 1 metric, 1 + resamples] becomes [scores, 1 + resamples].
        all_series = resampler.score_series(complete, scored_or_failed, ["auroc"], resamples)[:, 0]
        for name, values in zip(complete, all_series, strict=True):
            has_score = ~np.isnan(cell.scores[name])
            n = int((has_score & is_included).sum())
            results[name, AUROC_ALL] = BootstrapSeries(values, n)
    return results
