"""Checks on the text of maths expressions, for what math-verify's parser would miss.

The parser interprets each expression in only one way, and drops any text that looks like a unit.
So `math_rules.py` uses three functions when it compares two expressions:

- `differ_in_dropped_parts` compares the text that the parser would drop.
- `readings` lists the possible interpretations of an expression.
- `may_end_in_unit` decides whether the parser is allowed to drop a unit.

The input is LaTeX that `spelling.tidy` has normalised.
"""

import re

from lm_eval_uspace.matching import cjk_numbers
from lm_eval_uspace.matching.spelling import TEXT_COMMAND

# A ratio of three or more terms: 1:3:5.
_LONG_RATIO = re.compile(r"[^:(),]+(?::[^:(),]+){2,}")
# A matrix in round or square brackets: \begin{pmatrix} 1 & 2 \end{pmatrix}.
_MATRIX = re.compile(r"\\begin\{(?P<name>[pb]matrix)\}(?P<entries>.*)\\end\{(?P=name)\}")

# Details that the parser drops, so we compare them ourselves. Each pattern captures one detail.
_DROPPED_DETAILS = (
    # A number's base.
    re.compile(
        r"(?<![\w{])\d+"  # The number, such as 101, but not the 1 in x1_2 or in x_{1_2}.
        r"_\{?\(?(\d+)"  # The base: the 2 of _2, _{2} or _{(2)}.
    ),
    # A time of day, such as 10:30 but not 10:30:15. The parser reads ":" as division, and so would
    # find 10:30 equal to 5:15.
    re.compile(r"^([012]?\d:[0-5]\d)(?![\d:])"),
    re.compile(r"\b([ap])\.?m\b"),  # The a of a.m., or the p of p.m.
)
# Words that change a value's meaning, as in "5 or more". Any other word after a number is assumed
# to be a unit.
_QUALIFIER = re.compile(
    r"\b(?:odd|even|prime|composite|(?:non-?)?(?:positive|negative)|more|less|fewer|greater|larger"
    r"|smaller|higher|lower|least|most|above|below|over|under|not|no|except|multiple|divis[a-z]+"
    r"|dozen|factorial"
    # Fractions, as in "1 half" or "3 fourths".
    r"|half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths"
    # A power of the number, as in 3 \text{ squared}, but not of a unit, as in 3 \text{ cm squared}.
    # The word must therefore come first in its braces, with or without a space before it.
    r"|(?:(?<={)|(?<={ ))(?:squared|cubed)"
    # "Or more", "or less", "under" and "over" in Chinese, Japanese and Korean.
    rf"|{cjk_numbers.BOUND}"
    r")(?=s?\b)"  # An extra "s" may follow any of these words, so "primes" gives "prime".
)
# What a number counts: "prime numbers" in "3 prime numbers".
_COUNTED_THINGS = re.compile(r"(?:(?:odd|even|prime|composite|positive|negative) )+[a-z]+s\b")
# A single variable followed by words: n \text{ is even}. The gap may be " ", "\ " or nothing.
_DESCRIBED_VARIABLE = re.compile(rf"[A-Za-z]\\? ?{TEXT_COMMAND}")
# Words that add nothing to such a description: "n must be any even number" is "n is even".
_FILLER_WORDS = {"any", "all", "must", "number", "integer"}

# A plain space, or one of LaTeX's spaces: "\ ", "\," or "~".
_LATEX_SPACE = r"(?:\\?\s|\\,|~)"
# Signs that an expression's last letters are a unit, and not variables.
_SIGN_OF_UNIT = re.compile(
    r"\\(?:text|mathrm|mbox)"  # 5 \text{ m}
    rf"|^[-\d.,/]+{_LATEX_SPACE}+[A-Za-z]"  # A number, a space and a letter: 5 m
    r"|[a-z]{4}$"  # 5metres (four letters in a row are taken for a word)
    r"|\d[ck]m\b"  # 5km
)


