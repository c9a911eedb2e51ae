"""How lm-eval's `hf` model would prompt, sample and stop on a stock task, as a `Setup`."""

from dataclasses import replace

from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length

from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.generation import forcing
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.thinking import detect_thinking, prompt_opens, switched, thinking_switch
from lm_eval_uspace.store.settings import GenerationSettings, Setup, ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

DEFAULT_BUDGET = 256
DEFAULT_TOP_K = 50  # transformers' own, which `hf` leaves in place when it samples.


def task_setup(
    spec: ModelSpec, gen_kwargs: Json, marker: ThinkingMarker | None, *, templated: bool
) -> Setup:
    asked = normalize_gen_kwargs(gen_kwargs, DEFAULT_BUDGET)
    own, tokenizer = spec.checkpoint_generation, spec.tokenizer
    given = {name: value for name, value in (own | asked).items() if value is not None}
    samples = asked["do_sample"]
    ends = own["eos_token_id"] if isinstance(own["eos_token_id"], list) else [own["eos_token_id"]]
    generation = GenerationSettings(
        temperature=float(asked["temperature"]) if samples else 0.0,
        top_p=float(given.get("top_p", 1)) if samples else 1.0,
        top_k=max(0, int(given.get("top_k", DEFAULT_TOP_K))) if samples else 0,
        budgets={"short": asked["max_gen_toks"]},
        stop_strings={"short": [text for text in asked["until"] if text]},
        stop_tokens=sorted({*ends, tokenizer.eos_token_id} - {None}),
        **forcing(
            asked.get("think_budget", spec.options.think_budget),
            ChatFormatter(tokenizer, "task"),
            marker,
        ),
    )
    if generation.temperature < 0 or not 0 < generation.top_p <= 1 or asked["max_gen_toks"] < 1:
        raise UspaceError(f"The generation settings {gen_kwargs} are not valid.")
    # The prompts hold all this already. It is noted so that another template is another run.
    noted = {"add_bos_token": spec.load_args.get("add_bos_token")}
    if templated:
        noted["chat_template"] = digest([(chat := task_chat(spec)).template, chat.template_args])
    return Setup(generation, form="raw", marker=marker, template_args=noted)


def prompt_room(spec: ModelSpec, setup: Setup) -> int:
    """How many tokens at the end of a prompt `hf` keeps."""
    limit = spec.load_args.get("max_length") or resolve_max_length(spec.config, spec.tokenizer)
    budget = setup.generation.budgets["short"]
    if limit <= budget:
        raise UspaceError(f"A budget of {budget} fills the context of {limit}. Lower max_gen_toks.")
    return int(limit - budget)


def task_marker(
    spec: ModelSpec, prompt: str, *, templated: bool, system: str | None, begun: bool
) -> ThinkingMarker | None:
    """What ends the model's thinking on such a prompt, if it thinks.

    `begun` says that the task writes the start of the reply itself.
    """
    told = spec.said_thinking
    if not templated:
        # Without its template a model just continues the text, unless the user knows better.
        if not (told or (told is None and "think_end_token" in spec.stock_args)):
            return None
        chat = ChatFormatter(
            spec.tokenizer, "template" if spec.tokenizer.chat_template else "plain"
        )
        return detect_thinking(chat, replace(spec.options, thinking=True))[1]
    chat = replace(task_chat(spec), system=system)
    if switch := thinking_switch(chat):
        told = chat.render("?") == switched(chat, switch, on=True).render("?")
        # The switch may be on while a system instruction turns thinking off.
        options = replace(spec.options, thinking=None if told else False)
    else:
        options = spec.options
    marker = detect_thinking(chat, options)[1]
    return None if marker and begun and not prompt_opens(prompt, marker) else marker


def task_chat(spec: ModelSpec) -> ChatFormatter:
    """Unlike on our own tasks, the thinking switch stays as the template has it unless asked."""
    chat = ChatFormatter(
        spec.tokenizer, "template", dict(spec.stock_args.get("chat_template_args", {}))
    )
    if spec.said_thinking is None:
        return chat
    return switched(chat, thinking_switch(chat) or "enable_thinking", on=spec.said_thinking)
