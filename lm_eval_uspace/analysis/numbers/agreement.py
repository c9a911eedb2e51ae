"""Measure how far the grading rules agree, and grade cells again under each of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell, StoredAnswer
from lm_eval_uspace.analysis.counting import alpha_per_cell
from lm_eval_uspace.analysis.read.build import classify_cell
from lm_eval_uspace.analysis.read.stored_answers import why_ungraded
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.trace import MISSING
from lm_eval_uspace.store.verdicts import LABELS


@dataclass(frozen=True)
class Agreement:
    """How far two grading rules agree, on the answers of one cell that neither left `ungraded`."""

    cell: ScoredCell
    first: str
    second: str
    n: int
    """The answers in which at least one of the rules finds something to grade."""
    only_first: int
    """The answers that are right by the first rule and wrong by the second."""
    only_second: int
    """The answers that are right by the second rule and wrong by the first."""
    n_graded_by_one_rule: int
    """The answers in which only one of the rules finds something to grade."""

    @property
    def differing(self) -> int:
        return self.only_first + self.only_second + self.n_graded_by_one_rule


def rules_of(cells: Sequence[ScoredCell]) -> list[str]:
    """Return the rules that have verdicts in any of these cells.

    All answers of a cell have verdicts of the same rules, so only its first answer is looked at.
    """
    first_answers = [cell.answers[0] for cell in cells if cell.answers]
    return list(dict.fromkeys(rule for answer in first_answers for rule in answer.verdicts))


def agreements(cell: ScoredCell) -> list[Agreement]:
    """Compare each pair of a cell's rules."""
    results = []
    for first, second in combinations(rules_of([cell]), 2):
        outcomes = []
        for answer in cell.answers:
            verdicts = answer.verdicts[first], answer.verdicts[second]
            outcome = verdicts[0].correct, verdicts[1].correct
            both_have_seen = all(verdict.status != UNGRADED for verdict in verdicts)
            # `correct` is None where a rule finds nothing to grade in the answer.
            if both_have_seen and outcome != (None, None):
                outcomes.append(outcome)
        if outcomes:
            agreement = Agreement(
                cell=cell,
                first=first,
                second=second,
                n=len(outcomes),
                only_first=outcomes.count((True, False)),
                only_second=outcomes.count((False, True)),
                n_graded_by_one_rule=sum(None in outcome for outcome in outcomes),
            )
            results.append(agreement)
    return results


def is_disputed(answer: StoredAnswer, but: str | None = None) -> bool:
    """Return whether the rules differ on an answer, leaving out the rule that `but` names."""
    verdicts = [verdict for rule, verdict in answer.verdicts.items() if rule != but]
    return len({verdict.correct for verdict in verdicts if verdict.status != UNGRADED}) > 1


def graded_by(rule: str, table: AnswerTable, cells: list[ScoredCell]) -> list[ScoredCell]:
    """Grade one model's cells by another rule. Cells without that rule's verdicts are dropped.

    Returns:
        The cells, or nothing if the rule would change no verdict or would score no answer.
    """
    having = [cell for cell in cells if rule in rules_of([cell])]
    # The significance level of the test for biased labels, the same as when the table was built.
    # It is shared out among all of the table's cells, and not only these.
    alpha = alpha_per_cell(cell.rows for cell in table.cells)
    regraded = [_regrade(rule, table, cell, alpha) for cell in having]
    changes_nothing = all(
        np.array_equal(before.status, after.status)
        and np.array_equal(before.wrong[before.scored], after.wrong[before.scored])
        for before, after in zip(having, regraded, strict=True)
    )
    if changes_nothing or not any(cell.n_scored for cell in regraded):
        return []
    return regraded


def _regrade(rule: str, table: AnswerTable, cell: ScoredCell, alpha: float) -> ScoredCell:
    """Return a cell with one rule's verdicts, and with its answers classified by those."""
    # `labels` counts as a rule here. Under it, answers without a label keep the cell's own rule.
    uses_labels = rule == LABELS
    info = replace(cell.info, rule=cell.info.rule if uses_labels else rule, uses_labels=uses_labels)
    verdicts = [answer.verdicts[rule] for answer in cell.answers]
    reasons = [
        why_ungraded(info.rule, verdict, answer) if verdict.status == UNGRADED else ""
        for answer, verdict in zip(cell.answers, verdicts, strict=True)
    ]
    # The missing answers, which follow the cell's rows in the table, are lacking under every rule.
    start = cell.rows.index[0]
    rows = table.rows.iloc[start : start + len(cell.rows) + cell.n_missing]
    statuses = [verdict.status for verdict in verdicts] + [MISSING] * cell.n_missing
    changes = {
        columns.STATUS: columns.text_column(statuses, rows.index),
        columns.WHY_UNGRADED: columns.text_column(reasons + [""] * cell.n_missing, rows.index),
        columns.WRONG: [not verdict.correct for verdict in verdicts] + [True] * cell.n_missing,
        # `WRONG` no longer holds a built-in task's verdict on any unscored answer.
        columns.TASK_JUDGED: False,
    }
    # `label_origins` says which labels came from other runs or seeds.
    origins = table.runs[info.key].label_origins if uses_labels else None
    info, rows = classify_cell(info, rows.assign(**changes), origins, alpha)
    return ScoredCell(info, rows.iloc[: len(cell.rows)])
