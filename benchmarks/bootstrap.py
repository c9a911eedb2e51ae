"""Time our bootstrap interval against a plain loop over scikit-learn's AUROC.

    python benchmarks/bootstrap.py

Both compute a 95% interval on 1,000 simulated answers, for the raw and the length-controlled AUROC.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from markdown_table import print_header, print_row
from sklearn.metrics import roc_auc_score

from lm_eval_uspace.analysis.stats import interval
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import RESAMPLES

ANSWERS = 1000
# The length control compares answers within ten bins of length, and skips a bin of fewer than 20.
BINS = 10
MIN_BIN_SIZE = 20


class Seconds(NamedTuple):
    """The time that some work took, by the clock and on the CPU."""

    wall: float
    cpu: float


def fastest_time(work: Callable[[], object], repeats: int) -> Seconds:
    """Do the work several times, and return the shortest time."""
    times = []
    for _ in range(repeats):
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        work()
        times.append(Seconds(time.perf_counter() - wall_start, time.process_time() - cpu_start))
    return min(times)


def loop_interval(wrong: Bools, score: Floats, length: Floats | None) -> Floats:
    """Compute the interval one resample at a time. With `length`, the AUROC is controlled."""
    rng = np.random.default_rng(0)
    aurocs = []
    for _ in range(RESAMPLES):
        rows = rng.integers(len(wrong), size=len(wrong))
        if length is None:
            aurocs.append(roc_auc_score(wrong[rows], score[rows]))
        else:
            aurocs.append(controlled_auroc(wrong[rows], score[rows], length[rows]))
    return np.quantile(aurocs, [0.025, 0.975])


def controlled_auroc(wrong: Bools, score: Floats, length: Floats) -> float:
    """Compute the AUROC within each bin of length, and average them by the bins' sizes."""
    inner_edges = np.quantile(length, np.linspace(0, 1, BINS + 1))[1:-1]
    bins = np.searchsorted(inner_edges, length, side="right")
    aurocs = []
    sizes = []
    for bin_number in range(BINS):
        in_bin = bins == bin_number
        if in_bin.sum() >= MIN_BIN_SIZE and 0 < wrong[in_bin].mean() < 1:
            aurocs.append(roc_auc_score(wrong[in_bin], score[in_bin]))
            sizes.append(in_bin.sum())
    return float(np.average(aurocs, weights=sizes))


def main() -> None:
    # Wrong answers are longer and score higher. No score is tied, which is our slowest case.
    rng = np.random.default_rng(0)
    wrong = rng.random(ANSWERS) < 0.35
    length = np.exp(7 + 0.7 * wrong + rng.normal(size=ANSWERS)).round()
    score = 0.7 * wrong + rng.normal(size=ANSWERS)

    print(f"{ANSWERS:,} answers, {RESAMPLES:,} resamples")
    print_header("metric", "method", "seconds", "CPU seconds", "CPU time as a multiple of ours")
    for metric, control in (("auroc", None), ("auroc_lc", length)):
        loop = fastest_time(partial(loop_interval, wrong, score, control), repeats=1)
        ours = fastest_time(partial(interval, wrong, score, control, metric=metric), repeats=5)
        for method, seconds in (("a loop over scikit-learn", loop), ("`interval`", ours)):
            multiple = f"{seconds.cpu / ours.cpu:.0f}"
            print_row(f"`{metric}`", method, f"{seconds.wall:.3g}", f"{seconds.cpu:.3g}", multiple)


if __name__ == "__main__":
    main()
