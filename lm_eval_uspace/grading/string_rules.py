"""The two rules that need no model: `paper` gives comparable numbers, `careful` misreads less."""

from collections.abc import Callable

from lm_eval_uspace.grading.verdict import Gold, Verdict
from lm_eval_uspace.matching import letters, phrases
from lm_eval_uspace.matching.math_process import in_worker
from lm_eval_uspace.utils.errors import UspaceError

ECHO = "only repeats an alias from the question"


def paper(text: str, gold: Gold) -> Verdict:
    if gold.kind == "choice":
        return _grade_choice(text, gold.answers[0], gold.n_options, letters.paper_letter)
    if gold.kind == "math":
        return _grade_math(text, gold.answers, "paper")
    return _found(text, phrases.paper_match(text, gold.answers))


def careful(text: str, gold: Gold) -> Verdict:
    if gold.kind == "choice":
        return _grade_choice(text, gold.answers[0], gold.n_options, letters.careful_letter)
    if gold.kind == "math":
        return _grade_math(text, gold.answers, "careful")
    if not phrases.has_words(text):
        return Verdict(None, None, reason="has no word")
    match = phrases.careful_match(text, gold.answers)
    if match and not (match := phrases.careful_match(text, gold.answers, gold.question)):
        return Verdict(text.strip(), False, reason=ECHO)
    return _found(text, match)


def _found(text: str, match: str | None) -> Verdict:
    reason = "contains no gold" if match is None else f'contains "{match:.80}"'
    return Verdict(text.strip(), match is not None, reason=reason)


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
    if (letter := read(text, own)) is None:
        return Verdict(None, None, reason="chooses no one option")
    return Verdict(letter, letter == gold, reason=f"chooses {letter}")


def _grade_math(text: str, golds: list[str], rule: str) -> Verdict:
    reading = in_worker("read", text=text, rule=rule)
    if reading.value is None:
        return Verdict(None, None, reading.problem, "has no final expression")
    problem = None
    for gold in golds:
        reply = in_worker("judge", text=text, gold=gold, rule=rule)
        if reply.value:
            return Verdict(reading.value, True, reason=f"{reading.value:.80} equals the gold")
        problem = problem or reply.problem
    relation = "could not be compared with" if problem else "differs from"
    return Verdict(reading.value, False, problem, f"{reading.value:.80} {relation} the gold")
