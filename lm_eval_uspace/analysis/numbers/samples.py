"""What several seeds allow: votes among an item's answers, and AUROC within a question."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.numbers.estimates import LEVEL
from lm_eval_uspace.analysis.numbers.headline import ENOUGH_COVERAGE
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.read.predictions import are_samples, can_vote
from lm_eval_uspace.analysis.scored import DISAGREEMENT, PREDICTION, ScoredCell, seed_order
from lm_eval_uspace.analysis.stats.arrays import Floats, numbered
from lm_eval_uspace.analysis.stats.bootstrap import mean_series
from lm_eval_uspace.analysis.stats.intervals import (
    Comparison,
    Interval,
    bonferroni_level,
    enough_resamples,
    summarise,
    with_verdict,
)
from lm_eval_uspace.analysis.stats.ranking import ratio
from lm_eval_uspace.analysis.stats.votes import Ballots, within_auroc
from lm_eval_uspace.grading.verdict import UNGRADED

MAJORITY, SHORTEST = "majority", "lowest:length"


class ByItem:
    """The cells of one model and task, with an item in each row and its answers by seed."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.cells = scope, sorted(scope.cells, key=seed_order)
        asked = {
            i: q for c in scope.cells for i, q in zip(c.ids, c.questions or c.ids, strict=True)
        }
        index = {id_: row for row, id_ in enumerate(sorted(asked))}
        self._questions = numbered([asked[id_] for id_ in index])
        self.counts = np.zeros(len(index), np.intp)
        """How many answers each item has. They stand at the start of its row."""
        self._places = []
        for cell in self.cells:
            rows = np.array([index[id_] for id_ in cell.ids])
            self._places.append((rows, self.counts[rows]))
            self.counts[rows] += 1

    def table(self, column: Callable[[ScoredCell], NDArray], blank: object) -> NDArray:
        """[items, seeds]"""
        columns = [column(cell) for cell in self.cells]
        table = np.full((len(self.counts), len(columns)), blank, columns[0].dtype)
        for places, values in zip(self._places, columns, strict=True):
            table[places] = values
        return table

    def scores(self, name: str) -> Floats:
        return self.table(lambda cell: cell.column(name), np.nan)

    def series(self, values: Sequence[Floats], resamples: int) -> Floats:
        """[m, 1 + resamples] Means over the items, with the questions resampled."""
        return mean_series(np.array(values), resamples, self.scope.seed, self._questions)

    def intervals(self, values: Sequence[Floats]) -> list[Interval]:
        return [
            summarise(one, LEVEL, int((~np.isnan(own)).sum()))
            for own, one in zip(values, self.series(values, self.scope.resamples), strict=True)
        ]


def within_questions(scope: Scope) -> dict[str, Interval]:
    """By score. Empty if no item has both a right and a wrong answer."""
    if scope.lacks_many or not are_samples(scope.cells):
        return {}
    items = ByItem(scope)
    wrong, scored = items.table(lambda c: c.wrong, False), items.table(lambda c: c.scored, False)
    values = [within_auroc(wrong, np.where(scored, items.scores(n), np.nan)) for n in scope.scores]
    found = dict(zip(scope.scores, items.intervals(values), strict=True))
    return found if found["length"].n else {}


@dataclass(frozen=True)
class VoteResults:
    """Of one model and task."""

    accuracy: dict[tuple[str, int], Interval]
    """By method and k."""
    tokens: dict[int, float]
    """What a group of k answers costs, in the unit of `length`."""
    k: int
    """Where the methods are compared: the largest that half of the items or more reach."""
    best: str
    """Among those that choose by a score. Length counts only if it is the only one."""
    against: dict[str, Comparison]
    """The best method minus the majority, and minus the shortest answer."""
    like_for_like: "VoteResults | None" = None
    """On just the items that reach `k`, if some do not. Only there can sizes be compared."""


