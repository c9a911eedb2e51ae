"""Teacher-forced passes, in which the model reads given tokens, many rows at a time.

The replay, the baselines and the studies all use this one path. A caller describes each row as a
`ForcedSequence`, and gives `ForcedPasses.run` a function that reads one batch of them:

    passes = ForcedPasses(runner, prompts)

    def read(batch):
        for chunk in passes.chunks(batch):
            ...  # Take what is needed from chunk.states or chunk.head_inputs.
        return results  # One for each sequence.

    for sequence, result in passes.run(sequences, read):
        ...

`run` forms the batches and recovers when memory runs out. `chunks` feeds a batch a few hundred
positions at a time. It returns the output head's inputs in place of the logits, since a long row's
logits would not fit in memory.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache

from lm_eval_uspace.model.engine.batch import SharedPrefix
from lm_eval_uspace.model.engine.runner import CHUNK_TOKENS, ModelRunner, generated_positions
from lm_eval_uspace.model.memory import free_unused_memory, is_out_of_memory, rows_that_fit

logger = logging.getLogger(__name__)

# Tokens in one forward pass: enough to keep the matrix products at full speed.
PASS_TOKENS_CPU = 2048
PASS_TOKENS_ACCELERATOR = 4096
# To limit padding, every row in a batch must be at least this fraction of the longest row's length.
SHORTEST_SHARE = 0.9
# When a single row does not fit in memory, its chunks are halved down to this many positions.
SMALLEST_CHUNK = 16

Result = TypeVar("Result")
ChunkHooks = Callable[[Tensor], AbstractContextManager[object]]
"""Takes a chunk's `output_mask`, and returns a context manager for the chunk's forward pass."""


@dataclass(frozen=True, eq=False)
class ForcedSequence:
    """Tokens for the model to read. Sequences compare by identity, so they can be dict keys."""

    ids: list[int]
    """The token ids of the prompt, followed by those of the text after it."""
    first_wanted_position: int
    """The first position whose outputs are wanted. All later ones are wanted too."""
    prompt_length: int
    """The number of prompt tokens in `ids`. Steering applies only after the prompt."""

    @classmethod
    def from_answer(cls, prompt: list[int], tokens: list[int], skip: int = 0) -> "ForcedSequence":
        """Join a prompt and its answer's tokens. The outputs that predict the answer are wanted.

        The output at a position predicts the next token, so the first wanted one is at the prompt's
        last token. The outputs that predict the first `skip` answer tokens are left out.
        """
        return cls(
            prompt + tokens, first_wanted_position=len(prompt) + skip - 1, prompt_length=len(prompt)
        )


BatchReader = Callable[[list[ForcedSequence]], Sequence[Result]]


@dataclass(frozen=True)
class ForcedChunk:
    """The model's outputs at consecutive positions, for every row of a batch."""

    start: int
    """The first of these positions."""
    output_mask: Tensor
    """[rows, positions], on the CPU. True from a sequence's first wanted position to its end."""
    head_inputs: Tensor
    """[rows, positions, hidden size] The output head's inputs.

    `ModelRunner.logits` turns them into logits.
    """
    states: Tensor
    """[rows, positions, hidden size] The read-out block's output."""


