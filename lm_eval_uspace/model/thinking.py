"""Detect from its chat template whether a model thinks, and what ends its thinking.

Templates have no standard way to declare this. So we render a template with placeholder texts, and
look at what it writes around the placeholders.

A *thinking block* consists of an *opener* such as <think>, the thinking, and the marker. The
*closing* is the marker with the white space around it. A *switch* is a variable of the template
that turns thinking on or off.
"""

import re
from dataclasses import replace
from typing import Literal

from lm_eval_uspace.model.chat import ChatFormatter, single_token_id
from lm_eval_uspace.model.leaks import HARMONY_MARKER, OPENER_BY_MARKER
from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.store.settings import ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

TEMPLATE_SWITCHES: dict[str, dict[bool, bool | str]] = {
    "enable_thinking": {True: True, False: False},
    "thinking": {True: True, False: False},
    "reasoning_effort": {True: "high", False: "none"},
}
"""The switches that templates use, each with its value for on (True) and for off (False)."""

# Placeholders, which are easy to find again in a rendered template.
PLACEHOLDER_TEXT = "uspace-probe"
QUESTION = "uspace-question"
THOUGHT = "uspace-thought"
ANSWER = "uspace-answer"

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The fields of a message in which templates look for its thinking."""
MENTIONS_THINKING = re.compile(r"reasoning_(content|effort)|\bthinking\b")
"""Matches the Jinja text of a template that handles thinking.

Examples are `message.reasoning_content`, `reasoning_effort` and `message.thinking`.
"""
USUAL_CLOSINGS = {
    # DeepSeek-R1, Qwen3 and OLMo-3.
    "</think>": "\n</think>\n\n",
    # Gemma-4. Early versions of its template show the closing only in a turn that calls a tool,
    # and we render no such turn.
    "<channel|>": "\n<channel|>",
}
"""Maps a marker to the closing that is used if we cannot find one by rendering the template.

Magistral, gpt-oss and Seed need no entry, since they write no white space around their markers.
"""
BlockState = Literal["open", "closed", "untouched"]
"""How a prompt ends: in a thinking block (open), after one (closed), or without one (untouched)."""


def detect_thinking(
    chat: ChatFormatter, options: ModelOptions
) -> tuple[ChatFormatter, ThinkingMarker | None]:
    """Decide whether the model thinks. If its template has a switch, thinking is on by default.

    Returns:
        The formatter with its switch set, and the marker (None if the model does not think).

    Raises:
        UspaceError: If the template leaves this unclear, or contradicts the options.
    """
    switch = thinking_switch(chat)
    thinks = options.thinking  # None means that it is not yet decided.
    if switch:
        if thinks is None and switch in chat.template_args:
            # The user set the switch as a template argument. For `reasoning_effort`, off is "none".
            thinks = chat.template_args[switch] not in (False, None, "none")
        # If `thinks` is still None, turn the switch on. `_infer_thinking` then reads the prompt.
        chat = with_switch(chat, switch, on=thinks is not False)
    if options.think_end_token is None:
        marker = _marker_in_template(chat)
    else:
        marker = _parse_marker(chat, options.think_end_token)
    state = _block_state(chat, marker)
    if thinks is None:
        is_thinking_implied = switch is not None or bool(options.think_end_token)
        thinks = _infer_thinking(chat, marker, state, is_thinking_implied)
    _check_consistent(thinks, marker, state)
    return chat, (marker if thinks else None)


def thinking_switch(chat: ChatFormatter) -> str | None:
    """Return the name of the template's switch, or None if it has none."""
    for name in TEMPLATE_SWITCHES:
        if _is_switch(chat, name):
            return name
    return None


def with_switch(chat: ChatFormatter, switch: str, *, on: bool) -> ChatFormatter:
    """Return a copy of the formatter with that switch turned on or off."""
    return replace(
        chat, template_args={**chat.template_args, switch: TEMPLATE_SWITCHES[switch][on]}
    )


