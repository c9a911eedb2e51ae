"""Time a layer study of eight blocks against eight separate runs with `block=`.

    python benchmarks/layers.py [--items 100] [--corpus FILE]

Both start from the same finished run and an empty cache, so each fits eight bases and reads the
same answers. Every command is a process of its own, timed from its start to its end.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lm_eval_uspace.sources.source import DEFAULT_MODEL


def time_module(command: list[str], folder: Path, cache_name: str) -> float:
    """Run `python -m COMMAND` in a folder, with its cache in a subfolder. Return the seconds."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=folder,
        env=os.environ | {"USPACE_CACHE_DIR": str(folder / cache_name)},
        capture_output=True,
        text=True,
    )
    if process.returncode != 0:
        sys.exit(process.stderr)
    return time.perf_counter() - start


def run_command(args: argparse.Namespace, block: str | None = None) -> list[str]:
    """Return the lm-eval command that records the demo task, with the lens at this block."""
    model_args = f"pretrained={args.model},dtype=float32"
    if args.corpus:
        model_args += f",corpus={args.corpus.resolve()}"
    if block is not None:
        model_args += f",block={block}"
    task_flags = ["--tasks", "uspace_demo", "--limit", str(args.items)]
    return ["lm_eval", "--model", "uspace-hf", "--model_args", model_args, *task_flags]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--blocks",
        default="3,6,10,13,16,20,23,26",
        help="leave out the model's default block, which the first run has read already",
    )
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--corpus", type=Path, help="default: the bundled passages")
    args = parser.parse_args()

    blocks = args.blocks.split(",")
    study = ["lm_eval_uspace.cli", "study", "layers", "uspace_runs", "--blocks", args.blocks]
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        time_module(run_command(args), folder, cache_name="first")
        study_seconds = time_module(study, folder, cache_name="study")
        separate_seconds = 0.0
        for block in blocks:
            separate_seconds += time_module(run_command(args, block), folder, cache_name="separate")
    print(f"The study: {study_seconds:.0f} s. {len(blocks)} runs: {separate_seconds:.0f} s.")
    print(f"The study takes {study_seconds / separate_seconds:.2f} of their time.")


if __name__ == "__main__":
    main()
