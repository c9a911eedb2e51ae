"""An evaluation under record=True: our figures join the stock tasks' own in its results."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import chain

import numpy as np
from lm_eval.api.group import Group

from lm_eval_uspace.analysis.read.from_runs import read_cell
from lm_eval_uspace.analysis.scored import ScoredCell
from lm_eval_uspace.grading.grader import (
    FIRST_METRIC,
    NO_VERDICT,
    Grader,
    check_grading,
    split_grading,
)
from lm_eval_uspace.grading.rules import RULES
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording
from lm_eval_uspace.harness.metrics import RANKING_METRICS, Aggregations
from lm_eval_uspace.harness.task import UspaceTask
from lm_eval_uspace.scores.registry import SCORES, absence_sentences
from lm_eval_uspace.store.trace import STATUSES
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)


def evaluate_recording(
    evaluate: Callable[[], Json | None],
    task_dict: Json,
    why_not_followed: Callable[[Json], str | None],
    gather: Callable[[list[str]], list[list[str]] | None],
) -> Json | None:
    """`evaluate` and `gather` give their results only in the first process."""
    if "tasks" not in task_dict:
        raise UspaceError("To record stock tasks, give `evaluate` what TaskManager.load returns.")
    tasks = task_dict["tasks"].values()
    stock = [
        BuiltinTaskRecording(one, why_not_followed)
        for one in tasks
        if not isinstance(one, UspaceTask)
    ]
    # Before anything is generated. One task that has the name is enough, as in a group.
    names = [*(name for task in stock for name in task.planned_names()), *RULES]
    for task in tasks:
        check_grading((task.config.metadata or {}).get("grading"), names)
    with ExitStack() as stack:
        for task in stock:
            stack.enter_context(task.listening())
        results = evaluate()
    figures = {}
    for task in (task for task in stock if task.requests):
        task.store_verdicts()
        if parts := gather(list(task.requests)):
            figures[task.name] = _task_figures(_scored_cell(task, {*chain(*parts)}))
    if results:
        _add_figures(results, figures, task_dict.get("groups", {}))
    return results


def _scored_cell(task: BuiltinTaskRecording, item_ids: set[str]) -> ScoredCell:
    """This evaluation's items, as the report would read them. It says what they are judged by."""
    grader = Grader([task.cell], VerdictStore([task.cell.run]), task.grading)
    cell = read_cell([task.cell], grader, item_ids, keep=True)
    assert cell.facts
    for sentence in absence_sentences(cell.facts.absent):
        logger.info("%s: %s", task.name, sentence)
    named = split_grading(task.grading)[0]
    if named not in (None, *RULES, grader.rule):
        logger.warning("%s has no metric %s that is 0 or 1 on every item.", task.name, named)
    if grader.rule != FIRST_METRIC:
        others = ", ".join(f'"{name}"' for name in grader.rules if name != grader.rule)
        hint = f" `grading` in --metadata can choose {others}." if others else ""
        logger.info("%s: an answer counts as right by %s.%s", task.name, grader.rule, hint)
    elif not cell.n_scored and "bypass" not in task.task.aggregation():
        logger.warning("%s is recorded, but has no AUROC: %s", task.name, NO_VERDICT)
    return cell


def _task_figures(cell: ScoredCell) -> dict[str, float]:
    """By lm-eval's keys, such as `auroc,mean_nll`."""
    assert cell.facts
    aggregate = Aggregations(cell.task).by_metric()
    figures = {}

    questions = np.array(cell.questions)

    for status in STATUSES[1:]:
        hits = (cell.status == status).tolist()
        if any(hits) or (status == "truncated" and not cell.facts.run.settings.of_choices):
            figures[f"{status},answers"] = aggregate[status](hits)
            answers = [*zip(hits, questions, strict=True)]
            figures[f"{status}_stderr,answers"] = aggregate[f"{status}_stderr"](answers)
    if cell.facts.rule == FIRST_METRIC:
        return figures
    views = dict.fromkeys(RANKING_METRICS, cell.scored)
    # The task judges a truncated answer too, so the second view needs no guess.
    if np.isin(cell.status, STATUSES[1:]).any():
        views["auroc_all"] = cell.scored | cell.judged
    for metric, rows in views.items():
        for name in [name for name, one in SCORES.items() if one.in_table and name in cell.scores]:
            columns = (cell.wrong, cell.scores[name], cell.length, questions)
            points = [*zip(*(column[rows].tolist() for column in columns), strict=True)]
            for part in ("", "_stderr"):
                figures[f"{metric}{part},{name}"] = aggregate[metric.removesuffix("_all") + part](
                    points
                )
    return figures


def _add_figures(
    results: Json, figures: Mapping[str, dict[str, float]], groups: Mapping[str, Group]
) -> None:
    """A group gets the mean over its tasks, in which each counts the same, as in the paper."""
    every = dict(figures)
    for name, group in groups.items():
        own = [
            figures[task.task_name] for task in group.get_all_tasks() if task.task_name in figures
        ]
        every[name] = {}
        for key in dict.fromkeys(key for one in own for key in one if key.startswith("auroc")):
            values = [one[key] for one in own if key in one]
            # Only tasks with truncated answers have auroc_all. In the others it is auroc.
            if key.startswith("auroc_all"):
                values += [
                    one[plain]
                    for one in own
                    if key not in one and (plain := key.replace("_all", "", 1)) in one
                ]
            total = math.hypot(*values) if "_stderr," in key else sum(values)
            every[name][key] = total / len(values)
    for name, own_figures in every.items():
        for table in (results["results"], results.get("groups", {})):
            if name in table:
                table[name] = own_figures | table[name]  # A task's own metric keeps its name.
        directions = {
            key.partition(",")[0]: True
            for key in own_figures
            if key.startswith("auroc") and "_stderr" not in key
        }
        results["higher_is_better"][name] = directions | results["higher_is_better"].get(name, {})
