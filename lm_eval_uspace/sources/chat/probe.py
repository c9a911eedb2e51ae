"""A few short requests that find out what a server does, before a run pays for its answers."""

import math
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
from lm_eval_uspace.sources.chat.traits import NEUTRAL, SWITCHES, ServerTraits, merged_fields
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

EASY = "What is 17 plus 26? Answer with the number alone."
OPEN = "Invent a name for a fishing village, and say in one sentence what happened there."
FILLER = " a"
# With the budget, the context that a run is taken to need.
PROMPT_TOKENS = 5000
TRIES = 3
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
THINKING_BUDGET, SHORT_BUDGET = 1024, 48
# Two passes in half precision give a log-probability within this of each other.
ROUNDING = 0.15
_OLLAMA_IGNORES = ["top_k", "min_p", "repetition_penalty", "repeat_penalty"]
_OTHER_SAMPLERS = ("dry_", "xtc_", "typical_p", "top_n_sigma")


class RefusedError(FailedRequestError):
    """The server will not take this request, however often it is asked."""


class ServerProbe:
    """Asks one server. `common` are the fields of all of a run's requests, such as `logprobs`.

    A refusal is a finding. Any other failure is none, and so is an error: a run that went on
    would be paid for under settings that nobody knows.
    """

    def __init__(
        self, server: ChatClient, common: Json, traits: ServerTraits | None = None
    ) -> None:
        self.server, self.common, self.traits = server, common, traits or ServerTraits()
        self.why_not_raw = cache(self._why_not_raw)
        self.window = cache(self._window)
        self._thinking_budget = THINKING_BUDGET

    def find_traits(self, thinking: bool | None, marker: str | None) -> ServerTraits:
        """`thinking` and `marker` are the user's. A server that refuses all shows nothing."""
        try:
            reply = self._find_fields()
        except RefusedError:
            return ServerTraits(thinks=bool(thinking))
        with suppress(RefusedError):
            reply = self._find_switch(thinking, marker, reply)
        why = reply.lacks.get("logprob") or reply.lacks.get("top_logprob")
        ignored = _OLLAMA_IGNORES if reply.fingerprint == OLLAMA else []
        with suppress(RefusedError):
            if "temperature" not in self.traits.refused and not self._repeats_at_zero(thinking):
                ignored = [*ignored, "temperature"]
        thinks = _thinks(reply, marker) if thinking is None else thinking
        return replace(self.traits, thinks=thinks, why_no_logprobs=why, ignored=ignored)

    def find_fields(self) -> ServerTraits:
        """Only which fields it takes."""
        with suppress(RefusedError):
            self._find_fields()
            return self.traits
        return ServerTraits()

    def _why_not_raw(self, sampling: Sampling) -> str | None:
        """Why its log-probabilities under this sampling are not the model's own, if so."""
        if "logprobs" not in self.common or "temperature" in self.traits.refused:
            return None
        # Some servers leave the values alone when they decode greedily, and most do at 1.
        may_be_raw = sampling.temperature in (0, 1)
        try:
            raw, halved = (self._first_top(Sampling(temperature=t)) for t in (1.0, 0.5))
            if not _is_scaled(raw, halved):
                return None
            own = self._first_top(sampling) if may_be_raw else {}
        except RefusedError:
            return None if may_be_raw else UNTRIED
        likeliest = sorted(raw, key=raw.__getitem__)[-5:]
        gap = max(abs(raw[token] - own.get(token, -math.inf)) for token in likeliest)
        return SCALED if gap > ROUNDING else None

    def _window(self, budget: int) -> int | None:
        """Ollama's context, if this budget can pass it. Other servers refuse what does not fit."""
        if not set(_OLLAMA_IGNORES) <= set(self.traits.ignored):
            return None
        sent = PROMPT_TOKENS + budget
        with suppress(RefusedError):
            read = self._ask(FILLER * sent, 1, {}).prompt_length or 0
            return read + 1 if 0 < read < sent else None
        return None

    def _find_fields(self) -> Completion:
        """Mostly a server takes them all. If not, they are tried one at a time."""
        neutral = dict(NEUTRAL)
        if any(name.startswith(_OTHER_SAMPLERS) for name in self.server.extra_body):
            del neutral["samplers"]  # It would turn off those that the user asks for.
        wanted = {**self.common, "temperature": 0.0, "top_p": 1.0, "seed": 1, **neutral}
        if not (reply := self._try(self._thinking_budget, wanted)):
            if not self._try(SHORT_BUDGET, {}):
                self.traits = replace(self.traits, budget_field="max_completion_tokens")
                self._ask(EASY, SHORT_BUDGET, {})
            taken: Json = {}
            for name, value in wanted.items():
                # Some hosts turn top-k off with 0 alone.
                values = (value, 0) if name == "top_k" else (value,)
                fitting = (one for one in values if self._try(SHORT_BUDGET, taken | {name: one}))
                if (found := next(fitting, None)) is not None:
                    taken[name] = found
            neutral = {name: taken[name] for name in neutral if name in taken}
            self.traits = replace(self.traits, refused=[one for one in wanted if one not in taken])
            reply = self._with_room_to_think(taken)
        self.traits = replace(self.traits, neutral=neutral)
        return reply

    def _find_switch(
        self, thinking: bool | None, marker: str | None, plain: Completion
    ) -> Completion:
        """The first switch that has its effect, or else the first that is taken, with its reply."""
        replies = {}
        for name, fields in SWITCHES.items() if thinking is not None else ():
            asked = merged_fields(
                fields[bool(thinking)], self.common, {"temperature": 0.0, "seed": 1}
            )
            if reply := self._try(self._thinking_budget, asked):
                replies[name] = reply
                if _thinks(reply, marker) == thinking:
                    replies = {name: reply}
                    break
            elif _thinks(plain, marker) == thinking:
                break
        self.traits = replace(self.traits, switch=next(iter(replies), None))
        return next(iter(replies.values()), plain)

    def _repeats_at_zero(self, thinking: bool | None) -> bool:
        fields = merged_fields(
            self.traits.request_fields(thinking) or {}, self.common, {"temperature": 0.0}
        )
        first, second = (self._ask(OPEN, SHORT_BUDGET, fields | {"seed": seed}) for seed in (1, 2))
        texts = {(one.reasoning or "") + one.content for one in (first, second)}
        return len(texts) == 1 and all(texts)

    def _first_top(self, sampling: Sampling) -> dict[str, float]:
        asked = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or None,
        }
        # A difference between two tokens shows the scale best.
        top = {"top_logprobs": self.common.get("top_logprobs") or 2, "seed": 1}
        fields = merged_fields(self.traits.neutral or {}, self.common, asked, top)
        with suppress(RefusedError):
            return self._ask(OPEN, 1, fields).first_top
        return self._ask(OPEN, SHORT_BUDGET, fields).first_top  # Some hosts have a least budget.

    def _with_room_to_think(self, fields: Json) -> Completion:
        """A server with a short context refuses the usual budget."""
        while self._thinking_budget > SHORT_BUDGET:
            if reply := self._try(self._thinking_budget, fields):
                return reply
            self._thinking_budget = max(SHORT_BUDGET, self._thinking_budget // 4)
        return self._ask(EASY, SHORT_BUDGET, fields)

    def _try(self, budget: int, fields: Json) -> Completion | None:
        """None if the server refuses one of these fields."""
        with suppress(RefusedError):
            return self._ask(EASY, budget, fields)
        return None

    def _ask(self, prompt: str, budget: int, fields: Json) -> Completion:
        taken = {name: value for name, value in fields.items() if name not in self.traits.refused}
        asked = {self.traits.budget_field: budget, **taken}
        body = self.server.body([{"role": "user", "content": prompt}], asked, own_sampling=True)
        for _ in range(TRIES):
            try:
                reply = self.server.complete(body)
            except FailedRequestError as error:
                if _is_refusal(error, asked):
                    raise RefusedError(str(error)) from None
                failure = error
                continue
            if reply.finish == "refused":
                raise RefusedError("a content filter has blocked it")
            return reply
        raise UspaceError(
            f"{self.server.base_url} failed on the short requests that find out what it does: "
            f"{failure}\nOnce it answers, run the same command again."
        )


def _is_refusal(error: FailedRequestError, fields: Json) -> bool:
    """llama.cpp refuses a field with status 500, and an empty reply has been asked for again."""
    names_one = error.status == 500 and any(name in str(error) for name in fields)
    return error.status in (400, 403, 422) or names_one or isinstance(error, EmptyCompletionError)


def _thinks(reply: Completion, marker: str | None) -> bool:
    """A marker that the user names counts only where it is written."""
    reader = CompletionReader(marker=marker)
    if marker and marker in reader.written(reply):
        return True
    has_hidden = reply.reasoning == "" and reply.length > len(reply.content.encode()) + 2
    return (
        bool((reply.reasoning or "").strip())
        or has_hidden
        or CompletionReader().split(replace(reply, reasoning=None))[0]
    )


def _is_scaled(raw: dict[str, float], halved: dict[str, float]) -> bool:
    """At half the temperature, scaled values lie twice as far apart."""
    shared = sorted(raw.keys() & halved.keys(), key=raw.__getitem__)[-5:]
    if not shared:
        return False
    first, last = shared[-1], shared[0]
    if (spread := raw[first] - raw[last]) > ROUNDING:
        return 1.5 < (halved[first] - halved[last]) / spread < 2.5
    return abs(raw[first] - halved[first]) > ROUNDING
