"""The budget curve: what a smaller budget would have kept and found."""

import math
from collections.abc import Iterator

import numpy as np

from lm_eval_uspace.analysis.numbers.budgets import FEWEST_OF_EACH, BudgetResult, budget_curve
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.report.content.document import Plot, ReportTable
from lm_eval_uspace.report.content.drawing import LINES, draw_key, drawn_scores, small_figure
from lm_eval_uspace.report.content.topic import Rows, Topic
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import join_with_and, percent


def _answer(_scope: Scope, curve: list[BudgetResult]) -> Iterator[str]:
    *smaller, whole = curve
    usable = [point for point in smaller if not math.isnan(point.aurocs["length"])]
    if not usable:
        yield "Smaller budgets keep too few right or wrong answers to say."
        return
    # The one that leaves out nearest to half.
    point = min(usable, key=lambda one: abs(one.kept - whole.kept / 2))
    moves = [
        f"that of {title(name)} from {percent(whole.aurocs[name])} to {percent(value)}"
        for name, value in point.aurocs.items()
        if name in ("length", "ulens") and not math.isnan(value)
    ]
    yield (
        f"A budget of {point.budget:,} would keep {percent(point.kept)}% of the answers. "
        f"Accuracy would go from {percent(whole.accuracy)} to "
        f"{percent(point.accuracy)}, and as for AUROC, {join_with_and(moves)}."
    )


def _grids(scope: Scope, curve: list[BudgetResult]) -> Iterator[ReportTable]:
    rows = {
        "Answers kept": [f"{point.n:,}" for point in curve],
        "Share of all answers": [percent(point.kept) for point in curve],
        "Accuracy": [percent(point.accuracy) for point in curve],
    }
    for name in curve[0].aurocs:
        rows[f"AUROC of {title(name)}"] = [percent(point.aurocs[name]) for point in curve]
    header = ["Budget", *(f"{point.budget:,}" if point.budget else "As run" for point in curve)]
    entries = [[name, *texts] for name, texts in rows.items()]
    caption = (
        "No intervals are given. An AUROC is left out where a budget keeps under "
        f"{FEWEST_OF_EACH} right or wrong answers."
    )
    yield ReportTable(f"By budget: {scope.name}", header, entries, caption)


def _pictures(_scope: Scope, curve: list[BudgetResult]) -> Iterator[Plot]:
    if len(curve := [point for point in curve if not math.isnan(point.aurocs["length"])]) < 2:
        return
    shown = drawn_scores({name: np.nan_to_num(value) for name, value in curve[-1].aurocs.items()})
    figure, axes = small_figure()
    lines = []
    for name, (colour, dashes, marker) in zip(shown, LINES, strict=False):
        values = [100 * point.aurocs[name] for point in curve]
        lines += axes.plot(values, dashes, marker=marker, markersize=3.5, color=colour)
    budgets = [point.budget or 0 for point in curve]
    labels = [f"{n // 1024}k" if n >= 1024 else str(n or "all") for n in budgets]
    axes.set_xticks(range(len(curve)), labels)
    axes.set(xlabel="Budget", ylabel="AUROC (%)")
    caption = f"AUROC on what each budget keeps, of {draw_key(figure, lines, shown)}."
    yield Plot("budgets", caption, figure)


def _rows(curve: list[BudgetResult]) -> Rows:
    for point in curve:
        head = point.budget, point.n, point.kept, point.accuracy
        yield from ([*head, name, value] for name, value in point.aurocs.items())


BUDGET_CURVE = Topic(
    "What if the budget were smaller?",
    [
        "The paper's protocol leaves out each answer that hits the token budget. These are the "
        "figures that a smaller budget would have given. For a table of scores, a budget is in the "
        "unit of its length column."
    ],
    budget_curve,
    _answer,
    _grids,
    {"budgets.csv": ("budget,n,kept,accuracy,score,auroc", _rows)},
    _pictures,
)
