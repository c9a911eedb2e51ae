"""The two grading rules that need no model.

`paper` is the rule of the U-Space paper, so its numbers can be compared with the paper's.
`careful` is the default, and misreads fewer answers. Each rule chooses a matcher from `matching/`
by the kind of question, and turns what the matcher finds into a `Verdict`.

A verdict's `reason` is shown to the user. The format `:.80` cuts a text in it to 80 characters.
"""

import re
from collections.abc import Callable

from lm_eval_uspace.grading.short_answers import NO_GOLD_REASON, grade_short_answer
from lm_eval_uspace.grading.verdict import Gold, Verdict
from lm_eval_uspace.matching import letters, phrases
from lm_eval_uspace.matching.math_process import run_in_math_worker
from lm_eval_uspace.utils.errors import UspaceError

# The no-break, thin and wide spaces. Models often put one before a unit, or within a number.
_UNUSUAL_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")


def paper(text: str, gold: Gold) -> Verdict:
    """Grade an answer as the paper's authors do."""
    if gold.kind == "choice":
        return _grade_choice(text, gold, read_letter=letters.paper_letter)
    if gold.kind == "math":
        return _grade_math(text, gold.answers, rule="paper")
    # The kind is "short". Nothing is extracted from free text, so the whole text is the prediction.
    matched_gold = phrases.first_gold_by_paper_rule(text, gold.answers)
    if matched_gold is None:
        return Verdict(prediction=text.strip(), correct=False, reason=NO_GOLD_REASON)
    return Verdict(prediction=text.strip(), correct=True, reason=f'contains "{matched_gold:.80}"')


def careful(text: str, gold: Gold) -> Verdict:
    """Grade an answer by our rule.

    A short answer is compared with the golds by whole words, allowing for equivalent spellings. If
    that comparison is inconclusive, the answer is left undecided.
    """
    if gold.kind == "choice":
        return _grade_choice(text, gold, read_letter=letters.careful_letter)
    if gold.kind == "math":
        return _grade_math(_UNUSUAL_SPACE.sub(" ", text), gold.answers, rule="careful")
    return grade_short_answer(text, gold)


def _grade_choice(text: str, gold: Gold, read_letter: Callable[[str, str], str | None]) -> Verdict:
    """Grade a multiple-choice answer.

    `read_letter` takes the answer and the item's letters, such as "ABCD", and returns the letter
    that the answer chooses. It returns None if the answer does not choose exactly one option.
    """
    gold_letter = gold.answers[0]  # A multiple-choice item has exactly one right option.
    most_options = len(letters.LETTERS)  # `LETTERS` is the string "ABC...".
    # The `range` test would also reject None, but the type checker needs the `is None` test.
    if gold.n_options is None or gold.n_options not in range(1, most_options + 1):
        raise UspaceError(
            f"Multiple choice needs n_options, from 1 to {most_options}, not {gold.n_options!r}."
        )
    item_letters = letters.LETTERS[: int(gold.n_options)]  # A caller may pass a float, such as 4.0.
    if gold_letter not in list(item_letters):  # Without `list`, the gold "AB" would match "ABCD".
        raise UspaceError(
            f"The gold {gold_letter!r} must be one of the letters A to {item_letters[-1]}."
        )

    letter = read_letter(text, item_letters)
    if letter is None:
        return Verdict(prediction=None, correct=None, reason="chooses no one option")
    return Verdict(prediction=letter, correct=letter == gold_letter, reason=f"chooses {letter}")


def _grade_math(text: str, golds: list[str], rule: str) -> Verdict:
    """Grade a maths answer in the worker process, which limits SymPy's time and memory."""
    # The worker's operation "read" gives the answer's final expression as the result's `value`.
    # `value` is None if there is no such expression, or if the worker failed. After a failure, the
    # result's `problem` is "timeout", "memory" or "error". Otherwise `problem` is None.
    reading = run_in_math_worker("read", text=text, rule=rule)
    prediction = reading.value
    if prediction is None:
        return Verdict(
            prediction=None, correct=None, problem=reading.problem, reason="has no final expression"
        )

    first_problem = None
    for gold in golds:
        # The operation "judge" gives True if the answer equals this gold. It uses no judge model.
        comparison = run_in_math_worker("judge", text=text, gold=gold, rule=rule)
        if comparison.value:
            return Verdict(prediction, correct=True, reason=f"{prediction:.80} equals the gold")
        if first_problem is None:
            first_problem = comparison.problem

    # An answer that could not be compared counts as wrong, and `problem` records why.
    relation = "could not be compared with" if first_problem else "differs from"
    reason = f"{prediction:.80} {relation} the gold"
    return Verdict(prediction, correct=False, problem=first_problem, reason=reason)
