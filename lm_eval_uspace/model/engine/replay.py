"""The replay, which computes the signals of tokens that were already generated.

It serves jobs whose tokens came from vLLM, a server, a file or an earlier run. The model reads each
job's prompt and tokens in a teacher-forced pass (forced.py), and the job gets the numbers that our
engine would have recorded if it had generated those tokens.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lm_eval_uspace.model.engine.forced import ForcedChunk, ForcedPasses, ForcedSequence
from lm_eval_uspace.model.engine.job import COORDINATES_PER_TOKEN, SIGNALS_PER_TOKEN, Job
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.signals import token_signals


class Recording(NamedTuple):
    """The numbers that the replay found for one job, on the CPU."""

    signals: Tensor
    """[tokens, 4] For each token: its log-probability, the entropy of its distribution, the mean
    log-probability over the vocabulary, and that mean over only the likeliest tokens."""
    coordinates: Tensor
    """[tokens, 4] Each token's hidden state, projected on the basis."""
    state: Tensor
    """[hidden size] The read-out."""


def replay(runner: ModelRunner, jobs: Sequence[Job]) -> Iterator[Job]:
    """Compute the signals of each job's tokens, store them in the job, and yield the job.

    A job that does not fit in memory is not yielded. Tasks are replayed one after the other, since
    the prompts of one task share a prefix, which the model then reads only once.
    """
    # Each task once, in the order of its first job.
    for task in dict.fromkeys(job.task for job in jobs):
        yield from _replay_task(runner, [job for job in jobs if job.task == task])


def _replay_task(runner: ModelRunner, jobs: list[Job]) -> Iterator[Job]:
    """Replay the jobs of one task."""
    # `ForcedPasses` gets the prompts so that it can find their shared prefix.
    passes = ForcedPasses(runner, [job.prompt_ids for job in jobs])
    # A `ForcedSequence` holds a prompt followed by its answer. It is hashed by identity.
    job_of = {ForcedSequence.from_answer(job.prompt_ids, job.tokens): job for job in jobs}
    # `passes.run` groups the sequences into batches, and calls `read_batch` on each batch.
    read_batch = partial(_read_batch, passes, job_of)
    for sequence, recording in passes.run(list(job_of), read_batch):
        job = job_of[sequence]
        signals, coordinates, state = recording
        job.set_signals(signals.numpy(), coordinates.numpy(), state.numpy())
        # `state` is left out of this check. A NaN in a token's hidden state reaches its coordinates
        # too. And in a job without tokens, `state` is NaN although nothing went wrong.
        if not (signals.isfinite().all() and coordinates.isfinite().all()):
            job.finish = "non_finite"  # Overwrite the finish reason, to flag the NaN or infinity.
        yield job


def _read_batch(
    passes: ForcedPasses, job_of: dict[ForcedSequence, Job], batch: list[ForcedSequence]
) -> list[Recording]:
    """Read one batch, and return a recording for each sequence.

    A token's signals come from the logits at the position before it. Its coordinates come from the
    hidden state at its own position.
    """
    runner = passes.runner
    width = max(len(sequence.ids) for sequence in batch)
    # `next_tokens[row, i]` is the token at position i + 1, which the logits at position i predict.
    next_tokens = torch.zeros(len(batch), width, dtype=torch.long)
    readout_positions = []
    for row, sequence in enumerate(batch):
        next_tokens[row, : len(sequence.ids) - 1] = torch.tensor(sequence.ids[1:])
        # `Job.readout` is an index into the generated tokens. It can be None only while a job is
        # unfinished. The replay is meant for finished jobs, so `or 0` is just a fallback.
        readout_index = job_of[sequence].readout or 0
        readout_positions.append(sequence.prompt_length + readout_index)

    signals = torch.zeros(len(batch), width, SIGNALS_PER_TOKEN)
    coordinates = torch.zeros(len(batch), width, COORDINATES_PER_TOKEN)
    hidden_size = runner.architecture.width
    readouts = torch.full((len(batch), hidden_size), torch.nan)
    # `passes.chunk` is an integer, the most positions in a chunk. It is halved when a row does not
    # fit in memory. Using it as the limit for the logits too makes them shrink along with it.
    max_logit_positions = passes.chunk
    # The model reads a chunk of consecutive positions at a time. `chunk.states` is the read-out
    # block's output at those positions, [rows, positions, hidden size].
    for chunk in passes.chunks(batch):
        _rows, chunk_width = chunk.output_mask.shape
        chunk_end = chunk.start + chunk_width
        columns = slice(chunk.start, chunk_end)
        coordinates[:, columns] = runner.coordinates(chunk.states).cpu()
        chunk_targets = next_tokens[:, columns]
        signals[:, columns] = _chunk_signals(runner, chunk, chunk_targets, max_logit_positions)
        for row, position in enumerate(readout_positions):
            # If a job has no generated token, `position` lies in the padding after its prompt. The
            # row's read-out then stays NaN.
            is_padding = position >= len(batch[row].ids)
            if chunk.start <= position < chunk_end and not is_padding:
                readouts[row] = chunk.states[row, position - chunk.start]

    recordings = []
    for row, sequence in enumerate(batch):
        start = sequence.prompt_length
        end = len(sequence.ids)
        # A token's signals were stored at the position before that token.
        row_signals = signals[row, start - 1 : end - 1]
        recordings.append(Recording(row_signals, coordinates[row, start:end], readouts[row]))
    return recordings


def _chunk_signals(
    runner: ModelRunner, chunk: ForcedChunk, next_tokens: Tensor, max_logit_positions: int
) -> Tensor:
    """Compute the signals [rows, positions, 4] of the token after each of a chunk's positions.

    `chunk.output_mask` [rows, positions] is True from the last token of a row's prompt to the row's
    end. All other positions get zeros.

    Logits need much memory, so they are computed for at most `max_logit_positions` positions at a
    time, counted over all rows.
    """
    signals = torch.zeros(*chunk.output_mask.shape, SIGNALS_PER_TOKEN)
    wanted_pairs = chunk.output_mask.nonzero()  # [count, 2] The (row, column) of each True.
    if len(wanted_pairs) == 0:  # The chunk lies wholly within the prompts.
        return signals
    for pairs in wanted_pairs.split(max_logit_positions):
        rows, columns = pairs.T
        # `head_inputs` are the hidden states that enter the model's output layer.
        logits = runner.logits(chunk.head_inputs[rows, columns])
        tokens = next_tokens[rows, columns].to(logits.device)
        signals[rows, columns] = token_signals(logits, tokens).cpu()
        del logits  # Free them before the next ones are made.
    return signals
