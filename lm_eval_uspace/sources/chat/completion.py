"""The `Completion` class, which is the checked form of what a chat server returned.

`parsing.py` builds it from JSON, whether that comes live from a server or from a saved file.
Servers often send log-probabilities that are incomplete, or that are *placeholders*: a 0 or -9999
in place of the real value. `parsing.py` replaces such a value with NaN, or drops all of the
answer's log-probabilities. `Completion.lacks` gives the reason.

The *listed* tokens are those for which the server sent log-probabilities, and T is their number. A
token's *top list* holds the likeliest candidates at its step. *Bare zeros* are log-probabilities of
0 without a top list: the model may have been certain, or the server may have filled them in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lm_eval_uspace.sources.chat.consistency import why_context_dropped
from lm_eval_uspace.sources.chat.dialects import (
    is_budget_error,
    is_filter_error,
    request_budget,
)
from lm_eval_uspace.sources.chat.logprobs import (
    TOP,
    unpack,
)
from lm_eval_uspace.store.trace import (
    UNKNOWN_TOKEN_ID,
    AnswerOrigin,
    Finish,
    Floats32,
    Ints32,
    Signal,
)
from lm_eval_uspace.utils.files import Json

# The reasons why signals are missing. Run folders store these texts, so they must not change.
WHY_PLACEHOLDERS = (
    "the server gave zeros or -9999 in place of log-probabilities, as under speculative decoding"
)
# Without a top list, we cannot tell whether the model was sure or the zeros are placeholders.
WHY_BARE_ZEROS = (
    "the server gave only zeros, and no top list that tells a certain answer from one with zeros "
    "or -9999 in place of log-probabilities"
)
WHY_SHORT_TOP_LISTS = f"the server did not give the {TOP} most likely tokens at each step"
# The possible keys of `Completion.lacks`. "first_logprob" stands for `logprob[0]`, and
# "top_logprob" stands for both `top_logprob` and `top_entropy`, which come from the same top lists.
_SERVER_SIGNALS: tuple[Signal, ...] = ("first_logprob", "logprob", "top_logprob")


class BadCompletionError(ValueError):
    """What the server returned cannot be used as a chat completion."""


class FailedRequestError(BadCompletionError):
    """The request got no answer, but may get one if it is sent again."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if the response was an error."""


class EmptyCompletionError(FailedRequestError):
    """The completion has neither text nor tokens, as an overloaded host can send."""


