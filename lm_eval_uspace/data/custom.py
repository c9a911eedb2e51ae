"""Read a user's own questions, for the task `uspace_custom`.

The file is a table with the column `question`, and usually `answer`, which holds the gold
(reference answer). `QuestionTable` finds the columns, and `read_questions` turns each row into an
item. `read_questions` also refuses a file that would be graded wrongly, and warns about rows that
look like mistakes. The functions that read one row raise a `ValueError` with a message for the
user, to which `read_questions` adds the file and line.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lm_eval_uspace.data import choices, public_golds, values
from lm_eval_uspace.data.benchmarks import EligibleRow
from lm_eval_uspace.data.conversations import read_conversation
from lm_eval_uspace.data.default_wording import WordingChooser
from lm_eval_uspace.data.item import Item, Kind
from lm_eval_uspace.data.passages import read_passage
from lm_eval_uspace.data.prompts import UNANSWERABLE
from lm_eval_uspace.data.question_columns import QuestionTable
from lm_eval_uspace.data.row_warnings import warn_about_rows
from lm_eval_uspace.data.tables.table import Row, Table, Value
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

_KIND_NAMES: dict[Kind, tuple[str, ...]] = {
    "short": ("short", "shortanswer", "yesno", "sentence"),
    "choice": ("choice", "multiplechoice", "mc", "mcq"),
    "math": ("math", "maths", "mathematics"),
}
"""The names that the column `kind` accepts for each kind, in lower case and without separators.

