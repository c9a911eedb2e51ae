"""A loaded model as the engine sees it: token ids go in, and logits and hidden states come out.

Every forward pass goes through a `ModelRunner`, both in generation and in teacher-forced passes.
The runner hides the differences between the architectures' `forward` arguments, captures the
read-out block's output, applies any steering, and estimates how much memory a row needs.

In shapes, V is the size of the vocabulary and d is the width of the hidden state.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel

from lm_eval_uspace.model.architecture import (
    base_model,
    block_output,
    find_architecture,
    input_device,
    logit_settings,
)
from lm_eval_uspace.model.engine import cache as caches
from lm_eval_uspace.model.engine.attention import lean_attention
from lm_eval_uspace.model.engine.packing import PackedWeights
from lm_eval_uspace.model.engine.pages import PAGE_TOKENS
from lm_eval_uspace.model.engine.steering import Steering
from lm_eval_uspace.model.kernels import no_cudnn_attention
from lm_eval_uspace.model.memory import send_to_device
from lm_eval_uspace.model.options import ModelOptions, RowLimit

# Long sequences are fed to the model in chunks of at most this many tokens, to save memory. With a
# vocabulary of 128,000, the float32 logits of one chunk take 131 MB.
CHUNK_TOKENS = 256
# A float32 logit takes 4 bytes. Sampling and computing the signals make three more copies of it.
BYTES_PER_LOGIT = 16
# The names that different architectures give to the cache argument of `forward`.
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# Some models apply a *soft cap* c to their logits: c * tanh(logits / c). This barely changes small
# logits. To detect a cap, `_logit_function` therefore tests the head on inputs as large as this.
_TEST_INPUT_MAGNITUDE = 64
DecodingMode = Literal["batched", "alone", "uncached"]
"""How a model is decoded: many rows at once, one row with its cache, or one row with no cache."""


class ForwardOutput(NamedTuple):
    """The results of a forward pass, for the last `keep` positions of each row."""

    logits: Tensor
    """[rows, positions, V]"""
    states: Tensor
    """[rows, positions, d] The read-out block's output, in float32."""
    cache: Cache
    """The cache that was passed in, or else the one that the model made."""


def _bytes_as_ids(text: str) -> list[int]:
    """Encode a text for a model that has no tokenizer, such as one with random weights."""
    return list(text.encode())


