"""Run maths grading in a separate process, with limits on its time and memory.

`run_in_math_worker` sends a request to that process (`math_worker.py`) as one line of JSON, and
reads one line back. This *worker* exits if it exceeds a limit, and the next request starts a new
one.

SymPy can spend hours inside one C call, where no signal handler or thread can stop it, and
math-verify's own time-out works only on the main thread. A separate process has neither problem.
It is a plain subprocess, since multiprocessing would import the user's script again.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any, NamedTuple

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.subprocesses import child_command, child_environment

CPU_SECONDS = 5.0
"""The CPU time allowed for one request. The number follows math-verify's default time-out."""
MEMORY_BYTES = 2**30
"""The most memory that the worker may use."""
OUT_OF_MEMORY = 77
"""The exit status of a worker that exceeded its memory limit. The number is arbitrary."""
# The exit status of a worker that ran out of time. Its CPU timer kills it with SIGPROF, which
# `subprocess` reports as the negative signal number. Windows has no SIGPROF, so there the worker
# uses the timer of `faulthandler`, which exits with status 1.
_OUT_OF_TIME = -signal.SIGPROF if hasattr(signal, "SIGPROF") else 1
_PROBLEM_BY_EXIT_STATUS = {_OUT_OF_TIME: "timeout", OUT_OF_MEMORY: "memory"}


class WorkerResult(NamedTuple):
    """The outcome of one request."""

    value: Any
    """What the function returned, or None if it did not finish."""
    problem: str | None = None
    """Why it did not finish: `timeout`, `memory` or `error`. None if it finished.

    `error` means that the function raised an exception, or that the worker crashed.
    """


class _Worker:
    """Manages the worker process: starts it on first use, and restarts it after it has ended."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Drop the handle on any running process, without stopping that process."""
        # The lock is new too: a forked child may have inherited one that another thread held.
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, request: Json) -> WorkerResult:
        """Send a request and wait for its result. Requests from several threads take turns."""
        with self.lock:
            try:
                result = self._send(request)
                if result is None:
                    # The worker may have ended before this request. It exits between requests if
                    # its caches have grown large, or someone may have killed it. So we retry once,
                    # with a new worker.
                    result = self._send(request)
            except BaseException:
                # After Ctrl-C, a worker that kept running would still send this request's result,
                # and we would mistake it for the result of the next request.
                self.stop()
                raise
        return WorkerResult(None, "error") if result is None else result

    def _send(self, request: Json) -> WorkerResult | None:
        """Return a request's result, or None if the worker ended without exceeding a limit."""
        process = self.process or self._start()
        assert process.stdin and process.stdout
        # Writing fails if the worker has ended. That case is handled after the read below.
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        if line.endswith(b"\n"):
            value, problem = json.loads(line)
            return WorkerResult(value, problem)

        # There was no whole line, so the worker has ended. Its exit status says why.
        exit_status = process.wait()
        problem = _PROBLEM_BY_EXIT_STATUS.get(exit_status)
        self.stop()
        return WorkerResult(None, problem) if problem else None

    def _start(self) -> "subprocess.Popen[bytes]":
        """Start the worker, and return its process once it is ready for requests."""
        try:
            with tempfile.TemporaryFile() as log:
                process = subprocess.Popen(
                    child_command("lm_eval_uspace.matching.math_worker"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    # SymPy iterates over sets, so it needs a fixed hash seed to be reproducible.
                    env={**child_environment(), "PYTHONHASHSEED": "0"},
                    start_new_session=True,  # Ctrl-C in the terminal then reaches only the parent.
                )
                self.process = process
                assert process.stdout
                # The worker prints "ready" once it has started. Earlier lines are skipped, since
                # the user's environment may print at start-up, for example from `sitecustomize`.
                if any(line.strip() == b"ready" for line in process.stdout):
                    return process
                # The output ended without "ready", so the worker has failed.
                process.wait()
                log.seek(0)
                log_lines = log.read().decode(errors="replace").strip().split("\n")
                cause = log_lines[-1] or f"exit status {process.returncode}"
        except OSError as error:
            cause = str(error)
        raise UspaceError(
            f"The maths grader could not start ({cause}). Check that {sys.executable} runs and "
            "has math-verify: pip install math-verify psutil"
        )

    def stop(self) -> None:
        """End the worker, if it is running."""
        process = self.process
        self.process = None
        if process:
            process.kill()
            # This empty block runs `Popen.__exit__`, which closes the pipes and waits for the
            # process. Closing the pipe to a dead process can raise `OSError`.
            with contextlib.suppress(OSError), process:
                pass


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    # A forked child needs its own worker, or it and its parent would read each other's results.
    os.register_at_fork(after_in_child=_worker.reset)


def run_in_math_worker(job: str, **arguments: str) -> WorkerResult:
    """Run a function of `math_rules` within the time and memory limits, from any thread.

    Args:
        job: The name of the function to run (not a job of the engine). "read" extracts an answer's
            prediction, "gold" parses a gold, and "same" compares two predictions. "judge" compares
            an answer with a gold, and despite its name uses no judge model.
        **arguments: The function's arguments.
    """
    request = {"job": job, "arguments": arguments, "seconds": CPU_SECONDS, "memory": MEMORY_BYTES}
    return _worker.call(request)
