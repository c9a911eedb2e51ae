"""Read a score table: a row for each answer, with its verdict, its `length` and any scores.

The table is read column by column, and then split into cells by its `model`, `task` and `seed`
(`table_row_keys.py`). A row's *position* is its index in the whole table, counted from 0.

Besides a user's own table, we can read back our two *exports*: a report's items.csv, and the
DataFrame that `load_answers` returns.

Two methods of `ScoreTable` are used throughout. `texts(column)` gives a string for each row, and
all are "" if the column is absent. `refuse(is_faulty, complaint)` raises an error if any row is
faulty, and otherwise does nothing.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell_info import CellInfo, CellKey
from lm_eval_uspace.analysis.counting import UNGRADED_REASONS
from lm_eval_uspace.analysis.read.golds import is_graded_by_gold
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.read.score_tables import ScoreTable, is_among
from lm_eval_uspace.analysis.read.suspect_columns import (
    pooling_notes,
    truncation_notes,
    why_not_a_score,
)
from lm_eval_uspace.analysis.read.table_questions import QuestionKeys, question_form
from lm_eval_uspace.analysis.read.table_row_keys import (
    check_ids_are_distinct,
    group_positions_by_cell,
    read_ids,
)
from lm_eval_uspace.analysis.read.table_verdicts import read_verdicts
from lm_eval_uspace.analysis.score_names import DISAGREEMENT, FITTED_SCORES
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.scores.choices import CHOICE_SCORES
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.store.trace import MISSING
from lm_eval_uspace.utils.formatting import join_with_and, remove_tag

# The names under which pandas saves its index: `Unnamed: 0`, `index` or `__index_level_0__`.
_INDEX_COLUMN_NAME = re.compile(r"unnamed: \d+|index|__index_level_\d+__", re.IGNORECASE)


class _TableFacts(TypedDict):
    """The fields of `CellInfo` that are the same for every cell of a table."""

    source: Path
    is_graded_by_gold: bool
    has_ids: bool
    has_statuses: bool
    is_named: bool
    """Whether the table names its models, in a column `model`."""


@dataclass(frozen=True)
class _ParsedTable:
    """A score table before it is split into cells. Each array has a value for each row."""

    table: ScoreTable
    ids: NDArray
    statuses: NDArray
    wrong: Bools
    scores: dict[str, Floats]
    extra_columns: dict[str, NDArray]
    """Further columns of the answer table, such as the predictions."""
    key_maker: QuestionKeys
    """Makes *question keys*: texts or hashes that are equal for all answers to one question."""
    length_units: list[str]
    """Each row's unit of length, such as "tokens", or "" if it is not known."""
    facts: _TableFacts


def read_score_table(
    table: ScoreTable,
    input_number: int,
    named: Collection[str],
    notes: list[str],
    *,
    only_named: bool = False,
) -> list[RawCell]:
    """Return a score table's cells.

    Args:
        table: The file or DataFrame.
        input_number: Which of the inputs this table is. If the table has no ids, this number is
            used to generate them, as in "table2-row00000001".
        named: The columns that the user named in options such as `--column`, in lower case. They
            are read even if their values look like verdicts or row numbers.
        notes: Messages for the user are appended to this list, such as on ignored columns.
        only_named: Whether to read no scores but `length` and the `named` columns, and also to
            accept rows without a verdict. `uspace apply` needs both for its ungraded answers.
    """
    verdicts = read_verdicts(table, named, notes, needs_verdicts=not only_named)
    has_verdict = verdicts.status == columns.SCORED
    possible_scores = table.columns
    if only_named:
        possible_scores = [column for column in table.columns if column.lower() in named]
    scores = _read_length_and_scores(table, possible_scores, has_verdict, notes)
    ids = np.array(read_ids(table, input_number), dtype=object)
    positions_by_cell = group_positions_by_cell(table)
    cell_positions = list(positions_by_cell.values())

    forced_flags = _pop_flags(table, columns.FORCED, scores)
    task_correct_flags = _pop_flags(table, columns.TASK_CORRECT, scores)
    # A failed answer, such as a truncated one, normally counts as wrong. But if a built-in task's
    # metric has graded it anyway, that verdict holds.
    is_failed = np.isin(verdicts.status, columns.FAILURE_STATUSES)
    failed_but_graded = is_failed & (task_correct_flags != "")
    wrong = np.where(failed_but_graded, task_correct_flags == "0", verdicts.wrong)

    # Drop the columns whose values only copy the verdicts or number the rows.
    for name in list(scores):
        if name == "length" or name.lower() in named:
            continue
        if flaw := why_not_a_score(name, scores[name], wrong, has_verdict, cell_positions):
            del scores[name]
            notes.append(f"{name} in {table.path.name} {flaw}, so it is not ranked as a score.")
    # Warn if the table seems to mix several tasks or models without a column `task` or `model`.
    non_score_columns = [column for column in table.columns if column not in scores]
    notes += pooling_notes(table, non_score_columns)

    parsed = _ParsedTable(
        table=table,
        ids=ids,
        statuses=verdicts.status,
        wrong=wrong,
        scores=scores,
        extra_columns={
            columns.WHY_UNGRADED: _read_why_ungraded(table),
            columns.MATCHED_ID: _read_matched_ids(table, ids),
            columns.STATUS_BEFORE_GRADING: _statuses_before_grading(verdicts.status),
            **_read_doubt_shares(table),
            columns.PREDICTION: verdicts.predictions,
            columns.FORCED: forced_flags == "1",
            columns.FAILED_BUT_GRADED: failed_but_graded,
        },
        key_maker=QuestionKeys(table, ids, cell_positions),
        length_units=table.texts(columns.LENGTH_UNIT),
        facts=_table_facts(table),
    )
    cells = _split_into_cells(parsed, positions_by_cell)
    if not parsed.facts["has_statuses"]:
        # Without statuses, only the lengths can reveal that answers were truncated.
        length_column = columns.score_column("length")
        lengths_by_cell = {cell.info.name: cell.rows[length_column].to_numpy() for cell in cells}
        notes += truncation_notes(table.path.name, lengths_by_cell)
    return cells


