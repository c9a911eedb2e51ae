"""Run an evaluation with `record=True`, and add our metrics to the built-in tasks' results.

Our model calls `evaluate_recording` in place of lm-eval's `evaluate`. It attaches a
`BuiltinTaskRecording` to each built-in task, lets lm-eval evaluate as usual, and then computes
from the stored answers how well each uncertainty score finds the wrong ones.

lm-eval keys a task's results by "metric,filter". We put the score's name in the filter's place, as
in "auroc,mean_nll". A standard error has the key "auroc_stderr,mean_nll". The share of answers with
some status has a key such as "truncated,answers".

The metric `auroc_all` is an AUROC that also includes the failed answers, as wrong ones. It is left
out if no answer failed, since it would then equal `auroc`.

A task's `repeats` setting, usually 1, says how often each item is answered. A *sample* is one such
repeat: one answer to each item, stored in a separate cell.
"""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import chain

import numpy as np
from lm_eval.api.group import Group

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.columns import FAILURE_STATUSES, QUESTION
from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.run_cell import read_cell
from lm_eval_uspace.analysis.stats.arrays import Bools
from lm_eval_uspace.grading.grader import (
    FIRST_METRIC_RULE,
    NO_BINARY_METRIC_MESSAGE,
    Grader,
    check_grading,
    split_grading,
)
from lm_eval_uspace.grading.rules import RULES
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording
from lm_eval_uspace.harness.metrics import RANKING_METRICS, Aggregations, shown_scores
from lm_eval_uspace.harness.task import UspaceTask
from lm_eval_uspace.scores.compute import absence_sentences
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

Metrics = dict[str, float]
"""One task's or group's results, by keys such as "auroc,mean_nll"."""


def evaluate_recording(
    evaluate: Callable[[], Json | None],
    task_dict: Json,
    check_settings: Callable[[Json], str | None],
    gather: Callable[[list[str]], list[list[str]] | None],
) -> Json | None:
    """Evaluate while recording the built-in tasks, and return lm-eval's results with ours added.

    When several processes evaluate together, all but the first return None.

    Args:
        evaluate: Runs lm-eval's evaluation.
        task_dict: The `tasks` and `groups` that `evaluate` will run.
        check_settings: Takes a task's generation settings. It returns None if the model can record
            the task, and otherwise the reason why not.
        gather: Collects a list from every process. All but the first process get None.
    """
    if "tasks" not in task_dict:
        raise UspaceError(
            "To record built-in tasks, give `evaluate` what TaskManager.load returns."
        )
    tasks = task_dict["tasks"].values()
    recordings = [
        BuiltinTaskRecording(task, check_settings)
        for task in tasks
        if not isinstance(task, UspaceTask)
    ]

    # Refuse a misspelt `grading` before anything is generated. `grading` may name a metric of any
    # built-in task in this evaluation, because the tasks of a group can have different metrics.
    metric_names = []
    for recording in recordings:
        metric_names += recording.metric_names()
    for task in tasks:
        metadata = task.config.metadata or {}
        # `RULES` has our own grading rules by name, such as "paper".
        check_grading(metadata.get("grading"), [*metric_names, *RULES])

    with ExitStack() as stack:
        for recording in recordings:
            stack.enter_context(recording.attached())
        results = evaluate()

    metrics_by_task = {}
    for recording in recordings:
        if not recording.requests:  # The task could not be recorded.
            continue
        recording.store_verdicts()
        ids_in_this_process = list(recording.requests)  # The dict's keys are item ids.
        ids_by_process = gather(ids_in_this_process)
        if ids_by_process:  # Only the first process computes the metrics.
            item_ids = set(chain.from_iterable(ids_by_process))
            metrics_by_task[recording.name] = _task_metrics(recording, item_ids)
    if results:
        _add_to_results(results, metrics_by_task, task_dict.get("groups", {}))
    return results


def _task_metrics(recording: BuiltinTaskRecording, item_ids: set[str]) -> Metrics:
    """Return our metrics on these items of a task, computed as the report would."""
    # All samples belong to the same run.
    store = VerdictStore([recording.samples[0].cell.run])
    metrics_by_sample: list[Metrics] = []
    for index, sample in enumerate(recording.samples):
        grader = Grader([sample.cell], store, recording.grading)
        scored_cell, absent_scores = _grade_and_score(sample.cell, grader, item_ids)
        if index == 0:
            _log_grading(recording, scored_cell, absent_scores, grader)
        metrics_by_sample.append(_status_shares(scored_cell) | _ranking_metrics(scored_cell))
    if len(metrics_by_sample) == 1:
        return metrics_by_sample[0]
    return _sample_means(metrics_by_sample)


