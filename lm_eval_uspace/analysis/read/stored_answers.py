"""Grade and score one stored answer, and return the results as a `Record`.

`run_cell.py` turns the records into a cell's columns. A record does not keep its trace, so a run's
tokens are never all in memory at once.
"""

from typing import Any

import numpy as np

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import StoredAnswer
from lm_eval_uspace.analysis.read.raw_cell import NORMALISED_PREDICTION
from lm_eval_uspace.analysis.stats.ranking import ratio
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tables.csv_text import fit_spreadsheet_cell
from lm_eval_uspace.grading.grader import FIRST_METRIC_RULE, Grader
from lm_eval_uspace.grading.rules import JUDGE, RULES
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.scores.choices import (
    CHOICE_SCORES,
    NO_TEXTS_REASON,
    choice_status_and_scores,
    option_ranking_values,
)
from lm_eval_uspace.scores.compute import score
from lm_eval_uspace.sources.chat.ending import ending_of
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Trace, doubt_shares
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.files import Json, digest

Record = dict[str, Any]
"""One answer's data. Each key is a column's name or a constant below. Some keys are optional."""

STORED_CELL = "folder"
"""The stored `Cell` that holds the answer."""
OUTPUT_IDENTITY = "content"
"""A text that identifies the model's output: a hash, or the index of the likeliest option.

If several folders of one run hold an answer to the same item, `run_cell.py` requires these texts to
be equal.
"""
SCORES = "scores"
ABSENT_SCORES = "absent"
"""The scores that the answer's source cannot give, each with the reason."""
VERDICTS = "verdicts"
"""The verdicts by rule name. A person's label, if there is one, is under the name `LABELS`."""
CORRECT_DESPITE_FAILURE = "task_verdict"
"""The verdict that a built-in task's metric gave on a failed answer, such as a truncated one."""
HIDDEN_STATE = "state"
"""The hidden state at the read-out."""
SHARES_BY_TENTH = "shares_by_tenth"
"""[10, 4] The mean share of each of the four categories of doubt in each tenth of the thinking."""
RETOKENISED = "retokenised"
"""Whether the answer came as text, and had to be tokenised again."""
UNLISTED_TOKENS = "unlisted"
"""How many of the answer's tokens the server counted, but gave no log-probability for."""


def record_of_trace(cell: Cell, trace: Trace, grader: Grader, *, keep: bool) -> Record:
    """Grade and score a generated answer.

    If `keep` is True, the verdict of the chosen rule (`grader.rule`) is also stored in the run.
    """
    item = trace.item
    verdicts = _verdicts(cell, trace, grader, keep)
    scores = score(trace)
    answer = StoredAnswer(
        cell=cell,
        item=item,
        text=fit_spreadsheet_cell(trace.answer),  # The report's CSV files show this text.
        verdicts=verdicts,
        thinks=trace.thinking,
        ending=ending_of(trace),
    )
    record = {
        columns.ID: item.id,
        columns.QUESTION: question_key(item, cell.task),
        columns.LIVE_STATUS: scores.status,  # The status before any grading, as a gate sees it.
        columns.FORCED: bool(trace.forced),
        columns.STORED_ANSWER: answer,
        STORED_CELL: cell,
        OUTPUT_IDENTITY: digest([trace.text, len(trace.token_ids), trace.finish]),
        SCORES: dict(scores),
        ABSENT_SCORES: scores.absent,
        VERDICTS: verdicts,
        RETOKENISED: trace.retokenised,
        UNLISTED_TOKENS: trace.unlisted,
        **_doubt_shares(trace),
    }
    if len(trace.state):  # It is empty unless local weights generated or replayed the answer.
        record[HIDDEN_STATE] = trace.state
    if grader.metric:  # Only a built-in task has a metric.
        prediction, normalised = cell.task_prediction(item.id, trace.answer, grader.metric)
        # The prediction in the form that the metric compares, such as "1000" for "$1,000".
        record[NORMALISED_PREDICTION] = normalised
        record[columns.PREDICTION] = fit_spreadsheet_cell(prediction)
        # The task also grades failed answers, such as truncated ones. We record that verdict unless
        # the logits were NaN or infinite, which makes the text meaningless.
        has_failed = trace.failure_status is not None
        if has_failed and trace.failure_status != "non_finite":
            record[CORRECT_DESPITE_FAILURE] = cell.task_verdicts(item.id, trace.answer).get(
                grader.metric
            )
    elif item.kind != "short":  # A short answer is free text, with no letter or formula to show.
        record[columns.PREDICTION] = fit_spreadsheet_cell(verdicts[grader.rule].prediction or "")
    return record


