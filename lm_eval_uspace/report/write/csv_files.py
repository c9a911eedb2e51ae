"""The report's CSV files, which hold its numbers in full precision.

Metrics lie between 0 and 1, and are blank where they are undefined. `CSV_FILES`, at the end, maps
each file's name to a function that yields its header and its rows. docs/report.md describes the
columns. `ANSWERS` takes the place of a score for metrics of the answers themselves: accuracy.
"""

import csv
import io
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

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
from lm_eval_uspace.data.tables.csv_text import escape_formula
from lm_eval_uspace.grading.labels import REPORTED_COLUMN
from lm_eval_uspace.report.content.sections import TOPICS
from lm_eval_uspace.report.content.topic import Rows, value_and_bounds
from lm_eval_uspace.store.trace import MISSING

ANSWERS_FILE = "answers.csv"
_BYTE_ORDER_MARK = "\ufeff"


class Verbatim(str):
    """Text that is written without the guard against spreadsheet formulas.

    Use it for a number as the user typed it, whose leading minus does not make it a formula.
    """


def csv_file(name: str, analysis: Analysis) -> str:
    """Return the text of one of `CSV_FILES`."""
    text = csv_text(CSV_FILES[name](analysis))
    # People label this file in Excel, which without the mark reads it in a legacy encoding.
    if name == ANSWERS_FILE and not text.isascii():
        return _BYTE_ORDER_MARK + text
    return text


def csv_text(rows: Rows, delimiter: str = ",") -> str:
    """Format rows as CSV, with text guarded so that a spreadsheet does not run it as a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter)
    for row in rows:
        writer.writerow([_format_field(value) for value in row])
    return buffer.getvalue()


def _format_field(value: str | float | None) -> str:
    if isinstance(value, Verbatim):
        return value
    if isinstance(value, str):
        return escape_formula(value)
    if value is None or math.isnan(value):
        return ""
    return str(value)


def item_rows(cells: list[ScoredCell]) -> Rows:
    """Yield a score table of these cells, with a row for each answer and for each missing one.

    The table has a column if any cell has it. The other cells leave it blank.
    """
    columns_by_cell = {cell: _item_columns(cell) for cell in cells}
    optional_names = [*score_names(cells), PREDICTION, *SHARES]
    if any(cell.forced.any() for cell in cells):
        optional_names.append(FORCED)
    if any(cell.judged.any() for cell in cells):
        optional_names.append(TASK_CORRECT)
    if any(_repeats_a_question(cell) for cell in cells):
        optional_names.append("question")
    names = ["id", "status", "correct", "length"]
    for name in optional_names:
        if name != "length" and any(name in columns for columns in columns_by_cell.values()):
            names.append(name)

    yield ["model", "task", "seed", *names]
    for cell, columns in columns_by_cell.items():
        cell_fields = [cell.model, cell.task, cell.seed]
        blank_column = [None] * len(cell.ids)
        ordered_columns = [columns.get(name, blank_column) for name in names]
        for values in zip(*ordered_columns, strict=True):
            yield [*cell_fields, *values]
        blanks = [None] * (len(names) - 2)  # A missing answer has only an id and a status.
        for item_id in cell.missing:
            yield [*cell_fields, item_id, MISSING, *blanks]


def _repeats_a_question(cell: ScoredCell) -> bool:
    """Return whether several of a cell's items ask the same question."""
    if not cell.questions:
        return False
    return len(set(cell.questions)) < len(cell.ids)


def _item_columns(cell: ScoredCell) -> dict[str, list]:
    """Return every column that `item_rows` can write for a cell, by name."""
    columns: dict[str, list] = {
        FORCED: cell.forced.astype(int).tolist(),
        TASK_CORRECT: _correct_column(cell, has_verdict=cell.scored | cell.judged),
    }
    for name, values in cell.scores.items():
        columns[name] = values.tolist()
    for name in (PREDICTION, *SHARES):
        if name in cell.columns:
            columns[name] = cell.columns[name].tolist()
    columns["id"] = cell.ids
    columns["status"] = cell.status.tolist()
    columns["correct"] = _correct_column(cell, has_verdict=cell.scored)
    columns["length"] = [
        int(length) if length.is_integer() else length for length in cell.length.tolist()
    ]
    columns["question"] = list(cell.questions or [""] * len(cell.ids))
    return columns


def _correct_column(cell: ScoredCell, has_verdict: Bools) -> list[int | None]:
    """Return 1 for each right answer, 0 for each wrong one, and None where there is no verdict."""
    pairs = zip(cell.wrong.tolist(), has_verdict.tolist(), strict=True)
    return [int(not wrong) if is_known else None for wrong, is_known in pairs]


