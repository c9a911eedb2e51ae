"""The metrics of one group of items under many resamples at once.

A resample only changes how often each item counts. So the items are sorted once by each score, and
every metric is a sum over the wrong items, of the counts below each and up to it.
"""

from collections.abc import Collection
from functools import lru_cache
from math import isqrt

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

# Counts that are worked on at once: few enough for a processor's cache.
_BLOCK = 250_000
# NumPy adds up along the first axis one column at a time, which is slow for this many and more.
_MANY_COLUMNS = 32


def ratio(top: Floats | Ints, bottom: Floats | Ints) -> Floats:
    """NaN where `bottom` is 0."""
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


def ranked(
    wrong: Bools, scores: Floats, counts: Ints, metrics: Collection[str]
) -> dict[str, Floats]:
    """[k, R] for each of `auroc`, `auprc`, `aurc` and `prr` that is asked for.

    Args:
        wrong: [n]
        scores: [k, n], without NaN.
        counts: [n, R] How often each item is in each resample.
    """
    size, errors = counts.sum(0, dtype=np.int64), counts[wrong].sum(0, dtype=np.int64)
    sums = np.zeros((3, len(scores), counts.shape[1]))
    if wrong.any():
        counts = counts.astype(np.int16 if size.max() < 2**14 else np.int32, copy=False)
        order = _Order(wrong, scores)
        step = max(_MANY_COLUMNS, _BLOCK // len(wrong))
        together = max(1, _BLOCK // (len(wrong) * min(step, counts.shape[1])))
        for start in range(0, counts.shape[1], step):
            part = np.ascontiguousarray(counts[:, start : start + step])
            for first in range(0, len(scores), together):
                some = slice(first, first + together)
                sums[:, some, start : start + step] = order.sums(some, part, metrics)
    harmonic = _tables(int(size.max()).bit_length())[0]
    twice_ranks, precisions, passed = sums
    # Each wrong answer adds 1/t to the error rate of every prefix of t answers that holds it.
    aurc = np.clip(ratio(errors * harmonic[size] - passed, size), 0, 1)
    # A random order has the error rate as its AURC, and the best one puts every error last.
    best_gain = (size - errors) * (harmonic[size] - harmonic[size - errors])
    found = {
        "auroc": ratio(twice_ranks - errors**2, 2 * errors * (size - errors)),
        "auprc": ratio(precisions, errors),
        "aurc": aurc,
        "prr": ratio(errors - size * aurc, best_gain),
    }
    return {metric: found[metric] for metric in metrics}


class _Order:
    """For each score, the items in rising order, and where the wrong ones stand among them."""

    def __init__(self, wrong: Bools, scores: Floats) -> None:
        self.items = np.argsort(scores, axis=1)
        is_wrong = wrong[self.items]
        self.wrongs = self.items[is_wrong].reshape(len(scores), -1)
        rising = np.take_along_axis(scores, self.items, 1)
        places = np.arange(len(wrong))
        is_first = np.pad(rising[:, 1:] != rising[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        starts = np.maximum.accumulate(np.where(is_first, places, 0), axis=1)
        is_last = np.roll(is_first, -1, axis=1)
        ends = np.minimum.accumulate(np.where(is_last, places + 1, len(wrong))[:, ::-1], 1)[:, ::-1]
        wrong_before = np.take_along_axis(is_wrong.cumsum(1) - is_wrong, starts, 1)
        self.starts, self.ends, self.wrong_before = (
            one[is_wrong].reshape(len(scores), -1) for one in (starts, ends, wrong_before)
        )
        """For each wrong item: the items below its run of ties, up to its end, and wrong below."""

    def sums(self, some: slice, counts: Ints, metrics: Collection[str]) -> Floats:
        """[3, k, R] Over the wrong answers: twice the mid-rank, the precision, and H[rank - 1]."""
        starts, ends = self.starts[some], self.ends[some]
        running, own = _running(counts, self.items[some]), counts[self.wrongs[some]]
        rows = np.arange(len(starts))[:, None]
        below, up_to = running[rows, starts], running[rows, ends]
        weights, sums = own.astype(np.float64), np.zeros((3, len(starts), counts.shape[1]))
        if "auroc" in metrics:
            sums[0] = np.einsum("kwr,kwr->kr", weights, (below + up_to).astype(np.float64))
        if "auprc" in metrics:
            errors = _running(counts, self.wrongs[some])
            flagged_errors = errors[:, -1:] - errors[rows, self.wrong_before[some]]
            precision = flagged_errors.astype(np.float64)
            precision /= np.maximum(running[:, -1:] - below, 1)
            sums[1] = np.einsum("kwr,kwr->kr", weights, precision)
        if "aurc" in metrics or "prr" in metrics:
            summed = _tables(int(running[:, -1].max()).bit_length())[1]
            in_run = summed.take(up_to.astype(np.intp), mode="clip")
            in_run -= summed.take(below.astype(np.intp), mode="clip")
            # Among tied answers each place is as likely, so it gets the mean over them.
            if (ends - starts > 1).any():
                in_run *= weights / np.maximum(up_to - below, 1)
            sums[2] = in_run.sum(1)
        return sums


def _running(counts: Ints, order: Ints) -> Ints:
    """[k, at least n + 1, R] The sum of the first 0, 1, 2, ... of each row of `order` [k, n]."""
    (rows, size), width = order.shape, counts.shape[1]
    side = isqrt(size) + 1
    running = np.zeros((rows, side * side, width), counts.dtype)
    for row, items in zip(running, order, strict=True):
        counts.take(items, axis=0, out=row[1 : size + 1], mode="clip")
    if width < _MANY_COLUMNS:
        return running.cumsum(1, dtype=counts.dtype)
    blocks = running.reshape(rows, side, side, width)
    for place in range(1, side):
        blocks[:, :, place] += blocks[:, :, place - 1]
    blocks[:, 1:] += blocks[:, :-1, -1].cumsum(1, dtype=counts.dtype)[:, :, None]
    return running


@lru_cache(maxsize=8)
def _tables(bits: int) -> tuple[Floats, Floats]:
    """For t below 2**bits: H[t] = 1 + 1/2 + ... + 1/t, and H[0] + ... + H[t - 1]."""
    harmonic = np.concatenate([[0.0], np.cumsum(1 / np.arange(1, 2**bits))])
    return harmonic, np.arange(2**bits) * (harmonic - 1)
