"""The replay, which computes the signals of tokens that were already generated.

It serves jobs whose tokens came from vLLM, a server, a file or an earlier run. The model reads each
job's prompt and tokens in a teacher-forced pass (forced.py), and the job gets the numbers that the
decoder would have recorded.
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
    """[tokens, 4] Each token's log-probability, the entropy and two mean log-probabilities."""
    coordinates: Tensor
    """[tokens, 4] Each token's hidden state, projected on the basis."""
    state: Tensor
    """[hidden size] The read-out."""


def replay(runner: ModelRunner, jobs: Sequence[Job]) -> Iterator[Job]:
    """Record the signals of jobs that have their tokens, and yield each job when it has them.

    A job that does not fit in memory is left out. Tasks are replayed one after the other, since the
    prompts of one task share their start.
    """
    # Each task once, in the order of its first job.
    for task in dict.fromkeys(job.task for job in jobs):
        yield from _replay_task(runner, [job for job in jobs if job.task == task])


def _replay_task(runner: ModelRunner, jobs: list[Job]) -> Iterator[Job]:
    """Replay the jobs of one task, whose prompts' common start is read only once."""
    passes = ForcedPasses(runner, [job.prompt_ids for job in jobs])
    job_of = {ForcedSequence.from_answer(job.prompt_ids, job.tokens): job for job in jobs}
    for sequence, recording in passes.run(list(job_of), partial(_read_batch, passes, job_of)):
        job = job_of[sequence]
        signals, coordinates, state = recording
        job.set_signals(signals.numpy(), coordinates.numpy(), state.numpy())
        if not (signals.isfinite().all() and coordinates.isfinite().all()):
            job.finish = "non_finite"  # This replaces the reason why the answer ended.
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
    next_tokens = torch.zeros(len(batch), width, dtype=torch.long)
    readout_positions = []
    for row, sequence in enumerate(batch):
        next_tokens[row, : len(sequence.ids) - 1] = torch.tensor(sequence.ids[1:])
        # A job's `readout` counts from its first generated token. It is None only for a job that
        # has not ended, which is then read at that first token.
        readout_positions.append(sequence.prompt_length + (job_of[sequence].readout or 0))

    signals = torch.zeros(len(batch), width, SIGNALS_PER_TOKEN)
    coordinates = torch.zeros(len(batch), width, COORDINATES_PER_TOKEN)
    states = torch.full((len(batch), runner.architecture.width), torch.nan)
    # The model reads a chunk of positions at a time. `chunk.output_mask` is a mask [rows,
    # positions], which is False for padding and for a prompt's tokens before its last.
    for chunk in passes.chunks(batch):
        end = chunk.start + chunk.output_mask.shape[1]
        columns = slice(chunk.start, end)
        coordinates[:, columns] = runner.coordinates(chunk.states).cpu()
        signals[:, columns] = _chunk_signals(passes, chunk, next_tokens[:, columns])
        for row, position in enumerate(readout_positions):
            # The read-out must lie in this chunk, and not in the row's padding.
            if chunk.start <= position < min(end, len(batch[row].ids)):
                states[row] = chunk.states[row, position - chunk.start]

    recordings = []
    for row, sequence in enumerate(batch):
        start = sequence.prompt_length
        end = len(sequence.ids)
        row_signals = signals[row, start - 1 : end - 1]  # Each lies one position before its token.
        recordings.append(Recording(row_signals, coordinates[row, start:end], states[row]))
    return recordings


def _chunk_signals(passes: ForcedPasses, chunk: ForcedChunk, next_tokens: Tensor) -> Tensor:
    """Compute the signals [rows, positions, 4] of the token after each of a chunk's positions.

    Positions outside the mask `chunk.output_mask` get zeros. Logits are large, so they are made for
    only `passes.chunk` positions at a time.
    """
    signals = torch.zeros(*chunk.output_mask.shape, SIGNALS_PER_TOKEN)
    for row_column_pairs in chunk.output_mask.nonzero().split(passes.chunk):
        if len(row_column_pairs) == 0:  # The chunk lies wholly within the prompts.
            continue
        rows, columns = row_column_pairs.T
        logits = passes.runner.logits(chunk.head_inputs[rows, columns])
        tokens = next_tokens[rows, columns].to(logits.device)
        signals[rows, columns] = token_signals(logits, tokens).cpu()
        del logits  # Free them before the next ones are made.
    return signals
