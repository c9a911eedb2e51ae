"""The flags that say which answers to read, for `uspace report`, `calibrate` and `apply`.

Each option is declared as a dataclass field in `analysis/options.py`, so that the commands and the
Python function `analyze` accept the same options. `ReadingOptions` has the options of all three
commands. Its subclass `ReportOptions` adds the options of a report.
"""

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from lm_eval_uspace.analysis.options import LIST_KINDS, OptionsType, ReadingOptions, ReportOptions


def add_paths_argument(parser: argparse.ArgumentParser, count: int | str = "+") -> None:
    """Add the paths to read. `count` is argparse's `nargs`, so "+" means one or more."""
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
    for field in fields(options):
        add_option(parser, field.name)


def add_option(parser: argparse.ArgumentParser, name: str) -> None:
    """Add the flag for the option `name`. If the user omits the flag, its value is None."""
    # `ReportOptions` has every option, since it inherits those of `ReadingOptions`.
    (metadata,) = [field.metadata for field in fields(ReportOptions) if field.name == name]
    value_type = metadata["kind"]
    # A "names" value looks like `a,b`. A type without a converter, such as "path", stays a string.
    converters: dict[str, Callable[[str], Any]] = {"number": int, "names": _checked_comma_list}
    is_repeatable = value_type in LIST_KINDS  # The types "texts", "paths" and "names".
    parser.add_argument(
        "--" + name.replace("_", "-"),
        action="append" if is_repeatable else "store",
        type=converters.get(value_type, str),
        metavar=metadata["metavar"],
        help=metadata["help"],
    )


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--encoding`, for a command that reads a user's table."""
    add_option(parser, "encoding")


def parsed_options(args: argparse.Namespace, options: type[OptionsType]) -> OptionsType:
    """Build an instance of the class `options` from the parsed flags, one for each field."""
    names = [field.name for field in fields(options)]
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
    """Check that a value has at least one name, and tidy it: `"a, b,"` becomes `"a,b"`.

    The result stays a string, because `from_keywords` splits it later, in `parsed_options`.
    """
    return ",".join(parse_comma_list(text))
