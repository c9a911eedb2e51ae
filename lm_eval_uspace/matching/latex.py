"""Finding the expression in a maths answer or gold, for the careful rule. Text in, text out."""

import re
from itertools import pairwise

from lm_eval_uspace.matching import domains

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
SPAN = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(.+?)(?<!\\)\$", re.DOTALL)
_NUMBER = re.compile(r"(?<![\w.^{])-?\d+(?:[.,/]\d+)*(?![\w^])")
_VERB = re.compile(r"\b(?:is|are|equals?(?: to)?|be)\b:?\s*")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}(?![A-Za-z(])")
_LISTED = re.compile(r"(?:,|,?(?:and|or))(?:\\?[A-Za-z]+(?:_\w+)?=)?")
_BEFORE_DOMAIN = re.compile(r",?\s+(?:where|with|for(?: some| any| all)?) ")
_DRESSING = re.compile(r"\\(?:text|q?quad|[()\[\],; ])|[\s${}]")
# b_4, f(n), \alpha: what a sentence is about, not its value.
_NAME = re.compile(r"\s*(?:[A-Za-z]+|\\(?!pi|infty)[a-z]+)(?:_\{?\w+\}?)?(?:\([\w, ]+\))?\s*")

Piece = tuple[int, int, str]
"""Start, end and content."""


def last_box(text: str) -> str | None:
    """What the last box holds, with the boxes listed just before it: "[1] or [2]" is "1, 2"."""
    boxes = [box for box in _boxes(text) if box[2].strip()]
    if not boxes:
        return None
    first = len(boxes) - 1
    while first and _are_listed(text, boxes[first - 1], boxes[first]):
        first -= 1
    return ", ".join(dict.fromkeys(content.strip() for _, _, content in boxes[first:]))


def gold_expression(gold: str) -> str | None:
    """The expression that a gold stands for. None for a sentence with no one clear value."""
    if boxed := last_box(gold):
        return boxed
    spans = [(m.start(), m.end(), m[m.lastindex or 0]) for m in SPAN.finditer(gold)]
    parts = [gold] if "\\text" in gold else _VERB.split(gold)
    if not spans and (len(parts) == 1 or (len(parts) == 2 and not _WORD.search(parts[1]))):
        return parts[-1] + "}" * (parts[-1].count("{") - parts[-1].count("}"))
    prose = SPAN.sub(lambda span: " " * len(span[0]), gold)
    numbers = [(m.start(), m.end(), m[0]) for m in _NUMBER.finditer(prose)]
    values = sorted([span for span in spans if not _NAME.fullmatch(span[2])] + numbers) or spans
    if values and all(_are_listed(gold, a, b) for a, b in pairwise(values)):
        return ", ".join(content for _, _, content in values)
    if len(values) == 2 and (both := with_domain(gold, *values)):
        return both
    after_verbs = {verb.end() for verb in _VERB.finditer(gold)}
    stated = [content for start, _, content in values if start in after_verbs]
    return stated[0] if len(stated) == 1 else None


def with_domain(text: str, a: Piece, b: Piece) -> str | None:
    """The two as one expression, if the second only says what a parameter of the first may be."""
    both = f"{a[2].strip()}, {b[2].strip()}"
    is_joined = _BEFORE_DOMAIN.fullmatch(text[a[1] : b[0]])
    return both if is_joined and domains.split(both).text != both else None


def _boxes(text: str) -> list[Piece]:
    """The outermost boxes that are closed, in one pass over the braces."""
    boxes: list[Piece] = []
    opened: list[re.Match[str]] = []
    for brace in re.finditer(rf"{_BOX.pattern}|\\.|[{{}}]", text):
        if brace[0] == "}" and opened:
            start = opened.pop()
            if start[0] != "{":
                while boxes and boxes[-1][0] > start.start():
                    boxes.pop()
                boxes.append((start.start(), brace.end(), text[start.end() : brace.start()]))
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)
    return boxes


def _are_listed(text: str, a: Piece, b: Piece) -> bool:
    return bool(_LISTED.fullmatch(_DRESSING.sub("", text[a[1] : b[0]])))
