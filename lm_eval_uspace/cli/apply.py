"""`uspace apply GATE PATH --out FILE`"""

import argparse
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lm_eval_uspace.analysis.audit import Decisions, GateAudit, decisions_on
from lm_eval_uspace.analysis.gate import Decision, Gate, load_gate
from lm_eval_uspace.analysis.numbers.scopes import earlier_versions
from lm_eval_uspace.analysis.read.from_table import is_items_file, row_keys, score_cells
from lm_eval_uspace.analysis.read.inputs import is_table, parse_columns, read_inputs
from lm_eval_uspace.analysis.read.predictions import with_disagreement
from lm_eval_uspace.analysis.scored import (
    DISAGREEMENT,
    PREDICTION,
    ScoredCell,
    how_to_complete,
    why_unfair,
)
from lm_eval_uspace.cli.reading import add_reading_arguments, path_of
from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec, Table
from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.report.write.csv_files import Verbatim, csv_text, item_rows
from lm_eval_uspace.report.write.text import terminal_table, wrapped
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import write_atomically
from lm_eval_uspace.utils.formatting import (
    confidence_level,
    interval_bounds,
    join_with_and,
    percent,
)
from lm_eval_uspace.utils.grouping import group_by

logger = logging.getLogger(__name__)

ADDED = ("probability", "defer", "reason")
BROKEN = 3
"""The exit status if the risk is shown to be broken. Bad input gives 1, and bad flags 2."""
_NUMERAL = re.compile(r"[+-]?([\d.,]+([eE][+-]?\d+)?%?|inf)")
_NO_ROW = Decision(math.nan, "it is no finished answer: its status is missing")
Fields = list[str | float | None]
Key = tuple[str, ...]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("gate", type=path_of, metavar="GATE", help="what `uspace calibrate` wrote")
    add_reading_arguments(parser, paths=1)
    about = f"a CSV file for the rows with {join_with_and(ADDED)} (default: only print the figures)"
    parser.add_argument("--out", type=path_of, metavar="FILE", help=about)


