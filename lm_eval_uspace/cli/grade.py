"""`uspace grade`: store verdicts in run folders, from a grading rule or from the user's labels.

`--rule RULE` grades every answer that has no verdict by that rule yet. This is mainly for the
judge, which is too slow to run in every report. `--labels FILE` stores the verdicts from a report's
answers.csv that the user has edited. `--history` only prints the labels that were ever stored.
"""

import argparse
import csv
import io
import logging
import shlex
from collections import Counter
from pathlib import Path

from lm_eval_uspace.cli.arguments import add_encoding_argument
from lm_eval_uspace.grading.grader import Grader, check_grading_is_available, judge_name
from lm_eval_uspace.grading.judge import DEFAULT_JUDGE
from lm_eval_uspace.grading.label_history import HISTORY_COLUMNS, WITHDRAW, history_rows
from lm_eval_uspace.grading.labels import REPORTED_COLUMN, LabelCounts, store_labels
from lm_eval_uspace.grading.rules import JUDGE, RULES
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, load_runs
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.console import Progress, print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import counted

logger = logging.getLogger(__name__)

BATCH_SIZE = 32
"""Answers are graded, and their verdicts stored, this many at a time."""
_GRADING_ERROR = "failed"
"""The summary's word for an answer whose grading ended in an error, such as a timeout.

This is not a *failed answer*, which is one that the model did not complete.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="FOLDER",
        help="run folders, or the folders above them",
    )
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--rule", choices=RULES, help="store this rule's verdicts")
    action.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a report's answers.csv, or some of its rows, with your own `correct`: 1, 0, or "
        f"`{WITHDRAW}` to take a label away",
    )
    action.add_argument(
        "--history",
        action="store_true",
        help="print all labels as CSV, also those that were replaced or withdrawn",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="for --labels: when storing a file again, also restore those of its labels that a "
        "later file changed or withdrew",
    )
    parser.add_argument(
        "--judge",
        metavar="MODEL",
        help="an entailment or chat model: a folder, a hub name, name@revision, or a server as "
        f"base_url=URL,model=NAME (default: {DEFAULT_JUDGE})",
    )
    parser.add_argument(
        "--grading",
        metavar="RULE",
        help="for --labels: the grading rule of the report that wrote the file, needed only if "
        "the file has no column `reported`",
    )
    add_encoding_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Store the verdicts. Return 1 if some answers could not be graded, and otherwise 0."""
    if args.judge and args.rule != JUDGE:
        raise UspaceError("--judge is for --rule judge. Drop it, or choose that rule.")
    if args.grading and not args.labels:
        raise UspaceError("--grading is for --labels. To grade by a rule, give --rule alone.")
    if args.force and not args.labels:
        raise UspaceError("--force is for --labels. Drop it.")
    runs: list[Run] = []
    for folder in args.folders:
        runs += load_runs(folder)

    if args.history:
        _print_history(runs)
        return 0
    n_errors = 0
    if args.labels:
        _store_labels(args, runs)
    else:
        n_errors = _grade_runs(runs, args.rule, args.judge)
    if n_errors:
        logger.warning(
            "%s got no stored verdict. The same command tries again.", counted(n_errors, "answer")
        )

    next_command = ["uspace", "report", *map(str, args.folders)]
    if args.rule:
        next_command += ["--grading", args.rule]
    print_safely(f"Next: {shlex.join(next_command)}")
    return 1 if n_errors else 0


def _cells_of(runs: list[Run]) -> list[Cell]:
    cells: list[Cell] = []
    for stored_run in runs:
        cells += stored_run.cells()
    return cells


def _grade_runs(runs: list[Run], rule: str, judge: str | None) -> int:
    """Grade every cell that the rule applies to, and return the number of grading errors.

    `judge` is the model that `--judge` names, or None for the default model.
    """
    store = VerdictStore(runs)
    graders = {cell: Grader([cell], store) for cell in _cells_of(runs)}
    gradable_cells = []
    skipped_tasks = []
    for cell, grader in graders.items():
        has_generated_answers = not cell.run.settings.is_option_ranking_run
        # `grader.rules` lists the string rules if the task is ours, or else the task's own metrics.
        # It never lists the judge, which can grade the generated answers of any task.
        if rule in grader.rules or (rule == JUDGE and has_generated_answers):
            gradable_cells.append(cell)
        elif cell.task not in skipped_tasks:
            skipped_tasks.append(cell.task)

    reason = (
        "a built-in task has its own metrics, and only its generated answers can go to the judge"
    )
    if not gradable_cells:
        raise UspaceError(f"Nothing here can be graded by {rule}: {reason}.")
    for task in skipped_tasks:
        logger.warning("%s is passed over: %s.", task, reason)
    n_errors = 0
    for cell in gradable_cells:
        n_errors += _grade_cell(cell, graders[cell], rule, judge)
    return n_errors


