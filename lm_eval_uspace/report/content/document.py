"""A report's content as plain text, which the terminal, Markdown and HTML each escape."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lm_eval_uspace import words
from lm_eval_uspace.analysis.numbers.estimates import Estimate
from lm_eval_uspace.analysis.stats.intervals import Comparison, Interval
from lm_eval_uspace.report.glossary import Term

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ANSWERS = 4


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


@dataclass(frozen=True, eq=False)
class Picture:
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
    grids: Sequence[Grid] = ()
    pictures: Sequence[Picture] = ()
    parts: Sequence["Section"] = ()
    folded: bool = False
    """Whether the page shows only its title at first."""
    answer: Sequence[str] = ()
    """To the question in its title. It comes before all else."""
    in_terminal: bool = False
    """Whether the terminal has its answer too, as the user asked for this part."""


@dataclass(frozen=True)
class Finding:
    about: str
    sentences: Sequence[str]
    commands: Sequence[str] = ()
    """For a shell, so never wrapped."""


@dataclass(frozen=True)
class KeyQuestion:
    """One of the questions on the first screen, and its answer."""

    question: str
    short: str
    sentences: Sequence[str]


@dataclass(frozen=True)
class Lead:
    """One model's line on the first screen: does its score beat length?"""

    about: str
    score: str
    """U-Lens or, where there is none, the best score."""
    verdict: str
    gap: str
    """With its interval, or why there is none."""
    trust: str


@dataclass(frozen=True)
class Headline:
    about: str
    replies: Sequence[KeyQuestion]


@dataclass(frozen=True)
class Document:
    question: str
    leads: Sequence[Lead]
    headlines: Sequence[Headline]
    overview: Grid | None
    """The leading scores of each model, in few enough lines for the terminal."""
    chart: Picture | None
    """The same for the page, if there is only one model."""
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


def interval_entry(one: Interval | Comparison, *, signed: bool = False) -> Entry:
    value = one.value if isinstance(one, Interval) else one.difference
    return Entry(
        words.percent(value, signed=signed), words.between(one.low, one.high, signed=signed)
    )


def answers_by_scope(sentences: Mapping[str, Iterable[str]]) -> list[str]:
    """A paragraph for each of the first few models or tasks, named if there are several."""
    texts = {name: text for name, own in sentences.items() if (text := " ".join(own))}
    shown = [f"{name}: " * (len(sentences) > 1) + text for name, text in texts.items()]
    more = [f"The tables have the other {len(shown) - MOST_ANSWERS:,}."]
    return shown if len(shown) <= MOST_ANSWERS + 1 else shown[:MOST_ANSWERS] + more
