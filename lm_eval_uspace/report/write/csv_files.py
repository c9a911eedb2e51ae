"""The report's numbers in full precision, with metrics in 0..1 and a blank where undefined."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from lm_eval_uspace.analysis.numbers.agreement import answers_of, is_disputed
from lm_eval_uspace.analysis.numbers.analysis import Analysis, Subset
from lm_eval_uspace.analysis.numbers.comparisons import Compared
from lm_eval_uspace.analysis.numbers.decisions import RISKS
from lm_eval_uspace.analysis.numbers.estimates import (
    ACCURACIES,
    ANSWERS,
    AUROC_ALL,
    DROPS,
    RANDOM_AUPRC,
)
from lm_eval_uspace.analysis.scored import FORCED, MISSING, TASK_CORRECT, ScoredCell, score_names
from lm_eval_uspace.analysis.stats.arrays import METRICS
from lm_eval_uspace.data.tables.csv_text import guarded
from lm_eval_uspace.grading.labels import REPORTED

ANSWERS_FILE = "answers.csv"
Rows = Iterator[Sequence[str | float | None]]


class Verbatim(str):
    """A numeral as the user typed it, which a leading minus does not make a formula."""


def csv_text(rows: Rows, delimiter: str = ",") -> str:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([*map(_field, row)] for row in rows)
    return buffer.getvalue()


def _field(value: str | float | None) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Verbatim) else guarded(value)
    return "" if value is None or math.isnan(value) else str(value)


def item_rows(cells: list[ScoredCell]) -> Rows:
    names = [name for name in score_names(cells) if name != "length"]
    has_forced = any(cell.n_forced for cell in cells)
    has_judged = any(cell.judged is not None for cell in cells)
    marks = [FORCED] * has_forced + [TASK_CORRECT] * has_judged
    has_repeats = any(len(set(c.questions)) < len(c.ids) for c in cells if c.questions)
    marks += ["question"] * has_repeats
    yield ["model", "task", "seed", "id", "status", "correct", "length", *names, *marks]
    for cell in cells:
        columns = [cell.scores[name].tolist() if name in cell.scores else None for name in names]
        for i, (id_, length) in enumerate(zip(cell.ids, cell.length.tolist(), strict=True)):
            correct = int(not cell.wrong[i]) if cell.scored[i] else None
            head = [cell.model, cell.task, cell.seed, id_, cell.status[i], correct]
            whole = int(length) if length.is_integer() else length
            values = [column[i] if column else None for column in columns]
            forced = [int(cell.forced is not None and cell.forced[i])] if has_forced else []
            is_judged = cell.scored[i] or (cell.judged is not None and cell.judged[i])
            by_task = [int(not cell.wrong[i]) if is_judged else None] if has_judged else []
            question = [cell.questions[i] if cell.questions else None] if has_repeats else []
            yield [*head, whole, *values, *forced, *by_task, *question]
        for id_ in cell.missing:
            yield [
                cell.model,
                cell.task,
                cell.seed,
                id_,
                MISSING,
                *[None] * (2 + len(names + marks)),
            ]


def _keys(names: list[str], metrics: Sequence[str]) -> list[tuple[str, str]]:
    per_score = [(name, metric) for name in names for metric in metrics]
    return [(ANSWERS, metric) for metric in ACCURACIES] + per_score


def _metrics(analysis: Analysis) -> Rows:
    yield ["model", "task", "seed", "score", "metric", "value", "low", "high", "n", "n_in_bins"]
    for cell in [cell for cell in analysis.cells if cell.ids]:
        for score, metric in _keys(score_names([cell]), (*METRICS, RANDOM_AUPRC, AUROC_ALL)):
            found = analysis.estimates.of([cell], score, metric)
            one = found.interval
            figures = [one.value, one.low, one.high, one.n, found.in_bins]
            yield [cell.model, cell.task, cell.seed, score, metric, *figures]


def _averages(analysis: Analysis) -> Rows:
    views = {
        "own": Subset(analysis.layout.every, analysis.estimates, []),
        "like_for_like": analysis.like_for_like,
        "unforced": analysis.unforced,
        "with_truncated": analysis.with_truncated,
    }
    return _views("items", views)


def _views(column: str, views: dict[str, Subset]) -> Rows:
    figures = ["value", "low", "high", "sd", "n", "cells"]
    yield ["model", "task", column, "score", "metric", *figures, "note", "n_in_bins"]
    for items, view in views.items():
        for scope in view.scopes:
            note = f"Set apart: {scope.apart}." if scope.apart else " ".join(scope.remarks)
            for score, metric in _keys(scope.scores, (*METRICS, RANDOM_AUPRC, *DROPS, AUROC_ALL)):
                found = view.estimates.of(scope.cells, score, metric)
                one, head = found.interval, [scope.model, scope.task, items, score, metric]
                yield [
                    *head,
                    one.value,
                    one.low,
                    one.high,
                    found.sd,
                    one.n,
                    found.cells,
                    note,
                    found.in_bins,
                ]


def _comparisons(compared: Iterable[Compared]) -> Rows:
    figures = ["difference", "low", "high", "level", "n"]
    others = [f"{name}_with_truncated" for name in figures[:3]]
    yield [
        "model",
        "task",
        "family",
        "first",
        "second",
        "metric",
        *figures,
        "verdict",
        "reason",
        *others,
    ]
    for one in compared:
        pair, result = one.pair, one.result
        other = one.with_truncated or result
        yield [
            *(one.scope.model, one.scope.task, one.family.name),
            *(pair.first, pair.second, pair.metric),
            *(result.difference, result.low, result.high, result.level, result.n),
            *(result.verdict, result.reason, other.difference, other.low, other.high),
        ]


def _budgets(analysis: Analysis) -> Rows:
    yield ["model", "task", "budget", "n", "kept", "accuracy", "score", "auroc"]
    for scope, curve in analysis.curves.items():
        for point in curve:
            head = [scope.model, scope.task, point.budget, point.n, point.kept, point.accuracy]
            yield from ([*head, name, value] for name, value in point.aurocs.items())


def _risks(analysis: Analysis) -> Rows:
    yield ["model", "task", "score", "risk", "kept"]
    for scope, decision in analysis.decisions.items():
        for name, shares in decision.kept.items():
            for risk, share in zip(RISKS, shares, strict=True):
                yield [scope.model, scope.task, name, risk, share]


def _calibration(analysis: Analysis) -> Rows:
    yield ["model", "task", "n", "stated", "observed", "brier", "calibration_error"]
    for scope, decision in analysis.decisions.items():
        if found := decision.reliability:
            for point in zip(found.n.tolist(), found.stated, found.observed, strict=True):
                yield [scope.model, scope.task, *point, found.brier, found.error]


def _answers(analysis: Analysis) -> Rows:
    yield ["model", "task", "seed", "id", "question", "gold", "answer", "correct", REPORTED]
    for cell in analysis.cells:
        for i, one in enumerate(answers_of(cell)):
            correct = int(not cell.wrong[i]) if cell.scored[i] else None
            names = [cell.model, cell.task, cell.seed, one.id]
            yield [*names, one.question, one.gold, one.text, correct, correct]


def _disputes(analysis: Analysis) -> Rows:
    yield ["model", "task", "seed", "id", "question", "gold", "answer", "rule", "verdict", "reason"]
    for cell in analysis.cells:
        for one in filter(is_disputed, answers_of(cell)):
            head = [cell.model, cell.task, cell.seed, one.id, one.question, one.gold, one.text]
            for rule, said in one.outcomes.items():
                yield [
                    *head,
                    rule,
                    None if said.correct is None else int(said.correct),
                    said.reason,
                ]


CSV_FILES: dict[str, Callable[[Analysis], Rows]] = {
    "items.csv": lambda analysis: item_rows(analysis.cells),
    "metrics.csv": _metrics,
    "averages.csv": _averages,
    "comparisons.csv": lambda analysis: _comparisons([*analysis.comparisons, *analysis.lens]),
    "best.csv": lambda analysis: _comparisons(
        b.against_length for b in analysis.best.values() if b
    ),
    "budgets.csv": _budgets,
    "risks.csv": _risks,
    "calibration.csv": _calibration,
    ANSWERS_FILE: _answers,
    "disputes.csv": _disputes,
    "rules.csv": lambda analysis: _views("rule", analysis.by_rule),
}
