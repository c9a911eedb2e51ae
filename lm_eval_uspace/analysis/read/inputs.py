"""Tell what each input is, have it read, and build one `AnswerTable` from all of them."""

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
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.data.logs import find_log_files, read_logs, refuse_unsupported_log
from lm_eval_uspace.data.tables.reading import is_parquet, read_table
from lm_eval_uspace.data.tables.table import ColumnSpec
from lm_eval_uspace.data.user_files import read_records
from lm_eval_uspace.grading.grader import check_grading_is_stored, usable_metrics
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
    """The rule for our own tasks, and why it is that one. Empty without a run of those."""
    notes: Sequence[str] = ()
    """What the user should know of how the inputs were read."""
    negated_scores: frozenset[str] = frozenset()
    """The scores whose sign `--confidence` has turned, in lower case."""
    columns: dict[str, str] = field(default_factory=dict)
    """The score tables' own names for our columns, as `--column` gives them."""


@dataclass
class _SortedInputs:
    """The inputs, by their kind."""

    runs: list[Run] = field(default_factory=list)
    npz_files: list[Path] = field(default_factory=list)
    log_files: list[Path] = field(default_factory=list)
    tables: dict[int, Path | pd.DataFrame] = field(default_factory=dict)
    """The score tables, by their place among the inputs, from 1."""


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
        controls: The values of `--control`. A table's column of such a name is always read, even
            if it looks like a row number or like the verdicts.
        gate_rules: The rules that a gate was made under, to grade by in place of the recorded ones.
    """
    options = options or ReadingOptions()
    mapped = parse_columns(options.column)
    negated_scores = _our_names(options.confidence, mapped)
    sorted_inputs = _sort_inputs(inputs)
    notes: list[str] = []

    named = negated_scores | _our_names(controls, mapped)
    cells = _read_tables(sorted_inputs.tables, mapped, named, options.encoding, notes)
    cells += read_npz(list(dict.fromkeys(sorted_inputs.npz_files)))
    cells = _negate(cells, negated_scores, notes)

    logs = read_logs(sorted_inputs.log_files, notes)
    if options.grading and not (sorted_inputs.runs or logs):
        raise UspaceError(NOTHING_TO_GRADE_ERROR)
    if options.grading and cells:
        notes.append("--grading does not apply to tables, which keep their own verdicts.")
    store = VerdictStore(sorted_inputs.runs)
    # An unsettled label counts for no answer, since the older release that stored it did not note
    # which conversation or instruction it was given for.
    store.labels.warn_of_unsettled()
    unsettled_note = store.labels.describe_unsettled()
    if unsettled_note:
        notes.append(unsettled_note)
    stored_cells = _stored_cells(sorted_inputs.runs, notes)
    # A metric is usable as a grading rule if it is 0 or 1 on every item.
    logged_metrics = [name for log in logs for name in usable_metrics(log.metrics)]
    check_grading_is_stored(options.grading, stored_cells, store, logged_metrics)
    rules = choose_rules(stored_cells, logs, store, options.grading, gate_rules, notes)
    cells += [read_log_cell(log, rules.log_metric(log), notes) for log in logs]
    cells = read_runs(stored_cells, rules, notes) + cells

    table = build_table(_with_tasks_joined(cells, same_tasks), notes)
    return ReportInputs(table, rules.explanation, notes, negated_scores, mapped)


def as_paths(values: Iterable[object]) -> list[Path]:
    """Return the paths that a Python caller has given, one by one or as a list."""
    paths = []
    for value in values:
        if isinstance(value, list | tuple):
            paths += as_paths(value)
        elif isinstance(value, str | PathLike):
            paths.append(Path(value).expanduser())
        else:
            raise UspaceError(f"Pass the path of a run folder or a table, and not {value!r:.80}.")
    if not paths:
        raise UspaceError('Pass at least one run folder or table, such as "uspace_runs".')
    return paths


def is_score_table(path: Path) -> bool:
    """Return whether `read_inputs` would read a path as a score table."""
    return path.is_file() and not npz_files(path) and not find_log_files(path)


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """Return the table's own name for each of our columns, from the values of `--column`."""
    mapped: dict[str, str] = {}
    for text in texts:
        our_name, _, their_name = (part.strip().lower() for part in text.partition("="))
        if not (our_name and their_name) or our_name in mapped or their_name in mapped.values():
            raise UspaceError(
                f"Cannot use --column {text}. Write our name and then yours, as in "
                "length=n_tokens, and each name only once."
            )
        mapped[our_name] = their_name
    return mapped


def _our_names(typed: Sequence[str], mapped: dict[str, str]) -> frozenset[str]:
    """Translate column names that the user typed into the names that we use.

    After `--column length=n_tokens`, both `n_tokens` and `length` give `length`.
    """
    our_names = {their_name: our_name for our_name, their_name in mapped.items()}
    names = [name.strip().lower() for name in typed]
    return frozenset(our_names.get(name, name) for name in names)