class ModelRunner:
    """Runs a loaded model, and records whether batching and caching work for it.

    Args:
        model: The transformers model, on its devices.
        options: The user's options, which may name the read-out block and the model's parts.
        row_limit: The user's limit on the batch size. The runner only stores it for its callers.
        encode_prompt: Turns a question into the token ids of its prompt. The self-tests
            (self_test.py) use it when they try batching and caching on this model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        options: ModelOptions,
        row_limit: RowLimit,
        encode_prompt: Callable[[str], list[int]] = _bytes_as_ids,
    ) -> None:
        self.model = model
        self.rows = row_limit
        self.encode_prompt = encode_prompt
        self.architecture = find_architecture(model, options)
        self.block = self.architecture.readout_block(options.block)
        """The index of the read-out block."""
        self.basis = torch.eye(self.architecture.width, 4)
        """[d, 4] The four directions of doubt. It is a dummy until the recorder sets a basis."""
        self.steering: Steering | None = None

        # The self-tests set the next three attributes. None means "not yet tested".
        self.mode: DecodingMode | None = None
        self.supports_paging: bool | None = None
        """Whether the model's cache can be stored in fixed-size *pages*, which avoids padding."""
        self.can_batch_forced_passes: bool | None = None
        """Whether the engine batches teacher-forced passes, and runs them with the cache."""

        self.soft_cap = _find_soft_cap(model)
        self.packed_weights = PackedWeights(model)
        """The linear layers' weights in a layout that multiplies faster on a CPU."""
        self.device = input_device(model)
        """The device that takes the token ids. Later blocks may be on others."""
        self.forward_parameters = inspect.signature(base_model(model).forward).parameters
        cache_names = [name for name in CACHE_ARGUMENTS if name in self.forward_parameters]
        self.cache_name = cache_names[0] if cache_names else None
        """The name of the model's cache argument, if it has one that we know."""

    def new_cache(self) -> Cache:
        """Return an empty cache with the right type of layer for each block."""
        return DynamicCache(config=self.model.config)

    def forward(
        self,
        ids: Tensor,
        *,
        keep: int,
        cache: Cache = None,
        use_cache: bool = True,
        generated: Tensor | bool = False,
        **inputs: Tensor,
    ) -> ForwardOutput:
        """Run the model once.

        Args:
            ids: [rows, positions] The tokens to feed, on any device.
            keep: Logits and states are returned for the last `keep` positions only.
            cache: The cache of the earlier tokens, which is extended in place. With None, the model
                makes its own cache if `use_cache` is set.
            use_cache: Whether the model should cache these tokens.
            generated: Marks the tokens that come after the prompt, since only those are steered.
                It is a mask [rows, positions], or True for all tokens, or False for none.
            inputs: Further inputs, such as `attention_mask`. An input is dropped if the model's
                `forward` has no parameter of that name.
        """
        arguments: dict[str, object] = {}
        for name, tensor in inputs.items():
            if name in self.forward_parameters:
                arguments[name] = send_to_device(tensor, self.device)
        if "logits_to_keep" in self.forward_parameters:
            arguments["logits_to_keep"] = keep
        if self.cache_name:
            arguments[self.cache_name] = cache
            arguments["use_cache"] = use_cache
        states = []  # The hook appends the read-out block's output to this list.

        def steer_and_save(_block: nn.Module, _inputs: object, output: Any) -> object:
            if self.steering and generated is not False:
                output = self.steering.apply(output, generated)
            # Copy the slice, since a view would keep the states of all positions in memory.
            states.append(block_output(output)[:, -keep:].to(torch.float32, copy=True))
            return output

        readout_block = self.architecture.blocks[self.block]
        with (
            # `prepend` runs this hook first, so the block's other hooks see the steered output.
            readout_block.register_forward_hook(steer_and_save, prepend=True),
            self.architecture.head.register_forward_hook(self._upcast_before_cap),
            lean_attention(),  # Our version of `sdpa` attention, which can read a paged cache.
            no_cudnn_attention(),  # cuDNN repeats a slow set-up for each new sequence length.
        ):
            output = self.model(input_ids=send_to_device(ids, self.device), **arguments)
        if cache is None:
            # A model returns its own cache under the name of the argument that takes it.
            cache = output.get(self.cache_name)
        logits = output.logits[:, -keep:]  # A model without `logits_to_keep` returns all positions.
        return ForwardOutput(logits, states[-1], cache)

    def extend(
        self,
        cache: Cache,
        ids: Tensor,
        start: int,
        *,
        keep: int,
        prompt_lengths: Sequence[int] = (),
    ) -> tuple[Tensor, Tensor]:
        """Feed more tokens to unpadded rows, and return the last `keep` logits and states.

        Args:
            cache: A cache that holds the first `start` tokens of each row.
            ids: [rows, positions] The tokens from position `start` on.
            prompt_lengths: The length of each row's prompt, for steering. Leave it empty if all the
                tokens belong to the prompts.
        """
        n_rows, count = ids.shape
        output = self.forward(
            ids,
            keep=keep,
            cache=cache,
            generated=generated_positions(prompt_lengths, start, count),
            position_ids=torch.arange(start, start + count).repeat(n_rows, 1),
            attention_mask=torch.ones(n_rows, start + count, dtype=torch.long),
        )
        return output.logits, output.states

    def coordinates(self, states: Tensor) -> Tensor:
        """Project hidden states [..., d] on the basis, which gives [..., 4]."""
        self.basis = self.basis.to(states.device)  # Reassigned, so later calls need no copy.
        return states @ self.basis

    def logits(self, head_inputs: Tensor) -> Tensor:
        """Turn the output head's inputs [n, d] into logits [n, V], just as the model would."""
        batch_of_one = head_inputs[None].to(self.device)  # [1, n, d]
        return self._logit_function(batch_of_one)[0]

    def row_bytes(self, tokens: int, paged: bool = False) -> dict[torch.device, float]:
        """Estimate the bytes that one row takes on each device, for its logits and padded cache.

        Args:
            tokens: The length of the longest row, to which this one is padded.
            paged: Whether the cache of the full-attention layers is stored in pages. Those layers
                are then left out here, because `page_bytes` counts them.
        """
        total: dict[torch.device, float] = defaultdict(float)
        total[self.device] += BYTES_PER_LOGIT * self.architecture.vocab_size
        for (device, token_limit), token_bytes in self.cache_sizes.items():
            is_full_attention = token_limit == math.inf
            is_in_pages = paged and is_full_attention
            if not is_in_pages:
                # A padded cache reserves room for up to `HEADROOM` further tokens.
                total[device] += token_bytes * min(token_limit, tokens + caches.HEADROOM)
        return total

    def page_bytes(self, tokens: int) -> dict[torch.device, float]:
        """Estimate the bytes on each device for the pages of one row with this many tokens."""
        total: dict[torch.device, float] = {}
        for (device, token_limit), token_bytes in self.cache_sizes.items():
            if token_limit == math.inf:  # Only full-attention layers are paged.
                # Add one page, since a row's last page is allocated even if it is almost empty.
                total[device] = token_bytes * (tokens + PAGE_TOKENS)
        return total

    @cached_property
    @torch.inference_mode()
    def cache_sizes(self) -> dict[tuple[torch.device, float], int]:
        """The bytes that a token takes in the cache, measured on a short dummy input.

        The layers are grouped by the key (device, token limit). The limit is the most tokens that a
        layer caches: infinite for full attention, the window size for sliding attention, and 1 for
        a recurrent layer.
        """
        cache = self.new_cache()
        self.extend(cache, torch.tensor([[1, 2]]), start=0, keep=1)
        return caches.bytes_per_token(cache)

    @cached_property
    def _logit_function(self) -> Callable[[Tensor], Tensor]:
        """The cheapest function that gives the model's own logits from the output head's inputs.

        Many models cap or scale their logits after the head. So two shortcuts are tried on a test
        input: the bare head, and the head with a soft cap. A shortcut is used only if its logits
        equal the model's exactly.
        """
        head = self.architecture.head
        # If the model has no soft cap, 1 is a dummy value, and `capped_head` is rejected below.
        cap = self.soft_cap or 1

        def capped_head(inputs: Tensor) -> Tensor:
            return torch.tanh(head(inputs).float() / cap) * cap

        test_input = torch.linspace(
            -_TEST_INPUT_MAGNITUDE, _TEST_INPUT_MAGNITUDE, self.architecture.width
        )
        test_input = test_input.to(self.device, self.model.dtype)[None, None]  # [1, 1, d]
        expected = self._logits_by_full_pass(test_input).float().cpu()
        for shortcut in (head, capped_head):
            if torch.equal(expected, shortcut(test_input).float().cpu()):
                return shortcut
        return self._logits_by_full_pass

    def _logits_by_full_pass(self, head_inputs: Tensor) -> Tensor:
        """Run the whole model on one arbitrary token, but give its head `head_inputs` instead.

        The model thus applies its own cap or scale. It returns logits for all n positions of
        `head_inputs` [1, n, d], although it was fed only one token.
        """

        def swap_inputs(_head: nn.Module, _inputs: object) -> tuple[Tensor]:
            return (head_inputs,)

        with self.architecture.head.register_forward_pre_hook(swap_inputs):
            output = self.forward(torch.tensor([[1]]), keep=head_inputs.shape[1], use_cache=False)
        return output.logits

    def _upcast_before_cap(self, _head: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
        """Convert the head's output to float32 if the model goes on to apply a soft cap.

        In bfloat16, the cap would round a logit near 30 to a multiple of 1/8.
        """
        return logits.float() if self.soft_cap else logits


def _find_soft_cap(model: PreTrainedModel) -> float | None:
    """Return c if the model squashes its logits to c * tanh(logits / c), as Gemma does."""
    # `logit_settings` returns the config's entries that change the logits. Some are caps, such as
    # `final_logit_softcapping`, and others are not, such as `logit_scale`.
    for name, value in logit_settings(model.config).items():
        if "cap" in name:
            return value
    return None


def generated_positions(prompt_lengths: Sequence[int], start: int, count: int) -> Tensor | bool:
    """Mark the positions in `range(start, start + count)` that come after each row's prompt.

    Returns:
        A mask [rows, count], or False if no position is marked or `prompt_lengths` is empty.
    """
    end = start + count
    if not prompt_lengths or end <= min(prompt_lengths):
        return False
    return torch.arange(start, end) >= torch.tensor(prompt_lengths)[:, None]
