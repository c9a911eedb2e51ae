"""Anyone's scores: a table with `correct` or `error`, `length` and score columns."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.read.suspect_columns import pooling_notes, why_no_score
from lm_eval_uspace.analysis.scored import (
    ALL_STATUSES,
    FINISHED,
    FITTED,
    FORCED,
    JUDGED,
    NOT_SCORES,
    PREDICTION,
    SHARES,
    TASK_CORRECT,
    ScoredCell,
)
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec, Table
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.trace import MISSING
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and
from lm_eval_uspace.utils.grouping import group_by

_ITEMS_HEAD = ["model", "task", "seed", "id", "status", "correct", "length"]
_NO_PREDICTION = ("NA", "#N/A", "<NA>", "nan", "NaN", "null", "NULL")
_ROW_NUMBERS = re.compile(r"unnamed: \d+|index|__index_level_\d+__")
_LIKE_A_NUMBER = re.compile(r"[\W_]*\d[\W\deE]*")


def open_score_table(path: Path, mapped: Mapping[str, str], encoding: str | None) -> Table:
    """`mapped` gives the table's own name for any of our columns, or for a score."""
    return read_table(
        path, ColumnSpec.from_mapping([("correct", "error"), ("length",)], mapped), encoding
    )


def score_cells(
    table: Table, number: int, named: Collection[str], notes: list[str], *, only_named: bool = False
) -> list[ScoredCell]:
    """`number` tells this table's rows from another's where they have no ids.

    `named` are the columns that the command names, which are taken as they are. With
    `only_named`, no other is read as a score, and labels may be lacking.
    """
    path, right = table.path, _verdicts(table, named)
    status = _statuses(table, right, notes, needs_labels=not only_named)
    scored = status == "scored"
    scores = _scores(table, [c for c in table.columns if c in named or not only_named], notes)
    usable = np.isfinite(scores["length"]) & (scores["length"] >= 0)
    _refuse(table, scored & ~usable, "`length` must be a number, 0 or more. Mend or remove the row")
    scores["length"][~usable] = np.nan
    given = _labels(table, "id")
    ids = _ids(table, number)
    wrong = ~scored | np.array([not value for value in right])
    marks = {name: _marks(table, name) for name in (FORCED, TASK_CORRECT)}
    scores = {
        name: v for name, v in scores.items() if name not in marks or (marks[name] == "").all()
    }
    forced, judged = marks[FORCED] == "1", ~scored & (marks[TASK_CORRECT] != "")
    wrong[judged] = marks[TASK_CORRECT][judged] == "0"
    rows_by_cell = _rows_by_cell(table)
    for name in [name for name in scores if name not in ("length", *named)]:
        if why := why_no_score(name, scores[name], wrong, scored, rows_by_cell.values()):
            del scores[name]
            notes.append(f"{name} in {path.name} {why}, so it is not ranked as a score.")
    notes += pooling_notes(table, [name for name in table.columns if name not in scores])
    # They were fitted on these very labels if the table is a report's items.csv.
    fitted = frozenset(FITTED if is_items_file(table) else ())
    is_named = any(_texts(table, "model"))
    has_statuses = _texts(table, "status")[0].lower() in ALL_STATUSES
    columns = _other_columns(table, np.isin(status, FINISHED)) | {FORCED: forced, JUDGED: judged}
    cells = []
    for (model, task, seed), rows in rows_by_cell.items():
        rows.sort(key=ids.__getitem__)
        _check_distinct(table, rows, ids)
        missing = [ids[row] for row in rows if status[row] == MISSING]
        rows = [row for row in rows if status[row] != MISSING]
        own = {name: values[rows] for name, values in scores.items()}
        own = {n: v for n, v in own.items() if n == "length" or not np.isnan(v).all()}
        cell = ScoredCell(
            *(model, task, seed, [ids[row] for row in rows], status[rows], wrong[rows], own, path),
            has_ids=bool(given),
            fitted=fitted & {*own},
            questions=_questions(table, task, rows, ids),
            missing=missing,
            columns=_filled({name: values[rows] for name, values in columns.items()}),
            has_statuses=has_statuses,
            is_named=is_named,
        )
        cells.append(cell)
    return cells