# Reading the columns.


def _read_length_and_scores(
    table: ScoreTable, possible_scores: list[str], has_verdict: Bools, notes: list[str]
) -> dict[str, Floats]:
    """Return the column `length`, and those of `possible_scores` that hold numbers.

    A negative, infinite or blank length is an error in a row that has a verdict, and NaN elsewhere.
    """
    lengths = table.numbers("length")
    other_scores = _read_numeric_columns(table, possible_scores, notes)
    is_valid = np.isfinite(lengths) & (lengths >= 0)
    table.refuse(
        has_verdict & ~is_valid, "`length` must be a number, 0 or more. Fix or remove the row"
    )
    return {"length": np.where(is_valid, lengths, np.nan), **other_scores}


def _read_numeric_columns(
    table: ScoreTable, possible_scores: list[str], notes: list[str]
) -> dict[str, Floats]:
    """Return the columns that hold numbers, except pandas' index and reserved ones such as `id`."""
    scores = {}
    ignored_names = []
    for column in possible_scores:
        if column in (*columns.NOT_SCORES, "length"):
            continue
        # A report writes the name `-x` as `'-x`, so that a spreadsheet does not evaluate it.
        name = unescape_formula(column)
        if _INDEX_COLUMN_NAME.fullmatch(column):
            ignored_names.append(name)
            continue
        values = table.numbers_unless_text(column)  # None if the column holds texts or lists.
        if values is not None and _has_any_number(values):
            scores[name] = values
        else:
            ignored_names.append(name)
    if ignored_names:
        notes.append(
            f"These columns of {table.path.name} are not read as scores, because they are empty or "
            f"hold text, lists or row numbers: {join_with_and(ignored_names)}."
        )
    return scores


def _has_any_number(values: Floats) -> bool:
    return not np.isnan(values).all()


def _pop_flags(table: ScoreTable, column: str, scores: dict[str, Floats]) -> NDArray:
    """Remove a column of flags from `scores`, and return its texts: "1", "0", or "" for a blank.

    If the column holds any other value, it is the user's own column that happens to have this name.
    Then, as for an absent column, `scores` is left alone and all flags are "".
    """
    texts = table.texts(column)
    holds_flags = column in table.columns and set(texts) <= {"0", "1", ""}
    if not holds_flags:
        return np.full(table.size, "")
    scores.pop(column, None)
    return np.array(texts)


def _read_why_ungraded(table: ScoreTable) -> NDArray:
    """Return each row's stated reason for having no verdict, such as "no_label", or else ""."""
    reasons = table.converted_texts(columns.WHY_UNGRADED, str.lower)
    is_valid = is_among(reasons, ("", *UNGRADED_REASONS))
    table.refuse(
        ~is_valid, f"`{columns.WHY_UNGRADED}` must be blank or one of {', '.join(UNGRADED_REASONS)}"
    )
    return reasons


def _read_matched_ids(table: ScoreTable, ids: NDArray) -> NDArray:
    """Return each row's matched id, which defaults to its id."""
    matched_ids = np.array(table.texts(columns.MATCHED_ID), dtype=object)
    return np.where(matched_ids == "", ids, matched_ids)


def _statuses_before_grading(statuses: NDArray) -> NDArray:
    """Return the statuses that a gate sees when it is applied to answers that nobody has graded.

    Only grading finds that an answer has no prediction, so `no_answer` becomes `scored`.
    """
    return np.where(statuses == "no_answer", columns.SCORED, statuses)


def _read_doubt_shares(table: ScoreTable) -> dict[str, Floats]:
    """Return the table's columns, if any, with each category's share of doubt at the read-out."""
    return {name: table.numbers(name) for name in columns.DOUBT_SHARES if name in table.columns}


