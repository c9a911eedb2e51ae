"""Our messages and progress bars on the terminal."""

import logging
import sys
import time

from tqdm import tqdm

from lm_eval_uspace.utils.formatting import without_escapes

SLOW_SECONDS = 0.1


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


def print_safely(text: str) -> None:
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


class Progress:
    """Shown from the start of a `with` block, or after `delay` seconds of it. Not for one trace."""

    def __init__(self, label: str, total: int, delay: float = 0) -> None:
        self.label, self.total, self.delay = label, total, delay
        self.tokens = 0
        self.started = self.shown = 0.0

    def add_tokens(self, count: int) -> None:
        if not self.tokens:
            self.started = time.monotonic()  # Starting an engine is not generating.
        self.tokens += count
        if (now := time.monotonic()) - self.shown >= 1 and now - self.started >= max(1, self.delay):
            self.shown = now
            self.bar.set_postfix_str(f"{self.tokens / (now - self.started):,.0f} tokens/s")

    def finish_one(self) -> None:
        # Slow work ends in groups. tqdm would draw only a group's first trace, and that count
        # and its far too long estimate would stand until the next group ends.
        if (
            self.total > 1
            and not self.bar.update()
            and self.bar.format_dict["elapsed"] > SLOW_SECONDS * self.bar.n
        ):
            self.bar.refresh()

    def __enter__(self) -> "Progress":
        self.bar = tqdm(
            total=self.total,
            desc=self.label,
            unit="trace",
            smoothing=0,
            mininterval=1,
            delay=self.delay,
            disable=self.total == 1,
        )
        return self

    def __exit__(self, *_error: object) -> None:
        self.bar.close()
