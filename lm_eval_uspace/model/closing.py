"""The text that ends a model's thinking at `think_budget`, in the form that the model writes.

A model was trained on its marker with certain white space around it. Given the bare marker in
mid-sentence, it may take that for the end of its turn and never answer.
"""

import re

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.model.chat import Chat
from lm_eval_uspace.model.thinking import switched, thinking_switch
from lm_eval_uspace.store.settings import Marker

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


def closing_text(chat: Chat, marker: Marker) -> str:
    """The marker, with the white space that the model puts around it.

    The chat template decides where it shows that, and otherwise the marker's family.
    """
    if chat.format != "template" and getattr(chat.tokenizer, "chat_template", None):
        # The template tells how the model was trained, even where it does not make the prompts.
        chat = Chat(chat.tokenizer, "template")
    return (
        _in_finished_turn(chat, marker)
        or _in_empty_block(chat, marker)
        or USUAL_CLOSINGS.get(marker.text, marker.text)
    )


def _in_finished_turn(chat: Chat, marker: Marker) -> str | None:
    """What the template writes between a turn's reasoning and its answer."""
    turn = {"role": "assistant", "content": ANSWER, **dict.fromkeys(REASONING_FIELDS, THOUGHT)}
    pattern = rf"{THOUGHT}(\s*{re.escape(marker.text)}\s*){ANSWER}"
    found = re.search(pattern, _after_question(chat, [turn]))
    return found[1] if found else None


def _in_empty_block(chat: Chat, marker: Marker) -> str | None:
    """How the template closes the block that it leaves empty when thinking is off."""
    off = switched(chat, thinking_switch(chat) or "enable_thinking", on=False)
    found = re.search(rf"(\s*)({re.escape(marker.text)}\s*)\Z", _after_question(off, []))
    if not found:
        return None
    # In an empty block, the opener's line break and the marker's lie side by side.
    inside = found[1]
    return inside[len(inside) // 2 :] + found[2]


def _after_question(chat: Chat, turns: list[Json]) -> str:
    """The template's text after a user's question: these turns, or else the prompt to answer."""
    if chat.format != "template":
        return ""
    messages = [{"role": "user", "content": QUESTION}, *turns]
    try:
        return chat.apply_template(messages, to_answer=not turns).rpartition(QUESTION)[2]
    except (UspaceError, TypeError):  # Some refuse reasoning in a message, or thinking turned off.
        return ""