def _table_facts(table: ScoreTable) -> _TableFacts:
    # Golds are compared with predictions, so a table without that column stays ungraded.
    were_golds_used = is_graded_by_gold(table) and columns.PREDICTION in table.columns
    # A column `status` holds either only our statuses or none of them, since `read_verdicts` has
    # refused a mix. So the first row tells which.
    first_status = table.texts(columns.STATUS)[0].lower()
    return _TableFacts(
        source=table.path,
        is_graded_by_gold=were_golds_used,
        has_ids=any(table.texts(columns.ID)),
        has_statuses=first_status in columns.ALL_STATUSES,
        is_named=any(table.texts("model")),
    )


# Building the cells.


def _split_into_cells(
    parsed: _ParsedTable, positions_by_cell: dict[CellKey, Ints]
) -> list[RawCell]:
    # A `RawCell` must be sorted by id. For speed, the ids are sorted only once, and each cell is
    # then sorted by integers.
    rank_by_id = {item_id: rank for rank, item_id in enumerate(sorted(set(parsed.ids)))}
    rank_by_position = np.array([rank_by_id[item_id] for item_id in parsed.ids])
    cells = []
    for cell_key, positions in positions_by_cell.items():
        sorted_positions = positions[np.argsort(rank_by_position[positions], kind="stable")]
        check_ids_are_distinct(parsed.table, parsed.ids, sorted_positions)
        cells.append(_build_cell(parsed, cell_key, sorted_positions))
    return cells


def _build_cell(parsed: _ParsedTable, cell_key: CellKey, positions: Ints) -> RawCell:
    """Build one cell from the rows at these positions."""
    request_broke_off = parsed.statuses[positions] == MISSING
    missing_positions = positions[request_broke_off]
    answer_positions = positions[~request_broke_off]

    scores = {}
    for name, values in parsed.scores.items():
        cell_values = values[answer_positions]
        if name == "length" or _has_any_number(cell_values):
            scores[name] = cell_values
    extra_columns = {
        name: values[answer_positions] for name, values in parsed.extra_columns.items()
    }
    has_predictions = (extra_columns[columns.PREDICTION] != "").any()

    # The list is empty if the table does not give the questions.
    question_keys = parsed.key_maker.keys(cell_key.task, answer_positions.tolist())
    if question_keys:
        # `load_answers` writes a hash as "identity:HASH". Without that prefix, the key equals the
        # key of the same item in a run folder.
        bare_keys = [key.removeprefix(columns.IDENTITY_PREFIX) for key in question_keys]
        extra_columns[columns.QUESTION] = np.array(bare_keys, dtype=object)

    info = CellInfo(
        model=cell_key.model,
        task=cell_key.task,
        seed=cell_key.seed,
        fitted=_fitted_scores(parsed.table, scores.keys()),
        costly_scores=_costly_scores(parsed.table, scores.keys(), has_predictions),
        unit=parsed.length_units[positions[0]].lower(),  # A cell is assumed to have one unit.
        question_form=question_form(question_keys),  # Whether keys are texts, or which hashes.
        # With all of `CHOICE_SCORES`, such as `choice_prob`, we assume that the model ranked the
        # options by likelihood instead of generating text.
        ranks_options=set(CHOICE_SCORES) <= set(scores),
        **parsed.facts,
    )
    return RawCell.from_columns(
        info,
        ids=parsed.ids[answer_positions].tolist(),
        status=parsed.statuses[answer_positions].tolist(),
        wrong=parsed.wrong[answer_positions],
        scores=scores,
        optional=extra_columns,
        missing_ids=parsed.ids[missing_positions].tolist(),
    )


def _fitted_scores(table: ScoreTable, score_names: Collection[str]) -> frozenset[str]:
    """Return which of the scores are fitted scores.

    Of our exports, only items.csv includes fitted scores. In any other table, a column with a name
    such as `combined` is the user's own score.
    """
    # Both exports count as `is_from_report`, but only the DataFrame has the column `QUESTION_KEY`.
    is_items_csv = table.is_from_report and columns.QUESTION_KEY not in table.columns
    if is_items_csv:
        return frozenset(name for name in FITTED_SCORES if name in score_names)
    return frozenset()


def _costly_scores(
    table: ScoreTable, score_names: Collection[str], has_predictions: bool
) -> frozenset[str]:
    """Return which of the scores need further passes or samples.

    A user's own score could have the same name as one of ours. So a baseline's name counts only in
    our exports. The score `disagreement` compares the predictions of several samples, so its name
    counts only if the cell has predictions.
    """
    costly_scores = set()
    if has_predictions and DISAGREEMENT in score_names:
        costly_scores.add(DISAGREEMENT)
    is_export = table.is_from_report
    if is_export:
        # The field `method` is set only for a baseline.
        baselines = {name for name, score in SCORES.items() if score.method}
        # A baseline that was computed under several settings has a column for each, with a suffix
        # as in `tokur_total [1a2b3c4d]`.
        costly_scores.update(name for name in score_names if remove_tag(name) in baselines)
    return frozenset(costly_scores)
