"""Finding the expression in a maths answer or gold, for the careful rule. Text in, text out."""

import re
from itertools import pairwise

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_SPAN = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(.+?)(?<!\\)\$", re.DOTALL)
_NUMBER = re.compile(r"(?<![\w.^{])-?\d+(?:[.,/]\d+)*(?![\w^])")
_VERB = re.compile(r"\b(?:is|are|equals?(?: to)?|be)\b:?\s*")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}(?![A-Za-z(])")
_LISTED = re.compile(r"(?:,|,?(?:and|or))")
_DRESSING = re.compile(r"\\(?:text|q?quad|[()\[\],; ])|[\s${}]")
# b_4, f(n), \alpha: what a sentence is about, not its value.
_NAME = re.compile(r"\s*(?:[A-Za-z]+|\\(?!pi|infty)[a-z]+)(?:_\{?\w+\}?)?(?:\([\w, ]+\))?\s*")

_ARGUMENT = r"\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\w)"
_SHORT_FRACTION = re.compile(rf"\\[dt]?frac{_ARGUMENT}{_ARGUMENT}")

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
    spans = [(m.start(), m.end(), m[m.lastindex or 0]) for m in _SPAN.finditer(gold)]
    parts = [gold] if "\\text" in gold else _VERB.split(gold)
    if not spans and (len(parts) == 1 or (len(parts) == 2 and not _WORD.search(parts[1]))):
        return parts[-1] + "}" * (parts[-1].count("{") - parts[-1].count("}"))
    prose = _SPAN.sub(lambda span: " " * len(span[0]), gold)
    numbers = [(m.start(), m.end(), m[0]) for m in _NUMBER.finditer(prose)]
    values = sorted([span for span in spans if not _NAME.fullmatch(span[2])] + numbers) or spans
    if values and all(_are_listed(gold, a, b) for a, b in pairwise(values)):
        return ", ".join(content for _, _, content in values)
    after_verbs = {verb.end() for verb in _VERB.finditer(gold)}
    stated = [content for start, _, content in values if start in after_verbs]
    return stated[0] if len(stated) == 1 else None


def tidy(latex: str) -> str:
    """One line in the spellings that the parser knows, with both readings of plus-or-minus."""
    latex = " ".join(latex.replace("\u00b1", r"\pm ").replace("\u2212", "-").split())
    latex = re.sub(r"\\?\$", "", latex).removesuffix(".").rstrip("\\ ").lstrip()
    latex = re.sub(r"\\(left|right) ", r"\\\1", latex)
    latex = re.sub(r"(?<![\w.^])(\d+!)\^", r"(\1)^", latex)
    latex = _SHORT_FRACTION.sub(_braced_fraction, latex)
    # 1E-05 and 2.5e3 are powers of ten, but 2e-1 may well be Euler's number.
    if power := re.fullmatch(r"(-?\d+\.\d+(?=e)|-?[\d.]+(?=E|e[+-]0))[eE]([+-]?\d+)", latex):
        return rf"{power[1]} \cdot 10^{{{int(power[2])}}}"
    sign = re.compile(r"\\(pm|mp)(?![a-z])")
    if not sign.search(latex):
        return latex
    upper = sign.sub(lambda found: "+" if found[1] == "pm" else "-", latex)
    lower = sign.sub(lambda found: "-" if found[1] == "pm" else "+", latex)
    return f"{upper}, {lower}"


def may_end_in_unit(latex: str) -> bool:
    """False for 2m or ab/2, whose last letters math-verify would drop as metres and the like."""
    spaced_number = r"^[-\d.,/]+(?:\\?\s|\\,|~)+[A-Za-z]"
    return bool(re.search(rf"\\(?:text|mathrm|mbox)|{spaced_number}|[a-z]{{4}}$|\d[ck]m\b", latex))


def _braced_fraction(found: re.Match[str]) -> str:
    return "\\frac" + "".join(part if part[0] == "{" else f"{{{part}}}" for part in found.groups())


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
