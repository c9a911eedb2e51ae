"""The matplotlib style and the drawing helpers that all of the report's plots share.

Plots are as wide as one column of a paper. Each colour has its own dashes and marker, so that the
lines can be told apart in black and white too.

Matplotlib is imported only within the functions that draw. It takes a second to load, and this
module is imported even when no plot is drawn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import printable, truncate_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D


class LineStyle(NamedTuple):
    """How one line is drawn, in matplotlib's notation."""

    colour: str
    dashes: str
    marker: str


COLUMN_INCHES = 3.3
INK = "#1c242c"  # Nearly black, for text.
GREY = "#6b7580"
# These three are from Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
# The replacement for each colour when the HTML report is shown in dark mode.
DARK_MODE_COLOURS = {
    INK: "#e4e8ec",
    BLUE: "#56b4e9",
    ORANGE: "#f0a04b",
    GREEN: "#3ccba2",
    GREY: "#9aa5b1",
}
_GREY_DOTTED = LineStyle(GREY, dashes=":", marker="o")
_BLUE_SOLID = LineStyle(BLUE, dashes="-", marker="s")
_ORANGE_DASHED = LineStyle(ORANGE, dashes="--", marker="D")
_GREEN_DASH_DOTTED = LineStyle(GREEN, dashes="-.", marker="^")
LINE_STYLES = [_GREY_DOTTED, _BLUE_SOLID, _ORANGE_DASHED, _GREEN_DASH_DOTTED]
# The styles for right and wrong answers, in plots that show both.
RIGHT_WRONG_STYLES = {"right": _BLUE_SOLID, "wrong": _ORANGE_DASHED}
# Fonts in order of preference. UspaceSans is a copy of DejaVu Sans with only the Latin letters,
# which is faster to embed in a PDF. `add_small_font` in report/write/plot_files.py creates it.
FONTS = ["UspaceSans", "DejaVu Sans", "sans-serif"]
MATPLOTLIB_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # Text stays text, for the browser to draw.
    "svg.hashsalt": "uspace",  # A fixed salt makes the element ids in an SVG reproducible.
    "pdf.fonttype": 42,  # TrueType. Many journals refuse matplotlib's default, Type 3.
    "text.parse_math": False,  # A "$" in the user's text must not start a formula.
    "text.usetex": False,
    "font.size": 8.5,
    "font.family": FONTS,
    # Fix the title's height. Automatic placement is slow, since it measures every tick label.
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}


def draw_legend(figure: Figure, lines: list[Line2D], names: Sequence[str]) -> None:
    """Draw a legend of two columns above the plot, given each line's score name."""
    labels = [score_label(name, limit=17) for name in names]  # Two must fit side by side.
    figure.legend(lines, labels, loc="upper center", ncols=2, columnspacing=0.8, borderaxespad=0)


def column_figure(height: float) -> Figure:
    """Create an empty figure that is one column wide and `height` inches high."""
    from matplotlib.figure import Figure

    return Figure((COLUMN_INCHES, height))


def small_figure() -> tuple[Figure, Axes]:
    """Create a figure of one column's width, with a single set of axes.

    The margins are fixed, since matplotlib's automatic layout would draw the figure twice.
    """
    figure = column_figure(2.6)
    axes = figure.add_axes((0.18, 0.17, 0.77, 0.66))  # Left, bottom, width and height.
    return figure, axes


def format_count_axis(axes: Axes, low: float, high: float, *, logarithmic: bool) -> None:
    """Set up the x axis for counts from `low` to `high`.

    The axis gets only a few short labels, such as 20k, so that they never overlap. The exact
    thresholds and tick counts are a matter of taste.
    """
    from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

    if logarithmic:
        axes.set_xscale("log")
        # The wider the range, the fewer ticks there are in each power of ten.
        if high > 100 * low:
            multiples = [1]  # Ticks at 10, 100, 1000, ...
        elif high > 8 * low:
            multiples = [1, 3]  # Ticks at 10, 30, 100, 300, ...
        else:
            multiples = [1, 2, 5]  # Ticks at 10, 20, 50, 100, ...
        axes.xaxis.set_major_locator(LogLocator(subs=multiples, numticks=7))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 5, 10]))
    # `EngFormatter` writes 20000 as "20k". The format "{x:g}" writes a plain number, such as "20".
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if high >= 1000 else "{x:g}")


def percent_arrays(intervals: Sequence[Interval]) -> tuple[Floats, Floats, Floats]:
    """Return the intervals' values, lower bounds and upper bounds, in percent."""
    values = 100 * np.array([interval.value for interval in intervals])
    lows = 100 * np.array([interval.low for interval in intervals])
    highs = 100 * np.array([interval.high for interval in intervals])
    return values, lows, highs


def draw_intervals(
    axes: Axes, x: Sequence[float], intervals: Sequence[Interval], style: LineStyle
) -> Line2D:
    """Draw values in percent as a line, with their intervals as a band. Return the line."""
    values, lows, highs = percent_arrays(intervals)
    axes.fill_between(x, lows, highs, color=style.colour, alpha=0.15, linewidth=0)
    [line] = axes.plot(
        x, values, style.dashes, marker=style.marker, markersize=3, color=style.colour
    )
    return line


def score_label(name: str, limit: int = 25) -> str:
    """Return a score's title for use in a plot, cut to `limit` characters."""
    return truncate_text(printable(score_title(name)), limit)
