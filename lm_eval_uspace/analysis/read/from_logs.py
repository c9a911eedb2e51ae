"""Read the samples that lm-eval's `--log_samples` writes, with the task's own verdicts."""

import shlex

import numpy as np

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import CellInfo
from lm_eval_uspace.analysis.read.raw_cell import PREDICTION_KEY, RawCell
from lm_eval_uspace.data.logs import LoggedItem, SampleLog
from lm_eval_uspace.grading.grader import NO_BINARY_METRIC_MESSAGE
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.scores.choices import choice_status_and_scores, option_ranking_values


def read_log_cell(log: SampleLog, metric: str | None, notes: list[str]) -> RawCell:
    """Return one log's answers.

    Args:
        log: The samples of one task.
        metric: The `metric,filter` that grades them. None if no metric is 0 or 1 on every item.
        notes: Gets the sentences on how the log was graded, and on what it lacks.
    """
    ids = sorted(log.items)
    items = [log.items[item_id] for item_id in ids]
    metric = metric or ""
    verdicts, item_scores = zip(*(_grade_and_score(item, metric) for item in items), strict=True)
    # Of a generated answer, `response` keeps only the length. Else it has the options' likelihoods.
    # A task makes the same kind of request for all its items, so the first one tells.
    is_generated = isinstance(items[0].response, int)
    info = CellInfo(
        model=log.model,
        task=log.task,
        seed=log.seed,
        source=log.path,
        unit=columns.CHARACTERS if is_generated else "",
        rule=metric,
        ranks_options=not is_generated,
    )
    # `predictions` has the filter's output under the filter's name. Under the whole `metric,filter`
    # it has that output in the form in which the metric compares it.
    _, _, filter_name = metric.partition(",")
    notes += _describe(log, info)
    return RawCell.from_columns(
        info,
        ids=ids,
        status=[verdict.status for verdict in verdicts],
        wrong=[not verdict.correct for verdict in verdicts],
        scores={name: [each.get(name, np.nan) for each in item_scores] for name in item_scores[0]},
        optional={
            columns.QUESTION: [item.question for item in items],
            columns.PREDICTION: [item.predictions.get(filter_name, "") for item in items],
            PREDICTION_KEY: [item.predictions.get(metric, "") for item in items],
        },
    )


def _grade_and_score(item: LoggedItem, metric: str) -> tuple[Verdict, dict[str, float]]:
    """Return one item's verdict, and its scores by name."""
    verdict = Verdict.from_task_metric(item.verdicts.get(metric))
    if isinstance(item.response, int):  # A generated answer's length in characters.
        return verdict, {"length": float(item.response)}
    failure, scores = choice_status_and_scores(option_ranking_values(item.response, metric))
    if failure:  # The options could not be ranked, and this is the status that says why.
        verdict = Verdict.none(failure)
    return verdict, scores


def _describe(log: SampleLog, info: CellInfo) -> list[str]:
    """Return the notes on how a log was graded, and on the items and scores that it lacks."""
    if info.rule:
        notes = [f"{log.task}: an answer counts as right by {info.rule}."]
    else:
        notes = [f"{info.name} has no AUROC: {NO_BINARY_METRIC_MESSAGE}"]
    size = len(log.items)
    # `results` is lm-eval's results file, in which "effective" is the number of items that ran.
    expected = log.results.get("n-samples", {}).get(log.task, {}).get("effective", size)
    if expected != size:
        notes.append(f"{log.path.name} holds {size:,} items, where its results count {expected:,}.")
    if not info.ranks_options:
        flags = ["--model_args", f"pretrained={log.model},record=True", "--tasks", log.task]
        notes.append(
            f"{info.name}: a log holds no probabilities and no thinking, so its only score is the "
            "length in characters, and truncated answers count. For the others, add the flags of "
            f"that run to: lm_eval --model uspace-hf {shlex.join(flags)}"
        )
    return notes
