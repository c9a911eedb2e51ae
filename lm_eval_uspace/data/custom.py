"""Read a user's own questions, for the task `uspace_custom`.

The file is a table with the column `question`, and usually a column of golds. `QuestionTable` finds
the columns, and `read_questions` turns each row into an item. The file calls a gold an `answer`, so
the messages to the user and names such as `answer_column` do too.

The functions that read one row raise a `ValueError` with a message for the user, to which
`_errors_with_line` adds the file and line.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lm_eval_uspace.data import choices, public_golds
from lm_eval_uspace.data.benchmarks import EligibleRow
from lm_eval_uspace.data.conversations import read_conversation
from lm_eval_uspace.data.default_wording import WordingChooser
from lm_eval_uspace.data.item import Item, Kind
from lm_eval_uspace.data.passages import read_passage
from lm_eval_uspace.data.prompts import UNANSWERABLE
from lm_eval_uspace.data.question_columns import QuestionTable
from lm_eval_uspace.data.row_warnings import warn_about_rows
from lm_eval_uspace.data.tables.table import Row, Table, Value
from lm_eval_uspace.data.values import as_list, as_text, is_object, quoted_list
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

_KIND_NAMES: dict[Kind, tuple[str, ...]] = {
    "short": ("short", "shortanswer", "yesno", "sentence"),
    "choice": ("choice", "multiplechoice", "mc", "mcq"),
    "math": ("math", "maths", "mathematics"),
}
"""The names that the column `kind` accepts for each kind, in lower case and without separators.

"yesno" and "sentence" also select a wording, which asks for yes or no, or for one brief sentence.
"""
_POSITION_COLUMNS = tuple(choices.FIRST_NUMBER_BY_COLUMN)
"""The columns for the right option's position: `answer_index` from 0, `answer_number` from 1."""
_OPTION_TEXT_COLUMN = "answer_text"
"""The column that gives the right option by its text."""
_OPTION_LETTER = re.compile(r"\(?[A-Ja-j]\)?")
"""A gold that looks like an option's letter from A to J, such as "b" or "(B)"."""

_RowsWithItems = list[tuple[Row, Item]]


def read_questions(questions: QuestionTable) -> list[EligibleRow]:
    """Return each row's id and item in file order, as the rows from which a task is drawn.

    The item is None if the row has no question, or has no gold although the file has golds. The
    prompts use our default wordings. If the user gave a wording, the caller applies it afterwards.

    Raises:
        UspaceError: If a row is malformed, or the file would be graded wrongly.
    """
    ids, rows_with_items = _read_rows(questions)
    item_by_id = {item.id: item for item in _add_default_prompts(questions.table, rows_with_items)}
    if questions.answer_column is None:
        _warn_of_no_golds(questions.table)
    else:
        _check_file_with_golds(questions, questions.answer_column, rows_with_items)
    # The empty `stratum` puts all rows in one group, so they are drawn with equal probability.
    return [EligibleRow(item_id, stratum="", item=item_by_id.get(item_id)) for item_id in ids]


def _read_rows(questions: QuestionTable) -> tuple[list[str], _RowsWithItems]:
    """Return the ids of all rows, and the rows that give an item, each with its item.

    If the file has no ids, the rows are numbered from 1.
    """
    id_column = questions.id_column
    line_by_id: dict[str, int] = {}
    rows_with_items = []
    for number, row in enumerate(questions.table.rows, start=1):
        with _errors_with_line(questions.table, row):
            item_id = as_text(row.values[id_column]) if id_column else str(number)
            if not item_id:
                raise ValueError("the id is blank. Give every row one, or remove the column")
            if item_id in line_by_id:
                earlier_line = line_by_id[item_id]
                raise ValueError(f"the id {item_id!r} is also on line {earlier_line}. Change one")
            line_by_id[item_id] = row.line
            item = _read_item(item_id, row, questions)
        if item:
            rows_with_items.append((row, item))
    return list(line_by_id), rows_with_items


def _add_default_prompts(table: Table, rows_with_items: _RowsWithItems) -> list[Item]:
    """Return copies of the items with prompts. The choice of wording depends on the whole file."""
    chooser = WordingChooser([item for _, item in rows_with_items])
    items = []
    for row, item in rows_with_items:
        with _errors_with_line(table, row):
            # Only the multiple-choice wording mentions a subject, such as "anatomy".
            subject = as_text(row.values.get("subject", "")) if item.options else ""
        items.append(chooser.with_default_prompt(item, _normalised_kind_name(row), subject))
    return items


@contextmanager
def _errors_with_line(table: Table, row: Row) -> Iterator[None]:
    """Turn a `ValueError` about a row into a `UspaceError` that names its file and line."""
    try:
        yield
    except ValueError as error:
        raise UspaceError(f"{table.path}, line {row.line}: {error}.") from error


