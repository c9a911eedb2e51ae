"""Turn a request for an answer into a `Job`, the engine's record of one unfinished answer.

A new job has no generated tokens. The caller either has the model generate them, or copies them
from an earlier run.
"""

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.settings import Setup


def encode_prompt(recorder: Recorder, setup: Setup, request: AnswerRequest) -> list[int]:
    """Return the token ids of the request's prompt."""
    prompt_encoder = recorder.prompt_encoder(setup)
    if request.prompt_ids:  # They were copied from an earlier trace.
        return request.prompt_ids
    # `messages` is a whole conversation, or None if the item's prompt is all that is asked.
    return prompt_encoder.encode(request.item, request.messages)


def new_job(recorder: Recorder, setup: Setup, request: AnswerRequest) -> Job:
    """Build a job for the request, with no tokens generated yet."""
    # The prompt encoder also knows which tokens end the thinking and which end the answer.
    stop_rules = recorder.prompt_encoder(setup).rules
    budget = setup.generation.budgets[request.item.kind]
    stop_strings = setup.generation.stop_strings[request.item.kind]
    job = Job(
        encode_prompt(recorder, setup, request),
        stop_rules,
        budget,
        stop_strings,
        request.sampling_seed,
    )
    job.task = request.task
    # The *stash* is a file that keeps the generated tokens until the trace is saved, so that an
    # interrupted run need not generate them again. A stash is reused only if it was saved with the
    # same `job.key`, which is a hash of the prompt, the seed and the budget.
    job.stash = request.artifact(kind="generated", key=job.key)  # None if no run stores the answer.
    return job
