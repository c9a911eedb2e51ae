"""A report's forked processes. They need a Python of their own, in which torch is not loaded."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import psutil
import pytest
from made_runs import make_cell, make_run

from lm_eval_uspace.data.prompts import math_item

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)
HEAD = """
import os, signal, sys, time
from lm_eval_uspace import UspaceError
from lm_eval_uspace.utils.parallel import in_parallel
"""


def python(program, *words, **options):
    command = [sys.executable, "-c", HEAD + textwrap.dedent(program), *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_results_keep_their_keys_and_errors_their_message():
    program = """
        results = in_parallel("", {n: lambda n=n: (n * n, os.getpid()) for n in range(9, 0, -1)})
        print([(n, square) for n, (square, pid) in results.items() if pid != os.getpid()])
        def refuse():
            raise UspaceError("Mend it.")
        for bad in (refuse, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            try:
                in_parallel("", {"good": int, "bad": bad})
            except UspaceError as error:
                print(error)
    """
    squares, refused, killed = python(program).communicate()[0].splitlines()
    assert squares == str([(n, n * n) for n in range(9, 0, -1)])
    assert refused == "Mend it."
    assert "memory" in killed
    assert "taskset" in killed


@pytest.mark.slow
def test_no_process_outlives_a_parent_that_is_killed():
    program = """
        def wait():
            os.write(1, f"{os.getpid()}\\n".encode())
            time.sleep(600)
        in_parallel("", {1: wait, 2: wait})
    """
    with python(program) as parent:
        children = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
    alive = psutil.wait_procs(children, timeout=60)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.slow
def test_a_report_is_the_same_on_one_core_and_on_several(tmp_path):
    run = make_run(tmp_path / "runs")
    make_cell(run, 60, truncated=3, task="short")
    maths = make_cell(run, 60, task="maths")
    for number, trace in enumerate(list(maths.traces())):
        item = math_item(trace.item_id, f"What is {number} halved?", f"{number}/2")
        maths.write(replace(trace, item=item, answer=f"\\boxed{{{number // 2}}}"))
    program = """
        from lm_eval_uspace.cli import main
        if sys.argv[1] == "one":
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        sys.exit(main(["report", "runs", "--resamples", "100", "--out", sys.argv[1]]))
    """
    for process in [python(program, name, cwd=tmp_path) for name in ("one", "several")]:
        process.communicate()
        assert process.returncode == 0
    one_core, several_cores = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.*")}
        for name in ("one", "several")
    )
    assert b"made/model,maths,41,answers,acc,0.5," in one_core["metrics.csv"]
    assert [
        name for name in one_core | several_cores if one_core.get(name) != several_cores.get(name)
    ] == []
