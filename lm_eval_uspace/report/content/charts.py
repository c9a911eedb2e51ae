"""`Chart`: a dot plot of AUROC values with intervals, with a row for each score or model.

The report's web page builds a chart from HTML elements, so no image has to be rendered for it.
`chart_figure` draws the same chart with Matplotlib, for the files in figures/.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.drawing import GREY, LINE_STYLES, column_figure, percent_arrays
from lm_eval_uspace.utils.formatting import printable

if TYPE_CHECKING:  # Not at run time, so that printing a table does not load Matplotlib.
    from matplotlib.figure import Figure

NO_VALUE = Interval(value=math.nan, low=math.nan, high=math.nan, stderr=math.nan, n=0)
"""A placeholder in `ChartRow.intervals` for a missing value. No mark is drawn for it."""
# The web page's axis is labelled every 10%, or every 20% if that would give more labels than this.
_MOST_TICKS = 6
# Heights in the Matplotlib figure. A *mark* is one dot with the line that shows its interval.
_AXIS_INCHES = 0.45
_LEGEND_ROW_INCHES = 0.3
_LEGEND_MARGIN_INCHES = 0.08
_MARK_INCHES = 0.065
_MIN_ROW_INCHES = 0.2
# A label with more characters than this is shortened.
_LONGEST_LABEL = 28
# A legend entry is wrapped after this many characters, so that two fit side by side.
_LEGEND_WIDTH = 18


class ChartRow(NamedTuple):
    """One row of a `Chart`."""

    label: str
    intervals: Sequence[Interval]
    """One AUROC for each of the chart's `keys`."""
    link: str = ""
    """The HTML id of the element that the label links to, or "" for no link."""


@dataclass(frozen=True)
class Chart:
    """The data of a dot plot."""

    keys: Sequence[str]
    """The legend's entries, one for each mark in a row, such as "AUROC" and "length-controlled"."""
    rows: Sequence[ChartRow]

    @cached_property
    def span(self) -> range:
        """The multiples of 10% that the web page's axis covers, such as 40, 50, 60 and 70."""
        values = []
        for row in self.rows:
            for interval in row.intervals:
                values += [interval.value, interval.low, interval.high]
        # The axis must show 0.5, the AUROC of random guessing. Including 0.49 and 0.51 ensures that
        # 0.5 lies inside the axis, and not at one of its ends.
        lowest = np.nanmin([*values, 0.49])
        highest = np.nanmax([*values, 0.51])
        first_percent = 10 * math.floor(10 * lowest)
        last_percent = 10 * math.ceil(10 * highest)
        return range(first_percent, last_percent + 1, 10)

    @property
    def ticks(self) -> list[int]:
        """The percentages that get a label. A long axis has only 10, 30, 50, 70 and 90."""
        if len(self.span) <= _MOST_TICKS:
            return list(self.span)
        # Label the odd multiples of 10, so that 50 is among them.
        return [tick for tick in self.span if tick % 20 == 10]

    def position(self, auroc: float) -> float:
        """Return where an AUROC between 0 and 1 lies, in percent of the chart's width."""
        left, right = self.span[0], self.span[-1]
        auroc_percent = 100 * auroc
        return round(100 * (auroc_percent - left) / (right - left), 2)


def chart_figure(chart: Chart) -> "Figure":
    """Draw a chart as a figure that is as wide as one column of a two-column paper."""
    n_rows = len(chart.rows)
    n_keys = len(chart.keys)
    labels = [_short_label(row.label) for row in chart.rows]
    rows_inches = n_rows * max(_MIN_ROW_INCHES, n_keys * _MARK_INCHES)
    n_legend_rows = math.ceil(n_keys / 2)  # The legend has two columns.
    legend_inches = _LEGEND_MARGIN_INCHES + _LEGEND_ROW_INCHES * n_legend_rows
    height = _AXIS_INCHES + rows_inches + legend_inches
    figure = column_figure(height)
    # The edges of the plot area are fractions of the figure's size. The left margin grows by 2.1%
    # for each character of the longest label, up to a limit. The numbers are layout choices.
    left = min(0.62, 0.05 + 0.021 * max(map(len, labels)))
    right = 0.96
    bottom = _AXIS_INCHES / height
    axes = figure.add_axes((left, bottom, right - left, rows_inches / height))

    for index, (key, style) in enumerate(zip(chart.keys, cycle(LINE_STYLES))):
        values, lows, highs = percent_arrays([row.intervals[index] for row in chart.rows])
        if np.isnan(values).all():
            continue
        # Row i is centred at y = i. Its marks are spread evenly over 70% of its height.
        offset_in_row = (index + 0.5) / n_keys - 0.5  # Two keys get -0.25 and 0.25.
        y_positions = np.arange(n_rows) + 0.7 * offset_in_row
        fill = "none" if index == 0 else style.colour  # The first key's marks are hollow.
        axes.hlines(y_positions, lows, highs, style.colour, linewidth=1)
        axes.plot(
            values,
            y_positions,
            style.marker,
            color=style.colour,
            markerfacecolor=fill,
            markersize=3.5,
            label=textwrap.fill(_short_label(key), _LEGEND_WIDTH),
        )
    axes.set_yticks(range(n_rows), labels)
    # Show at most five ticks, spaced by a round number such as 5, 10 or 20.
    axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])
    axes.set(xlabel="AUROC (%)", ylim=(n_rows - 0.5, -0.5))  # The first row is at the top.
    axes.axvline(50, color=GREY, linestyle=":", linewidth=1)  # The AUROC of random guessing.
    figure.legend(loc="upper center", ncols=2, columnspacing=0.6, handletextpad=0.1)
    return figure


def _short_label(label: str) -> str:
    """Shorten a long label by replacing its middle with "...".

    The end is kept, because it can hold a footnote symbol or a tag, such as "[block=25]".
    """
    label = printable(label)
    if len(label) <= _LONGEST_LABEL:
        return label
    half = (_LONGEST_LABEL - len("...")) // 2
    return f"{label[:half]}...{label[-half:]}"
