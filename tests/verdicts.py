"""Test helpers that grade an item or a trace directly, without a run folder."""

from lm_eval_uspace.grading.rules import apply_rule
from lm_eval_uspace.grading.verdict import Gold


def graded(item, text, rule="paper"):
    """Return the verdict of a rule on an answer to an item."""
    return apply_rule(rule, text, Gold.from_item(item))


def status_of(trace, rule="paper"):
    """Return the status that a trace has under a rule, such as `scored` or `truncated`."""
    if trace.failure_status:
        return trace.failure_status
    return "no_answer" if graded(trace.item, trace.answer, rule).correct is None else "scored"
