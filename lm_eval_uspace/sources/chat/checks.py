"""Check how a chat server behaves, by sending it a few trial requests.

`RequestBuilder` runs a check when it first needs the result. Results are never saved to disk,
because the server may be restarted between commands. The main check finds out whether the
log-probabilities are *raw*, which means that the server has not scaled them by the temperature.

A server's *traits* are the request fields that it takes or ignores, as `ServerProbe` found them. A
*top list* holds the likeliest tokens at one step, and `first_top` is that of the first token. The
*easy question* has one short answer, and the *open question* has many likely ones.
"""

import math
from collections.abc import Iterable
from functools import cache, cached_property

from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.consistency import window_from_half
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

# The prompt length that we assume when we check whether a run fits the server's context window.
# The number is just a choice.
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
# The most by which half-precision rounding makes a log-probability differ between two requests.
ROUNDING = 0.15
# How many of the likeliest tokens are compared between two requests.
_COMPARED_TOKENS = 5
# The start of an answer that the server is asked to continue. It is one token in any vocabulary.
_ANSWER_START = "The"
# A server that does not continue the answer adds at least this many tokens to the prompt:
# `_ANSWER_START`, an end-of-turn token, and the role that opens the next turn.
_CLOSED_TURN_TOKENS = 3


class ServerChecks:
    """Checks on one server. Each check's result is cached in memory.

    Args:
        probe: Sends the requests. It also holds the traits, and the fields common to all requests.
        thinking: Whether the user wants thinking on or off. None keeps the server's default.
    """

    def __init__(self, probe: ServerProbe, thinking: bool | None) -> None:
        self._probe = probe
        self._traits = probe.traits
        # Use the same fields as the run's requests, but a fixed seed.
        server_fields = self._traits.request_fields(thinking) or {}
        self._fields = merged_fields(server_fields, probe.common_fields, {"seed": 1})
        # Callers use these cached wrappers, so that a check is not repeated for the same argument.
        self.why_logprobs_not_raw = cache(self._why_logprobs_not_raw)
        self.context_window = cache(self._context_window)

    def _why_logprobs_not_raw(self, sampling: Sampling) -> str | None:
        """Return why the log-probabilities under this sampling are not raw, or None if they are."""
        # There is nothing to check without log-probabilities, or if no temperature can be set.
        if "logprobs" not in self._fields or "temperature" in self._traits.refused:
            return None
        # Even a server that scales by the temperature gives raw values at 1. At 0 it cannot divide
        # by the temperature, and may skip the scaling.
        may_escape_scaling = sampling.temperature in (0, 1)
        try:
            at_one = self._open_answer(Sampling(temperature=1.0)).first_top
            at_half = self._open_answer(Sampling(temperature=0.5)).first_top
            if not _is_scaled(at_one, at_half):
                return None
            if not may_escape_scaling:
                return SCALED
            as_sampled = self._open_answer(sampling).first_top
        except RefusedError:
            # The check is impossible. At a temperature of 0 or 1, the values are assumed to be raw.
            return None if may_escape_scaling else UNTRIED
        # The server scales, and the run's temperature is 0 or 1. `at_one` is raw, since scaling by
        # 1 changes nothing. So the run's values are raw if they match `at_one`.
        likeliest = _likeliest(at_one, among=at_one.keys())
        # A token that is absent from `as_sampled` makes the gap infinite.
        gap = max(abs(at_one[token] - as_sampled.get(token, -math.inf)) for token in likeliest)
        return SCALED if gap > ROUNDING else None

    @cached_property
    def trusts_bare_zeros(self) -> bool:
        """Whether to believe log-probabilities of 0 that come without a top list.

        Such zeros could mean that the model was certain, or could be made up by the server. We
        believe them if the run asks for no top lists, and the server gives negative values on the
        open question.
        """
        sent_fields = self._traits.restrict_to_accepted(self._fields)
        asks_for_top_lists = bool(sent_fields.get("top_logprobs"))
        if asks_for_top_lists:
            return False  # A server that computed the zeros would have sent the top lists too.
        try:
            logprobs = self._open_answer(Sampling(temperature=1.0)).logprob or []
        except RefusedError:
            return False
        # Skip the first token. Under speculative decoding, a server gives a real log-probability
        # for that token even if it gives zeros for all the others.
        return any(value < 0 for value in logprobs[1:])

    def _open_answer(self, sampling: Sampling) -> Completion:
        """Return the first few tokens of an answer to the open question, under this sampling."""
        sampling_fields: Json = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or None,  # 0 means off, and `merged_fields` skips a None.
            # Ask for a top list even if the run does not. Scaling is easiest to see in the
            # difference between two tokens' log-probabilities.
            "top_logprobs": self._fields.get("top_logprobs") or 2,
        }
        fields = merged_fields(self._fields, sampling_fields)
        try:
            return self._probe.send_until_text(OPEN_PROMPT, ONE_WORD_BUDGET, fields)
        except RefusedError:  # Some servers refuse such a small budget.
            return self._probe.send(OPEN_PROMPT, SHORT_BUDGET, fields)

    def _context_window(self, budget: int) -> int | None:
        """Return Ollama's context length if a run with this budget could exceed it, or else None.

        Other servers refuse a prompt that does not fit. Ollama instead cuts the prompt, so the
        token count of a long prompt reveals the context length.
        """
        if not self._is_ollama():
            return None
        tokens_sent = PROMPT_TOKENS + budget
        tokens_read = self._tokens_read(tokens_sent)
        was_cut = 0 < tokens_read < tokens_sent
        return self._context_from_cut_length(tokens_read) if was_cut else None

    def _is_ollama(self) -> bool:
        """Return whether the traits list all the request fields that Ollama is known to ignore."""
        return all(name in self._traits.ignored for name in OLLAMA_IGNORES)

    def _context_from_cut_length(self, cut_length: int) -> int:
        """Return Ollama's context length, given the length to which it cut an overlong prompt.

        An older release cuts such a prompt to one token less than the context, and a newer release
        to about half of the context. For a context of 4096, `cut_length` is 4095 or about 2050.
        """
        # A prompt of this length fills an older release's context, so it is cut. It fills only
        # about half of a newer release's context, so it is read in full.
        context_if_older = cut_length + 1
        is_older_release = self._tokens_read(context_if_older) < context_if_older
        if is_older_release:
            return context_if_older
        return window_from_half(cut_length)

    def _tokens_read(self, tokens_sent: int) -> int:
        """Send a prompt of this length, and return the server's count, or 0 if it gives none."""
        prompt = FILLER * tokens_sent  # Each `FILLER` is one token.
        try:
            completion = self._probe.send(prompt, budget=1, fields={})
        except RefusedError:
            return 0
        return completion.prompt_length or 0

    @cached_property
    def can_continue(self) -> bool:
        """Whether the server can continue an answer whose first words we supply.

        `CONTINUE_MESSAGE_FIELDS` ask for this, with `continue_final_message=True` and
        `add_generation_prompt=False`. Many servers accept these fields but ignore them, so we look
        for one of three signs that the fields work.
        """
        continued = self._continued
        if continued is None:
            return False

        # Sign 1: the prompt is shorter than when we ask the server to close the model's turn.
        not_continuing = CONTINUE_MESSAGE_FIELDS | {"continue_final_message": False}
        closed = self._try_answer_start(not_continuing)  # None if the server refuses.
        prompt_length = continued.prompt_length or 0  # 0 if the server reports no token count.
        if closed and 0 < prompt_length < (closed.prompt_length or 0):
            return True

        # Sign 2: the server refuses a request to both continue the turn and open a new one, so it
        # must know the fields. llama.cpp needs this sign: it continues even when asked to close the
        # turn, so its two prompts above are equally long.
        contradictory_fields = CONTINUE_MESSAGE_FIELDS | {"add_generation_prompt": True}
        if self._try_answer_start(contradictory_fields) is None:
            return True

        # Before trying sign 3, look for evidence against. If the answer's start added several
        # tokens to the prompt, the server ignored the fields: it closed the model's turn and opened
        # another.
        question_alone = self._probe.send(EASY_PROMPT, ONE_WORD_BUDGET, self._fields)
        added_tokens = prompt_length - (question_alone.prompt_length or 0)
        if added_tokens >= _CLOSED_TURN_TOKENS:
            return False

        # The token counts were inconclusive, and may be only estimates. Sign 3: the answer changes
        # with `continue_final_message`. To rule out chance, both requests are repeated, and each
        # must give the same answer as before.
        if closed is None or continued.content == closed.content:
            return False
        for first, fields in ((continued, CONTINUE_MESSAGE_FIELDS), (closed, not_continuing)):
            second = self._try_answer_start(fields)
            if second is None or second.content != first.content:
                return False
        return True

    @property
    def echoes_answer_start(self) -> bool:
        """Whether a continued answer's text includes the start that we sent, as in llama.cpp."""
        return self._continued is not None and self._continued.content.startswith(_ANSWER_START)

    @cached_property
    def _continued(self) -> Completion | None:
        """The response to a request to continue an answer, or None if the request is refused."""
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
    bottom_token, top_token = shared[0], shared[-1]
    spread_at_one = at_one[top_token] - at_one[bottom_token]
    if spread_at_one > ROUNDING:
        ratio = (at_half[top_token] - at_half[bottom_token]) / spread_at_one
        return 1.5 < ratio < 2.5  # About 2, with room for rounding.
    # The tokens are too close together for a ratio, so see whether the likeliest one moved.
    return abs(at_one[top_token] - at_half[top_token]) > ROUNDING


def _likeliest(logprobs: dict[str, float], among: Iterable[str]) -> list[str]:
    """Return the few likeliest tokens in `among`, with the likeliest last."""
    return sorted(among, key=lambda token: logprobs[token])[-_COMPARED_TOKENS:]
