"""Compute every metric of every score in every cell, and their averages, with intervals.

A *result* is one metric of one score, or an accuracy. In each cell it is kept as a series: its
value on the full data, and then its value in each resample. The series of an average is the average
of the cells' series, so that any set of cells can be averaged without resampling again.

Each of the `RAW_METRICS` (AUROC, AUPRC and AURC) has four versions. For AUROC they are:

- `auroc`: the *raw* metric, without length control.
- `auroc_lc`: the length-controlled metric.
- `auroc_in_bins`: the raw metric on only the answers in usable bins. It serves to compute the drop.
- `auroc_drop`: `auroc_in_bins` minus `auroc_lc`. Both cover the same answers, so this *drop* shows
  the effect of the length control alone.

A parameter named `resamples` is the number of resamples.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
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
"""The confidence level of an estimate's interval."""
DROPS = tuple(f"{metric}_drop" for metric in RAW_METRICS)
"""The names of the drops."""
AUROC_ALL = "auroc_all"
"""The name of the AUROC that covers the failed answers as well as the scored ones."""
RANDOM_AUPRC = "auprc_lc_random"
"""The name of the length-controlled AUPRC that a random score would get on the same answers."""
ACCURACIES = ("acc", "acc_all")
"""`acc` is the accuracy on the scored answers. `acc_all` covers the failed answers as well."""
ANSWERS = "answers"
"""An accuracy belongs to no score, so this word takes the place of the score's name in its key."""
AUROCS = ("auroc", "auroc_lc", BALANCED_AUROC)
"""The metrics that `resample_aurocs` computes, for a caller that needs no others."""
_METRICS_WITHOUT_BIN_COUNT = (*RAW_METRICS, BALANCED_AUROC, "prr")
"""The metrics whose results have no `in_bins`. `prr` is the prediction-rejection ratio."""

ResultKey = tuple[str, str]
"""The pair (score, metric), such as `("length", "auroc")` or `(ANSWERS, "acc")`."""


@dataclass(frozen=True, eq=False)
class BootstrapSeries:
    """The series of one result in one cell, with the number of answers behind it."""

    values: Floats
    """[1 + resamples] The value on the full data, then the value in each resample."""
    n: int
    """The number of answers that the value was computed from."""
    in_bins: int | None = None
    """How many of those answers are in usable bins. Set only for an `_lc` metric or a drop."""


_CellResults = dict[ResultKey, BootstrapSeries]


@dataclass(frozen=True)
class Estimate(Interval):
    """The mean of one result over some cells, with its confidence interval."""

    sd: float = np.nan
    """The standard deviation over models or, for a single model, over seeds. NaN if undefined."""
    n_cells: int = 0
    """The number of cells that were averaged."""
    in_bins: int | None = None
    """The sum of the cells' `BootstrapSeries.in_bins`. None for a metric that has no such count."""


class _AverageArguments(NamedTuple):
    """The arguments of one call to `Estimates.average`, by which its estimate is cached."""

    cells: tuple[ScoredCell, ...]
    score: str
    metric: str
    fill_nans: bool


