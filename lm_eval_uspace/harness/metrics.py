"""lm-eval's filters and aggregations for our tasks, which fill its table of results.

lm-eval passes a task's answers through each *filter*, which gives some values for each answer, and
then *aggregates* each of those values over all answers and processes. Our filters take the values
from an `AnswerTable`, so the same answers count here as in the report. There is one filter for the
accuracy and the statuses, and one for each score.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from lm_eval.api.filter import Filter

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.run_cell import read_cell
from lm_eval_uspace.analysis.stats import Interval, interval
from lm_eval_uspace.analysis.stats.bins import collapsed_bins_note
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.harness.request import HarnessAnswer
from lm_eval_uspace.scores.registry import all_scores
from lm_eval_uspace.scores.reserved_names import LM_EVAL_NAMES
from lm_eval_uspace.store.trace import MAX_MISSING_SHARE, MISSING, STATUSES
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

ANSWERS_FILTER = "answers"
"""The name of the filter that gives the accuracy and the statuses."""
RANKING_METRICS = ("auroc", "auroc_lc", "auroc_bal")
"""The raw AUROC, the AUROC under length control, and the AUROC under the balanced control."""
SHARES = ("acc", "acc_paper", "acc_all", *columns.ALL_STATUSES, "grader_failed", "forced")
"""The results that are a share of the answers.

For each result, an answer has the value True or False, or None if the answer is left out.

- `acc` is the accuracy among the scored answers.
- `acc_paper` is the accuracy under the paper's grading rule.
- `acc_all` is the accuracy among the scored and the failed answers. Failed ones count as wrong.
- Each status, such as `truncated`, is the share of the answers that have this status.
- `grader_failed` is the share whose grading did not finish, for example because of a timeout.
- `forced` is the share whose thinking we ended at `think_budget`.
"""

ScorePoint = tuple[bool | None, float | None, float, str]
"""One answer as (is_wrong, score, length, question).

