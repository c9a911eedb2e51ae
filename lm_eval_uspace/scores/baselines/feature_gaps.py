"""Feature-Gaps (Bakman et al. 2025): a supervised score from directions in the hidden states.

An answer's *ordinary* state is its hidden state in a replay under its original prompt. A *gap* is
the difference between its hidden states under a pair of contrasting instructions. Training needs
the ordinary state and the gaps, and scoring needs only the ordinary state. `gap_states.py` computes
the states, and `gap_fit.py` fits a classifier on them.

This module decides which items each fit trains on. A fit never scores its training items. By
default, a cell's items are split into five folds, and each fold is scored by a fit on the other
four. With `--train_task A`, a cell of any other task is scored by a single fit on the cell of task
A that has the same seed. If people have labelled only some of the training cell's answers, and
these are a biased sample, nothing is fitted and no scores are computed.

In calls to `GapStates`, `with_gaps=True` means the ordinary state and the gaps, and
`with_gaps=False` the ordinary state alone.
"""

import logging
from argparse import _ArgumentGroup
from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.gap_fit import N_FOLDS, Split, assign_folds, fit_and_score
from lm_eval_uspace.scores.baselines.gap_prompts import INSTRUCTION_PAIRS, PASSES_PER_TRAINING_ITEM
from lm_eval_uspace.scores.baselines.method import (
    MethodResult,
    ScoringMethod,
    TraceResults,
    baseline,
)
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, choose_traces, total_tokens
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

logger = logging.getLogger(__name__)

TrainingSet = dict[TraceRef, bool]
"""Traces to train on, each with whether its answer is wrong."""


