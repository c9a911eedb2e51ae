"""The single-pass scores, which are computed from a trace alone. Higher means more likely wrong.

The decorator `single_pass` registers each function as a score under the function's name. Its
arguments are the score's title, who proposed it, the signals that it needs, and whether lm-eval's
table shows it. The first paragraph of each docstring is printed in the report as the definition.

A trace's signals are arrays with a value for each generated token t, at which the model's
distribution over the vocabulary is p_t:

- `logprob`: the log-probability of the token that was generated. NLL is minus this.
- `entropy`: the entropy of p_t.
- `mean_logprob`: the mean of log p_t over the vocabulary.
- `top_logprob`: the mean of the 20 largest values of log p_t. A *larger* mean shows *less*
  confidence: when one token takes nearly all the probability, the other 19 values are very
  negative. The same holds for `mean_logprob`.
- `top_entropy`: the entropy of the 20 largest probabilities, after rescaling them to sum to 1.
- `coordinates`: the hidden state's four coordinates along the basis.

`trace.chosen` is a mask of the tokens that the model chose itself, which leaves out forced ones.
`trace.readout` is the index of the read-out token.

Besides these signals, the decorator's `needs` argument can list:

- "distribution": `entropy` and `mean_logprob`, which can only be computed from all of p_t.
- "first_logprob": the `logprob` of the first token, even if the other tokens have none.
- "answer_start": the position of the first token after the thinking.

A score's function is called only on traces that have everything in `needs`.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.scores.registry import OURS, USPACE_PAPER, single_pass
from lm_eval_uspace.store.trace import Trace, cone_norm

# Texts that say in the report who proposed a score, as `USPACE_PAPER` and `OURS` also do.
PAPER_BASELINE = f"A baseline of {USPACE_PAPER}"
DEEPCONF_PAPER = "Fu et al. 2025"

DEEPCONF_WINDOW = 2048
"""The number of consecutive tokens over which DeepConf's windowed scores average."""


def _mean(values: NDArray[np.floating]) -> float:
    """Return the mean in float64. On a short array, `values.mean()` takes three times as long."""
    return float(np.add.reduce(values, dtype=np.float64) / len(values))


@single_pass("Length", PAPER_BASELINE, needs=(), in_table=True)
def length(trace: Trace) -> float:
    """The length of everything that the model wrote, including its thinking."""
    # Some servers send an error and no tokens when an answer reaches its budget. If the budget is
    # known, the trace was filled with that many placeholder tokens. Otherwise the trace is empty,
    # and the length is unknown.
    is_truncated = trace.finish == "length"
    if is_truncated and len(trace.token_ids) == 0:
        return math.nan
    return float(len(trace.token_ids))


@single_pass("MSP", PAPER_BASELINE, needs=("first_logprob",), in_table=True)
def msp(trace: Trace) -> float:
    """The probability of the first generated token, negated. The name is short for maximum sequence
    probability."""
    # Despite its name, the paper's MSP uses only the first token. For the whole sequence's
    # probability, see `sum_nll`.
    return -math.exp(trace.logprob[0])


@single_pass("Max entropy", PAPER_BASELINE, needs=("distribution",), in_table=True)
def max_entropy(trace: Trace) -> float:
    """The highest entropy of the model's next-token distribution at any generated token."""
    return float(trace.entropy[trace.chosen].max())


@single_pass("Mean NLL", PAPER_BASELINE, needs=("logprob",), in_table=True)
def mean_nll(trace: Trace) -> float:
    """The negative log-likelihood (NLL) of the generated tokens, averaged over those tokens."""
    return -_mean(trace.logprob[trace.chosen])


@single_pass("Predictive entropy", PAPER_BASELINE, needs=("distribution",), in_table=True)
def predictive_entropy(trace: Trace) -> float:
    """The entropy of the model's next-token distribution, averaged over the generated tokens."""
    return _mean(trace.entropy[trace.chosen])


@single_pass("Self-Certainty", PAPER_BASELINE, needs=("distribution",), in_table=True)
def self_certainty(trace: Trace) -> float:
    """How close the model's next-token distributions are to uniform, on average. This is the
    published Self-Certainty, negated.

    Minus the mean KL divergence of the uniform distribution from p_t.
    """
    # The published score is the mean of KL(uniform || p_t). With V tokens in the vocabulary,
    # -KL(uniform || p_t) = mean(log p_t) + log V.
    return _mean(trace.mean_logprob[trace.chosen]) + math.log(trace.vocab_size)


