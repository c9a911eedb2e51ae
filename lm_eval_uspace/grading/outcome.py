"""Whether a trace counts, and whether its answer is right."""

from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata

from lm_eval_uspace.files import digest
from lm_eval_uspace.grading.judge import FAILED, open_judge
from lm_eval_uspace.grading.rules import JUDGE, LABELS, RULES
from lm_eval_uspace.grading.task_verdicts import stored_verdicts, under_labels
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.slot import Slot
from lm_eval_uspace.store.trace import Trace

STATUSES = ("scored", "truncated", "no_marker", "multi_marker", "no_answer", "non_finite")
UNGRADED = "ungraded"
"""The status of an answer that has no verdict: it is neither right nor wrong."""


@dataclass(frozen=True)
class Outcome:
    """A trace's status and, if it has an answer, the verdict on it."""

    status: str
    correct: bool | None = None
    """None unless the status is `scored`."""
    prediction: str | None = None
    grader_problem: str | None = None
    """Set where the grader raised or ran out of time or memory."""
    reason: str = ""
    by: str = ""
    """The judge's model, or the file that a label came from."""


def outcome(
    trace: Trace,
    rule: str = "paper",
    cell: Cell | None = None,
    *,
    keep: bool = False,
    under: str | None = None,
) -> Outcome:
    """With its `cell`, a stored verdict is used if there is one, and `keep` stores a new one.

    A cell's answers go to the judge only with `keep`, so that a report never loads a model.
    `under` is the cell's `under_labels`, which for a stock task is costly to look up each time.
    """
    if status := unfit(trace):
        return Outcome(status)
    if cell and (stored := stored_outcome(cell, trace, rule)):
        return stored
    if cell and rule == LABELS:
        return outcome(trace, under or under_labels(cell), cell, keep=keep)
    if cell and rule not in RULES:
        correct = stored_verdicts(cell, trace.item_id, trace.answer).get(rule)
        return Outcome(UNGRADED if correct is None else "scored", correct, reason=rule)
    if not trace.item.has_gold:
        return Outcome(UNGRADED, reason="there is no gold")
    is_judged = rule == JUDGE and trace.item.kind == "short"
    if cell and is_judged and not keep:
        return Outcome(UNGRADED, reason="the judge has not seen it")
    verdict, by = trace.item.grade(trace.answer, rule), open_judge().name if is_judged else ""
    if cell and keep:
        store(cell, trace, rule, verdict, by)
    return _outcome(verdict, by)


def stored_outcome(cell: Cell, trace: Trace, rule: str) -> Outcome | None:
    if rule not in RULES or not (record := _slot(cell, trace, rule).read()):
        return None
    verdict = Verdict(record["prediction"], record["correct"], reason=record.get("reason", ""))
    return _outcome(verdict, record.get("by", ""))


def store(cell: Cell, trace: Trace, rule: str, verdict: Verdict, by: str = "") -> None:
    slot = _slot(cell, trace, rule)
    if verdict.problem:  # It is tried again: the grader may finish on another machine.
        slot.clear()
        return
    fields = {"prediction": verdict.prediction, "correct": verdict.correct}
    slot.write({"id": trace.item_id, "rule": rule, **fields, "reason": verdict.reason, "by": by})


def unfit(trace: Trace) -> str | None:
    # Some servers do not count the stop token, and then one token can be a whole answer.
    is_given = trace.retokenised or trace.top_entropy is not None or "distribution" in trace.lacks
    length = len(trace.token_ids) + (is_given and bool(trace.answer))
    return unfit_status(trace.finish, trace.thinking, trace.markers, length)


def unfit_status(finish: str | None, thinking: bool, markers: int, length: int) -> str | None:
    """The first reason, if any, why a generation has no answer to grade."""
    if finish == "non_finite":
        return "non_finite"
    if finish == "length":
        return "truncated"
    if thinking and markers != 1:
        return "multi_marker" if markers else "no_marker"
    return "no_answer" if length <= 1 else None


def _outcome(verdict: Verdict, by: str) -> Outcome:
    missing = UNGRADED if verdict.problem == FAILED else "no_answer"
    status = missing if verdict.correct is None else "scored"
    return Outcome(status, verdict.correct, verdict.prediction, verdict.problem, verdict.reason, by)


def _slot(cell: Cell, trace: Trace, rule: str) -> Slot:
    # A person's work must outlive any change to our graders.
    graded = [trace.item.prompt] if rule == LABELS else [_grader_version(), asdict(trace.item)]
    key = digest([RULES[rule].version, *graded, trace.answer])
    return cell.slot(f"verdicts/{rule}", trace.item_id, key)


@cache
def _grader_version() -> str:
    return metadata.version("math-verify")
