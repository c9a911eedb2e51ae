"""Check the arguments of `Model.ask` and `Model.read`, and turn their prompts into requests.

A prompt is a text, or a list of chat messages. Both methods take one prompt or a list of them.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

Prompt = str | Sequence[Mapping[str, str]]
"""A user's text, or chat messages that each have a `role` and a `content`."""
TASK = "ask"
"""A placeholder task name for these requests and their traces, which belong to no real task."""
_ALLOWED_FORMS = (
    'Pass a text, chat messages such as [{"role": "user", "content": "Why?"}], or a list of either.'
)


def is_single_prompt(argument: object) -> bool:
    """Return True for one prompt and False for a collection of them. Raise for anything else."""
    if isinstance(argument, str):
        return True
    # A mapping, bytes and a set are iterable, but none of them is an ordered list of prompts.
    if isinstance(argument, Mapping | bytes | set) or not hasattr(argument, "__iter__"):
        raise UspaceError(f"Cannot ask a {type(argument).__name__}. {_ALLOWED_FORMS}")
    # A list that starts with a message is one conversation.
    return isinstance(argument, Sequence) and len(argument) > 0 and isinstance(argument[0], Mapping)


def make_requests(prompts: Sequence[Prompt], seed: int) -> dict[AnswerRequest, str | None]:
    """Return a request for each prompt, in order, mapped to its system message or None.

    Sampling is seeded by the item's id. The id is a hash of the prompt, so that an answer does not
    depend on the prompt's position in the list. The id also numbers a prompt's occurrences, as in
    "<hash>-1" and "<hash>-2", so that a prompt that is listed twice gets two independent answers.
    """
    occurrences: Counter[str] = Counter()
    system_by_request = {}
    for prompt in prompts:
        messages = _as_messages(prompt)
        prompt_hash = digest([[message["role"], message["content"]] for message in messages])[:16]
        occurrences[prompt_hash] += 1
        item_id = f"{prompt_hash}-{occurrences[prompt_hash]}"
        question = messages[-1]["content"]
        # An item must have a kind and a gold. Nothing is graded here, so both are placeholders.
        item = Item(id=item_id, kind="short", question=question, prompt=question, gold="")

        roles = [message["role"] for message in messages]
        # A single turn can be rebuilt from `item` and the returned system message, so its request
        # needs no `messages`. Any other chat keeps all its messages, including the system message.
        is_single_turn = roles in (["user"], ["system", "user"])
        request = AnswerRequest(item, TASK, seed, messages=None if is_single_turn else messages)
        system_by_request[request] = messages[0]["content"] if roles[0] == "system" else None
    return system_by_request


def _as_messages(prompt: Prompt) -> list[Json]:
    """Return a prompt as a new list of chat messages, which ends with something to answer."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise UspaceError(f"Cannot ask {prompt!r:.80}. {_ALLOWED_FORMS}")
    last_message = messages[-1]
    if last_message["role"] in ("system", "assistant") or not last_message["content"].strip():
        raise UspaceError(f"{prompt!r:.80} leaves nothing to answer. End it with the user's text.")
    return [dict(message) for message in messages]


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping):
        return False
    return isinstance(message.get("role"), str) and isinstance(message.get("content"), str)


def prompts_and_texts(prompt: Any, text: Any) -> tuple[list[Prompt], list[str]]:
    """Return the arguments of `Model.read` as two lists of equal length: prompts and texts.

    `Model.read` scores an existing text as if it were the model's own answer to the prompt.
    """
    prompts = []
    texts = []
    for pair in _as_pairs(prompt, text):
        if len(pair) != 2:
            raise _wrong_form_error()
        each_prompt, each_text = pair
        if not each_prompt or not isinstance(each_text, str):
            raise _wrong_form_error()
        prompts.append(each_prompt)
        texts.append(each_text)
    return prompts, texts


def _as_pairs(prompt: Any, text: Any) -> list[tuple[Any, ...]]:
    """Return the (prompt, text) pairs of any form of call. The caller checks each pair."""
    # read([(prompt, text), ...])
    is_only_a_list = text is None and isinstance(prompt, list)
    if is_only_a_list and all(isinstance(entry, tuple | list) for entry in prompt):
        return [tuple(entry) for entry in prompt]

    # read(prompt, text). A `text` such as None or 5 also ends up here, and the caller refuses it.
    if isinstance(text, str) or not isinstance(text, Iterable):
        if not is_single_prompt(prompt):
            raise _wrong_form_error()
        return [(prompt, text)]

    # read(prompt, [text, ...]) or read([prompt, ...], [text, ...])
    texts = list(text)
    if is_single_prompt(prompt):
        return [(prompt, each_text) for each_text in texts]
    # If the lengths differ, the shorter list is padded with None, which the caller refuses.
    return list(zip_longest(prompt, texts))


def _wrong_form_error() -> UspaceError:
    return UspaceError(
        "Call read in one of four ways: with one prompt and one text, with one prompt and a list "
        "of texts, with a list of prompts and as many texts, or with a list of (prompt, text) "
        "pairs."
    )


def group_by_system(
    system_by_request: dict[AnswerRequest, str | None],
) -> dict[str | None, list[AnswerRequest]]:
    """Group requests by their system message, so that the caller can make a setup for each group.

    The groups cannot share a setup, because a system message can turn the model's thinking off.
    """
    return group_by(system_by_request, lambda request: system_by_request[request])
