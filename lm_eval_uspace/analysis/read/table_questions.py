"""Make the question keys of a score table, by which its rows are matched across cells.

A *question key* is a string that is equal for answers to the same question.
"""

import re
from collections.abc import Iterable, Sequence

from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import QuestionForm
from lm_eval_uspace.analysis.read.score_tables import ScoreTable
from lm_eval_uspace.analysis.stats.arrays import Ints
from lm_eval_uspace.data.passages import PASSAGE_COLUMNS

# A question key that a report wrote for a run or a log: a hash of 24 hexadecimal digits.
_HASHED_QUESTION = re.compile("[0-9a-f]{24}")
# A question this short, such as "17", is taken for a name that is unique only within its task. Its
# key therefore begins with the task's name.
_LONGEST_QUESTION_LABEL = 12


class QuestionKeys:
    """Makes question keys from a table's columns `question` and `options`, and its passages."""

    def __init__(self, table: ScoreTable, ids: NDArray, cell_rows: Iterable[Ints]) -> None:
        self._ids = ids
        self._questions = _questions_with_passages(table, cell_rows)
        self._options = table.texts("options")
        self._given_keys = table.texts(columns.QUESTION_KEY)

    def keys(self, task: str, rows: Sequence[int]) -> list[str]:
        """Return a key for each row of one cell, or nothing if its questions are not known."""
        if all(self._given_keys[row] for row in rows):
            return [self._given_keys[row] for row in rows]
        if not any(self._questions[row] for row in rows):
            return []
        keys = []
        for row in rows:
            text = " ".join(f"{self._questions[row]} {self._options[row]}".split())
            if not text:  # A blank equals no other question, so it gets the key `task ['id']`.
                keys.append(f"{task} {[self._ids[row]]}")
            else:
                keys.append(text if len(text) > _LONGEST_QUESTION_LABEL else f"{task} {text}")
        # One value on every row is a placeholder, and names no question.
        return keys if len(set(keys)) > 1 else []


def _questions_with_passages(table: ScoreTable, cell_rows: Iterable[Ints]) -> list[str]:
    """Return each row's question, followed by its passage if the question alone is ambiguous.

    A question such as "What is the main idea?" is ambiguous if one cell asks it about several
    passages. Any other stays as it is, so that it pairs models that retrieved different passages.
    """
    questions = table.texts(columns.QUESTION)
    # A column such as `context` holds passages, unless it holds numbers and so is a score.
    passage_columns = [
        table.texts(name)
        for name in table.columns
        if name.lower() in PASSAGE_COLUMNS and table.numbers_unless_text(name) is None
    ]
    if not passage_columns:
        return questions
    passages = [" ".join(texts) for texts in zip(*passage_columns, strict=True)]
    ambiguous = set()
    for rows in cell_rows:
        first_passage: dict[str, str] = {}
        for row in rows:
            if first_passage.setdefault(questions[row], passages[row]) != passages[row]:
                ambiguous.add(questions[row])
    return [
        f"{question} {passage}" if question and question in ambiguous else question
        for question, passage in zip(questions, passages, strict=True)
    ]


def question_form(keys: Sequence[str]) -> QuestionForm:
    """Return what a cell's keys are made of, which decides if they match rows across cells.

    Texts do, and so do the hashes that `load_answers` has marked as identities. Under "prompt",
    rows are matched by their ids. That includes the hashes in a report's items.csv, since those can
    depend on the wording of their run.
    """
    # A cell's keys are assumed to be of one form, so only the first is looked at.
    if not keys or _HASHED_QUESTION.fullmatch(keys[0]):
        return "prompt"
    return "identity" if keys[0].startswith(columns.IDENTITY_PREFIX) else "text"
