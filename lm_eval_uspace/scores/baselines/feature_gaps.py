"""Feature-Gaps (Bakman et al. 2025): a supervised baseline that reads the hidden states.

An answer's *ordinary states* are its hidden states, one for each block, in a replay under its
original prompt. Its *gaps* are the differences between its states under two contrasting
instructions, such as "Answer honestly." and "Lie in your answer." A *fit* finds directions in the
gaps of its training answers, and trains a classifier on the ordinary states along these directions.
So a training answer needs both, while an answer to score needs only its ordinary states.
`gap_states.py` computes the states and gaps, and `gap_fit.py` does the fits.

This module chooses each fit's training answers, so that no fit scores a question that it was
trained on. They come from the *training cell*:

- By default, a cell is its own training cell. It is split into five folds, and each fold is scored
  by a fit on the other four.
- With `--train_task A`, a cell of another task is scored by a single fit. Its training cell is the
  cell of task A that has the same seed.

A cell gets no values if the labelled answers of its training cell are a biased sample.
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
"""Maps the reference to each training trace to True if its answer is wrong, and False if right."""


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
        self._state_store = GapStates(scoring)
        self.train_task = scoring.options.train_task
        self.limit = scoring.options.limit
        self.refs_by_cell = {cell: refs for cell, refs in scoring.refs_by_cell.items() if refs}
        cells_to_score = list(self.refs_by_cell)

        self.training: dict[Cell, TrainingSet] = {}
        for cell in cells_to_score:
            training_cell = self._training_cell(cell)
            if training_cell not in self.refs_by_cell:
                self.refs_by_cell[training_cell] = choose_traces(training_cell, self.limit)
            self.training[cell] = self._choose_training_set(cell, training_cell)
        self._fit_hashes = {cell: self._hash_fit_inputs(cell) for cell in cells_to_score}

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        """Add the option that names a task to train on."""
        group.add_argument(
            "--train_task",
            metavar="TASK",
            help="train on this task's answers to score the other tasks",
        )

    def settings(self, cell: Cell) -> Json:
        """Return the contrasting instructions, and the settings that choose and grade the data."""
        return {
            "grading": self.scoring.grader(cell).rule,
            "instructions": {name: list(pair) for name, pair in INSTRUCTION_PAIRS.items()},
            "folds": N_FOLDS,
            "train_task": self.train_task,
            "limit": self.limit,
        }

    def key(self, trace_ref: TraceRef) -> str:
        """Hash everything that a trace's score depends on: the trace, and the data of its fit."""
        return digest([trace_ref.key, self._fit_hashes[trace_ref.cell]])

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the cost of the replays that are still needed."""
        refs_for_gaps, refs_for_states = self._refs_to_replay(trace_refs)
        # `PASSES_PER_TRAINING_ITEM` already includes the pass for the ordinary states.
        n_passes = PASSES_PER_TRAINING_ITEM * len(refs_for_gaps) + len(refs_for_states)
        n_tokens = PASSES_PER_TRAINING_ITEM * total_tokens(refs_for_gaps)
        n_tokens += total_tokens(refs_for_states)
        return f"{n_passes:,} passes, about {n_tokens:,} tokens read"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Warn of each cell that cannot get values, and raise if a needed replay is impossible."""
        for cell in _distinct_cells(trace_refs):
            self._warn_if_untrainable(cell)
        refs_for_gaps, refs_for_states = self._refs_to_replay(trace_refs)
        if refs_for_gaps or refs_for_states:
            _ = self.scoring.recorder  # This property raises if the run's weights are unavailable.

    def _warn_if_untrainable(self, cell: Cell) -> None:
        why_biased = self._why_biased(cell)
        if why_biased:
            logger.warning(
                "feature_gaps gives no values for %s, since the labelled answers that it "
                "would train on are a biased sample: %s. Label the random sample that `uspace "
                "report` writes to to_label.csv, store it with `uspace grade`, and run this "
                "again.",
                cell.name,
                why_biased,
            )
        elif not _is_enough_to_train(self.training[cell]):
            logger.warning(
                "feature_gaps needs %d right and %d wrong answers to train on. It has fewer for "
                "%s, which gets no values. Raise --limit, or name another task with --train_task.",
                N_FOLDS,
                N_FOLDS,
                cell.name,
            )

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Replay the traces whose states are missing, and score each cell of these traces.

        The whole cell is scored, including traces that already have a stored result, so that the
        cell never mixes values from old and new fits.
        """
        refs_for_gaps, refs_for_states = self._refs_to_replay(trace_refs)
        self._state_store.make(refs_for_gaps, with_gaps=True)
        self._state_store.make(refs_for_states, with_gaps=False)
        for cell in _distinct_cells(trace_refs):
            yield from self._score_cell(cell).items()

    def _refs_to_replay(
        self, trace_refs: Sequence[TraceRef]
    ) -> tuple[list[TraceRef], list[TraceRef]]:
        """Find the traces that must be replayed before the cells of `trace_refs` can be scored.

        Returns:
            The training traces whose gaps are not stored, and the other traces to score whose
            ordinary states are not stored.
        """
        to_train_on: TrainingSet = {}
        to_score = []
        for cell in _distinct_cells(trace_refs):
            if _is_enough_to_train(self.training[cell]):
                to_train_on.update(self.training[cell])
                to_score += self.refs_by_cell[cell]

        store = self._state_store
        refs_for_gaps = [ref for ref in to_train_on if not store.has(ref, with_gaps=True)]
        other_refs = [ref for ref in to_score if ref not in to_train_on]
        refs_for_states = [ref for ref in other_refs if not store.has(ref, with_gaps=False)]
        return refs_for_gaps, refs_for_states

    def _score_cell(self, cell: Cell) -> dict[TraceRef, MethodResult]:
        """Return the results of a cell's traces, once the replays have been tried.

        A trace that is missing from the dict gets no stored result, so the next command retries it.
        """
        trace_refs = self.refs_by_cell[cell]
        training = self.training[cell]
        if self._why_biased(cell):
            return dict.fromkeys(trace_refs, _no_value("biased_labels"))
        if not _is_enough_to_train(training):
            return dict.fromkeys(trace_refs, _no_value("too_few_labels"))

        store = self._state_store
        replayed = [ref for ref in training if store.has(ref, with_gaps=True)]
        n_replay_errors = len(training) - len(replayed)
        finite_training = {
            ref: training[ref] for ref in replayed if store.is_finite(ref, with_gaps=True)
        }
        if n_replay_errors > 0:
            message = "feature_gaps trains without %d items that it could not replay."
            logger.warning(message, n_replay_errors)

        if _is_enough_to_train(finite_training):
            dropped = training.keys() - finite_training.keys()
            return self._score_traces(trace_refs, finite_training, dropped_from_training=dropped)
        if n_replay_errors > 0:
            return {}  # There may be enough to train on once the next command repeats the replays.
        return dict.fromkeys(trace_refs, _no_value("too_few_labels"))

    def _score_traces(
        self,
        trace_refs: Sequence[TraceRef],
        training: TrainingSet,
        dropped_from_training: set[TraceRef],
    ) -> dict[TraceRef, MethodResult]:
        """Train on `training`, and return a result for each trace that has its ordinary states.

        `dropped_from_training` holds the traces that were chosen for training, but whose replay
        with gaps failed or gave non-finite values. Such a trace still gets a score if its ordinary
        states are finite, and is then counted as "not_trained_on".
        """
        store = self._state_store
        replayed = [ref for ref in trace_refs if store.has(ref, with_gaps=False)]
        finite = [ref for ref in replayed if store.is_finite(ref, with_gaps=False)]
        log_odds_by_ref = self._fit_and_predict(training, finite)

        results = {}
        for ref in replayed:
            if ref in log_odds_by_ref:
                counts = {"not_trained_on": int(ref in dropped_from_training)}
                results[ref] = MethodResult(values=[log_odds_by_ref[ref]], counts=counts)
            else:
                results[ref] = _no_value("non_finite")
        return results

    def _fit_and_predict(
        self, training: TrainingSet, to_score: list[TraceRef]
    ) -> dict[TraceRef, float]:
        """Return the log-odds that each answer in `to_score` is wrong."""
        if not to_score:
            return {}
        splits = _make_splits(training, to_score)
        training_states = self._state_store.layers(list(training), with_gaps=True)
        states_to_score = self._state_store.layers(to_score, with_gaps=False)
        states_by_block = zip(training_states, states_to_score, strict=True)
        is_wrong = np.array(list(training.values()))
        log_odds_by_split = fit_and_score(states_by_block, is_wrong, splits)

        log_odds_by_ref = {}
        for split, split_log_odds in zip(splits, log_odds_by_split, strict=True):
            for index, log_odds in zip(split.test, split_log_odds, strict=True):
                log_odds_by_ref[to_score[index]] = float(log_odds)
        return log_odds_by_ref

    def _training_cell(self, cell: Cell) -> Cell:
        """Return `cell` itself, or the cell of `--train_task` that has the same seed as `cell`."""
        if self.train_task is None or self.train_task == cell.task:
            return cell
        all_cells = self.scoring.run.cells()
        # Several cells match if the task was run on different sets of items.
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

    def _choose_training_set(self, cell: Cell, training_cell: Cell) -> TrainingSet:
        """Return the traces of `training_cell` that the fits for `cell` may train on.

        The set is empty if the labelled answers of `training_cell` are a biased sample.
        """
        # A question that occurs in both cells must not be trained on. If a cell is its own training
        # cell, the folds ensure this instead.
        excluded_questions = set()
        if training_cell != cell:
            excluded_questions = {_full_question(ref) for ref in self.refs_by_cell[cell]}

        grader = self.scoring.grader(training_cell)
        # The ids of the answers that a report counts as right or wrong. Empty for a biased sample.
        allowed_ids = self.scoring.training_sample(training_cell).item_ids
        training = {}
        for trace_ref in self.refs_by_cell[training_cell]:
            if trace_ref.item.id not in allowed_ids:
                continue
            correct = grader.verdict(training_cell, trace_ref.trace()).correct
            if correct is None or _full_question(trace_ref) in excluded_questions:
                continue
            training[trace_ref] = not correct
        return training

    def _why_biased(self, cell: Cell) -> str:
        """Return why the training cell's labels are a biased sample, or "" if they are not."""
        return self.scoring.training_sample(self._training_cell(cell)).label_bias

    def _hash_fit_inputs(self, cell: Cell) -> str:
        """Hash the inputs of a cell's fits: its traces, the training traces and their verdicts."""
        cell_traces = [ref.key for ref in self.refs_by_cell[cell]]
        training_traces = [(ref.key, is_wrong) for ref, is_wrong in self.training[cell].items()]
        inputs: list[object] = [cell_traces, training_traces]
        # A biased sample leaves the training set empty, just as having no verdicts does. The two
        # cases store different results, so they need different hashes.
        if self._why_biased(cell):
            inputs.append("biased_labels")
        return digest(inputs)


