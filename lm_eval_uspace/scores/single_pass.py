"""The scores that need only the trace. Higher always means more likely wrong."""

import math

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.scores.registry import OURS, PAPER, single_pass
from lm_eval_uspace.store.trace import Trace, cone_norm

BASELINE, DEEPCONF = f"A baseline of {PAPER}", "Fu et al. 2025"
DEEPCONF_WINDOW = 2048


def _mean(values: NDArray[np.floating]) -> float:
    """As `values.mean`, which takes three times as long on a short answer."""
    return float(np.add.reduce(values, dtype=np.float64) / len(values))


@single_pass("Length", BASELINE, needs=(), in_table=True)
def length(trace: Trace) -> float:
    """How long the answer is, its thinking included."""
    return float(len(trace.token_ids))


@single_pass("MSP", BASELINE, needs=("first_logprob",), in_table=True)
def msp(trace: Trace) -> float:
    """Maximum sequence probability, here minus the probability of the first token."""
    return -math.exp(trace.logprob[0])


@single_pass("Max entropy", BASELINE, needs=("distribution",), in_table=True)
def max_entropy(trace: Trace) -> float:
    """The model's entropy at the token where it was least sure."""
    return float(trace.entropy[trace.chosen].max())


@single_pass("Mean NLL", BASELINE, needs=("logprob",), in_table=True)
def mean_nll(trace: Trace) -> float:
    """Minus the mean log-probability of the tokens that the model wrote."""
    return -_mean(trace.logprob[trace.chosen])


@single_pass("Predictive entropy", BASELINE, needs=("distribution",), in_table=True)
def predictive_entropy(trace: Trace) -> float:
    """The model's entropy, averaged over all tokens."""
    return _mean(trace.entropy[trace.chosen])


@single_pass("Self-Certainty", BASELINE, needs=("distribution",), in_table=True)
def self_certainty(trace: Trace) -> float:
    """How far the model's distributions are from an even one, with its sign turned.

    Minus the mean KL divergence of the uniform distribution from p_t.
    """
    return _mean(trace.mean_logprob[trace.chosen]) + math.log(trace.vocab_size)


@single_pass("DeepConf", DEEPCONF, needs=("top_logprob",), in_table=True)
def deepconf(trace: Trace) -> float:
    """The mean log-probability of the 20 likeliest tokens at each step, which is DeepConf's
    confidence with its sign turned."""
    return _mean(trace.top_logprob[trace.chosen])


@single_pass("A-cone", PAPER, needs=("coordinates",), in_table=True)
def a_cone(trace: Trace) -> float:
    """How far the hidden state at the end of the thinking leans towards words of doubt."""
    return float(cone_norm(trace.coordinates[trace.readout]))


@single_pass("U-Lens", PAPER, needs=("coordinates", "distribution"), in_table=True)
def ulens(trace: Trace) -> float:
    """A-cone times the mean entropy of the thinking."""
    return a_cone(trace) * think_entropy(trace)


@single_pass("Thinking entropy", OURS, needs=("distribution",))
def think_entropy(trace: Trace) -> float:
    """The mean entropy up to the end of the thinking, which is U-Lens without its lens.

    The read-out token is included.
    """
    end = trace.readout + 1
    return _mean(trace.entropy[:end][trace.chosen[:end]])


@single_pass("Sum NLL", "As in LM-Polygraph", needs=("logprob",))
def sum_nll(trace: Trace) -> float:
    """Length times Mean NLL. It is what LM-Polygraph calls MSP, which the paper's MSP is not."""
    return length(trace) * mean_nll(trace)


@single_pass("Answer NLL", OURS, needs=("logprob", "answer_start"))
def answer_nll(trace: Trace) -> float:
    """Mean NLL of the answer alone, without its thinking."""
    values = trace.logprob[trace.answer_span][trace.chosen[trace.answer_span]]
    return -_mean(values) if len(values) else math.nan


def _window_means(trace: Trace) -> NDArray[np.float64]:
    """Per-token DeepConf over every window, at stride 1. A shorter trace is one window."""
    values = trace.top_logprob[trace.chosen]
    if len(values) <= DEEPCONF_WINDOW:
        return np.array([_mean(values)])
    sums = np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])
    return (sums[DEEPCONF_WINDOW:] - sums[:-DEEPCONF_WINDOW]) / DEEPCONF_WINDOW


@single_pass("DeepConf tail", DEEPCONF, needs=("top_logprob",))
def deepconf_tail(trace: Trace) -> float:
    """DeepConf over the last 2,048 tokens."""
    return float(_window_means(trace)[-1])


@single_pass("DeepConf lowest", DEEPCONF, needs=("top_logprob",))
def deepconf_lowest(trace: Trace) -> float:
    """DeepConf over the least confident window of 2,048 tokens.

    Confidence is minus this score, so that window has the largest.
    """
    return float(_window_means(trace).max())


@single_pass("DeepConf bottom 10%", DEEPCONF, needs=("top_logprob",))
def deepconf_bottom10(trace: Trace) -> float:
    """DeepConf over the least confident tenth of the windows of 2,048 tokens."""
    means = np.sort(_window_means(trace))
    return _mean(means[-max(1, len(means) // 10) :])


@single_pass("Top-20 entropy", OURS, needs=("top_logprob", "top_entropy"), in_table=True)
def top_entropy(trace: Trace) -> float:
    """The mean entropy among the 20 likeliest tokens, for servers that give no more."""
    assert trace.top_entropy is not None
    return _mean(trace.top_entropy)
