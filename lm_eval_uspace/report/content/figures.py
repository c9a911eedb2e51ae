"""The report's figures, at the width of a paper's column. A colour always has a shape with it."""

import io
import math
import warnings
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from lm_eval_uspace.analysis.numbers.budgets import AtBudget
from lm_eval_uspace.analysis.numbers.estimates import Estimates
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import fitted_names, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.analysis.stats.risk import Reliability
from lm_eval_uspace.report.content.document import Chart, Mark, Picture
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.words import listed, percent, printable, shortened

COLUMN_INCHES = 3.3
# Okabe and Ito's colours, which stay distinct under colour blindness.
_INK, _BLUE, _ORANGE, _GREEN, _GREY = "#1c242c", "#0072b2", "#d55e00", "#009e73", "#6b7580"
_ON_DARK = {
    _INK: "#e4e8ec",
    _BLUE: "#56b4e9",
    _ORANGE: "#f0a04b",
    _GREEN: "#3ccba2",
    _GREY: "#9aa5b1",
}
_LINES = [(_GREY, ":", "o"), (_BLUE, "-", "s"), (_ORANGE, "--", "D"), (_GREEN, "-.", "^")]
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "uspace",  # The same input then gives the same file.
    "pdf.fonttype": 42,  # Many venues refuse matplotlib's usual Type 3 fonts.
    "text.parse_math": False,  # Labels are the user's text.
    "text.usetex": False,
    "font.size": 8.5,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_HANDED_OVER = np.linspace(0, 0.9, 91)


@rc_context(_STYLE)
def raw_against_controlled(scope: Scope, estimates: Estimates) -> Picture | None:
    found = {
        name: [estimates.of(scope.cells, name, metric).interval for metric in ("auroc", "auroc_lc")]
        for name in scope.scores
    }
    if not (found := {name: own for name, own in found.items() if not math.isnan(own[0].value)}):
        return None
    fitted = fitted_names(scope.cells)
    signs = {
        n: " *" * (own[0].n < scope.n_scored) + " †" * (n in fitted) for n, own in found.items()
    }
    labels = [_label(name) + signs[name] for name in found]
    height = 0.75 + 0.2 * len(found)
    figure = Figure((COLUMN_INCHES, height))
    left = min(0.62, 0.05 + 0.021 * max(map(len, labels)))
    axes = figure.add_axes((left, 0.45 / height, 0.96 - left, 1 - 0.75 / height))
    kinds = (("raw", _GREY, "o", "none", -0.18), ("length-controlled", _BLUE, "s", _BLUE, 0.18))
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
    axes.axvline(50, color=_GREY, linestyle=":", linewidth=1)
    figure.legend(loc="upper center", ncols=2)
    caption = "AUROC, raw and length-controlled, with 95% intervals. The dotted line is chance."
    for sign, meaning in (("*", "On fewer answers."), ("†", "Needs labels to be fitted on.")):
        caption += f" {sign} {meaning}" * (sign in "".join(signs.values()))
    return Picture("auroc", caption, _files(figure, for_page=False), _chart(found, signs))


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


@rc_context(_STYLE)
def lengths(scope: Scope) -> Picture | None:
    length = np.concatenate([cell.length[cell.scored] for cell in scope.cells])
    wrong = np.concatenate([cell.wrong[cell.scored] for cell in scope.cells])
    if not len(length) or length.min() == length.max() == 1:
        return None
    figure, axes = _small()
    edges = _histogram_edges(length, axes)
    for own, label, line in ((length[~wrong], "right", 1), (length[wrong], "wrong", 2)):
        if len(own):
            shares, (colour, dashes, _) = 100 * np.histogram(own, edges)[0] / len(own), _LINES[line]
            axes.stairs(shares, edges, fill=True, color=colour, alpha=0.15)
            axes.stairs(
                shares, edges, color=colour, linestyle=dashes, label=f"{label} ({len(own):,})"
            )
    unit = scope.cells[0].unit
    axes.set(xlabel=f"Length in {unit}" if unit else "Length", ylabel="Share of them (%)")
    figure.legend(loc="upper center", ncols=2)
    return Picture("lengths", "Length of right and wrong answers, over all seeds.", _files(figure))


