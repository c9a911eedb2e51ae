"""The length bins, for many resamples at once."""

import numpy as np

from lm_eval_uspace.stats.arrays import Bools, Floats, Ints

BINS = 10
MIN_BIN = 20
_INNER_QUANTILES = np.linspace(0, 1, BINS + 1)[1:-1]


def length_bins(length: Floats, present: Bools) -> Ints:
    """[R, n] Each item's bin within its row, or `BINS` for one that is not present.

    A bin holds lower <= length < upper and the last includes its upper edge, so an item's bin
    is the number of inner edges that it reaches.
    """
    edges = _inner_edges(length, present)
    bins = np.zeros(length.shape, np.int8)
    for edge in edges.T:
        bins += length >= edge[:, None]
    bins[~present] = BINS
    return bins


def _inner_edges(length: Floats, present: Bools) -> Floats:
    """[R, 9] `np.quantile` of each row's present items, which differ in number between rows.

    The arithmetic is NumPy's to the last bit, since rounding decides the bin of an item that
    lies on an edge.
    """
    ordered = np.sort(np.where(present, length, length.max()), axis=1)
    last = np.maximum(present.sum(axis=1, keepdims=True) - 1, 0)
    position = last * _INNER_QUANTILES
    index = position.astype(np.intp)
    below = np.take_along_axis(ordered, index, axis=1)
    above = np.take_along_axis(ordered, np.minimum(index + 1, last), axis=1)
    part, gap = position - index, above - below
    return np.where(part < 0.5, below + gap * part, above - gap * (1 - part))
