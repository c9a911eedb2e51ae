"""`Topic`, the template for a report section that asks one question of each model and task.

To add such a section, define a `Topic` and list it in `sections.TOPICS`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import Plot, ReportTable, Section, paragraphs_by_scope

# Drawing is slow and the page must stay small, so only this many scopes of a section get plots.
MOST_ILLUSTRATED = 24
Result = TypeVar("Result")
Rows = Iterable[Sequence[str | float | None]]
"""The rows of a CSV file. None and NaN are written as blanks."""


@dataclass(frozen=True)
class CsvFile(Generic[Result]):
    """A CSV file that a topic writes. Its first two columns, `model` and `task`, are added."""

    columns: str
    """The names of the other columns, separated by commas."""
    rows: Callable[[Result], Rows]
    """Returns those columns' rows for one model and task."""


def _no_plots(_scope: Scope, _result: object) -> Iterable[Plot]:
    return ()


@dataclass(frozen=True)
class Topic(Generic[Result]):
    """A report section, defined by how one scope's result is computed and then presented.

    Attributes:
        question: The section's title.
        text: The paragraphs that introduce the section.
        measure: Computes the result for one model and task, or None if the topic does not apply.
        sentences: Answers the question from a result.
        tables: Makes a result's tables.
        files: The topic's CSV files, by file name.
        plots: Draws a result's plots.
        most_in_terminal: The terminal prints the answer too if there are at most this many results.
    """

    question: str
    text: Sequence[str]
    measure: Callable[[Scope], Result | None]
    sentences: Callable[[Scope, Result], Iterable[str]]
    tables: Callable[[Scope, Result], Iterable[ReportTable]]
    files: Mapping[str, CsvFile[Result]]
    plots: Callable[[Scope, Result], Iterable[Plot]] = _no_plots
    most_in_terminal: float = 0

    def section(self, analysis: Analysis) -> Section:
        """Build the section, with a subsection for each model and task that has a result."""
        results = analysis.by_task(self.measure)
        parts = []
        sentences = {}
        for index, (scope, result) in enumerate(results.items()):
            plots = list(self.plots(scope, result)) if index < MOST_ILLUSTRATED else []
            tables = list(self.tables(scope, result))
            parts.append(Section(scope.name, tables=tables, plots=plots, folded=len(results) > 1))
            sentences[scope.name] = self.sentences(scope, result)
        return Section(
            self.question,
            text=self.text,
            parts=parts,
            answer=paragraphs_by_scope(sentences, named=len(analysis.layout.tasks) > 1),
            in_terminal=len(results) <= self.most_in_terminal,
        )

    def csv_rows(self, file_name: str, analysis: Analysis) -> Rows:
        """Yield the header and then the rows of one of the topic's CSV files."""
        file = self.files[file_name]
        yield ["model", "task", *file.columns.split(",")]
        for scope, result in analysis.by_task(self.measure).items():
            for row in file.rows(result):
                yield [scope.model, scope.task, *row]


def value_and_bounds(interval: Interval) -> tuple[float, float, float]:
    """Return the fields for the CSV columns `value`, `low` and `high`."""
    return interval.value, interval.low, interval.high
