"""The shapes in which servers send a chat completion, read into one. Nothing is checked here."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

from lm_eval_uspace.store.trace import Finish
from lm_eval_uspace.utils.files import Json

FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("stop", "end", "eos", "eos_token", "stop_sequence", "end_turn"), "stop"),
    **dict.fromkeys(("complete", "completed"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "content_filtered", "refusal", "safety"), "refused"),
    **dict.fromkeys(("recitation", "prohibited_content", "blocklist", "spii"), "refused"),
}
FAILURES = ("abort", "error", "insufficient_system_resource")
"""The finish reasons of a request that broke off, and may well succeed the next time."""
# DeepSeek, OpenAI's reasoning models and OpenRouter say it only in words.
_OF_A_FILTER = re.compile(
    r"""code["']: *["'](content_filter|content_policy_violation|data_inspection_failed)"""
    r"|content exists risk|your (prompt|input) was flagged",
    re.IGNORECASE,
)
_THINKING_FIELDS = ("reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class RawCompletion:
    """What a server said, under our names. Its parts may contradict each other."""

    content: str
    reasoning: str | None
    finish_reason: str
    entries: list[Json]
    """For each listed token, OpenAI's `token`, `logprob`, `bytes` and `top_logprobs`."""
    token_ids: list[int] | None
    counted: int
    """The generated tokens by its usage, the thinking included. 0 if it has no usage."""
    counted_thinking: int
    prompt_ids: list[int] | None
    prompt_length: int | None
    model: str
    provider: str
    fingerprint: str

    @property
    def pieces(self) -> list[str] | None:
        """The listed tokens' texts. A token that ends within a character hands its bytes on."""
        if not self.entries or self.entries[0]["token"].startswith("token_id:"):
            return None
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        return [decode(bytes(e["bytes"])) if e.get("bytes") else e["token"] for e in self.entries]


def read_dialect(reply: Json) -> RawCompletion:
    """Raises `LookupError`, `TypeError` or the like for what is no chat completion."""
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = choice.get("message") or {} if _is_refused(choice) else choice["message"]
    content, reasoning = _texts(message)
    entries, (counted, counted_thinking) = _entries(choice.get("logprobs") or {}), _counts(usage)
    return RawCompletion(
        content=content,
        reasoning=reasoning,
        finish_reason="refusal" if message.get("refusal") else _finish_reason(choice),
        entries=entries,
        token_ids=_token_ids(choice, entries),
        counted=counted,
        counted_thinking=counted_thinking,
        prompt_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        prompt_length=int(usage.get("prompt_tokens") or 0) or None,
        model=str(reply.get("model") or ""),
        provider=str(reply.get("provider") or ""),
        fingerprint=str(reply.get("system_fingerprint") or ""),
    )


def is_filter_error(error: object) -> bool:
    """Whether an error's body says that a content filter blocked the prompt."""
    return bool(_OF_A_FILTER.search(str(error)))


def _finish_reason(choice: Json) -> str:
    return str(choice.get("finish_reason")).lower()


def _is_refused(choice: Json) -> bool:
    return FINISHES.get(_finish_reason(choice)) == "refused"


def _texts(message: Json) -> tuple[str, str | None]:
    """The answer, and the thinking if it came apart. Mistral sends both as parts of `content`."""
    content = message.get("content")
    apart = [message[name] for name in _THINKING_FIELDS if isinstance(message.get(name), str)]
    if isinstance(content, list):
        thoughts = [joined_text(part["thinking"]) for part in content if "thinking" in part]
        apart += ["".join(thoughts)] if thoughts else []
        content = [part for part in content if "thinking" not in part]
    answer = joined_text(content) or joined_text(message.get("refusal"))
    return answer, max(apart, key=len, default=None)


def joined_text(parts: Any) -> str:
    """Of a content that is a text, or a list of parts."""
    if isinstance(parts, list):
        return "".join(part.get("text") or "" for part in parts)
    return "" + (parts or "")


def _entries(logprobs: Json) -> list[Json]:
    """DeepSeek lists the thinking's tokens apart, and Together sends parallel lists."""
    if logprobs.get("content") or not logprobs.get("token_logprobs"):
        return [*(logprobs.get("reasoning_content") or ()), *(logprobs.get("content") or ())]
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        {
            "token": token,
            "logprob": value,
            "top_logprobs": [{"token": k, "logprob": v} for k, v in (top or {}).items()],
        }
        for token, value, top in zip(tokens, logprobs["token_logprobs"], tops, strict=False)
    ]


def _token_ids(choice: Json, entries: list[Json]) -> list[int] | None:
    """vLLM and SGLang list them apart, vLLM also as `token_id:N`, and llama.cpp in each entry."""
    of_together = (choice.get("logprobs") or {}).get("token_ids")
    if apart := choice.get("token_ids") or choice.get("response_token_ids") or of_together:
        return list(apart)
    if all(isinstance(entry.get("id"), int) for entry in entries):
        return [entry["id"] for entry in entries] or None
    if all(re.fullmatch(r"token_id:\d+", entry["token"]) for entry in entries):
        return [int(entry["token"].removeprefix("token_id:")) for entry in entries]
    return None


def _counts(usage: Json) -> tuple[int, int]:
    """The generated tokens, and those of them that are known to be thinking."""
    counted, prompt = (int(usage.get(f"{part}_tokens") or 0) for part in ("completion", "prompt"))
    details = usage.get("completion_tokens_details") or {}
    thinking = int(details.get("reasoning_tokens") or usage.get("reasoning_tokens") or 0)
    # Gemini and xAI count the thinking only in the total. Some proxies do so with a cached prompt.
    beside = int(usage.get("total_tokens") or 0) - prompt - counted if prompt else 0
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if beside > 0 and (beside == thinking or (beside != cached and not thinking)):
        return counted + beside, beside
    return counted + (thinking if thinking > counted else 0), thinking
