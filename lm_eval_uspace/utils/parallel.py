"""Call independent functions on several cores, in forked processes.

Making a report takes many small NumPy calls and Matplotlib plots, each of which uses only one core.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from lm_eval_uspace.utils.console import progress_bar
from lm_eval_uspace.utils.errors import UspaceError

MAX_WORKERS = 8
"""The limit on worker processes, however many cores the machine has. The number is a choice."""
K = TypeVar("K")
T = TypeVar("T")
_worker_functions: Sequence[Callable[[], Any]] = ()
"""A worker process's copy of all the functions. The parent sends only the index of one to call."""


def in_parallel(label: str, functions: Mapping[K, Callable[[], T]]) -> dict[K, T]:
    """Call every function, in parallel where that is safe. Return the results under the same keys.

    The workers are forked, so they start at once and have everything that a function refers to.
    Only a function's result is pickled.

    Args:
        label: The text of the progress bar.
        functions: Functions without arguments. They must not change any shared object, since the
            parent process would not see the change.
    """
    # `with_progress` wraps an iterable like tqdm. The bar appears after a delay of one second.
    with_progress = partial(progress_bar, desc=label, total=len(functions), leave=False, delay=1)
    executor = _make_executor(list(functions.values()))
    if executor is None:
        return {key: function() for key, function in with_progress(functions.items())}
    # The workers, which `executor.map` forks below, share the parent's memory until they write to
    # it. Garbage collection writes to every object that it visits, and so would copy much of that
    # memory. `gc.freeze` excludes all existing objects from garbage collection.
    gc.freeze()
    try:
        # Limit NumPy to one thread, since the workers already fill the cores. They inherit this
        # limit when they are forked.
        with threadpool_limits(1):
            results = executor.map(_call_function, range(len(functions)))
            return dict(zip(functions, with_progress(results), strict=True))
    except BrokenProcessPool as error:
        raise UspaceError(
            "A worker process was killed, probably because memory ran out. Run the command on "
            "fewer cores, as with `taskset -c 0 uspace ...`."
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)
        gc.unfreeze()


def _make_executor(functions: Sequence[Callable[[], Any]]) -> ProcessPoolExecutor | None:
    """Return an executor with forked workers, or None to call the functions in this process."""
    # Forking is safe only on Linux, and not once torch has started its threads. If torch has been
    # imported, we assume that those threads are running.
    if sys.platform != "linux" or "torch" in sys.modules:
        return None
    is_worker = multiprocessing.parent_process() is not None
    if is_worker:  # A function may call `in_parallel` too, but the cores are already busy then.
        return None
    usable_cores = len(os.sched_getaffinity(0))
    n_workers = min(usable_cores, MAX_WORKERS, len(functions))
    if n_workers <= 1:
        return None
    try:
        return ProcessPoolExecutor(
            max_workers=n_workers,
            mp_context=multiprocessing.get_context("fork"),
            initializer=_start_worker,
            initargs=(functions,),  # A forked worker inherits these, so they are not pickled.
        )
    except (OSError, NotImplementedError):  # It needs semaphores, which some containers lack.
        return None


def _start_worker(functions: Sequence[Callable[[], Any]]) -> None:
    """Prepare a newly forked worker process."""
    global _worker_functions
    _worker_functions = functions
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the worker without a traceback.
    threading.Thread(target=_exit_when_parent_dies, daemon=True).start()


def _exit_when_parent_dies() -> None:
    """Wait for the parent process to end, then end this worker, so that it is not left behind."""
    parent = multiprocessing.parent_process()
    assert parent  # It is None only in the main process.
    parent.join()
    os._exit(1)  # `sys.exit` would end only this thread.


def _call_function(index: int) -> Any:
    return _worker_functions[index]()
