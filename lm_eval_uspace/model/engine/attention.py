"""A replacement for transformers' `sdpa` attention, made for decoding one token at a time.

`sdpa` is torch's scaled dot-product attention. `ModelRunner.forward` switches our replacement on
with `lean_attention`. It differs from the original in three ways:

- It can read a cache that is kept in *pages*, which hold a few tokens each (pages.py).
- Where several query heads share a key head, it does not copy the cache for each of them.
- In a decoding step, the CPU does not wait for the GPU just to see whether a mask is needed.

A call that we do not handle, such as one with dropout, is passed on to transformers' function.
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

# Arguments that change the attention scores in ways that we do not implement.
UNSUPPORTED_OPTIONS = (
    "position_bias",  # A bias that is added to the scores.
    "softcap",  # A smooth limit on the size of the scores.
    "s_aux",  # Attention sinks: an extra logit in each head's softmax.
)


@contextmanager
def lean_attention() -> Iterator[None]:
    """Within a `with` block, make every `sdpa` model use our attention and mask functions."""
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
        # The registry stores overrides separately from its defaults. `del` removes only the
        # override, and `registry["sdpa"]` then returns transformers' default again.
        del registry["sdpa"]
        if registry["sdpa"] is not original:  # The original was itself an override.
            registry["sdpa"] = original


def _make_mask(original: Callable[..., Tensor | None], *args: Any, **options: Any) -> Tensor | None:
    """Call transformers' mask function, but force it to build a mask when decoding on a GPU.

    transformers normally returns None instead of a mask that would hide nothing. To detect that
    case, it reads the padding mask back from the GPU, which makes the CPU wait.
    """
    padding = options.get("attention_mask")
    # `q_length` is the number of new tokens, which is 1 in a decoding step.
    if options.get("q_length") == 1 and padding is not None and not padding.is_cpu:
        options["allow_is_causal_skip"] = False  # Do not return None instead of a mask.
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
        key: [rows, key heads, all tokens, head size], like `value`. If the layer's cache is kept
            in pages, `key` is [pages, key heads, page size, head size] instead, and has an
            attribute `page_index`. That object knows which pages belong to each row, and computes
            the attention over them.

    Returns:
        The output, [rows, new tokens, query heads, head size], and None for the attention weights.
    """
    rows, query_heads, new_tokens, head_size = query.shape
    scale = options.get("scaling")
    page_index = getattr(key, "page_index", None)
    if not _can_handle(query, attention_mask, options):
        # transformers' function cannot read pages. self_test.py tries the paged cache before a run
        # uses it, and catches the error below.
        if page_index:
            raise NotImplementedError(
                "the paged cache does not support this model's attention, which uses an option "
                "such as a position bias, a cap on the logits or attention sinks"
            )
        return original(module, query, key, value, attention_mask, **options)
    if new_tokens > 1:  # A prompt. `_can_handle` accepts prompts only on a CPU.
        # `enable_gqa` (grouped-query attention) lets several query heads read one key head.
        output = sdpa(query, key, value, attention_mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None

    # There is only one new token. Treat the query heads that share a key head as several tokens of
    # a single head, so that each key head is read only once. The query's shape becomes
    # [rows, key heads, query heads per key head, head size].
    key_heads = key.shape[1]
    query = query.reshape(rows, key_heads, -1, head_size)
    if page_index:
        scale = head_size**-0.5 if scale is None else scale  # The same default as in `sdpa`.
        output = page_index.attend(query, key, value, attention_mask, scale)
    else:
        output = sdpa(query, key, value, attention_mask, scale=scale)
    return output.reshape(rows, 1, query_heads, -1), None


def _can_handle(query: Tensor, mask: Tensor | None, options: dict[str, Any]) -> bool:
    """Return whether `_attend` supports these arguments. If not, transformers' function is used."""
    if options.get("dropout"):
        return False
    if any(options.get(name) is not None for name in UNSUPPORTED_OPTIONS):
        return False
    is_single_token = query.shape[2] == 1
    is_prompt_on_gpu = not is_single_token and not query.is_cpu
    if is_prompt_on_gpu:
        # `_attend` would use `enable_gqa`. With a mask on a GPU, that picks torch's slowest kernel.
        return False
    if mask is None:
        # Without a mask, several tokens need causal masking, which `_attend` does not apply.
        return is_single_token
    # `_attend` regroups the query heads, so they must share one mask. Pages need a boolean mask.
    is_same_for_all_heads = mask.shape[1] == 1
    return mask.dtype == torch.bool and is_same_for_all_heads
