r"""Separate a formula from the conditions on its parameters, as in "f(x) = cx, where c > 0".

The maths parser cannot read such conditions, and there are many ways to word them. This module
turns them into data, so that `math_rules.py` can compare the formulas with the parser and the
conditions with `Formula.is_met_by`. A condition gives a parameter's number set
("c \in \mathbb{Z}", "c is an integer"), a bound ("c > 0", "c positive real"), or both.

The input is LaTeX that `spelling.tidy` has normalised: it is on one line, with single spaces and
without dollar signs.
"""

import re
from typing import NamedTuple

# A parameter: c, \alpha or a_1.
_NAME = (
    r"(?:\\(?:alpha|beta|gamma|delta|lambda|mu|theta|ell)|[A-Za-z])"
    r"(?:_\{?\w\}?)?"  # An optional subscript.
    r"(?![A-Za-z(])"  # This excludes the first letter of a word, and the f of "f(x)".
)
_NAME_SEPARATOR = r" ?, ?| and "
# "a, b and c"
_NAMES = rf"(?P<names>{_NAME}(?:(?:{_NAME_SEPARATOR}){_NAME})*)"
_ADJECTIVE = (
    r"(?:arbitrary|fixed|any|some|complex|natural|positive|negative|non-?(?:negative|zero))"
)
# The last word of a description. "arbitrary" counts as a noun too, because of "c is arbitrary".
_NOUN = r"(?:real|rational|integer|constant|number|parameter|arbitrary)s?"
# "a positive real number"
_DESCRIPTION = rf"(?P<description>(?:an? )?(?:(?:{_ADJECTIVE}|{_NOUN}) )*{_NOUN})"
# A comparison with an integer: "> 0", "\geq -1", "\leqslant 2" or "\ne 0".
_COMPARISON = r"(?:[<>]=?|\\(?:[gl]e|ne)q?(?:slant)?) ?-?\d+"
_BOUND = rf"(?P<bound>{_COMPARISON})"
# "\in \mathbb{R}", followed by any *restrictions*, which narrow that set.
_IN_SET = (
    r"\\in ?(?:\\(?:mathbb|mathbf|Bbb) ?)?\{? ?(?P<number_set>[NZQRC])\}?"
    r"(?P<restriction>(?:"
    rf"[_^](?:\{{ ?(?:[-+*0]|{_COMPARISON}) ?\}}|[-+*0])"  # ^+, _0 or _{>0}
    r"| ?\\(?:setminus|backslash) ?\\\{ ?0 ?\\\}"  # \setminus \{0\}
    r")*)"
)
# The text that leads up to a condition, such as ", where " or " (for some ".
_CLAUSE_START = r"(?:[ ,;(]|(?:where|with|for|some|any|and)\b)*"
# A condition must not end within a word. Any spaces, full stops and ")" after it are consumed.
_CLAUSE_END = r"(?=$|[ ,;)])[ .)]*"
# A *clause* is one condition, with the linking words and punctuation around it.
_CLAUSES = [
    re.compile(f"{_CLAUSE_START}{condition}{_CLAUSE_END}")
    for condition in (
        rf"{_NAMES} ?{_IN_SET}",  # a, b \in \mathbb{R}
        rf"{_NAMES} ?{_BOUND}",  # c > 0
        rf"{_NAMES} (?:is |are |being )?{_DESCRIPTION}",  # c is a constant
        rf"{_DESCRIPTION} {_NAMES}(?: ?{_IN_SET}| ?{_BOUND})?",  # integer k > 1
    )
]

# If a description has several of these words, the one that is listed first here gives the set.
_SET_BY_WORD = {"integer": "Z", "natural": "N", "rational": "Q", "complex": "C", "real": "R"}
# Maps a bound to a pattern that finds it, either in a description ("positive") or in the
# restriction of a set (the ^+ of R^+). \le0 has no entry, since we read no word for it. Like every
# explicit comparison, it is found by `_COMPARISON`.
_PATTERN_BY_BOUND = {
    # "non-negative", R_{\ge0} or N_0
    r"\ge0": r"non-?negative|\\ge0|_0",
    # "non-zero", R^*, R \setminus \{0\} or R_{\ne0}
    r"\ne0": r"non-?zero|\*|setminus|backslash|\\ne0",
    # "positive", R^+ or R_{>0}
    ">0": r"positive|\+|>0",
    # "negative", R^- or R_{<0}. The lookbehind excludes "non-negative" and "nonnegative".
    "<0": r"(?<![-n])negative|[_^]-|<0",
}
# R_0^+ and R^+_0 both mean R_{\ge0}. Likewise, R_0^- and R^-_0 both mean R_{\le0}.
_PLUS_WITH_ZERO = re.compile(r"[_^]0[_^]\+|[_^]\+[_^]0")
_MINUS_WITH_ZERO = re.compile(r"[_^]0[_^]-|[_^]-[_^]0")
# What each bound becomes when it is combined with "not 0". For example, ">= 0" becomes "> 0".
_BOUND_WITHOUT_ZERO = {r"\ge0": ">0", ">0": ">0", r"\le0": "<0", "<0": "<0"}

