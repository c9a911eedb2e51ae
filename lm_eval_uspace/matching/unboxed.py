"""The expression that an answer without a box ends on, taken whole or not at all."""

import re

from lm_eval_uspace.matching.latex import SPAN, with_domain

_CUE = re.compile(
    r"\banswers?(?: \w+){0,4}? ?(?:\b(?:is|are|be)\b(?! not\b)|[:=\n])", re.IGNORECASE
)
_GIVING_UP = re.compile(
    r"\b(?:I|we)(?: \w+)? ?(?:(?:could|can|do|did) ?(?:not|n?['\u2019]t)|unable|not sure|give up)\b"
    r"|\b(?:stuck|no idea)\b",
    re.IGNORECASE,
)
# A number after one of these names a place in the text, or is turned down.
_NO_VALUE = re.compile(
    r"\b(?:step|case|equation|eq\.|lemma|theorem|part|problem|question|figure|section|page|attempt"
    r"|not|than)\s*$",
    re.IGNORECASE,
)
_FUNCTIONS = re.compile(r"\\[A-Za-z]+(?:\{[a-z ]+\})?|sqrt|pi|sin|cos|tan|log|ln|exp")
_WORD = re.compile(
    r"[^\W\d_²³¹⁰-₉¼-¾⅐-⅞π]{3,}|^(?:a[mnst]|b[ey]|i[fnst]|o[fnr]|[dgnst]o|up|[hw]e)$"
)
_OPERATOR = r"(?:[-+*/^=<>±\u2212\u00d7·÷≤≥≈]|\\(?:times|cdot|div|pm|[lg]eq?|approx))"
_SCALE = re.compile(r" (?:hundred|thousand|million|billion|trillion|or (?:more|less|fewer))\b")
_MOST_CHARACTERS = 4000


def final_expression(text: str) -> str | None:
    """The first after the last "the answer is", or else the last of all."""
    text = re.sub(
        r"(?<![\d)])\*\*|\*\*(?![\d(])|__|`|\$?\\boxed\{ ?\}\$?", "", text[-_MOST_CHARACTERS:]
    )
    found = [one for one in _expressions(text) if not _NO_VALUE.search(text[: one[0]][-20:])]
    for cue in reversed(list(_CUE.finditer(text))):
        after = [one for one in found if one[0] >= cue.end()]
        if after and not re.search(r"[.!?]\s", text[cue.end() : after[0][0]]):
            return _with_its_list(text, after)
    valued = [one for one in found if not re.fullmatch(r"\s*[A-Za-z]\s*", one[2])] or found
    if not valued or _GIVING_UP.search(re.split(r"[.!?]\s", text[: valued[-1][0]])[-1]):
        return None
    if _GIVING_UP.search(text, valued[-1][1]):
        return None
    if valued[1:] and (both := with_domain(text, *valued[-2:])):
        return both
    first = len(valued) - 1
    while first and _are_listed(text[valued[first - 1][1] : valued[first][0]]):
        first -= 1
    return _with_its_list(text, valued[first:])


def _with_its_list(text: str, found: list[tuple[int, int, str]]) -> str:
    count = 1
    while found[count:] and _are_listed(text[found[count - 1][1] : found[count][0]]):
        count += 1
    scale = _SCALE.match(text, found[count - 1][1])
    listed = ", ".join(content for _, _, content in found[:count])
    return listed + (rf"\text{{{scale[0]}}}" if scale else "")


def _are_listed(between: str) -> bool:
    return bool(re.fullmatch(r",? (?:and|or) |, ", between))


def _expressions(text: str) -> list[tuple[int, int, str]]:
    """Start, end and content of all that is set as maths, and of each run of plain maths."""
    spans = [
        (span.start(), span.end(), span[span.lastindex or 0])
        for span in SPAN.finditer(text)
        if not text[span.end() :][:1].isdigit()  # Two prices are not one formula.
    ]
    for start, end, _ in spans:
        text = text[:start] + "\n" * (end - start) + text[end:]
    runs: list[list[int]] = []
    for piece in re.finditer(r"[^\s\u3000-\u9fff\uff00-\uffef]+?(?=[.,;:!?]?(?![!-\u2fff]))", text):
        if _WORD.search(_FUNCTIONS.sub(" ", piece[0]).lower()) or piece[0] in ".,;:!?":
            continue
        if runs and _continues(text[runs[-1][0] : runs[-1][1]], text[runs[-1][1] : piece.end()]):
            runs[-1][1] = piece.end()
        else:
            runs.append([piece.start(), piece.end()])
    plain = [(start, end, _trimmed(text[start:end])) for start, end in runs]
    return sorted(spans + [one for one in plain if re.search(r"[\d¼-¾⅐-⅞π²³]|\\[a-z]", one[2])])


def _continues(run: str, more: str) -> bool:
    """`more` begins with what lies between the two."""
    if "\n" in more or not re.fullmatch(r",? \S+", more):
        return False
    if sum(map(run.count, "([{")) > sum(map(run.count, ")]}")):
        return True
    joined = re.search(rf"{_OPERATOR}$", run) or re.match(rf" {_OPERATOR}", more)
    in_one_number = run[-1].isdigit() and re.fullmatch(r" (?:\d+/\d+|\d{3})", more)
    return more[0] == " " and bool(joined or in_one_number)


def _trimmed(run: str) -> str:
    """Without a list's dash, a currency, or the bracket of the sentence around it."""
    run = re.sub(r"^(?:[-*=] |[$€£\"])|\"$", "", run)
    opened = sum(map(run.count, "([")) - sum(map(run.count, ")]"))
    return run.removeprefix("(") if opened > 0 else run.removesuffix(")") if opened else run
