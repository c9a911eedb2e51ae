"""Time an interval against a loop over scikit-learn: python benchmarks/bootstrap.py"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from lm_eval_uspace.analysis.stats import interval
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import RESAMPLES
from lm_eval_uspace.scores.registry import SCORES


class Seconds(NamedTuple):
    wall: float
    cpu: float

    def __str__(self) -> str:
        return f"{self.wall:.3g} | {self.cpu:.3g}"


PAPER_SCORES = list(SCORES)[:9]


def timed(work: Callable[[], object], repeats: int = 1) -> Seconds:
    """The fastest of the repeats."""
    times = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        times.append(Seconds(time.perf_counter() - wall, time.process_time() - cpu))
    return min(times)


def made_items(rng: np.random.Generator, n: int) -> tuple[Bools, Floats, Floats]:
    """Wrong, length and eight scores. No score is tied, which is our slowest case."""
    wrong = rng.random(n) < 0.35
    length = np.exp(7 + 0.7 * wrong + rng.normal(size=n)).round()
    return wrong, length, 0.7 * wrong + rng.normal(size=(len(PAPER_SCORES) - 1, n))


def loop_interval(wrong: Bools, score: Floats, length: Floats | None) -> Floats:
    rng, values = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        draw = rng.integers(len(wrong), size=len(wrong))
        if length is None:
            values.append(roc_auc_score(wrong[draw], score[draw]))
        else:
            values.append(loop_controlled(wrong[draw], score[draw], length[draw]))
    return np.quantile(values, [0.025, 0.975])


def loop_controlled(wrong: Bools, score: Floats, length: Floats) -> float:
    bins = np.searchsorted(np.quantile(length, np.linspace(0, 1, 11))[1:-1], length, "right")
    masks = [bins == number for number in range(10)]
    used = [mask for mask in masks if mask.sum() >= 20 and 0 < wrong[mask].mean() < 1]
    values = [roc_auc_score(wrong[mask], score[mask]) for mask in used]
    return float(np.average(values, weights=[mask.sum() for mask in used]))


def row(work: str, seconds: Seconds, remark: str = "") -> None:
    print(f"| {work} | {seconds} | {remark} |", flush=True)


def main() -> None:
    print(f"| Work, with {RESAMPLES:,} resamples | Wall (s) | CPU (s) | By CPU time |")
    print("|---|--:|--:|---|")
    wrong, length, scores = made_items(np.random.default_rng(0), 1000)
    for metric, lengths in (("auroc", None), ("auroc_lc", length)):
        loop = timed(partial(loop_interval, wrong, scores[0], lengths))
        ours = timed(partial(interval, wrong, scores[0], lengths, metric=metric), repeats=5)
        row(f"`{metric}` of 1,000 items, loop over scikit-learn", loop)
        row(f"`{metric}` of 1,000 items, `interval`", ours, f"{loop.cpu / ours.cpu:.0f}x as fast")


if __name__ == "__main__":
    main()