class Estimates:
    """Computes the results of some cells on first use, and gives an `Estimate` for any subset."""

    def __init__(self, cells: Sequence[ScoredCell], resamples: int) -> None:
        self.cells = cells
        self.resamples = resamples
        self.auroc_series: dict[ScoredCell, _CellResults] = {}
        """The `AUROCS` of each cell. Empty unless `resample_aurocs` has filled it."""
        self._cache: dict[_AverageArguments, Estimate] = {}

    @cached_property
    def resamplers(self) -> dict[ScoredCell, Resampler]:
        """For each cell, the object that draws its resamples and computes series from them."""
        return make_resamplers(self.cells)

    @cached_property
    def series(self) -> dict[ScoredCell, _CellResults]:
        """Every result of each cell. The cells are computed in parallel."""
        return map_cells(partial(_all_results, resamples=self.resamples), self.resamplers.values())

    def average(
        self, cells: Sequence[ScoredCell], score: str, metric: str, *, fill_nans: bool = False
    ) -> Estimate:
        """Return the average of one result over those of `cells` that have it.

        If any cell `lacks_many_answers`, an accuracy has the value NaN, and its `low` and `high`
        come from `accuracy_bounds`. For `fill_nans`, see `average_with_interval`.
        """
        arguments = _AverageArguments(tuple(cells), score, metric, fill_nans)
        if arguments not in self._cache:
            self._cache[arguments] = self._compute_average(cells, score, metric, fill_nans)
        return self._cache[arguments]

    def _compute_average(
        self, cells: Sequence[ScoredCell], score: str, metric: str, fill_nans: bool
    ) -> Estimate:
        result_by_cell = self._result_by_cell(cells, (score, metric))
        estimate = average_with_interval(result_by_cell, LEVEL, fill_nans=fill_nans)

        is_accuracy = score == ANSWERS
        if is_accuracy and any(cell.lacks_many_answers for cell in cells):
            return _bounds_only_accuracy(cells, metric, estimate.n)

        # If all resamples agree, the interval has zero width, which can overstate the certainty.
        # For example, five right answers have an accuracy of 100% in every resample. The two
        # `without_zero_width` functions then set the bounds to NaN.
        if is_accuracy:
            return without_zero_width(estimate)
        averaged_cells = list(result_by_cell)
        if metric in DROPS and all(_has_one_length_bin(cell, score) for cell in averaged_cells):
            # With one bin, length control changes nothing, so the drop really is exactly 0.
            return estimate
        # With enough answers a zero width is kept, so that a perfect score is seen to beat chance.
        return without_zero_width_on_few_answers(estimate, averaged_cells, scores=[score])

    def _result_by_cell(
        self, cells: Sequence[ScoredCell], key: ResultKey
    ) -> dict[ScoredCell, BootstrapSeries]:
        """Look up one result in each cell that has it, avoiding the costly `series` if possible."""
        _, metric = key
        results = self.auroc_series if self.auroc_series and metric in AUROCS else self.series
        return {cell: results[cell][key] for cell in cells if key in results[cell]}


def resample_aurocs(all_estimates: Sequence[Estimates], resamples: int) -> None:
    """Fill the `auroc_series` of several `Estimates`, computing all their cells in parallel.

    `Estimates.average` can then return an AUROC without computing every other metric too.
    `resamples` should equal the `resamples` of each `Estimates`.
    """
    resamplers: list[Resampler] = []
    for estimates in all_estimates:
        resamplers += estimates.resamplers.values()
    compute_aurocs = partial(_results_on_scored_answers, metrics=AUROCS, resamples=resamples)
    aurocs_by_cell = map_cells(compute_aurocs, resamplers)
    for estimates in all_estimates:
        estimates.auroc_series = {cell: aurocs_by_cell[cell] for cell in estimates.resamplers}


def average_with_interval(
    series: Mapping[ScoredCell, BootstrapSeries], level: float, *, fill_nans: bool = False
) -> Estimate:
    """Average one result over cells, and give the average a confidence interval.

    Args:
        series: The result's series in each cell.
        level: The interval's confidence level, such as 0.95.
        fill_nans: Whether to replace a NaN in a resample with the cell's value on the full data.
            A small cell's resample often draws no wrong answer, which makes a metric NaN. One such
            cell makes the resample's average NaN, and too many NaNs leave no interval.
    """
    if not series:
        return Estimate(
            value=np.nan, low=np.nan, high=np.nan, stderr=np.nan, n=0, reason="no item has it"
        )
    arrays = {cell: result.values for cell, result in series.items()}
    if fill_nans:
        arrays = {cell: _with_nans_filled(array) for cell, array in arrays.items()}
    mean_series = average(_align_unmatched_resamples(arrays))
    n_answers = sum(result.n for result in series.values())
    interval = percentile_interval(mean_series, level, n_answers)
    counts_in_bins = [result.in_bins for result in series.values() if result.in_bins is not None]
    return Estimate(
        **vars(interval),
        sd=_sd_over_models_or_seeds(arrays),
        n_cells=len(series),
        in_bins=sum(counts_in_bins) if counts_in_bins else None,
    )