@baseline
class FeatureGaps(ScoringMethod):
    """The Feature-Gaps baseline.

    Attributes:
        refs_by_cell: For each cell that is scored or trained on, its finished traces up to
            `--limit`.
        training: For each cell that is scored, the traces that its fits may train on.
    """

    name = "feature_gaps"
    scores = (
        Score(
            name="feature_gaps",
            title="Feature-Gaps",
            meaning="A classifier's log-odds that the answer is wrong. It reads three features "
            "of the hidden states, and is trained on other graded answers.",
            source="Bakman et al. 2025",
        ),
    )
    passes = PASSES_PER_TRAINING_ITEM
    is_supervised = True

    def __init__(self, scoring: ScoringContext) -> None:
        # Imported here because it loads torch, which a report does not need.
        from lm_eval_uspace.scores.baselines.gap_states import GapStates

        super().__init__(scoring)
        self.states = GapStates(scoring)
        self.train_task = self.options.train_task
        self.limit = self.options.limit
        self.refs_by_cell = {cell: refs for cell, refs in scoring.refs_by_cell.items() if refs}
        # List the cells first, since `_training_set` can add training cells to `refs_by_cell`.
        scored_cells = list(self.refs_by_cell)
        self.training = {cell: self._training_set(cell) for cell in scored_cells}
        self._fit_keys = {cell: self._fit_key(cell) for cell in scored_cells}

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        """Add the option that names a task to train on."""
        group.add_argument(
            "--train_task",
            metavar="TASK",
            help="train on this task's answers to score the other tasks",
        )

    def settings(self, cell: Cell) -> Json:
        """Return the instruction pairs, and the options that determine the training data."""
        return {
            "grading": self.scoring.grader(cell).rule,
            "instructions": {name: list(pair) for name, pair in INSTRUCTION_PAIRS.items()},
            "folds": N_FOLDS,
            "train_task": self.train_task,
            "limit": self.limit,
        }

    def key(self, trace_ref: TraceRef) -> str:
        """Hash everything that a trace's score depends on: the trace, and the data of its fit."""
        return digest([trace_ref.key, self._fit_keys[trace_ref.cell]])

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the replays that are still needed."""
        need_gaps, need_ordinary = self._missing_states(trace_refs)
        # `PASSES_PER_TRAINING_ITEM` already includes the pass for the ordinary state.
        n_passes = PASSES_PER_TRAINING_ITEM * len(need_gaps) + len(need_ordinary)
        n_tokens = PASSES_PER_TRAINING_ITEM * total_tokens(need_gaps) + total_tokens(need_ordinary)
        return f"{n_passes:,} passes, about {n_tokens:,} tokens read"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Warn of cells with too little to train on, and raise if the replays cannot be made."""
        for cell in _distinct_cells(trace_refs):
            label_bias = self._label_bias(cell)
            if label_bias:
                logger.warning(
                    "feature_gaps gives no values for %s, since the labelled answers that it "
                    "would train on are a biased sample: %s. Label the random sample that `uspace "
                    "report` writes to to_label.csv, store it with `uspace grade`, and run this "
                    "again.",
                    cell.name,
                    label_bias,
                )
            elif not _has_enough_verdicts(self.training[cell]):
                logger.warning(
                    "feature_gaps needs %d right and %d wrong answers to train on. %s, seed %d, "
                    "has fewer and gets no values: raise --limit, or choose another --train_task.",
                    N_FOLDS,
                    N_FOLDS,
                    cell.task,
                    cell.seed,
                )
        need_gaps, need_ordinary = self._missing_states(trace_refs)
        if need_gaps or need_ordinary:
            _ = self.scoring.recorder  # This property raises if the run's weights are unavailable.

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Make the missing states, and fit each cell that holds one of these traces.

        Results are also yielded for the cell's traces that were already done, so that a cell never
        mixes the values of two fits.
        """
        need_gaps, need_ordinary = self._missing_states(trace_refs)
        self.states.make(need_gaps, with_gaps=True)
        self.states.make(need_ordinary, with_gaps=False)
        for cell in _distinct_cells(trace_refs):
            yield from self._score_cell(cell).items()

    def _score_cell(self, cell: Cell) -> dict[TraceRef, MethodResult]:
        """Return the results of a cell's traces.

        A trace whose replay failed gets no result, so the next command tries it again. A trace
        whose replay gave non-finite states does get a result, which has no `values`.

        A result's `counts` marks a problem with a 1, and the report sums these over the traces. If
        a result has no `values`, its `counts` gives the reason.
        """
        trace_refs = self.refs_by_cell[cell]
        training = self.training[cell]
        if self._label_bias(cell):
            return dict.fromkeys(trace_refs, MethodResult(counts={"biased_labels": 1}))
        too_few_labels = MethodResult(counts={"too_few_labels": 1})
        if not _has_enough_verdicts(training):
            return dict.fromkeys(trace_refs, too_few_labels)

        # Train only on the traces whose replays succeeded and gave finite states.
        usable_training = {}
        n_failed = 0
        for trace_ref, wrong in training.items():
            if not self.states.has(trace_ref, with_gaps=True):
                n_failed += 1
            elif self.states.is_finite(trace_ref, with_gaps=True):
                usable_training[trace_ref] = wrong
        if n_failed > 0:
            message = "feature_gaps trains without %d items that it could not replay."
            logger.warning(message, n_failed)
        if not _has_enough_verdicts(usable_training):
            # Retrying the failed replays may give enough to train on, so no result is stored yet.
            return {} if n_failed > 0 else dict.fromkeys(trace_refs, too_few_labels)

        replayed = [ref for ref in trace_refs if self.states.has(ref, with_gaps=False)]
        to_score = [ref for ref in replayed if self.states.is_finite(ref, with_gaps=False)]
        # Every replayed trace starts as "non_finite". The loop overwrites those in `to_score`.
        results = dict.fromkeys(replayed, MethodResult(counts={"non_finite": 1}))
        for trace_ref, value in self._fit_and_predict(usable_training, to_score).items():
            # A training trace was dropped if its gaps were missing or not finite.
            was_dropped = trace_ref in training and trace_ref not in usable_training
            counts = {"not_trained_on": int(was_dropped)}
            results[trace_ref] = MethodResult(values=[value], counts=counts)
        return results

    def _fit_and_predict(
        self, training: TrainingSet, to_score: list[TraceRef]
    ) -> dict[TraceRef, float]:
        """Return each trace's log-odds of being wrong, from a fit that did not train on it."""
        if not to_score:
            return {}
        splits = _make_splits(training, to_score)
        # This yields one pair per model layer: (states to train on, states to score).
        states_by_layer = zip(
            self.states.layers(list(training), with_gaps=True),
            self.states.layers(to_score, with_gaps=False),
            strict=True,
        )
        wrong = np.array(list(training.values()))
        scores_by_split = fit_and_score(states_by_layer, wrong, splits)

        values = {}
        for split, scores in zip(splits, scores_by_split, strict=True):
            for index, score in zip(split.test, scores, strict=True):
                values[to_score[index]] = float(score)
        return values

    def _missing_states(
        self, trace_refs: Sequence[TraceRef]
    ) -> tuple[list[TraceRef], list[TraceRef]]:
        """Find what must be replayed before the cells of these traces can be fitted.

        Returns:
            The traces to train on that lack their gaps, and the other traces that lack their
            ordinary state.
        """
        all_training: TrainingSet = {}
        all_to_score = []
        for cell in _distinct_cells(trace_refs):
            # This also skips a cell with biased labels, because its training set is empty.
            if _has_enough_verdicts(self.training[cell]):
                all_training.update(self.training[cell])
                all_to_score += self.refs_by_cell[cell]
        only_scored = [ref for ref in all_to_score if ref not in all_training]

        need_gaps = [ref for ref in all_training if not self.states.has(ref, with_gaps=True)]
        need_ordinary = [ref for ref in only_scored if not self.states.has(ref, with_gaps=False)]
        return need_gaps, need_ordinary

    def _training_set(self, cell: Cell) -> TrainingSet:
        """Return the graded traces that a cell's fits may train on."""
        training_cell = self._training_cell(cell)
        if training_cell not in self.refs_by_cell:
            self.refs_by_cell[training_cell] = choose_traces(training_cell, self.limit)

        # A fit must not train on the questions that it will score. If it trains on another task,
        # those questions are left out here. Otherwise `_make_splits` keeps them apart with folds.
        excluded_questions = set()
        if training_cell != cell:
            excluded_questions = {_cross_task_key(ref) for ref in self.refs_by_cell[cell]}

        grader = self.scoring.grader(training_cell)
        # Train only on the answers that a report counts as scored. The set is empty if the cell's
        # labelled answers are a biased sample.
        trainable_ids = self.scoring.training_sample(training_cell).item_ids
        training = {}
        for trace_ref in self.refs_by_cell[training_cell]:
            if trace_ref.item.id not in trainable_ids:
                continue
            correct = grader.verdict(training_cell, trace_ref.trace()).correct
            # `correct` is None for an answer that could not be graded.
            if correct is not None and _cross_task_key(trace_ref) not in excluded_questions:
                training[trace_ref] = not correct
        return training

    def _label_bias(self, cell: Cell) -> str:
        """Return why a cell's training labels are a biased sample, or "" if they are unbiased."""
        return self.scoring.training_sample(self._training_cell(cell)).label_bias

    def _training_cell(self, cell: Cell) -> Cell:
        """Return the cell to train on: `cell` itself, or that of `--train_task` with its seed."""
        if self.train_task is None or self.train_task == cell.task:
            return cell
        all_cells = self.scoring.run.cells()
        matches = [
            other
            for other in all_cells
            if other.task == self.train_task and other.seed == cell.seed
        ]
        if len(matches) != 1:
            tasks = sorted({other.task for other in all_cells})
            raise UspaceError(
                f"--train_task needs one set of {self.train_task} items with seed {cell.seed}, "
                f"but {self.scoring.run.path} has {len(matches)}. Its tasks are "
                f"{', '.join(tasks)}. Choose one of them, or use --seeds to score only the seeds "
                "that the run has for this task."
            )
        return matches[0]

    def _fit_key(self, cell: Cell) -> str:
        """Hash the traces that a cell's fits score, and those they train on with their verdicts."""
        scored_keys = [trace_ref.key for trace_ref in self.refs_by_cell[cell]]
        training_keys = [(trace_ref.key, wrong) for trace_ref, wrong in self.training[cell].items()]
        hashed: list[object] = [scored_keys, training_keys]
        # Biased labels leave the training set empty, just as having no labels does. The two cases
        # store different results, so they need different keys.
        if self._label_bias(cell):
            hashed.append("biased_labels")
        return digest(hashed)


