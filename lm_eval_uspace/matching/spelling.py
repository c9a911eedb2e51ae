r"""Rewrite a maths expression into the LaTeX that math-verify's parser reads correctly.

People and models write one expression in many ways: √2, sqrt(2) or \sqrt2. The parser fails on
some of them, and silently misreads others. The careful rule therefore passes each prediction and
gold through `tidy`, which applies the rewrites in `_STEPS` in order. Each step has an example, in
which "->" means "becomes". Other modules call an expression *tidy* once it has been rewritten.
"""

import re
import unicodedata
from collections.abc import Callable

from lm_eval_uspace.matching import cjk_numbers

TEXT_COMMAND = r"\\(?:text(?:rm|normal|bf|it)?|mathrm|mbox|operatorname)\s*"
r"""A pattern for a command that sets words within maths, such as \text."""
# A command's argument, as a regex group: "{a_{1}}" with up to two levels of braces, or one
# character.
_ARGUMENT = r"\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\w)"
# Round brackets that may hold further brackets, one level deep: (2(x+1)). The group is the content.
_IN_BRACKETS = r"\(((?:[^()]|\([^()]*\))*)\)"
# \sqrt, \sqrt[3] or ^, as a group.
_ROOT_OR_POWER = r"(\\sqrt(?:\[\d\])?|\^)"
# A space, or one of LaTeX's spacing commands.
_SPACE = r"(?:\\[,;:! ]|\\q?quad\b|[\s~])"
# The start of a number. It does not match before the 2 in x2, 1.2 or x^2.
_NUMBER_START = r"(?<![\w.^])"

_POWER_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE_WORD = f"({'|'.join(_POWER_OF_TEN)})"

_LATEX_FOR_SYMBOL = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{UNION}": r"\cup ",
        "\N{DOUBLE-STRUCK CAPITAL N}": r"\mathbb{N}",
        "\N{DOUBLE-STRUCK CAPITAL Z}": r"\mathbb{Z}",
        "\N{DOUBLE-STRUCK CAPITAL Q}": r"\mathbb{Q}",
        "\N{DOUBLE-STRUCK CAPITAL R}": r"\mathbb{R}",
        "\N{DOUBLE-STRUCK CAPITAL C}": r"\mathbb{C}",
    }
    | {"±": r"\pm ", "÷": r"\div ", "√": r"\sqrt ", "∛": r"\sqrt[3] "}
    | {"π": r"\pi ", "∞": r"\infty ", "°": r"^{\circ}", "…": "...", "∀": r"\forall "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in "}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil "}
)

# Scientific notation. A lower-case e may also be Euler's number: 2e-1 can mean 2*e - 1. So a
# lower-case e counts only after a decimal, or before an exponent with a sign and a leading zero.
_SCIENTIFIC = re.compile(
    r"(?P<mantissa>"
    r"-?\d+\.\d+(?=e)"  # A decimal before a lower-case e, as in 2.5e3.
    r"|-?[\d.]+(?=E|e[+-]0)"  # Any number before a capital E or a padded exponent: 1E-5, 1e-05.
    r")[eE](?P<exponent>[+-]?\d+)"
)
_PLUS_OR_MINUS = re.compile(r"\\(pm|mp)(?![a-z])")


# These functions compute the replacement of a match, for the steps below.


def _in_ascii(match: re.Match[str]) -> str:
    """Return superscripts, subscripts or a fraction character as ordinary characters."""
    normalised = unicodedata.normalize("NFKC", match[0])
    # NFKC gives Unicode's own minus sign and fraction slash, which must become "-" and "/".
    return normalised.translate(_LATEX_FOR_SYMBOL)


def _as_power(match: re.Match[str]) -> str:
    return "^{" + _in_ascii(match) + "}"


def _as_subscript(match: re.Match[str]) -> str:
    return "_{" + _in_ascii(match) + "}"


def _as_fraction(match: re.Match[str]) -> str:
    numerator, denominator = _in_ascii(match).split("/")
    return r"\frac{" + numerator + "}{" + denominator + "}"


def _rows_as_list(match: re.Match[str]) -> str:
    """Join the rows of a LaTeX environment, such as `aligned`, with commas.

    A row that starts with = continues the equation of the row above, so no comma precedes it.
    """
    without_alignment = match["rows"].replace("&", " ")
    rows = re.split(r"\\\\(?:\[\w+\])?", without_alignment)  # A row ends with \\ or \\[2pt].
    stripped_rows = [row.strip(" ,.") for row in rows]
    return ", ".join(row for row in stripped_rows if row).replace(", =", " =")


