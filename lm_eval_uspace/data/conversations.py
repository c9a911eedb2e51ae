"""Read a question that a user's file gives as a list of chat messages.

The list is in the column `question` or `messages`. In a CSV file or a spreadsheet, it is written
inside a text as JSON, or as Python prints it. `custom.py` calls `read_conversation` for each row. A
`ValueError` carries a message for the user, to which the caller adds the file and line.
"""

import re

from lm_eval_uspace.data import values
from lm_eval_uspace.data.item import SYSTEM_ROLES
from lm_eval_uspace.data.tables.table import Row, Value
from lm_eval_uspace.utils.files import Json

# `SYSTEM_ROLES` are "system" and "developer".
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
# What a model is shown of a message besides its role and content. Other keys are left out.
_FURTHER_KEYS = ("name", "tool_calls", "tool_call_id")
# The start of a list of messages that is written as text: [{"role": or [{'content':
# Each `\W?` is the key's quotation mark, of either kind or left out.
_MESSAGES_START = re.compile(r"\s*\[\s*\{\s*\W?(?:role|content)\W?\s*:", re.IGNORECASE)
_EXAMPLE = 'Write a JSON list such as [{"role": "user", "content": "Why?"}]'


def read_conversation(row: Row) -> list[Json]:
    """Return a row's conversation, or [] if its question is a plain text or is blank.

    If a row has both `messages` and a text in `question`, that text is the user's next turn,
    unless the messages already end with it.
    """
    question = row.values.get("question", "")
    messages_value = row.values.get("messages", "")
    if _is_list_of_messages(question):
        messages = _read_messages(question)
        if messages_value and _read_messages(messages_value) != messages:
            raise ValueError("`question` and `messages` hold different conversations. Keep one")
    else:
        messages = _read_messages(messages_value) if messages_value else []
        text = values.as_text(question)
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
    """Add the question as the user's last turn, unless that turn already holds it."""
    last = messages[-1]
    if last["role"] != "user":
        messages.append({"role": "user", "content": question})
    elif question not in last["content"]:  # The turn may hold more, such as a passage.
        raise ValueError("`messages` ends with another question than `question` has. Keep one")


def _check_order(messages: list[Json]) -> None:
    """Raise an error unless the user speaks last, and any system message comes first."""
    last = messages[-1]
    if last["role"] != "user" or not last["content"]:
        raise ValueError(
            f"the conversation's last message ({last['role']}: {last['content']!r:.40}) leaves "
            "nothing to answer. End it with the user's text, and put a reference into `answer`"
        )
    if any(message["role"] in SYSTEM_ROLES for message in messages[1:]):
        raise ValueError(
            "a system message is not the first, and many chat templates drop such a one. Join it "
            "with the first, or with a message of the user"
        )


def _read_messages(value: Value) -> list[Json]:
    # This gives a list or a dictionary, also from one written as text, and otherwise None.
    entries = values.parse_structure(value)
    if not isinstance(entries, list):
        raise ValueError(f"{value!s:.80} is not a valid list of messages. {_EXAMPLE}")
    return [_read_message(entry) for entry in entries]


def _read_message(entry: Value) -> Json:
    """Return one message with a known role, and with its content as one text."""
    fields = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    # A message in which the model only calls a tool needs no `content`.
    has_content = "content" in fields or "tool_calls" in fields
    if "role" not in fields or not has_content:
        raise ValueError(f"{entry!s:.80} is not a message with a role and a content. {_EXAMPLE}")
    role = values.as_text(fields["role"]).lower()
    if role not in _ROLES:
        raise ValueError(f"there is no role {role!r}. Write one of {', '.join(_ROLES)}")

    message: Json = {"role": role, "content": _content_text(fields.get("content", ""))}
    for key in _FURTHER_KEYS:
        if fields.get(key):
            message[key] = fields[key]
    return message


def _content_text(content: Value) -> str:
    """Return a message's content as one text.

    The content is a text, or a list of parts such as {"type": "text", "text": "Why?"}.
    """
    if not isinstance(content, list):
        return values.as_text(content)
    texts = []
    for part in content:
        if not isinstance(part, dict) or not part.get("text"):
            raise ValueError(f"a message has the part {part!s:.80}, but only text can be asked")
        texts.append(values.as_text(part["text"]))
    return "\n".join(texts)
