"""Detect the format of each input, call its reader, and build one `AnswerTable` from them all."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

import pandas as pd

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.options import ReadingOptions
from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.from_logs import read_log_cell
from lm_eval_uspace.analysis.read.from_npz import npz_files, read_npz
from lm_eval_uspace.analysis.read.from_runs import read_runs
from lm_eval_uspace.analysis.read.from_table import read_score_table
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.read.rules import choose_rules
from lm_eval_uspace.analysis.read.score_tables import (
    REQUIRED_COLUMNS,
    FileScoreTable,
    FrameScoreTable,
    ScoreTable,
)
from lm_eval_uspace.analysis.read.table_questions import has_task_prefix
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
from lm_eval_uspace.utils.formatting import join_with_and
from lm_eval_uspace.utils.grouping import group_by

FORMATS = (
    "What is read: run folders, the samples_*.jsonl that lm-eval's --log_samples writes, tables of "
    "scores in CSV, JSONL, xlsx or Parquet, and the U-Space authors' scores/ tree."
)
NOTHING_TO_GRADE_ERROR = "--grading needs a run folder: a score table holds no answers to grade."


@dataclass(frozen=True)
class ReportInputs:
    """All that was read for a report or a gate."""

    table: AnswerTable
    grading: str = ""
    """A phrase that says which rule graded our own tasks, and why that rule was chosen.

    An example is "the paper rule, as --grading asks". Empty if no run has one of our tasks.
    """
    notes: Sequence[str] = ()
    """Sentences that tell the user how the inputs were read."""
    negated_scores: frozenset[str] = frozenset()
    """The lower-case names of the scores that were negated because `--confidence` lists them."""
    columns: dict[str, str] = field(default_factory=dict)
    """Maps our column names to the user's: `--column length=n` gives {"length": "n"}."""


@dataclass
class _GroupedInputs:
    """The inputs, grouped by their format."""

    runs: list[Run] = field(default_factory=list)
    npz_files: list[Path] = field(default_factory=list)
    """The score files that the paper's authors' code writes."""
    log_files: list[Path] = field(default_factory=list)
    """The files that lm-eval's `--log_samples` writes."""
    tables: dict[int, Path | pd.DataFrame] = field(default_factory=dict)
    """The score tables, keyed by their position among all inputs, counted from 1.

    If a table has no ids, its position goes into the ids that are made for it.
    """


def read_inputs(
    inputs: Sequence[Path | pd.DataFrame],
    options: ReadingOptions | None = None,
    *,
    same_tasks: Sequence[str] = (),
    controls: Sequence[str] = (),
    gate_rules: Sequence[str] = (),
) -> ReportInputs:
    """Read run folders, score tables and logs into one table.

    Args:
        inputs: At least one path or DataFrame.
        options: How to read them.
        same_tasks: The values of `--same-task`. Each is `A=B`, and makes task B count as task A.
        controls: The values of `--control`, which are column names.
        gate_rules: The grading rules with which a stored gate was made, if there is a gate. They
            take precedence over the rules that the runs recorded.
    """
    options = options or ReadingOptions()
    column_mapping = parse_columns(options.column)
    negated_scores = _our_names(options.confidence, column_mapping)
    grouped = _group_by_format(inputs)
    notes: list[str] = []

    # The table reader skips a column that seems to number the rows or to copy the verdicts. It must
    # not skip one that the user named in `--confidence` or `--control`.
    always_read = negated_scores | _our_names(controls, column_mapping)
    table_cells = _read_tables(grouped.tables, column_mapping, always_read, options.encoding, notes)
    # Two inputs can lead to the same npz file, such as a folder and its parent. The readers of logs
    # and of runs drop such repeats themselves.
    unique_npz_files = list(dict.fromkeys(grouped.npz_files))
    table_cells += read_npz(unique_npz_files)
    # `--confidence` applies only to the scores in tables and npz files. We compute the scores of
    # runs and logs ourselves, so there a higher score already means more doubt.
    table_cells = _negate(table_cells, negated_scores, notes)

    logs = read_logs(grouped.log_files, notes)
    if options.grading and not (grouped.runs or logs):
        raise UspaceError(NOTHING_TO_GRADE_ERROR)
    if options.grading and table_cells:
        notes.append("--grading does not apply to tables, which keep their own verdicts.")
    store = VerdictStore(grouped.runs)  # The verdicts and labels that these runs have stored.
    _report_ignored_labels(store, notes)
    stored_cells = _stored_cells(grouped.runs, notes)
    # An lm-eval metric, such as `exact_match`, can be a grading rule if it is 0 or 1 on every item.
    logged_metrics = [name for log in logs for name in usable_metrics(log.metrics)]
    check_grading_is_available(options.grading, stored_cells, store, logged_metrics)
    # `rules` says by which grading rule each cell and each log is graded.
    rules = choose_rules(stored_cells, logs, store, options.grading, gate_rules, notes)
    log_cells = [read_log_cell(log, rules.metric_for_log(log), notes) for log in logs]
    run_cells = read_runs(stored_cells, rules, notes)

    cells = run_cells + table_cells + log_cells
    table = build_table(_with_tasks_joined(cells, same_tasks), notes)
    return ReportInputs(table, rules.explanation, notes, negated_scores, column_mapping)


