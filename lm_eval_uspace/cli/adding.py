"""What `uspace score` and `uspace study` share: choosing traces, and going through a plan."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lm_eval_uspace.cli.reading import comma_list
from lm_eval_uspace.grading.grader import check_stored
from lm_eval_uspace.scores.baselines.context import ScoringContext, whole_number
from lm_eval_uspace.scores.baselines.method import ScoringMethod
from lm_eval_uspace.scores.baselines.plan import ScoringPlan
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, load_runs
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="a run folder, or the folder above several")
    add("--limit", type=partial(whole_number, 1), metavar="N", help="N items of each task and seed")
    add("--tasks", type=comma_list, metavar="TASK,...", help="only these tasks")
    add("--seeds", type=comma_list, metavar="SEED,...", help="only these seeds")
    add(
        "--model_args",
        default="",
        metavar="KEY=VALUE,...",
        help="where the run's model is now, or how to run it: pretrained, device, shard=I/N, ...",
    )
    add("--dry_run", action="store_true", help="print the cost, and change nothing")


def add_to_runs(
    args: argparse.Namespace, methods: Callable[[ScoringContext], list[ScoringMethod]]
) -> int:
    """Say what it costs, and do it. Returns the exit status."""
    # Options that were ranked by likelihood leave no answer to read.
    chosen = [one for one in choose_cells(args) if not one[0].settings.of_choices]
    store = VerdictStore(run for run, _ in chosen)
    check_stored(args.grading, [cell for _, cells in chosen for cell in cells], store)
    for note in filter(None, (run.strays_note() for run, _ in chosen)):
        logger.warning("%s", note)
    scorings = [ScoringContext(run, cells, args) for run, cells in chosen]
    plans = [ScoringPlan(scoring, methods(scoring)) for scoring in scorings]
    for plan in plans:
        print_safely(plan.describe())
    if not any(own for one in scorings for own in (*one.cases.values(), *one.of_others.values())):
        raise UspaceError("No trace here is finished. `uspace report` shows their statuses.")
    if args.dry_run:
        return 0
    for plan in plans:
        plan.check()
    if failed := sum(plan.run() for plan in plans):
        logger.warning(
            "%d values are missing, for the reasons above. The rest are saved: the same command "
            "tries the missing ones again.",
            failed,
        )
    print_safely(f"Next: uspace report {args.folder}")
    return 1 if failed else 0


def choose_cells(args: argparse.Namespace) -> list[tuple[Run, list[Cell]]]:
    found = [(run, run.cells()) for run in load_runs(args.folder)]
    for name, wanted in (("task", args.tasks), ("seed", args.seeds)):
        if wanted is None:
            continue
        present = {str(getattr(cell, name)) for _, cells in found for cell in cells}
        if absent := [one for one in wanted if one not in present]:
            raise UspaceError(
                f"There are no traces of the {name} {absent[0]} here. Choose --{name}s from: "
                f"{', '.join(sorted(present))}."
            )
        found = [(run, [c for c in own if str(getattr(c, name)) in wanted]) for run, own in found]
    return [(run, cells) for run, cells in found if cells]
