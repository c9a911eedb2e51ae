"""Grade and score one stored answer, for `from_runs.py` to put in a cell's columns.

Traces are read one at a time and let go, so that a run's tokens are never all in memory.
"""

from typing import Any

import numpy as np

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import StoredAnswer
from lm_eval_uspace.analysis.read.raw_cell import PREDICTION_KEY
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
"""One answer's entries, under the names in `columns.py` and those below. Some can be absent."""

STORED_CELL = "folder"
"""The stored `Cell` that holds the answer."""
CONTENT_HASH = "content"
"""A hash of what the model gave, to tell a copy from another answer to the same item."""
SCORES = "scores"
ABSENT_SCORES = "absent"
"""The scores that the answer's source cannot give, each with the reason."""
VERDICTS = "verdicts"
"""The verdict of each rule that applies, and under `labels` a person's."""
TASK_VERDICT = "task_verdict"
"""A built-in task's own verdict on an answer in which the model failed."""
HIDDEN_STATE = "state"
"""The hidden state at the read-out."""
SHARES_BY_TENTH = "shares_by_tenth"
"""[tenths, kinds] Each kind of doubt's mean share in each tenth of the thinking."""
RETOKENISED = "retokenised"
"""Whether the answer came as text, and had to be tokenised again."""
UNLISTED_TOKENS = "unlisted"
"""How many of the answer's tokens the server counted, but gave no log-probability for."""


def trace_record(cell: Cell, trace: Trace, grader: Grader, *, keep: bool) -> Record:
    """Grade and score a generated answer. With `keep`, the main rule's verdict is saved."""
    item = trace.item
    verdicts = _verdicts(cell, trace, grader, keep)
    scores = score(trace)
    answer = StoredAnswer(
        cell=cell,
        item=item,
        text=fit_spreadsheet_cell(trace.answer),
        verdicts=verdicts,
        thinks=trace.thinking,
        ending=ending_of(trace),
    )
    record = {
        columns.ID: item.id,
        columns.QUESTION: question_key(item, cell.task),
        columns.LIVE_STATUS: scores.status,
        columns.FORCED: bool(trace.forced),
        columns.STORED_ANSWER: answer,
        STORED_CELL: cell,
        CONTENT_HASH: digest([trace.text, len(trace.token_ids), trace.finish]),
        SCORES: dict(scores),
        ABSENT_SCORES: scores.absent,
        VERDICTS: verdicts,
        RETOKENISED: trace.retokenised,
        UNLISTED_TOKENS: trace.unlisted,
        **_doubt_shares(trace),
    }
    if len(trace.state):  # An answer that was never replayed has none.
        record[HIDDEN_STATE] = trace.state
    if grader.metric:  # Only a built-in task has a metric.
        prediction, record[PREDICTION_KEY] = cell.task_prediction(
            item.id, trace.answer, grader.metric
        )
        record[columns.PREDICTION] = fit_spreadsheet_cell(prediction)
        # The task also grades an answer in which the model failed, such as a truncated one. After
        # NaN or infinite logits the text means nothing, so that verdict is not used.
        # `failure_status` is the status that says how the answer failed, or None if it did not.
        if trace.failure_status not in (None, "non_finite"):
            record[TASK_VERDICT] = cell.task_verdicts(item.id, trace.answer).get(grader.metric)
    elif item.kind != "short":  # A free sentence has no prediction.
        record[columns.PREDICTION] = fit_spreadsheet_cell(verdicts[grader.rule].prediction or "")
    return record


def choice_record(cell: Cell, stored: Json, metric: str) -> Record:
    """Grade and score an item whose options were ranked by log-likelihood, as `metric` does."""
    item_id, logprobs = stored["id"], stored["logprobs"]
    values = option_ranking_values(stored, metric)
    failure, scores = choice_status_and_scores(values)
    correct = cell.task_verdicts(item_id, logprobs).get(metric)
    return {
        columns.ID: item_id,
        columns.QUESTION: stored.get("question") or stored["key"],
        columns.LIVE_STATUS: failure or columns.SCORED,
        columns.PREDICTION: str(np.argmax(values)) if values else "",
        STORED_CELL: cell,
        # Only the chosen option identifies the answer, since log-likelihoods vary slightly with
        # the batch. Entries after the first `options` are not the options' own likelihoods.
        CONTENT_HASH: str(np.argmax(logprobs[: stored["options"]])),
        SCORES: scores,
        ABSENT_SCORES: {} if values else dict.fromkeys(CHOICE_SCORES, NO_TEXTS_REASON),
        VERDICTS: {metric: Verdict.none(failure) if failure else Verdict.from_task_metric(correct)},
    }


def question_key(item: Item, task: str) -> str:
    """Return a key that is equal for the items that ask the same question.

    An imported answer can come without its question. Then only its task and id name it.
    """
    return item.identity if item.question else f"{task} {item.id}"


def why_ungraded(rule: str, verdict: Verdict, answer: StoredAnswer | None) -> str:
    """Return the reason to give if a rule has no verdict on a finished answer.

    Args:
        rule: A name in `RULES`, or a built-in task's metric.
        verdict: What that rule gave.
        answer: None for options that were ranked by log-likelihood.
    """
    if rule not in RULES:
        # `FIRST_METRIC_RULE` stands in where a built-in task has no 0-or-1 metric. Only labels can
        # help.
        return counting.NO_LABEL if rule == FIRST_METRIC_RULE else counting.NO_TASK_VERDICT
    if not (answer and answer.item.golds):
        return counting.NO_LABEL
    # The judge leaves undecided what it cannot read. Asking it again would not help.
    awaits_judge = rule == JUDGE and not verdict.is_undecided
    return counting.NO_JUDGE_VERDICT if awaits_judge else counting.UNDECIDED


def _verdicts(cell: Cell, trace: Trace, grader: Grader, keep: bool) -> dict[str, Verdict]:
    """Return an answer's verdict under each rule that applies, and its label if it has one."""
    # A built-in task has its one metric. Our own tasks get a verdict from each string rule.
    rules = [grader.metric] if grader.metric else list(grader.rules)
    # `store.rules` names the rules that have stored verdicts.
    uses_judge = grader.rule == JUDGE or JUDGE in grader.store.rules
    if uses_judge:
        rules.append(JUDGE)
    verdicts = {}
    for rule in rules:
        verdicts[rule] = grader.verdict_by_rule(
            rule, cell, trace, keep=keep and rule == grader.rule
        )
    label = grader.label(cell, trace)
    if label:
        verdicts[LABELS] = label
    return verdicts


def _doubt_shares(trace: Trace) -> Record:
    """Return each kind of doubt's share at the read-out, and in each tenth of the thinking.

    Without thinking, the tenths are of the answer. Without a lens, there are no entries.
    """
    if not (trace.has("coordinates") and len(trace.token_ids)):
        return {}
    shares = doubt_shares(trace.coordinates[: trace.readout + 1])  # [tokens, kinds]
    # The tenth, from 0 to 9, in which each token lies.
    tenths = np.arange(len(shares)) * columns.TENTHS // len(shares)
    sums = np.column_stack(
        [np.bincount(tenths, weights=of_kind, minlength=columns.TENTHS) for of_kind in shares.T]
    )
    sizes = np.bincount(tenths, minlength=columns.TENTHS)
    at_readout = dict(zip(columns.DOUBT_SHARES, shares[-1].tolist(), strict=True))
    return {SHARES_BY_TENTH: ratio(sums, sizes[:, None]), **at_readout}
