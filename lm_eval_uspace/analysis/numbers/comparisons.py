"""Paired comparisons of scores over tasks and seeds, on the items that have both."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import BootstrapSeries, Estimates, combine
from lm_eval_uspace.analysis.numbers.pools import Resampler, for_each
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import ScoredCell, why_unfair
from lm_eval_uspace.analysis.stats.arrays import METRICS, Floats
from lm_eval_uspace.analysis.stats.intervals import (
    Comparison,
    bonferroni_level,
    enough_resamples,
    why_undefined,
    with_verdict,
)
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.grouping import group_by

DEPENDS = "depends on the truncated answers"


@dataclass(frozen=True)
class ScorePair:
    first: str
    second: str
    metric: str


@dataclass(frozen=True)
class ComparisonFamily:
    """Comparisons that share one Bonferroni correction."""

    name: str
    pairs: Sequence[ScorePair]
    about: str
    chosen_from: int = 0
    """For a pair that was picked by its result, among how many."""


@dataclass(frozen=True, eq=False)
class ScoreComparison:
    """One pair of scores in one scope."""

    family: ComparisonFamily
    scope: Scope
    pair: ScorePair
    result: Comparison
    """On the scored answers. Its verdict is `DEPENDS` unless the other way gives the same."""
    with_truncated: Comparison | None = None
    """With the truncated answers counted as wrong, if there are any."""


# They follow a public replication on Qwen3.5-4B. The authors' code has no test or interval.
_DEFAULT = (
    ScorePair("ulens", "length", "auroc"),
    ScorePair("ulens", "msp", "auroc"),
    ScorePair("ulens", "mean_nll", "auroc_lc"),
)
_LENS = (
    ScorePair("ulens", "think_entropy", "auroc"),
    ScorePair("ulens", "think_entropy", "auroc_lc"),
)


def main_family(asked: Sequence[str], scores: list[str], fitted: list[str]) -> ComparisonFamily:
    if asked:
        pairs = list(dict.fromkeys(_parse(text, scores) for text in asked))
        return ComparisonFamily(
            "chosen", pairs, "These are the comparisons that --compare asks for."
        )
    if all(pair.first in scores and pair.second in scores for pair in _DEFAULT):
        return ComparisonFamily(
            "default", _DEFAULT, "These three comparisons are our default, and not the paper's."
        )
    return ComparisonFamily(
        "against_length",
        [ScorePair(name, "length", "auroc") for name in scores if name not in ("length", *fitted)],
        "The three default comparisons need U-Lens, MSP and Mean NLL, so each score is compared "
        "with length instead. --compare chooses others.",
    )


def lens_family(scores: list[str]) -> ComparisonFamily:
    return ComparisonFamily(
        "lens",
        _LENS if {"ulens", "think_entropy"} <= set(scores) else (),
        "U-Lens is A-cone times Thinking entropy, so this difference is what the lens contributes.",
    )


def _parse(text: str, scores: list[str]) -> ScorePair:
    parts = [part.strip() for part in text.split(":")]
    if len(parts) not in (2, 3) or parts[0].lower() == parts[1].lower():
        raise UspaceError(
            f"Cannot read --compare {text}. Write two different scores and optionally a metric, "
            "as in ulens:msp or ulens:msp:auroc_lc."
        )
    first, second, metric = [*parts, "auroc"][:3]
    return ScorePair(
        _known(first, scores, "score"),
        _known(second, scores, "score"),
        _known(metric, METRICS, "metric"),
    )


def _known(name: str, names: Sequence[str], kind: str) -> str:
    for candidate in (name, name.lower()):
        if candidate in names:
            return candidate
    raise UspaceError(f"--compare names the {kind} {name!r}. Choose from {', '.join(names)}.")


def compare_scopes(family: ComparisonFamily, scopes: list[Scope]) -> list[ScoreComparison]:
    """The scopes are of one layout."""
    if not (family.pairs and scopes):
        return []
    count, estimates = family.chosen_from or len(family.pairs), scopes[0].estimates
    level, resamples = bonferroni_level(count), enough_resamples(2 * estimates.resamples, count)
    resamplers = dict.fromkeys(
        estimates.resamplers[cell] for scope in scopes for cell in scope.cells
    )
    gaps = for_each(lambda resampler: _differences(resampler, family.pairs, resamples), resamplers)
    found = []
    for scope in scopes:
        for pair in family.pairs:
            series = {cell: gaps[cell][pair] for cell in scope.cells if pair in gaps[cell]}
            found.append(ScoreComparison(family, scope, pair, _result(scope, pair, series, level)))
    return _both_ways(found, estimates, resamples)


def _result(
    scope: Scope, pair: ScorePair, series: dict[ScoredCell, BootstrapSeries], level: float
) -> Comparison:
    result = with_verdict(combine(series, level), pair.metric, level)
    names = (pair.first, pair.second)
    if scope.lacks_many:
        reason = why_unfair(scope.cells)
    elif series and (lacking := [name for name in names if name not in scope.scores]):
        reason = f"not every model and task has {lacking[0]}"
    elif constant := [name for name in names if name in scope.constant]:
        reason = f"{constant[0]} is constant"
    elif np.isnan(result.difference):
        reason = _why(series, pair)
    else:
        return replace(result, missing=scope.n_scored - result.n)
    return Comparison(
        np.nan, np.nan, np.nan, level, result.n, "undefined", reason, scope.n_scored - result.n
    )


def _both_ways(
    compared: list[ScoreComparison], estimates: Estimates, resamples: int
) -> list[ScoreComparison]:
    """Leaving the truncated answers out can turn a verdict, so each is tried with them as well."""
    doubtful = [
        one
        for one in compared
        if one.result.reason is None and any(cell.truncated.any() for cell in one.scope.cells)
    ]
    cases: dict[ScoredCell, set[tuple[ScorePair, str]]] = defaultdict(set)
    for one in doubtful:
        for cell in one.scope.cells:
            cases[cell].add((one.pair, one.result.verdict))
    gaps = for_each(
        lambda resampler: _with_truncated(resampler, cases[resampler.cell], resamples),
        [estimates.resamplers[cell] for cell in cases],
    )
    for one in doubtful:
        case, level = (one.pair, one.result.verdict), one.result.level
        series = {cell: gaps[cell][case] for cell in one.scope.cells if case in gaps[cell]}
        other = with_verdict(combine(series, level), one.pair.metric, level)
        verdict = other.verdict if other.verdict == one.result.verdict else DEPENDS
        result = replace(one.result, verdict=verdict)
        compared[compared.index(one)] = replace(one, result=result, with_truncated=other)
    return compared


def _with_truncated(
    resampler: Resampler, cases: set[tuple[ScorePair, str]], resamples: int
) -> dict[tuple[ScorePair, str], BootstrapSeries]:
    """For each pair with its verdict so far, the differences once truncated answers count.

    A truncated answer can lack a score, as it does a baseline. It then gets the value that is worst
    for the verdict, so that a verdict stands only if no value could turn it.
    """
    cell, found = resampler.cell, {}
    longest = np.nanmax(cell.length, initial=0)
    length = np.where(cell.truncated & np.isnan(cell.length), longest + 1, cell.length)
    counted = replace(resampler, cell=replace(cell, scores=cell.scores | {"length": length}))
    known: dict[tuple[bytes, str], Floats] = {}
    for pair, verdict in [
        case for case in cases if cell.covers(case[0].first, case[0].second).any()
    ]:
        lean = {"better": 1, "worse": -1}.get(verdict, np.nan) * np.where(
            cell.wrong, np.inf, -np.inf
        )
        columns = []
        for name, worst in ((pair.first, -lean), (pair.second, lean)):
            values = counted.cell.scores[name]
            columns.append(np.where(cell.truncated & np.isnan(values), worst, values))
        items = (cell.scored | cell.truncated) & ~np.isnan(columns).any(axis=0)
        rows = []
        for column in (np.where(items, column, np.nan) for column in columns):
            if (key := (column.tobytes(), pair.metric)) not in known:
                known[key] = counted.series([column], [pair.metric], resamples)[0, 0]
            rows.append(known[key])
        found[pair, verdict] = BootstrapSeries(rows[0] - rows[1], int(items.sum()))
    return found


def _differences(
    resampler: Resampler, pairs: Sequence[ScorePair], resamples: int
) -> dict[ScorePair, BootstrapSeries]:
    """First minus second, for the pairs that share an item in this cell."""
    cell, found = resampler.cell, {}
    shared = {pair: cell.covers(pair.first, pair.second) for pair in pairs}
    usable = [pair for pair in pairs if shared[pair].any()]
    # Pairs on the same items and metric are resampled together, and a score in several only once.
    for alike in group_by(usable, lambda pair: (pair.metric, shared[pair].tobytes())).values():
        items = shared[alike[0]]
        names = list(dict.fromkeys(name for pair in alike for name in (pair.first, pair.second)))
        columns = [np.where(items, cell.scores[name], np.nan) for name in names]
        rows = resampler.series(columns, [alike[0].metric], resamples)[:, 0]
        series: dict[str, Floats] = dict(zip(names, rows, strict=True))
        for pair in alike:
            found[pair] = BootstrapSeries(
                series[pair.first] - series[pair.second], int(items.sum())
            )
    return found


def _why(series: dict[ScoredCell, BootstrapSeries], pair: ScorePair) -> str:
    for cell, one in series.items():
        if np.isnan(one.values[0]):
            return why_undefined(cell.wrong[cell.covers(pair.first, pair.second)], pair.metric)
    return "no scored item has both scores"


def lens_against_length(
    scopes: list[Scope], planned: Sequence[ScoreComparison] = ()
) -> dict[Scope, ScoreComparison]:
    """The product's own question, for each scope that has U-Lens.

    A gap gets only one interval: the planned one, or else one at the default family's level.
    """
    pair, having = _DEFAULT[0], [scope for scope in scopes if "ulens" in scope.scores]
    known = {one.scope: one for one in planned if one.pair == pair}
    others = [scope for scope in having if scope not in known]
    family = ComparisonFamily("default", [pair], "", len(_DEFAULT))
    known |= {one.scope: one for one in compare_scopes(family, others)}
    return {scope: known[scope] for scope in having}
