"""The flags that say which answers to read, for `uspace report`, `calibrate` and `apply`.

The options themselves are declared in `analysis/options.py`, where `analyze` finds them too.
"""

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from lm_eval_uspace.analysis.options import LIST_KINDS, OptionsType, ReadingOptions, ReportOptions


def add_paths_argument(parser: argparse.ArgumentParser, count: int | str = "+") -> None:
    """Add the paths to read. `count` is argparse's `nargs`."""
    parser.add_argument(
        "paths",
        nargs=count,
        type=parse_path,
        metavar="PATH",
        help="a run folder or the folder above several; logged samples; a table with correct "
        "(or gold and prediction), length and score columns; or the authors' scores/ tree",
    )


def add_options(parser: argparse.ArgumentParser, options: type[ReadingOptions]) -> None:
    """Add a flag for each field of an options class."""
    for declared in fields(options):
        add_option(parser, declared.name)


def add_option(parser: argparse.ArgumentParser, name: str) -> None:
    """Add the flag of one field of `ReportOptions`. If it is not given, its value is None."""
    # The field's metadata describes its flag. Its "kind" says how the value is parsed, and the
    # kinds in `LIST_KINDS` may be given more than once.
    # `ReportOptions` has every field of `ReadingOptions` too, so it serves for both classes.
    (declared,) = [each.metadata for each in fields(ReportOptions) if each.name == name]
    parsers: dict[str, Callable[[str], Any]] = {"number": int, "names": _checked_comma_list}
    parser.add_argument(
        "--" + name.replace("_", "-"),
        action="append" if declared["kind"] in LIST_KINDS else "store",
        type=parsers.get(declared["kind"], str),
        metavar=declared["metavar"],
        help=declared["help"],
    )


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--encoding`, for a command that reads a user's table."""
    add_option(parser, "encoding")


def parsed_options(args: argparse.Namespace, options: type[OptionsType]) -> OptionsType:
    """Return the values of the flags that `add_options` has added."""
    names = [declared.name for declared in fields(options)]
    return options.from_keywords({name: getattr(args, name) for name in names})


def parse_path(text: str) -> Path:
    """Parse a path on the command line, in which `~` stands for the home folder."""
    return Path(text).expanduser()


def parse_comma_list(text: str) -> list[str]:
    """Parse a flag's value such as `a,b` into its words."""
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not words:
        raise argparse.ArgumentTypeError("give at least one, or several with commas between")
    return words


def _checked_comma_list(text: str) -> str:
    """Check that a value such as `a,b` names something, and return it as text.

    It stays text because `ReportOptions` splits it into names later.
    """
    return ",".join(parse_comma_list(text))