def is_items_file(table: Table) -> bool:
    """Whether it begins as a report's items.csv does."""
    return table.columns[: len(_ITEMS_HEAD)] == _ITEMS_HEAD


def _other_columns(table: Table, finished: Bools) -> dict[str, NDArray]:
    columns = {name: np.array(table.numbers(name)) for name in SHARES if name in table.columns}
    if PREDICTION in table.columns:
        # pandas writes 70.0 for 70 once a column has a gap. "None" may well be an answer.
        texts = (re.sub(r"^(-?\d+)[.,]0$", r"\1", text) for text in _texts(table, PREDICTION))
        given = ["" if text in _NO_PREDICTION else text for text in texts]
        columns[PREDICTION] = np.where(finished, np.array(given, object), "")
    return columns


def _filled(columns: dict[str, NDArray]) -> dict[str, NDArray]:
    """Without those that are blank on all of a cell's rows."""
    return {
        name: values
        for name, values in columns.items()
        if (values != "" if name == PREDICTION else ~np.isnan(values)).any()
    }


def row_keys(table: Table, number: int) -> list[tuple[str, str, str, str]]:
    """For each row, the model, task, seed and id under which `score_cells` has it."""
    ids = _ids(table, number)
    cells = {row: cell for cell, rows in _rows_by_cell(table).items() for row in rows}
    return [(*cells[row], id_) for row, id_ in enumerate(ids)]


def _ids(table: Table, number: int) -> list[str]:
    return _labels(table, "id") or [f"table{number}-row{n + 1:08}" for n in range(len(table.rows))]


def _questions(table: Table, task: str, rows: list[int], ids: list[str]) -> list[str] | None:
    """What the column `question` has, with any options. Equal values are one question."""
    if not any(str(table.rows[row].values.get("question", "")).strip() for row in rows):
        return None
    found = []
    for row in rows:
        values = table.rows[row].values
        text = " ".join(f"{values['question']} {values.get('options', '')}".split())
        # A short value, such as a number, names a question only within its task.
        found.append(text if len(text) > 12 else f"{task} {text or [ids[row]]}")
    # One value on every row is a placeholder, and names no question.
    return found if len(set(found)) > 1 else None


def _refuse(table: Table, faulty: Bools, complaint: str) -> None:
    if faulty.any():
        raise UspaceError(f"{table.path}, line {table.rows[faulty.argmax()].line}: {complaint}.")


def _texts(table: Table, column: str) -> list[str]:
    return [unescape_formula(str(row.values.get(column, "")).strip()) for row in table.rows]


def _verdicts(table: Table, named: Collection[str]) -> list[bool | None]:
    """Whether each row is right. Of `correct` and `error`, one that the command names counts."""
    if not {"correct", "error"} & {*table.columns}:
        return [None] * len(table.rows)
    if "error" not in table.columns or ("correct" in named and "error" not in named):
        return table.booleans("correct")
    right = [None if error is None else not error for error in table.booleans("error")]
    if "correct" in table.columns and "error" not in named:
        clash = np.array([a != b for a, b in zip(right, table.booleans("correct"), strict=True)])
        _refuse(table, clash, "`correct` and `error` are not opposites. Keep one of the columns")
    return right


def _marks(table: Table, column: str) -> NDArray[np.str_]:
    """A column of 1 and 0 that items.csv can have. One with other numbers is a score."""
    is_ours = column in table.columns and set(table.texts(column)) <= {"0", "1", ""}
    return np.array(table.texts(column) if is_ours else [""] * len(table.rows))


