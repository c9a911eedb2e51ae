"""The `uspace` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword

from lm_eval_uspace.utils.console import show_messages
from lm_eval_uspace.utils.errors import UspaceError

COMMANDS = {
    "check": "show what a run would use, and with --run try a few items",
    "fetch": "download all that a run needs, for machines without a network",
    "lens": "fit or fetch a model's U-Space basis",
    "import": "make a run of generations that exist already",
    "score": "add baselines, or a score of your own, to a run",
    "study": "read a run's answers again: at other blocks, or with padding",
    "grade": "have a judge grade a run, or store your own labels",
    "report": "turn runs or score tables into tables and a web page",
    "calibrate": "make a gate that keeps answers at a stated risk, and hands the rest to a person",
    "apply": "let a gate decide on a run or a table, and check that its risk still holds",
    "smoke": "test the installation offline, on a tiny model, in under a minute",
}
"""Each is a module of this package, with `add_arguments` and `run`."""


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="uspace",
        description="Tools around `lm_eval --model uspace-hf`, which makes the runs.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen one is imported, so that a report never waits for PyTorch.
        if words[:1] == [name]:
            module = import_module(f"lm_eval_uspace.cli.{name}{'_' * iskeyword(name)}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    args = parser.parse_args(words)
    show_messages()
    try:
        return int(args.handler(args))
    except UspaceError as error:
        print(f"uspace: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As in `uspace report ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print("\nuspace: stopped. What was finished is kept.", file=sys.stderr)
        return 130