def _only_digits(match: re.Match[str]) -> str:
    return re.sub(r"\D", "", match[0])


def _with_braced_arguments(match: re.Match[str]) -> str:
    command, *arguments = match.groups()
    latex = "\\" + command
    for argument in arguments:
        latex += argument if argument.startswith("{") else "{" + argument + "}"
    return latex


def _as_power_of_ten(match: re.Match[str]) -> str:
    word = match[1] or match[2]  # The word was within \text{...}, or was bare.
    return r" \cdot 10^{" + str(_POWER_OF_TEN[word]) + "}"


def _with_cjk_numbers_as_digits(match: re.Match[str]) -> str:
    return cjk_numbers.with_numerals_as_digits(match[0])


_Step = tuple[str, str | Callable[[re.Match[str]], str]]
"""A pattern and its replacement, as `re.sub` takes them."""

_CONVERT_TO_LATEX: list[_Step] = [
    # x² -> x^{2}
    ("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", _as_power),
    # a₁ -> a_{1}
    ("[₀-₉]+", _as_subscript),
    # ½ -> \frac{1}{2}
    ("[¼-¾⅐-⅞]", _as_fraction),
    # 2pi -> 2\pi, and sqrt(2) -> \sqrt(2)
    (r"(?<![\\A-Za-z])(sqrt|pi)(?![A-Za-z])", r"\\\1"),
    # 2**3 -> 2^3
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
]

_REMOVE_TYPESETTING: list[_Step] = [
    # \displaystyle\Big( -> (
    (r"\\[bB]igg?[lrm]?(?![A-Za-z])|\\(?:display|text)style\b", ""),
    # \left ( -> \left(, which is the form that later steps look for.
    (r"\\(left|right) ", r"\\\1"),
    # \begin{aligned} x &= 1 \\ y &= 2 \end{aligned} -> x = 1, y = 2
    (r"\\begin\{(aligned|align\*?|gathered|split)\}(?P<rows>.*?)\\end\{\1\}", _rows_as_list),
    # The same for an array of one column.
    (r"\\begin\{array\}\{[lcr]\}(?P<rows>.*?)\\end\{array\}", _rows_as_list),
    # 1\,000, 1{,}000 or 1,\!000 -> 1000. The mixed number "2 100/101" is left as it is.
    (
        r"(?<![\d.,^_])\d{1,3}"  # The first digits, unless they continue a number or follow ^ or _.
        rf"(?:(?:{_SPACE}|\{{,\}}|,\\!)\d{{3}})+"  # Groups of three digits, each after a separator.
        r"(?![\d/])",  # The last group is neither longer than three digits nor a numerator.
        _only_digits,
    ),
    # a \quad b -> a b. The lookbehind skips "\\,", which is a line break and then a comma.
    (rf"(?<!\\)(?:\\[,;: ]|\\q?quad\b|~){_SPACE}*", " "),
    # \cdots or ... -> \ldots
    (r"\\(?:[lc]?dots[bc]?)\b|\.\.\.", r"\\ldots "),
    # \mathrm{e} or {\rm e} -> e, and likewise for i and \pi. Each of the two forms has its own
    # group, and only one of them matches, so \1\2 is the symbol.
    (rf"(?:{TEXT_COMMAND}|\\mathit|\\mathbf)\{{ ?(e|i|\\pi) ?\}}|\{{\\rm ([ei])\}}", r" \1\2"),
]

# The start of a subscript: "_", "_{", "_{\" or "_{\text{".
_SUBSCRIPT_START = rf"_\{{? ?(?:\\|{TEXT_COMMAND}\{{)?"
# The closing braces of a subscript that ends the left side of an equation.
_SUBSCRIPT_END_BEFORE_EQUALS = r"\}*(?= ?=)"

