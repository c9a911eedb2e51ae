"""Print how a gate did on some answers, and whether its risk holds, for `uspace apply`.

The test compares the risk with the 95% interval for the error rate of the kept answers. The risk
*holds* if the whole interval is at or below the risk, and is *broken* if the whole interval is
above it. Otherwise the risk is only "not contradicted".

A `GateAudit` holds counts of answers, and computes the interval (`bounds`) from them. Its *tested*
answers are the kept answers that are scored, failed or undecided, at most one for each question.
Failed and undecided answers count as wrong.

`Decisions` maps each cell to a list with the gate's decision on each of the cell's answers.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lm_eval_uspace.analysis.audit import Decisions, GateAudit, count_unchecked
from lm_eval_uspace.analysis.cell import (
    ScoredCell,
    describe_how_to_complete,
    describe_lacking_answers,
)
from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.report.write.text import terminal_table, wrap_for_terminal
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.formatting import (
    format_interval,
    join_with_and,
    percent,
    percent_with_symbol,
)
from lm_eval_uspace.utils.grouping import group_by

_MAX_REASONS = 5
"""How many different reasons for deferring an answer are printed."""


def _without_other_models(decisions: Decisions) -> Decisions:
    """Drop the cells of models that the gate was not made for.

    The gate defers every answer of such a model, so counting them would understate the share that
    it keeps. Such a model is recognised by its decisions: in all of them, the probability that the
    answer is wrong is NaN. If that is so for every model, nothing is dropped, and the audit reports
    that the gate keeps no answer.
    """
    gate_models = set()
    for cell, cell_decisions in decisions.items():
        if any(not math.isnan(decision.probability) for decision in cell_decisions):
            gate_models.add(cell.model)
    selected = {cell: decisions[cell] for cell in decisions if cell.model in gate_models}
    return selected or decisions


def print_audit(gate: Gate, all_decisions: Decisions) -> bool:
    """Print how the gate did, and return True if it failed.

    It fails if it keeps nothing, or if its risk is broken over all tasks together. A risk that
    cannot be checked, or that is broken only on some tasks, is reported but is not a failure.
    """
    risk = gate.fields["risk"]
    decisions = _without_other_models(all_decisions)
    cells = list(decisions)
    overall = GateAudit.from_decisions(decisions)
    by_task = {
        task: GateAudit.from_decisions({cell: decisions[cell] for cell in task_cells})
        for task, task_cells in group_by(cells, lambda cell: cell.task).items()
    }
    # *Unchecked* answers are kept answers that await a verdict, and answers that were never
    # generated, which the gate might keep. If there are any, and some cell lacks many answers, the
    # tested answers may be a biased sample: for example, only the easiest may be graded so far.
    unchecked = count_unchecked(decisions)
    may_be_biased = unchecked > 0 and any(cell.lacks_many_answers for cell in cells)
    audits = {**by_task, "all": overall} if len(by_task) > 1 else by_task
    print_safely(terminal_table(_audit_table(audits, show_error_rates=not may_be_biased)))
    # The reasons cover the other models too, so the user learns why their answers were deferred.
    for sentence in _reason_sentences(all_decisions):
        print_safely(wrap_for_terminal(sentence))

    if not overall.kept:
        print_safely(wrap_for_terminal("The gate keeps none of these answers, so it has failed."))
        return True

    if not overall.tested:
        has_grading_begun = any(cell.n_scored for cell in cells)
        if may_be_biased and has_grading_begun:
            _print_lacking_answers(cells)
        else:
            print_safely(
                wrap_for_terminal("No kept answer has a label, so the risk is not checked.")
            )
        return False

    # In the best case, every unchecked answer is kept and right, which adds no errors. If the risk
    # is broken even then, a bias in the sample does not matter.
    best_case = replace(overall, tested=overall.tested + unchecked)
    if may_be_biased and not best_case.exceeds_risk(risk):
        _print_lacking_answers(cells)
        return False

    for sentence in _risk_sentences(overall, by_task, risk):
        print_safely(wrap_for_terminal(sentence))
    return overall.exceeds_risk(risk)


def _print_lacking_answers(cells: Sequence[ScoredCell]) -> None:
    """Print which answers are needed before the risk can be checked, and how to supply them."""
    message = (
        f"The risk cannot be checked: {describe_lacking_answers(cells)}. "
        f"{describe_how_to_complete(cells)}"
    )
    print_safely(wrap_for_terminal(message))


def _reason_sentences(decisions: Decisions) -> Iterator[str]:
    """Yield the commonest reasons for which answers were deferred without a probability."""
    reasons = Counter[str | None]()
    for cell_decisions in decisions.values():
        reasons.update(each.reason for each in cell_decisions if math.isnan(each.probability))
    for reason, count in reasons.most_common(_MAX_REASONS):
        yield f"{count:,} deferred without a probability: {reason}."


def _audit_table(audits: dict[str, GateAudit], *, show_error_rates: bool) -> ReportTable:
    header = ["Task", "Answers", "Kept (%)", "Tested", "Wrong among kept (%, 95% interval)"]
    rows: list[list[TableEntry | str]] = []
    for task, audit in audits.items():
        wrong = TableEntry(percent(math.nan))  # This prints as "n/a".
        if audit.tested and show_error_rates:
            wrong = TableEntry(percent(audit.errors / audit.tested), format_interval(*audit.bounds))
        kept = percent(audit.kept / max(audit.answers, 1))
        rows.append([task, f"{audit.answers:,}", kept, f"{audit.tested:,}", wrong])
    # Without ids or questions, `GateAudit` cannot tell which answers of two seeds belong to the
    # same question. The caption's second sentence tells the user what follows from that.
    caption = (
        "The risk is tested on the kept answers that are graded, with one answer for each "
        "question. If your score table has neither ids nor questions, only one seed is used."
    )
    return ReportTable("The gate's decisions", header, rows, caption)


def _risk_sentences(
    overall: GateAudit, by_task: dict[str, GateAudit], risk: float
) -> Iterator[str]:
    """Say whether the risk holds, is broken or is not contradicted, and which tasks break it."""
    stated_risk = percent_with_symbol(risk)
    evidence = f"{overall.errors:,} of {overall.tested:,} kept answers are wrong"
    if overall.exceeds_risk(risk):
        yield f"The risk of {stated_risk} is broken: {evidence}. Calibrate again on such questions."
        return
    _, upper_bound = overall.bounds
    if upper_bound <= risk:
        yield f"The risk of {stated_risk} holds here: {evidence}."
    else:
        yield f"These labels do not contradict the risk of {stated_risk}: {evidence}."
    if broken_tasks := [task for task, audit in by_task.items() if audit.exceeds_risk(risk)]:
        tasks = join_with_and(broken_tasks)
        yield (
            f"That is for all tasks together. On {tasks}, the share of wrong answers is above the "
            "risk."
        )
