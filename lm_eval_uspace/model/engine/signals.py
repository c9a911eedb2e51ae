"""From logits to the next token and its four signals. Nothing of vocabulary size is kept."""

import torch
from torch import Tensor

from lm_eval_uspace.store.settings import Sampling

DEEPCONF_TOP = 20
NUCLEUS_GUESS = 256
GROUP = 64
CPU_BLOCK_VALUES = 1 << 19


def token_signals(logits: Tensor, tokens: Tensor) -> Tensor:
    """[n, 4]: the token's log-probability, entropy, mean log-probability, mean of the top 20."""
    parts = []
    for rows in _row_blocks(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        parts.append(_signals(logprobs, largest(logprobs, DEEPCONF_TOP)[0], tokens[rows]))
    return torch.cat(parts)


def choose(
    logits: Tensor, uniforms: Tensor, sampling: Sampling, dictated: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverting its CDF at the row's own uniform, and its signals.

    A row takes its `dictated` token instead, unless that is -1. Only on a CPU does any branch
    depend on a value, so that a GPU is never waited for.
    """
    wanted = sampling.top_k or (NUCLEUS_GUESS if sampling.top_p < 1 else 0)
    tokens, parts = [], []
    for rows in _row_blocks(logits):
        logprobs = logits[rows].log_softmax(-1, dtype=torch.float32)
        top, ids = largest(logprobs, max(DEEPCONF_TOP, wanted))
        picked = _pick(logprobs, top, ids, uniforms[rows, None], sampling)
        tokens.append(
            picked if dictated is None else picked.where(dictated[rows] < 0, dictated[rows])
        )
        parts.append(_signals(logprobs, top, tokens[-1]))
    return torch.cat(tokens), torch.cat(parts)


def largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `topk`, which on a CPU is slow on long rows.

    The k largest values lie within the k groups that have the largest maxima.
    """
    rows, size = values.shape
    whole = size // GROUP * GROUP
    if values.device.type != "cpu" or size < 4 * k * GROUP:
        top, ids = values.topk(min(k, size))
        return top, ids
    groups = values[:, :whole].unflatten(1, (-1, GROUP)).amax(-1).topk(k, sorted=False).indices
    ids = (groups[..., None] * GROUP + torch.arange(GROUP)).flatten(1)
    ids = torch.cat([ids, torch.arange(whole, size).expand(rows, -1)], 1)
    top, places = values.gather(1, ids).topk(k)
    return top, ids.gather(1, places)


def _row_blocks(logits: Tensor) -> list[slice]:
    """On a CPU, few enough rows that every pass after the first finds them in its cache."""
    rows, size = logits.shape
    step = max(1, CPU_BLOCK_VALUES // size) if logits.device.type == "cpu" else rows
    return [slice(start, start + step) for start in range(0, rows, step)]


def _signals(logprobs: Tensor, top: Tensor, tokens: Tensor) -> Tensor:
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    top, mean = top[:, :DEEPCONF_TOP], logprobs.mean(-1)
    if not mean.is_cpu or mean.isneginf().any():
        return torch.stack([chosen, *_without_masked(logprobs, top)], 1)
    entropy = -logprobs.exp().mul_(logprobs).sum(-1)
    return torch.stack([chosen, entropy, mean, top.mean(-1)], 1)


def _without_masked(logprobs: Tensor, top: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A token whose logit is minus infinity is no part of the vocabulary at that step."""
    masked = logprobs.isneginf()
    kept, size = logprobs.masked_fill(masked, 0), (~masked).sum(-1)
    # self_certainty adds log V, and this turns that into the logarithm of the size that is left.
    mean = kept.sum(-1) / size + (size / logprobs.shape[1]).log()
    top_mean = top.masked_fill(top.isneginf(), 0).sum(-1) / size.clamp(max=top.shape[1])
    return -(logprobs.exp() * kept).sum(-1), mean, top_mean


def _pick(logprobs: Tensor, top: Tensor, ids: Tensor, u: Tensor, sampling: Sampling) -> Tensor:
    """Temperature, then top-k, then top-p: the order of transformers and of vLLM."""
    temperature, top_p = sampling.temperature, sampling.top_p
    if not temperature:
        # Ties are common in half precision. Like argmax, take the lowest id.
        return ids.masked_fill(top < top[:, :1], logprobs.shape[1]).amin(-1)
    if sampling.top_k:
        probs = (top[:, : sampling.top_k] / temperature).softmax(-1)
        return _from_nucleus(probs, ids, u, top_p)
    every = (logprobs / temperature).softmax(-1)
    if top_p >= 1:
        return _invert_cdf(every, u)[:, 0]
    if not every.is_cpu:
        probs, ids = every.sort(descending=True)
        return _from_nucleus(probs, ids, u, top_p)
    probs = every.gather(1, ids)
    tokens = _from_nucleus(probs, ids, u, top_p)
    wide = probs.sum(-1) < top_p
    if wide.any():
        probs, ids = every[wide].sort(descending=True)
        tokens[wide] = _from_nucleus(probs, ids, u[wide], top_p)
    return tokens


def _from_nucleus(probs: Tensor, ids: Tensor, u: Tensor, top_p: float) -> Tensor:
    """`probs` fall from left to right. The token that crosses `top_p` is kept."""
    if top_p < 1:
        probs = probs * (probs.cumsum(-1) - probs < top_p)
    return ids.gather(1, _invert_cdf(probs, u))[:, 0]


def _invert_cdf(weights: Tensor, u: Tensor) -> Tensor:
    cdf = weights.cumsum(-1)
    # Searching for a point in (0, total] never lands on a token of weight 0.
    places = torch.searchsorted(cdf, (1 - u) * cdf[:, -1:])
    return places.clamp_(max=weights.shape[1] - 1)
