"""Trials of a server that each command repeats, as the server may be restarted between commands.

`RequestBuilder` runs a check when it first needs the result, and no run stores it. The main one
finds whether the log-probabilities are *raw*: the model's own, and not scaled by the temperature.

A server's *traits* are the request fields that it takes or ignores, as `ServerProbe` found them. A
*top list* holds the likeliest tokens at one step, and `first_top` is that of the first token. The
*easy question* has one short answer, and the *open question* has many likely ones.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property

from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.probe import (
    EASY_PROMPT,
    FILLER,
    OLLAMA_IGNORES,
    ONE_WORD_BUDGET,
    OPEN_PROMPT,
    SHORT_BUDGET,
    RefusedError,
    ServerProbe,
)
from lm_eval_uspace.sources.chat.traits import CONTINUE_MESSAGE_FIELDS, merged_fields
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.utils.files import Json

# A run is assumed to need a context of this many tokens plus its budget.
PROMPT_TOKENS = 5000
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
# Two passes in half precision give a log-probability within this of each other.
ROUNDING = 0.15
# How many of the likeliest tokens are compared between two requests.
_COMPARED_TOKENS = 5
# The start of an answer that the server is asked to continue. It is one token in any vocabulary.
_ANSWER_START = "The"
# That start adds at least this many tokens to a prompt if the server ends its turn and opens
# another: itself, the end of the turn, and the role of the next.
_CLOSED_TURN_TOKENS = 3


class ServerChecks:
    """Checks on one server whose traits are known. Each sends its requests once.

    Args:
        probe: Sends the requests, and has the traits and the fields that all requests have.
        thinking: Whether the user wants thinking on or off. None leaves it as it is.
    """

    def __init__(self, probe: ServerProbe, thinking: bool | None) -> None:
        self._probe = probe
        self._traits = probe.traits
        # The fields of the run's own requests, but with a fixed seed.
        self._fields = merged_fields(
            self._traits.request_fields(thinking) or {}, probe.common_fields, {"seed": 1}
        )
        # Callers use these two, which remember their result for each argument.
        self.why_logprobs_not_raw = cache(self._why_logprobs_not_raw)
        self.context_window = cache(self._context_window)

    def _why_logprobs_not_raw(self, sampling: Sampling) -> str | None:
        """Return why the log-probabilities under this sampling are not raw, or None if they are."""
        # There is nothing to check if the run asks for no values, or cannot set a temperature.
        if "logprobs" not in self._fields or "temperature" in self._traits.refused:
            return None
        # Even a server that scales may leave the values alone at temperature 0, and most do at 1.
        may_be_raw = sampling.temperature in (0, 1)
        try:
            at_one = self._open_answer(Sampling(temperature=1.0)).first_top
            at_half = self._open_answer(Sampling(temperature=0.5)).first_top
            if not _is_scaled(at_one, at_half):
                return None
            if not may_be_raw:
                return SCALED
            as_sampled = self._open_answer(sampling).first_top
        except RefusedError:
            return None if may_be_raw else UNTRIED
        # The server scales, and the run's temperature is 0 or 1. The values in `at_one` are the
        # model's own, since scaling by 1 changes nothing. See whether the run's sampling gives the
        # same.
        likeliest = _likeliest(at_one, among=at_one)
        gap = max(abs(at_one[token] - as_sampled.get(token, -math.inf)) for token in likeliest)
        return SCALED if gap > ROUNDING else None

    @cached_property
    def trusts_bare_zeros(self) -> bool:
        """Whether log-probabilities of 0 that come with no top list mean a certain answer.

        They do if the run asks for no top lists, and the server gives real values on a question
        that has many likely answers.
        """
        # `without_refused` drops the fields that the server refuses, and leaves what is really
        # sent.
        if self._traits.without_refused(self._fields).get("top_logprobs"):
            return False
        try:
            logprobs = self._open_answer(Sampling(temperature=1.0)).logprob or []
        except RefusedError:
            return False
        # Skip the first token: under speculative decoding it is real even if the rest are made up.
        return any(value < 0 for value in logprobs[1:])

    def _open_answer(self, sampling: Sampling) -> Completion:
        """Return the first few tokens of an answer to the open question, under this sampling."""
        sampling_fields: Json = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or None,
            # Ask for a top list of two if the run asks for none: the difference between two values
            # shows the scale best.
            "top_logprobs": self._fields.get("top_logprobs") or 2,
        }
        fields = merged_fields(self._fields, sampling_fields)
        with suppress(RefusedError):  # Some hosts have a larger minimum budget.
            return self._probe.send_until_text(OPEN_PROMPT, ONE_WORD_BUDGET, fields)
        return self._probe.send(OPEN_PROMPT, SHORT_BUDGET, fields)

    def _context_window(self, budget: int) -> int | None:
        """Return Ollama's context length if a run with this budget could exceed it, or else None.

        Other servers refuse a prompt that does not fit. Ollama cuts it to one token less than its
        context, and so a long prompt's token count reveals the context length.
        """
        # The probe records this set of ignored fields only for Ollama.
        is_ollama = all(name in self._traits.ignored for name in OLLAMA_IGNORES)
        if not is_ollama:
            return None
        tokens_sent = PROMPT_TOKENS + budget  # Each `FILLER` is one token.
        try:
            completion = self._probe.send(FILLER * tokens_sent, budget=1, fields={})
        except RefusedError:
            return None
        tokens_read = completion.prompt_length or 0
        return tokens_read + 1 if 0 < tokens_read < tokens_sent else None

    @cached_property
    def can_continue(self) -> bool:
        """Whether the server goes on from the start of an answer given `CONTINUE_MESSAGE_FIELDS`.

        Those fields say to continue the last message, and to open no new turn. Many servers accept
        and ignore them, so True needs a sign that they work.
        """
        continued = self._continued
        if continued is None:
            return False

        # The first sign: the prompt is shorter than one in which the model's turn is ended.
        not_continuing = CONTINUE_MESSAGE_FIELDS | {"continue_final_message": False}
        closed = self._try_answer_start(not_continuing)
        prompt_length = continued.prompt_length or 0
        if closed and 0 < prompt_length < (closed.prompt_length or 0):
            return True

        # llama.cpp continues whatever the fields say. Like vLLM, it shows that it knows them by
        # refusing a request both to continue the turn and to open a new one.
        if (
            self._try_answer_start(CONTINUE_MESSAGE_FIELDS | {"add_generation_prompt": True})
            is None
        ):
            return True

        # Otherwise, see how many tokens the answer's start has added to the prompt. Several mean
        # that the server ended the model's turn and opened another.
        question_alone = self._probe.send(EASY_PROMPT, ONE_WORD_BUDGET, self._fields)
        added_tokens = prompt_length - (question_alone.prompt_length or 0)
        if closed is None or added_tokens >= _CLOSED_TURN_TOKENS:
            return False

        # The counts show nothing, and may be estimates. The last sign: `continue_final_message`
        # changes the answer, and not by chance, as each request gives its answer a second time.
        if continued.content == closed.content:
            return False
        for first, fields in ((continued, CONTINUE_MESSAGE_FIELDS), (closed, not_continuing)):
            second = self._try_answer_start(fields)
            if second is None or second.content != first.content:
                return False
        return True

    @property
    def echoes_answer_start(self) -> bool:
        """Whether the server repeats the start that it continues in its text, as llama.cpp does."""
        return self._continued is not None and self._continued.content.startswith(_ANSWER_START)

    @cached_property
    def _continued(self) -> Completion | None:
        """What the server makes of a request to continue an answer. None if it refuses that."""
        return self._try_answer_start(CONTINUE_MESSAGE_FIELDS)

    def _try_answer_start(self, continuation_fields: Json) -> Completion | None:
        """Send the easy question with the start of an answer. Return None if that is refused."""
        fields = merged_fields(self._fields, {"temperature": 0.0}, continuation_fields)
        try:
            return self._probe.send(EASY_PROMPT, ONE_WORD_BUDGET, fields, _ANSWER_START)
        except RefusedError:
            return None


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
        return 1.5 < ratio < 2.5  # About 2, with room for rounding.
    # The tokens are too close together for a ratio, so see whether the likeliest one moved.
    return abs(at_one[highest] - at_half[highest]) > ROUNDING


def _likeliest(logprobs: dict[str, float], among: Iterable[str]) -> list[str]:
    """Return the few likeliest of these tokens, with the likeliest last."""
    return sorted(among, key=lambda token: logprobs[token])[-_COMPARED_TOKENS:]
