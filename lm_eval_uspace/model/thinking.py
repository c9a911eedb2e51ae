"""Whether a model thinks, and what ends its thinking, from its chat template."""

import re
from dataclasses import replace

from lm_eval_uspace.model.chat import ChatFormatter, token_id
from lm_eval_uspace.model.leaks import HARMONY, OPENERS
from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.store.settings import ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

SWITCHES: dict[str, dict[bool, bool | str]] = {
    "enable_thinking": {True: True, False: False},
    "thinking": {True: True, False: False},
    "reasoning_effort": {True: "high", False: "none"},
}
"""The templates' variables for thinking, each with its values for on and off."""
PROBE = "uspace-probe"
QUESTION, THOUGHT, ANSWER = "uspace-question", "uspace-thought", "uspace-answer"
# The fields of a message in which templates look for its reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
USUAL_CLOSINGS = {
    # DeepSeek-R1's form, which Qwen3 and OLMo-3 took over. SmolLM3's template shows its own.
    "</think>": "\n</think>\n\n",
    # Gemma-4. Its first templates show this only in a turn that calls a tool.
    "<channel|>": "\n<channel|>",
}
"""By marker, for templates that show none. Magistral, gpt-oss and Seed write theirs bare."""


def detect_thinking(
    chat: ChatFormatter, options: ModelOptions
) -> tuple[ChatFormatter, ThinkingMarker | None]:
    """The chat with its thinking switch set, and the marker if the model then thinks."""
    switch = thinking_switch(chat)
    wanted = options.thinking
    if wanted is None and switch in chat.template_args:
        wanted = chat.template_args[str(switch)] not in (False, None, "none")
    if switch:
        chat = switched(chat, switch, on=wanted is not False)
    marker = _given_marker(chat, options.think_end_token) or _known_marker(chat)
    state = _block_state(chat, marker)
    if wanted is None:
        wanted = _thinks(chat, marker, state, switch is not None or bool(options.think_end_token))
    _check(wanted, marker, state)
    return chat, marker if wanted else None


def thinking_switch(chat: ChatFormatter) -> str | None:
    """The template's variable that turns thinking on and off, if it has one."""
    return next((name for name in SWITCHES if _reacts_to(chat, name)), None)


def switched(chat: ChatFormatter, switch: str, *, on: bool) -> ChatFormatter:
    """The chat with that variable set."""
    return replace(chat, template_args={**chat.template_args, switch: SWITCHES[switch][on]})


def prompt_opens(prompt: str, marker: ThinkingMarker) -> bool:
    """Whether the prompt ends within a thinking block."""
    return marker.text in OPENERS and prompt.rfind(OPENERS[marker.text]) > prompt.rfind(marker.text)


def opening(chat: ChatFormatter, marker: ThinkingMarker) -> str:
    """What the model would write to begin thinking: nothing where the prompt has done so."""
    return "" if _block_state(chat, marker) == "open" else OPENERS.get(marker.text, "")


def closing_text(chat: ChatFormatter, marker: ThinkingMarker) -> str:
    """The marker, with the white space that the model puts around it.

    It ends the thinking at `think_budget`. Given the bare marker in mid-sentence, a model may take
    that for the end of its turn and never answer. The chat template decides where it shows the
    white space, and otherwise the marker's family.
    """
    if chat.format != "template" and getattr(chat.tokenizer, "chat_template", None):
        # The template tells how the model was trained, even where it does not make the prompts.
        chat = ChatFormatter(chat.tokenizer, "template")
    return (
        _in_finished_turn(chat, marker)
        or _in_empty_block(chat, marker)
        or USUAL_CLOSINGS.get(marker.text, marker.text)
    )


def _in_finished_turn(chat: ChatFormatter, marker: ThinkingMarker) -> str | None:
    """What the template writes between a turn's reasoning and its answer."""
    turn = {"role": "assistant", "content": ANSWER, **dict.fromkeys(REASONING_FIELDS, THOUGHT)}
    pattern = rf"{THOUGHT}(\s*{re.escape(marker.text)}\s*){ANSWER}"
    found = re.search(pattern, _after_question(chat, [turn]))
    return found[1] if found else None


