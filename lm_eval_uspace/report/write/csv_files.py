"""The report's numbers in full precision, with metrics in 0..1 and a blank where undefined."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from lm_eval_uspace.analysis.numbers.agreement import is_disputed
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.estimates import (
    ACCURACIES,
    ANSWERS,
    AUROC_ALL,
    DROPS,
    RANDOM_AUPRC,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import (
    FORCED,
    PREDICTION,
    SHARES,
    TASK_CORRECT,
    ScoredCell,
    score_names,
)
from lm_eval_uspace.analysis.stats.arrays import METRICS, Bools
from lm_eval_uspace.data.tables.csv_text import guarded
from lm_eval_uspace.grading.labels import REPORTED
from lm_eval_uspace.report.content.sections import TOPICS
from lm_eval_uspace.report.content.topic import Rows, figures_of
from lm_eval_uspace.store.trace import MISSING

ANSWERS_FILE = "answers.csv"


class Verbatim(str):
    """A numeral as the user typed it, which a leading minus does not make a formula."""


def csv_file(name: str, analysis: Analysis) -> str:
    text = csv_text(CSV_FILES[name](analysis))
    # Without this mark Excel reads a CSV file in the system's old encoding.
    return "\ufeff" + text if name == ANSWERS_FILE and not text.isascii() else text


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
    names += [FORCED] * any(cell.forced.any() for cell in cells)
    names += [TASK_CORRECT] * any(cell.judged.any() for cell in cells)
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

    others = {name: own for name, own in cell.columns.items() if name in (PREDICTION, *SHARES)}
    return {
        FORCED: cell.forced.astype(int).tolist(),
        TASK_CORRECT: verdicts(cell.scored | cell.judged),
        **{name: own.tolist() for name, own in (cell.scores | others).items()},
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
            one = analysis.layout.estimates.of([cell], score, metric)
            figures = [*figures_of(one), one.n, one.in_bins]
            yield [cell.model, cell.task, cell.seed, score, metric, *figures]


def _averages(analysis: Analysis) -> Rows:
    subsets = {name: layout.by_model for name, layout in analysis.subsets.items()}
    return _views("items", {"own": analysis.layout.every, **subsets})


def _rules(analysis: Analysis) -> Rows:
    return _views("rule", {rule: layout.by_model for rule, layout in analysis.by_rule.items()})


def _views(column: str, views: dict[str, list[Scope]]) -> Rows:
    yield f"model,task,{column},score,metric,value,low,high,sd,n,cells,note,n_in_bins".split(",")
    for view, scopes in views.items():
        for scope in scopes:
            note = f"Set apart: {scope.apart}." if scope.apart else " ".join(scope.remarks)
            for score, metric in _keys(scope.scores, (*METRICS, RANDOM_AUPRC, *DROPS, AUROC_ALL)):
                one, head = scope.estimate(score, metric), [scope.model, scope.task, view]
                figures = [*figures_of(one), one.sd, one.n, one.cells]
                yield [*head, score, metric, *figures, note, one.in_bins]


def _comparisons(compared: Iterable[ScoreComparison]) -> Rows:
    figures = ["difference", "low", "high", "level", "n"]
    others = [f"{name}_with_truncated" for name in figures[:3]]
    names = ["model", "task", "family", "first", "second", "metric"]
    yield [*names, *figures, "verdict", "reason", *others]
    for one in compared:
        pair, result = one.pair, one.result
        other = one.with_truncated or result
        yield [
            *(one.scope.model, one.scope.task, one.family.name),
            *(pair.first, pair.second, pair.metric),
            *(result.difference, result.low, result.high, result.level, result.n),
            *(result.verdict, result.reason, other.difference, other.low, other.high),
        ]


def _answers(analysis: Analysis) -> Rows:
    yield ["model", "task", "seed", "id", "question", "gold", "answer", "correct", REPORTED]
    for cell in analysis.cells:
        for i, one in enumerate(cell.answers):
            correct = int(not cell.wrong[i]) if cell.scored[i] else None
            yield [cell.model, cell.task, cell.seed, one.item.id, *one.texts, correct, correct]


def _disputes(analysis: Analysis) -> Rows:
    yield ["model", "task", "seed", "id", "question", "gold", "answer", "rule", "verdict", "reason"]
    for cell in analysis.cells:
        for one in filter(is_disputed, cell.answers):
            head = [cell.model, cell.task, cell.seed, one.item.id, *one.texts]
            for rule, said in one.verdicts.items():
                verdict = None if said.correct is None else int(said.correct)
                yield [*head, rule, verdict, said.reason]


def _models(analysis: Analysis) -> Rows:
    yield ["task", "score", "metric", "value", "low", "high", "n"]
    for task, gaps in analysis.paired.gaps.items() if analysis.paired else ():
        for (score, metric), one in gaps.items():
            yield [task, score, metric, *figures_of(one), one.n]


CSV_FILES: dict[str, Callable[[Analysis], Rows]] = {
    "items.csv": lambda analysis: item_rows(analysis.cells),
    "metrics.csv": _metrics,
    "averages.csv": _averages,
    "comparisons.csv": lambda analysis: _comparisons([*analysis.comparisons, *analysis.lens]),
    "best.csv": lambda analysis: _comparisons(
        b.against_length for b in analysis.best.values() if b
    ),
    "models.csv": _models,
    **{name: partial(topic.rows, name) for topic in TOPICS for name in topic.files},
    ANSWERS_FILE: _answers,
    "disputes.csv": _disputes,
    "rules.csv": _rules,
}
