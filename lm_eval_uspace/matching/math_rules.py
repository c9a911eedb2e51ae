"""Both grading rules for maths. Nothing here is bounded: call it through `in_worker`."""

import contextlib
import re
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import math_verify
import sympy

from lm_eval_uspace.matching import domains, latex, spelling
from lm_eval_uspace.matching.unboxed import final_expression

Parsed = list[Any]
"""What math-verify's `parse` returns: the expression if it could build one, then its text."""


def read(text: str, rule: str) -> str | None:
    """The prediction in LaTeX, or None if the answer has none."""
    if rule == "careful":
        return spelling.tidy(latex.last_box(text) or final_expression(text) or "") or None
    parsed = _parse(text)
    return _written(parsed) if parsed else None


def read_gold(gold: str, rule: str) -> str | None:
    """The expression that a gold is taken for, or None if only its very text could match it."""
    parsed = _gold(gold, rule)
    return _written(parsed) if _has_expression(parsed) else None


def judge(text: str, gold: str, rule: str) -> bool:
    if rule == "paper":
        return _verify(_gold(gold, rule), _parse(text))
    prediction, expected = read(text, rule) or "", spelling.tidy(latex.gold_expression(gold) or "")
    if "".join(prediction.split()) == "".join(spelling.tidy(gold).split()):
        return True
    if expected and _matches(expected, prediction):
        return True
    if not _has_expression(_gold(gold, rule)):
        raise ValueError("An unreadable gold is counted as a problem, not as a plain mistake.")
    return False


def same(a: str, b: str) -> bool:
    """`verify` is not symmetric, so either order will do."""
    # A gold may lack its percent sign, but 50% and 50 are two predictions.
    first, second = (
        re.sub(r"([\d.]+) ?\\?%", r"\\frac{\1}{100}", spelling.tidy(x)) for x in (a, b)
    )
    return _matches(first, second) or _matches(second, first)


def _matches(gold: str, prediction: str) -> bool:
    """Both are tidy."""
    expected, given = domains.split(gold), domains.split(prediction)
    if (expected.text, given.text) == (gold, prediction):
        return _same_value(gold, prediction)
    return expected.is_met_by(given) and _same_value(expected.text, given.text)


def _same_value(gold: str, prediction: str) -> bool:
    pairs = product(spelling.readings(gold, prediction), spelling.readings(prediction, gold))
    return not spelling.contradict(gold, prediction) and any(
        _equal(_expression(expected), _expression(given)) for expected, given in pairs
    )


@lru_cache(maxsize=16)
def _parse(text: str) -> Parsed:
    return math_verify.parse(text, parsing_timeout=None, raise_on_error=True)


def _expression(source: str) -> Parsed:
    """Parse all of a tidy `source` as one expression, never a number that is part of it."""
    usual = math_verify.LatexExtractionConfig().normalization_config
    config = math_verify.LatexExtractionConfig(
        boxed_match_priority=-1,
        normalization_config=replace(usual, units=spelling.may_end_in_unit(source)),
    )
    return math_verify.parse(
        f"$${source}$$",
        [config],
        extraction_mode="first_match",
        parsing_timeout=None,
        raise_on_error=True,
    )


def _gold(gold: str, rule: str) -> Parsed:
    if rule == "paper":
        return _parse(f"${gold}$") or _parse(gold)
    source = latex.gold_expression(gold)
    return _expression(spelling.tidy(source)) if source else []


def _has_expression(parsed: Parsed) -> bool:
    return bool(parsed) and not isinstance(parsed[0], str)


def _written(parsed: Parsed) -> str:
    """The matched text, unless it stands for something else than the expression that is graded."""
    if not _has_expression(parsed):
        return parsed[0]
    with contextlib.suppress(Exception):
        spellings = [one for text in parsed[1:] for one in (text, spelling.tidy(text))]
        if not any(_expression(one)[:1] == parsed[:1] for one in spellings):
            return sympy.latex(parsed[0], order="none", mul_symbol="dot")
    return str(parsed[-1])


def _verify(gold: Parsed, prediction: Parsed, **options: Any) -> bool:
    """math-verify's verdict, except that an exception which decided it is raised, to be counted.

    Texts go first. Any equal pair is enough, and they cannot run out of time.
    """
    failure = None
    for expected, given in product(reversed(gold), reversed(prediction)):
        try:
            if math_verify.verify(
                expected, given, timeout_seconds=None, raise_on_error=True, **options
            ):
                return True
        except Exception as error:
            failure = error
    if failure:
        raise failure
    return False


def _equal(gold: Parsed, prediction: Parsed) -> bool:
    if not _verify(gold, prediction, allow_set_relation_comp=True):
        return False
    if not (_has_expression(gold) and _has_expression(prediction)) or gold[0] == prediction[0]:
        return True
    # math-verify rounds to a fixed number of places, which makes all tiny values equal.
    expected, given = _values(gold[0]), _values(prediction[0])
    if len(expected) != len(given):
        return True  # Forms as unlike as an inequality and an interval: its verdict stands.
    return all(any(not _differ(a, b) for b in given) for a in expected)


def _values(expression: sympy.Basic) -> list[sympy.Expr]:
    """The scalars in a set, tuple, interval, matrix or a statement such as x = 3."""
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    if isinstance(expression, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        return [value for part in expression for value in _values(part)]
    if isinstance(expression, sympy.Rel):
        solved = expression.lhs.is_Symbol and not expression.rhs.free_symbols
        return _values(expression.rhs) if solved else []
    # A percentage is left out, since math-verify lets 9% equal 9 on purpose.
    is_scalar = isinstance(expression, sympy.Expr) and not expression.has(sympy.UnevaluatedExpr)
    return [expression] if is_scalar else []


def _differ(a: sympy.Expr, b: sympy.Expr) -> bool:
    """Whether two scalars surely differ: at all if exact, in four digits if one is a decimal."""
    a, b = a.doit(), b.doit()
    decimal = a.has(sympy.Float) or b.has(sympy.Float)
    try:
        gap = abs((a - b).evalf(15, strict=not decimal, maxn=2000))
    except sympy.PrecisionExhausted:
        return False
    if not (gap.is_Number and gap.is_finite):
        return False
    size = abs(a.evalf()) if a.is_number else 1
    return bool(gap > (5e-4 * size if decimal else 0))
