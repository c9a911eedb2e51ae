"""`uspace apply GATE PATH --out FILE`: let a gate decide on stored answers, and check its risk.

The gate keeps or defers each answer, as it would in production. If the answers have verdicts, the
command then tests whether the share of wrong answers among the kept ones exceeds the gate's risk.
If the input is a run, its verdicts come from the grading rule that the gate was made with.

`gate.names` lists the scores that the gate reads, and `gate.fields` is the content of its file.

A *confidence* is a score for which higher means more likely right. The user declares one with
`--confidence NAME` when making the gate. The gate remembers these names in `fields["confidence"]`
and negates those scores itself, so this command always passes it the original values.
"""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval_uspace.analysis.audit import Decisions, decisions_on
from lm_eval_uspace.analysis.cell_info import CellKey
from lm_eval_uspace.analysis.columns import PREDICTION
from lm_eval_uspace.analysis.export import items_frame
from lm_eval_uspace.analysis.gate import Decision, Gate, load_gate
from lm_eval_uspace.analysis.numbers.layout import earlier_versions
from lm_eval_uspace.analysis.options import ReadingOptions
from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.from_table import read_score_table
from lm_eval_uspace.analysis.read.input_options import parse_columns
from lm_eval_uspace.analysis.read.inputs import NOTHING_TO_GRADE_ERROR, is_score_table, read_inputs
from lm_eval_uspace.analysis.read.score_tables import FileScoreTable
from lm_eval_uspace.analysis.read.table_row_keys import cell_key_and_id_by_row
from lm_eval_uspace.analysis.score_names import DISAGREEMENT
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.cli.apply_audit import print_audit
from lm_eval_uspace.cli.arguments import add_options, add_paths_argument, parse_path, parsed_options
from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec, Table
from lm_eval_uspace.report.write.csv_files import Verbatim, csv_text, frame_rows
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import write_atomically
from lm_eval_uspace.utils.formatting import join_with_and
from lm_eval_uspace.utils.grouping import group_by

ADDED_COLUMNS = ("probability", "defer", "reason")
"""The columns that `--out` adds to each row. `probability` is the chance of a wrong answer."""
FAILED = 3
"""The exit status if the gate exceeds its risk or keeps no answer.

It differs from the statuses for bad input (1) and bad flags (2).
"""
# A number as a user may have typed it, such as `-1,5`, `2e-3`, `-5%` or `-inf`.
_NUMERAL = re.compile(r"[+-]?([\d.,]+([eE][+-]?\d+)?%?|inf)")
# A row with the status `missing`, whose request broke off, is dropped before the gate sees it.
# `--out` shows such a row as deferred, without a probability.
_MISSING_ANSWER_DECISION = Decision(math.nan, "it is no finished answer: its status is missing")


class _Input(NamedTuple):
    """The answers to decide on, and the rows that `--out` repeats beside the decisions."""

    table: AnswerTable
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    row_keys: Sequence[tuple[CellKey, str]]
    """The cell and the item id of each entry of `rows`, by which its decision is looked up."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "gate", type=parse_path, metavar="GATE", help="what `uspace calibrate` wrote"
    )
    add_paths_argument(parser, count=1)
    add_options(parser, ReadingOptions)
    added = join_with_and(ADDED_COLUMNS)
    about = f"a CSV file for the rows with {added} (default: only print the results)"
    parser.add_argument("--out", type=parse_path, metavar="FILE", help=about)


def run(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    gate = load_gate(args.gate)
    (path,) = args.paths
    options = parsed_options(args, ReadingOptions)
    if args.out:
        _check_out(args.out, inputs=[args.gate, path])
    _check_confidences(options, gate)
    read = _read_score_table if is_score_table(path) else _read_runs_or_logs
    answers = read(path, options, gate)
    decisions = decisions_on(gate, answers.table)  # For each cell, a `Decision` for each answer.
    if args.out:
        _write_decisions(args.out, answers, decisions)
    # `--out` gets every answer. The test of the risk leaves out the answers to earlier versions of
    # a question file that the user has since edited.
    has_failed = print_audit(gate, _without_earlier_versions(decisions))
    if args.out:
        print_safely(f"The decisions are in {args.out}.")
    return FAILED if has_failed else 0


def _check_out(out: Path, inputs: list[Path]) -> None:
    """Refuse an `--out` that is a folder or an input, or whose suffix names another format."""
    if out.is_dir() or out.resolve() in {path.resolve() for path in inputs}:
        raise UspaceError(f"--out {out} is a folder or an input. Name a new file.")
    if out.suffix in (".json", ".jsonl", ".xlsx", ".parquet", ".gz"):
        raise UspaceError(f"--out {out} would hold CSV text. Let its name end in .csv or .tsv.")


def _named_confidences(options: ReadingOptions) -> set[str]:
    """Return the scores that this command's own `--confidence` names, in lower case."""
    return {name.strip().lower() for name in options.confidence}


