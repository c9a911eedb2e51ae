"""Every metric of every score in every cell, and their averages, with intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_eval_uspace.analysis.numbers.pools import Resampler, for_each, resamplers
from lm_eval_uspace.analysis.scored import ScoredCell, why_unfair
from lm_eval_uspace.analysis.stats.arrays import BALANCED, IN_BINS, METRICS, RAW, Floats
from lm_eval_uspace.analysis.stats.bins import bin_sizes, random_auprc
from lm_eval_uspace.analysis.stats.intervals import Interval, summarise
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.utils.grouping import group_by

LEVEL = 0.95
DROPS = tuple(f"{metric}_drop" for metric in RAW)
"""Raw minus controlled, both on the items in usable bins."""
AUROC_ALL = "auroc_all"
"""AUROC over all items, the unscored ones counting as wrong."""
RANDOM_AUPRC = "auprc_lc_random"
"""What a random score gets as its length-controlled AUPRC, in a score's own bins."""
ACCURACIES = ("acc", "acc_all")
ANSWERS = "answers"
"""Stands in for a score beside the accuracies, as in lm-eval's table."""


@dataclass(frozen=True, eq=False)
class BootstrapSeries:
    values: Floats
    """[1 + resamples] The value, then its resamples."""
    n: int
    in_bins: int | None = None
    """For a controlled figure or a drop, how many of the n items are in usable bins."""


@dataclass(frozen=True)
class Estimate(Interval):
    """The mean of one figure over some cells."""

    sd: float = np.nan
    """Over seeds, or over models. NaN where there is only one."""
    cells: int = 0
    in_bins: int | None = None


class Estimates:
    """Resamples each cell once, and then averages over any of them."""

    def __init__(self, cells: Sequence[ScoredCell], resamples: int) -> None:
        self.resamples = resamples
        self.resamplers = resamplers(cells)
        self._averages: dict[tuple[tuple[ScoredCell, ...], str, str], Estimate] = {}

    @cached_property
    def series(self) -> dict[ScoredCell, dict[tuple[str, str], BootstrapSeries]]:
        """For each cell, by score and metric."""
        return for_each(
            lambda resampler: _cell_series(resampler, self.resamples), self.resamplers.values()
        )

    def of(self, cells: Sequence[ScoredCell], score: str, metric: str) -> Estimate:
        """The average over those of `cells` that have the score. Many parts ask for the same."""
        key, asked = (score, metric), (tuple(cells), score, metric)
        if asked not in self._averages:
            found = {cell: self.series[cell][key] for cell in cells if key in self.series[cell]}
            estimate = combine(found, LEVEL)
            if score == ANSWERS and any(cell.lacks_many for cell in found):
                estimate = _accuracy_range(found, estimate)
            self._averages[asked] = estimate
        return self._averages[asked]


def combine(series: dict[ScoredCell, BootstrapSeries], level: float) -> Estimate:
    if not series:
        return Estimate(np.nan, np.nan, np.nan, np.nan, 0, "no item has it")
    mean = average(_aligned(series))
    found = summarise(mean, level, sum(one.n for one in series.values()))
    sd = spread({cell: one.values[:1] for cell, one in series.items()})
    in_bins = [one.in_bins for one in series.values() if one.in_bins is not None]
    return Estimate(
        **vars(found), sd=sd, cells=len(series), in_bins=sum(in_bins) if in_bins else None
    )


def _aligned(series: dict[ScoredCell, BootstrapSeries]) -> dict[ScoredCell, Floats]:
    """Without ids it is not known how far a task's seeds and models share their questions.

    So their resamples are put in the same order of size, as if they rose and fell together. That
    gives the widest interval that their mean can have.
    """
    values = {cell: one.values for cell, one in series.items()}
    for number, own in enumerate(group_by(series, lambda cell: cell.task).values()):
        if own[1:] and not all(cell.has_ids for cell in own):
            order = np.random.default_rng(number).permutation(len(values[own[0]]) - 1)
            values |= {c: np.append(values[c][0], np.sort(values[c][1:])[order]) for c in own}
    return values


def _accuracy_range(series: dict[ScoredCell, BootstrapSeries], of_the_rest: Estimate) -> Estimate:
    """No value, and as bounds the accuracy if the missing answers are all wrong or all right."""
    ends = {}
    for cell, one in series.items():
        right, missing = one.values[0] * one.n, cell.n_lacking
        ends[cell] = np.array([right, right + missing]) / max(one.n + missing, 1)
    low, high = average(ends).tolist()
    reason, cells = why_unfair([*series]), of_the_rest.cells
    return Estimate(np.nan, low, high, np.nan, of_the_rest.n, reason, cells=cells)


