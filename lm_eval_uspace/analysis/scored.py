"""One model, task and seed as the report sees it, whatever it was read from."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain, compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Observations
from lm_eval_uspace.analysis.stats.bins import usable_share
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tables.csv_text import fit_spreadsheet_cell
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.model.leaks import LeakCounter
from lm_eval_uspace.scores.registry import SCORES, free_scores
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import COMPLETIONS
from lm_eval_uspace.store.stored_scores import StoredScore
from lm_eval_uspace.store.trace import CATEGORIES, MAX_MISSING_SHARE, MISSING, STATUSES, Trace
from lm_eval_uspace.utils.formatting import remove_tag

ALL_STATUSES = (*STATUSES, UNGRADED, MISSING)
FINISHED = ("scored", UNGRADED)
"""The statuses of an answer that has a prediction, whether or not it has a verdict."""
PREDICTION = "prediction"
SHARES = tuple(f"share_{kind}" for kind in CATEGORIES)
ALONG, TENTHS = "along", 10
JUDGED = "judged"
NOT_SCORES = (
    "model",
    "task",
    "seed",
    "id",
    "status",
    "correct",
    "error",
    "question",
    PREDICTION,
    *SHARES,
)
"""Columns with a meaning of their own."""
FORCED = "forced"
TASK_CORRECT = "task_correct"
"""So have these two, where they hold only 1 and 0."""
DISAGREEMENT = "disagreement"
COMBINED, PROBE = "combined", "probe"
FITTED = (COMBINED, PROBE, f"{COMBINED}_transfer", f"{PROBE}_transfer")
"""The scores that a report fits on the labels."""


@dataclass(frozen=True)
class Answer:
    """One stored answer's text, as a spreadsheet can hold it, and each rule's verdict on it."""

    cell: Cell
    """Where its trace lies."""
    item: Item
    text: str
    verdicts: dict[str, Verdict]
    thinks: bool

    @property
    def texts(self) -> tuple[str, str, str]:
        """The question, the golds and the answer, for three cells of a row."""
        question, golds = self.item.with_options, " | ".join(self.item.golds)
        return fit_spreadsheet_cell(question), fit_spreadsheet_cell(golds), self.text

    def trace(self) -> Trace:
        return self.cell.read(self.item.id)


@dataclass(frozen=True, eq=False)
class RunFacts:
    """What only a run folder can tell about a cell."""

    parts: Sequence[Cell]
    """The stored cell, or several whose answers are merged."""
    rule: str
    """Whose verdicts the figures rest on: `labels` if any label counts, and else `base_rule`."""
    base_rule: str
    """What judges an answer that has no label."""
    added: dict[StoredScore, Counter[str]]
    """Each method of `uspace score`, with its counts summed over the items."""
    leaks: LeakCounter
    retokenised: int
    unlisted: list[int]
    """For each answer that has any, how many of its tokens the server counted but did not list."""
    problems: Counter[str]
    """Why replies that are kept count as missing."""
    absent: dict[str, str]
    """The scores that its source could not give for some or all answers, and why."""

    @property
    def cell(self) -> Cell:
        """Any one of the parts, for what they have in common."""
        return self.parts[0]

    @property
    def run(self) -> Run:
        return self.cell.run

    @cached_property
    def date(self) -> datetime:
        return max(part.date() for part in self.parts)

    @property
    def greedy(self) -> bool:
        settings = self.run.settings
        is_known = settings.imported_from != COMPLETIONS
        return is_known and settings.generation is not None and settings.generation.is_greedy


@dataclass(frozen=True, eq=False)
class ScoredCell:
    """The answers of one model, task and seed, as columns in the order of `ids`."""

    model: str
    task: str
    seed: str
    ids: list[str]
    status: NDArray[np.str_]
    wrong: Bools
    """True for an unscored item too, unless a stock task has judged it."""
    scores: dict[str, Floats]
    """`length` is always among them. NaN where an item lacks the score."""
    source: Path
    has_ids: bool = True
    facts: RunFacts | None = None
    unit: str = ""
    """Of `length`, where it is known."""
    states: NDArray[np.float32] | None = None
    """[n, d] The read-out states, where a run has stored them."""
    fitted: frozenset[str] = frozenset()
    """Which scores a report has fitted. Someone's own may have such a name too."""
    questions: Sequence[str] | None = None
    """A text that is equal for the rows that ask the same question. Without it, the ids tell."""
    answers: Sequence[Answer] = ()
    """Only from a run folder, and not for multiple choice by log-likelihood."""
    missing: Sequence[str] = ()
    """The ids of failed requests. Like the three kinds of item below, they have no row."""
    pending: int = 0
    """Items that do not count yet: in the shuffled order, all from the first unfinished one."""
    damaged: Sequence[Path] = ()
    of_other_shards: int = 0
    columns: dict[str, NDArray] = field(default_factory=dict)
    """What else is known of each answer: `FORCED`, `JUDGED`, its `PREDICTION` or an empty text, its
    `SHARES` at the read-out, and under `ALONG` the [10, 4] shares by tenth of its thinking."""
    has_statuses: bool = True
    """False where a table does not say which answers were finished."""
    is_named: bool = True
    """False where a table names no model, so that its file's name stands in."""

    @property
    def name(self) -> str:
        return f"{self.model}, {self.task}" + (f", seed {self.seed}" if self.seed else "")

    @property
    def length(self) -> Floats:
        return self.scores["length"]

    @cached_property
    def scored(self) -> Bools:
        return self.status == "scored"

    @property
    def n_scored(self) -> int:
        return int(self.scored.sum())

    @property
    def n_asked(self) -> int:
        return len(self.ids) + len(self.missing) + self.pending + len(self.damaged)

    @property
    def lacks_many(self) -> bool:
        """Whether so many answers are missing that the rest allow no verdict."""
        return self.n_lacking > MAX_MISSING_SHARE * (len(self.ids) + len(self.missing))

    @property
    def n_lacking(self) -> int:
        """The answers that are missing or await the judge."""
        return len(self.missing) + self.unjudged

    @cached_property
    def unjudged(self) -> int:
        """The answers that await the judge. Those came late or were continued, and so are long."""
        if not (self.facts and JUDGE in (self.facts.rule, self.facts.base_rule)):
            return 0
        return sum(bool(one.item.golds) for one in compress(self.answers, self.status == UNGRADED))

    @cached_property
    def truncated(self) -> Bools:
        return self.status == "truncated"

    @property
    def forced(self) -> Bools:
        """The answers whose thinking was ended by `think_budget`."""
        return self.columns.get(FORCED, np.zeros(len(self.ids), bool))

    @property
    def judged(self) -> Bools:
        """The unscored answers that have a stock task's verdict in `wrong`."""
        return ~self.scored & self.columns.get(JUDGED, False)

    @cached_property
    def usable_share(self) -> float:
        """Of the scored answers, those in the bins that length-controlled AUROC uses."""
        return usable_share(self.wrong[self.scored], self.length[self.scored])

    def column(self, score: str) -> Floats:
        """All NaN for a score that it lacks."""
        return self.scores[score] if score in self.scores else np.full(len(self.ids), np.nan)

    def measure(self, scores: Sequence[str], metrics: Sequence[str], rows: Bools) -> Floats:
        """[scores, metrics] on these rows, without intervals."""
        values = np.array([self.column(name)[rows] for name in scores])
        return measure(Observations(self.wrong[rows], self.length[rows], values), metrics)

    def is_added(self, name: str) -> bool:
        """Whether this score took further work: a baseline, or a run's score of the user's own."""
        if name == DISAGREEMENT and PREDICTION in self.columns:
            return True
        is_baseline = name in SCORES and SCORES[name].method is not None
        return name not in free_scores() if self.facts else is_baseline and bool(self.fitted)

    def covers(self, *scores: str) -> Bools:
        """The scored items that have all of these scores."""
        covered = self.scored.copy()
        for name in scores:
            covered &= ~np.isnan(self.column(name))
        return covered

    def only(self, keep: Bools) -> "ScoredCell":
        return replace(
            self,
            ids=list(compress(self.ids, keep)),
            status=self.status[keep],
            wrong=self.wrong[keep],
            scores={name: values[keep] for name, values in self.scores.items()},
            columns={name: values[keep] for name, values in self.columns.items()},
            questions=self.questions and list(compress(self.questions, keep)),
            answers=list(compress(self.answers, keep)),
            states=None,
        )


