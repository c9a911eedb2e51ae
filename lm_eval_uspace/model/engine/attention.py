"""Attention that reads pages, copies no cache for each query head, and never waits for a GPU."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextmanager
def lean_attention() -> Iterator[None]:
    """Stands in for transformers' `sdpa`, and hands back to it whatever is out of the ordinary."""
    with (
        _wrapping(ALL_ATTENTION_FUNCTIONS, _attend),
        _wrapping(ALL_MASK_ATTENTION_FUNCTIONS, _mask),
    ):
        yield


@contextmanager
def _wrapping(functions: MutableMapping[str, Callable], wrapper: Callable) -> Iterator[None]:
    usual = functions["sdpa"]
    functions["sdpa"] = partial(wrapper, usual)
    try:
        yield
    finally:
        del functions["sdpa"]
        if functions["sdpa"] is not usual:
            functions["sdpa"] = usual


def _mask(usual: Callable[..., Tensor | None], *args: Any, **options: Any) -> Tensor | None:
    """To see whether a step needs a mask, transformers would read it back from the device."""
    padding = options.get("attention_mask")
    if options.get("q_length") == 1 and padding is not None and not padding.is_cpu:
        options["allow_is_causal_skip"] = False
    return usual(*args, **options)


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
    pages = getattr(key, "page_index", None)
    plain_mask = length == 1 if mask is None else mask.dtype == torch.bool and mask.shape[1] == 1
    extras = any(options.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if not plain_mask or extras or options.get("dropout") or (length > 1 and not query.is_cpu):
        if pages:
            raise NotImplementedError("its attention has a bias, a cap or sinks")
        return usual(module, query, key, value, attention_mask, **options)
    if length > 1:
        output = sdpa(query, key, value, mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None
    # The query heads that share a key head become its rows, so its cache is read once.
    query = query.reshape(rows, key.shape[1], -1, size)
    if pages:
        output = pages.attend(query, key, value, mask, size**-0.5 if scale is None else scale)
    else:
        output = sdpa(query, key, value, mask, scale=scale)
    return output.reshape(rows, 1, heads, -1), None
