"""Reduce logits to the next token and its signals, so that nothing of vocabulary size is kept.

The decode loop calls `choose_tokens`, and the replay calls `token_signals`. A token has four
signals, all from the model's distribution before any temperature, top-k or top-p:

1. the token's own log-probability,
2. the entropy,
3. the mean log-probability over the vocabulary,
4. the mean log-probability of the `DEEPCONF_TOP` most likely tokens.

In shapes, V is the size of the vocabulary. This module never branches on the values of a tensor
that is on a GPU, because reading them would make Python wait for the GPU to finish its work.
"""

import torch
from torch import Tensor

from lm_eval_uspace.store.settings import Sampling

# How many of the likeliest tokens the fourth signal averages. The DeepConf score uses that signal.
DEEPCONF_TOP = 20
# Top-p sampling on a CPU first looks at this many of the likeliest tokens. It sorts the whole
# vocabulary only if their probabilities add up to less than top-p.
NUCLEUS_GUESS = 256
# `fast_topk` splits a row into groups of this many values.
GROUP_SIZE = 64
# The number of logits that a CPU processes at a time. It is small enough to fit in the CPU's cache.
CPU_SLICE_VALUES = 2**19
# Means "no forced token" in the `tokens_to_force` argument of `choose_tokens`.
NOT_FORCED = -1