def question_names(cells: Iterable[ScoredCell]) -> dict[ScoredCell, list[tuple[str, str]]]:
    """Each row's question, named by the task and id of the first item that asks it."""
    names = {cell: [(remove_tag(cell.task), id_) for id_ in cell.ids] for cell in cells}
    rows = (zip(own, c.questions, strict=True) for c, own in names.items() if c.questions)
    first = {question: name for name, question in sorted(chain(*rows), reverse=True)}
    return {c: [first[q] for q in c.questions] if c.questions else own for c, own in names.items()}


def repeat_sentences(cells: Sequence[ScoredCell]) -> list[str]:
    """One sentence if some items ask the same question, and else none."""
    items = len({(cell.task, id_) for cell in cells for id_ in cell.ids})
    questions = len({*chain(*question_names(cells).values())})
    sentence = (
        f"{items - questions:,} of {items:,} items repeat another's question. Folds, splits and "
        f"resamples go by the {questions:,} distinct questions."
    )
    return [sentence] if questions < items else []


def why_unfair(cells: Sequence[ScoredCell]) -> str:
    """For cells of which one `lacks_many`."""
    missing, unjudged = sum(len(c.missing) for c in cells), sum(c.unjudged for c in cells)
    total = missing + sum(len(cell.ids) for cell in cells)
    ways = ["are missing"] * bool(missing) + ["lack the judge's verdict"] * bool(unjudged)
    return (
        f"{missing + unjudged:,} of {total:,} answers {' or '.join(ways)}, and those tend to be "
        "long and wrong"
    )


def how_to_complete(cells: Sequence[ScoredCell]) -> str:
    if any(cell.missing for cell in cells):
        return "Run the same command again, or send those requests again and import the replies."
    return "Run `uspace grade FOLDER --rule judge` again, or label them."


def score_names(cells: Iterable[ScoredCell]) -> list[str]:
    """The single-pass scores in their usual order, the others as they were met, and the fitted."""
    met = dict.fromkeys(name for cell in cells for name in cell.scores)
    free = free_scores()
    others = [name for name in met if name not in (*free, *FITTED)]
    return [name for name in (*free, *others, *FITTED) if name in met]


def fitted_names(cells: Sequence[ScoredCell]) -> list[str]:
    return [name for name in FITTED if any(name in cell.fitted for cell in cells)]


def unfitted_names(cells: Sequence[ScoredCell]) -> list[str]:
    fitted = fitted_names(cells)
    return [name for name in score_names(cells) if name not in fitted]


def score_name(name: str) -> str:
    """A name under which an outside score can have a column in items.csv."""
    return (
        f"{name}_score" if name.lower() in (*NOT_SCORES, FORCED, TASK_CORRECT, "length") else name
    )


def seed_order(cell: ScoredCell) -> tuple[int, str]:
    """Seed 2 comes before seed 10."""
    return len(cell.seed), cell.seed