@single_pass("DeepConf", DEEPCONF_PAPER, needs=("top_logprob",), in_table=True)
def deepconf(trace: Trace) -> float:
    """The mean log-probability of the 20 likeliest candidates for a token, averaged over the
    generated tokens. This is DeepConf's confidence, negated."""
    return _mean(trace.top_logprob[trace.chosen])


@single_pass("A-cone", USPACE_PAPER, needs=("coordinates",), in_table=True)
def a_cone(trace: Trace) -> float:
    """How strongly the hidden state points towards words of doubt. It is read at the end of the
    thinking, or of the answer if there is no thinking."""
    # `cone_norm` scales the coordinates to a unit vector z, and returns ||softplus(2 z)||.
    return float(cone_norm(trace.coordinates[trace.readout]))


@single_pass("U-Lens", USPACE_PAPER, needs=("coordinates", "distribution"), in_table=True)
def ulens(trace: Trace) -> float:
    """A-cone multiplied by Thinking entropy. It combines the doubt in the hidden state with the
    model's uncertainty about its tokens."""
    return a_cone(trace) * think_entropy(trace)


@single_pass("Thinking entropy", OURS, needs=("distribution",))
def think_entropy(trace: Trace) -> float:
    """The entropy of the model's next-token distribution, averaged over the thinking, or over the
    answer if there is no thinking.

    The read-out token is included.
    """
    thinking = slice(0, trace.readout + 1)
    is_chosen = trace.chosen[thinking]
    return _mean(trace.entropy[thinking][is_chosen])


@single_pass("Sum NLL", "As in LM-Polygraph", needs=("logprob",))
def sum_nll(trace: Trace) -> float:
    """Mean NLL multiplied by the length. LM-Polygraph calls this score MSP, but it differs from the
    MSP here."""
    # This is the sum of the tokens' NLL, in which a forced token counts as an average one.
    return length(trace) * mean_nll(trace)


@single_pass("Answer NLL", OURS, needs=("logprob", "answer_start"))
def answer_nll(trace: Trace) -> float:
    """Mean NLL over the tokens of the final answer, leaving out the thinking."""
    # `answer_span` is the slice of tokens after the thinking. It is empty if the model never
    # finished thinking.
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
    running_sums = np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])
    window_sums = running_sums[DEEPCONF_WINDOW:] - running_sums[:-DEEPCONF_WINDOW]
    return window_sums / DEEPCONF_WINDOW


@single_pass("DeepConf tail", DEEPCONF_PAPER, needs=("top_logprob",))
def deepconf_tail(trace: Trace) -> float:
    """The DeepConf score of the last 2,048 tokens."""
    return float(_window_means(trace)[-1])


@single_pass("DeepConf lowest", DEEPCONF_PAPER, needs=("top_logprob",))
def deepconf_lowest(trace: Trace) -> float:
    """The DeepConf score of the 2,048 consecutive tokens in which the model was least confident.

    The least confident window is the one with the largest DeepConf score.
    """
    return float(_window_means(trace).max())


@single_pass("DeepConf bottom 10%", DEEPCONF_PAPER, needs=("top_logprob",))
def deepconf_bottom10(trace: Trace) -> float:
    """The DeepConf score of each window of 2,048 tokens, averaged over the 10% of windows in which
    the model was least confident."""
    sorted_means = np.sort(_window_means(trace))
    n_windows = max(1, len(sorted_means) // 10)
    return _mean(sorted_means[-n_windows:])  # The least confident windows have the largest means.


# This score does not read "top_logprob". `needs` lists it so that the user is told why the score is
# missing: if a server sends no top 20, the trace stores the reason under "top_logprob" only.
@single_pass("Top-20 entropy", OURS, needs=("top_logprob", "top_entropy"), in_table=True)
def top_entropy(trace: Trace) -> float:
    """The entropy of the 20 likeliest candidates for a token, averaged over the generated tokens.
    It is for servers, which do not give the whole distribution."""
    assert trace.top_entropy is not None  # `needs` guarantees this.
    # `trace.chosen` is not needed: only a server gives this signal, and we force no tokens there.
    return _mean(trace.top_entropy)
