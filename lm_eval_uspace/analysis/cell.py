"""One cell of an `AnswerTable`: the answers of one model to one task under one seed.

Every statistic is computed cell by cell, and then averaged. A `ScoredCell` is a slice of the
table's rows that offers its columns as NumPy arrays. Its `CellInfo` holds the facts that apply to
the whole cell, such as the model's name and the grading rule.

Each answer has both a status and a class. The status says whether the answer could be graded. The
class says how it enters the results: scored, failed, undecided, lacking or unsampled. If only a
random sample of a cell was labelled, the answers outside that sample are *unsampled*, whatever
their status. A lacking answer either awaits a judge or a label, or is *missing* because its
request broke off.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.counting import Shortfall
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Observations
from lm_eval_uspace.analysis.stats.bins import usable_share
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.tables.csv_text import fit_spreadsheet_cell
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.scores.user_formula import FormulaRecord
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import MAX_MISSING_SHARE, MISSING, TokenEnding, Trace
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.grouping import group_by

QuestionForm = Literal["identity", "text", "prompt"]
"""The form of a cell's question keys. Only keys of the same form can be compared.

A *question key* is a string that is equal for rows that ask the same question. Its forms are:

- `identity`: a hash of the question's content, without the run's wording (`Item.identity`).
- `text`: the question's text, as a score table gives it.
- `prompt`: a hash that may include the run's wording, as for a built-in task. Such a key finds
  repeated questions within one cell, but cannot match questions across cells.
"""


class CellKey(NamedTuple):
    """The names that identify a cell within an answer table."""

    model: str
    task: str
    seed: str


@dataclass(frozen=True)
class StoredAnswer:
    """A generated answer in a run folder: its text, and each rule's verdict on it."""

    cell: Cell
    """The folder that holds its trace."""
    item: Item
    text: str
    """The answer without its thinking, cut to what a spreadsheet's cell can hold."""
    verdicts: dict[str, Verdict]
    """The verdicts by rule name.

    If any answer of the cell has a label, there is also the key "labels". It holds this answer's
    label, or else the verdict of the cell's grading rule.
    """
    thinks: bool
    """Whether the model wrote any thinking before the answer."""
    ending: TokenEnding | None
    """How the trace ends: with or without the stop token, and with which text after the answer.

    None if the answer failed, or if the trace lacks its tokens' log-probabilities or texts.
    """

    @property
    def texts(self) -> tuple[str, str, str]:
        """The question, the golds and the answer, as they are written to a CSV file."""
        question = fit_spreadsheet_cell(self.item.question_with_background)
        golds = fit_spreadsheet_cell(" | ".join(self.item.golds))
        return question, golds, self.text

    def trace(self) -> Trace:
        """Read the answer's trace from disk."""
        return self.cell.read(self.item.id)


@dataclass(frozen=True, eq=False)
class CellInfo:
    """The facts that apply to a whole cell. A fact that the input lacks keeps its default."""

    model: str
    task: str
    seed: str
    source: Path
    """The run folder or file that the answers were read from."""
    scores: tuple[str, ...] = ("length",)
    """The names of the scores that the cell has. `length` is always among them."""
    fitted: frozenset[str] = frozenset()
    """The names of the scores that we fitted on the verdicts, such as `combined`.

    They are listed for each cell, since a user's own score can also be named `combined`.
    """
    costly_scores: frozenset[str] = frozenset()
    """The scores that need further passes or samples, and so do not come free with an answer."""
    formulas: Mapping[str, FormulaRecord] = field(default_factory=dict)
    """For each user's score in a run folder, the formula that gave its values."""
    unit: str = ""
    """The unit of `length`, such as "tokens". Empty where it is not known."""
    rule: str = ""
    """The name of the grading rule. Empty for a score table."""
    uses_labels: bool = False
    """Whether the cell has labels, and the results use them in place of the verdicts of `rule`."""
    question_form: QuestionForm = "prompt"
    has_ids: bool = True
    """False for a score table without ids, whose rows are numbered instead."""
    has_statuses: bool = True
    """False for a score table that does not say which answers were finished."""
    is_named: bool = True
    """False for a score table that names no model. `model` is then taken from the file's name."""
    is_graded_by_gold: bool = False
    """True for a score table whose verdicts we computed from its golds and predictions."""
    is_log: bool = False
    """Whether `source` is an lm-eval log, which has verdicts but no scores of its own."""
    is_greedy: bool = False
    """Whether decoding was greedy, so that other seeds would give the same answers."""
    ranks_options: bool = False
    """Whether options were ranked by log-likelihood, so that nothing was generated."""
    item_set: ItemSet | None = None
    """The origin, number and hashes of the task's items. None unless `source` is a run folder."""
    date: datetime | None = None
    """When the run last added to the cell, or None if that is not known."""
    shortfall: Shortfall = field(default_factory=Shortfall)
    """How many answers are lacking, and for which reasons."""
    pending: int = 0
    """The number of items that are left out because the run is unfinished.

    They are the first unfinished item in the shuffled order and all items after it, finished or
    not. Short answers finish first, so keeping every finished item would bias the sample.
    """
    damaged: Sequence[Path] = ()
    """Trace files that cannot be read. Like the pending items, they have no row."""
    n_in_other_shards: int = 0
    """The number of the run's items that belong to shards which were not read."""
    states: NDArray[np.float32] | None = None
    """[answers, hidden size] Each answer's read-out, or None if the run stored none."""
    shares_by_tenth: Floats | None = None
    """[answers, 10, 4] The shares of the four categories of doubt in each tenth of the thinking.

    None if the run has no basis.
    """

    @property
    def rule_in_use(self) -> str:
        """The name of the verdicts that the results use: "labels" if `uses_labels`, else `rule`."""
        return LABELS if self.uses_labels else self.rule

    @property
    def key(self) -> CellKey:
        return CellKey(self.model, self.task, self.seed)

    @property
    def name(self) -> str:
        """The cell's name in a message."""
        name = model_and_task(self.model, self.task)
        return f"{name}, seed {self.seed}" if self.seed else name


