"""Ways to drive lm-eval from tests."""

import json
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import lm_eval
import numpy as np
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex

from lm_eval_uspace import load_runs
from lm_eval_uspace.utils.files import bundled_folder

BUILTIN_TASKS = Path(lm_eval.__file__).parent / "tasks"
BUILD_INDEX = TaskIndex.build

# It lists the installed packages, which takes seconds in every evaluation.
mock.patch("lm_eval.evaluator.add_env_info").start()


def evaluate(
    model,
    run_dir,
    *,
    model_name="uspace-hf",
    tasks=("uspace_demo",),
    model_args=None,
    metadata=None,
    **options,
):
    """`simple_evaluate` on our tasks, with a small budget unless `gen_kwargs` is given."""
    manager = TaskManager(
        include_path=bundled_folder("tasks"), include_defaults=False, metadata=metadata
    )
    return lm_eval.simple_evaluate(
        **{"model": model_name, "gen_kwargs": {"max_gen_toks": 16}, **options},
        model_args={"pretrained": model, "run_dir": str(run_dir), **(model_args or {})},
        tasks=list(tasks),
        task_manager=manager,
    )


def command(*words, limit=12):
    """The `lm_eval` command within this process. Returns what it wrote to results.json."""
    with tempfile.TemporaryDirectory() as out:
        argv = ["lm_eval", "--output_path", out, *map(str, words)]
        argv += ["--limit", str(limit)] if limit else []
        with mock.patch.object(sys, "argv", argv), _without_builtin_tasks():
            cli_evaluate()
        results = json.loads(next(Path(out).rglob("results_*.json")).read_text())
        samples = []
        for path in Path(out).rglob("samples_*.jsonl"):
            samples += [json.loads(line) for line in path.read_text().splitlines()]
        return results | {"samples": samples}


def run_process(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def traces_by_id(folder):
    (run,) = load_runs(folder)
    return {trace.item_id: trace for trace in run.traces()}


def assert_same_traces(first, second):
    assert first.keys() == second.keys()
    for key, trace in first.items():
        assert trace.token_ids.tolist() == second[key].token_ids.tolist()
        assert trace.finish == second[key].finish
        assert trace.answer == second[key].answer
        for name in ("logprob", "entropy", "coordinates", "state"):
            np.testing.assert_allclose(getattr(trace, name), getattr(second[key], name), atol=1e-4)


@cache
def _index(paths):
    return BUILD_INDEX(list(paths))


def _without_builtin_tasks():
    """Indexing lm-eval's own thousands of tasks would take most of each test's time."""

    def build(paths):
        return dict(_index(tuple(path for path in paths if path != BUILTIN_TASKS)))

    return mock.patch.object(TaskIndex, "build", staticmethod(build))


def two_ranks():
    """What torchrun sets for each of two processes, over loopback alone."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "CUDA_VISIBLE_DEVICES": ""}
    env |= {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [env | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


if __name__ == "__main__":  # The `lm_eval` command, for a process of its own.
    with _without_builtin_tasks():
        cli_evaluate()
