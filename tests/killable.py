"""Runs the demo in a process of its own, and stops it in a chosen way at a chosen trace.

    python killable.py MODEL RUN_DIR LIMIT [HOW:AFTER ...]

Each HOW:AFTER is one attempt in a forked child, which saves importing torch again. Each trace
that is generated is noted in RUN_DIR.log. Under torchrun it is a plain run. KILLABLE_OPTIONS
may hold further arguments of `evaluate`, as JSON.
"""

import errno
import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

from driving import evaluate

import lm_eval_uspace.harness.model  # noqa: F401
from lm_eval_uspace.store.cell import Cell

model, run_dir, limit, *attempts = sys.argv[1:]
OPTIONS = json.loads(os.environ.get("KILLABLE_OPTIONS", "{}"))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".


def full_disk(_descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


def attempt(how=None, after=None):
    write, written = Cell.write, count()

    def write_or_stop(cell, trace, *derived):
        if next(written) == after:
            # Within the write, when the temporary file is there and the trace is not.
            number = getattr(signal, how, None)
            os.fsync = (lambda _: os.kill(os.getpid(), number)) if number else full_disk
        write(cell, trace, *derived)
        with Path(f"{run_dir}.log").open("a") as log:
            log.write(trace.item_id + "\n")

    Cell.write = write_or_stop
    if results := evaluate(model, run_dir, limit=int(limit), batch_size=6, **OPTIONS):
        Path(f"{run_dir}.json").write_text(json.dumps(results["results"]))


for how, _, after in (text.partition(":") for text in attempts):
    if (child := os.fork()) == 0:
        attempt(how, int(after))
        os._exit(0)
    assert os.waitpid(child, 0)[1] != 0, f"{how} did not stop the run"
attempt()
