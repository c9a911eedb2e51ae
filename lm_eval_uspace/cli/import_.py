"""`uspace import PATH...`"""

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
    add = parser.add_argument
    about = "the authors' trace files, saved chat completions or logged samples; or their folder"
    add("paths", nargs="+", type=path_of, metavar="PATH", help=about)
    add("--tasks", metavar="TASK", help="the one task whose items the answers name by id")
    about = "as for lm_eval; pretrained=WEIGHTS replays the answers, and run_dir says where they go"
    add("--model_args", default="", help=about)
    add("--gen_kwargs", default="", help="as for lm_eval, where the files do not say")
    add("--metadata", type=json.loads, default={}, help="as for lm_eval")
    add("--system_instruction", help="as for lm_eval, if the answers were generated with one")
    add("--seed", type=int, default=1234, help="for files that name none (default: 1234)")
    about = (
        "the batch was for only some of the task's items, so those that it lacks are not missing"
    )
    add("--subset", action="store_true", help=about)


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.seed < 2**32:
        raise UspaceError(f"--seed {args.seed} is not valid: give a whole number below 2**32.")
    check_metadata(args.metadata)
    model_args = parse_args(args.model_args)
    root = path_of(str(model_args.pop("run_dir", "uspace_runs")))
    shard = Shard.parse(model_args.pop("shard", None))
    found = find_answers(args.paths, args.tasks, args.metadata, args.seed)
    recorders: dict[str, Any] = {}
    metrics = (name for saved in found for item in saved.logged.values() for name in item.verdicts)
    check_grading(args.metadata.get("grading"), [*RULES, *metrics])
    # All that can be known without the weights is checked before anything is written.
    setups = {}
    for saved in found:
        source = FileSource(saved, model_args, recorders)
        setups[source] = source.setup(parse_args(args.gen_kwargs), args.system_instruction)
        answered = replace(saved.task, items=[answer.item for answer in saved.answers])
        source.check(setups[source], requests_for(answered))
    folders = []
    for source, setup in setups.items():
        for recorder in [one for one in recorders.values() if one is not source.recorder]:
            recorder.unload()
        folders.append(str(_import(source, setup, root, args.subset, shard).path))
    print_safely(f"Next: {shlex.join(['uspace', 'report', *dict.fromkeys(folders)])}")
    return 0


def _import(
    source: FileSource, setup: Setup, root: Path, is_subset: bool, shard: Shard | None
) -> Run:
    saved, items = source.saved, [answer.item for answer in source.saved.answers]
    run = open_run(root, source, source.settings(setup))
    cell = open_cell(run, saved.task, saved.seed)
    failed = list(saved.failed)
    if saved.is_batch and not is_subset:
        failed += _absent(saved.task, cell, {one.id for one in (*items, *failed)})
    every = shuffled(item.id for item in (*items, *failed))
    own = set(shard.of(every) if shard else every)
    items = [item for item in items if item.id in own]
    failed = [item for item in failed if item.id in own and not cell.trace_path(item.id).exists()]
    if saved.task.name == NO_TASK.name:  # Its items are whichever have been imported.
        cell = replace(cell, items=replace(cell.items, size=len(cell.planned() | set(every))))
    if shard:
        cell.plan(own)
        shard.note(cell, [*own], len(every))
    new = [item for item in items if not cell.trace_path(item.id).exists()]
    try:
        fill(source, setup, run, {cell: [*items, *failed]})
    except MissingAnswersError as error:
        if any(request.item.id in source.answers for request in error.requests):
            raise
    absent, retokenised = dict[str, str](), 0
    for trace in (cell.read(item.id) for item in new):
        absent |= absent_scores(trace)
        retokenised += trace.retokenised
    counts = f"{len(new):,} imported, {len(items) - len(new):,} already there"
    said = [f"{saved.model}, {cell.name}: {counts}."]
    if retokenised:
        said.append(f"{retokenised:,} came as text and were tokenised again, and are marked so.")
    if failed:
        said.append(
            f"{len(failed):,} requests have no whole answer, such as {failed[0].id}, and count as "
            "missing until you send them again and import the replies."
        )
    if {item.id for item in failed} - {item.id for item in saved.failed}:
        said.append("If some were never asked, import into a new run_dir with --subset.")
    print_safely(printable(" ".join([*said, *absence_sentences(absent)])))
    return run


def _absent(task: TaskItems, cell: Cell, named: set[str]) -> list[Item]:
    """The items that a batch's output lacks. Hosts list those that expired in another file."""
    served = list(task.items)
    absent = [one for one in served if one.id not in named and not cell.trace_path(one.id).exists()]
    # Those after a beginning of the shuffled order were left out on purpose, as by --limit.
    return [] if absent == served[len(served) - len(absent) :] else absent
