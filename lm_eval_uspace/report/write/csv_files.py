"""The report's numbers in full precision, with metrics in 0..1 and a blank where undefined."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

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
from lm_eval_uspace.analysis.scored import (
    FORCED,
    MISSING,
    PREDICTION,
    SHARES,
    TASK_CORRECT,
    ScoredCell,
    score_names,
)
from lm_eval_uspace.analysis.stats.arrays import METRICS, Bools
from lm_eval_uspace.analysis.stats.intervals import Interval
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
    """A column is there if any cell has it."""
    columns = {cell: _item_columns(cell) for cell in cells}
    names = [*score_names(cells), PREDICTION, *SHARES]
    names += [FORCED] * any(cell.n_forced for cell in cells)
    names += [TASK_CORRECT] * any(cell.judged is not None for cell in cells)
    names += ["question"] * any(len(set(c.questions)) < len(c.ids) for c in cells if c.questions)
    names = [name for name in names if any(name in own for own in columns.values())]
    names = ["id", "status", "correct", "length", *(name for name in names if name != "length")]
    yield ["model", "task", "seed", *names]
    for cell, own in columns.items():
        head, blank = [cell.model, cell.task, cell.seed], [None] * len(cell.ids)
        for values in zip(*(own.get(name, blank) for name in names), strict=True):
            yield [*head, *values]
        for id_ in cell.missing:
            yield [*head, id_, MISSING, *[None] * (len(names) - 2)]


def _item_columns(cell: ScoredCell) -> dict[str, list]:
    def verdicts(is_known: Bools) -> list[int | None]:
        return np.where(is_known, (~cell.wrong).astype(int), np.array(None)).tolist()

    is_judged = cell.scored if cell.judged is None else cell.scored | cell.judged
    forced = np.zeros(len(cell.ids)) if cell.forced is None else cell.forced
    return {
        FORCED: forced.astype(int).tolist(),
        TASK_CORRECT: verdicts(is_judged),
        **{
            name: own.tolist()
            for name, own in (cell.scores | cell.columns).items()
            if own.ndim == 1
        },
        "id": cell.ids,
        "status": cell.status.tolist(),
        "correct": verdicts(cell.scored),
        "length": [int(one) if one.is_integer() else one for one in cell.length.tolist()],
        "question": list(cell.questions or [""] * len(cell.ids)),
    }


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


def _figures(one: Interval) -> list[float]:
    return [one.value, one.low, one.high]


def _models(analysis: Analysis) -> Rows:
    yield ["task", "score", "metric", "value", "low", "high", "n"]
    for task, gaps in analysis.paired.gaps.items() if analysis.paired else ():
        for (score, metric), one in gaps.items():
            yield [task, score, metric, *_figures(one), one.n]


def _votes(analysis: Analysis) -> Rows:
    yield ["model", "task", "method", "k", "value", "low", "high", "tokens"]
    for scope, votes in analysis.votes.items():
        for (method, k), one in votes.accuracy.items():
            yield [scope.model, scope.task, method, k, *_figures(one), votes.tokens[k]]


def _within(analysis: Analysis) -> Rows:
    yield ["model", "task", "score", "value", "low", "high", "n"]
    for scope, by_score in analysis.within.items():
        for name, one in by_score.items():
            yield [scope.model, scope.task, name, *_figures(one), one.n]


def _kinds(analysis: Analysis) -> Rows:
    yield ["model", "task", "kind", "answers", "tenth", "value", "low", "high", "n"]
    for scope, kinds in analysis.kinds.items():
        for (kind, verdict, tenth), one in kinds.along.items():
            yield [scope.model, scope.task, kind, verdict, tenth, *_figures(one), one.n]


def _layers(analysis: Analysis) -> Rows:
    yield ["model", "task", "block", "score", "metric", "value", "low", "high"]
    for scope, layers in analysis.layers.items():
        for (block, score, metric), one in layers.figures.items():
            yield [scope.model, scope.task, block, score, metric, *_figures(one)]


def _padding(analysis: Analysis) -> Rows:
    yield ["model", "task", "tokens", "score", "value", "low", "high"]
    for scope, padding in analysis.padding.items():
        for (tokens, score), one in padding.items():
            yield [scope.model, scope.task, tokens, score, *_figures(one)]


CSV_FILES: dict[str, Callable[[Analysis], Rows]] = {
    "items.csv": lambda analysis: item_rows(analysis.cells),
    "metrics.csv": _metrics,
    "averages.csv": _averages,
    "comparisons.csv": lambda analysis: _comparisons([*analysis.comparisons, *analysis.lens]),
    "best.csv": lambda analysis: _comparisons(
        b.against_length for b in analysis.best.values() if b
    ),
    "models.csv": _models,
    "votes.csv": _votes,
    "within.csv": _within,
    "kinds.csv": _kinds,
    "layers.csv": _layers,
    "padding.csv": _padding,
    "budgets.csv": _budgets,
    "risks.csv": _risks,
    "calibration.csv": _calibration,
    ANSWERS_FILE: _answers,
    "disputes.csv": _disputes,
    "rules.csv": lambda analysis: _views("rule", analysis.by_rule),
}