def _statuses(
    table: Table, right: list[bool | None], notes: list[str], *, needs_labels: bool
) -> NDArray[np.str_]:
    graded = np.array([value is not None for value in right])
    stated = np.array([text.lower() for text in _texts(table, "status")])
    known = np.isin(stated, ALL_STATUSES)
    if not known.any():
        if "status" in table.columns:
            notes.append(f"The status column of {table.path.name} is not ours, and is ignored.")
        return np.where(graded, "scored", UNGRADED)
    _refuse(table, ~known, f"`status` must be one of {', '.join(ALL_STATUSES)}. Mend or remove it")
    unlabelled = (stated == "scored") & ~graded
    if needs_labels:
        _refuse(table, unlabelled, "the row is scored but has no verdict. Add it, or say ungraded")
    stated = np.where(unlabelled, UNGRADED, stated)
    return np.where((stated == UNGRADED) & graded, "scored", stated)  # Labelled by the user.


def _scores(table: Table, columns: list[str], notes: list[str]) -> dict[str, Floats]:
    scores, ignored = {"length": np.array(table.numbers("length"))}, []
    for column in columns:
        if column in (*NOT_SCORES, "length"):
            continue
        values = None if _ROW_NUMBERS.fullmatch(column) else _numbers(table, column)
        if values is None or np.isnan(values).all():
            ignored.append(unescape_formula(column))
        else:
            scores[unescape_formula(column)] = values
    if ignored:
        notes.append(
            f"Not read as scores from {table.path.name}, being text, empty or row numbers: "
            f"{join_with_and(ignored)}."
        )
    return scores


def _numbers(table: Table, column: str) -> Floats | None:
    """None for a column of text. A stray word among numbers is an error."""
    try:
        return np.array(table.numbers(column))
    except UspaceError:
        filled = [text for text in _texts(table, column) if text]
        if 2 * sum(bool(_LIKE_A_NUMBER.fullmatch(text)) for text in filled) > len(filled):
            raise
        return None


def _labels(table: Table, column: str) -> list[str] | None:
    texts = _texts(table, column)
    if not any(texts):
        return None
    _refuse(table, np.array([not text for text in texts]), f"`{column}` is blank. Fill it in")
    return texts


def _names(table: Table, column: str) -> list[str] | None:
    """Two spellings of one name would split a cell, and nobody would see why."""
    names = _labels(table, column)
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names or ()):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if (first := spellings.setdefault(plain, name)) != name:
            complaint = (
                f"{name!a} in `{column}` looks like {first!a}. Spell them alike, or rename one"
            )
            _refuse(table, np.array(names) == name, complaint)
    return names


def _rows_by_cell(table: Table) -> dict[tuple[str, str, str], list[int]]:
    n = len(table.rows)
    file_name = Path(table.path.name.removesuffix(".gz")).stem
    models = _names(table, "model") or [file_name] * n
    tasks = _names(table, "task") or ["items"] * n
    # pandas writes 41.0 once a column of whole numbers has a gap.
    seeds = [re.sub(r"(?<=\d)[.,]0+$", "", seed) for seed in _texts(table, "seed")]
    seeded = {(m, t) for m, t, seed in zip(models, tasks, seeds, strict=True) if seed}
    gaps = [not seed and (m, t) in seeded for m, t, seed in zip(models, tasks, seeds, strict=True)]
    _refuse(table, np.array(gaps), "`seed` is blank. Fill it in")
    return group_by(range(n), lambda row: (models[row], tasks[row], seeds[row]))


def _check_distinct(table: Table, rows: list[int], ids: list[str]) -> None:
    """`rows` are sorted by id."""
    for earlier, row in zip(rows, rows[1:], strict=False):
        if ids[earlier] == ids[row]:
            raise UspaceError(
                f"{table.path}, line {table.rows[row].line}: id {ids[row]!r} is also on line "
                f"{table.rows[earlier].line}. Remove one, or tell them apart by a model, task or "
                "seed column, as in --column task=NAME."
            )