def as_paths(values: Iterable[object]) -> list[Path]:
    """Convert a Python caller's arguments to paths. Nested lists and tuples are flattened."""
    paths = []
    for value in values:
        if isinstance(value, list | tuple):
            paths += as_paths(value)
        elif isinstance(value, str | PathLike):
            paths.append(Path(value).expanduser())
        else:
            shown = repr(value)[:80]
            raise UspaceError(f"Pass the path of a run folder or a table, and not {shown}.")
    if not paths:
        raise UspaceError('Pass at least one run folder or table, such as "uspace_runs".')
    return paths


def is_score_table(path: Path) -> bool:
    """Return whether `read_inputs` would read a path as a score table."""
    return path.is_file() and not npz_files(path) and not find_log_files(path)


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """Parse the values of `--column`: ["length=n_tokens"] gives {"length": "n_tokens"}."""
    column_mapping: dict[str, str] = {}
    for text in texts:
        our_name, _, their_name = (part.strip().lower() for part in text.partition("="))
        is_repeated = our_name in column_mapping or their_name in column_mapping.values()
        if not our_name or not their_name or is_repeated:
            raise UspaceError(
                f"Cannot use --column {text}. Write our name and then yours, as in "
                "length=n_tokens, and each name only once."
            )
        column_mapping[our_name] = their_name
    return column_mapping


def _our_names(typed: Sequence[str], column_mapping: dict[str, str]) -> frozenset[str]:
    """Translate column names that the user typed into the names that we use.

    After `--column length=n_tokens`, both `n_tokens` and `length` give `length`.
    """
    our_names = {their_name: our_name for our_name, their_name in column_mapping.items()}
    names = [name.strip().lower() for name in typed]
    return frozenset(our_names.get(name, name) for name in names)


def _group_by_format(inputs: Sequence[Path | pd.DataFrame]) -> _GroupedInputs:
    grouped = _GroupedInputs()
    for number, path in enumerate(inputs, 1):
        if isinstance(path, pd.DataFrame):
            grouped.tables[number] = path
        elif not path.exists():
            raise UspaceError(f"There is no {path}. Pass a run folder or a table of scores.")
        elif (path / MANIFEST).is_file() or any(path.glob(f"*/{MANIFEST}")):
            # The path is a run folder, or the parent folder of run folders.
            grouped.runs += load_runs(path)
        elif files := npz_files(path):
            grouped.npz_files += files
        elif files := find_log_files(path):
            grouped.log_files += files
        elif path.is_dir():
            raise UspaceError(
                f"There is no run in {path}. Pass the run folder that lm_eval printed when it "
                f"finished, or a table by its file name. {FORMATS}"
            )
        else:
            grouped.tables[number] = path
    return grouped


def _read_tables(
    sources: dict[int, Path | pd.DataFrame],
    column_mapping: dict[str, str],
    always_read: frozenset[str],
    encoding: str | None,
    notes: list[str],
) -> list[RawCell]:
    """Read the score tables, and check that each `--column` applies to at least one of them.

    Args:
        sources: The tables, keyed by their position among the inputs.
        column_mapping: Maps our column names to the user's, from `--column`.
        always_read: The columns that the user listed in `--confidence` and `--control`.
        encoding: The value of `--encoding`.
        notes: A list to which messages for the user are appended.
    """
    cells = []
    unmatched_columns = dict(column_mapping)
    for number, source in sources.items():
        table = _open_table(source, column_mapping, encoding)
        renamed_columns = table.mapped  # Our names for the columns that `--column` matched here.
        cells += read_score_table(table, number, renamed_columns | always_read, notes)
        for our_name in renamed_columns:
            unmatched_columns.pop(our_name, None)
    if unmatched_columns:
        their_name = next(iter(unmatched_columns.values()))
        raise UspaceError(f"--column names {their_name!r}, but no table here has such a column.")
    return cells


