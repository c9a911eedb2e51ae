"""The figures of the scores, of length, and of what a budget or a threshold keeps."""

import math
from dataclasses import replace

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm_eval_uspace.analysis.numbers.budgets import AtBudget
from lm_eval_uspace.analysis.numbers.estimates import Estimates
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import DISAGREEMENT, fitted_names, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.analysis.stats.risk import Reliability
from lm_eval_uspace.report.content.document import Chart, Mark, Picture
from lm_eval_uspace.report.content.drawing import (
    BLUE,
    COLUMN_INCHES,
    GREY,
    LINES,
    STYLE,
    count_axis,
    draw_key,
    label_of,
    small_figure,
)
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.words import percent

_SIGNS = {
    "*": "On fewer answers.",
    "†": "Needs labels to be fitted on.",
    "‡": "Needs further samples.",
}
_HANDED_OVER = np.linspace(0, 0.9, 91)


@rc_context(STYLE)
def raw_against_controlled(scope: Scope, estimates: Estimates) -> Picture | None:
    if not (picture := auroc_chart(scope, estimates, scope.scores)):
        return None
    found, signs = _aurocs(scope, estimates, scope.scores)
    labels = [label_of(name) + signs[name] for name in found]
    height = 0.75 + 0.2 * len(found)
    figure = Figure((COLUMN_INCHES, height))
    left = min(0.62, 0.05 + 0.021 * max(map(len, labels)))
    axes = figure.add_axes((left, 0.45 / height, 0.96 - left, 1 - 0.75 / height))
    kinds = (("raw", GREY, "o", "none", -0.18), ("length-controlled", BLUE, "s", BLUE, 0.18))
    for column, (label, colour, marker, fill, shift) in enumerate(kinds):
        own = [pair[column] for pair in found.values()]
        value, low, high = 100 * np.array([(one.value, one.low, one.high) for one in own]).T
        if not np.isnan(value).all():
            rows = np.arange(len(found)) + shift
            axes.hlines(rows, low, high, colour, linewidth=1)
            axes.plot(value, rows, marker, color=colour, mfc=fill, markersize=3.5, label=label)
    axes.set_yticks(range(len(found)), labels)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set(xlabel="AUROC (%)", ylim=(len(found) - 0.5, -0.5))
    axes.axvline(50, color=GREY, linestyle=":", linewidth=1)
    figure.legend(loc="upper center", ncols=2)
    return replace(picture, figure=figure)


def auroc_chart(scope: Scope, estimates: Estimates, names: list[str]) -> Picture | None:
    """Only for the page, which lays it out itself."""
    found, signs = _aurocs(scope, estimates, names)
    caption = (
        "AUROC, raw and length-controlled, with 95% intervals. The dotted line is chance. Two "
        "scores can differ here by chance: only a paired test tells."
    )
    for sign, meaning in _SIGNS.items():
        caption += f" {sign} {meaning}" * (sign in "".join(signs.values()))
    return Picture("auroc", caption, None, _chart(found, signs)) if found else None


def _aurocs(
    scope: Scope, estimates: Estimates, names: list[str]
) -> tuple[dict[str, list[Interval]], dict[str, str]]:
    """Raw and controlled, for the scores that have one; and the `_SIGNS` after each name."""
    found = {
        name: [estimates.of(scope.cells, name, metric).interval for metric in ("auroc", "auroc_lc")]
        for name in names
    }
    found = {name: own for name, own in found.items() if not math.isnan(own[0].value)}
    fitted = fitted_names(scope.cells)
    signs = {
        name: " *" * (own[0].n < scope.n_scored)
        + " †" * (name in fitted)
        + " ‡" * (name == DISAGREEMENT and scope.cells[0].is_added(name))
        for name, own in found.items()
    }
    return found, signs


def _chart(found: dict[str, list[Interval]], signs: dict[str, str]) -> Chart:
    every = [x for own in found.values() for one in own for x in (one.value, one.low, one.high)]
    start = 10 * math.floor(10 * np.nanmin([*every, 0.49]))
    end = 10 * math.ceil(10 * np.nanmax([*every, 0.51]))

    def place(value: float) -> float:
        return round(100 * (100 * value - start) / (end - start), 2)

    def mark(one: Interval) -> Mark:
        return Mark(place(one.value), place(one.low), place(one.high), percent(one.value))

    rows = [
        (title(name) + signs[name], mark(raw), None if math.isnan(own.value) else mark(own))
        for name, (raw, own) in found.items()
    ]
    step = 20 if end - start > 50 else 10
    ticks = [tick for tick in range(start, end + 1, 10) if (tick - 50) % step == 0]
    return Chart(rows, [(tick, place(tick / 100)) for tick in ticks])


