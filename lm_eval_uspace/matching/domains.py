"""A formula apart from what follows it on its parameters, as in "f(x) = cx, where c > 0"."""

import re
from typing import NamedTuple

_NAME = r"(?:\\(?:alpha|beta|gamma|delta|lambda|mu|theta|ell)|[A-Za-z])(?:_\{?\w\}?)?(?![A-Za-z(])"
_NAMES = rf"(?P<names>{_NAME}(?:(?: ?, ?| and ){_NAME})*)"
_QUALITY = r"(?:arbitrary|fixed|any|some|complex|natural|positive|negative|non-?(?:negative|zero))"
_NOUN = r"(?:real|rational|integer|constant|number|parameter|arbitrary)s?"
_WORDS = rf"(?P<words>(?:an? )?(?:(?:{_QUALITY}|{_NOUN}) )*{_NOUN})"
_COMPARISON = r"(?:[<>]=?|\\(?:[gl]e|ne)q?(?:slant)?) ?-?\d+"
_SET = (
    r"\\in ?(?:\\(?:mathbb|mathbf|Bbb) ?)?\{? ?(?P<set>[NZQRC])\}?"
    rf"(?P<part>(?:[_^](?:\{{ ?(?:[-+*0]|{_COMPARISON}) ?\}}|[-+*0])"
    r"| ?\\(?:setminus|backslash) ?\\\{ ?0 ?\\\})*)"
)
_BOUND = rf"(?P<bound>{_COMPARISON})"
_LEAD = r"(?:[ ,;(]|(?:where|with|for|some|any|and)\b)*"
_CLAUSES = [
    re.compile(rf"{_LEAD}{clause}(?=$|[ ,;)])[ .)]*")
    for clause in (
        rf"{_NAMES} ?{_SET}",
        rf"{_NAMES} ?{_BOUND}",
        rf"{_NAMES} (?:is |are |being )?{_WORDS}",
        rf"{_WORDS} {_NAMES}(?: ?{_SET}| ?{_BOUND})?",
    )
]
_SETS = {"integer": "Z", "natural": "N", "rational": "Q", "complex": "C", "real": "R"}
_SIGNS = {
    r"non-?negative|\\ge0|_0": r"\ge0",
    r"non-?zero|\*|setminus|backslash|\\ne0": r"\ne0",
    r"positive|(?<!_0\^)\+|>0": ">0",
    r"(?<![-n])negative|-$|<0": "<0",
}
_RELATION = re.compile(r"[<>]|\\(?:[gl]eq?|neq?|in)(?![a-z])")
_MOST_CHARACTERS = 400


class Formula(NamedTuple):
    text: str
    sets: dict[str, str]
    """The kind of number, as N, Z, Q, R or C, of each parameter for which one is given."""
    bounds: set[tuple[str, str]]
    """A parameter, and a condition such as `>0`."""

    def is_met_by(self, answer: "Formula") -> bool:
        """Where a gold is silent on a parameter, an answer may say what the problem implies.

        It may leave out the kind of number, but neither change it nor drop or add a bound.
        """
        stated = {*self.sets, *(name for name, _ in self.bounds)}
        same_sets = all(answer.sets.get(name, own) == own for name, own in self.sets.items())
        return same_sets and self.bounds == {one for one in answer.bounds if one[0] in stated}


def split(latex: str) -> Formula:
    """Of a tidy expression. It is kept whole unless all that follows the formula is understood."""
    if len(latex) <= _MOST_CHARACTERS:
        for cut in re.finditer(r"[,; (]|\\text|\\left\(", latex):
            head = re.sub(r"(?:[,;\\ ]|\\cdot)+$", "", latex[: cut.start()])
            if _is_formula(head) and (found := _with_domain(head, latex[cut.start() :])):
                return found
    return Formula(latex, {}, set())


def _is_formula(head: str) -> bool:
    is_closed = sum(map(head.count, "([{")) == sum(map(head.count, ")]}"))
    is_whole = head and head[-1] not in "=+-" and not re.fullmatch(_NAME, head)
    return bool(is_closed and is_whole) and not _RELATION.search(head)


def _with_domain(head: str, tail: str) -> Formula | None:
    tail = re.sub(r"\\(?:text[a-z]*|mbox) ?\{([^{}]*)\}|\\left|\\right|\\ ", r" \1 ", tail)
    tail = " ".join(tail.split())
    formula = Formula(head, {}, set())
    while tail:
        clauses = [found for one in _CLAUSES if (found := one.match(tail))]
        if not clauses:
            return _with_next(formula, tail)
        clause = max(clauses, key=lambda one: one.end())
        kind, bounds = _meaning(clause.groupdict(""))
        for name in re.split(r" ?, ?| and ", clause["names"]):
            if not _stands_in(name, head) or (bounds and _is_variable(name, head)):
                return None
            formula.sets.update({name: kind} if kind else {})
            formula.bounds.update((name, bound) for bound in bounds)
        tail = tail[clause.end() :]
    return formula


def _with_next(first: Formula, tail: str) -> Formula | None:
    """A domain within a list of solutions, as in "f(x) = cx, c > 0, f(x) = 0"."""
    named = {*first.sets, *(name for name, _ in first.bounds)}
    subject, is_equation, _ = first.text.partition("=")
    if not (named and is_equation and tail.startswith(",")):
        return None
    rest = split(tail.lstrip(", "))
    # A parameter that stands in both would take the first one's domain along.
    is_apart = not any(_stands_in(name, rest.text) for name in named)
    if not (is_apart and rest.text.startswith(f"{subject}=") and _is_formula(rest.text)):
        return None
    return Formula(f"{first.text}, {rest.text}", first.sets | rest.sets, first.bounds | rest.bounds)


def _meaning(clause: dict[str, str]) -> tuple[str, set[str]]:
    """The kind of number, if any, and the bounds."""
    words = clause.get("words", "")
    kind = clause.get("set") or next((one for word, one in _SETS.items() if word in words), "")
    said = words + _plain(clause.get("part", ""))
    bounds = {bound for sign, bound in _SIGNS.items() if re.search(sign, said)}
    compared = re.findall(_COMPARISON, clause.get("bound", "") + clause.get("part", ""))
    bounds |= set(map(_plain, compared))
    if kind in ("Z", "N") and bounds & {">0", r"\ge1", r"\ge0"}:
        return "N", bounds - {">0", r"\ge1"}
    return kind, bounds


def _plain(bound: str) -> str:
    bound = re.sub(r"[ {}]|q(?:slant)?", "", bound)
    return bound.replace(">=", r"\ge").replace("<=", r"\le")


def _stands_in(name: str, formula: str) -> bool:
    if name.startswith("\\"):
        return name in formula
    return re.sub("[{}]", "", name) in re.sub(r"\\[A-Za-z]+|[{}]", "", formula)


def _is_variable(name: str, formula: str) -> bool:
    """A bound on one of these makes another answer, as a ray is no line."""
    subject = re.sub(r"_\{?\w+\}?", "", formula.partition("=")[0]) if "=" in formula else ""
    return name in ("x", "y", "z") or _stands_in(name, subject)
