"""Detect the format of each input, call its reader, and build one `AnswerTable` from them all.

There are four formats:

- run folders;
- *logs*, which are the files that lm-eval's `--log_samples` writes;
- score tables, as files or DataFrames;
- *npz files*, in which the code of the paper's authors saves its scores, below a folder `scores/`.

Each reader returns `RawCell`s, which are cells whose items are not yet matched across seeds and
models. A function that takes `notes` appends its messages for the user to that list.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import pandas as pd

from lm_eval_uspace.analysis.options import ReadingOptions
from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.from_logs import read_log_cell
from lm_eval_uspace.analysis.read.from_npz import npz_files, read_npz
from lm_eval_uspace.analysis.read.from_runs import read_runs
from lm_eval_uspace.analysis.read.from_table import read_score_table
from lm_eval_uspace.analysis.read.input_options import (
    negate_confidences,
    parse_columns,
    rename_same_tasks,
    to_our_names,
)
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.read.rules import choose_rules
from lm_eval_uspace.analysis.read.score_tables import (
    REQUIRED_COLUMNS,
    FileScoreTable,
    FrameScoreTable,
    ScoreTable,
)
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.data.logs import find_log_files, read_logs, refuse_unsupported_log
from lm_eval_uspace.data.tables.reading import is_parquet, read_table
from lm_eval_uspace.data.tables.table import ColumnSpec
from lm_eval_uspace.data.user_files import read_records
from lm_eval_uspace.grading.grader import check_grading_is_available, usable_metrics
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, load_runs
from lm_eval_uspace.store.run_folder import MANIFEST
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

NOTHING_TO_GRADE_ERROR = "--grading needs a run folder: a score table holds no answers to grade."
_FORMATS_HINT = (
    "What is read: run folders, the samples_*.jsonl that lm-eval's --log_samples writes, tables of "
    "scores in CSV, JSONL, xlsx or Parquet, and the U-Space authors' scores/ tree."
)


@dataclass(frozen=True)
class ReportInputs:
    """The answer table for a report or a gate, and the facts about how it was read."""

    table: AnswerTable
    grading: str = ""
    """A phrase that says which rule graded our own tasks, and why that rule was chosen.

    An example is "the paper rule, as --grading asks". Empty if no run has one of our tasks.
    """
    notes: Sequence[str] = ()
    """Sentences that tell the user how the inputs were read."""
    negated_scores: frozenset[str] = frozenset()
    """The lower-case names of the *confidences*, which the user listed in `--confidence`.

    A higher confidence means more likely right, so these scores were negated.
    """
    columns: dict[str, str] = field(default_factory=dict)
    """Maps our column names to the user's: `--column length=n` gives {"length": "n"}."""


@dataclass
class _InputsByFormat:
    runs: list[Run] = field(default_factory=list)
    log_paths: list[Path] = field(default_factory=list)
    npz_paths: list[Path] = field(default_factory=list)
    score_tables: dict[int, Path | pd.DataFrame] = field(default_factory=dict)
    """Keyed by *input number*, which is the table's position among all inputs, counted from 1."""


