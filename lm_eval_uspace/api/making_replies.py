"""Make the `Reply` objects that a `Model` returns.

A reply is made from a generated trace, from a request that failed, or from an answer text that the
user supplies. To *read* such a text is to replay and score it as if the model had written it.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from lm_eval_uspace.api.prompts import (
    TASK,
    Prompt,
    group_by_system,
    make_requests,
)
from lm_eval_uspace.api.reply import Reply
from lm_eval_uspace.scores.compute import score
from lm_eval_uspace.scores.registry import all_scores
from lm_eval_uspace.scores.replayed import score_with_replay
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.source import DEFAULT_SEED, AnswerRequest
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import AnswerOrigin, Trace
from lm_eval_uspace.utils.errors import UspaceError

if TYPE_CHECKING:  # These modules import torch, which the user of a server should not wait for.
    from lm_eval_uspace.model.engine.job import Job
    from lm_eval_uspace.sources.recorder import Recorder


QUIET_SECONDS = 5
"""How long to wait before a progress bar appears. A quick answer in a notebook needs none."""


def missing_reply(request: AnswerRequest, failure: UspaceError) -> Reply:
    """Return an empty reply with the status `missing`, for a request that failed."""
    # A completion that has a `problem` gets the status `missing`, whatever its `finish` is.
    completion = Completion(content="", finish="stop", length=0, problem=str(failure))
    # A trace needs a task name. `TASK` is a placeholder, since these requests belong to no task.
    trace = CompletionReader().trace(completion, TASK, request.seed, request.item)
    return Reply.from_scores(trace, score(trace))


def scored_replies(
    recorder: "Recorder | None", traces: dict[AnswerRequest, Trace]
) -> dict[AnswerRequest, Reply]:
    """Score the traces, and wrap each as a reply.

    `recorder` replays the traces if a user's score needs rich signals. It is None if there are no
    local weights to replay them with.
    """
    scores_per_trace = score_with_replay(recorder, list(traces.values()), all_scores().values())
    replies = {}
    for (request, trace), scores in zip(traces.items(), scores_per_trace, strict=True):
        replies[request] = Reply.from_scores(trace, scores)
    return replies


def read_texts(recorder: "Recorder", prompts: list[Prompt], texts: list[str]) -> list[Reply]:
    """Replay each text as the answer to its prompt, and return the replies in order."""
    # This maps each prompt's request to the prompt's system message, or to None if it has none.
    system_by_request = make_requests(prompts, DEFAULT_SEED)
    text_by_request = dict(zip(system_by_request, texts, strict=True))
    # A gate compares an answer's `origin.model` with the model that it was fitted on, and applies
    # only if they match. No gate is valid for the user's texts, so they get a made-up model name.
    origin = AnswerOrigin(model="a text that was read")

    traces = {}
    for system, requests in group_by_system(system_by_request).items():
        setup = recorder.default_setup(system)
        request_by_job = {}
        for request in requests:
            job = _make_replay_job(recorder, setup, request, text_by_request[request])
            request_by_job[job] = request
        for job in recorder.replay(request_by_job.keys(), quiet_seconds=QUIET_SECONDS):
            request = request_by_job[job]
            # `retokenised` says that the tokens were made from a text, and not generated.
            traces[request] = replace(recorder.trace(job, request), retokenised=True, origin=origin)
    if len(traces) < len(prompts):  # The replay leaves out a job that does not fit in memory.
        raise UspaceError(
            "Out of memory while reading a single text. Free some memory, or pass a shorter text."
        )
    replies = scored_replies(recorder, traces)
    return [replies[request] for request in system_by_request]


def _make_replay_job(
    recorder: "Recorder", setup: Setup, request: AnswerRequest, text: str
) -> "Job":
    """Tokenise a prompt and a given answer, and return the job that replays them."""
    encoder = recorder.prompt_encoder(setup)
    prompt_ids = encoder.encode(request.item, request.messages)
    answer_ids = encoder.encode_finished_answer(text)
    n_tokens = len(prompt_ids) + len(answer_ids)
    if not recorder.fits_context(n_tokens):
        text_start = repr(text)[:40]
        raise UspaceError(
            f"The prompt and the text {text_start} have {n_tokens:,} tokens, and "
            f"the model's context is {recorder.spec.context:,}. Read a shorter text."
        )
    return recorder.job_for_replay(setup, prompt_ids, answer_ids)
