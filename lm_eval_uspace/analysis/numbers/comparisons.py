"""Compare two scores over tasks and seeds, on the answers that have both, under the same resamples.

Each comparison is first made on the scored answers alone. If it gets a verdict, it is repeated with
the failed or undecided answers included, once for each `CountingWay`. If any repeat gives another
verdict, the final verdict becomes, for example, "depends on the truncated answers".

Here a *verdict* is a comparison's outcome, such as "better", and not an answer's grade. A *series*
is a value followed by its values in the bootstrap resamples.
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
from lm_eval_uspace.analysis.numbers.pools import Resampler, is_controlled, map_cells
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import (
    CountingWay,
    deciding_answers,
    other_ways,
    why_too_few_for_verdict,
)
from lm_eval_uspace.analysis.numbers.verdicts import depends_on as verdict_depending_on
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.intervals import (
    Comparison,
    bonferroni_level,
    enough_resamples,
    to_comparison,
    why_undefined,
)
from lm_eval_uspace.utils.grouping import group_by


@dataclass(frozen=True, eq=False)
class ScoreComparison:
    """One pair of scores in one scope."""

    family: ComparisonFamily
    scope: Scope
    pair: ScorePair
    result: Comparison
    """The difference on the scored answers, with the final verdict after all ways of counting."""
    other_results: Mapping[CountingWay, Comparison] = field(default_factory=dict)
    """The difference under each other way of counting that applies."""
    depends_on: Sequence[str] = ()
    """The groups of answers that change the verdict, such as `truncated`. Usually none."""


class _Recheck(NamedTuple):
    """A comparison that has to be made again in another way."""

    pair: ScorePair
    verdict: str
    """The comparison's verdict when only the scored answers count."""
    way: CountingWay


def compare_in_scopes(family: ComparisonFamily, scopes: list[Scope]) -> list[ScoreComparison]:
    """Compare each pair of scores in each scope. All scopes must belong to the same report.

    A *family* is a list of pairs whose confidence intervals share one Bonferroni correction.
    """
    if not (family.pairs and scopes):
        return []
    # If the pairs were picked from a larger set, the correction must cover that whole set.
    # `n_corrected_for` is the size of that set, or 0 if there is none.
    n_comparisons = family.n_corrected_for or len(family.pairs)
    level = bonferroni_level(n_comparisons)
    # A corrected interval ends further out in the tails, which takes more resamples. We use at
    # least twice the report's number. The factor 2 is just a choice.
    resamples = enough_resamples(2 * scopes[0].resamples, n_comparisons)
    resamplers: dict[ScoredCell, Resampler] = {}
    for scope in scopes:
        resamplers |= {cell: scope.estimates.resamplers[cell] for cell in scope.cells}
    measure = partial(_differences, pairs=family.pairs, resamples=resamples)
    differences = map_cells(measure, resamplers.values())  # By cell, and then by pair.
    comparisons = []
    for scope in scopes:
        for pair in family.pairs:
            # A metric that needs length bins leaves out the tasks that are too small for them.
            cells = scope.cells_for(pair.metric)
            series = {cell: differences[cell][pair] for cell in cells if pair in differences[cell]}
            result = _result_on_scored(scope, pair, series, level)
            comparisons.append(ScoreComparison(family, scope, pair, result))
    return _check_other_ways(comparisons, resamplers, resamples)


def compare_ulens_with_length(
    scopes: list[Scope], planned: Sequence[ScoreComparison] = ()
) -> dict[Scope, ScoreComparison]:
    """Compare U-Lens with answer length, in each scope that has U-Lens.

    `planned` holds the comparisons that the report has already made. They are reused, each with its
    own Bonferroni correction, because a report must not show two intervals for one difference. A
    new comparison gets the same correction as the default comparisons.
    """
    pair = DEFAULT_PAIRS[0]  # U-Lens minus length, in AUROC.
    ulens_scopes = [scope for scope in scopes if "ulens" in scope.scores]
    by_scope = {comparison.scope: comparison for comparison in planned if comparison.pair == pair}
    family = ComparisonFamily("default", [pair], about="", n_corrected_for=len(DEFAULT_PAIRS))
    remaining_scopes = [scope for scope in ulens_scopes if scope not in by_scope]
    for comparison in compare_in_scopes(family, remaining_scopes):
        by_scope[comparison.scope] = comparison
    return {scope: by_scope[scope] for scope in ulens_scopes}


