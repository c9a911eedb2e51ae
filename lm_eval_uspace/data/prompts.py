"""The prompt for each kind of question, and functions that build items with those prompts.

A *wording* is a template for the user's turn, with fields such as {question}. Ours are those of
MMLU-Pro (Wang et al. 2024), Omni-MATH (Gao et al. 2024) and, for short answers, Farquhar et al.
(2024). Scores are comparable with the paper's only while these stay exactly as they are.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from lm_eval_uspace.data.item import Item, Kind
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

WORDINGS: dict[Kind, str] = {
    "short": "Answer the following question in a single brief but complete sentence.\n"
    "Question: {question}\nAnswer:",
    "choice": "The following are multiple choice questions (with answers){about}. Think step by "
    'step and then finish your answer with "the answer is (X)" where X is the correct letter '
    "choice.\n\nQuestion:\n{question}\nOptions:\n{options}",
    "math": "{question}\nPlease reason step by step, and put your final answer within \\boxed{}.",
}

# The three fields that are filled in. Any other braces in a wording are plain text.
_FIELD = re.compile(r"\{(question|options|about)\}")
# What a user may have meant as a field, such as {context}. After a letter or a closing brace, a
# word in braces is LaTeX instead, as in \boxed{answer}.
_LIKE_A_FIELD = re.compile(r"(?<![\w}])\{\s*[A-Za-z_]\w+\s*\}")


def fill_wording(
    wording: str, question: str, options: Sequence[str] = (), subject: str = ""
) -> str:
    """Fill in a wording, and return the prompt.

    If the wording has no field {options}, any options follow the question.
    """
    option_lines = [f"{LETTERS[index]}. {option}" for index, option in enumerate(options)]
    if "{options}" not in wording:
        question = "\n".join([question, *option_lines])
    text_by_field = {
        "question": question,
        "options": "\n".join(option_lines),
        "about": f" about {subject}" if subject else "",
    }
    return _FIELD.sub(lambda field: text_by_field[field[1]], wording)


def fits_wording(prompt: str, wording: str) -> bool:
    """Return whether filling in the wording with some question could give this prompt."""
    # `split` alternates between fixed text and field names, so every second piece is fixed text.
    opening, *middle_texts, ending = _FIELD.split(wording)[::2]
    if not prompt.startswith(opening):
        return False
    position = len(opening)
    for text in middle_texts:
        start = prompt.find(text, position)
        if start < 0:
            return False
        position = start + len(text)
    return prompt[position:].endswith(ending)


def check_wording(wording: object) -> str:
    """Check a user's own wording, which is `prompt` in `--metadata`, and return it."""
    example = 'as in "Answer briefly: {question}"'
    if not isinstance(wording, str) or "{question}" not in wording:
        raise UspaceError(f"prompt must be a text with {{question}} in it, {example}.")
    if "{{" in wording:
        raise UspaceError(f"prompt has {{{{, but braces are not doubled here. Write it {example}.")
    for field in _LIKE_A_FIELD.findall(wording):
        if field not in ("{question}", "{options}"):
            raise UspaceError(
                f"prompt has {field}, but only {{question}} and {{options}} are filled in. Put "
                "that text into the column `question`."
            )
    # With a single backslash, JSON reads \boxed and \frac as a backspace and a form feed.
    if "\b" in wording or "\f" in wording:
        raise UspaceError("prompt holds a control character. In JSON, write \\\\boxed for \\boxed.")
    return wording


def with_wording(item: Item, wording: str) -> Item:
    """Return a copy of the item whose prompt uses another wording."""
    return replace(item, prompt=fill_wording(wording, item.question, item.options))


def choice_item(id_: str, question: str, gold: str, options: Sequence[str], subject: str) -> Item:
    """Return a multiple-choice item. `gold` is a letter, and `subject` may be empty."""
    prompt = fill_wording(WORDINGS["choice"], question, options, subject)
    return Item(id_, "choice", question, prompt, gold, options=tuple(options))


def math_item(id_: str, question: str, gold: str, aliases: Sequence[str] = ()) -> Item:
    """Return an item whose answer is a number or formula."""
    prompt = fill_wording(WORDINGS["math"], question)
    return Item(id_, "math", question, prompt, gold, aliases=tuple(aliases))


def short_item(id_: str, question: str, gold: str, aliases: Sequence[str] = ()) -> Item:
    """Return an item whose answer is a short text."""
    prompt = fill_wording(WORDINGS["short"], question)
    return Item(id_, "short", question, prompt, gold, aliases=tuple(aliases))


def conversation_item(id_: str, messages: Sequence[Json]) -> Item:
    """Return an item without a gold for messages that were sent as they are, or are unknown."""
    prompt = messages[-1]["content"] if messages else ""
    kept_messages = tuple(messages) if len(messages) > 1 else ()
    return Item(id_, "short", question=prompt, prompt=prompt, gold="", messages=kept_messages)


def chat_messages(system: str | None, turns: Sequence[str]) -> list[Json]:
    """Return the chat messages for a system instruction and alternating turns, the user's first."""
    messages = []
    if system:
        messages.append({"role": "system", "content": system})
    for index, turn in enumerate(turns):
        role = "user" if index % 2 == 0 else "assistant"
        messages.append({"role": role, "content": turn})
    return messages
