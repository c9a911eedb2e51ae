"""What a rule is given, and what it gives."""

import ast
from dataclasses import dataclass, field

from lm_eval_uspace.data.item import Item, Kind

UNGRADED = "ungraded"
"""The status of an answer that has no verdict: it is neither right nor wrong."""


@dataclass(frozen=True)
class Gold:
    """What an answer is held against."""

    kind: Kind
    answers: list[str]
    """Any of them is right. For multiple choice, the option's letter."""
    n_options: int | None
    question: str = ""
    match_suffices: bool = True
    """Whether the judge may accept an answer unread because it contains the gold.

    A stock task's answer can be a long derivation, in which a number or letter stands by chance.
    """

    @classmethod
    def of(cls, item: Item) -> "Gold":
        return cls(item.kind, item.golds, len(item.options), item.question)

    @classmethod
    def of_builtin_task(cls, item: Item) -> "Gold":
        """From a stock task's target, which may be a list of golds or end a worked solution."""
        try:
            listed = ast.literal_eval(item.gold) if item.gold.startswith(("['", '["')) else None
        except (ValueError, SyntaxError):
            listed = None
        golds = map(str, listed or [item.gold.rpartition("#### ")[2]])
        answers = [gold.strip() for gold in golds if gold.strip()]
        return cls("short", answers, None, item.question, match_suffices=False)


@dataclass(frozen=True)
class Verdict:
    """What a rule, a judge, a stock task's metric or a person made of one answer."""

    prediction: str | None
    """The letter, the expression in LaTeX or the short answer. None if nothing was extracted."""
    correct: bool | None
    """None if nothing was extracted, or if the judge failed."""
    problem: str | None = None
    """`timeout`, `memory` or `error` where the maths grader could not finish, or `judge`."""
    reason: str = field(default="", compare=False)
    """A few words on why, for a person to read."""
    by: str = field(default="", repr=False)
    """The judge's model, or the file that a label came from."""
    unscored: str = field(default="no_answer", repr=False)
    """The answer's status if it is neither right nor wrong."""

    @classmethod
    def none(cls, status: str, reason: str = "") -> "Verdict":
        """For an answer that was not graded."""
        return cls(None, None, reason=reason, unscored=status)

    @classmethod
    def of_task(cls, correct: bool | None, metric: str = "") -> "Verdict":
        """From a stock task's metric, which is None until the task has judged."""
        return cls(None, correct, reason=metric, unscored=UNGRADED)

    @property
    def status(self) -> str:
        return self.unscored if self.correct is None else "scored"
