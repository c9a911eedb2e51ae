"""The one teacher-forced path: the model reads given tokens, many rows at a time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache

from lm_eval_uspace.model.engine.batch import SharedPrefix
from lm_eval_uspace.model.engine.runner import CHUNK_TOKENS, ModelRunner, past_prompts
from lm_eval_uspace.model.memory import free_unused, is_out_of_memory, rows_that_fit

logger = logging.getLogger(__name__)

# Tokens in one forward pass: enough to keep the matrix products at full speed.
PASS_TOKENS_CPU = 2048
PASS_TOKENS_ACCELERATOR = 4096
# A batch takes rows down to this share of its longest, which bounds the padding.
SHORTEST_SHARE = 0.9
SMALLEST_CHUNK = 16

T = TypeVar("T")
Hooks = Callable[[Tensor], AbstractContextManager[object]]
"""From a chunk's `wanted`, what to hold while it is fed."""


@dataclass(frozen=True, eq=False)
class ForcedSequence:
    """Tokens for the model to read. Its outputs are wanted from position `first` to the end."""

    ids: list[int]
    first: int
    prompt: int
    """The length of its prompt."""

    @classmethod
    def of(cls, prompt: list[int], tokens: list[int], skip: int = 0) -> "ForcedSequence":
        """Wanted from the position that predicts `tokens[skip]`."""
        return cls(prompt + tokens, len(prompt) + skip - 1, len(prompt))


Reader = Callable[[list[ForcedSequence]], Sequence[T]]


@dataclass(frozen=True)
class ForcedChunk:
    """t positions of n scripts, from position `start` on."""

    start: int
    wanted: Tensor
    """[n, t] False before a script's `first`, and past its end."""
    head_inputs: Tensor
    """[n, t, d] For `ModelRunner.logits`."""
    states: Tensor
    """[n, t, d] The read-out block's output."""


class ForcedPasses:
    """Reads scripts that begin with `prompts`, whose common start it computes only once."""

    def __init__(self, runner: ModelRunner, prompts: Sequence[Sequence[int]]) -> None:
        self.runner = runner
        self.prefix = SharedPrefix(runner, prompts)
        self.chunk = CHUNK_TOKENS
        """The most positions of a row that are fed, and the most logits held, at one time."""
        self.most_rows = runner.rows.most or PASS_TOKENS_ACCELERATOR
        self.fitting = rows_that_fit(runner.row_bytes) if runner.reads_in_batches else None

    def run(
        self, scripts: Sequence[ForcedSequence], read: Reader[T]
    ) -> Iterator[tuple[ForcedSequence, T]]:
        """Yield each script with its result, longest first.

        `read` gets a batch, goes through its `chunks`, and returns a result for each script. If
        memory runs out it gets a smaller one, so it must change nothing outside itself. A script
        that does not fit even alone is left out, with a warning.
        """
        waiting = sorted(scripts, key=lambda script: -len(script.ids))
        most_rows = self.most_rows
        while waiting:
            batch = self._next_batch(waiting, most_rows)
            results = self._attempt(read, batch)
            if results is not None:
                del waiting[: len(batch)]
                # Shorter scripts follow, so the same memory holds more of them.
                most_rows = min(self.most_rows, most_rows + 1)
                yield from zip(batch, results, strict=True)
                continue
            free_unused()
            if len(batch) > 1:
                most_rows = len(batch) // 2
            elif self.chunk > SMALLEST_CHUNK:
                self.chunk //= 2
            else:
                logger.warning("Out of memory on %d tokens alone.", len(waiting.pop(0).ids))
                self.chunk = CHUNK_TOKENS

    def chunks(
        self, batch: list[ForcedSequence], hooks: Hooks = nullcontext
    ) -> Iterator[ForcedChunk]:
        """Rows are padded on the right, which a causal model never looks ahead to."""
        width = max(len(script.ids) for script in batch)
        ids = torch.tensor([s.ids + s.ids[-1:] * (width - len(s.ids)) for s in batch])
        wanted = torch.zeros(ids.shape, dtype=torch.bool)
        for row, script in enumerate(batch):
            wanted[row, script.first : len(script.ids)] = True
        # A model whose cache we cannot use gets its one row in one piece.
        cache, begin, step = None, 0, width
        if self.fitting:
            (cache, begin), step = self._prefill(batch), self.chunk
        for start in range(begin, width, step):
            here = slice(start, start + step)
            with hooks(wanted[:, here]):
                outputs = self._feed(cache, ids[:, here], start, [one.prompt for one in batch])
            yield ForcedChunk(start, wanted[:, here], *outputs)

    def _next_batch(self, waiting: list[ForcedSequence], most_rows: int) -> list[ForcedSequence]:
        if not self.fitting:
            return waiting[:1]
        longest, shared = len(waiting[0].ids), len(self.prefix.ids)
        tokens = PASS_TOKENS_CPU if self.runner.device.type == "cpu" else PASS_TOKENS_ACCELERATOR
        rows = min(most_rows, self.fitting(longest), tokens // min(longest - shared, self.chunk))
        least = shared + SHORTEST_SHARE * (longest - shared)
        return [script for script in waiting[:rows] if len(script.ids) >= least]

    @torch.inference_mode()
    def _attempt(self, read: Reader[T], batch: list[ForcedSequence]) -> Sequence[T] | None:
        try:
            with self.runner.packed.in_use():
                return read(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _prefill(self, batch: list[ForcedSequence]) -> tuple[Cache, int]:
        """A cache of the rows' start, and its length. Rows that begin alike share the work."""
        first = min(script.first for script in batch)
        heads = [tuple(script.ids[:first]) for script in batch]
        if first > len(self.prefix.ids) and len(set(heads)) < len(heads):
            return self.prefix.prefill(heads, [one.prompt for one in batch], self.chunk)[0], first
        return self.prefix.copies(len(batch), self.chunk), len(self.prefix.ids)

    def _feed(
        self, cache: Cache, ids: Tensor, start: int, prompts: list[int]
    ) -> tuple[Tensor, Tensor]:
        """The head gets a single position, so that no logits are made for the others."""
        runner, taken = self.runner, []

        def take(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:1, :1]

        with runner.architecture.head.register_forward_pre_hook(take):
            if cache is None:
                generated = past_prompts(prompts, 0, ids.shape[1])
                states = runner.forward(
                    ids, keep=ids.shape[1], use_cache=False, generated=generated
                )[1]
            else:
                states = runner.extend(cache, ids, start, keep=ids.shape[1], prompts=prompts)[1]
        return taken[0], states
