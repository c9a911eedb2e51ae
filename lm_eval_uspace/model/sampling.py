"""Every setting of sampling and of budgets, made explicit. None needs a model."""

import math

from lm_eval_uspace.model.options import OPTION_NAMES, ModelOptions
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown
from lm_eval_uspace.utils.files import Json

BUDGETS = {"short": 128, "choice": 2048, "math": 4096}
THINKING_BUDGETS = {"short": 8192, "choice": 32768, "math": 32768}
# Greedy thinking tends to loop. This is what Qwen3, DeepSeek-R1 and SmolLM3 recommend.
THINKING_SAMPLING = {"temperature": 0.6, "top_p": 0.95}
BUDGET_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens")
SAMPLING_KEYS = ("temperature", "top_p", "top_k")


def choose_sampling(asked: Json, options: ModelOptions, checkpoint: Json, thinks: bool) -> Sampling:
    """`--gen_kwargs` win over options, and those over the checkpoint's own settings."""
    known = (*BUDGET_KEYS, *SAMPLING_KEYS, "do_sample", "until", "think_budget")
    if misplaced := [name for name in asked if name in OPTION_NAMES and name not in known]:
        raise UspaceError(f"{misplaced[0]} is no key of --gen_kwargs. Move it to --model_args.")
    refuse_unknown(asked, known, "--gen_kwargs")
    if checkpoint.get("do_sample"):
        sampling = {"temperature": 1.0} | _sampling_part(checkpoint)
    elif thinks:
        sampling = THINKING_SAMPLING | _sampling_part(checkpoint)
    else:
        sampling = {"temperature": 0.0}
    sampling = _override(sampling, _sampling_part(vars(options)), None)
    sampling = _override(sampling, _sampling_part(asked), asked.get("do_sample"))
    return Sampling(
        temperature=float(sampling["temperature"]),
        top_p=float(sampling.get("top_p", 1.0)),
        top_k=max(0, sampling.get("top_k", 0)),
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


def choose_budgets(
    asked: Json, options: ModelOptions, thinks: bool, context: int | None
) -> dict[str, int]:
    given = [asked[key] for key in BUDGET_KEYS if key in asked]
    budget = given[0] if given else options.max_gen_toks
    if budget is None:
        defaults = THINKING_BUDGETS if thinks else BUDGETS
        return {kind: min(n, context // 2) if context else n for kind, n in defaults.items()}
    if type(budget) is not int or budget < 1 or any(other != budget for other in given):
        raise UspaceError(f"The token budget {given or budget} is not valid: set max_gen_toks=N.")
    return dict.fromkeys(BUDGETS, budget)


def stop_strings(until: str | list[str] | None) -> dict[str, list[str]]:
    if not until:
        return {kind: [] for kind in BUDGETS}
    strings = until if isinstance(until, list) else [until]
    if not all(isinstance(text, str) and text for text in strings):
        raise UspaceError(f"until={until!r} is not valid: give a string or a list of strings.")
    return dict.fromkeys(BUDGETS, strings)