def ends_in_thinking(prompt: str, marker: ThinkingMarker) -> bool:
    """Return whether the prompt ends within a thinking block."""
    # `OPENER_BY_MARKER` maps a marker to its opener, as "</think>" to "<think>".
    opener = OPENER_BY_MARKER.get(marker.text)
    # A block is open if an opener comes after the last marker. (`rfind` gives -1 if there is none.)
    return opener is not None and prompt.rfind(opener) > prompt.rfind(marker.text)


def missing_opener(chat: ChatFormatter, marker: ThinkingMarker) -> str:
    """Return the opener that the model would write, or "" if it is in the prompt or unknown."""
    if _block_state(chat, marker) == "open":
        return ""
    return OPENER_BY_MARKER.get(marker.text, "")


def closing_text(chat: ChatFormatter, marker: ThinkingMarker) -> str:
    """Return the marker with the white space that the model usually puts around it.

    This text is forced at `think_budget`. If only the bare marker is inserted in mid-sentence, a
    model may end its turn and never answer. The white space is taken from the rendered chat
    template if possible, and otherwise from `USUAL_CLOSINGS`.
    """
    if chat.format != "template" and getattr(chat.tokenizer, "chat_template", None):
        # This formatter builds prompts without the tokenizer's chat template (as plain text, for
        # example). The template still shows which white space the model was trained with.
        chat = ChatFormatter(chat.tokenizer, "template")
    return (
        _closing_in_finished_turn(chat, marker)
        or _closing_in_empty_block(chat, marker)
        or USUAL_CLOSINGS.get(marker.text, marker.text)
    )


def _closing_in_finished_turn(chat: ChatFormatter, marker: ThinkingMarker) -> str | None:
    """Return the marker and white space that the template writes between thinking and answer.

    Returns None if the template writes anything else there, or drops the thinking.
    """
    turn = {"role": "assistant", "content": ANSWER}
    for field in REASONING_FIELDS:
        turn[field] = THOUGHT
    pattern = rf"{THOUGHT}(?P<closing>\s*{re.escape(marker.text)}\s*){ANSWER}"
    match = re.search(pattern, _text_after_question(chat, [turn]))
    return match["closing"] if match else None


