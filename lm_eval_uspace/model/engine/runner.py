"""A loaded model as the engine sees it: tokens in, logits and read-out states out."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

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

# Positions fed, and logits held, at one time. With 128,000 words, 256 logits are 131 MB.
CHUNK_TOKENS = 256
# A row's logits, and the three float32 copies that sampling and the signals make.
BYTES_PER_LOGIT = 16
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
Mode = Literal["batched", "alone", "uncached"]


def _bytes_as_ids(text: str) -> list[int]:
    """Encode a text for a model that has no tokenizer, such as one with random weights."""
    return list(text.encode())


class ModelRunner:
    """Loaded weights, with all that the engine has found out about running them."""

    def __init__(
        self,
        model: PreTrainedModel,
        options: ModelOptions,
        rows: RowLimit,
        encode_prompt: Callable[[str], list[int]] = _bytes_as_ids,
    ) -> None:
        self.model = model
        self.encode_prompt = encode_prompt
        """Turns a question into the token ids of its prompt, for the self-tests."""
        self.rows = rows
        self.architecture = find_architecture(model, options)
        self.block = self.architecture.readout_block(options.block)
        self.basis = torch.eye(self.architecture.width, 4)
        """[d, 4] The recorder sets it to the basis of the run at hand."""
        self.steering: Steering | None = None
        self.mode: Mode | None = None
        """How it can decode, once the self-test has tried."""
        self.can_page: bool | None = None
        """Whether its keys and values can lie in pages, once the self-test has tried."""
        self.reads_in_batches: bool | None = None
        """Whether teacher-forced passes can use its cache, once the self-test has tried."""
        self.cap = next((v for k, v in logit_settings(model.config).items() if "cap" in k), None)
        self.packed = PackedWeights(model)
        self.device = input_device(model)
        self.parameters = inspect.signature(base_model(model).forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.parameters), None)

    def new_cache(self) -> Cache:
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
    ) -> tuple[Tensor, Tensor, Cache]:
        """For the last `keep` positions, logits [n, keep, V] and states [n, keep, d]; the cache.

        `generated` says which of the ids lie past their prompt, for steering.
        """
        states = []
        arguments: dict[str, object] = {
            name: send_to_device(tensor, self.device)
            for name, tensor in inputs.items()
            if name in self.parameters
        }
        if "logits_to_keep" in self.parameters:
            arguments["logits_to_keep"] = keep
        if self.cache_name:
            arguments |= {self.cache_name: cache, "use_cache": use_cache}

        def read(_block: nn.Module, _inputs: object, output: Any) -> object:
            if self.steering and generated is not False:
                output = self.steering.apply(output, generated)
            states.append(block_output(output)[:, -keep:].to(torch.float32, copy=True))
            return output

        with (
            self.architecture.blocks[self.block].register_forward_hook(read, prepend=True),
            self.architecture.head.register_forward_hook(self._widen),
            lean_attention(),
            no_cudnn_attention(),
        ):
            output = self.model(input_ids=send_to_device(ids, self.device), **arguments)
        cache = output.get(self.cache_name) if cache is None else cache
        return output.logits[:, -keep:], states[-1], cache

    def extend(
        self, cache: Cache, ids: Tensor, start: int, *, keep: int, prompts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Feed unpadded rows [n, t] to a cache that holds their first `start` tokens.

        `prompts` are the lengths of the rows' prompts, where some tokens lie past them.
        """
        rows, count = ids.shape
        return self.forward(
            ids,
            keep=keep,
            cache=cache,
            generated=past_prompts(prompts, start, count),
            position_ids=torch.arange(start, start + count).repeat(rows, 1),
            attention_mask=torch.ones(rows, start + count, dtype=torch.long),
        )[:2]

    def coordinates(self, states: Tensor) -> Tensor:
        self.basis = self.basis.to(states.device)
        return states @ self.basis

    def logits(self, head_inputs: Tensor) -> Tensor:
        """[n, V] from [n, d], capped and scaled as the model's own forward does."""
        return self._head(head_inputs[None].to(self.device))[0]

    def row_bytes(self, tokens: int, paged: bool = False) -> dict[torch.device, float]:
        """What a row costs on each device if the longest has this length, beside its pages."""
        total = defaultdict(
            float, {self.device: float(BYTES_PER_LOGIT * self.architecture.vocab_size)}
        )
        for (device, most), size in self.cache_sizes.items():
            if most < math.inf or not paged:
                total[device] += size * min(most, tokens + caches.HEADROOM)
        return total

    def page_bytes(self, tokens: int) -> dict[torch.device, float]:
        """What the pages of a row of this length cost."""
        sizes = self.cache_sizes.items()
        return {d: size * (tokens + PAGE_TOKENS) for (d, most), size in sizes if most == math.inf}

    @cached_property
    @torch.inference_mode()
    def cache_sizes(self) -> dict[tuple[torch.device, float], int]:
        """Bytes a token, by device and by the most tokens held. Measured on a real cache."""
        cache = self.new_cache()
        self.extend(cache, torch.tensor([[1, 2]]), 0, keep=1)
        return caches.token_bytes(cache)

    @cached_property
    def _head(self) -> Callable[[Tensor], Tensor]:
        """The first shortcut that gives the model's own logits to the last bit, if one does."""
        head, cap = self.architecture.head, self.cap or 1
        # Large enough for a cap to show.
        trial = torch.linspace(-64, 64, self.architecture.width).to(self.device, self.model.dtype)[
            None, None
        ]
        own = self._through_forward(trial).float().cpu()
        for shortcut in (head, lambda inputs: torch.tanh(head(inputs).float() / cap) * cap):
            if torch.equal(own, shortcut(trial).float().cpu()):
                return shortcut
        return self._through_forward

    def _widen(self, _head: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
        """A soft cap in half precision would round logits near 30 to eighths."""
        return logits.float() if self.cap else logits

    def _through_forward(self, head_inputs: Tensor) -> Tensor:
        """Runs the whole model on one idle token, and swaps what reaches its head."""
        with self.architecture.head.register_forward_pre_hook(lambda *_: (head_inputs,)):
            return self.forward(torch.tensor([[1]]), keep=head_inputs.shape[1], use_cache=False)[0]


def past_prompts(prompts: Sequence[int], start: int, count: int) -> Tensor | bool:
    """[n, count] Which of the positions from `start` on lie past prompts of these lengths."""
    if start + count <= min(prompts, default=start + count):
        return False
    return torch.arange(start, start + count) >= torch.tensor(prompts)[:, None]
