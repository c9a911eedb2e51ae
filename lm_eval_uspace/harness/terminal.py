"""How the `lm_eval` command ends. A program that only calls lm-eval is left alone."""

import atexit
import logging
import shlex
import sys
from functools import cache
from pathlib import Path
from types import TracebackType

from lm_eval_uspace.errors import UspaceError

logger = logging.getLogger(__name__)


def name_run_at_the_end(path: Path) -> None:
    text = f"Run folder: {path}\nFull report: uspace report {shlex.quote(str(path))}"
    if _is_the_command():
        # lm-eval prints its table after its last call to the model.
        atexit.register(lambda: print(text, file=sys.stderr))
    else:
        logger.info("%s", text)


@cache
def shorten_tracebacks() -> None:
    """A mistake in the command needs its message, not forty lines of lm-eval's stack."""
    usual = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, UspaceError):
            print(f"uspace: error: {error}", file=sys.stderr)
        elif isinstance(error, KeyboardInterrupt):
            print("\nuspace: stopped. The same command goes on from here.", file=sys.stderr)
        else:
            usual(kind, error, traceback)

    if _is_the_command():
        sys.excepthook = hook


def _is_the_command() -> bool:
    program = Path(getattr(sys.modules["__main__"], "__file__", None) or "python")
    name = program.parent.name if program.stem == "__main__" else program.stem
    return name in ("lm_eval", "lm-eval")