def _read_item(item_id: str, row: Row, questions: QuestionTable) -> Item | None:
    """Return a row's item, which has no prompt yet.

    The result is None if the row has no question, or has no gold although the file has golds.
    """
    item = _item_without_gold(item_id, row, questions)
    column = questions.answer_column
    golds = _read_golds(row, column, has_passage=bool(item.context)) if column else []
    if not item.question or (column and not golds):
        return None

    options = choices.read_options(row, questions.option_columns)  # As in {"A": "Sun", ...}.
    kind = _read_kind(row, has_options=bool(options))
    if column and len(golds) > 1:
        _check_several_golds_allowed(golds, kind, row.values[column])
    if kind == "choice":
        letter = choices.gold_letter(golds[0], options, column) if column else ""
        return replace(item, kind=kind, gold=letter, options=tuple(options.values()))
    if column in _POSITION_COLUMNS:
        raise ValueError(f"{column} refers to an option, but the row has no options. Add them")
    return _with_gold_and_aliases(replace(item, kind=kind), golds, row, questions.aliases_column)


def _check_several_golds_allowed(golds: list[str], kind: Kind, value: Value) -> None:
    """Raise an error unless `golds`, which were read from `value`, are a gold and its aliases."""
    has_one_right_option = kind == "choice"
    # In maths, the list ["1", "2"] could be two golds, or one gold in two parts. A JSON object such
    # as {"value": ..., "aliases": [...]} leaves no such doubt.
    could_be_parts_of_one_gold = kind == "math" and not is_object(value)
    if has_one_right_option or could_be_parts_of_one_gold:
        raise ValueError(f"the answer {golds} is a list. Write the one right answer as text")


def _with_gold_and_aliases(item: Item, golds: list[str], row: Row, aliases_column: str) -> Item:
    """Return a short or maths item with its gold, which is "" without `golds`, and its aliases."""
    gold = golds[0] if golds else ""
    kind = item.kind
    # A worked solution as in GSM8K ends in "#### 18", and only that final result is the gold.
    final_result = public_golds.marked_result(gold)
    if final_result:
        gold = final_result
        row_states_kind = bool(_normalised_kind_name(row))
        if public_golds.is_number(final_result) and not row_states_kind:
            kind = "math"
    further_aliases = as_list(row.values.get(aliases_column, ""), is_math=kind == "math")
    aliases = tuple(alias for alias in [*golds[1:], *further_aliases] if alias)
    return replace(item, kind=kind, gold=gold, aliases=aliases)


def _item_without_gold(item_id: str, row: Row, questions: QuestionTable) -> Item:
    """Return an item with a row's question, passage, messages and placed columns.

    The item's kind, gold and prompt have dummy values, which are replaced later.
    """
    messages = read_conversation(row)
    if messages:
        message_texts = [message["content"] for message in messages]
        question = message_texts[-1]  # A conversation always ends with a user message.
    else:
        question = as_text(row.values.get("question", ""))
        message_texts = [question]
    passage = _passage_to_show(row, questions, message_texts)
    text_by_placeholder = {  # Such as {"title": "Dracula"}, if the wording has {title}.
        placeholder: _placed_text(row.values[column])
        for placeholder, column in questions.column_by_field.items()
    }
    return Item(
        id=item_id,
        kind="short",
        question=question,
        prompt="",
        gold="",
        context=passage,
        messages=tuple(messages),
        columns=text_by_placeholder,
    )


def _passage_to_show(row: Row, questions: QuestionTable, message_texts: list[str]) -> str:
    """Return the passage to add to a row's question, or "" if there is none to add."""
    if not questions.passage_column:
        return ""
    passage = read_passage(row.values[questions.passage_column])
    if questions.own_wording and "{context}" in questions.own_wording.text:
        return passage  # The user's wording asks for it.
    is_already_in_question = any(passage in text for text in message_texts)
    return "" if is_already_in_question else passage


def _placed_text(value: Value) -> str:
    """Format a placed column's value for the prompt.

    A text stays a text, and a list of texts gets one line for each. Anything else becomes JSON.
    """
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return "\n".join(as_text(entry) for entry in value)
    return json.dumps(value, ensure_ascii=False)


def _read_golds(row: Row, column: str, *, has_passage: bool) -> list[str]:
    """Return a row's golds, with the main gold first. The list is empty if the row has none."""
    golds = _parse_golds(row, column)
    # A data set such as SQuAD 2 can state that a row's passage does not answer its question.
    if has_passage and public_golds.is_unanswerable(row, column):
        return [UNANSWERABLE, *public_golds.UNANSWERABLE_ALIASES]
    return golds


def _parse_golds(row: Row, column: str) -> list[str]:
    """Return the golds that are written in a row's answer column.

    The value may be a single text, a list such as ["Paris", "City of Paris"], or a JSON object such
    as {"value": "Paris", "aliases": ["City of Paris"]}. A list or object may be written as text.
    """
    value = row.values[column]
    if value in ("", [], {}):
        return []
    if (golds := public_golds.nested_golds(value)) is not None:  # The value holds JSON objects.
        return golds
    golds = quoted_list(value)  # None unless the value is a list.
    # The text "[]" means "no golds" in a column of lists, such as `answers`. But `answer` normally
    # holds one gold, so there it is taken literally, as the result of a programming question.
    is_literal_empty_list = golds == [] and column == "answer"
    if golds is None or is_literal_empty_list:
        golds = [as_text(value)]
    return [gold for gold in golds if gold]