def _with_nans_filled(series: Floats) -> Floats:
    """Return a copy of a series in which each NaN is replaced by the value on the full data."""
    return np.where(np.isnan(series), series[0], series)


def accuracy_bounds(cells: Sequence[ScoredCell], metric: str = "acc") -> tuple[float, float]:
    """Return the lowest and the highest possible mean accuracy.

    The lacking and the undecided answers count as wrong for the lowest, and as right for the
    highest. `metric` is one of `ACCURACIES`.
    """
    bounds = {}
    for cell in cells:
        is_known = cell.scored if metric == "acc" else (cell.scored | cell.failed)
        n_right = (is_known & ~cell.wrong).sum()
        n_lacking = cell.info.shortfall.size
        n_unknown = n_lacking + cell.undecided.sum()
        n_answers = max(is_known.sum() + n_unknown, 1)  # Never divide by 0.
        bounds[cell] = np.array([n_right, n_right + n_unknown]) / n_answers
    low, high = average(bounds).tolist()
    return low, high


def _bounds_only_accuracy(cells: Sequence[ScoredCell], metric: str, n_answers: int) -> Estimate:
    """Return an accuracy that has bounds but no value, because too many answers are lacking."""
    low, high = accuracy_bounds(cells, metric)
    return Estimate(
        value=np.nan,
        low=low,
        high=high,
        stderr=np.nan,
        n=n_answers,
        reason=describe_lacking_answers(cells),
        n_cells=len(cells),
    )


def average(values: Mapping[ScoredCell, Floats]) -> Floats:
    """Average the cells' arrays over seeds, then over tasks, and then over models.

    All models thus have equal weight, as do all tasks of a model. A NaN in any array gives a NaN
    at that position of the average.
    """
    cells = list(values)
    model_means = []
    for model_cells in group_by(cells, lambda cell: cell.model).values():
        task_means = []
        for task_cells in group_by(model_cells, lambda cell: cell.task).values():
            task_means.append(_elementwise_mean([values[cell] for cell in task_cells]))
        model_means.append(_elementwise_mean(task_means))
    return _elementwise_mean(model_means)


def _elementwise_mean(arrays: list[Floats]) -> Floats:
    first, *others = arrays
    return sum(others, start=first) / len(arrays)  # For a few arrays, faster than `np.mean`.


def _sd_over_models_or_seeds(series_by_cell: Mapping[ScoredCell, Floats]) -> float:
    """Return the standard deviation of the models' means or, for one model, of its seeds' means.

    It is NaN for one model that has a single seed, or whose tasks have different seeds.
    """
    cells = list(series_by_cell)
    cells_by_model = group_by(cells, lambda cell: cell.model)
    if len(cells_by_model) > 1:
        return _sd_of_group_means(cells_by_model.values(), series_by_cell)

    distinct_seed_lists = set(seeds_by_task(cells).values())
    if len(distinct_seed_lists) > 1:  # The seeds' means would cover different tasks.
        return math.nan
    cells_by_seed = group_by(cells, lambda cell: cell.seed)
    if len(cells_by_seed) > 1:
        return _sd_of_group_means(cells_by_seed.values(), series_by_cell)
    return math.nan


def _sd_of_group_means(
    groups: Iterable[list[ScoredCell]], series_by_cell: Mapping[ScoredCell, Floats]
) -> float:
    """Return the sample standard deviation of the groups' means on the full data."""
    # `[:1]` drops the resamples but leaves an array, which `average` needs.
    means = [average({cell: series_by_cell[cell][:1] for cell in group}) for group in groups]
    return float(np.std(means, ddof=1))


