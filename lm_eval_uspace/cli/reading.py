"""The arguments that say which answers to read, for `report`, `calibrate` and `apply`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lm_eval_uspace.analysis.read.inputs import ReportInputs, read_inputs


def add_reading_arguments(parser: argparse.ArgumentParser, paths: int | str = "+") -> None:
    parser.add_argument(
        "paths",
        nargs=paths,
        type=path_of,
        metavar="PATH",
        help="a run folder or the folder above several; logged samples; a table with correct "
        "(or error), length and score columns; or the authors' scores/ tree",
    )
    parser.add_argument(
        "--grading",
        metavar="RULE",
        help="paper, careful, judge, or a stock task's metric,filter, without stored labels; add "
        "+labels to count them (default: the labels, and else the rule that the runs recorded)",
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="OURS=THEIRS",
        help="a table's own name for a column, such as length=n_tokens; repeat it for several",
    )
    parser.add_argument(
        "--confidence",
        action="append",
        default=[],
        metavar="NAME",
        help="a table's score in which higher means more likely right; repeat it for several",
    )
    add_encoding_argument(parser)


def add_scores_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scores",
        type=comma_list,
        action="extend",
        metavar="A,B",
        help="the scores to fit on, beside length (default: a run's single-pass scores, or all "
        "of a table's)",
    )


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    about = "of a table that is not saved as Unicode, such as cp1252 for Western Windows"
    parser.add_argument("--encoding", metavar="NAME", help=about)


def read_paths(args: argparse.Namespace, same_tasks: Sequence[str] = ()) -> ReportInputs:
    flags = args.grading, args.column, args.confidence, args.encoding
    return read_inputs(args.paths, *flags, same_tasks)


def path_of(text: str) -> Path:
    return Path(text).expanduser()


def comma_list(text: str) -> list[str]:
    if words := [word.strip() for word in text.split(",") if word.strip()]:
        return words
    raise argparse.ArgumentTypeError("give at least one, or several with commas between")
