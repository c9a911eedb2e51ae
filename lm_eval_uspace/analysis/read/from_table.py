"""Read a score table: a row for each answer, with its verdict, its `length` and any scores.

The table is read column by column, and then split into cells by its `model`, `task` and `seed`.

The table may also be one of our two exports: the file items.csv of a report, or the DataFrame that
`load_answers` returns. Despite its name, `table.is_from_report` is True for both.

`table.texts(column)` gives a string for each row, and all are "" if the column is absent.
`table.refuse(mask, message)` raises an error for the first row that the mask marks, if any.
"""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import CellInfo, CellKey
from lm_eval_uspace.analysis.counting import UNGRADED_REASONS
from lm_eval_uspace.analysis.read.golds import is_graded_by_gold
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.read.score_tables import ScoreTable, is_among, without_zero_decimals
from lm_eval_uspace.analysis.read.suspect_columns import (
    pooling_notes,
    truncation_notes,
    why_not_a_score,
)
from lm_eval_uspace.analysis.read.table_questions import QuestionKeys, question_form
from lm_eval_uspace.analysis.read.table_verdicts import read_verdicts
from lm_eval_uspace.analysis.score_names import DISAGREEMENT, FITTED_SCORES
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.scores.choices import CHOICE_SCORES
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.store.trace import MISSING
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and, remove_tag

# The names under which pandas saves its index: `Unnamed: 0`, `index` or `__index_level_0__`.
_INDEX_COLUMN_NAME = re.compile(r"unnamed: \d+|index|__index_level_\d+__", re.IGNORECASE)


