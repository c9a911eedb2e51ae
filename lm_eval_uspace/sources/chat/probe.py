"""Find out how a server behaves from a few short requests, before a run pays for its answers.

`ServerProbe.find_traits` learns how the server's thinking is switched, which request fields it
takes, and whether it follows the temperature. A run stores those findings. The module `checks` has
the further trials that each command repeats.

A *neutral* value is one that turns a sampling option off, such as a penalty of 0. A *switch* is
a set of request fields that turns the thinking on or off, such as `reasoning_effort`. The findings
are called the server's *traits*.
"""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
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
# One token, which is repeated to make a prompt of a known length.
FILLER = " a"
# How often a probing request is sent before its failure stops the run.
TRIES = 3
# Enough to think about the easy question to the end. A model that does not think stops long before.
THINKING_BUDGET = 1024
# The budget for a one-word answer. Some hosts refuse less, or spend tokens before the word.
ONE_WORD_BUDGET = 16
# Enough to see whether a request is accepted, and how its answer begins.
SHORT_BUDGET = 48
# A completion of N bytes has at most N tokens, plus this many special ones.
_SPECIAL_TOKENS = 2
# Ollama accepts these fields, but does not apply them.
OLLAMA_IGNORES = ["top_k", "min_p", "repetition_penalty", "repeat_penalty"]
# The beginnings of the fields for llama.cpp's further samplers.
_OTHER_SAMPLERS = ("dry_", "xtc_", "typical_p", "top_n_sigma")


class RefusedError(FailedRequestError):
    """The server will not take this request, however often it is asked."""


class _SwitchResult(NamedTuple):
    """How well a server answered under one switch for thinking. The larger tuple is the better."""

    has_effect: bool
    """Whether the model thought, or did not, as the user wants."""
    keeps_fields: bool
    """Whether the server also took the temperature and the request for log-probabilities."""