def read_inputs(
    inputs: Sequence[Path | pd.DataFrame],
    options: ReadingOptions | None = None,
    *,
    same_tasks: Sequence[str] = (),
    controls: Sequence[str] = (),
    gate_rules: Sequence[str] = (),
) -> ReportInputs:
    """Read inputs of any format into one answer table.

    Args:
        inputs: At least one path or DataFrame.
        options: How to read them.
        same_tasks: The values of `--same-task`. `A=B` renames task B to A.
        controls: The columns that `--control` names. A score table's column is normally skipped if
            it looks like row numbers or a copy of the verdicts, but these columns are not.
        gate_rules: If a stored gate is being applied, the grading rules with which it was made.
            These rules rank below `--grading`, but above the rules that the runs recorded.
    """
    options = options or ReadingOptions()
    column_mapping = parse_columns(options.column)
    confidences = to_our_names(options.confidence, column_mapping)
    requested_columns = confidences | to_our_names(controls, column_mapping)
    by_format = _detect_formats(inputs)
    notes: list[str] = []

    # Score tables and npz files come with their own scores and verdicts.
    table_cells = _read_score_tables(
        by_format.score_tables, column_mapping, requested_columns, options.encoding, notes
    )
    # Two inputs can lead to the same npz file, such as a folder and its parent.
    npz_cells = read_npz(list(dict.fromkeys(by_format.npz_paths)))
    pregraded_cells = negate_confidences(table_cells + npz_cells, confidences, notes)

    # The verdicts of runs and logs depend on the grading rule.
    logs = read_logs(by_format.log_paths, notes)
    if options.grading:
        if not by_format.runs and not logs:
            raise UspaceError(NOTHING_TO_GRADE_ERROR)
        if pregraded_cells:
            notes.append("--grading does not apply to tables, which keep their own verdicts.")
    verdict_store = VerdictStore(by_format.runs)
    _warn_of_unsettled_labels(verdict_store, notes)
    stored_cells = _list_stored_cells(by_format.runs, notes)
    usable_log_metrics = [name for log in logs for name in usable_metrics(log.metrics)]
    check_grading_is_available(options.grading, stored_cells, verdict_store, usable_log_metrics)
    rule_choice = choose_rules(
        stored_cells, logs, verdict_store, options.grading, gate_rules, notes
    )
    log_cells = [read_log_cell(log, rule_choice.metric_for_log(log), notes) for log in logs]
    run_cells = read_runs(stored_cells, rule_choice, notes)

    cells = rename_same_tasks(run_cells + pregraded_cells + log_cells, same_tasks)
    return ReportInputs(
        table=build_table(cells, notes),
        grading=rule_choice.explanation,
        notes=notes,
        negated_scores=confidences,
        columns=column_mapping,
    )


def as_paths(values: Iterable[object]) -> list[Path]:
    """Convert a Python caller's arguments to paths, expanding `~` and flattening nested lists.

    Raises an error if a value is not a path, or if there is no value.
    """
    paths = []
    for value in values:
        if isinstance(value, list | tuple):
            paths += as_paths(value)
        elif isinstance(value, str | PathLike):
            paths.append(Path(value).expanduser())
        else:
            excerpt = repr(value)[:80]
            raise UspaceError(f"Pass the path of a run folder or a table, and not {excerpt}.")
    if not paths:
        raise UspaceError('Pass at least one run folder or table, such as "uspace_runs".')
    return paths


def is_score_table(path: Path) -> bool:
    """Return whether `read_inputs` would read a path as a score table."""
    if not path.is_file():
        return False
    has_other_format = npz_files(path) or find_log_files(path)
    return not has_other_format


def _detect_formats(inputs: Sequence[Path | pd.DataFrame]) -> _InputsByFormat:
    """Group the inputs by format. A folder stands for the runs, npz files or logs that it holds."""
    by_format = _InputsByFormat()
    for input_number, path_or_frame in enumerate(inputs, 1):
        if isinstance(path_or_frame, pd.DataFrame):
            by_format.score_tables[input_number] = path_or_frame
            continue
        path = path_or_frame
        if not path.exists():
            raise UspaceError(f"There is no {path}. Pass a run folder or a table of scores.")
        if _is_run_folder_or_parent(path):
            by_format.runs += load_runs(path)
        elif npz_paths := npz_files(path):
            by_format.npz_paths += npz_paths
        elif log_paths := find_log_files(path):
            by_format.log_paths += log_paths
        elif path.is_dir():
            raise UspaceError(
                f"There is no run in {path}. Pass the run folder that lm_eval printed when it "
                f"finished, or a table by its file name. {_FORMATS_HINT}"
            )
        else:
            by_format.score_tables[input_number] = path
    return by_format


