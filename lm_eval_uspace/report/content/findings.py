"""What the numbers say, in plain sentences."""

import math
from collections.abc import Iterator

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import DEPENDS, ScoreComparison
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS, AUROC_ALL
from lm_eval_uspace.analysis.numbers.random_bases import percentile
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import fitted_names, how_to_complete, why_unfair
from lm_eval_uspace.analysis.stats.arrays import BALANCED
from lm_eval_uspace.report.content.truncation import truncation
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import (
    confidence_level,
    interval_bounds,
    join_with_and,
    metric_name,
    percent,
    with_interval,
)

_VERBS = {
    "better": "is better than",
    "worse": "is worse than",
    "not distinguishable here": "is not distinguishable here from",
}
_MOST_COMPARISONS = 5


def findings(scope: Scope, analysis: Analysis) -> tuple[list[str], list[str]]:
    """The sentences, and the commands that they point to."""
    best = analysis.best[scope]
    compared = [one for one in (*analysis.comparisons, *analysis.lens) if one.scope is scope]
    compared += filter(None, [best.against_length if best else None, analysis.lead(scope)])
    matters = any(one.result.verdict == DEPENDS for one in compared)
    # The mean across models leaves the commands to each model's own finding.
    remedy = scope is not analysis.layout.overall
    warning, commands = truncation(scope.cells, remedy=remedy, matters=matters)
    return [*warning, *_sentences(scope, analysis)], commands


def _sentences(scope: Scope, analysis: Analysis) -> list[str]:
    total = sum(cell.n_asked for cell in scope.cells)
    accuracy = scope.estimate(ANSWERS, "acc").value
    counted = f"{scope.n_scored:,} of {total:,} answers were scored"
    if any(cell.pending for cell in scope.cells):
        counted = f"The run is unfinished. In a fair beginning of its shuffled order, {counted}"
    if scope.lacks_many:
        return [f"{counted}. {accuracy_range(scope)}", how_to_complete(scope.cells)]
    if math.isnan(accuracy):
        return [f"{counted}. The status table says why.", *_with_truncated(scope)]
    kind = "a mean" if len(scope.cells) > 1 else "an"
    return [
        f"{counted}, with {kind} accuracy of {percent(accuracy)}%.",
        *_forced(scope),
        *length_sentences(scope),
        *_fitted(scope),
        *_with_truncated(scope),
        *comparison_sentences([one for one in analysis.comparisons if one.scope is scope]),
        *lens_sentences(scope, analysis),
    ]


def accuracy_range(scope: Scope) -> str:
    """For a scope that lacks many answers."""
    ends = scope.estimate(ANSWERS, "acc")
    sentence = f"No finding can be stated, since {why_unfair(scope.cells)}."
    if math.isnan(ends.low):  # A stock task judges only once all its answers are there.
        return sentence
    return f"{sentence} The accuracy lies between {percent(ends.low)}% and {percent(ends.high)}%."


def _forced(scope: Scope) -> Iterator[str]:
    if forced := sum(int(c.forced[c.scored].sum()) for c in scope.cells):
        yield (
            f"{forced:,} of the scored answers were forced when their thinking reached "
            'think_budget. They count here. "Without forced answers" has the rest alone.'
        )


def _with_truncated(scope: Scope) -> Iterator[str]:
    if not any(cell.judged.any() for cell in scope.cells):
        return
    found = {name: scope.estimate(name, AUROC_ALL) for name in ("length", *scope.rivals)}
    found = {name: one for name, one in found.items() if one.n == found["length"].n}
    accuracy = percent(scope.estimate(ANSWERS, "acc_all").value)
    sentence = f"With truncated answers, as the task judges them, the accuracy is {accuracy}%."
    if ranked := [name for name, one in found.items() if not math.isnan(one.value)]:
        best = max(ranked, key=lambda name: found[name].value)
        sentence += f" There {title(best)} has the highest AUROC, {with_interval(found[best])}."
    yield sentence


def length_sentences(scope: Scope) -> list[str]:
    """How much of the scores is length."""
    if scope.lacks_many or not all(cell.n_scored for cell in scope.cells):
        why = why_unfair(scope.cells) if scope.lacks_many else "there is no scored answer"
        return [f"That cannot be said, since {why}."]
    return [*_length(scope), *_scores(scope)]


def _length(scope: Scope) -> Iterator[str]:
    raw, controlled = (scope.estimate("length", m) for m in ("auroc", "auroc_lc"))
    alone = f"Length alone has an AUROC of {with_interval(raw)}, where 50 is chance."
    unsaid = f"{alone} How much of the other scores is length cannot be said"
    if math.isnan(raw.value):
        yield f"AUROC is undefined: {scope.apart}."
    elif math.isnan(controlled.value):
        yield f"{unsaid}: {scope.apart}."
    elif scope.is_equally_long:
        yield "All answers are equally long, so length control has nothing to control here."
    elif scope.uncontrolled:
        yield f"{unsaid}: tied lengths collapse the ten bins to one."
    else:
        bar = ", which is the figure to beat" if controlled.value > 0.5 else ""
        yield f"{alone} Under length control it has {with_interval(controlled)}{bar}."


