"""Where `uspace-hf` stands in for lm-eval's `hf`: its chat template, and what it cannot follow."""

from types import SimpleNamespace

from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_uspace.model.chat import with_fixed_date
from lm_eval_uspace.model.hf_compat import DEFAULT_BUDGET, task_chat
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.utils.files import Json

FOLLOWED = ("until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "think_budget")
# What else changes the tokens of transformers' `generate`, with the value at which it does not.
NOT_FOLLOWED = {
    "repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "min_length": 0,
    "min_new_tokens": 0, "bad_words_ids": None, "suppress_tokens": None, "sequence_bias": None,
    "begin_suppress_tokens": None, "forced_bos_token_id": None, "forced_eos_token_id": None,
    "num_return_sequences": 1, "stop_strings": None, "exponential_decay_length_penalty": None,
}  # fmt: skip
NOT_FOLLOWED_IN_SAMPLING = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


def apply_chat_template(spec: ModelSpec, messages: list[Json], add_generation_prompt: bool) -> str:
    """`hf`'s own code, without its weights, and with the template's date fixed."""
    chat = task_chat(spec)
    args = {**chat.template_args, "chat_template": with_fixed_date(chat.template)}
    stand_in = SimpleNamespace(tokenizer=spec.tokenizer, chat_template_args=args)
    return str(HFLM.apply_chat_template(stand_in, messages, add_generation_prompt))


def why_not_followed(spec: ModelSpec, gen_kwargs: Json) -> str | None:
    """Why our loop would not give `hf`'s tokens under these settings, if it would not."""
    asked = normalize_gen_kwargs(gen_kwargs, DEFAULT_BUDGET)
    if asked["do_sample"] and not asked.get("temperature"):
        return "it samples without a temperature"
    neutral = NOT_FOLLOWED | (NOT_FOLLOWED_IN_SAMPLING if asked["do_sample"] else {})
    for name, value in (spec.checkpoint_generation | asked).items():
        if name in neutral and value not in (neutral[name], None, []):
            whose = "its" if name in asked else "the checkpoint's"
            fix = f"--gen_kwargs {name}={neutral[name]} turns it off"
            return f"{whose} {name}={value} is not implemented here ({fix})"
    unknown = set(asked) - {*FOLLOWED, *NOT_FOLLOWED, *NOT_FOLLOWED_IN_SAMPLING}
    return f"its generation setting {min(unknown)} is not implemented here" if unknown else None
