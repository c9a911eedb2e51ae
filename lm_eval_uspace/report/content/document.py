"""A report's content as plain text, which the terminal, Markdown and HTML each escape."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lm_eval_uspace import words
from lm_eval_uspace.analysis.numbers.estimates import Estimate
from lm_eval_uspace.report.glossary import Term


@dataclass(frozen=True)
class Entry:
    text: str
    detail: str = ""
    """An interval, which is set smaller."""


@dataclass(frozen=True)
class Grid:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    caption: str = ""
    text_columns: int = 1
    """How many columns, from the left, hold words and not numbers."""
    in_terminal: bool = False
    folded: bool = False
    """Whether the page shows only its title at first."""


@dataclass(frozen=True)
class Mark:
    """A value with its interval, in percent of the chart's width. NaN bounds where it has none."""

    value: float
    low: float
    high: float
    text: str


@dataclass(frozen=True)
class Chart:
    """The main figure as the page lays it out itself, so that its labels stay text."""

    rows: Sequence[tuple[str, Mark, Mark | None]]
    """A score's name, its raw AUROC and its length-controlled one."""
    ticks: Sequence[tuple[int, float]]
    """A value and its place."""


@dataclass(frozen=True)
class Picture:
    name: str
    """How its files begin."""
    caption: str
    files: Mapping[str, bytes]
    """By their endings: `pdf` and `png`, and for the page `svg` and `dark.svg` unless `chart`."""
    chart: Chart | None = None


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    grids: Sequence[Grid] = ()
    pictures: Sequence[Picture] = ()
    parts: Sequence["Section"] = ()
    folded: bool = False
    """Whether the page shows only its title at first."""


@dataclass(frozen=True)
class Finding:
    about: str
    sentences: Sequence[str]
    commands: Sequence[str] = ()
    """For a shell, so never wrapped."""


@dataclass(frozen=True)
class KeyQuestion:
    """One of the three questions that the report opens with, and its answer."""

    question: str
    short: str
    sentences: Sequence[str]


@dataclass(frozen=True)
class Headline:
    about: str
    replies: Sequence[KeyQuestion]


@dataclass(frozen=True)
class Document:
    headlines: Sequence[Headline]
    sources: Sequence[str]
    """For each model, where its numbers came from."""
    terms: Mapping[str, Term]
    paper_grids: Sequence[Grid]
    findings: Sequence[Finding]
    notes: Sequence[str]
    sections: Sequence[Section]

    def pictures(self) -> Iterator[tuple[str, Picture]]:
        """Each with the title of its part."""
        parts = (part for section in self.sections for part in section.parts)
        return ((part.title, picture) for part in parts for picture in part.pictures)


def estimate_entry(estimate: Estimate, *, signed: bool = False) -> Entry:
    text = words.percent(estimate.value, signed=signed)
    if not math.isnan(estimate.sd):
        text += f" ±{words.percent(estimate.sd)}"
    return Entry(text, words.between(estimate.interval.low, estimate.interval.high, signed=signed))
