"""`uspace report PATH...`"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_uspace.analysis.numbers.analysis import analyse
from lm_eval_uspace.analysis.read.leaderboard import read_leaderboard
from lm_eval_uspace.analysis.stats.intervals import check_resampling
from lm_eval_uspace.cli.reading import (
    add_reading_arguments,
    add_scores_argument,
    path_of,
    read_paths,
)
from lm_eval_uspace.report.content.answers import answer_table
from lm_eval_uspace.report.content.sections import build_document
from lm_eval_uspace.report.write.csv_files import CSV_FILES, csv_file
from lm_eval_uspace.report.write.folder import plot_folder_files, write_folder
from lm_eval_uspace.report.write.latex import latex_tables
from lm_eval_uspace.report.write.page import html_page
from lm_eval_uspace.report.write.plot_files import add_small_font, render_plot
from lm_eval_uspace.report.write.text import markdown_report, terminal_report
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.parallel import in_parallel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reading_arguments(parser)
    add_scores_argument(parser)
    parser.add_argument(
        "--out",
        type=path_of,
        default="uspace_report",
        metavar="DIR",
        help="where to write the report (default: ./uspace_report)",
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
        "--compare-models",
        metavar="A:B",
        help="A minus B on the items that both have; name each by its run folder, or by any part "
        "of its name in the report, such as block=25",
    )
    parser.add_argument(
        "--same-task",
        action="append",
        default=[],
        metavar="A=B",
        help="take task B as task A, since their ids name the same questions",
    )
    parser.add_argument(
        "--leaderboard",
        action="append",
        default=[],
        type=path_of,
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
    check_resampling(args.resamples)
    _check_out(args.out, args.paths)
    stock = [
        result for path in dict.fromkeys(args.leaderboard) for result in read_leaderboard(path)
    ]
    inputs = read_paths(args, args.same_task)
    analysis = analyse(inputs, args.compare, args.resamples, args.scores, args.compare_models)
    add_small_font()
    content = build_document(analysis, stock)
    texts = in_parallel("Tables", {name: partial(csv_file, name, analysis) for name in CSV_FILES})
    figures = {picture: partial(render_plot, picture) for _, picture in content.titled_plots()}
    # The page's table of answers is as slow as several figures, so it is made beside them.
    jobs: dict[Any, Callable[[], Any]] = {"answers": partial(answer_table, analysis.layout)}
    drawn = in_parallel("Drawing", jobs | figures)
    texts["tables.md"] = markdown_report(content)
    texts["report.html"] = html_page(content, drawn.pop("answers"), drawn)
    texts["tables.tex"] = latex_tables(content.printable_tables)
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    write_folder(args.out, files | plot_folder_files(content, drawn))
    print_safely(f"{terminal_report(content)}\n\nThe whole report is {args.out / 'report.html'}")
    return 0


def _check_out(out: Path, paths: list[Path]) -> None:
    if any(folder.is_file() for folder in (out, *out.parents)):
        raise UspaceError(f"--out {out} is a file, or lies under one. Name a folder.")
    written = {(out / name).resolve() for name in CSV_FILES}
    for path in paths:
        if path.resolve() in written:
            raise UspaceError(f"The report would overwrite its input {path}. Choose another --out.")