def _is_run_folder_or_parent(path: Path) -> bool:
    return (path / MANIFEST).is_file() or any(path.glob(f"*/{MANIFEST}"))


def _read_score_tables(
    score_tables: dict[int, Path | pd.DataFrame],
    column_mapping: dict[str, str],
    requested_columns: frozenset[str],
    encoding: str | None,
    notes: list[str],
) -> list[RawCell]:
    """Read the score tables, and check that each `--column` applies to at least one of them.

    Args:
        score_tables: The tables, keyed by input number.
        column_mapping: Maps our column names to the user's, from `--column`.
        requested_columns: The columns that `--confidence` and `--control` name.
        encoding: The value of `--encoding`.
        notes: Messages for the user.
    """
    cells = []
    renamed_in_any_table: set[str] = set()
    for input_number, path_or_frame in score_tables.items():
        table = _open_score_table(path_or_frame, column_mapping, encoding)
        renamed_columns = table.mapped  # The columns that `--column` renamed, under our names.
        named_by_user = renamed_columns | requested_columns
        cells += read_score_table(table, input_number, named_by_user, notes)
        renamed_in_any_table |= renamed_columns
    for our_name, user_name in column_mapping.items():
        if our_name not in renamed_in_any_table:
            raise UspaceError(f"--column names {user_name!r}, but no table here has such a column.")
    return cells


def _open_score_table(
    path_or_frame: Path | pd.DataFrame, column_mapping: dict[str, str], encoding: str | None
) -> ScoreTable:
    """Open a DataFrame, a Parquet file, or a file such as CSV, JSONL or xlsx."""
    if isinstance(path_or_frame, pd.DataFrame):
        return FrameScoreTable(path_or_frame, column_mapping)
    path = path_or_frame
    expected_columns = ColumnSpec.from_mapping(REQUIRED_COLUMNS, column_mapping)
    if is_parquet(path):
        # Imported here, since pyarrow's Parquet reader is slow to load.
        from lm_eval_uspace.analysis.read.parquet_table import ParquetScoreTable

        return ParquetScoreTable(path, expected_columns)
    try:
        return FileScoreTable(read_table(path, expected_columns, encoding))
    except UspaceError:
        # Raise a clearer error if the file is JSON from a tool that we do not support, such as
        # inspect_ai. For any other file, this call does nothing.
        refuse_unsupported_log(path, _first_json_object(path), _FORMATS_HINT)
        raise


def _first_json_object(path: Path) -> Json:
    """Return the first object in a JSON or JSONL file, or {} if none can be read."""
    with suppress(UspaceError, StopIteration):
        _location, first_object = next(read_records(path))
        return first_object
    return {}


def _warn_of_unsettled_labels(verdict_store: VerdictStore, notes: list[str]) -> None:
    """Tell the user, in the terminal and in the notes, about labels that cannot be used.

    An *unsettled* label is one that an earlier release stored with too little detail to tell which
    answer it belongs to.
    """
    verdict_store.labels.warn_of_unsettled()
    if note := verdict_store.labels.describe_unsettled():
        notes.append(note)


def _list_stored_cells(runs: list[Run], notes: list[str]) -> list[Cell]:
    """Return the cells in the runs' folders. Each folder counts once, and must hold a cell."""
    cells = []
    runs_by_folder = group_by(runs, lambda run: run.path.resolve())
    for same_runs in runs_by_folder.values():
        run = same_runs[0]
        if len(same_runs) > 1:
            notes.append(f"{run.path} was given twice, and counts once.")
        if stray_files_note := run.describe_stray_files():  # Such as a user's backup copies.
            notes.append(stray_files_note)
        cells_in_folder = run.cells()
        if not cells_in_folder:
            raise UspaceError(
                f"{run.path} holds no task yet. Let its lm_eval command run, or name only the "
                "other run folders."
            )
        cells += cells_in_folder
    return cells
