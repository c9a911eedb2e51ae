"""The prompt for each kind of question, and functions that build items and chat messages.

A *wording* is a template for the user's turn, with fields such as {question}. Those in `WORDINGS`
come from MMLU-Pro (Wang et al. 2024), Omni-MATH (Gao et al. 2024) and, for short answers, Farquhar
et al. (2024). Do not change them, or the scores will no longer be comparable with the paper's.
The other wordings in this module are used only for a user's own questions.

A prompt always includes the item's options and passage. If the wording lacks {options}, the options
follow the question. If the wording lacks {context}, the passage comes before everything else.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lm_eval_uspace.data.item import SYSTEM_ROLES, Item, Kind
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.files import Json

WORDINGS: dict[Kind, str] = {
    "short": "Answer the following question in a single brief but complete sentence.\n"
    "Question: {question}\nAnswer:",
    "choice": "The following are multiple choice questions (with answers){about}. Think step by "
    'step and then finish your answer with "the answer is (X)" where X is the correct letter '
    "choice.\n\nQuestion:\n{question}\nOptions:\n{options}",
    "math": "{question}\nPlease reason step by step, and put your final answer within \\boxed{}.",
}
YES_NO_WORDING = "Answer the following question with yes or no.\nQuestion: {question}\nAnswer:"
"""The wording of a yes-or-no question."""
UNANSWERABLE = "unanswerable"
"""The gold of a question that its passage does not answer, as in SQuAD 2."""
UNANSWERABLE_WORDING = (
    "Answer the following question in a single brief but complete sentence. If the passage does "
    f'not give the answer, reply only "{UNANSWERABLE}".\nQuestion: {{question}}\nAnswer:'
)
"""The wording of a short question with a passage, if the user's file has an `UNANSWERABLE` gold."""
BARE_WORDING = "{question}"
"""The wording of a short question that is the last message of a chat. It adds no instruction."""
PASSAGE_OPENING = "Passage:\n{context}\n\n"
"""The text that is put before a wording without {context}, if the item has a passage."""
STANDARD_FIELDS = ("question", "options", "about", "context")
"""The built-in fields. Any other field names a column of the user's file.

{about} becomes " about SUBJECT" if the question has a subject, and is otherwise empty.
"""
FIELD_NAME = re.compile(r"[A-Za-z_]\w+")
"""Matches the name of a field, which has at least two characters.

Other text in braces, such as the mathematical {x} or {1, 2}, is plain text.
"""

Turn = str | Json
"""A chat message as a dict, or only its text. `chat_messages` assigns a role to each text."""

_BRACES = re.compile(r"\{([^{}]*)\}")
_WORD_OR_CLOSING_BRACE = re.compile(r"[\w}]")


def non_latex_braces(wording: str) -> Iterator[re.Match[str]]:
    """Yield a regex match for each "{...}" in a wording, except for arguments of LaTeX commands.

    Braces count as LaTeX if they directly follow a word or another LaTeX argument, as in
    \\boxed{answer} and \\frac{ab}{cd}. A standard field is always yielded, as in "Text{context}".
    Group 1 of a match is the text between the braces.
    """
    previous_end = 0  # Where the last pair that was yielded ends.
    for braces in _BRACES.finditer(wording):
        start = braces.start()
        if start == previous_end:
            # The braces start the wording, or directly follow a yielded pair as in {title}{body}.
            is_latex = False
        else:
            # In \frac{12}{34}, the character before {12} is "c", and the one before {34} is "}".
            character_before = wording[start - 1]
            is_latex = bool(_WORD_OR_CLOSING_BRACE.match(character_before))
        if braces[1] in STANDARD_FIELDS or not is_latex:
            previous_end = braces.end()
            yield braces


def _split_wording(wording: str) -> tuple[list[str], list[str]]:
    """Return a wording's N + 1 fixed texts, and the names of the N fields between them."""
    texts = []
    names = []
    position = 0
    for braces in non_latex_braces(wording):
        if FIELD_NAME.fullmatch(braces[1]):
            texts.append(wording[position : braces.start()])
            names.append(braces[1])
            position = braces.end()
    texts.append(wording[position:])
    return texts, names


def field_names(wording: str) -> list[str]:
    """Return the names of a wording's fields, in order."""
    _, names = _split_wording(wording)
    return names


def with_passage_field(wording: str) -> str:
    """Return the wording, prefixed with `PASSAGE_OPENING` if the wording lacks {context}."""
    return wording if "{context}" in wording else PASSAGE_OPENING + wording


def fill_wording(
    wording: str,
    question: str,
    options: Sequence[str] = (),
    subject: str = "",
    *,
    context: str = "",
    columns: Mapping[str, str] | None = None,
) -> str:
    """Fill in a wording, and return the prompt.

    `context` is the passage, and `columns` has the text of each field that names a column.
    The texts are inserted as they are, so braces in them are never treated as fields.
    """
    option_lines = [f"{LETTERS[index]}. {option}" for index, option in enumerate(options)]
    if "{options}" not in wording:
        question = "\n".join([question, *option_lines])
    if context:
        wording = with_passage_field(wording)
    text_by_field = {
        **(columns or {}),
        "question": question,
        "options": "\n".join(option_lines),
        "about": f" about {subject}" if subject else "",
        "context": context,
    }
    fixed_texts, names = _split_wording(wording)
    prompt = fixed_texts[0]
    for name, fixed_text in zip(names, fixed_texts[1:], strict=True):
        # A field that is neither standard nor in `columns` stays in the prompt as it was written.
        field_as_written = "{" + name + "}"
        prompt += text_by_field.get(name, field_as_written) + fixed_text
    return prompt