def run(args: argparse.Namespace) -> int:
    gate, (path,) = load_gate(args.gate), args.paths
    _check_arguments(args, gate)
    cells, header, rows = _of_table(path, args, gate) if is_table(path) else _of_runs(path, args)
    decisions = {cell: decisions_on(gate, cell) for cell in cells}
    if args.out:
        by_key: dict[Key, Decision] = {
            (cell.model, cell.task, cell.seed, id_): decision
            for cell, own in decisions.items()
            for id_, decision in zip(cell.ids, own, strict=True)
        }
        # The user's own column of such a name stays, under another.
        lines: list[Fields] = [
            [*(f"{n} (input)" if n.lower() in ADDED else n for n in header), *ADDED]
        ]
        for key, row in rows:
            probability, reason = by_key.get(key, _NO_ROW)
            lines.append([*row, probability, int(reason is not None), reason])
        text = csv_text(iter(lines), "\t" if args.out.suffix == ".tsv" else ",")
        write_atomically(args.out, text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    is_broken = _say_how_it_did(gate, _current(decisions))
    if args.out:
        print_safely(f"The decisions are in {args.out}.")
    return BROKEN if is_broken else 0


def _check_arguments(args: argparse.Namespace, gate: Gate) -> None:
    if (out := args.out) and (
        out.is_dir() or out.resolve() in (args.gate.resolve(), args.paths[0].resolve())
    ):
        raise UspaceError(f"--out {out} is a folder or an input. Name a new file.")
    if out and out.suffix in (".json", ".jsonl", ".xlsx", ".parquet", ".gz"):
        raise UspaceError(f"--out {out} would hold CSV text. Let its name end in .csv or .tsv.")
    turned = {name.strip().lower() for name in args.confidence}
    if other := [
        n for n in gate.names if n.lower() in turned and n not in gate.fields["confidence"]
    ]:
        raise UspaceError(
            f"The gate was made with {other[0]} as a doubt, and takes values as its table had "
            "them. Drop --confidence, or calibrate again with it."
        )


def _of_table(
    path: Path, args: argparse.Namespace, gate: Gate
) -> tuple[list[ScoredCell], list[str], list[tuple[Key, Fields]]]:
    if args.grading:
        raise UspaceError("--grading needs a run folder: a score table holds no answers to grade.")
    table = _read_table(path, parse_columns(args.column), gate, args.encoding)
    vouched = {name.strip().lower() for name in args.confidence}
    turned = [name for name in gate.fields["confidence"] if name.lower() not in vouched]
    if turned and is_items_file(table):
        raise UspaceError(
            f"{path} looks like a report's items.csv, where --confidence has turned {turned[0]} "
            "round already. Apply the gate to your own table. If this one has the values as the "
            f"gate's table had them, add --confidence {turned[0]}."
        )
    cells = score_cells(table, 1, {*table.mapped, *map(str.lower, gate.names)}, [], only_named=True)
    cells = with_disagreement(cells, [])
    rows = [[_as_typed(str(row.values[name])) for name in table.columns] for row in table.rows]
    header = [
        unescape_formula(table.original_names[name].lstrip("\ufeff")) for name in table.columns
    ]
    return cells, header, list(zip(row_keys(table, 1), rows, strict=True))


def _read_table(path: Path, mapped: dict[str, str], gate: Gate, encoding: str | None) -> Table:
    """Under the gate's own --column names too, where the table has such columns."""
    remembered = gate.fields.get("columns", {})
    lengths = ("length", remembered.get("length", "length"))
    table = read_table(path, ColumnSpec.from_mapping([lengths], mapped), encoding)
    if absent := [theirs for ours, theirs in mapped.items() if ours not in table.mapped]:
        raise UspaceError(f"--column names {absent[0]!r}, but {path} has no such column.")
    more = {k: v for k, v in remembered.items() if v in table.columns and k not in mapped}
    needed: list[tuple[str, ...]] = [
        (name, PREDICTION) if name == DISAGREEMENT else (name.lower(),)
        for name in ("length", *gate.names)
    ]
    if more or ColumnSpec.from_mapping(needed, mapped).missing(table.columns):
        return read_table(path, ColumnSpec.from_mapping(needed, mapped | more), encoding)
    return table


def _as_typed(text: str) -> str | float | None:
    """A negative number is no formula, and must stay a number."""
    return Verbatim(text) if _NUMERAL.fullmatch(text) else unescape_formula(text)


def _of_runs(
    path: Path, args: argparse.Namespace
) -> tuple[list[ScoredCell], list[str], list[tuple[Key, Fields]]]:
    cells = read_inputs([path], args.grading, args.column).cells
    header, *rows = item_rows(cells)
    return cells, [*map(str, header)], [(tuple(map(str, row[:4])), [*row]) for row in rows]


def _current(decisions: Decisions) -> Decisions:
    """Without the answers to a file of questions that has been mended since."""
    passed_over = [
        cell
        for own in group_by(decisions, lambda cell: cell.model).values()
        for cell in own
        if cell.task in earlier_versions(group_by(own, lambda one: one.task))
    ]
    return {cell: own for cell, own in decisions.items() if cell not in passed_over}


def _say_how_it_did(gate: Gate, decisions: Decisions) -> bool:
    """Returns whether the risk is shown to be broken."""
    # Answers of other models are all deferred, and would only thin out the figures.
    by_model = group_by(decisions, lambda cell: cell.model)
    used = [own for own in by_model.values() if any(_judged(decisions[cell]) for cell in own)]
    cells = [cell for own in used or by_model.values() for cell in own]
    audits = {
        task: GateAudit.of({cell: decisions[cell] for cell in own})
        for task, own in group_by(cells, lambda cell: cell.task).items()
    }
    whole, risk = GateAudit.of({cell: decisions[cell] for cell in cells}), gate.fields["risk"]
    is_fair = not any(cell.lacks_many for cell in cells)
    print_safely(
        terminal_table(_grid({**audits, "all": whole} if len(audits) > 1 else audits, is_fair))
    )
    undecided = (one for own in decisions.values() for one in own if math.isnan(one.probability))
    for reason, n in Counter(one.reason for one in undecided).most_common(5):
        print_safely(wrapped(f"{n:,} deferred without a probability: {reason}."))
    # The missing answers matter only if they could rescue the gate, by being kept and right.
    at_best = replace(whole, tested=whole.tested + sum(cell.n_lacking for cell in cells))
    if not (is_fair or at_best.breaks(risk)):
        print_safely(
            wrapped(f"The risk cannot be checked: {why_unfair(cells)}. {how_to_complete(cells)}")
        )
        return False
    for sentence in _verdict(whole, audits, risk):
        print_safely(wrapped(sentence))
    return whole.breaks(risk)


def _judged(decisions: list[Decision]) -> bool:
    return any(not math.isnan(one.probability) for one in decisions)


def _grid(audits: dict[str, GateAudit], is_fair: bool) -> ReportTable:
    header = ["Task", "Answers", "Kept (%)", "Tested", "Wrong among kept (%, 95% interval)"]
    rows = [
        [
            *map(TableEntry, (task, f"{one.answers:,}", percent(one.kept / max(one.answers, 1)))),
            TableEntry(f"{one.tested:,}"),
            TableEntry(percent(one.errors / one.tested), interval_bounds(*one.bounds))
            if one.tested and is_fair
            else TableEntry(percent(math.nan)),
        ]
        for task, one in audits.items()
    ]
    caption = (
        "Tested are the kept answers that have a label: one for each question or, in a table "
        "without ids, those of one seed."
    )
    return ReportTable("The gate's decisions", header, rows, caption)


def _verdict(whole: GateAudit, by_task: dict[str, GateAudit], risk: float) -> Iterator[str]:
    if not whole.tested:
        yield "No kept answer has a label, so the risk is not checked."
        return
    found = f"{whole.errors:,} of {whole.tested:,} kept answers are wrong"
    if whole.breaks(risk):
        yield (
            f"The risk of {confidence_level(risk)} is broken: {found}. Calibrate again on "
            "such questions."
        )
        return
    if whole.bounds[1] <= risk:
        yield f"The risk of {confidence_level(risk)} holds here: {found}."
    else:
        yield f"These labels do not contradict the risk of {confidence_level(risk)}: {found}."
    if over := [task for task, one in by_task.items() if one.breaks(risk)]:
        yield (
            f"That is for the tasks' mixture. The share is above the risk on {join_with_and(over)}."
        )
