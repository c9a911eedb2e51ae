"""Check a user's own wording, and match its fields with the columns of their question file.

The user passes the wording as the key `prompt` of lm-eval's `--metadata` option. It is a template
such as "Title: {title}\\n{question}". A name in braces is a *field*. The user can write three of
our standard fields: {question}, {options} and {context}. Any other field, such as {title}, is
replaced with the row's value in the column of that name. `prompts.py` fills the template in.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from lm_eval_uspace.data.prompts import FIELD_NAME, STANDARD_FIELDS, non_latex_braces
from lm_eval_uspace.utils.errors import UspaceError


class OwnWording(NamedTuple):
    """A user's wording, in the form in which it is stored and filled in."""

    text: str
    """The template with normalised field names: {Product name} has become {product_name}."""
    column_by_field: dict[str, str]
    """The file's column for each field that is not a standard field."""


def check_wording(wording: object) -> None:
    """Raise an error unless the setting `prompt` is a usable template."""
    example = 'as in "Answer briefly: {question}"'
    if not isinstance(wording, str) or "{question}" not in wording:
        raise UspaceError(f"prompt must be a text with {{question}} in it, {example}.")
    if "{{" in wording:
        problem = "prompt has {{, but braces are not doubled here"
        raise UspaceError(f"{problem}. Write it {example}.")
    # JSON reads the "\b" of \boxed as a backspace, and the "\f" of \frac as a form feed. It also
    # reads the "\t" of \times as a tab, but we accept tabs and newlines, since they may be meant.
    if "\b" in wording or "\f" in wording:
        raise UspaceError(r"prompt holds a control character. In JSON, write \\boxed for \boxed.")


def field_name(column: str) -> str:
    """Return the field that stands for a column, such as `product_name` for "Product name".

    A valid field name has at least two characters and starts with a letter or "_". A column whose
    name is not valid, or is taken by a standard field, gets a prefix: "A" gives `column_a`.
    """
    name = re.sub(r"\W+", "_", column.strip().lower())
    if FIELD_NAME.fullmatch(name) and name not in STANDARD_FIELDS:
        return name
    return f"column_{name}"


def match_columns(wording: str, columns: Collection[str], renamed: dict[str, str]) -> OwnWording:
    """Find the columns that a wording's fields refer to, and normalise the fields' names.

    Args:
        wording: The user's template.
        columns: The names of the file's columns, in lower case and after renaming. They include
            "context" only if the file has a column of passages.
        renamed: A mapping from a column's name in the file to its new name. For example,
            {"passage": "context"} lets the wording say {passage} in place of {context}.

    Raises:
        UspaceError: If a name in braces looks like a field, but the file has no such column.
    """
    text = ""
    copied_up_to = 0  # The index in `wording` of the first character that is not yet in `text`.
    column_by_field = {}
    # This finds each "{...}" that is not a LaTeX argument, so it skips the one in \boxed{answer}.
    for match in non_latex_braces(wording):
        with_braces, inside_braces = match.group(0, 1)
        name = inside_braces.strip().lower()
        column = renamed.get(name, name)
        if column == "choices":  # {choices} is another name for {options}.
            column = "options"

        # {question} and {options} need no column of that name: every file has questions, and its
        # options may be spread over columns such as A and B. {context} is an error (see below) if
        # the file has no column of passages.
        is_passage = column == "context" and column in columns
        if column in ("question", "options") or is_passage:
            field = column
        elif column in columns:
            field = field_name(column)
            column_by_field[field] = column
        elif FIELD_NAME.fullmatch(name):  # It looks like a field, as {titel} does and {x} does not.
            column_list = ", ".join(columns)[:300]  # Keep the message short for a wide table.
            raise UspaceError(
                f"prompt has {with_braces}, but the file has no such column, only "
                f"{column_list}. Add the column, or take {with_braces} out."
            )
        else:
            continue  # The braces are plain text.
        text += wording[copied_up_to : match.start()] + "{" + field + "}"
        copied_up_to = match.end()
    return OwnWording(text + wording[copied_up_to:], column_by_field)
