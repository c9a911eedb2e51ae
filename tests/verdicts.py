"""A rule's verdict on an item or a trace, with no run folder."""

from lm_eval_uspace.grading.rules import apply_rule
from lm_eval_uspace.grading.verdict import Gold


def graded(item, text, rule="paper"):
    return apply_rule(rule, text, Gold.of(item))


def status_of(trace, rule="paper"):
    if trace.fault:
        return trace.fault
    return "no_answer" if graded(trace.item, trace.answer, rule).correct is None else "scored"
