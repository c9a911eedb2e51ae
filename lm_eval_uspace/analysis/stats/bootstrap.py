"""Metrics of a sample as it is, and of its resamples. Both go through the same code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED,
    IN_BINS,
    WITHOUT_LENGTH,
    Floats,
    Ints,
    Observations,
)
from lm_eval_uspace.analysis.stats.balanced import balanced_auroc
from lm_eval_uspace.analysis.stats.bins import BINS, MIN_BIN, length_bins, usable_bins
from lm_eval_uspace.analysis.stats.counting import CountedAuroc, times_drawn
from lm_eval_uspace.analysis.stats.ranking import Ranking, codes, ratio

# Resamples are worked in batches of about this many items: enough for threads to run side by side.
_BATCH = 100_000
# The balanced control lays out its pairs anew for each batch, so it takes far larger ones.
_BALANCED_BATCH = 2_000_000
# One more group than there are bins, for the items that lack the score.
_SLOTS = BINS + 1


def measure(data: Observations, metrics: Sequence[str]) -> Floats:
    """[k, metrics] NaN where a metric is undefined."""
    return _evaluate(data, metrics, [np.arange(len(data.wrong))[None]])[..., 0]


def resample(data: Observations, metrics: Sequence[str], resamples: int, seed: int) -> Floats:
    """[k, metrics, resamples] The bins are redone in each resample.

    The draws depend on nothing but the seed and the items' questions. Samples that list the same
    items in the same order are therefore paired by giving them the same seed.
    """
    width, batches = _item_draws(len(data.wrong), data.questions, resamples, seed)
    more = width - len(data.wrong)
    scores = np.pad(data.scores, ((0, 0), (0, more)), constant_values=np.nan)
    padded = Observations(np.pad(data.wrong, (0, more)), np.pad(data.length, (0, more)), scores)
    return _evaluate(padded, metrics, batches)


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
    size = values.shape[1]
    filled, present = np.nan_to_num(values), (~np.isnan(values)).astype(np.float64)
    means = [ratio(filled.sum(1), present.sum(1))[:, None]]
    for draws in _item_draws(size, questions, resamples, seed)[1]:
        counts = times_drawn(draws)[:, :size].T.astype(np.float64)
        means.append(ratio(filled @ counts, present @ counts))
    return np.concatenate(means, axis=1)


def _item_draws(
    size: int, questions: Ints | None, resamples: int, seed: int
) -> tuple[int, Iterator[Ints]]:
    """A width, and batches of [r, width] item indices. A question is drawn with all its items.

    Resamples then differ in size. The shorter ones are filled up with the index `size`, which
    stands for an item that has no score.
    """
    if questions is None:
        return size, _draws(size, resamples, seed)
    sizes, members = np.bincount(questions), np.argsort(questions, kind="stable")
    if len(sizes) == 1:  # Every resample would be the sample, and the interval a point.
        sizes[0] = 0
    starts = np.cumsum(sizes) - sizes
    largest = max(sizes[drawn].sum(1).max() for drawn in _draws(len(sizes), resamples, seed))
    width = max(int(largest), size + 1)

    def items_of(drawn: Ints) -> Ints:
        counts = sizes[drawn].ravel()
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = np.full((len(drawn), width), size)
        is_used = np.arange(width) < sizes[drawn].sum(1, keepdims=True)
        rows[is_used] = members[np.repeat(starts[drawn].ravel(), counts) + within]
        return rows

    return width, map(items_of, _draws(len(sizes), resamples, seed))


def _draws(size: int, resamples: int, seed: int) -> Iterator[Ints]:
    rng, step = np.random.default_rng(seed), max(1, _BATCH // size)
    for done in range(0, resamples, step):
        yield rng.integers(size, size=(min(step, resamples - done), size))


def _evaluate(data: Observations, metrics: Sequence[str], batches: Iterable[Ints]) -> Floats:
    """[k, metrics, R] from batches of [r, n] item indices."""
    ranked = [metric for metric in metrics if metric != BALANCED]
    evaluator, parts, batches = _evaluator(data, ranked), [], iter(batches)
    together = max(1, _BALANCED_BATCH // max(_BATCH, len(data.wrong)))
    while some := list(islice(batches, together)):
        values = np.concatenate(list(map(evaluator, some)), axis=-1)
        if BALANCED in metrics:
            balanced = balanced_auroc(data, np.concatenate(some))
            values = np.insert(values, metrics.index(BALANCED), balanced, axis=1)
        parts.append(values)
    return np.concatenate(parts, axis=-1)


def _evaluator(data: Observations, metrics: Sequence[str]) -> Callable[[Ints], Floats]:
    """From [R, n] item indices to [k, metrics, R]."""
    if not metrics:
        return lambda draws: np.zeros((len(data.scores), 0, len(draws)))
    if list(metrics) != ["auroc"]:
        return _Sorting(data, metrics)
    aurocs = [CountedAuroc(data.wrong, score) for score in data.scores]

    def counting(draws: Ints) -> Floats:
        counts = times_drawn(draws)
        return np.array([[auroc(counts)] for auroc in aurocs])

    return counting


class _Sorting:
    """Ranks the scores once, then turns rows of item indices into metrics."""

    def __init__(self, data: Observations, metrics: Sequence[str]) -> None:
        self.data, self.metrics = data, metrics
        self.span = 2 * len(data.wrong)
        # Sorting is about twice as fast on 32 bits, which hold the keys of 90 million items.
        self.dtype: type[np.signedinteger] = np.int32 if _SLOTS * self.span < 2**31 else np.int64
        self.codes: list[Ints] = [codes(data.wrong, s).astype(self.dtype) for s in data.scores]
        # Scores that cover the same items share their bins.
        self.alike: dict[bytes, list[int]] = {}
        for index, score in enumerate(data.scores):
            if not np.isnan(score).all():
                self.alike.setdefault(np.isnan(score).tobytes(), []).append(index)

    def __call__(self, draws: Ints) -> Floats:
        values = np.full((len(self.codes), len(self.metrics), len(draws)), np.nan)
        rows = np.arange(len(draws), dtype=self.dtype)[:, None]
        for indices in self.alike.values():
            for groups, metrics in self._groupings(draws, indices[0]):
                offsets = (rows * _SLOTS + groups) * self.span
                for index in indices:
                    keys = self.codes[index].take(draws) + offsets
                    keys.sort(axis=1)
                    ranking = Ranking.of(keys.ravel(), self.span, len(draws) * _SLOTS)
                    for metric in metrics:
                        values[index, self.metrics.index(metric)] = _mean(
                            ranking, metric, len(draws)
                        )
        return values

    def _groupings(self, draws: Ints, index: int) -> list[tuple[Ints, list[str]]]:
        """[R, n] Each item's group, with the metrics that share that grouping and so one sort.

        Without control a resample is a single bin. `BINS` is for items that take no part.
        """
        present = (~np.isnan(self.data.scores[index])).take(draws)
        whole = bins = ~present * np.int8(BINS)
        if set(self.metrics) - set(WITHOUT_LENGTH):
            bins = length_bins(self.data.length.take(draws), present)
        if set(self.metrics) & set(IN_BINS):
            slots = bins + np.arange(len(draws))[:, None] * _SLOTS
            size = np.bincount(slots.ravel())
            errors = np.bincount(slots[self.data.wrong.take(draws)], minlength=len(size))
        found: dict[bytes, tuple[Ints, list[str]]] = {}
        for metric in self.metrics:
            groups = whole if metric in WITHOUT_LENGTH else bins
            if metric in IN_BINS:
                usable = usable_bins(size, errors, metric.partition("_")[0])
                groups = ~(present & usable.take(slots)) * np.int8(BINS)
            found.setdefault(groups.tobytes(), (groups, []))[1].append(metric)
        return list(found.values())


def _mean(ranking: Ranking, metric: str, resamples: int) -> Floats:
    """[R] The size-weighted mean over each resample's usable bins."""
    rows, bins = np.divmod(ranking.groups, _SLOTS)
    per_bin = ranking.values(metric.partition("_")[0])
    least = MIN_BIN if metric.endswith("_lc") else 1
    used = (bins < BINS) & (ranking.size >= least) & ~np.isnan(per_bin)
    row, size = rows[used], ranking.size[used]
    total = np.bincount(row, size, resamples)
    return np.where(
        total > 0, np.bincount(row, per_bin[used] * (size / total[row]), resamples), np.nan
    )
