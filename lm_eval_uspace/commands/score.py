"""`uspace score FOLDER --add NAME,...`"""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lm_eval_uspace.errors import UspaceError

if TYPE_CHECKING:
    from lm_eval_uspace.baselines.own_score import OwnScore
    from lm_eval_uspace.baselines.plan import Request
    from lm_eval_uspace.traces.cell import Cell
    from lm_eval_uspace.traces.run import Run

logger = logging.getLogger(__name__)

METHODS = ("semantic_entropy", "sentence_sar", "p_true", "tokur", "feature_gaps")
DTYPES = ("float32", "bfloat16", "float16")
COLUMNS = ("model", "task", "seed", "id", "status", "correct", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="a run folder, or the folder above several")
    add(
        "--add",
        required=True,
        type=_words,
        action="extend",
        metavar="NAME,...",
        help=f"any of {', '.join(METHODS)}; or your own, as file.py:function or module:function",
    )
    add("--limit", type=_at_least(1), metavar="N", help="a fixed N items of each task and seed")
    add("--tasks", type=_words, metavar="TASK,...", help="only these tasks")
    add("--seeds", type=_words, metavar="SEED,...", help="only these seeds")
    add(
        "--model_args",
        default="",
        metavar="KEY=VALUE,...",
        help="where the run's model is now, or how to run it: pretrained, device, batch_size, ...",
    )
    add("--dry_run", action="store_true", help="print the cost, and change nothing")
    _add_method_arguments(parser)


def _add_method_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the methods' settings").add_argument
    default = " (default: %(default)s)"
    add("--samples", type=_at_least(2), default=10, metavar="M", help="samples an item" + default)
    for kind, user, model in (
        ("nli", "semantic_entropy", "microsoft/deberta-v2-xlarge-mnli"),
        ("similarity", "sentence_sar", "cross-encoder/stsb-roberta-large"),
    ):
        about = f"for {user}: a folder, a hub name or name@revision"
        add(f"--{kind}_model", default=model, metavar="MODEL", help=about + default)
        add(f"--{kind}_dtype", choices=DTYPES, default="float32", help="its precision" + default)
    add(
        "--tokur_passes",
        type=_at_least(2),
        default=10,
        metavar="N",
        help="passes an item, the clean one included" + default,
    )
    add("--train_task", metavar="TASK", help="train feature_gaps on this task for the other tasks")
    add(
        "--grading",
        choices=("paper", "careful"),
        help="the rule for feature_gaps' labels, and for reading letters and maths from samples "
        "(default: the one that the run recorded)",
    )


def run(args: argparse.Namespace) -> int:
    from lm_eval_uspace.traces.run import load_runs

    if unknown := [name for name in args.add if name not in METHODS and ":" not in name]:
        raise UspaceError(
            f"There is no method {unknown[0]!r}. Choose from {', '.join(METHODS)}, or give your "
            "own as file.py:function. The single-pass scores are in every report already."
        )
    if args.train_task and "feature_gaps" not in args.add:
        raise UspaceError("--train_task is for feature_gaps. Drop it, or put that in --add.")
    return _score(args, _choose_cells(load_runs(args.folder), args.tasks, args.seeds))


def _score(args: argparse.Namespace, chosen: "list[tuple[Run, list[Cell]]]") -> int:
    # Imported here, so that `uspace --help` and a mistyped name do not wait for PyTorch.
    from lm_eval_uspace.baselines.model import RunModel
    from lm_eval_uspace.baselines.plan import Plan
    from lm_eval_uspace.models.loading import choose_device, parse_args, reopen

    changes = parse_args(args.model_args)
    request = _request(args, choose_device(changes.get("device")))
    plans = [Plan(RunModel(run, partial(reopen, **changes)), own, request) for run, own in chosen]
    for plan in plans:
        print(plan.describe(), flush=True)
    if not any(cases for plan in plans for cases in plan.cases.values()):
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
    print(f"Next: uspace report {args.folder}")
    return 1 if failed else 0


def _request(args: argparse.Namespace, device: str) -> "Request":
    from lm_eval_uspace.baselines.plan import Request
    from lm_eval_uspace.baselines.text_model import TextCheckpoint

    return Request(
        names=args.add,
        own=_own_scores([name for name in dict.fromkeys(args.add) if name not in METHODS]),
        limit=args.limit,
        samples=args.samples,
        tokur_passes=args.tokur_passes,
        nli=TextCheckpoint(args.nli_model, "--nli_model", args.nli_dtype, device),
        similarity=TextCheckpoint(
            args.similarity_model, "--similarity_model", args.similarity_dtype, device
        ),
        grading=args.grading,
        train_task=args.train_task,
    )


def _own_scores(given: list[str]) -> "list[OwnScore]":
    from lm_eval_uspace.baselines.own_score import OwnScore
    from lm_eval_uspace.baselines.plan import BUILT_IN
    from lm_eval_uspace.scores.single_pass import SCORES

    taken = {*COLUMNS, *SCORES, *METHODS, *(name for one in BUILT_IN for name in one.scores)}
    scores = [OwnScore(one) for one in given]
    for score in scores:
        if score.name.lower() in taken:
            raise UspaceError(f"The name {score.name} is taken. Give your function another.")
        taken.add(score.name.lower())
    return scores


def _choose_cells(
    runs: "list[Run]", tasks: list[str] | None, seeds: list[str] | None
) -> "list[tuple[Run, list[Cell]]]":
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


def _words(text: str) -> list[str]:
    if words := [word.strip() for word in text.split(",") if word.strip()]:
        return words
    raise argparse.ArgumentTypeError("give at least one, or several with commas between")


def _at_least(least: int) -> "partial[int]":
    return partial(_whole_number, least)


def _whole_number(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"give a whole number, {least} or more")
    return int(text)
