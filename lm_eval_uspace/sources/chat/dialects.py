"""Convert a server's JSON response into `RawCompletion` objects, whichever format the server uses.

Servers that call themselves OpenAI-compatible disagree on where they put the thinking, the
log-probabilities, the token ids and the counts. This module only finds those parts. The modules
`consistency` and `completion` then check them.

The common shape is that of /v1/chat/completions, whose `choices` are samples for one prompt. The
module `endpoints` first converts the responses of other endpoints to it.

A token is *listed* if the response has an entry for it, with its log-probability or its id. A token
is *counted* if the totals in the response's `usage` field include it. A server may count tokens
that it does not list.
"""

import codecs
import re
from dataclasses import dataclass, replace
from typing import Any

from lm_eval_uspace.sources.chat.endpoints import as_chat_completion
from lm_eval_uspace.store.trace import Finish
from lm_eval_uspace.utils.files import Json

# Maps a server's `finish_reason` to ours, for the requests that did not break off.
FINISH_BY_REASON: dict[str, Finish] = {
    **dict.fromkeys(("stop", "end", "eos", "eos_token", "stop_sequence", "end_turn"), "stop"),
    **dict.fromkeys(("complete", "completed"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "content_filtered", "refusal", "safety"), "refused"),
    **dict.fromkeys(("recitation", "prohibited_content", "blocklist", "spii"), "refused"),
}
FAILED_FINISH_REASONS = ("abort", "error", "insufficient_system_resource", "failed", "cancelled")
"""The finish reasons of a request that broke off, and may well succeed the next time."""
# Matches the error of a content filter. Most servers give a code, as in `"code": "content_filter"`,
# which has single quotes if a dict was turned into text. DeepSeek, OpenAI's reasoning models and
# OpenRouter say it only in words.
_FILTER_ERROR = re.compile(
    r"""code["']: *["'](content_filter|content_policy_violation|data_inspection_failed)"""
    r"|content exists risk|your (prompt|input) was flagged",
    re.IGNORECASE,
)
# Matches the error with which OpenAI's reasoning models report that the budget has run out. It
# names the budget's field, such as `max_tokens` or `max_completion_tokens`.
_BUDGET_ERROR = re.compile(r"max_\w*tokens or model output limit was reached", re.IGNORECASE)
# The two names under which chat servers take the budget.
BUDGET_FIELDS = ("max_tokens", "max_completion_tokens")
FRAMING_TOKENS = 4
"""The most tokens that a server counts, but does not list, to open and close a message.

OpenAI's reasoning models need a budget of 4 for a one-token answer, so they use 3 tokens for the
framing. We allow one more for a stop token.
"""
# The fields of a message in which servers send the thinking.
_THINKING_FIELDS = ("reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class RawCompletion:
    """What a server sent, under our field names. Its parts may contradict each other."""

    content: str
    reasoning: str | None
    """The thinking if it was sent separately from `content`, and otherwise None."""
    finish_reason: str
    entries: list[Json]
    """For each listed token, OpenAI's `token`, `logprob`, `bytes` and `top_logprobs`."""
    token_ids: list[int] | None
    """The generated tokens' ids, or None if the server did not send them."""
    usage_tokens: int
    """The number of generated tokens in `usage`, the thinking included. 0 if it is unknown."""
    usage_thinking_tokens: int
    """How many of the counted tokens are known to be thinking."""
    prompt_ids: list[int] | None
    """The prompt's token ids, or None if the server did not send them."""
    prompt_length: int | None
    """The number of tokens in the prompt, or None if `usage` does not state it."""
    model: str
    provider: str
    """The host that answered, if a router such as OpenRouter names it. Otherwise empty."""
    fingerprint: str
    """The server's `system_fingerprint`, if it sent one. This is not a run's fingerprint."""
    reports_no_thinking: bool = False
    """Whether `usage` states that none of the counted tokens are thinking."""
    is_usage_shared: bool = False
    """Whether `usage_tokens` is a sum over several choices that could not be divided among them."""

    @property
    def pieces(self) -> list[str] | None:
        """The listed tokens' texts. None if there are none, or the server gave ids in their place.

        If a character's bytes span several tokens, the character appears in the last token's text.
        """
        # vLLM can write `token_id:123` in place of each token's text.
        if not self.entries or self.entries[0]["token"].startswith("token_id:"):
            return None
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [
            decoder.decode(bytes(entry["bytes"])) if entry.get("bytes") else entry["token"]
            for entry in self.entries
        ]


def read_dialect(response: Json) -> list[RawCompletion]:
    """Find the parts of each choice in a response's JSON, in the order of the choices' indexes.

    Input that is not a completion raises `LookupError`, `TypeError` or a similar error.
    """
    response = as_chat_completion(response)
    choices = sorted(response["choices"], key=lambda choice: choice.get("index") or 0)
    if not choices:
        raise LookupError("it has no choices")
    completions = [_read_choice(choice, response) for choice in choices]
    return completions if len(completions) == 1 else _divide_count(completions)


def _read_choice(choice: Json, response: Json) -> RawCompletion:
    """Find the parts of one choice. The `usage` counts in the result cover the whole response."""
    usage = response.get("usage") or {}
    # Only a refusal may come without a message.
    message = (choice.get("message") or {}) if _is_refused(choice) else choice["message"]
    content, reasoning = _content_and_thinking(message)
    entries = _token_entries(choice.get("logprobs") or {})
    usage_tokens, usage_thinking_tokens = _token_counts(usage)
    stated_thinking = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    # A server may state 0 thinking tokens although its other counts show some, so check both.
    reports_no_thinking = stated_thinking == 0 and not usage_thinking_tokens
    # OpenAI marks the model's own refusal in the message, and not in the finish reason.
    finish_reason = "refusal" if message.get("refusal") else _finish_reason(choice)
    return RawCompletion(
        content=content,
        reasoning=reasoning,
        finish_reason=finish_reason,
        entries=entries,
        token_ids=_token_ids(choice, entries),
        usage_tokens=usage_tokens,
        usage_thinking_tokens=usage_thinking_tokens,
        prompt_ids=response.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        prompt_length=int(usage.get("prompt_tokens") or 0) or None,
        model=str(response.get("model") or ""),
        provider=str(response.get("provider") or ""),
        fingerprint=str(response.get("system_fingerprint") or ""),
        reports_no_thinking=reports_no_thinking,
    )


def _divide_count(choices: list[RawCompletion]) -> list[RawCompletion]:
    """Divide the response's token count among its choices, since `usage` has only the total.

    Each choice gets the number of tokens that it lists. The total may be larger than the sum of
    these numbers, because some servers do not list the stop token. This surplus is divided equally
    among the choices that ended with a stop token. If it does not divide evenly, or could be hidden
    thinking, every choice keeps the total and is marked `is_usage_shared`.
    """
    # A server may list the tokens as `entries`, as `token_ids` or as both. Take the longer list.
    listed_counts = [max(len(choice.entries), len(choice.token_ids or ())) for choice in choices]
    has_stopped = [FINISH_BY_REASON.get(choice.finish_reason) == "stop" for choice in choices]
    total = choices[0].usage_tokens  # So far, every choice holds the whole response's `usage`.
    # The difference is negative if `usage` is missing or counts only one choice.
    surplus = max(0, total - sum(listed_counts))
    n_stopped = sum(has_stopped)
    max_unlisted = _max_unlisted_tokens(choices[0])
    if n_stopped:
        unlisted_each, remainder = divmod(surplus, n_stopped)
        can_divide = remainder == 0 and unlisted_each <= max_unlisted
    else:  # A small surplus is dropped, but a larger one could be hidden thinking.
        unlisted_each = 0
        can_divide = surplus <= max_unlisted
    if not can_divide:
        return [replace(choice, is_usage_shared=True) for choice in choices]

    divided = []
    for choice, listed, stopped in zip(choices, listed_counts, has_stopped, strict=True):
        if not listed:
            usage_tokens = 0  # The count is unknown.
        elif stopped:
            usage_tokens = listed + unlisted_each
        else:
            usage_tokens = listed
        # `usage` does not say how many of its thinking tokens belong to this choice.
        divided.append(replace(choice, usage_tokens=usage_tokens, usage_thinking_tokens=0))
    return divided


def _max_unlisted_tokens(choice: RawCompletion) -> int:
    """Return how many unlisted tokens a choice may have before they could be hidden thinking.

    The length of the thinking differs between choices, so it must not be divided equally.
    """
    if choice.reports_no_thinking:
        return FRAMING_TOKENS
    if choice.usage_thinking_tokens > 0:
        return 0  # Even a single unlisted token could be thinking.
    return 1  # `usage` says nothing about thinking, so allow only for the stop token.


def is_filter_error(error: object) -> bool:
    """Return whether an error's body says that a content filter blocked the prompt."""
    return bool(_FILTER_ERROR.search(str(error)))


def is_budget_error(error: object) -> bool:
    """Return whether an error's body says that the budget ended before the answer began."""
    return bool(_BUDGET_ERROR.search(str(error)))


def request_budget(body: Json) -> int | None:
    """Return the budget in a request's body, or None if it sets none."""
    for name in (*BUDGET_FIELDS, "max_output_tokens"):  # The last is the Responses API's.
        if body.get(name):
            return int(body[name])
    return None


def _finish_reason(choice: Json) -> str:
    """Return the choice's finish reason in lower case, or "none" if the server gave no reason."""
    return str(choice.get("finish_reason")).lower()


def _is_refused(choice: Json) -> bool:
    return FINISH_BY_REASON.get(_finish_reason(choice)) == "refused"


def _content_and_thinking(message: Json) -> tuple[str, str | None]:
    """Return a message's text, and its thinking if that was sent separately."""
    content = message.get("content")
    thinking = [message[name] for name in _THINKING_FIELDS if isinstance(message.get(name), str)]
    if isinstance(content, list):  # Mistral sends both as parts of `content`.
        thoughts = [joined_text(part["thinking"]) for part in content if "thinking" in part]
        if thoughts:
            thinking.append("".join(thoughts))
        content = [part for part in content if "thinking" not in part]
    # If the model refused, OpenAI sends its words in the field `refusal` and not in `content`.
    text = joined_text(content) or joined_text(message.get("refusal"))
    # A server may send several thinking fields, some of them empty, so take the longest text.
    return text, max(thinking, key=len, default=None)


def joined_text(parts: Any) -> str:
    """Return the text of a message's content, which is a string, None or a list of parts.

    Raises:
        TypeError: If the content is anything else.
    """
    if isinstance(parts, list):
        return "".join(part.get("text") or "" for part in parts)
    return "" + (parts or "")  # Adding to "" raises the TypeError if `parts` is not a string.


def _token_entries(logprobs: Json) -> list[Json]:
    """Return an entry in OpenAI's form for each listed token."""
    has_parallel_lists = logprobs.get("token_logprobs") and not logprobs.get("content")
    if not has_parallel_lists:
        thinking_entries = logprobs.get("reasoning_content") or ()  # DeepSeek lists these apart.
        answer_entries = logprobs.get("content") or ()
        return [*thinking_entries, *answer_entries]

    # Together AI and the /v1/completions endpoint send three parallel lists: the tokens, their
    # log-probabilities, and for each step the likeliest candidates as {token: value}.
    tokens = logprobs["tokens"]
    top_lists = logprobs.get("top_logprobs") or [None] * len(tokens)
    entries = []
    for token, logprob, top in zip(tokens, logprobs["token_logprobs"], top_lists, strict=False):
        candidates = [{"token": text, "logprob": value} for text, value in (top or {}).items()]
        entries.append({"token": token, "logprob": logprob, "top_logprobs": candidates})
    return entries


def _token_ids(choice: Json, entries: list[Json]) -> list[int] | None:
    """Return the generated tokens' ids, or None if the server did not give them."""
    separate_list = (
        choice.get("token_ids")  # vLLM
        or choice.get("response_token_ids")  # SGLang
        or (choice.get("logprobs") or {}).get("token_ids")  # Together
    )
    if separate_list:
        return list(separate_list)
    if not entries:
        return None
    if all(isinstance(entry.get("id"), int) for entry in entries):  # llama.cpp
        return [entry["id"] for entry in entries]
    # vLLM can also write `token_id:123` in place of each token's text.
    if all(re.fullmatch(r"token_id:\d+", entry["token"]) for entry in entries):
        return [int(entry["token"].removeprefix("token_id:")) for entry in entries]
    return None


def _token_counts(usage: Json) -> tuple[int, int]:
    """Return the number of generated tokens, and how many of them are known to be thinking."""
    generated = int(usage.get("completion_tokens") or 0)
    prompt = int(usage.get("prompt_tokens") or 0)
    details = usage.get("completion_tokens_details") or {}
    thinking = int(details.get("reasoning_tokens") or usage.get("reasoning_tokens") or 0)

    # Gemini and xAI include the thinking in `total_tokens` but not in `completion_tokens`. The
    # thinking is then the surplus of the total over the prompt and the completion.
    surplus = 0
    if prompt:  # Without the prompt's count, the surplus would include the prompt.
        surplus = int(usage.get("total_tokens") or 0) - prompt - generated
    # A surplus can have other causes, such as a proxy that counts the cached prompt tokens only in
    # the total. So it is taken as thinking only if the other counts agree.
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    equals_stated_thinking = surplus == thinking
    could_be_unstated_thinking = not thinking and surplus != cached
    if surplus > 0 and (equals_stated_thinking or could_be_unstated_thinking):
        return generated + surplus, surplus

    # If `completion_tokens` is less than the thinking alone, it cannot include the thinking.
    if thinking > generated:
        generated += thinking
    return generated, thinking
