"""The report's section on how the results would change under a smaller token budget.

A smaller budget is simulated by keeping only the answers that fit within it. `budget_curve` returns
a *curve* for a scope: a list of `BudgetResult` points, by increasing budget. The simulated budgets,
of which there is at least one, are powers of two. The last point is the result *as run*, with no
simulated limit, and its budget is None. This module turns a curve into sentences, a table and a
plot.

The *finding* is whether the *leading score* has a higher AUROC than answer length. The leading
score is U-Lens if that has an AUROC as run. Otherwise it is the score with the best
length-controlled AUROC among those that have an AUROC as run.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.numbers.budgets import FEWEST_OF_EACH, BudgetResult, budget_curve
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import FEWEST_FOR_VERDICT
from lm_eval_uspace.report.content.document import Plot, ReportTable
from lm_eval_uspace.report.content.drawing import LINE_STYLES, draw_legend, small_figure
from lm_eval_uspace.report.content.many_models import ranked_scores
from lm_eval_uspace.report.content.shown import filter_by_show, scores_to_plot
from lm_eval_uspace.report.content.tallies import outcome_sentences
from lm_eval_uspace.report.content.topic import PerTaskCsv, Rows, per_task_topic
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.utils.formatting import percent

_HOLDS = "The finding holds under smaller budgets"
_CHANGES = "The finding changes with the budget"


class _Gaps(NamedTuple):
    """One score's gaps. A gap is the score's AUROC minus the AUROC of answer length."""

    score: str
    as_run: float
    by_budget: dict[int, float]

    @property
    def reversed_at(self) -> list[int]:
        """The budgets whose gap has the opposite sign to `as_run`."""
        return [budget for budget, gap in self.by_budget.items() if gap * self.as_run < 0]


def _gaps_to_length(scope: Scope, curve: list[BudgetResult]) -> _Gaps | None:
    """Return the leading score's AUROC minus length's, as run and under each smaller budget.

    A budget is skipped if it keeps too few right or wrong answers. The result is None if no score
    has an AUROC, or if every budget is skipped.
    """
    as_run = curve[-1]
    # `ranked_scores` lists U-Lens first, and then the other scores from best to worst.
    names = [name for name in ranked_scores([scope]) if not math.isnan(as_run.aurocs[name])]
    if not names:
        return None
    leader = names[0]
    by_budget = {}
    for point in _with_auroc(curve):
        n_right = round(point.n * point.accuracy)
        n_wrong = round(point.n * (1 - point.accuracy))
        # `_with_auroc` asks for enough answers to compute an AUROC. Comparing two needs more.
        if point.budget is not None and min(n_right, n_wrong) >= FEWEST_FOR_VERDICT:
            by_budget[point.budget] = point.aurocs[leader] - point.aurocs["length"]
    if not by_budget:
        return None
    return _Gaps(leader, as_run.aurocs[leader] - as_run.aurocs["length"], by_budget)


def _finding_sentence(gaps: _Gaps) -> str:
    """Say whether a smaller budget changes the finding, and quote the gaps that show it."""
    title = score_title(gaps.score)
    as_run = f"{title}'s AUROC minus Length's is {percent(gaps.as_run, signed=True)} as run"
    if gaps.reversed_at:
        # Quote the budget at which the reversed gap is widest.
        budget = max(gaps.reversed_at, key=lambda budget: abs(gaps.by_budget[budget]))
        gap = percent(gaps.by_budget[budget], signed=True)
        return f"{_CHANGES}: {as_run}, but {gap} under a budget of {budget:,}."
    smallest = min(gaps.by_budget)
    gap = percent(gaps.by_budget[smallest], signed=True)
    return f"{_HOLDS}: {as_run}, and {gap} under a budget of {smallest:,}."


def _sentences(scope: Scope, curve: list[BudgetResult]) -> Iterator[str]:
    """State the finding, and describe the budget that keeps about half of the scored answers."""
    as_run = curve[-1]
    simulated = curve[:-1]
    candidates = _with_auroc(simulated)
    if not candidates:
        largest = simulated[-1]
        # Under the title "What if the budget were smaller?", this reads: "That cannot be said: even
        # under a budget of 512, seed 2 keeps 3 wrong answers, and an AUROC needs 5."
        yield (
            f"That cannot be said: even under a budget of {largest.budget:,}, "
            f"{largest.why_too_few_answers}, "
            f"and an AUROC needs {FEWEST_OF_EACH}."
        )
        return
    gaps = _gaps_to_length(scope, curve)
    if gaps:
        yield _finding_sentence(gaps)
    # `kept` is the scored answers within the budget, as a share of all answers. If some answers
    # failed, it is below 1 even as run, so half of the scored answers is not simply 0.5.
    half_share = as_run.kept / 2
    point = min(candidates, key=lambda candidate: abs(candidate.kept - half_share))
    yield (
        f"A budget of {point.budget:,} would keep {percent(point.kept)}% of the answers. The "
        f"accuracy would go from {percent(as_run.accuracy)}% to {percent(point.accuracy)}%, and "
        f"Length's AUROC from {percent(as_run.aurocs['length'])} to "
        f"{percent(point.aurocs['length'])}."
    )


def _summary(curves: Mapping[Scope, list[BudgetResult]]) -> Iterator[str]:
    """Say in how many models a smaller budget changes the finding."""
    outcomes = {}
    for scope, curve in curves.items():
        gaps = _gaps_to_length(scope, curve)
        if gaps:
            outcomes[scope] = _CHANGES if gaps.reversed_at else _HOLDS
        else:
            outcomes[scope] = "No score can be compared with Length under a smaller budget"
    return outcome_sentences(outcomes)


def _with_auroc(curve: list[BudgetResult]) -> list[BudgetResult]:
    """Return the points that keep enough right and wrong answers to have an AUROC.

    That is `FEWEST_OF_EACH` of each in every seed. With fewer, even length's AUROC is NaN.
    """
    return [point for point in curve if not math.isnan(point.aurocs["length"])]


def _tables(scope: Scope, curve: list[BudgetResult]) -> Iterator[ReportTable]:
    """Yield a table with a column for each budget."""
    header = ["Budget"]
    for point in curve:
        header.append(f"{point.budget:,}" if point.budget else "As run")
    rows = [
        ["Answers kept"] + [f"{point.n:,}" for point in curve],
        ["Share of all answers"] + [percent(point.kept) for point in curve],
        ["Accuracy"] + [percent(point.accuracy) for point in curve],
    ]
    incomplete_scores = []
    # Every point has the same score names. If `--show` was given, only its scores get a row.
    for name in filter_by_show(scope.show, curve[0].aurocs):
        aurocs = [point.aurocs[name] for point in curve]
        # At a point with enough answers, a NaN means that some kept answer lacks this score.
        if any(math.isnan(point.aurocs[name]) for point in _with_auroc(curve)):
            incomplete_scores.append(name)
        if not np.isnan(aurocs).all():
            rows.append([f"AUROC of {score_title(name)}", *map(percent, aurocs)])
    reasons = _why_undefined(curve, incomplete_scores)
    caption = " ".join(["In percent, without intervals.", *reasons])
    yield ReportTable(f"By budget: {scope.name}", header, rows, caption)


def _why_undefined(curve: list[BudgetResult], incomplete_scores: list[str]) -> Iterator[str]:
    """Yield sentences that explain the table's "n/a" entries.

    `incomplete_scores` are the scores whose AUROC is missing at some budget, because a kept answer
    has no value for the score.
    """
    shortages = []
    for point in curve:
        if point.why_too_few_answers:
            where = f"under {point.budget:,}" if point.budget else "as run"
            shortages.append(f"{where}, {point.why_too_few_answers}")
    if shortages:
        yield (
            f"An AUROC is measured in each seed, and needs {FEWEST_OF_EACH} right and "
            f"{FEWEST_OF_EACH} wrong answers there. It is n/a where there are fewer: "
            f"{'; '.join(shortages)}."
        )
    if incomplete_scores:
        titles = join_titles(incomplete_scores)
        yield f"The AUROC of {titles} is n/a at any budget where a kept answer lacks the score."


def _plots(scope: Scope, curve: list[BudgetResult]) -> Iterator[Plot]:
    """Yield a plot of a few scores' AUROC against the budget, if there are two points or more."""
    points = _with_auroc(curve)
    if len(points) < 2:
        return
    # `scores_to_plot` sorts the scores by AUROC. A NaN cannot be sorted, so it counts as 0.
    last_aurocs = {name: np.nan_to_num(auroc) for name, auroc in points[-1].aurocs.items()}
    names = scores_to_plot(scope, last_aurocs)
    if not names:
        return
    figure, axes = small_figure()
    lines = []
    for name, style in zip(names, LINE_STYLES, strict=False):  # Some styles may stay unused.
        values = [100 * point.aurocs[name] for point in points]
        lines += axes.plot(
            values, style.dashes, marker=style.marker, markersize=3.5, color=style.colour
        )
    axes.set_xticks(range(len(points)), [_tick_label(point.budget) for point in points])
    axes.set(xlabel="Budget", ylabel="AUROC (%)")
    draw_legend(figure, lines, names)
    caption = f"AUROC of {join_titles(names)} on the answers that fit in each budget."
    yield Plot("budgets", caption, figure)


def _tick_label(budget: int | None) -> str:
    """Return a short label for a budget, such as "4k" for 4096, or "all" for the point as run."""
    if not budget:
        return "all"
    if budget >= 1024:
        return f"{budget // 1024}k"
    return str(budget)


def _csv_rows(curve: list[BudgetResult]) -> Rows:
    for point in curve:
        for name, auroc in point.aurocs.items():
            yield [point.budget, point.n, point.kept, point.accuracy, name, auroc]


BUDGET_CURVE = per_task_topic(
    question="What if the budget were smaller?",
    text=[
        "The budget is the most tokens that a model may generate, and the paper's protocol leaves "
        "out each answer that hits it. These are the results that a smaller budget would have "
        "given. For a table of scores, a budget is in the unit of its length column.",
        "The finding here is which has the higher AUROC: Length, or the leading score. These gaps "
        "have no interval, so a small one may be chance.",
    ],
    measure=budget_curve,
    sentences=_sentences,
    summary=_summary,
    tables=_tables,
    results={"budgets": PerTaskCsv("budget,n,kept,accuracy,score,auroc", _csv_rows)},
    plots=_plots,
)