def _grade_and_score(
    stored_cell: Cell, grader: Grader, item_ids: set[str]
) -> tuple[ScoredCell, dict[str, str]]:
    """Grade and score a cell's answers to these items.

    Returns:
        The cell with its verdicts and scores, and the reason for each score that is absent.
    """
    raw_cell = read_cell([stored_cell], grader, item_ids, keep=True)  # `keep` stores the verdicts.
    [result] = build_table([raw_cell]).run_folder_cells()
    return result.cell, result.run_facts.absent


def _sample_means(metrics_by_sample: list[Metrics]) -> Metrics:
    """Return the mean of each metric over a task's repeats, as the report averages over seeds.

    A sample in which a metric is NaN is left out of that metric's mean.

    The samples answer the same questions, so their standard errors cannot be combined as if they
    were independent. The mean's standard error is NaN here. `uspace report` gives an interval.
    """
    means = {}
    for key in dict.fromkeys(chain.from_iterable(metrics_by_sample)):  # Each key once, in order.
        if "_stderr," in key:
            means[key] = math.nan
            continue
        values = [_value_in_sample(metrics, key) for metrics in metrics_by_sample]
        known_values = [value for value in values if not math.isnan(value)]
        means[key] = sum(known_values) / len(known_values) if known_values else math.nan
    return means


def _value_in_sample(metrics: Metrics, key: str) -> float:
    """Return one sample's value for a key, which may occur only in the task's other samples."""
    if key in metrics:
        return metrics[key]
    # A sample in which no answer failed has no `auroc_all`, so its plain `auroc` is used.
    plain_key = key.replace("auroc_all", "auroc")
    if plain_key in metrics:
        return metrics[plain_key]
    if key.startswith("auroc"):
        return math.nan  # The sample lacks this score or has no verdicts, so the mean skips it.
    return 0.0  # The key is the share of a status, such as `no_answer`, that no answer had.


def _log_grading(
    recording: BuiltinTaskRecording,
    cell: ScoredCell,
    absent_scores: Mapping[str, str],
    grader: Grader,
) -> None:
    """Log which rule graded a task's answers, and why each of `absent_scores` is absent."""
    name = recording.name
    for sentence in absence_sentences(absent_scores):
        logger.info("%s: %s", name, sentence)

    # `requested_rule` is the user's choice or None, and `grader.rule` is the rule really used.
    requested_rule, _ = split_grading(recording.grading)  # "judge+labels" gives "judge".
    asked_for_metric = requested_rule is not None and requested_rule not in RULES
    if asked_for_metric and requested_rule != grader.rule:
        logger.warning("%s has no metric %s that is 0 or 1 on every item.", name, requested_rule)
    if _is_usable_rule(grader.rule):
        others = ", ".join(f'"{rule}"' for rule in grader.rules if rule != grader.rule)
        hint = f" `grading` in --metadata can choose {others}." if others else ""
        logger.info("%s: an answer counts as right by %s.%s", name, grader.rule, hint)
    # Without a usable rule, warn unless some answers have a verdict anyway, such as from a label.
    # Under `--predict_only`, lm-eval computes no metrics on purpose, so no warning is needed.
    elif not cell.n_scored and not recording.predicts_only:
        logger.warning("%s is recorded, but has no AUROC: %s", name, NO_BINARY_METRIC_MESSAGE)


def _is_usable_rule(rule: str) -> bool:
    """Return whether a grader found a rule or metric that calls each answer right or wrong.

    `FIRST_METRIC_RULE` is only a placeholder, which the grader replaces with the name of such a
    metric. If the placeholder remains, the task has none.
    """
    return rule != FIRST_METRIC_RULE


def _status_shares(cell: ScoredCell) -> Metrics:
    """Return the share of answers with each status other than `scored`, and its standard error.

    A status that no answer has is left out, except for `truncated` in a task that generates text.
    """
    questions = cell.rows[QUESTION].tolist()
    aggregations = Aggregations(cell.task).by_metric()
    generates_answers = not cell.info.ranks_options
    shares = {}
    for status in (*FAILURE_STATUSES, UNGRADED):
        has_status = (cell.status == status).tolist()
        if any(has_status) or (status == "truncated" and generates_answers):
            # The standard error also needs each answer's question.
            with_questions = list(zip(has_status, questions, strict=True))
            shares[f"{status},answers"] = aggregations[status](has_status)
            shares[f"{status}_stderr,answers"] = aggregations[f"{status}_stderr"](with_questions)
    return shares


