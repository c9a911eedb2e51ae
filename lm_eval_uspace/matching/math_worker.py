"""The process that grades maths. `math_process.py` starts it and sends it requests.

Each line of its input is a JSON request. Its key `job` names a function in `JOBS`, and is unrelated
to the engine's jobs. The other keys are that function's `arguments`, and the limits `seconds` and
`memory` (in bytes). For each request the worker writes one line, the JSON list `[value, problem]`.
`problem` is null, or "error" if the function raised an exception. If the function exceeds a limit,
the worker exits without writing a line.

Answers are compared by the library math-verify, which is built on SymPy.

The worker enforces its own limits, and ends when its input closes. So if its parent is killed, it
runs on for at most the time of one request.
"""

import contextlib
import faulthandler
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import psutil

from lm_eval_uspace.matching import math_rules
from lm_eval_uspace.matching.math_process import OUT_OF_MEMORY

JOBS: dict[str, Any] = {
    "read": math_rules.read_prediction,
    "judge": math_rules.is_correct,  # A rule-based check, unrelated to the judge model.
    "same": math_rules.are_same,
    "gold": math_rules.read_gold,
}
"""The functions that a request can name."""
_MEMORY_CHECK_SECONDS = 0.05


@contextlib.contextmanager
def bounded(seconds: float, memory: int) -> Iterator[None]:
    """End this process if the `with` block uses more CPU seconds or bytes of memory than given.

    Windows has no timer signals. There, `seconds` limits the wall time, and `memory` is ignored.
    The block must not raise an exception, since that would leave the timers running.
    """
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)  # A watchdog that ends the process.
        yield
        faulthandler.cancel_dump_traceback_later()
        return

    def check_memory(*_: object) -> None:
        # Exit directly, because math-verify would catch an exception and carry on.
        if psutil.Process().memory_info().rss > memory:
            os._exit(OUT_OF_MEMORY)  # This exit status tells the parent why the worker ended.

    # Both timers count CPU time. ITIMER_VIRTUAL sends SIGVTALRM at regular intervals, to check the
    # memory. ITIMER_PROF sends SIGPROF once, after `seconds`, which ends the process.
    signal.signal(signal.SIGVTALRM, check_memory)
    first_delay = interval = _MEMORY_CHECK_SECONDS
    signal.setitimer(signal.ITIMER_VIRTUAL, first_delay, interval)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    yield
    # A time of 0 cancels a timer.
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def prepare_limits(memory: int) -> None:
    """Make sure that the signals of `bounded` arrive, and cap the address space."""
    if sys.platform == "win32":
        return
    import resource  # Imported here, since Windows lacks it.

    # The parent may have ignored or blocked these signals, and this process would inherit that.
    # SIGPROF's default action ends the process, even in the middle of a C call.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPROF, signal.SIGVTALRM})
    # `bounded` checks the memory only periodically, so it cannot stop a single huge allocation. The
    # cap on the address space can. The cap leaves room for twice `memory`, so that `bounded`
    # normally acts first. Setting the cap can fail on macOS, or if the system's hard limit is below
    # the cap. The worker then relies on `bounded` alone.
    with contextlib.suppress(ValueError, OSError):
        address_space_in_use = psutil.Process().memory_info().vms
        ceiling = address_space_in_use + 2 * memory
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, hard_limit))


def run_job(job: str, arguments: dict[str, str]) -> tuple[Any, str | None]:
    """Call the named function, and return `(value, None)`, or `(None, "error")` if it raises.

    A `MemoryError` ends the process instead.
    """
    try:
        return JOBS[job](**arguments), None
    except MemoryError:  # An allocation was refused, so exit as `bounded` does at its limit.
        os._exit(OUT_OF_MEMORY)
    except Exception:
        return None, "error"


def main() -> None:
    """Serve requests until the input closes, or until too much memory is in use."""
    # Whatever a library prints goes to stderr, so that it cannot be mistaken for a result.
    results = sys.stdout
    sys.stdout = sys.stderr
    # The parent reads stderr only to explain a failed start, so log messages would reach nobody.
    logging.disable()
    # This warm-up checks that math-verify works. It also loads the parser now, so that the loading
    # does not count against the first request's time limit.
    if not math_rules.is_correct(r"$\boxed{\sqrt{8}}$", gold=r"2\sqrt{2}", rule="paper"):
        sys.exit("math-verify is installed, but fails on a simple expression")
    # The parent waits for a line that says only "ready". The leading line break ends any unfinished
    # line that was printed during start-up.
    print("\nready", file=results, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        prepare_limits(request["memory"])
        with bounded(request["seconds"], request["memory"]):
            result = run_job(request["job"], request["arguments"])
        print(json.dumps(result), file=results, flush=True)
        # SymPy's caches grow with every request, which leaves less memory for later requests. So
        # the worker ends once it uses half of the memory limit, and the parent starts a new worker.
        if psutil.Process().memory_info().rss > request["memory"] / 2:
            return


if __name__ == "__main__":
    main()