def read_score_table(
    table: ScoreTable,
    number: int,
    named: Collection[str],
    notes: list[str],
    *,
    only_named: bool = False,
) -> list[RawCell]:
    """Return a score table's cells.

    Args:
        table: The file or DataFrame.
        number: The table's position among the inputs. If the table has no ids, this number is used
            to generate them, as in "table2-row00000001".
        named: The columns that the user named in options such as `--column`, in lower case. They
            are exempt from the check for columns whose values copy the verdicts or count the rows.
        notes: Messages for the user. One is appended for each ignored or suspect column.
        only_named: Whether to read only the `named` columns as scores, and to accept rows without
            a verdict. `uspace apply` needs both, because it applies a gate to ungraded answers.
    """
    # Three arrays with an entry for each row. `wrong` is also True if the row is not `scored`.
    status, wrong, predictions = read_verdicts(table, named, notes, needs_verdicts=not only_named)
    scored = status == columns.SCORED
    candidates = [name for name in table.columns if not only_named or name.lower() in named]
    scores = _scores(table, candidates, scored, notes)
    ids = np.array(_ids(table, number), dtype=object)
    rows_by_cell = _rows_by_cell(table)

    # Two optional columns hold flags, not scores. `forced` is 1 if the marker was forced.
    # `task_correct` is a built-in task's own verdict. A failed answer, such as a truncated one,
    # takes that verdict if it has one, instead of counting as wrong.
    forced = _take_flag_column(table, columns.FORCED, scores) == "1"
    task_correct = _take_flag_column(table, columns.TASK_CORRECT, scores)
    uses_task_verdict = np.isin(status, columns.FAILURE_STATUSES) & (task_correct != "")
    wrong[uses_task_verdict] = task_correct[uses_task_verdict] == "0"
    flag_columns = {columns.FORCED: forced, columns.FAILED_BUT_GRADED: uses_task_verdict}

    # Drop the columns that only copy the verdicts or number the rows.
    for name in list(scores):
        if name != "length" and name.lower() not in named:
            why = why_not_a_score(name, scores[name], wrong, scored, rows_by_cell.values())
            if why:
                del scores[name]
                notes.append(f"{name} in {table.path.name} {why}, so it is not ranked as a score.")
    # Warn if an unused column seems to name several tasks or models, since their rows get mixed.
    notes += pooling_notes(table, [name for name in table.columns if name not in scores])

    optional = _optional_columns(table, status, ids)
    optional[columns.PREDICTION] = predictions
    optional |= flag_columns
    questions = QuestionKeys(table, ids, rows_by_cell.values())
    length_units = table.texts(columns.LENGTH_UNIT)  # Such as "tokens", or "" if not known.
    shared_info = _shared_info(table)
    # The ids are sorted once, so that each cell's rows can be sorted by fast integer ranks.
    rank_of_id = {item_id: rank for rank, item_id in enumerate(sorted(set(ids)))}
    id_ranks = np.array([rank_of_id[item_id] for item_id in ids])
    cells = []
    for cell_key, unsorted_rows in rows_by_cell.items():
        rows = unsorted_rows[np.argsort(id_ranks[unsorted_rows], kind="stable")]
        _check_distinct(table, rows, ids)
        is_missing = status[rows] == MISSING  # The request for the answer broke off.
        present = rows[~is_missing]
        # A cell always gets `length`. It gets another score if at least one of its answers has it.
        cell_scores = {
            name: values[present]
            for name, values in scores.items()
            if name == "length" or not np.isnan(values[present]).all()
        }
        cell_columns = {name: values[present] for name, values in optional.items()}
        # A question key is a text or hash that is equal for all answers to one question. The list
        # is empty if the table does not give the questions.
        question_keys = questions.keys(cell_key.task, present.tolist())
        if question_keys:
            # `load_answers` exports an item's hash as "identity:HASH". Drop that prefix, so that
            # the key equals the key of the same item in a run folder.
            bare_keys = [key.removeprefix(columns.IDENTITY_PREFIX) for key in question_keys]
            cell_columns[columns.QUESTION] = np.array(bare_keys, dtype=object)
        has_predictions = (cell_columns[columns.PREDICTION] != "").any()
        info = CellInfo(
            model=cell_key.model,
            task=cell_key.task,
            seed=cell_key.seed,
            fitted=_fitted_scores(table, cell_scores),
            costly_scores=_costly_scores(table, cell_scores, has_predictions),
            unit=length_units[rows[0]].lower(),  # A cell's rows are assumed to share one unit.
            question_form=question_form(question_keys),  # Whether the keys are texts or hashes.
            # If all the multiple-choice scores are present, assume that the model ranked the
            # options by likelihood instead of generating text.
            ranks_options=set(CHOICE_SCORES) <= set(cell_scores),
            **shared_info,
        )
        cell = RawCell.from_columns(
            info,
            ids=ids[present].tolist(),
            status=status[present].tolist(),
            wrong=wrong[present],
            scores=cell_scores,
            optional=cell_columns,
            missing_ids=ids[rows[is_missing]].tolist(),
        )
        cells.append(cell)
    if not shared_info["has_statuses"]:
        # No status marks the truncated answers, so warn if the lengths suggest that there are some.
        length_column = columns.score_column("length")
        lengths = {cell.info.name: cell.rows[length_column].to_numpy() for cell in cells}
        notes += truncation_notes(table.path.name, lengths)
    return cells


def cell_key_and_id_by_row(table: ScoreTable, number: int) -> list[tuple[CellKey, str]]:
    """Return the cell and the id that `read_score_table` assigns to each row."""
    cell_of = {row: key for key, rows in _rows_by_cell(table).items() for row in rows}
    return [(cell_of[row], item_id) for row, item_id in enumerate(_ids(table, number))]


def _shared_info(table: ScoreTable) -> dict[str, Any]:
    """Return the fields of `CellInfo` that are the same for every cell of the table."""
    has_predictions = columns.PREDICTION in table.columns
    return {
        "source": table.path,
        # Whether we computed the verdicts, by comparing each prediction with its gold. A table that
        # has only golds stays ungraded, which `uspace apply` accepts.
        "is_graded_by_gold": is_graded_by_gold(table) and has_predictions,
        "has_ids": any(table.texts(columns.ID)),
        # A user's column `status` may hold other values than our statuses. Checking the first row
        # is enough, because `read_verdicts` refuses a column in which only some values are ours.
        "has_statuses": table.texts(columns.STATUS)[0].lower() in columns.ALL_STATUSES,
        "is_named": any(table.texts("model")),  # False if the file's name serves as the model's.
    }


