"""Compare two scores by the difference in a metric, averaged over the cells of a scope.

Both scores are measured on the same answers and the same resamples. Here a *verdict* is the outcome
of a comparison: "better", "worse", "not distinguishable here" or "undefined".

Each comparison is first made on the scored answers alone. Unless its verdict is "undefined", it is
then *rechecked* in each way of counting the failed and undecided answers. If a recheck gives a
different verdict, the final verdict is, for example, "depends on the truncated answers".

A *weak fit* is a fitted score that is not clearly better than chance. Cross-validation scores each
fold of the questions with a different fit, which distorts a weak fit's metrics in two ways:

- One fold's values can be higher overall than another's. So the metrics are computed from *aligned*
  values, which have these offsets subtracted.
- The folds depend on each other, which the bootstrap misses. So the interval is widened.

`Resampler.score_series` makes both corrections in the first comparison, and the rechecks must make
the same ones.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell, describe_lacking_answers
from lm_eval_uspace.analysis.numbers.estimates import BootstrapSeries, average_with_interval
from lm_eval_uspace.analysis.numbers.families import (
    DEFAULT_PAIRS,
    ComparisonFamily,
    ScorePair,
)
from lm_eval_uspace.analysis.numbers.pools import (
    Resampler,
    is_controlled,
    map_cells,
    widened_for_weak_fit,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import (
    CountingWay,
    deciding_answers,
    other_ways,
    why_too_few_for_verdict,
)
from lm_eval_uspace.analysis.numbers.verdicts import depends_on as verdict_depending_on
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import (
    Comparison,
    bonferroni_level,
    enough_resamples,
    to_comparison,
    why_undefined,
)
from lm_eval_uspace.utils.grouping import group_by

_DifferenceByCell = dict[ScoredCell, BootstrapSeries]
"""One pair's difference, for each cell in which some scored answer has both scores."""


@dataclass(frozen=True, eq=False)
class ScoreComparison:
    """The comparison of one pair of scores in one scope, with its rechecks."""

    family: ComparisonFamily
    """The pairs, including this one, whose intervals share one Bonferroni correction."""
    scope: Scope
    pair: ScorePair
    result: Comparison
    """The difference and interval on the scored answers, and the verdict after the rechecks."""
    other_results: Mapping[CountingWay, Comparison] = field(default_factory=dict)
    """The result of each recheck, by its way of counting."""
    depends_on: Sequence[str] = ()
    """Which unscored answers change the verdict, as in ["truncated", "undecided"]. Usually none."""


class _Recheck(NamedTuple):
    """A pair of scores to measure again, in another way of counting."""

    pair: ScorePair
    verdict: str
    """The verdict on the scored answers, which the recheck tries to overturn."""
    way: CountingWay


def compare_in_scopes(family: ComparisonFamily, scopes: list[Scope]) -> list[ScoreComparison]:
    """Compare each of the family's pairs of scores in each scope. All scopes are of one report."""
    if not family.pairs or not scopes:
        return []
    # `n_corrected_for` is set if more pairs were tried than the family lists, and is otherwise 0.
    n_pairs_tried = family.n_corrected_for or len(family.pairs)
    confidence_level = bonferroni_level(n_pairs_tried)
    min_resamples = 2 * scopes[0].resamples
    # The more pairs, the higher the confidence level, and the more resamples its interval needs.
    n_resamples = enough_resamples(min_resamples, n_pairs_tried)

    resampler_by_cell = {
        cell: scope.estimates.resamplers[cell] for scope in scopes for cell in scope.cells
    }
    differences_by_cell_and_pair = map_cells(
        partial(_differences_in_cell, pairs=family.pairs, n_resamples=n_resamples),
        resampler_by_cell.values(),
    )
    comparisons = []
    for scope in scopes:
        for pair in family.pairs:
            differences = {
                cell: differences_by_cell_and_pair[cell][pair]
                for cell in scope.cells_for(pair.metric)  # Can omit tasks too small for the metric.
                if pair in differences_by_cell_and_pair[cell]
            }
            result = _compare_on_scored_answers(scope, pair, differences, confidence_level)
            comparisons.append(ScoreComparison(family, scope, pair, result))

    rechecked_differences = _measure_rechecks(comparisons, resampler_by_cell, n_resamples)
    return [_with_final_verdict(comparison, rechecked_differences) for comparison in comparisons]


