"""The report's section on what a smaller token budget would have kept and found.

`budget_curve` computes a list of `BudgetResult`s for a scope, by increasing budget. The last one
is the run as it was, and has the budget None. This module words, tabulates and plots that list.
"""

import math
from collections.abc import Iterator

import numpy as np

from lm_eval_uspace.analysis.numbers.budgets import FEWEST_OF_EACH, BudgetResult, budget_curve
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.report.content.document import Plot, ReportTable
from lm_eval_uspace.report.content.drawing import LINES, draw_legend, drawn_scores, small_figure
from lm_eval_uspace.report.content.topic import Rows, TaskResults, per_task_topic
from lm_eval_uspace.report.glossary import list_titles, score_title
from lm_eval_uspace.utils.formatting import join_with_and, percent


def _sentences(_scope: Scope, curve: list[BudgetResult]) -> Iterator[str]:
    """Describe the budget that leaves out nearest to half of the answers."""
    as_run = curve[-1]
    candidates = _with_auroc(curve[:-1])
    if not candidates:
        yield "Smaller budgets keep too few right or wrong answers to say."
        return
    point = min(candidates, key=lambda candidate: abs(candidate.kept - as_run.kept / 2))
    changes = [
        f"that of {score_title(name)} from {percent(as_run.aurocs[name])} to {percent(auroc)}"
        for name, auroc in point.aurocs.items()
        if name in ("length", "ulens") and not math.isnan(auroc)
    ]
    yield (
        f"A budget of {point.budget:,} would keep {percent(point.kept)}% of the answers. "
        f"Accuracy would go from {percent(as_run.accuracy)} to "
        f"{percent(point.accuracy)}, and as for AUROC, {join_with_and(changes)}."
    )


def _with_auroc(curve: list[BudgetResult]) -> list[BudgetResult]:
    """Return the points that keep enough right and wrong answers to have an AUROC."""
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
    aurocs_by_title = {}
    for name in curve[0].aurocs:
        aurocs_by_title[score_title(name)] = [percent(point.aurocs[name]) for point in curve]
    for title, aurocs in aurocs_by_title.items():
        rows.append([f"AUROC of {title}", *aurocs])
    caption = (
        "No intervals are given. An AUROC is left out where a budget keeps under "
        f"{FEWEST_OF_EACH} right or wrong answers."
    )
    yield ReportTable(f"By budget: {scope.name}", header, rows, caption)


def _plots(_scope: Scope, curve: list[BudgetResult]) -> Iterator[Plot]:
    """Yield a plot of the leading scores' AUROC against the budget, if it has two points."""
    points = _with_auroc(curve)
    if len(points) < 2:
        return
    last_aurocs = {name: np.nan_to_num(auroc) for name, auroc in points[-1].aurocs.items()}
    names = drawn_scores(last_aurocs)
    figure, axes = small_figure()
    lines = []
    for name, style in zip(names, LINES, strict=False):
        values = [100 * point.aurocs[name] for point in points]
        lines += axes.plot(
            values, style.dashes, marker=style.marker, markersize=3.5, color=style.colour
        )
    axes.set_xticks(range(len(points)), [_tick_label(point.budget) for point in points])
    axes.set(xlabel="Budget", ylabel="AUROC (%)")
    draw_legend(figure, lines, names)
    caption = f"AUROC on what each budget keeps, of {list_titles(names)}."
    yield Plot("budgets", caption, figure)


def _tick_label(budget: int | None) -> str:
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
        "The paper's protocol leaves out each answer that hits the token budget. These are the "
        "figures that a smaller budget would have given. For a table of scores, a budget is in the "
        "unit of its length column."
    ],
    measure=budget_curve,
    sentences=_sentences,
    tables=_tables,
    results={"budgets": TaskResults("budget,n,kept,accuracy,score,auroc", _csv_rows)},
    plots=_plots,
)
