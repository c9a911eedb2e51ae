"""Let a gate decide on stored answers, and test whether its risk holds on those that count.

`uspace apply` uses this. Each answer reaches the gate as it would in service, where no grader has
read it. So a reply that names no option can be kept, and it then counts as wrong.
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
# The range of the seeded numbers that pick one answer for each question. Ties are then negligible.
DRAW_RANGE = 2**40

Decisions = dict[ScoredCell, list[Decision]]
"""The gate's decision on each row of each cell."""


class _Candidate(NamedTuple):
    """One answer to a question. Of a question's answers, that with the lowest `draw` is tested."""

    draw: int
    is_kept: bool
    is_wrong: bool


@dataclass(frozen=True)
class GateAudit:
    """How a gate did on some answers."""

    answers: int
    """All answers, the missing ones included."""
    kept: int
    """The answers that the gate keeps."""
    tested: int
    """The kept answers that count, with only one answer drawn for each question."""
    errors: int
    """The wrong ones among those."""

    @classmethod
    def from_decisions(cls, decisions: Decisions) -> "GateAudit":
        """Count a gate's errors. A question's answers are not independent, so one is drawn."""
        drawn: dict[QuestionName, _Candidate] = {}
        cells = _testable_cells(decisions)
        # For each cell, a mask of the rows that count. Where tasks are labelled to different
        # degrees, it is thinned out so that each task keeps its weight.
        counted_rows = counted_in_proportion(cells)
        for cell, questions in question_names(cells).items():
            names = [(cell.model, cell.seed, item_id) for item_id in cell.ids]
            # A repeatable random number for each answer, made by hashing its name.
            draws = hash_buckets(names, DRAW_RANGE, "audit").tolist()
            for row in np.flatnonzero(counted_rows[cell]):
                candidate = _Candidate(draws[row], decisions[cell][row].is_kept, cell.wrong[row])
                question = questions[row]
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
        """Clopper and Pearson's exact interval of the share of kept answers that is wrong."""
        right = self.tested - self.errors
        tail = (1 - LEVEL) / 2
        # `betaincinv` gives a quantile of the beta distribution.
        low = betaincinv(self.errors, right + 1, tail) if self.errors else 0
        high = betaincinv(self.errors + 1, right, 1 - tail) if right else 1
        return float(low), float(high)

    def exceeds_risk(self, risk: float) -> bool:
        """Return whether the whole interval lies above a risk: an exact one-sided test."""
        return self.bounds[0] > risk


def decisions_on(gate: Gate, table: AnswerTable) -> Decisions:
    """Return a gate's decision on every answer.

    The table must have been read without `--confidence`, since the gate negates such scores itself.
    """
    return {cell: _decide_cell(gate, cell, table.runs.get(cell.info.key)) for cell in table.cells}


def count_unchecked(decisions: Decisions) -> int:
    """Count the answers that the audit cannot check: kept ones that are lacking, and missing ones.

    A missing answer counts since the gate might keep it once it is there.
    """
    count = 0
    for cell, cell_decisions in decisions.items():
        is_kept = np.array([decision.is_kept for decision in cell_decisions], dtype=bool)
        is_lacking = (cell.rows[columns.COUNTS_AS] == LACKING).to_numpy()
        count += int((is_kept & is_lacking).sum()) + cell.n_missing
    return count


def _decide_cell(gate: Gate, cell: ScoredCell, run_facts: RunFacts | None) -> list[Decision]:
    """Decide on each row of a cell. `run_facts` is None unless the cell comes from a run folder."""
    read_by_gate = {name.lower() for name in (*gate.names, "length")}
    names = [name for name in cell.scores if name.lower() in read_by_gate]
    versions = {name: formula.version for name, formula in cell.info.formulas.items()}
    decisions = []
    # The live status is the one that an answer has in service, before any grader has read it.
    for row, status in enumerate(cell.rows[columns.LIVE_STATUS]):
        values = {name: float(cell.scores[name][row]) for name in names}
        if run_facts:
            # For a run folder, rebuild the `Scores` that `score` gives for the answer's trace, so
            # that the gate can check the model, the settings and the wording.
            scores = Scores(values)
            scores.status = status
            scores.versions = versions
            scores.origin = run_facts.run.origin
            # `answers` is empty if the run only ranked options, and generated no text.
            if cell.answers:
                scores.item = cell.answers[row].item
                answer = cell.answers[row]
                scores.origin = replace(scores.origin, thinks=answer.thinks, ending=answer.ending)
            decisions.append(gate.decide(scores))
        else:
            # Any other row goes in as a plain dict. None marks what its source does not state.
            described: Json = {
                "model": cell.model if cell.info.is_named else None,
                columns.STATUS: status if cell.info.has_statuses else None,
                columns.LENGTH_UNIT: cell.info.unit,
            }
            decisions.append(gate.decide(values | described))
    return decisions


def _testable_cells(decisions: Decisions) -> list[ScoredCell]:
    """Return the cells to test on.

    Only one answer to each question may be tested. In cells with neither ids nor questions, we
    cannot tell which answers of two seeds are to the same question. So of such cells, only each
    task's first seed is returned.
    """
    unmatched = [cell for cell in decisions if not (cell.info.has_ids or cell.questions)]
    first_seeds = [cells[0] for cells in group_by(unmatched, lambda cell: cell.task).values()]
    return [cell for cell in decisions if cell not in unmatched or cell in first_seeds]
