"""The signals of tokens that are already chosen, by teacher-forced passes."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.signals import token_signals


def replay(runner: ModelRunner, jobs: Sequence[Job]) -> Iterator[Job]:
    """Yield each job once it is recorded. One that does not fit in memory is left out."""
    for task in dict.fromkeys(job.task for job in jobs):
        yield from _replay_alike(runner, [job for job in jobs if job.task == task])


def _replay_alike(runner: ModelRunner, jobs: list[Job]) -> Iterator[Job]:
    passes = ForcedPasses(runner, [job.prompt_ids for job in jobs])
    owners = {ForcedSequence.of(job.prompt_ids, job.tokens): job for job in jobs}
    for script, (signals, coordinates, state) in passes.run(
        [*owners], partial(_read, passes, owners)
    ):
        job = owners[script]
        job.set_signals(signals.numpy(), coordinates.numpy(), state.numpy())
        if not (signals.isfinite().all() and coordinates.isfinite().all()):
            job.finish = "non_finite"
        yield job


def _read(
    passes: ForcedPasses, owners: dict[ForcedSequence, Job], batch: list[ForcedSequence]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each script, its tokens' signals and coordinates, and the state at its read-out."""
    runner, width = passes.runner, max(len(script.ids) for script in batch)
    # A position's logits are for the next token, and its state is for its own.
    following = torch.tensor([s.ids[1:] + [0] * (width + 1 - len(s.ids)) for s in batch])
    signals, coordinates = torch.zeros(2, len(batch), width, 4)
    readouts = [script.first + 1 + (owners[script].readout or 0) for script in batch]
    states = torch.full((len(batch), runner.architecture.width), torch.nan)
    for chunk in passes.chunks(batch):
        end = chunk.start + chunk.wanted.shape[1]
        coordinates[:, chunk.start : end] = runner.coordinates(chunk.states).cpu()
        for places in chunk.wanted.nonzero().split(passes.chunk):
            if len(places):
                rows, columns = places.T
                logits = runner.logits(chunk.head_inputs[rows, columns])
                tokens = following[rows, chunk.start + columns].to(logits.device)
                signals[rows, chunk.start + columns] = token_signals(logits, tokens).cpu()
                del logits
        for row, readout in enumerate(readouts):
            if chunk.start <= readout < min(end, len(batch[row].ids)):
                states[row] = chunk.states[row, readout - chunk.start]
    return [
        (
            signals[row, s.first : len(s.ids) - 1],
            coordinates[row, s.first + 1 : len(s.ids)],
            states[row],
        )
        for row, s in enumerate(batch)
    ]
