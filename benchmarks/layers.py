"""Time a layer study of eight blocks against eight separate runs with `block=`.

    python benchmarks/layers.py [--items 100] [--corpus FILE]

Both start from the same finished run and a cold cache, so each fits eight bases and reads the same
answers. Every command is a process of its own, timed from its start to its end.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lm_eval_uspace.sources.source import DEFAULT_MODEL


def timed(folder: Path, cache: str, *words: object) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, words)],
        cwd=folder,
        env=os.environ | {"USPACE_CACHE_DIR": str(folder / cache)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--blocks", default="3,6,10,13,16,20,23,26", help="not the model's own")
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--corpus", type=Path, help="default: the bundled passages")
    args = parser.parse_args()
    corpus = f",corpus={args.corpus.resolve()}" if args.corpus else ""
    run = ["lm_eval", "--model", "uspace-hf", "--tasks", "uspace_demo", "--limit", args.items]
    run += ["--model_args", f"pretrained={args.model},dtype=float32{corpus}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        timed(folder, "first", *run)
        study = ["lm_eval_uspace.cli", "study", "layers", "uspace_runs", "--blocks", args.blocks]
        together = timed(folder, "study", *study)
        blocks = args.blocks.split(",")
        apart = sum(timed(folder, "apart", *run[:-1], f"{run[-1]},block={b}") for b in blocks)
    print(f"The study: {together:.0f} s. {len(blocks)} runs: {apart:.0f} s.")
    print(f"The study takes {together / apart:.2f} of their time.")


if __name__ == "__main__":
    main()
