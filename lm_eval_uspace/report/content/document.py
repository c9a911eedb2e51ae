"""A report's content as plain text, which the terminal, Markdown and HTML each escape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_uspace.report import words
from lm_eval_uspace.report.numbers.estimates import Estimate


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
class Picture:
    svg: bytes
    caption: str
    wide: bool = False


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
class Document:
    findings: Sequence[Finding]
    notes: Sequence[str]
    sections: Sequence[Section]


def estimate_entry(estimate: Estimate, *, signed: bool = False) -> Entry:
    text = words.percent(estimate.value, signed=signed)
    if not math.isnan(estimate.sd):
        text += f" ±{words.percent(estimate.sd)}"
    return Entry(text, words.between(estimate.interval.low, estimate.interval.high, signed=signed))