def _distinct_cells(trace_refs: Sequence[TraceRef]) -> list[Cell]:
    """Return the cells that hold these traces, in order and each once."""
    return list(dict.fromkeys(trace_ref.cell for trace_ref in trace_refs))


def _has_enough_verdicts(training: TrainingSet) -> bool:
    """Return whether there are enough answers to give every fold a right one and a wrong one."""
    n_wrong = sum(training.values())
    n_right = len(training) - n_wrong
    return min(n_wrong, n_right) >= N_FOLDS


def _make_splits(training: TrainingSet, to_score: list[TraceRef]) -> list[Split]:
    """Return the traces that each fit trains on and scores, as indices into the two arguments.

    One fit is enough if `training` and `to_score` share no trace. Otherwise each fold has a fit.
    """
    if training.keys().isdisjoint(to_score):
        return [Split(train=np.arange(len(training)), test=np.arange(len(to_score)))]

    # The cell trains on itself, so every training trace is also in `to_score`, and gets a fold.
    fold_by_ref = _fold_by_ref(training, to_score)
    training_folds = np.array([fold_by_ref[trace_ref] for trace_ref in training])
    scoring_folds = np.array([fold_by_ref[trace_ref] for trace_ref in to_score])
    splits = []
    for fold in range(N_FOLDS):
        train = np.flatnonzero(training_folds != fold)
        test = np.flatnonzero(scoring_folds == fold)
        splits.append(Split(train, test))
    return splits


def _fold_by_ref(training: TrainingSet, to_score: list[TraceRef]) -> dict[TraceRef, int]:
    """Give each trace in `to_score` a fold, spreading right and wrong answers evenly.

    Repeats of a question share a fold, or a fit would train on a question that it scores.
    """
    # An item without a question text cannot be compared with others, and forms a group by itself.
    groups = group_by(to_score, lambda ref: ref.item.identity if ref.item.question else ref)
    representatives = [group[0] for group in groups.values()]
    wrong = [training.get(ref) for ref in representatives]  # None if it is not trained on.
    # `random_seed` gives each trace a reproducible random number. Sorting by it shuffles them.
    draws = [ref.random_seed("fold") for ref in representatives]
    group_folds = assign_folds(labels=wrong, draws=draws)
    fold_by_ref = {}
    for group, fold in zip(groups.values(), group_folds, strict=True):
        for trace_ref in group:
            fold_by_ref[trace_ref] = int(fold)
    return fold_by_ref


def _cross_task_key(trace_ref: TraceRef) -> str:
    """Return the text by which a question is recognised in another task.

    The text is the item's `background` (any earlier messages, passage and placed columns), followed
    by the question. Unlike `item.identity`, it leaves out the options. So a question also matches
    if one task asks it as multiple choice and the other does not.

    Items without any such text all match each other, so none of them is trained on if the scored
    task has one too.
    """
    return trace_ref.item.background + trace_ref.item.question
