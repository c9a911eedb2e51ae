"""`uspace grade FOLDER --rule RULE`, or `--labels FILE`"""

import argparse
import logging
import shlex
from collections import Counter
from itertools import islice
from pathlib import Path

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading.judge import DEFAULT_JUDGE, judge_all, open_judge
from lm_eval_uspace.grading.labels import read_labels
from lm_eval_uspace.grading.outcome import outcome, store, stored_outcome, unfit
from lm_eval_uspace.grading.rules import JUDGE, LABELS, RULES
from lm_eval_uspace.grading.task_verdicts import under_labels
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.progress import Progress
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, load_runs
from lm_eval_uspace.words import count

logger = logging.getLogger(__name__)

GROUP = 32
"""Answers are judged, and stored, this many at a time."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a run folder, or the folder above several"
    parser.add_argument("folder", type=Path, metavar="FOLDER", help=about)
    source = parser.add_mutually_exclusive_group(required=True)
    rules = [name for name in RULES if name != LABELS]
    source.add_argument("--rule", choices=rules, help="store this rule's verdicts")
    about = "a report's answers.csv, or some of its rows, with your own `correct`"
    source.add_argument("--labels", type=Path, metavar="FILE", help=about)
    parser.add_argument(
        "--judge",
        metavar="MODEL",
        help="an entailment or chat model: a folder, a hub name, name@revision, or a server as "
        "base_url=URL,model=NAME "
        f"(default: {DEFAULT_JUDGE})",
    )


def run(args: argparse.Namespace) -> int:
    if args.judge and args.rule != JUDGE:
        raise UspaceError("--judge is for --rule judge. Drop it, or choose that rule.")
    runs, failed = load_runs(args.folder), 0
    if args.labels:
        _store_labels(args.labels.expanduser(), runs)
    else:
        failed = sum(_grade(cell, args.rule, args.judge) for cell in _our_cells(runs))
    if failed:
        logger.warning(
            "%s got no stored verdict. The same command tries again.", count(failed, "answer")
        )
    report = ["uspace", "report", str(args.folder), "--grading", args.rule or LABELS]
    print(f"Next: {shlex.join(report)}")
    return 1 if failed else 0


def _our_cells(runs: list[Run]) -> list[Cell]:
    cells = [cell for run in runs for cell in run.cells()]
    ours = [cell for cell in cells if not cell.items.is_stock]
    if not ours:
        raise UspaceError(
            "Our rules need a uspace task's golds, and there is none here. A stock task is graded "
            "by its own metrics, or by --labels."
        )
    for task in dict.fromkeys(cell.task for cell in cells if cell.items.is_stock):
        logger.warning("%s is passed over: a stock task is graded by its own metrics.", task)
    return ours


def _grade(cell: Cell, rule: str, judge: str | None) -> int:
    """Returns the number of failures."""
    waiting, tally = {}, Counter[str]()
    for trace in cell.traces():
        by = open_judge(judge).name if rule == JUDGE and trace.item.kind == "short" else ""
        if unfit(trace) or not trace.item.has_gold:
            tally["without an answer or a gold"] += 1
        elif (stored := stored_outcome(cell, trace, rule)) and stored.by == by:
            tally["already done"] += 1
        else:
            waiting[trace.item_id] = by
    ids, name = iter(waiting), f"{cell.task}, seed {cell.seed}"
    with Progress(f"Grading {name}", len(waiting)) as progress:
        while traces := [cell.read(id_) for id_ in islice(ids, GROUP)]:
            if rule == JUDGE:
                verdicts = judge_all([(one.answer, one.item.as_gold) for one in traces], judge)
            else:
                verdicts = [one.item.grade(one.answer, rule) for one in traces]
            for trace, verdict in zip(traces, verdicts, strict=True):
                store(cell, trace, rule, verdict, waiting[trace.item_id])
                word = {True: "right", False: "wrong", None: "no answer"}[verdict.correct]
                tally["failed" if verdict.problem else word] += 1
                progress.finish_one()
    print(f"{name}: {', '.join(f'{n:,} {what}' for what, n in tally.items()) or 'no trace yet'}.")
    return tally["failed"]


def _store_labels(path: Path, runs: list[Run]) -> None:
    labels, turned, unused = read_labels(path, runs), 0, 0
    rules = {cell: under_labels(cell) for cell in {label.cell for label in labels}}
    for label in labels:
        trace = label.cell.read(label.item_id)
        if unfit(trace):
            unused += 1
            continue
        before = outcome(trace, rules[label.cell], label.cell)
        turned += before.correct not in (None, label.correct)
        verdict = Verdict(
            before.prediction, label.correct, reason=f"line {label.line} of {path.name}"
        )
        store(label.cell, trace, LABELS, verdict, path.name)
    print(f"Stored {count(len(labels) - unused, 'label')}, of which {turned:,} turn a verdict.")
    if unused:
        logger.warning(
            "Not stored: %s on unfinished answers, which are never scored.", count(unused, "label")
        )
