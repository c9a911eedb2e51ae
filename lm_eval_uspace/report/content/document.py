"""The data classes that hold a report's content, whatever the output format.

`sections.build_document` builds a `Document`, and the modules of `report.write` render it. All
text here is plain: the terminal, Markdown, LaTeX and HTML each escape it in their own way.

*The page* is the HTML report. It *folds* a table or a section by showing only the title until the
reader opens it. The *first screen* is the summary at the top of the report.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lm_eval_uspace.analysis.numbers.estimates import Estimate
from lm_eval_uspace.analysis.stats.intervals import Comparison, Interval
from lm_eval_uspace.report.content.charts import Chart
from lm_eval_uspace.report.glossary import GlossaryTerm
from lm_eval_uspace.utils.formatting import format_interval, percent

if TYPE_CHECKING:  # Not at run time, so that printing a table does not load matplotlib.
    from matplotlib.figure import Figure

# `Section.answer` has a paragraph for each scope. `paragraphs_by_scope` cuts a long list of such
# paragraphs to this many.
MOST_PARAGRAPHS = 4
# The page folds a table with more rows than this.
_MOST_OPEN_ROWS = 30
# On a phone, a table with several text columns puts each table cell on a separate line. So the page
# folds such a table if it has more table cells than this.
_MOST_OPEN_TABLE_CELLS = 40


@dataclass(frozen=True)
class TableEntry:
    """The content of one table cell."""

    text: str
    detail: str = ""
    """An interval or a remark, which follows the text in smaller type."""

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


@dataclass(frozen=True)
class ReportTable:
    """A table whose values are already formatted as text."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableEntry | str]]
    caption: str = ""
    text_columns: int = 1
    """How many columns, from the left, hold words and not numbers."""
    in_terminal: bool = False
    """Whether to include this table when its section is printed in the terminal."""
    folded: bool = False
    """Whether the page folds this table even if it is short."""

    @property
    def is_long(self) -> bool:
        """Whether the table would fill several screens. The page folds such a table."""
        if self.text_columns > 1:
            return len(self.rows) * len(self.header) > _MOST_OPEN_TABLE_CELLS
        return len(self.rows) > _MOST_OPEN_ROWS

    @property
    def entries(self) -> list[list[TableEntry]]:
        """The rows, with each plain string wrapped in a `TableEntry`."""
        rows = []
        for row in self.rows:
            rows.append([TableEntry(value) if isinstance(value, str) else value for value in row])
        return rows


@dataclass(frozen=True, eq=False)
class Plot:
    """A plot with its caption. Plots are compared by identity, so they can be dictionary keys."""

    name: str
    """The prefix of the file names under which the plot is saved."""
    caption: str
    figure: "Figure | None"
    """The matplotlib figure, or None for a chart that only the page shows."""
    chart: Chart | None = None
    """A version of the plot for the page. If set, it replaces the image of `figure` there."""


@dataclass(frozen=True)
class Section:
    """A titled part of the report. The title is usually a question."""

    title: str
    text: Sequence[str] = ()
    """Paragraphs that introduce the tables."""
    tables: Sequence[ReportTable] = ()
    plots: Sequence[Plot] = ()
    parts: Sequence["Section"] = ()
    """Subsections, such as one for each scope."""
    folded: bool = False
    """Whether the page folds this section."""
    answer: Sequence[str] = ()
    """Paragraphs that answer the question in the title. They are shown first."""
    in_terminal: bool = False
    """Whether the terminal prints this section. By default, only the report's files have it."""
    tex_tables: Sequence[ReportTable] = ()
    """The section's tables for tables.tex, which must be narrow enough to print."""
    text_is_intro: bool = True
    """True if `text` only introduces the results, and False if it is itself a result."""

    @property
    def is_empty(self) -> bool:
        """Whether a top-level section has no results, and is therefore left out of the report."""
        has_result_in_text = bool(self.text) and not self.text_is_intro
        return not (self.tables or self.parts or has_result_in_text)

    @property
    def shown_parts(self) -> list["Section"]:
        """The subsections to write out: those with a table, or with paragraphs in `answer`."""
        return [part for part in self.parts if part.tables or part.answer]


