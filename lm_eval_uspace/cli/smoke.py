"""`uspace smoke`: the whole path on a tiny model, offline and with an empty cache.

Each step is a process of its own, so that lm-eval must find the plugin as it does for a user.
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

# Enough for the ten length bins.
ITEMS = 240
MOST_SECONDS = 600
# Those of lm-eval's table that local weights give.
SHOWN = [n for n, one in SCORES.items() if one.formula and one.in_table and n != "top_entropy"]
_CACHES = (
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
_NOT_FOUND = (
    "lm-eval does not find the plugin. Install lm-eval-uspace again with pip, into the Python that "
    "runs lm_eval, which must read its .pth file."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    steps: dict[str, Callable[[Path], None]] = {
        "building a tiny thinking model": _build,
        "lm_eval --model uspace-hf": _evaluate,
        "the lens and the traces": _check_run,
        "uspace report": _report,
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


def _call(folder: Path, module: str, *words: str) -> None:
    (folder / "cache").mkdir(exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name != "WORLD_SIZE"}
    environment |= dict.fromkeys(_CACHES, str(folder / "cache"))
    environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-m", module, *words],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=MOST_SECONDS,
    )
    if done.returncode:
        said = "\n".join(done.stderr.strip().splitlines()[-12:])
        is_lost = (
            "not found: uspace" in said or "'uspace-hf'" in said or "cannot plug" in done.stderr
        )
        raise ValueError(f"{said}\n{_NOT_FOUND}" if is_lost else said)


def _build(folder: Path) -> None:
    _call(folder, "lm_eval_uspace.cli.smoke_model", "model")
    rows = ({"question": f"No. {n}?", "options": ["x", "y"], "answer": "A"} for n in range(ITEMS))
    (folder / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))


def _evaluate(folder: Path) -> None:
    words = [
        "--model",
        "uspace-hf",
        "--model_args",
        "pretrained=./model",
        "--tasks",
        "uspace_custom",
    ]
    words += ["--metadata", '{"file": "q.jsonl"}', "--gen_kwargs", "max_gen_toks=40"]
    _call(folder, "lm_eval", *words, "--output_path", "results")
    results = _results(folder)
    if undefined := [name for name in SHOWN if not math.isfinite(results[f"auroc_lc,{name}"])]:
        raise ValueError(f"lm-eval's table has no length-controlled AUROC for {undefined[0]}.")


def _results(folder: Path) -> dict[str, float]:
    (path,) = (folder / "results").rglob("results_*.json")
    return dict(json.loads(path.read_bytes())["results"]["uspace_custom"])


def _check_run(folder: Path) -> None:
    (made,) = load_runs(folder / "uspace_runs")
    basis, traces = made.basis, list(made.traces())
    if basis is None or not np.allclose(basis.T @ basis, np.eye(4), atol=1e-4):
        raise ValueError("The fitted basis is not orthonormal.")
    if len(traces) != ITEMS or sum(trace.markers == 1 for trace in traces) < ITEMS / 2:
        raise ValueError("Traces are missing, or the end of their thinking was not found.")
    if not all(np.allclose(t.coordinates[t.readout], t.state @ basis, atol=1e-2) for t in traces):
        raise ValueError("The stored states do not give the stored coordinates.")


def _report(folder: Path) -> None:
    _call(folder, "lm_eval_uspace.cli", "report", "uspace_runs", "--resamples", "100")
    out, expected = folder / "uspace_report", _results(folder)
    with (out / "metrics.csv").open(encoding="utf-8") as file:
        found = {f"{row['metric']},{row['score']}": row["value"] for row in csv.DictReader(file)}
    for key in (f"{metric},{name}" for metric in ("auroc", "auroc_lc") for name in SHOWN):
        if not math.isclose(float(found[key]), expected[key], abs_tol=1e-9):
            raise ValueError(f"{key} is {found[key]} in the report and {expected[key]} in lm-eval.")
    for pattern in ("report.html", "tables.tex", "figures/*.pdf", "figures/*.png"):
        if not any(out.glob(pattern)):
            raise ValueError(f"The report has no {pattern}.")
