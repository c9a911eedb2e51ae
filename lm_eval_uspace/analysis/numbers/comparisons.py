"""Compare two scores over tasks and seeds, on the answers that have both, under the same resamples.

Each comparison is first made on the scored answers. If it gets a verdict, it is made again in every
other `CountingWay` of counting the model's failures and the undecided answers. The verdict stands
only if all agree, and otherwise it "depends" on those answers.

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
    depends_on,
    other_ways,
    why_too_few_for_verdict,
)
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
    """The difference on the scored answers. Its verdict allows for the other ways of counting."""
    other_results: Mapping[CountingWay, Comparison] = field(default_factory=dict)
    """The difference under each other way of counting that applies."""
    depends_on: Sequence[str] = ()
    """The kinds of answer that can turn the verdict, such as `truncated`. Usually none."""


class _Recheck(NamedTuple):
    """A comparison that has to be made again in another way."""

    pair: ScorePair
    verdict: str
    """The comparison's verdict when only the scored answers count."""
    way: CountingWay


def compare_scopes(family: ComparisonFamily, scopes: list[Scope]) -> list[ScoreComparison]:
    """Make each of a family's comparisons in each scope. The scopes must be of one report."""
    if not (family.pairs and scopes):
        return []
    count = family.n_corrected_for or len(family.pairs)
    level = bonferroni_level(count)
    # A corrected interval ends further out in the tails, which takes more resamples. Twice the
    # report's number is a chosen minimum.
    resamples = enough_resamples(2 * scopes[0].resamples, count)
    resamplers: dict[ScoredCell, Resampler] = {}
    for scope in scopes:
        resamplers |= {cell: scope.estimates.resamplers[cell] for cell in scope.cells}
    measure = partial(_differences, pairs=family.pairs, resamples=resamples)
    gaps = map_cells(measure, resamplers.values())
    comparisons = []
    for scope in scopes:
        for pair in family.pairs:
            cells = scope.cells_for(pair.metric)
            series = {cell: gaps[cell][pair] for cell in cells if pair in gaps[cell]}
            result = _result_on_scored(scope, pair, series, level)
            comparisons.append(ScoreComparison(family, scope, pair, result))
    return _check_other_ways(comparisons, resamplers, resamples)


def lens_against_length(
    scopes: list[Scope], planned: Sequence[ScoreComparison] = ()
) -> dict[Scope, ScoreComparison]:
    """Compare U-Lens with length, which is the product's own question, in each scope that has it.

    A report must not show two intervals for one difference. So a comparison that is among the
    `planned` ones is reused. Any other is made with the default comparisons' Bonferroni correction.
    """
    # U-Lens minus length, in AUROC.
    pair = DEFAULT_PAIRS[0]
    having = [scope for scope in scopes if "ulens" in scope.scores]
    by_scope = {comparison.scope: comparison for comparison in planned if comparison.pair == pair}
    family = ComparisonFamily("default", [pair], "", n_corrected_for=len(DEFAULT_PAIRS))
    for comparison in compare_scopes(family, [scope for scope in having if scope not in by_scope]):
        by_scope[comparison.scope] = comparison
    return {scope: by_scope[scope] for scope in having}


def _differences(
    resampler: Resampler, pairs: Sequence[ScorePair], resamples: int
) -> dict[ScorePair, BootstrapSeries]:
    """Compute first minus second in one cell, for the pairs that share a scored answer there."""
    shared_rows = {pair: resampler.cell.scored_rows_with(*pair.names) for pair in pairs}
    usable = [pair for pair in pairs if shared_rows[pair].any()]
    differences = {}
    # Pairs on the same rows and metric are resampled together, and a score in several only once.
    for alike in group_by(usable, lambda p: (p.metric, shared_rows[p].tobytes())).values():
        rows = shared_rows[alike[0]]
        names = list(dict.fromkeys(name for pair in alike for name in pair.names))
        all_series = resampler.score_series(names, rows, [alike[0].metric], resamples)[:, 0]
        series = dict(zip(names, all_series, strict=True))
        for pair in alike:
            gap = series[pair.first] - series[pair.second]
            differences[pair] = BootstrapSeries(gap, int(rows.sum()))
    return differences


def _average(
    scope: Scope, pair: ScorePair, series: dict[ScoredCell, BootstrapSeries], level: float
) -> Comparison:
    gap = average_with_interval(series, level, small_cells=scope.has_small_tasks)
    return to_comparison(gap, pair.metric, level)


def _result_on_scored(
    scope: Scope, pair: ScorePair, series: dict[ScoredCell, BootstrapSeries], level: float
) -> Comparison:
    """Return a comparison's result on the scored answers, or why it has no verdict."""
    result = _average(scope, pair, series, level)
    result = replace(result, missing=scope.n_scored - result.n)
    absent = [name for name in pair.names if name not in scope.scores]
    constant = [name for name in pair.names if name in scope.constant]
    if scope.lacks_many_answers:
        reason = describe_lacking_answers(scope.cells)
    elif series and absent:
        reason = f"not every model and task has {absent[0]}"
    elif constant:
        reason = f"{constant[0]} is constant"
    elif np.isnan(result.difference):
        reason = _why_undefined(series, pair)
    elif not result.reason and (too_few := why_too_few_for_verdict(list(series), pair.names)):
        # The difference itself is sound. Its interval would be far too narrow.
        return replace(result, low=np.nan, high=np.nan, verdict="undefined", reason=too_few)
    else:
        return result
    return replace(
        result, difference=np.nan, low=np.nan, high=np.nan, verdict="undefined", reason=reason
    )