def _normalised_kind_name(row: Row) -> str:
    """Return a row's value in the column `kind` as in `_KIND_NAMES`: "Yes/No" gives "yesno"."""
    return re.sub(r"[\s_/-]", "", as_text(row.values.get("kind", "")).lower())


def _read_kind(row: Row, *, has_options: bool) -> Kind:
    """Return the kind in a row's column `kind`, or infer it from whether the row has options."""
    written_name = as_text(row.values.get("kind", ""))
    if not written_name:
        return "choice" if has_options else "short"
    normalised_name = _normalised_kind_name(row)
    kind = next((kind for kind, names in _KIND_NAMES.items() if normalised_name in names), None)
    if kind is None:
        raise ValueError(f"there is no kind {written_name!r}. Write short, choice or math")

    fix = "Change the kind or the options"
    if kind == "choice" and not has_options:
        raise ValueError(f"the kind is {written_name!r}, but the row has no options. {fix}")
    if kind != "choice" and has_options:
        raise ValueError(f"the kind is {written_name!r}, but the row has options. {fix}")
    return kind


def _warn_of_no_golds(table: Table) -> None:
    how_to_label = (
        "To grade them, label them in the report's answers.csv, and pass that file to "
        "`uspace grade FOLDER --labels`."
    )
    logger.warning("%s has no golds, so its answers get no verdict. %s", table.path, how_to_label)


def _check_file_with_golds(
    questions: QuestionTable, answer_column: str, rows_with_items: _RowsWithItems
) -> None:
    """Raise an error if the file would be graded wrongly, and warn about likely mistakes."""
    _refuse_letters_without_options(questions.table, rows_with_items)
    # A column named `answer`, for example, could hold the right option's text or its position.
    is_column_name_ambiguous = answer_column not in (_OPTION_TEXT_COLUMN, *_POSITION_COLUMNS)
    if is_column_name_ambiguous:
        _refuse_possible_positions(questions.table, answer_column, rows_with_items)
    warn_about_rows(questions, rows_with_items)
    questions.warn_about_columns()


def _refuse_letters_without_options(table: Table, rows_with_items: _RowsWithItems) -> None:
    """Raise an error for a row that looks like multiple choice, but has no options.

    Such a row has a letter as its gold. As a short item, it would be graded by searching the
    model's answer for that letter, and not by reading which option was chosen. The user can still
    ask for that by writing "short" in the column `kind`.
    """
    rows_with_letters = []
    for row, item in rows_with_items:
        is_short_by_default = item.kind == "short" and not row.values.get("kind")
        if is_short_by_default and _OPTION_LETTER.fullmatch(item.gold):
            rows_with_letters.append((row, item.gold.strip("()").upper()))
    if not rows_with_letters:
        return

    fix = "Add its `options`, or a column `kind` that says short."
    if len(rows_with_letters) == len(rows_with_items):
        first_row, _ = rows_with_letters[0]
        raise UspaceError(
            f"{table.path}, from line {first_row.line}: every answer is a letter, but there "
            f"are no options. {fix}"
        )
    # If other rows have options A to D, a row with a gold from A to D probably lacks its options.
    max_n_options = max(len(item.options) for _, item in rows_with_items)
    letters_in_use = LETTERS[:max_n_options]
    for row, letter in rows_with_letters:
        if letter in letters_in_use:
            raise UspaceError(
                f"{table.path}, line {row.line}: the answer is the letter {letter}, but unlike "
                f"other rows this one has no options. {fix}"
            )


def _refuse_possible_positions(table: Table, column: str, rows_with_items: _RowsWithItems) -> None:
    """Raise an error if golds that were read as options' texts could be their positions instead.

    Some data sets, such as MMLU, give the right option by its position. With the options 4, 1, 2
    and 3, the gold "3" could then mean the last option, whose text is "3", or the third option,
    whose text is "2".
    """
    choice_rows = [(row, item) for row, item in rows_with_items if item.options]
    # `item.gold` is already a letter, so read each gold again as the file writes it.
    golds_with_options = [(_parse_golds(row, column)[0], item.options) for row, item in choice_rows]
    is_every_gold_an_option_text = all(gold in options for gold, options in golds_with_options)
    if not is_every_gold_an_option_text:
        return  # The file names options in another way too, such as by the letter "B".

    first_ambiguous = choices.first_ambiguous_answer(golds_with_options)
    if first_ambiguous is not None:
        row, _ = choice_rows[first_ambiguous]
        gold, _ = golds_with_options[first_ambiguous]
        raise UspaceError(
            f"{table.path}, line {row.line}: the answer {gold} could be an option's index or "
            f"its text. {choices.AMBIGUITY_ADVICE}."
        )
