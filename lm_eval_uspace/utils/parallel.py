"""Work on several cores, for a report: NumPy's small calls and Matplotlib each keep to one."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits
from tqdm import tqdm

from lm_eval_uspace.utils.errors import UspaceError

MOST_PROCESSES = 8
K = TypeVar("K")
T = TypeVar("T")
_jobs: Sequence[Callable[[], Any]] = ()


def in_parallel(label: str, jobs: Mapping[K, Callable[[], T]]) -> dict[K, T]:
    """Each job's result, under its key. A job may change nothing outside itself.

    The processes are forked, so they start at once and have all that a job refers to. Only its
    result is pickled.
    """
    shown = partial(tqdm, desc=label, total=len(jobs), leave=False, disable=None, delay=1)
    if not (pool := _pool([*jobs.values()])):
        return {key: job() for key, job in shown(jobs.items())}
    gc.freeze()  # Or each process would go through, and so copy, all objects that it inherits.
    try:
        with threadpool_limits(1):  # Or each small matrix product would start threads of its own.
            return dict(zip(jobs, shown(pool.map(_do, range(len(jobs)))), strict=True))
    except BrokenProcessPool as error:
        raise UspaceError(
            "One of its processes was killed, most likely for want of memory. Give it fewer "
            "cores, as with `taskset -c 0 uspace ...`."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _pool(jobs: Sequence[Callable[[], Any]]) -> ProcessPoolExecutor | None:
    """Forking is safe only on Linux, and not once torch has started its threads."""
    if sys.platform != "linux" or "torch" in sys.modules or multiprocessing.parent_process():
        return None
    count = min(len(os.sched_getaffinity(0)), MOST_PROCESSES, len(jobs))
    with suppress(OSError, NotImplementedError):  # Some containers have no semaphores.
        if count > 1:
            return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (jobs,))
    return None


def _start(jobs: Sequence[Callable[[], Any]]) -> None:
    global _jobs
    _jobs = jobs
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _do(number: int) -> Any:
    return _jobs[number]()
