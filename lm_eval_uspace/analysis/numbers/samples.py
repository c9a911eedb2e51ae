"""Compute the results that need several answers to each item: votes, and within-question AUROC.

Each seed gives one answer to each item. `_pivot` arranges a task's answers in arrays of the shape
[items, answers], and both results are computed from such arrays.

For a vote, each item's answers are cut into *groups* of k, and a *method* chooses one answer from
each group. The methods are `majority`, `lowest:SCORE` for the answer with the lowest score, and
`filtered:SCORE` for the majority among the half of the group that has the lowest scores. An item
*reaches* k if it has at least k answers.

Items are resampled by question, because a dataset may repeat a question's text in several items.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.estimates import LEVEL
from lm_eval_uspace.analysis.numbers.headline import ENOUGH_COVERAGE
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.shared_sample import on_shared_sample
from lm_eval_uspace.analysis.numbers.verdicts import (
    depends_on,
    with_sign_test,
    without_zero_width_on_few_items,
)
from lm_eval_uspace.analysis.read.predictions import are_independent_samples, can_vote
from lm_eval_uspace.analysis.score_names import DISAGREEMENT
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints, number_questions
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
from lm_eval_uspace.analysis.stats.votes import Ballots, within_auroc
from lm_eval_uspace.grading.verdict import UNGRADED

MAJORITY = "majority"
SHORTEST = "lowest:length"
# Two more columns that `_sample_rows` adds: an answer's place in an [items, answers] array.
_ITEM = "item_number"
_ANSWER = "answer_number"
_NO_PREDICTION = -1


@dataclass(frozen=True)
class VoteResults:
    """The votes of one model and task, in groups of k = 1, 2, 4, ... answers."""

    accuracy: dict[tuple[str, int], Interval]
    """The accuracy for each (method, k)."""
    tokens: dict[int, float]
    """The cost of one vote for each k: the mean total length of a group's answers."""
    k: int
    """The group size at which methods are compared.

    It is the largest size that half of the items reach, but at least 2.
    """
    best: str
    """The most accurate method that uses a score. It uses length only if no other score exists."""
    against: dict[str, Comparison]
    """The accuracy of `best` minus that of another method, keyed by `MAJORITY` or `SHORTEST`."""
    gains: dict[int, Interval]
    """The majority's accuracy minus a single answer's on the same items, for each k >= 2."""
    like_for_like: "VoteResults | None" = None
    """The results for the sizes up to `k`, on just the items that reach `k`.

    If some items have fewer answers than others, the main results use different items for each
    size, so the sizes cannot be compared there. This field is None if all sizes use the same items.
    """


class _Samples(NamedTuple):
    """What a vote needs. Each array is [items, answers], padded after an item's last answer."""

    predictions: Ints
    """A number for each distinct prediction, or `_NO_PREDICTION`."""
    right: Bools
    undecided: Bools
    scores: dict[str, Floats]
    questions: Ints | None
    """[items] A number that is shared by the items of one question. None if no question repeats."""


def aurocs_within_questions(scope: Scope) -> dict[str, Interval]:
    """Return each score's AUROC among the answers to one item, averaged over the items.

    The result is empty if too many answers are lacking, or if no item has both a right and a wrong
    answer. It is also empty unless there are several seeds that sampled answers to the same items.
    """
    if scope.lacks_many_answers or not are_independent_samples(scope.cells):
        return {}
    rows = _sample_rows(scope.cells)
    wrong = _pivot(rows, rows[columns.WRONG], blank=False)
    is_scored = rows[columns.COUNTS_AS] == counting.SCORED
    aurocs = []
    varies_within_items = {}
    for name in scope.scores:
        values = rows[columns.score_column(name)].where(is_scored)
        aurocs.append(within_auroc(wrong, _pivot(rows, values, blank=np.nan)))
        n_distinct_per_item = values.groupby(rows[_ITEM].to_numpy()).nunique()
        varies_within_items[name] = (n_distinct_per_item > 1).any()
    intervals = _mean_intervals(scope, aurocs, _question_numbers(rows))
    results = {}
    for name, interval in zip(scope.scores, intervals, strict=True):
        # An interval of zero width usually means too few items, so its bounds are set to NaN. But
        # if a score never varies within an item, its AUROC is exactly 0.5, so the bounds are kept.
        results[name] = without_zero_width(interval) if varies_within_items[name] else interval
    n_items_with_auroc = results["length"].n  # Length is always among the scores.
    return results if n_items_with_auroc else {}


