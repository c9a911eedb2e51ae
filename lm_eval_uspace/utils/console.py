"""What we print for the user: log messages, a command's output and progress bars.

Messages and progress go to stderr, and a command's output goes to stdout. Control codes are
removed from the text of users and models, since they could move the cursor or clear the terminal.
"""

import logging
import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from lm_eval_uspace.utils.formatting import without_control_codes

REDRAW_SECONDS = 1
"""The shortest time between two redraws of a live progress bar."""
LOG_LINE_SECONDS = 30
"""The shortest time between two progress lines in a log file."""
SLOW_TRACE_SECONDS = 0.1
"""If a trace takes longer than this on average, the bar is redrawn after every trace."""


def enable_log_output() -> None:
    """Print this package's log messages, unless the program has set up logging itself.

    This is needed because lm-eval sets up only its own logger.
    """
    logger = logging.getLogger("lm_eval_uspace")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        # Otherwise a handler that is added to the root logger later would print each message again.
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class _Formatter(logging.Formatter):
    """A log formatter that writes "uspace: MESSAGE" or "uspace: warning: MESSAGE"."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the line to print for a log record."""
        warning = "warning: " if record.levelno >= logging.WARNING else ""
        return f"uspace: {warning}{without_control_codes(record.getMessage())}"


def print_safely(text: str) -> None:
    """Print a command's output without control codes.

    A character that the output's encoding lacks becomes a question mark.
    """
    encoding = sys.stdout.encoding or "utf-8"
    encoded = without_control_codes(text).encode(encoding, "replace")
    print(encoded.decode(encoding), flush=True)


def format_facts(facts: dict[str, str]) -> str:
    """Return one indented line for each name and its text, with the texts in a column."""
    return "\n".join(f"  {name:<20} {text}" for name, text in facts.items())


class OnceLogger:
    """A logger that logs each distinct message once, even if a thousand answers cause it."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)
        self._logged: set[str] = set()

    def log(self, level: int, text: str) -> None:
        """Log the text at this level, unless it was logged before."""
        if text not in self._logged:
            self._logged.add(text)
            # `_Formatter` removes control codes too, but a program may use its own formatter.
            self._logger.log(level, "%s", without_control_codes(text))

    def warning(self, text: str) -> None:
        """Log the text as a warning, unless it was logged before."""
        self.log(logging.WARNING, text)


def progress_bar(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a tqdm progress bar that suits the place where stderr goes.

    A terminal or a notebook gets a live bar. A log file or a pipe gets one line about every half
    minute, and a last line at the end.

    Args:
        iterable: What to loop over. Without it, call the bar's `update` method.
        **options: Keywords for `tqdm`, such as `desc`, `total` and `delay`.
    """
    options.setdefault("mininterval", REDRAW_SECONDS)
    # A notebook can redraw a line, although its stderr says that it is no terminal.
    in_notebook = "ipykernel" in sys.modules
    if in_notebook or sys.stderr.isatty():
        return tqdm(iterable, **options)
    return _LogFileBar(iterable, **options)


class _LogFileBar(tqdm):
    """A tqdm bar that prints whole lines, and at most one in `LOG_LINE_SECONDS`."""

    def __init__(self, iterable: Iterable[Any] | None, **options: Any) -> None:
        self._elapsed_at_last_line = 0.0
        super().__init__(
            iterable,
            gui=True,  # Tells tqdm to leave all drawing to this class.
            ncols=0,  # Only the numbers, without the drawn bar.
            miniters=1,  # Look at the clock after every step, since steps can slow down.
            **options,
        )

    def display(self, *_args: Any, **_kwargs: Any) -> None:
        """Print a line if one is due. tqdm calls this whenever it would redraw."""
        elapsed = self.format_dict["elapsed"]
        if elapsed - self._elapsed_at_last_line >= LOG_LINE_SECONDS:
            self._elapsed_at_last_line = elapsed
            print(self, file=self.fp, flush=True)

    def clear(self, *_args: Any, **_kwargs: Any) -> None:
        """Do nothing, since a line in a log cannot be erased."""

    def close(self) -> None:
        """Print a last line with the final count, where one is needed."""
        if self.disable:  # The bar is switched off, or has been closed already.
            return
        has_printed = self._elapsed_at_last_line > 0
        # A terminal would keep the finished bar if tqdm's option `leave` is set, and if the bar has
        # appeared at all, which it does after `delay` seconds.
        would_stay_in_terminal = self.leave and self.format_dict["elapsed"] >= self.delay
        if has_printed or would_stay_in_terminal:
            print(self, file=self.fp, flush=True)
        super().close()


class Progress:
    """A progress bar that counts finished traces and shows the speed in tokens a second.

    Use it in a `with` block. Nothing is shown if there is only one trace to make.

    Args:
        label: The text before the bar.
        total: The number of traces to make.
        delay: Seconds to wait before the bar first appears.
    """

    def __init__(self, label: str, total: int, delay: float = 0) -> None:
        self.label = label
        self.total = total
        self.delay = delay
        self.tokens = 0
        self._first_token_time = 0.0
        self._speed_shown_time = 0.0

    def add_tokens(self, count: int) -> None:
        """Count newly generated tokens, and update the speed that the bar shows."""
        now = time.monotonic()
        if not self.tokens:
            self._first_token_time = now  # The speed leaves out the wait for the first token.
        self.tokens += count
        seconds = now - self._first_token_time
        is_due = now - self._speed_shown_time >= REDRAW_SECONDS
        has_measured_enough = seconds >= REDRAW_SECONDS
        is_past_delay = seconds >= self.delay  # `set_postfix_str` would ignore the delay and draw.
        if is_due and has_measured_enough and is_past_delay:
            self._speed_shown_time = now
            self.bar.set_postfix_str(f"{self.tokens / seconds:,.0f} tokens/s")

    def finish_one(self) -> None:
        """Count one finished trace."""
        if self.total <= 1:  # `__enter__` switches the bar off for a single trace.
            return
        was_redrawn = self.bar.update()
        # tqdm redraws at most once in `REDRAW_SECONDS`. If 32 traces end at once, the bar therefore
        # advances by only 1 until the next batch ends. When that takes long, we force a redraw.
        n_finished = self.bar.n
        elapsed = self.bar.format_dict["elapsed"]
        is_slow = elapsed > SLOW_TRACE_SECONDS * n_finished
        is_past_delay = elapsed >= self.delay  # `refresh` would ignore the delay and draw.
        if is_slow and is_past_delay and not was_redrawn:
            self.bar.refresh()

    def __enter__(self) -> "Progress":
        self.bar = progress_bar(
            total=self.total,
            desc=self.label,
            unit="trace",
            smoothing=0,  # Estimate the time left from the mean speed, not the latest.
            delay=self.delay,
            disable=self.total == 1,
        )
        return self

    def __exit__(self, *_error: object) -> None:
        self.bar.close()
