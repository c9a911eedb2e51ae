"""Read the options of a user's multiple-choice question, and find the letter of the right option.

`custom.py` calls these functions for each row of the user's file. Here, *answer* means the row's
reference answer. An option's *label* is what the file calls the option, such as "B" or "2". Its
*letter* is what our prompt calls it, which is always A, B, C and so on.

A `ValueError` carries a message for the user, to which the caller adds the file and line.
"""

import re
from collections.abc import Sequence

from lm_eval_uspace.data import values
from lm_eval_uspace.data.tables.table import Row, Table
from lm_eval_uspace.matching.letters import LETTERS

FIRST_NUMBER_BY_COLUMN = {"answer_index": 0, "answer_number": 1}
"""The columns that give the right option by its position, each with the first option's number."""
AMBIGUITY_ADVICE = (
    'If your column "answer" numbers the options from 0, add {"columns": {"answer_index": '
    '"answer"}} to --metadata. Replace answer_index with answer_number if the numbers start at 1, '
    "or with answer_text if the column holds the option's text"
)

# The name of a column that holds one option: "a", "option_a" or "choice a". A `Table` has already
# lower-cased its columns' names.
_OPTION_COLUMN = re.compile(r"(?:(?:option|choice)[ _-]?)?(?P<letter>[a-z])")
# An answer that is a label, with or without the option's text: "B", "(2)", "B. Paris" or "B: Rome".
_LABELLED_ANSWER = re.compile(r"\(?(?P<label>[A-Za-z]|\d+)(?:[.):]\s*(?P<text>.*))?", re.DOTALL)
# An option's position, such as "3". pandas writes "3.0" if the column has any missing value.
_POSITION = re.compile(r"(?P<digits>[0-9]{1,2})(?:\.0)?")


def option_columns(table: Table) -> list[str]:
    """Return the columns that hold one option each, such as A, B, C or option_a, option_b.

    The letters must run from A without a gap, so the columns A, B and D give only A and B. A
    question needs at least two options, so the result is empty if only column A is found.
    """
    column_by_letter = {}
    for column in table.columns:
        match = _OPTION_COLUMN.fullmatch(column)
        if match:
            column_by_letter[match["letter"]] = column

    columns = []
    for letter in LETTERS.lower():
        if letter not in column_by_letter:
            break
        columns.append(column_by_letter[letter])
    return columns if len(columns) > 1 else []


def read_options(row: Row, columns: list[str]) -> dict[str, str]:
    """Return a row's options as {label: text}. If the file has no labels, A, B, C... are used.

    The options come from the column `options` or `choices`. If both are empty, they come from
    `columns`, which hold one option each. The result is empty if the row has no options.
    """
    value = row.values.get("options") or row.values.get("choices", "")
    # The file has labels only if the value is a JSON object, such as {"A": "Sun", "B": "Moon"}.
    option_by_label = values.options_by_label(value) if values.is_object(value) else {}
    options = list(option_by_label.values())
    if not options:  # The value may be a list, such as ["Sun", "Moon"] or Sun | Moon.
        options = values.as_list(value)
    if not options:  # The value is empty, so look for one column per option.
        options = [values.as_text(row.values[column]) for column in columns]

    # Drop blank options at the end, since a row may have fewer options than the other rows.
    while options and not options[-1]:
        options.pop()
    are_usable = 2 <= len(options) <= len(LETTERS) and all(options)
    if options and not are_usable:
        raise ValueError(
            f"the options read as {str(options)[:200]}, but there must be 2 to {len(LETTERS)} and "
            'none blank. Write them as first | second, or as ["first", "second"]'
        )
    # `LETTERS` is A to Z. The `zip` below takes only as many labels as there are options.
    labels = list(option_by_label) if option_by_label else list(LETTERS)
    # `without_letters` removes the "A) ", "B) " and so on that the options may start with.
    return dict(zip(labels, values.without_letters(options), strict=False))