def _fitted_scores(table: ScoreTable, scores: Collection[str]) -> frozenset[str]:
    """Return the names of the table's fitted scores.

    Only items.csv has fitted scores, since `load_answers` leaves them out. In any other table, a
    column with a name such as `combined` is the user's own score.
    """
    is_from_load_answers = columns.QUESTION_KEY in table.columns  # items.csv lacks this column.
    if not table.is_from_report or is_from_load_answers:
        return frozenset()
    return frozenset(name for name in FITTED_SCORES if name in scores)


def _costly_scores(
    table: ScoreTable, scores: Collection[str], has_predictions: bool
) -> frozenset[str]:
    """Return the scores that need further passes or samples, judging by the scores' names.

    A user's own score could have the same name as one of ours, so the name alone is not enough.
    A baseline is recognised only in our exports. `disagreement` is computed from the predictions of
    several samples, so it is recognised only if the cell has predictions.
    """
    costly_scores = {DISAGREEMENT} if has_predictions else set()
    if table.is_from_report:
        # Only a baseline has a `method`.
        baselines = {name for name, score in SCORES.items() if score.method}
        # A score that was computed under several settings has a column for each, told apart by a
        # tag, as in `tokur_total [1a2b3c4d]`.
        costly_scores |= {name for name in scores if remove_tag(name) in baselines}
    return frozenset(costly_scores).intersection(scores)


def _optional_columns(table: ScoreTable, status: NDArray, ids: NDArray) -> dict[str, NDArray]:
    """Return the optional columns of the answer table, with a value for each row of `table`."""
    reasons = table.converted_texts(columns.WHY_UNGRADED, str.lower)
    table.refuse(
        ~is_among(reasons, ("", *UNGRADED_REASONS)),
        f"`{columns.WHY_UNGRADED}` must be blank or one of {', '.join(UNGRADED_REASONS)}",
    )
    matched_ids = np.array(table.texts(columns.MATCHED_ID), dtype=object)
    optional = {
        columns.WHY_UNGRADED: reasons,
        columns.MATCHED_ID: np.where(matched_ids == "", ids, matched_ids),  # Defaults to the id.
    }
    # `LIVE_STATUS` is the status that a deployed gate would see. The gate does not grade, so it
    # cannot know that a text has no prediction (`no_answer`), and sees such a text as `scored`.
    optional[columns.LIVE_STATUS] = np.where(status == "no_answer", columns.SCORED, status)
    for name in columns.DOUBT_SHARES:  # The share of each category of doubt at the read-out.
        if name in table.columns:
            optional[name] = table.numbers(name)
    return optional


def _scores(
    table: ScoreTable, candidates: list[str], scored: Bools, notes: list[str]
) -> dict[str, Floats]:
    """Return `length`, and those of the candidate columns that hold numbers."""
    length = table.numbers("length")
    scores = {"length": length}
    ignored = []
    for column in candidates:
        if column in (*columns.NOT_SCORES, "length"):  # Such as `id`, `seed` or `correct`.
            continue
        is_index = _INDEX_COLUMN_NAME.fullmatch(column)
        values = None if is_index else table.numbers_unless_text(column)
        # A report escapes a name that looks like a spreadsheet formula: `-x` becomes `'-x`.
        name = unescape_formula(column)
        if values is None or np.isnan(values).all():
            ignored.append(name)
        else:
            scores[name] = values
    if ignored:
        notes.append(
            f"These columns of {table.path.name} are not read as scores, because they are empty or "
            f"hold text, lists or row numbers: {join_with_and(ignored)}."
        )
    # A scored answer must have a valid length. In any other row, an invalid length becomes NaN.
    is_usable = np.isfinite(length) & (length >= 0)
    table.refuse(scored & ~is_usable, "`length` must be a number, 0 or more. Fix or remove the row")
    length[~is_usable] = np.nan
    return scores


