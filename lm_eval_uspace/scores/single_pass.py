"""The scores that need only the trace. Higher always means more likely wrong."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.grading.outcome import unfit
from lm_eval_uspace.scores.cone import cone_norm
from lm_eval_uspace.scores.origin import Scores
from lm_eval_uspace.store.trace import Floats, Signal, Trace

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


def top_entropy(trace: Trace) -> float:
    """It stands in for the entropies where only a server's top 20 are known."""
    assert trace.top_entropy is not None
    return _mean(trace.top_entropy)


_PAPER = (
    length, msp, max_entropy, mean_nll, predictive_entropy, self_certainty, deepconf, a_cone, ulens,
)  # fmt: skip
_FURTHER = (think_entropy, deepconf_tail, deepconf_lowest, deepconf_bottom10, top_entropy)

SCORES: dict[str, Callable[[Trace], float]] = {f.__name__: f for f in (*_PAPER, *_FURTHER)}
PAPER_SCORES = tuple(f.__name__ for f in _PAPER)
"""The nine of lm-eval's table."""
NEEDS: dict[str, tuple[Signal, ...]] = {
    "length": (),
    "msp": ("first_logprob",),
    "mean_nll": ("logprob",),
    "top_entropy": ("top_logprob",),
    **{name: ("top_logprob",) for name in SCORES if name.startswith("deepconf")},
    **dict.fromkeys(
        ("max_entropy", "predictive_entropy", "self_certainty", "think_entropy"), ("distribution",)
    ),
    "a_cone": ("coordinates",),
    "ulens": ("coordinates", "distribution"),
}


def absent_scores(trace: Trace) -> dict[str, str]:
    """Those that the trace's source cannot give, each with the reason."""
    lacking = ((name, signal) for name in SCORES for signal in NEEDS[name] if signal in trace.lacks)
    return {name: trace.lacks[signal] for name, signal in lacking}


def absence_sentences(absent: Mapping[str, str]) -> list[str]:
    """One for each reason."""
    return [
        f"There is no {', '.join(name for name in absent if absent[name] == reason)}: {reason}."
        for reason in dict.fromkeys(absent.values())
    ]


def score(trace: Trace) -> Scores:
    """Every score that needs no further forward pass.

    Args:
        trace: From a run's `traces()`, or a reply's `trace`.

    Returns:
        The scores by name. All but `length` are NaN without usable signals. A score that
        the trace's source cannot give, such as `ulens` under `lens=off`, is not among them.
    """
    absent = absent_scores(trace)
    names = [name for name in SCORES if name not in absent]
    if trace.top_entropy is None and "top_entropy" in names:
        names.remove("top_entropy")
    if trace.finish == "non_finite" or len(trace.token_ids) == 0:
        scores = Scores(dict.fromkeys(names, math.nan), length=length(trace))
    else:
        scores = Scores({name: SCORES[name](trace) for name in names})
    scores.is_finished = not unfit(trace)
    return scores
