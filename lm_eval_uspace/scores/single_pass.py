"""The single-pass scores, which are computed from a trace alone. Higher means more likely wrong.

The decorator `single_pass` registers each function as a score under the function's name. Its
arguments are the score's title, who proposed it, the signals that it needs, and whether lm-eval's
table shows it. The first paragraph of each docstring is printed in the report as the definition.

A trace's signals are arrays with a value for each generated token t, at which the model's
distribution over the vocabulary is p_t:

- `logprob`: the log-probability of the token that was generated. NLL is minus this.
- `entropy`: the entropy of p_t.
- `mean_logprob`: the mean of log p_t over the vocabulary.
- `top_logprob`: the mean of the 20 largest values of log p_t.
- `coordinates`: the hidden state's four coordinates along the basis.

`trace.chosen` is a mask of the tokens that the model chose itself, which leaves out forced ones.
`trace.readout` is the index of the read-out token.

In `needs`, "distribution" stands for `entropy` and `mean_logprob`, which take the whole of p_t.
"first_logprob" is the first token's `logprob` alone, and "answer_start" means that it is known
where the answer begins.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.scores.registry import OURS, PAPER, single_pass
from lm_eval_uspace.store.trace import Trace, cone_norm

# Who proposed a score, as the report says it.
PAPER_BASELINE = f"A baseline of {PAPER}"
DEEPCONF_PAPER = "Fu et al. 2025"

DEEPCONF_WINDOW = 2048
"""The number of consecutive tokens over which DeepConf's windowed scores average."""


def _mean(values: NDArray[np.floating]) -> float:
    """Return the mean in float64. `values.mean` takes three times as long on a short answer."""
    return float(np.add.reduce(values, dtype=np.float64) / len(values))


@single_pass("Length", PAPER_BASELINE, needs=(), in_table=True)
def length(trace: Trace) -> float:
    """How long the answer is, its thinking included."""
    # `finish` is "length" if the answer reached its budget. Some servers then send an error and no
    # tokens. If the budget is unknown too, as in a saved file without its requests, so is the
    # length.
    if trace.finish == "length" and not len(trace.token_ids):
        return math.nan
    return float(len(trace.token_ids))


@single_pass("MSP", PAPER_BASELINE, needs=("first_logprob",), in_table=True)
def msp(trace: Trace) -> float:
    """Maximum sequence probability, here minus the probability of the first token."""
    return -math.exp(trace.logprob[0])


@single_pass("Max entropy", PAPER_BASELINE, needs=("distribution",), in_table=True)
def max_entropy(trace: Trace) -> float:
    """The model's entropy at the token where it was least sure."""
    return float(trace.entropy[trace.chosen].max())


@single_pass("Mean NLL", PAPER_BASELINE, needs=("logprob",), in_table=True)
def mean_nll(trace: Trace) -> float:
    """Minus the mean log-probability of the tokens that the model wrote."""
    return -_mean(trace.logprob[trace.chosen])


@single_pass("Predictive entropy", PAPER_BASELINE, needs=("distribution",), in_table=True)
def predictive_entropy(trace: Trace) -> float:
    """The model's entropy, averaged over all tokens."""
    return _mean(trace.entropy[trace.chosen])


@single_pass("Self-Certainty", PAPER_BASELINE, needs=("distribution",), in_table=True)
def self_certainty(trace: Trace) -> float:
    """How far the model's distributions are from an even one, with its sign turned.

    Minus the mean KL divergence of the uniform distribution from p_t.
    """
    # With V tokens in the vocabulary, KL(uniform || p_t) = -log V - mean(log p_t).
    return _mean(trace.mean_logprob[trace.chosen]) + math.log(trace.vocab_size)


@single_pass("DeepConf", DEEPCONF_PAPER, needs=("top_logprob",), in_table=True)
def deepconf(trace: Trace) -> float:
    """The mean log-probability of the 20 likeliest tokens at each step, which is DeepConf's
    confidence with its sign turned."""
    return _mean(trace.top_logprob[trace.chosen])


@single_pass("A-cone", PAPER, needs=("coordinates",), in_table=True)
def a_cone(trace: Trace) -> float:
    """How far the hidden state at the end of the thinking leans towards words of doubt."""
    # With z the coordinates scaled to length 1, `cone_norm` is the norm of softplus(2 z).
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
    thinking = slice(0, trace.readout + 1)
    is_chosen = trace.chosen[thinking]
    return _mean(trace.entropy[thinking][is_chosen])


@single_pass("Sum NLL", "As in LM-Polygraph", needs=("logprob",))
def sum_nll(trace: Trace) -> float:
    """Length times Mean NLL. It is what LM-Polygraph calls MSP, which the paper's MSP is not."""
    return length(trace) * mean_nll(trace)


@single_pass("Answer NLL", OURS, needs=("logprob", "answer_start"))
def answer_nll(trace: Trace) -> float:
    """Mean NLL of the answer alone, without its thinking."""
    # `answer_span` is the slice of tokens after the thinking. It is empty if that never ended.
    is_chosen = trace.chosen[trace.answer_span]
    logprobs = trace.logprob[trace.answer_span][is_chosen]
    return -_mean(logprobs) if len(logprobs) > 0 else math.nan


def _window_means(trace: Trace) -> NDArray[np.float64]:
    """Return the mean of `top_logprob` in each window of tokens, moving by one token at a time.

    A trace that is shorter than a window counts as one window.
    """
    values = trace.top_logprob[trace.chosen]
    if len(values) <= DEEPCONF_WINDOW:
        return np.array([_mean(values)])
    # A window's sum is the difference between the running sums at its two ends.
    sums = np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])
    return (sums[DEEPCONF_WINDOW:] - sums[:-DEEPCONF_WINDOW]) / DEEPCONF_WINDOW


@single_pass("DeepConf tail", DEEPCONF_PAPER, needs=("top_logprob",))
def deepconf_tail(trace: Trace) -> float:
    """DeepConf over the last 2,048 tokens."""
    return float(_window_means(trace)[-1])


@single_pass("DeepConf lowest", DEEPCONF_PAPER, needs=("top_logprob",))
def deepconf_lowest(trace: Trace) -> float:
    """DeepConf over the least confident window of 2,048 tokens.

    Confidence is minus this score, so that window has the largest.
    """
    return float(_window_means(trace).max())


@single_pass("DeepConf bottom 10%", DEEPCONF_PAPER, needs=("top_logprob",))
def deepconf_bottom10(trace: Trace) -> float:
    """DeepConf over the least confident tenth of the windows of 2,048 tokens."""
    # The least confident windows have the highest values.
    rising_means = np.sort(_window_means(trace))
    n_windows = max(1, len(rising_means) // 10)
    return _mean(rising_means[-n_windows:])


@single_pass("Top-20 entropy", OURS, needs=("top_logprob", "top_entropy"), in_table=True)
def top_entropy(trace: Trace) -> float:
    """The mean entropy among the 20 likeliest tokens, for servers that give no more."""
    # This signal is each token's entropy over its top 20, rescaled to sum to 1. `needs` ensures
    # that it is there.
    assert trace.top_entropy is not None
    return _mean(trace.top_entropy)