def _take_flag_column(table: ScoreTable, column: str, scores: dict[str, Floats]) -> NDArray:
    """Return a column of the flags "1", "0" and "", and remove that column from `scores`.

    The result is all blanks if the column is absent or holds other values. A column with other
    numbers is a user's score that happens to have the same name, so it stays in `scores`.
    """
    texts = table.texts(column)
    if column not in table.columns or not set(texts) <= {"0", "1", ""}:
        return np.full(table.size, "")
    scores.pop(column, None)
    return np.array(texts)


def _ids(table: ScoreTable, number: int) -> list[str]:
    """Return the rows' ids. If the table has none, make them from `number` and the row numbers."""
    ids = _filled_texts(table, columns.ID)
    if ids is None:
        return [f"table{number}-row{row + 1:08}" for row in range(table.size)]
    # `text_column` saves memory by making equal ids share one `str` object.
    return columns.text_column(ids).tolist()


def _filled_texts(table: ScoreTable, column: str) -> list[str] | None:
    """Return a column that must be filled in every row, or None if it is filled in none."""
    texts = table.texts(column)
    if not any(texts):
        return None
    table.refuse(np.array(texts, dtype=object) == "", f"`{column}` is blank. Fill it in")
    return texts


def _names(table: ScoreTable, column: str, default: str) -> list[str]:
    """Return each row's value in the column `model` or `task`.

    Two spellings of one name are an error, because they would silently split a cell in two.
    """
    names = _filled_texts(table, column) or [default] * table.size
    first_spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        # Spellings count as one name if they differ only in case, spacing, a final full stop or
        # Unicode form, as "GPT 4" and "gpt  4." do.
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        first = first_spellings.setdefault(plain, name)
        if first != name:
            fix = "Spell them alike, or rename one"
            # `!a` escapes non-ASCII characters, which reveals differences that are invisible.
            complaint = f"{name!a} in `{column}` looks like {first!a}. {fix}"
            table.refuse(np.array(names) == name, complaint)
    return names


def _rows_by_cell(table: ScoreTable) -> dict[CellKey, Ints]:
    """Return the positions of each cell's rows, in the table's order."""
    models = _names(table, "model", default=Path(table.path.name.removesuffix(".gz")).stem)
    tasks = _names(table, "task", default=columns.UNNAMED_TASK)
    seeds = table.converted_texts("seed", without_zero_decimals)
    # Number the cells 0, 1, 2, ... in the order in which they first appear.
    number_of_cell: dict[tuple[str, str, str], int] = {}
    keys = zip(models, tasks, seeds, strict=True)
    cell_numbers = np.array([number_of_cell.setdefault(key, len(number_of_cell)) for key in keys])
    # For example, the cell numbers [0, 1, 0] give the row groups [0, 2] and [1].
    rows_in_cell_order = np.argsort(cell_numbers, kind="stable")
    cell_ends = np.cumsum(np.bincount(cell_numbers))
    row_groups = np.split(rows_in_cell_order, cell_ends[:-1])
    grouped = dict(zip(number_of_cell, row_groups, strict=True))
    # A blank seed is an error only where other rows of the same model and task have a seed.
    lacks_seed = np.zeros(table.size, bool)
    for model, task, seed in grouped:
        if seed and (model, task, "") in grouped:
            lacks_seed[grouped[model, task, ""]] = True
    table.refuse(lacks_seed, "`seed` is blank. Fill it in")
    return {CellKey(model, task, seed): rows for (model, task, seed), rows in grouped.items()}


def _check_distinct(table: ScoreTable, rows: Ints, ids: NDArray) -> None:
    """Raise an error if an id occurs twice in a cell. `rows` must be sorted by id."""
    is_repeated = ids[rows[:-1]] == ids[rows[1:]]
    if is_repeated.any():
        position = int(is_repeated.argmax())
        earlier, row = rows[position : position + 2].tolist()
        raise UspaceError(
            f"{table.path}, {table.place(row)}: id {ids[row]!r} is also on "
            f"{table.place(earlier)}. Remove one, or tell them apart by a model, task or "
            "seed column, as in --column task=NAME."
        )
