"""One cell of an `AnswerTable`: the answers of one model to one task under one seed.

Every statistic is computed cell by cell, and then averaged. A `ScoredCell` holds a cell's rows of
the table, whatever their status, and offers the columns as NumPy arrays. Its `CellInfo`
(`cell_info.py`) holds the facts that apply to the whole cell, such as the model's name.

An answer's *status* says whether it could be graded. Its *class* says how the results treat it:

- scored: The status is `scored`, which means that the answer was graded as right or wrong.
- failed: The status says why there is nothing to grade, as `truncated` does.
- undecided: The status is `ungraded`, because the rule could not tell if the prediction is right.
- lacking: The status is `ungraded`, because the answer awaits a judge or a label. Or the status is
  `missing`, because the request broke off. A missing answer is only counted, and has no row.
- unsampled: Only a random sample of the cell was labelled, and the answer is outside that sample.
  This class takes the place of the one that the status would give.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell_info import CellInfo
from lm_eval_uspace.analysis.stats import bins, bootstrap
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Observations
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tables.csv_text import fit_spreadsheet_cell
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import MAX_MISSING_SHARE, MISSING, TokenEnding, Trace
from lm_eval_uspace.utils.grouping import group_by


@dataclass(frozen=True)
class StoredAnswer:
    """A generated answer in a run folder: its text, and each rule's verdict on it."""

    cell: Cell
    """The cell on disk, in which the answer's trace is stored."""
    item: Item
    text: str
    """The answer without its thinking, shortened if it is too long for a spreadsheet."""
    verdicts: dict[str, Verdict]
    """The verdicts by rule name.

    If any answer of the cell has a label, every answer also has a verdict named "labels". That
    verdict is the answer's label if there is one, and otherwise the grading rule's verdict.
    """
    thinks: bool
    """Whether the model wrote any thinking before the answer."""
    ending: TokenEnding | None
    """How the generation ends: whether the stop token is among the tokens that the scores are
    computed from, and any text after the answer, such as a stop string.

    A gate uses this to check that new answers end like the ones that it was fitted on. None if the
    answer failed, or if the trace has no log-probabilities or no texts for its tokens.
    """

    @property
    def texts(self) -> tuple[str, str, str]:
        """The question, the golds and the answer, for a person to read in a CSV file."""
        question = fit_spreadsheet_cell(self.item.question_with_background)
        golds = fit_spreadsheet_cell(" | ".join(self.item.golds))
        return question, golds, self.text

    def trace(self) -> Trace:
        """Read the answer's trace from disk."""
        return self.cell.read(self.item.id)


