"""A part of the report that asks one question of each model and task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import Plot, ReportTable, Section, answers_by_scope

# Drawing is slow and the page must stay small, so only this many tables get figures.
MOST_ILLUSTRATED = 24
T = TypeVar("T")
Rows = Iterable[Sequence[str | float | None]]


@dataclass(frozen=True)
class Topic(Generic[T]):
    """How one model and task's figures, a `T`, are measured, worded, tabled, drawn and saved."""

    question: str
    text: Sequence[str]
    measure: Callable[[Scope], T | None]
    answer: Callable[[Scope, T], Iterable[str]]
    grids: Callable[[Scope, T], Iterable[ReportTable]]
    files: Mapping[str, tuple[str, Callable[[T], Rows]]]
    """By name, a CSV file's columns after `model,task`, and its rows."""
    pictures: Callable[[Scope, T], Iterable[Plot]] = lambda _scope, _figures: ()
    most_in_terminal: float = 0
    """With no more models and tasks than this, the terminal has the answer too."""

    def section(self, analysis: Analysis) -> Section:
        found, parts = analysis.by_task(self.measure), []
        for number, (scope, one) in enumerate(found.items()):
            pictures = [*self.pictures(scope, one)] if number < MOST_ILLUSTRATED else []
            grids = [*self.grids(scope, one)]
            parts.append(Section(scope.name, (), grids, pictures, folded=len(found) > 1))
        sentences = {scope.name: self.answer(scope, one) for scope, one in found.items()}
        answer = answers_by_scope(sentences, named=len(analysis.layout.tasks) > 1)
        is_brief = len(found) <= self.most_in_terminal
        return Section(self.question, self.text, parts=parts, answer=answer, in_terminal=is_brief)

    def rows(self, file: str, analysis: Analysis) -> Rows:
        columns, rows_of = self.files[file]
        yield ["model", "task", *columns.split(",")]
        for scope, one in analysis.by_task(self.measure).items():
            yield from ([scope.model, scope.task, *row] for row in rows_of(one))


def figures_of(one: Interval) -> tuple[float, float, float]:
    """For the columns `value,low,high`."""
    return one.value, one.low, one.high