def _cell_series(resampler: Resampler, resamples: int) -> dict[tuple[str, str], BootstrapSeries]:
    """By score and metric."""
    cell = resampler.cell
    right = (~cell.wrong).astype(np.float64)
    scored_right = np.where(cell.scored, right, np.nan)
    found = {
        (ANSWERS, "acc"): BootstrapSeries(
            resampler.mean_series(scored_right, resamples), cell.n_scored
        ),
        (ANSWERS, "acc_all"): BootstrapSeries(resampler.mean_series(right, resamples), len(right)),
    }
    # Counted as wrong, an answer that awaits its verdict would pass for an error.
    awaits = cell.facts is not None and UNGRADED in cell.status
    if awaits:
        found[ANSWERS, "acc_all"] = BootstrapSeries(np.full(1 + resamples, np.nan), 0)
    # A cell with nothing scored makes averages undefined. One that lacks a score is not in them.
    names = [name for name in cell.scores if cell.covers(name).any() or not cell.n_scored]
    columns = [np.where(cell.scored, cell.scores[name], np.nan) for name in names]
    metrics = (*METRICS, *IN_BINS)
    for name, rows in zip(names, resampler.series(columns, metrics, resamples), strict=True):
        own, covered = dict(zip(metrics, rows, strict=True)), cell.covers(name)
        n = int(covered.sum())
        found |= {(name, metric): BootstrapSeries(own[metric], n) for metric in (BALANCED, "prr")}
        chance = random_auprc(cell.wrong[covered], cell.length[covered])
        found[name, RANDOM_AUPRC] = BootstrapSeries(
            np.append(chance, np.full(resamples, np.nan)), n
        )
        for metric in RAW:
            size, usable = bin_sizes(cell.wrong[covered], cell.length[covered], metric)
            in_bins = int(size[usable].sum())
            controlled, same_items = own[f"{metric}_lc"], own[f"{metric}_in_bins"]
            found[name, metric] = BootstrapSeries(own[metric], n)
            found[name, f"{metric}_lc"] = BootstrapSeries(controlled, n, in_bins)
            found[name, f"{metric}_drop"] = BootstrapSeries(same_items - controlled, n, in_bins)
    if awaits:
        return found | {(name, AUROC_ALL): found[ANSWERS, "acc_all"] for name in names}
    if cell.scored.all():
        return found | {(name, AUROC_ALL): found[name, "auroc"] for name in names}
    return found | _with_unscored(resampler, names, resamples)


def _with_unscored(
    resampler: Resampler, names: list[str], resamples: int
) -> dict[tuple[str, str], BootstrapSeries]:
    """NaN for a score that unscored items lack: its value would pass for one that holds them."""
    cell = resampler.cell
    # No score but length exists where the logits were not finite, so those items are excused.
    needed = ~cell.scored & (cell.status != "non_finite")
    columns = [
        np.full(len(needed), np.nan) if np.isnan(values[needed]).any() else values
        for values in (cell.scores[name] for name in names)
    ]
    series = resampler.series(columns, ["auroc"], resamples)[:, 0]
    return {
        (name, AUROC_ALL): BootstrapSeries(values, int((~np.isnan(column)).sum()))
        for name, column, values in zip(names, columns, series, strict=True)
    }


def average(values: Mapping[ScoredCell, Floats]) -> Floats:
    """Each model counts once, and within it each task. One NaN makes the mean NaN.

    With the same seeds in every task, this is the mean over tasks and then over seeds.
    """
    means = []
    for model in group_by(values, lambda cell: cell.model).values():
        tasks = group_by(model, lambda cell: cell.task).values()
        means.append(_mean([_mean([values[cell] for cell in task]) for task in tasks]))
    return _mean(means)


def _mean(arrays: list[Floats]) -> Floats:
    """As `np.mean`, which is slow on so few."""
    return sum(arrays[1:], arrays[0]) / len(arrays)


def spread(values: Mapping[ScoredCell, Floats]) -> float:
    """The sample s.d. of the models' means or, for a single model, of its seeds' means."""
    parts = group_by(values, lambda cell: cell.model)
    if len(parts) == 1 and len(set(seeds_by_task(list(values)).values())) == 1:
        parts = group_by(values, lambda cell: cell.seed)
    if len(parts) < 2:
        return math.nan
    return float(np.std([average({c: values[c] for c in part}) for part in parts.values()], ddof=1))


def seeds_by_task(cells: Sequence[ScoredCell]) -> dict[str, tuple[str, ...]]:
    by_task = group_by(cells, lambda cell: cell.task)
    return {task: tuple(sorted(cell.seed for cell in own)) for task, own in by_task.items()}
