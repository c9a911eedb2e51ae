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
    """How far two grading rules, named `first` and `second`, agree on the answers of one cell.

    An answer is left out if either rule gave it the status `ungraded`, as when it awaits the judge.
    """

    cell: ScoredCell
    first: str
    second: str
    n: int
    """The number of answers in which at least one rule finds a prediction to grade."""
    only_first: int
    """The number of answers that are right by the first rule and wrong by the second."""
    only_second: int
    """The number of answers that are right by the second rule and wrong by the first."""
    n_graded_by_one_rule: int
    """The number of answers in which only one rule finds a prediction to grade."""

    @property
    def differing(self) -> int:
        """The number of answers on which the two rules disagree."""
        return self.only_first + self.only_second + self.n_graded_by_one_rule


def rules_of(cells: Sequence[ScoredCell]) -> list[str]:
    """Return the rules that have verdicts in any of these cells.

    The same rules apply to every answer of a cell, so it is enough to check the first answer.
    """
    first_answers = [cell.answers[0] for cell in cells if cell.answers]
    return list(dict.fromkeys(rule for answer in first_answers for rule in answer.verdicts))


def agreements(cell: ScoredCell) -> list[Agreement]:
    """Compare each pair of a cell's rules. A pair with no answer to compare is left out."""
    results = []
    for first, second in combinations(rules_of([cell]), 2):
        outcomes = []
        for answer in cell.answers:
            first_verdict, second_verdict = answer.verdicts[first], answer.verdicts[second]
            if UNGRADED in (first_verdict.status, second_verdict.status):
                continue
            # In the remaining answers, `correct` is None where a rule has no prediction to grade.
            outcome = first_verdict.correct, second_verdict.correct
            if outcome != (None, None):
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
    """Return whether the rules disagree on an answer, ignoring the rule that `but` names.

    As in `Agreement`, it is also a disagreement if only some of the rules find a prediction.
    """
    verdicts = [verdict for rule, verdict in answer.verdicts.items() if rule != but]
    return len({verdict.correct for verdict in verdicts if verdict.status != UNGRADED}) > 1


def graded_by(rule: str, table: AnswerTable, cells: list[ScoredCell]) -> list[ScoredCell]:
    """Grade one model's cells by another rule. Cells without that rule's verdicts are dropped.

    Returns:
        The regraded cells. The list is empty if they would give no new results, because all
        verdicts stay the same or because the rule leaves every answer unscored.
    """
    cells_with_rule = [cell for cell in cells if rule in rules_of([cell])]
    # Classifying a partly labelled cell includes a test of whether its labelled answers are a
    # random sample. `alpha` is that test's significance level. It is computed from all the table's
    # cells, so that it is the same as when the table was built.
    alpha = alpha_per_cell(cell.rows for cell in table.cells)
    regraded = [_regrade(rule, table, cell, alpha) for cell in cells_with_rule]
    # `wrong` is compared only for scored answers. For the others, the status is what counts.
    changes_nothing = all(
        np.array_equal(before.status, after.status)
        and np.array_equal(before.wrong[before.scored], after.wrong[before.scored])
        for before, after in zip(cells_with_rule, regraded, strict=True)
    )
    if changes_nothing or not any(cell.n_scored for cell in regraded):
        return []
    return regraded


def _regrade(rule: str, table: AnswerTable, cell: ScoredCell, alpha: float) -> ScoredCell:
    """Return a copy of the cell with `rule`'s verdicts, and each answer's class updated.

    `rule` is a key of `answer.verdicts`: the name of a grading rule, or `LABELS`. The verdict under
    `LABELS` is a person's label if there is one, and otherwise that of the cell's current rule.
    """
    uses_labels = rule == LABELS
    rule_for_unlabelled = cell.info.rule if uses_labels else rule
    info = replace(cell.info, rule=rule_for_unlabelled, uses_labels=uses_labels)
    verdicts = [answer.verdicts[rule] for answer in cell.answers]
    ungraded_reasons = [
        why_ungraded(rule_for_unlabelled, verdict, answer) if verdict.status == UNGRADED else ""
        for answer, verdict in zip(cell.answers, verdicts, strict=True)
    ]
    # An answer is missing if its request broke off. `cell.rows` omits such answers, but
    # `classify_cell` needs them. In the table, their rows come right after the cell's other rows.
    n_present = len(cell.rows)
    first_row = cell.rows.index[0]  # A cell's index holds its rows' positions in the whole table.
    rows = table.rows.iloc[first_row : first_row + n_present + cell.n_missing]
    statuses = [verdict.status for verdict in verdicts] + [MISSING] * cell.n_missing
    changes = {
        columns.STATUS: columns.text_column(statuses, rows.index),
        columns.WHY_UNGRADED: columns.text_column(
            ungraded_reasons + [""] * cell.n_missing, rows.index
        ),
        # By convention, `WRONG` is also True for an answer that has no verdict.
        columns.WRONG: [not verdict.correct for verdict in verdicts] + [True] * cell.n_missing,
        # lm-eval can grade even a failed answer, such as a truncated one, and this flag says that
        # `WRONG` holds such a grade. But `verdicts` never grade a failed answer.
        columns.FAILED_BUT_GRADED: False,
    }
    origins = None
    if uses_labels:
        # The test for a biased sample needs to know which labels came from another run or seed.
        run_facts_by_cell = table.runs
        origins = run_facts_by_cell[info.key].label_origins
    info, rows = classify_cell(info, rows.assign(**changes), origins, alpha)
    return ScoredCell(info, rows.iloc[:n_present])
