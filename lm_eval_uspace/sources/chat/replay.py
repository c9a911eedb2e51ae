"""Replay answers from a server or a file on local weights, to compute all their signals.

`replay_jobs.py` recovers each answer's tokens, and `replay_check.py` raises an error if the replay
clearly contradicts the source.

The replay builds each prompt with our chat template, which may differ from the source's template.
If we cannot confirm that the two prompts are equal, and the user has not set `trust_template`, the
trace's coordinates are set to NaN. They are the signal that depends most on the template. The other
signals are kept.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.replay_check import ReplayChecker
from lm_eval_uspace.sources.chat.replay_jobs import ReplayJobBuilder
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace

# How many answers are checked together before any is saved. The first group is small, so that a
# mismatch shows early.
FIRST_GROUP_SIZE = 8
GROUP_SIZE = 256
# Do not reword this: traces store it, and scores/replayed.py compares the stored text with it.
WHY_PROMPT_UNCONFIRMED = (
    "the hidden state depends on the prompt's template, and neither the prompt's ids nor equal "
    "log-probabilities confirm the replay's. If you know it to be the same, add "
    "trust_template=True to --model_args"
)


class Replayer:
    """Replays finished answers, and checks the result against what their source gave.

    Args:
        recorder: The weights.
        setup: How the answers were prompted and stopped.
        reader: Splits a completion into its thinking and its answer.
        trust_template: Whether the user vouches that our chat template is the original one.
    """

    def __init__(
        self,
        recorder: Recorder,
        setup: Setup,
        reader: CompletionReader,
        trust_template: bool = False,
    ) -> None:
        self.recorder = recorder
        self.reader = reader
        self.trust_template = trust_template
        self.prompt_encoder = recorder.prompt_encoder(setup)
        self.job_builder = ReplayJobBuilder(recorder, self.prompt_encoder, reader)
        self._checker = ReplayChecker(self.prompt_encoder)

    def traces(self, answers: Iterable[tuple[AnswerRequest, ItemCompletion]]) -> RequestTraces:
        """Yield each request with its replayed trace. Skip answers too long to fit in memory."""
        remaining = iter(answers)
        group = list(islice(remaining, FIRST_GROUP_SIZE))
        while group:
            yield from self._replay_group(group)
            group = list(islice(remaining, GROUP_SIZE))

    def _replay_group(self, group: list[tuple[AnswerRequest, ItemCompletion]]) -> RequestTraces:
        """Replay some answers, check them together, and then yield their traces.

        A void completion has nothing to replay or check, so its trace is yielded first.
        """
        for request, answer in group:
            if answer.completion.is_void:
                trace = self.reader.trace(
                    answer.completion, request.task, request.seed, answer.item
                )
                yield request, trace

        request_by_job = {}
        answer_by_job = {}
        for request, answer in group:
            if not answer.completion.is_void:
                job = self.job_builder.build(answer)
                request_by_job[job] = request
                answer_by_job[job] = answer
        # `recorder.replay` may reorder the jobs, and omits any that are too long to fit in memory.
        jobs = list(answer_by_job)
        replayed = {job: answer_by_job[job] for job in self.recorder.replay(jobs)}
        self._checker.check_group(replayed)

        logprobs_match = self._checker.logprobs_match()
        for job, answer in replayed.items():
            request = request_by_job[job]
            yield request, self._trace(job, request, answer, logprobs_match=logprobs_match)

    def _trace(
        self, job: Job, request: AnswerRequest, answer: ItemCompletion, *, logprobs_match: bool
    ) -> Trace:
        """Build a replayed job's trace. Its coordinates are NaN if its prompt is not confirmed.

        `logprobs_match` says that, over all answers so far, the replay's log-probabilities equal
        the source's up to rounding errors. That is evidence that the prompts are equal too.
        """
        completion = answer.completion
        # `top_entropy` is the source's entropy over the 20 likeliest candidates for each token. The
        # job ends at the first stop token or stop string, so the slice drops any later values.
        top_entropy = None
        if completion.top_entropy:
            top_entropy = np.array(completion.top_entropy[: len(job.tokens)], np.float32)
        trace = replace(
            self.recorder.trace(job, request),
            retokenised=completion.token_ids is None,  # We had to tokenise the source's text.
            origin=completion.origin,
            top_entropy=top_entropy,
        )
        # A built-in task writes the whole text of its prompts, so we apply no chat template. But if
        # the answer was saved with chat messages, the prompt is built from them with our template.
        needs_no_template = self.prompt_encoder.has_ready_made_prompts and not answer.messages
        # If the source gave the prompt's token ids, the job was replayed with exactly those ids:
        # `job_builder` raises an error if it cannot use them.
        is_prompt_confirmed = bool(completion.prompt_ids) or needs_no_template or logprobs_match
        if is_prompt_confirmed or self.trust_template:
            return trace
        unknown = np.full_like(trace.coordinates, np.nan)
        # `lacks` maps each missing signal to the reason that the user is shown. If the trace has a
        # reason for its coordinates already, that reason is kept.
        return replace(
            trace, coordinates=unknown, lacks={"coordinates": WHY_PROMPT_UNCONFIRMED, **trace.lacks}
        )
