"""`uspace score FOLDER`: add baselines or the user's own scores to stored runs, or remove them.

This module checks the names given to `--add`, and builds a `ScoringMethod` for each name. A method
computes one or more scores. scoring_steps.py then prints the cost and runs the methods.
"""

import argparse
from functools import partial

from lm_eval_uspace.analysis.columns import NOT_SCORES
from lm_eval_uspace.cli.arguments import parse_comma_list
from lm_eval_uspace.cli.scoring_steps import (
    add_trace_arguments,
    all_cells,
    choose_cells,
    run_scoring_methods,
)
from lm_eval_uspace.scores import plugins
from lm_eval_uspace.scores.baselines.context import ScoringContext, parse_whole_number
from lm_eval_uspace.scores.baselines.method import ScoringMethod, baselines
from lm_eval_uspace.scores.baselines.samples import DEFAULT_SAMPLES
from lm_eval_uspace.scores.baselines.user_score import UserScore
from lm_eval_uspace.scores.registry import SCORES, automatic_score_names, user_formulas
from lm_eval_uspace.scores.user_formula import UserFormula
from lm_eval_uspace.store.shard import sharded_item_count
from lm_eval_uspace.store.stored_scores import stored_scores
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError

METHODS = baselines()
"""The class of each baseline, by the name that `--add` takes."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags, and those of each baseline."""
    add_trace_arguments(parser)
    add_or_remove = parser.add_mutually_exclusive_group(required=True)
    add_or_remove.add_argument(
        "--add",
        type=parse_comma_list,
        action="extend",
        metavar="NAME,...",
        help=f"any of {', '.join(METHODS)}; an installed score; or your own, as file.py:function "
        "or module:function",
    )
    add_or_remove.add_argument(
        "--remove",
        type=parse_comma_list,
        action="extend",
        metavar="NAME,...",
        help="hide added scores from reports; --add restores a baseline without computing it again",
    )
    parser.add_argument(
        "--samples",
        type=partial(parse_whole_number, 2),  # At least 2.
        default=DEFAULT_SAMPLES,
        metavar="M",
        help=(
            "further answers to each question, for the baselines that sample (default: %(default)s)"
        ),
    )
    parser.add_argument(
        "--grading",
        metavar="RULE",
        help="the rule that grades a baseline's training answers, and extracts option letters and "
        "formulas from samples. Give one of our rules, or METRIC,FILTER for a built-in task "
        "(default: the run's rule)",
    )
    for name, method in METHODS.items():
        method.add_arguments(parser.add_argument_group(f"for {name}"))


def run(args: argparse.Namespace) -> int:
    """Add or remove the scores, and return the exit status."""
    if args.remove:
        _remove_scores(args)
        return 0
    names = list(dict.fromkeys(args.add))  # Without repeats, in order.
    baseline_names = [name for name in names if name in METHODS]
    formulas = _load_formulas([name for name in names if name not in METHODS])
    # The flag `--train_task` comes from the `add_arguments` of the baseline feature_gaps.
    if args.train_task and "feature_gaps" not in args.add:
        raise UspaceError("--train_task is for feature_gaps. Drop it, or use --add feature_gaps.")
    for name, formula in formulas.items():
        # Save a `file.py:function` reference, so that later commands can load the function again.
        if ":" in name and not args.dry_run:
            plugins.remember(formula, reference=name)
    make_methods = partial(
        _make_methods, formulas=list(formulas.values()), baseline_names=baseline_names
    )
    return run_scoring_methods(args, make_methods)


def _load_formulas(names: list[str]) -> dict[str, UserFormula]:
    """Load the user's score functions, each given by its installed name or as `file.py:name`."""
    installed = user_formulas()
    # The reserved names include installed scores, which the user must still be able to add.
    taken_names = _reserved_names() - installed.keys()
    formulas = {}
    for name in names:
        if ":" in name:
            formula = plugins.load_formula(name)
        elif name in installed:
            formula = installed[name]
        else:
            raise UspaceError(
                f"There is no method {name!r}. Choose from {', '.join([*METHODS, *installed])}, or "
                "install the package that has it, or give your own as file.py:function. The "
                "single-pass scores are in every report already."
            )
        if formula.name.lower() in taken_names:
            raise UspaceError(f"The name {formula.name} is taken. Give your function another.")
        taken_names.add(formula.name.lower())
        formulas[name] = formula
    return formulas


def _remove_scores(args: argparse.Namespace) -> None:
    """Hide added methods from reports.

    `--remove` may name a method, or one of its scores. Either way, all its scores are hidden.
    """
    stored = []  # One entry for each method in each cell.
    for cell in all_cells(choose_cells(args)):
        stored += stored_scores(cell)

    # Check every name first, so that nothing is removed if one of them is mistyped.
    matches_by_name = {}
    for name in args.remove:
        matches = [entry for entry in stored if name == entry.method or name in entry.scores]
        if not matches:
            removable = ", ".join(sorted({entry.method for entry in stored}))
            raise UspaceError(
                f"No score named {name!r} was added here, and the single-pass scores always stay. "
                f"These can be removed: {removable or 'none'}."
            )
        matches_by_name[name] = matches

    for matches in matches_by_name.values():
        if not args.dry_run:
            for entry in matches:
                entry.withdraw()  # Reports no longer show it, but its values stay on disk.
        verb = "would be" if args.dry_run else "is"
        # All matches are the same method in different cells, so any of them lists its scores.
        print_safely(f"{', '.join(matches[0].scores)} {verb} taken out of {args.folder}.")


def _make_methods(
    context: ScoringContext, formulas: list[UserFormula], baseline_names: list[str]
) -> list[ScoringMethod]:
    """Build the methods for one run: the user's formulas first, and then the baselines."""
    # A supervised baseline is trained on answers and their verdicts.
    supervised_names = [name for name in baseline_names if METHODS[name].is_supervised]
    if _covers_only_some_shards(context) and supervised_names:
        raise UspaceError(
            f"{supervised_names[0]} is fitted on all answers together, so it cannot be sharded. "
            "Once all shards have ended, copy any separate run_dirs into one. Then add this score "
            "to that folder with a single command, without the model argument shard."
        )

    user_scores = [UserScore(context, formula) for formula in formulas]
    baseline_methods = [METHODS[name](context) for name in baseline_names]
    return [*user_scores, *baseline_methods]


def _covers_only_some_shards(context: ScoringContext) -> bool:
    """Return whether this command sees only part of the items of a sharded task."""
    if context.shard:  # The user gave `shard=I/N`.
        return True
    for cell in context.refs_by_cell:  # The keys are the cells that are being scored.
        n_items_in_all_shards = sharded_item_count([cell])  # 0 if the task was not sharded.
        n_items_in_this_folder = len(cell.planned_ids())
        if n_items_in_all_shards > n_items_in_this_folder:  # Other shards used other folders.
            return True
    return False


def _reserved_names() -> set[str]:
    """Return the names that a user's score cannot have, because a report already uses them."""
    names = set(NOT_SCORES)  # A report's other columns, such as "model" and "task".
    names.update(METHODS)
    names.update(automatic_score_names())  # The single-pass scores, the installed ones included.
    # `score.method` names the baseline that computes the score. It is None for all other scores.
    names.update(name for name, score in SCORES.items() if score.method)
    return names
