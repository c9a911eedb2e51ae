"""The report's figures, as SVG."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from lm_eval_uspace.report.content.document import Picture
from lm_eval_uspace.report.numbers.budgets import AtBudget
from lm_eval_uspace.report.numbers.estimates import Estimates
from lm_eval_uspace.report.numbers.scopes import Scope
from lm_eval_uspace.report.read.scored import score_names
from lm_eval_uspace.report.words import printable, shortened
from lm_eval_uspace.stats.arrays import Bools, Floats

# Okabe and Ito's colours, which stay distinct under colour blindness.
_BLUE, _ORANGE, _GREEN, _PINK, _GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#7d8791"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "uspace",  # The same input then gives the same file.
    "text.parse_math": False,  # Labels are the user's text.
    "text.usetex": False,
    "font.size": 10,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "legend.frameon": False,
}
_HANDED_OVER = np.linspace(0, 0.9, 91)


@rc_context(_STYLE)
def raw_against_controlled(scope: Scope, estimates: Estimates) -> Picture | None:
    raw = {name: estimates.of(scope.cells, name, "auroc") for name in score_names(scope.cells)}
    names = [name for name, one in raw.items() if not np.isnan(one.value)]
    if not names:
        return None
    figure = Figure((10.4, 1.1 + 0.32 * len(names)), layout="constrained")
    axes = figure.subplots()
    kinds = (("auroc", "raw", _GREY, -0.15), ("auroc_lc", "length-controlled", _BLUE, 0.15))
    for metric, label, colour, shift in kinds:
        found = [estimates.of(scope.cells, name, metric).interval for name in names]
        value, low, high = 100 * np.array([(i.value, i.low, i.high) for i in found]).T
        if not np.isnan(value).all():
            rows = np.arange(len(names)) + shift
            axes.hlines(rows, low, high, colour, linewidth=1.6)
            axes.plot(value, rows, "o", color=colour, markersize=5.5, label=label)
    partial = [raw[name].interval.n < scope.n_scored for name in names]
    labels = [_label(name) + " *" * mark for name, mark in zip(names, partial, strict=True)]
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel="AUROC (%)", ylim=(len(names) - 0.5, -0.5))
    axes.axvline(50, color=_GREY, linestyle=":", linewidth=1)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f4f6f8", zorder=0, linewidth=0)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    caption = "AUROC, raw and length-controlled, with 95% intervals. The dotted line is chance."
    return Picture(_svg(figure), caption + " * On fewer items." * any(partial), wide=True)


@rc_context(_STYLE)
def lengths(scope: Scope) -> Picture | None:
    length = np.concatenate([cell.length[cell.scored] for cell in scope.cells])
    wrong = np.concatenate([cell.wrong[cell.scored] for cell in scope.cells])
    if not len(length) or length.min() == length.max() == 1:
        return None
    figure, axes = _small()
    edges = _histogram_edges(length, axes)
    for own, label, colour in ((length[~wrong], "right", _BLUE), (length[wrong], "wrong", _ORANGE)):
        if len(own):
            shares = 100 * np.histogram(own, edges)[0] / len(own)
            axes.stairs(shares, edges, fill=True, color=colour, alpha=0.15)
            axes.stairs(shares, edges, color=colour, label=f"{label} ({len(own):,})")
    unit = "tokens" if scope.cells[0].facts else scope.cells[0].unit
    axes.set(xlabel=f"Length in {unit}" if unit else "Length", ylabel="Share of those answers (%)")
    axes.legend()
    return Picture(_svg(figure), "The length of right and wrong answers, over all seeds.")


def _histogram_edges(length: Floats, axes: Axes) -> Floats:
    low, high = length.min(), length.max()
    if low >= 10 and high > 30 * low:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 1000 * low else (1, 3)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_locator(NullLocator())
        return np.geomspace(low, high, 25)
    if (length % 1).any():
        return np.histogram_bin_edges(length, 24)
    # Whole widths, or some bars would hold one more length than their neighbours.
    width = np.ceil((high - low + 1) / 30)
    return np.arange(low - 0.5, high + width, width)


@rc_context(_STYLE)
def handing_over(scope: Scope, estimates: Estimates) -> Picture | None:
    if not all(cell.n_scored for cell in scope.cells):
        return None
    risks = {name: estimates.of(scope.cells, name, "aurc") for name in score_names(scope.cells)}
    full = [name for name, risk in risks.items() if risk.interval.n == scope.n_scored]
    ranked = sorted(full, key=lambda name: (name != "length", name != "ulens", risks[name].value))
    figure, axes = _small()
    lines = []
    for name, colour in zip(ranked, (_GREY, _BLUE, _ORANGE, _GREEN, _PINK), strict=False):
        curves = [kept_accuracy(c.wrong[c.scored], c.scores[name][c.scored]) for c in scope.cells]
        lines += axes.plot(100 * _HANDED_OVER, 100 * np.mean(curves, 0), color=colour)
    axes.set(xlabel="Answers handed to a person (%)", ylabel="Accuracy of the rest (%)")
    axes.legend(lines, [_label(name) for name in ranked[: len(lines)]], fontsize=9)
    caption = "Accuracy when the highest-scoring answers are handed to a person."
    shown = " Weaker scores, and any that lack items, are not shown."
    return Picture(_svg(figure), caption + shown * (len(lines) < len(risks)))


@rc_context(_STYLE)
def by_budget(curve: list[AtBudget]) -> Picture:
    last = {name: np.nan_to_num(value) for name, value in curve[-1].aurocs.items()}
    ranked = sorted(last, key=lambda name: (name != "length", name != "ulens", -last[name]))
    figure, axes = _small()
    lines = []
    for name, colour, marker in zip(ranked, (_GREY, _BLUE, _ORANGE, _GREEN), "osD^", strict=False):
        lines += axes.plot(
            [100 * point.aurocs[name] for point in curve], marker=marker, color=colour
        )
    labels = [f"{point.budget:,}" if point.budget else "as run" for point in curve]
    axes.set_xticks(range(len(curve)), labels, fontsize=8)
    axes.set(xlabel="Budget", ylabel="AUROC (%)")
    axes.legend(lines, [_label(name) for name in ranked[: len(lines)]], fontsize=9)
    return Picture(
        _svg(figure), "AUROC of length and the leading scores, on what each budget keeps."
    )


def kept_accuracy(wrong: Bools, score: Floats) -> Floats:
    """Per share handed over. A cut through tied scores gives the mean over their orders."""
    _, rank, sizes = np.unique(score, return_inverse=True, return_counts=True)
    right = np.bincount(rank, weights=~wrong)
    kept = (1 - _HANDED_OVER) * len(wrong)
    return np.interp(kept, np.append(0, sizes.cumsum()), np.append(0, right.cumsum())) / kept


def _small() -> tuple[Figure, Axes]:
    """Fixed margins, since a layout engine draws everything twice."""
    figure = Figure((5.1, 3.3))
    return figure, figure.add_axes((0.135, 0.15, 0.83, 0.82))


def _label(name: str) -> str:
    return shortened(printable(name), 36)


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
