"""`Topic`: one section of the report, with the tables of results that belong to it.

To add a section, define a `Topic` and list it in `sections.TOPICS`. Each of its `results` then is a
CSV file of the report, and an attribute of what `analyze` returns. A section that asks one question
of each model and task is easiest made with `per_task_topic`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, TypeVar

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import (
    MOST_PARAGRAPHS,
    Plot,
    ReportTable,
    Section,
    paragraphs_by_scope,
)
from lm_eval_uspace.report.content.tallies import count_with_noun

# Drawing is slow and the page must stay small, so only this many scopes of a section get plots.
MOST_ILLUSTRATED = 24
# With more models than this, the plots for single models are left out altogether.
MOST_ILLUSTRATED_MODELS = 8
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
class PerTaskCsv(Generic[Result]):
    """One CSV table of a `per_task_topic`, which puts the columns `model` and `task` in front."""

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
    results: Mapping[str, PerTaskCsv[Result]],
    plots: Callable[[Scope, Result], Iterable[Plot]] | None = None,
    summary: Callable[[Mapping[Scope, Result]], Iterable[str]] | None = None,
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
        summary: Answers the question over the results of several models or tasks.
        most_in_terminal: The terminal prints the answer too if there are at most this many results.
    """

    def section(analysis: Analysis) -> Section:
        # The result for each model and task that has one. It is computed once, and then kept.
        result_by_scope = analysis.by_task(measure)
        with_plots = scopes_with_plots(analysis, list(result_by_scope))
        parts = []
        for scope, result in result_by_scope.items():
            part = Section(
                scope.name,
                answer=as_paragraph(sentences(scope, result)),
                tables=list(tables(scope, result)),
                plots=list(plots(scope, result)) if plots and scope in with_plots else [],
            )
            parts.append(part)
        overall = None
        if summary and len(result_by_scope) > 1:
            overall = list(summary(result_by_scope))
        built = section_from_parts(
            question, text, parts, overall, named=len(analysis.layout.tasks) > 1
        )
        if len(parts) > MOST_PARAGRAPHS and not overall:
            pointer = f"Each of the {count_with_noun(result_by_scope)} has its own answer below."
            built = replace(built, answer=[pointer])
        # With the default of 0, no section that has a result is printed.
        return replace(built, in_terminal=len(result_by_scope) <= most_in_terminal)

    def rows(table: PerTaskCsv[Result], analysis: Analysis) -> Rows:
        yield ["model", "task", *table.columns.split(",")]
        for scope, result in analysis.by_task(measure).items():
            for row in table.rows(result):
                yield [scope.model, scope.task, *row]

    return Topic(section, {name: partial(rows, table) for name, table in results.items()})


def section_from_parts(
    title: str,
    text: Sequence[str],
    parts: Sequence[Section],
    summary: Sequence[str] | None,
    *,
    named: bool,
) -> Section:
    """Put a section together from a subsection for each scope.

    With a summary, the section opens with that, and each subsection keeps its own answer. Without
    one, the subsections' answers move up to open the section, if they are few.

    Args:
        title: The section's title.
        text: The paragraphs that introduce the section.
        parts: The subsections. If there are several, they are folded.
        summary: The paragraphs that answer the question over all scopes.
        named: Whether an answer that moves up must start with the name of its scope.
    """
    parts = [replace(part, folded=len(parts) > 1) for part in parts]
    answers = {part.title: part.answer for part in parts if part.answer}
    if summary or len(answers) > MOST_PARAGRAPHS:
        return Section(title, text, parts=parts, answer=summary or [])
    parts = [replace(part, answer=[]) for part in parts]
    return Section(title, text, parts=parts, answer=paragraphs_by_scope(answers, named=named))


def as_paragraph(sentences: Iterable[str]) -> list[str]:
    """Join sentences into a list of one paragraph, or of none if there is no sentence."""
    text = " ".join(sentences)
    return [text] if text else []


def scopes_with_plots(analysis: Analysis, scopes: Sequence[Scope]) -> Sequence[Scope]:
    """Return those of a section's scopes that get drawn plots."""
    n_models = len({scope.model for scope in analysis.layout.tasks})
    return scopes[:MOST_ILLUSTRATED] if n_models <= MOST_ILLUSTRATED_MODELS else []


def value_and_bounds(interval: Interval) -> tuple[float, float, float]:
    """Return the fields for the columns `value`, `low` and `high`."""
    return interval.value, interval.low, interval.high
