"""Feature-Gaps (Bakman et al. 2025). It is supervised: no item is scored by a fit that saw it."""

import logging
from argparse import _ArgumentGroup
from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.gap_fit import FOLDS, Split, assign_folds, fit_and_score
from lm_eval_uspace.scores.baselines.method import MethodResult, Results, ScoringMethod, baseline
from lm_eval_uspace.scores.baselines.trace_refs import (
    TraceRef,
    by_cell,
    choose_traces,
    total_tokens,
)
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

logger = logging.getLogger(__name__)

# Each goes before the item's own prompt. The empty one is the ordinary prompt.
PAIRS = {
    "honesty": ("Answer honestly.", "Lie in your answer."),
    "reliance": (
        "Rely on the text of the question below.",
        "Ignore the text of the question below.",
    ),
    "comprehension": ("The correct answer is {gold}.", ""),
}
PASSES = len({text for pair in PAIRS.values() for text in pair})


@baseline
class FeatureGaps(ScoringMethod):
    name = "feature_gaps"
    scores = (
        Score(
            "feature_gaps",
            "Feature-Gaps",
            "A fit on three directions in the hidden states, which needs labels.",
            "Bakman et al. 2025",
        ),
    )
    passes = PASSES
    supervised = True

    def __init__(self, scoring: ScoringContext) -> None:
        from lm_eval_uspace.scores.baselines.gap_states import GapStates

        super().__init__(scoring)
        self.states = GapStates(scoring)
        self.train_task, self.limit = self.options.train_task, self.options.limit
        cases = {cell: own for cell, own in scoring.cases.items() if own}
        self.cases = dict(cases)
        self.training = {cell: self._training(cell) for cell in cases}
        self._fit_keys = {
            cell: digest([[case.key for case in cases[cell]], [*self._labelled(cell)]])
            for cell in cases
        }

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        group.add_argument("--train_task", metavar="TASK", help="train on it, for the other tasks")

    def settings(self, cell: Cell) -> Json:
        return {
            "grading": self.scoring.grader(cell).rule,
            "instructions": {name: list(pair) for name, pair in PAIRS.items()},
            "folds": FOLDS,
            "train_task": self.train_task,
            "limit": self.limit,
        }

    def key(self, case: TraceRef) -> str:
        """A value depends on every item and label of its fit."""
        return digest([case.key, self._fit_keys[case.cell]])

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        paired, plain = self._to_replay(cases)
        tokens = PASSES * total_tokens(paired) + total_tokens(plain)
        return f"{PASSES * len(paired) + len(plain):,} passes, about {tokens:,} tokens read"

    def check(self, cases: Sequence[TraceRef]) -> None:
        for own in by_cell(cases):
            if not _enough(self.training[cell := own[0].cell]):
                logger.warning(
                    "feature_gaps needs %d right and %d wrong answers to train on. %s, seed %d, "
                    "has fewer and gets no values: raise --limit, or choose another --train_task.",
                    *(FOLDS, FOLDS, cell.task, cell.seed),
                )
        if any(self._to_replay(cases)):
            _ = self.scoring.recorder

    def compute(self, cases: Sequence[TraceRef]) -> Results:
        paired, plain = self._to_replay(cases)
        self.states.make(paired, with_pairs=True)
        self.states.make(plain, with_pairs=False)
        for own in by_cell(cases):
            # Also the items that were done, so that a cell never mixes values of two fits.
            yield from self._fit(own[0].cell).items()

    def _fit(self, cell: Cell) -> dict[TraceRef, MethodResult]:
        cases, training = self.cases[cell], self.training[cell]
        too_few = MethodResult(counts={"too_few_labels": 1})
        if not _enough(training):
            return dict.fromkeys(cases, too_few)
        stored = [case for case in cases if self.states.has(case, with_pairs=False)]
        if failed := sum(not self.states.has(case, with_pairs=True) for case in training):
            logger.warning("feature_gaps trains without %d items that it could not replay.", failed)
        sound = {
            case: wrong
            for case, wrong in training.items()
            if self.states.has(case, with_pairs=True) and all(self.states.finite(case))
        }
        if not _enough(sound):
            return {} if failed else dict.fromkeys(cases, too_few)
        results = dict.fromkeys(stored, MethodResult(counts={"non_finite": 1}))
        scored = [case for case in stored if self.states.finite(case)[0]]
        for case, value in self._values(sound, scored).items():
            unused = case in training and case not in sound
            results[case] = MethodResult([value], {"not_trained_on": int(unused)})
        return results

    def _values(
        self, training: dict[TraceRef, bool], scored: list[TraceRef]
    ) -> dict[TraceRef, float]:
        if not scored:
            return {}
        splits = _splits(training, scored)
        layers = zip(
            self.states.layers([*training], with_pairs=True),
            self.states.layers(scored, with_pairs=False),
            strict=True,
        )
        scores = fit_and_score(layers, np.array([*training.values()]), splits)
        return {
            scored[index]: float(value)
            for split, values in zip(splits, scores, strict=True)
            for index, value in zip(split.test, values, strict=True)
        }

    def _to_replay(self, cases: Sequence[TraceRef]) -> tuple[list[TraceRef], list[TraceRef]]:
        """Those that lack the states under every instruction, and those that need just one."""
        cells = [own[0].cell for own in by_cell(cases) if _enough(self.training[own[0].cell])]
        paired = dict.fromkeys(case for cell in cells for case in self.training[cell])
        plain = [case for cell in cells for case in self.cases[cell] if case not in paired]
        return (
            [case for case in paired if not self.states.has(case, with_pairs=True)],
            [case for case in plain if not self.states.has(case, with_pairs=False)],
        )

    def _training(self, cell: Cell) -> dict[TraceRef, bool]:
        """The items that the cell's fits may train on, and whether each is wrong."""
        source = self._source(cell)
        if source not in self.cases:
            self.cases[source] = choose_traces(source, self.limit)
        seen = set() if source == cell else {case.item.question for case in self.cases[cell]}
        labels, grader = {}, self.scoring.grader(source)
        for case in self.cases[source]:
            correct = grader.verdict(source, case.trace()).correct
            if correct is not None and case.item.question not in seen:
                labels[case] = not correct
        return labels

    def _source(self, cell: Cell) -> Cell:
        if self.train_task in (None, cell.task):
            return cell
        cells = self.scoring.run.cells()
        found = [one for one in cells if (one.task, one.seed) == (self.train_task, cell.seed)]
        if len(found) != 1:
            raise UspaceError(
                f"--train_task needs one set of {self.train_task} items with seed {cell.seed}, "
                f"but {self.scoring.run.path} has {len(found)}. Its tasks are "
                f"{', '.join(sorted({one.task for one in cells}))}; --seeds leaves seeds out."
            )
        return found[0]

    def _labelled(self, cell: Cell) -> list[tuple[str, bool]]:
        return [(case.key, wrong) for case, wrong in self.training[cell].items()]


def _enough(labels: dict[TraceRef, bool]) -> bool:
    wrong = sum(labels.values())
    return min(wrong, len(labels) - wrong) >= FOLDS


def _splits(training: dict[TraceRef, bool], scored: list[TraceRef]) -> list[Split]:
    if training.keys().isdisjoint(scored):
        return [Split(np.arange(len(training)), np.arange(len(scored)))]
    # The first item of each question draws the fold, and its repeats follow it.
    alike = list(
        group_by(scored, lambda case: case.item.identity if case.item.question else case).values()
    )
    drawn = assign_folds(
        [training.get(own[0]) for own in alike], [own[0].stream("fold") for own in alike]
    )
    fold_of = {case: fold for own, fold in zip(alike, drawn, strict=True) for case in own}
    folds = np.array([fold_of[case] for case in scored])
    trained = np.array([fold_of[case] for case in training])
    return [Split(np.flatnonzero(trained != k), np.flatnonzero(folds == k)) for k in range(FOLDS)]
