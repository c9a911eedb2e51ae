"""Read a user's own questions, for the task `uspace_custom`.

The file is a table with the column `question`, and usually `answer`. `read_questions` turns each
row into an item. It then checks the file as a whole: it refuses one that would be graded wrongly,
and warns of rows that look mistaken. The functions that read one row raise a `ValueError` with a
message for the user, to which `read_questions` adds the file and line.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from lm_eval_uspace.data import choices, values
from lm_eval_uspace.data.benchmarks import PoolEntry
from lm_eval_uspace.data.item import Item, Kind
from lm_eval_uspace.data.prompts import choice_item, math_item, short_item
from lm_eval_uspace.data.row_warnings import warn_about_rows
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec, Row, Table
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

_KIND_NAMES: dict[Kind, tuple[str, ...]] = {
    "short": ("short", "shortanswer"),
    "choice": ("choice", "multiplechoice", "mc", "mcq"),
    "math": ("math", "maths", "mathematics"),
}
"""What the column `kind` may say for each kind, ignoring case, spaces, hyphens and underscores."""
_ANSWER_COLUMNS = ("answer", "answer_text", *choices.FIRST_NUMBER)
"""The columns that may hold the gold, in order of preference."""
_KNOWN_COLUMNS = (
    "id",
    "question",
    *_ANSWER_COLUMNS,
    "aliases",
    "options",
    "choices",
    "kind",
    "subject",
)
_LABEL_LATER = "Label them in the report's answers.csv, for `uspace grade FOLDER --labels`."
# A gold that looks like an option's letter: "b" or "(B)".
_OPTION_LETTER = re.compile(r"\(?[A-Ja-j]\)?")


def read_questions(
    path: Path, mapped: Mapping[str, str], encoding: str | None = None
) -> list[PoolEntry]:
    """Return an entry for every row of a file of questions, in file order.

    Without an `id` column, the rows are numbered from 1.

    Args:
        path: The file.
        mapped: The file's own names for any of our columns, as in {"question": "problem"}.
        encoding: The file's encoding, if that is not Unicode.
    """
    column_spec = _column_spec(mapped)
    table = read_table(path, column_spec, encoding)
    option_columns = choices.option_columns(table)
    _check_mapping(table, column_spec, option_columns)
    answer_column = _answer_column(table, column_spec, option_columns)

    pool = []
    rows_with_items: list[tuple[Row, Item]] = []
    line_by_id: dict[str, int] = {}
    for number, row in enumerate(table.rows, start=1):
        try:
            item_id = values.as_text(row.values.get("id", str(number)))
            if not item_id:
                raise ValueError("the id is blank. Give every row one, or remove the column")
            if item_id in line_by_id:
                earlier_line = line_by_id[item_id]
                raise ValueError(f"the id {item_id!r} is also on line {earlier_line}. Change one")
            line_by_id[item_id] = row.line
            item = _read_item(item_id, row, answer_column, option_columns)
        except ValueError as error:
            raise UspaceError(f"{path}, line {row.line}: {error}.") from error
        pool.append(PoolEntry(item_id, stratum="", item=item))
        if item:
            rows_with_items.append((row, item))

    if answer_column is None:
        logger.warning("%s has no golds, so its answers get no verdict. %s", path, _LABEL_LATER)
        return pool
    _refuse_letters_without_options(table, rows_with_items)
    if answer_column == "answer":
        _refuse_possible_positions(table, rows_with_items)
    warn_about_rows(table, rows_with_items)
    _warn_about_unused_columns(table, answer_column, option_columns)
    return pool


def has_ids(path: Path, mapped: Mapping[str, str], encoding: str | None = None) -> bool:
    """Return whether a file of questions has an `id` column. See `read_questions`."""
    return "id" in read_table(path, _column_spec(mapped), encoding).columns


def _column_spec(mapped: Mapping[str, str]) -> ColumnSpec:
    return ColumnSpec.from_mapping(required=[("question",)], mapped=mapped)


def _check_mapping(table: Table, column_spec: ColumnSpec, option_columns: list[str]) -> None:
    """Raise an error if the user maps a column that the file lacks, or to one that we lack."""
    for file_name, our_name in column_spec.our_name_for.items():
        is_in_file = our_name in table.mapped
        is_known = our_name in _KNOWN_COLUMNS or our_name in option_columns
        if not (is_in_file and is_known):
            raise UspaceError(
                f"`columns` maps {our_name!r} to {file_name!r}, but one is not known. Ours are "
                f"{', '.join(_KNOWN_COLUMNS)}, and {table.path} has {', '.join(table.columns)}."
            )


def _answer_column(table: Table, column_spec: ColumnSpec, option_columns: list[str]) -> str | None:
    """Return the column that holds the golds, or None if the file has no golds."""
    # A column that the user mapped is preferred to one that merely has a fitting name.
    for column in (*column_spec.our_name_for.values(), *_ANSWER_COLUMNS):
        if column in _ANSWER_COLUMNS and column in table.columns:
            return column if any(table.texts(column)) else None

    # There is no answer column. That is an error if some other column may hold the golds.
    columns_without_golds = {*_KNOWN_COLUMNS, *option_columns} - {"aliases"}
    if any(column not in columns_without_golds for column in table.columns):
        raise UspaceError(
            f"{table.path}, there is no column named {' or '.join(map(repr, _ANSWER_COLUMNS))}, "
            f"only {table.columns!r:.300}. Add it, or name yours: `columns` in --metadata. To run "
            "without golds, add an empty column `answer`."
        )
    return None


def _read_item(
    item_id: str, row: Row, answer_column: str | None, option_columns: list[str]
) -> Item | None:
    """Return a row's item, or None if it has no question, or lacks a gold in a file with golds."""
    question = values.as_text(row.values["question"])
    # In a file without golds, every item gets an empty one.
    answers = _read_answers(row, answer_column) if answer_column else [""]
    if not question or not answers:
        return None
    options = choices.read_options(row, option_columns)
    kind = _read_kind(values.as_text(row.values.get("kind", "")), has_options=bool(options))
    if kind != "short" and len(answers) > 1:
        raise ValueError(f"the answer {answers} is a list. Write the one right answer as text")

    if kind == "choice":
        gold = choices.gold_letter(answers[0], options, answer_column) if answer_column else ""
        subject = values.as_text(row.values.get("subject", ""))
        return choice_item(item_id, question, gold, list(options.values()), subject)

    if answer_column in choices.FIRST_NUMBER:
        raise ValueError(f"{answer_column} names an option, but the row has none. Add them")
    gold, *aliases = answers
    aliases += values.as_list(row.values.get("aliases", ""), is_math=kind == "math")
    aliases = [alias for alias in aliases if alias]
    if kind == "math":
        return math_item(item_id, question, gold, aliases)
    return short_item(item_id, question, gold, aliases)


