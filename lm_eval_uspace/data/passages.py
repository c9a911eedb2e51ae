"""Find and read the passages in a user's file of questions.

A passage is a text that the model is shown with a question, such as a SQuAD paragraph or the
documents that a retriever found. `read_passage` raises a `ValueError` for a bad value, and the code
that reads the file adds the file's name and the line number to the message.
"""

import re
from collections.abc import Collection

from lm_eval_uspace.data import values
from lm_eval_uspace.data.tables.table import Table, Value
from lm_eval_uspace.utils.errors import UspaceError

PASSAGE_COLUMNS = (
    "context",
    "contexts",
    "passage",
    "passages",
    "paragraph",
    "paragraphs",
    "document",
    "documents",
    "article",
    "story",
    "retrieved_contexts",
    "ctxs",
)
"""The usual names of a column of passages."""
NO_PASSAGE_SETTING = '"columns": {"context": null} in --metadata'
"""Text for error messages: the setting with which a user leaves the passages out of the prompts."""

# The keys under which a JSON object holds a passage's text.
_TEXT_KEYS = ("text", "content", "page_content", "passage_text", "paragraph_text")
# Matches "" (the empty first branch), "[]" or a number.
_EMPTY_OR_NUMBER = re.compile(r"|\[\]|\d+(?:\.\d+)?")


def passage_column(table: Table, placed: Collection[str]) -> str | None:
    """Return the column that holds the passages, or None if there is none.

    Args:
        table: The file of questions.
        placed: The columns that the user's wording names, such as "title" for `{title}`.

    Raises:
        UspaceError: If several columns may hold passages, so that one would be left out.
    """
    # `mapped` has the columns that the user chose explicitly. After a setting such as
    # "columns": {"context": "body"}, the table's column "context" is the file's column "body".
    if "context" in table.mapped:
        return "context"
    candidates = []
    for column in PASSAGE_COLUMNS:
        if column not in table.columns:
            continue
        if all(_EMPTY_OR_NUMBER.fullmatch(text) for text in table.texts(column)):
            continue  # For example, a column "paragraph" may hold only the paragraphs' numbers.
        candidates.append(column)
    if not candidates:
        return None

    # Prefer a column named "context". Otherwise prefer a column that is not in `placed`, because
    # the wording already shows the placed columns to the model.
    unplaced = [column for column in candidates if column not in placed]
    if "context" in candidates:
        chosen = "context"
    elif unplaced:
        chosen = unplaced[0]
    else:
        chosen = candidates[0]
    # The model would never see a candidate that is neither chosen nor placed.
    left_out = [column for column in unplaced if column != chosen]
    if left_out:
        raise UspaceError(
            f"{table.path} has both {chosen!r} and {left_out[0]!r}, and either could be the "
            f'passage. Choose in --metadata: "columns": {{"context": "{left_out[0]}"}}. Or place '
            f"both in `prompt`, as {{{chosen}}} and {{{left_out[0]}}}."
        )
    return chosen


def read_passage(value: Value) -> str:
    """Return a row's passage. If the value lists several passages, join them with blank lines."""
    if isinstance(value, str):
        # The string may spell a list of texts, such as '["a", "b"]'.
        entries = values.quoted_list(value)
        if entries is not None:
            return "\n\n".join(entry for entry in entries if entry)
        # Or it may spell a list of objects, such as '[{"title": "Nile", "text": "..."}]'.
        parsed = values.parse_structure(value)
        if parsed and isinstance(parsed, list) and all(_text_key(entry) for entry in parsed):
            value = parsed
        else:  # Any other string is the passage itself, even if it is JSON.
            return values.as_text(value)
    passages = value if isinstance(value, list) else [value]
    texts = [_titled_text(passage) for passage in passages]
    return "\n\n".join(text for text in texts if text)


def _text_key(passage: Value) -> str | None:
    """Return the key under which an object has a passage's text, or None if it has none."""
    if isinstance(passage, dict):
        for key in _TEXT_KEYS:
            if isinstance(passage.get(key), str):
                return key
    return None


def _titled_text(passage: Value) -> str:
    """Return the text of a string or an object. An object's "title" becomes the first line."""
    if isinstance(passage, str):
        return values.as_text(passage)
    key = _text_key(passage)
    # Only a dict has a text key, but mypy needs the `isinstance` test to know that.
    if not isinstance(passage, dict) or key is None:
        excerpt = str(passage)[:80]
        raise ValueError(
            f"the passage {excerpt} is not a text. Write a text, a list of texts, or a list "
            f'of objects with a "text". To leave passages out, put {NO_PASSAGE_SETTING}'
        )
    title = values.as_text(passage.get("title", ""))
    return f"{title}\n{values.as_text(passage[key])}".strip()