def _differences(
    resampler: Resampler, pairs: Sequence[ScorePair], resamples: int
) -> dict[ScorePair, BootstrapSeries]:
    """Compute each pair's difference in one cell: the first score's metric minus the second's.

    A pair is left out if no scored answer has both of its scores.
    """
    shared_rows = {pair: resampler.cell.scored_rows_with(*pair.names) for pair in pairs}
    usable = [pair for pair in pairs if shared_rows[pair].any()]
    differences = {}
    # Group the pairs that have the same metric and rows, so that a score which occurs in several of
    # them is resampled only once. `tobytes` makes the mask of rows hashable.
    groups = group_by(usable, lambda pair: (pair.metric, shared_rows[pair].tobytes()))
    for group in groups.values():
        metric, rows = group[0].metric, shared_rows[group[0]]
        names = list(dict.fromkeys(name for pair in group for name in pair.names))
        # [scores, 1 metric, 1 + resamples]
        all_series = resampler.score_series(names, rows, [metric], resamples)
        series = dict(zip(names, all_series[:, 0], strict=True))
        for pair in group:
            difference = series[pair.first] - series[pair.second]
            differences[pair] = BootstrapSeries(difference, int(rows.sum()))
    return differences


def _average(
    scope: Scope, pair: ScorePair, series: dict[ScoredCell, BootstrapSeries], level: float
) -> Comparison:
    """Average a pair's differences over the cells, and derive the interval and the verdict."""
    # In a small task, a resample may draw no wrong answer, which makes its metric NaN. In a mean
    # over several tasks, these NaNs could leave too few resamples for an interval.
    # `fill_nans=True` replaces each NaN with the cell's value without resampling.
    mean_difference = average_with_interval(series, level, fill_nans=scope.has_small_tasks)
    return to_comparison(mean_difference, pair.metric, level)


def _result_on_scored(
    scope: Scope, pair: ScorePair, series: dict[ScoredCell, BootstrapSeries], level: float
) -> Comparison:
    """Return a comparison's result on the scored answers, or why it has no verdict."""
    result = _average(scope, pair, series, level)
    # An answer is left out if it lacks one of the scores, or its task is too small for the metric.
    n_left_out = scope.n_scored - result.n
    result = replace(result, missing=n_left_out)

    reason = _why_no_difference(scope, pair, series)
    if reason is not None:
        return replace(
            result, difference=np.nan, low=np.nan, high=np.nan, verdict="undefined", reason=reason
        )
    if result.reason:  # There is a difference but no interval, so the verdict is "undefined".
        return result
    if too_few := why_too_few_for_verdict(list(series), pair.names):
        # With so few answers the interval would be far too narrow, so keep only the difference.
        return replace(result, low=np.nan, high=np.nan, verdict="undefined", reason=too_few)
    return result


def _why_no_difference(
    scope: Scope, pair: ScorePair, series: dict[ScoredCell, BootstrapSeries]
) -> str | None:
    """Return why not even the difference can be reported, or None if it can.

    `series` has the difference in each cell in which some scored answer has both scores.
    """
    if scope.lacks_many_answers:
        return describe_lacking_answers(scope.cells)
    why_constant = _why_constant(scope, pair)
    if not series:
        # A score may happen to be constant as well. Only one of the two reasons is reported.
        return why_constant or "no scored item has both scores"

    # A mean over only some of the models or tasks must not stand for the whole scope.
    for name in pair.names:
        if name not in scope.scores:
            return f"not every model and task has {name}"
    if why_constant:
        return why_constant
    for cell, cell_series in series.items():
        cell_difference = cell_series.values[0]
        if np.isnan(cell_difference):  # One NaN makes the mean over the cells NaN.
            return why_undefined(cell.wrong[cell.scored_rows_with(*pair.names)], pair.metric)
    return None


def _why_constant(scope: Scope, pair: ScorePair) -> str | None:
    """Return a reason such as "ulens is constant", or None if neither score is constant."""
    for name in pair.names:
        if name in scope.constant_scores:
            return f"{name} is constant"
    return None


def _check_other_ways(
    comparisons: list[ScoreComparison], resamplers: dict[ScoredCell, Resampler], resamples: int
) -> list[ScoreComparison]:
    """Repeat the comparisons in the other ways of counting, and set their final verdicts."""
    rechecks_by_comparison: dict[ScoreComparison, list[_Recheck]] = {}
    rechecks_by_cell: dict[ScoredCell, set[_Recheck]] = defaultdict(set)
    for comparison in comparisons:
        pair, result = comparison.pair, comparison.result
        cells = comparison.scope.cells_for(pair.metric)
        # `reason` is set only for a comparison without a verdict, which needs no recheck.
        ways = [] if result.reason else other_ways(cells)
        rechecks = [_Recheck(pair, result.verdict, way) for way in ways]
        rechecks_by_comparison[comparison] = rechecks
        if rechecks:
            for cell in cells:
                rechecks_by_cell[cell].update(rechecks)
    differences = map_cells(
        lambda resampler: _recheck(resampler, rechecks_by_cell[resampler.cell], resamples),
        [resamplers[cell] for cell in rechecks_by_cell],
    )

    settled = []
    for comparison in comparisons:
        scope, pair, result = comparison.scope, comparison.pair, comparison.result
        cells = scope.cells_for(pair.metric)
        others = {}
        for recheck in rechecks_by_comparison[comparison]:
            series = {
                cell: differences[cell][recheck] for cell in cells if recheck in differences[cell]
            }
            others[recheck.way] = _average(scope, pair, series, result.level)
        verdicts = {way: other.verdict for way, other in others.items()}
        # The groups of answers that change the verdict, such as ["truncated"]. Empty if none does.
        groups = deciding_answers(cells, result.verdict, verdicts)
        if groups:
            result = replace(result, verdict=verdict_depending_on(groups))
        settled.append(replace(comparison, result=result, other_results=others, depends_on=groups))
    return settled