def token_signals(logits: Tensor, tokens: Tensor) -> Tensor:
    """Compute the signals [rows, 4] of given tokens [rows] from their logits [rows, V]."""
    signals = []
    for rows in _row_slices(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        top_logprobs, _top_ids = fast_topk(logprobs, DEEPCONF_TOP)
        signals.append(_signals(logprobs, top_logprobs, tokens[rows]))
    return torch.cat(signals)


def top_candidates(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `DEEPCONF_TOP` largest log-probabilities of each row of logits, and their ids."""
    top_logprobs = []
    top_ids = []
    for rows in _row_slices(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        slice_logprobs, slice_ids = fast_topk(logprobs, DEEPCONF_TOP)
        top_logprobs.append(slice_logprobs)
        top_ids.append(slice_ids)
    return torch.cat(top_logprobs), torch.cat(top_ids)


def choose_tokens(
    logits: Tensor, uniforms: Tensor, sampling: Sampling, tokens_to_force: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, and compute its signals.

    Args:
        logits: [rows, V]
        uniforms: [rows] A random number in [0, 1) for each row. The draws use no other randomness.
        sampling: The temperature, top-k and top-p. A top-k of 0 and a top-p of 1 mean no limit.
        tokens_to_force: [rows] The token that replaces each row's draw, or `NOT_FORCED` to keep the
            draw. None forces no token in any row.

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
    for rows in _row_slices(logits):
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
    # Grouping is worth its overhead only if the k groups cover at most a quarter of the row.
    if values.device.type != "cpu" or size < 4 * k * GROUP_SIZE:
        top_values, top_columns = values.topk(min(k, size))
        return top_values, top_columns
    grouped_size = size - size % GROUP_SIZE
    groups = values[:, :grouped_size].unflatten(1, (-1, GROUP_SIZE))  # [rows, groups, GROUP_SIZE]
    best_groups = groups.amax(-1).topk(k, sorted=False).indices  # [rows, k]
    group_starts = best_groups[..., None] * GROUP_SIZE  # [rows, k, 1]
    columns_in_groups = (group_starts + torch.arange(GROUP_SIZE)).flatten(1)
    # The last few columns do not fill a group, and are always searched.
    ungrouped_columns = torch.arange(grouped_size, size).expand(rows, -1)
    candidates = torch.cat([columns_in_groups, ungrouped_columns], dim=1)
    top_values, top_places = values.gather(1, candidates).topk(k)
    return top_values, candidates.gather(1, top_places)


def _row_slices(logits: Tensor) -> list[slice]:
    """Split the rows into slices that fit in a CPU's cache. A GPU takes all rows as one slice."""
    rows, size = logits.shape
    rows_per_slice = max(1, CPU_SLICE_VALUES // size) if logits.device.type == "cpu" else rows
    return [slice(start, start + rows_per_slice) for start in range(0, rows, rows_per_slice)]


def _signals(logprobs: Tensor, top_logprobs: Tensor, tokens: Tensor) -> Tensor:
    """Compute signals [rows, 4] from log-probabilities [rows, V] and each row's largest ones."""
    token_logprob = logprobs.gather(1, tokens[:, None])[:, 0]
    top_logprobs = top_logprobs[:, :DEEPCONF_TOP]
    mean = logprobs.mean(-1)
    # Some models *mask* tokens by setting their logits to minus infinity, which makes the mean
    # minus infinity too. On a GPU, checking for this would make Python wait, so there we assume
    # that tokens may be masked. The result is still correct if none is.
    may_have_masked_tokens = not mean.is_cpu or mean.isneginf().any()
    if may_have_masked_tokens:
        entropy, mean, top_mean = _statistics_without_masked_tokens(logprobs, top_logprobs)
    else:
        entropy = -logprobs.exp().mul_(logprobs).sum(-1)
        top_mean = top_logprobs.mean(-1)
    return torch.stack([token_logprob, entropy, mean, top_mean], dim=1)


def _statistics_without_masked_tokens(
    logprobs: Tensor, top_logprobs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the entropy and the two mean log-probabilities, for a model that may mask tokens.

    A token whose logit is minus infinity is left out, as if it were not in the vocabulary. The mean
    over the vocabulary also gets a correction for the number of such tokens.
    """
    vocab_size = logprobs.shape[1]
    is_masked = logprobs.isneginf()
    finite_logprobs = logprobs.masked_fill(is_masked, 0)
    unmasked_count = (~is_masked).sum(-1)
    entropy = -(logprobs.exp() * finite_logprobs).sum(-1)
    # The score self_certainty is computed later as `mean + log V`, which is -KL(uniform || model).
    # With only n unmasked tokens, the right formula is `mean + log n`. We add log(n / V) to the
    # mean here, so that the later formula gives that result.
    unmasked_mean = finite_logprobs.sum(-1) / unmasked_count
    mean = unmasked_mean + (unmasked_count / vocab_size).log()
    top_sum = top_logprobs.masked_fill(top_logprobs.isneginf(), 0).sum(-1)
    top_mean = top_sum / unmasked_count.clamp(max=top_logprobs.shape[1])
    return entropy, mean, top_mean


def _sample(
    logprobs: Tensor, top_logprobs: Tensor, top_ids: Tensor, uniforms: Tensor, sampling: Sampling
) -> Tensor:
    """Draw a token for each row. Like transformers, apply temperature, top-k and then top-p.

    Args:
        logprobs: [rows, V]
        top_logprobs: [rows, k] Each row's largest log-probabilities, in falling order.
        top_ids: [rows, k] The tokens that they belong to.
        uniforms: [rows, 1]
    """
    temperature = sampling.temperature
    top_p = sampling.top_p
    if not temperature:
        # Greedy decoding. Ties are common in half precision. transformers uses `argmax`, which
        # picks the lowest tied id, but `top_ids` lists tied tokens in no fixed order. So we take
        # the smallest id among the tokens that tie for the best.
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

    # Sorting is slow on a CPU, so we first draw from the k top tokens, which are already sorted.
    # A row whose k probabilities add up to less than top_p is drawn again from all tokens.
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
    # A uniform can be exactly 0, and searching for 0 would pick column 0 even if its weight is 0.
    # We therefore use `1 - uniforms`, which is never 0.
    columns = torch.searchsorted(cdf, (1 - uniforms) * total)
    # Non-finite logits can make the weights NaN, which could give a column past the last.
    return columns.clamp_(max=weights.shape[1] - 1)
