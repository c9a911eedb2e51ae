"""The one checked form of a reply, live or from a file, with just the numbers that it gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import entr, softmax

from lm_eval_uspace.sources.chat.consistency import tally, why_context_dropped
from lm_eval_uspace.sources.chat.dialects import FAILURES, FINISHES, RawCompletion, read_dialect
from lm_eval_uspace.store.trace import AnswerOrigin, Finish, Signal
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import printable

TOP = 20
# OpenAI writes -9999 for a token outside its top list, and others the lowest float.
STAND_IN = -9000
_OF_THE_SERVER: tuple[Signal, ...] = ("first_logprob", "logprob", "top_logprob")


class BadCompletionError(ValueError):
    """It is no chat completion."""


class FailedRequestError(BadCompletionError):
    """The request got no answer, and the same one may get it later."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """Of the HTTP response, where that was an error."""


class EmptyCompletionError(FailedRequestError):
    """An overloaded host can send a reply that has neither text nor tokens."""


@dataclass(frozen=True)
class Completion:
    """Run folders store these fields, so they are a format.

    A list has a value for each listed token. Those spell the whole text, but can be a few fewer
    than `length`.
    """

    content: str
    finish: Finish
    length: int
    """In tokens, the thinking included. 0 where only a tokenizer could tell."""
    reasoning: str | None = None
    """Thinking that came apart from the content. Empty if the server keeps it to itself."""
    model: str = ""
    pieces: list[str] | None = None
    token_ids: Sequence[int] | None = None
    prompt_ids: Sequence[int] | None = None
    prompt_length: int | None = None
    logprob: list[float] | None = None
    """NaN for a token whose value is a stand-in."""
    top_logprob: list[float] | None = None
    top_entropy: list[float] | None = None
    first_top: dict[str, float] = field(default_factory=dict)
    """The most likely first tokens, with their log-probabilities."""
    lacks: dict[Signal, str] = field(default_factory=dict)
    provider: str = ""
    """Where a router names the host that answered."""
    fingerprint: str = ""
    """The server's `system_fingerprint`."""
    problem: str | None = None
    """Why it is not the model's whole answer to the prompt, so that it must not be graded."""

    @classmethod
    def of_text(cls, text: str, finish: Finish, length: int, why: str) -> "Completion":
        return cls(text, finish, length).without_numbers(why)

    @classmethod
    def blocked(cls) -> "Completion":
        """For a prompt that a content filter refused with an error."""
        return cls("", "refused", 0)

    @property
    def author(self) -> str:
        """The model that wrote it, with its provider if there is one."""
        return self.model + (f" ({self.provider})" if self.provider else "")

    @property
    def origin(self) -> AnswerOrigin:
        return AnswerOrigin(self.model, served_model=self.author)

    @property
    def is_void(self) -> bool:
        """Whether it holds no answer, so that any later reply to its request takes its place."""
        return self.finish == "refused" or bool(self.problem)

    def without_numbers(self, why: str) -> "Completion":
        lacks = dict.fromkeys(_OF_THE_SERVER, why)
        return replace(self, logprob=None, top_logprob=None, top_entropy=None, lacks=lacks)

    def checked_against(self, messages: Sequence[Json], window: int | None = None) -> "Completion":
        """With a `problem` if the server did not keep all of these messages in its context."""
        prompt = "\n".join(message["content"] for message in messages)
        why = why_context_dropped(prompt, self.prompt_length, self.length, self.fingerprint, window)
        return replace(self, problem=self.problem or why)


def read_completion(reply: Any) -> Completion:
    """Read a chat completion in any server's dialect, and keep the numbers that add up."""
    try:
        if (count := len(reply["choices"])) > 1:
            raise BadCompletionError(f"it has {count} choices, and a score belongs to one")
        return _checked(read_dialect(reply))
    except BadCompletionError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        said = reply.get("error") if isinstance(reply, dict) else None
        raise BadCompletionError(f"it is no chat completion ({said or repr(error)})") from error


def _checked(reply: RawCompletion) -> Completion:
    reason, pieces = reply.finish_reason, reply.pieces
    if reason in FAILURES:
        raise FailedRequestError(f"its finish_reason is {reason!r}, so the answer is not whole")
    length, why_none = tally(reply, pieces)
    finish = FINISHES.get(reason)
    if finish != "refused" and not (length or reply.content or reply.reasoning):
        raise EmptyCompletionError("the reply is empty, and has no tokens")
    ids = reply.token_ids
    completion = Completion(
        content=reply.content,
        finish=finish or "stop",
        length=length,
        reasoning="" if reply.reasoning is None and reply.counted_thinking else reply.reasoning,
        model=printable(reply.model),
        pieces=None if why_none else pieces,
        token_ids=ids if ids and len(ids) == length else None,
        prompt_ids=reply.prompt_ids,
        prompt_length=reply.prompt_length,
        provider=printable(reply.provider),
        fingerprint=reply.fingerprint,
        problem=None if finish else f"the finish_reason {reason!r:.40} does not say that it ended",
    )
    if why_none:
        return completion.without_numbers(why_none)
    return _with_numbers(completion, reply.entries)


def _with_numbers(completion: Completion, entries: list[Json]) -> Completion:
    chosen = _numbers([entry.get("logprob") for entry in entries])
    tops = [[one.get("logprob") for one in entry.get("top_logprobs") or ()] for entry in entries]
    width = max(TOP, *map(len, tops))
    # Falling, with NaN last. The sampled token can be a 21st entry, and is then the smallest.
    top = -np.sort(-_numbers([own + [None] * (width - len(own)) for own in tops]))[:, :TOP]
    if why := _why_made_up(chosen, top, np.array([len(own) for own in tops])):
        return completion.without_numbers(why)
    lacks: dict[Signal, str] = {}
    if np.isnan(chosen).any():
        lacks["logprob"] = "the server gave -9999 or nothing as the log-probability of a token"
    if np.isnan(chosen[0]):
        lacks["first_logprob"] = lacks["logprob"]
    firsts = [*(entries[0].get("top_logprobs") or ()), entries[0]][::-1]
    first = {one["token"]: float(_numbers(one.get("logprob"))) for one in firsts}
    first = {token: value for token, value in first.items() if not math.isnan(value)}
    completion = replace(completion, logprob=chosen.tolist(), lacks=lacks, first_top=first)
    if np.isnan(top).any():
        lacks["top_logprob"] = f"the server did not give the {TOP} most likely tokens at each step"
        return completion
    entropies = entr(softmax(top, axis=1)).sum(axis=1)
    return replace(completion, top_logprob=top.mean(1).tolist(), top_entropy=entropies.tolist())


def _why_made_up(chosen: np.ndarray, top: np.ndarray, listed: np.ndarray) -> str | None:
    """Why the values are no model's, from each token's, its top list, and that list's length."""
    # A true 0 is a token that is all but certain, and then its top list says so too.
    is_zero = chosen == 0
    is_doubtful = is_zero & ~((top[:, 0] > -1e-3) & (top[:, 1] < -5))
    is_all_blank = (is_doubtful | np.isnan(chosen)).all() or (is_doubtful.any() and is_zero.all())
    if is_all_blank or (listed.any() and (is_doubtful & (listed == 0)).any()):
        return (
            "the server gave zeros or -9999 in place of log-probabilities, as under speculative "
            "decoding"
        )
    return None


def _numbers(values: Any) -> np.ndarray:
    """NaN for a stand-in, for None, and for what cannot be a log-probability."""
    numbers = np.array(values, np.float64)
    return np.where((numbers > STAND_IN) & (numbers < 1e-3), numbers, np.nan)