The names "yesno" and "sentence" also tell `WordingChooser` which wording to use for the row.
"""
_POSITION_COLUMNS = tuple(choices.FIRST_NUMBER_BY_COLUMN)
"""The columns `answer_index` and `answer_number`, which give the right option by its position."""
_HOW_TO_LABEL = (
    "To grade them, label them in the report's answers.csv, and pass that file to "
    "`uspace grade FOLDER --labels`."
)
# A gold that looks like the letter of one of the first ten options: "b" or "(B)".
_OPTION_LETTER = re.compile(r"\(?[A-Ja-j]\)?")


def read_questions(questions: QuestionTable) -> list[EligibleRow]:
    """Return an entry for every row of a file of questions, in file order.

    An entry's `item` is None if its row has no question, or lacks a gold in a file with golds. The
    items have our default wordings. If the file has no ids, the rows are numbered from 1.
    """
    table = questions.table
    item_by_id: dict[str, Item | None] = {}
    row_by_id: dict[str, Row] = {}
    for number, row in enumerate(table.rows, start=1):
        with _errors_with_line(table, row):
            item_id = str(number)
            if questions.id_column:
                item_id = values.as_text(row.values[questions.id_column])
            if not item_id:
                raise ValueError("the id is blank. Give every row one, or remove the column")
            if item_id in row_by_id:
                earlier_line = row_by_id[item_id].line
                raise ValueError(f"the id {item_id!r} is also on line {earlier_line}. Change one")
            row_by_id[item_id] = row
            item_by_id[item_id] = _read_item(item_id, row, questions)

    items = [item for item in item_by_id.values() if item]
    # An item's wording depends on the whole file, so prompts are made only once all rows are read.
    chooser = WordingChooser(items)
    rows_with_items = []
    for item in items:
        row = row_by_id[item.id]
        with _errors_with_line(table, row):
            # Only the multiple-choice wording mentions a subject, such as "anatomy".
            subject = values.as_text(row.values.get("subject", "")) if item.options else ""
        item_by_id[item.id] = chooser.with_default_prompt(item, _kind_name(row), subject)
        rows_with_items.append((row, item))  # The checks get the item as read, without a prompt.
    _check_file(questions, rows_with_items)
    # An `EligibleRow` is a row that may be sampled for a run. Sampling is stratified by `stratum`,
    # which is the same for all rows of a user's file.
    return [EligibleRow(item_id, stratum="", item=item) for item_id, item in item_by_id.items()]


@contextmanager
def _errors_with_line(table: Table, row: Row) -> Iterator[None]:
    """Turn a `ValueError` about a row into a `UspaceError` that names its file and line."""
    try:
        yield
    except ValueError as error:
        raise UspaceError(f"{table.path}, line {row.line}: {error}.") from error


def _check_file(questions: QuestionTable, rows_with_items: list[tuple[Row, Item]]) -> None:
    """Raise an error if the file would be graded wrongly, and warn about likely mistakes."""
    table = questions.table
    if questions.answer_column is None:
        logger.warning(
            "%s has no golds, so its answers get no verdict. %s", table.path, _HOW_TO_LABEL
        )
        return
    _refuse_letters_without_options(table, rows_with_items)
    # A column named `answer`, for example, could hold the right option's text or its position.
    is_column_name_ambiguous = questions.answer_column not in ("answer_text", *_POSITION_COLUMNS)
    if is_column_name_ambiguous:
        _refuse_possible_positions(table, questions.answer_column, rows_with_items)
    warn_about_rows(questions, rows_with_items)
    questions.warn_about_columns()


def _read_item(item_id: str, row: Row, questions: QuestionTable) -> Item | None:
    """Return a row's item, which has no prompt yet.

    The result is None if the row has no question, or lacks a gold in a file with golds.
    """
    item = _read_question(item_id, row, questions)
    answer_column = questions.answer_column
    # In a file without golds, every item gets the gold "".
    golds = _read_golds(row, answer_column) if answer_column else [""]
    if answer_column and item.context and public_golds.is_unanswerable(row, answer_column):
        # The row says that its passage does not answer the question. The gold is then the word
        # "unanswerable", and its aliases are phrases such as "does not say".
        golds = [UNANSWERABLE, *public_golds.UNANSWERABLE_ALIASES]
    if not item.question or not golds:
        return None

    options = choices.read_options(row, questions.option_columns)
    kind = _read_kind(row, has_options=bool(options))
    gold, *aliases = golds
    # In a maths row, the list ["1", "2"] could be two golds, or one gold in two parts. An object
    # such as {"value": ..., "aliases": [...]} is unambiguous.
    is_object = answer_column is not None and values.is_object(row.values[answer_column])
    is_list_ambiguous = kind == "math" and not is_object
    if aliases and (kind == "choice" or is_list_ambiguous):
        raise ValueError(f"the answer {golds} is a list. Write the one right answer as text")
    if kind == "choice":
        letter = choices.gold_letter(gold, options, answer_column) if answer_column else ""
        return replace(item, kind=kind, gold=letter, options=tuple(options.values()))

    if answer_column in _POSITION_COLUMNS:
        raise ValueError(
            f"{answer_column} refers to an option, but the row has no options. Add them"
        )
    # A worked solution as in GSM8K ends in "#### 18", and only that result is the gold.
    result = public_golds.marked_result(gold)
    if result:
        gold = result
        # A worked solution for a number is graded as maths, unless the row states its own kind.
        if not _kind_name(row) and public_golds.is_number(result):
            kind = "math"
    listed_aliases = row.values.get(questions.aliases_column, "")  # The column is optional.
    aliases += values.as_list(listed_aliases, is_math=kind == "math")
    return replace(item, kind=kind, gold=gold, aliases=tuple(alias for alias in aliases if alias))


def _read_question(item_id: str, row: Row, questions: QuestionTable) -> Item:
    """Return an item with a row's question, passage, messages and placed columns.

    The item's kind, options, gold and prompt are placeholders, which are replaced later.
    """
    messages = read_conversation(row)
    if messages:
        texts = [message["content"] for message in messages]
    else:
        texts = [values.as_text(row.values.get("question", ""))]

    context = read_passage(row.values[questions.passage_column]) if questions.passage_column else ""
    # A passage that was also pasted into the question is not shown twice, unless the user's wording
    # has {context}.
    user_wording = questions.own_wording  # None if the user gave no prompt template.
    wording_has_context = user_wording is not None and "{context}" in user_wording.text
    if not wording_has_context and any(context in text for text in texts):
        context = ""

    # A field is a name in braces in the user's wording, such as "title" for {title}.
    placed_texts = {}
    for field, column in questions.column_by_field.items():
        placed_texts[field] = _placed_text(row.values[column])
    return Item(
        id=item_id,
        kind="short",
        question=texts[-1],
        prompt="",
        gold="",
        context=context,
        messages=tuple(messages),
        columns=placed_texts,
    )


def _placed_text(value: Value) -> str:
    """Format a placed column's value for the prompt.

    A list of texts is written with each text on its own line. Any other list or object is written
    as JSON.
    """
    if isinstance(value, str):
        return values.as_text(value)
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return "\n".join(values.as_text(entry) for entry in value)
    return json.dumps(value, ensure_ascii=False)


def _read_golds(row: Row, column: str) -> list[str]:
    """Return the golds in a row's answer column.

    The value may be a single text, a list such as ["Paris", "City of Paris"], or an object such as
    {"value": "Paris", "aliases": ["City of Paris"]}.
    """
    value = row.values[column]
    if not value:  # An empty text, list or object.
        value = ""
    golds_in_objects = public_golds.nested_golds(value)
    if golds_in_objects is not None:
        return golds_in_objects
    golds = values.quoted_list(value)  # None unless it is a list, or a list written as text.
    # In a column of lists, such as `answers`, the text "[]" means "no golds". But in the column
    # `answer`, it is itself the gold, as for a programming question whose result is an empty list.
    is_empty_list_as_gold = golds == [] and column == "answer"
    if golds is None or is_empty_list_as_gold:
        golds = [values.as_text(value)]
    return [gold for gold in golds if gold]


def _kind_name(row: Row) -> str:
    """Return what a row has in the column `kind`, in lower case and without separators."""
    return re.sub(r"[\s_/-]", "", values.as_text(row.values.get("kind", "")).lower())


def _read_kind(row: Row, *, has_options: bool) -> Kind:
    """Return the kind in a row's column `kind`, or infer it from whether the row has options."""
    name = values.as_text(row.values.get("kind", ""))
    if not name:
        return "choice" if has_options else "short"
    normalised_name = _kind_name(row)
    for kind, accepted_names in _KIND_NAMES.items():
        if normalised_name in accepted_names:
            needs_options = kind == "choice"
            if has_options != needs_options:
                having = "has" if has_options else "has no"
                raise ValueError(
                    f"the kind is {name!r}, but the row {having} options. Change the kind or the "
                    "options"
                )
            return kind
    raise ValueError(f"there is no kind {name!r}. Write short, choice or math")


