"""What all figures share: a paper's column width, and colours that each have a shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import join_with_and, printable, shortened

COLUMN_INCHES = 3.3
# Okabe and Ito's colours, which stay distinct under colour blindness.
INK, BLUE, ORANGE, GREEN, GREY = "#1c242c", "#0072b2", "#d55e00", "#009e73", "#6b7580"
ON_DARK = {
    INK: "#e4e8ec",
    BLUE: "#56b4e9",
    ORANGE: "#f0a04b",
    GREEN: "#3ccba2",
    GREY: "#9aa5b1",
}
LINES = [(GREY, ":", "o"), (BLUE, "-", "s"), (ORANGE, "--", "D"), (GREEN, "-.", "^")]
FONTS = ["UspaceSans", "DejaVu Sans", "sans-serif"]
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "uspace",  # The same input then gives the same file.
    "pdf.fonttype": 42,  # Many venues refuse matplotlib's usual Type 3 fonts.
    "text.parse_math": False,  # Labels are the user's text.
    "text.usetex": False,
    "font.size": 8.5,
    "font.family": FONTS,
    "axes.titley": 1.0,  # Or each drawing would measure all ticks for it.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def draw_key(figure: Figure, lines: list[Line2D], names: list[str]) -> str:
    """Draws the legend, and returns the names for the caption."""
    labels = [label_of(name, 17) for name in names]
    figure.legend(lines, labels, loc="upper center", ncols=2, columnspacing=0.8, borderaxespad=0)
    return join_with_and(map(title, names))


def small_figure() -> tuple[Figure, Axes]:
    """Fixed margins, since a layout engine draws everything twice."""
    figure = Figure((COLUMN_INCHES, 2.6))
    return figure, figure.add_axes((0.18, 0.17, 0.77, 0.66))


def count_axis(axes: Axes, low: float, high: float, *, logarithmic: bool) -> None:
    """Few and short ticks, such as 20k, so that they never run into each other."""
    if logarithmic:
        axes.set_xscale("log")
        steps = (1,) if high > 100 * low else (1, 3) if high > 8 * low else (1, 2, 5)
        axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=7))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if high >= 1000 else "{x:g}")


def draw_intervals(
    axes: Axes, places: Sequence[float], found: Sequence[Interval], line: int
) -> Line2D:
    """In percent, as a line with a band."""
    colour, dashes, marker = LINES[line]
    value, low, high = 100 * np.array([(one.value, one.low, one.high) for one in found]).T
    axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
    return axes.plot(places, value, dashes, marker=marker, markersize=3, color=colour)[0]


def label_of(name: str, limit: int = 25) -> str:
    return shortened(printable(title(name)), limit)


def drawn_scores(merits: dict[str, float]) -> list[str]:
    """Length, U-Lens and the best others: as many as there are kinds of line."""
    ranked = sorted(merits, key=lambda name: (name != "length", name != "ulens", -merits[name]))
    return ranked[: len(LINES)]
