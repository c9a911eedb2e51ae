"""How much of a gold an answer holds, in words that it did not take from the question."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import pairwise

from lm_eval_uspace.matching import names
from lm_eval_uspace.matching.number_words import with_digits
from lm_eval_uspace.matching.phrases import plain_words

_SMALL_WORDS = (
    "a an the of in on at by to for from with into as and or is are was were be it its his her "
    "their that this s t answer"
)
_TITLES = "sir dame lord lady king queen mr mrs ms dr st saint president"
_IGNORED = frozenset(_SMALL_WORDS.split())
_NO_RIVALS = _IGNORED | frozenset(_TITLES.split())
_LEAST_ALIKE = 0.8
_MOST_SYNONYM_WORDS = 3


def own_words(text: str, question: str) -> list[str]:
    """Those that the question does not have, in any form."""
    asked = set(_content_words(question))
    return [
        word
        for word in _content_words(text)
        if word not in asked and not any(_have_one_stem(word, one) for one in asked)
    ]


def shares(answer: str, golds: Sequence[str], question: str) -> dict[str, float]:
    """For each gold, the share of its words that the answer has, or 0 if it names a rival.

    A word counts once for each gold that has it, so "Republic" is little of "Republic of Chile"
    where the other aliases also say Chile.
    """
    said = set(own_words(answer, question))
    words_of = {gold: own_words(gold, question) for gold in golds}
    weights = Counter(word for words in words_of.values() for word in set(words))
    found = {word for word in weights if any(_are_alike(word, one) for one in said)}
    strangers = {word for word in said if not any(_are_alike(word, one) for one in weights)}
    result = dict.fromkeys(golds, 0.0)
    for gold, words in words_of.items():
        held, missing = found.intersection(words), set(words) - found
        if held and not _has_rival(answer, gold, missing, strangers):
            lost = sum(weights[word] for word in missing)
            result[gold] = 1 - lost / sum(weights[word] for word in set(words))
    return result


def may_be_synonym(answer: str, question: str) -> bool:
    """Whether it adds only a few words to the question, and among them no number or name."""
    own = own_words(answer, question)
    named = _capitalised(answer.strip().partition(" ")[2])
    return len(own) <= _MOST_SYNONYM_WORDS and all(map(str.isalpha, own)) and named.isdisjoint(own)


def _content_words(text: str) -> list[str]:
    words = with_digits(plain_words(names.with_plain_numbers(text)), lone_one=False)
    return [word for word in words if word not in _IGNORED]


def _capitalised(text: str) -> set[str]:
    return set(
        plain_words(" ".join(word for word in re.findall(r"\w+", text) if word[0].isupper()))
    )


def _has_rival(answer: str, gold: str, missing: set[str], strangers: set[str]) -> bool:
    """Whether another number or name stands for the gold's: Jack Charlton for Bobby Charlton."""
    if any(map(_is_number, missing)) and any(map(_is_number, strangers)):
        return True
    rivals = (strangers & _capitalised(answer)) - _NO_RIVALS
    runs = [plain_words(run) for run in re.split(r"[^\w\s'\u2019-]", answer)]
    words = plain_words(gold)
    for side in (1, -1):
        beside_missing = {a for a, b in pairwise(words[::side]) if b in missing} - _IGNORED
        for run in runs:
            if any(a in beside_missing and b in rivals for a, b in pairwise(run[::side])):
                return True
    return False


def _is_number(word: str) -> bool:
    return word[-1].isdigit()


def _have_one_stem(a: str, b: str) -> bool:
    size = max(min(len(a), len(b), 5), 4)
    return a.isalpha() and (a[:size] == b[:size] or _singular(a) == _singular(b))


def _singular(word: str) -> str:
    return word[:-3] + "y" if word.endswith("ies") else word.removesuffix("s")


@lru_cache(maxsize=2**16)
def _are_alike(a: str, b: str) -> bool:
    """Equal but for an ending or a letter or so, as César and Caesar are."""
    if a == b or not (a + b).isalpha():
        return a == b
    if a[:5] == b[:5] or _singular(a) == _singular(b):
        return True
    alike = SequenceMatcher(None, a, b)
    return (
        min(len(a), len(b)) > 4
        and alike.quick_ratio() >= _LEAST_ALIKE
        and alike.ratio() >= _LEAST_ALIKE
    )
