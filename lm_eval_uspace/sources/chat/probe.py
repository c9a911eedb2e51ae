"""Find out how a server behaves from a few short requests, before a run pays for its answers.

`ServerProbe.find_traits` learns which request fields the server takes, how its thinking is
switched, and whether it follows the temperature. A run stores those findings. Two more checks are
repeated by each command: whether the log-probabilities are *raw* (the model's own, not scaled by
the temperature), and how long the server's context is.

A *neutral* value is one that turns a sampling option off, such as a penalty of 0.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache

from lm_eval_uspace.sources.chat.client import ChatClient
from lm_eval_uspace.sources.chat.completion import (
    Completion,
    EmptyCompletionError,
    FailedRequestError,
)
from lm_eval_uspace.sources.chat.consistency import OLLAMA
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.traits import SWITCHES, ServerTraits, merged_fields
from lm_eval_uspace.store.request_settings import NEUTRAL
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# The probing prompts. The first has a single short answer, and the second has many likely ones.
EASY_PROMPT = "What is 17 plus 26? Answer with the number alone."
OPEN_PROMPT = "Invent a name for a fishing village, and say in one sentence what happened there."
# One token, which is repeated to make a prompt of a known length.
FILLER = " a"
# A run is assumed to need a context of this many tokens plus its budget.
PROMPT_TOKENS = 5000
# How often a probing request is sent before its failure stops the run.
TRIES = 3
# Two reasons why a server's log-probabilities cannot be used.
SCALED = (
    "the server scales its log-probabilities by the temperature, so they are not the model's. "
    "SGLang gives those with SGLANG_RETURN_ORIGINAL_LOGPROB=1, and vLLM with its default "
    "--logprobs-mode"
)
UNTRIED = (
    "the server refused the requests that show whether the temperature scales its "
    "log-probabilities. At temperature 0 or 1 they can be used"
)
# Enough to think about the easy question to the end. A model that does not think stops long before.
THINKING_BUDGET = 1024
# Enough to see whether a request is accepted, and how its answer begins.
SHORT_BUDGET = 48
# Two passes in half precision give a log-probability within this of each other.
ROUNDING = 0.15
# How many of the likeliest tokens are compared between two requests.
_COMPARED_TOKENS = 5
# A completion of N bytes has at most N tokens, plus this many special ones.
_SPECIAL_TOKENS = 2
# Ollama accepts these fields, but does not apply them.
_OLLAMA_IGNORES = ["top_k", "min_p", "repetition_penalty", "repeat_penalty"]
# The beginnings of the fields for llama.cpp's further samplers.
_OTHER_SAMPLERS = ("dry_", "xtc_", "typical_p", "top_n_sigma")


class RefusedError(FailedRequestError):
    """The server will not take this request, however often it is asked."""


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
        self, server: ChatClient, common: Json, traits: ServerTraits | None = None
    ) -> None:
        self.server = server
        self.common = common
        self.traits = traits or ServerTraits()
        # These two checks send requests, so each probe caches their results.
        self.why_not_raw = cache(self._why_not_raw)
        self.window = cache(self._window)
        self._thinking_budget = THINKING_BUDGET

    def find_traits(self, thinking: bool | None, marker: str | None) -> ServerTraits:
        """Probe for all of the server's traits. One that refuses every request gets the defaults.

        Args:
            thinking: Whether the user wants thinking on or off. None leaves it as it is.
            marker: The text that ends the thinking, if the user named one.
        """
        try:
            completion = self._find_fields()
        except RefusedError:
            return ServerTraits(thinks=bool(thinking))
        with suppress(RefusedError):
            completion = self._find_switch(thinking, marker, completion)

        why_no_logprobs = completion.lacks.get("logprob") or completion.lacks.get("top_logprob")
        ignored = list(_OLLAMA_IGNORES) if completion.fingerprint == OLLAMA else []
        with suppress(RefusedError):
            if "temperature" not in self.traits.refused and not self._repeats_at_zero(thinking):
                ignored.append("temperature")
        thinks = _shows_thinking(completion, marker) if thinking is None else thinking
        return replace(self.traits, thinks=thinks, why_no_logprobs=why_no_logprobs, ignored=ignored)

    def find_fields(self) -> ServerTraits:
        """Probe only for which request fields the server takes."""
        try:
            self._find_fields()
        except RefusedError:
            return ServerTraits()
        return self.traits

    def _why_not_raw(self, sampling: Sampling) -> str | None:
        """Return why the log-probabilities under this sampling are not raw, or None if they are."""
        if "logprobs" not in self.common or "temperature" in self.traits.refused:
            return None
        # Even a server that scales may leave the values alone at temperature 0, and most do at 1.
        may_be_raw = sampling.temperature in (0, 1)
        try:
            at_one = self._first_token_logprobs(Sampling(temperature=1.0))
            at_half = self._first_token_logprobs(Sampling(temperature=0.5))
            if not _is_scaled(at_one, at_half):
                return None
            if not may_be_raw:
                return SCALED
            as_sampled = self._first_token_logprobs(sampling)
        except RefusedError:
            return None if may_be_raw else UNTRIED
        likeliest = _likeliest(at_one, among=at_one)
        gap = max(abs(at_one[token] - as_sampled.get(token, -math.inf)) for token in likeliest)
        return SCALED if gap > ROUNDING else None

    def _window(self, budget: int) -> int | None:
        """Return Ollama's context length if a run with this budget could exceed it, or else None.

        Other servers refuse a prompt that does not fit. Ollama cuts it to one token less than its
        context, and so a long prompt's token count reveals the context length.
        """
        is_ollama = all(name in self.traits.ignored for name in _OLLAMA_IGNORES)
        if not is_ollama:
            return None
        tokens_sent = PROMPT_TOKENS + budget
        try:
            completion = self._send(FILLER * tokens_sent, budget=1, fields={})
        except RefusedError:
            return None
        tokens_read = completion.prompt_length or 0
        return tokens_read + 1 if 0 < tokens_read < tokens_sent else None

    def _find_fields(self) -> Completion:
        """Record in `traits` which fields the server takes, and return a completion with them."""
        neutral = dict(NEUTRAL)
        if any(name.startswith(_OTHER_SAMPLERS) for name in self.server.extra_body):
            del neutral["samplers"]  # Our list would turn off the samplers that the user asks for.
        wanted = {**self.common, "temperature": 0.0, "top_p": 1.0, "seed": 1, **neutral}

        # Most servers take all the fields, and then one request is enough.
        completion = self._try(self._thinking_budget, wanted)
        if not completion:
            self._find_budget_field()
            accepted = self._accepted_fields(wanted)
            neutral = {name: accepted[name] for name in neutral if name in accepted}
            refused = [name for name in wanted if name not in accepted]
            self.traits = replace(self.traits, refused=refused)
            completion = self._send_with_largest_budget(accepted)
        self.traits = replace(self.traits, neutral=neutral)
        return completion

    def _find_budget_field(self) -> None:
        """Switch to the budget's other name if the server refuses even a bare request."""
        if not self._try(SHORT_BUDGET, {}):
            self.traits = replace(self.traits, budget_field="max_completion_tokens")
            self._send(
                EASY_PROMPT, SHORT_BUDGET, {}
            )  # This raises RefusedError if that does not help.

    def _accepted_fields(self, wanted: Json) -> Json:
        """Add the wanted fields to a request one at a time, and return those that are accepted."""
        accepted: Json = {}
        for name, value in wanted.items():
            # Some hosts turn top-k off only with 0, and not with -1.
            candidates = (value, 0) if name == "top_k" else (value,)
            for candidate in candidates:
                if self._try(SHORT_BUDGET, accepted | {name: candidate}):
                    accepted[name] = candidate
                    break
        return accepted

    def _find_switch(
        self, thinking: bool | None, marker: str | None, unswitched: Completion
    ) -> Completion:
        """Record in `traits` which of `SWITCHES` turns the thinking on or off as the user wants.

        That is the first switch that has the effect, or else the first that the server accepts.

        Returns:
            The completion under that switch, or `unswitched` if there is none.
        """
        if thinking is None:
            self.traits = replace(self.traits, switch=None)
            return unswitched
        best_switch = None
        best_completion = unswitched
        for name, switch in SWITCHES.items():
            fields = merged_fields(
                switch[bool(thinking)], self.common, {"temperature": 0.0, "seed": 1}
            )
            completion = self._try(self._thinking_budget, fields)
            if not completion:
                if _shows_thinking(unswitched, marker) == thinking:
                    break  # The server behaves as wanted without a switch.
                continue
            has_effect = _shows_thinking(completion, marker) == thinking
            if has_effect or best_switch is None:
                best_switch = name
                best_completion = completion
            if has_effect:
                break
        self.traits = replace(self.traits, switch=best_switch)
        return best_completion

    def _repeats_at_zero(self, thinking: bool | None) -> bool:
        """Return whether two seeds give the same text at temperature 0, as greedy decoding must."""
        fields = merged_fields(
            self.traits.request_fields(thinking) or {}, self.common, {"temperature": 0.0}
        )
        texts = []
        for seed in (1, 2):
            completion = self._send(OPEN_PROMPT, SHORT_BUDGET, fields | {"seed": seed})
            texts.append((completion.reasoning or "") + completion.content)
        return texts[0] != "" and texts[0] == texts[1]

    def _first_token_logprobs(self, sampling: Sampling) -> dict[str, float]:
        """Return the likeliest first tokens under this sampling, with their log-probabilities."""
        probe_fields = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or None,
            # Ask for two tokens if the run asks for none: their difference shows the scale best.
            "top_logprobs": self.common.get("top_logprobs") or 2,
            "seed": 1,
        }
        fields = merged_fields(self.traits.neutral or {}, self.common, probe_fields)
        with suppress(RefusedError):
            return self._send(OPEN_PROMPT, budget=1, fields=fields).first_top
        return self._send(
            OPEN_PROMPT, SHORT_BUDGET, fields
        ).first_top  # Some hosts have a minimum budget.

    def _send_with_largest_budget(self, fields: Json) -> Completion:
        """Ask the easy question, and shrink the budget until a short context can take it."""
        while self._thinking_budget > SHORT_BUDGET:
            completion = self._try(self._thinking_budget, fields)
            if completion:
                return completion
            self._thinking_budget = max(SHORT_BUDGET, self._thinking_budget // 4)
        return self._send(EASY_PROMPT, SHORT_BUDGET, fields)

    def _try(self, budget: int, fields: Json) -> Completion | None:
        """Ask the easy question. Return None if the server refuses the budget or a field."""
        try:
            return self._send(EASY_PROMPT, budget, fields)
        except RefusedError:
            return None

    def _send(self, prompt: str, budget: int, fields: Json) -> Completion:
        """Send a probing request, without the fields that the server is known to refuse.

        Raises:
            RefusedError: If the server refuses the request.
            UspaceError: If it fails in any other way, `TRIES` times.
        """
        allowed = {name: value for name, value in fields.items() if name not in self.traits.refused}
        sent = {self.traits.budget_field: budget, **allowed}
        body = self.server.body([{"role": "user", "content": prompt}], sent, own_sampling=True)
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
    # Hidden thinking shows as more tokens than the content can account for.
    max_visible_tokens = len(completion.content.encode()) + _SPECIAL_TOKENS
    if completion.reasoning == "" and completion.length > max_visible_tokens:
        return True
    content_only = replace(completion, reasoning=None)
    return CompletionReader().split(content_only).thinks


def _is_scaled(at_one: dict[str, float], at_half: dict[str, float]) -> bool:
    """Return whether log-probabilities at temperatures 1 and 0.5 show scaling by the temperature.

    Raw values are equal at both. Scaled values lie twice as far apart at 0.5.
    """
    shared = _likeliest(at_one, among=at_one.keys() & at_half.keys())
    if not shared:
        return False
    lowest, highest = shared[0], shared[-1]
    spread_at_one = at_one[highest] - at_one[lowest]
    if spread_at_one > ROUNDING:
        ratio = (at_half[highest] - at_half[lowest]) / spread_at_one
        return 1.5 < ratio < 2.5
    # The tokens are too close together for a ratio, so see whether the likeliest one moved.
    return abs(at_one[highest] - at_half[highest]) > ROUNDING


def _likeliest(logprobs: dict[str, float], among: Iterable[str]) -> list[str]:
    """Return the few likeliest of these tokens, with the likeliest last."""
    return sorted(among, key=lambda token: logprobs[token])[-_COMPARED_TOKENS:]
