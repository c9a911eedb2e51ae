"""`Chart`: a dot plot of AUROC values with intervals, with a row for each score or model.

The page lays a chart out in HTML, so that its labels stay text and it costs no drawing time.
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
"""Stands in a row for a mark that is not drawn."""
# A chart with more multiples of ten than this labels only every second one.
_MOST_TICKS = 6
# Heights in inches: of the axis, of one row of the legend, of one mark, and the least of one row.
_AXIS_INCHES = 0.45
_LEGEND_ROW_INCHES = 0.3
_MARK_INCHES = 0.065
_LOWEST_ROW_INCHES = 0.2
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
    """The id of a part of the page that the label opens."""


@dataclass(frozen=True)
class Chart:
    """The data of a dot plot."""

    keys: Sequence[str]
    """What the marks of a row stand for, such as "AUROC" and "length-controlled"."""
    rows: Sequence[ChartRow]

    @cached_property
    def span(self) -> range:
        """The horizontal axis: the multiples of 10% that cover every interval, and chance."""
        values = []
        for row in self.rows:
            for interval in row.intervals:
                values += [interval.value, interval.low, interval.high]
        # 0.49 and 0.51 keep chance, which is 0.5, strictly inside the axis.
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
        return [tick for tick in self.span if tick % 20 == 10]

    def position(self, auroc: float) -> float:
        """Return where an AUROC between 0 and 1 lies, in percent of the chart's width."""
        width = self.span[-1] - self.span[0]
        return round(100 * (100 * auroc - self.span[0]) / width, 2)


def chart_figure(chart: Chart) -> "Figure":
    """Draw a chart as a figure of one column's width."""
    n_rows = len(chart.rows)
    n_keys = len(chart.keys)
    labels = [_short_label(row.label) for row in chart.rows]
    rows_inches = n_rows * max(_LOWEST_ROW_INCHES, n_keys * _MARK_INCHES)
    # The legend has two keys in each row, and a small margin.
    legend_inches = 0.08 + _LEGEND_ROW_INCHES * math.ceil(n_keys / 2)
    height = _AXIS_INCHES + rows_inches + legend_inches
    figure = column_figure(height)
    # As a share of the width, the left margin grows with the longest label, up to a limit.
    left = min(0.62, 0.05 + 0.021 * max(map(len, labels)))
    axes = figure.add_axes((left, _AXIS_INCHES / height, 0.96 - left, rows_inches / height))

    for index, (key, style) in enumerate(zip(chart.keys, cycle(LINE_STYLES))):
        values, lows, highs = percent_arrays([row.intervals[index] for row in chart.rows])
        if np.isnan(values).all():
            continue
        # The marks of a row are spread evenly over 70% of its height.
        heights = np.arange(n_rows) + 0.7 * ((index + 0.5) / n_keys - 0.5)
        fill = "none" if index == 0 else style.colour  # The first key's marks are hollow.
        axes.hlines(heights, lows, highs, style.colour, linewidth=1)
        axes.plot(
            values,
            heights,
            style.marker,
            color=style.colour,
            markerfacecolor=fill,
            markersize=3.5,
            label=textwrap.fill(_short_label(key), _LEGEND_WIDTH),
        )
    axes.set_yticks(range(n_rows), labels)
    # At most four gaps between ticks, which fall on round numbers.
    axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])
    axes.set(xlabel="AUROC (%)", ylim=(n_rows - 0.5, -0.5))  # The first row is at the top.
    axes.axvline(50, color=GREY, linestyle=":", linewidth=1)
    figure.legend(loc="upper center", ncols=2, columnspacing=0.6, handletextpad=0.1)
    return figure


def _short_label(label: str) -> str:
    """Cut the middle out of a long label. Its end can tell models apart, or hold a footnote."""
    label = printable(label)
    if len(label) <= _LONGEST_LABEL:
        return label
    half = (_LONGEST_LABEL - 3) // 2
    return f"{label[:half]}...{label[-half:]}"
