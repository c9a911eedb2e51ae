"""Check a user's own wording, which is `prompt` in `--metadata`, and match it with their file.

A wording is a template such as "Title: {title}\\n{question}". A name in braces is a *field*. Our
own are {question}, {options} and {context}. Any other field *places* the column of that name in the
prompt, as {title} does here. `prompts.py` fills the template in.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from lm_eval_uspace.data.prompts import FIELD_NAME, STANDARD_FIELDS, open_braces
from lm_eval_uspace.utils.errors import UspaceError


class OwnWording(NamedTuple):
    """A user's wording, in the form in which it is stored and filled in."""

    text: str
    """The template, in which every placed column goes by its `field_name`."""
    column_by_field: dict[str, str]
    """The file's column for each field that is not one of ours."""


def check_wording(wording: object) -> None:
    """Raise an error unless the setting `prompt` is a usable template."""
    example = 'as in "Answer briefly: {question}"'
    if not isinstance(wording, str) or "{question}" not in wording:
        raise UspaceError(f"prompt must be a text with {{question}} in it, {example}.")
    if "{{" in wording:
        raise UspaceError(f"prompt has {{{{, but braces are not doubled here. Write it {example}.")
    # With a single backslash, JSON reads \boxed and \frac as a backspace and a form feed.
    if "\b" in wording or "\f" in wording:
        raise UspaceError("prompt holds a control character. In JSON, write \\\\boxed for \\boxed.")


def field_name(column: str) -> str:
    """Return the field that stands for a column, such as `product_name` for "Product name".

    A field's name has at least two characters and starts with a letter or "_", since {x} and {12}
    are plain text. Any other name gets a prefix, and so does the name of one of our fields: the
    column "A" is `column_a`.
    """
    name = re.sub(r"\W+", "_", column.strip().lower())
    if FIELD_NAME.fullmatch(name) and name not in STANDARD_FIELDS:
        return name
    return f"column_{name}"


def match_columns(wording: str, columns: Collection[str], renamed: dict[str, str]) -> OwnWording:
    """Find the columns that a wording places.

    Args:
        wording: The user's template.
        columns: The file's columns in lower case, after any mapping to our names.
        renamed: Our name for a column by the file's name for it, where the two differ. With
            {"passage": "context"}, the wording may say {passage} for {context}.

    Raises:
        UspaceError: If the wording has what looks like a field, but names no column.
    """
    text = ""
    position = 0
    column_by_field = {}
    # `open_braces` skips the braces of LaTeX commands. `braces[1]` is the text between a pair.
    for braces in open_braces(wording):
        name = braces[1].strip().lower()
        column = renamed.get(name, name)
        if column == "choices":  # A file may have its options under either name.
            column = "options"

        is_passage = column == "context" and column in columns
        if column in ("question", "options") or is_passage:
            field = column
        elif column in columns:
            field = field_name(column)
            column_by_field[field] = column
        elif FIELD_NAME.fullmatch(name):  # It looks like a field, as {titel} does and {x} does not.
            raise UspaceError(
                f"prompt has {braces[0]}, but the file has no such column, only "
                f"{', '.join(columns):.300}. Add the column, or take {braces[0]} out."
            )
        else:
            continue  # The braces are plain text.
        # Copy the text up to the braces, and then the field's name in one pair of braces.
        text += f"{wording[position : braces.start()]}{{{field}}}"
        position = braces.end()
    return OwnWording(text + wording[position:], column_by_field)
