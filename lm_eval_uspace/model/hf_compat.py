"""Work out how lm-eval's `hf` model would prompt, sample and stop on a built-in task.

With `record=True`, our engine answers a built-in task in place of `hf`, and must give the same
tokens. These functions express `hf`'s behaviour as a `Setup` and a marker. Throughout, `templated`
says whether lm-eval applies the chat template to the task's prompts (`--apply_chat_template`).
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
"""transformers' own default, which `hf` leaves in place when it samples."""


def builtin_task_setup(
    spec: ModelSpec, gen_kwargs: Json, marker: ThinkingMarker | None, *, templated: bool
) -> Setup:
    """Return the setup with which `hf` would answer a task that has these generation settings."""
    # This fills in `do_sample`, `until` (the stop strings) and `max_gen_toks` (the budget).
    task_settings = normalize_gen_kwargs(gen_kwargs, DEFAULT_BUDGET)
    sampling = _task_sampling(task_settings, spec.checkpoint_generation_config)
    budget = task_settings["max_gen_toks"]
    think_budget = task_settings.get("think_budget", spec.options.think_budget)
    # Budgets and stop strings are by kind of item. A built-in task's items all count as "short".
    generation = GenerationSettings(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        budgets={"short": budget},
        stop_strings={"short": [text for text in task_settings["until"] if text]},
        stop_tokens=_eos_tokens(spec),
        # `think_budget` and the text to force at it, or no fields if there is no such budget.
        **think_budget_fields(think_budget, ChatFormatter(spec.tokenizer, "task"), marker),
    )
    if sampling.temperature < 0 or not 0 < sampling.top_p <= 1 or budget < 1:
        raise UspaceError(f"The generation settings {gen_kwargs} are not valid.")
    template_args = {"add_bos_token": spec.load_args.get("add_bos_token")}
    if templated:
        # lm-eval applies the template itself, so we never render this value. The hash only enters
        # the run's fingerprint, so that a change of template starts a new run.
        chat = builtin_task_formatter(spec)
        template_args["chat_template"] = digest([chat.template, chat.template_args])
    # The form "raw" says that prompts arrive as finished text, which is only to be tokenised.
    return Setup(generation, form="raw", marker=marker, template_args=template_args)


def _task_sampling(task_settings: Json, checkpoint_settings: Json) -> Sampling:
    """Return the task's sampling. Where it sets no top-p or top-k, the checkpoint's applies."""
    if not task_settings["do_sample"]:
        return Sampling(temperature=0.0, top_p=1.0, top_k=0)
    merged = checkpoint_settings | task_settings
    stated = {name: value for name, value in merged.items() if value is not None}
    return Sampling(
        temperature=float(task_settings["temperature"]),
        top_p=float(stated.get("top_p", 1)),
        # A negative top-k means "off", which we write as 0.
        top_k=max(0, int(stated.get("top_k", DEFAULT_TOP_K))),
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
        begun: Whether the task writes the start of the model's turn itself (its `gen_prefix`).
    """
    if not templated:
        return _marker_without_template(spec)
    chat = replace(builtin_task_formatter(spec), system=system)
    options = spec.options
    # A switch is a variable of the template that turns thinking on or off.
    switch = thinking_switch(chat)
    if switch:
        # The switch is on already if turning it on leaves a sample prompt the same.
        is_switched_on = chat.render("?") == with_switch(chat, switch, on=True).render("?")
        # With the switch off, the model does not think. With it on, a system instruction may still
        # turn thinking off. So `thinking=None` leaves the decision to `detect_thinking`.
        options = replace(options, thinking=None if is_switched_on else False)
    _, marker = detect_thinking(chat, options)
    if marker and begun and not ends_in_thinking(prompt, marker):
        return None  # The task has begun the answer, which leaves the model no place to think.
    return marker


def _marker_without_template(spec: ModelSpec) -> ThinkingMarker | None:
    """Return the marker only if the user says that the model thinks, or names a marker.

    Without its template, a model normally just continues the text.
    """
    thinks = spec.requested_thinking
    if thinks is None:
        # The user has not set `thinking`, so look for a marker among the arguments as given.
        thinks = "think_end_token" in spec.builtin_task_args
    if not thinks:
        return None
    # The template still shows which marker the model was trained with.
    chat = ChatFormatter(spec.tokenizer, "template" if spec.tokenizer.chat_template else "plain")
    _, marker = detect_thinking(chat, replace(spec.options, thinking=True))
    return marker


def builtin_task_formatter(spec: ModelSpec) -> ChatFormatter:
    """Return the formatter that applies the chat template as `hf` does.

    On our own tasks we turn thinking on by default. Here the template's default stands, unless the
    user sets `thinking`.
    """
    template_args = dict(spec.builtin_task_args.get("chat_template_args", {}))
    chat = ChatFormatter(spec.tokenizer, "template", template_args)
    if spec.requested_thinking is None:
        return chat
    # If the template shows no switch, we still pass `enable_thinking`, as `hf` does.
    switch = thinking_switch(chat) or "enable_thinking"
    return with_switch(chat, switch, on=spec.requested_thinking)