def compare_ulens_with_length(
    scopes: list[Scope], already_made: Sequence[ScoreComparison] = ()
) -> dict[Scope, ScoreComparison]:
    """Compare the AUROC of U-Lens with that of answer length, in each scope that has U-Lens.

    A comparison in `already_made` is reused as it is, because a report must not show two intervals
    for one difference. A new comparison gets the Bonferroni correction of all the `DEFAULT_PAIRS`,
    since this pair is one of them.
    """
    ulens_and_length = DEFAULT_PAIRS[0]
    family = ComparisonFamily(
        name="default", pairs=[ulens_and_length], about="", n_corrected_for=len(DEFAULT_PAIRS)
    )
    comparison_by_scope = {
        comparison.scope: comparison
        for comparison in already_made
        if comparison.pair == ulens_and_length
    }
    ulens_scopes = [scope for scope in scopes if "ulens" in scope.scores]
    remaining_scopes = [scope for scope in ulens_scopes if scope not in comparison_by_scope]
    for comparison in compare_in_scopes(family, remaining_scopes):
        comparison_by_scope[comparison.scope] = comparison
    return {scope: comparison_by_scope[scope] for scope in ulens_scopes}


# The comparison on the scored answers.


def _differences_in_cell(
    resampler: Resampler, pairs: Sequence[ScorePair], n_resamples: int
) -> dict[ScorePair, BootstrapSeries]:
    """Compute each pair's difference in one cell: the first score's metric minus the second's.

    A pair is left out if no scored answer has both of its scores.
    """
    mask_by_pair = {pair: resampler.cell.scored_rows_with(*pair.names) for pair in pairs}
    measurable_pairs = [pair for pair in pairs if mask_by_pair[pair].any()]
    # Pairs with the same metric and the same answers are measured together, so that a score that
    # they share is resampled only once. `tobytes` makes a mask hashable.
    groups = group_by(measurable_pairs, lambda pair: (pair.metric, mask_by_pair[pair].tobytes()))
    differences = {}
    for (metric, _), group in groups.items():
        mask = mask_by_pair[group[0]]
        scores = list(dict.fromkeys(score for pair in group for score in pair.names))
        all_series = resampler.score_series(scores, mask, [metric], n_resamples)
        series_by_score = dict(zip(scores, all_series[:, 0], strict=True))  # 0 is the only metric.
        for pair in group:
            difference = series_by_score[pair.first] - series_by_score[pair.second]
            differences[pair] = BootstrapSeries(difference, n=int(mask.sum()))
    return differences


def _compare_on_scored_answers(
    scope: Scope, pair: ScorePair, differences: _DifferenceByCell, confidence_level: float
) -> Comparison:
    """Return the mean difference and its verdict. An "undefined" verdict comes with a reason."""
    result = _mean_with_verdict(scope, pair, differences, confidence_level)
    n_scored_but_not_compared = scope.n_scored - result.n
    result = replace(result, missing=n_scored_but_not_compared)

    if reason := _why_difference_is_undefined(scope, pair, differences):
        return replace(
            result, difference=np.nan, low=np.nan, high=np.nan, verdict="undefined", reason=reason
        )
    if result.reason:  # There is no interval, so the verdict is already "undefined".
        return result
    compared_cells = list(differences)
    if reason := why_too_few_for_verdict(compared_cells, pair.names):
        # On few answers, a bootstrap understates the uncertainty. Report only the difference.
        return replace(result, low=np.nan, high=np.nan, verdict="undefined", reason=reason)
    return result


def _mean_with_verdict(
    scope: Scope, pair: ScorePair, differences: _DifferenceByCell, confidence_level: float
) -> Comparison:
    """Average a pair's differences over the cells, and derive the interval and the verdict."""
    # In a task with few answers, many resamples draw no wrong answer and so give NaN. That would
    # leave a mean over several tasks without an interval. So if such a mean has a small task,
    # `fill_nans` replaces each NaN with the cell's difference on the full data.
    mean = average_with_interval(differences, confidence_level, fill_nans=scope.has_small_tasks)
    return to_comparison(mean, pair.metric, confidence_level)