@dataclass(frozen=True)
class Completion:
    """One answer from a chat server, with the per-token numbers that passed our checks.

    Run folders store these fields, so their names must not change. The per-token lists have a
    value for each token that the server listed. The listed tokens spell the whole text. Their
    number can still be slightly below `length`, as when a server counts an unlisted stop token.
    """

    content: str
    finish: Finish
    length: int
    """The number of generated tokens, the thinking included. 0 if that number is unknown."""
    reasoning: str | None = None
    """Thinking that the server sent separately from `content`.

    It is "" if the model thought but the server hides the text, and None if no separate thinking
    was reported.
    """
    model: str = ""
    pieces: list[str] | None = None
    """The text of each listed token."""
    token_ids: Sequence[int] | None = None
    prompt_ids: Sequence[int] | None = None
    prompt_length: int | None = None
    """The prompt's number of tokens. Like the two fields above, it is None if it is unknown."""
    logprob: list[float] | None = None
    """Each token's log-probability. NaN where the server sent a placeholder."""
    top_logprob: list[float] | None = None
    """At each token, the mean of the `TOP` largest log-probabilities."""
    top_entropy: list[float] | None = None
    """At each token, the entropy of the `TOP` likeliest tokens, renormalised."""
    packed_top_logprobs: str | None = field(default=None, repr=False)
    """Each token's `TOP` largest log-probabilities: an array [T, TOP], encoded in base64."""
    packed_top_ids: str | None = field(default=None, repr=False)
    """The token ids for `packed_top_logprobs`, in the same form. None if the server gave no ids."""
    first_top: dict[str, float] = field(default_factory=dict)
    """The first token and its top list, as a log-probability for each candidate's text."""
    lacks: dict[Signal, str] = field(default_factory=dict)
    """The signals that are missing, each with the reason."""
    provider: str = ""
    """The host that answered, if a router such as OpenRouter names it."""
    fingerprint: str = ""
    """The server's `system_fingerprint`, a label for its software. Not a run's fingerprint."""
    problem: str | None = None
    """Why the completion must not be graded, as when the server cut the prompt. Normally None."""

    @classmethod
    def from_text(
        cls, text: str, finish: Finish, length: int, why_no_logprobs: str
    ) -> "Completion":
        """Build a completion that has only text, and records why it has no log-probabilities."""
        return cls(text, finish, length).without_logprobs(why_no_logprobs)

    @classmethod
    def from_error(cls, error: object, request: Json) -> "Completion | None":
        """Convert an error that reports a regular outcome to a completion, and any other to None.

        Servers report two regular outcomes as errors: a content filter blocked the prompt, or the
        budget ran out during hidden thinking. In both cases, the completion's `model` is empty.

        Args:
            error: The body of the error response.
            request: The body of the request, or {} if it is unknown. If the budget ran out, the
                request's budget is used as the completion's length.
        """
        if is_filter_error(error):
            return cls(content="", finish="refused", length=0)
        if is_budget_error(error):
            budget = request_budget(request) or 0
            # `reasoning=""` says that there was thinking, and that it is hidden.
            truncated = cls(content="", finish="length", length=budget, reasoning="")
            return truncated.without_logprobs("the budget ended before the server sent any token")
        return None

    @property
    def is_blank(self) -> bool:
        """Whether it has no text at all, neither of an answer nor of thinking."""
        return not self.content and not self.reasoning

    @property
    def author(self) -> str:
        """The name of the model that wrote the answer, followed by its provider if known."""
        return self.model + (f" ({self.provider})" if self.provider else "")

    @property
    def origin(self) -> AnswerOrigin:
        """Which model wrote the answer. A gate compares this with the model it was fitted on."""
        return AnswerOrigin(self.model, served_model=self.author)

    @property
    def is_void(self) -> bool:
        """Whether it holds no answer, so that any later completion of its request replaces it."""
        return self.finish == "refused" or bool(self.problem)

    def without_logprobs(self, why: str) -> "Completion":
        """Return a copy without log-probabilities, which records `why` as the reason."""
        lacks = dict.fromkeys(_SERVER_SIGNALS, why)
        return replace(
            self,
            logprob=None,
            top_logprob=None,
            top_entropy=None,
            packed_top_logprobs=None,
            packed_top_ids=None,
            lacks=lacks,
        )

    def top_candidates(self, count: int) -> tuple[Ints32, Floats32] | tuple[None, None]:
        """Return the top lists of the first `count` tokens: ids and log-probabilities [count, TOP].

        If fewer tokens are listed, the remaining rows hold `UNKNOWN_TOKEN_ID` and NaN. Both results
        are None if the server gave no full top lists.
        """
        if not self.packed_top_logprobs:
            return None, None
        ids = np.full((count, TOP), UNKNOWN_TOKEN_ID, np.int32)
        logprobs = np.full((count, TOP), np.nan, np.float32)
        listed = unpack(self.packed_top_logprobs, np.float32)[:count]
        logprobs[: len(listed)] = listed
        if self.packed_top_ids:
            ids[: len(listed)] = unpack(self.packed_top_ids, np.int32)[:count]
        return ids, logprobs

    @property
    def has_bare_zeros(self) -> bool:
        """Whether the answer has only a few words, and all its log-probabilities are bare zeros.

        `parsing.py` checks both conditions, and records the result as `WHY_BARE_ZEROS`. It treats
        the bare zeros of a longer answer as placeholders. In a short answer they may be real, but
        `logprob` stays None until `with_zeros_trusted` restores them.
        """
        return self.lacks.get("logprob") == WHY_BARE_ZEROS

    @property
    def vouches_for_zeros(self) -> bool | None:
        """Whether this completion is evidence that bare zeros from the same server are real.

        Bare zeros come without a top list, so the question is whether the server sends real
        log-probabilities when it sends no top list.

        Returns:
            True if this completion has no top list and a negative log-probability. False if it has
            placeholders. None otherwise.
        """
        if self.lacks.get("logprob") == WHY_PLACEHOLDERS:
            return False
        has_negative_logprob = any(value < 0 for value in self.logprob or ())
        lacks_top_list = len(self.first_top) == 1  # The one entry is the generated token.
        if has_negative_logprob and lacks_top_list:
            return True
        return None

    def with_zeros_trusted(self) -> "Completion":
        """Return the completion with its bare zeros restored as real log-probabilities.

        A completion without bare zeros is returned unchanged.

        Call this only for a server that gives real values on other answers, and was not asked for
        top lists.
        """
        if not self.has_bare_zeros:
            return self
        # If the tokens' texts are unknown, use an empty text for each generated token.
        pieces = self.pieces or [""] * self.length
        # The top lists are still missing, and `lacks` must say why. A reason that blames the zeros
        # is now wrong, so it is replaced. Any other reason is kept.
        why_no_top_lists = self.lacks["top_logprob"]
        if why_no_top_lists == WHY_BARE_ZEROS:
            why_no_top_lists = WHY_SHORT_TOP_LISTS
        return replace(
            self,
            logprob=[0.0] * len(pieces),
            first_top={pieces[0]: 0.0},
            lacks={"top_logprob": why_no_top_lists},
        )

    def with_context_checked(
        self, messages: Sequence[Json], context_window: int | None = None
    ) -> "Completion":
        """Return a copy that has a `problem` if the server dropped part of the conversation.

        Args:
            messages: The messages that were sent.
            context_window: The server's context length in tokens, if that has been measured.
        """
        prompt = "\n".join(message["content"] for message in messages)
        # The server's fingerprint identifies Ollama, which is known to cut prompts.
        why = why_context_dropped(
            prompt, self.prompt_length, self.length, self.fingerprint, context_window
        )
        return replace(self, problem=self.problem or why)
