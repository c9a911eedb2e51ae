"""What was detected, in words. `uspace check` prints it, and so does every run as it starts."""

import torch

from lm_eval_uspace.model.architecture import cached_values, logit_settings
from lm_eval_uspace.model.chat import FIXED_DATE
from lm_eval_uspace.model.generation import UNUSED_CHECKPOINT_KEYS
from lm_eval_uspace.model.kernels import missing_kernels
from lm_eval_uspace.model.prompt_encoder import PromptEncoder
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.store.trace import CATEGORIES
from lm_eval_uspace.utils.files import Json

PROMPTS = {
    "template": "the model's chat template, applied once",
    "task": "the task's own",
    "plain": "plain text, with no chat template",
    "magistral": "Magistral's control tokens and system prompt",
}
_KERNELS_HINT = (
    "without them its recurrent layers are slow on a GPU (fla is flash-linear-attention)"
)


def model_facts(spec: ModelSpec) -> dict[str, str]:
    architecture, options = spec.architecture, spec.options
    gain = "its stored weight"
    if options.gain == "effective":
        gain = "1 + w" if architecture.gain_offset() else "w"
    scaled = ", ".join(f"{name} {value}" for name, value in logit_settings(spec.config).items())
    scaled = scaled or "no capping or scaling"
    blocks = f"{len(architecture.blocks)} in {architecture.blocks_path}"
    missing = missing_kernels(spec.config)
    fitted = options.lens in ("auto", "fit")
    return {
        "model": f"{spec.name} at {options.revision}, {spec.dtype}",
        "profile": spec.profile.name if spec.profile else "none",
        "blocks": f"{blocks}; read-out at block {spec.block}",
        "final norm": f"{architecture.norm_path} ({type(architecture.norm).__name__}); gain {gain}",
        "head": f"{architecture.vocab_size} tokens x {architecture.width}; {scaled}",
        "context": f"{spec.context} tokens" if spec.context else "no stated limit",
        "lens": f"fitted on {options.corpus or 'the bundled passages'}" if fitted else options.lens,
        **({"steering": options.steer} if options.steer else {}),
        **({"missing kernels": f"{', '.join(missing)}; {_KERNELS_HINT}"} if missing else {}),
    }


def prompt_facts(prompt_encoder: PromptEncoder) -> dict[str, str]:
    generation, marker = prompt_encoder.generation, prompt_encoder.marker
    prompt = PROMPTS[prompt_encoder.chat.format]
    if prompt_encoder.chat.is_dated:
        prompt += f"; its date is fixed at {FIXED_DATE:%Y-%m-%d}"
    thinking = "no"
    if marker:
        found = "several tokens" if marker.token is None else f"token {marker.token}"
        thinking = f"yes, until {marker.text!r} ({found})"
        if generation.think_budget:
            thinking += f", which is forced after {generation.think_budget} tokens"
    own = prompt_encoder.spec.checkpoint_generation
    unused = [
        f"{k} {own[k]}" for k, off in UNUSED_CHECKPOINT_KEYS.items() if own.get(k, off) != off
    ]
    ignored = f"; not applied from the checkpoint: {', '.join(unused)}" if unused else ""
    stops = [
        f"{prompt_encoder.rules.decode([token])!r} ({token})" for token in generation.stop_tokens
    ]
    strings = {kind: texts for kind, texts in generation.stop_strings.items() if texts}
    stops += [
        f"{texts}" if prompt_encoder.is_raw else f"{texts} on {kind}"
        for kind, texts in strings.items()
    ]
    budget = ", ".join(f"{n} tokens on {kind}" for kind, n in generation.budgets.items())
    if prompt_encoder.is_raw:
        budget, ignored = f"{generation.budgets['short']} tokens", ""
    return {
        "prompt": prompt,
        "thinking": thinking,
        "sampling": generation.sampling_text() + ignored,
        "stops at": ", ".join(stops),
        "budget": budget,
    }


def memory_text(spec: ModelSpec, tokens: int) -> str:
    """An estimate from the config. A run measures the real cache."""
    dtype = getattr(torch, spec.dtype, torch.float32)
    weights = sum(p.numel() for p in spec.skeleton.parameters()) * dtype.itemsize
    row = cached_values(spec.config, tokens) * dtype.itemsize
    return (
        f"about {weights / 1e9:.2f} GB of weights, and {row / 1e9:.3f} GB of cache for each row "
        f"that reaches {tokens} tokens"
    )


def basis_facts(about: Json) -> dict[str, str]:
    facts = {"lens": str(about.get("lens", "a finished basis"))}
    for category in CATEGORIES if "words" in about else ():
        used, dropped = about["words"][category], about["dropped_words"][category]
        facts[category] = ", ".join(
            f"{len(words)} of {len(words) + len(dropped[side])} {side}"
            for side, words in used.items()
        )
    if "passages" in about:
        skipped = ", ".join(f"no. {number} ({why})" for number, why in about["skipped"].items())
        facts["passages"] = f"{about['passages']} used; skipped: {skipped or 'none'}"
        cosines = ", ".join(f"{cosine:.4f}" for cosine in about["halves"] or ())
        facts["halves agree"] = f"{cosines} (cosine per axis)" if cosines else "needs two passages"
    return facts
