"""Compute what several seeds allow: votes among an item's answers, and AUROC within a question.

Both work on arrays of the shape [items, answers], which `_pivot` makes from a task's rows.

For a vote, each item's answers are cut into *groups* of k, and a *method* chooses one answer from
each group. The methods are `majority`, `lowest:SCORE` for the answer with the lowest score, and
`filtered:SCORE` for the majority among the half with the lowest scores. An item *reaches* k if it
has at least k answers.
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
    """By method and k."""
    tokens: dict[int, float]
    """By k, what a group costs, in the unit of `length`."""
    k: int
    """The size at which methods are compared: the largest that half of the items reach."""
    best: str
    """The best method that chooses by a score. Length counts only if it is the only score."""
    against: dict[str, Comparison]
    """The best method minus the majority, and minus the shortest answer."""
    gains: dict[int, Interval]
    """By k from 2 on, the majority's accuracy minus that of one answer, paired on each item."""
    like_for_like: "VoteResults | None" = None
    """The results for the sizes up to `k`, on just the items that reach `k`.

    Otherwise the sizes would rest on different items, and could not be compared. None if all sizes
    rest on the same items already.
    """


class _Samples(NamedTuple):
    """What a vote needs. Each array is [items, answers], padded after an item's last answer."""

    predictions: Ints
    """A number for each distinct prediction, or `_NO_PREDICTION`."""
    right: Bools
    undecided: Bools
    scores: dict[str, Floats]
    questions: Ints | None
    """[items] Which items ask the same question. None if no two do."""


def aurocs_within_questions(scope: Scope) -> dict[str, Interval]:
    """Return each score's AUROC among the answers to one item, averaged over the items.

    The result is empty if no item has both a right and a wrong answer.
    """
    # `are_independent_samples`: there are several seeds, none is greedy, and their items can be
    # matched.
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
        varies_within_items[name] = (values.groupby(rows[_ITEM].to_numpy()).nunique() > 1).any()
    intervals = _mean_intervals(scope, aurocs, _question_numbers(rows))
    results = {}
    for name, interval in zip(scope.scores, intervals, strict=True):
        # A score that is the same for all answers to an item has an AUROC of exactly 0.5.
        results[name] = without_zero_width(interval) if varies_within_items[name] else interval
    return results if results["length"].n else {}


def votes(scope: Scope) -> VoteResults | None:
    """Return the accuracy of each way to choose among an item's answers, or None without votes."""
    # `can_vote`: the seeds are independent, and nearly all right answers have a prediction.
    if scope.lacks_many_answers or not can_vote(scope.cells):
        return None
    rows = _sample_rows(on_shared_sample(scope.cells))
    samples = _gather_samples(scope, rows)
    counts = _usable_answers(rows)
    if counts.max() < 2 or "length" not in samples.scores:
        return None
    results = _count_votes(scope, samples, counts)
    # For the like-for-like results, items that do not reach k are dropped. The others keep at most
    # 2k - 1 answers, which gives exactly one group of k, and none of any larger size.
    even_counts = np.where(counts >= results.k, np.minimum(counts, 2 * results.k - 1), 0)
    all_items_reach_k = np.count_nonzero(even_counts) == np.count_nonzero(counts)
    largest_size = max(results.tokens.keys())
    if all_items_reach_k and results.k == largest_size:
        return results
    return replace(results, like_for_like=_count_votes(scope, samples, even_counts))


def _sample_rows(cells: Sequence[ScoredCell]) -> pd.DataFrame:
    """Return the rows of all seeds in turn, each with its place in an [items, answers] array."""
    rows = pd.concat([cell.rows for cell in cells])
    items = np.unique(rows[columns.MATCHED_ID].to_numpy(), return_inverse=True)[1]
    return rows.assign(**{_ITEM: items, _ANSWER: rows.groupby(items).cumcount()})


def _pivot(rows: pd.DataFrame, values: pd.Series | NDArray, blank: object) -> NDArray:
    """Arrange one value for each row as [items, answers], with `blank` after an item's last."""
    items, answers = rows[_ITEM].to_numpy(), rows[_ANSWER].to_numpy()
    values = np.asarray(values)
    array = np.full((items.max() + 1, answers.max() + 1), blank, dtype=values.dtype)
    array[items, answers] = values
    return array


def _question_numbers(rows: pd.DataFrame) -> Ints | None:
    """Return [items] numbers that are equal for the items of one question, or None if none are."""
    last_rows = rows.drop_duplicates(_ITEM, keep="last").sort_values(_ITEM)
    pairs = zip(last_rows[columns.QUESTION], last_rows[columns.MATCHED_ID], strict=True)
    return number_questions([question or matched_id for question, matched_id in pairs])


def _usable_answers(rows: pd.DataFrame) -> Ints:
    """Return [items] how many answers each item has for a vote, or 0 if it can take no part.

    An answer without a label would pass for a wrong one, so its whole item stays out. So does an
    item that lies wholly outside a labelled sample.
    """
    classes = rows[columns.COUNTS_AS]
    lacks_verdict = (rows[columns.STATUS] == UNGRADED) & (classes != counting.UNDECIDED)
    is_graded = ~_pivot(rows, lacks_verdict, blank=False).any(axis=1)
    is_sampled = _pivot(rows, classes != counting.UNSAMPLED, blank=False).any(axis=1)
    return np.where(is_graded & is_sampled, np.bincount(rows[_ITEM]), 0)


