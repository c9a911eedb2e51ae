"""`Topic`: one section of the report, with the tables of results that belong to it.

To add a section, define a `Topic` and list it in `sections.TOPICS`. Each table in `Topic.results`
becomes a CSV file, and an attribute of the object that the public function `analyze` returns.
Use `per_task_topic` for a section that answers the same question for each model and task.

In this file, a section's *question* is its title, and its *answer* is the opening paragraphs that
state the finding. Neither word refers to what the evaluated model was asked or said.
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

# Drawing is slow, and plots enlarge the HTML page, so there are two limits on their number.
# Only this many scopes of a section get plots.
MOST_ILLUSTRATED = 24
# If the report has more models than this, no scope gets plots of its own.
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
    """Maps each CSV table's name to a function that yields the header and then the rows.

    These functions must not draw plots.
    """


@dataclass(frozen=True)
class PerTaskCsv(Generic[Result]):
    """One CSV table of a topic. `per_task_topic` adds `model` and `task` as its first columns."""

    columns: str
    """The names of the other columns, separated by commas."""
    rows: Callable[[Result], Rows]
    """Turns the result for one model and task into rows, each with a value for every column."""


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
    """Make a topic from functions that compute and present the result for one model and task.

    Args:
        question: The section's title.
        text: The paragraphs that introduce the section.
        measure: Computes the result for one model and task, or None if the topic does not apply.
        sentences: Turns a result into the sentences that answer `question`. It must give at least
            one sentence.
        tables: Makes a result's tables for the HTML page.
        results: The topic's CSV tables, by name.
        plots: Draws a result's plots. None if the topic has no plots.
        summary: Gives one overall answer. It is called only if several scopes have a result. If
            `summary` is None, the section has only an answer for each scope.
        most_in_terminal: The section is also printed in the terminal if at most this many scopes
            have a result. Pass `math.inf` to always print it. By default it is never printed.
    """

    def section(analysis: Analysis) -> Section:
        # `by_task` calls `measure` for each model and task, drops None, and caches the results.
        result_by_scope = analysis.by_task(measure)
        scopes = list(result_by_scope)
        with_plots = scopes_with_plots(analysis, scopes)
        parts = []
        for scope, result in result_by_scope.items():
            part = Section(
                scope.name,
                answer=as_paragraph(sentences(scope, result)),
                tables=list(tables(scope, result)),
                plots=list(plots(scope, result)) if plots and scope in with_plots else [],
            )
            parts.append(part)
        overall_answer = None
        if summary and len(result_by_scope) > 1:
            overall_answer = list(summary(result_by_scope))
        # An answer names its scope if the report has several scopes, even if only one has a result.
        has_several_scopes = len(analysis.layout.tasks) > 1
        built = section_from_parts(question, text, parts, overall_answer, named=has_several_scopes)
        if len(parts) > MOST_PARAGRAPHS and not overall_answer:
            # The answers are too many to open the section, and have stayed in their subsections.
            built = replace(built, answer=[_pointer_to_subsections(scopes)])
        return replace(built, in_terminal=len(result_by_scope) <= most_in_terminal)

    def rows(table: PerTaskCsv[Result], analysis: Analysis) -> Rows:
        yield ["model", "task", *table.columns.split(",")]
        for scope, result in analysis.by_task(measure).items():
            for row in table.rows(result):
                yield [scope.model, scope.task, *row]

    return Topic(section, {name: partial(rows, table) for name, table in results.items()})


def _pointer_to_subsections(scopes: Sequence[Scope]) -> str:
    # The noun depends on how the scopes differ: "6 models", "6 tasks", "6 pairs of model and task".
    return f"Each of the {count_with_noun(scopes)} has its own answer below."


def section_from_parts(
    title: str,
    text: Sequence[str],
    parts: Sequence[Section],
    summary: Sequence[str] | None,
    *,
    named: bool,
) -> Section:
    """Put a section together from a subsection for each scope.

    The summary, if any, opens the section. Without one, the subsections' answers are moved to the
    top of the section, unless there are more than `MOST_PARAGRAPHS` of them.

    Args:
        title: The section's title.
        text: The paragraphs that introduce the section.
        parts: The subsections. If there are several, the HTML page shows them collapsed.
        summary: The paragraphs that answer the question over all scopes, or None for no summary.
        named: Whether each answer that is moved to the top starts with the name of its scope.
    """
    parts = [replace(part, folded=len(parts) > 1) for part in parts]
    answers = {part.title: part.answer for part in parts if part.answer}
    answers_stay_in_parts = bool(summary) or len(answers) > MOST_PARAGRAPHS
    if answers_stay_in_parts:
        return Section(title, text, parts=parts, answer=summary or [])
    parts = [replace(part, answer=[]) for part in parts]
    return Section(title, text, parts=parts, answer=paragraphs_by_scope(answers, named=named))


def as_paragraph(sentences: Iterable[str]) -> list[str]:
    """Join sentences into one paragraph. Return `[paragraph]`, or `[]` if there is no text."""
    text = " ".join(sentences)
    return [text] if text else []


def scopes_with_plots(analysis: Analysis, scopes: Sequence[Scope]) -> Sequence[Scope]:
    """Choose the scopes of a section for which plots are drawn."""
    all_scopes = analysis.layout.tasks  # One scope for each model and task.
    n_models = len({scope.model for scope in all_scopes})
    return scopes[:MOST_ILLUSTRATED] if n_models <= MOST_ILLUSTRATED_MODELS else []


def value_and_bounds(interval: Interval) -> tuple[float, float, float]:
    """Return an estimate and its confidence interval as three fields of a CSV row."""
    return interval.value, interval.low, interval.high