def _read_answers(row: Row, column: str) -> list[str]:
    """Return the answers in a row's answer column, which holds one text or a quoted list."""
    value = row.values[column] or ""  # An empty list or object counts as blank.
    if values.is_object(value):
        raise ValueError("the answer is an object. Write it as text, and other forms in aliases")
    answers = values.quoted_list(value)
    if not answers:
        answers = [values.as_text(value)]
    return [answer for answer in answers if answer]


def _read_kind(name: str, *, has_options: bool) -> Kind:
    """Return the kind that a row names. If it names none, its options decide."""
    if not name:
        return "choice" if has_options else "short"
    bare_name = re.sub(r"[\s_-]", "", name.lower())
    for kind, accepted_names in _KIND_NAMES.items():
        if bare_name in accepted_names:
            needs_options = kind == "choice"
            if has_options != needs_options:
                having = "has" if has_options else "has no"
                raise ValueError(f"the kind is {name!r}, but the row {having} options. Mend one")
            return kind
    raise ValueError(f"there is no kind {name!r}. Write short, choice or math")


def _refuse_letters_without_options(table: Table, rows_with_items: list[tuple[Row, Item]]) -> None:
    """Raise an error for a row that looks like multiple choice, but has no options.

    Graded as a short answer, the gold B would match any text with a b in it. A row whose `kind`
    says that it is a short answer is accepted.
    """
    letter_rows = []
    for row, item in rows_with_items:
        is_short_by_default = item.kind == "short" and not row.values.get("kind")
        if is_short_by_default and _OPTION_LETTER.fullmatch(item.gold):
            letter_rows.append((row, item.gold.strip("()").upper()))

    fix = "Add its `options`, or a column `kind` that says short."
    if letter_rows and len(letter_rows) == len(rows_with_items):
        first_row, _ = letter_rows[0]
        raise UspaceError(
            f"{table.path}, from line {first_row.line}: every answer is a letter, but there "
            f"are no options. {fix}"
        )
    most_options = max((len(item.options) for _, item in rows_with_items), default=0)
    for row, letter in letter_rows:
        if letter in LETTERS[:most_options]:
            raise UspaceError(
                f"{table.path}, line {row.line}: the answer is the letter {letter}, but unlike "
                f"other rows this one has no options. {fix}"
            )


def _refuse_possible_positions(table: Table, rows_with_items: list[tuple[Row, Item]]) -> None:
    """Raise an error if the column `answer` could hold either options' texts or their positions.

    MMLU gives the right option's index. If the options are numbers, an index can pass for the text
    of another option.
    """
    lines = []
    answers_with_options = []
    for row, item in rows_with_items:
        if not item.options:
            continue
        answer = _read_answers(row, "answer")[0]
        if answer not in item.options:
            return  # This answer was found by its label, so the column holds labels.
        lines.append(row.line)
        answers_with_options.append((answer, item.options))

    index = choices.first_ambiguous_answer(answers_with_options)
    if index is not None:
        answer, _ = answers_with_options[index]
        raise UspaceError(
            f"{table.path}, line {lines[index]}: the answer {answer} could be an option's index or "
            f"its text. {choices.HOW_TO_CHOOSE}."
        )


def _warn_about_unused_columns(table: Table, answer_column: str, option_columns: list[str]) -> None:
    other_answer_columns = set(_ANSWER_COLUMNS) - {answer_column}
    used = {*_KNOWN_COLUMNS, *option_columns} - other_answer_columns
    unused = [column for column in table.columns if column not in used]
    if unused:
        logger.warning(
            "%s: the columns %s are not used. Known: %s.", table.path, unused, list(_KNOWN_COLUMNS)
        )
