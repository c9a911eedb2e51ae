"""The table of grading rules, and the functions that apply a rule to one answer.

`grade` is the public function, and checks its arguments. The rest of the package calls
`apply_rule`. `same_prediction` and `cluster_predictions` compare answers with one another, for the
scores that look at several samples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lm_eval_uspace.data.item import Kind
from lm_eval_uspace.grading.judge import judge_one
from lm_eval_uspace.grading.string_rules import careful, paper
from lm_eval_uspace.grading.verdict import Gold, Verdict
from lm_eval_uspace.matching.math_process import run_in_math_worker
from lm_eval_uspace.utils.errors import UspaceError

JUDGE = "judge"
PAPER_RULE = "paper"
DEFAULT_RULE = "careful"
GRADED_AS: dict[str, Kind] = {
    "mmlu_pro": "choice",
    "omni_math": "math",
    "supergpqa": "choice",
    "triviaqa": "short",
}
"""The kind of question that each of the paper's benchmarks has."""


@dataclass(frozen=True)
class GradingRule:
    """A rule that decides whether an answer is right, given its gold."""

    grade: Callable[[str, Gold], Verdict]
    """The function that takes an answer and its gold, and returns the verdict."""
    version: int
    """Increase this when a code change alters any verdict, so that stored ones are recomputed."""
    meaning: str = "A rule of your own."
    """The report's description of the rule. The default is for rules a user adds to `RULES`."""


RULES = {
    "paper": GradingRule(
        paper,
        version=1,
        meaning="The authors' rule. It takes the last option letter in the text, or accepts a "
        "reference answer that occurs anywhere in it, even within a word or in an echo of the "
        "question.",
    ),
    "careful": GradingRule(
        careful,
        version=8,
        meaning="Our default. It matches whole words and other spellings, rejects an answer that "
        "only echoes the question, and leaves undecided what the text does not settle.",
    ),
    JUDGE: GradingRule(
        judge_one,
        version=6,
        meaning="The careful rule, after which a model reads the short answers that are in doubt.",
    ),
}
"""The grading rules by name.

To show whether its results depend on the rule, a report grades the answers to our tasks by every
rule. The exception is `judge`, which needs a model: only verdicts that are already stored are used.
"""


def grade(
    benchmark: str,
    text: str,
    *,
    gold: str,
    aliases: Sequence[str] = (),
    n_options: int | None = None,
    rule: str = DEFAULT_RULE,
    question: str | None = None,
    context: str | None = None,
    judge: str | None = None,
) -> Verdict:
    """Grade one answer the way a benchmark is graded.

    Args:
        benchmark: `mmlu_pro`, `omni_math`, `supergpqa` or `triviaqa`.
        text: The answer, without its thinking.
        gold: The right answer. For multiple choice, its letter.
        aliases: Other answers that count as right.
        n_options: The number of options, which multiple choice requires. With 4, only A to D are
            accepted.
        rule: `careful`, `judge` or `paper`. Choose `paper` to compare with the paper's numbers.
        question: The question's text. `careful` uses it to reject an answer that only repeats the
            question, and the judge's model is shown it.
        context: The passage that the question is about, unless it is pasted into `question`.
        judge: The name of the model for the `judge` rule. None selects the default model.

    Returns:
        The verdict. Its `correct` is None in two cases. If the rule finds no prediction in `text`,
        the status is `no_answer`. If the answer is undecided, the status is `ungraded`.
    """
    if benchmark not in GRADED_AS:
        raise UspaceError(f"There is no benchmark {benchmark!r}. Choose from {list(GRADED_AS)}.")
    if isinstance(aliases, str):
        raise UspaceError(f"aliases must be a list of texts. Write aliases=[{aliases!r}].")
    golds = ["" if value is None else value for value in (gold, *aliases)]
    for value in (text, *golds, question or "", context or ""):
        if not isinstance(value, str):
            raise UspaceError(f"The answer, golds and question must be text, but one is {value!r}.")
    if judge and rule != JUDGE:
        raise UspaceError('judge= is for rule="judge". Drop it, or choose that rule.')
    expected = Gold(
        kind=GRADED_AS[benchmark],
        answers=[value for value in golds if value != ""],  # A caller may give only aliases.
        n_options=n_options,
        question=question or "",
        context=context or "",  # The string rules read the passage from this field.
        background=context or "",  # The judge reads it from this field.
    )
    return apply_rule(rule, text, expected, judge)


def apply_rule(rule: str, text: str, gold: Gold, judge: str | None = None) -> Verdict:
    """Grade an answer under the named rule.

    `judge` names the model for `rule="judge"`, and None selects the default model. Leave it None
    for the other rules, since a named model grades the answer whatever `rule` says.
    """
    if rule not in RULES:
        raise UspaceError(f"There is no grading rule {rule!r}. Choose from {', '.join(RULES)}.")
    if not gold.answers:
        raise UspaceError("There is nothing to grade against. Give a gold or at least one alias.")
    if judge:
        return judge_one(text, gold, judge)
    return RULES[rule].grade(text, gold)


def same_prediction(kind: Kind, a: str, b: str) -> bool:
    """Return whether two values of `Verdict.prediction` are the same letter or equal as maths.

    Two expressions that are too costly to compare count as different.
    """
    if kind not in ("choice", "math"):
        raise UspaceError(f"Only letters and maths can be compared as predictions, not {kind!r}.")
    if a == b:
        return True
    if kind == "choice":
        return False
    # A separate process compares the expressions, so that a costly comparison can be stopped.
    are_equal = run_in_math_worker("same", a=a, b=b).value  # None if it was stopped.
    return bool(are_equal)


def cluster_predictions(kind: Kind, predictions: Sequence[str]) -> list[int]:
    """Return a cluster number for each prediction, which equal predictions share.

    A prediction joins the first cluster whose first member it equals. Clusters are numbered from 0.
    """
    first_members: list[str] = []
    cluster_of: dict[str, int] = {}
    for prediction in predictions:
        if prediction in cluster_of:
            continue
        for cluster, first_member in enumerate(first_members):
            if same_prediction(kind, first_member, prediction):
                cluster_of[prediction] = cluster
                break
        else:  # No cluster fits, so the prediction starts a new one.
            cluster_of[prediction] = len(first_members)
            first_members.append(prediction)
    return [cluster_of[prediction] for prediction in predictions]
