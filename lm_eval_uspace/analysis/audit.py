"""A gate's decisions on stored answers, and whether its risk holds on those with a label."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv

from lm_eval_uspace.analysis.gate import Decision, Gate
from lm_eval_uspace.analysis.scored import ScoredCell, question_names
from lm_eval_uspace.analysis.stats.logistic import shares_of
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.scores.registry import Scores
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

LEVEL = 0.95
Decisions = dict[ScoredCell, list[Decision]]


def decisions_on(gate: Gate, cell: ScoredCell) -> list[Decision]:
    """For each of the cell's rows. A confidence must have the sign that its table gave it."""
    names = [
        name for name in cell.scores if name.lower() in {*map(str.lower, gate.names), "length"}
    ]
    columns = {name: cell.scores[name] for name in names}
    decisions = []
    for row, status in enumerate(cell.status.tolist()):
        given: Json = {name: float(values[row]) for name, values in columns.items()}
        if cell.facts:
            given = scores = Scores(given)
            scores.status, scores.origin = status, cell.facts.run.origin
            if cell.answers:
                scores.item = cell.answers[row].item
                scores.origin = replace(scores.origin, thinks=cell.answers[row].thinks)
        else:
            given["model"] = cell.model if cell.is_named else None
            given["status"] = status if cell.has_statuses else None
        decisions.append(gate.decide(given))
    return decisions


@dataclass(frozen=True)
class GateAudit:
    """How a gate did on some answers."""

    answers: int
    kept: int
    tested: int
    """The kept answers that have a label, with only one answer drawn for each question."""
    errors: int
    """The wrong ones among those."""

    @classmethod
    def of(cls, decisions: Decisions) -> "GateAudit":
        """A question's answers are not independent, so an exact test can take only one."""
        drawn: dict[tuple[str, str], tuple[int, bool, bool]] = {}
        # Without ids or questions, it is not known which answers of two seeds are to one item.
        unknown = [cell for cell in decisions if not (cell.has_ids or cell.questions)]
        further = [c for own in group_by(unknown, lambda one: one.task).values() for c in own[1:]]
        for cell, questions in question_names(c for c in decisions if c not in further).items():
            draws = shares_of([(cell.model, cell.seed, id_) for id_ in cell.ids], 2**40, "audit")
            for row in np.flatnonzero(cell.status != UNGRADED):
                one = int(draws[row]), decisions[cell][row].reason is None, bool(cell.wrong[row])
                drawn[questions[row]] = min(one, drawn.get(questions[row], one))
        wrong = [is_wrong for _, is_kept, is_wrong in drawn.values() if is_kept]
        kept = [one.reason is None for own in decisions.values() for one in own]
        missing = sum(len(cell.missing) for cell in decisions)
        return cls(len(kept) + missing, sum(kept), len(wrong), sum(wrong))

    @property
    def bounds(self) -> tuple[float, float]:
        """Clopper and Pearson's exact interval of the share that is wrong."""
        right, tail = self.tested - self.errors, (1 - LEVEL) / 2
        low = betaincinv(self.errors, right + 1, tail) if self.errors else 0
        return float(low), float(betaincinv(self.errors + 1, right, 1 - tail) if right else 1)

    def breaks(self, risk: float) -> bool:
        """The exact binomial test, one-sided: the whole interval lies above the risk."""
        return self.bounds[0] > risk