def votes(scope: Scope) -> VoteResults | None:
    if scope.lacks_many or not can_vote(scope.cells):
        return None
    items = ByItem(scope)
    said = items.table(lambda cell: cell.columns[PREDICTION], "")
    numbers = {"": -1}
    codes = np.array([[numbers.setdefault(one, len(numbers)) for one in row] for row in said])
    right = items.table(lambda cell: cell.scored & ~cell.wrong, False)
    # An answer that awaits its verdict would pass for a wrong one.
    counts = items.counts * ~items.table(lambda cell: cell.status == UNGRADED, False).any(1)
    # Disagreement has seen the answers outside the group, which the group's cost leaves out.
    scores = {name: items.scores(name) for name in scope.scores if name != DISAGREEMENT}
    scores = {
        name: table
        for name, table in scores.items()
        if name not in scope.constant
        and (~np.isnan(table[codes >= 0])).sum() >= ENOUGH_COVERAGE * (codes >= 0).sum()
    }
    if counts.max() < 2 or "length" not in scores:
        return None
    found = _votes(items, codes, right, scores, counts)
    even = np.where(counts >= found.k, np.minimum(counts, 2 * found.k - 1), 0)
    if (even > 0).sum() == (counts > 0).sum() and found.k == max(found.tokens):
        return found
    return replace(found, like_for_like=_votes(items, codes, right, scores, even))


def _votes(
    items: ByItem, codes: NDArray, right: NDArray, scores: dict[str, Floats], counts: NDArray
) -> VoteResults:
    """With the first `counts` answers to each item."""
    sizes = [2**power for power in range(int(counts.max()).bit_length())]
    by_size = {k: _by_method(codes, right, scores, counts, k) for k in sizes}
    values = {(method, k): own for k in sizes for method, own in by_size[k][0].items()}
    accuracy = dict(zip(values, items.intervals([*values.values()]), strict=True))
    k = max(k for k in sizes if k == 2 or 2 * (counts >= k).sum() >= (counts > 0).sum())
    methods = [
        m for m in by_size[k][0] if m != MAJORITY and (len(scores) == 1) == m.endswith(":length")
    ]
    best = max(methods, key=lambda method: accuracy[method, k].value)
    # Any of them might have come first, and each would have been held against two others.
    level = bonferroni_level(2 * len(methods))
    draws = enough_resamples(items.scope.resamples, 2 * len(methods))
    others = [other for other in (MAJORITY, SHORTEST) if other != best]
    gaps = items.series([values[best, k] - values[other, k] for other in others], draws)
    n = accuracy[best, k].n
    against = {
        other: with_verdict(summarise(gap, level, n), "acc", level)
        for other, gap in zip(others, gaps, strict=True)
    }
    return VoteResults(accuracy, {size: by_size[size][1] for size in sizes}, k, best, against)


def _by_method(
    said: NDArray, right: NDArray, scores: dict[str, Floats], counts: NDArray, k: int
) -> tuple[dict[str, Floats], float]:
    """Each method's accuracy on each item, as the mean over its groups of k; and a group's cost."""
    groups = counts // k
    is_whole = np.arange(said.shape[1] // k) < groups[:, None]
    owners = is_whole.nonzero()[0]

    def grouped(table: NDArray) -> NDArray:
        return table[:, : is_whole.shape[1] * k].reshape(len(table), -1, k)[is_whole]

    def by_item(values: Floats) -> Floats:
        return ratio(np.bincount(owners, values, len(counts)), groups)

    ballots = Ballots(grouped(said), grouped(right))
    found = {MAJORITY: by_item(ballots.majority())}
    for name, table in scores.items():
        found[f"lowest:{name}"] = by_item(ballots.lowest(grouped(table)))
        found[f"filtered:{name}"] = by_item(ballots.filtered(grouped(table)))
    return found, float(np.nanmean(by_item(grouped(scores["length"]).sum(1))))
