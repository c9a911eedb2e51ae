"""Our messages on the terminal."""

import logging
import sys

from lm_eval_uspace.words import without_escapes


def show_messages() -> None:
    """Unless the program has set up logging itself. lm-eval sets up only its own logger."""
    logger = logging.getLogger("lm_eval_uspace")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        warning = "warning: " if record.levelno >= logging.WARNING else ""
        return f"uspace: {warning}{without_escapes(record.getMessage())}"


def say(text: str) -> None:
    """Print a command's output, in which users' and models' text stays text."""
    encoding = sys.stdout.encoding or "utf-8"
    print(without_escapes(text).encode(encoding, "replace").decode(encoding), flush=True)


def aligned(facts: dict[str, str]) -> str:
    return "\n".join(f"  {name:<20} {text}" for name, text in facts.items())


class OnceLogger:
    """Says each thing once, and not for each of a thousand answers."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)
        self._said: set[str] = set()

    def log(self, level: int, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._logger.log(level, "%s", without_escapes(text))

    def warning(self, text: str) -> None:
        self.log(logging.WARNING, text)
