"""Measure how accurate a model is when one of its several answers to each item is chosen by a vote.

Each seed gives one answer to each item. `samples.py` arranges a task's answers in arrays of the
shape [items, answers], and the votes are computed from such arrays.

Each item's answers are cut into *groups* of one size, and a *method* chooses one answer from each
group. The methods are `majority`, `lowest:SCORE` for the answer with the lowest score, and
`filtered:SCORE` for the majority among the half of the group that has the lowest scores. An item
*reaches* a size if it has at least that many answers.

A dataset may repeat the same question in several items. A resample draws such items together.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.numbers.estimates import LEVEL
from lm_eval_uspace.analysis.numbers.headline import ENOUGH_COVERAGE
from lm_eval_uspace.analysis.numbers.samples import (
    ITEM_INDEX,
    answer_classes,
    indexed_rows,
    mean_intervals,
    pivot,
    question_numbers,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.shared_sample import on_shared_sample
from lm_eval_uspace.analysis.numbers.verdicts import (
    depends_on,
    with_sign_test,
    without_zero_width_on_few_items,
)
from lm_eval_uspace.analysis.read.predictions import can_vote
from lm_eval_uspace.analysis.score_names import DISAGREEMENT
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints, count_not_nan
from lm_eval_uspace.analysis.stats.bootstrap import mean_series
from lm_eval_uspace.analysis.stats.intervals import (
    Comparison,
    Interval,
    bonferroni_level,
    enough_resamples,
    percentile_interval,
    to_comparison,
    without_zero_width,
)
from lm_eval_uspace.analysis.stats.ranking import ratio
from lm_eval_uspace.analysis.stats.votes import Ballots
from lm_eval_uspace.grading.verdict import UNGRADED

MAJORITY = "majority"
SHORTEST = "lowest:length"
_NO_PREDICTION = -1
_AccuracyByMethod = dict[str, Floats]
"""For one group size, each method's accuracy on each item. NaN for an item without a group."""


@dataclass(frozen=True)
class VoteResults:
    """The votes of one model and task, in groups of 1, 2, 4, ... answers."""

    accuracy: dict[tuple[str, int], Interval]
    """The accuracy for each (method, group size)."""
    tokens: dict[int, float]
    """The cost of one vote for each group size: the mean total length of a group's answers."""
    k: int
    """The group size at which methods are compared.

    It is the largest size that at least half of the items reach, but never less than 2.
    """
    best: str
    """The most accurate `lowest` or `filtered` method at size `k`.

    The methods that use length are considered only if the vote has no other score.
    """
    against: dict[str, Comparison]
    """The comparison of `best` with each rival method, by the rival's name.

    The rivals are `MAJORITY` and, unless it is `best` itself, `SHORTEST`.
    """
    gains: dict[int, Interval]
    """For each group size from 2, the majority's accuracy minus that of a single answer."""
    like_for_like: "VoteResults | None" = None
    """The results for the sizes up to `k` again, on just the items that reach `k`.

    If some items have fewer answers than others, each size in `accuracy` may cover different items.
    Use this field to compare the sizes. It is None if all sizes already cover the same items.
    """


class _VoteArrays(NamedTuple):
    """What a vote needs. The shape is [items, answers], except for `questions`."""

    predictions: Ints
    """Each answer's prediction, as a code from `_prediction_codes`."""
    right: Bools
    undecided: Bools
    scores: dict[str, Floats]
    questions: Ints | None
    """A number for each item, shared by items with the same question. None if none repeats."""


def votes(scope: Scope) -> VoteResults | None:
    """Return the accuracy of each method, or None if the answers do not allow a vote.

    A vote needs several independent answers to the same items, with predictions and lengths.
    """
    if scope.lacks_many_answers or not can_vote(scope.cells):
        return None
    # If only some answers are labelled, `on_shared_sample` picks one random sample of items for all
    # seeds. It gives all answers to the other items the class `UNSAMPLED`.
    rows = indexed_rows(on_shared_sample(scope.cells))
    arrays = _vote_arrays(scope, rows)
    n_answers = _n_answers_for_vote(rows)
    # A vote's cost is measured in length. `arrays` omits length if it is constant or often unknown.
    has_lengths = "length" in arrays.scores
    if n_answers.max() < 2 or not has_lengths:
        return None
    results = _vote_results(scope, arrays, n_answers)

    n_answers_like_for_like = _n_answers_like_for_like(n_answers, results.k)
    if np.array_equal(n_answers_like_for_like, n_answers):  # It would only repeat `results`.
        return results
    return replace(results, like_for_like=_vote_results(scope, arrays, n_answers_like_for_like))