def _histogram_edges(length: Floats, axes: Axes) -> Floats:
    low, high = length.min(), length.max()
    if low >= 10 and high > 30 * low:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 3)))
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
    risks = {name: estimates.of(scope.cells, name, "aurc") for name in unfitted_names(scope.cells)}
    shown = _leading(
        {n: -one.value for n, one in risks.items() if one.interval.n == scope.n_scored}
    )
    figure, axes = _small()
    lines = []
    for name, (colour, dashes, _) in zip(shown, _LINES, strict=False):
        curves = [kept_accuracy(c.wrong[c.scored], c.scores[name][c.scored]) for c in scope.cells]
        lines += axes.plot(100 * _HANDED_OVER, 100 * np.mean(curves, 0), dashes, color=colour)
    axes.set(xlabel="Answers handed to a person (%)", ylabel="Accuracy of the rest (%)")
    caption = (
        f"Accuracy when the most doubtful answers go to a person, by {_key(figure, lines, shown)}."
    )
    return Picture("handing-over", caption, _files(figure))


@rc_context(_STYLE)
def by_budget(curve: list[AtBudget]) -> Picture:
    shown = _leading({name: np.nan_to_num(value) for name, value in curve[-1].aurocs.items()})
    figure, axes = _small()
    lines = []
    for name, (colour, dashes, marker) in zip(shown, _LINES, strict=False):
        values = [100 * point.aurocs[name] for point in curve]
        lines += axes.plot(values, dashes, marker=marker, markersize=3.5, color=colour)
    budgets = [point.budget or 0 for point in curve]
    labels = [f"{n // 1024}k" if n >= 1024 else str(n or "all") for n in budgets]
    axes.set_xticks(range(len(curve)), labels)
    axes.set(xlabel="Budget", ylabel="AUROC (%)")
    caption = f"AUROC on what each budget keeps, of {_key(figure, lines, shown)}."
    return Picture("budgets", caption, _files(figure))


@rc_context(_STYLE)
def reliability(found: Reliability) -> Picture:
    figure, axes = _small()
    axes.plot([0, 100], [0, 100], ":", color=_GREY, label="perfect")
    stated, observed = 100 * found.stated, 100 * found.observed
    axes.plot(stated, observed, color=_BLUE, label="Combined")
    axes.scatter(stated, observed, 6 + 60 * found.n / found.n.max(), _BLUE)
    axes.set(xlabel="Stated chance of being wrong (%)", ylabel="Wrong (%)")
    figure.legend(loc="upper center", ncols=2)
    caption = "How true the chances of Combined are. A larger dot stands for more answers."
    return Picture("reliability", caption, _files(figure))


def kept_accuracy(wrong: Bools, score: Floats) -> Floats:
    """Per share handed over. A cut through tied scores gives the mean over their orders."""
    _, rank, sizes = np.unique(score, return_inverse=True, return_counts=True)
    right = np.bincount(rank, weights=~wrong)
    kept = (1 - _HANDED_OVER) * len(wrong)
    return np.interp(kept, np.append(0, sizes.cumsum()), np.append(0, right.cumsum())) / kept


def _leading(merits: dict[str, float]) -> list[str]:
    ranked = sorted(merits, key=lambda name: (name != "length", name != "ulens", -merits[name]))
    return ranked[: len(_LINES)]


def _key(figure: Figure, lines: list[Line2D], names: list[str]) -> str:
    """Draws the legend, and returns the names for the caption."""
    labels = [_label(name, 17) for name in names]
    figure.legend(lines, labels, loc="upper center", ncols=2, columnspacing=0.8, borderaxespad=0)
    return listed(map(title, names))


def _small() -> tuple[Figure, Axes]:
    """Fixed margins, since a layout engine draws everything twice."""
    figure = Figure((COLUMN_INCHES, 2.6))
    return figure, figure.add_axes((0.18, 0.17, 0.77, 0.66))


def _label(name: str, limit: int = 25) -> str:
    return shortened(printable(title(name)), limit)


def _files(figure: Figure, *, for_page: bool = True) -> dict[str, bytes]:
    """They hold no date, so the same input gives the same bytes."""
    options: dict[str, dict[str, Any]] = {
        "pdf": {"metadata": {"CreationDate": None}},
        "png": {"dpi": 300, "pil_kwargs": {"compress_level": 3}},
    }
    if for_page:
        options["svg"] = {"metadata": {"Date": None}, "transparent": True}
    files = {}
    with warnings.catch_warnings():
        # matplotlib's font lacks some scripts. A browser draws the page's text with its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for ending, own in options.items():
            figure.savefig(buffer := io.BytesIO(), format=ending, **own)
            files[ending] = buffer.getvalue()
    if for_page:
        files["dark.svg"] = files["svg"]
        for light, dark in _ON_DARK.items():
            files["dark.svg"] = files["dark.svg"].replace(
                f": {light}".encode(), f": {dark}".encode()
            )
    return files
