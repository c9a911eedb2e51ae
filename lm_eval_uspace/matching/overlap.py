"""Measure how much of a gold an answer contains, when it does not contain all of it.

An answer that the string rule rejects can go to the judge. This module's measure then chooses which
of the item's golds the judge is shown: the one that the answer overlaps most. The default judge
also accepts a paraphrase more readily if the overlap is larger.

Words that occur in the question are ignored, since an answer can repeat them without knowing
anything. *Stop words*, such as "the" and "of", are ignored too. Words are compared in the
*normalised* form that `plain_words` gives: in lower case, and without punctuation.
"""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import pairwise

from lm_eval_uspace.matching import names
from lm_eval_uspace.matching.number_words import with_digits
from lm_eval_uspace.matching.words import plain_words

# "s" and "t" are listed because "it's" and "don't" are split into words at the apostrophe.
# "answer" is listed because of phrases such as "The answer is".
_STOP_WORD_LIST = (
    "a an the of in on at by to for from with into as and or is are was were be it its his her "
    "their that this s t answer"
)
_TITLE_LIST = "sir dame lord lady king queen mr mrs ms dr st saint president"
_STOP_WORDS = frozenset(_STOP_WORD_LIST.split())
_TITLES = frozenset(_TITLE_LIST.split())
# Matches punctuation that separates two names, such as a comma. Apostrophes (\u2019 is the curly
# one) and hyphens are excluded, since they occur within names such as "O'Neill" and "Jean-Paul".
_NAME_BREAK = re.compile(r"[^\w\s'\u2019-]")

# Two words are treated as forms of one word if they start with the same 5 letters, as "invented"
# and "inventor" do.
_STEM_LETTERS = 5
# The comparison with the question's words (`_shares_stem`) also accepts a word of 4 letters as a
# stem, so that "play" matches "player". The comparison of an answer with a gold does not.
_SHORT_STEM_LETTERS = 4
# Two words are treated as spellings of one word if both have at least this many letters, and
# difflib's similarity ratio (0 to 1) is at least this high.
_MIN_LETTERS_FOR_SIMILARITY = 5
_MIN_SIMILARITY = 0.8
# An answer can be a synonym of the gold only if it has at most this many words that are not in the
# question.
_MAX_SYNONYM_WORDS = 3


def words_beyond_question(text: str, question: str) -> list[str]:
    """Return the words that a text adds to the question, other than stop words.

    Another form of a word in the question, such as its plural, is left out too. A number is left
    out only if the question has exactly that number.
    """
    question_words = set(_content_words(question))
    return [
        word
        for word in _content_words(text)
        if word not in question_words and not _shares_stem(word, question_words)
    ]


def gold_word_shares(answer: str, golds: Sequence[str], question: str) -> dict[str, float]:
    """Return, for each gold, the weighted share of its words that the answer has.

    A word's weight is the number of golds that have it. With the golds "Republic of Chile" and
    "Chile", "republic" weighs 1 and "chile" weighs 2, so the answer "Republic" has 1/3 of the first
    gold. The share is 0 if the answer replaces a name or number in the gold, for example if the
    answer is "Jack Charlton" and the gold is "Bobby Charlton".
    """
    answer_words = set(words_beyond_question(answer, question))
    words_by_gold = {gold: set(words_beyond_question(gold, question)) for gold in golds}
    weights: Counter[str] = Counter()
    for gold_words in words_by_gold.values():
        weights.update(gold_words)
    all_gold_words = set(weights)

    # The golds' words that the answer has, and the answer's words that no gold has.
    matched_words = {word for word in all_gold_words if _is_like_any(word, answer_words)}
    extra_words = {word for word in answer_words if not _is_like_any(word, all_gold_words)}

    share_by_gold = {}
    for gold, gold_words in words_by_gold.items():
        missing_words = gold_words - matched_words
        # This is also False if the gold has no words beyond the question, and so no weight at all.
        has_any_word = bool(gold_words & matched_words)
        if not has_any_word or _has_substitute(answer, gold, missing_words, extra_words):
            share_by_gold[gold] = 0.0
        else:
            missing_weight = sum(weights[word] for word in missing_words)
            total_weight = sum(weights[word] for word in gold_words)
            share_by_gold[gold] = 1 - missing_weight / total_weight
    return share_by_gold


