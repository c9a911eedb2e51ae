"""One reply, with just the numbers that it truly gives. docs/sources.md lists them."""

import codecs
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import entr, softmax

from lm_eval_uspace.files import Json
from lm_eval_uspace.store.trace import Finish, Signal

TOP = 20
# OpenAI writes -9999 for a token outside its top list, and others the lowest float.
STAND_IN = -9000
FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence", "end_turn"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
}
_OF_THE_SERVER: tuple[Signal, ...] = ("first_logprob", "logprob", "top_logprob")
# A special token at the end of the tokens' text, which the message leaves out, is no longer.
_LONGEST_STOP = 24


class BadReplyError(ValueError):
    """It is no whole answer, so it must be neither kept nor graded."""


@dataclass(frozen=True)
class Completion:
    """Run folders store these fields, so they are a format. A list has a value for each token."""

    content: str
    finish: Finish
    length: int
    """In tokens, the thinking included."""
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

    @classmethod
    def of_text(cls, text: str, finish: Finish, length: int, why: str) -> "Completion":
        return cls(text, finish, length, lacks=dict.fromkeys(_OF_THE_SERVER, why))


def read_completion(reply: Any) -> Completion:
    try:
        return _read(reply)
    except BadReplyError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        said = reply.get("error") if isinstance(reply, dict) else None
        raise BadReplyError(f"it is no chat completion ({said or repr(error)!s:.200})") from error


def _read(reply: Json) -> Completion:
    if len(reply["choices"]) != 1:
        raise BadReplyError(f"it has {len(reply['choices'])} choices, and a score belongs to one")
    (choice,) = reply["choices"]
    if (reason := choice.get("finish_reason")) not in FINISHES:
        raise BadReplyError(f"its finish_reason is {reason!r:.40}, so the answer is not whole")
    message, usage = choice["message"], reply.get("usage") or {}
    counted, hidden = _usage(usage)
    content = _text(message.get("content")) or _text(message.get("refusal"))
    apart = [message.get(name) for name in ("reasoning", "reasoning_content")]
    reasoning = max((one for one in apart if isinstance(one, str)), key=len, default=None)
    entries = (choice.get("logprobs") or {}).get("content") or []
    ids, pieces = _ids(choice, entries), _pieces(entries)
    length = max(counted, len(entries), len(ids or ()))
    is_answer_only = _is_answer_only(pieces, content, reasoning) and length == len(entries)
    if is_answer_only or (not length and (content or reasoning)):
        raise BadReplyError(
            "neither its usage nor its log-probabilities count all its tokens, so its length is "
            "unknown"
        )
    completion = Completion(
        content=content,
        finish=FINISHES[reason],
        length=length,
        reasoning="" if reasoning is None and hidden else reasoning,
        model=str(reply.get("model") or ""),
        pieces=pieces if len(entries) == length else None,
        token_ids=ids if ids and len(ids) == length else None,
        prompt_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        prompt_length=int(usage.get("prompt_tokens") or 0) or None,
    )
    return _with_numbers(completion, entries)


def _text(content: Any) -> str:
    """Some servers give a list of parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    return "" + (content or "")


def _usage(usage: Json) -> tuple[int, int]:
    """The generated tokens, and those of them that are thinking."""
    counted = int(usage.get("completion_tokens") or 0)
    thinking = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    # Some hosts count the thinking only in the total.
    beside = (usage.get("total_tokens") or 0) - (usage.get("prompt_tokens") or 0) - counted
    is_apart = thinking > counted or (thinking and beside == thinking)
    return counted + (thinking if is_apart else 0), thinking


def _ids(choice: Json, entries: list[Json]) -> list[int] | None:
    """vLLM lists them apart or as `token_id:N`, and llama.cpp in each entry."""
    if choice.get("token_ids"):
        return list(choice["token_ids"])
    if all(isinstance(entry.get("id"), int) for entry in entries):
        return [entry["id"] for entry in entries]
    named = [re.fullmatch(r"token_id:(\d+)", entry["token"]) for entry in entries]
    return [int(one[1]) for one in named if one] if all(named) else None


def _pieces(entries: list[Json]) -> list[str] | None:
    """A token that ends within a character hands its bytes on."""
    if not entries or entries[0]["token"].startswith("token_id:"):
        return None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(bytes(e["bytes"])) if e.get("bytes") else e["token"] for e in entries]


def _is_answer_only(pieces: list[str] | None, content: str, reasoning: str | None) -> bool:
    text, thought = "".join(pieces or ()).strip(), (reasoning or "").strip()
    if not (pieces and thought) or thought in text:
        return False
    return text.startswith(content.strip()) and len(text) <= len(content) + _LONGEST_STOP


def _with_numbers(completion: Completion, entries: list[Json]) -> Completion:
    chosen = [_number(entry.get("logprob")) for entry in entries]
    tops = [
        sorted(
            (_number(one.get("logprob")) for one in entry.get("top_logprobs") or ()), key=_falling
        )
        for entry in entries
    ]
    if why := _why_none(chosen, tops, completion.length):
        return replace(completion, lacks=dict.fromkeys(_OF_THE_SERVER, why))
    lacks: dict[Signal, str] = {}
    if any(map(math.isnan, chosen)):
        lacks["logprob"] = "the server gave -9999 or nothing as the log-probability of a token"
    if math.isnan(chosen[0]):
        lacks["first_logprob"] = lacks["logprob"]
    first = {
        one["token"]: _number(one.get("logprob"))
        for one in (entries[0].get("top_logprobs") or ())[::-1]
    }
    completion = replace(completion, logprob=chosen, lacks=lacks, first_top=first)
    # The sampled token can be a 21st entry, and is then the smallest.
    if any(len(top) < TOP or math.isnan(top[TOP - 1]) for top in tops):
        lacks["top_logprob"] = f"the server did not give the {TOP} most likely tokens at each step"
        return completion
    values = np.array([top[:TOP] for top in tops])
    entropies = entr(softmax(values, axis=1)).sum(axis=1)
    return replace(completion, top_logprob=values.mean(1).tolist(), top_entropy=entropies.tolist())


def _why_none(chosen: list[float], tops: list[list[float]], length: int) -> str | None:
    if not chosen:
        return "the server gave no log-probabilities"
    if len(chosen) < length:
        return (
            "the server's log-probabilities cover fewer tokens than its usage counts, as when it "
            "leaves out the thinking"
        )
    # A true 0 is a token that is all but certain, and then its top list says so too.
    zeros = [top for value, top in zip(chosen, tops, strict=True) if value == 0]
    doubtful = [top for top in zeros if not (len(top) > 1 and top[0] > -1e-3 and not top[1] > -5)]
    is_blank_there = any(tops) and not all(doubtful)
    if doubtful and (len(zeros) == len(chosen) or is_blank_there):
        return "the server gave zeros for log-probabilities, as under speculative decoding"
    return None


def _number(value: Any) -> float:
    number = math.nan if value is None else float(value)
    return number if STAND_IN < number < 1e-3 else math.nan


def _falling(value: float) -> float:
    return math.inf if math.isnan(value) else -value
