"""Replay answers to compute their rich signals: each token's top 20, and its hidden state.

The *top 20* are the 20 likeliest tokens at a step, with their log-probabilities. The hidden state
is the output of the read-out block.

Users' scores can ask for these signals, as "topk" and "states". They are too large to store, so the
caller uses one answer's signals and drops them before it takes the next answer. Only one batch of
answers is in memory at once.

The model's output at position i predicts token i + 1. So a token's top 20 come from the position
before the token, whereas its hidden state comes from the token's own position.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.model.engine.forced import ForcedChunk, ForcedPasses, ForcedSequence
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.signals import DEEPCONF_TOP, top_candidates
from lm_eval_uspace.store.trace import UNKNOWN_TOKEN_ID, RichSignal, Trace

MAX_ROWS = 32
"""The most answers in a batch. A larger batch would need more memory and would be no faster."""
MAX_STATE_BYTES = 2**29
"""The most CPU memory for a batch's hidden states. A batch of only one answer may exceed it."""
_FLOAT32_BYTES = 4

RichFields = dict[str, np.ndarray]
"""One answer's arrays, keyed by their field names in `Trace`, such as "topk_ids"."""


def read_rich_signals(
    runner: ModelRunner, traces: Sequence[Trace], needs: Collection[RichSignal]
) -> Iterator[tuple[Trace, RichFields]]:
    """Replay the traces in batches, and yield each with its signals, from longest to shortest.

    A trace that does not fit in memory is left out.
    """
    trace_of = {}  # Sequences compare by identity, so traces with equal tokens get separate keys.
    for trace in traces:
        sequence = ForcedSequence.from_answer(trace.prompt_ids.tolist(), trace.token_ids.tolist())
        trace_of[sequence] = trace
    # `ForcedPasses` runs teacher-forced passes in batches, one chunk of positions at a time. It
    # takes the prompts so that it can compute their common prefix only once.
    passes = ForcedPasses(runner, [trace.prompt_ids.tolist() for trace in traces])
    passes.max_rows = min(passes.max_rows, MAX_ROWS)
    if "states" in needs:
        most_tokens = max(len(trace.token_ids) for trace in traces)
        row_bytes = most_tokens * runner.architecture.width * _FLOAT32_BYTES
        rows_that_fit = max(1, MAX_STATE_BYTES // row_bytes)
        passes.max_rows = min(passes.max_rows, rows_that_fit)

    read_batch = partial(_read_batch, passes, needs)
    for sequence, holder in passes.run(list(trace_of), read_batch):
        # `passes.run` keeps a batch's results alive while it reads the next batch. So each result
        # is a one-item list, which we empty. The arrays are then freed once the caller drops them.
        yield trace_of[sequence], holder.pop()


def _read_batch(
    passes: ForcedPasses, needs: Collection[RichSignal], batch: list[ForcedSequence]
) -> list[list[RichFields]]:
    """Read one batch, and return each sequence's arrays in a one-item list of their own."""
    width = passes.runner.architecture.width
    rows = [_empty_fields(_n_generated(sequence), width, needs) for sequence in batch]
    chunk_size = passes.chunk  # `passes.run` lowers this number if memory runs out.
    for chunk in passes.chunks(batch):
        if "topk" in needs:
            top_logprobs, top_ids = _chunk_candidates(
                passes.runner, chunk, positions_per_step=chunk_size
            )
            # The output at `chunk.start` predicts the token at `chunk.start + 1`.
            _copy_out(top_logprobs, chunk.start + 1, batch, [row["topk_logprobs"] for row in rows])
            _copy_out(top_ids, chunk.start + 1, batch, [row["topk_ids"] for row in rows])
        if "states" in needs:
            _copy_out(chunk.states.cpu(), chunk.start, batch, [row["states"] for row in rows])
    return [[row] for row in rows]


def _n_generated(sequence: ForcedSequence) -> int:
    return len(sequence.ids) - sequence.prompt_length


def _empty_fields(n_tokens: int, width: int, needs: Collection[RichSignal]) -> RichFields:
    """Return the arrays for one answer, still to be filled."""
    fields: RichFields = {}
    if "topk" in needs:
        # `DEEPCONF_TOP` is the 20 of "top 20". `UNKNOWN_TOKEN_ID` is -1, which is no token's id.
        fields["topk_ids"] = np.full((n_tokens, DEEPCONF_TOP), UNKNOWN_TOKEN_ID, np.int32)
        fields["topk_logprobs"] = np.full((n_tokens, DEEPCONF_TOP), np.nan, np.float32)
    if "states" in needs:
        fields["states"] = np.full((n_tokens, width), np.nan, np.float32)
    return fields


def _chunk_candidates(
    runner: ModelRunner, chunk: ForcedChunk, positions_per_step: int
) -> tuple[Tensor, Tensor]:
    """Return the top log-probabilities and their ids after each position, as [rows, positions, 20].

    `chunk.output_mask` is True from the prompt's last token to the end of the answer. All other
    positions, including the padding, get zeros.

    The logits of a whole chunk would need too much memory, so they are computed in steps of at most
    `positions_per_step` positions, counted over all rows.
    """
    top_logprobs = torch.zeros(*chunk.output_mask.shape, DEEPCONF_TOP)
    top_ids = torch.zeros(*chunk.output_mask.shape, DEEPCONF_TOP, dtype=torch.long)
    wanted_pairs = chunk.output_mask.nonzero()  # [wanted positions, 2]: a row and a position each.
    if len(wanted_pairs) == 0:  # The chunk lies wholly within the prompts.
        return top_logprobs, top_ids
    for pairs in wanted_pairs.split(positions_per_step):
        rows, positions = pairs.T
        # `head_inputs` are the final hidden states, which the model's output head maps to logits.
        logprobs, ids = top_candidates(runner.logits(chunk.head_inputs[rows, positions]))
        top_logprobs[rows, positions] = logprobs.cpu()
        top_ids[rows, positions] = ids.cpu()
    return top_logprobs, top_ids


def _copy_out(
    values: Tensor, first_position: int, batch: list[ForcedSequence], targets: list[np.ndarray]
) -> None:
    """Copy the values of a chunk that belong to generated tokens into each answer's array.

    Args:
        values: [rows, positions, n], on the CPU. n is 20, or the width of the hidden state.
        first_position: The position in the sequences of the token that `values[:, 0]` describes.
        batch: The sequence of each row.
        targets: The array to fill for each row, of shape [generated tokens, n].
    """
    for row, (sequence, target) in enumerate(zip(batch, targets, strict=True)):
        # `values[row, i]` belongs at `target[offset + i]`. Skip the values that fall outside
        # `target`, since they describe the prompt or positions after the answer's end.
        offset = first_position - sequence.prompt_length
        start = max(offset, 0)
        end = min(offset + values.shape[1], len(target))
        if start < end:
            target[start:end] = values[row, start - offset : end - offset].numpy()
