"""The `Completion` class, which is the checked form of what a chat server returned.

`parsing.py` builds it from JSON, whether that comes live from a server or from a saved file.
Servers often send log-probabilities that are incomplete or made up. Only those that pass the checks
are kept, and `Completion.lacks` says why any others are missing.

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

# The reasons why signals are missing.
WHY_PLACEHOLDERS = (
    "the server gave zeros or -9999 in place of log-probabilities, as under speculative decoding"
)
WHY_BARE_ZEROS = (
    "the server gave only zeros, and no top list that tells a certain answer from one with zeros "
    "or -9999 in place of log-probabilities"
)
WHY_SHORT_TOP_LISTS = f"the server did not give the {TOP} most likely tokens at each step"
# The signals that a server can give.
_SERVER_SIGNALS: tuple[Signal, ...] = ("first_logprob", "logprob", "top_logprob")


class BadCompletionError(ValueError):
    """What the server returned cannot be used as a chat completion."""


class FailedRequestError(BadCompletionError):
    """The request got no answer, and the same one may get it later."""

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
    value for each token that the server listed. The listed tokens spell the whole text, but can be
    a few fewer than `length`, as when a server counts its stop token and does not list it.
    """

    content: str
    finish: Finish
    length: int
    """The number of generated tokens, the thinking included. 0 if only a tokenizer could tell."""
    reasoning: str | None = None
    """Thinking that was sent separately from `content`. "" if it is hidden, and None if absent."""
    model: str = ""
    pieces: list[str] | None = None
    """The text of each listed token."""
    token_ids: Sequence[int] | None = None
    prompt_ids: Sequence[int] | None = None
    prompt_length: int | None = None
    logprob: list[float] | None = None
    """Each token's log-probability. NaN where the server sent a placeholder."""
    top_logprob: list[float] | None = None
    """At each token, the mean of the `TOP` largest log-probabilities."""
    top_entropy: list[float] | None = None
    """At each token, the entropy of the `TOP` likeliest tokens, renormalised."""
    packed_top_logprobs: str | None = field(default=None, repr=False)
    """[T, TOP] The largest log-probabilities, as `pack` writes them."""
    packed_top_ids: str | None = field(default=None, repr=False)
    """[T, TOP] The ids of those tokens in the same form, if the server gives ids."""
    first_top: dict[str, float] = field(default_factory=dict)
    """The most likely first tokens, with their log-probabilities."""
    lacks: dict[Signal, str] = field(default_factory=dict)
    """The signals that are missing, each with the reason."""
    provider: str = ""
    """The host that answered, if a router such as OpenRouter names it."""
    fingerprint: str = ""
    """The server's `system_fingerprint`."""
    problem: str | None = None
    """Why it is not the model's whole answer to the prompt, so that it must not be graded."""

    @classmethod
    def from_text(cls, text: str, finish: Finish, length: int, why: str) -> "Completion":
        """Build a completion that has only text. `why` says why it has no log-probabilities."""
        return cls(text, finish, length).without_logprobs(why)

    @classmethod
    def from_error(cls, error: object, request: Json) -> "Completion | None":
        """Build the completion that an error stands for, or return None for a mere failure.

        Servers report two outcomes as errors: a prompt that a content filter blocked, and a budget
        that ended inside hidden thinking. Such a completion names no model.

        Args:
            error: The error's body.
            request: The request's body, whose budget is a truncated answer's length. {} if unknown.
        """
        if is_filter_error(error):
            return cls("", "refused", 0)
        if is_budget_error(error):
            # `reasoning=""` says that there was thinking, and that it is hidden.
            truncated = cls("", "length", request_budget(request) or 0, reasoning="")
            return truncated.without_logprobs("the budget ended before the server sent any token")
        return None

    @property
    def is_blank(self) -> bool:
        """Whether it has no text at all, neither of an answer nor of thinking."""
        return not self.content and not self.reasoning

    @property
    def author(self) -> str:
        """The model that wrote it, with its provider if there is one."""
        return self.model + (f" ({self.provider})" if self.provider else "")

    @property
    def origin(self) -> AnswerOrigin:
        """The model that wrote it, in the form that a gate checks."""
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
        """Return the ids and log-probabilities [count, TOP] of the first tokens' top lists.

        Rows past the listed tokens are NaN. Both are None if the server gave no full top lists.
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
        """Whether it is a short answer whose log-probabilities were all 0, with no top lists.

        The completion alone does not show if the model was certain or the server made them up.
        It has no numbers until `with_zeros_trusted` restores them.
        """
        return self.lacks.get("logprob") == WHY_BARE_ZEROS

    @property
    def vouches_for_zeros(self) -> bool | None:
        """What this completion shows about the bare zeros in its server's other completions.

        True if it has real log-probabilities and no top lists, so that a bare 0 is real too. False
        if it has placeholders. None if it shows neither.
        """
        if self.lacks.get("logprob") == WHY_PLACEHOLDERS:
            return False
        has_real_value = any(value < 0 for value in self.logprob or ())
        # Without a top list, `first_top` holds only the generated token.
        return True if has_real_value and len(self.first_top) == 1 else None

    def with_zeros_trusted(self) -> "Completion":
        """Return the completion with its bare zeros, if it has them, as true log-probabilities.

        Call this only for a server that gives real values on other answers, and was not asked for
        top lists.
        """
        if not self.has_bare_zeros:
            return self
        pieces = self.pieces or [""] * self.length  # Tokens without texts are all listed.
        why_no_top = self.lacks["top_logprob"]  # A table's reader has given a reason of its own.
        return replace(
            self,
            logprob=[0.0] * len(pieces),
            first_top={pieces[0]: 0.0},
            lacks={
                "top_logprob": WHY_SHORT_TOP_LISTS if why_no_top == WHY_BARE_ZEROS else why_no_top
            },
        )

    def with_context_checked(
        self, messages: Sequence[Json], context_window: int | None = None
    ) -> "Completion":
        """Return a copy that has a `problem` if the server dropped part of the conversation.

        Args:
            messages: The messages that were sent.
            window: The server's context length in tokens, if that has been measured.
        """
        prompt = "\n".join(message["content"] for message in messages)
        why = why_context_dropped(
            prompt, self.prompt_length, self.length, self.fingerprint, context_window
        )
        return replace(self, problem=self.problem or why)
