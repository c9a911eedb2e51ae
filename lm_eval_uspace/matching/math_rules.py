"""The `paper` and `careful` grading rules for maths, built on the math-verify library.

The paper's rule hands the answer and the gold to math-verify as they are. The careful rule first
extracts each expression, normalises its notation with `spelling.tidy`, and splits off conditions
such as "k > 0". If math-verify then finds the two expressions equal, the careful rule checks that
their numerical values agree too.

The parameter `rule` is always "paper" or "careful".

These functions can run for hours on a bad input. Call them through `run_in_math_worker`, which
limits their time and memory. If a function raises an exception, the worker reports that this one
answer could not be graded.
"""

import contextlib
import re
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import math_verify
import sympy

from lm_eval_uspace.matching import domains, latex, math_readings, spelling
from lm_eval_uspace.matching.unboxed import final_expression

Parsed = list[Any]
"""A result of math-verify's `parse`, which is normally [SymPy expression, matched text].

It is [matched text] if that text could not be parsed, and [] if no maths was found.
"""

# A number with a percent sign, plain or escaped for LaTeX: 50%, 12.5 % or 50\%.
_PERCENTAGE = re.compile(r"([\d.]+) ?\\?%")
# The significant digits to which the difference of two values is computed.
_RESULT_DIGITS = 15
# The most digits that SymPy may use in intermediate steps, when the two values nearly cancel.
_MOST_WORKING_DIGITS = 2000
# A decimal may be rounded, so it need only agree in about four significant digits.
_DECIMAL_TOLERANCE = 5e-4


def read_prediction(text: str, rule: str) -> str | None:
    """Return an answer's final expression in LaTeX, or None if it has none."""
    if rule == "careful":
        expression = latex.last_box(text) or final_expression(text)
        prediction = spelling.tidy(expression) if expression else ""
        return prediction if prediction else None
    parsed = _parse_text(text)
    return _as_latex(parsed) if parsed else None


def read_gold(gold: str, rule: str) -> str | None:
    """Return the expression that a gold is read as, or None if it can only be compared as text."""
    parsed = _parse_gold(gold, rule)
    return _as_latex(parsed) if _has_expression(parsed) else None


def is_correct(text: str, gold: str, rule: str) -> bool:
    """Return whether an answer's final expression equals the gold.

    Raises:
        ValueError: Under the careful rule, if the two differ as text and the gold cannot be parsed.
    """
    if rule == "paper":
        return _verify(_parse_gold(gold, rule), _parse_text(text))

    prediction = read_prediction(text, rule) or ""
    # The texts are compared first, because that works even for a gold that cannot be parsed.
    if _without_spaces(prediction) == _without_spaces(spelling.tidy(gold)):
        return True
    # `gold_expression` returns None if the gold is a sentence with no clear value.
    expected = spelling.tidy(latex.gold_expression(gold) or "")
    if expected and _matches(expected, prediction):
        return True
    if not _has_expression(_parse_gold(gold, rule)):
        raise ValueError("The gold cannot be parsed, so the answer cannot be graded.")
    return False


def are_same(a: str, b: str) -> bool:
    """Return whether two predictions are equal under the careful rule."""
    # `_matches` treats 50% and 50 as equal, because a gold may omit its percent sign. As two
    # predictions they are different, so 50% is first rewritten as the fraction 50/100.
    first = _PERCENTAGE.sub(r"\\frac{\1}{100}", spelling.tidy(a))
    second = _PERCENTAGE.sub(r"\\frac{\1}{100}", spelling.tidy(b))
    # math-verify treats a gold and a prediction differently, so both orders are tried.
    return _matches(first, second) or _matches(second, first)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _matches(gold: str, prediction: str) -> bool:
    """Return whether two results of `spelling.tidy` agree in their value and their conditions.

    A condition restricts a parameter, as "k > 0" does in "2k, k > 0".
    """
    gold_formula = domains.split_conditions(gold)
    predicted_formula = domains.split_conditions(prediction)
    if not gold_formula.is_met_by(predicted_formula):
        return False
    return _have_same_value(gold_formula.text, predicted_formula.text)