def _grade_cell(cell: Cell, grader: Grader, rule: str, judge: str | None) -> int:
    """Grade a cell's ungraded answers, print a summary, and return the number of grading errors."""
    outcomes: Counter[str] = Counter()
    pending_ids = []  # Only the ids, since a whole cell's traces can be too large for memory.
    for trace in cell.traces():
        # Only the judge rule uses a model, and only for items of the kind `short`. `grader.known`
        # ignores the verdicts of other judge models, so a new `--judge` grades such items again.
        judge_model = judge_name(trace.item, judge) if rule == JUDGE else ""
        if trace.failure_status or not trace.item.golds:
            outcomes["without an answer or a reference answer"] += 1
        elif grader.known(rule, cell, trace, judge_model):
            # The verdict may be stored only in a sibling run that has the same answer. `copy_into`
            # copies such verdicts into this cell's run, so that the run can be read alone.
            grader.store.copy_into(cell, trace)
            outcomes["already done"] += 1
        else:
            pending_ids.append(trace.item_id)

    with Progress(f"Grading {cell.name}", len(pending_ids)) as progress:
        for start in range(0, len(pending_ids), BATCH_SIZE):
            traces = [cell.read(item_id) for item_id in pending_ids[start : start + BATCH_SIZE]]
            for verdict in grader.grade(rule, cell, traces, judge):
                outcomes[_outcome(verdict)] += 1
                progress.finish_one()

    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
    print_safely(f"{cell.name}: {summary or 'no trace yet'}.")
    return outcomes[_GRADING_ERROR]


def _outcome(verdict: Verdict) -> str:
    """Return the verdict's category in the printed summary."""
    if verdict.problem:
        return _GRADING_ERROR
    if verdict.is_undecided:
        return "undecided"
    if verdict.correct is None:
        return "no answer"
    return "right" if verdict.correct else "wrong"


def _store_labels(args: argparse.Namespace, runs: list[Run]) -> None:
    """Store the labels from the file that `--labels` names, and say what became of its rows."""
    store = VerdictStore(runs)
    check_grading_is_available(args.grading, _cells_of(runs), store)
    counts = store_labels(
        args.labels.expanduser(),
        runs,
        store,
        encoding=args.encoding,
        report_grading=args.grading,
        force=args.force,
    )
    for sentence in _describe_counts(counts):
        print_safely(sentence)
    if counts.on_failed_answers:
        labels = counted(counts.on_failed_answers, "label")
        logger.warning("Not stored: %s on failed answers, which are never scored.", labels)
    # An *unsettled* label comes from an older release, which stored too little detail to tell
    # which answer the label is about.
    store.labels.warn_of_unsettled()


def _describe_counts(counts: LabelCounts) -> list[str]:
    """Return the sentences that say what a file changed, and why its other rows changed nothing.

    Each row has the user's verdict in `correct`, and the report's verdict in `REPORTED_COLUMN`.
    A row is *edited* if these two columns differ, and only edited rows are stored as labels. To
    confirm the report's verdict, a user therefore clears `REPORTED_COLUMN`.
    """
    sentences = []
    only_withdraws = counts.withdrawn and not counts.stored
    if not only_withdraws:
        verb = "disagrees" if counts.contradicting == 1 else "disagree"
        sentences.append(
            f"Stored {counted(counts.stored, 'label')}, of which {counts.contradicting:,} {verb} "
            "with the grading rule."
        )
    if counts.reversed:
        sentences.append(f"This file reversed {counted(counts.reversed, 'earlier label')}.")
    if counts.withdrawn:
        sentences.append(f"This file withdrew {counted(counts.withdrawn, 'label')}.")
    if counts.reversed or counts.withdrawn:
        sentences.append("All earlier labels are kept, and --history lists them.")
    if counts.repeated:  # Rows that were stored before, or that have no label to withdraw.
        sentences.append(f"There was nothing new in {counted(counts.repeated, 'row')}.")
    if counts.outdated:
        sentences.append(
            f"Not stored again: {counted(counts.outdated, 'label')} that this file had before, and "
            "that a later file changed or withdrew. To go back to this file's labels, add --force."
        )

    hint = f"To store an unchanged row, clear its value in the column `{REPORTED_COLUMN}`."
    # Edited rows on failed answers are not counted here. The caller warns of those.
    n_edited_rows = counts.stored + counts.withdrawn + counts.repeated + counts.outdated
    if counts.overruled:  # Unedited rows that contradict a label which was stored earlier.
        rows = counted(counts.overruled, "unchanged row")
        sentences.append(
            f"In {rows}, the report's verdict differs from a stored label, and the label is kept. "
            f"{hint}"
        )
    elif not n_edited_rows:
        sentences.append(f"Only rows whose `correct` you changed are stored as labels. {hint}")
    return sentences


def _print_history(runs: list[Run]) -> None:
    """Print the history of the runs' labels as a CSV table."""
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(HISTORY_COLUMNS)
    writer.writerows(history_rows(_cells_of(runs), VerdictStore(runs).labels))
    print_safely(table.getvalue().removesuffix("\n"))
