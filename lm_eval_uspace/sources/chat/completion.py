"""The `Completion` class, which is the checked form of what a chat server returned.

`read_completion` builds it from JSON, whether that comes live from a server or from a saved file.
Servers often send log-probabilities that are incomplete or made up. Only those that pass the checks
are kept, and `Completion.lacks` says why any others are missing.

The *listed* tokens are those for which the server sent log-probabilities, and T is their number. A
token's *top list* holds the likeliest candidates at its step. *Bare zeros* are log-probabilities of
0 without a top list: the model may have been certain, or the server may have filled them in.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import entr, softmax

from lm_eval_uspace.sources.chat.consistency import check_token_count, why_context_dropped
from lm_eval_uspace.sources.chat.dialects import (
    FAILURES,
    FINISHES,
    RawCompletion,
    is_budget_error,
    is_filter_error,
    read_dialect,
    request_budget,
)
from lm_eval_uspace.sources.chat.logprobs import (
    TOP,
    are_placeholders,
    as_logprobs,
    candidate_logprobs,
    pack,
    top_ids,
    top_matrix,
    unpack,
)
from lm_eval_uspace.store.trace import UNKNOWN_ID, AnswerOrigin, Finish, Floats32, Ints32, Signal
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import printable

# A model can be certain of every token only in a very short answer, such as "B" or "New York". In
# an answer of more words than this, bare zeros are taken for placeholders.
_MAX_CERTAIN_WORDS = 2
# The reasons why signals are missing.
_PLACEHOLDERS = (
    "the server gave zeros or -9999 in place of log-probabilities, as under speculative decoding"
)
_BARE_ZEROS = (
    "the server gave only zeros, and no top list that tells a certain answer from one with zeros "
    "or -9999 in place of log-probabilities"
)
_SHORT_TOP_LISTS = f"the server did not give the {TOP} most likely tokens at each step"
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
        return cls(text, finish, length).without_numbers(why)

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
            return truncated.without_numbers("the budget ended before the server sent any token")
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

    def without_numbers(self, why: str) -> "Completion":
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
        ids = np.full((count, TOP), UNKNOWN_ID, np.int32)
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
        return self.lacks.get("logprob") == _BARE_ZEROS

    @property
    def vouches_for_zeros(self) -> bool | None:
        """What this completion shows about the bare zeros in its server's other completions.

        True if it has real log-probabilities and no top lists, so that a bare 0 is real too. False
        if it has placeholders. None if it shows neither.
        """
        if self.lacks.get("logprob") == _PLACEHOLDERS:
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
            lacks={"top_logprob": _SHORT_TOP_LISTS if why_no_top == _BARE_ZEROS else why_no_top},
        )

    def checked_against(self, messages: Sequence[Json], window: int | None = None) -> "Completion":
        """Return a copy that has a `problem` if the server dropped part of the conversation.

        Args:
            messages: The messages that were sent.
            window: The server's context length in tokens, if that has been measured.
        """
        prompt = "\n".join(message["content"] for message in messages)
        why = why_context_dropped(prompt, self.prompt_length, self.length, self.fingerprint, window)
        return replace(self, problem=self.problem or why)


def read_completion(response: Any, echo: str = "") -> Completion:
    """Read a response with one choice in any dialect, and keep the numbers that are consistent.

    Args:
        response: The server's JSON.
        echo: Text of the prompt that the server repeats before the answer. It is removed.

    Raises:
        FailedRequestError: If the request broke off, or the completion is empty.
        BadCompletionError: If `response` is not a completion with one choice.
    """
    with _reporting_wrong_shape(response):
        choices = read_dialect(response)
        if len(choices) > 1:
            raise BadCompletionError(f"it has {len(choices)} choices, and a score belongs to one")
        (raw,) = choices
        return _from_raw(replace(raw, content=raw.content.removeprefix(echo)))


def read_choices(response: Any) -> list[Completion | FailedRequestError]:
    """Read each of a response's choices as `read_completion` reads one, with its own length.

    Returns:
        For each choice in order its completion, or the error if it broke off or is empty.

    Raises:
        BadCompletionError: If `response` is not a completion.
    """
    outcomes: list[Completion | FailedRequestError] = []
    with _reporting_wrong_shape(response):
        for raw in read_dialect(response):
            try:
                outcomes.append(_from_raw(raw))
            except FailedRequestError as error:
                outcomes.append(error)
    return outcomes


@contextmanager
def _reporting_wrong_shape(response: Any) -> Iterator[None]:
    """Turn the errors from reading JSON of an unexpected shape into a `BadCompletionError`."""
    try:
        yield
    except BadCompletionError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        server_error = response.get("error") if isinstance(response, dict) else None
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BadCompletionError(f"it is no chat completion ({server_error or cause})") from error


def _from_raw(raw: RawCompletion) -> Completion:
    """Check what a server sent, and build a completion from the parts that pass."""
    reason = raw.finish_reason
    pieces = raw.pieces
    if reason in FAILURES:
        raise FailedRequestError(f"its finish_reason is {reason!r}, so the answer is not whole")
    length, why_unusable = check_token_count(raw, pieces)
    finish = FINISHES.get(reason)  # "stop", "length" or "refused". None for an unknown reason.
    if finish != "refused" and not (length or raw.content or raw.reasoning):
        raise EmptyCompletionError("the reply is empty, and has no tokens")

    problem = None
    if not finish:
        problem = f"the finish_reason {reason!r:.40} does not say that it ended"
    # `shares_count` means that the server gave one token count for several choices together. If
    # their thinking is hidden too, nothing tells how long this one's was.
    if raw.shares_count and raw.counted_thinking and not raw.reasoning:
        problem = "its hidden thinking is counted only for all choices together"
    reasoning = raw.reasoning
    if reasoning is None and raw.counted_thinking:
        reasoning = ""  # The model thought, but the server hides the text.
    has_all_ids = raw.token_ids and len(raw.token_ids) == length
    completion = Completion(
        content=raw.content,
        finish=finish or "stop",
        length=length,
        reasoning=reasoning,
        model=printable(raw.model),
        pieces=None if why_unusable else pieces,
        token_ids=raw.token_ids if has_all_ids else None,
        prompt_ids=raw.prompt_ids,
        prompt_length=raw.prompt_length,
        provider=printable(raw.provider),
        fingerprint=raw.fingerprint,
        problem=problem,
    )
    if why_unusable:
        return completion.without_numbers(why_unusable)
    return _with_logprobs(completion, raw.entries)


def _with_logprobs(completion: Completion, entries: list[Json]) -> Completion:
    """Return the completion with the signals that its tokens' entries give."""
    chosen = as_logprobs([entry.get("logprob") for entry in entries])  # [T]
    top_lists = []
    for entry in entries:
        candidates = entry.get("top_logprobs") or ()
        top_lists.append([candidate.get("logprob") for candidate in candidates])
    top = top_matrix(top_lists)  # [T, TOP]
    list_lengths = np.array([len(values) for values in top_lists])
    if are_placeholders(chosen, top, list_lengths):
        is_short = len(completion.content.split()) <= _MAX_CERTAIN_WORDS
        may_be_certain = is_short and (chosen == 0).all() and not list_lengths.any()
        return completion.without_numbers(_BARE_ZEROS if may_be_certain else _PLACEHOLDERS)

    lacks: dict[Signal, str] = {}
    if np.isnan(chosen).any():
        lacks["logprob"] = "the server gave -9999 or nothing as the log-probability of a token"
    if np.isnan(chosen[0]):
        lacks["first_logprob"] = lacks["logprob"]
    if np.isnan(top).any():
        lacks["top_logprob"] = _SHORT_TOP_LISTS
    completion = replace(
        completion, logprob=chosen.tolist(), lacks=lacks, first_top=candidate_logprobs(entries[0])
    )
    if "top_logprob" in lacks:
        return completion
    # `softmax` rescales each top list to a total probability of 1, and `entr` is -p log p.
    entropies = entr(softmax(top, axis=1)).sum(axis=1)
    ids = top_ids(entries)
    return replace(
        completion,
        top_logprob=top.mean(1).tolist(),
        top_entropy=entropies.tolist(),
        packed_top_logprobs=pack(top, np.float32),
        packed_top_ids=None if ids is None else pack(ids, np.int32),
    )
