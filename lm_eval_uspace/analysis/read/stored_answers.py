"""Grade and score one answer of a run folder, and return the results as a `Record`.

`run_cell.py` turns the records into columns. A record does not refer to its trace, so a run's
tokens are never all in memory at once.

In this module, a *metric* is the lm-eval metric that grades a built-in task, such as `exact_match`.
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
"""One answer's results, by column name or by one of the keys below."""

# The keys that every record has.
STORED_CELL = "folder"
"""The `Cell` object for the folder that holds the answer."""
OUTPUT_IDENTITY = "content"
"""A text for checking that two folders, such as two shards, hold the same answer to an item."""
SCORES = "scores"
"""The answer's scores by name."""
ABSENT_SCORES = "absent"
"""The scores that could not be computed, each with the reason."""
VERDICTS = "verdicts"
"""The verdicts by rule name. A person's label counts as the verdict of the rule `LABELS`."""

# The keys that only some records have.
CORRECT_DESPITE_FAILURE = "task_verdict"
"""Whether a built-in task's metric accepts a failed answer, or None if it has not graded it."""
HIDDEN_STATE = "state"
"""The hidden state at the read-out."""
SHARES_BY_TENTH = "shares_by_tenth"
"""The mean share of each category of doubt in each tenth of the tokens up to the read-out."""
RETOKENISED = "retokenised"
"""Whether the answer came as text, so that its tokens are ours and may not be the model's."""
UNLISTED_TOKENS = "unlisted"
"""How many of the answer's tokens the server counted, but gave no log-probability for."""


def record_of_trace(cell: Cell, trace: Trace, grader: Grader, *, keep: bool) -> Record:
    """Grade and score a generated answer.

    If `keep` is True, a newly computed verdict of `grader.rule` is also saved in the run folder.
    """
    item = trace.item
    verdicts = _verdicts(cell, trace, grader, save=keep)
    scores = score(trace)  # A dict with the attributes `status` and `absent`.
    answer = StoredAnswer(
        cell=cell,
        item=item,
        text=fit_spreadsheet_cell(trace.answer),  # Cut to a length that a spreadsheet can show.
        verdicts=verdicts,
        thinks=trace.thinking,
        ending=ending_of(trace),
    )
    record = {
        columns.ID: item.id,
        columns.QUESTION: question_key(item, cell.task),
        columns.STATUS_BEFORE_GRADING: scores.status,
        columns.FORCED: bool(trace.forced),
        columns.STORED_ANSWER: answer,
        STORED_CELL: cell,
        OUTPUT_IDENTITY: digest([trace.text, len(trace.token_ids), trace.finish]),
        SCORES: dict(scores),
        ABSENT_SCORES: scores.absent,
        VERDICTS: verdicts,
        RETOKENISED: trace.retokenised,
        UNLISTED_TOKENS: trace.unlisted,
        **_doubt_entries(trace),
    }
    if len(trace.state):  # Only local weights give a hidden state.
        record[HIDDEN_STATE] = trace.state
    if grader.metric:  # Only a built-in task has a metric.
        record.update(_builtin_task_entries(cell, trace, grader.metric))
    elif item.kind != "short":  # A short answer is free text, with no letter or formula to show.
        record[columns.PREDICTION] = fit_spreadsheet_cell(verdicts[grader.rule].prediction or "")
    return record


def _builtin_task_entries(cell: Cell, trace: Trace, metric: str) -> dict[str, Any]:
    """Return the record's entries for what lm-eval stored when it graded the answer."""
    # For example, the filter extracts "$1,000", and the metric compares "1000".
    prediction, normalised = cell.task_prediction(trace.item_id, trace.answer, metric)
    entries: dict[str, Any] = {
        NORMALISED_PREDICTION: normalised,
        columns.PREDICTION: fit_spreadsheet_cell(prediction),
    }
    # We give a failed answer no verdict, but lm-eval grades its text anyway. The report lists that
    # grade as `task_correct`, unless NaN or infinite logits have made the text meaningless.
    has_failed = trace.failure_status is not None
    if has_failed and trace.failure_status != "non_finite":
        correct_by_metric = cell.task_verdicts(trace.item_id, trace.answer)
        entries[CORRECT_DESPITE_FAILURE] = correct_by_metric.get(metric)
    return entries