@dataclass(frozen=True, eq=False)
class ScoredCell:
    """The answers of one cell, sorted by id. Each array has one value per row of `rows`."""

    info: CellInfo
    rows: pd.DataFrame
    """The cell's rows of the `AnswerTable`. Missing answers have no row here (see `n_missing`)."""

    def with_rows(self, rows: pd.DataFrame, **info_changes: Any) -> "ScoredCell":
        """Return a cell with other rows, such as a subset of this cell's rows.

        `info_changes` gives new values for fields of `info`.

        The answers' classes and `info.shortfall` are not recomputed, so a subset of an incomplete
        cell is still reported as incomplete.
        """
        return ScoredCell(replace(self.info, **info_changes), rows)

    def with_scores(self, scores: Mapping[str, Floats]) -> "ScoredCell":
        """Return a copy of the cell in which `scores` replaces all the current scores."""
        kept = self.rows.drop(columns=[columns.score_column(name) for name in self.info.scores])
        new_columns = {columns.score_column(name): values for name, values in scores.items()}
        rows = pd.concat([kept, pd.DataFrame(new_columns, index=kept.index)], axis=1)
        # All cells of a table share its columns. If another cell has one of the new scores, `kept`
        # already has an empty column for that score. Drop the empty column.
        rows = rows.loc[:, ~rows.columns.duplicated(keep="last")]
        return self.with_rows(rows, scores=tuple(scores))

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
        """Each row's question key, or None if the input does not include the questions."""
        questions = self.rows[columns.QUESTION].tolist()
        return questions if any(questions) else None

    @cached_property
    def status(self) -> NDArray:
        return self.rows[columns.STATUS].to_numpy()

    @cached_property
    def has_verdict(self) -> Bools:
        """The rows that were graded right or wrong. Unlike `scored`, they can be unsampled."""
        return self.status == columns.SCORED

    @cached_property
    def wrong(self) -> Bools:
        """Whether each answer is wrong. An answer that has no verdict is marked as wrong too."""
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
        """Each row's stored answer, if the answers were generated into a run folder.

        Otherwise the column holds None in every row, and the list is empty.
        """
        return [answer for answer in self.rows[columns.STORED_ANSWER].tolist() if answer]

    @cached_property
    def scores(self) -> dict[str, Floats]:
        """Each score's values, by name. A value is NaN where an answer lacks the score."""
        return {name: self.rows[columns.score_column(name)].to_numpy() for name in self.info.scores}

    @property
    def length(self) -> Floats:
        return self.scores["length"]

    @property
    def states(self) -> NDArray[np.float32] | None:
        """[rows, hidden size] The part of `info.states` that belongs to this cell's rows."""
        return self._array_rows(self.info.states)

    @property
    def shares_by_tenth(self) -> Floats | None:
        """[rows, 10, 4] The part of `info.shares_by_tenth` that belongs to this cell's rows."""
        return self._array_rows(self.info.shares_by_tenth)

    def column(self, score: str) -> Floats:
        """Return a score's values, which are all NaN if the cell does not have that score."""
        return self.scores[score] if score in self.scores else np.full(len(self.rows), np.nan)

    def aligned_column(self, score: str, *, controlled: bool) -> Floats | None:
        """Return a fitted score's aligned values, or None if the score has none.

        Each cross-validation fold is scored by a different fit. One fit may give higher values than
        the others, to all answers or only to the long ones, say. The *aligned* values have such
        differences removed. They are computed only for a score that is near chance, because the
        differences hardly affect a better score's metrics.

        Args:
            score: The score's name.
            controlled: If False, the folds agree on average, which is enough for a raw metric. If
                True, they agree among answers of similar length, as a length-controlled metric
                needs.
        """
        column = columns.aligned_column(score, controlled=controlled)
        # The column exists but is empty if only other cells of the table have aligned values.
        if column not in self.rows or self.rows[column].isna().all():
            return None
        lacks_score = np.isnan(self.column(score))
        return np.where(lacks_score, np.nan, self.rows[column].to_numpy())

    # Masks that select rows, mostly by the answers' class.

    @cached_property
    def scored(self) -> Bools:
        """The rows whose class is scored: they have a verdict, and are not unsampled."""
        return self._is_in(counting.SCORED)

    @property
    def measured_rows(self) -> Bools:
        """The rows on which metrics are computed, which are normally the scored rows.

        The mask is all False if many answers lack a label and the labelled answers are a biased
        sample, for example because mostly short answers were labelled.
        """
        if self.info.shortfall.is_too_biased_to_measure:
            return np.zeros_like(self.scored)
        return self.scored

    @cached_property
    def failed(self) -> Bools:
        return self._is_in(counting.FAILED)

    @cached_property
    def undecided(self) -> Bools:
        return self._is_in(counting.UNDECIDED)

    @property
    def unsampled(self) -> Bools:
        return self._is_in(counting.UNSAMPLED)

    @property
    def counted(self) -> Bools:
        """The rows that enter the results, which are all but the lacking and unsampled ones."""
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
        """The answers that a deployed gate could keep, because they look complete.

        A deployed gate does not grade, so it sees only `LIVE_STATUS`, the status before grading.
        For example, it can keep a complete answer in which a rule later finds no prediction.
        """
        return self.rows[columns.LIVE_STATUS].isin(columns.FINISHED_STATUSES).to_numpy()

    def scored_rows_with(self, *scores: str) -> Bools:
        """Return which rows are scored and have all of these scores."""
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
        return self.info.shortfall.counts[MISSING]

    @property
    def n_asked(self) -> int:
        """The number of items that were asked, with or without a row here."""
        return len(self.rows) + self.n_missing + self.info.pending + len(self.info.damaged)

    @property
    def lacks_many_answers(self) -> bool:
        """Whether so many answers are lacking that no comparison gets a verdict."""
        return self.info.shortfall.is_large

    @cached_property
    def is_fully_graded(self) -> bool:
        """Whether no answer has the status `ungraded`."""
        return not self._ungraded.any()

    @cached_property
    def is_nearly_fully_graded(self) -> bool:
        """Whether `acc_all` and `auroc_all`, which count failed answers as wrong, are defined.

        They need a verdict on every complete answer, even an unsampled one. But a string rule
        leaves some answers undecided in most large runs. The two metrics skip these as if they were
        missing, provided that their share is within the limit for missing answers.
        """
        all_ungraded_are_undecided = self.undecided[self._ungraded].all()
        has_few_undecided = self.undecided.sum() <= MAX_MISSING_SHARE * len(self.rows)
        return bool(all_ungraded_are_undecided and has_few_undecided)

    @property
    def can_be_matched(self) -> bool:
        """Whether the answers can be paired with another cell's, by id or by question text."""
        has_texts = self.info.question_form == "text" and self.questions is not None
        return self.info.has_ids or has_texts

    @cached_property
    def usable_share(self) -> float:
        """The share of the scored answers in length bins that can give an AUROC.

        Such a bin has at least 20 answers, with both right and wrong ones among them.
        """
        return usable_share(self.wrong[self.scored], self.length[self.scored])

    def measure(self, scores: Sequence[str], metrics: Sequence[str], rows: Bools) -> Floats:
        """Compute metrics on some rows, without intervals. The shape is [scores, metrics]."""
        values = np.array([self.column(name)[rows] for name in scores])
        return measure(Observations(self.wrong[rows], self.length[rows], values), metrics)

    @property
    def _ungraded(self) -> Bools:
        """The rows with the status `ungraded`: they are undecided, or await a judge or a label."""
        return self.status == UNGRADED

    def _is_in(self, answer_class: str) -> Bools:
        return self.rows[columns.COUNTS_AS].to_numpy() == answer_class

    def _array_rows(self, array: NDArray | None) -> NDArray | None:
        """Return the entries of an array in `info` for `self.rows`, which may be only a subset."""
        if array is None:
            return None
        indices_in_array = self.rows[columns.ARRAY_ROW].to_numpy()
        return array[indices_in_array]


def model_and_task(model: str, task: str) -> str:
    """Return "model, task", or only the model's name for a score table that names no task."""
    return model if task == columns.UNNAMED_TASK else f"{model}, {task}"


def comparable_groups(cells: Sequence[ScoredCell]) -> list[list[ScoredCell]]:
    """Group cells by model, and by whether the model generated text or ranked options.

    Those two types of task have different scores, so they are never averaged or fitted together.
    """
    return list(group_by(cells, lambda cell: (cell.model, cell.info.ranks_options)).values())


def describe_lacking_answers(cells: Sequence[ScoredCell]) -> str:
    """Return a clause that says which answers these cells lack."""
    return counting.describe_shortfall([cell.info.shortfall for cell in cells])


def describe_how_to_complete(cells: Sequence[ScoredCell]) -> str:
    """Return the sentences that say how to supply the answers that these cells lack."""
    return counting.describe_remedy([cell.info.shortfall for cell in cells])
