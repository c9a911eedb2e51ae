"""Choose the sampling, the budgets and the stop strings for our own tasks.

Every setting gets an explicit value, so that no library's default applies unnoticed. Local models
and servers both use this module. Each kind of item has a budget and a list of stop strings. The
kinds are "short" (a short answer), "choice" (multiple choice) and "math".
"""

import math

from lm_eval_uspace.model.options import OPTION_NAMES, ModelOptions
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json

_KINDS = ("short", "choice", "math")
# The default budgets, for a model that does not think and for one that does.
BUDGETS = {"short": 128, "choice": 2048, "math": 4096}
THINKING_BUDGETS = {"short": 8192, "choice": 32768, "math": 32768}
THINKING_SAMPLING = {"temperature": 0.6, "top_p": 0.95}
"""Greedy thinking tends to loop. These values are what Qwen3, DeepSeek-R1 and SmolLM3 recommend."""
BUDGET_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens")
"""The names of the budget in lm-eval, transformers and OpenAI's API. We accept all three."""
SAMPLING_KEYS = ("temperature", "top_p", "top_k")
GEN_KWARGS_KEYS = (*BUDGET_KEYS, *SAMPLING_KEYS, "do_sample", "until", "think_budget")
"""All keys that `--gen_kwargs` may have. `think_budget` is read in `generation.py`."""


def choose_sampling(
    gen_kwargs: Json, options: ModelOptions, checkpoint_settings: Json, thinks: bool
) -> Sampling:
    """Return the sampling settings. A temperature of 0 means greedy decoding.

    Args:
        gen_kwargs: The user's `--gen_kwargs`, which win over `options`.
        options: Our model arguments, which win over `checkpoint_settings`.
        checkpoint_settings: What the checkpoint states, as in its generation_config.json.
        thinks: Whether the model thinks. If so, it samples by default.
    """
    # `OPTION_NAMES` are the keys of --model_args. A few, such as temperature, are also valid in
    # --gen_kwargs.
    for name in gen_kwargs:
        if name in OPTION_NAMES and name not in GEN_KWARGS_KEYS:
            raise UspaceError(f"{name} is not a key of --gen_kwargs. Move it to --model_args.")
    refuse_unknown_keys(gen_kwargs, GEN_KWARGS_KEYS, "--gen_kwargs")

    if checkpoint_settings.get("do_sample"):
        # A checkpoint that samples but states no temperature gets 1.0, as in transformers.
        sampling = {"temperature": 1.0} | _sampling_values(checkpoint_settings)
    elif thinks:
        # A thinking model samples even without `do_sample`. The checkpoint's values, if it states
        # any, replace our defaults.
        sampling = THINKING_SAMPLING | _sampling_values(checkpoint_settings)
    else:  # As in transformers, a checkpoint's sampling values are ignored without `do_sample`.
        sampling = {"temperature": 0.0}
    from_model_args = _sampling_values(vars(options))
    sampling = _override(sampling, from_model_args)
    from_gen_kwargs = _sampling_values(gen_kwargs)
    sampling = _override(sampling, from_gen_kwargs, do_sample=gen_kwargs.get("do_sample"))
    return Sampling(
        temperature=float(sampling["temperature"]),
        top_p=float(sampling.get("top_p", 1.0)),
        top_k=max(0, sampling.get("top_k", 0)),  # vLLM's users write -1 for "off".
    )


def _sampling_values(settings: Json) -> Json:
    """Check and return the temperature, top-p and top-k in `settings`. Omit any that is unset."""
    values = {name: settings[name] for name in SAMPLING_KEYS if settings.get(name) is not None}
    for name, value in values.items():
        # `isinstance` would accept True and False as integers.
        is_number = type(value) in (int, float) and math.isfinite(value)
        if name == "temperature" and not (is_number and value >= 0):
            raise UspaceError(f"temperature={value} is not valid: give 0 (greedy) or more.")
        if name == "top_p" and not (is_number and 0 < value <= 1):
            raise UspaceError(f"top_p={value} is not valid: give more than 0 and at most 1.")
        if name == "top_k" and not (type(value) is int and value >= -1):
            raise UspaceError(f"top_k={value} is not valid: give a whole number, or 0 for off.")
    return values


def _override(base: Json, changes: Json, do_sample: bool | None = None) -> Json:
    """Return the sampling settings `base` with the user's `changes` and `do_sample` applied.

    The user may overrule anything in `base`. An error is raised only if the user's own values
    contradict each other, or would have no effect. `do_sample` is None if the user did not set it.
    """
    if do_sample not in (None, True, False):
        raise UspaceError(f"do_sample={do_sample} is not valid: give True or False.")
    merged = base | changes
    temperature_implies_sampling = merged["temperature"] > 0
    if do_sample is not None and do_sample != temperature_implies_sampling:
        if "temperature" in changes:
            raise UspaceError(
                f"do_sample={do_sample} contradicts temperature={changes['temperature']}. "
                "Give the temperature alone: 0 is greedy."
            )
        # `do_sample` overrules the temperature in `base`. 1.0 is transformers' default temperature.
        merged["temperature"] = 1.0 if do_sample else 0.0
    if merged["temperature"] > 0:
        return merged
    # Greedy decoding uses neither top-p nor top-k, so the user may only set them to "off", which is
    # top_p=1 and top_k=0 (or -1).
    if changes.get("top_p", 1) < 1 or changes.get("top_k", 0) > 0:
        raise UspaceError("top_p and top_k do nothing in greedy decoding. Set a temperature too.")
    return {"temperature": 0.0}


def choose_budgets(
    gen_kwargs: Json, options: ModelOptions, thinks: bool, context: int | None
) -> dict[str, int]:
    """Return the budget for each kind of item.

    A budget that the user gives applies to all kinds. A default budget is capped at half of
    `context`, to leave room for the prompt. `context` is the model's context length, or None if
    that is unknown.
    """
    gen_kwargs_budgets = [gen_kwargs[key] for key in BUDGET_KEYS if key in gen_kwargs]
    budget = gen_kwargs_budgets[0] if gen_kwargs_budgets else options.max_gen_toks
    if budget is None:
        defaults = THINKING_BUDGETS if thinks else BUDGETS
        if not context:
            return dict(defaults)
        return {kind: min(default, context // 2) for kind, default in defaults.items()}
    # For example, max_gen_toks=100 and max_tokens=200 disagree.
    keys_disagree = any(other != budget for other in gen_kwargs_budgets)
    if type(budget) is not int or budget < 1 or keys_disagree:
        as_given = gen_kwargs_budgets or options.max_gen_toks
        raise UspaceError(f"The token budget {as_given} is not valid: set max_gen_toks=N.")
    return dict.fromkeys(_KINDS, budget)


def stop_strings(until: str | list[str] | None) -> dict[str, list[str]]:
    """Return the stop strings for each kind of item, from `until` in `--gen_kwargs`."""
    if not until:
        return {kind: [] for kind in _KINDS}
    strings = until if isinstance(until, list) else [until]
    if not all(isinstance(text, str) and text for text in strings):
        raise UspaceError(f"until={until!r} is not valid: give a string or a list of strings.")
    return dict.fromkeys(_KINDS, strings)
