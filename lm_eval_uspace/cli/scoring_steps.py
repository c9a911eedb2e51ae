"""The steps that `uspace score` and `uspace study` share, since both add results to stored runs.

Both commands take the same flags to choose traces. They make a plan for each run, print what it
will cost, and carry it out.
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.analysis.read.training_sample import training_sample
from lm_eval_uspace.cli.arguments import parse_comma_list
from lm_eval_uspace.grading.grader import check_grading_is_available
from lm_eval_uspace.scores.baselines.context import ScoringContext, parse_whole_number
from lm_eval_uspace.scores.baselines.method import ScoringMethod
from lm_eval_uspace.scores.baselines.plan import ScoringPlan
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, load_runs
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)


class RunSelection(NamedTuple):
    """A run, and those of its cells that the flags chose."""

    run: Run
    cells: list[Cell]


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags that choose the traces and say how to load their model."""
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="a run folder, or the folder above several"
    )
    parser.add_argument(
        "--limit",
        type=partial(parse_whole_number, 1),  # The 1 is the smallest number allowed.
        metavar="N",
        help="N items of each task and seed",
    )
    parser.add_argument(
        "--tasks", type=parse_comma_list, metavar="TASK,...", help="only these tasks"
    )
    parser.add_argument(
        "--seeds", type=parse_comma_list, metavar="SEED,...", help="only these seeds"
    )
    parser.add_argument(
        "--model_args",
        default="",
        metavar="KEY=VALUE,...",
        help="where the run's model is now, or how to run it: pretrained, device, shard=I/N, ...",
    )
    parser.add_argument("--dry_run", action="store_true", help="print the cost, and change nothing")


def run_scoring_methods(
    args: argparse.Namespace, make_methods: Callable[[ScoringContext], list[ScoringMethod]]
) -> int:
    """Print the cost of some scoring methods (baselines or studies), and apply them to the runs.

    Args:
        args: The command's parsed flags. Besides those of `add_trace_arguments`, they must include
            `grading`: the name of a grading rule, or None to keep each run's own rule. The scoring
            methods read their own flags from here too.
        make_methods: Returns the scoring methods to apply to one run.

    Returns:
        The exit status: 1 if any value could not be computed, and otherwise 0.
    """
    # Skip a run that only ranked multiple-choice options by likelihood, as it generated no answers.
    selections = [
        selection
        for selection in choose_cells(args)
        if not selection.run.settings.is_option_ranking_run
    ]
    store = VerdictStore(selection.run for selection in selections)
    # Raise an error if the `--grading` rule applies to none of the cells. Also raise one if the
    # rule needs labels, or a judge's verdicts, and the runs have stored none.
    check_grading_is_available(args.grading, all_cells(selections), store)
    for selection in selections:
        # A stray file or folder, such as `seed-1 (copy)`, looks like part of a run but is not read.
        warning = selection.run.describe_stray_files()
        if warning:
            logger.warning("%s", warning)

    # A context holds what the methods share within one run, such as the traces and the model. It
    # calls the function `training_sample` to select the answers that a baseline is trained on.
    contexts = [ScoringContext(run, cells, args, training_sample) for run, cells in selections]
    plans = [ScoringPlan(context, make_methods(context)) for context in contexts]
    for plan in plans:
        print_safely(plan.describe())
    if not any(_has_finished_traces(context) for context in contexts):
        raise UspaceError("No trace here is finished. `uspace report` shows their statuses.")
    if args.dry_run:
        return 0

    for plan in plans:  # Check every plan before any costly work starts.
        plan.check()
    n_failed = 0
    for plan in plans:
        # `plan.run` computes and stores the results, and returns how many it could not compute.
        n_failed += plan.run()
    if n_failed:
        logger.warning(
            "%d values are missing, for the reasons above. The rest are saved: the same command "
            "tries the missing ones again.",
            n_failed,
        )
    print_safely(f"Next: uspace report {args.folder}")
    return 1 if n_failed else 0


def _has_finished_traces(context: ScoringContext) -> bool:
    """Return whether a run has any trace to score, in this process's shard or in another.

    A trace is *finished* unless its answer failed, for example by being truncated. We count the
    other shards too, because one shard may by chance have nothing to score, which is no error.
    """
    # `refs_by_cell` lists each cell's finished traces that belong to this shard.
    has_traces_in_this_shard = any(context.refs_by_cell.values())
    # Only the ids of the other shards' items are known. We assume that their traces are finished.
    has_items_in_other_shards = any(context.other_shards_ids.values())
    return has_traces_in_this_shard or has_items_in_other_shards


def choose_cells(args: argparse.Namespace) -> list[RunSelection]:
    """Return the cells that match `--tasks` and `--seeds`, for each run that has such a cell."""
    selections = [RunSelection(run, run.cells()) for run in load_runs(args.folder)]
    if args.tasks is not None:
        selections = _keep_matching(selections, "task", args.tasks)
    if args.seeds is not None:
        selections = _keep_matching(selections, "seed", args.seeds)
    return [selection for selection in selections if selection.cells]


def all_cells(selections: list[RunSelection]) -> list[Cell]:
    """Return the chosen cells of all runs as one list."""
    cells = []
    for selection in selections:
        cells += selection.cells
    return cells


def _keep_matching(
    selections: list[RunSelection], attribute: str, wanted: list[str]
) -> list[RunSelection]:
    """Keep the cells whose `attribute`, "task" or "seed", has one of the wanted values.

    Raises:
        UspaceError: If a wanted value occurs in none of the cells.
    """
    available = {str(getattr(cell, attribute)) for cell in all_cells(selections)}
    for value in wanted:
        if value not in available:
            raise UspaceError(
                f"There are no traces of the {attribute} {value} here. Choose --{attribute}s from: "
                f"{', '.join(sorted(available))}."
            )
    narrowed = []
    for run, cells in selections:
        matching_cells = [cell for cell in cells if str(getattr(cell, attribute)) in wanted]
        narrowed.append(RunSelection(run, matching_cells))
    return narrowed