def _why_difference_is_undefined(
    scope: Scope, pair: ScorePair, differences: _DifferenceByCell
) -> str | None:
    """Return the first reason why the mean difference cannot be reported, or None if it can."""
    if scope.lacks_many_answers:
        return describe_lacking_answers(scope.cells)
    # `scope.scores` lists only the scores that every model has on every task.
    scores_not_everywhere = [score for score in pair.names if score not in scope.scores]
    if differences and scores_not_everywhere:
        return f"not every model and task has {scores_not_everywhere[0]}"
    for score in pair.names:
        if score in scope.constant_scores:  # For some model, this score ranks nothing.
            return f"{score} is constant"
    if not differences:
        return "no scored item has both scores"
    for cell, difference in differences.items():
        difference_on_full_data = difference.values[0]
        if np.isnan(difference_on_full_data):  # One NaN makes the mean over the cells NaN.
            is_compared = cell.scored_rows_with(*pair.names)
            return why_undefined(cell.wrong[is_compared], pair.metric)
    return None


# The rechecks.


def _rechecks_of(comparison: ScoreComparison) -> list[_Recheck]:
    """Return a recheck for each way to count the comparison's failed and undecided answers."""
    pair, result = comparison.pair, comparison.result
    if result.reason:  # The verdict is "undefined", so there is nothing to overturn.
        return []
    cells = comparison.scope.cells_for(pair.metric)
    return [_Recheck(pair, result.verdict, way) for way in other_ways(cells)]


def _measure_rechecks(
    comparisons: list[ScoreComparison],
    resampler_by_cell: dict[ScoredCell, Resampler],
    n_resamples: int,
) -> dict[ScoredCell, dict[_Recheck, BootstrapSeries]]:
    """Compute the differences for all rechecks of these comparisons, by cell and by recheck."""
    # A cell can be in several scopes. If they need the same recheck, it is measured only once.
    rechecks_by_cell: dict[ScoredCell, set[_Recheck]] = defaultdict(set)
    for comparison in comparisons:
        cells = comparison.scope.cells_for(comparison.pair.metric)
        for recheck in _rechecks_of(comparison):
            for cell in cells:
                rechecks_by_cell[cell].add(recheck)

    def measure_cell(resampler: Resampler) -> dict[_Recheck, BootstrapSeries]:
        return _measure_rechecks_in_cell(resampler, rechecks_by_cell[resampler.cell], n_resamples)

    return map_cells(measure_cell, [resampler_by_cell[cell] for cell in rechecks_by_cell])


def _with_final_verdict(
    comparison: ScoreComparison,
    differences_by_cell_and_recheck: dict[ScoredCell, dict[_Recheck, BootstrapSeries]],
) -> ScoreComparison:
    """Return the comparison with its rechecks' results, and a new verdict if any disagrees."""
    scope, pair, result = comparison.scope, comparison.pair, comparison.result
    cells = scope.cells_for(pair.metric)
    result_by_way = {}
    for recheck in _rechecks_of(comparison):
        differences = {
            cell: differences_by_cell_and_recheck[cell][recheck]
            for cell in cells
            if recheck in differences_by_cell_and_recheck[cell]
        }
        result_by_way[recheck.way] = _mean_with_verdict(scope, pair, differences, result.level)
    verdict_by_way = {way: way_result.verdict for way, way_result in result_by_way.items()}
    depends_on = deciding_answers(cells, result.verdict, verdict_by_way)  # Such as ["truncated"].
    if depends_on:
        result = replace(result, verdict=verdict_depending_on(depends_on))
    return replace(comparison, result=result, other_results=result_by_way, depends_on=depends_on)


def _measure_rechecks_in_cell(
    resampler: Resampler, rechecks: Collection[_Recheck], n_resamples: int
) -> dict[_Recheck, BootstrapSeries]:
    """Compute each recheck's difference in one cell.

    A recheck is left out if its pair was left out of this cell's comparison on the scored answers.
    """
    cell = resampler.cell
    measurable = [
        recheck for recheck in rechecks if cell.scored_rows_with(*recheck.pair.names).any()
    ]
    differences: dict[_Recheck, BootstrapSeries] = {}
    for way, same_way in group_by(measurable, lambda recheck: recheck.way).items():
        # In this copy of the cell, the answers that the way includes have the class scored.
        recounted_cell = _with_unknown_lengths_filled(way.apply(cell))
        is_added = recounted_cell.scored & ~cell.scored
        recounted_resampler = replace(resampler, cell=recounted_cell)
        for same_metric in group_by(same_way, lambda recheck: recheck.pair.metric).values():
            differences |= _measure_together(
                recounted_resampler, same_metric, is_added, n_resamples
            )
    return differences