def _score_metric_pairs(names: list[str], metrics: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (score, metric) of each row: first the accuracies, then each score's metrics."""
    accuracies = [(ANSWERS, metric) for metric in ACCURACIES]
    return accuracies + list(product(names, metrics))


def _metric_rows(analysis: Analysis) -> Rows:
    """Yield every metric of every single cell."""
    yield ["model", "task", "seed", "score", "metric", "value", "low", "high", "n", "n_in_bins"]
    metrics = (*METRICS, RANDOM_AUPRC, AUROC_ALL)
    for cell in analysis.cells:
        if not cell.ids:
            continue
        for score, metric in _score_metric_pairs(score_names([cell]), metrics):
            estimate = analysis.layout.estimates.of([cell], score, metric)
            numbers = [*value_and_bounds(estimate), estimate.n, estimate.in_bins]
            yield [cell.model, cell.task, cell.seed, score, metric, *numbers]


def _average_rows(analysis: Analysis) -> Rows:
    """Yield every scope's averages on its own items, and each model's on each subset of them."""
    groups = {"own": analysis.layout.every}
    for name, layout in analysis.subsets.items():
        groups[name] = layout.by_model
    return _scope_rows("items", groups)


def _rule_rows(analysis: Analysis) -> Rows:
    """Yield each model's averages under each other grading rule."""
    groups = {rule: layout.by_model for rule, layout in analysis.by_rule.items()}
    return _scope_rows("rule", groups)


def _scope_rows(group_column: str, groups: dict[str, list[Scope]]) -> Rows:
    """Yield every metric of some groups of scopes, with the group's name in `group_column`."""
    header = f"model,task,{group_column},score,metric,value,low,high,sd,n,cells,note,n_in_bins"
    yield header.split(",")
    metrics = (*METRICS, RANDOM_AUPRC, *DROPS, AUROC_ALL)
    for group, scopes in groups.items():
        for scope in scopes:
            note = f"Set apart: {scope.apart}." if scope.apart else " ".join(scope.remarks)
            for score, metric in _score_metric_pairs(scope.scores, metrics):
                estimate = scope.estimate(score, metric)
                names = [scope.model, scope.task, group, score, metric]
                numbers = [*value_and_bounds(estimate), estimate.sd, estimate.n, estimate.cells]
                yield [*names, *numbers, note, estimate.in_bins]


def _comparison_rows(comparisons: Iterable[ScoreComparison]) -> Rows:
    """Yield a row for each paired comparison of two scores."""
    header = ["model", "task", "family", "first", "second", "metric"]
    header += ["difference", "low", "high", "level", "n", "verdict", "reason"]
    header += ["difference_with_truncated", "low_with_truncated", "high_with_truncated"]
    yield header
    for comparison in comparisons:
        scope = comparison.scope
        pair = comparison.pair
        result = comparison.result
        with_truncated = comparison.with_truncated or result  # The same, if none is truncated.
        row: list[str | float | None] = [scope.model, scope.task, comparison.family.name]
        row += [pair.first, pair.second, pair.metric]
        row += [result.difference, result.low, result.high, result.level, result.n]
        row += [result.verdict, result.reason]
        row += [with_truncated.difference, with_truncated.low, with_truncated.high]
        yield row


def _best_score_rows(analysis: Analysis) -> Rows:
    """Yield the comparison of each scope's best score with length."""
    return _comparison_rows(ranking.against_length for ranking in analysis.best.values() if ranking)


def _answer_rows(analysis: Analysis) -> Rows:
    """Yield each answer's texts and its verdict, for a person to label.

    The verdict is written twice. The person edits `correct`, and `REPORTED_COLUMN` shows what
    changed.
    """
    yield ["model", "task", "seed", "id", "question", "gold", "answer", "correct", REPORTED_COLUMN]
    for cell in analysis.cells:
        for row, answer in enumerate(cell.answers):
            correct = int(not cell.wrong[row]) if cell.scored[row] else None
            yield [
                cell.model,
                cell.task,
                cell.seed,
                answer.item.id,
                *answer.texts,
                correct,
                correct,
            ]


def _dispute_rows(analysis: Analysis) -> Rows:
    """Yield each rule's verdict on each answer on which the rules differ."""
    yield ["model", "task", "seed", "id", "question", "gold", "answer", "rule", "verdict", "reason"]
    for cell in analysis.cells:
        for answer in filter(is_disputed, cell.answers):
            answer_fields = [cell.model, cell.task, cell.seed, answer.item.id, *answer.texts]
            for rule, verdict in answer.verdicts.items():
                correct = None if verdict.correct is None else int(verdict.correct)
                yield [*answer_fields, rule, correct, verdict.reason]


def _model_gap_rows(analysis: Analysis) -> Rows:
    """Yield the differences between the two models of `--compare-models`."""
    yield ["task", "score", "metric", "value", "low", "high", "n"]
    if not analysis.paired:
        return
    for task, gaps in analysis.paired.gaps.items():
        for (score, metric), gap in gaps.items():
            yield [task, score, metric, *value_and_bounds(gap), gap.n]


def _topic_files() -> dict[str, Callable[[Analysis], Rows]]:
    """Return the files that the report's topics define, in the form of `CSV_FILES`."""
    files: dict[str, Callable[[Analysis], Rows]] = {}
    for topic in TOPICS:
        for name in topic.files:
            files[name] = partial(topic.csv_rows, name)
    return files


CSV_FILES: dict[str, Callable[[Analysis], Rows]] = {
    "items.csv": lambda analysis: item_rows(analysis.cells),
    "metrics.csv": _metric_rows,
    "averages.csv": _average_rows,
    "comparisons.csv": lambda analysis: _comparison_rows([*analysis.comparisons, *analysis.lens]),
    "best.csv": _best_score_rows,
    "models.csv": _model_gap_rows,
    **_topic_files(),
    ANSWERS_FILE: _answer_rows,
    "disputes.csv": _dispute_rows,
    "rules.csv": _rule_rows,
}