def _n_answers_for_vote(rows: pd.DataFrame) -> Ints:
    """Return each item's number of answers, or 0 for an item that is excluded from the vote.

    An item is excluded if it lies outside the labelled sample. It is also excluded if any of its
    answers is still to be graded, because a vote would count that answer as wrong.
    """
    classes = answer_classes(rows)
    is_in_sample = classes != counting.UNSAMPLED  # All answers to one item agree on this.
    # The status `UNGRADED` covers both the undecided answers and those that are still to be graded.
    awaits_grading = (rows[columns.STATUS] == UNGRADED) & (classes != counting.UNDECIDED)
    item_is_in_sample = pivot(rows, is_in_sample, padding=False).any(axis=1)
    item_awaits_grading = pivot(rows, awaits_grading, padding=False).any(axis=1)
    n_answers = np.bincount(rows[ITEM_INDEX])
    return np.where(item_is_in_sample & ~item_awaits_grading, n_answers, 0)


def _n_answers_like_for_like(n_answers: Ints, k: int) -> Ints:
    """Return how many answers each item gives to `like_for_like`, or 0 if it does not reach k."""
    # With k = 4, an item gives at most 7 answers, since 8 would add the group size 8. A limit of 4
    # would waste answers 5 to 7, which can still form groups of size 1 or 2.
    most_answers = 2 * k - 1
    return np.where(n_answers >= k, np.minimum(n_answers, most_answers), 0)


def _vote_arrays(scope: Scope, rows: pd.DataFrame) -> _VoteArrays:
    """Build the arrays for a vote, with just the scores by which an answer can be chosen."""
    codes = _prediction_codes(rows[columns.PREDICTION])
    has_prediction = codes != _NO_PREDICTION
    scores = {}
    for name in scope.scores:
        values = rows[columns.score_column(name)].to_numpy()
        n_with_value = (~np.isnan(values[has_prediction])).sum()
        has_enough_values = n_with_value >= ENOUGH_COVERAGE * has_prediction.sum()
        is_constant = name in scope.constant_scores
        # `disagreement` is computed from all answers to an item, but a vote may use only a group.
        looks_outside_group = name == DISAGREEMENT
        if has_enough_values and not is_constant and not looks_outside_group:
            scores[name] = pivot(rows, values, padding=np.nan)
    classes = answer_classes(rows)
    is_right = (classes == counting.SCORED) & ~rows[columns.WRONG]
    return _VoteArrays(
        predictions=pivot(rows, codes, padding=_NO_PREDICTION),
        right=pivot(rows, is_right, padding=False),
        undecided=pivot(rows, classes == counting.UNDECIDED, padding=False),
        scores=scores,
        questions=question_numbers(rows),
    )


def _prediction_codes(predictions: pd.Series) -> Ints:
    """Number the distinct predictions: ["B", "", "A", "B"] gives [1, `_NO_PREDICTION`, 2, 1]."""
    distinct = dict.fromkeys(prediction for prediction in predictions if prediction != "")
    code_by_prediction = {prediction: code for code, prediction in enumerate(distinct, start=1)}
    code_by_prediction[""] = _NO_PREDICTION
    return np.array([code_by_prediction[prediction] for prediction in predictions])