def _scores(scope: Scope) -> Iterator[str]:
    """Only scores that cover every scored item can be ranked against each other."""
    if scope.constant:
        yield f"Constant, and so not ranked: {join_with_and(map(title, scope.constant))}."
    others = scope.rivals
    raw = {name: scope.estimate(name, "auroc") for name in others}
    if below := [name for name in others if raw[name].high < 0.5]:
        yield (
            "Below chance, with higher values on right answers: "
            f"{join_with_and(map(title, below))}."
        )
    full = [name for name in others if raw[name].n == scope.n_scored]
    controlled = {name: scope.estimate(name, "auroc_lc") for name in full}
    if full and scope.uncontrolled:
        best = max(full, key=lambda name: raw[name].value)
        yield f"Without control {title(best)} comes highest, at {with_interval(raw[best])}."
    if not full or scope.uncontrolled or math.isnan(controlled[full[0]].value):
        return
    best = max(full, key=lambda name: controlled[name].value)
    among = " of the scores that cover every item" if len(full) < len(others) else ""
    yield (
        f"Under length control {title(best)} comes highest{among}, at "
        f"{with_interval(controlled[best])}. Without control it has {percent(raw[best].value)}."
    )
    drops = {name: scope.estimate(name, "auroc_drop") for name in full}
    most = max(full, key=lambda name: drops[name].value)
    if drops[most].low > 0:
        after, in_bins = controlled[most].value, drops[most].in_bins
        where = f", on the {in_bins:,} items in usable bins" if in_bins != scope.n_scored else ""
        yield (
            f"Length aside, {title(most)} loses most to the control: from "
            f"{percent(after + drops[most].value)} to {percent(after)}, a drop of "
            f"{with_interval(drops[most])}{where}."
        )


def _fitted(scope: Scope) -> Iterator[str]:
    parts = []
    for name in fitted_names(scope.cells):
        raw, controlled = (scope.estimate(name, m) for m in ("auroc", "auroc_lc"))
        if raw.cells == len(scope.cells) and not math.isnan(raw.value):
            parts.append(f"{title(name)} has {percent(raw.value)} / {percent(controlled.value)}")
    if parts:
        yield (
            f"Fitted on the labels of other items, {join_with_and(parts)} (AUROC, raw / "
            "controlled)."
        )


def comparison_sentences(compared: list[ScoreComparison]) -> Iterator[str]:
    for one in compared[:_MOST_COMPARISONS]:
        if one.result.reason is None and not (
            one.scope.uncontrolled and one.pair.metric.endswith("_lc")
        ):
            yield _verdict(one)
    if len(compared) > _MOST_COMPARISONS:
        yield f"The table of comparisons has all {len(compared)}."


def _verdict(one: ScoreComparison) -> str:
    pair, result = one.pair, one.result
    shared = f", on the {result.n:,} items that have both" if result.missing else ""
    if result.verdict == DEPENDS:
        return (
            f"On {metric_name(pair.metric)}, whether {title(pair.first)} beats "
            f"{title(pair.second)} {DEPENDS}. {both_ways(one)}"
        )
    return (
        f"On {metric_name(pair.metric)}, {title(pair.first)} {_VERBS[result.verdict]} "
        f"{title(pair.second)}: "
        f"{percent(result.difference, signed=True)}, with a "
        f"{confidence_level(result.level)} interval of "
        f"{interval_bounds(result.low, result.high, signed=True)}{shared}."
    )


def both_ways(one: ScoreComparison) -> str:
    """A comparison's gap without the truncated answers, and with them."""
    ways = one.result, one.with_truncated or one.result
    first, second = (with_interval(way, signed=True) for way in ways)
    return f"The gap is {first} without them, and {second} with them counted as wrong."


def lens_sentences(scope: Scope, analysis: Analysis) -> Iterator[str]:
    for one in analysis.lens:
        if one.scope is scope and one.pair.metric == "auroc" and one.result.reason is None:
            yield _verdict(one)
    parts = []
    for metric, random in analysis.among_random.get(scope, {}).items():
        if metric != BALANCED:
            value = scope.estimate("a_cone", metric).value
            parts.append(
                f"its {metric_name(metric)} of {percent(value)} is above "
                f"{100 * percentile(value, random):.3g}% of {len(random)} random bases"
            )
    if parts:
        yield f"For A-cone, {join_with_and(parts)}."
