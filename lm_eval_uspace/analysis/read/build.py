"""Build the `AnswerTable` from the cells that the readers return.

This is where cells that were read twice are merged, rows are matched across cells, and each answer
gets its class.

Rows are matched by their *question key*, a string in the column `QUESTION` that is equal for rows
that ask the same question, and empty if unknown. A cell's `question_form` says what its keys are:
a hash of the question ("identity"), the question's text ("text"), or a hash of the prompt
("prompt").
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell_info import CellInfo
from lm_eval_uspace.analysis.counting import alpha_per_cell, classify
from lm_eval_uspace.analysis.label_bias import LabelOrigins
from lm_eval_uspace.analysis.questions import ItemMatcher
from lm_eval_uspace.analysis.read.predictions import with_agreement
from lm_eval_uspace.analysis.read.raw_cell import NORMALISED_PREDICTION, RawCell
from lm_eval_uspace.analysis.score_names import DISAGREEMENT
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.store.trace import MISSING
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import remove_tag
from lm_eval_uspace.utils.grouping import group_by


def build_table(raw_cells: Sequence[RawCell], notes: list[str] | None = None) -> AnswerTable:
    """Build the table from at least one cell.

    Args:
        raw_cells: The cells, in any order. Cells with the same model, task and seed are merged.
        notes: A list to which messages for the user are appended, such as which cells were merged.
    """
    notes = [] if notes is None else notes
    cells = _merge_duplicates(raw_cells, notes)
    # Seeds are strings, so sorting by their length first puts "2" before "10".
    cells.sort(key=lambda c: (c.info.model, c.info.task, len(c.info.seed), c.info.seed))
    matchers: dict[tuple[str, str], ItemMatcher] = defaultdict(ItemMatcher)
    # If only some of a cell's answers have labels, `classify_cell` tests whether those answers are
    # a random sample. `alpha` is the significance level of that test.
    alpha = alpha_per_cell(cell.rows for cell in cells)
    frames = []
    infos = []
    for number, cell in enumerate(cells):
        # Versions of one task, such as `task` and `task [1a2b3c4d]`, share a matcher. Each form of
        # question key needs a separate matcher, because a hash cannot be compared with a text.
        matcher = matchers[remove_tag(cell.info.task), cell.info.question_form]
        rows = _with_matched_ids(cell, matcher)
        # Only a cell from a run folder has `run_facts`.
        origins = cell.run_facts.label_origins if cell.run_facts else None
        info, rows = classify_cell(cell.info, rows, origins, alpha)
        frames.append(rows.assign(**{columns.CELL: number}))
        infos.append(info)
    runs = {cell.info.key: cell.run_facts for cell in cells if cell.run_facts}
    # `with_agreement` adds the score `disagreement`, which compares an item's predictions across
    # seeds. It is the last step that needs the normalised predictions, such as "1000" for "$1,000".
    table = with_agreement(AnswerTable(pd.concat(frames, ignore_index=True), infos, runs), notes)
    return replace(table, rows=table.rows.drop(columns=NORMALISED_PREDICTION))


def classify_cell(
    info: CellInfo, rows: pd.DataFrame, origins: LabelOrigins | None, alpha: float
) -> tuple[CellInfo, pd.DataFrame]:
    """Classify a cell's answers, and test whether its labelled answers are a random sample.

    Args:
        origins: Where the cell's labels came from. None if the cell is not from a run folder.
        alpha: The significance level of the test.

    Returns:
        The info and the rows. The info's `shortfall` now counts the lacking answers, and the rows
        have a new column with each answer's class.
    """
    # The test compares the scores of labelled and unlabelled answers. The input may be an earlier
    # report's export, items.csv, which has more scores than the run folder did. The test skips the
    # scores that the report added, so that both inputs give the same classes.
    tested_scores = [name for name in info.scores if not _is_added_by_report(name, info)]
    rows, shortfall = classify(rows, tested_scores, origins, alpha)
    return replace(info, shortfall=shortfall), rows


def _is_added_by_report(score: str, info: CellInfo) -> bool:
    """Return whether a cell's score is one that a report adds: a fitted score or `disagreement`."""
    if score in info.fitted:
        return True
    # Our `disagreement` compares the answers of several seeds, so it is marked as needing extra
    # samples. A user's own column of that name is not.
    needs_extra_samples = score in info.costly_scores
    return score == DISAGREEMENT and needs_extra_samples


