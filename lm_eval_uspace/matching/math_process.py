"""The process that grades maths, seen from outside.

SymPy can spend hours inside one C call, where no signal handler or thread can stop it, and
math-verify's own time-out works only on the main thread. A separate process has neither problem.
It is a plain subprocess, as multiprocessing would import the user's script again.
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
"""For each request. math-verify allows itself as long, but by the clock."""
MEMORY_BYTES = 2**30
OUT_OF_MEMORY = 77
"""The exit status of a worker that passed its memory bound."""
# Without SIGPROF (Windows), faulthandler's watchdog ends the worker, with status 1.
_OUT_OF_TIME = -signal.SIGPROF if hasattr(signal, "SIGPROF") else 1
_PROBLEM_OF_STATUS = {_OUT_OF_TIME: "timeout", OUT_OF_MEMORY: "memory"}


class WorkerResult(NamedTuple):
    value: Any
    problem: str | None = None


class _Worker:
    """Starts on first use, and again after a request has ended it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, request: Json) -> WorkerResult:
        with self.lock:
            try:
                # A worker that ended within its bounds may have retired or been killed from
                # outside, which says nothing about the answer. So the request gets a second try.
                return self._try(request) or self._try(request) or WorkerResult(None, "error")
            except BaseException:
                self.stop()  # After Ctrl-C, its late reply would pass for the next request's.
                raise

    def _try(self, request: Json) -> WorkerResult | None:
        process = self.process or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        if line.endswith(b"\n"):
            return WorkerResult(*json.loads(line))
        problem = _PROBLEM_OF_STATUS.get(process.wait())
        self.stop()
        return WorkerResult(None, problem) if problem else None

    def _start(self) -> "subprocess.Popen[bytes]":
        try:
            with tempfile.TemporaryFile() as log:
                self.process = process = subprocess.Popen(
                    child_command("lm_eval_uspace.matching.math_worker"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    # SymPy iterates over sets, so a fixed hash seed keeps its results fixed.
                    env={**child_environment(), "PYTHONHASHSEED": "0"},
                    start_new_session=True,
                )
                assert process.stdout
                # Start-up hooks of the user's environment may print before the worker does.
                if any(line.strip() == b"ready" for line in process.stdout):
                    return process
                process.wait()
                log.seek(0)
                said = log.read().decode(errors="replace").strip()
                cause = said.rpartition("\n")[2] or f"exit status {process.returncode}"
        except OSError as error:
            cause = str(error)
        raise UspaceError(
            f"The maths grader could not start ({cause}). Check that {sys.executable} runs and "
            "has math-verify: pip install math-verify psutil"
        )

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:  # Closes the pipes and waits.
                pass


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.forget)  # Two readers would swap replies.


def in_worker(job: str, **arguments: str) -> WorkerResult:
    """Run one function of `math_rules` within the time and memory bounds, from any thread."""
    limits = {"seconds": CPU_SECONDS, "memory": MEMORY_BYTES}
    return _worker.call({"job": job, "arguments": arguments, **limits})
