"""`uspace score FOLDER --add NAME,...`"""

import argparse
import logging
from functools import partial
from pathlib import Path

from lm_eval_uspace.analysis.scored import NOT_SCORES
from lm_eval_uspace.cli.reading import comma_list
from lm_eval_uspace.console import say
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading.grader import check_stored
from lm_eval_uspace.scores.baselines.method import Method, baselines
from lm_eval_uspace.scores.baselines.own_score import OwnScore
from lm_eval_uspace.scores.baselines.plan import Plan
from lm_eval_uspace.scores.baselines.scoring import Scoring, whole_number
from lm_eval_uspace.scores.registry import SCORES, free_scores
from lm_eval_uspace.store.added import added_scores
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, load_runs
from lm_eval_uspace.store.verdicts import VerdictStore

logger = logging.getLogger(__name__)

METHODS = baselines()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="a run folder, or the folder above several")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument(
        "--add",
        type=comma_list,
        action="extend",
        metavar="NAME,...",
        help=f"any of {', '.join(METHODS)}; or your own, as file.py:function or module:function",
    )
    action.add_argument(
        "--remove",
        type=comma_list,
        action="extend",
        metavar="NAME,...",
        help="take added scores out of the run; --add brings a baseline back at no cost",
    )
    add("--limit", type=partial(whole_number, 1), metavar="N", help="N items of each task and seed")
    add("--tasks", type=comma_list, metavar="TASK,...", help="only these tasks")
    add("--seeds", type=comma_list, metavar="SEED,...", help="only these seeds")
    add(
        "--model_args",
        default="",
        metavar="KEY=VALUE,...",
        help="where the run's model is now, or how to run it: pretrained, device, batch_size, ...",
    )
    add("--dry_run", action="store_true", help="print the cost, and change nothing")
    add("--samples", type=partial(whole_number, 2), default=10, metavar="M", help="default: 10")
    add(
        "--grading",
        metavar="RULE",
        help="for labels, and for reading letters and maths from samples: one of our rules, or a "
        "stock task's metric,filter (default: what the run recorded)",
    )
    for name, method in METHODS.items():
        method.add_arguments(parser.add_argument_group(f"for {name}"))


def run(args: argparse.Namespace) -> int:
    if args.remove:
        return _remove(args)
    if unknown := [name for name in args.add if name not in METHODS and ":" not in name]:
        raise UspaceError(
            f"There is no method {unknown[0]!r}. Choose from {', '.join(METHODS)}, or give your "
            "own as file.py:function. The single-pass scores are in every report already."
        )
    if args.train_task and "feature_gaps" not in args.add:
        raise UspaceError("--train_task is for feature_gaps. Drop it, or put that in --add.")
    chosen = _choose_cells(load_runs(args.folder), args.tasks, args.seeds)
    store = VerdictStore(run for run, _ in chosen)
    check_stored(args.grading, [cell for _, cells in chosen for cell in cells], store)
    for note in filter(None, (run.strays_note() for run, _ in chosen)):
        logger.warning("%s", note)
    scorings = [Scoring(run, cells, args) for run, cells in chosen]
    plans = [Plan(scoring, _methods(scoring, args.add)) for scoring in scorings]
    for plan in plans:
        say(plan.describe())
    if not any(cases for scoring in scorings for cases in scoring.cases.values()):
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
    say(f"Next: uspace report {args.folder}")
    return 1 if failed else 0


def _remove(args: argparse.Namespace) -> int:
    chosen = _choose_cells(load_runs(args.folder), args.tasks, args.seeds)
    every = [added for _, cells in chosen for cell in cells for added in added_scores(cell)]
    having = {name: [a for a in every if name in (a.method, *a.scores)] for name in args.remove}
    if absent := [name for name, own in having.items() if not own]:
        raise UspaceError(
            f"No score named {absent[0]!r} was added here, and the single-pass scores always stay. "
            f"Those that can go: {', '.join(sorted({added.method for added in every})) or 'none'}."
        )
    for own in having.values():
        for added in () if args.dry_run else own:
            added.withdraw()
        verb = "would be" if args.dry_run else "is"
        say(f"{', '.join(own[0].scores)} {verb} taken out of {args.folder}.")
    return 0


def _methods(scoring: Scoring, names: list[str]) -> list[Method]:
    taken = {
        *NOT_SCORES,
        *METHODS,
        *free_scores(),
        *(name for name in SCORES if SCORES[name].method),
    }
    own = [OwnScore(scoring, name) for name in dict.fromkeys(names) if name not in METHODS]
    for score in own:
        if score.name.lower() in taken:
            raise UspaceError(f"The name {score.name} is taken. Give your function another.")
        taken.add(score.name.lower())
    return [*own, *(METHODS[name](scoring) for name in dict.fromkeys(names) if name in METHODS)]


def _choose_cells(
    runs: list[Run], tasks: list[str] | None, seeds: list[str] | None
) -> list[tuple[Run, list[Cell]]]:
    found = [(run, run.cells()) for run in runs]
    for name, wanted in (("task", tasks), ("seed", seeds)):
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