def _no_value(reason: str) -> MethodResult:
    """Return the result for a trace that gets no value. The report counts the traces by reason."""
    return MethodResult(counts={reason: 1})


def _distinct_cells(trace_refs: Sequence[TraceRef]) -> list[Cell]:
    """Return the cells that hold these traces, in order and each once."""
    return list(dict.fromkeys(trace_ref.cell for trace_ref in trace_refs))


def _is_enough_to_train(training: TrainingSet) -> bool:
    """Return whether there is a right and a wrong answer for each of `N_FOLDS` folds.

    A single fit on another task has no folds, but is held to the same minimum.
    """
    n_wrong = sum(training.values())
    n_right = len(training) - n_wrong
    return min(n_wrong, n_right) >= N_FOLDS


def _make_splits(training: TrainingSet, to_score: list[TraceRef]) -> list[Split]:
    """Return a `Split` for each fit.

    A split's `train` holds indices into `list(training)`, and its `test` indices into `to_score`.
    """
    trains_on_another_cell = training.keys().isdisjoint(to_score)
    if trains_on_another_cell:
        return [Split(train=np.arange(len(training)), test=np.arange(len(to_score)))]

    # The cell is its own training cell. A trace is trained on only if its ordinary states are
    # finite too, so every training trace is also in `to_score`, and gets a fold.
    fold_by_ref = _assign_folds_by_question(training, to_score)
    training_folds = np.array([fold_by_ref[trace_ref] for trace_ref in training])
    scoring_folds = np.array([fold_by_ref[trace_ref] for trace_ref in to_score])
    splits = []
    for fold in range(N_FOLDS):
        train = np.flatnonzero(training_folds != fold)
        test = np.flatnonzero(scoring_folds == fold)
        splits.append(Split(train, test))
    return splits


