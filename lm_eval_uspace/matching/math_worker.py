"""The process that grades maths: a JSON request per line in, a JSON reply per line out.

It enforces its own bounds and ends when its input closes, so it cannot outlive a parent that was
killed by more than one request's time.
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
    "read": math_rules.read,
    "judge": math_rules.judge,
    "same": math_rules.same,
    "gold": math_rules.read_gold,
}


@contextlib.contextmanager
def bounded(seconds: float, memory: int) -> Iterator[None]:
    """End this process if the block uses more CPU time or memory than that."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()
        return

    def check_memory(*_: object) -> None:
        # An exception would not do: math-verify catches them all and carries on.
        if psutil.Process().memory_info().rss > memory:
            os._exit(OUT_OF_MEMORY)

    signal.signal(signal.SIGVTALRM, check_memory)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def prepare_limits(memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    # Left to its default, SIGPROF ends the process even in the middle of a C call.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPROF, signal.SIGVTALRM})
    # Stops one huge allocation between two checks. macOS may refuse, as does a lower hard limit.
    with contextlib.suppress(ValueError, OSError):
        ceiling = psutil.Process().memory_info().vms + 2 * memory
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, resource.getrlimit(resource.RLIMIT_AS)[1]))


def answer(job: str, arguments: dict[str, str]) -> tuple[Any, str | None]:
    try:
        return JOBS[job](**arguments), None
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except Exception:
        return None, "error"


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    # Compiles the patterns and loads the parser off the clock, and shows that they work.
    if not math_rules.judge(r"$\boxed{\sqrt{8}}$", r"2\sqrt{2}", "paper"):
        sys.exit("math-verify is installed, but fails on a simple expression")
    print("\nready", file=replies, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        prepare_limits(request["memory"])
        with bounded(request["seconds"], request["memory"]):
            reply = answer(request["job"], request["arguments"])
        print(json.dumps(reply), file=replies, flush=True)
        if psutil.Process().memory_info().rss > request["memory"] / 2:
            return  # What SymPy has cached must not count against the next answer.


if __name__ == "__main__":
    main()
