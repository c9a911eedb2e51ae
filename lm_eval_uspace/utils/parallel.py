"""Run the jobs of a report on several cores, in forked processes.

Making a report takes many small NumPy calls and Matplotlib plots, each of which uses only one core.
A *job* here is any function without arguments.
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
_worker_jobs: Sequence[Callable[[], Any]] = ()
"""All the jobs, inside a worker process. The parent sends a worker only the index of a job."""


def in_parallel(label: str, jobs: Mapping[K, Callable[[], T]]) -> dict[K, T]:
    """Call every job, in parallel where that is safe, and return each result under its job's key.

    The workers are forked, so they start at once and have everything that a job refers to. Only
    a job's result is pickled.

    Args:
        label: The text of the progress bar.
        jobs: Functions without arguments. A job must not change anything outside itself, since
            the parent process would not see the change.
    """
    # `with_progress` wraps an iterable like tqdm. The bar appears after a delay of one second.
    with_progress = partial(progress_bar, desc=label, total=len(jobs), leave=False, delay=1)
    pool = _make_pool(list(jobs.values()))
    if pool is None:
        return {key: job() for key, job in with_progress(jobs.items())}
    # The workers, which `pool.map` forks below, share the parent's memory until they write to it.
    # Garbage collection writes to every object that it visits, and so would copy much of that
    # memory. `gc.freeze` excludes all existing objects from garbage collection.
    gc.freeze()
    try:
        # Limit NumPy to one thread in each worker, since the workers already fill the cores.
        with threadpool_limits(1):
            results = pool.map(_run_job, range(len(jobs)))
            return dict(zip(jobs, with_progress(results), strict=True))
    except BrokenProcessPool as error:
        raise UspaceError(
            "A worker process was killed, probably because memory ran out. Run the command on "
            "fewer cores, as with `taskset -c 0 uspace ...`."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
        gc.unfreeze()


def _make_pool(jobs: Sequence[Callable[[], Any]]) -> ProcessPoolExecutor | None:
    """Return a pool of forked workers, or None if the jobs should run in this process."""
    # Forking is safe only on Linux, and not once torch has started its threads. If torch has been
    # imported, we assume that those threads are running.
    if sys.platform != "linux" or "torch" in sys.modules:
        return None
    is_worker = multiprocessing.parent_process() is not None
    if is_worker:  # A job may call `in_parallel` too, but the cores are already busy then.
        return None
    usable_cores = len(os.sched_getaffinity(0))
    n_workers = min(usable_cores, MAX_WORKERS, len(jobs))
    if n_workers <= 1:
        return None
    try:
        return ProcessPoolExecutor(
            max_workers=n_workers,
            mp_context=multiprocessing.get_context("fork"),
            initializer=_start_worker,
            initargs=(jobs,),  # A forked worker inherits the jobs, so they are not pickled.
        )
    except (OSError, NotImplementedError):  # A pool needs semaphores, which some containers lack.
        return None


def _start_worker(jobs: Sequence[Callable[[], Any]]) -> None:
    """Prepare a newly forked worker process."""
    global _worker_jobs
    _worker_jobs = jobs
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the worker without a traceback.
    threading.Thread(target=_exit_when_parent_dies, daemon=True).start()


def _exit_when_parent_dies() -> None:
    """Wait for the parent process to end, then end this worker, so that it is not left behind."""
    parent = multiprocessing.parent_process()
    assert parent  # It is None only in the main process.
    parent.join()
    os._exit(1)  # `sys.exit` would end only this thread.


def _run_job(index: int) -> Any:
    return _worker_jobs[index]()
