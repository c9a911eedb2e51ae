r"""Find the expression in a boxed maths answer or in a gold, for the careful rule.

`last_box` reads an answer's \boxed{...}. `gold_expression` reads a gold, which may be a bare
expression or a whole sentence. Both return LaTeX, and neither parses it. An answer without a box is
left to `unboxed.py`.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from lm_eval_uspace.matching import domains

# Maths between delimiters. Exactly one of the four groups matches, and holds the content.
_DELIMITED_MATH = re.compile(
    r"\$\$(.+?)\$\$"  # $$x$$
    r"|\\\[(.+?)\\\]"  # \[x\]
    r"|\\\((.+?)\\\)"  # \(x\)
    r"|(?<!\\)\$(.+?)(?<!\\)\$",  # $x$, but not \$5
    re.DOTALL,
)
# The opening of a box, an escaped character, or a brace. An escaped character is matched whole, so
# that the brace in \{ or \} does not count as opening or closing a group.
_BRACE_TOKEN = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
# A number in prose, such as -3, 2.5, 1,250 or 1/2. Digits that are part of a formula, as in x2, 2n,
# x^2, x_{2} or 2^n, do not match.
_NUMBER = re.compile(r"(?<![\w.^{])-?\d+(?:[.,/]\d+)*(?![\w^])")
# The verb that introduces a value: "is " in "The sum is 5".
_VERB = re.compile(r"\b(?:is|are|equals?(?: to)?|be)\b:?\s*")
# A word of three or more letters that is not a LaTeX command or a function such as sin(x).
_PROSE_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}(?![A-Za-z(])")
# The name of a quantity, such as b_4, f(n) or \alpha. In "$f(n)$ is 5", the value is 5, not f(n).
_NAME = re.compile(
    r"\s*(?:[A-Za-z]+|\\(?!pi|infty)[a-z]+)"  # b or \alpha. But \pi and \infty are values.
    r"(?:_\{?\w+\}?)?"  # An optional subscript: _4 or _{10}.
    r"(?:\([\w, ]+\))?\s*"  # Optional arguments: (n) or (x, y).
)
# Markup that can surround the entries of a list.
_TYPESETTING = re.compile(
    r"\\(?:text|q?quad|[()\[\],; ])"  # \text, \quad, \qquad, \( \) \[ \], and spaces such as \;
    r"|[\s${}]"  # White space, dollar signs and braces.
)
# The text between two list entries, after removing `_TYPESETTING`: ", and y = " is then ",andy=".
_LIST_JOINER = re.compile(
    r"(?:,|,?(?:and|or))"  # A comma, or "and" or "or" with an optional comma before it.
    r"(?:\\?[A-Za-z]+(?:_\w+)?=)?"  # Optionally the next variable: y=, x_2= or \alpha=.
)
# What introduces a condition on a parameter: ", where " or " for some ".
_CONDITION_JOINER = re.compile(r",?\s+(?:where|with|for(?: some| any| all)?) ")


class Span(NamedTuple):
    """An expression and its place in a text."""

    start: int
    end: int
    content: str
    """The expression without its delimiters or box. `text[start:end]` includes them."""


def delimited_math(text: str) -> list[Span]:
    """Return each expression that stands between maths delimiters, such as $...$."""
    return [
        # `lastindex` is the number of the group that matched. `or 0` is only for the type checker.
        Span(match.start(), match.end(), content=match[match.lastindex or 0])
        for match in _DELIMITED_MATH.finditer(text)
    ]


def last_box(text: str) -> str | None:
    r"""Return the content of the last box that is not empty, or None if there is none.

    Boxes that form a list with the last one are included: "\boxed{1} or \boxed{2}" gives "1, 2".
    A value that is repeated in the list is given only once.
    """
    boxes = [box for box in _outermost_boxes(text) if box.content.strip()]
    if not boxes:
        return None
    # Walk back from the last box to the one that starts its list.
    first = len(boxes) - 1
    while first > 0 and _are_listed(text, boxes[first - 1], boxes[first]):
        first -= 1
    distinct_contents = dict.fromkeys(box.content.strip() for box in boxes[first:])
    return ", ".join(distinct_contents)


def gold_expression(gold: str) -> str | None:
    """Return the expression that a gold stands for, or None for a sentence with no clear value."""
    boxed = last_box(gold)
    if boxed:
        return boxed
    math_spans = delimited_math(gold)
    if not math_spans:
        bare_expression = _bare_expression(gold)
        if bare_expression is not None:
            return bare_expression

    # The gold has delimited maths, or too much prose to be a bare expression.
    values = _values_in_sentence(gold, math_spans)
    if values and all(_are_listed(gold, left, right) for left, right in pairwise(values)):
        return ", ".join(value.content for value in values)  # One value, or a list of them.
    if len(values) == 2:
        joined = join_with_condition(gold, values[0], values[1])
        if joined:
            return joined
    # The sentence has no value, or several unrelated ones. If exactly one value directly follows
    # "is" or a similar verb, that value is the gold: "For 3 dice, the sum is $10$" gives "10".
    verb_ends = {verb.end() for verb in _VERB.finditer(gold)}
    stated_values = [value for value in values if value.start in verb_ends]
    return stated_values[0].content if len(stated_values) == 1 else None


def _bare_expression(gold: str) -> str | None:
    """Return the expression in a gold that has no maths delimiters.

    Both "2n" and "The sum is 2n" give "2n". The result is None if the gold has several verbs, or
    words after its verb, as in "The sum is always 5".
    """
    # Words within \text{...} belong to the expression, so such a gold is not split at a verb.
    parts = [gold] if "\\text" in gold else _VERB.split(gold)
    has_several_verbs = len(parts) > 2
    has_prose_after_verb = len(parts) == 2 and _PROSE_WORD.search(parts[1])
    if has_several_verbs or has_prose_after_verb:
        return None
    expression = parts[-1]  # The text after the verb, or the whole gold.
    # Complete a gold such as "\frac{1}{2", which could not be parsed later.
    unclosed_braces = expression.count("{") - expression.count("}")
    return expression + "}" * unclosed_braces  # A negative count adds nothing.


def _values_in_sentence(sentence: str, math_spans: list[Span]) -> list[Span]:
    """Return the delimited maths and the plain numbers of a sentence, in order.

    A name, such as $f(n)$, is left out unless the sentence has nothing else.
    """
    values = [span for span in math_spans if not _NAME.fullmatch(span.content)]
    # The maths is overwritten with spaces, so that positions in the prose stay the same.
    prose = _DELIMITED_MATH.sub(lambda match: " " * len(match[0]), sentence)
    for number in _NUMBER.finditer(prose):
        values.append(Span(number.start(), number.end(), number[0]))
    return sorted(values) if values else math_spans


def join_with_condition(text: str, formula: Span, condition: Span) -> str | None:
    """Join two expressions if the second is a condition on the first, or else return None.

    "$f(x) = cx$, where $c > 0$" gives "f(x) = cx, c > 0".
    """
    if not _CONDITION_JOINER.fullmatch(text[formula.end : condition.start]):
        return None
    joined = f"{formula.content.strip()}, {condition.content.strip()}"
    # The word "where" or "for" is not enough: the second expression must also have the form of a
    # condition. To test this, we check whether `split_conditions` finds anything to remove.
    without_conditions = domains.split_conditions(joined).text  # "f(x) = cx" in the example.
    found_condition = without_conditions != joined
    return joined if found_condition else None


def _outermost_boxes(text: str) -> list[Span]:
    """Return the boxes that are closed and are not within another box, in one pass."""
    boxes: list[Span] = []
    open_braces: list[re.Match[str]] = []
    for token in _BRACE_TOKEN.finditer(text):
        if token["box"] or token[0] == "{":
            open_braces.append(token)
        elif token[0] == "}" and open_braces:
            opening = open_braces.pop()
            if opening["box"]:
                # Drop the inner boxes: those that opened after this box, and closed before it.
                while boxes and boxes[-1].start > opening.start():
                    boxes.pop()
                content = text[opening.end() : token.start()]
                boxes.append(Span(opening.start(), token.end(), content))
    return boxes


def _are_listed(text: str, left: Span, right: Span) -> bool:
    """Return whether two expressions are neighbours in a list, as in "$1$ and $2$"."""
    between = _TYPESETTING.sub("", text[left.end : right.start])
    return bool(_LIST_JOINER.fullmatch(between))
