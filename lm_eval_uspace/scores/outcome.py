"""Whether a trace counts, and whether its answer is right."""

from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata

from lm_eval_uspace.files import digest
from lm_eval_uspace.grading.rules import RULES, Verdict
from lm_eval_uspace.scores.task_verdicts import stored_verdicts
from lm_eval_uspace.traces.cell import Cell
from lm_eval_uspace.traces.trace import Trace

STATUSES = ("scored", "truncated", "no_marker", "multi_marker", "no_answer", "non_finite")
UNGRADED = "ungraded"
"""The status of an answer that has no verdict, in a stock task or a table."""


@dataclass(frozen=True)
class Outcome:
    """A trace's status and, if it has an answer, the verdict on it."""

    status: str
    correct: bool | None = None
    """None unless the status is `scored`."""
    prediction: str | None = None
    grader_problem: str | None = None
    """Set where the grader raised or ran out of time or memory."""


def outcome(
    trace: Trace, rule: str = "paper", cell: Cell | None = None, *, keep: bool = False
) -> Outcome:
    """With its `cell`, a stored verdict is used if there is one, and `keep` stores a new one."""
    if status := unfit_status(trace.finish, trace.thinking, trace.markers, len(trace.token_ids)):
        return Outcome(status)
    if cell and rule not in RULES:
        correct = stored_verdicts(cell, trace.item_id, trace.answer).get(rule)
        return Outcome(UNGRADED if correct is None else "scored", correct)
    key = digest([RULES[rule].version, _grader_version(), asdict(trace.item), trace.answer])
    slot = cell and cell.slot(f"verdicts/{rule}", trace.item_id, key)
    if stored := slot and slot.read():
        verdict = Verdict(stored["prediction"], stored["correct"])
    else:
        verdict = trace.item.grade(trace.answer, rule)
        # A grader that ran out of time may finish on another machine.
        if slot and keep and not verdict.problem:
            slot.write(
                {"id": trace.item_id, "prediction": verdict.prediction, "correct": verdict.correct}
            )
    status = "no_answer" if verdict.correct is None else "scored"
    return Outcome(status, verdict.correct, verdict.prediction, verdict.problem)


def unfit_status(finish: str | None, thinking: bool, markers: int, length: int) -> str | None:
    """The first reason, if any, why a generation has no answer to grade."""
    if finish == "non_finite":
        return "non_finite"
    if finish == "length":
        return "truncated"
    if thinking and markers != 1:
        return "multi_marker" if markers else "no_marker"
    return "no_answer" if length <= 1 else None


@cache
def _grader_version() -> str:
    return metadata.version("math-verify")
