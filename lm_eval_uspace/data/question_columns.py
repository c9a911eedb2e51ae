"""Open a user's file of questions, and work out which of its columns holds what.

`custom.py` then turns the rows into items. A column is found by its usual name, or by the name
that the user gives for it with `columns` in `--metadata`. *Our* name for a column is the standard
one, such as `question`. A `Table` has already renamed the user's columns to our names.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lm_eval_uspace.data import choices, passages, public_golds, values
from lm_eval_uspace.data.own_wording import OwnWording, match_columns
from lm_eval_uspace.data.prompts import non_latex_braces
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec, Table
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

ColumnNames = Mapping[str, str | None]
"""The file's own names for any of our columns, as in {"question": "problem"}.

{"context": None} says that the questions are to be asked without any passage.
"""
_POSITION_COLUMNS = tuple(choices.FIRST_NUMBER_BY_COLUMN)
"""`answer_index` and `answer_number`, which give the right option's position, from 0 and from 1."""
_ANSWER_COLUMNS = ("answer", "answer_text", *_POSITION_COLUMNS)
"""Our columns that may hold the gold (reference answer), in order of preference."""
_KNOWN_COLUMNS = (
    "id",
    "question",
    "messages",
    "context",
    *_ANSWER_COLUMNS,
    "aliases",
    "options",
    "choices",
    "kind",
    "subject",
)
# The columns in which published data sets have their golds and their ids. A *flattened* column
# comes from a nested object, and has a name such as `answers.text`.
_PUBLIC_ANSWER_COLUMNS = ("answers", *public_golds.FLATTENED_COLUMNS)
_PUBLIC_ID_COLUMNS = ("question_id", "questionid", "qid")
# The JSON keys under which a file may nest its rows. SQuAD's file uses all three, from the outside
# in, and TriviaQA's file uses only `data`.
_NESTING_KEYS = ("data", "paragraphs", "qas")


@dataclass(frozen=True)
class QuestionTable:
    """A file of questions, and the name of the column for each part. None marks an absent part."""

    table: Table
    id_column: str | None
    answer_column: str | None
    """None if the questions have no golds, because the column is absent or empty."""
    aliases_column: str
    """The column in which to look for aliases. The file need not have it."""
    option_columns: list[str]
    """The columns that hold one option each, such as A, B and C."""
    passage_column: str | None
    own_wording: OwnWording | None
    """The user's prompt template and its placed columns. None if the user gave no template."""

    @classmethod
    def open(
        cls, path: Path, names: ColumnNames, encoding: str | None = None, prompt: str | None = None
    ) -> "QuestionTable":
        """Read a file of questions.

        Args:
            path: The file.
            names: The value of `columns` in `--metadata`.
            encoding: The file's encoding, if that is not Unicode.
            prompt: The user's template for the prompts, if there is one.
        """
        # The entry {"context": None} renames nothing. It only sets `is_passage_turned_off` below.
        mapped = {ours: theirs for ours, theirs in names.items() if theirs}
        required = [("question", "messages")]  # The file must have one of these two columns.
        column_spec = ColumnSpec.from_mapping(required, mapped)
        table = read_table(path, column_spec._replace(nested_under=_NESTING_KEYS), encoding)
        option_columns = choices.option_columns(table)
        _check_mapping(table, column_spec, option_columns)

        passage_column = None
        is_passage_turned_off = "context" in names and not names["context"]
        if not is_passage_turned_off:
            # The template's field names, such as "title" for {title}. If several columns could be
            # the passage, one that the template does not already show is preferred.
            fields = {match.group(1).strip().lower() for match in non_latex_braces(prompt or "")}
            passage_column = passages.passage_column(table, placed=fields)
        own_wording = _own_wording(prompt, table, column_spec, passage_column) if prompt else None
        placed_columns = own_wording.column_by_field.values() if own_wording else ()
        question_parts = {*option_columns, *passages.PASSAGE_COLUMNS, *placed_columns}
        answer_column = _answer_column(table, column_spec, question_parts)
        return cls(
            table=table,
            id_column=_id_column(table, answer_column),
            answer_column=answer_column,
            # A flattened TriviaQA file has `answer.value` and `answer.aliases`.
            aliases_column="answer.aliases" if answer_column == "answer.value" else "aliases",
            option_columns=option_columns,
            passage_column=passage_column,
            own_wording=own_wording,
        )

    @property
    def column_by_field(self) -> dict[str, str]:
        """The placed columns, by their field in the user's wording, such as "title" for {title}."""
        return self.own_wording.column_by_field if self.own_wording else {}

    def warn_about_columns(self) -> None:
        """Warn of columns that are not used, and of a wording that shows the model the gold."""
        path = self.table.path
        placed_columns = set(self.column_by_field.values())
        for column in sorted(placed_columns & {self.answer_column, self.aliases_column}):
            logger.warning(
                "%s: `prompt` includes the column %r, so the model is shown the answer.",
                path,
                column,
            )

        # A known column gets no warning, unless it is an answer column other than the chosen one.
        used = set(_KNOWN_COLUMNS).difference(_ANSWER_COLUMNS)
        # `is_impossible` is the column in which SQuAD 2 marks its unanswerable questions.
        used.update(self.option_columns, placed_columns, ["is_impossible"])
        chosen_columns = (
            self.id_column,
            self.answer_column,
            self.aliases_column,
            self.passage_column,
        )
        used.update(column for column in chosen_columns if column)
        unused = [column for column in self.table.columns if column not in used]
        if unused:
            logger.warning(
                "%s: the columns %s are not used. Known: %s. `prompt` in --metadata can show the "
                "model any other, as {%s}.",
                path,
                unused,
                list(_KNOWN_COLUMNS),
                unused[0],
            )