def _have_same_value(gold: str, prediction: str) -> bool:
    """Return whether any reading of the gold equals any reading of the prediction.

    A *reading* is one interpretation of an expression. It can depend on the other expression:
    "50%" always has the reading 0.5, and also the reading 50 if the other has no percent sign.
    """
    # The parser drops some details, so it would miss that "3 a.m." differs from "3 p.m.".
    if math_readings.differ_in_dropped_parts(gold, prediction):
        return False
    gold_readings = math_readings.readings(gold, other=prediction)
    predicted_readings = math_readings.readings(prediction, other=gold)
    for gold_reading, predicted_reading in product(gold_readings, predicted_readings):
        if _are_equal(_parse_expression(gold_reading), _parse_expression(predicted_reading)):
            return True
    return False


@lru_cache(maxsize=16)  # `read_prediction` and `is_correct` parse the same answer.
def _parse_text(text: str) -> Parsed:
    """Let math-verify find an expression in a text and parse it, as the paper's rule does."""
    # math-verify's time-outs are off throughout this module, since the worker has its own limit.
    return math_verify.parse(text, parsing_timeout=None, raise_on_error=True)


def _parse_expression(expression: str) -> Parsed:
    """Parse a result of `spelling.tidy` as one whole expression, and never just a part of it."""
    # With `units=True`, math-verify drops a trailing unit. That is right for "5 m" (metres), but
    # not for "2m" (2 times the variable m).
    drops_unit = math_readings.may_end_in_unit(expression)
    defaults = math_verify.LatexExtractionConfig().normalization_config
    config = math_verify.LatexExtractionConfig(
        boxed_match_priority=-1,  # A negative priority switches off the search for a box.
        normalization_config=replace(defaults, units=drops_unit),
    )
    return math_verify.parse(
        f"$${expression}$$",
        [config],
        extraction_mode="first_match",
        parsing_timeout=None,
        raise_on_error=True,
    )


def _parse_gold(gold: str, rule: str) -> Parsed:
    if rule == "paper":
        # A gold is usually bare LaTeX, which math-verify finds only between dollar signs or other
        # delimiters. If it finds nothing there, it searches the unchanged gold.
        parsed = _parse_text(f"${gold}$")
        return parsed if parsed else _parse_text(gold)
    expression = latex.gold_expression(gold)
    return _parse_expression(spelling.tidy(expression)) if expression else []


def _has_expression(parsed: Parsed) -> bool:
    return bool(parsed) and not isinstance(parsed[0], str)


def _as_latex(parsed: Parsed) -> str:
    """Return LaTeX for a result of `parse` that is not empty.

    The LaTeX is normally the text that math-verify matched. If parsing that text again gives a
    different expression, the text does not show what was graded. SymPy then prints the expression.
    """
    if not _has_expression(parsed):
        return parsed[0]
    expression, *matched_texts = parsed  # There is normally one matched text.
    with contextlib.suppress(Exception):  # If parsing or printing fails, return the matched text.
        if not any(_is_parsed_as(text, expression) for text in matched_texts):
            # `order="none"` stops SymPy from sorting the terms.
            return sympy.latex(expression, order="none", mul_symbol="dot")
    return str(parsed[-1])


def _is_parsed_as(text: str, expression: Any) -> bool:
    """Return whether a text, as it is or tidied, is parsed as the given expression."""
    for variant in (text, spelling.tidy(text)):
        parsed = _parse_expression(variant)
        if parsed and parsed[0] == expression:
            return True
    return False