def _why_undefined(series: dict[ScoredCell, BootstrapSeries], pair: ScorePair) -> str:
    for cell, gap in series.items():
        if np.isnan(gap.values[0]):
            return why_undefined(cell.wrong[cell.scored_rows_with(*pair.names)], pair.metric)
    return "no scored item has both scores"


def _check_other_ways(
    comparisons: list[ScoreComparison], resamplers: dict[ScoredCell, Resampler], resamples: int
) -> list[ScoreComparison]:
    """Make each comparison that has a verdict again in the other ways, and settle its verdict."""
    rechecks_of: dict[ScoreComparison, list[_Recheck]] = {}
    rechecks_in: dict[ScoredCell, set[_Recheck]] = defaultdict(set)
    for comparison in comparisons:
        pair, result = comparison.pair, comparison.result
        cells = comparison.scope.cells_for(pair.metric)
        # `reason` is set only for a comparison without a verdict, which needs no second look.
        ways = [] if result.reason else other_ways(cells)
        rechecks_of[comparison] = [_Recheck(pair, result.verdict, way) for way in ways]
        for cell in cells if ways else ():
            rechecks_in[cell].update(rechecks_of[comparison])
    gaps = map_cells(
        lambda resampler: _recheck(resampler, rechecks_in[resampler.cell], resamples),
        [resamplers[cell] for cell in rechecks_in],
    )

    settled = []
    for comparison in comparisons:
        scope, pair, result = comparison.scope, comparison.pair, comparison.result
        cells = scope.cells_for(pair.metric)
        others = {}
        for recheck in rechecks_of[comparison]:
            series = {cell: gaps[cell][recheck] for cell in cells if recheck in gaps[cell]}
            others[recheck.way] = _average(scope, pair, series, result.level)
        verdicts = {way: other.verdict for way, other in others.items()}
        kinds = deciding_answers(cells, result.verdict, verdicts)
        if kinds:
            result = replace(result, verdict=depends_on(kinds))
        settled.append(replace(comparison, result=result, other_results=others, depends_on=kinds))
    return settled


def _recheck(
    resampler: Resampler, rechecks: Collection[_Recheck], resamples: int
) -> dict[_Recheck, BootstrapSeries]:
    """Compute some differences in one cell, with further answers counted."""
    cell = resampler.cell
    differences = {}
    usable = [recheck for recheck in rechecks if cell.scored_rows_with(*recheck.pair.names).any()]
    for way, alike in group_by(usable, lambda recheck: recheck.way).items():
        counted = _with_truncated_lengths(way.apply(cell))
        joined = counted.scored & ~cell.scored
        way_resampler = replace(resampler, cell=counted)
        for metric, together in group_by(alike, lambda recheck: recheck.pair.metric).items():
            values = [_worst_case_values(counted, joined, recheck) for recheck in together]
            # One call measures the values that cover the same rows together, and equal ones once.
            all_series = way_resampler.series(list(np.vstack(values)), [metric], resamples)
            model_values = all_series.reshape(len(together), 2, -1)
            for recheck, pair_values, (first, second) in zip(
                together, values, model_values, strict=True
            ):
                n = int((~np.isnan(pair_values[0])).sum())
                differences[recheck] = BootstrapSeries(first - second, n)
    return differences


def _with_truncated_lengths(cell: ScoredCell) -> ScoredCell:
    """Fill in each truncated answer's unknown length as the greatest known length plus 1."""
    unknown = cell.truncated & np.isnan(cell.length)
    if not unknown.any():
        return cell
    length = np.where(unknown, np.nanmax(cell.length, initial=0) + 1, cell.length)
    return cell.with_scores(cell.scores | {"length": length})


def _worst_case_values(cell: ScoredCell, joined: np.ndarray, recheck: _Recheck) -> Floats:
    """Return [2, rows] the pair's values, with a stand-in where a newly counted answer has none.

    `joined` marks the newly counted answers: those that only this recheck's way counts as scored.

    A truncated answer lacks every baseline, for example. It gets the value that is worst for the
    verdict, so that a verdict stands only if no value could turn it. Without a verdict for either
    score there is no worst value, and the answer stays out. An answer that stays out, or is not
    scored, is NaN in both rows.
    """
    # `perfect` ranks each answer as well as a score can, and `-perfect` as badly. The score that
    # the verdict favours gets the bad values, and the other one gets the good values.
    perfect = np.where(cell.wrong, np.inf, -np.inf)
    stand_ins = {"better": (-perfect, perfect), "worse": (perfect, -perfect)}
    first, second = stand_ins.get(recheck.verdict, (np.nan, np.nan))
    pair_values = []
    for name, stand_in in ((recheck.pair.first, first), (recheck.pair.second, second)):
        # A fitted score near chance is measured without the offsets between its cross-validation
        # folds. `aligned` holds those values, and is None for any other score.
        aligned = cell.aligned_column(name, controlled=is_controlled(recheck.pair.metric))
        values = cell.scores[name] if aligned is None else aligned
        pair_values.append(np.where(joined & np.isnan(values), stand_in, values))
    has_both = cell.scored & ~np.isnan(pair_values).any(axis=0)
    return np.where(has_both, pair_values, np.nan)
