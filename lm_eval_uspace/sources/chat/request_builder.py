"""Build and send a server's requests: those for a run's answers, and the baselines' follow-ups.

`ServerSource` uses this once the server's traits (what it supports) are known. A follow-up is a
short question about an answer, such as P(True)'s question whether that answer is true.

The *probe* is the set of trial requests that finds the traits. A *check* (see `ServerChecks`) sends
further trial requests when its result is first needed, and caches that result. One check finds out
whether log-probabilities are *raw*, which means that the server has not scaled them by the
temperature.
"""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property

from lm_eval_uspace.data.prompts import Turn, chat_messages
from lm_eval_uspace.sources.chat.checks import ServerChecks
from lm_eval_uspace.sources.chat.client import ChatClient
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.probe import ONE_WORD_BUDGET, RefusedError, ServerProbe
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.traits import (
    CONTINUE_MESSAGE_FIELDS,
    THINKING_SWITCHES,
    ServerTraits,
    merged_fields,
)
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.settings import Sampling, Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import drop_cut_word

# Servers take a seed as a signed 32-bit integer.
_SEED_LIMIT = 2**31


class RequestBuilder:
    """Builds requests in the form that one server accepts, and sends them.

    Args:
        server: The server's client.
        common_fields: The fields that every request has, such as `logprobs`.
        traits: What the server supports.
        thinking: Whether the user wants thinking on or off, or None for the server's default. Only
            the checks use it. The run's requests take their thinking fields from the setup.
        has_replay: Whether the answers will be replayed on local weights.
    """

    def __init__(
        self,
        server: ChatClient,
        common_fields: Json,
        traits: ServerTraits,
        *,
        thinking: bool | None,
        has_replay: bool,
    ) -> None:
        self.server = server
        self.common_fields = common_fields
        self.traits = traits
        # Some servers refuse the field `return_token_ids`. After a probe it is safe to add, because
        # any field that the probe saw refused is removed before sending. Without a probe, we take
        # the risk only if the answers will be replayed, where exact token ids matter most.
        self._should_ask_for_token_ids = traits.was_probed or has_replay
        self.checks = ServerChecks(ServerProbe(server, common_fields, traits), thinking)
        # Several threads can call `prepare` at once, for example through `ask`.
        self._prepare_lock = threading.Lock()

    def body(self, setup: Setup, request: AnswerRequest) -> Json:
        """Build the body of the request for one item's answer.

        Stop strings are not sent, since a server would also stop at one within the thinking. They
        are applied later, when the completion is read.
        """
        extra_fields = self.common_fields | {"seed": request.sampling_seed % _SEED_LIMIT}
        if self._should_ask_for_token_ids:
            extra_fields["return_token_ids"] = True
        if _ends_with_answer_start(setup, request):
            # Ask the server to continue the last message instead of starting a new one.
            extra_fields |= CONTINUE_MESSAGE_FIELDS
        budget = setup.generation.budgets[request.item.kind]
        fields = self.traits.fields(setup.generation, budget, extra_fields)
        messages = conversation(setup, request)
        if not messages:
            messages = chat_messages(setup.system, [request.item.prompt])
        # A baseline's extra samples need their sampling options and seed. `own_sampling` stops the
        # user's `extra_body` option from overriding those fields.
        is_baseline_sample = request.sample is not None  # It is None for an item's main answer.
        return self.server.body(messages, fields, own_sampling=is_baseline_sample)

    def prepare(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Run the checks that these requests need, before parallel threads could each repeat them.

        Raises:
            UspaceError: If a task supplies the start of the answer, and the server cannot continue
                from it.
        """
        with self._prepare_lock:
            for request in requests:
                if _ends_with_answer_start(setup, request) and not self.checks.can_continue:
                    raise UspaceError(
                        f"The task {request.task} writes the start of the answer (gen_prefix), "
                        f"but {self.server.base_url} refuses or ignores continue_final_message. "
                        "Use a server that follows it, such as vLLM, or use uspace-hf. Or drop "
                        "--apply_chat_template, to send that start as the end of the user's text."
                    )
            # These two calls run their checks now, so that `checked_completion` finds the results
            # already cached.
            self.checks.why_logprobs_not_raw(setup.generation.sampling)
            self._context_length(setup)

    def checked_completion(self, setup: Setup, body: Json) -> Completion:
        """Send a request, and correct its completion according to the results of the checks.

        The completion's `problem` field is set if the server dropped part of the conversation to
        fit its context length. The log-probabilities are removed if they are not raw.
        """
        # Some servers repeat the start of the answer that they continue. `complete` removes it.
        echoed_text = ""
        if body.get("continue_final_message") and self.checks.echoes_answer_start:
            echoed_text = body["messages"][-1]["content"]
        completion = self.server.complete(body, echoed_text)
        completion = completion.with_context_checked(body["messages"], self._context_length(setup))
        # "Bare zeros" are log-probabilities that are all 0, with no alternatives listed. They may
        # be placeholders, so they are used only if a check shows that the server gives real values.
        if completion.has_bare_zeros and self.checks.trusts_bare_zeros:
            completion = completion.with_zeros_trusted()
        if completion.logprob:
            why_logprobs_not_raw = self.checks.why_logprobs_not_raw(setup.generation.sampling)
            if why_logprobs_not_raw:
                return completion.without_logprobs(why_logprobs_not_raw)
        return completion

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, normally_thinks: bool
    ) -> list[float | str | None]:
        """Ask true-or-false questions, and return the log-probability of `word` as the first token.

        The requests use temperature 1, at which scaling by the temperature has no effect.

        Args:
            setup: The run's setup.
            questions: The follow-up questions.
            word: The first token to look for, such as "True".
            normally_thinks: Whether the model normally thinks. If so, the requests try to turn
                that off.

        Returns:
            For each question, one of the following:

            - The log-probability.
            - None, if the request failed.
            - "thinks_first", if the model began to think.
            - A string such as "true_not_in_top", if `word` is not among the likeliest tokens that
              the server lists.
        """
        # The check should pass at temperature 1. But it compares the log-probabilities of repeated
        # requests, and so can fail on a server whose values are not reproducible.
        why_logprobs_not_raw = self.checks.why_logprobs_not_raw(Sampling(temperature=1.0))
        if why_logprobs_not_raw:
            raise UspaceError(f"This needs log-probabilities, but {why_logprobs_not_raw}.")
        switch = self._thinking_off if normally_thinks else {}

        def ask(index: int) -> float | str:
            completion = self._follow_up(
                setup, [questions[index]], budget=ONE_WORD_BUDGET, temperature=1.0, switch=switch
            )
            logprobs = completion.first_top  # The likeliest first tokens, by their text.
            likeliest = max(logprobs, key=lambda token: logprobs[token], default="")
            starts_with_answer = likeliest.strip().lower() in ("true", "false")
            # Turning the thinking off can fail. If a model that normally thinks starts with neither
            # "true" nor "false", we assume that it has begun to think.
            if normally_thinks and not starts_with_answer:
                return "thinks_first"
            return logprobs.get(word, f"{word.lower()}_not_in_top")

        # `map_concurrently` yields (index, result), and skips the requests that failed.
        results = dict(self.server.map_concurrently(range(len(questions)), ask))
        return [results.get(index) for index in range(len(questions))]

    def short_responses(
        self,
        setup: Setup,
        conversations: Sequence[Sequence[Turn]],
        budget: int,
        *,
        normally_thinks: bool,
    ) -> list[str | None]:
        """Return each conversation's greedy answer, or None where the request failed.

        If the budget cuts an answer off, its incomplete last word is dropped.

        If the model normally thinks, the requests try to turn that off, and an answer that is cut
        off is replaced by "" altogether.
        """
        switch = self._thinking_off if normally_thinks else {}

        def ask(index: int) -> str:
            completion = self._follow_up(
                setup, conversations[index], budget=budget, temperature=0.0, switch=switch
            )
            is_cut = completion.finish != "stop"
            # The model may have thought anyway. Thinking that is cut off has no marker, and would
            # be mistaken for the answer.
            if normally_thinks and is_cut:
                return ""
            # White space is kept, since it shows `drop_cut_word` that the last word is complete.
            reader = CompletionReader(keeps_whitespace=True)
            answer = reader.split(completion).answer  # The text after any thinking.
            return drop_cut_word(answer, is_cut=is_cut).strip()

        results = dict(self.server.map_concurrently(range(len(conversations)), ask))
        return [results.get(index) for index in range(len(conversations))]

    @cached_property
    def _thinking_off(self) -> Json:
        """The fields that turn the thinking off for a follow-up, or {} if the server takes none."""
        # A *switch* is one way to control the thinking, such as the field `reasoning_effort`.
        if self.traits.switch:
            fields_by_thinking = THINKING_SWITCHES[self.traits.switch]
            return fields_by_thinking[False]
        # No switch is known yet. `find_switch` searches for one, and stores it in `probe.traits`.
        probe = ServerProbe(self.server, self.common_fields, self.traits)
        with suppress(RefusedError):
            probe.find_switch(thinking=False)
        return probe.traits.switch_fields(thinking=False)

    def _follow_up(
        self, setup: Setup, turns: Sequence[Turn], *, budget: int, temperature: float, switch: Json
    ) -> Completion:
        """Send a follow-up. `switch` has the fields that turn the thinking off, and may be {}."""
        # Replace all of the run's sampling. The defaults of `Sampling` turn top-p and top-k off.
        generation = setup.generation.with_changes(**asdict(Sampling(temperature)))
        fields = self.traits.fields(generation, budget, merged_fields(self.common_fields, switch))
        messages = chat_messages(setup.system, turns)
        return self.server.complete(self.server.body(messages, fields, own_sampling=True))

    def _context_length(self, setup: Setup) -> int | None:
        """Return the context length if the server may silently cut this run's prompts, else None.

        The length is returned only for an Ollama server whose context is too short for a long
        prompt plus the longest possible answer. Other servers refuse a prompt that does not fit.
        """
        longest_answer_tokens = max(setup.generation.budgets.values())
        return self.checks.context_window(longest_answer_tokens)


def conversation(setup: Setup, request: AnswerRequest) -> list[Json] | None:
    """Return the request's chat messages, or None if its prompt is just one user turn."""
    if setup.form == "messages":  # A built-in task stores the conversation as JSON in the prompt.
        return list(json.loads(request.item.prompt))
    if request.item.messages:  # The item itself is a conversation.
        return chat_messages(setup.system, request.item.messages)
    return request.messages  # A conversation that was passed to `ask`, or None.


def _ends_with_answer_start(setup: Setup, request: AnswerRequest) -> bool:
    """Return whether the last message is the start of an answer, for the model to continue.

    A task supplies such a start with lm-eval's option `gen_prefix`, such as "The answer is".
    """
    messages = conversation(setup, request)
    return messages is not None and messages[-1]["role"] == "assistant"