def _check_confidences(options: ReadingOptions, gate: Gate) -> None:
    """Refuse `--confidence NAME` for a score that the gate does not treat as a confidence."""
    for name in gate.names:
        if name.lower() in _named_confidences(options) and name not in gate.fields["confidence"]:
            raise UspaceError(
                f"The gate was made without --confidence {name}, so it takes higher values to mean "
                "more likely wrong. Drop --confidence, or calibrate again with it."
            )


def _read_runs_or_logs(path: Path, options: ReadingOptions, gate: Gate) -> _Input:
    """Read any input other than a score table. `--out` gets the rows of a report's items.csv."""
    # `read_inputs` would negate the confidences, and the gate would then negate them again.
    options = replace(options, confidence=())
    table = read_inputs([path], options, gate_rules=gate.grading_rules).table
    header, *rows = frame_rows(items_frame(table))
    # A row of items.csv begins with the model, the task, the seed and the item's id.
    return _Input(table, header, rows, [(CellKey(*row[:3]), row[3]) for row in rows])


def _read_score_table(path: Path, options: ReadingOptions, gate: Gate) -> _Input:
    """Read a score table. `--out` gets its rows as the user typed them, in the same order."""
    if options.grading:
        raise UspaceError(NOTHING_TO_GRADE_ERROR)
    file_table = _open_table(path, parse_columns(options.column), gate, options.encoding)
    score_table = FileScoreTable(file_table)
    # In a report's items.csv the confidences are already negated, and the gate would negate them
    # again. A table that looks like one is therefore refused. The user can overrule this check with
    # `--confidence NAME`, which here only confirms that the values are the original ones.
    for name in gate.fields["confidence"]:
        if score_table.is_from_report and name.lower() not in _named_confidences(options):
            raise UspaceError(
                f"{path} looks like a report's items.csv, where --confidence has negated {name} "
                "already. Apply the gate to your own table. If this file does hold the original "
                f"values, add --confidence {name}."
            )
    gate_columns = {name.lower() for name in gate.names}
    renamed_columns: set[str] = file_table.mapped  # Under our names, such as "length".
    table_number = 1  # This is the only input. Rows without ids get ids that start with "table1-".
    cells = read_score_table(
        score_table,
        table_number,
        named=gate_columns | renamed_columns,  # The columns that the user has asked for by name.
        notes=[],  # This command does not print the remarks on ignored or suspect columns.
        only_named=True,  # Read no other column as a score, and accept rows without a verdict.
    )
    table = build_table(cells)
    # Restore each column's name as the user wrote it, without any byte order mark.
    # `unescape_formula` removes the apostrophe of `'=A1`, which `csv_text` adds again on writing.
    header = [
        unescape_formula(file_table.original_names[name].lstrip("\ufeff"))
        for name in file_table.columns
    ]
    rows = [
        [_as_typed(str(row.values[name])) for name in file_table.columns] for row in file_table.rows
    ]
    return _Input(table, header, rows, cell_key_and_id_by_row(score_table, table_number))


