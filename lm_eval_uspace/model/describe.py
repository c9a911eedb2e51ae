"""Put into words what was detected about a model, its prompt and its basis.

`uspace check` and `uspace lens` print these facts, and so does every run as it starts. The
functions that return a dict describe a table: the dict maps each line's label to its text.
"""

import torch

from lm_eval_uspace.model.architecture import cache_value_count, logit_settings
from lm_eval_uspace.model.chat import FIXED_DATE
from lm_eval_uspace.model.generation import UNUSED_CHECKPOINT_KEYS
from lm_eval_uspace.model.kernels import missing_kernels
from lm_eval_uspace.model.prompt_encoder import PromptEncoder
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.store.trace import DOUBT_KINDS
from lm_eval_uspace.utils.files import Json

# How each value of `ChatFormatter.format` is described to the user.
PROMPT_FORMATS = {
    "template": "the model's chat template, applied once",
    "task": "the task's own",
    "plain": "plain text, with no chat template",
    "magistral": "Magistral's control tokens and system prompt",
}
_KERNELS_HINT = (
    "without these packages, the model's recurrent layers are slow on a GPU (fla is short for "
    "flash-linear-attention)"
)


def describe_model(spec: ModelSpec) -> dict[str, str]:
    """Describe the model: its checkpoint, its parts, its context length and its lens."""
    architecture = spec.architecture
    options = spec.options
    blocks = f"{len(architecture.blocks)} in {architecture.blocks_path}"
    norm = f"{architecture.norm_path} ({type(architecture.norm).__name__})"
    # Some models cap or scale their logits after the output layer, which is called the "head" here.
    settings = [f"{name} {value}" for name, value in logit_settings(spec.config).items()]
    logit_changes = ", ".join(settings) if settings else "no capping or scaling"
    lens = options.lens
    # If the model's profile names a lens, that lens has already replaced "auto". Otherwise "auto"
    # means "fit". The other values are "off", and the path or URL of a ready-made lens.
    if lens in ("auto", "fit"):
        lens = f"fitted on {options.corpus or 'the bundled passages'}"
    facts = {
        "model": f"{spec.name} at {options.revision}, {spec.dtype}",
        "profile": spec.profile.name if spec.profile else "none",
        "blocks": f"{blocks}; read-out at block {spec.block}",
        "final norm": f"{norm}; gain {_gain_text(spec)}",
        "head": f"{architecture.vocab_size} tokens x {architecture.width}; {logit_changes}",
        "context": f"{spec.context} tokens" if spec.context else "no stated limit",
        "lens": lens,
    }
    if options.steer:
        facts["steering"] = options.steer
    missing = missing_kernels(spec.config)
    if missing:
        facts["missing kernels"] = f"{', '.join(missing)}; {_KERNELS_HINT}"
    return facts


def _gain_text(spec: ModelSpec) -> str:
    """Describe the *gain* that is used to build the basis.

    The gain is the factor by which the model's final norm scales each dimension. Most norms
    multiply by their weight w, but some, such as Gemma's, multiply by 1 + w. The option
    `gain=effective` uses the factor that the norm really applies, and `gain=stored` always uses w.
    """
    if spec.options.gain != "effective":  # It is "stored".
        return "its stored weight"
    adds_one_to_weight = spec.architecture.gain_offset() == 1
    return "1 + w" if adds_one_to_weight else "w"


def describe_prompt(encoder: PromptEncoder) -> dict[str, str]:
    """Describe how the model is asked: its prompt, thinking, sampling, stops and budgets."""
    generation = encoder.generation
    prompt = PROMPT_FORMATS[encoder.chat.format]
    if encoder.chat.writes_date:  # Some chat templates put today's date into the prompt.
        prompt += f"; its date is fixed at {FIXED_DATE:%Y-%m-%d}"
    sampling = generation.sampling_text()
    # Each stop token is shown as its text and its id, as in '<|im_end|>' (151645).
    tokens_to_text = encoder.rules.decode  # The tokenizer's `decode`, which keeps special tokens.
    stops = [f"{tokens_to_text([token])!r} ({token})" for token in generation.stop_tokens]
    stop_strings = {kind: texts for kind, texts in generation.stop_strings.items() if texts}
    is_builtin_task = encoder.has_ready_made_prompts
    if is_builtin_task:  # All its items have the kind "short", so the kind is not mentioned.
        stops += [str(texts) for texts in stop_strings.values()]
        budget = f"{generation.budgets['short']} tokens"
    else:
        stops += [f"{texts} on {kind}" for kind, texts in stop_strings.items()]
        budget = ", ".join(f"{size} tokens on {kind}" for kind, size in generation.budgets.items())
        # Our tasks ignore some of a checkpoint's sampling settings, such as a repetition penalty.
        # A built-in task does not: if one is set, the task runs on lm-eval's `hf` backend instead.
        unused = _unused_checkpoint_settings(encoder.spec)
        if unused:
            sampling += f"; not applied from the checkpoint: {', '.join(unused)}"
    return {
        "prompt": prompt,
        "thinking": _thinking_text(encoder),
        "sampling": sampling,
        "stops at": ", ".join(stops),
        "budget": budget,
    }


