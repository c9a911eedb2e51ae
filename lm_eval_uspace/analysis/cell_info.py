"""The facts that apply to a whole cell: the answers of one model to one task under one seed.

Every reader in `read/` fills in a `CellInfo` for each cell, with facts such as the model's name and
the grading rule. `ScoredCell` (`cell.py`) pairs it with the cell's rows of the answer table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.counting import Shortfall
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.scores.user_formula import FormulaRecord
from lm_eval_uspace.store.verdicts import LABELS

QuestionForm = Literal["identity", "text", "prompt"]
"""The form of a cell's *question keys*: strings that are equal for rows with the same question.

- `identity`: a hash of the question's content, without the run's wording (`Item.identity`).
- `text`: the question's text, as a score table gives it.
- `prompt`: a hash of the whole prompt, or of unknown content.

If two cells of a task both have the form `identity`, or both have `text`, rows with equal keys get
the same matched id. A `prompt` key can depend on the wording, so it only finds repeated questions
within one cell. Cells with that form are matched by their ids.
"""


class CellKey(NamedTuple):
    """The names that identify a cell within an answer table."""

    model: str
    task: str
    seed: str


@dataclass(frozen=True, eq=False)
class CellInfo:
    """The facts that apply to a whole cell. A fact that the input omits keeps its default."""

    model: str
    task: str
    seed: str
    """The seed as text. It can be empty for a score table."""
    source: Path
    """The run folder or file that the answers were read from (not the run's back end)."""
    scores: tuple[str, ...] = ("length",)
    """The names of the scores that the cell has. `length` is always among them."""
    fitted: frozenset[str] = frozenset()
    """The names of the scores that we fitted on the verdicts, such as `combined`.

    The name alone does not tell, since a user's score table can also have a column `combined`.
    """
    costly_scores: frozenset[str] = frozenset()
    """The names of the scores that need further passes or samples, such as the baselines."""
    formulas: Mapping[str, FormulaRecord] = field(default_factory=dict)
    """The formula of each user-defined score in a run folder, by the score's name."""
    unit: str = ""
    """The unit of `length`, such as "tokens". Empty where it is not known."""
    rule: str = ""
    """The name of the grading rule. Empty for a score table."""
    uses_labels: bool = False
    """Whether the cell has labels, and the results use them in place of the verdicts of `rule`."""
    question_form: QuestionForm = "prompt"
    """The form of the question keys. With the default, cells are matched by their ids alone."""
    has_ids: bool = True
    """False for a score table without ids, whose rows are numbered instead."""
    has_statuses: bool = True
    """False for a score table that does not say which answers failed."""
    is_named: bool = True
    """False for a score table that names no model. `model` is then taken from the file's name."""
    is_graded_by_gold: bool = False
    """True only for a score table whose verdicts we computed from its golds and predictions."""
    is_log: bool = False
    """Whether `source` is a log that lm-eval wrote. It has verdicts but no uncertainty scores."""
    is_greedy: bool = False
    """Whether decoding was greedy, so that other seeds would give the same answers."""
    ranks_options: bool = False
    """Whether the model ranked multiple-choice options by log-likelihood, and generated nothing."""
    item_set: ItemSet | None = None
    """The origin, number and hashes of the task's items. None unless `source` is a run folder."""
    date: datetime | None = None
    """When the run last added to the cell, or None if that is not known."""
    shortfall: Shortfall = field(default_factory=Shortfall)
    """How many answers are lacking and why, and whether the labelled ones are a biased sample."""
    pending: int = 0
    """The number of items that have no row because the run has not ended.

    The rows stop at the first item in the shuffled order that has no answer yet. Later answers are
    left out too, since short answers arrive first and would bias the sample.
    """
    damaged: Sequence[Path] = ()
    """The trace files that cannot be read. Their items have no row."""
    n_in_other_shards: int = 0
    """The number of the run's items that belong to shards which were not read."""
    states: NDArray[np.float32] | None = None
    """Each answer's read-out, with the shape [answers, hidden size]. None if the run stored none.

    This array and the next cover all answers that were read. `ScoredCell` has properties of the
    same names, which select the entries for its current rows.
    """
    shares_by_tenth: Floats | None = None
    """How each answer's doubt divides among the four categories, in each tenth of its thinking.

    The shape is [answers, 10, 4]. None if the run has no basis.
    """

    @property
    def rule_in_use(self) -> str:
        """What the results are graded by: "labels" if `uses_labels`, and otherwise `rule`."""
        return LABELS if self.uses_labels else self.rule

    @property
    def key(self) -> CellKey:
        return CellKey(self.model, self.task, self.seed)

    @property
    def name(self) -> str:
        """The cell's name in a message."""
        name = model_and_task(self.model, self.task)
        return f"{name}, seed {self.seed}" if self.seed else name


def model_and_task(model: str, task: str) -> str:
    """Return "model, task", or only the model's name for a score table that names no task."""
    return model if task == columns.UNNAMED_TASK else f"{model}, {task}"