def gold_letter(answer: str, options: dict[str, str], column: str) -> str:
    """Return the letter that our prompt gives to the option named by a row's answer.

    Args:
        answer: The row's answer.
        options: The row's options by label, from `read_options`.
        column: The column that the answer came from. `answer_index` and `answer_number` hold a
            position, and `answer_text` an option's text. Any other column holds an option's
            label, its text, or both, as in "B. Paris".
    """
    if column in FIRST_NUMBER_BY_COLUMN:
        return _letter_at_position(answer, len(options), column)

    # Try both readings of the answer: as an option's text, and as a label.
    fitting_labels = _labels_with_text(answer, options)
    labelled_answer = _LABELLED_ANSWER.fullmatch(answer)
    if column != "answer_text" and labelled_answer:
        label = labelled_answer["label"].upper()
        text_after_label = labelled_answer["text"]
        if label in options and (not text_after_label or text_after_label == options[label]):
            fitting_labels.add(label)

    # For example, with the options {"A": "B", "B": "C"}, the answer "B" is a text and a label.
    # The message advises writing "(B)", which equals no option's text and so can only be a label.
    if len(fitting_labels) > 1:
        raise ValueError(
            f"the answer {answer!r} could mean option {' or '.join(sorted(fitting_labels))}. Write "
            f"the label in brackets, as in ({min(fitting_labels)})"
        )
    letter_by_label = dict(zip(options, LETTERS, strict=False))
    if not fitting_labels:
        if _as_position(answer) is None:
            last_letter = max(letter_by_label.values())
            fix = f"Write a letter from A to {last_letter}, or an option's text"
        else:  # The answer is a number, so the column probably holds positions.
            fix = AMBIGUITY_ADVICE
        raise ValueError(f"the answer {answer!r} is not among the {len(options)} options. {fix}")
    return letter_by_label[fitting_labels.pop()]


def _letter_at_position(answer: str, n_options: int, column: str) -> str:
    """Return the letter of the option at position `answer`. `column` says if 0 or 1 is first."""
    position = _as_position(answer)
    first_number = FIRST_NUMBER_BY_COLUMN[column]
    if position is None or position - first_number not in range(n_options):
        raise ValueError(
            f"{answer!r} is none of the {n_options} options, which {column} counts from "
            f"{first_number}. {AMBIGUITY_ADVICE}"
        )
    return LETTERS[position - first_number]


def _labels_with_text(answer: str, options: dict[str, str]) -> set[str]:
    """Return the labels of the options whose text is `answer`.

    If no option has exactly that text, the texts are compared again, ignoring case.
    """
    exact_labels = {label for label, text in options.items() if text == answer}
    if exact_labels:
        return exact_labels
    return {label for label, text in options.items() if text.lower() == answer.lower()}


def first_ambiguous_answer(rows: Sequence[tuple[str, Sequence[str]]]) -> int | None:
    """Find an answer that was read as an option's text, but may be another option's position.

    With the options 4, 1, 2 and 3, the answer "2" could be a text or a position. The file is
    ambiguous only if all its answers are valid positions, counted either from 0 or from 1.

    Args:
        rows: Each row's answer and options. Every answer is the text of one of its options.

    Returns:
        The index of the first row in which the two readings give different options, or None if the
        file is not ambiguous.
    """
    for first_number in FIRST_NUMBER_BY_COLUMN.values():
        read_as_positions = [_option_at(answer, options, first_number) for answer, options in rows]
        if None in read_as_positions:  # At least one answer is not a valid position.
            continue
        for index, (read_as_text, _) in enumerate(rows):
            if read_as_positions[index] != read_as_text:
                return index
    return None


def _option_at(answer: str, options: Sequence[str], first_number: int) -> str | None:
    """Return the option whose position is `answer`, or None if there is no such option."""
    position = _as_position(answer)
    if position is None or position - first_number not in range(len(options)):
        return None
    return options[position - first_number]


def _as_position(text: str) -> int | None:
    match = _POSITION.fullmatch(text)
    return int(match["digits"]) if match else None