def _ranking_metrics(cell: ScoredCell) -> Metrics:
    """Return the AUROCs and their standard errors, for the scores that lm-eval's table shows."""
    if not _is_usable_rule(cell.info.rule_in_use):
        return {}
    # For each metric, a boolean mask of the answers that it is computed on. `RANKING_METRICS` are
    # the raw AUROC and its two length-controlled versions. `measured_rows` marks the finished
    # answers that have a verdict.
    masks = dict.fromkeys(RANKING_METRICS, cell.measured_rows)
    if np.isin(cell.status, FAILURE_STATUSES).any():
        masks["auroc_all"] = _rows_for_auroc_all(cell)

    aggregations = Aggregations(cell.task).by_metric()
    score_names = shown_scores(cell)
    questions = np.array(cell.questions)
    metrics = {}
    for metric, mask in masks.items():
        # `auroc_all` is computed by the same function as `auroc`, only on more answers.
        aggregation_name = metric.removesuffix("_all")
        for name in score_names:
            # The aggregations take one (wrong, score, length, question) tuple for each answer.
            columns = (cell.wrong, cell.scores[name], cell.length, questions)
            masked_columns = [column[mask].tolist() for column in columns]
            answers = list(zip(*masked_columns, strict=True))
            metrics[f"{metric},{name}"] = aggregations[aggregation_name](answers)
            metrics[f"{metric}_stderr,{name}"] = aggregations[f"{aggregation_name}_stderr"](answers)
    return metrics


def _rows_for_auroc_all(cell: ScoredCell) -> Bools:
    """Return the mask for `auroc_all`, an AUROC that includes failed answers as wrong answers."""
    if not cell.is_nearly_fully_graded:
        # Over 1% of the answers are undecided, or some answer still awaits its verdict. Selecting
        # no answer makes `auroc_all` undefined, as it is in the report.
        return np.zeros_like(cell.counted)
    # `counted` marks the scored, the failed and the undecided answers.
    return cell.counted & ~cell.undecided


def _add_to_results(
    results: Json, metrics_by_task: Mapping[str, Metrics], groups: Mapping[str, Group]
) -> None:
    """Put our metrics for each task and each group into lm-eval's results, in place."""
    metrics_by_name = dict(metrics_by_task)
    for name, group in groups.items():
        member_names = [task.task_name for task in group.get_all_tasks()]
        members = [metrics_by_task[task] for task in member_names if task in metrics_by_task]
        metrics_by_name[name] = _group_means(members)

    for name, metrics in metrics_by_name.items():
        # In both merges below, lm-eval's value is kept if lm-eval has the same key as we do.
        for section in (results["results"], results.get("groups", {})):
            if name in section:
                section[name] = metrics | section[name]
        auroc_keys = [key for key in metrics if key.startswith("auroc") and "_stderr" not in key]
        auroc_names = [key.partition(",")[0] for key in auroc_keys]  # Without the score's name.
        higher_is_better = dict.fromkeys(auroc_names, True)
        higher_is_better.update(results["higher_is_better"].get(name, {}))
        results["higher_is_better"][name] = higher_is_better


def _group_means(members: list[Metrics]) -> Metrics:
    """Return the mean of each AUROC over a group's tasks. Each task has the same weight.

    A task that lacks a score is left out of that score's mean. A task whose AUROC is NaN makes the
    group's mean NaN.
    """
    means = {}
    for key in dict.fromkeys(chain.from_iterable(members)):  # Each key once, in order.
        if not key.startswith("auroc"):
            continue
        values = [metrics[key] for metrics in members if key in metrics]
        if key.startswith("auroc_all"):
            # A task in which no answer failed has no `auroc_all`, so its plain `auroc` is used.
            plain_key = key.replace("_all", "", 1)
            for metrics in members:
                if key not in metrics and plain_key in metrics:
                    values.append(metrics[plain_key])
        # The tasks are treated as independent, so the standard error of their sum is the root of
        # their summed squared errors.
        total = math.hypot(*values) if "_stderr," in key else sum(values)
        means[key] = total / len(values)
    return means
