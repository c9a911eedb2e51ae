"""The `uspace` command: parse the arguments, run a subcommand, and print any error as one message.

Each subcommand is a module of this package with two functions. `add_arguments(parser)` declares
its flags, and `run(args)` does the work and returns the exit status.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword

from lm_eval_uspace.utils.console import enable_log_output
from lm_eval_uspace.utils.errors import UspaceError

COMMANDS = {
    "check": "show what a run would use, and with --run try a few items",
    "fetch": "download all that a run needs, for machines without a network",
    "lens": "fit or fetch a model's U-Space basis",
    "import": "create a run from answers that were generated elsewhere",
    "score": "add baselines, or a score of your own, to a run",
    "study": "recompute a run's scores at other blocks, or with padded answers",
    "grade": "have a judge grade a run, or store your own labels",
    "report": "turn runs or score tables into tables and a web page",
    "calibrate": (
        "make a gate: a threshold that keeps answers at a stated risk, and defers the rest"
    ),
    "apply": "let a gate decide on a run or a table, and check that its risk still holds",
    "smoke": "test the installation offline, on a tiny model, in under a minute",
}
"""The subcommands, each with its line for `--help`."""
INTERRUPTED_STATUS = 130
"""The exit status that shells use for a command that Ctrl-C ended."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. `argv` defaults to the process's arguments."""
    arguments = sys.argv[1:] if argv is None else list(argv)
    parser = _build_parser(chosen_command=arguments[0] if arguments else None)
    args = parser.parse_args(arguments)
    enable_log_output()
    try:
        # `handler` is the subcommand's `run` function, which `_build_parser` has set.
        return int(args.handler(args))
    except UspaceError as error:
        print(f"uspace: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The program that reads our output has exited, as `head` does in `uspace report | head`.
        # Redirect stdout to the null device, or Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print("\nuspace: stopped. What was finished is kept.", file=sys.stderr)
        return INTERRUPTED_STATUS


def _build_parser(chosen_command: str | None) -> argparse.ArgumentParser:
    """Return a parser that lists every subcommand, but knows only the chosen one's flags.

    Only the chosen subcommand's module is imported. Some modules import torch, which is slow, and
    commands such as `uspace report` do not need it.
    """
    parser = argparse.ArgumentParser(
        prog="uspace",
        description="Prepare and analyse runs. To make a run, use `lm_eval --model uspace-hf`.",
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == chosen_command:
            # `import` is a Python keyword, so the module for `uspace import` is named `import_`.
            module_name = f"{name}_" if iskeyword(name) else name
            module = import_module(f"lm_eval_uspace.cli.{module_name}")
            module.add_arguments(subparser)
            subparser.set_defaults(handler=module.run)
    return parser