def readings(latex: str, other: str) -> list[str]:
    """Return the expressions that `latex` may stand for, when it is compared with `other`.

    The list starts with `latex` itself, except for a ratio of three or more terms. The parser
    misreads such a ratio, so only its rewritten form is returned.
    """
    if _LONG_RATIO.fullmatch(latex):
        # The parser reads ":" as division, which makes 1:3:5 equal to 1:5:3. So the ratio becomes
        # a tuple. Each term is divided by the first, so that 2:6:10 gives the same tuple as 1:3:5.
        # In "a:b:c = 1:3:5", only the right side is the ratio's value.
        terms = latex.split("=")[-1].split(":")
        quotients = [f"({term})/({terms[0]})" for term in terms]
        return [f"({', '.join(quotients)})"]

    candidates = [latex]
    # "\pi \approx 3.14" stands for either side. Of several approximations, only the last is used.
    exact, *approximations = latex.split(r"\approx")
    if approximations:
        candidates += [exact, approximations[-1]]
    # A calculation with no variables, such as "2 + 3 = 5", stands for its result.
    without_commands = re.sub(r"\\[a-z]+", "", exact)  # The letters in \cdot are not variables.
    # A letter, a comma, < or > would indicate a variable, a list or an inequality.
    is_plain_arithmetic = not re.search(r"[A-Za-z,<>]", without_commands)
    if "=" in exact and is_plain_arithmetic:
        candidates.append(exact.split("=")[-1])
    # The parser reads "50%" as 0.5. If `other` has no percent sign, it may be a percentage that is
    # written as a bare number, so "50%" may also stand for 50.
    if "%" in latex and "%" not in other:
        candidates.append(re.sub(r"\\?%", "", latex))
    # A matrix of one row or one column may stand for a tuple. Two matrices are compared as they
    # are, so that a row does not equal a column.
    matrix = _MATRIX.fullmatch(latex)
    if matrix and "matrix" not in other:
        entries = matrix["entries"]
        # LaTeX separates rows with two backslashes, and columns with &.
        is_one_row = r"\\" not in entries
        is_one_column = "&" not in entries
        if is_one_row or is_one_column:
            listed_entries = re.sub(r"\\\\|&", ",", entries).strip(" ,")
            candidates.append(f"({listed_entries})")
    return candidates


def differ_in_dropped_parts(first: str, second: str) -> bool:
    """Return whether two expressions differ in something that the parser would drop."""
    for pattern in _DROPPED_DETAILS:
        first_details = _details(pattern, first)
        second_details = _details(pattern, second)
        # One side may omit the detail, so 101_2 differs from 101_3 but not from 101.
        if first_details and second_details and first_details != second_details:
            return True
    # Unlike a detail, a meaningful word may not be omitted: "5 or more" differs from "5".
    return _meaningful_words(first) != _meaningful_words(second)


def _details(pattern: re.Pattern[str], latex: str) -> list[str]:
    """Return what the pattern finds, without leading zeros, so that 09:30 equals 9:30."""
    return [detail.lstrip("0") for detail in pattern.findall(latex.lower())]


def _meaningful_words(latex: str) -> set[str]:
    """Return the words that are part of an expression's meaning. Units are not among them."""
    text = re.sub(r"\\[A-Za-z]+", " ", latex).lower()  # Remove command names, but keep braces.
    if _DESCRIBED_VARIABLE.match(latex):
        # The words describe the variable and cannot be a unit. So all are kept, except filler
        # words and words of one or two letters, such as "is" or the variable itself.
        return set(re.findall(r"[a-z]{3,}", text)) - _FILLER_WORDS
    # In "3 prime numbers", "prime" only says what is counted, and the value is still 3. With no
    # count before it, as in "all prime numbers", the word is the answer itself and is kept.
    starts_with_number = re.match(r"\d", latex)
    if starts_with_number:
        text = _COUNTED_THINGS.sub("", text)
    return set(_QUALIFIER.findall(text))


def may_end_in_unit(latex: str) -> bool:
    """Return whether the expression's last letters could be a unit, for the parser to drop.

    This is True for "5 m" and "5km". It is False for "2m" and "ab/2", whose letters are variables.
    """
    return bool(_SIGN_OF_UNIT.search(latex))
