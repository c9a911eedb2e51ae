"""Decide which rows are answers to the same item, and which items ask the same question.

An id is only a name: two files can number the same questions differently, and one file can hold a
question twice. So an `ItemMatcher` gives each row a *matched id* when the `AnswerTable` is built.
Votes, paired comparisons and resamples line up cells by that, and never by the plain id.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.utils.formatting import remove_tag


class QuestionName(NamedTuple):
    """Names a question by the first item, in sorted order, that asks it.

    The folds of a fit are assigned by this name, so that all answers to a question stay together.
    """

    task: str
    matched_id: str


class ItemMatcher:
    """Gives the rows of one task's cells their matched ids, one cell after another.

    The first cell's items keep their ids. A later row takes the name of a known item that asks the
    same question. A row with a new question keeps its id, unless that names another item already.
    """

    def __init__(self) -> None:
        self._question_of: dict[str, str] = {}
        """The question of each known item, by its matched id."""
        self._items_asking: dict[str, list[str]] = defaultdict(list)
        """The matched ids of the known items, by their question."""

    def match(self, ids: Sequence[str], questions: Sequence[str]) -> list[str]:
        """Return the matched id of each row of one cell. No two rows get the same."""
        # A row keeps its id if the known item with that id asks the same question. Such rows are
        # matched first, so that the loop below cannot give their ids to other rows that ask it too.
        matched = {
            row: item_id
            for row, item_id in enumerate(ids)
            if self._is_named_by(item_id, questions[row])
        }
        taken = set(matched.values())
        for row, question in enumerate(questions):
            if row not in matched:
                free_items = (name for name in self._items_asking[question] if name not in taken)
                matched[row] = next(free_items, None) or self._add_item(ids[row], question)
                taken.add(matched[row])
        return [matched[row] for row in range(len(ids))]

    def _is_named_by(self, item_id: str, question: str) -> bool:
        """Return whether the known item with this id asks this question.

        The texts may differ in case and punctuation, as after retyping. That is allowed only if no
        other known item asks exactly this question.
        """
        known = self._question_of.get(item_id)
        if known is None:
            return False
        if known == question:
            return True
        return not self._items_asking[question] and _letters(known) == _letters(question)

    def _add_item(self, item_id: str, question: str) -> str:
        """Record a new item, and return its matched id: its id, with `'` added until it is free."""
        name = item_id
        while name in self._question_of:
            name += "'"
        self._question_of[name] = question
        self._items_asking[question].append(name)
        return name


def question_names(cells: Iterable[ScoredCell]) -> dict[ScoredCell, list[QuestionName]]:
    """Return each row's question, named by the first item among these cells that asks it."""
    item_names = {}
    first_asking: dict[str, QuestionName] = {}
    for cell in cells:
        # Versions of one task, such as `task [1a2b3c4d]`, count as that one task here.
        task = remove_tag(cell.task)
        item_names[cell] = [QuestionName(task, matched_id) for matched_id in cell.matched_ids]
        # `cell.questions` has a key for each row, equal for equal questions. It is None where the
        # questions are unknown, and each item then counts as a question of its own.
        for name, question in zip(item_names[cell], cell.questions or (), strict=False):
            if question not in first_asking or name < first_asking[question]:
                first_asking[question] = name
    return {
        cell: [first_asking[question] for question in cell.questions] if cell.questions else names
        for cell, names in item_names.items()
    }


def repeat_sentences(cells: Sequence[ScoredCell]) -> list[str]:
    """Return one sentence if some items ask the same question, and else none."""
    # A shortcut: without known questions, no item of a single task can repeat another. With two
    # versions of a task, such as `quiz` and `quiz [1a2b3c4d]`, items with the same id still do.
    is_one_task = len({cell.task for cell in cells}) == 1
    if is_one_task and not any(cell.questions for cell in cells):
        return []
    # An item is named by its task with the tag, and a question by the task without it. So an item
    # that is in two versions of a task counts as two items and one question.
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
    """Return a question's letters and digits, in lower case."""
    return re.sub(r"\W", "", question.lower())