def _verify(gold: Parsed, prediction: Parsed, **options: Any) -> bool:
    """Return whether math-verify finds any form of the gold equal to any form of the prediction.

    The forms are the SymPy expression and the text. By default, math-verify returns False if a
    comparison raises an exception. This function re-raises it, unless another pair is equal, so
    that the answer is reported as a grading problem.
    """
    failure = None
    # Each list ends with its text. Reversing puts the comparison of texts first, which is quick.
    for gold_form, predicted_form in product(reversed(gold), reversed(prediction)):
        try:
            if math_verify.verify(
                gold_form, predicted_form, timeout_seconds=None, raise_on_error=True, **options
            ):
                return True
        except Exception as error:
            failure = error
    if failure:
        raise failure
    return False


def _are_equal(gold: Parsed, prediction: Parsed) -> bool:
    """Return whether math-verify finds two expressions equal, and their numbers really agree.

    math-verify rounds to a fixed number of decimal places, which makes all tiny values equal.
    """
    # The option lets an inequality such as 1 < x < 2 equal the interval (1, 2).
    if not _verify(gold, prediction, allow_set_relation_comp=True):
        return False
    if not (_has_expression(gold) and _has_expression(prediction)):
        return True  # They matched as text, so there are no numbers to check.
    if gold[0] == prediction[0]:
        return True  # The expressions are identical, so the match is not due to rounding.

    gold_values = _scalars(gold[0])
    predicted_values = _scalars(prediction[0])
    if len(gold_values) != len(predicted_values):
        # The numbers cannot be paired, as when one side is 1 < x < 2 and the other is (1, 2). So
        # math-verify's verdict stands.
        return True
    # Each gold value may match any predicted value, because a set's members have no order. Where
    # the order matters, as in a tuple, math-verify has already compared the values in order.
    for gold_value in gold_values:
        if all(_surely_differ(gold_value, value) for value in predicted_values):
            return False
    return True


def _scalars(expression: sympy.Basic) -> list[sympy.Expr]:
    """Return the values of an expression that `_are_equal` should check numerically.

    They are the scalars in a set, tuple, interval or matrix, the 3 in x = 3, or the expression
    itself if it is a scalar. An empty list means that math-verify's verdict is not checked.
    """
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    if isinstance(expression, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        scalars = []
        for part in expression:
            scalars.extend(_scalars(part))
        return scalars
    if isinstance(expression, sympy.Rel):  # An equation or an inequality.
        # Only a solved form such as x = 3 has one value. In x + y = 3, terms can change sides.
        is_solved = expression.lhs.is_Symbol and not expression.rhs.free_symbols
        return _scalars(expression.rhs) if is_solved else []
    if not isinstance(expression, sympy.Expr):
        return []
    # A percentage is not checked. math-verify treats 9% and 9 as equal on purpose, but the check
    # would compare 0.09 with 9 and reject the answer.
    is_percentage = expression.has(sympy.UnevaluatedExpr)  # The parser's mark for a percent sign.
    return [] if is_percentage else [expression]


def _surely_differ(a: sympy.Expr, b: sympy.Expr) -> bool:
    """Return whether two scalars provably differ, beyond rounding if either has a decimal."""
    # `doit` works out what the parser left unevaluated, such as a sum.
    a = a.doit()
    b = b.doit()
    has_decimal = a.has(sympy.Float) or b.has(sympy.Float)
    try:
        # With `strict`, SymPy raises an error if it cannot reach the requested precision. A
        # decimal has limited precision from the start, so `strict` is off for decimals.
        gap = abs((a - b).evalf(_RESULT_DIGITS, strict=not has_decimal, maxn=_MOST_WORKING_DIGITS))
    except sympy.PrecisionExhausted:  # The difference is indistinguishable from zero.
        return False
    if not (gap.is_Number and gap.is_finite):  # For example, it still has a variable.
        return False
    # The tolerance is relative to the size of `a`. For x + 0.5 and x + 0.6, the gap is a number
    # but `a` is not, so the tolerance is absolute.
    magnitude = abs(a.evalf()) if a.is_number else 1
    tolerance = _DECIMAL_TOLERANCE * magnitude if has_decimal else 0
    return bool(gap > tolerance)
