"""Scripts in processes of their own, forked from one that has imported the heavy libraries.

A new Python takes longer to import those than most scripts take to run. A fork skips the exit
handlers, so tests of how a process starts and ends use `driving.run_process`.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

MOST_SECONDS = 300
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["lm_eval.evaluator", "lm_eval.models.huggingface", "transformers.models.llama.modeling_llama"]
)


def run_forked(script, *words, envs=({},)):
    """One process for each of `envs`, side by side. All must succeed. Returns what they wrote."""
    argv = [str(word) for word in (script, *words)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        forks = [_SERVER.Process(target=_run, args=(argv, os.environ | env, log)) for env in envs]
        for fork in forks:
            fork.start()
        try:
            for fork in forks:
                fork.join(MOST_SECONDS)
            codes = [fork.exitcode for fork in forks]
        finally:
            for fork in forks:
                fork.kill()
        output = log.read_text()
    assert codes == [0] * len(envs), output[-4000:]
    return output


def _run(argv, env, log):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).parent))
    runpy.run_path(argv[0], run_name="__main__")
