"""The scores that need only the trace. Higher always means more likely wrong."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.scores.cone import cone_norm
from lm_eval_uspace.traces.trace import Floats, Trace

DEEPCONF_WINDOW = 2048


def _mean(values: Floats) -> float:
    return float(values.mean(dtype=np.float64))


def length(trace: Trace) -> float:
    return float(len(trace.token_ids))


def msp(trace: Trace) -> float:
    """Minus the probability of the first generated token."""
    return -math.exp(trace.logprob[0])


def max_entropy(trace: Trace) -> float:
    return float(trace.entropy[trace.chosen].max())


def mean_nll(trace: Trace) -> float:
    return -_mean(trace.logprob[trace.chosen])


def predictive_entropy(trace: Trace) -> float:
    return _mean(trace.entropy[trace.chosen])


def self_certainty(trace: Trace) -> float:
    """Minus the mean KL divergence of the uniform distribution from p_t."""
    return _mean(trace.mean_logprob[trace.chosen]) + math.log(trace.vocab_size)


def deepconf(trace: Trace) -> float:
    return _mean(trace.top_logprob[trace.chosen])


def a_cone(trace: Trace) -> float:
    return float(cone_norm(trace.coordinates[trace.readout]))


def think_entropy(trace: Trace) -> float:
    """The mean entropy up to and including the read-out token."""
    end = trace.readout + 1
    return _mean(trace.entropy[:end][trace.chosen[:end]])


def ulens(trace: Trace) -> float:
    return a_cone(trace) * think_entropy(trace)


def _window_means(trace: Trace) -> NDArray[np.float64]:
    """Per-token DeepConf over every window, at stride 1. A shorter trace is one window."""
    values = trace.top_logprob[trace.chosen]
    width = min(DEEPCONF_WINDOW, len(values))
    sums = np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])
    return (sums[width:] - sums[:-width]) / width


def deepconf_tail(trace: Trace) -> float:
    return float(_window_means(trace)[-1])


def deepconf_lowest(trace: Trace) -> float:
    """The least confident window. Confidence is minus this score, so it is the largest."""
    return float(_window_means(trace).max())


def deepconf_bottom10(trace: Trace) -> float:
    means = np.sort(_window_means(trace))
    return float(means[-max(1, len(means) // 10) :].mean())


_PAPER = (
    length, msp, max_entropy, mean_nll, predictive_entropy, self_certainty, deepconf, a_cone, ulens,
)  # fmt: skip
_FURTHER = (think_entropy, deepconf_tail, deepconf_lowest, deepconf_bottom10)

SCORES: dict[str, Callable[[Trace], float]] = {f.__name__: f for f in (*_PAPER, *_FURTHER)}
PAPER_SCORES = tuple(f.__name__ for f in _PAPER)
"""The nine of lm-eval's table."""


def score(trace: Trace) -> dict[str, float]:
    """Every score that needs no further forward pass.

    Args:
        trace: From a run's `traces()`, or a reply's `trace`.

    Returns:
        The scores by name. All but `length` are NaN without usable signals.
    """
    if trace.finish == "non_finite" or len(trace.token_ids) == 0:
        return dict.fromkeys(SCORES, math.nan) | {"length": length(trace)}
    return {name: function(trace) for name, function in SCORES.items()}