def _vote_results(scope: Scope, arrays: _VoteArrays, n_answers: Ints) -> VoteResults:
    """Compute the vote results from the first `n_answers[i]` answers to each item i.

    The accuracies count undecided answers as wrong. If counting them as right would change a
    comparison's verdict, that verdict becomes "depends on the undecided answers".
    """
    sizes = _group_sizes(n_answers)
    item_accuracies = {size: _accuracy_by_method(arrays, n_answers, size) for size in sizes}
    mean_accuracy = _mean_accuracies(scope, arrays, item_accuracies)

    k = _size_for_comparison(sizes, n_answers)
    candidates = _candidate_methods(arrays, list(item_accuracies[k]))
    best = max(candidates, key=lambda method: mean_accuracy[method, k].value)
    comparisons = _compare_best(scope, arrays, item_accuracies[k], best, len(candidates))
    if arrays.undecided.any():
        lenient_arrays = arrays._replace(right=arrays.right | arrays.undecided)
        lenient_accuracies = _accuracy_by_method(lenient_arrays, n_answers, k)
        lenient = _compare_best(scope, lenient_arrays, lenient_accuracies, best, len(candidates))
        for rival, lenient_comparison in lenient.items():
            if lenient_comparison.verdict != comparisons[rival].verdict:
                verdict = depends_on([counting.UNDECIDED])
                comparisons[rival] = replace(comparisons[rival], verdict=verdict)

    return VoteResults(
        accuracy=mean_accuracy,
        tokens={size: _group_cost(arrays, n_answers, size) for size in sizes},
        k=k,
        best=best,
        against=comparisons,
        gains=_majority_gains(scope, arrays, item_accuracies),
    )


def _group_sizes(n_answers: Ints) -> list[int]:
    """Return 1, 2, 4 and so on, up to the most answers that any item has."""
    sizes = []
    size = 1
    while size <= n_answers.max():
        sizes.append(size)
        size *= 2
    return sizes


def _size_for_comparison(sizes: list[int], n_answers: Ints) -> int:
    """Return the group size for `VoteResults.k`."""
    half_of_the_items = np.count_nonzero(n_answers) / 2
    sizes_that_half_reach = [
        size for size in sizes if (n_answers >= size).sum() >= half_of_the_items
    ]
    return max([2, *sizes_that_half_reach])  # At size 1, all methods would choose the same answer.


def _candidate_methods(arrays: _VoteArrays, methods: list[str]) -> list[str]:
    """Return the methods from which `VoteResults.best` is chosen."""
    methods_with_score = [method for method in methods if method != MAJORITY]
    has_score_besides_length = any(name != "length" for name in arrays.scores)
    if has_score_besides_length:
        return [method for method in methods_with_score if not method.endswith(":length")]
    return methods_with_score


def _mean_accuracies(
    scope: Scope, arrays: _VoteArrays, item_accuracies: dict[int, _AccuracyByMethod]
) -> dict[tuple[str, int], Interval]:
    """Average the accuracies over the items, for each (method, group size)."""
    by_method_and_size = {}
    for size, by_method in item_accuracies.items():
        for method, accuracies in by_method.items():
            by_method_and_size[method, size] = accuracies
    intervals = mean_intervals(scope, list(by_method_and_size.values()), arrays.questions)
    return dict(zip(by_method_and_size, map(without_zero_width, intervals), strict=True))


def _majority_gains(
    scope: Scope, arrays: _VoteArrays, item_accuracies: dict[int, _AccuracyByMethod]
) -> dict[int, Interval]:
    """Return, for each group size from 2, how much more accurate a majority is than one answer."""
    single_answer_accuracies = item_accuracies[1][MAJORITY]  # A group of one is a single answer.
    item_gains = {
        size: by_method[MAJORITY] - single_answer_accuracies
        for size, by_method in item_accuracies.items()
        if size > 1
    }
    intervals = mean_intervals(scope, list(item_gains.values()), arrays.questions)
    mean_gains = {}
    for (size, gains), interval in zip(item_gains.items(), intervals, strict=True):
        mean_gains[size] = _cautious_interval(interval, gains, arrays.questions, LEVEL)
    return mean_gains


