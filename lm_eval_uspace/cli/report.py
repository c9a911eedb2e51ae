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
    # Building the report is slow, so first check that it can be written. It must not overwrite an
    # input, and it needs space for a temporary file.
    check_output_folder(options.out, input_files=args.paths)
    check_temporary_space()
    report = Report(args.paths, options)
    web_page_path = report.write()
    summary = str(report)
    print_safely(f"{summary}\n\nThe whole report is {web_page_path}")
    return 0
