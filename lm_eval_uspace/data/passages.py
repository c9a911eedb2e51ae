"""Find and read the passages in a user's file of questions.

A passage is a text that the model is shown with a question, such as a SQuAD paragraph or the
documents that a retriever found. `custom.py` calls these functions. A `ValueError` carries a
message for the user, to which the caller adds the file and line.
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
"""The setting that asks questions without their passages, as error messages quote it."""

# The keys under which a JSON object holds a passage's text.
_TEXT_KEYS = ("text", "content", "page_content", "passage_text", "paragraph_text")
# A value that cannot be a passage: an empty text (the pattern's empty first branch), an empty list,
# or a number. A column named "paragraph" may well hold only the paragraphs' numbers.
_NO_PASSAGE = re.compile(r"|\[\]|\d+(?:\.\d+)?")


def passage_column(table: Table, placed: Collection[str]) -> str | None:
    """Return the column that holds the passages, or None if there is none.

    Args:
        table: The file of questions.
        placed: The columns that the user's wording names, such as "title" for `{title}`.

    Raises:
        UspaceError: If several columns may hold passages, so that one would be left out.
    """
    # With a setting such as "columns": {"context": "body"}, the user has chosen the column, and the
    # table offers it under the name "context".
    if "context" in table.mapped:
        return "context"
    candidates = []
    for column in PASSAGE_COLUMNS:
        if column not in table.columns:
            continue
        has_any_passage = not all(_NO_PASSAGE.fullmatch(text) for text in table.texts(column))
        if has_any_passage:
            candidates.append(column)
    if not candidates:
        return None

    # A column named "context" always wins. Otherwise prefer an unplaced column, because the wording
    # already shows the placed ones to the model.
    unplaced = [column for column in candidates if column not in placed]
    if "context" in candidates:
        chosen = "context"
    elif unplaced:
        chosen = unplaced[0]
    else:
        chosen = candidates[0]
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
    # `quoted_list` reads a list of texts that is written as ["a", "b"], and gives None otherwise.
    entries = values.quoted_list(value) if isinstance(value, str) else None
    if entries is not None:
        return "\n\n".join(entry for entry in entries if entry)
    if isinstance(value, str):
        # Any other string is the passage itself, even if it is JSON. The exception is a list of
        # objects that each hold a passage, such as [{"title": "Nile", "text": "..."}].
        parsed = values.parse_structure(value)  # None unless the text spells a list or an object.
        is_list_of_passages = isinstance(parsed, list) and all(map(_text_key, parsed))
        if not parsed or not is_list_of_passages:  # `not parsed` also catches an empty list.
            return values.as_text(value)
        value = parsed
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
    """Return one passage's text, below its title if it is an object that has one."""
    if isinstance(passage, str):
        return values.as_text(passage)
    key = _text_key(passage)
    if not isinstance(passage, dict) or key is None:
        excerpt = str(passage)[:80]
        raise ValueError(
            f"the passage {excerpt} is not a text. Write a text, a list of texts, or a list "
            f'of objects with a "text". To ask without it, put {NO_PASSAGE_SETTING}'
        )
    title = values.as_text(passage.get("title", ""))
    return f"{title}\n{values.as_text(passage[key])}".strip()
