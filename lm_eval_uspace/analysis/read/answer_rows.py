"""One stored answer, graded and scored: a row of the cell that `from_runs.py` puts together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.scored import ALONG, FORCED, JUDGED, PREDICTION, SHARES, TENTHS, Answer
from lm_eval_uspace.analysis.stats.arrays import Bools
from lm_eval_uspace.analysis.stats.ranking import ratio
from lm_eval_uspace.data.tables.csv_text import fit_spreadsheet_cell
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.scores.choices import (
    CHOICE_SCORES,
    NO_TEXTS_REASON,
    choice_outcome,
    ranked_values,
)
from lm_eval_uspace.scores.registry import absent_scores, score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Trace, category_shares
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.files import Json, digest


@dataclass(frozen=True)
class AnswerRow:
    """All that a report needs of one answer. It holds none of its tokens."""

    cell: Cell
    id: str
    question: str
    content: str
    """A hash of what the model gave, to tell a copy from another answer to the same item."""
    scores: dict[str, float]
    verdicts: dict[str, Verdict]
    absent: dict[str, str]
    columns: dict[str, Any]
    """Its entries of `ScoredCell.columns`."""
    answer: Answer | None = None
    by_task: bool | None = None
    """A stock task's own verdict on an answer that is not scored."""
    state: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    retokenised: bool = False
    unlisted: int = 0


def trace_row(cell: Cell, trace: Trace, grader: Grader, keep: bool) -> AnswerRow:
    """With the verdict under each rule that applies. `keep` is the grader's."""
    item, rules = trace.item, [grader.metric] if grader.metric else grader.rules
    rules = [*rules, *[JUDGE] * (JUDGE in (*grader.store.rules, grader.rule))]
    verdicts = {r: grader.under(r, cell, trace, keep=keep and r == grader.rule) for r in rules}
    if label := grader.label(cell, trace):
        verdicts[LABELS] = label
    is_judged = grader.metric and trace.fault not in (None, "non_finite")
    by_task = cell.task_verdicts(item.id, trace.answer) if is_judged else {}
    columns = {FORCED: bool(trace.forced), **_shares(trace)}
    if prediction := fit_spreadsheet_cell(_prediction(cell, trace, grader, verdicts)):
        columns[PREDICTION] = prediction
    return AnswerRow(
        cell=cell,
        id=item.id,
        question=item.identity if item.question else f"{cell.task} {item.id}",
        content=digest([trace.text, len(trace.token_ids), trace.finish]),
        scores=score(trace),
        verdicts=verdicts,
        absent=absent_scores(trace),
        columns=columns,
        answer=Answer(cell, item, fit_spreadsheet_cell(trace.answer), verdicts, trace.thinking),
        by_task=by_task.get(str(grader.metric)),
        state=trace.state,
        retokenised=trace.retokenised,
        unlisted=trace.unlisted,
    )


def _prediction(cell: Cell, trace: Trace, grader: Grader, verdicts: dict[str, Verdict]) -> str:
    """The letter or the maths that the rule has read. A free sentence has none."""
    if grader.metric:
        return cell.task_prediction(trace.item_id, trace.answer, grader.metric)
    return "" if trace.item.kind == "short" else verdicts[grader.rule].prediction or ""


def _shares(trace: Trace) -> dict[str, Any]:
    """The kinds of doubt. Without thinking, the tenths are of the answer."""
    if not (trace.has("coordinates") and len(trace.token_ids)):
        return {}
    shares = category_shares(trace.coordinates[: trace.readout + 1])
    tenths = np.arange(len(shares)) * TENTHS // len(shares)
    sums = np.column_stack([np.bincount(tenths, own, TENTHS) for own in shares.T])
    along = ratio(sums, np.bincount(tenths, minlength=TENTHS)[:, None])
    return {ALONG: along, **dict(zip(SHARES, shares[-1].tolist(), strict=True))}


def choice_row(cell: Cell, record: Json, metric: str) -> AnswerRow:
    """Of an item whose options were ranked by log-likelihood, as the task's `metric` ranks them."""
    id_, logprobs, options = record["id"], record["logprobs"], record["options"]
    values = ranked_values(record, metric)
    status, scores = choice_outcome(values)
    correct = cell.task_verdicts(id_, logprobs).get(metric)
    return AnswerRow(
        cell=cell,
        id=id_,
        question=record.get("question") or record["key"],
        # Another batch rounds the log-likelihoods otherwise, and that is no other answer.
        content=str(np.argmax(logprobs[:options])),
        scores=scores,
        verdicts={metric: Verdict.none(status) if status else Verdict.from_task_metric(correct)},
        absent={} if values else dict.fromkeys(CHOICE_SCORES, NO_TEXTS_REASON),
        columns={PREDICTION: str(np.argmax(values))} if values else {},
    )


def stacked_columns(rows: Sequence[AnswerRow], finished: Bools) -> dict[str, NDArray]:
    """The columns that any row has, blank in the other rows."""
    blanks = {FORCED: False, PREDICTION: "", ALONG: np.full((TENTHS, len(SHARES)), np.nan)}
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row.columns):
        values = [row.columns.get(name, blanks.get(name, np.nan)) for row in rows]
        is_text = name == PREDICTION
        columns[name] = (
            np.where(finished, np.array(values, object), "") if is_text else np.array(values)
        )
    return columns | {JUDGED: np.array([row.by_task is not None for row in rows], bool)}


def stacked_states(rows: Sequence[AnswerRow]) -> NDArray[np.float32] | None:
    """NaN for an answer that has none, as it was never replayed."""
    if len(widths := {len(row.state) for row in rows} - {0}) != 1:
        return None
    blank = np.full(widths.pop(), np.nan, np.float32)
    return np.array([row.state if len(row.state) else blank for row in rows])
