"""`uspace smoke`: test an installation from end to end, offline and with empty caches.

The test builds a tiny model, evaluates it with the `lm_eval` command, checks the run folder, and
makes a report whose numbers must equal lm-eval's. Each command runs in a process of its own, so
lm-eval has to find this package just as it does for a user. All files go to a temporary folder.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.store.run import load_runs
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError

N_ITEMS = 240
"""The number of questions. It is enough to fill the ten bins of length control."""
TIMEOUT_SECONDS = 600
"""The longest that one command may take."""
ERROR_LINES = 12
"""How many lines from the end of a failed command's stderr are shown."""
CHECKED_SCORES = [
    name
    for name, score in SCORES.items()
    if score.formula and score.in_table and name != "top_entropy"
]
"""The single-pass scores (those that have a formula) which lm-eval's table shows.

`top_entropy` is left out, because only a server gives it.
"""
# The environment variables that say where we and our libraries write caches and temporary files.
_CACHE_VARIABLES = (
    "USPACE_CACHE_DIR",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "XDG_CACHE_HOME",
    "MPLCONFIGDIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TMPDIR",
    "TEMP",
)
# pip installs a .pth file with this package. Python runs that file at start-up, which registers our
# model classes and tasks with lm-eval. The message calls this package "the plugin".
_PLUGIN_NOT_FOUND = (
    "lm-eval does not find the plugin. Install lm-eval-uspace again with pip, into the Python that "
    "runs lm_eval, which must read its .pth file."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags, of which there are none."""


def run(args: argparse.Namespace) -> int:
    """Run the steps in order and return 0, or raise an error that names the step that failed."""
    steps: dict[str, Callable[[Path], None]] = {
        "building a tiny thinking model": _build,
        "lm_eval --model uspace-hf": _evaluate,
        "the basis and the traces": _check_run,
        "uspace report": _check_report,
    }
    with tempfile.TemporaryDirectory(prefix="uspace-smoke-") as folder:
        for name, step in steps.items():
            started = time.monotonic()
            try:
                step(Path(folder))
            except (ValueError, OSError, LookupError, subprocess.SubprocessError) as error:
                raise UspaceError(f"The smoke test broke at: {name}\n{error}") from error
            print_safely(f"ok  {name} ({time.monotonic() - started:.0f} s)")
    print_safely("The installation works.")
    return 0


def _run_module(folder: Path, module: str, arguments: list[str]) -> None:
    """Run `python -m MODULE` in the folder, offline and with all caches inside that folder."""
    cache = folder / "cache"
    cache.mkdir(exist_ok=True)
    environment = dict(os.environ)
    # Distributed launchers set WORLD_SIZE, which would make the command wait for other processes.
    environment.pop("WORLD_SIZE", None)
    environment.update(dict.fromkeys(_CACHE_VARIABLES, str(cache)))
    environment.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    process = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
    )
    if process.returncode == 0:
        return
    last_lines = "\n".join(process.stderr.strip().splitlines()[-ERROR_LINES:])
    is_not_registered = (
        "not found: uspace" in last_lines  # lm-eval's error for an unknown task.
        or "'uspace-hf'" in last_lines  # lm-eval's error for an unknown model.
        # Our error if registering with lm-eval fails. It is printed at start-up and does not stop
        # the command, so it may come before the last lines.
        or "cannot plug" in process.stderr
    )
    raise ValueError(f"{last_lines}\n{_PLUGIN_NOT_FOUND}" if is_not_registered else last_lines)


def _build(folder: Path) -> None:
    """Write the tiny model and a file of multiple-choice questions."""
    _run_module(folder, "lm_eval_uspace.cli.smoke_model", ["model"])  # Saves it to ./model.
    # The model answers A or B at random, so about half of its answers are right.
    rows = [{"question": f"No. {n}?", "options": ["x", "y"], "answer": "A"} for n in range(N_ITEMS)]
    (folder / "q.jsonl").write_text("\n".join(json.dumps(row) for row in rows))


def _evaluate(folder: Path) -> None:
    """Run lm-eval, and check that it gives a length-controlled AUROC for all `CHECKED_SCORES`."""
    arguments = [
        "--model", "uspace-hf",
        "--model_args", "pretrained=./model",
        "--tasks", "uspace_custom",
        "--metadata", '{"file": "q.jsonl"}',
        "--gen_kwargs", "max_gen_toks=40",
        "--output_path", "results",
    ]  # fmt: skip
    _run_module(folder, "lm_eval", arguments)
    results = _read_lm_eval_results(folder)
    for name in CHECKED_SCORES:
        length_controlled_auroc = results[f"auroc_lc,{name}"]
        if not math.isfinite(length_controlled_auroc):
            raise ValueError(f"lm-eval's table has no length-controlled AUROC for {name}.")


def _read_lm_eval_results(folder: Path) -> dict[str, float]:
    """Return lm-eval's results for the task, by "metric,score", as in "auroc,mean_nll"."""
    (path,) = (folder / "results").rglob("results_*.json")
    return dict(json.loads(path.read_bytes())["results"]["uspace_custom"])


def _check_run(folder: Path) -> None:
    """Check that the stored basis and traces are complete and agree with each other."""
    (stored_run,) = load_runs(folder / "uspace_runs")
    basis = stored_run.basis  # [hidden size, 4], one column for each category of doubt.
    traces = list(stored_run.traces())
    if basis is None or not np.allclose(basis.T @ basis, np.eye(4), atol=1e-4):
        raise ValueError("The fitted basis is not orthonormal.")
    # `trace.markers` is the number of markers in the generated text, which should be 1. The tiny
    # model thinks for a random number of tokens, so a few answers are truncated before the marker.
    # It is therefore enough that half of the answers have the marker.
    n_with_marker = sum(trace.markers == 1 for trace in traces)
    if len(traces) != N_ITEMS or n_with_marker < N_ITEMS / 2:
        raise ValueError("Traces are missing, or the end of their thinking was not found.")
    # `trace.state` [hidden size] is the hidden state of the token at index `trace.readout`.
    # Projecting it onto the basis must give that token's row of `trace.coordinates` [tokens, 4],
    # up to rounding errors.
    for trace in traces:
        if not np.allclose(trace.coordinates[trace.readout], trace.state @ basis, atol=1e-2):
            raise ValueError("The stored states do not give the stored coordinates.")


def _check_report(folder: Path) -> None:
    """Make a report, and check that it has all its files and the same AUROCs as lm-eval."""
    _run_module(folder, "lm_eval_uspace.cli", ["report", "uspace_runs", "--resamples", "100"])
    report_folder = folder / "uspace_report"
    expected = _read_lm_eval_results(folder)
    with (report_folder / "metrics.csv").open(encoding="utf-8") as file:
        reported = {f"{row['metric']},{row['score']}": row["value"] for row in csv.DictReader(file)}
    for metric in ("auroc", "auroc_lc"):
        for name in CHECKED_SCORES:
            key = f"{metric},{name}"
            if not math.isclose(float(reported[key]), expected[key], abs_tol=1e-9):
                raise ValueError(
                    f"{key} is {reported[key]} in the report and {expected[key]} in lm-eval."
                )
    for pattern in ("report.html", "tables.tex", "figures/*.pdf", "figures/*.png"):
        if not any(report_folder.glob(pattern)):
            raise ValueError(f"The report has no {pattern}.")
