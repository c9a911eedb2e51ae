"""An evaluation under record=True: our figures join the stock tasks' own in its results."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import NamedTuple

from lm_eval.api.group import Group
from lm_eval.evaluator_utils import _handle_back_comp

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.grading.outcome import STATUSES
from lm_eval_uspace.grading.task_verdicts import (
    FIRST,
    NO_VERDICT,
    Verdicts,
    choose_name,
    usable_names,
)
from lm_eval_uspace.harness.metrics import RANKING_METRICS, Aggregations
from lm_eval_uspace.harness.stock_task import StockTask
from lm_eval_uspace.harness.task import UspaceTask
from lm_eval_uspace.scores.choices import CHOICE_SCORES
from lm_eval_uspace.scores.single_pass import PAPER_SCORES

logger = logging.getLogger(__name__)


class Judged(NamedTuple):
    """One item, as every process sends it to the first."""

    unfit: str | None
    scores: dict[str, float]
    verdicts: Verdicts


def evaluate_recording(
    evaluate: Callable[[], Json | None],
    task_dict: Json,
    why_not_followed: Callable[[Json], str | None],
    gather: Callable[[list[Judged]], list[list[Judged]] | None],
) -> Json | None:
    """`evaluate` and `gather` give their results only in the first process."""
    if "tasks" in task_dict:
        groups, tasks = task_dict.get("groups", {}), task_dict["tasks"]
    else:
        groups, tasks = _handle_back_comp(task_dict)
    stock = [
        StockTask(task, why_not_followed)
        for task in tasks.values()
        if not isinstance(task, UspaceTask)
    ]
    _check_grading(stock)
    with ExitStack() as stack:
        for task in stock:
            stack.enter_context(task.listening())
        results = evaluate()
    figures = {}
    for task in (task for task in stock if task.requests):
        verdicts = task.store_verdicts()
        if parts := gather(
            [Judged(*task.scores[id_], verdicts.get(id_, {})) for id_ in task.requests]
        ):
            figures[task.name] = _task_figures(task.name, [*chain(*parts)], task.grading)
    if results:
        _add_figures(results, figures, groups)
    return results


def _check_grading(tasks: list[StockTask]) -> None:
    """Before anything is generated. One task that has the name is enough, as in a group."""
    names = dict.fromkeys(name for task in tasks for name in task.planned_names())
    for task in tasks:
        if names and task.grading not in (FIRST, *names):
            choices = ", ".join(f'"{name}"' for name in names)
            raise UspaceError(
                f"No task has the metric {task.grading!r}. For `grading`, choose from {choices}."
            )


def _task_figures(task: str, items: Sequence[Judged], asked: str) -> dict[str, float]:
    """By lm-eval's keys, such as `auroc,mean_nll`."""
    aggregate = Aggregations(task).by_metric()
    figures = {}

    def add(metric: str, name: str, values: list, like: str) -> None:
        figures[f"{metric},{name}"] = aggregate[like](values)
        figures[f"{metric}_stderr,{name}"] = aggregate[f"{like}_stderr"](values)

    for status in STATUSES[1:]:
        hits = [item.unfit == status for item in items]
        if any(hits) or (status == "truncated" and CHOICE_SCORES[0] not in items[0].scores):
            add(status, "answers", hits, status)
    if not (name := _verdict_name(task, items, asked)):
        return figures
    # The task judges a truncated answer too, so the second view needs no guess.
    views = {metric: [item for item in items if not item.unfit] for metric in RANKING_METRICS}
    if any(item.unfit for item in items):
        views["auroc_all"] = [item for item in items if item.unfit != "non_finite"]
    present = {score for item in items for score in item.scores}
    shown = [score for score in (*PAPER_SCORES, "top_entropy", *CHOICE_SCORES) if score in present]
    for metric, chosen in views.items():
        for score in shown:
            points = [
                (not one.verdicts[name], one.scores.get(score, math.nan), one.scores["length"])
                for one in chosen
                if name in one.verdicts
            ]
            add(metric, score, points, metric.removesuffix("_all"))
    return figures


def _verdict_name(task: str, items: Sequence[Judged], asked: str) -> str | None:
    usable = usable_names([item.verdicts for item in items])
    name = choose_name(usable, asked)
    if name is None:
        if any(item.verdicts for item in items):
            logger.warning("%s is recorded, but has no AUROC: %s", task, NO_VERDICT)
        return None
    if asked not in (FIRST, name):
        logger.warning("%s has no metric %s that is 0 or 1 on every item.", task, asked)
    others = ", ".join(f'"{other}"' for other in usable if other != name)
    hint = f" `grading` in --metadata can choose {others}." if others else ""
    logger.info("%s: an answer counts as right by %s.%s", task, name, hint)
    return name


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
