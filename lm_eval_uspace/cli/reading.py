"""The arguments that say which answers to read, for `report` and `calibrate`."""

import argparse
from pathlib import Path


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=path_of,
        metavar="PATH",
        help="a run folder or the folder above several; logged samples; a table with correct "
        "(or error), length and score columns; or the authors' scores/ tree",
    )
    parser.add_argument(
        "--grading",
        metavar="RULE",
        help="paper, careful, judge, labels, or a stock task's metric,filter (default: what the "
        "runs recorded)",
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


def path_of(text: str) -> Path:
    return Path(text).expanduser()
