"""`uspace report PATH...`"""

import argparse
import sys
from pathlib import Path

from lm_eval_uspace.grading.rules import RULES
from lm_eval_uspace.report.build import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=_path,
        metavar="PATH",
        help="a run folder or the folder above several; a CSV, TSV or JSONL table with correct "
        "(or error), length and score columns; or the authors' scores/ tree",
    )
    parser.add_argument(
        "--out",
        type=_path,
        default="uspace_report",
        metavar="DIR",
        help="where to write the report (default: ./uspace_report)",
    )
    parser.add_argument(
        "--grading",
        choices=tuple(RULES),
        help="grade the answers by this rule (default: the one that the runs recorded)",
    )
    parser.add_argument(
        "--compare",
        action="append",
        default=[],
        metavar="FIRST:SECOND[:METRIC]",
        help="a paired comparison in place of the default ones, such as ulens:msp:auroc_lc; "
        "repeat it for several",
    )
    parser.add_argument(
        "--leaderboard",
        action="append",
        default=[],
        type=_path,
        metavar="PATH",
        help="lm-eval's results for triviaqa, mmlu_pro or leaderboard_mmlu_pro, to set beside ours",
    )
    parser.add_argument(
        "--resamples",
        type=int,
        default=1000,
        metavar="N",
        help="bootstrap resamples per interval (default: 1000; comparisons take at least twice N)",
    )


def run(args: argparse.Namespace) -> int:

    shown = write_report(
        args.paths,
        args.out,
        grading=args.grading,
        compare=args.compare,
        leaderboard=args.leaderboard,
        resamples=args.resamples,
    )
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding))
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()
