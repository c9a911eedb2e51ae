"""A user's own questions, from a table with the columns `question` and `answer`."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from lm_eval_uspace.data import choices, values
from lm_eval_uspace.data.benchmarks import PoolEntry
from lm_eval_uspace.data.item import Item, Kind
from lm_eval_uspace.data.prompts import choice_item, math_item, short_item
from lm_eval_uspace.data.row_warnings import warn_of_doubts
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
_ANSWERS = ("answer", "answer_text", *choices.FIRST_NUMBER)
_LABEL_LATER = "Label them in the report's answers.csv, for `uspace grade FOLDER --labels`."
_COLUMNS = ("id", "question", *_ANSWERS, "aliases", "options", "choices", "kind", "subject")


def read_questions(
    path: Path, mapped: Mapping[str, str], encoding: str | None = None
) -> list[PoolEntry]:
    """Every row, in file order. Without an `id` column the rows are numbered from 1.

    `mapped` gives the file's own name for any of our columns.
    """
    columns = ColumnSpec.of([("question",)], mapped)
    table = read_table(path, columns, encoding)
    option_columns = choices.option_columns(table)
    for theirs, ours in columns.ours.items():
        if ours not in table.mapped or ours not in (*_COLUMNS, *option_columns):
            raise UspaceError(
                f"`columns` maps {ours!r} to {theirs!r}, but one is not known. Ours are "
                f"{', '.join(_COLUMNS)}, and {path} has {', '.join(table.columns)}."
            )
    answer_column = _answer_column(table, columns, option_columns)
    line_of: dict[str, int] = {}
    pool = []
    for number, row in enumerate(table.rows, 1):
        try:
            id_ = values.text(row.values.get("id", str(number)))
            if not id_:
                raise ValueError("the id is blank. Give every row one, or remove the column")
            if id_ in line_of:
                raise ValueError(f"the id {id_!r} is also on line {line_of[id_]}. Change one")
            line_of[id_] = row.line
            pool.append(PoolEntry(id_, "", _item(id_, row, answer_column, option_columns)))
        except ValueError as error:
            raise UspaceError(f"{path}, line {row.line}: {error}.") from error
    items = [(row, one.item) for row, one in zip(table.rows, pool, strict=True) if one.item]
    if answer_column is None:
        logger.warning("%s has no golds, so its answers get no verdict. %s", path, _LABEL_LATER)
        return pool
    _refuse_letters_without_options(table, items)
    if answer_column == "answer":
        _refuse_places(table, items)
    warn_of_doubts(table, items)
    used = {*_COLUMNS, *option_columns} - set(_ANSWERS) | {answer_column}
    if unused := [name for name in table.columns if name not in used]:
        logger.warning("%s: the columns %s are not used. Known: %s.", path, unused, list(_COLUMNS))
    return pool


def has_ids(path: Path, mapped: Mapping[str, str], encoding: str | None = None) -> bool:
    return "id" in read_table(path, ColumnSpec.of([("question",)], mapped), encoding).columns


def _answer_column(table: Table, columns: ColumnSpec, option_columns: list[str]) -> str | None:
    """None for a file without golds."""
    present = [
        n for n in (*columns.ours.values(), *_ANSWERS) if n in _ANSWERS and n in table.columns
    ]
    if present and any(table.texts(present[0])):
        return present[0]
    known = {*_COLUMNS, *option_columns} - {"aliases"}
    if not present and not set(table.columns) <= known:  # One of the others may hold the golds.
        raise UspaceError(
            f"{table.path}, there is no column named {' or '.join(map(repr, _ANSWERS))}, only "
            f"{table.columns!r:.300}. Add it, or name yours: `columns` in --metadata. To run "
            "without golds, add an empty column `answer`."
        )
    return None


def _item(id_: str, row: Row, answer_column: str | None, option_columns: list[str]) -> Item | None:
    question = values.text(row.values["question"])
    answers = _answers(row, answer_column) if answer_column else [""]
    if not question or not answers:
        return None
    options = choices.read_options(row, option_columns)
    kind = _kind(values.text(row.values.get("kind", "")), has_options=bool(options))
    if kind != "short" and len(answers) > 1:
        raise ValueError(f"the answer {answers} is a list. Write the one right answer as text")
    if kind == "choice":
        gold = choices.gold_letter(answers[0], options, answer_column) if answer_column else ""
        subject = values.text(row.values.get("subject", ""))
        return choice_item(id_, question, gold, [*options.values()], subject)
    if answer_column in choices.FIRST_NUMBER:
        raise ValueError(f"{answer_column} names an option, but the row has none. Add them")
    aliases = answers[1:] + values.entries(row.values.get("aliases", ""), maths=kind == "math")
    make = math_item if kind == "math" else short_item
    return make(id_, question, answers[0], [alias for alias in aliases if alias])


def _answers(row: Row, column: str) -> list[str]:
    typed = row.values[column] or ""
    if values.is_object(typed):
        raise ValueError("the answer is an object. Write it as text, and other forms in aliases")
    return [answer for answer in values.quoted_list(typed) or [values.text(typed)] if answer]


def _kind(name: str, *, has_options: bool) -> Kind:
    if not name:
        return "choice" if has_options else "short"
    for kind, names in _KIND_NAMES.items():
        if re.sub(r"[\s_-]", "", name.lower()) in names:
            if has_options != (kind == "choice"):
                having = "has" if has_options else "has no"
                raise ValueError(f"the kind is {name!r}, but the row {having} options. Mend one")
            return kind
    raise ValueError(f"there is no kind {name!r}. Write short, choice or math")


def _refuse_letters_without_options(table: Table, items: list[tuple[Row, Item]]) -> None:
    """Graded as a short answer, the gold B would match any text with a b in it."""
    lettered = [
        (row, item.gold.strip("()").upper())
        for row, item in items
        if item.kind == "short"
        and not row.values.get("kind")
        and re.fullmatch(r"\(?[A-Ja-j]\)?", item.gold)
    ]
    fix = "Add its `options`, or a column `kind` that says short."
    if lettered and len(lettered) == len(items):
        raise UspaceError(
            f"{table.path}, from line {lettered[0][0].line}: every answer is a letter, but there "
            f"are no options. {fix}"
        )
    most_options = max((len(item.options) for _, item in items), default=0)
    for row, letter in lettered:
        if letter in LETTERS[:most_options]:
            raise UspaceError(
                f"{table.path}, line {row.line}: the answer is the letter {letter}, but unlike "
                f"other rows this one has no options. {fix}"
            )


def _refuse_places(table: Table, items: list[tuple[Row, Item]]) -> None:
    """MMLU gives the right option's index, which among numbers can pass for another's text."""
    rows = [(row, item) for row, item in items if item.options]
    golds = [(_answers(row, "answer")[0], item.options) for row, item in rows]
    # An answer that is not its option's text was found by the file's own labels.
    if all(answer in options for answer, options in golds):
        number = choices.could_be_places(golds)
        if number is not None:
            raise UspaceError(
                f"{table.path}, line {rows[number][0].line}: the answer {golds[number][0]} could "
                f"be an option's index or its text. {choices.HOW_TO_CHOOSE}."
            )
