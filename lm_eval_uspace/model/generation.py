"""Choose how a local model samples and stops on our own tasks.

`sampling.py` chooses the sampling settings and the budgets, for local models and servers alike.
This module adds the settings that need a tokenizer: the stop tokens, and the text that is forced to
end the thinking after `think_budget` tokens.
"""

from typing import Any

from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer, single_token_id
from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.model.sampling import choose_budgets, choose_sampling, stop_strings
from lm_eval_uspace.model.thinking import PLACEHOLDER_TEXT, closing_text
from lm_eval_uspace.store.settings import GenerationSettings, ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

BASE_MODEL_STOPS = {"short": ["\n"], "choice": ["\nQuestion:"], "math": ["\nQuestion:"]}
"""Stop strings for a base model (one without a chat template), by the kind of item.

Without them, such a model would finish its answer and then invent the next question.
"""
UNUSED_CHECKPOINT_KEYS = {"repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0}
"""Settings in a checkpoint's generation_config.json that we never apply.

Each maps to the value at which it has no effect. describe.py tells the user if a checkpoint asks
for another value.
"""


def choose_generation(
    gen_kwargs: Json,
    *,
    options: ModelOptions,
    checkpoint_settings: Json,
    chat: ChatFormatter,
    marker: ThinkingMarker | None,
    context: int | None,
) -> GenerationSettings:
    """Return all the settings for generating with one model.

    Args:
        gen_kwargs: The user's `--gen_kwargs`, which override `options`.
        options: Our options from `--model_args`, which override `checkpoint_settings`.
        checkpoint_settings: The checkpoint's defaults, such as those in its generation_config.json.
        chat: The formatter of the model's prompts.
        marker: What ends the model's thinking, or None if it does not think.
        context: The model's context length, which limits the default budgets, or None if unknown.
    """
    thinks = marker is not None
    sampling = choose_sampling(gen_kwargs, options, checkpoint_settings, thinks)
    budgets = choose_budgets(gen_kwargs, options, thinks, context)
    until = gen_kwargs.get("until")  # The user's stop strings, or None.
    is_base_model = chat.format == "plain"
    needs_base_model_stops = is_base_model and not until
    think_budget = gen_kwargs.get("think_budget", options.think_budget)
    return GenerationSettings(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        budgets=budgets,
        stop_strings=dict(BASE_MODEL_STOPS) if needs_base_model_stops else stop_strings(until),
        stop_tokens=_stop_tokens(options, checkpoint_settings, chat, marker),
        **think_budget_fields(think_budget, chat, marker),
    )


def think_budget_fields(
    think_budget: int | None, chat: ChatFormatter, marker: ThinkingMarker | None
) -> Json:
    """Return the `GenerationSettings` fields that end the thinking after `think_budget` tokens.

    The fields are `think_budget` and `closing`. `closing` is the text to force: the marker with the
    white space that the model usually writes around it. It is None if there is no such white space,
    and the marker alone is then forced. If `think_budget` is None, the result is an empty dict.
    """
    if think_budget is None:
        return {}
    # Compare the type exactly, because `isinstance(True, int)` is true.
    if type(think_budget) is not int or think_budget < 1:
        raise UspaceError(
            f"think_budget={think_budget} is not valid: give a number of tokens, 1 or more."
        )
    if marker is None:
        raise UspaceError(
            "think_budget ends a model's thinking, but this model runs without any. Drop it, or "
            "add thinking=True and think_end_token if the model does think."
        )
    closing = closing_text(chat, marker)
    return {"think_budget": think_budget, "closing": None if closing == marker.text else closing}


def _stop_tokens(
    options: ModelOptions,
    checkpoint_settings: Json,
    chat: ChatFormatter,
    marker: ThinkingMarker | None,
) -> list[int]:
    """Return the tokens that end an answer: those that the user gave, or else the model's own.

    Raises:
        UspaceError: If there is no stop token, or if one is part of the marker and would therefore
            stop the generation before the answer begins.
    """
    tokenizer = chat.tokenizer
    if options.stop_tokens is not None:
        tokens = {_parse_stop_token(tokenizer, value) for value in _as_list(options.stop_tokens)}
    else:
        tokens = set(_as_list(checkpoint_settings.get("eos_token_id")))
        tokens.update(_as_list(tokenizer.eos_token_id))
        end_of_turn = _end_of_turn_token(chat)
        # We inferred the end-of-turn token ourselves, so we may drop it if it is in the marker. A
        # token that the model or the user declared is never dropped, and raises the error below.
        if end_of_turn is not None and not _is_in_marker(tokenizer, end_of_turn, marker):
            tokens.add(end_of_turn)
    if not tokens or any(_is_in_marker(tokenizer, token, marker) for token in tokens):
        raise UspaceError(
            "Cannot tell which token ends this model's answer without also ending its thinking. "
            "Set stop_tokens in --model_args to that token's text or id. In a profile, write "
            "stop_tokens as a list."
        )
    return sorted(tokens)


def _end_of_turn_token(chat: ChatFormatter) -> int | None:
    """Return the special token that the chat template puts after the model's turn, if any.

    Checkpoints often leave it out of their end-of-sequence tokens.
    """
    if chat.format != "template":  # The prompts are not written by a chat template.
        return None
    # Render the question "?" with a dummy answer, to see what the template writes after the answer.
    conversation = chat.render("?", answer=PLACEHOLDER_TEXT)
    _, _, after_answer = conversation.rpartition(PLACEHOLDER_TEXT)
    tokens = chat.tokenizer.encode(after_answer.strip(), add_special_tokens=False)
    if not tokens:
        return None
    # The first token after the answer ends the turn. With `skip_special_tokens`, a special token
    # decodes to "".
    is_special = chat.tokenizer.decode(tokens[:1], skip_special_tokens=True) == ""
    return tokens[0] if is_special else None


def _is_in_marker(tokenizer: Tokenizer, token: int, marker: ThinkingMarker | None) -> bool:
    """Return whether a token's text occurs in the marker.

    For example, the marker of gpt-oss has several tokens, one of which is `<|end|>`.
    """
    text = tokenizer.decode([token])
    # The empty text is ruled out, since `in` would find it in any marker.
    return marker is not None and text != "" and text in marker.text


def _parse_stop_token(tokenizer: Tokenizer, text_or_id: str | int) -> int:
    token = text_or_id if isinstance(text_or_id, int) else single_token_id(tokenizer, text_or_id)
    if token is None or not 0 <= token < len(tokenizer):
        raise UspaceError(
            f"stop_tokens: {text_or_id!r} is not one token. "
            "To stop at a longer text, use until=... instead."
        )
    return token


def _as_list(value: Any) -> list[Any]:
    """Turn None, a single value or a sequence of values into a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]
