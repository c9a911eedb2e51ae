"""`uspace report PATH...`: write the report on some runs or score tables, and print its summary."""

import argparse

from lm_eval_uspace.analysis.options import ReportOptions
from lm_eval_uspace.cli.arguments import add_options, add_paths_argument, parsed_options
from lm_eval_uspace.report.api import Report, check_output_folder
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.temporary import check_temporary_space


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_paths_argument(parser)
    add_options(parser, ReportOptions)


def run(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    options = parsed_options(args, ReportOptions)
    check_output_folder(options.out, args.paths)  # Before the slow reading begins.
    check_temporary_space()  # Writing the report needs a temporary file.
    report = Report(args.paths, options)
    # `write` returns the path of the web page. As text, the report is its summary.
    page = report.write()
    print_safely(f"{report}\n\nThe whole report is {page}")
    return 0
