"""`Topic`: one section of the report, with the tables of results that belong to it.

To add a section, define a `Topic` and list it in `sections.TOPICS`. Each of its `results` then is a
CSV file of the report, and an attribute of what `analyze` returns. A section that asks one question
of each model and task is easiest made with `per_task_topic`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import Plot, ReportTable, Section, paragraphs_by_scope

# Drawing is slow and the page must stay small, so only this many scopes of a section get plots.
MOST_ILLUSTRATED = 24
Result = TypeVar("Result")
Rows = Iterable[Sequence[str | float | None]]
"""The rows of a table of results. None and NaN stand for a number that is undefined."""


@dataclass(frozen=True)
class Topic:
    """One section of the report."""

    section: Callable[[Analysis], Section]
    """Builds the section, with its sentences, tables and plots. An empty one is not shown."""
    results: Mapping[str, Callable[[Analysis], Rows]] = field(default_factory=dict)
    """By name, a function that yields a table's header and then its rows. It must draw nothing."""


@dataclass(frozen=True)
class TaskResults(Generic[Result]):
    """A table of results of a per-task topic. Its first columns, `model` and `task`, are added."""

    columns: str
    """The names of the other columns, separated by commas."""
    rows: Callable[[Result], Rows]
    """Returns those columns' rows for one model and task."""


def per_task_topic(
    *,
    question: str,
    text: Sequence[str],
    measure: Callable[[Scope], Result | None],
    sentences: Callable[[Scope, Result], Iterable[str]],
    tables: Callable[[Scope, Result], Iterable[ReportTable]],
    results: Mapping[str, TaskResults[Result]],
    plots: Callable[[Scope, Result], Iterable[Plot]] | None = None,
    most_in_terminal: float = 0,
) -> Topic:
    """Define a topic by how the result for one model and task is computed and then presented.

    Args:
        question: The section's title.
        text: The paragraphs that introduce the section.
        measure: Computes the result for one model and task, or None if the topic does not apply.
        sentences: Answers the question from a result.
        tables: Makes a result's tables for the page.
        results: The topic's tables of results, by name.
        plots: Draws a result's plots.
        most_in_terminal: The terminal prints the answer too if there are at most this many results.
    """

    def section(analysis: Analysis) -> Section:
        measured = analysis.by_task(measure)
        parts = []
        answers = {}
        for index, (scope, result) in enumerate(measured.items()):
            drawn = list(plots(scope, result)) if plots and index < MOST_ILLUSTRATED else []
            shown = list(tables(scope, result))
            parts.append(Section(scope.name, tables=shown, plots=drawn, folded=len(measured) > 1))
            answers[scope.name] = sentences(scope, result)
        return Section(
            question,
            text=text,
            parts=parts,
            answer=paragraphs_by_scope(answers, named=len(analysis.layout.tasks) > 1),
            in_terminal=len(measured) <= most_in_terminal,
        )

    def rows(table: TaskResults[Result], analysis: Analysis) -> Rows:
        yield ["model", "task", *table.columns.split(",")]
        for scope, result in analysis.by_task(measure).items():
            for row in table.rows(result):
                yield [scope.model, scope.task, *row]

    return Topic(section, {name: partial(rows, table) for name, table in results.items()})


def answer_by_scope(analysis: Analysis, sentences: Callable[[Scope], Iterable[str]]) -> list[str]:
    """Answer a section's question for the main scopes, given one scope's sentences."""
    by_scope = {scope.name: sentences(scope) for scope in analysis.layout.main}
    paragraphs = paragraphs_by_scope(by_scope, named=len(by_scope) > 1)
    return paragraphs or ["That cannot be said for these answers. The tables say why."]


def value_and_bounds(interval: Interval) -> tuple[float, float, float]:
    """Return the fields for the columns `value`, `low` and `high`."""
    return interval.value, interval.low, interval.high