def fits_wording(prompt: str, wording: str) -> bool:
    """Return whether this prompt could result from filling in the wording's fields."""
    # The prompt must have the wording's fixed texts in order, with anything between them.
    fixed_texts, names = _split_wording(wording)
    if not names:  # A wording without fields always gives the same prompt.
        return prompt == wording
    opening, *middle_texts, ending = fixed_texts
    if not prompt.startswith(opening):
        return False
    position = len(opening)
    for text in middle_texts:
        start = prompt.find(text, position)
        if start < 0:
            return False
        position = start + len(text)
    return prompt[position:].endswith(ending)


def with_prompt(item: Item, prompt: str) -> Item:
    """Return a copy of the item with a new prompt. In a chat, the last message is replaced too."""
    if not item.messages:
        return replace(item, prompt=prompt)
    last_message = {**item.messages[-1], "content": prompt}
    # `item.history` is all messages before the last.
    return replace(item, prompt=prompt, messages=(*item.history, last_message))


def with_wording(item: Item, wording: str, subject: str = "") -> Item:
    """Return a copy of the item whose prompt uses another wording.

    An item does not store its subject, so {about} is left empty unless `subject` is given.
    """
    prompt = fill_wording(
        wording, item.question, item.options, subject, context=item.context, columns=item.columns
    )
    return with_prompt(item, prompt)


def wording_of(item: Item, own_wording: str = "") -> str:
    """Return the wording that produced `item.prompt`. The item must belong to one of our tasks.

    If the item has a passage, the result includes {context}. `own_wording` is the user's wording
    for the item's task, or "" if the user gave none.
    """
    wording = own_wording or WORDINGS[item.kind]
    if item.kind == "short" and not own_wording:
        # A short question can have one of three other built-in wordings. The item does not record
        # which, so check whether one of them reproduces its prompt.
        for candidate in (YES_NO_WORDING, UNANSWERABLE_WORDING, BARE_WORDING):
            if with_wording(item, candidate).prompt == item.prompt:
                wording = candidate
    return with_passage_field(wording) if item.context else wording


def infer_wording(item: Item, prompt: str, own_wording: str = "") -> str:
    """Work out the wording of a prompt that was made elsewhere, such as one in an imported request.

    The item's question, passage and columns are replaced with their fields. For the question
    "Why?", the prompt "Be brief. Why?" gives "Be brief. {question}". `own_wording` is the user's
    wording for the item's task, or "" if the user gave none.
    """
    if prompt == item.prompt:
        return wording_of(item, own_wording)
    # We do not infer {options}. In a wording without that field, `fill_wording` puts the options
    # after the question, so {question} must replace both.
    question_with_options = fill_wording(BARE_WORDING, item.question, item.options)
    wording = prompt.replace(item.context, "{context}") if item.context else prompt
    wording = wording.replace(question_with_options, "{question}")
    for name, text in item.columns.items():
        # Unlike a question or passage, a column's text can be as short as "1" and match by
        # coincidence. It is therefore replaced only if it occurs exactly once.
        if text and wording.count(text) == 1:
            wording = wording.replace(text, "{" + name + "}")
    return wording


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
    """Return an item without a gold, whose prompt is the last of these messages.

    `messages` is empty for an imported answer whose question is not known.
    """
    prompt = messages[-1]["content"] if messages else ""
    # A single message need not be stored in `messages`, since `prompt` already holds its text.
    kept_messages = tuple(messages) if len(messages) > 1 else ()
    return Item(id_, "short", question=prompt, prompt=prompt, gold="", messages=kept_messages)


def chat_messages(system: str | None, turns: Sequence[Turn]) -> list[Json]:
    """Return the chat messages that a model is sent for a conversation.

    Args:
        system: The run's system instruction, if it has one. If the conversation opens with a
            system message of its own, the two become one message, with the run's text first.
            Many chat templates reject a second system message.
        turns: Message dicts, plain strings, or message dicts followed by strings. The strings get
            the roles "user", "assistant", "user" and so on.
    """
    messages = [dict(turn) for turn in turns if not isinstance(turn, str)]
    texts = [turn for turn in turns if isinstance(turn, str)]
    for index, text in enumerate(texts):
        role = "user" if index % 2 == 0 else "assistant"
        messages.append({"role": role, "content": text})
    if not system:
        return messages

    first = messages[0]
    if first.get("role") not in SYSTEM_ROLES:
        return [{"role": "system", "content": system}, *messages]
    if first["content"] != system:  # The same instruction is not given twice.
        first["content"] = f"{system}\n\n{first['content']}"
    return messages
