"""Time, peak memory and page size of `uspace report` on 8 models, and on all models of a table.

    python benchmarks/many_models.py ANSWERS.parquet

docs/census.md describes the table, which has 84 models. Each report runs as a command of its own,
on two cores. Its memory is the sum over all its processes, in which a shared page counts once.
That sum is read from /proc, so the script needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil

FEW_MODELS = 8
CORES = 2
CONFIDENCES = ("mean_token_probability", "stated_confidence")
SECONDS_BETWEEN_SAMPLES = 0.5  # A sample takes about 20 ms, which the report then lacks.


class Cost(NamedTuple):
    """What one report took."""

    seconds: float
    cpu_seconds: float
    memory_mb: float
    page_mb: float


def memory_in_use(process: psutil.Process) -> int:
    """Return the bytes that a process and its workers hold, as their proportional set size."""
    try:
        processes = [process, *process.children(recursive=True)]
        return sum(member.memory_full_info().pss for member in processes)
    except psutil.Error:  # One of them has just ended. The next sample will do.
        return 0


def children_cpu_seconds() -> float:
    """Return the CPU time of all finished child processes, with that of their own children."""
    times = os.times()
    return times.children_user + times.children_system


def measure_report(table: Path, out: Path) -> Cost:
    """Run `uspace report` on a table, and return what it took."""
    command = [str(Path(sys.executable).with_name("uspace")), "report", str(table)]
    command += ["--out", str(out)]
    for name in CONFIDENCES:
        command += ["--confidence", name]

    cpu_before = children_cpu_seconds()
    start = time.perf_counter()
    report = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while report.poll() is None:
        peak_bytes = max(peak_bytes, memory_in_use(report))
        time.sleep(SECONDS_BETWEEN_SAMPLES)
    if report.returncode:
        raise SystemExit(f"The report on {table} failed.")
    return Cost(
        seconds=time.perf_counter() - start,
        cpu_seconds=children_cpu_seconds() - cpu_before,
        memory_mb=peak_bytes / 1e6,
        page_mb=(out / "report.html").stat().st_size / 1e6,
    )


def print_cost(n_models: int, n_answers: int, cost: Cost) -> None:
    """Print one row of the table of results."""
    times = f"{cost.seconds:.0f} | {cost.cpu_seconds:.0f}"
    sizes = f"{cost.memory_mb:,.0f} | {cost.page_mb:.1f}"
    print(f"| {n_models} | {n_answers:,} | {times} | {sizes} |", flush=True)


def write_few_models(table: Path, target: Path) -> None:
    """Copy the answers of a few models, spread evenly over the sorted names."""
    answers = pd.read_parquet(table)
    models = np.sort(answers["model"].unique())
    chosen = [part[0] for part in np.array_split(models, FEW_MODELS)]
    answers[answers["model"].isin(chosen)].to_parquet(target, index=False)


def main() -> None:
    """Measure both reports, and say whether the cost grows faster than the number of answers."""
    parser = argparse.ArgumentParser(description="Measure a report on few and on many models.")
    parser.add_argument("answers", type=Path, help="the table that docs/census.md describes")
    table = parser.parse_args().answers
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])  # The reports inherit this.

    print("| models | answers | seconds | CPU seconds | peak MB | page MB |\n" + "|--:" * 6 + "|")
    costs = []
    answer_counts = []
    with tempfile.TemporaryDirectory() as folder:
        small_table = Path(folder, "few.parquet")
        write_few_models(table, small_table)
        for number, path in enumerate([small_table, table]):
            models = pd.read_parquet(path, columns=["model"])["model"]
            cost = measure_report(path, Path(folder, f"report{number}"))
            print_cost(models.nunique(), len(models), cost)
            costs.append(cost)
            answer_counts.append(len(models))

    few, many = costs
    answer_growth = answer_counts[1] / answer_counts[0]
    growths = {"Time": many.seconds / few.seconds, "Memory": many.memory_mb / few.memory_mb}
    print(f"\nThe answers grow {answer_growth:.1f} times.")
    for name, growth in growths.items():
        verdict = "no faster" if growth <= answer_growth else "FASTER"
        print(f"{name} grows {growth:.1f} times, which is {verdict}.")


if __name__ == "__main__":
    main()
