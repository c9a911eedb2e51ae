"""Turn a request for an answer into a `Job`, the engine's record of one answer in the making.

`LocalSource` generates such jobs, and `TokenReuse` starts them from an earlier run's tokens.
"""

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.settings import Setup


def encode_prompt(recorder: Recorder, setup: Setup, request: AnswerRequest) -> list[int]:
    """Return the token ids of the request's prompt: any that it brings, or else newly encoded."""
    prompt_encoder = recorder.prompt_encoder(setup)
    return request.prompt_ids or prompt_encoder.encode(request.item, request.messages)


def new_job(recorder: Recorder, setup: Setup, request: AnswerRequest) -> Job:
    """Build a job for the request, with no tokens generated yet."""
    # These say which tokens end the answer, and which end the thinking.
    stop_rules = recorder.prompt_encoder(setup).rules
    budget = setup.generation.budgets[request.item.kind]
    stop_strings = setup.generation.stop_strings[request.item.kind]
    # `request.sampling_seed` is the seed of this one answer's random numbers.
    job = Job(
        encode_prompt(recorder, setup, request),
        stop_rules,
        budget,
        stop_strings,
        request.sampling_seed,
    )
    job.task = request.task
    # The stash is the file that keeps the generated tokens until they are part of a trace.
    # `job.key` is a hash of the prompt, seed and budget, so that no other job's tokens are read
    # from it.
    job.stash = request.artifact("generated", job.key)
    return job
