"""How often a 95% interval of `auroc_bal` holds the true value. It takes about twenty minutes.

    python benchmarks/intervals.py SCORES.csv

The true value of a simulated case is that of a million answers. SCORES.csv has the columns `task`,
`error`, `length` and `ulens`, as the paper's per-item scores do. Each of its tasks is a further
case, whose answers are sampled with replacement.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from lm_eval_uspace import interval, length_controlled
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats

SCORES = {
    "apart from length": (0.8, 0),
    "mostly length": (0.1, 3),
    "nearly a copy of length": (0, 15),
    "strong": (2, 0.5),
}
"""What being wrong adds to a score, and what the logarithm of length does. Noise has s.d. 1."""
CASES = [
    (300, 0.4, 7, 0.7),
    (300, 0.1, 3, 0.7),
    (1000, 0.15, 7, 0.7),
    (1000, 0.4, 1, 0.7),
    (1000, 0.15, 7, 2),
]
"""Answers, the share of wrong ones, the mean logarithm of length, and what being wrong adds to it.

At a mean of 1, most lengths tie.
"""
Answers = tuple[Bools, Floats, Floats]
Case = tuple[str, int, Callable[[np.random.Generator, int], Answers]]


def simulated(
    name: str, share: float, level: float, longer: float, rng: np.random.Generator, n: int
) -> Answers:
    wrong = rng.random(n) < share
    length = np.ceil(np.exp(level + longer * wrong + rng.normal(size=n)))
    own, of_length = SCORES[name]
    return wrong, own * wrong + of_length * np.log(length) + rng.normal(size=n), length


def sampled(answers: Answers, rng: np.random.Generator, n: int) -> Answers:
    chosen = rng.integers(len(answers[0]), size=n)
    return answers[0][chosen], answers[1][chosen], answers[2][chosen]


def cases(table: Path) -> Iterator[Case]:
    for name, (n, share, level, longer) in product(SCORES, CASES):
        about = f"{name}; {share:.0%} wrong, and longer by {longer}"
        yield about, n, partial(simulated, name, share, level, longer)
    for cell, n in product(read_inputs([table]).table.cells, (300, 1000)):
        yield cell.task, n, partial(sampled, (cell.wrong, cell.scores["ulens"], cell.length))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path)
    parser.add_argument("--samples", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    print("| case | answers | true value | covered | mean width |\n" + "|---" * 5 + "|")
    for name, n, sample in cases(args.scores):
        truth = length_controlled(*sample(rng, 10**6), balanced=True)
        found = [interval(*sample(rng, n), metric="auroc_bal") for _ in range(args.samples)]
        covered = np.mean([one.low <= truth <= one.high for one in found])
        width = np.nanmean([one.high - one.low for one in found])
        print(f"| {name} | {n} | {truth:.3f} | {covered:.1%} | {width:.3f} |", flush=True)


if __name__ == "__main__":
    main()