def _gather_samples(scope: Scope, rows: pd.DataFrame) -> _Samples:
    numbers = {"": _NO_PREDICTION}
    codes = np.array([numbers.setdefault(text, len(numbers)) for text in rows[columns.PREDICTION]])
    takes_part = codes != _NO_PREDICTION
    scores = {}
    for name in scope.scores:
        values = rows[columns.score_column(name)].to_numpy()
        is_covered = (~np.isnan(values[takes_part])).sum() >= ENOUGH_COVERAGE * takes_part.sum()
        # `disagreement` is computed from all of an item's answers. Choosing by it would use more
        # answers than the k that a group pays for.
        if is_covered and name != DISAGREEMENT and name not in scope.constant:
            scores[name] = _pivot(rows, values, blank=np.nan)
    is_right = (rows[columns.STATUS] == columns.SCORED) & ~rows[columns.WRONG]
    return _Samples(
        predictions=_pivot(rows, codes, blank=_NO_PREDICTION),
        right=_pivot(rows, is_right, blank=False),
        undecided=_pivot(rows, rows[columns.COUNTS_AS] == counting.UNDECIDED, blank=False),
        scores=scores,
        questions=_question_numbers(rows),
    )


def _count_votes(scope: Scope, samples: _Samples, counts: Ints) -> VoteResults:
    """Hold the votes among the first `counts` answers to each item. Undecided ones are wrong."""
    # 1, 2, 4 and so on, up to the most answers that any item has.
    sizes = [2**power for power in range(int(counts.max()).bit_length())]
    by_size = {k: _accuracy_by_method(samples, counts, k) for k in sizes}
    by_item = {(method, k): values for k in sizes for method, values in by_size[k].items()}
    intervals = _mean_intervals(scope, list(by_item.values()), samples.questions)
    accuracy = dict(zip(by_item, map(without_zero_width, intervals), strict=True))

    half_of_the_items = np.count_nonzero(counts) / 2
    # The size 2 always qualifies, since a group of one offers no choice.
    k = max(size for size in sizes if size == 2 or (counts >= size).sum() >= half_of_the_items)
    methods = [method for method in by_size[k] if method != MAJORITY]
    if len(samples.scores) > 1:
        methods = [method for method in methods if not method.endswith(":length")]
    best = max(methods, key=lambda method: accuracy[method, k].value)

    against = _test_best(scope, samples, by_size[k], best, len(methods))
    if samples.undecided.any():
        as_right = samples._replace(right=samples.right | samples.undecided)
        values = _accuracy_by_method(as_right, counts, k)
        for other, result in _test_best(scope, samples, values, best, len(methods)).items():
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
    """Compare the majority of each k with one answer, given [items] its accuracy for each k."""
    item_gains = {k: values - majority[1] for k, values in majority.items() if k > 1}
    intervals = _mean_intervals(scope, list(item_gains.values()), samples.questions)
    gains = {}
    for (k, values), interval in zip(item_gains.items(), intervals, strict=True):
        tested = with_sign_test(interval, _by_question(values, samples), LEVEL)
        gains[k] = without_zero_width_on_few_items(tested)
    return gains


def _by_question(item_gaps: Floats, samples: _Samples) -> Floats:
    """Sum the gaps of the items that ask the same question, which a sign test counts once."""
    if samples.questions is None:
        return item_gaps
    return np.bincount(samples.questions, np.nan_to_num(item_gaps)).astype(np.float64)


def _test_best(
    scope: Scope, samples: _Samples, by_method: dict[str, Floats], best: str, tried: int
) -> dict[str, Comparison]:
    """Compare the best of the methods tried with the majority and the shortest answer."""
    # Any of the methods might have been the best, and each would have had two comparisons. So the
    # Bonferroni correction is for twice the number of methods.
    level = bonferroni_level(2 * tried)
    resamples = enough_resamples(scope.resamples, 2 * tried)
    others = [other for other in (MAJORITY, SHORTEST) if other != best]
    item_gaps = np.array([by_method[best] - by_method[other] for other in others])
    all_series = mean_series(item_gaps, resamples, scope.seed, samples.questions)
    results = {}
    for other, gaps, series in zip(others, item_gaps, all_series, strict=True):
        interval = percentile_interval(series, level, int((~np.isnan(gaps)).sum()))
        tested = with_sign_test(interval, _by_question(gaps, samples), level)
        results[other] = to_comparison(without_zero_width_on_few_items(tested), "acc", level)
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
    """Return the mean length of a group of k answers, within each item and then over them."""
    lengths = _groups(samples.scores["length"], counts, k).sum(axis=1)
    return float(np.nanmean(_item_means(lengths, counts, k)))


def _groups(values: NDArray, counts: Ints, k: int) -> NDArray:
    """Cut each item's first `counts` answers into [groups, k], and drop those left over."""
    most_groups = values.shape[1] // k
    is_whole = np.arange(most_groups) < (counts // k)[:, None]
    return values[:, : most_groups * k].reshape(len(values), most_groups, k)[is_whole]


def _item_means(group_values: Floats, counts: Ints, k: int) -> Floats:
    """Average values in the order of `_groups` within each item. It is NaN without a group."""
    group_counts = counts // k
    items = np.repeat(np.arange(len(counts)), group_counts)
    return ratio(np.bincount(items, group_values, len(counts)), group_counts)


def _mean_intervals(
    scope: Scope, values: Sequence[Floats], questions: Ints | None
) -> list[Interval]:
    """Return the mean over the items of each array, with an interval from resampled questions."""
    all_series = mean_series(np.array(values), scope.resamples, scope.seed, questions)
    return [
        percentile_interval(series, LEVEL, int((~np.isnan(item_values)).sum()))
        for item_values, series in zip(values, all_series, strict=True)
    ]
