"""Reduce logits to the next token and its signals, so that nothing of vocabulary size is kept.

The decoder calls `choose_tokens`, and the replay calls `token_signals`. A token has four signals,
all from the model's distribution before any temperature, top-k or top-p:

1. the token's own log-probability,
2. the entropy,
3. the mean log-probability over the vocabulary,
4. the mean log-probability of the `DEEPCONF_TOP` most likely tokens.

In shapes, V is the size of the vocabulary. Only on a CPU does any branch here depend on a tensor's
values, so the host never waits for a GPU.
"""

import torch
from torch import Tensor

from lm_eval_uspace.store.settings import Sampling

# The number of most likely tokens that the DeepConf score averages over.
DEEPCONF_TOP = 20
# Top-p sampling on a CPU first looks at this many of the likeliest tokens. It sorts the whole
# vocabulary only if their probabilities add up to less than top-p.
NUCLEUS_GUESS = 256
# `fast_topk` splits a row into groups of this many values.
GROUP_SIZE = 64
# The logits that a CPU works on at a time: few enough to stay in its cache.
CPU_BLOCK_VALUES = 2**19
# Stands for "no forced token" in the `tokens_to_force` argument of `choose_tokens`.
NOT_FORCED = -1


def token_signals(logits: Tensor, tokens: Tensor) -> Tensor:
    """Compute the signals [rows, 4] of given tokens [rows] from their logits [rows, V]."""
    signals = []
    for rows in _row_blocks(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        top_logprobs, _top_ids = fast_topk(logprobs, DEEPCONF_TOP)
        signals.append(_signals(logprobs, top_logprobs, tokens[rows]))
    return torch.cat(signals)


def top_candidates(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `DEEPCONF_TOP` largest log-probabilities of each row of logits, and their ids."""
    top_logprobs = []
    top_ids = []
    for rows in _row_blocks(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        block_logprobs, block_ids = fast_topk(logprobs, DEEPCONF_TOP)
        top_logprobs.append(block_logprobs)
        top_ids.append(block_ids)
    return torch.cat(top_logprobs), torch.cat(top_ids)


def choose_tokens(
    logits: Tensor, uniforms: Tensor, sampling: Sampling, tokens_to_force: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, and compute its signals.

    Args:
        logits: [rows, V]
        uniforms: [rows] A random number in [0, 1) for each row, which alone decides its draw.
        sampling: The temperature, top-k and top-p.
        dictated: [rows] A forced token that a row takes instead, or `NOT_FORCED`.

    Returns:
        The tokens [rows] and their signals [rows, 4].
    """
    # One search for the likeliest tokens serves both the fourth signal and the sampling.
    top_count = DEEPCONF_TOP
    if sampling.top_k:
        top_count = max(top_count, sampling.top_k)
    elif sampling.top_p < 1:
        top_count = max(top_count, NUCLEUS_GUESS)
    tokens = []
    signals = []
    for rows in _row_blocks(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        top_logprobs, top_ids = fast_topk(logprobs, top_count)
        chosen = _sample(logprobs, top_logprobs, top_ids, uniforms[rows, None], sampling)
        if tokens_to_force is not None:
            chosen = torch.where(tokens_to_force[rows] == NOT_FORCED, chosen, tokens_to_force[rows])
        tokens.append(chosen)
        signals.append(_signals(logprobs, top_logprobs, chosen))
    return torch.cat(tokens), torch.cat(signals)


def fast_topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest values of each row in falling order, and their columns, as `topk` does.

    On a CPU, `topk` is slow on long rows. So a row is split into groups, and only the k groups with
    the largest maxima are searched, since the k largest values must lie within them.
    """
    rows, size = values.shape
    # The trick pays only if it rules out at least three quarters of the row.
    if values.device.type != "cpu" or size < 4 * k * GROUP_SIZE:
        top_values, top_columns = values.topk(min(k, size))
        return top_values, top_columns
    grouped_size = size - size % GROUP_SIZE
    group_maxima = values[:, :grouped_size].unflatten(1, (-1, GROUP_SIZE)).amax(-1)
    best_groups = group_maxima.topk(k, sorted=False).indices
    columns_in_groups = (best_groups[..., None] * GROUP_SIZE + torch.arange(GROUP_SIZE)).flatten(1)
    ungrouped_columns = torch.arange(grouped_size, size).expand(rows, -1)
    candidates = torch.cat([columns_in_groups, ungrouped_columns], dim=1)
    top_values, top_places = values.gather(1, candidates).topk(k)
    return top_values, candidates.gather(1, top_places)


def _row_blocks(logits: Tensor) -> list[slice]:
    """Split the rows into blocks that stay in a CPU's cache. A GPU takes all rows as one block."""
    rows, size = logits.shape
    block_rows = max(1, CPU_BLOCK_VALUES // size) if logits.device.type == "cpu" else rows
    return [slice(start, start + block_rows) for start in range(0, rows, block_rows)]


def _signals(logprobs: Tensor, top_logprobs: Tensor, tokens: Tensor) -> Tensor:
    """Compute signals [rows, 4] from log-probabilities [rows, V] and each row's largest ones."""
    token_logprob = logprobs.gather(1, tokens[:, None])[:, 0]
    top_logprobs = top_logprobs[:, :DEEPCONF_TOP]
    mean = logprobs.mean(-1)
    # A mean of minus infinity shows that the model has masked some tokens, which takes the slower
    # path. A GPU always takes that path, since looking at the mean would make the host wait.
    if not mean.is_cpu or mean.isneginf().any():
        entropy, mean, top_mean = _statistics_without_masked_tokens(logprobs, top_logprobs)
    else:
        entropy = -logprobs.exp().mul_(logprobs).sum(-1)
        top_mean = top_logprobs.mean(-1)
    return torch.stack([token_logprob, entropy, mean, top_mean], dim=1)


def _statistics_without_masked_tokens(
    logprobs: Tensor, top_logprobs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the entropy and the two mean log-probabilities, for a model that may mask tokens.

    A token whose logit is minus infinity counts as no part of the vocabulary at that step.
    """
    vocab_size = logprobs.shape[1]
    is_masked = logprobs.isneginf()
    finite_logprobs = logprobs.masked_fill(is_masked, 0)
    unmasked_count = (~is_masked).sum(-1)
    entropy = -(logprobs.exp() * finite_logprobs).sum(-1)
    # The score self_certainty is computed later as `mean + log V`, which is minus the KL divergence
    # of the uniform distribution from the model's. With only n unmasked tokens, that should be
    # `mean + log n`. Adding log(n / V) to the mean here makes up the difference.
    mean = finite_logprobs.sum(-1) / unmasked_count + (unmasked_count / vocab_size).log()
    top_sum = top_logprobs.masked_fill(top_logprobs.isneginf(), 0).sum(-1)
    top_mean = top_sum / unmasked_count.clamp(max=top_logprobs.shape[1])
    return entropy, mean, top_mean


def _sample(
    logprobs: Tensor, top_logprobs: Tensor, top_ids: Tensor, uniforms: Tensor, sampling: Sampling
) -> Tensor:
    """Draw a token for each row. As in transformers and vLLM: temperature, top-k, then top-p.

    Args:
        logprobs: [rows, V]
        top_logprobs: [rows, k] Each row's largest log-probabilities, in falling order.
        top_ids: [rows, k] The tokens that they belong to.
        uniforms: [rows, 1]
    """
    temperature = sampling.temperature
    top_p = sampling.top_p
    if not temperature:
        # Ties are common in half precision. Like argmax, take the lowest id among the best.
        is_below_best = top_logprobs < top_logprobs[:, :1]
        above_any_id = logprobs.shape[1]
        return top_ids.masked_fill(is_below_best, above_any_id).amin(-1)
    if sampling.top_k:
        top_probs = (top_logprobs[:, : sampling.top_k] / temperature).softmax(-1)
        return _sample_nucleus(top_probs, top_ids, uniforms, top_p)
    probs = (logprobs / temperature).softmax(-1)
    if top_p >= 1:
        return _invert_cdf(probs, uniforms)[:, 0]
    if not probs.is_cpu:
        sorted_probs, sorted_ids = probs.sort(descending=True)
        return _sample_nucleus(sorted_probs, sorted_ids, uniforms, top_p)

    # Sorting is slow on a CPU, so it is done only for rows whose top tokens fall short of top_p.
    top_probs = probs.gather(1, top_ids)
    tokens = _sample_nucleus(top_probs, top_ids, uniforms, top_p)
    falls_short = top_probs.sum(-1) < top_p
    if falls_short.any():
        sorted_probs, sorted_ids = probs[falls_short].sort(descending=True)
        tokens[falls_short] = _sample_nucleus(
            sorted_probs, sorted_ids, uniforms[falls_short], top_p
        )
    return tokens


def _sample_nucleus(sorted_probs: Tensor, ids: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    """Draw from the fewest most likely tokens whose probabilities add up to `top_p`.

    `sorted_probs` fall from left to right, and `ids` are their tokens.
    """
    if top_p < 1:
        mass_before = sorted_probs.cumsum(-1) - sorted_probs
        is_in_nucleus = mass_before < top_p
        sorted_probs = sorted_probs * is_in_nucleus
    return ids.gather(1, _invert_cdf(sorted_probs, uniforms))[:, 0]


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a column [rows, 1] in proportion to `weights`, by inverse transform sampling."""
    cdf = weights.cumsum(-1)
    total = cdf[:, -1:]
    # Searching for a point in (0, total] never lands on a token of weight 0.
    columns = torch.searchsorted(cdf, (1 - uniforms) * total)
    # Weights that are NaN could give a column past the last.
    return columns.clamp_(max=weights.shape[1] - 1)
