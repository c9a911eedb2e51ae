"""One cell of an `AnswerTable`: the answers of one model to one task under one seed.

Every statistic is computed cell by cell, and then averaged. A `ScoredCell` is a slice of the
table's rows that offers its columns as NumPy arrays, and its `CellInfo` holds what is true of all
those rows, whatever they were read from.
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
"""What a cell's question keys are made of. Only keys of the same form can be compared.

`identity` is `Item.identity`, and `text` is the text in a score table. `prompt` is a hash that can
include one run's own wording, as for a built-in task, so it cannot match questions across cells.
It still shows which rows of one cell repeat a question.
"""


class CellKey(NamedTuple):
    """The names that tell one cell of a table from the others."""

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
    """By rule. If any answer of the cell has a label, `labels` is one of the rules."""
    thinks: bool
    """Whether the model wrote any thinking before the answer."""
    ending: TokenEnding | None
    """How its tokens end. None if it is unfinished, or they do not show that."""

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
    """What is true of all answers in one cell. A reader fills in what its source can tell."""

    model: str
    task: str
    seed: str
    source: Path
    """The run folder or file that the answers were read from."""
    scores: tuple[str, ...] = ("length",)
    """The names of the scores that the cell has. `length` is always among them."""
    fitted: frozenset[str] = frozenset()
    """The scores that a report has fitted. A user's own score named `combined` is not one."""
    costly_scores: frozenset[str] = frozenset()
    """The scores that need further passes or samples, so that a new answer lacks them."""
    formulas: Mapping[str, FormulaRecord] = field(default_factory=dict)
    """For each user's score in a run folder, the formula that gave its values."""
    unit: str = ""
    """The unit of `length`. Empty where it is not known."""
    rule: str = ""
    """The rule or metric that graded the answers without a label. Empty for a score table."""
    uses_labels: bool = False
    """Whether any answer has a label that overrules that rule."""
    question_form: QuestionForm = "prompt"
    has_ids: bool = True
    """False for a score table without ids, whose rows are numbered instead."""
    has_statuses: bool = True
    """False for a score table that does not say which answers were finished."""
    is_named: bool = True
    """False for a score table that names no model, so that its file's name stands in."""
    is_greedy: bool = False
    """Whether other seeds would give the same answers."""
    ranks_options: bool = False
    """Whether options were ranked by log-likelihood, so that nothing was generated."""
    item_set: ItemSet | None = None
    """Which questions the task served. Only a run folder tells."""
    date: datetime | None = None
    """When the run last added to the cell."""
    shortfall: Shortfall = field(default_factory=Shortfall)
    """The lacking answers, as `counting.classify` found them."""
    pending: int = 0
    """How many items do not count yet: all from the first unfinished one in the shuffled order."""
    damaged: Sequence[Path] = ()
    """Trace files that cannot be read. Like the pending items, they have no row."""
    n_in_other_shards: int = 0
    """Items of the run that belong to shards which were not read."""
    states: NDArray[np.float32] | None = None
    """[answers, d] The read-out states, if stored. `ScoredCell.states` picks its rows from them."""
    shares_by_tenth: Floats | None = None
    """[answers, 10, 4] Each kind of doubt's share in each tenth of the thinking."""

    @property
    def rule_in_use(self) -> str:
        """Whose verdicts the results rest on: `labels` if any label counts, and else `rule`."""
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
    """The cell's rows of the `AnswerTable`, without those of missing answers."""

    def with_rows(self, rows: pd.DataFrame, **info_changes: Any) -> "ScoredCell":
        """Return a cell with other rows, such as a selection of these.

        The answers keep their classes, and the cell its shortfall: a selection cannot make up for
        answers that are lacking.
        """
        return ScoredCell(replace(self.info, **info_changes), rows)

    def with_scores(self, scores: Mapping[str, Floats]) -> "ScoredCell":
        """Return the same answers with these scores in place of their own."""
        kept = self.rows.drop(columns=[columns.score_column(name) for name in self.info.scores])
        new_columns = {columns.score_column(name): values for name, values in scores.items()}
        rows = pd.concat([kept, pd.DataFrame(new_columns, index=kept.index)], axis=1)
        # The table can have an empty column of such a name, for the sake of another cell.
        # Of two columns with one name, the new one is kept.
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

    # Columns. `columns.py` says what each holds.

    @cached_property
    def ids(self) -> list[str]:
        return self.rows[columns.ID].tolist()

    @cached_property
    def matched_ids(self) -> list[str]:
        return self.rows[columns.MATCHED_ID].tolist()

    @cached_property
    def questions(self) -> list[str] | None:
        """Each row's question key, or None if the source does not tell the questions."""
        questions = self.rows[columns.QUESTION].tolist()
        return questions if any(questions) else None

    @cached_property
    def status(self) -> NDArray:
        return self.rows[columns.STATUS].to_numpy()

    @cached_property
    def has_verdict(self) -> Bools:
        """The rows that were graded. Unlike `scored`, this includes unsampled ones."""
        return self.status == columns.SCORED

    @cached_property
    def wrong(self) -> Bools:
        return self.rows[columns.WRONG].to_numpy()

    @property
    def forced(self) -> Bools:
        return self.rows[columns.FORCED].to_numpy()

    @property
    def predictions(self) -> NDArray:
        return self.rows[columns.PREDICTION].to_numpy()

    @cached_property
    def answers(self) -> list[StoredAnswer]:
        """Each row's stored answer. Empty unless the cell holds a run's generated answers."""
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
        """[rows, d] The read-out states, if the run has stored them."""
        return self._array_rows(self.info.states)

    @property
    def shares_by_tenth(self) -> Floats | None:
        """[rows, 10, 4] The kinds of doubt along the thinking, if the run has a lens."""
        return self._array_rows(self.info.shares_by_tenth)

    def column(self, score: str) -> Floats:
        """Return a score's values, which are all NaN if the cell lacks that score."""
        return self.scores[score] if score in self.scores else np.full(len(self.rows), np.nan)

    def aligned_column(self, score: str, *, controlled: bool) -> Floats | None:
        """Return a fitted score's values without the offsets between its cross-validation folds.

        These exist only for a fitted score that is near chance, whose metrics the offsets would
        distort (`numbers/folds.py`). For any other score, the result is None.
        """
        column = columns.aligned_column(score, controlled=controlled)
        if column not in self.rows or self.rows[column].isna().all():
            return None
        return np.where(np.isnan(self.column(score)), np.nan, self.rows[column].to_numpy())

    # Which rows count, as masks. `counting.py` explains the classes.

    @cached_property
    def scored(self) -> Bools:
        return self._is_in(counting.SCORED)

    @property
    def measured_rows(self) -> Bools:
        """The rows that scores are measured on: the scored ones, or none.

        There are none if the labels are biased and many answers lack one.
        """
        return (
            np.zeros_like(self.scored)
            if self.info.shortfall.is_too_biased_to_measure
            else self.scored
        )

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
        """The rows that stand for all of the model's answers: neither lacking nor unsampled."""
        return self.scored | self.failed | self.undecided

    @cached_property
    def truncated(self) -> Bools:
        return self.status == columns.TRUNCATED

    @cached_property
    def task_judged_failures(self) -> Bools:
        """The model's failures on which a built-in task has given its own verdict."""
        return self.failed & self.rows[columns.TASK_JUDGED].to_numpy()

    @cached_property
    def keepable_rows(self) -> Bools:
        """The rows that a gate could keep in service, where they look like finished answers."""
        return self.rows[columns.LIVE_STATUS].isin(columns.FINISHED_STATUSES).to_numpy()

    def scored_rows_with(self, *scores: str) -> Bools:
        """Return which rows are scored and have all of these scores."""
        covered = self.scored.copy()
        for name in scores:
            covered &= ~np.isnan(self.column(name))
        return covered

    # Summaries.

    @property
    def n_scored(self) -> int:
        return int(self.scored.sum())

    @property
    def n_missing(self) -> int:
        return self.info.shortfall.counts[MISSING]

    @property
    def n_asked(self) -> int:
        """The number of items that were asked, with or without a row here."""
        return len(self.rows) + self.n_missing + self.info.pending + len(self.info.damaged)

    @property
    def lacks_many_answers(self) -> bool:
        """Whether so many answers are lacking that the rest allow no verdict."""
        return self.info.shortfall.is_large

    @cached_property
    def is_fully_graded(self) -> bool:
        """Whether every finished answer has a verdict."""
        return not (self.status == UNGRADED).any()

    @cached_property
    def has_metrics_on_all_answers(self) -> bool:
        """Whether `acc_all` and `auroc_all`, which count failed answers as wrong, are defined.

        An answer without a verdict is not wrong, so it makes them undefined. The exception is a few
        undecided answers, which a string rule leaves in nearly every large run. Those are left out,
        as long as they are at most `MAX_MISSING_SHARE` (1%) of the rows.
        """
        awaits_verdict = (self.status == UNGRADED) & ~self.undecided
        has_few_undecided = self.undecided.sum() <= MAX_MISSING_SHARE * len(self.rows)
        return bool(has_few_undecided and not awaits_verdict.any())

    @property
    def can_be_matched(self) -> bool:
        """Whether ids or questions tell which answers of another cell are to the same items."""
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

    def _is_in(self, answer_class: str) -> Bools:
        return self.rows[columns.COUNTS_AS].to_numpy() == answer_class

    def _array_rows(self, array: NDArray | None) -> NDArray | None:
        return None if array is None else array[self.rows[columns.ARRAY_ROW].to_numpy()]


def model_and_task(model: str, task: str) -> str:
    """Name a model's answers to a task. A table that names no task goes by its model alone."""
    return model if task == columns.UNNAMED_TASK else f"{model}, {task}"


def comparable_groups(cells: Sequence[ScoredCell]) -> list[list[ScoredCell]]:
    """Group cells by model, with a model's generated and multiple-choice tasks apart.

    The two kinds of task have no score in common, so they are never averaged or fitted together.
    """
    return list(group_by(cells, lambda cell: (cell.model, cell.info.ranks_options)).values())


def describe_lacking_answers(cells: Sequence[ScoredCell]) -> str:
    """Return a clause that says which answers these cells lack."""
    return counting.describe_shortfall([cell.info.shortfall for cell in cells])


def describe_how_to_complete(cells: Sequence[ScoredCell]) -> str:
    """Return the sentences that say how to supply the answers that these cells lack."""
    return counting.describe_remedy([cell.info.shortfall for cell in cells])