@dataclass(frozen=True)
class KeyQuestion:
    """One of the questions on the report's first screen, and its answer."""

    question: str
    short_answer: str
    sentences: Sequence[str]
    """The explanation of the short answer."""


@dataclass(frozen=True)
class Headline:
    """The summary of one scope, usually a model. It answers the report's main question."""

    scope_name: str
    entry_id: str
    """The HTML id of this summary on the page, such as `model-2`. Links point to it."""
    is_mean_of_models: bool
    is_listed: bool
    """Whether this summary gets a line in the list of verdicts on the first screen.

    Each model gets a line unless there are too many models. The mean across models gets a line if
    its verdict is defined.
    """
    verdict: str
    """A few words on whether one score beats another, usually whether U-Lens beats length."""
    gap: str
    """The difference between those two scores, with its interval, or why it is undefined."""
    key_questions: Sequence[KeyQuestion]
    """Questions with their answers, such as which score is best."""
    findings: Sequence[str]
    """Sentences that state the scope's results in full."""
    commands: Sequence[str]
    """Shell commands that continue truncated answers. Each must stay on one line, to be copied."""


@dataclass(frozen=True)
class Document:
    """The whole content of a report, except for its CSV files and its list of all answers."""

    question: str
    """The report's main question, which each headline answers."""
    how_to_read: str
    """A text that explains a headline's `gap` and its interval to the reader."""
    headlines: Sequence[Headline]
    across_models: Section | None
    """The summary over all models. None if there are so few models that `overview` is enough."""
    overview: ReportTable | None
    """Each model's leading scores. None if there are too many models, or if none has an AUROC."""
    chart: Plot | None
    """A chart that the page shows in place of `overview`. None if there are several headlines."""
    sources: Sequence[str]
    """For each model, a sentence on where its numbers came from."""
    terms: Mapping[str, GlossaryTerm]
    """The definition of each score and metric, by its name in the CSV files."""
    printable_tables: Sequence[ReportTable]
    """The `tex_tables` of all sections, which are written to tables.tex."""
    notes: Sequence[str]
    """Warnings to read before quoting a number, the most important first."""
    similar_notes: Sequence[str]
    """Further warnings, each of which repeats one of `notes` for another model."""
    sections: Sequence[Section]

    def titled_plots(self) -> Iterator[tuple[str, Plot]]:
        """Yield each plot that has a figure, as (title of its section or subsection, plot)."""
        all_sections = [self.across_models] if self.across_models else []
        for section in self.sections:
            all_sections += [section, *section.parts]
        for section in all_sections:
            for plot in section.plots:
                if plot.figure:
                    yield section.title, plot


def interval_entry(result: Interval | Comparison, *, signed: bool = False) -> TableEntry:
    """Format a result in percent, with its interval and any standard deviation."""
    text = percent(result.value, signed=signed)
    # `Estimate` is a subclass of `Interval` for a mean over seeds or models. It adds their standard
    # deviation `sd`, which is NaN if there is only one seed or model.
    if isinstance(result, Estimate) and not math.isnan(result.sd):
        text += f" ±{percent(result.sd)}"
    return TableEntry(text, format_interval(result.low, result.high, signed=signed))


def paragraphs_by_scope(sentences: Mapping[str, Iterable[str]], *, named: bool) -> list[str]:
    """Join each scope's sentences into a paragraph, and return the paragraphs.

    A long list is cut to `MOST_PARAGRAPHS`, and then ends with a sentence that refers the reader to
    the tables for the other scopes.

    Args:
        sentences: The sentences by scope name. A scope without any is skipped.
        named: Whether to start each paragraph with the name of its scope.
    """
    paragraphs = []
    for name, scope_sentences in sentences.items():
        text = " ".join(scope_sentences)
        if text:
            paragraphs.append(f"{name}: {text}" if named else text)
    n_extra = len(paragraphs) - MOST_PARAGRAPHS
    # A single extra paragraph is kept, since replacing it with the sentence below saves no room.
    if n_extra <= 1:
        return paragraphs
    return [*paragraphs[:MOST_PARAGRAPHS], f"The tables have the other {n_extra:,}."]