def _with_matched_ids(cell: RawCell, matcher: ItemMatcher) -> pd.DataFrame:
    """Return the cell's rows, with the matched ids that other cells have for the same questions.

    The readers fill the column `MATCHED_ID` with provisional values, usually the rows' own ids. A
    row keeps its value if it has no question key, or if the keys have the form "prompt". A hash of
    the prompt can depend on a run's wording, so it cannot be compared across cells.
    """
    has_question = (cell.rows[columns.QUESTION] != "").to_numpy()
    if cell.info.question_form == "prompt" or not has_question.any():
        return cell.rows
    keyed_rows = cell.rows[has_question]
    matched_ids = cell.rows[columns.MATCHED_ID].to_numpy(copy=True)
    matched_ids[has_question] = matcher.match(
        keyed_rows[columns.MATCHED_ID].tolist(), keyed_rows[columns.QUESTION].tolist()
    )
    return cell.rows.assign(**{columns.MATCHED_ID: columns.text_column(matched_ids)})


def _merge_duplicates(cells: Sequence[RawCell], notes: list[str]) -> list[RawCell]:
    """Return one cell for each model, task and seed, so that no answer counts twice."""
    merged_cells = []
    for first, *others in group_by(cells, lambda cell: cell.info.key).values():
        name, source = first.info.name, first.info.source
        merged = first
        for other in others:
            if _is_copy(merged, other):
                notes.append(f"{other.info.source} repeats {name} from {source}: it counts once.")
            else:
                notes.append(f"{name} is merged from {source} and {other.info.source}.")
                merged = _join_parts(merged, other)
        merged_cells.append(merged)
    return merged_cells


def _is_copy(first: RawCell, second: RawCell) -> bool:
    """Return whether two cells hold the same answers in the same order, apart from missing ones."""
    if set(first.info.scores) != set(second.info.scores):
        return False
    compared = _compared_columns(first)
    # Ids are not compared if neither cell has any, since the column then holds only row numbers.
    if first.info.has_ids or second.info.has_ids:
        compared.append(columns.ID)
    return _present(first)[compared].equals(_present(second)[compared])


def _join_parts(first: RawCell, second: RawCell) -> RawCell:
    """Join two score tables that each hold some of one cell's answers.

    Both must have ids, a column `model` and the same scores. Otherwise nothing shows that they
    belong together. An answer that one part lists as missing is taken from the other.

    Raises:
        UspaceError: If they do not meet these conditions, or disagree on an answer.
    """
    parts = (first, second)
    are_tables = not any(part.run_facts for part in parts)  # Only run folders have `run_facts`.
    # `is_named` is True for a table that has a column `model`.
    have_ids_and_model = all(part.info.has_ids and part.info.is_named for part in parts)
    if are_tables and have_ids_and_model and set(first.info.scores) == set(second.info.scores):
        present = pd.concat([_present(first), _present(second)])
        present = present.drop_duplicates([columns.ID, *_compared_columns(first)])
        # An id that is still there twice is an answer on which the parts disagree.
        if present[columns.ID].is_unique:
            both = pd.concat([first.rows, second.rows])
            has_answer = both[columns.ID].isin(present[columns.ID])
            missing = both[~has_answer].drop_duplicates(columns.ID)
            # As in every `RawCell`, the rows are sorted by id, with the missing answers last.
            rows = pd.concat([part.sort_values(columns.ID) for part in (present, missing)])
            return replace(first, rows=_with_a_key_in_every_row(rows.reset_index(drop=True)))
    raise UspaceError(
        f"{first.info.source} and {second.info.source} both hold {first.info.name}, with different "
        "contents. Pass only one. If they are score tables, you can instead give them different "
        "values in a model, task or seed column."
    )


def _with_a_key_in_every_row(rows: pd.DataFrame) -> pd.DataFrame:
    """If only some of the joined rows have a question key, give the others their id as the key.

    The bootstrap groups rows by their key, so it would take all rows with an empty key for answers
    to one question. A row with the status `MISSING` holds no answer, and gets no key.
    """
    questions = rows[columns.QUESTION]
    if (questions == "").all():
        return rows
    needs_key = (questions == "") & (rows[columns.STATUS] != MISSING)
    keys = np.where(needs_key, rows[columns.ID], questions)
    return rows.assign(**{columns.QUESTION: columns.text_column(keys)})


def _compared_columns(cell: RawCell) -> list[str]:
    """Return the columns in which two rows must be equal to count as the same answer."""
    return [columns.STATUS, columns.WRONG, *map(columns.score_column, cell.info.scores)]


def _present(cell: RawCell) -> pd.DataFrame:
    """Return a cell's rows, except for missing answers, whose requests never completed."""
    return cell.rows[cell.rows[columns.STATUS] != MISSING]