@rc_context(STYLE)
def lengths(scope: Scope) -> Picture | None:
    length = np.concatenate([cell.length[cell.scored] for cell in scope.cells])
    wrong = np.concatenate([cell.wrong[cell.scored] for cell in scope.cells])
    if not len(length) or length.min() == length.max() == 1:
        return None
    figure, axes = small_figure()
    edges = _histogram_edges(length, axes)
    for own, label, line in ((length[~wrong], "right", 1), (length[wrong], "wrong", 2)):
        if len(own):
            shares, (colour, dashes, _) = 100 * np.histogram(own, edges)[0] / len(own), LINES[line]
            axes.stairs(shares, edges, fill=True, color=colour, alpha=0.15)
            axes.stairs(
                shares, edges, color=colour, linestyle=dashes, label=f"{label} ({len(own):,})"
            )
    unit = scope.cells[0].unit
    axes.set(xlabel=f"Length in {unit}" if unit else "Length", ylabel="Share of them (%)")
    figure.legend(loc="upper center", ncols=2)
    return Picture("lengths", "Length of right and wrong answers, over all seeds.", figure)


def _histogram_edges(length: Floats, axes: Axes) -> Floats:
    low, high = length.min(), length.max()
    is_wide = low >= 10 and high > 30 * low
    count_axis(axes, low, high, logarithmic=is_wide)
    if is_wide:
        return np.geomspace(low, high, 25)
    if (length % 1).any():
        return np.histogram_bin_edges(length, 24)
    # Whole widths, or some bars would hold one more length than their neighbours.
    width = np.ceil((high - low + 1) / 30)
    return np.arange(low - 0.5, high + width, width)


@rc_context(STYLE)
def handing_over(scope: Scope, estimates: Estimates) -> Picture | None:
    if not all(cell.n_scored for cell in scope.cells):
        return None
    risks = {name: estimates.of(scope.cells, name, "aurc") for name in unfitted_names(scope.cells)}
    shown = _leading(
        {n: -one.value for n, one in risks.items() if one.interval.n == scope.n_scored}
    )
    figure, axes = small_figure()
    lines = []
    for name, (colour, dashes, _) in zip(shown, LINES, strict=False):
        curves = [kept_accuracy(c.wrong[c.scored], c.scores[name][c.scored]) for c in scope.cells]
        lines += axes.plot(100 * _HANDED_OVER, 100 * np.mean(curves, 0), dashes, color=colour)
    axes.set(xlabel="Answers handed to a person (%)", ylabel="Accuracy of the rest (%)")
    names = draw_key(figure, lines, shown)
    caption = f"Accuracy when the most doubtful answers go to a person, by {names}."
    return Picture("handing-over", caption, figure)


@rc_context(STYLE)
def by_budget(curve: list[AtBudget]) -> Picture | None:
    if len(curve := [point for point in curve if not math.isnan(point.aurocs["length"])]) < 2:
        return None
    shown = _leading({name: np.nan_to_num(value) for name, value in curve[-1].aurocs.items()})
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
    return Picture("budgets", caption, figure)


@rc_context(STYLE)
def reliability(found: Reliability) -> Picture:
    figure, axes = small_figure()
    axes.plot([0, 100], [0, 100], ":", color=GREY, label="perfect")
    stated, observed = 100 * found.stated, 100 * found.observed
    axes.plot(stated, observed, color=BLUE, label="Combined")
    axes.scatter(stated, observed, 6 + 60 * found.n / found.n.max(), BLUE)
    axes.set(xlabel="Stated chance of being wrong (%)", ylabel="Wrong (%)")
    figure.legend(loc="upper center", ncols=2)
    caption = "How true the chances of Combined are. A larger dot stands for more answers."
    return Picture("reliability", caption, figure)


def kept_accuracy(wrong: Bools, score: Floats) -> Floats:
    """Per share handed over. A cut through tied scores gives the mean over their orders."""
    _, rank, sizes = np.unique(score, return_inverse=True, return_counts=True)
    right = np.bincount(rank, weights=~wrong)
    kept = (1 - _HANDED_OVER) * len(wrong)
    return np.interp(kept, np.append(0, sizes.cumsum()), np.append(0, right.cumsum())) / kept


def _leading(merits: dict[str, float]) -> list[str]:
    ranked = sorted(merits, key=lambda name: (name != "length", name != "ulens", -merits[name]))
    return ranked[: len(LINES)]