def _open_table(
    source: Path | pd.DataFrame, column_mapping: dict[str, str], encoding: str | None
) -> ScoreTable:
    if isinstance(source, pd.DataFrame):
        return FrameScoreTable(source, column_mapping)
    spec = ColumnSpec.from_mapping(REQUIRED_COLUMNS, column_mapping)
    if is_parquet(source):
        # Imported here, since pyarrow's Parquet reader is slow to load.
        from lm_eval_uspace.analysis.read.parquet_table import ParquetScoreTable

        return ParquetScoreTable(source, spec)
    try:
        return FileScoreTable(read_table(source, spec, encoding))
    except UspaceError:
        # If the file is an evaluation log that we do not support, such as inspect_ai's, then
        # `refuse_unsupported_log` raises a clearer error. Otherwise the first error is re-raised.
        first_record: Json = {}
        with suppress(UspaceError, StopIteration):
            _place, first_record = next(read_records(source))
        refuse_unsupported_log(source, first_record, FORMATS)
        raise


def _negate(cells: list[RawCell], names: frozenset[str], notes: list[str]) -> list[RawCell]:
    """Negate the named scores, which are confidences, so that higher means more likely wrong."""
    if not names:
        return cells
    # Every cell lists the answer length among its scores, but length is never a confidence.
    known = sorted({name.lower() for cell in cells for name in cell.info.scores} - {"length"})
    unknown = names.difference(known)
    if unknown:
        raise UspaceError(
            f"--confidence names {min(unknown)!r}, but no table has such a score. Choose "
            f"from: {', '.join(known) or 'none'}."
        )
    notes.append(
        f"Negated as --confidence asks, so that higher means doubt: {join_with_and(sorted(names))}."
    )
    negated_cells = []
    for cell in cells:
        confidence_columns = [
            columns.score_column(name) for name in cell.info.scores if name.lower() in names
        ]
        rows = cell.rows.assign(**{column: -cell.rows[column] for column in confidence_columns})
        negated_cells.append(replace(cell, rows=rows))
    return negated_cells


def _report_ignored_labels(store: VerdictStore, notes: list[str]) -> None:
    """Tell the user which labels are ignored, both in the terminal and in the report.

    These are the *unsettled* labels, which an older release stored without saying which answer
    they grade.
    """
    store.labels.warn_of_unsettled()
    if note := store.labels.describe_unsettled():
        notes.append(note)


def _stored_cells(runs: list[Run], notes: list[str]) -> list[Cell]:
    """Return the cells of some run folders. A folder that was given twice is read once."""
    cells = []
    for run, *repeats in group_by(runs, lambda run: run.path.resolve()).values():
        if repeats:
            notes.append(f"{run.path} was given twice, and counts once.")
        # Stray files, such as a user's backup copies in the run folder, are not read.
        stray_files_note = run.describe_stray_files()
        if stray_files_note:
            notes.append(stray_files_note)
        run_cells = run.cells()
        if not run_cells:
            raise UspaceError(
                f"{run.path} holds no task yet. Let its lm_eval command run, or name only the "
                "other run folders."
            )
        cells += run_cells
    return cells


def _with_tasks_joined(cells: list[RawCell], same_tasks: Sequence[str]) -> list[RawCell]:
    """Apply each `--same-task A=B`, which renames task B to A.

    Tasks are never joined automatically, because only the user knows whether an id refers to the
    same question in both tasks.
    """
    for text in same_tasks:
        tasks = sorted({cell.info.task for cell in cells})
        # A task's name can hold an equals sign too, so the text is not simply split.
        pairs = [
            (kept, other)
            for kept in tasks
            for other in tasks
            if kept != other and text == f"{kept}={other}"
        ]
        if not pairs:
            raise UspaceError(
                f"Cannot use --same-task {text}. Write it as A=B, where A and B are two of these "
                f"tasks: {', '.join(tasks)}."
            )
        kept, other = pairs[0]
        cells = [_as_task(cell, kept) if cell.info.task == other else cell for cell in cells]
    return cells


def _as_task(cell: RawCell, task: str) -> RawCell:
    """Move a cell to another task.

    The column `QUESTION` holds a key for each question, usually its text or a hash. A question that
    is missing or very short is identified only within its task, so its key has the task's name as a
    prefix. That prefix is renamed too: "old_task 17" becomes "new_task 17".
    """
    old_task = cell.info.task
    keys = []
    for key in cell.rows[columns.QUESTION]:
        is_prefixed = key.startswith(f"{old_task} ")
        if is_prefixed and cell.info.question_form == "text":
            # Unlike a hash, a question can start with the task's name by chance, as "translate this
            # into French" does. A real prefix is followed only by an id or a very short text.
            is_prefixed = has_task_prefix(key, old_task)
        if is_prefixed:
            keys.append(task + key.removeprefix(old_task))
        else:
            keys.append(key)
    rows = cell.rows.assign(**{columns.QUESTION: columns.text_column(keys)})
    return replace(cell.renamed(task=task), rows=rows)
