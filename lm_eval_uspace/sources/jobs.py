"""Turn a request for an answer into a `Job`, the engine's record of one unfinished answer.

A new job has no generated tokens. The caller either has the model generate them, or copies them
from an earlier run.
"""

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.settings import Setup


def encode_prompt(recorder: Recorder, setup: Setup, request: AnswerRequest) -> list[int]:
    """Return the token ids of the request's prompt.

    `request.prompt_ids` is set if the ids were taken from an earlier trace. Otherwise it is None,
    and the prompt is encoded here.
    """
    prompt_encoder = recorder.prompt_encoder(setup)
    return request.prompt_ids or prompt_encoder.encode(request.item, request.messages)


def new_job(recorder: Recorder, setup: Setup, request: AnswerRequest) -> Job:
    """Build a job for the request, with no tokens generated yet."""
    # The stop rules list the tokens that end the thinking and the tokens that end the answer.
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
    # The stash is a file that keeps the generated tokens until the trace is saved, so that an
    # interrupted run need not generate them again. Its tokens are reused only if they were saved
    # under the same `job.key`, which is a hash of the prompt, the seed and the budget.
    job.stash = request.artifact(kind="generated", key=job.key)
    return job