_GROUP_ARGUMENTS: list[_Step] = [
    # \sqrt(x+1) -> \sqrt{x+1}
    (rf"{_ROOT_OR_POWER} ?{_IN_BRACKETS}", r"\1{\2}"),
    # 2^10 -> 2^{10}, and \sqrt 12 -> \sqrt{12}. In the tower 2^3^2, the 3 is not the whole
    # exponent, and gets no braces.
    (rf"{_ROOT_OR_POWER} ?(-?\d+(?:\.\d+)?)(?![\d^])", r"\1{\2}"),
    # {n \choose k} -> \binom{n}{k}
    (r"\{([^{}]+?) ?\\choose ?([^{}]+)\}", r"\\binom{\1}{\2}"),
    # \dfrac12 -> \frac{1}{2}
    (rf"\\[dtc]?(frac|binom){_ARGUMENT}{_ARGUMENT}", _with_braced_arguments),
    # 3!^2 -> (3!)^2
    (rf"{_NUMBER_START}(\d+!)\^", r"(\1)^"),
    # f_{\max} = 3 -> f_{a} = 3, and f_{\min} = 3 -> f_{i} = 3, so that the parser sees an ordinary
    # variable on the left side. Any two different letters would do.
    (f"{_SUBSCRIPT_START}max{_SUBSCRIPT_END_BEFORE_EQUALS}", "_{a}"),
    (f"{_SUBSCRIPT_START}min{_SUBSCRIPT_END_BEFORE_EQUALS}", "_{i}"),
]

# A number that another number follows: the 1 in "1 2".
_NUMBER_BEFORE_NUMBER = rf"{_NUMBER_START}\d+(?= \d)"
# A comma within the brackets tells a tuple from a factor such as (x + 1).
_TUPLE_START = r"\([^()]+,"  # The "(3," in "(3, 4)".
_TUPLE_END = r",[^(),]+\)"  # The ", 2)" in "(1, 2)".
_TUPLE_END_BEFORE_TUPLE = rf"{_TUPLE_END}(?= ?{_TUPLE_START})"  # The ", 2)" in "(1, 2)(3, 4)".

# The parser adds any two numbers that stand side by side, as if they were a mixed number. These
# steps say what is meant instead: a real mixed number, a list or a product.
_SEPARATE_NEIGHBOURS: list[_Step] = [
    # 2 1/3 -> 2\frac{1}{3}.
    # The lookarounds exclude parts of longer terms, such as x^2 1/3 or 2 1/3x.
    (r"(?<![\w.^/])(\d+) (\d+)/(\d+)(?![\w.^])", r"\1\\frac{\2}{\3}"),
    # 1 2 -> 1, 2, and (1, 2)(3, 4) -> (1, 2), (3, 4)
    (rf"({_NUMBER_BEFORE_NUMBER}|{_TUPLE_END_BEFORE_TUPLE}) ?", r"\1, "),
    # 5\binom{6}{2} -> 5 \cdot \binom{6}{2}, and likewise before (, [, \lfloor, \lceil or \sqrt.
    (
        rf"({_NUMBER_START}\d+!?|\)) ?"  # The left factor ends in a number, a factorial or ")".
        r"(?=(?:\\left)?(?:[(\[]|\\lfloor|\\lceil)|\\binom|\\sqrt)",  # The right factor's start.
        r"\1 \\cdot ",
    ),
    # \frac{1}{2}3 -> \frac{1}{2} \cdot 3. Here the right factor may be a number or a fraction.
    # The step above cannot allow a fraction, as it would split the mixed number 2\frac{1}{3}.
    (
        r"(\\(?:binom|frac)\{\d+\}\{\d+\}|\)) ?"  # The left factor: a binomial, a fraction or ")".
        r"(?=\d|\(|\\left\(|\\binom|\\frac)",  # The right factor's start.
        r"\1 \\cdot ",
    ),
]

# The start of a text command, with any comma or bracket before its first word: "\text{, (".
_TEXT_START = rf"{TEXT_COMMAND}\{{,? ?\(?"
# \forall, or words such as "for all", which may be within a text command.
_FOR_ALL = rf"(?:\\forall|(?:{_TEXT_START})?for (?:all|any|every|each)\b)"
# The start of a further solution in a list of functions: ", f(x) =".
_NEXT_SOLUTION = r", ?[a-zA-Z]\([a-z, ]+\) ?="
# The last character of a formula: anything but white space, a comma, "(" or a backslash.
_FORMULA_END = r"[^\s,(\\]"
# What may stand between a formula and "for all": commas, spaces (also "\ ") and an opening bracket.
_GAP = r"[,\s\\]*?\(?"
# The rest of a clause that restricts the answer: the " odd" in "for all odd n".
_RESTRICTION = (
    r"[^=]*"  # Do not look past an "=", which belongs to the next solution.
    r"(?:odd|even|prime|except)"
)
# The text up to the next solution or the end of the expression. It must have no "=".
_REST_OF_CLAUSE = rf"[^=]*?(?={_NEXT_SOLUTION}|$)"

