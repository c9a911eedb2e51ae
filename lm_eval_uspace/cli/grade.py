"""`uspace grade FOLDER --rule RULE`, or `--labels FILE`"""

import argparse
import logging
import shlex
from collections import Counter
from itertools import islice
from pathlib import Path

from lm_eval_uspace.cli.reading import add_encoding_argument
from lm_eval_uspace.grading.grader import Grader, check_stored, judge_name
from lm_eval_uspace.grading.judge import DEFAULT_JUDGE
from lm_eval_uspace.grading.labels import REPORTED, store_labels
from lm_eval_uspace.grading.rules import JUDGE, RULES
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, load_runs
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.console import Progress, print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import counted

logger = logging.getLogger(__name__)

GROUP = 32
"""Answers are judged, and stored, this many at a time."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "run folders, or the folders above them"
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help=about)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--rule", choices=RULES, help="store this rule's verdicts")
    about = "a report's answers.csv, or some of its rows, with your own `correct`"
    source.add_argument("--labels", type=Path, metavar="FILE", help=about)
    parser.add_argument(
        "--judge",
        metavar="MODEL",
        help="an entailment or chat model: a folder, a hub name, name@revision, or a server as "
        "base_url=URL,model=NAME "
        f"(default: {DEFAULT_JUDGE})",
    )
    about = "for --labels without the column `reported`: the rule that its report was made under"
    parser.add_argument("--grading", metavar="RULE", help=about)
    add_encoding_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.judge and args.rule != JUDGE:
        raise UspaceError("--judge is for --rule judge. Drop it, or choose that rule.")
    if args.grading and not args.labels:
        raise UspaceError("--grading is for --labels. To grade by a rule, give --rule alone.")
    runs, failed = [run for folder in args.folders for run in load_runs(folder)], 0
    if args.labels:
        _store_labels(args.labels.expanduser(), runs, args.encoding, args.grading)
    else:
        failed = _grade_runs(runs, args.rule, args.judge)
    if failed:
        logger.warning(
            "%s got no stored verdict. The same command tries again.", counted(failed, "answer")
        )
    report = [
        "uspace",
        "report",
        *map(str, args.folders),
        *(("--grading", args.rule) if args.rule else ()),
    ]
    print_safely(f"Next: {shlex.join(report)}")
    return 1 if failed else 0


def _grade_runs(runs: list[Run], rule: str, judge: str | None) -> int:
    """Returns the number of failures."""
    store = VerdictStore(runs)
    graders = {cell: Grader([cell], store) for run in runs for cell in run.cells()}
    fitting = [
        cell
        for cell, grader in graders.items()
        if rule in grader.rules or (rule == JUDGE and not cell.run.settings.of_choices)
    ]
    why = "a stock task has its own metrics, and only its generated answers can go to the judge"
    if not fitting:
        raise UspaceError(f"Nothing here can be graded by {rule}: {why}.")
    for task in dict.fromkeys(cell.task for cell in graders if cell not in fitting):
        logger.warning("%s is passed over: %s.", task, why)
    return sum(_grade_cell(cell, graders[cell], rule, judge) for cell in fitting)


def _grade_cell(cell: Cell, grader: Grader, rule: str, judge: str | None) -> int:
    waiting, tally = [], Counter[str]()
    for trace in cell.traces():
        by = judge_name(trace.item, judge) if rule == JUDGE else ""
        if trace.fault or not trace.item.golds:
            tally["without an answer or a gold"] += 1
        elif grader.known(rule, cell, trace, by):
            grader.store.copy_into(cell, trace)
            tally["already done"] += 1
        else:
            waiting.append(trace.item_id)
    ids = iter(waiting)
    with Progress(f"Grading {cell.name}", len(waiting)) as progress:
        while traces := [cell.read(id_) for id_ in islice(ids, GROUP)]:
            for verdict in grader.grade(rule, cell, traces, judge):
                word = {True: "right", False: "wrong", None: "no answer"}[verdict.correct]
                tally["failed" if verdict.problem else word] += 1
                progress.finish_one()
    said = ", ".join(f"{n:,} {what}" for what, n in tally.items())
    print_safely(f"{cell.name}: {said or 'no trace yet'}.")
    return tally["failed"]


def _store_labels(path: Path, runs: list[Run], encoding: str | None, grading: str | None) -> None:
    check_stored(grading, [cell for run in runs for cell in run.cells()], VerdictStore(runs))
    counts = store_labels(path, runs, encoding, grading)
    print_safely(
        f"Stored {counted(counts.stored, 'label')}, of which {counts.turned:,} turn a verdict."
    )
    vouch = f"To store a row as it stands, empty its cell in the column `{REPORTED}`."
    if counts.overruled:
        rows = counted(counts.overruled, "unchanged row")
        print_safely(f"The labels that were stored before are kept against {rows}. {vouch}")
    elif not counts.stored:
        print_safely(f"A row that still has the report's verdict is no label. {vouch}")
    if counts.unfinished:
        labels = counted(counts.unfinished, "label")
        logger.warning("Not stored: %s on unfinished answers, which are never scored.", labels)
