"""The figures of the main section: the scores, length, and what a threshold keeps."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import DISAGREEMENT, fitted_names, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import Chart, Plot
from lm_eval_uspace.report.content.drawing import (
    BLUE,
    COLUMN_INCHES,
    GREY,
    LINES,
    count_axis,
    draw_key,
    drawn_scores,
    label_of,
    small_figure,
)
from lm_eval_uspace.report.glossary import title

_SIGNS = {
    "*": "On fewer answers.",
    "†": "Needs labels to be fitted on.",
    "‡": "Needs further samples.",
}
_HANDED_OVER = np.linspace(0, 0.9, 91)


def raw_against_controlled(scope: Scope) -> Plot | None:
    if not (picture := auroc_chart(scope, scope.scores)):
        return None
    found = _aurocs(scope, scope.scores)
    labels = [label_of(name) + _signs(scope, name) for name in found]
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


def auroc_chart(scope: Scope, names: list[str]) -> Plot | None:
    """Only for the page, which lays it out itself."""
    found = _aurocs(scope, names)
    caption = (
        "AUROC, raw and length-controlled, with 95% intervals. The dotted line is chance. Two "
        "scores can differ here by chance: only a paired test tells."
    )
    for sign, meaning in _SIGNS.items():
        caption += f" {sign} {meaning}" * any(sign in _signs(scope, name) for name in found)
    chart = Chart([(title(name) + _signs(scope, name), *own) for name, own in found.items()])
    return Plot("auroc", caption, None, chart) if found else None


def _aurocs(scope: Scope, names: list[str]) -> dict[str, tuple[Interval, Interval]]:
    """Raw and controlled, for the scores that have one."""
    having = [name for name in names if not math.isnan(scope.estimate(name, "auroc").value)]
    return {n: (scope.estimate(n, "auroc"), scope.estimate(n, "auroc_lc")) for n in having}


def _signs(scope: Scope, name: str) -> str:
    return (
        " *" * (scope.estimate(name, "auroc").n < scope.n_scored)
        + " †" * (name in fitted_names(scope.cells))
        + " ‡" * (name == DISAGREEMENT and scope.cells[0].is_added(name))
    )


def lengths(scope: Scope) -> Plot | None:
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
    return Plot("lengths", "Length of right and wrong answers, over all seeds.", figure)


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


def handing_over(scope: Scope) -> Plot | None:
    if not all(cell.n_scored for cell in scope.cells):
        return None
    risks = {name: scope.estimate(name, "aurc") for name in unfitted_names(scope.cells)}
    shown = drawn_scores({n: -one.value for n, one in risks.items() if one.n == scope.n_scored})
    figure, axes = small_figure()
    lines = []
    for name, (colour, dashes, _) in zip(shown, LINES, strict=False):
        curves = [kept_accuracy(c.wrong[c.scored], c.scores[name][c.scored]) for c in scope.cells]
        lines += axes.plot(100 * _HANDED_OVER, 100 * np.mean(curves, 0), dashes, color=colour)
    axes.set(xlabel="Answers handed to a person (%)", ylabel="Accuracy of the rest (%)")
    names = draw_key(figure, lines, shown)
    caption = f"Accuracy when the most doubtful answers go to a person, by {names}."
    return Plot("handing-over", caption, figure)


def kept_accuracy(wrong: Bools, score: Floats) -> Floats:
    """Per share handed over. A cut through tied scores gives the mean over their orders."""
    _, rank, sizes = np.unique(score, return_inverse=True, return_counts=True)
    right = np.bincount(rank, weights=~wrong)
    kept = (1 - _HANDED_OVER) * len(wrong)
    return np.interp(kept, np.append(0, sizes.cumsum()), np.append(0, right.cumsum())) / kept
