"""How far the grading rules agree, and the cells as each of them would have it."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from lm_eval_uspace.analysis.scored import JUDGED, Answer, ScoredCell
from lm_eval_uspace.grading.verdict import UNGRADED


@dataclass(frozen=True)
class Agreement:
    """Two rules, on the answers of one cell that both have seen."""

    cell: ScoredCell
    first: str
    second: str
    n: int
    only_first: int
    """Right by the first rule and wrong by the second."""
    only_second: int
    read_by_one: int
    """One of the two finds no answer."""

    @property
    def differing(self) -> int:
        return self.only_first + self.only_second + self.read_by_one


def rules_of(cells: list[ScoredCell]) -> list[str]:
    firsts = (answer for cell in cells for answer in cell.answers[:1])
    return list(dict.fromkeys(rule for answer in firsts for rule in answer.verdicts))


def agreements(cell: ScoredCell) -> list[Agreement]:
    found = []
    for first, second in combinations(rules_of([cell]), 2):
        both = [(one.verdicts[first], one.verdicts[second]) for one in cell.answers]
        pairs = [(a.correct, b.correct) for a, b in both if UNGRADED not in (a.status, b.status)]
        pairs = [pair for pair in pairs if pair != (None, None)]
        counts = pairs.count((True, False)), pairs.count((False, True))
        if pairs:
            read_by_one = sum(None in pair for pair in pairs)
            found.append(Agreement(cell, first, second, len(pairs), *counts, read_by_one))
    return found


def is_disputed(answer: Answer, but: str | None = None) -> bool:
    """Whether the rules, `but` one, differ on it."""
    verdicts = (one for rule, one in answer.verdicts.items() if rule != but)
    return len({one.correct for one in verdicts if one.status != UNGRADED}) > 1


def graded_by(rule: str, cells: list[ScoredCell]) -> list[ScoredCell] | None:
    """Those of one model's cells that have the rule. None if it would change no verdict."""
    having = [cell for cell in cells if rule in rules_of([cell])]
    regraded = []
    for cell in having:
        verdicts = [answer.verdicts[rule] for answer in cell.answers]
        status = np.array([one.status for one in verdicts], dtype=str)
        wrong = np.array([not one.correct for one in verdicts], dtype=bool)
        facts = cell.facts and replace(cell.facts, rule=rule)
        columns = {name: values for name, values in cell.columns.items() if name != JUDGED}
        regraded.append(replace(cell, status=status, wrong=wrong, columns=columns, facts=facts))
    is_same = all(
        np.array_equal(a.status, b.status) and np.array_equal(a.wrong[a.scored], b.wrong[a.scored])
        for a, b in zip(having, regraded, strict=True)
    )
    return None if is_same or not any(cell.n_scored for cell in regraded) else regraded
