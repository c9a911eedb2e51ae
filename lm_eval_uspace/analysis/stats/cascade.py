"""Compute the accuracy and the cost of a cascade.

The first model answers every question, and *hands on* some questions to the second model, starting
with the highest score. Questions with equal scores form a *tie group*. If only part of a group is
handed on, the result is the expected value for a randomly chosen part. That is a linear
interpolation between handing on none of the group and all of it.

Results are *series*: the value, followed by its values in the resamples. Shapes use n for the
number of questions, k for scores, S for `HANDED_ON_SHARES` and R for resamples.

Resamples are drawn from a *pool*: all items that either model has answered, under any seed. A
`CascadeSample` looks up how often each of its questions was drawn. All samples from one pool
therefore see the same draws, so their results can be combined resample by resample.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Floats, Ints
from lm_eval_uspace.analysis.stats.bootstrap import item_count_batches
from lm_eval_uspace.analysis.stats.ranking import ratio

_STEPS = 20
HANDED_ON_SHARES = tuple(step / _STEPS for step in range(_STEPS + 1))
"""The shares of the questions that are handed on: 0, 0.05 and so on up to 1."""


@dataclass(frozen=True, eq=False)
class CascadeSample:
    """Two models' answers to the same n questions, which are a part of a pool of items."""

    first_right: Floats
    """[n] 1 where the first model is right, and else 0."""
    second_right: Floats
    """[n] The same for the second model. If it answered a question several times, the mean."""
    first_length: Floats
    """[n] The length of the first model's answer, on which its cost depends."""
    second_length: Floats
    """[n] The same for the second model."""
    scores: Floats
    """[k, n] The first model's scores.

    NaN marks an answer without a usable score, such as a failed one. It is handed on first.
    """
    positions: Ints
    """[n] Each question's index in the pool."""
    pool_size: int
    """The number of items in the pool."""
    pool_questions: Ints | None
    """[pool size] A number that is equal for items that ask the same question.

    Such items are always drawn together. None if all the pool's questions are distinct.
    """
    pool_seed: int
    """The seed of the bootstrap draws."""


def accuracy_series(sample: CascadeSample, resamples: int) -> Floats:
    """Compute the cascade's accuracy at each of `HANDED_ON_SHARES`, as [k, S, 1 + R]."""
    return _series(sample, partial(_accuracy, sample), resamples)


def mean_accuracy_series(sample: CascadeSample, resamples: int) -> Floats:
    """Compute the cascade's mean accuracy over all token allowances, as [k, 1 + R].

    The *allowance* is how many tokens the second model may spend in total. It runs from 0 to enough
    for all questions. At a given allowance, the cascade costs the same whichever score picks the
    questions. This mean therefore compares the scores at equal cost, whatever the models' prices.
    """
    return _series(sample, partial(_mean_accuracy, sample), resamples)


def relative_costs(sample: CascadeSample, first_price: float, second_price: float) -> Floats:
    """Compute the cost at each share, as [k, S], relative to using only the second model.

    Each price is a model's cost per unit of answer length, which is normally a token.
    """
    every_question_once = np.ones((len(sample.positions), 1))
    # [k, S] The second model's tokens. `[:, 0]` drops the resample axis, which has length 1 here.
    handed_tokens = [
        _sums_at_shares(sample.second_length, _TieGroups(score), every_question_once)[:, 0]
        for score in sample.scores
    ]
    # The first model answers every question, so its whole cost is always paid.
    costs = first_price * sample.first_length.sum() + second_price * np.array(handed_tokens)
    second_only_cost = np.asarray(second_price * sample.second_length.sum())
    return ratio(costs, second_only_cost)  # `ratio` divides, and gives NaN for a divisor of 0.


class _TieGroups:
    """One score's tie groups, in the order in which they are handed on."""

    def __init__(self, score: Floats) -> None:
        # `np.unique` sorts upward, with all NaN as one last value. Reversing that gives the order
        # of handing on: NaN first, and then from the highest score down.
        distinct, ascending_ranks = np.unique(score, return_inverse=True)
        group_numbers = len(distinct) - 1 - ascending_ranks  # [n] Group 0 is handed on first.
        self._order = np.argsort(group_numbers, kind="stable")
        # [groups] The position of each group's last question in `_order`.
        self._last_rows = np.cumsum(np.bincount(group_numbers)) - 1

    def running_sums(self, values: Floats) -> Floats:
        """Sum values [n, R] up to the end of each group, as [1 + groups, R]. The first row is 0."""
        sums = np.cumsum(values[self._order], axis=0)[self._last_rows]
        return np.concatenate([np.zeros_like(sums[:1]), sums])


def _series(
    sample: CascadeSample, measure: Callable[[_TieGroups, Floats], Floats], resamples: int
) -> Floats:
    """Measure each score on the sample and on its resamples, which are the last axis.

    `measure(groups, counts)` gets one score's tie groups and a batch of resamples. `counts` is
    [n, R], and says how often each resample drew each question. In the module's private functions,
    R is the number of resamples in one batch.
    """
    all_groups = [_TieGroups(score) for score in sample.scores]
    every_question_once = np.ones((len(sample.positions), 1))
    results = [np.array([measure(groups, every_question_once) for groups in all_groups])]
    batches = item_count_batches(
        sample.pool_size, sample.pool_questions, resamples, sample.pool_seed
    )
    for pool_counts in batches:
        counts = pool_counts[sample.positions].astype(np.float64)
        results.append(np.array([measure(groups, counts) for groups in all_groups]))
    return np.concatenate(results, axis=-1)


def _accuracy(sample: CascadeSample, groups: _TieGroups, counts: Floats) -> Floats:
    """Compute one score's accuracy [S, R]."""
    # The gain from handing a question on is 1 if only the second model is right, and -1 if only the
    # first model is. `first_right @ counts` is the number of right answers with nothing handed on.
    gained = _sums_at_shares(sample.second_right - sample.first_right, groups, counts)
    return ratio(sample.first_right @ counts + gained, counts.sum(axis=0))


def _sums_at_shares(values: Floats, groups: _TieGroups, counts: Floats) -> Floats:
    """Sum `values` [n] over the questions that are handed on at each share, as [S, R]."""
    questions_so_far = groups.running_sums(counts).T  # [R, 1 + groups]
    sums_so_far = groups.running_sums(values[:, None] * counts).T
    results = []
    for questions, sums in zip(questions_so_far, sums_so_far, strict=True):
        resample_size = questions[-1]
        # Each of `HANDED_ON_SHARES` as a whole number of questions.
        n_handed_on = np.round(np.arange(_STEPS + 1) * resample_size / _STEPS)  # [S]
        # `sums` is known at the end of each tie group. Within a group, it is interpolated.
        results.append(np.interp(n_handed_on, questions, sums))
    return np.array(results).T


def _mean_accuracy(sample: CascadeSample, groups: _TieGroups, counts: Floats) -> Floats:
    """Compute one score's mean accuracy over all token allowances, as [R]."""
    gains = sample.second_right - sample.first_right
    gained = groups.running_sums(gains[:, None] * counts)  # [1 + groups, R]
    tokens = groups.running_sums(sample.second_length[:, None] * counts)
    # Plot `gained` (the extra right answers) against the `tokens` that the second model has spent.
    # The curve's mean height is its area, by the trapezoid rule, divided by its width `tokens[-1]`.
    area = (np.diff(tokens, axis=0) * (gained[:-1] + gained[1:]) / 2).sum(axis=0)
    mean_gained = ratio(area, tokens[-1])
    return ratio(sample.first_right @ counts + mean_gained, counts.sum(axis=0))
