"""Read a question that a user's file gives as a list of chat messages.

The list is in the column `question` or `messages`. A CSV file or a spreadsheet holds the list as a
string, in JSON or Python syntax. `custom.py` calls `read_conversation` for each row. Bad input
raises a `ValueError` that is worded for the user, and the caller adds the file name and line. These
errors quote the input in shortened form: `{value!s:.80}` is the first 80 characters of the value.
"""

import re

from lm_eval_uspace.data.item import SYSTEM_ROLES
from lm_eval_uspace.data.tables.table import Row, Value
from lm_eval_uspace.data.values import as_text, parse_structure
from lm_eval_uspace.utils.files import Json

# `SYSTEM_ROLES` are "system" and "developer", which is OpenAI's newer name for the same role.
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
# A message keeps these keys in addition to `role` and `content`. All other keys are dropped.
_OPTIONAL_KEYS = ("name", "tool_calls", "tool_call_id")
# Matches the start of a string that holds a list of messages, such as `[{"role":` or
# `[{'content':`. Each `\W?` matches an optional single or double quote around the key.
_MESSAGES_START = re.compile(r"\s*\[\s*\{\s*\W?(?:role|content)\W?\s*:", re.IGNORECASE)
_FORMAT_HINT = 'Write a JSON list such as [{"role": "user", "content": "Why?"}]'


def read_conversation(row: Row) -> list[Json]:
    """Return a row's conversation, or [] if neither `question` nor `messages` holds one.

    If a row has `messages` and also plain text in `question`, that text is appended as a user
    message. If the last message is already the user's, it must contain that text instead.
    """
    question = row.values.get("question", "")
    messages_value = row.values.get("messages", "")
    if _is_list_of_messages(question):
        messages = _read_messages(question)
        if messages_value and _read_messages(messages_value) != messages:
            raise ValueError("`question` and `messages` hold different conversations. Keep one")
    else:
        messages = _read_messages(messages_value) if messages_value else []
        text = as_text(question)
        if messages and text:
            _end_with_question(messages, text)
    if messages:
        _check_order(messages)
    return messages


def _is_list_of_messages(value: Value) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGES_START.match(value))
    return isinstance(value, list)


def _end_with_question(messages: list[Json], question: str) -> None:
    """Append the question as a user message, or check that a final user message contains it."""
    last = messages[-1]
    if last["role"] != "user":
        messages.append({"role": "user", "content": question})
    elif question not in last["content"]:  # Not `!=`, since the message may add a passage.
        raise ValueError("`messages` ends with another question than `question` has. Keep one")


def _check_order(messages: list[Json]) -> None:
    """Raise an error unless a non-empty user message is last, and any system message is first."""
    last = messages[-1]
    if last["role"] != "user" or not last["content"]:
        raise ValueError(
            f"the conversation's last message ({last['role']}: {last['content']!r:.40}) leaves "
            "nothing to answer. End it with a user message, and put the right answer in `answer`"
        )
    if any(message["role"] in SYSTEM_ROLES for message in messages[1:]):
        raise ValueError(
            "a system message is not the first message, so many chat templates would drop it. "
            "Move its text into an opening system message, or into a user message"
        )


def _read_messages(value: Value) -> list[Json]:
    """Return the checked messages of a list, or of a string that holds a list."""
    entries = parse_structure(value)  # A list, a dict, or None if it cannot be parsed.
    if not isinstance(entries, list):
        raise ValueError(f"{value!s:.80} is not a valid list of messages. {_FORMAT_HINT}")
    return [_read_message(entry) for entry in entries]


def _read_message(entry: Value) -> Json:
    """Return one message with a known role, and with its content as one text."""
    # An entry that is not a dict gets no fields, and so fails the check below.
    fields = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    # A message in which the model only calls a tool needs no `content`.
    has_content = "content" in fields or "tool_calls" in fields
    if "role" not in fields or not has_content:
        raise ValueError(
            f"{entry!s:.80} is not a message with a role and a content. {_FORMAT_HINT}"
        )
    role = as_text(fields["role"]).lower()
    if role not in _ROLES:
        raise ValueError(f"there is no role {role!r}. Write one of {', '.join(_ROLES)}")

    message: Json = {"role": role, "content": _content_text(fields.get("content", ""))}
    for key in _OPTIONAL_KEYS:
        if fields.get(key):
            message[key] = fields[key]
    return message


def _content_text(content: Value) -> str:
    """Return a message's content as one text.

    The content is a text, or a list of parts such as {"type": "text", "text": "Why?"}.
    """
    if not isinstance(content, list):
        return as_text(content)
    texts = []
    for part in content:
        if not isinstance(part, dict) or not part.get("text"):
            raise ValueError(
                f"a message has the part {part!s:.80}, but only text parts are supported"
            )
        texts.append(as_text(part["text"]))
    return "\n".join(texts)
