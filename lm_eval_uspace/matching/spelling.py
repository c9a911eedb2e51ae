"""One spelling for the many ways to write an expression, so that the parser reads what is meant."""

import re
import unicodedata
from collections.abc import Callable

_ARGUMENT = r"\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\w)"
_BRACKETED = r"\(((?:[^()]|\([^()]*\))*)\)"
_TEXT = r"\\(?:text(?:rm|normal|bf|it)?|mathrm|mbox|operatorname)\s*"
_GAP = r"(?:\\[,;:! ]|\\q?quad\b|[\s~])"
_SIGNS = str.maketrans(
    {"±": r"\pm ", "\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot "}
    | {"⋅": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge "}
    | {"≠": r"\ne ", "≈": r"\approx ", "°": r"^{\circ}", "…": "...", "\u2044": "/"}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ", "∀": r"\forall "}
    | {"√": r"\sqrt ", "∛": r"\sqrt[3] ", "∈": r"\in ", "\u222a": r"\cup "}
    | {
        sign: rf"\mathbb{{{unicodedata.normalize('NFKC', sign)}}}"
        for sign in "\u2115\u2124\u211a\u211d\u2102"
    }
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Words that change what a value says. Any other word after a number is taken for its unit.
_QUALIFIERS = re.compile(
    r"\b(?:odd|even|prime|composite|(?:non-?)?(?:positive|negative)|more|less|fewer|greater|larger"
    r"|smaller|higher|lower|least|most|above|below|over|under|not|no|except|multiple|divis[a-z]+"
    r"|dozen|factorial|half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths"
    r"|(?<={ )(?:squared|cubed))(?=s?\b)"
)


def _braced(found: re.Match[str]) -> str:
    parts = (part if part[0] == "{" else f"{{{part}}}" for part in found.groups()[1:])
    return f"\\{found[1]}{''.join(parts)}"


def _rows_as_list(found: re.Match[str]) -> str:
    rows = [row.strip(" ,.") for row in re.split(r"\\\\(?:\[\w+\])?", found[2].replace("&", " "))]
    return ", ".join(filter(None, rows)).replace(", =", " =")


def _plain(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0]).translate(_SIGNS)


_STEPS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Unicode and keyboard maths become LaTeX.
    ("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda found: f"^{{{_plain(found)}}}"),
    ("[₀-₉]+", lambda found: f"_{{{_plain(found)}}}"),
    ("[¼-¾⅐-⅞]", lambda found: r"\frac{" + _plain(found).replace("/", "}{") + "}"),
    (r"(?<![\\A-Za-z])(sqrt|pi)(?![A-Za-z])", r"\\\1"),
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    # Size and spacing mean nothing.
    (r"\\[bB]igg?[lrm]?(?![A-Za-z])|\\(?:display|text)style\b", ""),
    (r"\\(left|right) ", r"\\\1"),
    (r"\\begin\{(aligned|align\*?|gathered|split)\}(.*?)\\end\{\1\}", _rows_as_list),
    (r"\\begin\{(array)\}\{[lcr]\}(.*?)\\end\{array\}", _rows_as_list),
    (
        rf"(?<![\d.,^_])\d{{1,3}}(?:(?:{_GAP}|\{{,\}}|,\\!)\d{{3}})+(?![\d/])",
        lambda found: re.sub(r"\D", "", found[0]),
    ),
    (rf"(?<!\\)(?:\\[,;:]|\\q?quad\b|~){_GAP}*", " "),
    (r"\\(?:[lc]?dots[bc]?)\b|\.\.\.", r"\\ldots "),
    (rf"(?:{_TEXT}|\\mathit|\\mathbf)\{{ ?(e|i|\\pi) ?\}}|\{{\\rm ([ei])\}}", r" \1\2"),
    # Arguments get their braces.
    (rf"(\\sqrt(?:\[\d\])?|\^) ?{_BRACKETED}", r"\1{\2}"),
    (r"(\\sqrt(?:\[\d\])?|\^) ?(-?\d+(?:\.\d+)?)(?![\d^])", r"\1{\2}"),
    (r"\{([^{}]+?) ?\\choose ?([^{}]+)\}", r"\\binom{\1}{\2}"),
    (rf"\\[dtc]?(frac|binom){_ARGUMENT}{_ARGUMENT}", _braced),
    (r"(?<![\w.^])(\d+!)\^", r"(\1)^"),
    (rf"_\{{? ?(?:\\|{_TEXT}\{{)?m(?:(a)x|(i)n)\}}*(?= ?=)", r"_{\1\2}"),
    # The parser adds any two numbers that stand side by side, as if they were a mixed number.
    (r"(?<![\w.^/])(\d+)\\? (\d+)/(\d+)(?![\w.^])", r"\1\\frac{\2}{\3}"),
    (r"((?<![\w.^])\d+(?= \d)|,[^(),]+\)(?= ?\([^()]+,))\\? ?", r"\1, "),
    (
        r"((?<![\w.^])\d+!?|\)) ?(?=(?:\\left)?(?:[(\[]|\\lfloor|\\lceil)|\\binom|\\sqrt)",
        r"\1 \\cdot ",
    ),
    (r"(\\(?:binom|frac)\{\d+\}\{\d+\}|\)) ?(?=\d|\(|\\left\(|\\binom|\\frac)", r"\1 \\cdot "),
    # Words that have a place in an expression.
    (rf",? ?{_TEXT}\{{,? ?(?:and|or) ?\}} ?", ", "),
    (
        rf"(?<=\d)\\? ?(?:{_TEXT}\{{ ?({'|'.join(_SCALES)})\b[a-z ]*\}}|({'|'.join(_SCALES)})\b)",
        lambda found: rf" \cdot 10^{{{_SCALES[found[1] or found[2]]}}}",
    ),
    (
        rf"(?<=[^\s,(\\])[,\s\\]*?\(?"
        rf"(?:\\forall|(?:{_TEXT}\{{,? ?\(?)?for (?:all|any|every|each)\b)"
        r"(?![^=]*(?:odd|even|prime|except))[^=]*?(?=, ?[a-zA-Z]\([a-z, ]+\) ?=|$)",
        "",
    ),
]


def tidy(latex: str) -> str:
    """One line in the spellings that the parser knows, with both readings of plus-or-minus."""
    latex = " ".join(re.sub(r"\\?\$", "", latex.translate(_SIGNS)).split())
    for pattern, replacement in _STEPS:
        latex = re.sub(pattern, replacement, latex)
    latex = " ".join(latex.split()).removesuffix(".").rstrip("\\ ")
    # 1E-05 and 2.5e3 are powers of ten, but 2e-1 may well be Euler's number.
    if power := re.fullmatch(r"(-?\d+\.\d+(?=e)|-?[\d.]+(?=E|e[+-]0))[eE]([+-]?\d+)", latex):
        return rf"{power[1]} \cdot 10^{{{int(power[2])}}}"
    sign = re.compile(r"\\(pm|mp)(?![a-z])")
    if not sign.search(latex):
        return latex
    upper = sign.sub(lambda found: "+" if found[1] == "pm" else "-", latex)
    lower = sign.sub(lambda found: "-" if found[1] == "pm" else "+", latex)
    return f"{upper}, {lower}"


def readings(latex: str, other: str) -> list[str]:
    """What a tidy expression may stand for, when it is held against the `other`."""
    if re.fullmatch(r"[^:(),]+(?::[^:(),]+){2,}", latex):
        terms = latex.split("=")[-1].split(":")  # As divisions, 1:3:5 would equal 1:5:3.
        return [f"({', '.join(rf'({term})/({terms[0]})' for term in terms)})"]
    found = [latex]
    exact, *rounded = latex.split(r"\approx")
    if rounded:
        found += [exact, rounded[-1]]
    if "=" in exact and not re.search(r"[A-Za-z,<>]", re.sub(r"\\[a-z]+", "", exact)):
        found.append(exact.split("=")[-1])
    if "%" in latex and "%" not in other:
        found.append(re.sub(r"\\?%", "", latex))
    vector = re.fullmatch(r"\\begin\{([pb]matrix)\}(.*)\\end\{\1\}", latex)
    if vector and "matrix" not in other and not ("&" in vector[2] and "\\\\" in vector[2]):
        found.append("(" + re.sub(r"\\\\|&", ",", vector[2]).strip(" ,") + ")")
    return found


def contradict(a: str, b: str) -> bool:
    """Whether two tidy expressions differ in something that the parser would drop."""
    marks = (r"(?<![\w{])\d+_\{?\(?(\d+)", r"^([012]?\d:[0-5]\d)(?![\d:])", r"\b([ap])\.?m\b")
    for mark in marks:  # A number's base, and a time of day.
        first, second = (
            [one.lstrip("0") for one in re.findall(mark, text.lower())] for text in (a, b)
        )
        if first and second and first != second:
            return True
    return _meaningful_words(a) != _meaningful_words(b)


def may_end_in_unit(latex: str) -> bool:
    """False for 2m or ab/2, whose last letters math-verify would drop as metres and the like."""
    spaced_number = r"^[-\d.,/]+(?:\\?\s|\\,|~)+[A-Za-z]"
    return bool(re.search(rf"\\(?:text|mathrm|mbox)|{spaced_number}|[a-z]{{4}}$|\d[ck]m\b", latex))


def _meaningful_words(latex: str) -> set[str]:
    words = re.sub(r"\\[A-Za-z]+", " ", latex).lower()
    if re.match(rf"[A-Za-z]\\? ?{_TEXT}", latex):  # A lone variable has no unit.
        return set(re.findall(r"[a-z]{3,}", words)) - {"any", "all", "must", "number", "integer"}
    if re.match(r"\d", latex):  # In "3 prime numbers" they only say what was counted.
        words = re.sub(r"(?:(?:odd|even|prime|composite|positive|negative) )+[a-z]+s\b", "", words)
    return set(_QUALIFIERS.findall(words))
