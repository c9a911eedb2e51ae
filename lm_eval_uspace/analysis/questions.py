"""Decide which rows are answers to the same item, and which items ask the same question.

An id does not identify a question: two files can number the same questions differently, and one
file can hold a question twice. So an `ItemMatcher` gives each row a *matched id* when the
`AnswerTable` is built. Majority votes, paired comparisons and resamples align the rows of different
cells by the matched id, and never by the plain id.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.utils.formatting import remove_tag


class QuestionName(NamedTuple):
    """Identifies a question by the task and the matched id of an item that asks it.

    If several items ask the question, the one whose (task, matched id) sorts first gives the name.
    The cross-validation of a fitted score assigns its folds by this name, so that all answers to a
    question are in the same fold.
    """

    task: str
    matched_id: str


class ItemMatcher:
    """Gives the rows of one task's cells their matched ids, one cell after another.

    The first cell's rows keep their ids. A row of a later cell gets the matched id of a known item
    that asks the same question. A row with a new question keeps its id, with `'` appended if
    another item already has that id.
    """

    def __init__(self) -> None:
        self._question_of: dict[str, str] = {}
        """The question of each known item, by its matched id."""
        self._items_asking: dict[str, list[str]] = defaultdict(list)
        """The matched ids of the known items, by their exact question. A new question gives []."""

    def match(self, ids: Sequence[str], questions: Sequence[str]) -> list[str]:
        """Return the matched id of each row of one cell. No two rows get the same id."""
        # A row keeps its id if the known item with that id asks the same question. Match such rows
        # first, or the loop below could give their ids to other rows with the same question.
        matched = {
            row: item_id
            for row, item_id in enumerate(ids)
            if self._asks_same_question(item_id, questions[row])
        }
        taken = set(matched.values())
        for row, question in enumerate(questions):
            if row not in matched:
                # Use the first known item that has exactly this question and is not taken by
                # another row of this cell. If there is none, add a new item.
                free_ids = (each for each in self._items_asking[question] if each not in taken)
                matched[row] = next(free_ids, None) or self._add_item(ids[row], question)
                taken.add(matched[row])
        return [matched[row] for row in range(len(ids))]

    def _asks_same_question(self, item_id: str, question: str) -> bool:
        """Return whether the known item with this id asks this question.

        Since the ids agree, we tolerate differences in case, spaces and punctuation. The exception
        is when another known item has exactly this question, which makes that item a better match.
        """
        known = self._question_of.get(item_id)
        if known is None:
            return False
        if known == question:
            return True
        if self._items_asking[question]:
            return False
        return _letters(known) == _letters(question)

    def _add_item(self, item_id: str, question: str) -> str:
        """Record a new item, and return its matched id: "7", or "7'" if "7" is taken, and so on."""
        matched_id = item_id
        while matched_id in self._question_of:
            matched_id += "'"
        self._question_of[matched_id] = question
        self._items_asking[question].append(matched_id)
        return matched_id


def question_names(cells: Iterable[ScoredCell]) -> dict[ScoredCell, list[QuestionName]]:
    """Return a `QuestionName` for each row of each cell. Equal questions get equal names."""
    # First, name each row after its own item.
    names = {}
    for cell in cells:
        # "quiz [1a2b3c4d]" becomes "quiz", so that two versions of a task share their names.
        task = remove_tag(cell.task)
        names[cell] = [QuestionName(task, matched_id) for matched_id in cell.matched_ids]

    # Then give all rows that ask the same question the smallest of their names. `cell.questions`
    # has each row's question as a text or a hash, or is None if the input omits the questions.
    questions_by_cell = {cell: cell.questions for cell in names if cell.questions}
    smallest_name: dict[str, QuestionName] = {}
    for cell, questions in questions_by_cell.items():
        for name, question in zip(names[cell], questions, strict=True):
            if question not in smallest_name or name < smallest_name[question]:
                smallest_name[question] = name
    for cell, questions in questions_by_cell.items():
        names[cell] = [smallest_name[question] for question in questions]
    return names


def repeat_sentences(cells: Sequence[ScoredCell]) -> list[str]:
    """Return a list with one sentence if some items ask the same question, or an empty list.

    Two items ask the same question if their recorded questions are equal. Without recorded
    questions, they do so only if they have the same matched id in two versions of a task, such as
    `quiz` and `quiz [1a2b3c4d]`.
    """
    is_one_task = len({cell.task for cell in cells}) == 1
    if is_one_task and not any(cell.questions for cell in cells):
        return []  # Neither kind of repeat is possible.
    items: set[tuple[str, str]] = set()
    questions = set()
    for cell, names in question_names(cells).items():
        items.update((cell.task, matched_id) for matched_id in cell.matched_ids)
        questions.update(names)
    if len(questions) >= len(items):
        return []
    return [
        f"{len(items) - len(questions):,} of {len(items):,} items repeat another's question. "
        f"Folds, splits and resamples go by the {len(questions):,} distinct questions."
    ]


def _letters(question: str) -> str:
    """Return a question's letters, digits and underscores, in lower case."""
    return re.sub(r"\W", "", question.lower())


def question_keys_of(cell: ScoredCell) -> list[str]:
    """Return a key for each answer, which is equal for all answers to the same question.

    A key of the question's content is preferred to the matched id, since it also recognises a
    question that is repeated under another id. `cell.questions` has such keys, or is None.
    """
    return cell.questions or cell.matched_ids
