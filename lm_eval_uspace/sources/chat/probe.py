"""Find out how a server behaves from a few short requests, before a run pays for its answers.

`ServerProbe.find_traits` learns how to turn the model's thinking on or off, which request fields
the server accepts, and whether it applies the temperature. A run stores these findings as the
server's *traits*. Other test requests, which every command repeats, are in `checks.py`.

A *neutral* value is one that turns a sampling option off, such as a penalty of 0. A *switch* is
a set of request fields that turns the thinking on or off, such as `reasoning_effort`. A *bare*
request has only a prompt and a budget.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lm_eval_uspace.sources.chat.client import ChatClient
from lm_eval_uspace.sources.chat.completion import (
    Completion,
    EmptyCompletionError,
    FailedRequestError,
)
from lm_eval_uspace.sources.chat.consistency import OLLAMA_FINGERPRINT
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.traits import THINKING_SWITCHES, ServerTraits, merged_fields
from lm_eval_uspace.store.request_settings import NEUTRAL_SAMPLING_VALUES
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# The probing prompts. The first has a single short answer, and the second has many likely ones.
EASY_PROMPT = "What is 17 plus 26? Answer with the number alone."
OPEN_PROMPT = "Invent a name for a fishing village, and say in one sentence what happened there."
# A text that is one token long. `checks.py` repeats it to make a prompt of a known length.
FILLER = " a"
# How often a probing request is sent before its failure stops the run.
TRIES = 3
# This many tokens let a model finish thinking about `EASY_PROMPT`.
THINKING_BUDGET = 1024
# The budget for a one-word answer. Some servers refuse a smaller one, or use up a few tokens before
# the word.
ONE_WORD_BUDGET = 16
# This many tokens show whether a request is accepted, and how its answer begins.
SHORT_BUDGET = 48
# A completion may have this many tokens that do not appear in its text, such as the stop token.
_SPECIAL_TOKENS = 2
# Ollama accepts these fields, but does not apply them.
OLLAMA_IGNORES = ["top_k", "min_p", "repetition_penalty", "repeat_penalty"]
# Prefixes of the request fields for llama.cpp samplers that we do not use, but that a user might.
_OTHER_SAMPLER_PREFIXES = ("dry_", "xtc_", "typical_p", "top_n_sigma")


class RefusedError(FailedRequestError):
    """The server will not take this request, however often it is asked."""


class _SwitchResult(NamedTuple):
    """How well one switch worked. Results compare as tuples, so `has_effect` matters most."""

    has_effect: bool
    """Whether the thinking was on or off as the user wants."""
    accepts_fields: bool
    """Whether the server accepted `temperature` and `logprobs` together with the switch."""

    def is_good_enough(self, thinking: bool) -> bool:
        """Return whether the switch has really set the thinking to `thinking`."""
        if thinking:
            return self.has_effect
        # An answer without thinking does not prove that the thinking is off, since a model may skip
        # it on an easy question. So we also require `accepts_fields`: OpenAI's reasoning models
        # accept `temperature` and `logprobs` only while their thinking is off.
        return self.has_effect and self.accepts_fields


class ServerProbe:
    """Sends probing requests to one server.

    A refused request is expected, and shows what the server does not support. Any other failure
    raises an `UspaceError`. Otherwise the user would pay for a run whose settings are unknown.

    Args:
        server: The server's client.
        common_fields: The fields that all of a run's requests have, such as `logprobs`.
        traits: What is already known of the server. The `find_` methods add to it.
    """

    def __init__(
        self, server: ChatClient, common_fields: Json, traits: ServerTraits | None = None
    ) -> None:
        self.server = server
        self.common_fields = common_fields
        self.traits = traits or ServerTraits()
        self._thinking_budget = THINKING_BUDGET  # Lowered if the server refuses so many tokens.

    def find_traits(self, thinking: bool | None, marker: str | None) -> ServerTraits:
        """Probe for all of the server's traits.

        If the server refuses every request, the traits are the defaults, except that `thinks` is
        what the user asked for.

        Args:
            thinking: Whether the user wants thinking on or off. None keeps the server's default.
            marker: The text that ends the thinking, if the user named one.
        """
        try:
            # The switch comes first, as it can decide which fields are taken. OpenAI's reasoning
            # models take `logprobs` and `temperature` only while their thinking is off.
            if thinking is not None:
                self.find_switch(thinking, marker)
            completion = self._find_fields_under_switch(self.traits.switch_fields(thinking))
        except RefusedError:
            return ServerTraits(thinks=bool(thinking))

        # `fingerprint` is the server's `system_fingerprint`, which identifies Ollama.
        ignored = list(OLLAMA_IGNORES) if completion.fingerprint == OLLAMA_FINGERPRINT else []
        with suppress(RefusedError):
            if "temperature" not in self.traits.refused and not self._repeats_at_zero(thinking):
                ignored.append("temperature")
        # The user's choice counts even if no switch had an effect on the easy question.
        thinks = _shows_thinking(completion, marker) if thinking is None else thinking
        caveat = self._logprobs_caveat(completion)
        return replace(self.traits, thinks=thinks, why_no_logprobs=caveat, ignored=ignored)

    def _logprobs_caveat(self, completion: Completion) -> str | None:
        """Say why the log-probabilities are missing or incomplete. None if they are complete.

        The user is shown this text after the heading "log-probabilities".
        """
        # `lacks` maps each missing signal to the reason. The signal "logprob" is a generated
        # token's log-probability, and "top_logprob" is computed from its likeliest alternatives.
        lacks = completion.lacks
        # `max_top_logprobs` is set only if the server allows fewer alternatives than we ask for.
        if self.traits.max_top_logprobs and "logprob" not in lacks:
            return f"with only the {self.traits.max_top_logprobs} most likely tokens"
        return lacks.get("logprob") or lacks.get("top_logprob")

    def find_fields(self) -> ServerTraits:
        """Probe only for which request fields the server takes, without any thinking switch."""
        try:
            self._find_fields_under_switch({})
        except RefusedError:
            return ServerTraits()
        return self.traits

    def find_switch(self, thinking: bool, marker: str | None = None) -> None:
        """Record in `traits` which of `THINKING_SWITCHES` sets the thinking as the user wants.

        The switches are tried in order until one is good enough. If none is, the one with the best
        `_SwitchResult` is still recorded. If none was accepted, None is recorded.

        Raises:
            RefusedError: If the server refuses even a bare request.
        """
        self._find_budget_field()
        self._find_thinking_budget(fields={})
        unswitched = self._try_switch({}, thinking, marker)
        works_without_switch = unswitched is not None and unswitched.is_good_enough(thinking)

        # We look for a switch even if none is needed for the easy question, since the model may
        # behave differently on harder ones.
        results = {}
        for name, fields_by_thinking in THINKING_SWITCHES.items():
            result = self._try_switch(fields_by_thinking[thinking], thinking, marker)
            if result is not None:  # The server accepts this switch.
                results[name] = result
                if result.is_good_enough(thinking):
                    break
            elif works_without_switch:
                break  # A switch is only a precaution here, so save the remaining requests.
        best_switch = max(results, key=lambda name: results[name], default=None)
        self.traits = replace(self.traits, switch=best_switch)

    def _try_switch(self, switch: Json, thinking: bool, marker: str | None) -> _SwitchResult | None:
        """Ask the easy question under a switch. Return None if the server refuses the switch.

        The switch is first sent with `temperature`, and the run's `logprobs` and template
        arguments. If the server refuses that request, the switch is sent alone.
        """
        names = ("logprobs", "chat_template_kwargs")
        fields = {name: self.common_fields[name] for name in names if name in self.common_fields}
        with_fields = merged_fields(switch, fields, {"temperature": 0.0})
        completion = self.try_easy(self._thinking_budget, with_fields)
        accepts_fields = completion is not None
        if completion is None:
            completion = self.try_easy(self._thinking_budget, switch)
        if completion is None:
            return None
        has_effect = _shows_thinking(completion, marker) == thinking
        return _SwitchResult(has_effect, accepts_fields)

    def _find_fields_under_switch(self, switch: Json) -> Completion:
        """Record in `traits` which fields the server accepts together with `switch`.

        Returns:
            The answer to the easy question, asked with all the accepted fields.
        """
        neutral = dict(NEUTRAL_SAMPLING_VALUES)
        # `extra_body` holds the fields that the user adds to every request.
        if any(name.startswith(_OTHER_SAMPLER_PREFIXES) for name in self.server.extra_body):
            # llama.cpp runs only the samplers that the field `samplers` lists. Our value for that
            # field omits the user's sampler, so sending the field would turn that sampler off.
            del neutral["samplers"]
        wanted = {**self.common_fields, "temperature": 0.0, "top_p": 1.0, "seed": 1, **neutral}

        # Most servers take all the fields, and then one request is enough.
        completion = self.try_easy(self._thinking_budget, merged_fields(switch, wanted))
        if not completion:
            self._find_budget_field()
            accepted = self._accepted_fields(wanted, switch)
            neutral = {name: accepted[name] for name in neutral if name in accepted}
            refused = [name for name in wanted if name not in accepted]
            self.traits = replace(self.traits, refused=refused)
            if accepted.get("top_logprobs") != wanted.get("top_logprobs"):
                # Record the server's lower limit, or None if the server refuses the field entirely.
                self.traits = replace(self.traits, max_top_logprobs=accepted.get("top_logprobs"))
            completion = self._find_thinking_budget(merged_fields(switch, accepted))
        self.traits = replace(self.traits, neutral=neutral)
        return completion

    def _find_budget_field(self) -> None:
        """Use `max_completion_tokens` instead of `max_tokens` if a bare request is refused.

        The first request uses the name in `traits`, so a repeated call keeps a name that works.

        Raises:
            RefusedError: If the server refuses both names.
        """
        if not self.try_easy(SHORT_BUDGET, {}):
            self.traits = replace(self.traits, budget_field="max_completion_tokens")
            self.send(EASY_PROMPT, SHORT_BUDGET, {})  # Raises if this name is refused too.

    def _accepted_fields(self, wanted: Json, switch: Json) -> Json:
        """Add the wanted fields to a request one at a time, and return those that are accepted."""
        accepted: Json = {}

        def takes(name: str, value: object) -> bool:
            fields = merged_fields(switch, accepted, {name: value})
            return self.try_easy(SHORT_BUDGET, fields) is not None

        for name, value in wanted.items():
            if takes(name, value):
                accepted[name] = value
            elif name == "top_k" and takes(name, 0):  # Some servers disable top-k with 0, not -1.
                accepted[name] = 0
            elif name == "top_logprobs" and takes(name, 1):
                accepted[name] = _largest_accepted(partial(takes, name), accepted=1, refused=value)
        return accepted

    def _repeats_at_zero(self, thinking: bool | None) -> bool:
        """Return whether two seeds give the same text at temperature 0, as greedy decoding must.

        Two empty texts give False: a run relies on the temperature only if it was seen to work.
        """
        # `request_fields` gives the switch and the neutral values, as a run would send them. It
        # gives None only before the fields are probed, so `or {}` is just for the type checker.
        switch_and_neutral = self.traits.request_fields(thinking) or {}
        fields = merged_fields(switch_and_neutral, self.common_fields, {"temperature": 0.0})
        texts = []
        for seed in (1, 2):
            completion = self.send_until_text(OPEN_PROMPT, SHORT_BUDGET, fields | {"seed": seed})
            texts.append((completion.reasoning or "") + completion.content)
        return texts[0] != "" and texts[0] == texts[1]

    def _find_thinking_budget(self, fields: Json) -> Completion:
        """Shrink `_thinking_budget` until the easy question is accepted, and return the answer.

        A server refuses a budget that does not fit in its model's context.
        """
        while self._thinking_budget > SHORT_BUDGET:
            completion = self.try_easy(self._thinking_budget, fields)
            if completion:
                return completion
            self._thinking_budget = max(SHORT_BUDGET, self._thinking_budget // 4)
        return self.send(EASY_PROMPT, SHORT_BUDGET, fields)

    def try_easy(self, budget: int, fields: Json) -> Completion | None:
        """Ask the easy question. Return None if the server refuses the budget or a field."""
        try:
            return self.send(EASY_PROMPT, budget, fields)
        except RefusedError:
            return None

    def send_until_text(self, prompt: str, budget: int, fields: Json) -> Completion:
        """Send a request. Retry with a larger budget if hidden thinking used up all the tokens."""
        completion = self.send(prompt, budget, fields)
        if completion.is_blank and completion.finish == "length":
            return self.send(prompt, self._thinking_budget, fields)
        return completion

    def send(self, prompt: str, budget: int, fields: Json, answer_start: str = "") -> Completion:
        """Send a probing request, without the fields that the server is known to refuse.

        Args:
            prompt: The user's message.
            budget: The most tokens to generate.
            fields: The request's other fields.
            answer_start: The text of an assistant message to add after the prompt, or "" for none.

        Raises:
            RefusedError: If the server refuses the request.
            UspaceError: If it fails in any other way, `TRIES` times.
        """
        messages = [{"role": "user", "content": prompt}]
        if answer_start:
            messages.append({"role": "assistant", "content": answer_start})
        sent = {self.traits.budget_field: budget, **self.traits.restrict_to_accepted(fields)}
        # `own_sampling` keeps the fields that the user adds to every request (`extra_body`) from
        # overriding our sampling and seed.
        body = self.server.body(messages, sent, own_sampling=True)
        for _ in range(TRIES):
            try:
                completion = self.server.complete(body)
            except FailedRequestError as error:
                if _is_refusal(error, sent):
                    raise RefusedError(str(error)) from None
                failure = error
                continue
            if completion.finish == "refused":
                raise RefusedError("a content filter has blocked it")
            return completion
        raise UspaceError(
            f"{self.server.base_url} failed on the short requests that find out what it does: "
            f"{failure}\nOnce it answers, run the same command again."
        )


def _largest_accepted(accepts: Callable[[int], bool], accepted: int, refused: int) -> int:
    """Find the largest accepted number by binary search between an accepted and a refused one."""
    while accepted + 1 < refused:
        middle = (accepted + refused + 1) // 2
        if accepts(middle):
            accepted = middle
        else:
            refused = middle
    return accepted


def _is_refusal(error: FailedRequestError, fields: Json) -> bool:
    """Return whether a failure means that the server will never take this request."""
    # The client has already retried an empty completion, so another try would not help.
    if isinstance(error, EmptyCompletionError):
        return True
    if error.status == 500:  # llama.cpp refuses a field with this status, and names the field.
        return any(name in str(error) for name in fields)
    return error.status in (400, 403, 422)  # Bad Request, Forbidden, Unprocessable Content.


def _shows_thinking(completion: Completion, marker: str | None) -> bool:
    """Return whether the model thought. The thinking may be inline, separate or hidden."""
    # If the user named a marker, look for it in the completion's whole text.
    if marker and marker in CompletionReader(marker=marker).text_with_markers(completion):
        return True
    if completion.reasoning and completion.reasoning.strip():
        return True
    # `reasoning` is "" if the server reported thinking without its text, for example as a token
    # count. It is None if the server reported no separate thinking.
    may_hide_thinking = completion.reasoning == ""
    # `length` includes any hidden tokens. Each visible token takes at least one byte of `content`.
    max_visible_tokens = len(completion.content.encode()) + _SPECIAL_TOKENS
    if may_hide_thinking and completion.length > max_visible_tokens:
        return True
    # Lastly, look for thinking within the content, such as a <think> block.
    content_only = replace(completion, reasoning=None)
    return CompletionReader().split(content_only).thinks
