"""Apply a gate to stored answers, and test whether its error rate exceeds its risk.

`uspace apply` uses this. The gate sees each answer as it would in production, before any grading.
So it may keep an answer that turns out to have failed, such as one that names none of the options.

The test uses only *counted* answers: those of the classes scored, failed and undecided. Failed and
undecided answers count as wrong.

Lacking answers cannot be tested. Those that await a verdict have a row in their cell, so the gate
decides on them. The others are *missing*, as when a request broke off, and have no row.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.counting import LACKING
from lm_eval_uspace.analysis.gate import Decision, Gate
from lm_eval_uspace.analysis.numbers.shared_sample import counted_in_proportion
from lm_eval_uspace.analysis.questions import QuestionName, question_names
from lm_eval_uspace.analysis.stats.logistic import hash_buckets
from lm_eval_uspace.analysis.table import AnswerTable, RunFacts
from lm_eval_uspace.scores.compute import Scores
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

LEVEL = 0.95
"""The confidence level of `GateAudit.bounds`."""
DRAW_RANGE = 2**40
"""Each answer gets a random integer below this limit, which is large to make ties rare."""

Decisions = dict[ScoredCell, list[Decision]]
"""The gate's decision on each row of each cell."""


class _Candidate(NamedTuple):
    """One answer to a question. The candidate with the lowest random number `draw` is tested."""

    draw: int
    is_kept: bool
    is_wrong: bool


@dataclass(frozen=True)
class GateAudit:
    """How a gate did on some answers. Each field is a number of answers."""

    answers: int
    """All answers, the missing ones included."""
    kept: int
    """The answers that the gate keeps."""
    tested: int
    """The counted answers that the gate keeps, after one answer is picked for each question."""
    errors: int
    """The tested answers that are wrong."""

    @classmethod
    def from_decisions(cls, decisions: Decisions) -> "GateAudit":
        """Count a gate's errors.

        The test needs independent answers, and several answers to one question are not independent.
        So one answer to each question is picked at random.
        """
        drawn: dict[QuestionName, _Candidate] = {}
        cells = _testable_cells(decisions)
        # A mask of each cell's counted rows, subsampled so that a task does not weigh more just
        # because more of it was labelled. If 50% of one task is labelled and 10% of another, only a
        # fifth of the first task's counted rows remain.
        counted_rows = counted_in_proportion(cells)
        for cell, questions in question_names(cells).items():
            answer_keys = [(cell.model, cell.seed, item_id) for item_id in cell.ids]
            # Hashing its key gives each answer a repeatable random number.
            draws = hash_buckets(answer_keys, DRAW_RANGE, purpose="audit").tolist()
            for row in np.flatnonzero(counted_rows[cell]):
                candidate = _Candidate(draws[row], decisions[cell][row].is_kept, cell.wrong[row])
                question = questions[row]
                # Candidates are tuples, so `<` compares their `draw` first.
                if question not in drawn or candidate < drawn[question]:
                    drawn[question] = candidate
        tested = [candidate for candidate in drawn.values() if candidate.is_kept]
        return cls(
            answers=sum(len(cell.rows) + cell.n_missing for cell in decisions),
            kept=sum(decision.is_kept for rows in decisions.values() for decision in rows),
            tested=len(tested),
            errors=sum(bool(candidate.is_wrong) for candidate in tested),
        )

    @property
    def bounds(self) -> tuple[float, float]:
        """The exact (Clopper-Pearson) confidence interval for the error rate of kept answers."""
        right = self.tested - self.errors
        tail = (1 - LEVEL) / 2
        # `betaincinv(a, b, q)` is the q-quantile of Beta(a, b). It is undefined if a or b is 0.
        low = betaincinv(self.errors, right + 1, tail) if self.errors else 0
        high = betaincinv(self.errors + 1, right, 1 - tail) if right else 1
        return float(low), float(high)

    def exceeds_risk(self, risk: float) -> bool:
        """Return whether the error rate's whole confidence interval lies above `risk`."""
        low, _high = self.bounds
        return low > risk


def decisions_on(gate: Gate, table: AnswerTable) -> Decisions:
    """Return a gate's decision on every answer.

    `table` must have been read without `--confidence`. That flag negates the scores for which
    higher means more likely right. The gate negates those scores itself, which would undo the flag.
    """
    return {cell: _decide_cell(gate, cell, table.runs.get(cell.info.key)) for cell in table.cells}


def count_unchecked(decisions: Decisions) -> int:
    """Count the answers that the gate keeps or might keep, and that the audit cannot check.

    These are the kept answers that await a verdict, and all missing answers, which the gate might
    keep once they are generated.
    """
    count = 0
    for cell, cell_decisions in decisions.items():
        is_kept = np.array([decision.is_kept for decision in cell_decisions], dtype=bool)
        awaits_verdict = (cell.rows[columns.COUNTS_AS] == LACKING).to_numpy()
        count += int((is_kept & awaits_verdict).sum()) + cell.n_missing
    return count


def _decide_cell(gate: Gate, cell: ScoredCell, run_facts: RunFacts | None) -> list[Decision]:
    """Decide on each row of a cell. `run_facts` is None unless the cell comes from a run folder."""
    # A gate reads the scores in `gate.names` and the length. Names are matched case-insensitively.
    read_by_gate = {name.lower() for name in (*gate.names, "length")}
    names = [name for name in cell.scores if name.lower() in read_by_gate]
    formula_versions = {name: formula.version for name, formula in cell.info.formulas.items()}
    decisions = []
    # The live status is the status that an answer has before it is graded.
    for row, status in enumerate(cell.rows[columns.STATUS_BEFORE_GRADING]):
        values = {name: float(cell.scores[name][row]) for name in names}
        if run_facts:
            # Build the `Scores` object that the gate would get in production. The gate checks that
            # the run's model, settings and wording match those that the gate was made for.
            scores = Scores(values)
            scores.status = status
            scores.versions = formula_versions
            scores.origin = run_facts.run.origin
            # `cell.answers` is empty if the run only ranked options, and generated no text.
            if cell.answers:
                answer = cell.answers[row]
                scores.item = answer.item
                # Two more of the gate's checks depend on the answer: whether it has thinking, and
                # how it ends (for example, whether its scores include the stop token).
                scores.origin = replace(scores.origin, thinks=answer.thinks, ending=answer.ending)
            decisions.append(gate.decide(scores))
        else:
            # Other rows, such as those of a score table, are passed as a plain dict. The model or
            # the status is None if the table does not give it.
            metadata: Json = {
                "model": cell.model if cell.info.is_named else None,
                columns.STATUS: status if cell.info.has_statuses else None,
                columns.LENGTH_UNIT: cell.info.unit,
            }
            decisions.append(gate.decide(values | metadata))
    return decisions


def _testable_cells(decisions: Decisions) -> list[ScoredCell]:
    """Return the cells to test on.

    Only one answer to each question may be tested. If several cells of a task have neither item ids
    nor question texts, we cannot tell which of their answers belong to the same question. All but
    the first of those cells are therefore left out.
    """
    unmatchable = [cell for cell in decisions if not (cell.info.has_ids or cell.questions)]
    left_out: list[ScoredCell] = []
    for task_cells in group_by(unmatchable, lambda cell: cell.task).values():
        left_out += task_cells[1:]
    return [cell for cell in decisions if cell not in left_out]
