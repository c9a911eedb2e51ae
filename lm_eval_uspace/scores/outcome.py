"""Whether a trace counts, and whether its answer is right."""

from dataclasses import dataclass

from lm_eval_uspace.traces.trace import Trace

STATUSES = ("scored", "truncated", "no_marker", "multi_marker", "no_answer", "non_finite")


@dataclass(frozen=True)
class Outcome:
    status: str
    correct: bool | None = None
    """None unless the status is `scored`."""
    prediction: str | None = None
    grader_problem: str | None = None
    """Set where the grader raised or ran out of time or memory."""


def outcome(trace: Trace, rule: str = "paper") -> Outcome:
    if status := _unfit_status(trace):
        return Outcome(status)
    verdict = trace.item.grade(trace.answer, rule)
    status = "no_answer" if verdict.correct is None else "scored"
    return Outcome(status, verdict.correct, verdict.prediction, verdict.problem)


def _unfit_status(trace: Trace) -> str | None:
    """The first reason, if any, why the trace has no answer to grade."""
    if trace.finish == "non_finite":
        return "non_finite"
    if trace.finish == "length":
        return "truncated"
    if trace.thinking and trace.markers != 1:
        return "multi_marker" if trace.markers else "no_marker"
    if len(trace.token_ids) <= 1:
        return "no_answer"
    return None