def seeds_by_task(cells: Sequence[ScoredCell]) -> dict[str, tuple[str, ...]]:
    """Return the sorted seeds of each task."""
    by_task = group_by(cells, lambda cell: cell.task)
    return {task: tuple(sorted(cell.seed for cell in by_task[task])) for task in by_task}


def _has_one_length_bin(cell: ScoredCell, score: str) -> bool:
    """Return whether the answers on which a score is measured all fall into one usable bin."""
    rows = cell.scored_rows_with(score)
    return is_one_bin(cell.wrong[rows], cell.length[rows])


def _align_unmatched_resamples(
    series_by_cell: dict[ScoredCell, Floats],
) -> dict[ScoredCell, Floats]:
    """Make a task's series rise and fall together if its cells' items cannot all be matched.

    If a cell has neither item ids nor question texts, we do not know how many questions it shares
    with the task's other cells, and so how strongly their results are correlated. We then sort the
    resamples of each of the task's cells. That assumes the strongest correlation, which gives their
    mean the widest interval. Each task's sorted resamples are then shuffled by a permutation of its
    own, so that different tasks stay independent.
    """
    aligned = dict(series_by_cell)
    cells_by_task = group_by(list(series_by_cell), lambda cell: cell.task)
    for task_index, cells in enumerate(cells_by_task.values()):
        if len(cells) == 1 or all(cell.can_be_matched for cell in cells):
            continue
        n_resamples = len(series_by_cell[cells[0]]) - 1
        permutation = np.random.default_rng(task_index).permutation(n_resamples)
        for cell in cells:
            series = series_by_cell[cell]
            sorted_resamples = np.sort(series[1:])
            aligned[cell] = np.append(series[0], sorted_resamples[permutation])
    return aligned


def _all_results(resampler: Resampler, resamples: int) -> _CellResults:
    """Compute every result of one cell."""
    results = _results_on_scored_answers(resampler, (*METRICS, *IN_BINS_METRICS), resamples)
    results[ANSWERS, "acc"] = _accuracy(resampler, resampler.cell.scored, resamples)
    return results | _results_with_failed_answers(resampler, results, resamples)


def _accuracy(resampler: Resampler, rows: Bools, resamples: int) -> BootstrapSeries:
    """Compute the accuracy on the answers that the mask `rows` selects."""
    one_if_right = (~resampler.cell.wrong).astype(np.float64)
    selected = np.where(rows, one_if_right, np.nan)  # `mean_series` skips NaNs.
    return BootstrapSeries(resampler.mean_series(selected, resamples), int(rows.sum()))


def _scores_with_results(cell: ScoredCell) -> list[str]:
    """Return the names of the scores for which a cell has results."""
    if cell.n_scored == 0:
        # Every result is NaN, and so is any average that includes the cell.
        return list(cell.scores)
    # A score that no scored answer has is omitted, so that the score's averages skip the cell.
    return [name for name in cell.scores if cell.scored_rows_with(name).any()]


def _results_on_scored_answers(
    resampler: Resampler, metrics: Sequence[str], resamples: int
) -> _CellResults:
    """Compute some metrics of each score on a cell's scored answers."""
    cell = resampler.cell
    score_names = _scores_with_results(cell)
    # `measured_rows` selects the scored answers, or none if they are a small and biased sample.
    all_series = resampler.score_series(score_names, cell.measured_rows, metrics, resamples)
    results = {}
    for name, series_of_score in zip(score_names, all_series, strict=True):
        series_by_metric = dict(zip(metrics, series_of_score, strict=True))
        rows = cell.scored_rows_with(name) & cell.measured_rows
        by_metric = _results_of_score(
            series_by_metric, cell.wrong[rows], cell.length[rows], resamples
        )
        for metric, result in by_metric.items():
            results[name, metric] = result
    return results


