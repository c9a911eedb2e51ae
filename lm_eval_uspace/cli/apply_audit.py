"""Print how a gate did on some answers, and whether its risk holds, for `uspace apply`."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis.audit import Decisions, GateAudit, count_unchecked
from lm_eval_uspace.analysis.cell import describe_how_to_complete, describe_lacking_answers
from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.report.write.text import terminal_table, wrap_for_terminal
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.formatting import (
    confidence_level,
    format_interval,
    join_with_and,
    percent,
)
from lm_eval_uspace.utils.grouping import group_by

_MOST_REASONS = 5
"""How many different reasons for deferring an answer are printed."""


def _of_the_gates_model(decisions: Decisions) -> Decisions:
    """Keep the models to which the gate applies, or all models if it applies to none.

    The gate defers every answer of another model, without a probability. Counting those answers
    would understate the share that it keeps.
    """
    judged_models = set()
    for cell, cell_decisions in decisions.items():
        if any(not math.isnan(decision.probability) for decision in cell_decisions):
            judged_models.add(cell.model)
    selected = {cell: decisions[cell] for cell in decisions if cell.model in judged_models}
    return selected or decisions


def print_audit(gate: Gate, all_decisions: Decisions) -> bool:
    """Print how the gate did. Return whether its risk is broken, or it keeps nothing."""
    risk = gate.fields["risk"]
    decisions = _of_the_gates_model(all_decisions)
    cells = list(decisions)
    overall = GateAudit.from_decisions(decisions)
    by_task = {
        task: GateAudit.from_decisions({cell: decisions[cell] for cell in task_cells})
        for task, task_cells in group_by(cells, lambda cell: cell.task).items()
    }
    # Unchecked answers are those that the gate keeps, or might keep, but that lack a verdict. If
    # many answers are lacking, the checked ones may not be representative.
    unchecked = count_unchecked(decisions)
    is_representative = not (unchecked and any(cell.lacks_many_answers for cell in cells))
    audits = {**by_task, "all": overall} if len(by_task) > 1 else by_task
    print_safely(terminal_table(_audit_table(audits, is_representative)))
    for sentence in _reason_sentences(all_decisions):
        print_safely(wrap_for_terminal(sentence))

    # The unchecked answers matter only if they could rescue the gate, by being kept and right.
    # So `at_best` counts them as tested, and adds no errors. An audit `breaks` a risk if its whole
    # interval for the share of wrong answers lies above that risk.
    at_best = replace(overall, tested=overall.tested + unchecked)
    # A kept reply without an answer is tested although it has no label, and is always wrong.
    has_verdicts = overall.tested or any(cell.n_scored for cell in cells)
    if not overall.kept:
        sentences = ["The gate keeps none of these answers, so it has failed."]
    elif has_verdicts and not (is_representative or at_best.exceeds_risk(risk)):
        why = (
            f"The risk cannot be checked: {describe_lacking_answers(cells)}. "
            f"{describe_how_to_complete(cells)}"
        )
        print_safely(wrap_for_terminal(why))
        return False
    else:
        sentences = list(_risk_sentences(overall, by_task, risk))
    for sentence in sentences:
        print_safely(wrap_for_terminal(sentence))
    return not overall.kept or overall.exceeds_risk(risk)


def _reason_sentences(decisions: Decisions) -> Iterator[str]:
    """Yield the commonest reasons for which answers were deferred without a probability."""
    reasons = Counter[str | None]()
    for cell_decisions in decisions.values():
        reasons.update(each.reason for each in cell_decisions if math.isnan(each.probability))
    for reason, count in reasons.most_common(_MOST_REASONS):
        yield f"{count:,} deferred without a probability: {reason}."


def _audit_table(audits: dict[str, GateAudit], is_representative: bool) -> ReportTable:
    header = ["Task", "Answers", "Kept (%)", "Tested", "Wrong among kept (%, 95% interval)"]
    rows: list[list[TableEntry | str]] = []
    for task, audit in audits.items():
        wrong = TableEntry(percent(math.nan))
        if audit.tested and is_representative:
            wrong = TableEntry(percent(audit.errors / audit.tested), format_interval(*audit.bounds))
        kept = percent(audit.kept / max(audit.answers, 1))
        rows.append([task, f"{audit.answers:,}", kept, f"{audit.tested:,}", wrong])
    caption = (
        "The risk is tested on the kept answers that are graded, with one answer for each "
        "question. In a table without ids, only one seed is used."
    )
    return ReportTable("The gate's decisions", header, rows, caption)


def _risk_sentences(
    overall: GateAudit, by_task: dict[str, GateAudit], risk: float
) -> Iterator[str]:
    if not overall.tested:
        yield "No kept answer has a label, so the risk is not checked."
        return
    stated_risk = confidence_level(risk)
    evidence = f"{overall.errors:,} of {overall.tested:,} kept answers are wrong"
    if overall.exceeds_risk(risk):
        yield f"The risk of {stated_risk} is broken: {evidence}. Calibrate again on such questions."
        return
    _, highest_error_rate = overall.bounds
    if highest_error_rate <= risk:
        yield f"The risk of {stated_risk} holds here: {evidence}."
    else:
        yield f"These labels do not contradict the risk of {stated_risk}: {evidence}."
    if broken := [task for task, audit in by_task.items() if audit.exceeds_risk(risk)]:
        tasks = join_with_and(broken)
        yield (
            f"That is for all tasks together. On {tasks}, the share of wrong answers is above the "
            "risk."
        )
