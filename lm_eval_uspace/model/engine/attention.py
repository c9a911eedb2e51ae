"""A replacement for transformers' `sdpa` attention, made for decoding one token at a time.

`sdpa` is torch's scaled dot-product attention. `ModelRunner.forward` switches our replacement on
with `lean_attention`. It differs from the original in three ways:

- It can read a cache that is kept in *pages*, which are blocks of a few tokens each (pages.py).
- Where several query heads share a key head, it does not copy the cache for each of them.
- It never makes the host wait for a GPU to see whether a mask is needed.

Any call that is out of the ordinary goes to transformers' own function.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Arguments that change the attention scores in ways that we do not implement: an added bias, a
# soft cap, and attention sinks.
UNSUPPORTED_OPTIONS = ("position_bias", "softcap", "s_aux")


@contextmanager
def lean_attention() -> Iterator[None]:
    """Use our attention and mask functions in every model that is set to `sdpa`, within `with`."""
    with (
        _wrap_sdpa(ALL_ATTENTION_FUNCTIONS, _attend),
        _wrap_sdpa(ALL_MASK_ATTENTION_FUNCTIONS, _make_mask),
    ):
        yield


@contextmanager
def _wrap_sdpa(registry: MutableMapping[str, Callable], wrapper: Callable) -> Iterator[None]:
    """Replace a registry's `sdpa` entry by `wrapper`, whose first argument is the original."""
    original = registry["sdpa"]
    registry["sdpa"] = partial(wrapper, original)
    try:
        yield
    finally:
        # These registries keep overrides on top of defaults, so deleting uncovers the default.
        del registry["sdpa"]
        if registry["sdpa"] is not original:  # The original was itself an override.
            registry["sdpa"] = original


def _make_mask(original: Callable[..., Tensor | None], *args: Any, **options: Any) -> Tensor | None:
    """Build the attention mask, always doing so for a decoding step on an accelerator.

    transformers would skip a mask that hides nothing. To find that out, it would read the padding
    back from the device, and so wait for it.
    """
    padding = options.get("attention_mask")
    # `q_length` is the number of new tokens, which is 1 in a decoding step.
    if options.get("q_length") == 1 and padding is not None and not padding.is_cpu:
        options["allow_is_causal_skip"] = False
    return original(*args, **options)


def _attend(
    original: Callable[..., tuple[Tensor, None]],
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention, with the signature that transformers expects.

    Args:
        query: [rows, query heads, new tokens, head size].
        key: [rows, key heads, all tokens, head size], like `value`. A paged layer gives its pool
            of pages instead, with the attribute `page_index` that says how to read it.

    Returns:
        The output, [rows, new tokens, query heads, head size], and None for the attention weights.
    """
    rows, query_heads, new_tokens, head_size = query.shape
    scale = options.get("scaling")
    page_index = getattr(key, "page_index", None)
    if not _is_ordinary(query, attention_mask, options):
        if page_index:  # transformers' function cannot read pages. The self-test catches this.
            raise NotImplementedError("its attention has a bias, a cap or sinks")
        return original(module, query, key, value, attention_mask, **options)
    if new_tokens > 1:
        # `enable_gqa` (grouped-query attention) lets several query heads read one key head.
        output = sdpa(query, key, value, attention_mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None

    # With one new token, the query heads that share a key head can pose as that head's tokens:
    # [rows, key heads, query heads of each, head size]. The cache is then read only once.
    key_heads = key.shape[1]
    query = query.reshape(rows, key_heads, -1, head_size)
    if page_index:
        scale = head_size**-0.5 if scale is None else scale
        output = page_index.attend(query, key, value, attention_mask, scale)
    else:
        output = sdpa(query, key, value, attention_mask, scale=scale)
    return output.reshape(rows, 1, query_heads, -1), None


def _is_ordinary(query: Tensor, mask: Tensor | None, options: dict[str, Any]) -> bool:
    """Return whether `_attend` can handle a call itself."""
    if options.get("dropout"):
        return False
    if any(options.get(name) is not None for name in UNSUPPORTED_OPTIONS):
        return False
    is_single_token = query.shape[2] == 1
    # Several new tokens mean that a prompt is being read. On a GPU we leave that to transformers.
    if not is_single_token and not query.is_cpu:
        return False
    if mask is None:
        # Without a mask, several tokens need the causal masking that only the original applies.
        return is_single_token
    is_same_for_all_heads = mask.shape[1] == 1
    return mask.dtype == torch.bool and is_same_for_all_heads