def _sort_inputs(inputs: Sequence[Path | pd.DataFrame]) -> _SortedInputs:
    by_kind = _SortedInputs()
    for number, path in enumerate(inputs, 1):
        if isinstance(path, pd.DataFrame):
            by_kind.tables[number] = path
        elif not path.exists():
            raise UspaceError(f"There is no {path}. Pass a run folder or a table of scores.")
        elif (path / MANIFEST).is_file() or any(path.glob(f"*/{MANIFEST}")):
            # It is a run folder, or the folder above some.
            by_kind.runs += load_runs(path)
        elif files := npz_files(path):
            by_kind.npz_files += files
        elif files := find_log_files(path):
            by_kind.log_files += files
        elif path.is_dir():
            raise UspaceError(
                f"There is no run in {path}. Pass the run folder that lm_eval named as it ended, "
                f"or a table by its file name. {FORMATS}"
            )
        else:
            by_kind.tables[number] = path
    return by_kind


def _read_tables(
    sources: dict[int, Path | pd.DataFrame],
    mapped: dict[str, str],
    named: frozenset[str],
    encoding: str | None,
    notes: list[str],
) -> list[RawCell]:
    """Read the score tables, and check that each `--column` applies to at least one of them.

    Args:
        sources: The tables, by their place among the inputs.
        mapped: The tables' own name for each of our columns, from `--column`.
        named: The columns that `--confidence` and `--control` name, which are always read.
        encoding: The value of `--encoding`.
        notes: Gets the readers' sentences for the user.
    """
    cells = []
    unused_names = dict(mapped)
    for number, source in sources.items():
        table = _open_table(source, mapped, encoding)
        # `table.mapped` holds our names for the columns that `--column` renamed in this table.
        cells += read_score_table(table, number, table.mapped | named, notes)
        for name in table.mapped:
            unused_names.pop(name, None)
    if unused_names:
        their_name = next(iter(unused_names.values()))
        raise UspaceError(f"--column names {their_name!r}, but no table here has such a column.")
    return cells


def _open_table(
    source: Path | pd.DataFrame, mapped: dict[str, str], encoding: str | None
) -> ScoreTable:
    if isinstance(source, pd.DataFrame):
        return FrameScoreTable(source, mapped)
    spec = ColumnSpec.from_mapping(REQUIRED_COLUMNS, mapped)
    if is_parquet(source):
        # Imported here, since pyarrow's Parquet reader is slow to load.
        from lm_eval_uspace.analysis.read.parquet_table import ParquetScoreTable

        return ParquetScoreTable(source, spec)
    try:
        return FileScoreTable(read_table(source, spec, encoding))
    except UspaceError:
        # It may be another tool's log, for which there is a better message.
        first_record: Json = {}
        with suppress(UspaceError, StopIteration):
            _, first_record = next(read_records(source))
        refuse_unsupported_log(source, first_record, FORMATS)
        raise


def _negate(cells: list[RawCell], names: frozenset[str], notes: list[str]) -> list[RawCell]:
    """Turn the sign of the tables' confidences. A run's scores all point the right way already."""
    if not names:
        return cells
    known = sorted({name.lower() for cell in cells for name in cell.info.scores} - {"length"})
    unknown = names.difference(known)
    if unknown:
        raise UspaceError(
            f"--confidence names {min(unknown)!r}, which is no score of a table here. Choose "
            f"from: {', '.join(known) or 'none'}."
        )
    notes.append(
        f"Negated as --confidence asks, so that higher means doubt: {join_with_and(sorted(names))}."
    )
    negated_cells = []
    for cell in cells:
        turned = [columns.score_column(name) for name in cell.info.scores if name.lower() in names]
        rows = cell.rows.assign(**{column: -cell.rows[column] for column in turned})
        negated_cells.append(replace(cell, rows=rows))
    return negated_cells


def _stored_cells(runs: list[Run], notes: list[str]) -> list[Cell]:
    """Return the cells of some run folders. A folder that was given twice is read once."""
    cells = []
    for run, *repeats in group_by(runs, lambda run: run.path.resolve()).values():
        if repeats:
            notes.append(f"{run.path} was given twice, and counts once.")
        # Stray files are copies and foreign files in the run folder, which are not read.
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

    This is never done unasked, as only the user knows that both tasks' ids name the same questions.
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
                f"Cannot use --same-task {text}. Write two of these with = between: "
                f"{', '.join(tasks)}."
            )
        kept, other = pairs[0]
        cells = [_as_task(cell, kept) if cell.info.task == other else cell for cell in cells]
    return cells


def _as_task(cell: RawCell, task: str) -> RawCell:
    """Move a cell to another task.

    A question such as "17" is unique only within its task, so its key begins with the task's name.
    Those keys get the new name too.
    """
    prefix = f"{cell.info.task} "
    keys = [
        f"{task} {key.removeprefix(prefix)}" if key.startswith(prefix) else key
        for key in cell.rows[columns.QUESTION]
    ]
    rows = cell.rows.assign(**{columns.QUESTION: columns.text_column(keys)})
    return replace(cell.renamed(task=task), rows=rows)
