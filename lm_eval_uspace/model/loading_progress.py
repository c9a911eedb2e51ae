"""Show transformers' "Loading weights" bar in the same way as our own progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging as transformers_logging

from lm_eval_uspace.utils.console import progress_bar


@contextmanager
def our_progress_bars() -> Iterator[None]:
    """Make transformers use our `progress_bar` within the `with` statement.

    transformers redraws its own bar ten times a second, which fills a log file during a long load.
    """
    previous_hook = transformers_logging.set_tqdm_hook(_make_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)


def _make_bar(their_factory: Callable[..., Any], args: tuple, options: dict[str, Any]) -> Any:
    """Make one bar. transformers calls this hook whenever it wants one.

    `their_factory` is the function that it would have called, with `args` and `options`.
    """
    if not transformers_logging.is_progress_bar_enabled():
        return their_factory(*args, **options)  # The user turned bars off, so this shows nothing.
    return progress_bar(*args, **options)