class ForcedPasses:
    """Reads sequences in batches of similar length, and computes their shared prefix only once.

    Args:
        runner: The model. Call `choose_forced_pass_mode(runner)` first, which tests whether the
            model can read in batches and sets `runner.can_batch_forced_passes`.
        prompts: The token ids of the sequences' prompts. The *shared prefix* is the beginning that
            they all have in common, such as a system prompt.
    """

    def __init__(self, runner: ModelRunner, prompts: Sequence[Sequence[int]]) -> None:
        self.runner = runner
        self.prefix = SharedPrefix(runner, prompts)
        self.chunk = CHUNK_TOKENS
        """The number of positions in a chunk: the most that are fed per row in one forward pass.

        Callers also compute logits for at most this many positions at a time. If `run` has to halve
        this number to read a sequence, the later batches keep the smaller chunks.
        """
        self.max_rows = runner.rows.max_rows or sys.maxsize
        """The most rows in a batch. It starts as the user's limit, if there is one."""
        self._rows_at_length = (
            rows_that_fit(runner.row_bytes) if runner.can_batch_forced_passes else None
        )
        """A function from a length to the number of such rows that fit in memory.

        It is None if the model cannot read in batches. Each row is then read alone, in one forward
        pass and without a cache.
        """

    def run(
        self, sequences: Sequence[ForcedSequence], read: BatchReader[Result]
    ) -> Iterator[tuple[ForcedSequence, Result]]:
        """Yield each sequence with its result, longest first.

        A sequence that does not fit in memory even alone is left out, with a warning.

        Args:
            sequences: The sequences to read, in any order.
            read: Takes a batch, goes through its `chunks`, and returns a result for each sequence.
                It must have no side effects, because it is called again with a smaller batch or
                smaller chunks if memory runs out.
        """
        waiting = sorted(sequences, key=lambda sequence: -len(sequence.ids))
        max_rows = self.max_rows
        while waiting:
            batch = self._next_batch(waiting, max_rows)
            results = self._try_to_read(read, batch)
            if results is not None:
                del waiting[: len(batch)]
                # If running out of memory lowered `max_rows`, let it grow back. The remaining
                # sequences are shorter, so more of them fit.
                max_rows = min(self.max_rows, max_rows + 1)
                yield from zip(batch, results, strict=True)
                continue
            free_unused_memory()
            if len(batch) > 1:
                max_rows = len(batch) // 2
            elif self.chunk > SMALLEST_CHUNK:
                self.chunk //= 2
            else:
                too_long = waiting.pop(0)
                logger.warning(
                    "Out of memory on a single sequence of %d tokens. It is left out.",
                    len(too_long.ids),
                )
                # The smaller chunks were only for the sequence that is now left out.
                self.chunk = CHUNK_TOKENS

    def chunks(
        self, batch: list[ForcedSequence], hooks: ChunkHooks = nullcontext
    ) -> Iterator[ForcedChunk]:
        """Feed a batch to the model, and yield its outputs chunk by chunk.

        Rows are padded on the right, which cannot affect a causal model's earlier outputs. The
        chunks cover all wanted positions. They skip the start of the rows if it is already cached.

        Each chunk's forward pass runs inside `with hooks(output_mask)`. A caller can use this to
        attach PyTorch hooks, for example to add noise. The default, `nullcontext`, does nothing.
        """
        width = max(len(sequence.ids) for sequence in batch)
        padded_rows = []
        output_mask = torch.zeros(len(batch), width, dtype=torch.bool)
        for row, sequence in enumerate(batch):
            # Any token would do as padding, so we repeat the last.
            padded_rows.append(sequence.ids + [sequence.ids[-1]] * (width - len(sequence.ids)))
            output_mask[row, sequence.first_wanted_position : len(sequence.ids)] = True
        ids = torch.tensor(padded_rows)
        prompt_lengths = [sequence.prompt_length for sequence in batch]
        reads_in_batches = self._rows_at_length is not None
        if reads_in_batches:
            cache, cached_length = self._prefill(batch)
            chunk_size = self.chunk
        else:  # The batch has a single row, which is fed in one forward pass, without a cache.
            cache = None
            cached_length = 0
            chunk_size = width
        for start in range(cached_length, width, chunk_size):
            columns = slice(start, start + chunk_size)
            with hooks(output_mask[:, columns]):
                head_inputs, states = self._feed(cache, ids[:, columns], start, prompt_lengths)
            yield ForcedChunk(start, output_mask[:, columns], head_inputs, states)

    def _next_batch(self, waiting: list[ForcedSequence], max_rows: int) -> list[ForcedSequence]:
        """Return as many of the first waiting sequences as fit and are about equally long."""
        if self._rows_at_length is None:  # This model reads one row at a time.
            return waiting[:1]
        longest = len(waiting[0].ids)
        prefix_length = len(self.prefix.ids)
        is_on_cpu = self.runner.device.type == "cpu"
        pass_tokens = PASS_TOKENS_CPU if is_on_cpu else PASS_TOKENS_ACCELERATOR
        chunk_width = min(longest - prefix_length, self.chunk)
        rows_in_memory = self._rows_at_length(longest)
        rows_in_one_pass = pass_tokens // chunk_width
        rows = min(max_rows, rows_in_memory, rows_in_one_pass)
        # The shared prefix is computed only once, so lengths are compared without it.
        min_length = prefix_length + SHORTEST_SHARE * (longest - prefix_length)
        return [sequence for sequence in waiting[:rows] if len(sequence.ids) >= min_length]

    @torch.inference_mode()
    def _try_to_read(
        self, read: BatchReader[Result], batch: list[ForcedSequence]
    ) -> Sequence[Result] | None:
        """Return `read(batch)`, or None if memory ran out."""
        try:
            # On a CPU, this context replaces the linear layers with faster ones.
            with self.runner.packed_weights.activated():
                return read(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _prefill(self, batch: list[ForcedSequence]) -> tuple[Cache, int]:
        """Return a cache that holds the start of each row, and the length of that start.

        Usually the cache holds only the shared prefix. But some rows may be identical up to the
        first wanted position, such as several answers to one prompt. The cache is then filled up to
        that position, which saves work because `SharedPrefix.prefill` computes identical rows once.
        """
        first_wanted = min(sequence.first_wanted_position for sequence in batch)
        starts = [tuple(sequence.ids[:first_wanted]) for sequence in batch]
        has_duplicates = len(set(starts)) < len(starts)
        if has_duplicates and first_wanted > len(self.prefix.ids):
            prompt_lengths = [sequence.prompt_length for sequence in batch]
            cache, _logits = self.prefix.prefill(starts, prompt_lengths, self.chunk)
            return cache, first_wanted
        return self.prefix.new_cache(len(batch), self.chunk), len(self.prefix.ids)

    def _feed(
        self, cache: Cache | None, ids: Tensor, start: int, prompt_lengths: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Feed one chunk, and return its `head_inputs` and `states`.

        `cache` is None for a model that cannot read in batches. `ids` is then the whole row.
        """
        runner = self.runner
        width = ids.shape[1]
        head_inputs = []

        # `keep=width` below asks for the outputs at every position, including the costly logits.
        # To avoid computing those, this hook lets only one position through to the output head.
        def save_head_input(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            head_inputs.append(inputs[0])
            return inputs[0][:1, :1]  # The first position of the first row.

        with runner.architecture.head.register_forward_pre_hook(save_head_input):
            if cache is None:
                # `generated` marks the positions after the prompt, which are the ones that are
                # steered. In the other branch, `extend` builds this mask itself.
                generated = generated_positions(prompt_lengths, start=0, count=width)
                states = runner.forward(
                    ids, keep=width, use_cache=False, generated=generated
                ).states
            else:
                _logits, states = runner.extend(
                    cache, ids, start, keep=width, prompt_lengths=prompt_lengths
                )
        return head_inputs[0], states
