"""The input and the output of every grading rule: `Gold` and `Verdict`."""

import ast
from dataclasses import dataclass, field

from lm_eval_uspace.data.item import Item, Kind

UNGRADED = "ungraded"
"""The status of an answer that is not known to be right or wrong, such as an undecided one."""


@dataclass(frozen=True)
class Gold:
    """The reference answers of one item, and everything else that a rule needs for grading."""

    kind: Kind
    answers: list[str]
    """The reference answers, any of which is right. For multiple choice, the option's letter."""
    n_options: int | None
    """The number of options. Only multiple choice uses it, so other kinds may have 0 or None."""
    question: str = ""
    """The question's text. It may include a passage."""
    context: str = ""
    """The passage that the question is about, if it is given apart from the question."""
    background: str = ""
    """A text for the judge, made of the earlier chat messages, the passage and placed columns."""
    accepts_match_without_judge: bool = True
    """Whether the `judge` rule may skip the judge, and accept an answer that contains a gold.

    This is False for a built-in task. Its answers can be long derivations, in which the gold's
    number or letter may appear by chance.
    """

    @classmethod
    def from_item(cls, item: Item) -> "Gold":
        """Return the gold of an item of one of our tasks."""
        return cls(
            kind=item.kind,
            answers=item.golds,
            n_options=len(item.options),
            question=item.question,
            context=item.context,
            background=item.background,
        )

    @classmethod
    def from_builtin_task(cls, item: Item) -> "Gold":
        """Return the gold of an item of a built-in task, whose `item.gold` is lm-eval's target."""
        answers = [gold.strip() for gold in _golds_in_target(item.gold) if gold.strip()]
        # The kind is always "short", because the judge grades only answers of that kind.
        return cls(
            kind="short",
            answers=answers,
            n_options=None,
            question=item.question,
            accepts_match_without_judge=False,
        )


def _golds_in_target(target: str) -> list[str]:
    """Return the reference answers in a built-in task's target.

    A target has one of three forms:

    - a list in Python syntax, such as "['Paris', 'City of Light']";
    - a worked solution that ends in "#### 42", as in GSM8K;
    - just the answer.
    """
    if target.startswith(("['", '["')):
        try:
            return [str(gold) for gold in ast.literal_eval(target)]
        except (ValueError, SyntaxError):
            pass  # The target only looks like a list.
    _, _, answer = target.rpartition("#### ")  # Without "#### ", this gives the whole target.
    return [answer]


@dataclass(frozen=True)
class Verdict:
    """The result of grading one answer, by a rule, a judge, a task's metric or a person."""

    prediction: str | None
    """The letter, the expression in LaTeX or the short answer. None if nothing was extracted."""
    correct: bool | None
    """Whether the answer is right. None if it was not graded, or the rule cannot tell.

    A built-in task's metric sets this field without giving a `prediction`.
    """
    problem: str | None = None
    """Why grading did not finish, or None if it did.

    Checking maths can end in "timeout", "memory" or "error". "judge" means that the judge failed.
    """
    reason: str = field(default="", compare=False)
    """A few words that explain the verdict to a person. They play no part in `==`."""
    by: str = field(default="", repr=False)
    """The judge's model, or the file that a label came from. Empty for any other verdict."""
    status_if_ungraded: str = field(default="no_answer", repr=False)
    """The answer's status when `prediction` and `correct` are both None."""

    @classmethod
    def none(cls, status: str, reason: str = "") -> "Verdict":
        """Return the verdict of an answer that was not graded, and so has the given status."""
        return cls(prediction=None, correct=None, reason=reason, status_if_ungraded=status)

    @classmethod
    def from_task_metric(cls, correct: bool | None, metric: str = "") -> "Verdict":
        """Return the verdict of a built-in task's metric.

        `correct` is None if the task has not graded the answer yet. `metric` is the metric's name,
        such as "exact_match", and becomes the verdict's `reason`.
        """
        return cls(prediction=None, correct=correct, reason=metric, status_if_ungraded=UNGRADED)

    @property
    def status(self) -> str:
        """`scored` if the answer is right or wrong, and otherwise the reason why it is neither."""
        if self.correct is not None:
            return "scored"
        if self.prediction is None:
            return self.status_if_ungraded
        return UNGRADED  # There is a prediction, but we do not know whether it is right.

    @property
    def is_undecided(self) -> bool:
        """Whether grading finished with a prediction that may be either right or wrong."""
        return self.correct is None and self.prediction is not None and not self.problem