class ServerProbe:
    """Sends probing requests to one server.

    A refused request is a finding. Any other failure raises an `UspaceError`, since a run that
    went on would be paid for under settings that nobody knows.

    Args:
        server: The server's client.
        common: The fields that all of a run's requests have, such as `logprobs`.
        traits: What is already known of the server. The `find_` methods add to it.
    """

    def __init__(
        self, server: ChatClient, common_fields: Json, traits: ServerTraits | None = None
    ) -> None:
        self.server = server
        self.common_fields = common_fields
        self.traits = traits or ServerTraits()
        self._thinking_budget = THINKING_BUDGET

    def find_traits(self, thinking: bool | None, marker: str | None) -> ServerTraits:
        """Probe for all of the server's traits. One that refuses every request gets the defaults.

        Args:
            thinking: Whether the user wants thinking on or off. None leaves it as it is.
            marker: The text that ends the thinking, if the user named one.
        """
        try:
            # The switch comes first, as it can decide which fields are taken. OpenAI's reasoning
            # models take `logprobs` and `temperature` only while their thinking is off.
            if thinking is not None:
                self.find_switch(thinking, marker)
            completion = self._find_fields(self.traits.switch_fields(thinking))
        except RefusedError:
            return ServerTraits(thinks=bool(thinking))

        # `lacks` maps each missing signal to the reason: `logprob` for the generated tokens' own
        # values, and `top_logprob` for those of the likeliest alternatives.
        why_no_logprobs = completion.lacks.get("logprob") or completion.lacks.get("top_logprob")
        if self.traits.max_top_logprobs and "logprob" not in completion.lacks:
            # The tokens' own values are there, but the host lists fewer alternatives than we need.
            why_no_logprobs = f"with only the {self.traits.max_top_logprobs} most likely tokens"
        # `fingerprint` is the server's `system_fingerprint`, by which Ollama names itself.
        ignored = list(OLLAMA_IGNORES) if completion.fingerprint == OLLAMA_FINGERPRINT else []
        with suppress(RefusedError):
            if "temperature" not in self.traits.refused and not self._repeats_at_zero(thinking):
                ignored.append("temperature")
        thinks = _shows_thinking(completion, marker) if thinking is None else thinking
        return replace(self.traits, thinks=thinks, why_no_logprobs=why_no_logprobs, ignored=ignored)

    def find_fields(self) -> ServerTraits:
        """Probe only for which request fields the server takes."""
        try:
            self._find_fields(switch={})
        except RefusedError:
            return ServerTraits()
        return self.traits

    def find_switch(self, thinking: bool, marker: str | None = None) -> None:
        """Record in `traits` which of `THINKING_SWITCHES` sets the thinking as the user wants.

        That is the first switch that has the effect and lets the server take our fields. Failing
        that, it is the first that has the effect, or else the first that the server accepts.

        Raises:
            RefusedError: If the server refuses even a bare request.
        """
        self._find_budget_field()
        self._find_thinking_budget(fields={})
        unswitched = self._try_switch({}, thinking, marker)
        is_already_as_wanted = unswitched is not None and unswitched.has_effect
        takes_our_fields = unswitched is not None and unswitched.keeps_fields
        # If thinking is wanted and seen, no switch is needed. If it is not wanted, seeing none is
        # not enough, since the model may think only on harder questions. Servers refuse
        # `logprobs` and `temperature` for such a model, so the server must take those too.
        needs_no_switch = is_already_as_wanted and (thinking or takes_our_fields)

        results = {}
        for name, switch in THINKING_SWITCHES.items():
            result = self._try_switch(switch[thinking], thinking, marker)
            if result is None:  # The server refuses this switch.
                # The thinking is as wanted without a switch, so try no further ones.
                if needs_no_switch:
                    break
                continue
            results[name] = result
            # Stop at the first switch that works and keeps our fields. If thinking is wanted,
            # working is enough, since a server may then refuse our fields under every switch.
            if result.has_effect and (result.keeps_fields or thinking):
                break
        best_switch = max(results, key=lambda name: results[name], default=None)
        self.traits = replace(self.traits, switch=best_switch)

    def _try_switch(self, switch: Json, thinking: bool, marker: str | None) -> _SwitchResult | None:
        """Ask the easy question under a switch, first with our fields, and if refused without.

        Return None if the server refuses the switch even alone.
        """
        names = ("logprobs", "chat_template_kwargs")
        fields = {name: self.common_fields[name] for name in names if name in self.common_fields}
        with_fields = merged_fields(switch, fields, {"temperature": 0.0})
        completion = self.try_easy(self._thinking_budget, with_fields)
        keeps_fields = completion is not None
        if completion is None:
            completion = self.try_easy(self._thinking_budget, switch)
        if completion is None:
            return None
        return _SwitchResult(_shows_thinking(completion, marker) == thinking, keeps_fields)

    def _find_fields(self, switch: Json) -> Completion:
        """Record in `traits` which fields the server takes beside those of the thinking's `switch`.

        Returns:
            The answer to the easy question under all of those fields.
        """
        neutral = dict(NEUTRAL_SAMPLING_VALUES)
        if any(name.startswith(_OTHER_SAMPLERS) for name in self.server.extra_body):
            # `samplers` lists the sampling steps that llama.cpp runs. Ours lacks the user's.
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
                self.traits = replace(self.traits, max_top_logprobs=accepted.get("top_logprobs"))
            completion = self._find_thinking_budget(merged_fields(switch, accepted))
        self.traits = replace(self.traits, neutral=neutral)
        return completion

    def _find_budget_field(self) -> None:
        """Switch to the budget's other name if the server refuses even a bare request.

        Raises:
            RefusedError: If the other name does not help.
        """
        if not self.try_easy(SHORT_BUDGET, {}):
            self.traits = replace(self.traits, budget_field="max_completion_tokens")
            self.send(EASY_PROMPT, SHORT_BUDGET, {})

    def _accepted_fields(self, wanted: Json, switch: Json) -> Json:
        """Add the wanted fields to a request one at a time, and return those that are accepted."""
        accepted: Json = {}

        def takes(name: str, value: object) -> bool:
            fields = merged_fields(switch, accepted, {name: value})
            return self.try_easy(SHORT_BUDGET, fields) is not None

        for name, value in wanted.items():
            if takes(name, value):
                accepted[name] = value
            elif name == "top_k" and takes(name, 0):  # Some hosts turn it off with 0, not -1.
                accepted[name] = 0
            elif name == "top_logprobs" and takes(name, 1):
                # A binary search for the smallest value that the host refuses. The key is False
                # for the values that it takes and True from there on, so find the first True.
                too_many = bisect_left(
                    range(value), True, lo=2, key=lambda top: not takes("top_logprobs", top)
                )
                accepted[name] = too_many - 1
        return accepted

    def _repeats_at_zero(self, thinking: bool | None) -> bool:
        """Return whether two seeds give the same text at temperature 0, as greedy decoding must."""
        fields = merged_fields(
            self.traits.request_fields(thinking) or {}, self.common_fields, {"temperature": 0.0}
        )
        texts = []
        for seed in (1, 2):
            completion = self.send_until_text(OPEN_PROMPT, SHORT_BUDGET, fields | {"seed": seed})
            texts.append((completion.reasoning or "") + completion.content)
        return texts[0] != "" and texts[0] == texts[1]

    def _find_thinking_budget(self, fields: Json) -> Completion:
        """Ask the easy question, and shrink the budget until a short context can take it."""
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
        """Send a request, and again with more tokens if the budget ends inside hidden thinking."""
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
            answer_start: If not empty, a last message of the model's with this text follows.

        Raises:
            RefusedError: If the server refuses the request.
            UspaceError: If it fails in any other way, `TRIES` times.
        """
        messages = [{"role": "user", "content": prompt}]
        if answer_start:
            messages.append({"role": "assistant", "content": answer_start})
        sent = {self.traits.budget_field: budget, **self.traits.without_refused(fields)}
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


def _is_refusal(error: FailedRequestError, fields: Json) -> bool:
    """Return whether a failure means that the server will never take this request."""
    if isinstance(error, EmptyCompletionError):  # The client has already repeated it.
        return True
    if error.status == 500:  # llama.cpp refuses a field with this status, and names the field.
        return any(name in str(error) for name in fields)
    return error.status in (400, 403, 422)


def _shows_thinking(completion: Completion, marker: str | None) -> bool:
    """Return whether a completion has thinking, in its content, separately or hidden."""
    # A marker that the user names counts only if the model wrote it.
    if marker and marker in CompletionReader(marker=marker).text_with_markers(completion):
        return True
    if completion.reasoning and completion.reasoning.strip():
        return True
    # `reasoning` is "" if the server may have hidden the thinking. That shows as more tokens than
    # the content can account for.
    max_visible_tokens = len(completion.content.encode()) + _SPECIAL_TOKENS
    if completion.reasoning == "" and completion.length > max_visible_tokens:
        return True
    content_only = replace(completion, reasoning=None)
    return CompletionReader().split(content_only).thinks
