"""Time a notebook's loop: load a run once, and then analyze one new score after another.

    python benchmarks/notebook.py RUN_FOLDER

*Loading* is the import of `load_answers` and its call with `traces=True`, in a fresh process.
An *analysis* computes a new column from the traces, calls `analyze` with paired tests of that
column against U-Lens and length, and gets `.metrics`, `.comparisons` and the summary for Jupyter.
Each analysis has a new score. The first one also pays for its imports.

On the title run, loading should take under 5 seconds, and each further analysis under 3.
CPU time includes that of worker processes.
"""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import lm_eval_uspace  # Its public names are imported on first use, and so within the timed steps.

# Each analysis tests another quantile of the tokens' entropies.
QUANTILES = (0.5, 0.6, 0.7, 0.8, 0.9)


def cpu_seconds() -> float:
    """Return the CPU time so far of this process and of its children that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


@contextmanager
def timed(step: str) -> Iterator[None]:
    """Print the wall time and the CPU time of a block, as a row of a Markdown table."""
    wall_before = time.perf_counter()
    cpu_before = cpu_seconds()
    yield
    wall = time.perf_counter() - wall_before
    print(f"| {step} | {wall:.2f} | {cpu_seconds() - cpu_before:.2f} |", flush=True)


def main() -> None:
    """Run the loop on the folder that the command names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="RUN_FOLDER")
    args = parser.parse_args()

    print("| step | wall (s) | CPU (s) |\n|---|---|---|")
    with timed("loading"):
        import numpy as np

        answers = lm_eval_uspace.load_answers(args.folder, traces=True)

    for number, quantile in enumerate(QUANTILES, start=1):
        with timed(f"analysis {number}"):
            answers["mine"] = answers.trace.map(
                lambda trace, q=quantile: np.quantile(trace.entropy, q), na_action="ignore"
            )
            report = lm_eval_uspace.analyze(answers, compare=["mine:ulens", "mine:length"])
            results = [report.metrics, report.comparisons, report._repr_html_()]
        assert all(len(result) for result in results)


if __name__ == "__main__":
    main()