def votes(scope: Scope) -> VoteResults | None:
    """Return the accuracy of each method, or None if the answers do not allow a vote."""
    if scope.lacks_many_answers or not can_vote(scope.cells):
        return None
    # If only some answers are labelled, `on_shared_sample` picks one random sample of items for all
    # seeds. It gives the answers to all other items the class `UNSAMPLED`.
    rows = _sample_rows(on_shared_sample(scope.cells))
    samples = _gather_samples(scope, rows)
    counts = _usable_answers(rows)
    # `_gather_samples` leaves length out if too many answers lack it. A vote's cost needs it.
    has_enough_lengths = "length" in samples.scores
    if counts.max() < 2 or not has_enough_lengths:
        return None
    results = _count_votes(scope, samples, counts)

    reaches_k = counts >= results.k
    takes_part = counts > 0
    next_size = 2 * results.k
    is_k_the_largest_size = counts.max() < next_size
    all_sizes_use_same_items = is_k_the_largest_size and reaches_k[takes_part].all()
    if all_sizes_use_same_items:
        return results
    # To make the sizes comparable, count again on just the items that reach k. Their numbers of
    # answers are capped, so that k is the largest size.
    capped_counts = np.where(reaches_k, np.minimum(counts, next_size - 1), 0)
    return replace(results, like_for_like=_count_votes(scope, samples, capped_counts))


def _sample_rows(cells: Sequence[ScoredCell]) -> pd.DataFrame:
    """Return the rows of all seeds in turn, each with its place in an [items, answers] array."""
    rows = pd.concat([cell.rows for cell in cells])
    _, item_numbers = np.unique(rows[columns.MATCHED_ID].to_numpy(), return_inverse=True)
    return rows.assign(**{_ITEM: item_numbers, _ANSWER: rows.groupby(item_numbers).cumcount()})


def _pivot(rows: pd.DataFrame, values: pd.Series | NDArray, blank: object) -> NDArray:
    """Arrange `values`, one for each row, as [items, answers]. Unused places hold `blank`."""
    items, answers = rows[_ITEM].to_numpy(), rows[_ANSWER].to_numpy()
    values = np.asarray(values)
    array = np.full((items.max() + 1, answers.max() + 1), blank, dtype=values.dtype)
    array[items, answers] = values
    return array


def _question_numbers(rows: pd.DataFrame) -> Ints | None:
    """Return [items] the number of each item's question, or None if no question repeats."""
    # An item's question is read from the row of its last answer.
    row_per_item = rows.drop_duplicates(_ITEM, keep="last").sort_values(_ITEM)
    pairs = zip(row_per_item[columns.QUESTION], row_per_item[columns.MATCHED_ID], strict=True)
    # `question` is "" if it is not known. The item is then treated as a separate question.
    return number_questions([question or matched_id for question, matched_id in pairs])


def _usable_answers(rows: pd.DataFrame) -> Ints:
    """Return [items] how many answers each item has for a vote, or 0 if the item is excluded.

    An item is excluded if any of its answers awaits a label or a judge, because a vote would count
    that answer as wrong. An item outside the labelled sample is excluded too.
    """
    classes = rows[columns.COUNTS_AS]
    # An ungraded answer either awaits a verdict, or is undecided. Undecided answers can vote.
    is_ungraded = rows[columns.STATUS] == UNGRADED
    answer_awaits_verdict = is_ungraded & (classes != counting.UNDECIDED)
    item_awaits_verdict = _pivot(rows, answer_awaits_verdict, blank=False).any(axis=1)
    item_is_sampled = _pivot(rows, classes != counting.UNSAMPLED, blank=False).any(axis=1)
    return np.where(item_is_sampled & ~item_awaits_verdict, np.bincount(rows[_ITEM]), 0)