def record_of_ranking(cell: Cell, stored: Json, metric: str) -> Record:
    """Grade and score an item whose options were ranked by log-likelihood.

    `stored` is the item's stored data, and `metric` is the lm-eval metric that ranks the options.
    """
    item_id, logprobs = stored["id"], stored["logprobs"]
    # The metric chooses the option with the highest value. `values` is None if the metric needs the
    # options' texts, as `acc_norm` does, and the texts were not stored.
    values = option_ranking_values(stored, metric)
    # `failure` is a status such as "non_finite" if no option can be chosen, and otherwise None.
    failure, scores = choice_status_and_scores(values)
    correct = cell.task_verdicts(item_id, logprobs).get(metric)
    # `logprobs` starts with one value for each option. The metric `acc_mutual_info` adds a second
    # half, with each option's log-likelihood when the question is not shown.
    n_options = stored["options"]
    option_logprobs = logprobs[:n_options]
    return {
        columns.ID: item_id,
        # "question" is a hash of the question. Older data has only "key", a hash of the requests.
        columns.QUESTION: stored.get("question") or stored["key"],
        columns.LIVE_STATUS: failure or columns.SCORED,
        columns.PREDICTION: str(np.argmax(values)) if values else "",
        STORED_CELL: cell,
        # The likeliest option identifies the output. The exact log-likelihoods would vary with the
        # batch, and the prediction would vary with `metric`.
        OUTPUT_IDENTITY: str(np.argmax(option_logprobs)),
        SCORES: scores,
        ABSENT_SCORES: {} if values else dict.fromkeys(CHOICE_SCORES, NO_TEXTS_REASON),
        VERDICTS: {metric: Verdict.none(failure) if failure else Verdict.from_task_metric(correct)},
    }


def question_key(item: Item, task: str) -> str:
    """Return a key that is equal for the items that ask the same question.

    An imported answer can come without its question. Its key is then its task and id.
    """
    return item.identity if item.question else f"{task} {item.id}"


def why_ungraded(rule: str, verdict: Verdict, answer: StoredAnswer | None) -> str:
    """Return the reason why a rule left a finished answer ungraded.

    Args:
        rule: A name in `RULES`, a built-in task's metric, or `FIRST_METRIC_RULE`.
        verdict: What that rule returned, which says neither right nor wrong.
        answer: The answer, or None if the item's options were ranked by log-likelihood.
    """
    if rule == FIRST_METRIC_RULE:
        # A built-in task has this rule if none of its metrics is 0 or 1 on every item. The task
        # then cannot say which answers are right, so a person has to label them.
        return counting.NO_LABEL
    is_task_metric = rule not in RULES
    if is_task_metric:
        return counting.NO_TASK_VERDICT
    if not (answer and answer.item.golds):  # Without a gold, only a label can grade the answer.
        return counting.NO_LABEL
    if rule != JUDGE:  # A string rule could not tell, or gave up, as after a timeout.
        return counting.UNDECIDED
    if verdict.is_undecided:  # Grading finished, but could not tell whether the answer is right.
        return counting.UNDECIDED
    return counting.NO_JUDGE_VERDICT  # The judge has not seen the answer, or grading broke off.


def _verdicts(cell: Cell, trace: Trace, grader: Grader, keep: bool) -> dict[str, Verdict]:
    """Return an answer's verdict under each rule that applies, and its label if it has one."""
    # A built-in task is graded by one chosen metric, and our own tasks by every string rule.
    rules = [grader.metric] if grader.metric else list(grader.rules)
    # The judge needs a model, so it is included only if it was chosen or has been run before.
    has_stored_judge_verdicts = JUDGE in grader.store.rules
    if grader.rule == JUDGE or has_stored_judge_verdicts:
        rules.append(JUDGE)
    verdicts = {}
    for rule in rules:
        is_chosen_rule = rule == grader.rule
        verdicts[rule] = grader.verdict_by_rule(rule, cell, trace, keep=keep and is_chosen_rule)
    label = grader.label(cell, trace)
    if label:
        verdicts[LABELS] = label
    return verdicts


def _doubt_shares(trace: Trace) -> Record:
    """Return the shares of the four categories of doubt, at the read-out and along the thinking.

    A token's four shares are computed from its coordinates, and sum to 1. They are averaged over
    each tenth of the thinking, or of the answer if the model does not think. A trace without
    coordinates gives `{}`.
    """
    if not (trace.has("coordinates") and len(trace.token_ids)):
        return {}
    # The read-out is at the end of the thinking, or of the answer if there is no thinking.
    shares = doubt_shares(trace.coordinates[: trace.readout + 1])  # [tokens, 4]
    # The tenth, from 0 to 9, in which each token lies.
    tenths = np.arange(len(shares)) * columns.N_TENTHS // len(shares)
    sums_by_category = [
        np.bincount(tenths, weights=category_shares, minlength=columns.N_TENTHS)
        for category_shares in shares.T
    ]
    sums = np.column_stack(sums_by_category)  # [10, 4]
    n_tokens = np.bincount(tenths, minlength=columns.N_TENTHS)  # [10]
    means = ratio(sums, n_tokens[:, None])  # NaN for a tenth without tokens.
    at_readout = dict(zip(columns.DOUBT_SHARES, shares[-1].tolist(), strict=True))
    return {SHARES_BY_TENTH: means, **at_readout}
