"""Work out how lm-eval's `hf` model would prompt, sample and stop on a built-in task.

With `record=True`, our engine answers a built-in task in place of `hf`, and must give the same
tokens. These functions express `hf`'s behaviour as a `Setup` and a marker. Throughout, `templated`
says whether lm-eval applies the chat template to the task's prompts (`--apply_chat_template`).

A *switch* is a variable of a chat template that turns thinking on or off, like `enable_thinking`.
`spec.requested_thinking` is the user's own `thinking` option. `spec.options.thinking` may come from
a profile instead, and `hf` reads no profiles.
"""

from dataclasses import replace

from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length

from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.generation import think_budget_fields
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.thinking import (
    detect_thinking,
    ends_in_thinking,
    thinking_switch,
    with_switch,
)
from lm_eval_uspace.store.settings import GenerationSettings, Sampling, Setup, ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

DEFAULT_BUDGET = 256
"""The budget that `hf` uses for a task that sets none."""
DEFAULT_TOP_K = 50
"""The default top-k of the transformers library, which `hf` does not override."""


def builtin_task_setup(
    spec: ModelSpec, gen_kwargs: Json, marker: ThinkingMarker | None, *, templated: bool
) -> Setup:
    """Return the setup with which `hf` would answer a task that has these generation settings."""
    # This fills in `do_sample`, `until` (the stop strings) and `max_gen_toks` (the budget).
    task_settings = normalize_gen_kwargs(gen_kwargs, DEFAULT_BUDGET)
    sampling = _task_sampling(task_settings, spec.checkpoint_generation_config)
    budget = task_settings["max_gen_toks"]
    # Budgets and stop strings are keyed by the item's kind, which is "short" in any built-in task.
    generation = GenerationSettings(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        budgets={"short": budget},
        stop_strings={"short": [text for text in task_settings["until"] if text]},
        stop_tokens=_eos_tokens(spec),
        **_think_budget_settings(spec, task_settings, marker),
    )
    if sampling.temperature < 0 or not 0 < sampling.top_p <= 1 or budget < 1:
        raise UspaceError(f"The generation settings {gen_kwargs} are not valid.")
    # For a built-in task, `template_args` only records how lm-eval makes the prompts. This includes
    # whether the tokenizer adds a beginning-of-sequence token.
    template_args = {"add_bos_token": spec.load_args.get("add_bos_token")}
    if templated:
        # lm-eval applies the template itself. We store the template's hash only for the run's
        # fingerprint, so that a change of template starts a new run.
        chat = builtin_task_formatter(spec)
        template_args["chat_template"] = digest([chat.template, chat.template_args])
    # lm-eval passes finished prompts. `form="raw"` tells our engine to tokenise them as they are.
    return Setup(generation, form="raw", marker=marker, template_args=template_args)


def _think_budget_settings(
    spec: ModelSpec, task_settings: Json, marker: ThinkingMarker | None
) -> Json:
    """Return the `think_budget` and the text that is forced when it is reached, or {} for none."""
    think_budget = task_settings.get("think_budget", spec.options.think_budget)
    # `think_budget_fields` looks up the white space around the marker in the tokenizer's chat
    # template, if there is one. Unlike "template", the format "task" also works if there is none.
    formatter = ChatFormatter(spec.tokenizer, format="task")
    return think_budget_fields(think_budget, formatter, marker)


def _task_sampling(task_settings: Json, checkpoint_settings: Json) -> Sampling:
    """Return the task's sampling settings, with the checkpoint's top-p and top-k as defaults.

    The checkpoint's temperature is not a default, since `hf` always overrides it.
    """
    if not task_settings["do_sample"]:
        return Sampling(temperature=0.0, top_p=1.0, top_k=0)
    merged = checkpoint_settings | task_settings
    non_null_settings = {name: value for name, value in merged.items() if value is not None}
    return Sampling(
        temperature=float(task_settings["temperature"]),
        top_p=float(non_null_settings.get("top_p", 1)),
        # A negative top-k means "off", which we write as 0.
        top_k=max(0, int(non_null_settings.get("top_k", DEFAULT_TOP_K))),
    )


def _eos_tokens(spec: ModelSpec) -> list[int]:
    """Return the end-of-sequence tokens of the checkpoint and of its tokenizer."""
    checkpoint_eos = spec.checkpoint_generation_config["eos_token_id"]
    tokens = set(checkpoint_eos) if isinstance(checkpoint_eos, list) else {checkpoint_eos}
    tokens.add(spec.tokenizer.eos_token_id)
    tokens.discard(None)
    return sorted(tokens)


