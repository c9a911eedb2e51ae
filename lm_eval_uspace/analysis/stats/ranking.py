"""The metrics of one group of items under many resamples at once.

A resample only changes how often each item counts. So the items are sorted once by each score, and
every metric is a sum over the wrong items, of the counts below each and up to it.
"""

from collections.abc import Callable, Collection
from functools import lru_cache
from math import isqrt

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

# Counts that are worked on at once: few enough for a processor's cache.
_BLOCK = 250_000
_FEWEST_COLUMNS = 32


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
        step = max(_FEWEST_COLUMNS, _BLOCK // len(wrong))
        together = max(1, _BLOCK // (len(wrong) * min(step, counts.shape[1])))
        for start in range(0, counts.shape[1], step):
            here = slice(start, start + step)
            part = np.ascontiguousarray(counts[:, here])
            for first in range(0, len(scores), together):
                some = slice(first, first + together)
                sums[:, some, here] = order.sums(some, part, size[here], errors[here], metrics)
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

    def sums(
        self, some: slice, counts: Ints, size: Ints, errors: Ints, metrics: Collection[str]
    ) -> Floats:
        """[3, k, R] Over the wrong answers: twice the mid-rank, the precision, and H[rank - 1]."""
        starts, ends = self.starts[some], self.ends[some]
        own, has_ties = counts.take(self.wrongs[some], axis=0), (ends - starts > 1).any()
        sums_before = _running(counts, self.items[some])
        below = sums_before(starts)
        up_to = sums_before(ends) if has_ties else below + own
        weights, sums = own.astype(np.float64), np.zeros((3, len(starts), counts.shape[1]))
        if "auroc" in metrics:
            sums[0] = np.einsum("kwr,kwr->kr", weights, (below + up_to).astype(np.float64))
        if "auprc" in metrics:
            errors_before = _running(counts, self.wrongs[some])(self.wrong_before[some])
            precision = (errors.astype(counts.dtype) - errors_before).astype(np.float64)
            precision /= np.maximum(size.astype(counts.dtype) - below, 1)
            sums[1] = np.einsum("kwr,kwr->kr", weights, precision)
        if "aurc" in metrics or "prr" in metrics:
            summed = _tables(int(size.max()).bit_length())[1]
            in_run = summed.take(up_to.astype(np.intp), mode="clip")
            in_run -= summed.take(below.astype(np.intp), mode="clip")
            # Among tied answers each place is as likely, so it gets the mean over them.
            if has_ties:
                in_run *= weights / np.maximum(up_to - below, 1)
            sums[2] = in_run.sum(1)
        return sums


def _running(counts: Ints, order: Ints) -> Callable[[Ints], Ints]:
    """From places [k, m] to [k, m, R]: the sum of the counts before each, in its row of `order`.

    NumPy's own running sum goes one column at a time. So the rows are cut into blocks, and all
    blocks take their next step in one addition.
    """
    (rows, size), side = order.shape, isqrt(order.shape[1]) + 1
    shifted = np.zeros((rows, side * side), order.dtype)
    shifted[:, 1 : size + 1] = order
    steps = counts.take(shifted.reshape(rows, side, side).transpose(2, 0, 1), axis=0)
    steps[0, :, 0] = 0
    for step in range(1, side):
        steps[step] += steps[step - 1]
    before = np.zeros((side, rows, counts.shape[1]), counts.dtype)
    for block in range(1, side):
        np.add(before[block - 1], steps[-1, :, block - 1], out=before[block])
    steps += np.ascontiguousarray(before.swapaxes(0, 1))
    flat, row = steps.reshape(-1, counts.shape[1]), np.arange(rows)[:, None]
    return lambda places: flat.take((places % side * rows + row) * side + places // side, axis=0)


@lru_cache(maxsize=8)
def _tables(bits: int) -> tuple[Floats, Floats]:
    """For t below 2**bits: H[t] = 1 + 1/2 + ... + 1/t, and H[0] + ... + H[t - 1]."""
    harmonic = np.concatenate([[0.0], np.cumsum(1 / np.arange(1, 2**bits))])
    return harmonic, np.arange(2**bits) * (harmonic - 1)