def _check_mapping(table: Table, column_spec: ColumnSpec, option_columns: list[str]) -> None:
    """Raise an error if `columns` has a name that the file lacks, or a name that is not ours."""
    for file_name, our_name in column_spec.our_name_by_file_name.items():
        # `table.mapped` has our name for each mapped column that the file really has.
        is_in_file = our_name in table.mapped
        is_known = our_name in _KNOWN_COLUMNS or our_name in option_columns
        if not (is_in_file and is_known):
            cause = (
                f"the file has no column {file_name!r}"
                if is_known
                else f"{our_name!r} is not a standard column name"
            )
            raise UspaceError(
                f"`columns` maps {our_name!r} to {file_name!r}, but {cause}. The standard names "
                f"are {', '.join(_KNOWN_COLUMNS)}, and {table.path} has {', '.join(table.columns)}."
            )


def _own_wording(
    prompt: str, table: Table, column_spec: ColumnSpec, passage_column: str | None
) -> OwnWording:
    """Match each template field to a column, by the file's name for the column or by ours."""
    renamed = dict(column_spec.our_name_by_file_name)
    other_columns = [column for column in table.columns if column != "context"]
    if not passage_column:
        # {context} is not allowed without a passage, even if the file has a column of that name.
        return match_columns(prompt, other_columns, renamed)
    # {context} stands for the passage, whichever column holds it. If that column is "paragraph",
    # then {paragraph} is read as {context} too.
    renamed[passage_column] = "context"
    return match_columns(prompt, [*other_columns, "context"], renamed)


def _answer_column(table: Table, column_spec: ColumnSpec, question_parts: set[str]) -> str | None:
    """Return the column that holds the golds, or None if the file has no golds.

    Raises:
        UspaceError: If no answer column is found, but the file has a column of unknown purpose, or
            has aliases. The purpose is known for our standard columns, and for `question_parts`:
            the option, passage and placed columns.
    """
    # A column that the user mapped is preferred to one that merely has a fitting name.
    candidates = [
        name for name in column_spec.our_name_by_file_name.values() if name in _ANSWER_COLUMNS
    ]
    candidates += [*_ANSWER_COLUMNS, *_PUBLIC_ANSWER_COLUMNS]
    if "aliases" in table.columns:
        candidates.append("value")  # TriviaQA's name for the gold, which it has beside `aliases`.
    for column in candidates:
        if column in table.columns:
            # An empty answer column is the user's way to say that the questions have no golds.
            has_golds = any(public_golds.has_gold(row, column) for row in table.rows)
            return column if has_golds else None

    # An unknown column may hold the golds under another name, and aliases imply a main gold.
    unknown_columns = set(table.columns) - {*_KNOWN_COLUMNS, *question_parts}
    if unknown_columns or "aliases" in table.columns:
        column_list = repr(table.columns)[:300]  # Keep the message short for a wide table.
        raise UspaceError(
            f"{table.path}: there is no column named {' or '.join(map(repr, _ANSWER_COLUMNS))}, "
            f"only {column_list}. Add it, or name yours: `columns` in --metadata. To run "
            "without golds, add an empty column `answer`."
        )
    return None


def _id_column(table: Table, answer_column: str | None) -> str | None:
    """Return the column of the ids, or None if the rows are to be numbered.

    The ids are normally in `id`. Published data sets use other names, such as TriviaQA's
    `question_id`. To read them without a `columns` mapping, we accept such a column if its values
    are distinct and the file looks published: its golds are JSON objects, such as
    {"text": ["Paris"]}, or are in a column with a non-standard name, such as `answers`.
    """
    if "id" in table.columns:
        return "id"
    if answer_column is None:
        return None
    has_objects = any(values.is_object(row.values[answer_column]) for row in table.rows)
    looks_published = has_objects or answer_column not in _ANSWER_COLUMNS
    if not looks_published:
        return None
    for column in _PUBLIC_ID_COLUMNS:
        if column in table.columns and len(set(table.texts(column))) == len(table.rows):
            return column
    return None