def _gather_samples(scope: Scope, rows: pd.DataFrame) -> _Samples:
    """Build the arrays for a vote.

    A score is left out if it is constant. It is also left out if, among the answers that have a
    prediction, the share with a value of that score is below `ENOUGH_COVERAGE`.
    """
    code_by_prediction = {"": _NO_PREDICTION}
    for prediction in rows[columns.PREDICTION]:
        if prediction not in code_by_prediction:
            code_by_prediction[prediction] = len(code_by_prediction)
    codes = np.array([code_by_prediction[prediction] for prediction in rows[columns.PREDICTION]])
    has_prediction = codes != _NO_PREDICTION
    scores = {}
    for name in scope.scores:
        values = rows[columns.score_column(name)].to_numpy()
        n_with_value = (~np.isnan(values[has_prediction])).sum()
        has_enough_values = n_with_value >= ENOUGH_COVERAGE * has_prediction.sum()
        is_constant = name in scope.constant_scores
        # `disagreement` is computed from all of an item's answers. Choosing by it would use
        # information from outside the group of k.
        if has_enough_values and not is_constant and name != DISAGREEMENT:
            scores[name] = _pivot(rows, values, blank=np.nan)
    classes = rows[columns.COUNTS_AS]
    is_right = (classes == counting.SCORED) & ~rows[columns.WRONG]
    return _Samples(
        predictions=_pivot(rows, codes, blank=_NO_PREDICTION),
        right=_pivot(rows, is_right, blank=False),
        undecided=_pivot(rows, classes == counting.UNDECIDED, blank=False),
        scores=scores,
        questions=_question_numbers(rows),
    )


def _count_votes(scope: Scope, samples: _Samples, counts: Ints) -> VoteResults:
    """Compute the vote results from the first `counts[i]` answers to each item i.

    Undecided answers are counted as wrong.
    """
    # 1, 2, 4 and so on, up to the most answers that any item has.
    sizes = [2**power for power in range(int(counts.max()).bit_length())]
    by_size = {k: _accuracy_by_method(samples, counts, k) for k in sizes}
    item_accuracies = {(method, k): values for k in sizes for method, values in by_size[k].items()}
    intervals = _mean_intervals(scope, list(item_accuracies.values()), samples.questions)
    accuracy = dict(zip(item_accuracies, map(without_zero_width, intervals), strict=True))

    half_of_the_items = np.count_nonzero(counts) / 2
    sizes_that_half_reach = [size for size in sizes if (counts >= size).sum() >= half_of_the_items]
    # k is at least 2, however few items reach it, because all methods agree on a group of one.
    k = max([2, *sizes_that_half_reach])
    candidates = [method for method in by_size[k] if method != MAJORITY]
    has_score_besides_length = len(samples.scores) > 1
    if has_score_besides_length:  # Length is then only a rival with which `best` is compared.
        candidates = [method for method in candidates if not method.endswith(":length")]
    best = max(candidates, key=lambda method: accuracy[method, k].value)

    against = _test_best(scope, samples, by_size[k], best, len(candidates))
    if samples.undecided.any():
        # Repeat the tests with undecided answers counted as right. If that changes a verdict, the
        # verdict becomes "depends on the undecided answers".
        as_right = samples._replace(right=samples.right | samples.undecided)
        accuracy_as_right = _accuracy_by_method(as_right, counts, k)
        against_as_right = _test_best(scope, as_right, accuracy_as_right, best, len(candidates))
        for other, result in against_as_right.items():
            if result.verdict != against[other].verdict:
                against[other] = replace(against[other], verdict=depends_on([counting.UNDECIDED]))
    tokens = {size: _group_cost(samples, counts, size) for size in sizes}
    gains = _majority_gains(scope, samples, {size: by_size[size][MAJORITY] for size in sizes})
    return VoteResults(
        accuracy=accuracy, tokens=tokens, k=k, best=best, against=against, gains=gains
    )


def _majority_gains(
    scope: Scope, samples: _Samples, majority: dict[int, Floats]
) -> dict[int, Interval]:
    """Return, for each k >= 2, how much more accurate a majority of k is than a single answer.

    `majority` maps each k to an [items] array with the majority's accuracy on each item.
    """
    item_gains = {k: values - majority[1] for k, values in majority.items() if k > 1}
    intervals = _mean_intervals(scope, list(item_gains.values()), samples.questions)
    gains = {}
    for (k, values), interval in zip(item_gains.items(), intervals, strict=True):
        gains[k] = _cautious_interval(interval, values, samples, LEVEL)
    return gains


