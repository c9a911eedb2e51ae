"""Find out whether a short answer contains one of its golds.

`first_gold_by_paper_rule` is the paper's rule. Our careful rule uses `contains_gold`, which
compares whole words and allows other spellings of the same phrase: "Spiderman" matches
"Spider-Man", and "Henry the Eighth" matches "Henry VIII". `is_echo` detects an answer that
contains a gold only because it repeats the question.
"""

import re
import string
from collections.abc import Sequence

from lm_eval_uspace.matching.phrase_search import Neighbours, searchable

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


def _occurrences(text: str, gold: str) -> set[Neighbours]:
    """Return a pair (previous word, next word) for each place where a text contains a gold.

    A word is "" if the gold is at the text's start or end.
    """
    return searchable(text).find(gold)


def contains_gold(text: str, gold: str) -> bool:
    """Return whether a text contains a gold, or another spelling of it, in whole words."""
    return bool(_occurrences(text, gold))


def golds_in(text: str, golds: Sequence[str]) -> list[str]:
    """Return the golds that a text contains, in the order of `golds`."""
    return [gold for gold in golds if contains_gold(text, gold)]


def is_echo(text: str, gold: str, question: str, *, is_main_gold: bool) -> bool:
    """Return whether an answer may contain a gold only because it repeats the question.

    `text` is the answer, and must contain `gold`. There is no echo unless the question contains the
    gold too. If it does, the result depends on whether `gold` is an alias or the main gold.

    An alias always counts as an echo, because a right answer can name the main gold instead.

    A right answer may have to repeat the main gold. That is an echo only if each occurrence in the
    answer has the same previous or next word as an occurrence in the question. Take the question
    "Who lies in Grant Park?" with the main gold "Grant". The answer "Nobody lies in Grant Park" is
    an echo, but "It is Grant" is not.
    """
    in_question = _occurrences(question, gold)
    if not in_question:
        return False
    if not is_main_gold:
        return True
    words_before = {before for before, _ in in_question if before}
    words_after = {after for _, after in in_question if after}
    in_answer = _occurrences(text, gold)
    return all(before in words_before or after in words_after for before, after in in_answer)
