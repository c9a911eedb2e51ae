"""`uspace study layers FOLDER` and `uspace study padding FOLDER`: experiments on stored answers.

The layer study takes the read-out at several blocks. The padding study lengthens each answer, to
see how a score changes with length alone. `scoring_steps.py` runs both studies with the same code
that runs the baselines of `uspace score`.
"""

import argparse
from functools import partial

from lm_eval_uspace.cli.arguments import parse_comma_list
from lm_eval_uspace.cli.scoring_steps import add_trace_arguments, run_scoring_methods
from lm_eval_uspace.scores.baselines.context import parse_whole_number
from lm_eval_uspace.scores.studies.layers import DEFAULT_BLOCK_COUNT, LayerStudy
from lm_eval_uspace.scores.studies.padding import PaddingStudy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the two studies and their flags."""
    studies = parser.add_subparsers(required=True, metavar="STUDY")
    layers = studies.add_parser("layers", help="read the answers at several blocks")
    layers.add_argument(
        "--blocks",
        type=partial(_whole_numbers, minimum=0),
        metavar="B,...",
        help=f"the blocks to read, counted from 0 (default: {DEFAULT_BLOCK_COUNT} evenly spread "
        "blocks, including the one that the paper reads)",
    )
    padding = studies.add_parser("padding", help="see how each score moves with length alone")
    padding.add_argument(
        "--multiples",
        type=partial(_whole_numbers, minimum=1),
        default=[1, 4, 16],
        metavar="M,...",
        help="pad by these multiples of the task's median length (default: 1,4,16)",
    )
    for subparser, study_class in ((layers, LayerStudy), (padding, PaddingStudy)):
        add_trace_arguments(subparser)
        # `run_scoring_methods` also reads `--grading` and `--samples`, which only `uspace score`
        # has. A study keeps the run's grading rule (None), and samples no extra answers (0).
        subparser.set_defaults(study=study_class, grading=None, samples=0)


def run(args: argparse.Namespace) -> int:
    """Run the chosen study on each run, and return the exit status."""
    # `args.study` is `LayerStudy` or `PaddingStudy`. `context` holds one run's traces and `args`.
    return run_scoring_methods(args, make_methods=lambda context: [args.study(context)])


def _whole_numbers(text: str, *, minimum: int) -> list[int]:
    """Parse a flag's value such as "1,4,16"."""
    return [parse_whole_number(minimum, word) for word in parse_comma_list(text)]
