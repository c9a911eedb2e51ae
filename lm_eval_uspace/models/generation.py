"""Every setting of sampling and stopping, made explicit."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.models.chat import Chat, Tokenizer, token_id
from lm_eval_uspace.models.options import OPTION_NAMES, Options, refuse_unknown
from lm_eval_uspace.models.thinking import PROBE, Marker

BUDGETS = {"short": 128, "choice": 2048, "math": 4096}
THINKING_BUDGETS = {"short": 8192, "choice": 32768, "math": 32768}
# A base model does not end its answer: it goes on to invent the next question.
PLAIN_STOPS = {"short": ["\n"], "choice": ["\nQuestion:"], "math": ["\nQuestion:"]}
# Greedy thinking tends to loop. This is what Qwen3, DeepSeek-R1 and SmolLM3 recommend.
THINKING_SAMPLING = {"temperature": 0.6, "top_p": 0.95}
BUDGET_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens")
SAMPLING_KEYS = ("temperature", "top_p", "top_k")
UNUSED_CHECKPOINT_KEYS = {"repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0}


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. Temperature 0 is greedy, and top-k 0 is off."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class Generation:
    """How a run samples and stops. Manifests store these fields, so they are a format."""

    temperature: float
    top_p: float
    top_k: int
    budgets: dict[str, int]
    """Most tokens to generate, by kind of question."""
    stop_strings: dict[str, list[str]]
    stop_tokens: list[int]
    think_budget: int | None = None
    """After this many tokens of thinking, the marker is written for the model."""

    def settings(self) -> Json:
        """An unset `think_budget` is left out, so that folders of release 0.1 keep their names."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def sampling_text(self) -> str:
        if not self.temperature:
            return "greedy"
        return f"temperature {self.temperature}, top-p {self.top_p}, top-k {self.top_k or 'off'}"


def choose_generation(
    asked: Json,
    options: Options,
    checkpoint: Json,
    chat: Chat,
    marker: Marker | None,
    context: int | None,
) -> Generation:
    """`--gen_kwargs` win over options, and those over the checkpoint's own settings."""
    known = (*BUDGET_KEYS, *SAMPLING_KEYS, "do_sample", "until", "think_budget")
    if misplaced := [name for name in asked if name in OPTION_NAMES and name not in known]:
        raise UspaceError(f"{misplaced[0]} is no key of --gen_kwargs. Move it to --model_args.")
    refuse_unknown(asked, known, "--gen_kwargs")
    if checkpoint.get("do_sample"):
        sampling = {"temperature": 1.0} | _sampling_part(checkpoint)
    elif marker:
        sampling = THINKING_SAMPLING | _sampling_part(checkpoint)
    else:
        sampling = {"temperature": 0.0}
    sampling = _override(sampling, _sampling_part(vars(options)), None)
    sampling = _override(sampling, _sampling_part(asked), asked.get("do_sample"))
    return Generation(
        temperature=float(sampling["temperature"]),
        top_p=float(sampling.get("top_p", 1.0)),
        top_k=max(0, sampling.get("top_k", 0)),
        budgets=_budgets(asked, options, marker, context),
        stop_strings=_stop_strings(asked.get("until"), chat),
        stop_tokens=_stop_tokens(options, checkpoint, chat, marker),
        think_budget=checked_think_budget(asked.get("think_budget", options.think_budget), marker),
    )


def _sampling_part(settings: Json) -> Json:
    part = {name: settings[name] for name in SAMPLING_KEYS if settings.get(name) is not None}
    for name, value in part.items():
        number = type(value) in (int, float) and math.isfinite(value)
        if name == "temperature" and not (number and value >= 0):
            raise UspaceError(f"temperature={value} is not valid: give 0 (greedy) or more.")
        if name == "top_p" and not (number and 0 < value <= 1):
            raise UspaceError(f"top_p={value} is not valid: give more than 0 and at most 1.")
        if name == "top_k" and not (type(value) is int and value >= -1):
            raise UspaceError(f"top_k={value} is not valid: give a whole number, or 0 for off.")
    return part


def _override(base: Json, new: Json, do_sample: bool | None) -> Json:
    if do_sample not in (None, True, False):
        raise UspaceError(f"do_sample={do_sample} is not valid: give True or False.")
    if do_sample is not None:
        if "temperature" in new and bool(new["temperature"]) != do_sample:
            raise UspaceError(
                f"do_sample={do_sample} contradicts temperature={new['temperature']}. Give the "
                "temperature alone: 0 is greedy."
            )
        new = {"temperature": (base["temperature"] or 1.0) if do_sample else 0.0} | new
    merged = base | new
    if merged["temperature"]:
        return merged
    if new.get("top_p", 1) < 1 or new.get("top_k", 0) > 0:
        raise UspaceError("top_p and top_k do nothing in greedy decoding. Set a temperature too.")
    return {"temperature": 0.0}


def _budgets(
    asked: Json, options: Options, marker: Marker | None, context: int | None
) -> dict[str, int]:
    given = [asked[key] for key in BUDGET_KEYS if key in asked]
    budget = given[0] if given else options.max_gen_toks
    if budget is None:
        defaults = THINKING_BUDGETS if marker else BUDGETS
        return {kind: min(n, context // 2) if context else n for kind, n in defaults.items()}
    if type(budget) is not int or budget < 1 or any(other != budget for other in given):
        raise UspaceError(f"The token budget {given or budget} is not valid: set max_gen_toks=N.")
    return dict.fromkeys(BUDGETS, budget)


def checked_think_budget(given: int | None, marker: Marker | None) -> int | None:
    if given is not None and (type(given) is not int or given < 1):
        raise UspaceError(f"think_budget={given} is not valid: give a number of tokens, 1 or more.")
    if given is not None and marker is None:
        raise UspaceError(
            "think_budget ends a model's thinking, but this model runs without any. Drop it, or "
            "add thinking=True and think_end_token if the model does think."
        )
    return given


def _stop_strings(until: str | list[str] | None, chat: Chat) -> dict[str, list[str]]:
    if not until:
        return dict(PLAIN_STOPS) if chat.format == "plain" else {kind: [] for kind in BUDGETS}
    strings = until if isinstance(until, list) else [until]
    if not all(isinstance(text, str) and text for text in strings):
        raise UspaceError(f"until={until!r} is not valid: give a string or a list of strings.")
    return dict.fromkeys(BUDGETS, strings)


def _stop_tokens(
    options: Options, checkpoint: Json, chat: Chat, marker: Marker | None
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


def _end_of_turn(chat: Chat) -> list[int]:
    """The special token that the template puts after a reply: checkpoints often forget it."""
    if chat.format != "template":
        return []
    after = chat.render("?", reply=PROBE).rpartition(PROBE)[2].strip()
    first = chat.tokenizer.encode(after, add_special_tokens=False)[:1]
    return first if not chat.tokenizer.decode(first, skip_special_tokens=True) else []


def _in_marker(tokenizer: Tokenizer, token: int, marker: Marker | None) -> bool:
    piece = tokenizer.decode([token])
    return marker is not None and bool(piece) and piece in marker.text


def _named_token(tokenizer: Tokenizer, name: str | int) -> int:
    token = name if isinstance(name, int) else token_id(tokenizer, name)
    if token is None or not 0 <= token < len(tokenizer):
        raise UspaceError(f"stop_tokens: {name!r} is not one token. For text, use until=...")
    return token


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