# A place where the conditions may begin.
_POSSIBLE_CUT = re.compile(r"[,; (]|\\text|\\left\(")
# The separators that are stripped from the end of a formula after a cut. They include \cdot,
# because `tidy` mistakes "cx+1 (c > 0)" for a product, and writes "cx+1 \cdot (c > 0)".
_TRAILING_SEPARATORS = re.compile(r"(?:[,;\\ ]|\\cdot)+$")
# LaTeX commands that affect only the appearance. The group captures the content of \text{...}.
_TYPESETTING = re.compile(r"\\(?:text[a-z]*|mbox) ?\{([^{}]*)\}|\\left|\\right|\\ ")
# An inequality, or \in. An equals sign is not included, since a formula may have one.
_RELATION = re.compile(r"[<>]|\\(?:[gl]eq?|neq?|in)(?![a-z])")
# An expression longer than this is not split, since trying every possible cut would be too slow.
_MOST_CHARACTERS = 400


class Formula(NamedTuple):
    """A formula, and the conditions on its parameters."""

    text: str
    """The LaTeX without the conditions."""
    sets: dict[str, str]
    """The number set (N, Z, Q, R or C) of each parameter for which one is given."""
    bounds: set[tuple[str, str]]
    """Pairs of a parameter and a bound, such as ("c", ">0")."""

    @property
    def constrained_names(self) -> set[str]:
        """The parameters that have any condition."""
        return set(self.sets) | {name for name, _ in self.bounds}

    def is_met_by(self, answer: "Formula") -> bool:
        """Return whether an answer's conditions agree with the gold's. `self` is the gold.

        For each parameter that the gold constrains, the answer must give the same bounds. It must
        also give the same number set, or none. Conditions on other parameters are ignored, since
        the question may already imply them.
        """
        for name, number_set in self.sets.items():
            if name in answer.sets and answer.sets[name] != number_set:
                return False
        names = self.constrained_names
        answer_bounds = {(name, bound) for name, bound in answer.bounds if name in names}
        return answer_bounds == self.bounds


def split_conditions(latex: str) -> Formula:
    """Split an expression into a formula and its conditions.

    The expression is split only if everything after the formula can be read as conditions.
    Otherwise the result is the whole expression, with no conditions.
    """
    if len(latex) <= _MOST_CHARACTERS:
        for cut in _POSSIBLE_CUT.finditer(latex):
            head = _TRAILING_SEPARATORS.sub("", latex[: cut.start()])
            if _is_complete_formula(head):
                formula = _with_conditions(head, tail=latex[cut.start() :])
                if formula:
                    return formula
    return Formula(latex, sets={}, bounds=set())


def _is_complete_formula(latex: str) -> bool:
    """Return whether a text could be a whole formula that contains no condition.

    "f(x)=cx" is one. "f(x)=", "f(x" and "cx, c > 0" are not. Nor is a single name such as "c",
    which may be the start of a list of names, as in "c, d > 0".
    """
    if not latex or latex.endswith(("=", "+", "-")) or re.fullmatch(_NAME, latex):
        return False
    opening_brackets = sum(latex.count(bracket) for bracket in "([{")
    closing_brackets = sum(latex.count(bracket) for bracket in ")]}")
    return opening_brackets == closing_brackets and not _RELATION.search(latex)


def _with_conditions(head: str, tail: str) -> Formula | None:
    """Read `tail` as conditions on the formula `head`. Return None if it holds anything else."""
    plain_tail = _TYPESETTING.sub(r" \1 ", tail)  # "\text{for} c" becomes " for  c".
    tail = " ".join(plain_tail.split())
    formula = Formula(head, sets={}, bounds=set())
    while tail:
        clause = _longest_clause(tail)
        if not clause:  # The rest is not a condition, but it may be another solution.
            return _with_further_solutions(formula, tail)
        number_set, bounds = _read_condition(clause.groupdict(default=""))
        for name in re.split(_NAME_SEPARATOR, clause["names"]):
            if not _occurs_in(name, head):
                return None  # The clause is not about a parameter of this formula.
            # A variable may be given a number set, as in "y = x, x \in R", but no bound.
            # "y = x, x > 0" is a ray, so it must not match the line "y = x".
            if bounds and _is_variable(name, head):
                return None
            if number_set:
                formula.sets[name] = number_set
            formula.bounds.update((name, bound) for bound in bounds)
        tail = tail[clause.end() :]
    return formula