def may_be_synonym(answer: str, question: str) -> bool:
    """Return whether an answer could be another term for the gold, as "car" is for "automobile".

    It could be if it adds only a few words to the question, and none is a number or a name.
    """
    added_words = words_beyond_question(answer, question)
    if len(added_words) > _MAX_SYNONYM_WORDS or not all(word.isalpha() for word in added_words):
        return False
    # A capitalised word is taken to be a name, unless it is the first word of the answer.
    _, _, after_first_word = answer.strip().partition(" ")
    return _capitalised_words(after_first_word).isdisjoint(added_words)


def _content_words(text: str) -> list[str]:
    """Return the normalised words of a text, with numbers as digits and without stop words."""
    words = plain_words(names.with_plain_numbers(text))
    # "twenty one" becomes "21", but "one" alone is not converted, since it is often a pronoun.
    words = with_digits(words, convert_lone_one=False)
    return [word for word in words if word not in _STOP_WORDS]


def _capitalised_words(text: str) -> set[str]:
    """Return the normalised form of each word that starts with a capital."""
    capitalised = [word for word in re.findall(r"\w+", text) if word[0].isupper()]
    return set(plain_words(" ".join(capitalised)))


def _has_substitute(answer: str, gold: str, missing_words: set[str], extra_words: set[str]) -> bool:
    """Return whether the answer replaces a number or a name in the gold with a different one.

    If the gold is "Bobby Charlton", the answer "Jack Charlton" does so. "Sir Charlton" does not,
    because "Sir" is a title.

    Args:
        missing_words: The gold's words that the answer lacks.
        extra_words: The answer's words that no gold has.
    """
    if _has_number(missing_words) and _has_number(extra_words):
        return True

    # Collect the gold's words that are next to a missing word. If "bobby" is missing from "Bobby
    # Charlton", then "charlton" goes into `after_missing`.
    before_missing = set()
    after_missing = set()
    for left, right in pairwise(plain_words(gold)):
        if right in missing_words and left not in _STOP_WORDS:
            before_missing.add(left)
        if left in missing_words and right not in _STOP_WORDS:
            after_missing.add(right)

    # Look in the answer for another name in the missing word's position: "Jack" before "Charlton".
    other_names = (extra_words & _capitalised_words(answer)) - _TITLES
    # The two must not be separated by punctuation, as they are in the list "Jack, Charlton".
    for phrase in _NAME_BREAK.split(answer):
        for left, right in pairwise(plain_words(phrase)):
            if left in before_missing and right in other_names:
                return True
            if left in other_names and right in after_missing:
                return True
    return False


def _has_number(words: set[str]) -> bool:
    # `_content_words` writes a number that is part of a name with the prefix "nr": "Henry VIII"
    # becomes "henry nr8". Testing the last character finds both "8" and "nr8".
    return any(word[-1].isdigit() for word in words)


def _shares_stem(word: str, other_words: set[str]) -> bool:
    """Return whether any of the other words is another form of this one.

    A word with a digit has no other forms: 19450 is not a form of 1945.
    """
    if not word.isalpha():
        return False
    for other in other_words:
        shorter_length = min(len(word), len(other))
        stem_length = _STEM_LETTERS if shorter_length >= _STEM_LETTERS else _SHORT_STEM_LETTERS
        if word[:stem_length] == other[:stem_length] or _singular(word) == _singular(other):
            return True
    return False


def _singular(word: str) -> str:
    """Remove a plural ending, so that "cats" matches "cat", which is too short for a stem."""
    if word.endswith("ies"):
        return word.removesuffix("ies") + "y"
    return word.removesuffix("s")


def _is_like_any(word: str, other_words: set[str]) -> bool:
    return any(_are_alike(word, other) for other in other_words)


@lru_cache(maxsize=2**16)
def _are_alike(first: str, second: str) -> bool:
    """Return whether two words differ only in ending or in spelling, like "cesar", "caesar"."""
    if first == second:
        return True
    if not (first.isalpha() and second.isalpha()):
        return False
    if first[:_STEM_LETTERS] == second[:_STEM_LETTERS] or _singular(first) == _singular(second):
        return True
    if min(len(first), len(second)) < _MIN_LETTERS_FOR_SIMILARITY:
        return False
    matcher = SequenceMatcher(a=first, b=second)
    # `quick_ratio` is a cheap upper bound on `ratio`.
    return matcher.quick_ratio() >= _MIN_SIMILARITY and matcher.ratio() >= _MIN_SIMILARITY
