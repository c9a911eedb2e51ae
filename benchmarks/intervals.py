"""Measure how often a 95% interval of the balanced AUROC, `auroc_bal`, holds the true value.

    python benchmarks/intervals.py SCORES.csv

Each case is a population of answers, from which 400 samples are drawn. Its true value is that of a
million answers. Most populations are simulated. SCORES.csv has the columns `task`, `error`,
`length` and `ulens`, as the U-Space paper's per-item scores do. Each of its tasks is a further
population, whose answers are sampled with replacement.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from markdown_table import print_header, print_row

from lm_eval_uspace import interval, length_controlled
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats

POPULATION = 10**6
REAL_SAMPLE_SIZES = (300, 1000)


class Answers(NamedTuple):
    """A sample of answers. The fields are in the order in which `interval` takes them."""

    wrong: Bools
    score: Floats
    length: Floats


class ScoreRecipe(NamedTuple):
    """A simulated score: a weighted sum of being wrong and of log length, plus standard noise."""

    name: str
    weight_of_wrong: float
    weight_of_length: float


class AnswerRecipe(NamedTuple):
    """Simulated verdicts and lengths. Being wrong adds `longer_if_wrong` to the log of length."""

    sample_size: int
    wrong_share: float
    mean_log_length: float
    longer_if_wrong: float


class Case(NamedTuple):
    """A population. `draw` takes a random generator and a size, and returns a sample."""

    name: str
    sample_size: int
    draw: Callable[[np.random.Generator, int], Answers]


SCORE_RECIPES = [
    ScoreRecipe("apart from length", weight_of_wrong=0.8, weight_of_length=0),
    ScoreRecipe("mostly length", weight_of_wrong=0.1, weight_of_length=3),
    ScoreRecipe("nearly a copy of length", weight_of_wrong=0, weight_of_length=15),
    ScoreRecipe("strong", weight_of_wrong=2, weight_of_length=0.5),
]
ANSWER_RECIPES = [
    AnswerRecipe(300, wrong_share=0.4, mean_log_length=7, longer_if_wrong=0.7),
    AnswerRecipe(300, wrong_share=0.1, mean_log_length=3, longer_if_wrong=0.7),
    AnswerRecipe(1000, wrong_share=0.15, mean_log_length=7, longer_if_wrong=0.7),
    AnswerRecipe(1000, wrong_share=0.4, mean_log_length=1, longer_if_wrong=0.7),  # Lengths tie.
    AnswerRecipe(1000, wrong_share=0.15, mean_log_length=7, longer_if_wrong=2),
]


def simulate(
    score_recipe: ScoreRecipe, recipe: AnswerRecipe, rng: np.random.Generator, size: int
) -> Answers:
    """Draw simulated answers."""
    wrong = rng.random(size) < recipe.wrong_share
    log_length = recipe.mean_log_length + recipe.longer_if_wrong * wrong + rng.normal(size=size)
    length = np.ceil(np.exp(log_length))
    signal = score_recipe.weight_of_wrong * wrong + score_recipe.weight_of_length * np.log(length)
    return Answers(wrong, signal + rng.normal(size=size), length)


def resample(answers: Answers, rng: np.random.Generator, size: int) -> Answers:
    """Draw from real answers, with replacement."""
    rows = rng.integers(len(answers.wrong), size=size)
    return Answers(answers.wrong[rows], answers.score[rows], answers.length[rows])


def all_cases(score_table: Path) -> Iterator[Case]:
    """Yield the simulated cases, and then those of the table's tasks."""
    for score_recipe, recipe in product(SCORE_RECIPES, ANSWER_RECIPES):
        name = (
            f"{score_recipe.name}; {recipe.wrong_share:.0%} wrong, "
            f"and longer by {recipe.longer_if_wrong}"
        )
        yield Case(name, recipe.sample_size, partial(simulate, score_recipe, recipe))
    for cell, size in product(read_inputs([score_table]).table.cells, REAL_SAMPLE_SIZES):
        answers = Answers(cell.wrong, cell.scores["ulens"], cell.length)
        yield Case(cell.task, size, partial(resample, answers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path)
    parser.add_argument("--samples", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    print_header("case", "answers", "true value", "covered", "mean width")
    for case in all_cases(args.scores):
        truth = length_controlled(*case.draw(rng, POPULATION), balanced=True)
        is_covered = []
        widths = []
        for _ in range(args.samples):
            estimate = interval(*case.draw(rng, case.sample_size), metric="auroc_bal")
            is_covered.append(estimate.low <= truth <= estimate.high)
            widths.append(estimate.high - estimate.low)
        coverage = f"{np.mean(is_covered):.1%}"
        mean_width = f"{np.nanmean(widths):.3f}"
        print_row(case.name, case.sample_size, f"{truth:.3f}", coverage, mean_width)


if __name__ == "__main__":
    main()