def _in_empty_block(chat: ChatFormatter, marker: ThinkingMarker) -> str | None:
    """How the template closes the block that it leaves empty when thinking is off."""
    off = switched(chat, thinking_switch(chat) or "enable_thinking", on=False)
    found = re.search(rf"(\s*)({re.escape(marker.text)}\s*)\Z", _after_question(off, []))
    if not found:
        return None
    # In an empty block, the opener's line break and the marker's lie side by side.
    inside = found[1]
    return inside[len(inside) // 2 :] + found[2]


def _after_question(chat: ChatFormatter, turns: list[Json]) -> str:
    """The template's text after a user's question: these turns, or else the prompt to answer."""
    if chat.format != "template":
        return ""
    messages = [{"role": "user", "content": QUESTION}, *turns]
    try:
        return chat.apply_template(messages, to_answer=not turns).rpartition(QUESTION)[2]
    except (UspaceError, TypeError):  # Some refuse reasoning in a message, or thinking turned off.
        return ""


def _reacts_to(chat: ChatFormatter, switch: str) -> bool:
    if chat.format != "template":
        return False
    try:
        on, off = (switched(chat, switch, on=value).render(PROBE) for value in (True, False))
    except UspaceError:  # A template that raises when thinking is turned off always thinks.
        return False
    if switch != "reasoning_effort":
        return on != off
    # Mostly that sets only how long a model thinks. It is a switch where "none" is the default.
    others = {name: value for name, value in chat.template_args.items() if name != switch}
    default = replace(chat, template_args=others).render(PROBE)
    return default == off and off.count("none") > on.count("none")


def _given_marker(chat: ChatFormatter, given: str | int | None) -> ThinkingMarker | None:
    if given is None:
        return None
    if isinstance(given, str) and not given.isdigit():
        if not given.strip():
            raise UspaceError("think_end_token is blank. Give the marker's text or token id.")
        return ThinkingMarker(given, token_id(chat.tokenizer, given))
    if not 0 <= int(given) < len(chat.tokenizer):
        raise UspaceError(f"think_end_token={given} is not a token of this model.")
    return ThinkingMarker(chat.tokenizer.decode([int(given)]), int(given))


def _known_marker(chat: ChatFormatter) -> ThinkingMarker | None:
    source = chat.template + chat.render(PROBE)
    found = [end for end, start in OPENERS.items() if end in source or start in source]
    if len(found) > 1:
        raise UspaceError(
            f"The chat template holds several end-of-thinking markers ({', '.join(found)}). "
            "Set think_end_token in --model_args to the one that this model writes."
        )
    return ThinkingMarker(found[0], token_id(chat.tokenizer, found[0])) if found else None


def _block_state(chat: ChatFormatter, marker: ThinkingMarker | None) -> str:
    """How the prompt leaves the thinking block: `open`, `closed` or `untouched`."""
    if marker is None:
        return "untouched"
    tail = chat.render(PROBE).rpartition(PROBE)[2]
    opened = tail.rfind(OPENERS[marker.text]) if marker.text in OPENERS else -1
    closed = tail.rfind(marker.text)
    if opened == closed:
        return "untouched"
    return "open" if opened > closed else "closed"


def _thinks(chat: ChatFormatter, marker: ThinkingMarker | None, state: str, invited: bool) -> bool:
    if state != "untouched":
        return state == "open"
    if invited or (marker and marker.text == HARMONY):
        return True
    if marker or re.search(r"reasoning_(content|effort)|\bthinking\b", chat.template):
        raise UspaceError(
            "The chat template knows of thinking, but does not show whether this model thinks. "
            "Add thinking=True or thinking=False to --model_args."
        )
    return False


def _check(thinks: bool, marker: ThinkingMarker | None, state: str) -> None:
    if thinks and marker is None:
        raise UspaceError(
            "Cannot tell what ends this model's thinking. Add think_end_token=TEXT (or a token "
            "id) to --model_args, or thinking=False."
        )
    if thinks and state == "closed":
        raise UspaceError(
            "thinking=True, but the prompt itself closes the thinking block, so no trace would "
            "have a marker. Set thinking=False, or drop what turns thinking off in the prompt."
        )
    if not thinks and marker and (state == "open" or marker.text == HARMONY):
        raise UspaceError(
            "thinking=False, but this model's prompt makes it think all the same, and its "
            "thinking would be graded as the answer. Drop thinking=False."
        )
