"""Every metric of every score in every cell, and their averages, with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_eval_uspace.analysis.numbers.pools import Place, for_each, places
from lm_eval_uspace.analysis.numbers.scopes import average, spread
from lm_eval_uspace.analysis.scored import ScoredCell, why_unfair
from lm_eval_uspace.analysis.stats.arrays import BALANCED, IN_BINS, METRICS, RAW, Floats
from lm_eval_uspace.analysis.stats.bins import bin_sizes, random_auprc
from lm_eval_uspace.analysis.stats.intervals import Interval, summarise
from lm_eval_uspace.grading.grader import UNGRADED
from lm_eval_uspace.groups import grouped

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
class Series:
    values: Floats
    """[1 + resamples] The value, then its resamples."""
    n: int
    in_bins: int | None = None
    """For a controlled figure or a drop, how many of the n items are in usable bins."""


@dataclass(frozen=True)
class Estimate:
    interval: Interval
    sd: float
    """Over seeds, or over models. NaN where there is only one."""
    cells: int
    in_bins: int | None = None

    @property
    def value(self) -> float:
        return self.interval.value


class Estimates:
    """Resamples each cell once, and then averages over any of them."""

    def __init__(self, cells: Sequence[ScoredCell], resamples: int) -> None:
        self.resamples = resamples
        self.places = places(cells)
        self._averages: dict[tuple[tuple[ScoredCell, ...], str, str], Estimate] = {}

    @cached_property
    def series(self) -> dict[ScoredCell, dict[tuple[str, str], Series]]:
        """For each cell, by score and metric."""
        return for_each(lambda place: _cell_series(place, self.resamples), self.places.values())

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


def combine(series: dict[ScoredCell, Series], level: float) -> Estimate:
    if not series:
        return Estimate(Interval(np.nan, np.nan, np.nan, np.nan, 0, "no item has it"), np.nan, 0)
    mean = average(_aligned(series))
    found = summarise(float(mean[0]), mean[1:], level, sum(one.n for one in series.values()))
    sd = spread({cell: one.values[:1] for cell, one in series.items()})
    in_bins = [one.in_bins for one in series.values() if one.in_bins is not None]
    return Estimate(found, sd, len(series), sum(in_bins) if in_bins else None)


def _aligned(series: dict[ScoredCell, Series]) -> dict[ScoredCell, Floats]:
    """Without ids it is not known how far a task's seeds and models share their questions.

    So their resamples are put in the same order of size, as if they rose and fell together. That
    gives the widest interval that their mean can have.
    """
    values = {cell: one.values for cell, one in series.items()}
    for number, own in enumerate(grouped(series, lambda cell: cell.task).values()):
        if own[1:] and not all(cell.has_ids for cell in own):
            order = np.random.default_rng(number).permutation(len(values[own[0]]) - 1)
            values |= {c: np.append(values[c][0], np.sort(values[c][1:])[order]) for c in own}
    return values


def _accuracy_range(series: dict[ScoredCell, Series], of_the_rest: Estimate) -> Estimate:
    """No value, and as bounds the accuracy if the missing answers are all wrong or all right."""
    ends = {}
    for cell, one in series.items():
        right, missing = one.values[0] * one.n, len(cell.missing)
        ends[cell] = np.array([right, right + missing]) / max(one.n + missing, 1)
    low, high = average(ends).tolist()
    found = Interval(np.nan, low, high, np.nan, of_the_rest.interval.n, why_unfair([*series]))
    return Estimate(found, np.nan, of_the_rest.cells)


def _cell_series(place: Place, resamples: int) -> dict[tuple[str, str], Series]:
    """By score and metric."""
    cell = place.cell
    right = (~cell.wrong).astype(np.float64)
    scored_right = np.where(cell.scored, right, np.nan)
    found = {
        (ANSWERS, "acc"): Series(place.mean_series(scored_right, resamples), cell.n_scored),
        (ANSWERS, "acc_all"): Series(place.mean_series(right, resamples), len(right)),
    }
    # Counted as wrong, an answer that awaits its verdict would pass for an error.
    awaits = cell.facts is not None and UNGRADED in cell.status
    if awaits:
        found[ANSWERS, "acc_all"] = Series(np.full(1 + resamples, np.nan), 0)
    # A cell with nothing scored makes averages undefined. One that lacks a score is not in them.
    names = [name for name in cell.scores if cell.covers(name).any() or not cell.n_scored]
    columns = [np.where(cell.scored, cell.scores[name], np.nan) for name in names]
    metrics = (*METRICS, *IN_BINS)
    for name, rows in zip(names, place.series(columns, metrics, resamples), strict=True):
        own, covered = dict(zip(metrics, rows, strict=True)), cell.covers(name)
        n = int(covered.sum())
        found |= {(name, metric): Series(own[metric], n) for metric in (BALANCED, "prr")}
        chance = random_auprc(cell.wrong[covered], cell.length[covered])
        found[name, RANDOM_AUPRC] = Series(np.append(chance, np.full(resamples, np.nan)), n)
        for metric in RAW:
            size, usable = bin_sizes(cell.wrong[covered], cell.length[covered], metric)
            in_bins = int(size[usable].sum())
            controlled, same_items = own[f"{metric}_lc"], own[f"{metric}_in_bins"]
            found[name, metric] = Series(own[metric], n)
            found[name, f"{metric}_lc"] = Series(controlled, n, in_bins)
            found[name, f"{metric}_drop"] = Series(same_items - controlled, n, in_bins)
    if awaits:
        return found | {(name, AUROC_ALL): found[ANSWERS, "acc_all"] for name in names}
    if cell.scored.all():
        return found | {(name, AUROC_ALL): found[name, "auroc"] for name in names}
    return found | _with_unscored(place, names, resamples)


def _with_unscored(place: Place, names: list[str], resamples: int) -> dict[tuple[str, str], Series]:
    """NaN for a score that unscored items lack: its value would pass for one that holds them."""
    cell = place.cell
    # No score but length exists where the logits were not finite, so those items are excused.
    needed = ~cell.scored & (cell.status != "non_finite")
    columns = [
        np.full(len(needed), np.nan) if np.isnan(values[needed]).any() else values
        for values in (cell.scores[name] for name in names)
    ]
    series = place.series(columns, ["auroc"], resamples)[:, 0]
    return {
        (name, AUROC_ALL): Series(values, int((~np.isnan(column)).sum()))
        for name, column, values in zip(names, columns, series, strict=True)
    }
