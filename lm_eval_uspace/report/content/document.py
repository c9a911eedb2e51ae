"""A report's content as plain text, which the terminal, Markdown and HTML each escape."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import Estimate
from lm_eval_uspace.analysis.stats.intervals import Comparison, Interval
from lm_eval_uspace.report.glossary import GlossaryTerm
from lm_eval_uspace.utils.formatting import interval_bounds, percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ANSWERS = 4


@dataclass(frozen=True)
class TableEntry:
    text: str
    detail: str = ""
    """An interval, which is set smaller."""

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableEntry | str]]
    caption: str = ""
    text_columns: int = 1
    """How many columns, from the left, hold words and not numbers."""
    in_terminal: bool = False
    folded: bool = False
    """Whether the page shows only its title at first."""

    @property
    def entries(self) -> list[list[TableEntry]]:
        return [
            [TableEntry(one) if isinstance(one, str) else one for one in row] for row in self.rows
        ]


@dataclass(frozen=True)
class Chart:
    """The main figure as the page lays it out itself, so that its labels stay text."""

    rows: Sequence[tuple[str, Interval, Interval]]
    """A score's label, its raw AUROC and its length-controlled one."""

    @cached_property
    def span(self) -> range:
        """Whole tens of percent that hold every interval, and chance."""
        ends = [x for _, *own in self.rows for one in own for x in (one.value, one.low, one.high)]
        low, high = np.nanmin([*ends, 0.49]), np.nanmax([*ends, 0.51])
        return range(10 * math.floor(10 * low), 10 * math.ceil(10 * high) + 1, 10)

    @property
    def ticks(self) -> list[int]:
        return [tick for tick in self.span if len(self.span) <= 6 or tick % 20 == 10]

    def place(self, value: float) -> float:
        """In percent of the chart's width."""
        return round(100 * (100 * value - self.span[0]) / (self.span[-1] - self.span[0]), 2)


@dataclass(frozen=True, eq=False)
class Plot:
    name: str
    """How its files begin."""
    caption: str
    figure: "Figure | None"
    """None for a chart that only the page has."""
    chart: Chart | None = None


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    grids: Sequence[ReportTable] = ()
    pictures: Sequence[Plot] = ()
    parts: Sequence["Section"] = ()
    folded: bool = False
    """Whether the page shows only its title at first."""
    answer: Sequence[str] = ()
    """To the question in its title. It comes before all else."""
    in_terminal: bool = False
    """Whether the terminal has its answer too, as the user asked for this part."""


@dataclass(frozen=True)
class KeyQuestion:
    """One of the questions on the first screen, and its answer."""

    question: str
    short: str
    sentences: Sequence[str]


@dataclass(frozen=True)
class Headline:
    """All that is said of one model before its tables. First: does its score beat length?"""

    about: str
    score: str
    """U-Lens or, where there is none, the best score."""
    verdict: str
    gap: str
    """With its interval, or why there is none."""
    replies: Sequence[KeyQuestion]
    """The last is whether the run can be trusted."""
    findings: Sequence[str]
    commands: Sequence[str]
    """For a shell, so never wrapped."""


@dataclass(frozen=True)
class Document:
    question: str
    headlines: Sequence[Headline]
    overview: ReportTable | None
    """The leading scores of each model, in few enough lines for the terminal."""
    chart: Plot | None
    """The same for the page, if there is only one model."""
    sources: Sequence[str]
    """For each model, where its numbers came from."""
    terms: Mapping[str, GlossaryTerm]
    paper_grids: Sequence[ReportTable]
    notes: Sequence[str]
    sections: Sequence[Section]

    def pictures(self) -> Iterator[tuple[str, Plot]]:
        """Each with the title of its part."""
        parts = (part for section in self.sections for part in section.parts)
        return ((part.title, picture) for part in parts for picture in part.pictures)


def interval_entry(one: Interval | Comparison, *, signed: bool = False) -> TableEntry:
    text = percent(one.value, signed=signed)
    if isinstance(one, Estimate) and not math.isnan(one.sd):
        text += f" ±{percent(one.sd)}"
    return TableEntry(text, interval_bounds(one.low, one.high, signed=signed))


def answers_by_scope(sentences: Mapping[str, Iterable[str]], *, named: bool) -> list[str]:
    """A paragraph for each of the first few models or tasks. `named` if the report has several."""
    texts = {name: text for name, own in sentences.items() if (text := " ".join(own))}
    shown = [f"{name}: " * named + text for name, text in texts.items()]
    more = [f"The tables have the other {len(shown) - MOST_ANSWERS:,}."]
    return shown if len(shown) <= MOST_ANSWERS + 1 else shown[:MOST_ANSWERS] + more
