"""Read the samples that lm-eval's `--log_samples` writes, with the task's own verdicts.

In this file, a *metric* is one of lm-eval's, such as `exact_match`, which grades each answer.
"""

import shlex

import numpy as np

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell_info import CellInfo
from lm_eval_uspace.analysis.read.raw_cell import NORMALISED_PREDICTION, RawCell
from lm_eval_uspace.data.logs import LoggedItem, SampleLog
from lm_eval_uspace.grading.grader import NO_BINARY_METRIC_MESSAGE
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.scores.choices import choice_status_and_scores, option_ranking_values


def read_log_cell(log: SampleLog, metric: str | None, notes: list[str]) -> RawCell:
    """Return one log's answers.

    Args:
        log: The samples of one task.
        metric: The grading metric and its filter, as in "exact_match,strict-match". The argument
            is None if the log has no metric whose value is 0 or 1 on every item.
        notes: A list of messages for the user. This function appends how the log was graded and
            what the log lacks.
    """
    ids = sorted(log.items)
    items = [log.items[item_id] for item_id in ids]
    metric = metric or ""  # No item has a verdict under "", so all answers are then ungraded.
    verdicts, item_scores = zip(*(_grade_and_score(item, metric) for item in items), strict=True)
    # A task either generates all its answers or ranks options for all, so one item decides.
    is_generated = _generated_length(items[0]) is not None
    info = CellInfo(
        model=log.model,
        task=log.task,
        seed=log.seed,
        source=log.path,
        # The unit of length. A model that ranks options writes no text, so there is no unit.
        unit=columns.CHARACTERS if is_generated else "",
        rule=metric,
        is_log=True,
        ranks_options=not is_generated,
    )
    notes += _describe(log, info)
    # An item's `predictions` holds the filter's output and the normalised form that the metric
    # compares, as in {"strict-match": "$1,000", "exact_match,strict-match": "1000"}.
    _, _, filter_name = metric.partition(",")
    predictions = [item.predictions.get(filter_name, "") for item in items]
    normalised_predictions = [item.predictions.get(metric, "") for item in items]
    # The first item decides which scores the cell has. An item that lacks one of them gets NaN.
    scores = {name: [each.get(name, np.nan) for each in item_scores] for name in item_scores[0]}
    return RawCell.from_columns(
        info,
        ids=ids,
        status=[verdict.status for verdict in verdicts],
        # This is also True for an answer without a verdict. `status` tells those answers apart.
        wrong=[not verdict.correct for verdict in verdicts],
        scores=scores,
        optional={
            columns.QUESTION: [item.question for item in items],
            columns.PREDICTION: predictions,
            NORMALISED_PREDICTION: normalised_predictions,
        },
    )


def _generated_length(item: LoggedItem) -> int | None:
    """Return the answer's length in characters, or None if the model only ranked options."""
    # `response` is only a summary: a length, or a dict with the options' log-likelihoods.
    return item.response if isinstance(item.response, int) else None


def _grade_and_score(item: LoggedItem, metric: str) -> tuple[Verdict, dict[str, float]]:
    """Return one item's verdict, and its scores by name."""
    verdict = Verdict.from_task_metric(item.verdicts.get(metric))
    length_or_options = item.response
    if isinstance(length_or_options, int):
        return verdict, {"length": float(length_or_options)}
    # Each option gets the value that the metric ranks it by, such as its log-likelihood for `acc`.
    ranking_values = option_ranking_values(length_or_options, metric)
    failure_status, scores = choice_status_and_scores(ranking_values)
    if failure_status:  # Such as "non_finite". It is None if nothing went wrong.
        verdict = Verdict.none(failure_status)  # Neither right nor wrong.
    return verdict, scores


def _describe(log: SampleLog, info: CellInfo) -> list[str]:
    """Return the notes on how a log was graded, and on the items and scores that it lacks."""
    if info.rule:  # The metric that grades the log, or "" if there is none.
        notes = [f"{log.task}: an answer counts as right by {info.rule}."]
    else:
        notes = [f"{info.name} has no AUROC: {NO_BINARY_METRIC_MESSAGE}"]
    n_logged = len(log.items)
    # `results` is lm-eval's results file, in which "effective" is the number of items that ran.
    n_ran = log.results.get("n-samples", {}).get(log.task, {}).get("effective", n_logged)
    if n_ran != n_logged:
        notes.append(
            f"{log.path.name} holds {n_logged:,} items, where its results count {n_ran:,}."
        )
    if not info.ranks_options:
        # Generated answers are logged as text only. Suggest a command that also records the signals
        # that the other scores need.
        flags = ["--model_args", f"pretrained={log.model},record=True", "--tasks", log.task]
        notes.append(
            f"{info.name}: a log holds no probabilities and no thinking, so its only score is the "
            "length in characters, and truncated answers are counted like finished ones. To get "
            "the other scores, run this command with the flags of the logged run: "
            f"lm_eval --model uspace-hf {shlex.join(flags)}"
        )
    return notes
