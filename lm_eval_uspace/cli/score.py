"""`uspace score FOLDER --add NAME,...`"""

import argparse
from functools import partial

from lm_eval_uspace.analysis.scored import NOT_SCORES
from lm_eval_uspace.cli.adding import add_to_runs, add_trace_arguments, choose_cells
from lm_eval_uspace.cli.reading import comma_list
from lm_eval_uspace.scores.baselines.context import ScoringContext, whole_number
from lm_eval_uspace.scores.baselines.method import ScoringMethod, baselines
from lm_eval_uspace.scores.baselines.samples import USUAL_SAMPLES
from lm_eval_uspace.scores.baselines.user_score import UserScore
from lm_eval_uspace.scores.registry import SCORES, free_scores
from lm_eval_uspace.store.shard import whole_of
from lm_eval_uspace.store.stored_scores import stored_scores
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError

METHODS = baselines()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_trace_arguments(parser)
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
    add(
        "--samples",
        type=partial(whole_number, 2),
        default=USUAL_SAMPLES,
        metavar="M",
        help="default: %(default)s",
    )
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
    return add_to_runs(args, partial(_methods, names=args.add))


def _remove(args: argparse.Namespace) -> int:
    chosen = choose_cells(args)
    every = [added for _, cells in chosen for cell in cells for added in stored_scores(cell)]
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
        print_safely(f"{', '.join(own[0].scores)} {verb} taken out of {args.folder}.")
    return 0


def _methods(scoring: ScoringContext, names: list[str]) -> list[ScoringMethod]:
    is_part = scoring.shard or any(whole_of([c]) > len(c.planned()) for c in scoring.cases)
    if is_part and (fitted := [n for n in names if n in METHODS and METHODS[n].supervised]):
        raise UspaceError(
            f"{fitted[0]} is fitted on all answers together, so it cannot be sharded. Once all "
            "shards have ended, copy any separate run_dirs into one, and add it there in one job "
            "without shard."
        )
    taken = {
        *NOT_SCORES,
        *METHODS,
        *free_scores(),
        *(name for name in SCORES if SCORES[name].method),
    }
    own = [UserScore(scoring, name) for name in dict.fromkeys(names) if name not in METHODS]
    for score in own:
        if score.name.lower() in taken:
            raise UspaceError(f"The name {score.name} is taken. Give your function another.")
        taken.add(score.name.lower())
    return [*own, *(METHODS[name](scoring) for name in dict.fromkeys(names) if name in METHODS)]
