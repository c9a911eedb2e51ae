"""Build the `AnswerTable` from the cells that the readers return.

This is where cells that were read twice are merged, rows are matched across cells, and each answer
gets its class.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import CellInfo
from lm_eval_uspace.analysis.counting import alpha_per_cell, classify
from lm_eval_uspace.analysis.label_bias import LabelOrigins
from lm_eval_uspace.analysis.questions import ItemMatcher
from lm_eval_uspace.analysis.read.predictions import with_agreement
from lm_eval_uspace.analysis.read.raw_cell import PREDICTION_KEY, RawCell
from lm_eval_uspace.analysis.score_names import DISAGREEMENT
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.store.trace import MISSING
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import remove_tag
from lm_eval_uspace.utils.grouping import group_by


def build_table(raw_cells: Sequence[RawCell], notes: list[str] | None = None) -> AnswerTable:
    """Build the table from at least one cell.

    Args:
        raw_cells: In any order. Cells with the same model, task and seed become one.
        notes: Gets a sentence on each thing that the user should know of what was done.
    """
    notes = [] if notes is None else notes
    cells = _merge_duplicates(raw_cells, notes)
    # Seed 2 comes before seed 10.
    cells.sort(key=lambda c: (c.info.model, c.info.task, len(c.info.seed), c.info.seed))
    matchers: dict[tuple[str, str], ItemMatcher] = defaultdict(ItemMatcher)
    # Each partly labelled cell is tested for biased labels, at this significance level.
    alpha = alpha_per_cell(cell.rows for cell in cells)
    frames = []
    infos = []
    for number, cell in enumerate(cells):
        # Versions of one task, such as `task [1a2b3c4d]`, share a matcher. But question keys of
        # different forms, such as hashes and texts, cannot be compared.
        matcher = matchers[remove_tag(cell.info.task), cell.info.question_form]
        rows = _with_matched_ids(cell, matcher)
        origins = cell.run_facts.label_origins if cell.run_facts else None
        info, rows = classify_cell(cell.info, rows, origins, alpha)
        frames.append(rows.assign(**{columns.CELL: number}))
        infos.append(info)
    runs = {cell.info.key: cell.run_facts for cell in cells if cell.run_facts}
    # This spells equal predictions alike and adds the score `disagreement`. It is the last step
    # that needs the column `PREDICTION_KEY`.
    table = with_agreement(AnswerTable(pd.concat(frames, ignore_index=True), infos, runs), notes)
    return replace(table, rows=table.rows.drop(columns=PREDICTION_KEY))


def classify_cell(
    info: CellInfo, rows: pd.DataFrame, origins: LabelOrigins | None, alpha: float
) -> tuple[CellInfo, pd.DataFrame]:
    """Return a cell's info with its shortfall, and its rows with each answer's class."""
    # `classify` uses the scores to test the labels for bias. Scores that a report computes itself
    # are left out, or reading its items.csv again could give other classes than the run did.
    # A `disagreement` that the report computed is marked as `costly_scores`.
    derived = info.fitted | (info.costly_scores & {DISAGREEMENT})
    tested_scores = [name for name in info.scores if name not in derived]
    rows, shortfall = classify(rows, tested_scores, origins, alpha)
    return replace(info, shortfall=shortfall), rows


def _with_matched_ids(cell: RawCell, matcher: ItemMatcher) -> pd.DataFrame:
    """Return the cell's rows, with the matched ids that other cells have for the same questions.

    Question keys of the form "prompt" can depend on a run's wording, so they cannot be compared
    across cells. Such rows stay matched by their ids.
    """
    has_question = (cell.rows[columns.QUESTION] != "").to_numpy()
    if cell.info.question_form == "prompt" or not has_question.any():
        return cell.rows
    asked = cell.rows[has_question]
    matched_ids = cell.rows[columns.MATCHED_ID].to_numpy(copy=True)
    matched_ids[has_question] = matcher.match(
        asked[columns.MATCHED_ID].tolist(), asked[columns.QUESTION].tolist()
    )
    return cell.rows.assign(**{columns.MATCHED_ID: columns.text_column(matched_ids)})


def _merge_duplicates(cells: Sequence[RawCell], notes: list[str]) -> list[RawCell]:
    """Return one cell for each model, task and seed, so that no answer counts twice."""
    merged_cells = []
    for merged, *others in group_by(cells, lambda cell: cell.info.key).values():
        name, source = merged.info.name, merged.info.source
        for other in others:
            if _is_copy(merged, other):
                notes.append(f"{other.info.source} repeats {name} from {source}: it counts once.")
            else:
                notes.append(f"{name} is merged from {source} and {other.info.source}.")
                merged = _join_parts(merged, other)
        merged_cells.append(merged)
    return merged_cells


def _is_copy(first: RawCell, second: RawCell) -> bool:
    """Return whether two cells hold the same answers. Rows without ids are compared in order."""
    if set(first.info.scores) != set(second.info.scores):
        return False
    compared = _compared_columns(first)
    if first.info.has_ids or second.info.has_ids:
        compared.append(columns.ID)
    first_rows, second_rows = (_present(cell)[compared] for cell in (first, second))
    return first_rows.equals(second_rows)


def _join_parts(first: RawCell, second: RawCell) -> RawCell:
    """Join two score tables that each hold some of one cell's answers.

    Both must have ids, a column `model` and the same scores. Otherwise nothing shows that they
    belong together. An answer that one part lists as missing is taken from the other.

    Raises:
        UspaceError: If they do not meet these conditions, or disagree on an answer.
    """
    parts = (first, second)
    are_tables = all(c.info.has_ids and c.info.is_named and not c.run_facts for c in parts)
    if are_tables and set(first.info.scores) == set(second.info.scores):
        present = pd.concat([_present(first), _present(second)])
        present = present.drop_duplicates([columns.ID, *_compared_columns(first)])
        # An id that is still there twice is an answer on which the parts disagree.
        if present[columns.ID].is_unique:
            both = pd.concat([first.rows, second.rows])
            missing = both[~both[columns.ID].isin(present[columns.ID])].drop_duplicates(columns.ID)
            rows = pd.concat([part.sort_values(columns.ID) for part in (present, missing)])
            return replace(first, rows=_with_a_key_in_every_row(rows.reset_index(drop=True)))
    raise UspaceError(
        f"{first.info.source} and {second.info.source} both hold {first.info.name}, with different "
        "contents. Pass only one, or tell tables apart by a model, task or seed column."
    )


def _with_a_key_in_every_row(rows: pd.DataFrame) -> pd.DataFrame:
    """If only some of the joined rows have a question key, give the others their id as the key."""
    questions = rows[columns.QUESTION]
    if (questions == "").all():
        return rows
    needs_key = (questions == "") & (rows[columns.STATUS] != MISSING)
    keys = np.where(needs_key, rows[columns.ID], questions)
    return rows.assign(**{columns.QUESTION: columns.text_column(keys)})


def _compared_columns(cell: RawCell) -> list[str]:
    return [columns.STATUS, columns.WRONG, *map(columns.score_column, cell.info.scores)]


def _present(cell: RawCell) -> pd.DataFrame:
    """Return a cell's rows without those of missing answers."""
    return cell.rows[cell.rows[columns.STATUS] != MISSING]