def _assign_folds_by_question(
    training: TrainingSet, to_score: list[TraceRef]
) -> dict[TraceRef, int]:
    """Give each trace in `to_score` a fold, spreading right and wrong answers evenly.

    Repeats of a question share a fold. Otherwise a fit would train on a question that it scores.
    """
    refs_by_question = group_by(to_score, _question_identity)
    # Each question is placed in a fold according to its first trace.
    first_refs = [refs[0] for refs in refs_by_question.values()]
    is_wrong_or_none = [training.get(ref) for ref in first_refs]  # None if it is not trained on.
    # `random_seed` derives a reproducible random number from the item and the cell's seed.
    random_numbers = [ref.random_seed("fold") for ref in first_refs]
    question_folds = assign_folds(is_wrong_or_none, random_numbers)

    fold_by_ref = {}
    for refs, fold in zip(refs_by_question.values(), question_folds, strict=True):
        for ref in refs:
            fold_by_ref[ref] = int(fold)
    return fold_by_ref


def _question_identity(trace_ref: TraceRef) -> str | TraceRef:
    """Return a value that is equal for the traces of one cell that have the same question."""
    if trace_ref.item.question:
        return trace_ref.item.identity  # A hash of the question, its passage, its choices, etc.
    return trace_ref  # Without the question's text, a trace is equal only to itself.


def _full_question(trace_ref: TraceRef) -> str:
    """Return the text by which a question is recognised in another task.

    The text is the item's `background` (any earlier messages, passage and placed columns), followed
    by the question. It omits the choices, so a question also matches if only one of the tasks asks
    it as multiple choice.

    An item without any text gives "". If the cell to score has such an item, no such item of the
    other task is trained on, since it could be the same question.
    """
    return trace_ref.item.background + trace_ref.item.question
