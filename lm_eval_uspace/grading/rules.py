"""Is an answer right? The `paper` rule gives comparable numbers; `careful` misreads less."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading import letters, phrases
from lm_eval_uspace.grading.math_process import in_worker

Kind = Literal["short", "choice", "math"]
GRADED_AS: dict[str, Kind] = {
    "mmlu_pro": "choice",
    "omni_math": "math",
    "supergpqa": "choice",
    "triviaqa": "short",
}


@dataclass(frozen=True)
class Gold:
    """What an answer is held against."""

    kind: Kind
    answers: list[str]
    """Any of them is right. For multiple choice, the option's letter."""
    n_options: int | None


@dataclass(frozen=True)
class Verdict:
    """What a rule made of one answer."""

    prediction: str | None
    """The letter, the expression in LaTeX or the short answer. None if nothing was extracted."""
    correct: bool | None
    """None if nothing was extracted."""
    problem: str | None = None
    """`timeout`, `memory` or `error`, where the maths grader could not finish."""


@dataclass(frozen=True)
class Rule:
    grade: Callable[[str, Gold], Verdict]
    version: int
    """Raise it with any change to a verdict, or stored verdicts would still be used."""


def check_rule(rule: str) -> None:
    if rule not in RULES:
        raise UspaceError(f"There is no grading rule {rule!r}. Choose {' or '.join(RULES)}.")


def grade(
    benchmark: str,
    text: str,
    *,
    gold: str,
    aliases: Sequence[str] = (),
    n_options: int | None = None,
    rule: str = "paper",
) -> Verdict:
    """Grade one answer the way a benchmark is graded.

    Args:
        benchmark: `mmlu_pro`, `omni_math`, `supergpqa` or `triviaqa`.
        text: The answer, without its thinking.
        gold: The right answer. For multiple choice, its letter.
        aliases: Other answers that count as right.
        n_options: For multiple choice, as only the item's own letters count.
        rule: `paper` or `careful`.

    Returns:
        The verdict. Its `correct` is None if the rule finds no answer in `text`.
    """
    if benchmark not in GRADED_AS:
        raise UspaceError(f"There is no benchmark {benchmark!r}. Choose from {list(GRADED_AS)}.")
    if isinstance(aliases, str):
        raise UspaceError(f"aliases must be a list of texts. Write aliases=[{aliases!r}].")
    golds = [value for value in (gold, *aliases) if value is not None]
    for value in (text, *golds):
        if not isinstance(value, str):
            raise UspaceError(f"The answer and its golds must be text, but one is {value!r}.")
    return apply_rule(rule, text, Gold(GRADED_AS[benchmark], list(filter(None, golds)), n_options))


def apply_rule(rule: str, text: str, gold: Gold) -> Verdict:
    check_rule(rule)
    if not gold.answers:
        raise UspaceError("There is nothing to grade against. Give a gold or at least one alias.")
    return RULES[rule].grade(text, gold)


def same_prediction(kind: Kind, a: str, b: str) -> bool:
    """Whether two values of `Verdict.prediction` are equal. One too costly to compare is not."""
    if kind not in ("choice", "math"):
        raise UspaceError(f"Only letters and maths can be compared as predictions, not {kind!r}.")
    if a == b or kind == "choice":
        return a == b
    return bool(in_worker("same", a=a, b=b).value)


def _paper(text: str, gold: Gold) -> Verdict:
    if gold.kind == "choice":
        return _grade_choice(text, gold.answers[0], gold.n_options, letters.paper_letter)
    if gold.kind == "math":
        return _grade_math(text, gold.answers, "paper")
    return Verdict(text.strip(), phrases.paper_match(text, gold.answers))


def _careful(text: str, gold: Gold) -> Verdict:
    if gold.kind == "choice":
        return _grade_choice(text, gold.answers[0], gold.n_options, letters.careful_letter)
    if gold.kind == "math":
        return _grade_math(text, gold.answers, "careful")
    if not phrases.has_words(text):
        return Verdict(None, None)
    return Verdict(text.strip(), phrases.careful_match(text, gold.answers))


RULES = {"paper": Rule(_paper, version=1), "careful": Rule(_careful, version=1)}


def _grade_choice(
    text: str, gold: str, n_options: int | None, read: Callable[[str, str], str | None]
) -> Verdict:
    if n_options is None or n_options not in range(1, len(letters.LETTERS) + 1):
        raise UspaceError(
            f"Multiple choice needs n_options, from 1 to {len(letters.LETTERS)}, not {n_options!r}."
        )
    own = letters.LETTERS[: int(n_options)]
    if gold not in list(own):
        raise UspaceError(f"The gold {gold!r} must be one of the letters A to {own[-1]}.")
    letter = read(text, own)
    return Verdict(letter, None if letter is None else letter == gold)


def _grade_math(text: str, golds: list[str], rule: str) -> Verdict:
    reading = in_worker("read", text=text, rule=rule)
    if reading.value is None:
        return Verdict(None, None, reading.problem)
    problem = None
    for gold in golds:
        reply = in_worker("judge", text=text, gold=gold, rule=rule)
        if reply.value:
            return Verdict(reading.value, True)
        problem = problem or reply.problem
    return Verdict(reading.value, False, problem)