@dataclass(frozen=True, eq=False)
class ScoredCell:
    """The answers of one cell, sorted by id, with their scores.

    Each array has one entry for each answer in `rows`. Cells are compared by identity (`eq=False`),
    so that they can be dictionary keys.
    """

    info: CellInfo
    rows: pd.DataFrame
    """The cell's rows of the `AnswerTable`. Missing answers have no row here (see `n_missing`)."""

    def with_rows(self, rows: pd.DataFrame, **info_changes: Any) -> "ScoredCell":
        """Return a copy with other rows, and with any fields of `info` set to `info_changes`.

        The answers' classes and `info.shortfall` are not recomputed. So if a cell lacks many
        answers, any subset of its rows is reported as lacking them too.
        """
        return ScoredCell(replace(self.info, **info_changes), rows)

    def with_scores(self, scores: Mapping[str, Floats]) -> "ScoredCell":
        """Return a copy that has these scores and no others. They must include `length`."""
        old_names = [columns.score_column(name) for name in self.info.scores]
        new_columns = {columns.score_column(name): values for name, values in scores.items()}
        other_columns = self.rows.drop(columns=old_names)
        rows = pd.concat([other_columns, pd.DataFrame(new_columns, index=self.rows.index)], axis=1)
        # The rows also have an empty column for each score that only other cells of the table have.
        # If a new column has the same name, it replaces the empty one.
        is_replaced = rows.columns.duplicated(keep="last")
        return self.with_rows(rows.loc[:, ~is_replaced], scores=tuple(scores))

    # Names.

    @property
    def model(self) -> str:
        return self.info.model

    @property
    def task(self) -> str:
        return self.info.task

    @property
    def seed(self) -> str:
        return self.info.seed

    @property
    def name(self) -> str:
        return self.info.name

    # Columns.

    @cached_property
    def ids(self) -> list[str]:
        return self.rows[columns.ID].tolist()

    @cached_property
    def matched_ids(self) -> list[str]:
        return self.rows[columns.MATCHED_ID].tolist()

    @cached_property
    def questions(self) -> list[str] | None:
        """Each answer's question key (see `QuestionForm`), or None if no question is known."""
        keys = self.rows[columns.QUESTION].tolist()  # The key of an unknown question is "".
        return keys if any(keys) else None

    @cached_property
    def status(self) -> NDArray:
        """Each answer's status."""
        return self.rows[columns.STATUS].to_numpy()

    @cached_property
    def has_verdict(self) -> Bools:
        """Whether each answer has the status `scored`. Its class is then scored or unsampled."""
        return self.status == columns.SCORED

    @cached_property
    def wrong(self) -> Bools:
        """False for each answer that was graded as right. True for all others, even if ungraded."""
        return self.rows[columns.WRONG].to_numpy()

    @property
    def forced(self) -> Bools:
        """Whether each answer's thinking was ended by `think_budget`."""
        return self.rows[columns.FORCED].to_numpy()

    @property
    def predictions(self) -> NDArray:
        return self.rows[columns.PREDICTION].to_numpy()

    @cached_property
    def answers(self) -> list[StoredAnswer]:
        """The stored answer of every row if the cell is from a run folder, and otherwise []."""
        return [answer for answer in self.rows[columns.STORED_ANSWER].tolist() if answer]

    @cached_property
    def scores(self) -> dict[str, Floats]:
        """Each score's values, by name. NaN where an answer does not have the score."""
        return {name: self.rows[columns.score_column(name)].to_numpy() for name in self.info.scores}

    @property
    def length(self) -> Floats:
        return self.scores["length"]

    @property
    def states(self) -> NDArray[np.float32] | None:
        """The entries of `info.states` for the answers in `rows`."""
        return self._select_current_answers(self.info.states)

    @property
    def shares_by_tenth(self) -> Floats | None:
        """The entries of `info.shares_by_tenth` for the answers in `rows`."""
        return self._select_current_answers(self.info.shares_by_tenth)

    def column(self, score: str) -> Floats:
        """Return a score's values, which are all NaN if the cell does not have that score."""
        return self.scores[score] if score in self.scores else np.full(len(self.rows), np.nan)

    def aligned_column(self, score: str, *, controlled: bool) -> Floats | None:
        """Return the *aligned* values of a weak fitted score, or None for any other score.

        A fitted score is *weak* if it is not clearly better than chance. Each fold of the questions
        is scored by a different fit, and one fit may give higher values than another. These offsets
        can pull a weak score's AUROC well below 0.5, so the aligned values have them removed.

        An aligned value is NaN wherever the score is NaN.

        Args:
            score: The score's name.
            controlled: Whether the values are for a length-controlled metric. Such a metric
                compares answers of similar length, so a fold's offset is then estimated as a
                function of length, and not as one constant.
        """
        column_name = columns.aligned_column(score, controlled=controlled)
        if column_name not in self.rows.columns:
            return None
        aligned = self.rows[column_name]
        if aligned.isna().all():  # Only other cells of the table have aligned values.
            return None
        return np.where(np.isnan(self.column(score)), np.nan, aligned.to_numpy())

    # Boolean masks over the answers.

    @cached_property
    def scored(self) -> Bools:
        """The answers of the class scored: those graded as right or wrong, unless unsampled."""
        return self._has_class(counting.SCORED)

    @property
    def measured_rows(self) -> Bools:
        """A mask of the answers on which the scores' metrics are computed: the scored ones.

        The mask is all False if the labelled answers are a biased sample and also cover too little
        of the cell, as when only the shortest tenth was labelled.
        """
        if self.info.shortfall.is_too_biased_to_measure:
            return np.zeros_like(self.scored)
        return self.scored

    @cached_property
    def failed(self) -> Bools:
        return self._has_class(counting.FAILED)

    @cached_property
    def undecided(self) -> Bools:
        return self._has_class(counting.UNDECIDED)

    @property
    def unsampled(self) -> Bools:
        return self._has_class(counting.UNSAMPLED)

    @property
    def counted(self) -> Bools:
        """The answers that some way of counting includes: all but the lacking and unsampled."""
        return self.scored | self.failed | self.undecided

    @cached_property
    def truncated(self) -> Bools:
        return self.status == columns.TRUNCATED

    @cached_property
    def task_graded_failures(self) -> Bools:
        """The failed answers, such as truncated ones, that a built-in task graded anyway."""
        return self.failed & self.rows[columns.FAILED_BUT_GRADED].to_numpy()

    @cached_property
    def finished_rows(self) -> Bools:
        """A mask of the answers that the model finished, going by their status before grading.

        A gate decides on new answers without grading them, so it can keep any of these. That
        includes an answer in which a rule later finds no prediction.
        """
        statuses = self.rows[columns.STATUS_BEFORE_GRADING]
        return statuses.isin(columns.FINISHED_STATUSES).to_numpy()

    def scored_rows_with(self, *scores: str) -> Bools:
        """Return a mask of the answers of the class scored that have values for all `scores`."""
        selected = self.scored.copy()
        for name in scores:
            selected &= ~np.isnan(self.column(name))
        return selected

    # Summaries.

    @property
    def n_scored(self) -> int:
        return int(self.scored.sum())

    @property
    def has_both_verdicts(self) -> bool:
        """Whether some scored answers are right and some are wrong, which an AUROC needs."""
        n_wrong = int(self.wrong[self.scored].sum())
        return 0 < n_wrong < self.n_scored

    @property
    def n_missing(self) -> int:
        """The number of answers whose request broke off."""
        return self.info.shortfall.counts[MISSING]

    @property
    def n_asked(self) -> int:
        """The number of items that the cell is meant to have, apart from those of unread shards."""
        return len(self.rows) + self.n_missing + self.info.pending + len(self.info.damaged)

    @property
    def lacks_many_answers(self) -> bool:
        """Whether over `MAX_MISSING_SHARE` of the answers are lacking, too many to compare on."""
        return self.info.shortfall.is_large

    @cached_property
    def is_fully_graded(self) -> bool:
        """Whether no answer has the status `ungraded`."""
        return not self._ungraded.any()

    @cached_property
    def is_nearly_fully_graded(self) -> bool:
        """Whether the only ungraded answers, if any, are a few of the class undecided.

        The metrics over all answers (`acc_all`, `auroc_all`) are reported only if this is true.
        They cannot require `is_fully_graded`, since a string rule leaves some answers undecided in
        most large runs. So they skip those answers, up to the same share as may be missing.
        """
        has_other_ungraded = (self._ungraded & ~self.undecided).any()  # Lacking or unsampled.
        has_few_undecided = self.undecided.sum() <= MAX_MISSING_SHARE * len(self.rows)
        return bool(has_few_undecided and not has_other_ungraded)

    @property
    def can_be_matched(self) -> bool:
        """Whether the answers can be paired with another cell's, by id or by question text."""
        has_question_texts = self.info.question_form == "text" and self.questions is not None
        return self.info.has_ids or has_question_texts

    @cached_property
    def usable_share(self) -> float:
        """The share of the scored answers that lie in a usable bin."""
        return bins.usable_share(self.wrong[self.scored], self.length[self.scored])

    def measure(self, scores: Sequence[str], metrics: Sequence[str], rows: Bools) -> Floats:
        """Compute each score's metrics, without intervals, on the answers in the mask `rows`.

        The result has the shape [scores, metrics].
        """
        values = np.array([self.column(name)[rows] for name in scores])
        observations = Observations(wrong=self.wrong[rows], length=self.length[rows], scores=values)
        return bootstrap.measure(observations, metrics)

    @property
    def _ungraded(self) -> Bools:
        return self.status == UNGRADED

    def _has_class(self, answer_class: str) -> Bools:
        classes = self.rows[columns.COUNTS_AS].to_numpy()
        return classes == answer_class

    def _select_current_answers(self, array: NDArray | None) -> NDArray | None:
        """Reduce an array over all answers that were read to the answers in `rows`."""
        if array is None:
            return None
        indices_in_array = self.rows[columns.ARRAY_ROW].to_numpy()
        return array[indices_in_array]


def comparable_groups(cells: Sequence[ScoredCell]) -> list[list[ScoredCell]]:
    """Split the cells into the groups that may be averaged or fitted together for one model.

    A model's option-ranking cells form a separate group, because they have different scores from
    the cells in which it generated text.
    """
    return list(group_by(cells, lambda cell: (cell.model, cell.info.ranks_options)).values())


def describe_lacking_answers(cells: Sequence[ScoredCell]) -> str:
    """Return a clause that says which answers these cells lack."""
    return counting.describe_shortfall([cell.info.shortfall for cell in cells])


def describe_how_to_complete(cells: Sequence[ScoredCell]) -> str:
    """Return the sentences that say how to supply the answers that these cells lack."""
    return counting.describe_remedy([cell.info.shortfall for cell in cells])