def _open_table(path: Path, renames: dict[str, str], gate: Gate, encoding: str | None) -> Table:
    """Read a table, and rename its columns to our names.

    `renames` holds this command's `--column` options as {our name: the file's name}, for example
    {"length": "n_tokens"}. The gate also remembers the `--column` options that it was made with. A
    remembered rename is applied if the table has that column, unless `renames` overrides it.
    """
    remembered = gate.fields.get("columns", {})
    # A first reading shows which columns the table has. `read_table` recognises the header line by
    # a required column, so we require the length, under either of the names that it may have.
    length_names = ("length", remembered.get("length", "length"))
    table = read_table(path, ColumnSpec.from_mapping([length_names], renames), encoding)
    for our_name, their_name in renames.items():
        was_renamed = our_name in table.mapped
        if not was_renamed:
            raise UspaceError(f"--column names {their_name!r}, but {path} has no such column.")

    remembered_renames = {
        our_name: their_name
        for our_name, their_name in remembered.items()
        if their_name in table.columns and our_name not in renames
    }
    spec = ColumnSpec.from_mapping(_required_columns(gate), renames | remembered_renames)
    if remembered_renames or spec.missing(table.columns):
        # Only `read_table` renames columns, and raises the error that names a missing one.
        return read_table(path, spec, encoding)
    return table


def _required_columns(gate: Gate) -> list[tuple[str, ...]]:
    """Return the accepted column names for the length, and for each of the gate's scores."""
    # `disagreement` can be computed from a column of predictions, so either column will do.
    return [
        (name, PREDICTION) if name == DISAGREEMENT else (name.lower(),)
        for name in ("length", *gate.names)
    ]


def _as_typed(text: str) -> str:
    """Prepare a value from the user's table, so that `csv_text` writes it as it was typed.

    `csv_text` puts an apostrophe before text that a spreadsheet would run as a formula, such as
    `=A1`. If the value already has that apostrophe, we remove it here so that it is not doubled. A
    number such as `-1,5` can look like a formula too, and `Verbatim` turns the escaping off for it.
    """
    return Verbatim(text) if _NUMERAL.fullmatch(text) else unescape_formula(text)


def _write_decisions(out: Path, answers: _Input, decisions: Decisions) -> None:
    """Write each input row to `out`, followed by the gate's decision on it."""
    decision_by_row_key = {}
    for cell, cell_decisions in decisions.items():
        for item_id, decision in zip(cell.ids, cell_decisions, strict=True):
            decision_by_row_key[cell.info.key, item_id] = decision
    # If the input has a column with the name of an added one, it is kept as "NAME (input)".
    header = [
        f"{name} (input)" if name.lower() in ADDED_COLUMNS else name for name in answers.header
    ]
    lines: list[Sequence[Any]] = [[*header, *ADDED_COLUMNS]]
    for row_key, row in zip(answers.row_keys, answers.rows, strict=True):
        decision = decision_by_row_key.get(row_key, _MISSING_ANSWER_DECISION)
        defer = int(not decision.is_kept)
        lines.append([*row, decision.probability, defer, decision.reason])
    text = csv_text(lines, "\t" if out.suffix == ".tsv" else ",")
    # Excel reads non-ASCII text correctly only after the byte order mark that utf-8-sig adds.
    write_atomically(out, text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _without_earlier_versions(decisions: Decisions) -> Decisions:
    """Leave out the answers to outdated versions of a user's question file.

    If the user edits the file and runs a model again, each version of the file is a separate task.
    """
    current: Decisions = {}
    for cells in group_by(decisions, lambda cell: cell.model).values():
        cells_by_task = group_by(cells, lambda cell: cell.task)
        outdated_tasks = earlier_versions(cells_by_task)
        current |= {cell: decisions[cell] for cell in cells if cell.task not in outdated_tasks}
    return current