def _recheck(
    resampler: Resampler, rechecks: Collection[_Recheck], resamples: int
) -> dict[_Recheck, BootstrapSeries]:
    """Compute each recheck's difference in one cell, under the recheck's way of counting."""
    cell = resampler.cell
    differences = {}
    usable = [recheck for recheck in rechecks if cell.scored_rows_with(*recheck.pair.names).any()]
    for way, way_rechecks in group_by(usable, lambda recheck: recheck.way).items():
        # `way.apply` returns a copy of the cell in which the way's additional answers are scored.
        way_cell = _with_truncated_lengths(way.apply(cell))
        newly_scored = way_cell.scored & ~cell.scored
        way_resampler = replace(resampler, cell=way_cell)
        for metric, group in group_by(way_rechecks, lambda recheck: recheck.pair.metric).items():
            values = [_worst_case_values(way_cell, newly_scored, recheck) for recheck in group]
            # Measuring all pairs in one call is faster, because they can share work.
            stacked_values = list(np.vstack(values))  # [2 * pairs, rows]
            all_series = way_resampler.series(stacked_values, [metric], resamples)
            series_by_pair = all_series.reshape(len(group), 2, -1)  # [pairs, 2, 1 + resamples]
            for recheck, pair_values, (first_series, second_series) in zip(
                group, values, series_by_pair, strict=True
            ):
                n_answers = int((~np.isnan(pair_values[0])).sum())
                differences[recheck] = BootstrapSeries(first_series - second_series, n_answers)
    return differences


def _with_truncated_lengths(cell: ScoredCell) -> ScoredCell:
    """Give each truncated answer of unknown length a length that ranks it above all known ones.

    A truncated answer has used up the budget, so we take it to be among the longest. The new
    lengths apply both to the score `length` and to the length bins, which are made from that score.
    """
    lengths = cell.scores["length"]
    unknown = cell.truncated & np.isnan(lengths)
    if not unknown.any():
        return cell
    above_longest = np.nanmax(lengths, initial=0) + 1
    return cell.with_scores(cell.scores | {"length": np.where(unknown, above_longest, lengths)})


def _worst_case_values(cell: ScoredCell, newly_scored: np.ndarray, recheck: _Recheck) -> Floats:
    """Return the values of the recheck's two scores, as [2, rows], with missing values filled in.

    `newly_scored` marks the answers that the recheck's way adds. Such an answer can lack a score:
    for example, no baseline is computed for a truncated answer. We fill in the value that is worst
    for the verdict, so the verdict is confirmed only if no possible value could change it. If the
    verdict favours neither score, there is no worst value, and nothing is filled in.

    Both values are NaN for an answer that is not scored, or that still lacks one of the scores.
    """
    best = np.where(cell.wrong, np.inf, -np.inf)  # A perfect score ranks wrong answers highest.
    worst = -best
    # "better" favours the first score, so that score gets the worst values and the second the best.
    fills_by_verdict = {"better": (worst, best), "worse": (best, worst)}
    first_fill, second_fill = fills_by_verdict.get(recheck.verdict, (np.nan, np.nan))
    pair_values = []
    for name, fill in ((recheck.pair.first, first_fill), (recheck.pair.second, second_fill)):
        values = _values_to_measure(cell, name, recheck.pair.metric)
        pair_values.append(np.where(newly_scored & np.isnan(values), fill, values))
    has_both = cell.scored & ~np.isnan(pair_values).any(axis=0)
    return np.where(has_both, pair_values, np.nan)


def _values_to_measure(cell: ScoredCell, score: str, metric: str) -> Floats:
    """Return the values from which a score's metric is computed.

    These are usually the score's own values. Some fitted scores also have *aligned* values, which
    are corrected for a bias from cross-validation and are used instead. A recheck must choose as
    `Resampler.score_series` does, since that function measured the comparison being rechecked.
    """
    aligned = cell.aligned_column(score, controlled=is_controlled(metric))
    return cell.scores[score] if aligned is None else aligned