def _longest_clause(text: str) -> re.Match[str] | None:
    """Return the longest condition that the text starts with, or None."""
    matches = [pattern.match(text) for pattern in _CLAUSES]
    clauses = [match for match in matches if match]
    return max(clauses, key=lambda clause: clause.end(), default=None)


def _with_further_solutions(first: Formula, tail: str) -> Formula | None:
    """Join a solution that has conditions with the solutions after it, or return None.

    In "f(x) = cx, c > 0, f(x) = 0", `first` is the first solution, and `tail` is ", f(x) = 0".
    """
    left_side, equals_sign, _ = first.text.partition("=")
    is_equation_with_conditions = bool(equals_sign and first.constrained_names)
    if not is_equation_with_conditions or not tail.startswith(","):
        return None
    rest = split_conditions(tail.lstrip(", "))
    # The joined formula has one set of conditions. If both solutions used c, the first solution's
    # conditions on c would wrongly apply to the second too.
    if any(_occurs_in(name, rest.text) for name in first.constrained_names):
        return None
    has_same_left_side = rest.text.startswith(f"{left_side}=")
    if not (has_same_left_side and _is_complete_formula(rest.text)):
        return None
    return Formula(f"{first.text}, {rest.text}", first.sets | rest.sets, first.bounds | rest.bounds)


def _read_condition(groups: dict[str, str]) -> tuple[str, set[str]]:
    """Return the number set ("" for none) and the bounds that one clause states.

    `groups` holds the named groups of a match of `_CLAUSES`. Each pattern has only some of them.
    """
    description = groups.get("description", "")
    restriction = _normalise_bound(groups.get("restriction", ""))
    restriction = _PLUS_WITH_ZERO.sub(r"_\\ge0", restriction)  # "_0^+" becomes "_\ge0".
    restriction = _MINUS_WITH_ZERO.sub(r"_\\le0", restriction)
    number_set = groups.get("number_set") or _set_in_description(description)

    bounds = set()
    for bound, pattern in _PATTERN_BY_BOUND.items():
        if re.search(pattern, description + restriction):
            bounds.add(bound)
    # Add the explicit comparisons, which can be with any integer, as in "k > 1" or Z_{\ge2}.
    for comparison in re.findall(_COMPARISON, groups.get("bound", "") + restriction):
        bounds.add(_normalise_bound(comparison))

    # If the parameter lies on one side of 0, merge "not 0" into that bound. So R_+^* has only the
    # bound ">0". The set N is one-sided by itself, so N^* simply becomes N.
    is_one_sided = number_set == "N" or any(bound in _BOUND_WITHOUT_ZERO for bound in bounds)
    if is_one_sided and r"\ne0" in bounds:
        bounds = {_BOUND_WITHOUT_ZERO.get(bound, bound) for bound in bounds - {r"\ne0"}}

    # Equivalent conditions must give the same result. Here N means the integers from 1, so
    # "positive integer" and "integer >= 1" become N with no bound. The integers from 0, as in
    # "non-negative integer" or N_0, are written as N with the bound >= 0.
    if number_set in ("Z", "N") and bounds & {">0", r"\ge1", r"\ge0"}:
        return "N", bounds - {">0", r"\ge1"}
    return number_set, bounds


def _set_in_description(description: str) -> str:
    for word, number_set in _SET_BY_WORD.items():
        if word in description:
            return number_set
    return ""


def _normalise_bound(bound: str) -> str:
    r"""Return one spelling for a bound: "\geq 0", "\geqslant{0}" and ">= 0" all become "\ge0"."""
    # Remove spaces and braces, and the "q" or "qslant" at the end of a command.
    bound = re.sub(r"[ {}]|q(?:slant)?", "", bound)
    return bound.replace(">=", r"\ge").replace("<=", r"\le")


def _occurs_in(name: str, formula: str) -> bool:
    r"""Return whether a parameter occurs in a formula. The c of \cos does not count."""
    if name.startswith("\\"):
        return name in formula
    without_commands_and_braces = re.sub(r"\\[A-Za-z]+|[{}]", "", formula)
    return re.sub("[{}]", "", name) in without_commands_and_braces


def _is_variable(name: str, formula: str) -> bool:
    """Return whether a name is one of the formula's variables, as opposed to a parameter.

    The variables are x, y and z, and the names on an equation's left side outside of subscripts.
    So n is a variable in "f(n) = 2^n", but a parameter in "a_n = 2^n".
    """
    if name in ("x", "y", "z"):
        return True
    left_side, equals_sign, _ = formula.partition("=")
    if not equals_sign:
        return False
    # Ignoring subscripts lets "a_n = 2^n, n > 0" be split, so that it can match "a_n = 2^n".
    without_subscripts = re.sub(r"_\{?\w+\}?", "", left_side)
    return _occurs_in(name, without_subscripts)
