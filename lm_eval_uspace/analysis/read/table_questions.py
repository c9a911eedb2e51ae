"""Make the question keys of a score table, by which its rows are matched across cells.

A *question key* is a string that is equal for answers to the same question.
"""

import re
from collections.abc import Iterable, Sequence

from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell_info import QuestionForm
from lm_eval_uspace.analysis.read.score_tables import ScoreTable
from lm_eval_uspace.analysis.stats.arrays import Ints
from lm_eval_uspace.data.passages import PASSAGE_COLUMNS

# A hash without a prefix. It stands in place of each question in the items.csv of a report on a run
# folder or an lm-eval log. That file can be read back as a score table.
_BARE_HASH = re.compile("[0-9a-f]{24}")
# A question of at most this many characters, such as "17", may really be an id that is unique only
# within its task. Its key therefore begins with the task's name.
_MAX_ID_LENGTH = 12
# What the key of a blank question holds in place of a text, such as ['q7'].
_BRACKETED_ID = re.compile(r"""\[['"].*['"]\]""")


class QuestionKeys:
    """Makes question keys from a table's columns `question` and `options`, and its passages.

    A table that was exported with our API function `load_answers` has ready-made keys in the
    column `question_key`. These are used instead if every row of a cell has one.

    Args:
        table: The score table.
        ids: Each row's item id.
        cell_rows: The row numbers of each cell.
    """

    def __init__(self, table: ScoreTable, ids: NDArray, cell_rows: Iterable[Ints]) -> None:
        self._ids = ids
        self._questions = _questions_with_passages(table, cell_rows)
        self._options = table.texts("options")
        self._given_keys = table.texts(columns.QUESTION_KEY)

    def keys(self, task: str, rows: Sequence[int]) -> list[str]:
        """Return a key for each row of one cell, or [] if its questions are not known."""
        if all(self._given_keys[row] for row in rows):
            return [self._given_keys[row] for row in rows]
        if not any(self._questions[row] for row in rows):
            return []
        keys = []
        for row in rows:
            text = " ".join(f"{self._questions[row]} {self._options[row]}".split())
            if not text:
                # Blank questions must not match each other, so use the id, as in "quiz ['q7']".
                keys.append(f"{task} [{self._ids[row]!r}]")
            elif len(text) <= _MAX_ID_LENGTH:
                keys.append(f"{task} {text}")
            else:
                keys.append(text)
        # A cell's questions count as known only if at least two of its keys differ. A text that
        # stands in every row may be a placeholder, and not a real question.
        return keys if len(set(keys)) > 1 else []


def has_task_prefix(key: str, task: str) -> bool:
    """Return whether `QuestionKeys` has put the task's name at the start of this key.

    A long question can start with that name by chance, as "translate this into French" does in a
    task named "translate".
    """
    if not key.startswith(f"{task} "):
        return False
    rest = key.removeprefix(f"{task} ")
    return len(rest) <= _MAX_ID_LENGTH or bool(_BRACKETED_ID.fullmatch(rest))


def _questions_with_passages(table: ScoreTable, cell_rows: Iterable[Ints]) -> list[str]:
    """Return each row's question, followed by its passage if the question alone is ambiguous.

    A question such as "What is the main idea?" is ambiguous if one cell asks it about several
    passages. No passage is added to any other question, so that its rows still match across
    models that retrieved different passages for it.
    """
    questions = table.texts(columns.QUESTION)
    # A column with a name such as `context` holds passages if its values are texts, in which case
    # `numbers_unless_text` returns None. If they are numbers, the column is a score.
    passage_columns = [
        table.texts(name)
        for name in table.columns
        if name.lower() in PASSAGE_COLUMNS and table.numbers_unless_text(name) is None
    ]
    if not passage_columns:
        return questions
    passages = [" ".join(texts) for texts in zip(*passage_columns, strict=True)]
    ambiguous: set[str] = set()
    for rows in cell_rows:
        first_passage: dict[str, str] = {}
        for row in rows:
            first_passage.setdefault(questions[row], passages[row])
            if passages[row] != first_passage[questions[row]]:
                ambiguous.add(questions[row])
    ambiguous.discard("")  # A blank question stays blank, so that its key is made from its id.
    return [
        f"{question} {passage}" if question in ambiguous else question
        for question, passage in zip(questions, passages, strict=True)
    ]


def question_form(keys: Sequence[str]) -> QuestionForm:
    """Return the form of a cell's keys, which decides how its rows are matched across cells.

    Rows are matched by key under the forms "text" and "identity", and by id under "prompt".
    """
    if not keys:
        return "prompt"  # Only the ids are left to match by.
    first_key = keys[0]  # All keys of a cell are assumed to have one form.
    if _BARE_HASH.fullmatch(first_key):
        # The table does not say what was hashed. It may be the whole prompt, in which case one
        # question has a different key under each wording.
        return "prompt"
    if first_key.startswith(columns.IDENTITY_PREFIX):
        # `load_answers` writes "identity:HASH" for a hash of the question without its wording.
        return "identity"
    return "text"
