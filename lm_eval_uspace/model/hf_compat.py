"""Work out how `HFLM` would prompt, sample and stop on a built-in task.

`HFLM` is lm-eval's own model class for local weights (`--model hf`). When our engine answers a
built-in task in its place, it must generate the same tokens. These functions express the behaviour
of `HFLM` as a `Setup` and a marker.

Throughout, `spec` describes the model and the user's `--model_args`, and `templated` says whether
lm-eval applies the chat template to the task's prompts (`--apply_chat_template`). A *switch* is a
variable of a chat template that turns thinking on or off, such as `enable_thinking`.

A `ChatFormatter`'s `format` says what it does to a prompt: "template" applies the chat template,
"plain" is for a model that has none, and "task" only tokenises a prompt that lm-eval has finished.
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
"""The budget that `HFLM` uses for a task that sets none."""
DEFAULT_TOP_K = 50
"""The default top-k of the transformers library, which `HFLM` does not override."""
_BUILTIN_KIND = "short"
"""The kind that we give to every item of a built-in task, whatever the form of its answer."""


def builtin_task_formatter(spec: ModelSpec) -> ChatFormatter:
    """Return the formatter that applies the chat template as `HFLM` does.

    Only the user's own arguments can set the switch, because `HFLM` reads no profiles.
    """
    users_template_args = dict(spec.builtin_task_args.get("chat_template_args", {}))
    formatter = ChatFormatter(spec.tokenizer, format="template", template_args=users_template_args)
    users_thinking_option = spec.requested_thinking
    if users_thinking_option is None:
        return formatter
    # `HFLM` passes `enable_thinking` to any template, even to one that has no switch.
    switch = thinking_switch(formatter) or "enable_thinking"
    return with_switch(formatter, switch, on=users_thinking_option)


def builtin_task_setup(
    spec: ModelSpec, gen_kwargs: Json, marker: ThinkingMarker | None, *, templated: bool
) -> Setup:
    """Return the setup with which `HFLM` would answer a task that has these `gen_kwargs`."""
    # This fills in `do_sample`, `until` (the stop strings) and `max_gen_toks` (the budget).
    filled_kwargs = normalize_gen_kwargs(gen_kwargs, DEFAULT_BUDGET)
    sampling = _task_sampling(filled_kwargs, spec.checkpoint_generation_config)
    budget = filled_kwargs["max_gen_toks"]
    # An empty stop string would match any text.
    stop_strings = [text for text in filled_kwargs["until"] if text]
    think_budget = filled_kwargs.get("think_budget", spec.options.think_budget)
    generation = GenerationSettings(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        budgets={_BUILTIN_KIND: budget},
        stop_strings={_BUILTIN_KIND: stop_strings},
        stop_tokens=_eos_token_ids(spec),
        **_think_budget_fields(spec, think_budget, marker),
    )
    is_top_p_valid = 0 < sampling.top_p <= 1
    if sampling.temperature < 0 or budget < 1 or not is_top_p_valid:
        raise UspaceError(
            f"The generation settings {gen_kwargs} are not valid. The temperature must be 0 or "
            "more, top_p above 0 and at most 1, and max_gen_toks 1 or more."
        )
    return Setup(
        generation,
        form="raw",  # Each item holds a finished prompt, so we apply no chat template to it.
        marker=marker,
        # With finished prompts, this field records how they were rendered and tokenised.
        template_args=_describe_prompting(spec, templated=templated),
    )


def _think_budget_fields(
    spec: ModelSpec, think_budget: int | None, marker: ThinkingMarker | None
) -> Json:
    """Return the generation settings that force the marker after `think_budget` tokens."""
    # `think_budget_fields` needs the formatter for its tokenizer, whose chat template shows the
    # white space around the marker. Unlike "template", the format "task" also works without one.
    formatter = ChatFormatter(spec.tokenizer, format="task")
    return think_budget_fields(think_budget, formatter, marker)


def _task_sampling(filled_kwargs: Json, checkpoint_settings: Json) -> Sampling:
    """Return the task's sampling settings, with the checkpoint's top-p and top-k as defaults.

    A task that samples must state its temperature, since `HFLM` ignores the checkpoint's.
    """
    if not filled_kwargs["do_sample"]:
        return Sampling(temperature=0.0, top_p=1.0, top_k=0)
    if "temperature" not in filled_kwargs:
        raise UspaceError(
            "The task samples (do_sample=True) but states no temperature, so we cannot tell how "
            "its answers were generated. Add --gen_kwargs temperature=T."
        )
    merged = checkpoint_settings | filled_kwargs
    top_p, top_k = merged.get("top_p"), merged.get("top_k")
    if top_p is None:
        top_p = 1
    if top_k is None:
        top_k = DEFAULT_TOP_K
    return Sampling(
        temperature=float(filled_kwargs["temperature"]),
        top_p=float(top_p),
        top_k=max(0, int(top_k)),  # A negative top-k means "off", which we write as 0.
    )


def _eos_token_ids(spec: ModelSpec) -> list[int]:
    """Return the ids of the end-of-sequence tokens of the checkpoint and of its tokenizer."""
    checkpoint_eos = spec.checkpoint_generation_config["eos_token_id"]  # An id, a list or None.
    token_ids = set(checkpoint_eos) if isinstance(checkpoint_eos, list) else {checkpoint_eos}
    token_ids.add(spec.tokenizer.eos_token_id)
    token_ids.discard(None)
    return sorted(token_ids)


def _describe_prompting(spec: ModelSpec, *, templated: bool) -> Json:
    """Return a description of how lm-eval renders and tokenises the prompts.

    The chat template is given only as a hash, since lm-eval applies the template itself. The hash
    enters the run's fingerprint, so that a change of template starts a new run.
    """
    description = {"add_bos_token": spec.load_args.get("add_bos_token")}
    if templated:
        formatter = builtin_task_formatter(spec)
        description["chat_template"] = digest([formatter.template, formatter.template_args])
    return description


def max_prompt_tokens(spec: ModelSpec, setup: Setup) -> int:
    """Return the prompt length above which `HFLM` cuts off the start of a prompt."""
    users_max_length = spec.load_args.get("max_length")
    context_window = users_max_length or resolve_max_length(spec.config, spec.tokenizer)
    budget = setup.generation.budgets[_BUILTIN_KIND]
    if context_window <= budget:
        raise UspaceError(
            f"A budget of {budget} fills the context window of {context_window}. "
            "Lower max_gen_toks."
        )
    return int(context_window - budget)


def builtin_task_marker(
    spec: ModelSpec, prompt: str, *, templated: bool, system: str | None, begun: bool
) -> ThinkingMarker | None:
    """Return the marker that ends the model's thinking on a task, or None if it does not think.

    Args:
        spec: The model.
        prompt: One of the task's prompts, as the model gets it.
        templated: Whether the chat template is applied. If not, only `spec` decides.
        system: The system instruction, if there is one.
        begun: Whether the prompt has begun the model's turn, with words such as "The answer is".
            A task sets those words with lm-eval's `gen_prefix` option.
    """
    if not templated:
        return _marker_without_template(spec)
    formatter = replace(builtin_task_formatter(spec), system=system)
    marker = _marker_with_template(formatter, spec)
    if marker is None or not begun:
        return marker
    # The model continues the words that begin its turn. It thinks only if they are part of the
    # thinking, as after a <think> that has not been closed.
    is_thinking_open = ends_in_thinking(prompt, marker)
    return marker if is_thinking_open else None


def _marker_without_template(spec: ModelSpec) -> ThinkingMarker | None:
    """Return the marker for prompts that have no chat template, or None.

    A model normally just continues such a prompt, without thinking. So there is a marker only if
    the user says that the model thinks, or names a marker. A profile's defaults do not count.
    """
    user_names_marker = "think_end_token" in spec.builtin_task_args
    thinks = user_names_marker if spec.requested_thinking is None else spec.requested_thinking
    if not thinks:
        return None
    # The prompts do not use the model's chat template, but the marker can still be found in it.
    prompt_format = "template" if spec.tokenizer.chat_template else "plain"
    return _detect_marker(ChatFormatter(spec.tokenizer, prompt_format), spec, thinks=True)


def _marker_with_template(formatter: ChatFormatter, spec: ModelSpec) -> ThinkingMarker | None:
    """Return the marker for the formatter's prompts, or None if the model does not think."""
    switch = thinking_switch(formatter)
    if not switch:
        # Without a switch, `thinking` cannot change the prompts. So it is safe to use the profile's
        # value, although `HFLM` reads no profiles.
        thinks_by_user_or_profile = spec.options.thinking
        return _detect_marker(formatter, spec, thinks=thinks_by_user_or_profile)
    if _is_switched_on(formatter, switch):
        # Leave `thinks` to be inferred, because a system instruction can still turn thinking off.
        return _detect_marker(formatter, spec, thinks=None)
    _raise_if_model_thinks(formatter, spec)
    return None


def _is_switched_on(formatter: ChatFormatter, switch: str) -> bool:
    """Return whether the switch is on, either by an argument or by the template's default."""
    any_question = "?"
    switched_on_formatter = with_switch(formatter, switch, on=True)
    return formatter.render(any_question) == switched_on_formatter.render(any_question)


def _detect_marker(
    formatter: ChatFormatter, spec: ModelSpec, *, thinks: bool | None
) -> ThinkingMarker | None:
    """Return the model's marker, or None if the model does not think.

    Args:
        thinks: Whether the model thinks, or None to infer that from a trial prompt.

    Raises:
        UspaceError: If the template contradicts `thinks`, or if too little is known to decide.
    """
    options = replace(spec.options, thinking=thinks)
    _formatter_with_switch, marker = detect_thinking(formatter, options)
    return marker


def _raise_if_model_thinks(formatter: ChatFormatter, spec: ModelSpec) -> None:
    """Raise an error if the formatter's prompts make the model think although its switch is off."""
    _detect_marker(formatter, spec, thinks=False)  # It raises if the template contradicts `thinks`.
