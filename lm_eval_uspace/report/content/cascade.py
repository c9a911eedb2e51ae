"""The report's section on `--cascade A:B`: accuracy against cost, for each score of model A.

The first model (A) answers every question. The questions with the highest uncertainty scores are
then *handed on* to the second model (B). The *share* is the fraction of questions handed on.
A score's *curve* holds the accuracy and the cost at each share. A cost is a fraction of the cost of
the second model alone.

A curve's *mean accuracy* is its accuracy averaged over all costs. A *costly* score needs extra
model passes, which the reported cost does not include. The *best* score is therefore the non-costly
score with the highest mean accuracy. It is compared with two *nulls*, which are reference
strategies: handing on the questions with the longest answers, and handing on at random.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.cascade import NULL_SCORES, RANDOM, Cascade
from lm_eval_uspace.analysis.numbers.cascade_plan import CascadePlan
from lm_eval_uspace.analysis.stats.cascade import HANDED_ON_SHARES
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    Section,
    TableEntry,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    LINE_STYLES,
    draw_intervals,
    draw_legend,
    small_figure,
)
from lm_eval_uspace.report.content.shown import filter_by_show
from lm_eval_uspace.report.content.topic import (
    MOST_ILLUSTRATED,
    Rows,
    Topic,
    as_paragraph,
    section_from_parts,
    value_and_bounds,
)
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import (
    format_with_interval,
    join_with_and,
    percent,
    percent_with_symbol,
)

_TITLE = "What does a cascade save?"
# The shares that the example sentence and the table show. Each must be in `HANDED_ON_SHARES`
# (0, 0.05, ..., 1), which lists the points of a curve.
_QUOTED_SHARE = 0.3
_TABULATED_SHARES = (0.1, 0.3, 0.5)
_NULL_TITLES = {"length": "length", RANDOM: "random choice"}
# How a `Comparison.verdict` is worded in a sentence such as "the best score beats length".
_VERDICT_PHRASES = {
    "better": "beats",
    "worse": "is worse than",
    "not distinguishable here": "cannot be told apart from",
    "undefined": "cannot be compared with",
}


def _section(analysis: Analysis) -> Section:
    plan = analysis.cascade_plan
    if not plan:  # `--cascade` was not given, so the section is empty.
        return Section(_TITLE)
    parts = []
    for task_index, cascade in enumerate(analysis.cascades):
        # If the user gave `--show`, that option selects and orders the scores.
        scores = filter_by_show(analysis.show, _ranked_scores(cascade))
        is_measured = bool(cascade.curves)
        # Drawing is slow, so only the first `MOST_ILLUSTRATED` tasks get a plot.
        is_drawn = is_measured and task_index < MOST_ILLUSTRATED
        part = Section(
            cascade.task,
            answer=as_paragraph(_sentences(plan, cascade)),
            tables=[_table(cascade, scores)] if is_measured else [],
            plots=[_plot(plan, cascade, scores)] if is_drawn else [],
        )
        parts.append(part)
    # With several tasks, the section opens with a summary. With one task, it opens with that task's
    # paragraph, and `named=False` omits the task's name from the start of the paragraph.
    summary = [_summary(analysis.cascades)] if len(parts) > 1 else None
    section = section_from_parts(_TITLE, [_introduction(plan)], parts, summary, named=False)
    return replace(section, in_terminal=True)  # The terminal's summary prints this section too.


def _introduction(plan: CascadePlan) -> str:
    first_price, second_price = plan.prices
    return (
        f"{plan.first} answers every question. The questions with the highest scores are then "
        f"handed on to {plan.second}. Failed and undecided answers count as wrong, and their "
        f"questions are handed on first. Each token of an answer (or each character, or whatever "
        f"unit its length is measured in) costs {first_price:g} with the first model and "
        f"{second_price:g} with the second. Scores are compared at equal cost, by their "
        "mean accuracy over the whole range of costs. The best is picked on these same results, so "
        "its intervals are widened for the number of scores. This analysis is not in the U-Space "
        "paper."
    )


def _beats_both_nulls(cascade: Cascade) -> bool:
    comparisons = cascade.against_nulls.values()
    return bool(comparisons) and all(comparison.verdict == "better" for comparison in comparisons)


def _summary(cascades: list[Cascade]) -> str:
    """Say on which of several tasks the best score beats both nulls."""
    winning = [cascade.task for cascade in cascades if _beats_both_nulls(cascade)]
    names = f": {join_with_and(winning)}" if winning else ""
    return (
        "At equal cost, the best score is shown to beat both length and random choice on "
        f"{len(winning)} of {len(cascades)} tasks{names}."
    )


def _sentences(plan: CascadePlan, cascade: Cascade) -> Iterator[str]:
    """Say whether the best score beats the nulls, and give an example of accuracy and cost."""
    if not cascade.curves:
        yield f"The cascade cannot be measured: {cascade.reason}."
        return
    # `best` is None if no comparison is possible, for example if all scores are costly.
    if cascade.best:
        yield from _verdict_sentences(cascade, cascade.best)
        yield _example_sentence(plan, cascade, cascade.best)
    else:
        yield f"No score can be said to beat length or random choice: {cascade.reason}."
    # All curves have the same end points: nothing is handed on, or everything is.
    any_curve = cascade.curves[RANDOM]
    first_accuracy = any_curve.accuracies[0].value
    second_accuracy = any_curve.accuracies[-1].value
    yield (
        f"Alone, {plan.first} gets {percent(first_accuracy)}% of the {cascade.n:,} questions right "
        f"at {percent(any_curve.costs[0])}% of the cost of {plan.second}, which gets "
        f"{percent(second_accuracy)}%."
    )
    if second_accuracy <= first_accuracy:
        yield "The second model is no more accurate than the first."


def _verdict_sentences(cascade: Cascade, best: str) -> Iterator[str]:
    """Say whether the best score beats each null, and by how much their mean accuracies differ."""
    clauses = []
    gaps = []
    for null, comparison in cascade.against_nulls.items():
        title = _NULL_TITLES[null]
        if comparison.verdict in _VERDICT_PHRASES:
            clauses.append(f"{_VERDICT_PHRASES[comparison.verdict]} {title}")
        else:  # The only other verdict is the text "depends on the undecided answers".
            clauses.append(f"has a result against {title} that {comparison.verdict}")
        gaps.append(f"{format_with_interval(comparison, signed=True)} against {title}")
    yield f"At equal cost, the best score, {score_title(best)}, {join_with_and(clauses)}."
    yield f"Averaged over all costs, its accuracy differs by {join_with_and(gaps)}."


def _example_sentence(plan: CascadePlan, cascade: Cascade, best: str) -> str:
    """Describe the best score at one share, and the nulls at the same cost."""
    point = HANDED_ON_SHARES.index(_QUOTED_SHARE)
    cost = cascade.curves[best].costs[point]
    accuracy = cascade.curves[best].accuracies[point]
    null_clauses = []
    for null in NULL_SCORES:
        curve = cascade.curves[null]
        # A null hands on other questions, so the same share has a different cost. To compare at
        # equal cost, the null's accuracy is interpolated at the best score's cost.
        null_accuracies = [interval.value for interval in curve.accuracies]
        null_accuracy = np.interp(cost, curve.costs, null_accuracies)
        null_clauses.append(f"{_NULL_TITLES[null]} gives {percent(float(null_accuracy))}")
    return (
        f"Handing on {percent_with_symbol(_QUOTED_SHARE)} of the questions gives an accuracy of "
        f"{format_with_interval(accuracy)} at {percent(cost)}% of the cost of {plan.second} "
        f"alone. For that cost, {join_with_and(null_clauses)}."
    )


def _ranked_scores(cascade: Cascade) -> list[str]:
    """Return the scores other than the nulls, by falling mean accuracy, the costly ones last."""
    curves = cascade.curves
    scores = [name for name in curves if name not in NULL_SCORES]
    return sorted(
        scores, key=lambda name: (name in cascade.costly_scores, -curves[name].mean_accuracy)
    )


def _table(cascade: Cascade, scores: list[str]) -> ReportTable:
    """Tabulate some scores, and the nulls beneath them."""
    header = ["Score", "Mean accuracy"]
    for share in _TABULATED_SHARES:
        header += [f"Accuracy at {percent_with_symbol(share)}", "Cost"]
    rows = []
    for name in (*scores, *NULL_SCORES):
        curve = cascade.curves[name]
        remark = "(its own cost is left out)" if name in cascade.costly_scores else ""
        row = [TableEntry(score_title(name), remark), TableEntry(percent(curve.mean_accuracy))]
        for share in _TABULATED_SHARES:
            point = HANDED_ON_SHARES.index(share)
            row += [
                interval_entry(curve.accuracies[point]),
                TableEntry(percent(curve.costs[point])),
            ]
        rows.append(row)
    caption = (
        "Each pair of Accuracy and Cost columns is for one share of questions handed on. A cost is "
        "a percentage of the cost of the second model alone. The mean accuracy is averaged over "
        "all costs."
    )
    return ReportTable(f"Cascade: {cascade.task}", header, rows, caption)


def _plot(plan: CascadePlan, cascade: Cascade, scores: list[str]) -> Plot:
    """Plot accuracy against cost for the first two of `scores` and for the two nulls."""
    curves = cascade.curves
    length_style, first_style, second_style, random_style = LINE_STYLES
    # There may be fewer than two scores, hence `strict=False`.
    styles = dict(zip(scores[:2], [first_style, second_style], strict=False))
    styles |= {"length": length_style, RANDOM: random_style}

    figure, axes = small_figure()
    lines = []
    for name, style in styles.items():
        percent_costs = (100 * curves[name].costs).tolist()
        lines.append(draw_intervals(axes, percent_costs, curves[name].accuracies, style))
    axes.set(xlabel="Cost (% of the second model alone)", ylabel="Accuracy (%)")
    draw_legend(figure, lines, list(styles))
    caption = (
        f"Accuracy against cost, as {plan.first} hands from none to all of its questions on to "
        f"{plan.second}. The bands are 95% intervals."
    )
    return Plot("cascade", caption, figure)


def _result_rows(analysis: Analysis) -> Rows:
    """Yield a CSV header, and then a row for each point of each curve."""
    yield ["task", "score", "share", "accuracy", "low", "high", "cost"]
    for cascade in analysis.cascades:
        for name, curve in cascade.curves.items():
            points = zip(HANDED_ON_SHARES, curve.accuracies, curve.costs.tolist(), strict=True)
            for share, accuracy, cost in points:
                yield [cascade.task, name, share, *value_and_bounds(accuracy), cost]


CASCADE = Topic(_section, results={"cascade": _result_rows})