def _measure_together(
    resampler: Resampler, rechecks: Sequence[_Recheck], is_added: Bools, n_resamples: int
) -> dict[_Recheck, BootstrapSeries]:
    """Compute the differences of rechecks with the same way and metric, in one fast pass."""
    metric = rechecks[0].pair.metric
    value_pairs = [
        _values_against_verdict(resampler.cell, is_added, recheck) for recheck in rechecks
    ]
    # The two scores of each recheck are adjacent: first, second, first, second, and so on.
    all_values = [values for value_pair in value_pairs for values in value_pair]
    results = resampler.series(all_values, [metric], n_resamples)  # [scores, 1, 1 + resamples]
    all_names = [name for recheck in rechecks for name in recheck.pair.names]
    for index, name in enumerate(all_names):
        if _is_weak_fit(resampler.cell, name, metric):
            results[index] = widened_for_weak_fit(results[index], [metric])
    all_series = results[:, 0]  # 0 is the only metric.
    differences = {}
    for index, recheck in enumerate(rechecks):
        first, second = 2 * index, 2 * index + 1
        n_compared = int((~np.isnan(all_values[first])).sum())
        differences[recheck] = BootstrapSeries(all_series[first] - all_series[second], n=n_compared)
    return differences


def _with_unknown_lengths_filled(cell: ScoredCell) -> ScoredCell:
    """Return the cell with a length for each truncated answer whose length is unknown.

    A truncated answer has used up the budget, so it is taken to be longer than all known lengths.
    The new lengths apply both to the score `length` and to the length bins.
    """
    lengths = cell.scores["length"]
    needs_length = cell.truncated & np.isnan(lengths)
    if not needs_length.any():
        return cell
    longest_known = np.nanmax(lengths, initial=0)  # 0 if no length is known.
    filled_lengths = np.where(needs_length, longest_known + 1, lengths)
    return cell.with_scores({**cell.scores, "length": filled_lengths})


def _values_against_verdict(
    cell: ScoredCell, is_added: Bools, recheck: _Recheck
) -> tuple[Floats, Floats]:
    """Return the values of the recheck's two scores, with gaps filled in against its verdict.

    `is_added` marks the answers that the recheck's way adds to the scored ones. Such an answer may
    have no value for a score: for example, no baseline is computed for a truncated answer. The
    score that won then gets the worst possible value, and the score that lost gets the best. So the
    verdict is confirmed only if no real value could change it. If neither score won, gaps remain.

    Both arrays are NaN for each answer that is not scored in `cell`, or that has a gap left.
    """
    pair = recheck.pair
    first = _values_to_measure(cell, pair.first, pair.metric)
    second = _values_to_measure(cell, pair.second, pair.metric)
    if recheck.verdict in ("better", "worse"):
        best = np.where(cell.wrong, np.inf, -np.inf)  # A perfect score ranks wrong answers highest.
        worst = -best
        first_won = recheck.verdict == "better"
        first = np.where(is_added & np.isnan(first), worst if first_won else best, first)
        second = np.where(is_added & np.isnan(second), best if first_won else worst, second)
    is_compared = cell.scored & ~np.isnan(first) & ~np.isnan(second)
    return np.where(is_compared, first, np.nan), np.where(is_compared, second, np.nan)


def _is_weak_fit(cell: ScoredCell, score: str, metric: str) -> bool:
    """Return whether a score is a weak fit. A cell has aligned values only for such scores."""
    return cell.aligned_column(score, controlled=is_controlled(metric)) is not None


def _values_to_measure(cell: ScoredCell, score: str, metric: str) -> Floats:
    """Return the aligned values of a weak fit, or the plain values of any other score."""
    aligned = cell.aligned_column(score, controlled=is_controlled(metric))
    return cell.scores[score] if aligned is None else aligned