def _compare_best(
    scope: Scope, arrays: _VoteArrays, by_method: _AccuracyByMethod, best: str, n_candidates: int
) -> dict[str, Comparison]:
    """Compare the method `best` with its *rivals*: the majority and the shortest answer."""
    rivals = [method for method in (MAJORITY, SHORTEST) if method != best]
    # Any candidate might have been the best, with up to two rivals. The Bonferroni correction
    # covers all those comparisons.
    n_comparisons = 2 * n_candidates
    level = bonferroni_level(n_comparisons)
    n_resamples = enough_resamples(scope.resamples, n_comparisons)
    gains_by_rival = np.array([by_method[best] - by_method[rival] for rival in rivals])
    all_series = mean_series(gains_by_rival, n_resamples, scope.seed, arrays.questions)
    comparisons = {}
    for rival, item_gains, series in zip(rivals, gains_by_rival, all_series, strict=True):
        interval = percentile_interval(series, level, count_not_nan(item_gains))
        mean_gain = _cautious_interval(interval, item_gains, arrays.questions, level)
        comparisons[rival] = to_comparison(mean_gain, metric="acc", level=level)
    return comparisons


def _cautious_interval(
    interval: Interval, item_gains: Floats, questions: Ints | None, level: float
) -> Interval:
    """Correct the bootstrap interval of a gain in accuracy, which can be overconfident.

    The interval may exclude 0 only if a sign test of the gains is significant too. Otherwise it is
    widened to include 0. With few items, an interval that still has zero width gets NaN bounds.
    """
    # The sign test needs one value for each question. It ignores both NaN and 0.
    if questions is None:  # Each item is a different question.
        question_gains = item_gains
    else:
        sums_by_question = np.bincount(questions, weights=np.nan_to_num(item_gains))
        question_gains = sums_by_question.astype(np.float64)
    return without_zero_width_on_few_items(with_sign_test(interval, question_gains, level))


def _accuracy_by_method(arrays: _VoteArrays, n_answers: Ints, size: int) -> _AccuracyByMethod:
    """Compute each method's accuracy on each item, as the mean over the item's groups."""
    # `Ballots` gives the chance, for each group, that a method chooses a right answer. Ties are
    # broken at random, and an answer without a prediction is never chosen.
    ballots = Ballots(
        _groups(arrays.predictions, n_answers, size), _groups(arrays.right, n_answers, size)
    )
    chances_by_method = {MAJORITY: ballots.majority()}
    for name, values in arrays.scores.items():
        group_scores = _groups(values, n_answers, size)
        chances_by_method[f"lowest:{name}"] = ballots.lowest(group_scores)
        chances_by_method[f"filtered:{name}"] = ballots.filtered(group_scores)
    return {
        method: _item_means(chances, n_answers, size)
        for method, chances in chances_by_method.items()
    }


def _group_cost(arrays: _VoteArrays, n_answers: Ints, size: int) -> float:
    """Return the total length of a group, averaged within each item and then over the items.

    An item is skipped if it has no group, or if a length in one of its groups is unknown.
    """
    group_lengths = _groups(arrays.scores["length"], n_answers, size).sum(axis=1)
    return float(np.nanmean(_item_means(group_lengths, n_answers, size)))


def _groups(values: NDArray, n_answers: Ints, size: int) -> NDArray:
    """Cut the first `n_answers[i]` answers to each item i into groups, and drop any remainder.

    `values` is [items, answers]. The result is [groups, size], with the first item's groups first.
    """
    most_groups = values.shape[1] // size
    padded_groups = values[:, : most_groups * size].reshape(len(values), most_groups, size)
    n_groups = n_answers // size
    is_full_group = np.arange(most_groups) < n_groups[:, None]  # [items, most_groups]
    return padded_groups[is_full_group]


def _item_means(group_values: Floats, n_answers: Ints, size: int) -> Floats:
    """Return each item's mean over its groups.

    `group_values` has one value for each group, in the order in which `_groups` returns them.
    """
    n_items = len(n_answers)
    n_groups = n_answers // size
    item_of_group = np.repeat(np.arange(n_items), n_groups)
    item_sums = np.bincount(item_of_group, weights=group_values, minlength=n_items)
    return ratio(item_sums, n_groups)  # This is NaN for an item without a group.
