"""A loaded model as the engine sees it: tokens in, logits and read-out states out."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from lm_eval_uspace.engine.attention import lean_attention
from lm_eval_uspace.models.adapters import base_model
from lm_eval_uspace.models.anatomy import Anatomy, block_output, input_device

CHUNK_TOKENS = 256
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Network:
    """Logits come from the model's own forward, so they are capped and scaled as it does."""

    def __init__(self, model: Any, anatomy: Anatomy, block: int, basis: Tensor) -> None:
        self.model = model
        self.anatomy = anatomy
        self.block = block
        self.basis = basis.float()
        self.device = input_device(model)
        self.parameters = inspect.signature(base_model(model).forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.parameters), None)

    def new_cache(self) -> Any:
        return DynamicCache(config=self.model.config)

    def forward(
        self, ids: Tensor, *, keep: int, cache: Any = None, use_cache: bool = True, **inputs: Tensor
    ) -> tuple[Tensor, Tensor, Any]:
        """For the last `keep` positions, logits [n, keep, V] and states [n, keep, d]; the cache."""
        states = []
        arguments: dict[str, Any] = {k: v.to(self.device) for k, v in inputs.items()}
        arguments = {k: v for k, v in arguments.items() if k in self.parameters}
        if "logits_to_keep" in self.parameters:
            arguments["logits_to_keep"] = keep
        if self.cache_name:
            arguments |= {self.cache_name: cache, "use_cache": use_cache}

        def read(_module: Any, _inputs: Any, output: Any) -> None:
            states.append(block_output(output)[:, -keep:].to(torch.float32, copy=True))

        with self.anatomy.blocks[self.block].register_forward_hook(read), lean_attention():
            output = self.model(input_ids=ids.to(self.device), **arguments)
        cache = output.get(self.cache_name) if cache is None else cache
        return output.logits[:, -keep:], states[-1], cache

    def extend(self, cache: Any, ids: Tensor, start: int, *, keep: int) -> tuple[Tensor, Tensor]:
        """Feed unpadded rows [n, t] to a cache that holds their first `start` tokens."""
        rows, count = ids.shape
        return self.forward(
            ids,
            keep=keep,
            cache=cache,
            position_ids=torch.arange(start, start + count).repeat(rows, 1),
            attention_mask=torch.ones(rows, start + count, dtype=torch.long),
        )[:2]

    def prefill(self, cache: Any, ids: Tensor, start: int) -> Tensor:
        """As `extend`, in chunks, for the logits [n, V] of the next token alone."""
        for offset, chunk in chunks(ids):
            logits, _ = self.extend(cache, chunk, start + offset, keep=1)
        return logits[:, 0]

    def coordinates(self, states: Tensor) -> Tensor:
        self.basis = self.basis.to(states.device)
        return states @ self.basis


def chunks(ids: Tensor) -> Iterator[tuple[int, Tensor]]:
    for offset in range(0, ids.shape[1], CHUNK_TOKENS):
        yield offset, ids[:, offset : offset + CHUNK_TOKENS]
