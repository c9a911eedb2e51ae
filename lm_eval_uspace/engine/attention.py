"""Attention on a CPU that neither copies the cache for each query head nor reads its padding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Below this width, a call for each row costs more than the padding that it skips.
ROW_BY_ROW_FROM = 256


@contextmanager
def lean_attention() -> Iterator[None]:
    """Stands in for transformers' `sdpa`, and hands back to it whatever is out of the ordinary."""
    usual = ALL_ATTENTION_FUNCTIONS["sdpa"]
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_attend, usual)
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is not usual:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = usual


def _attend(
    usual: Callable[..., tuple[Tensor, None]],
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    rows, heads, length, size = query.shape
    mask, scale = attention_mask, options.get("scaling")
    plain_mask = length == 1 if mask is None else mask.dtype == torch.bool and mask.shape[1] == 1
    extras = any(options.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if query.device.type != "cpu" or not plain_mask or extras or options.get("dropout"):
        return usual(module, query, key, value, attention_mask, **options)
    if length > 1:
        output = sdpa(query, key, value, mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None
    # The query heads that share a key head become its rows, so its cache is read once.
    query = query.reshape(rows, key.shape[1], -1, size)
    if mask is None or key.shape[2] < ROW_BY_ROW_FROM:
        return sdpa(query, key, value, mask, scale=scale).reshape(rows, 1, heads, -1), None
    mask = mask.expand(rows, -1, -1, -1)
    outputs = []
    for row, first in enumerate(mask[:, 0, 0].byte().argmax(-1).tolist()):
        one = slice(row, row + 1)
        seen = key[one, :, first:], value[one, :, first:], mask[one, :, :, first:]
        outputs.append(sdpa(query[one], *seen, scale=scale))
    return torch.cat(outputs).reshape(rows, 1, heads, -1), None
