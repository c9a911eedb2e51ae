"""Keep a built-in task's prompts and tokens the same under `uspace-hf` as under lm-eval's `hf`.

`hf` is lm-eval's model class for transformers (`HFLM`), and `uspace-hf` is ours. With the model
argument `record=True`, our decode loop generates a built-in task's answers and records their
signals.

This module builds chat prompts as `hf` does, except that a template's date is fixed. It also
detects generation settings that our loop does not implement. A task with such a setting falls back
to `hf`, and no signals are recorded.
"""

from types import SimpleNamespace

from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_uspace.model.chat import with_fixed_date
from lm_eval_uspace.model.hf_compat import DEFAULT_BUDGET, builtin_task_formatter
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.utils.files import Json

SUPPORTED = ("until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "think_budget")
"""The generation settings that our decode loop implements. `until` has a task's stop strings."""
UNSUPPORTED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "sequence_bias": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "num_return_sequences": 1,
    "stop_strings": None,  # This is transformers' own option. We implement lm-eval's `until`.
    "exponential_decay_length_penalty": None,
}
"""Settings of transformers' `generate` that our loop lacks, each with the value that turns it off.

A task can still be recorded if all of them are off.
"""
UNSUPPORTED_IN_SAMPLING = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
"""Further unsupported settings, in the same format. These have an effect only when sampling."""


def apply_chat_template(spec: ModelSpec, messages: list[Json], add_generation_prompt: bool) -> str:
    """Format chat messages with `hf`'s own code, without loading the model's weights.

    If the template inserts today's date, we use a fixed date, so that a run can resume tomorrow.
    """
    # `chat` holds the model's chat template, and the arguments that `hf` would give that template.
    chat = builtin_task_formatter(spec)
    template_args = {**chat.template_args, "chat_template": with_fixed_date(chat.template)}
    # Creating an `HFLM` would load the weights. Its method `apply_chat_template` reads only these
    # two attributes, so we pass a simple object as `self`.
    stand_in = SimpleNamespace(tokenizer=spec.tokenizer, chat_template_args=template_args)
    return str(HFLM.apply_chat_template(stand_in, messages, add_generation_prompt))


def check_builtin_settings(spec: ModelSpec, gen_kwargs: Json) -> str | None:
    """Return why our loop would not generate the same tokens as `hf`, or None if it would.

    The reason becomes part of a message about the task, and refers to the task as "it".

    Args:
        spec: The model. Its checkpoint has default generation settings, which `hf` applies too.
        gen_kwargs: The task's generation settings.
    """
    # This renames aliases (`max_new_tokens` becomes `max_gen_toks`), and always sets `do_sample`.
    # `DEFAULT_BUDGET` fills in a missing `max_gen_toks`, whose value does not matter here.
    task_settings = normalize_gen_kwargs(gen_kwargs, DEFAULT_BUDGET)
    # If the temperature is missing or 0, `hf` passes 0 to transformers, which then refuses to
    # sample. We leave such a task to `hf`, so that it behaves the same under both model classes.
    if task_settings["do_sample"] and not task_settings.get("temperature"):
        return "it samples without a temperature"

    off_values = dict(UNSUPPORTED)
    if task_settings["do_sample"]:
        off_values |= UNSUPPORTED_IN_SAMPLING
    effective_settings = spec.checkpoint_generation_config | task_settings
    for name, value in effective_settings.items():
        # None and [] also mean that a setting is off.
        if name in off_values and value not in (off_values[name], None, []):
            whose = "its" if name in task_settings else "the checkpoint's"
            fix = f"--gen_kwargs {name}={off_values[name]} turns it off"
            return f"{whose} {name}={value} is not implemented here ({fix})"

    # Only the task's settings are checked for unknown names. A checkpoint's settings also include
    # entries that need no support here, such as `pad_token_id` and `transformers_version`.
    unknown = set(task_settings).difference(SUPPORTED, UNSUPPORTED, UNSUPPORTED_IN_SAMPLING)
    if unknown:
        example = sorted(unknown)[0]
        return f"its generation setting {example} is not implemented here"
    return None
