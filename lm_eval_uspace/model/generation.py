"""How one model samples and stops, from its checkpoint and its tokenizer."""

from dataclasses import asdict
from typing import Any

from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer, token_id
from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.model.sampling import choose_budgets, choose_sampling, stop_strings
from lm_eval_uspace.model.thinking import PROBE, closing_text
from lm_eval_uspace.store.settings import GenerationSettings, ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# A base model does not end its answer: it goes on to invent the next question.
PLAIN_STOPS = {"short": ["\n"], "choice": ["\nQuestion:"], "math": ["\nQuestion:"]}
UNUSED_CHECKPOINT_KEYS = {"repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0}


def choose_generation(
    asked: Json,
    options: ModelOptions,
    checkpoint: Json,
    chat: ChatFormatter,
    marker: ThinkingMarker | None,
    context: int | None,
) -> GenerationSettings:
    sampling, until = choose_sampling(asked, options, checkpoint, bool(marker)), asked.get("until")
    is_bare = chat.format == "plain" and not until
    return GenerationSettings(
        **asdict(sampling),
        budgets=choose_budgets(asked, options, bool(marker), context),
        stop_strings=dict(PLAIN_STOPS) if is_bare else stop_strings(until),
        stop_tokens=_stop_tokens(options, checkpoint, chat, marker),
        **forcing(asked.get("think_budget", options.think_budget), chat, marker),
    )


def forcing(given: int | None, chat: ChatFormatter, marker: ThinkingMarker | None) -> Json:
    """The fields of a `GenerationSettings` that end the thinking after `given` tokens."""
    if given is not None and (type(given) is not int or given < 1):
        raise UspaceError(f"think_budget={given} is not valid: give a number of tokens, 1 or more.")
    if given is not None and marker is None:
        raise UspaceError(
            "think_budget ends a model's thinking, but this model runs without any. Drop it, or "
            "add thinking=True and think_end_token if the model does think."
        )
    if given is None or marker is None:
        return {}
    closing = closing_text(chat, marker)
    return {"think_budget": given, "closing": None if closing == marker.text else closing}


def _stop_tokens(
    options: ModelOptions, checkpoint: Json, chat: ChatFormatter, marker: ThinkingMarker | None
) -> list[int]:
    tokenizer = chat.tokenizer
    if options.stop_tokens is not None:
        tokens = {_named_token(tokenizer, name) for name in _listed(options.stop_tokens)}
    else:
        tokens = {*_listed(checkpoint.get("eos_token_id")), *_listed(tokenizer.eos_token_id)}
        tokens |= {t for t in _end_of_turn(chat) if not _in_marker(tokenizer, t, marker)}
    if not tokens or any(_in_marker(tokenizer, token, marker) for token in tokens):
        raise UspaceError(
            "Cannot tell which token ends this model's answer, but not its thinking. Set "
            "stop_tokens in --model_args to its text or id (a list, in a profile)."
        )
    return sorted(tokens)


def _end_of_turn(chat: ChatFormatter) -> list[int]:
    """The special token that the template puts after a reply: checkpoints often forget it."""
    if chat.format != "template":
        return []
    after = chat.render("?", reply=PROBE).rpartition(PROBE)[2].strip()
    first = chat.tokenizer.encode(after, add_special_tokens=False)[:1]
    return first if not chat.tokenizer.decode(first, skip_special_tokens=True) else []


def _in_marker(tokenizer: Tokenizer, token: int, marker: ThinkingMarker | None) -> bool:
    piece = tokenizer.decode([token])
    return marker is not None and bool(piece) and piece in marker.text


def _named_token(tokenizer: Tokenizer, name: str | int) -> int:
    token = name if isinstance(name, int) else token_id(tokenizer, name)
    if token is None or not 0 <= token < len(tokenizer):
        raise UspaceError(f"stop_tokens: {name!r} is not one token. For text, use until=...")
    return token


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
