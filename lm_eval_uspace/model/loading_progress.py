"""Show transformers' "Loading weights" bar in the same way as our own progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging as transformers_logging

from lm_eval_uspace.utils.console import progress_bar


@contextmanager
def our_progress_bars() -> Iterator[None]:
    """Make transformers use our `progress_bar` within the `with` statement.

    The default bar is redrawn ten times a second, which fills a log file during a long load. Our
    bar writes to a log file only about twice a minute.
    """
    previous_hook = transformers_logging.set_tqdm_hook(_make_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)


def _make_bar(default_factory: Callable[..., Any], args: tuple, options: dict[str, Any]) -> Any:
    """Create a progress bar. transformers calls this hook each time it needs a bar.

    Without the hook, transformers would call `default_factory(*args, **options)`.
    """
    if not transformers_logging.is_progress_bar_enabled():
        # The user turned bars off. In that case, `default_factory` creates a silent dummy bar.
        return default_factory(*args, **options)
    return progress_bar(*args, **options)
