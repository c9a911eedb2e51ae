"""Teacher-forced passes over given tokens, a chunk at a time."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lm_eval_uspace.engine.batch import SharedPrefix
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.network import chunks
from lm_eval_uspace.engine.signals import token_signals


def forced_chunks(
    prefix: SharedPrefix, prompt: Sequence[int], tokens: Sequence[int]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Feed the prompt's last token and then `tokens`. Yields (index, logits, states).

    Position `index` of that sequence gives the distribution of token `index` and the state of
    token `index - 1`.
    """
    start = len(prompt) - 1
    cache = prefix.prefill([prompt[:start]])[0] if start else prefix.network.new_cache()
    for offset, chunk in chunks(torch.tensor([[prompt[-1], *tokens]])):
        logits, states = prefix.network.extend(cache, chunk, start + offset, keep=chunk.shape[1])
        yield offset, logits[0], states[0]


@torch.inference_mode()
def replay(prefix: SharedPrefix, job: Job) -> None:
    """Record the signals of `job.forced`, up to where the transcript ends."""
    transcript = job.transcript
    transcript.push_all(job.forced or ())
    tokens, readout = transcript.tokens, transcript.readout or 0
    for index, logits, states in forced_chunks(prefix, job.prompt_ids, tokens):
        if targets := tokens[index : index + len(logits)]:
            signals = token_signals(logits[: len(targets)], torch.tensor(targets).to(logits.device))
            job.signals.extend(signals.flatten().tolist())
        coordinates = prefix.network.coordinates(states[index == 0 :])
        job.coordinates.extend(coordinates.flatten().tolist())
        if 0 <= readout + 1 - index < len(states):
            job.state = states[readout + 1 - index].cpu().numpy().copy()
        del logits
    if not math.isfinite(sum(job.signals) + sum(job.coordinates)):
        transcript.finish = "non_finite"