def _results_of_score(
    series_by_metric: Mapping[str, Floats], wrong: Bools, length: Floats, resamples: int
) -> dict[str, BootstrapSeries]:
    """Turn one score's series into results, by metric, and add `RANDOM_AUPRC` and the drops.

    `wrong` and `length` describe the answers that the series were computed from. A drop is added
    only if both of its terms are among the series.
    """
    n_answers = len(wrong)
    results = {}
    for metric in _METRICS_WITHOUT_BIN_COUNT:
        if metric in series_by_metric:
            results[metric] = BootstrapSeries(series_by_metric[metric], n_answers)

    # The random score's AUPRC needs no interval, so its resamples are NaN.
    random_series = np.append(random_auprc(wrong, length), np.full(resamples, np.nan))
    results[RANDOM_AUPRC] = BootstrapSeries(random_series, n_answers)

    for metric in RAW_METRICS:
        controlled = series_by_metric.get(f"{metric}_lc")
        if controlled is None:
            continue
        # A usable bin needs right and wrong answers for AUROC. For AUPRC it needs only wrong ones,
        # and for AURC it need only be large enough.
        answers_per_bin, is_usable = bin_sizes(wrong, length, metric)
        n_in_bins = int(answers_per_bin[is_usable].sum())
        results[f"{metric}_lc"] = BootstrapSeries(controlled, n_answers, n_in_bins)
        raw_in_bins = series_by_metric.get(f"{metric}_in_bins")
        if raw_in_bins is not None:
            drop = raw_in_bins - controlled
            results[f"{metric}_drop"] = BootstrapSeries(drop, n_answers, n_in_bins)
    return results


def _results_with_failed_answers(
    resampler: Resampler, scored_results: _CellResults, resamples: int
) -> _CellResults:
    """Compute a cell's `acc_all`, and the `AUROC_ALL` of each score.

    A failed answer counts as wrong, unless a built-in task graded it anyway and found it right.
    Undecided answers are skipped. The results are NaN if over 1% of the answers are undecided, or
    if any answer awaits a judge or a label.

    `scored_results` are the cell's results on the scored answers alone.
    """
    cell = resampler.cell
    score_names = _scores_with_results(cell)
    if not cell.is_nearly_fully_graded:
        keys = [(ANSWERS, "acc_all"), *((name, AUROC_ALL) for name in score_names)]
        return dict.fromkeys(keys, _undefined_result(resamples))

    is_decided = ~cell.undecided
    results = {(ANSWERS, "acc_all"): _accuracy(resampler, is_decided, resamples)}
    if cell.scored[is_decided].all():  # No answer failed, so `AUROC_ALL` is the ordinary AUROC.
        aurocs = {name: scored_results[name, "auroc"] for name in score_names}
    else:
        aurocs = _aurocs_with_failed_answers(resampler, score_names, resamples)
    for name, auroc in aurocs.items():
        results[name, AUROC_ALL] = auroc
    return results


def _aurocs_with_failed_answers(
    resampler: Resampler, score_names: list[str], resamples: int
) -> dict[str, BootstrapSeries]:
    """Compute the `AUROC_ALL` of each score. It is NaN unless the failed answers have the score.

    The cell must be nearly fully graded, so that its answers are scored, failed or undecided.
    """
    cell = resampler.cell
    has_score = {name: ~np.isnan(cell.scores[name]) for name in score_names}
    # An answer that failed because the model's logits were not finite never has a score other than
    # length. Such an answer is skipped, and does not make the AUROC NaN.
    must_have_score = cell.failed & (cell.status != "non_finite")
    defined_names = [name for name in score_names if has_score[name][must_have_score].all()]

    aurocs = dict.fromkeys(score_names, _undefined_result(resamples))
    if not defined_names:
        return aurocs
    rows = cell.scored | cell.failed
    all_series = resampler.score_series(defined_names, rows, ["auroc"], resamples)
    for name, (auroc_series,) in zip(defined_names, all_series, strict=True):
        n_answers = int((has_score[name] & ~cell.undecided).sum())
        aurocs[name] = BootstrapSeries(auroc_series, n_answers)
    return aurocs


def _undefined_result(resamples: int) -> BootstrapSeries:
    return BootstrapSeries(np.full(1 + resamples, np.nan), n=0)
