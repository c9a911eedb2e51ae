"""The `uspace` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lm_eval_uspace.console import show_messages
from lm_eval_uspace.errors import UspaceError

COMMANDS = {
    "check": ("commands.check", "show what a run would use, without loading weights"),
    "lens": ("commands.lens", "fit or fetch a model's U-Space basis"),
    "score": ("commands.score", "add baselines, or a score of your own, to a run"),
    "report": ("commands.report", "turn runs or score tables into tables and a web page"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="uspace",
        description="Tools around `lm_eval --model uspace-hf`, which makes the runs.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (path, summary) in COMMANDS.items():
        module = import_module(f"lm_eval_uspace.{path}")
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(handler=module.run)
    args = parser.parse_args(argv)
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


if __name__ == "__main__":
    sys.exit(main())