def _refuse_letters_without_options(table: Table, rows_with_items: list[tuple[Row, Item]]) -> None:
    """Raise an error for a row that looks like multiple choice, but has no options.

    Such a row has a letter as its gold. It would be graded as a short answer, by searching the
    answer for that letter instead of reading which option was chosen. A row whose `kind` says that
    it is a short answer is accepted.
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
    # If other rows have options A to D, a row with a gold from A to D probably lacks its options.
    most_options = max((len(item.options) for _, item in rows_with_items), default=0)
    for row, letter in letter_rows:
        if letter in LETTERS[:most_options]:
            raise UspaceError(
                f"{table.path}, line {row.line}: the answer is the letter {letter}, but unlike "
                f"other rows this one has no options. {fix}"
            )


def _refuse_possible_positions(
    table: Table, column: str, rows_with_items: list[tuple[Row, Item]]
) -> None:
    """Raise an error if the answer column could hold either options' texts or their positions.

    Some data sets, such as MMLU, give the right option by its position. With the options 4, 1, 2
    and 3, the answer "3" could then mean the last option, whose text is "3", or the third option,
    whose text is "2".
    """
    lines = []
    answers_with_options = []
    for row, item in rows_with_items:
        if not item.options:
            continue
        answer = _read_golds(row, column)[0]  # A multiple-choice row has exactly one.
        if answer not in item.options:
            # `_read_item` has already refused any answer that fits no option, so this answer names
            # its option in another way, such as by the label B. The column thus holds no positions.
            return
        lines.append(row.line)
        answers_with_options.append((answer, item.options))

    # This finds the first answer that means one option as a text, and another as a position.
    index = choices.first_ambiguous_answer(answers_with_options)
    if index is not None:
        answer, _ = answers_with_options[index]
        raise UspaceError(
            f"{table.path}, line {lines[index]}: the answer {answer} could be an option's index or "
            f"its text. {choices.AMBIGUITY_ADVICE}."
        )
