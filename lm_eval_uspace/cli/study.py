"""`uspace study layers FOLDER` and `uspace study padding FOLDER`"""

import argparse
from functools import partial

from lm_eval_uspace.cli.adding import add_to_runs, add_trace_arguments
from lm_eval_uspace.cli.reading import comma_list
from lm_eval_uspace.scores.baselines.context import whole_number
from lm_eval_uspace.scores.studies.layers import USUAL_BLOCKS, LayerStudy
from lm_eval_uspace.scores.studies.padding import PaddingStudy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies = parser.add_subparsers(required=True, metavar="STUDY")
    layers = studies.add_parser("layers", help="read the answers at several blocks")
    layers.add_argument(
        "--blocks",
        type=partial(_numbers, 0),
        metavar="B,...",
        help=f"counted from 0 (default: {USUAL_BLOCKS} that are evenly spread, with the paper's)",
    )
    padding = studies.add_parser("padding", help="see how each score moves with length alone")
    padding.add_argument(
        "--multiples",
        type=partial(_numbers, 1),
        default=[1, 4, 16],
        metavar="M,...",
        help="pad by these multiples of the task's median length (default: 1,4,16)",
    )
    for command, study in ((layers, LayerStudy), (padding, PaddingStudy)):
        add_trace_arguments(command)
        command.set_defaults(study=study, grading=None, samples=0)


def run(args: argparse.Namespace) -> int:
    return add_to_runs(args, lambda scoring: [args.study(scoring)])


def _numbers(least: int, text: str) -> list[int]:
    return [whole_number(least, word) for word in comma_list(text)]
