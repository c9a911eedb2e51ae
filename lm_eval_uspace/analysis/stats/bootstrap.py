"""Metrics of a sample as it is, and of its resamples. Both go through the same code."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED,
    IN_BINS,
    WITHOUT_LENGTH,
    Bools,
    Floats,
    Ints,
    Observations,
)
from lm_eval_uspace.analysis.stats.balanced import balanced_lead
from lm_eval_uspace.analysis.stats.bins import MIN_BIN, resampled_bins, usable_bins
from lm_eval_uspace.analysis.stats.ranking import ranked, ratio
from lm_eval_uspace.utils.grouping import group_by

# Items that are drawn in one call. It decides the draws, so a change would move every interval.
_DRAWN_AT_ONCE = 100_000
# Counts that are held at once, and the most that are kept for the next score, seed and model.
_HELD, _KEPT = 2_000_000, 8_000_000


def measure(data: Observations, metrics: Sequence[str]) -> Floats:
    """[k, metrics] NaN where a metric is undefined."""
    return _evaluate(data, metrics, np.ones((len(data.wrong), 1), np.int16))[..., 0]


def resample(data: Observations, metrics: Sequence[str], resamples: int, seed: int) -> Floats:
    """[k, metrics, resamples] The bins are redone in each resample.

    The draws depend on nothing but the seed and the items' questions. Samples that list the same
    items in the same order are therefore paired by giving them the same seed.
    """
    batches = _item_counts(len(data.wrong), data.questions, resamples, seed)
    return np.concatenate([_evaluate(data, metrics, counts) for counts in batches], axis=-1)


def series(data: Observations, metrics: Sequence[str], resamples: int, seed: int) -> Floats:
    """[k, metrics, 1 + resamples] Each value, then the resamples that its interval comes from.

    AUPRC and AURC depend on how many distinct items a bin has, and a resample has fewer. That
    lifts length-controlled AUPRC by up to several points, enough for an average over many cells
    to lie outside its own interval. So their resamples are moved to centre on the value. AUROC
    has no such bias, and keeps its plain percentiles.
    """
    values, draws = measure(data, metrics)[..., None], resample(data, metrics, resamples, seed)
    defined = np.isfinite(draws).sum(axis=-1, keepdims=True)
    bias = ratio(np.nansum(draws, axis=-1, keepdims=True), defined) - values
    bias[:, [metric.startswith("auroc") for metric in metrics]] = 0
    lowest = np.array([[-np.inf if metric == "prr" else 0] for metric in metrics])
    return np.concatenate([values, np.clip(draws - bias, lowest, 1)], axis=-1)


def mean_series(values: Floats, resamples: int, seed: int, questions: Ints | None = None) -> Floats:
    """[m, 1 + resamples] from [m, n]: each row's mean, then that under the draws of `resample`.

    NaN values take no part.
    """
    filled, present = np.nan_to_num(values), (~np.isnan(values)).astype(np.float64)
    means = [ratio(filled.sum(1), present.sum(1))[:, None]]
    for counts in _item_counts(values.shape[1], questions, resamples, seed):
        weights = counts.astype(np.float64)
        means.append(ratio(filled @ weights, present @ weights))
    return np.concatenate(means, axis=1)


def _item_counts(size: int, questions: Ints | None, resamples: int, seed: int) -> Iterable[Ints]:
    """Batches of [n, r]: how often each item is drawn. A question is drawn with all its items."""
    drawn = size if questions is None else int(questions.max()) + 1
    draw = _kept_counts if drawn * resamples <= _KEPT else _counts
    if questions is None:
        return draw(drawn, resamples, seed)
    # With one question every resample would be the sample, and the interval a point.
    return (counts[questions] * (drawn > 1) for counts in draw(drawn, resamples, seed))


def _counts(size: int, resamples: int, seed: int) -> Iterator[Ints]:
    rng, step = np.random.default_rng(seed), max(1, _DRAWN_AT_ONCE // size)
    held = []
    for done in range(0, resamples, step):
        draws = rng.integers(size, size=(min(step, resamples - done), size))
        draws += np.arange(len(draws))[:, None] * size
        counts = np.bincount(draws.ravel(), minlength=draws.size)
        held.append(counts.astype(np.int16).reshape(draws.shape))
        if len(held) * step * size >= _HELD or done + step >= resamples:
            yield np.ascontiguousarray(np.concatenate(held).T)
            held = []


@lru_cache(maxsize=16)
def _kept_counts(size: int, resamples: int, seed: int) -> list[Ints]:
    return list(_counts(size, resamples, seed))


def _evaluate(data: Observations, metrics: Sequence[str], counts: Ints) -> Floats:
    """[k, metrics, R] from [n, R]."""
    values = np.full((len(data.scores), len(metrics), counts.shape[1]), np.nan)
    by_length, lacking = np.argsort(data.length, kind="stable"), np.isnan(data.scores)
    # Equal scores, as DeepConf's four are on short answers, are measured once.
    equal = group_by(range(len(lacking)), lambda index: data.scores[index].tobytes()).values()
    # Scores that cover the same items share their bins.
    for alike in group_by([own[0] for own in equal], lambda i: lacking[i].tobytes()).values():
        if len(items := by_length[~lacking[alike[0], by_length]]):
            wrong, scores, own = data.wrong[items], data.scores[alike][:, items], counts[items]
            found = _of_items(wrong, data.length[items], scores, own, metrics)
            values[alike] = np.stack([found[metric] for metric in metrics], axis=1)
    for first, *others in equal:
        values[others] = values[first]
    return values


def _of_items(
    wrong: Bools, length: Floats, scores: Floats, counts: Ints, metrics: Sequence[str]
) -> dict[str, Floats]:
    """[k, R] by metric, for items that are sorted by length and have every score."""
    raw = {m.partition("_")[0] for m in metrics if m in (*WITHOUT_LENGTH, *IN_BINS)}
    found = ranked(wrong, scores, counts, raw) if raw else {}
    if set(metrics) <= set(WITHOUT_LENGTH):
        return found
    bins = list(resampled_bins(length, counts))
    sizes = np.array([own.sum(0) for _, own in bins])
    if controlled := [metric.removesuffix("_lc") for metric in metrics if metric.endswith("_lc")]:
        each = [ranked(wrong[items], scores[:, items], own, controlled) for items, own in bins]
        found |= {f"{m}_lc": _over_bins([one[m] for one in each], sizes) for m in controlled}
    if BALANCED in metrics:
        leads = [balanced_lead(wrong[i], length[i], scores[:, i], own) for i, own in bins]
        found[BALANCED] = 0.5 + _over_bins(leads, sizes) / 2
    errors = np.array([own[wrong[items]].sum(0) for items, own in bins])
    for metric in [metric for metric in metrics if metric in IN_BINS]:
        base = metric.partition("_")[0]
        usable = usable_bins(sizes, errors, base)
        found[metric] = found[base].copy()
        # In most resamples every bin is usable, and the figure is the raw one.
        if (differing := ((sizes > 0) & ~usable).any(0)).any():
            kept = np.zeros((len(wrong), differing.sum()), counts.dtype)
            for (items, own), is_usable in zip(bins, usable, strict=True):
                kept[items] += (own * is_usable)[:, differing]
            found[metric][:, differing] = ranked(wrong, scores, kept, [base])[base]
    return found


def _over_bins(values: Sequence[Floats], sizes: Ints) -> Floats:
    """[k, R] The mean by size over the bins that are large enough and have a value."""
    each = np.array(values)
    weights = (sizes * (sizes >= MIN_BIN))[:, None] * ~np.isnan(each)
    return (np.nan_to_num(each) * ratio(weights, weights.sum(0))).sum(0)