def _thinking_text(encoder: PromptEncoder) -> str:
    """Say whether the model thinks and, if so, what ends its thinking."""
    marker = encoder.marker
    if not marker:
        return "no"
    # `marker.token` is the marker's token id, or None if the marker is more than one token.
    tokens = "several tokens" if marker.token is None else f"token {marker.token}"
    text = f"yes, until {marker.text!r} ({tokens})"
    if encoder.generation.think_budget:
        text += f", which is forced after {encoder.generation.think_budget} tokens"
    return text


def _unused_checkpoint_settings(spec: ModelSpec) -> list[str]:
    """List the sampling settings that the checkpoint asks for and that we do not apply."""
    unused = []
    # A neutral value has no effect, such as a repetition_penalty of 1, and so is not listed.
    for name, neutral_value in UNUSED_CHECKPOINT_KEYS.items():
        value = spec.checkpoint_generation_config.get(name, neutral_value)
        if value != neutral_value:
            unused.append(f"{name} {value}")
    return unused


def describe_memory(spec: ModelSpec, tokens: int) -> str:
    """Describe the memory for the weights, and for one row's key-value cache of `tokens` tokens.

    This is an estimate from the config. A run measures the real cache.
    """
    # `spec.dtype` is a name such as "bfloat16", or "auto" if nothing states one.
    dtype = torch.float32 if spec.dtype == "auto" else getattr(torch, spec.dtype)
    # `meta_model` is built on PyTorch's meta device: its tensors have shapes, but no data.
    parameter_count = sum(parameter.numel() for parameter in spec.meta_model.parameters())
    weight_bytes = parameter_count * dtype.itemsize
    cache_bytes = cache_value_count(spec.config, tokens) * dtype.itemsize
    return (
        f"about {weight_bytes / 1e9:.2f} GB of weights, and {cache_bytes / 1e9:.3f} GB of cache "
        f"for each row that reaches {tokens} tokens"
    )


def describe_basis(about: Json) -> dict[str, str]:
    """Describe how a basis was made, from the record in `Basis.about`.

    Args:
        about: The record, which is empty if the user's basis file came without one. Its keys are:
            - "lens": where the lens came from.
            - "words" and "dropped_words": the words that were used and that were left out, by
              category of doubt and then by side ("anchors" or "poles").
            - "passages", "skipped" and "halves": present only if we fitted the lens ourselves.
              They hold the number of passages used, the reason for each skipped passage, and a
              check of stability. For that check, a basis is fitted on each half of the passages.
              "halves" has the cosine between the two bases for each of the four directions, or is
              None if there was only one passage.
    """
    # Without a record, all we know is that the user's file held the basis itself, and not a lens.
    facts = {"lens": str(about.get("lens", "a finished basis"))}
    if "words" in about:
        for category in DOUBT_KINDS:
            counts = []
            for side, used in about["words"][category].items():
                # A word is dropped if it is more than one token for this model.
                dropped = about["dropped_words"][category][side]
                counts.append(f"{len(used)} of {len(used) + len(dropped)} {side}")
            facts[category] = ", ".join(counts)
    if "passages" in about:
        skipped = ", ".join(f"no. {number} ({why})" for number, why in about["skipped"].items())
        facts["passages"] = f"{about['passages']} used; skipped: {skipped or 'none'}"
        if about["halves"]:
            cosines = ", ".join(f"{cosine:.4f}" for cosine in about["halves"])
            facts["halves agree"] = f"{cosines} (cosine per axis)"
        else:
            facts["halves agree"] = "needs two passages"
    return facts