def _closing_in_empty_block(chat: ChatFormatter, marker: ThinkingMarker) -> str | None:
    """Return the closing of the empty block that some templates write when thinking is off.

    Returns None if the prompt does not end in such a block.
    """
    # A template without a switch is tried too, since it may write an empty block into every prompt.
    # It gets the switch "enable_thinking", which it ignores like any variable that it does not use.
    without_thinking = with_switch(chat, thinking_switch(chat) or "enable_thinking", on=False)
    # For "<think>\n\n</think>\n\n", both `inside` and `after` are "\n\n".
    ends_in_marker = rf"(?P<inside>\s*){re.escape(marker.text)}(?P<after>\s*)\Z"
    match = re.search(ends_in_marker, _text_after_question(without_thinking, []))
    if not match:
        return None
    # A filled block looks like "<think>\nTHINKING\n</think>". In the empty block, `inside` holds
    # the white space from both sides of THINKING. Only the second half belongs to the closing.
    inside = match["inside"]
    return inside[len(inside) // 2 :] + marker.text + match["after"]


def _text_after_question(chat: ChatFormatter, turns: list[Json]) -> str:
    """Return what the template writes after a user's question, or "" if it cannot be rendered.

    `turns` are the messages that follow the question. If there are none, the result is the text
    that starts the model's turn.
    """
    if chat.format != "template":
        return ""
    messages = [{"role": "user", "content": QUESTION}, *turns]
    try:
        text = chat.apply_template(messages, add_generation_prompt=not turns)
    except (UspaceError, TypeError):
        # Some templates raise if a message contains thinking, or if thinking is turned off.
        return ""
    _, _, after_question = text.rpartition(QUESTION)
    return after_question


def _is_switch(chat: ChatFormatter, variable: str) -> bool:
    """Return whether this variable of the template turns thinking on and off."""
    if chat.format != "template":
        return False
    try:
        prompt_on = with_switch(chat, variable, on=True).render(PLACEHOLDER_TEXT)
        prompt_off = with_switch(chat, variable, on=False).render(PLACEHOLDER_TEXT)
    except UspaceError:  # A template that raises when thinking is turned off always thinks.
        return False
    if variable != "reasoning_effort":
        return prompt_on != prompt_off
    # Most templates print any effort that they are given, even one that the model was not trained
    # on. So we trust the effort "none" only if it is the template's own default, as in
    # `{{ reasoning_effort or 'none' }}`.
    is_off_by_default = _prompt_without(chat, variable) == prompt_off
    # A template that ignores the variable also passes that test. So turning the switch off must
    # add the word "none" to the prompt.
    off_adds_none = prompt_off.count("none") > prompt_on.count("none")
    return is_off_by_default and off_adds_none


def _prompt_without(chat: ChatFormatter, variable: str) -> str:
    """Return the prompt that the template writes if this variable is not set."""
    other_args = {name: value for name, value in chat.template_args.items() if name != variable}
    return replace(chat, template_args=other_args).render(PLACEHOLDER_TEXT)


def _parse_marker(chat: ChatFormatter, text_or_id: str | int) -> ThinkingMarker:
    """Return the marker that the user names in `think_end_token`."""
    if isinstance(text_or_id, str) and not text_or_id.isdigit():
        if not text_or_id.strip():
            raise UspaceError("think_end_token is blank. Give the marker's text or token id.")
        return ThinkingMarker(text=text_or_id, token=single_token_id(chat.tokenizer, text_or_id))
    token = int(text_or_id)
    if not 0 <= token < len(chat.tokenizer):
        raise UspaceError(f"think_end_token={text_or_id} is not a token of this model.")
    return ThinkingMarker(text=chat.tokenizer.decode([token]), token=token)


def _marker_in_template(chat: ChatFormatter) -> ThinkingMarker | None:
    """Return the known marker that the template uses, or None if it uses none."""
    # A sample prompt is searched too, because Magistral's prompts are built without a template.
    text = chat.template + chat.render(PLACEHOLDER_TEXT)
    markers = [
        marker for marker, opener in OPENER_BY_MARKER.items() if marker in text or opener in text
    ]
    if not markers:
        return None
    if len(markers) > 1:
        raise UspaceError(
            f"The chat template holds several end-of-thinking markers ({', '.join(markers)}). "
            "Set think_end_token in --model_args to the one that this model writes."
        )
    return ThinkingMarker(text=markers[0], token=single_token_id(chat.tokenizer, markers[0]))


def _block_state(chat: ChatFormatter, marker: ThinkingMarker | None) -> BlockState:
    """Return the state of the thinking block at the end of the formatter's prompts."""
    if marker is None:
        return "untouched"
    # A system prompt may mention the marker, so only what follows the user's text counts.
    _, _, prompt_end = chat.render(PLACEHOLDER_TEXT).rpartition(PLACEHOLDER_TEXT)
    if ends_in_thinking(prompt_end, marker):
        return "open"
    return "closed" if marker.text in prompt_end else "untouched"


def _infer_thinking(
    chat: ChatFormatter, marker: ThinkingMarker | None, state: BlockState, is_thinking_implied: bool
) -> bool:
    """Return whether the model thinks, if the user has not said so either way.

    `is_thinking_implied` says that the template's switch is on, or that the user named a marker.
    """
    if state != "untouched":
        return state == "open"
    if is_thinking_implied or _always_thinks(marker):
        return True
    if marker or MENTIONS_THINKING.search(chat.template):
        raise UspaceError(
            "The chat template mentions thinking, but does not show whether this model thinks. "
            "Add thinking=True or thinking=False to --model_args."
        )
    return False


def _always_thinks(marker: ThinkingMarker | None) -> bool:
    """Return whether the marker is that of gpt-oss, whose thinking cannot be turned off."""
    return marker is not None and marker.text == HARMONY_MARKER


def _check_consistent(thinks: bool, marker: ThinkingMarker | None, state: BlockState) -> None:
    """Raise `UspaceError` if the decision does not fit the marker or the prompt."""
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
    if not thinks and (state == "open" or _always_thinks(marker)):
        raise UspaceError(
            "thinking=False, but this model's prompt makes it think all the same, and its "
            "thinking would be graded as the answer. Drop thinking=False."
        )