def record_of_ranking(cell: Cell, stored: Json, metric: str) -> Record:
    """Grade and score an item for which the model wrote no text, but ranked the options.

    Args:
        cell: The cell that holds the item.
        stored: The item's stored data. "options" is the number of options, and "logprobs" has a
            log-likelihood for each. For `acc_mutual_info`, "logprobs" has a second half, with the
            options' log-likelihoods without the question. "question" is a hash of the question.
            Older data lacks it, and "key", a hash of lm-eval's requests, is used instead.
        metric: Decides by which values the options are ranked. For example, `acc_norm` divides each
            log-likelihood by the length of the option's text.
    """
    item_id, logprobs, n_options = stored["id"], stored["logprobs"], stored["options"]
    # `ranking_values` is None if the metric needs the options' texts, and they were not stored. The
    # item then has no prediction and lacks the `CHOICE_SCORES`, but it has not failed.
    ranking_values = option_ranking_values(stored, metric)
    failure_status, scores = choice_status_and_scores(ranking_values)

    correct_by_metric = cell.task_verdicts(item_id, response=logprobs)
    if failure_status:
        verdict = Verdict.none(failure_status)  # Neither right nor wrong.
    else:
        verdict = Verdict.from_task_metric(correct_by_metric.get(metric))

    # The likeliest option identifies the output. The log-likelihoods themselves vary slightly with
    # the other items in a batch, and the prediction varies with `metric`.
    likeliest_option = np.argmax(logprobs[:n_options])
    return {
        columns.ID: item_id,
        columns.QUESTION: stored.get("question") or stored["key"],
        columns.STATUS_BEFORE_GRADING: failure_status or columns.SCORED,
        columns.PREDICTION: str(np.argmax(ranking_values)) if ranking_values else "",
        STORED_CELL: cell,
        OUTPUT_IDENTITY: str(likeliest_option),
        SCORES: scores,
        ABSENT_SCORES: {} if ranking_values else dict.fromkeys(CHOICE_SCORES, NO_TEXTS_REASON),
        VERDICTS: {metric: verdict},
    }


def question_key(item: Item, task: str) -> str:
    """Return a key that is equal for the items that ask the same question.

    An imported answer can come without its question. Its key is then its task and id.
    """
    return item.identity if item.question else f"{task} {item.id}"


def why_ungraded(rule: str, verdict: Verdict, answer: StoredAnswer | None) -> str:
    """Return the reason why an answer has the status `ungraded`.

    Args:
        rule: A string rule, the judge or a metric. It is the placeholder `FIRST_METRIC_RULE` for a
            built-in task that has no metric that says right or wrong.
        verdict: What that rule returned.
        answer: The answer, or None if the model only ranked options.
    """
    if rule == FIRST_METRIC_RULE:  # Without a metric, only a person's label can grade the answer.
        return counting.NO_LABEL
    is_metric = rule not in RULES
    if is_metric:
        return counting.NO_TASK_VERDICT
    has_gold = answer is not None and bool(answer.item.golds)
    if not has_gold:  # Both the string rules and the judge need a gold, but a label does not.
        return counting.NO_LABEL
    # `is_undecided` is False if grading has not run yet, or ended in an error such as a timeout.
    awaits_judge = rule == JUDGE and not verdict.is_undecided
    return counting.NO_JUDGE_VERDICT if awaits_judge else counting.UNDECIDED


def _verdicts(cell: Cell, trace: Trace, grader: Grader, *, save: bool) -> dict[str, Verdict]:
    """Return the record's `VERDICTS`. With `save`, a new verdict of `grader.rule` is saved."""
    verdicts = {}
    for rule in _rules_to_apply(grader):
        saves_this_rule = save and rule == grader.rule
        verdicts[rule] = grader.verdict_by_rule(rule, cell, trace, keep=saves_this_rule)
    label_verdict = grader.label(cell, trace)
    if label_verdict is not None:
        verdicts[LABELS] = label_verdict
    return verdicts


def _rules_to_apply(grader: Grader) -> list[str]:
    """Return the names of the rules whose verdicts a record holds."""
    # A built-in task is graded by its metric, and our tasks by all the string rules.
    names = [grader.metric] if grader.metric else list(grader.rules)
    has_judge_run_before = JUDGE in grader.store.rules
    if grader.rule == JUDGE or has_judge_run_before:
        names.append(JUDGE)
    return names


def _doubt_entries(trace: Trace) -> dict[str, Any]:
    """Return the record's entries for the categories of doubt, or {} without coordinates.

    A token's four *shares* sum to 1, and say how its doubt is divided among the categories. The
    entries hold the shares at the read-out, and their means over the tokens up to the read-out.
    """
    if not trace.has("coordinates") or len(trace.token_ids) == 0:
        return {}
    shares_up_to_readout = doubt_shares(trace.coordinates[: trace.readout + 1])  # [tokens, 4]
    shares_at_readout = shares_up_to_readout[-1].tolist()
    share_by_column_name = dict(zip(columns.DOUBT_SHARES, shares_at_readout, strict=True))
    return {SHARES_BY_TENTH: _mean_by_tenth(shares_up_to_readout), **share_by_column_name}


def _mean_by_tenth(shares: np.ndarray) -> np.ndarray:
    """Average shares of shape [tokens, 4] over each tenth of the tokens, giving shape [10, 4].

    A tenth without tokens gets NaN.
    """
    n_tokens = len(shares)
    tenth_of_token = np.arange(n_tokens) * columns.N_TENTHS // n_tokens  # From 0 to 9.
    sums_by_category = [
        np.bincount(tenth_of_token, weights=category_shares, minlength=columns.N_TENTHS)
        for category_shares in shares.T
    ]
    tokens_per_tenth = np.bincount(tenth_of_token, minlength=columns.N_TENTHS)
    return ratio(np.column_stack(sums_by_category), tokens_per_tenth[:, None])
