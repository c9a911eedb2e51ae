"""Is an answer right? The `paper` rule gives comparable numbers; `careful` misreads less."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading import letters, phrases
from lm_eval_uspace.grading.math_process import ask
from lm_eval_uspace.questions.item import Item, Kind

RULES = ("paper", "careful")
GRADED_AS: dict[str, Kind] = {
    "mmlu_pro": "choice",
    "omni_math": "math",
    "supergpqa": "choice",
    "triviaqa": "short",
}


@dataclass(frozen=True)
class Verdict:
    prediction: str | None
    """The letter, the expression in LaTeX or the short answer. None if nothing was extracted."""
    correct: bool | None
    """None if nothing was extracted."""
    problem: str | None = None
    """`timeout`, `memory` or `error`, where the maths grader could not finish."""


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
    """Grade `text`, an answer without its thinking, the way `benchmark` is graded.

    Multiple choice takes the right letter as `gold` and needs `n_options`, since only the item's
    own letters count. Elsewhere an answer that matches `gold` or any of `aliases` is right.
    """
    if benchmark not in GRADED_AS:
        raise UspaceError(f"There is no benchmark {benchmark!r}. Choose from {list(GRADED_AS)}.")
    if isinstance(aliases, str):
        raise UspaceError(f"aliases must be a list of texts. Write aliases=[{aliases!r}].")
    golds = [value for value in (gold, *aliases) if value is not None]
    for value in (text, *golds):
        if not isinstance(value, str):
            raise UspaceError(f"The answer and its golds must be text, but one is {value!r}.")
    return _grade(GRADED_AS[benchmark], text, golds, n_options, rule)


def grade_item(item: Item, text: str, *, rule: str = "paper") -> Verdict:
    return _grade(item.kind, text, [item.gold, *item.aliases], len(item.options), rule)


def same_prediction(kind: Kind, a: str, b: str) -> bool:
    """Whether two values of `Verdict.prediction` are equal. One too costly to compare is not."""
    if kind not in ("choice", "math"):
        raise UspaceError(f"Only letters and maths can be compared as predictions, not {kind!r}.")
    if a == b or kind == "choice":
        return a == b
    return bool(ask("same", a=a, b=b).value)


def _grade(kind: Kind, text: str, golds: list[str], n_options: int | None, rule: str) -> Verdict:
    check_rule(rule)
    golds = [gold for gold in golds if gold]
    if not golds:
        raise UspaceError("There is nothing to grade against. Give a gold or at least one alias.")
    if kind == "choice":
        return _grade_choice(text, golds[0], n_options, rule)
    if kind == "math":
        return _grade_math(text, golds, rule)
    return _grade_short(text, golds, rule)


def _grade_choice(text: str, gold: str, n_options: int | None, rule: str) -> Verdict:
    if n_options is None or n_options not in range(1, len(letters.LETTERS) + 1):
        raise UspaceError(
            f"Multiple choice needs n_options, from 1 to {len(letters.LETTERS)}, not {n_options!r}."
        )
    own = letters.LETTERS[: int(n_options)]
    if gold not in list(own):
        raise UspaceError(f"The gold {gold!r} must be one of the letters A to {own[-1]}.")
    read = letters.paper_letter if rule == "paper" else letters.careful_letter
    letter = read(text, own)
    return Verdict(letter, None if letter is None else letter == gold)


def _grade_short(text: str, golds: list[str], rule: str) -> Verdict:
    if rule == "paper":
        return Verdict(text.strip(), phrases.paper_match(text, golds))
    if not phrases.has_words(text):
        return Verdict(None, None)
    return Verdict(text.strip(), phrases.careful_match(text, golds))


def _grade_math(text: str, golds: list[str], rule: str) -> Verdict:
    reading = ask("read", text=text, rule=rule)
    if reading.value is None:
        return Verdict(None, None, reading.problem)
    problem = None
    for gold in golds:
        reply = ask("judge", text=text, gold=gold, rule=rule)
        if reply.value:
            return Verdict(reading.value, True)
        problem = problem or reply.problem
    return Verdict(reading.value, False, problem)
