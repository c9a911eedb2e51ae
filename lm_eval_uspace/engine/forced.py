"""Teacher-forced passes of several rows at once, with the head applied apart from them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lm_eval_uspace.engine.batch import SharedPrefix
from lm_eval_uspace.engine.memory import CacheSize, rows_that_fit
from lm_eval_uspace.engine.network import CHUNK_TOKENS, chunks
from lm_eval_uspace.engine.self_test import LocalEngine

BATCH_TOKENS = 4096
Hooks = Callable[[int, int], AbstractContextManager[Any]]
"""From a chunk's first position and the one past its last, what to hold while it is fed."""


class Passes:
    """A model whose cache the engine cannot use gets one row at a time, in one piece."""

    @torch.inference_mode()
    def __init__(self, engine: LocalEngine) -> None:
        self.engine = engine
        self.network = engine.network
        self.cached = engine.mode == "batched"
        self._fitting = rows_that_fit(CacheSize(self.network)) if self.cached else lambda _: 1
        self._plain_head: bool | None = None

    def rows_at_once(self, length: int) -> int:
        chosen = filter(None, (self.engine.batch_size, self.engine.max_batch_size))
        return min(self._fitting(length), BATCH_TOKENS // min(length, CHUNK_TOKENS), *chosen)

    def batches(self, rows: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        """Indices of rows of about one length, as many as fit in memory together."""
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while waiting:
            longest = len(rows[waiting[0]])
            alike = [index for index in waiting if len(rows[index]) >= 0.9 * longest]
            batch = alike[: self.rows_at_once(longest)]
            waiting = waiting[len(batch) :]
            yield batch

    def prefix(self, prompts: Sequence[Sequence[int]]) -> SharedPrefix:
        return SharedPrefix(self.network, [prompt[:-1] for prompt in prompts])

    @torch.inference_mode()
    def feed(
        self,
        prefix: SharedPrefix,
        rows: Sequence[Sequence[int]],
        *,
        start: int | None = None,
        hooks: Hooks = lambda _first, _end: nullcontext(),
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each chunk's first position, and what the head would be given there: [n, t, d].

        Positions before `start` (by default the prefix and one more) may be left out, and rows
        that are equal there share the work. A prompt's last token is never left out by default.
        Rows are padded on the right, which a causal model cannot see from their own positions.
        """
        width = max(map(len, rows))
        ids = torch.tensor([[*row, *[row[-1]] * (width - len(row))] for row in rows])
        if not self.cached:
            yield 0, self._head_inputs(None, ids, 0, hooks)
            return
        if start is None:
            start = len(prefix.ids) + 1 if prefix.ids else 0
        with self.engine.weights.in_use():
            heads = [row[:start] for row in rows]
            cache = prefix.prefill(heads)[0] if start else self.network.new_cache()
        for offset, chunk in chunks(ids[:, start:]):
            yield start + offset, self._head_inputs(cache, chunk, start + offset, hooks)

    @torch.inference_mode()
    def logprobs(self, states: Tensor) -> Tensor:
        """[n, V] in float32, from [n, d] out of `feed`."""
        head, states = self.network.anatomy.head, states[None].to(self.network.device)
        with self.engine.weights.in_use():
            if self._plain_head is None:
                large = 64 * states[:, :1]  # So that a soft cap would show.
                own = self._own_logits(large).float().cpu()
                self._plain_head = torch.equal(own, head(large).float().cpu())
            logits = head(states) if self._plain_head else self._own_logits(states)
        return logits[0].log_softmax(-1, dtype=torch.float32)

    def _own_logits(self, states: Tensor) -> Tensor:
        """Through the model's forward, on one idle token, so that it caps and scales them."""
        with self.network.anatomy.head.register_forward_pre_hook(lambda *_: (states,)):
            idle = torch.tensor([[1]])
            return self.network.forward(idle, keep=states.shape[1], use_cache=False)[0]

    def _head_inputs(self, cache: Any, ids: Tensor, start: int, hooks: Hooks) -> Tensor:
        taken, count = [], ids.shape[1]

        def take(_head: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            taken.append(inputs[0])
            return (inputs[0][:1, :1],)

        with (
            self.engine.weights.in_use(),
            self.network.anatomy.head.register_forward_pre_hook(take),
            hooks(start, start + count),
        ):
            if cache is None:
                self.network.forward(ids, keep=count, use_cache=False)
            else:
                self.network.extend(cache, ids, start, keep=count)
        return taken[0]