`is_wrong` is None if the answer is left out of the metrics. `score` is None if it is not finite.
`question` is a key that is equal for the answers to one question, which are resampled together.
"""
_NO_POINT: ScorePoint = (None, None, 0.0, "")


def answer_table_of(answers: Sequence[HarnessAnswer]) -> AnswerTable:
    """Grade and score this process's answers to one task, and store the verdicts.

    Every filter needs the same table, so it is built once and cached on the first answer.
    """
    first = answers[0]
    if first.table is None:
        ids = [answer.item_id for answer in answers]
        # `keep=True` stores the new verdicts.
        raw_cell = read_cell(parts=[first.cell], grader=first.grader, only=ids, keep=True)
        first.table = build_table([raw_cell])
    return first.table


class ScoreFilter(Filter):
    """Gives each answer's `ScorePoint` for one score.

    The point is repeated for every ranking metric: {"auroc": point, "auroc_stderr": point, ...}.
    """

    def __init__(self, score: str) -> None:
        self.score = score

    def apply(self, resps: Sequence[list[HarnessAnswer]], docs: object) -> list[Json]:
        answers = [responses[0] for responses in resps]  # Each request has one response.
        if not answers:
            return []
        (cell,) = answer_table_of(answers).cells
        values = cell.column(self.score).tolist()
        is_measured = cell.measured_rows  # A mask of the answers on which metrics are computed.
        points: dict[str, ScorePoint] = {}
        for row, question in enumerate(cell.rows[columns.QUESTION]):
            wrong = bool(cell.wrong[row]) if is_measured[row] else None
            value = values[row] if math.isfinite(values[row]) else None
            points[cell.ids[row]] = wrong, value, float(cell.length[row]), question
        names = [*RANKING_METRICS, *map(_stderr_name, RANKING_METRICS)]
        # A missing answer, such as one whose request failed, has no row in the cell.
        return [dict.fromkeys(names, points.get(answer.item_id, _NO_POINT)) for answer in answers]


class AnswerFilter(Filter):
    """Gives each answer's value (True, False or None) for the results in `SHARES`.

    Each value is repeated under the name of its standard error, as a pair (value, question).

    Three results are given only where they apply: `missing` if any answer is missing, `forced` if
    the run has a `think_budget`, and `acc_paper` if `is_benchmark` is True, which means that the
    task is one of the paper's.
    """

    def __init__(self, is_benchmark: bool = False) -> None:
        self.is_benchmark = is_benchmark

    def apply(self, resps: Sequence[list[HarnessAnswer]], docs: object) -> list[Json]:
        answers = [responses[0] for responses in resps]
        if not answers:
            return []
        table = answer_table_of(answers)
        (cell,) = table.cells
        # The table has a row for every answer. Its cell omits the missing answers, such as those
        # whose request failed, so each of the two needs its own index.
        table_row_of = {item_id: row for row, item_id in enumerate(table.rows[columns.ID])}
        cell_row_of = {item_id: row for row, item_id in enumerate(cell.ids)}
        statuses = table.rows[columns.STATUS].tolist()
        question_keys = table.rows[columns.QUESTION].tolist()
        forced = table.rows[columns.FORCED].tolist()
        # With many lacking answers, any accuracy would be biased, so all its values are None.
        reports_accuracy = not cell.lacks_many_answers
        reports_acc_all = reports_accuracy and cell.is_nearly_fully_graded
        results = []
        for answer in answers:
            table_row = table_row_of[answer.item_id]
            status = statuses[table_row]
            values: dict[str, bool | None] = {"acc": None, "acc_all": None}
            values |= {name: status == name for name in (*STATUSES, UNGRADED)}
            if cell.n_missing:
                values[MISSING] = status == MISSING
            if answer.cell.run.settings.think_budget:
                values["forced"] = forced[table_row]
            if self.is_benchmark:
                values["acc_paper"] = (
                    answer.verdict_under(PAPER_RULE).correct if reports_accuracy else None
                )
            values["grader_failed"] = False
            if status != MISSING:
                cell_row = cell_row_of[answer.item_id]
                verdict = cell.answers[cell_row].verdicts[cell.info.rule_in_use]
                # `problem` says why grading did not finish, such as a timeout. It is usually None.
                values["grader_failed"] = bool(verdict.problem)
                if reports_accuracy and cell.scored[cell_row]:
                    values["acc"] = not cell.wrong[cell_row]
                if reports_acc_all and not cell.undecided[cell_row]:
                    values["acc_all"] = not cell.wrong[cell_row]  # A failed answer counts as wrong.
            question = question_keys[table_row] or answer.item_id  # A missing answer's key is "".
            # A standard error needs the question, since answers to one question are correlated.
            for_stderr = {_stderr_name(name): (value, question) for name, value in values.items()}
            results.append(values | for_stderr)
        return results


def filter_list(*, is_benchmark: bool) -> list[Json]:
    """Return the filters for one of our tasks: one for the answers, and one per shown score."""
    answer_filter = {"function": AnswerFilter, "is_benchmark": is_benchmark}
    filters = [{"name": ANSWERS_FILTER, "filter": [answer_filter]}]
    for name, score in all_scores().items():
        if not score.in_table:  # lm-eval's table does not show the score.
            continue
        # The shown scores that have no formula are the multiple-choice scores. They need a task
        # that ranks options, but our tasks generate text.
        if score.formula:
            filters.append({"name": name, "filter": [{"function": ScoreFilter, "score": name}]})
    return filters


def shown_scores(cell: ScoredCell) -> list[str]:
    """Return the cell's scores that lm-eval's table shows, with the user's own scores last.

    The cell may be of a built-in task that ranks options, so multiple-choice scores are included.
    """
    names = [name for name, score in all_scores().items() if score.in_table]
    # `formulas` names the user's scores. Skip any that clash with a built-in result, such as "acc".
    names += [name for name in cell.info.formulas if name not in LM_EVAL_NAMES]
    return [name for name in dict.fromkeys(names) if name in cell.scores]


class Aggregations:
    """Computes one task's results from its filters' values, and logs why any is NaN."""

    def __init__(self, task: str) -> None:
        self.task = task
        self.log = OnceLogger(__name__)
        self._intervals: dict[object, Interval] = {}
        """A metric and its standard error come from one bootstrap, which is kept here."""

    def by_metric(self) -> dict[str, Callable[[list[Any]], float]]:
        """Return the function that aggregates each metric's values, as lm-eval asks for them."""
        functions: dict[str, Callable[[list[Any]], float]] = {}
        for name in RANKING_METRICS:
            functions[name] = partial(self._ranking, name, "value")
            functions[_stderr_name(name)] = partial(self._ranking, name, "stderr")
        for name in SHARES:
            functions[name] = partial(self._share, name)
            functions[_stderr_name(name)] = partial(self._share_stderr, name)
        return functions

    def _ranking(self, metric: str, field: str, points: list[ScorePoint]) -> float:
        """Return one field of a ranking metric's `Interval`: its `value` or its `stderr`."""
        # `scored` is a tuple so that it can be part of the cache key.
        scored = tuple(
            (is_wrong, score, length, question)
            for is_wrong, score, length, question in points
            if is_wrong is not None
        )
        if (metric, scored) not in self._intervals:
            # Take `is_wrong`, `score` and `length`. A score that is None becomes NaN.
            numbers = np.array([point[:3] for point in scored], dtype=float)
            numbers = numbers.reshape(-1, 3)  # [answers, 3], even if there are no answers.
            wrong, score, length = numbers.T
            questions = [str(question) for *_, question in scored]
            result = interval(wrong, score, length, metric=metric, questions=questions)
            self._intervals[metric, scored] = result
            if metric == "auroc_lc":
                # Warn if so many answers have equal lengths that the ten bins merge into fewer.
                bins_note = collapsed_bins_note(wrong == 1, length)
                if bins_note:
                    self.log.warning(f"{self.task}: {bins_note}.")
        result = self._intervals[metric, scored]
        # `missing` counts the answers that lack the score. `reason` says why the value is NaN or,
        # if there is a value, why it has no interval.
        if result.missing:
            self.log.warning(
                f"{self.task}: {result.missing:,} of {len(scored):,} scored answers lack a score, "
                "and are left out of its figures. `uspace report` compares the scores on the same "
                "answers."
            )
        if result.reason and math.isnan(result.value):
            self._explain(metric, result.reason)
        elif result.reason:
            # The text names no metric or score, so that it is logged once for all of them.
            self.log.warning(
                f"{self.task}: some AUROCs have no standard error, as there are too few wrong or "
                "right answers to estimate it."
            )
        return float(getattr(result, field))

    def _share(self, metric: str, values: list[bool | None]) -> float:
        known = [value for value in values if value is not None]
        n_left_out = len(values) - len(known)
        # `acc_all` must cover nearly all answers. `AnswerFilter` checks this within one process
        # only, so it is checked again here, over the answers of all processes.
        if metric == "acc_all" and n_left_out > MAX_MISSING_SHARE * len(values):
            self._explain(metric, "some answers are missing, or have no verdict")
            return math.nan
        if not known:
            self._explain(metric, "no item was scored, or many are missing or have no verdict")
            return math.nan
        return sum(known) / len(known)

    def _share_stderr(self, metric: str, answers: list[tuple[bool | None, str]]) -> float:
        """Return a share's standard error, or NaN if the share is NaN."""
        share = self._share(metric, [value for value, _ in answers])
        return math.nan if math.isnan(share) else _clustered_stderr(answers)

    def _explain(self, metric: str, reason: str) -> None:
        self.log.warning(f"{metric} of {self.task} is NaN: {reason}")


def _stderr_name(metric: str) -> str:
    """Return the key under which lm-eval looks for this metric's standard error."""
    return f"{metric}_stderr"


def _clustered_stderr(answers: list[tuple[bool | None, str]]) -> float:
    """Compute a share's standard error from each answer's value and question.

    This is the cluster-robust standard error, where the answers to one question form a cluster.
    """
    known = [(value, question) for value, question in answers if value is not None]
    by_question = group_by(known, lambda answer: answer[1])
    if len(by_question) < 2:
        return math.nan
    mean = sum(value for value, _ in known) / len(known)
    deviations = [sum(value - mean for value, _ in group) for group in by_question.values()]
    squares = sum(deviation**2 for deviation in deviations)
    # With G questions, G / (G - 1) is the usual correction for a small sample.
    return math.sqrt(squares * len(by_question) / (len(by_question) - 1)) / len(known)