_CONVERT_WORDS: list[_Step] = [
    # 1 \text{ or } 2 -> 1, 2
    (rf",? ?{TEXT_COMMAND}\{{,? ?(?:and|or) ?\}} ?", ", "),
    # 3 million or 3 \text{ million dollars} -> 3 \cdot 10^{6}
    (
        rf"(?<=\d) ?(?:{TEXT_COMMAND}\{{ ?{_SCALE_WORD}\b[a-z ]*\}}|{_SCALE_WORD}\b)",
        _as_power_of_ten,
    ),
    # f(x) = x \text{ for all } x -> f(x) = x. The clause stays if no formula precedes it, or if it
    # has a restriction.
    (f"(?<={_FORMULA_END}){_GAP}{_FOR_ALL}(?!{_RESTRICTION}){_REST_OF_CLAUSE}", ""),
]

# These steps read numbers in Chinese, Japanese and Korean. 3만 원 is "30,000 won".
# `CJK_RANGES` holds the character ranges of these scripts, and `BOUND` their words for "or more",
# "or less", "under" and "over".
_CONVERT_CJK: list[_Step] = [
    # 3\,\text{만 원} -> 3만 원
    (
        rf"{_SPACE}*{TEXT_COMMAND}\{{ ?([{cjk_numbers.CJK_RANGES}][{cjk_numbers.CJK_RANGES} ]*)\}}",
        r"\1",
    ),
    # 3만 원 -> 30000 원. The pattern matches the whole expression.
    (".+", _with_cjk_numbers_as_digits),
    # 1 또는 2 ("1 or 2") -> 1, 2
    (r" ?(?:또는|或者?|または) ?", ", "),
    # 9개 이상 ("9 things or more") -> 9\text{이상}. The unit 개 and any later text are dropped. The
    # bound is kept, because "9 or more" is a different answer from "9".
    (rf"(?<=\d) ?[{cjk_numbers.CJK_RANGES}]? ?({cjk_numbers.BOUND}).*", r"\\text{\1}"),
    # 9개 ("9 things") -> 9. A word after a number or a closing brace is taken to be a unit. It is
    # dropped if a comma or the end of the expression follows.
    (rf"(?<=[\d}}]) ?[{cjk_numbers.CJK_RANGES}][{cjk_numbers.CJK_RANGES} ]*(?=$|,|\.$)", ""),
]

_STEPS = [
    *_CONVERT_CJK,
    *_CONVERT_TO_LATEX,
    *_REMOVE_TYPESETTING,
    *_GROUP_ARGUMENTS,
    *_SEPARATE_NEIGHBOURS,
    *_CONVERT_WORDS,
]


def tidy(latex: str) -> str:
    r"""Return an expression on one line, in the spelling that the parser reads correctly.

    Two more rewrites follow the steps. If the whole expression is a number in scientific notation,
    such as 2.5e3, it becomes 2.5 \cdot 10^{3}. Otherwise, an expression with \pm or \mp becomes the
    list of its two values: 1 \pm x becomes "1 + x, 1 - x".
    """
    latex = latex.translate(_LATEX_FOR_SYMBOL)
    latex = re.sub(r"\\?\$", "", latex)  # Both the delimiter $ and the currency \$ are dropped.
    latex = " ".join(latex.split())
    for pattern, replacement in _STEPS:
        latex = re.sub(pattern, replacement, latex)
    latex = " ".join(latex.split())
    # Drop a final full stop, and any LaTeX space "\ " or line break \\ at the end.
    latex = latex.removesuffix(".").rstrip("\\ ")

    scientific = _SCIENTIFIC.fullmatch(latex)
    if scientific:
        exponent = int(scientific["exponent"])
        return scientific["mantissa"] + r" \cdot 10^{" + str(exponent) + "}"
    if _PLUS_OR_MINUS.search(latex):
        # The upper sign of \pm (±) is plus, and that of \mp (∓) is minus.
        with_upper_signs = _PLUS_OR_MINUS.sub(lambda sign: "+" if sign[1] == "pm" else "-", latex)
        with_lower_signs = _PLUS_OR_MINUS.sub(lambda sign: "-" if sign[1] == "pm" else "+", latex)
        return f"{with_upper_signs}, {with_lower_signs}"
    return latex
