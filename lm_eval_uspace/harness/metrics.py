"""lm-eval's filters and aggregations. They call the same functions as the report."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from lm_eval.api.filter import Filter

from lm_eval_uspace.analysis.stats import Interval, interval
from lm_eval_uspace.analysis.stats.bins import collapse_of_bins
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.harness.request import HarnessAnswer
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.store.trace import MAX_MISSING_SHARE, MISSING, STATUSES
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

RANKING_METRICS = ("auroc", "auroc_lc", "auroc_bal")
SHARES = ("acc", "acc_paper", "acc_all", *STATUSES, MISSING, "grader_failed", "forced")


class ScoreFilter(Filter):
    """For each answer: whether it is wrong (None if unscored), a score, its length and question."""

    def __init__(self, score: str) -> None:
        self.score = score

    def apply(self, resps: list[list[HarnessAnswer]], docs: object) -> list[Json]:
        rows = []
        for response, *_ in resps:
            result, scores = response.judged
            wrong = None if result.correct is None else not result.correct
            value = scores.get(self.score, math.nan)
            point = (
                wrong,
                value if math.isfinite(value) else None,
                scores["length"],
                response.question,
            )
            rows.append(dict.fromkeys([*RANKING_METRICS, *map(_stderr, RANKING_METRICS)], point))
        return rows


class AnswerFilter(Filter):
    """For each answer: its verdict and status, and on a benchmark the paper's verdict too."""

    def __init__(self, is_benchmark: bool = False) -> None:
        self.is_benchmark = is_benchmark

    def apply(self, resps: list[list[HarnessAnswer]], docs: object) -> list[Json]:
        rows = []
        missing = sum(response.judged[0].status == MISSING for response, *_ in resps)
        for response, *_ in resps:
            result = response.judged[0]
            values = {"acc": result.correct, "acc_all": bool(result.correct)}
            values |= {status: result.status == status for status in STATUSES}
            if missing:
                values[MISSING] = result.status == MISSING
            if result.status in (UNGRADED, MISSING):
                values["acc_all"] = None
            if response.forced is not None:
                values["forced"] = response.forced
            if self.is_benchmark:
                values["acc_paper"] = response.under(PAPER_RULE).correct
            if missing > MAX_MISSING_SHARE * len(resps):  # The rest are no fair sample.
                values |= dict.fromkeys(values.keys() & {"acc", "acc_paper"})
            values["grader_failed"] = bool(result.problem)
            rows.append(values | {_stderr(k): (v, response.question) for k, v in values.items()})
        return rows


def filter_list(*, is_benchmark: bool) -> list[Json]:
    """For a task's config: a filter for the answers, and one for each score of lm-eval's table."""
    names = [name for name, score in SCORES.items() if score.formula and score.in_table]
    scores = [
        {"name": name, "filter": [{"function": ScoreFilter, "score": name}]} for name in names
    ]
    return [
        {"name": "answers", "filter": [{"function": AnswerFilter, "is_benchmark": is_benchmark}]},
        *scores,
    ]


def _stderr(metric: str) -> str:
    """lm-eval gives a custom metric no standard error, but a later `<name>_stderr` fills it in."""
    return f"{metric}_stderr"


class Aggregations:
    """From one task's values for each answer to its figures, with a line on any that is NaN."""

    def __init__(self, task: str) -> None:
        self.task = task
        self.log = OnceLogger(__name__)
        self.intervals: dict[object, Interval] = {}

    def by_metric(self) -> dict[str, Callable[[list[Any]], float]]:
        functions: dict[str, Callable[[list[Any]], float]] = {}
        for name in RANKING_METRICS:
            functions[name] = partial(self._ranking, name, "value")
            functions[_stderr(name)] = partial(self._ranking, name, "stderr")
        for name in SHARES:
            functions[name] = partial(self._share, name)
            functions[_stderr(name)] = _share_stderr
        return functions

    def _ranking(self, metric: str, part: str, points: list[Any]) -> float:
        scored = tuple(tuple(point) for point in points if point[0] is not None)
        if (metric, scored) not in self.intervals:
            wrong, score, length = np.array([p[:3] for p in scored], float).reshape(-1, 3).T
            questions = [point[3] for point in scored]
            self.intervals[metric, scored] = interval(
                wrong, score, length, metric=metric, questions=questions
            )
            if metric == "auroc_lc" and (collapse := collapse_of_bins(wrong == 1, length)):
                self.log.warning(f"{self.task}: {collapse}.")
        result = self.intervals[metric, scored]
        if result.missing:
            self.log.warning(
                f"{self.task}: {result.missing:,} of {len(scored):,} scored answers lack a score, "
                "and are left out of its figures. `uspace report` compares like with like."
            )
        if result.reason:
            self._explain(metric, result.reason)
        return float(getattr(result, part))

    def _share(self, metric: str, values: list[bool | None]) -> float:
        known = [value for value in values if value is not None]
        if metric == "acc_all" and len(known) < len(values):
            self._explain(metric, "some answers are missing, or lack a gold or the judge's verdict")
            return math.nan
        if not known:
            self._explain(metric, "no item was scored, or many are missing; see the statuses")
        return sum(known) / len(known) if known else math.nan

    def _explain(self, metric: str, reason: str) -> None:
        self.log.warning(f"{metric} of {self.task} is NaN: {reason}")


def _share_stderr(answers: list[tuple[bool | None, str]]) -> float:
    """From each answer's value and question. The answers to one question count as one draw."""
    known = [(value, question) for value, question in answers if value is not None]
    questions = group_by(known, lambda one: one[1]).values()
    if len(questions) < 2:
        return math.nan
    mean = sum(value for value, _ in known) / len(known)
    squares = sum(sum(value - mean for value, _ in own) ** 2 for own in questions)
    return math.sqrt(squares * len(questions) / (len(questions) - 1)) / len(known)
