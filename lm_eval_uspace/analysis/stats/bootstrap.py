"""Compute metrics on a sample and on its bootstrap resamples.

Unlike in the rest of the project, an *item* here is one graded answer, so several items can belong
to the same question.

A resample is stored as counts: how often each item was drawn. The sample itself is the resample in
which every count is 1, so both go through the same code. This module draws the counts, and applies
the length control. The metrics' formulas are in `ranking.py` and `balanced.py`. Measuring every
resample of thousands of questions is too slow, so `linearised.py` approximates such resamples.

`measure` gives the sample's values, `resample` those of the resamples, and `metric_series` both
in one array, from which `intervals.py` and the report make intervals.

The *raw* metrics use no length control. They are `auroc`, `auprc`, `aurc` (the area under the
risk-coverage curve) and `prr` (the prediction-rejection ratio). All of them except `prr` have
variants, which are named with a suffix:

- `_lc`, as in `auroc_lc`: the metric within each length bin, averaged over the usable bins. A bin
  is *usable* if it is large enough, and has the right and wrong answers that the metric needs.
- `_bal`, only in `auroc_bal`: AUROC under the balanced length control.
- `_in_bins`, as in `auroc_in_bins`: the raw metric, on only the items in usable bins.

Array shapes are written with n items, k scores, M metrics and R resamples.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED_AUROC,
    IN_BINS_METRICS,
    METRICS_WITHOUT_LENGTH,
    Bools,
    Floats,
    Ints,
    Observations,
)
from lm_eval_uspace.analysis.stats.balanced import balanced_lead
from lm_eval_uspace.analysis.stats.bins import (
    ResampledBin,
    mean_over_bins,
    resampled_bins,
    usable_bins,
)
from lm_eval_uspace.analysis.stats.linearised import LinearisedSample, is_large_sample
from lm_eval_uspace.analysis.stats.ranking import ranking_metrics, ratio
from lm_eval_uspace.utils.grouping import group_by

# How many indices are drawn in one call of the random generator. Changing this number can change
# the resamples that a seed gives, and with them every confidence interval.
_INDICES_PER_CALL = 100_000
# About how many counts are evaluated in one batch of resamples. This bounds the memory in use.
_COUNTS_PER_BATCH = 2_000_000
# All cells of a task use the same resamples, so their [questions, resamples] matrix of counts is
# cached. To bound the memory, we keep the latest 16 small matrices and the latest 3 large ones.
# These are the most counts that each may have. An even larger matrix is not cached.
_MAX_SMALL_MATRIX = 8_000_000  # 16 MB as int16.
_MAX_LARGE_MATRIX = 50_000_000  # 100 MB as int16.


def measure(data: Observations, metrics: Sequence[str]) -> Floats:
    """Compute each metric of each score on the sample itself, as [k, M]. NaN means undefined."""
    every_item_once = np.ones((len(data.wrong), 1), np.int16)
    return _evaluate(data, metrics, [every_item_once], approximate=False)[..., 0]


def resample(data: Observations, metrics: Sequence[str], resamples: int, seed: int) -> Floats:
    """Compute each metric of each score on bootstrap resamples, as [k, M, R].

    The length bins are computed anew in each resample. In a large sample, the resamples' metrics
    are approximated.

    The draws depend only on the seed and the items' questions. For a paired bootstrap of two
    samples, list the same items in the same order and pass the same seed.
    """
    batches = item_count_batches(len(data.wrong), data.questions, resamples, seed)
    return _evaluate(data, metrics, batches, approximate=True)


def metric_series(data: Observations, metrics: Sequence[str], resamples: int, seed: int) -> Floats:
    """Compute each metric's value, followed by its resamples, as [k, M, 1 + R].

    The resamples are corrected for bias. AUPRC, AURC and PRR depend on the number of distinct
    items, and a resample has fewer of these than the sample. Under length control, this raises
    AUPRC by up to several percentage points. An average over many cells could then lie outside its
    own confidence interval. The resampled values are therefore shifted so that their mean equals
    the sample's value. The AUROCs have no such bias, and are not shifted.
    """
    values = measure(data, metrics)[..., None]  # [k, M, 1]
    resampled = resample(data, metrics, resamples, seed)  # [k, M, R]

    n_defined = np.isfinite(resampled).sum(axis=-1, keepdims=True)
    resampled_mean = ratio(np.nansum(resampled, axis=-1, keepdims=True), n_defined)
    bias = resampled_mean - values
    is_auroc = [metric.startswith("auroc") for metric in metrics]
    bias[:, is_auroc] = 0

    # The shift must not take a metric out of its range. Only PRR can be negative.
    lower_limits = np.array([-np.inf if metric == "prr" else 0 for metric in metrics])
    corrected = np.clip(resampled - bias, lower_limits[:, None], 1)
    return np.concatenate([values, corrected], axis=-1)


def mean_series(values: Floats, resamples: int, seed: int, questions: Ints | None = None) -> Floats:
    """Compute each row's mean in the sample, and then in each resample that `resample` would draw.

    Args:
        values: [rows, n] A value for each item. The means ignore NaN.
        resamples: The number of resamples, R.
        seed: The seed of the draws.
        questions: [n] Each item's question, numbered from 0. None if no question is repeated.

    Returns:
        [rows, 1 + R] The means.
    """
    zero_filled = np.nan_to_num(values)
    is_present = (~np.isnan(values)).astype(np.float64)
    sample_means = ratio(zero_filled.sum(axis=1), is_present.sum(axis=1))

    columns = [sample_means[:, None]]
    for counts in item_count_batches(values.shape[1], questions, resamples, seed):
        weights = counts.astype(np.float64)
        columns.append(ratio(zero_filled @ weights, is_present @ weights))
    return np.concatenate(columns, axis=1)


def item_count_batches(
    n_items: int, questions: Ints | None, resamples: int, seed: int
) -> Iterator[Ints]:
    """Yield how often each item is drawn, in batches of shape [n, some resamples].

    This is a cluster bootstrap: it draws questions, and every item gets the count of its question.
    `questions` [n] numbers each item's question from 0, and is None if no question is repeated.
    """
    n_questions = n_items if questions is None else int(questions.max()) + 1
    batches: Iterable[Ints]
    if n_questions * resamples <= _MAX_SMALL_MATRIX:
        batches = _cached_small_matrix(n_questions, resamples, seed)
    elif n_questions * resamples <= _MAX_LARGE_MATRIX:
        batches = _cached_large_matrix(n_questions, resamples, seed)
    else:
        batches = _draw_count_batches(n_questions, resamples, seed)

    for question_counts in batches:
        if questions is None:
            yield question_counts
        elif n_questions == 1:
            # All items share one question, so every resample would equal the sample and the
            # confidence interval would have no width. With counts of 0 each resample is empty, so
            # its metrics are NaN and there is no interval.
            yield np.zeros_like(question_counts[questions])
        else:
            yield question_counts[questions]


def _draw_count_batches(n_questions: int, resamples: int, seed: int) -> Iterator[Ints]:
    """Draw the resamples, and yield their counts in batches of [n_questions, some resamples]."""
    rng = np.random.default_rng(seed)
    resamples_per_call = max(1, _INDICES_PER_CALL // n_questions)
    pending: list[Ints] = []
    for n_done in range(0, resamples, resamples_per_call):
        n_new = min(resamples_per_call, resamples - n_done)
        indices = rng.integers(n_questions, size=(n_new, n_questions))
        # Add i * n_questions to the indices in resample i. No two resamples then share an index, so
        # a single `bincount` counts each resample separately.
        indices += np.arange(n_new)[:, None] * n_questions
        counts = np.bincount(indices.ravel(), minlength=indices.size)
        pending.append(counts.astype(np.int16).reshape(indices.shape))

        is_batch_full = len(pending) * resamples_per_call * n_questions >= _COUNTS_PER_BATCH
        is_last_call = n_done + n_new == resamples
        if is_batch_full or is_last_call:
            yield np.ascontiguousarray(np.concatenate(pending).T)
            pending = []


@lru_cache(maxsize=16)
def _cached_small_matrix(n_questions: int, resamples: int, seed: int) -> list[Ints]:
    return list(_draw_count_batches(n_questions, resamples, seed))


@lru_cache(maxsize=3)
def _cached_large_matrix(n_questions: int, resamples: int, seed: int) -> list[Ints]:
    return list(_draw_count_batches(n_questions, resamples, seed))


def _evaluate(
    data: Observations, metrics: Sequence[str], batches: Iterable[Ints], *, approximate: bool
) -> Floats:
    """Compute the metrics [k, M, R] of each score, on the items that have that score.

    Args:
        data: The sample.
        metrics: The metrics to compute.
        batches: How often each item is drawn, in batches of [n, some resamples].
        approximate: Whether the resamples of a large sample may be approximated.
    """
    n_scores = len(data.scores)
    items_by_length = np.argsort(data.length, kind="stable")
    is_missing = np.isnan(data.scores)  # [k, n]

    # Each row of `data.scores` is one score. If several rows are identical, only the first is
    # measured, to save time. Its result is copied to the others at the end.
    identical_groups = group_by(range(n_scores), lambda row: data.scores[row].tobytes()).values()
    distinct_rows = [group[0] for group in identical_groups]

    # Scores that cover the same items have the same bins, and are measured together.
    score_groups = []
    for rows in group_by(distinct_rows, lambda row: is_missing[row].tobytes()).values():
        has_score = ~is_missing[rows[0], items_by_length]  # [n], in order of length.
        items = items_by_length[has_score]
        if len(items) > 0:
            evaluator = _choose_evaluator(data, rows, items, metrics, approximate=approximate)
            score_groups.append((rows, items, evaluator))

    batch_values = []
    for counts in batches:
        values = np.full((n_scores, len(metrics), counts.shape[1]), np.nan)
        for rows, items, evaluator in score_groups:
            results = evaluator(counts[items])
            values[rows] = np.stack([results[metric] for metric in metrics], axis=1)
        for measured_row, *duplicate_rows in identical_groups:
            values[duplicate_rows] = values[measured_row]
        batch_values.append(values)
    return np.concatenate(batch_values, axis=-1)


def _choose_evaluator(
    data: Observations, rows: list[int], items: Ints, metrics: Sequence[str], *, approximate: bool
) -> Callable[[Ints], dict[str, Floats]]:
    """Return a function from the counts of `items` to the metrics of the scores in `rows`.

    The items must be sorted by length, and have all those scores.
    """
    wrong = data.wrong[items]
    length = data.length[items]
    scores = data.scores[rows][:, items]
    # `data.questions` is None if no question is repeated. An item's index then names its question.
    questions = items if data.questions is None else data.questions[items]
    if approximate and is_large_sample(wrong, questions):
        return LinearisedSample(wrong, length, scores, questions, metrics).evaluate
    return partial(_evaluate_sorted_items, wrong, length, scores, metrics=metrics)


def _evaluate_sorted_items(
    wrong: Bools, length: Floats, scores: Floats, counts: Ints, metrics: Sequence[str]
) -> dict[str, Floats]:
    """Compute each metric as [k, R], for items that are sorted by length and have every score."""
    results: dict[str, Floats] = {}

    # An `_in_bins` metric starts from its raw metric's values, so that raw metric is needed too.
    raw_metrics = {
        metric.removesuffix("_in_bins")
        for metric in metrics
        if metric in METRICS_WITHOUT_LENGTH or metric in IN_BINS_METRICS
    }
    if raw_metrics:
        results.update(ranking_metrics(wrong, scores, counts, raw_metrics))
    # The raw metrics need no length bins.
    if all(metric in METRICS_WITHOUT_LENGTH for metric in metrics):
        return results

    # A bin is `(items, bin_counts)`. `items` are the items that fall into the bin in at least one
    # resample. `bin_counts` [items, R] says how many copies of each item the bin has per resample.
    bins = list(resampled_bins(length, counts))
    sizes = np.array([bin_counts.sum(axis=0) for _, bin_counts in bins])  # [bins, R]

    controlled_metrics = [name.removesuffix("_lc") for name in metrics if name.endswith("_lc")]
    if controlled_metrics:
        results_by_bin = [
            ranking_metrics(wrong[items], scores[:, items], bin_counts, controlled_metrics)
            for items, bin_counts in bins
        ]
        for metric in controlled_metrics:
            bin_values = [bin_results[metric] for bin_results in results_by_bin]
            results[f"{metric}_lc"] = mean_over_bins(bin_values, sizes)

    if BALANCED_AUROC in metrics:
        # A bin's *lead* is its balanced AUROC, rescaled to run from -1 to 1: 2 * AUROC - 1.
        leads = [
            balanced_lead(wrong[items], length[items], scores[:, items], bin_counts)
            for items, bin_counts in bins
        ]
        results[BALANCED_AUROC] = 0.5 + mean_over_bins(leads, sizes) / 2

    # The rest computes the `_in_bins` metrics. `n_wrong` is [bins, R].
    n_wrong = np.array([bin_counts[wrong[items]].sum(axis=0) for items, bin_counts in bins])
    for metric in metrics:
        if metric not in IN_BINS_METRICS:
            continue
        raw_metric = metric.removesuffix("_in_bins")
        is_usable = usable_bins(sizes, n_wrong, raw_metric)  # [bins, R]
        # In most resamples every bin is usable, so the metric equals the raw metric. It is computed
        # again only for the resamples that have items in an unusable bin.
        values = results[raw_metric].copy()
        loses_items = np.asarray(((sizes > 0) & ~is_usable).any(axis=0))  # [R]
        if loses_items.any():
            kept_counts = _counts_in_usable_bins(len(wrong), bins, is_usable, loses_items)
            recomputed = ranking_metrics(wrong, scores, kept_counts, [raw_metric])
            values[:, loses_items] = recomputed[raw_metric]
        results[metric] = values
    return results


def _counts_in_usable_bins(
    n_items: int, bins: Sequence[ResampledBin], is_usable: Bools, is_selected: Bools
) -> Ints:
    """Return the counts [n, selected resamples], with 0 for the items in bins that are not usable.

    `is_usable` is [bins, R], and `is_selected` [R] chooses the resamples.
    """
    kept_counts = np.zeros((n_items, is_selected.sum()), bins[0].counts.dtype)
    for (items, bin_counts), is_bin_usable in zip(bins, is_usable, strict=True):
        # A bin's edges differ between resamples, so the `items` of neighbouring bins can overlap.
        # Their counts must therefore be added, and not assigned.
        kept_counts[items] += (bin_counts * is_bin_usable)[:, is_selected]
    return kept_counts