def max_prompt_tokens(spec: ModelSpec, setup: Setup) -> int:
    """Return how many tokens `hf` keeps of a prompt. It cuts off the start of a longer one."""
    limit = spec.load_args.get("max_length") or resolve_max_length(spec.config, spec.tokenizer)
    budget = setup.generation.budgets["short"]
    if limit <= budget:
        raise UspaceError(f"A budget of {budget} fills the context of {limit}. Lower max_gen_toks.")
    return int(limit - budget)


def builtin_task_marker(
    spec: ModelSpec, prompt: str, *, templated: bool, system: str | None, begun: bool
) -> ThinkingMarker | None:
    """Return the marker that ends the model's thinking on a task, or None if it does not think.

    Args:
        spec: The model.
        prompt: One of the task's prompts, as the model gets it.
        templated: Whether the chat template is applied.
        system: The system instruction, if there is one.
        begun: Whether the prompt ends with the first words of the model's turn, such as
            "The answer is". A task sets those words with lm-eval's `gen_prefix` option.
    """
    if not templated:
        return _marker_without_template(spec)
    chat = replace(builtin_task_formatter(spec), system=system)
    marker = _marker_with_template(chat, spec)
    if marker and begun and not ends_in_thinking(prompt, marker):
        # The prompt has begun the answer itself, with no thinking block open. The model just
        # continues that answer, and does not think.
        return None
    return marker


def _marker_with_template(chat: ChatFormatter, spec: ModelSpec) -> ThinkingMarker | None:
    """Return the marker for the prompts that `chat` renders, or None if the model won't think."""
    switch = thinking_switch(chat)
    if not switch:
        # Without a switch, `thinking` only tells us whether the model thinks. It does not change
        # the prompt, so a profile's value can be used too.
        return _detect_marker(chat, spec, thinks=spec.options.thinking)
    # With a switch, the prompt that `hf` renders decides, whatever a profile says.
    if not _is_switched_on(chat, switch):
        _check_model_does_not_think(chat, spec)
        return None
    # Even with the switch on, a system instruction can turn thinking off, so we read the prompt.
    return _detect_marker(chat, spec, thinks=None)


def _check_model_does_not_think(chat: ChatFormatter, spec: ModelSpec) -> None:
    """Raise an error if the model would think although its switch is off."""
    detect_thinking(chat, replace(spec.options, thinking=False))


def _detect_marker(
    chat: ChatFormatter, spec: ModelSpec, *, thinks: bool | None
) -> ThinkingMarker | None:
    """Return the model's marker, or None if the model does not think.

    Args:
        thinks: Whether the model thinks, or None to infer that from `chat`.

    Raises:
        UspaceError: If the template contradicts `thinks`, or does not show if the model thinks.
    """
    _, marker = detect_thinking(chat, replace(spec.options, thinking=thinks))
    return marker


def _is_switched_on(chat: ChatFormatter, switch: str) -> bool:
    """Return whether `chat` renders the same prompt as it would with the switch turned on."""
    dummy_question = "?"
    switched_on_chat = with_switch(chat, switch, on=True)
    return chat.render(dummy_question) == switched_on_chat.render(dummy_question)


def _marker_without_template(spec: ModelSpec) -> ThinkingMarker | None:
    """Return the marker for prompts that have no chat template, or None.

    A model normally just continues such a prompt, without thinking. So the result is None unless
    the user says that the model thinks, or names a marker.
    """
    thinks = spec.requested_thinking
    if thinks is None:
        # `builtin_task_args` has only what the user passed, without a profile's defaults.
        thinks = "think_end_token" in spec.builtin_task_args
    if not thinks:
        return None
    # The model's chat template, if it has one, is used here only to detect the marker.
    prompt_format = "template" if spec.tokenizer.chat_template else "plain"
    chat = ChatFormatter(spec.tokenizer, prompt_format)
    return _detect_marker(chat, spec, thinks=True)


def builtin_task_formatter(spec: ModelSpec) -> ChatFormatter:
    """Return the formatter that applies the chat template as `hf` does.

    On our own tasks we turn thinking on by default. On a built-in task, the template's default is
    kept unless the user sets `thinking`.
    """
    template_args = dict(spec.builtin_task_args.get("chat_template_args", {}))
    chat = ChatFormatter(spec.tokenizer, "template", template_args)
    if spec.requested_thinking is None:
        return chat
    # If the template has no switch, we still pass `enable_thinking`, as `hf` does.
    switch = thinking_switch(chat) or "enable_thinking"
    return with_switch(chat, switch, on=spec.requested_thinking)
