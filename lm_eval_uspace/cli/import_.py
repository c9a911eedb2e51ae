"""`uspace import PATH...`: make run folders from answers that were generated elsewhere.

The files can be the paper's trace files, saved chat completions, such as the output of a provider's
batch job, or lm-eval's logged samples. The answers of one model to one task under one seed become
one `FileSource`, which fills a cell as any other source would. If `--model_args` names the
weights, the answers are also replayed to compute their signals.

The underscore in this module's name is there because `import` is a Python keyword.
"""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_eval_uspace.cli.reading import path_of
from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tasks import TaskItems, check_metadata
from lm_eval_uspace.grading.grader import check_grading, open_cell
from lm_eval_uspace.grading.rules import RULES
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.scores.registry import absence_sentences, absent_scores
from lm_eval_uspace.sources.files.finding import find_answers
from lm_eval_uspace.sources.files.from_completions import NO_TASK
from lm_eval_uspace.sources.files.source import FileSource
from lm_eval_uspace.sources.fill import MissingAnswersError, fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import requests_for
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "paths",
        nargs="+",
        type=path_of,
        metavar="PATH",
        help="the authors' trace files, saved chat completions or logged samples; or their folder",
    )
    parser.add_argument(
        "--tasks", metavar="TASK", help="the one task whose items the answers name by id"
    )
    parser.add_argument(
        "--model_args",
        default="",
        help="as for lm_eval; pretrained=WEIGHTS replays the answers, and run_dir says where they "
        "go",
    )
    parser.add_argument(
        "--gen_kwargs", default="", help="as for lm_eval, where the files do not say"
    )
    parser.add_argument("--metadata", type=json.loads, default={}, help="as for lm_eval")
    parser.add_argument(
        "--system_instruction", help="as for lm_eval, if the answers were generated with one"
    )
    parser.add_argument(
        "--seed", type=int, default=1234, help="for files that name none (default: 1234)"
    )
    parser.add_argument(
        "--subset",
        action="store_true",
        help="the batch was for only some of the task's items, so those that it lacks are not "
        "missing",
    )


def run(args: argparse.Namespace) -> int:
    """Import the answers, and return the exit status."""
    if not 0 <= args.seed < 2**32:
        raise UspaceError(f"--seed {args.seed} is not valid: give a whole number below 2**32.")
    check_metadata(args.metadata)
    model_args = parse_args(args.model_args)
    run_dir = path_of(str(model_args.pop("run_dir", "uspace_runs")))
    shard = Shard.parse(model_args.pop("shard", None))
    answer_sets = find_answers(args.paths, args.tasks, args.metadata, args.seed)

    # Logged samples bring their task's own metrics, and `grading` may name one of those.
    grading_names = list(RULES)
    for saved in answer_sets:
        for logged_item in saved.logged.values():
            grading_names += logged_item.verdicts
    check_grading(args.metadata.get("grading"), grading_names)

    # Check all that can be known without the weights, before anything is written.
    recorders: dict[str, Any] = {}  # The sources fill this, and share a recorder for each model.
    setups = {}
    for saved in answer_sets:
        source = FileSource(saved, model_args, recorders)
        setups[source] = source.setup(parse_args(args.gen_kwargs), args.system_instruction)
        answered_part = replace(saved.task, items=[answer.item for answer in saved.answers])
        source.check(setups[source], requests_for(answered_part))

    folders = []
    for source, setup in setups.items():
        for recorder in recorders.values():  # Keep only one model's weights in memory.
            if recorder is not source.recorder:
                recorder.unload()
        imported_run = _import_cell(source, setup, run_dir, shard, is_subset=args.subset)
        if str(imported_run.path) not in folders:
            folders.append(str(imported_run.path))
    print_safely(f"Next: {shlex.join(['uspace', 'report', *folders])}")
    return 0


def _import_cell(
    source: FileSource, setup: Setup, run_dir: Path, shard: Shard | None, *, is_subset: bool
) -> Run:
    """Store one source's answers in their cell, print what happened, and return the run."""
    saved = source.saved
    target_run = open_run(run_dir, source, source.settings(setup))
    cell = open_cell(target_run, saved.task, saved.seed)

    answered = [answer.item for answer in saved.answers]
    failed = list(saved.failed)  # The items that were asked, but have no whole answer.
    if saved.is_batch and not is_subset:
        ids_in_files = {item.id for item in answered + failed}
        failed += _items_lost_from_batch(saved.task, cell, ids_in_files)

    all_ids = shuffled(item.id for item in answered + failed)
    shard_ids = set(shard.select(all_ids) if shard else all_ids)
    answered = [item for item in answered if item.id in shard_ids]
    failed = [item for item in failed if item.id in shard_ids and not _has_trace(cell, item)]
    if saved.task.name == NO_TASK.name:
        # Answers that belong to no task have no fixed set of items. It grows with each import.
        size = len(cell.planned() | set(all_ids))
        cell = replace(cell, items=replace(cell.items, size=size))
    if shard:
        cell.plan(shard_ids)
        shard.note(cell, list(shard_ids), len(all_ids))

    new_items = [item for item in answered if not _has_trace(cell, item)]
    try:
        # The failed items are asked for too, so that the cell records them as missing.
        fill(source, setup, target_run, {cell: answered + failed})
    except MissingAnswersError as error:
        # That is expected for the failed items, but not for one whose answer is in the files.
        if any(request.item.id in source.answers for request in error.requests):
            raise
    _print_outcome(source, cell, new_items, failed, n_already_there=len(answered) - len(new_items))
    return target_run


def _print_outcome(
    source: FileSource,
    cell: Cell,
    new_items: list[Item],
    failed: list[Item],
    *,
    n_already_there: int,
) -> None:
    """Print one line on what was imported into a cell, and on what it lacks."""
    absence_reasons: dict[str, str] = {}
    n_retokenised = 0
    for item in new_items:
        trace = cell.read(item.id)
        absence_reasons.update(absent_scores(trace))
        n_retokenised += trace.retokenised

    counts = f"{len(new_items):,} imported, {n_already_there:,} already there"
    sentences = [f"{source.saved.model}, {cell.name}: {counts}."]
    if n_retokenised:
        sentences.append(
            f"{n_retokenised:,} came as text and were tokenised again, and are marked so."
        )
    if failed:
        sentences.append(
            f"{len(failed):,} requests have no whole answer, such as {failed[0].id}, and count as "
            "missing until you send them again and import the replies."
        )
    failed_in_files = {item.id for item in source.saved.failed}
    if any(item.id not in failed_in_files for item in failed):
        sentences.append("If some were never asked, import into a new run_dir with --subset.")
    sentences += absence_sentences(absence_reasons)
    print_safely(printable(" ".join(sentences)))


def _items_lost_from_batch(task: TaskItems, cell: Cell, ids_in_files: set[str]) -> list[Item]:
    """Return the task's items that a batch job's output does not mention, and that have no trace.

    A provider lists the requests that expired in a separate file, so the output simply lacks them.
    """
    items = list(task.items)
    absent = [item for item in items if item.id not in ids_in_files and not _has_trace(cell, item)]
    # If exactly the last items are absent, the batch was cut short on purpose, as by --limit. A
    # task's order is shuffled, so the first items are a fair sample.
    last_items = items[len(items) - len(absent) :]
    return [] if absent == last_items else absent


def _has_trace(cell: Cell, item: Item) -> bool:
    return cell.trace_path(item.id).exists()
