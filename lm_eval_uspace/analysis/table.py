"""The `AnswerTable`: every answer that was read, in one DataFrame with a row for each.

The results that lm-eval prints, the report, `analyze` and a gate all start from this table. Four
decisions are made while it is built (`read/build.py`), and no later code makes them again:

- the class of each answer, such as scored, failed or undecided (`counting.py`);
- which rows are answers to the same question (`questions.py`);
- which rows belong to the same model and task (`read/names.py`);
- which rule graded each task (`read/rules.py`).
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.cell_info import CellInfo, CellKey
from lm_eval_uspace.analysis.label_bias import LabelOrigins
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.model.leaks import LeakCounter
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.stored_scores import StoredScore
from lm_eval_uspace.store.trace import MISSING


class AddedMethod(NamedTuple):
    """A baseline or a user's formula that `uspace score` has added to a cell."""

    stored: StoredScore
    scores: list[str]
    """The names of its scores in the table."""
    counts: Counter[str]
    """How often the method met each problem in the cell, such as `too_few_samples`."""


@dataclass(frozen=True, eq=False)
class RunFacts:
    """The facts about a cell that a run folder provides and other inputs do not."""

    parts: Sequence[Cell]
    """The stored cell, or several whose answers were merged, such as the shards of one run."""
    date: datetime
    """When the run last added to any of the parts."""
    added: Sequence[AddedMethod]
    """The methods that `uspace score` has added."""
    leaks: LeakCounter
    """Counts of the answers whose graded text wrongly contains thinking or special tokens."""
    retokenised: int
    """How many answers came as text, and had to be tokenised again."""
    unlisted: list[int]
    """How many tokens the server gave no log-probability for, in each answer that has any."""
    problems: Counter[str]
    """The number of unusable stored traces for each reason, such as a broken-off request."""
    absent: dict[str, str]
    """The scores that the source could not give for some or all answers, each with the reason."""
    label_origins: LabelOrigins | None = None
    """Which answers inherited their label from an identical answer of another run or seed.

    This helps to test whether the labelled answers are a random sample. It is None unless the cell
    is partly labelled.
    """

    @property
    def cell(self) -> Cell:
        """The first stored part. Use it to read what all parts share, such as the task."""
        return self.parts[0]

    @property
    def run(self) -> RunFolder:
        return self.cell.run


class RunFolderCell(NamedTuple):
    """A cell that was read from a run folder, with the facts about its run."""

    cell: ScoredCell
    run_facts: RunFacts


@dataclass(frozen=True, eq=False)
class AnswerTable:
    """All answers, sorted by model, task, seed and id.

    An item whose request gave no answer, as after a server error, has a row with the status
    `MISSING`. Such rows come last in their cell, whatever their ids.
    """

    rows: pd.DataFrame
    """One row per answer, numbered from 0. `columns.py` describes the columns."""
    infos: Sequence[CellInfo]
    """One entry per cell, in the order of the rows. A cell without any rows has an entry too."""
    runs: Mapping[CellKey, RunFacts] = field(default_factory=dict)
    """The facts about each cell that was read from a run folder."""

    @cached_property
    def cells(self) -> list[ScoredCell]:
        """The table, sliced into its cells."""
        cell_indices = self.rows[columns.CELL].to_numpy()  # Each row's index into `infos`.
        # The indices are sorted, so cell i has the rows edges[i]:edges[i + 1].
        edges = np.searchsorted(cell_indices, np.arange(len(self.infos) + 1))
        cells = []
        for info, start, stop in zip(self.infos, edges[:-1], edges[1:], strict=True):
            # A `ScoredCell` leaves out the rows with the status `MISSING`, which come last.
            # `shortfall` counts the cell's lacking answers by reason, and `MISSING` is one reason.
            n_missing = info.shortfall.counts[MISSING]
            first_missing = stop - n_missing
            cells.append(ScoredCell(info, self.rows.iloc[start:first_missing]))
        return cells

    def run_folder_cells(self, cells: Iterable[ScoredCell] | None = None) -> list[RunFolderCell]:
        """Return those of `cells` (by default, all cells) that were read from a run folder."""
        cells = self.cells if cells is None else cells
        keyed = [(cell, cell.info.key) for cell in cells]
        return [RunFolderCell(cell, self.runs[key]) for cell, key in keyed if key in self.runs]

    def with_scores(
        self, new_scores: Mapping[ScoredCell, Mapping[str, Floats]], *, fitted: bool = False
    ) -> "AnswerTable":
        """Return the table with further scores.

        Args:
            new_scores: For some of this table's cells, the values of each new score.
            fitted: Whether the scores were fitted on verdicts. If False, they are recorded as
                `costly_scores`, which are the scores that need further passes or samples. This
                suits the only unfitted score that is added here: the disagreement between samples.
        """
        new_columns = {}
        infos = []
        for cell in self.cells:
            scores = new_scores.get(cell, {})
            new_columns[cell] = {columns.score_column(name): scores[name] for name in scores}
            unique_names = tuple(dict.fromkeys([*cell.info.scores, *scores]))
            info = replace(cell.info, scores=unique_names)
            if fitted:
                infos.append(replace(info, fitted=info.fitted.union(scores)))
            else:
                infos.append(replace(info, costly_scores=info.costly_scores.union(scores)))
        return replace(self.with_columns(new_columns), infos=infos)

    def with_columns(self, values: Mapping[ScoredCell, Mapping[str, Floats]]) -> "AnswerTable":
        """Return a copy of the table in which some cells have new values in some columns.

        `values` maps each such cell to its new values by column name. A column that the table does
        not have yet is added, with NaN in all other rows.
        """
        changed: dict[str, Floats] = {}
        for cell, cell_columns in values.items():
            for column, cell_values in cell_columns.items():
                if column not in changed:
                    changed[column] = self._copy_of(column)
                row_numbers = cell.rows.index  # The index holds positions in the whole table.
                changed[column][row_numbers] = cell_values
        return replace(self, rows=self.rows.assign(**changed))

    def without_fitted(self, names: Iterable[str]) -> "AnswerTable":
        """Return the table without the named scores in each cell for which they were fitted.

        A user's own score can have the same name as a fitted one, and is kept.
        """
        names = set(names)
        blanks = {}
        infos = []
        for cell in self.cells:
            dropped = cell.info.fitted & names
            # Other cells may use the same column, so this cell's values are only set to NaN.
            blank = np.full(len(cell.rows), np.nan)
            blanks[cell] = {columns.score_column(name): blank for name in dropped}
            scores = tuple(name for name in cell.info.scores if name not in dropped)
            infos.append(replace(cell.info, scores=scores, fitted=cell.info.fitted - dropped))
        return replace(self.with_columns(blanks), infos=infos)

    def _copy_of(self, column: str) -> Floats:
        """Return a writable copy of a column, or an array of NaN if the column is new."""
        if column in self.rows:
            return self.rows[column].to_numpy(copy=True)
        return np.full(len(self.rows), np.nan)
