"""Find out whether a short answer contains one of its golds.

`first_gold_by_paper_rule` is the paper's rule. Our careful rule uses `contains_gold`, which
compares whole words and allows other spellings of the same phrase: "Spiderman" matches
"Spider-Man", and "Henry the Eighth" matches "Henry VIII". The search itself is in
`phrase_search.py`. This module adds `is_echo`, which detects an answer that contains a gold only
because it repeats the question.
"""

import re
import string
from collections.abc import Sequence

from lm_eval_uspace.matching.phrase_search import searchable

_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)


def paper_form(text: str) -> str:
    """Normalise a text as the paper's rule does: lower case, no punctuation and no articles."""
    text = text.lower().translate(_REMOVE_PUNCTUATION)
    without_articles = re.sub(r"\b(?:a|an|the)\b", " ", text)
    return " ".join(without_articles.split())


def first_gold_by_paper_rule(text: str, golds: Sequence[str]) -> str | None:
    """Return the first gold that is a substring of the answer once both are normalised, or None.

    As in the authors' code, a gold such as "%" is normalised to nothing, and matches any answer.
    """
    answer = paper_form(text)
    for gold in golds:
        if paper_form(gold) in answer:
            return gold
    return None


def has_words(text: str) -> bool:
    """Return whether a text has any letter or digit."""
    return any(character.isalnum() for character in text)


def contains_gold(text: str, gold: str) -> bool:
    """Return whether a text contains a gold in whole words, in any spelling."""
    # `find` returns the set of the gold's occurrences.
    return bool(searchable(text).find(gold))


def golds_in(text: str, golds: Sequence[str]) -> list[str]:
    """Return the golds that a text contains, in the order of `golds`."""
    return [gold for gold in golds if contains_gold(text, gold)]


def is_echo(text: str, gold: str, question: str, *, is_main_gold: bool) -> bool:
    """Return whether an answer may contain a gold only because it repeats the question.

    An item's first gold is its *main gold*, and the others are aliases. An alias that also occurs
    in the question is always an echo.

    The main gold is treated more leniently, because the answer cannot avoid it. It is an echo only
    if every occurrence in the answer has the same preceding or following word as in the question.
    Take the question "Who lies in Grant Park?" with the main gold "Grant". The answer "Nobody lies
    in Grant Park" is an echo, but "It is Grant" is not.
    """
    in_question = searchable(question).find(gold)
    if not in_question:
        return False
    if not is_main_gold:
        return True
    # `find` gives each occurrence as (word before, word after), with "" at the text's start or end.
    words_before = {before for before, _ in in_question if before}
    words_after = {after for _, after in in_question if after}
    occurrences = searchable(text).find(gold)
    return all(before in words_before or after in words_after for before, after in occurrences)