def _cautious_interval(
    interval: Interval, item_gaps: Floats, samples: _Samples, level: float
) -> Interval:
    """Correct the bootstrap interval of a difference in accuracy, which can be overconfident.

    The interval is widened to include 0, unless a sign test of `item_gaps` is significant. If it
    then has zero width and there are few items, its bounds are set to NaN.
    """
    tested = with_sign_test(interval, _by_question(item_gaps, samples), level)
    return without_zero_width_on_few_items(tested)


def _by_question(item_gaps: Floats, samples: _Samples) -> Floats:
    """Sum the accuracy differences by question. A sign test needs one value for each question."""
    if samples.questions is None:
        return item_gaps
    return np.bincount(samples.questions, weights=np.nan_to_num(item_gaps)).astype(np.float64)


def _test_best(
    scope: Scope, samples: _Samples, by_method: dict[str, Floats], best: str, n_methods: int
) -> dict[str, Comparison]:
    """Compare the method `best`, one of `n_methods`, with the majority and the shortest answer."""
    # Any of the methods might have been the best, and each would have had two comparisons. So the
    # Bonferroni correction is for twice the number of methods.
    n_comparisons = 2 * n_methods
    level = bonferroni_level(n_comparisons)
    resamples = enough_resamples(scope.resamples, n_comparisons)
    others = [other for other in (MAJORITY, SHORTEST) if other != best]
    # [others, items] The differences in accuracy. An item without a group has NaN.
    item_gaps = np.array([by_method[best] - by_method[other] for other in others])
    all_series = mean_series(item_gaps, resamples, scope.seed, samples.questions)
    results = {}
    for other, gaps, series in zip(others, item_gaps, all_series, strict=True):
        interval = percentile_interval(series, level, int((~np.isnan(gaps)).sum()))
        difference = _cautious_interval(interval, gaps, samples, level)
        # `metric` only tells `to_comparison` whether higher is better, as it is for accuracy.
        results[other] = to_comparison(difference, metric="acc", level=level)
    return results


def _accuracy_by_method(samples: _Samples, counts: Ints, k: int) -> dict[str, Floats]:
    """Return [items] each method's accuracy on each item, as the mean over its groups of k."""
    ballots = Ballots(_groups(samples.predictions, counts, k), _groups(samples.right, counts, k))
    by_group = {MAJORITY: ballots.majority()}
    for name, values in samples.scores.items():
        group_scores = _groups(values, counts, k)
        by_group[f"lowest:{name}"] = ballots.lowest(group_scores)
        by_group[f"filtered:{name}"] = ballots.filtered(group_scores)
    return {method: _item_means(values, counts, k) for method, values in by_group.items()}


def _group_cost(samples: _Samples, counts: Ints, k: int) -> float:
    """Return the total length of a group of k, averaged within each item and then over items."""
    lengths = _groups(samples.scores["length"], counts, k).sum(axis=1)
    return float(np.nanmean(_item_means(lengths, counts, k)))


def _groups(values: NDArray, counts: Ints, k: int) -> NDArray:
    """Cut the first `counts[i]` answers to each item i into groups of k, and drop any remainder.

    `values` is [items, answers]. The result is [groups, k], with the first item's groups first.
    """
    most_groups = values.shape[1] // k
    padded_groups = values[:, : most_groups * k].reshape(len(values), most_groups, k)
    is_full_group = np.arange(most_groups) < (counts // k)[:, None]  # [items, most_groups]
    return padded_groups[is_full_group]


def _item_means(group_values: Floats, counts: Ints, k: int) -> Floats:
    """Return [items] the mean over each item's groups, or NaN for an item without a group.

    `group_values` has one value for each group, in the order in which `_groups` returns them.
    """
    group_counts = counts // k
    item_of_group = np.repeat(np.arange(len(counts)), group_counts)
    item_sums = np.bincount(item_of_group, weights=group_values, minlength=len(counts))
    return ratio(item_sums, group_counts)


def _mean_intervals(
    scope: Scope, values: Sequence[Floats], questions: Ints | None
) -> list[Interval]:
    """Return the mean over the items of each array, with an interval from resampled questions."""
    all_series = mean_series(np.array(values), scope.resamples, scope.seed, questions)
    return [
        percentile_interval(series, LEVEL, int((~np.isnan(item_values)).sum()))
        for item_values, series in zip(values, all_series, strict=True)
    ]
