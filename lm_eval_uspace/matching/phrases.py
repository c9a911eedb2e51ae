"""Find out whether a short answer contains one of its golds.

`paper_match` is the paper's rule, and `careful_match` is ours. The careful rule compares whole
words, and allows other spellings of the same phrase: "Spiderman" matches "Spider-Man", and
"Henry the Eighth" matches "Henry VIII". The search itself is in `phrase_search.py`. This module
adds the check that the answer does not contain the gold merely because the question does.
"""

import re
import string
from collections.abc import Sequence

from lm_eval_uspace.matching.phrase_search import Neighbours, searchable

_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)
# What separates the entries of a list: a comma, semicolon or slash, or a label such as "(b)".
_LIST_SEPARATOR = re.compile(r"[,;/]|\(?\b[a-eA-E1-5][).](?= )")
# Punctuation is dropped when a text is split into words, so a separator is replaced by this word.
_SEPARATOR_WORD = "comma"
# A question that asks for a choice: "Which of these ...", "Who was first: ..." or "Out of ...".
_ASKS_TO_CHOOSE = re.compile(r"\b(?:which|who)\b.*(?:these|following|:)|^(?:of|between|out of)\b")


def paper_form(text: str) -> str:
    """Normalise a text as the paper's rule does: lower case, no punctuation and no articles."""
    text = text.lower().translate(_REMOVE_PUNCTUATION)
    without_articles = re.sub(r"\b(?:a|an|the)\b", " ", text)
    return " ".join(without_articles.split())


def paper_match(text: str, golds: Sequence[str]) -> str | None:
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


def careful_match(text: str, golds: Sequence[str], question: str = "") -> str | None:
    """Return the first gold that the answer contains in whole words, or None.

    Args:
        text: The answer.
        golds: The main gold, followed by its aliases.
        question: If given, a gold does not count where the answer only echoes it from the question.
    """
    answer = searchable(text)
    for index, gold in enumerate(golds):
        occurrences = answer.find(gold)
        if occurrences and question:
            occurrences = _without_echoes(occurrences, gold, question, is_main_gold=index == 0)
        if occurrences:
            return gold
    return None


def _without_echoes(
    occurrences: set[Neighbours], gold: str, question: str, *, is_main_gold: bool
) -> set[Neighbours]:
    """Return the occurrences of a gold in an answer that are not just copied from the question.

    Each occurrence is given as the word before it and the word after it.
    """
    in_question = searchable(question).find(gold)
    if not in_question:
        return occurrences
    if is_offered(gold, question):
        # The answer has to name the gold. It does not choose it if it repeats "Paris or Lyon".
        return {(before, after) for before, after in occurrences if "or" not in (before, after)}
    if not is_main_gold:
        return set()

    # "Who lies in Grant's Tomb?" can only be answered with "Grant". So the main gold counts where
    # it has other neighbours than in the question. An empty neighbour is the text's start or end.
    words_before = {before for before, _ in in_question if before}
    words_after = {after for _, after in in_question if after}
    return {
        (before, after)
        for before, after in occurrences
        if before not in words_before and after not in words_after
    }


def is_offered(gold: str, question: str) -> bool:
    """Return whether the question lists the gold among the things to choose from."""
    marked_question = _LIST_SEPARATOR.sub(f" {_SEPARATOR_WORD} ", question)
    neighbours: set[str] = set()
    for before, after in searchable(marked_question).find(gold):
        neighbours.update((before, after))

    if "or" in neighbours:  # "Paris or Lyon?"
        return True
    is_listed = _SEPARATOR_WORD in neighbours
    if is_listed and re.search(r"\bor\b", question, re.IGNORECASE):  # "Paris, Lyon or Nice?"
        return True
    # "Which of these is larger: Paris, Lyon?" or "Of Paris and Lyon, which is larger?"
    return (is_listed or "and" in neighbours) and bool(_ASKS_TO_CHOOSE.search(question.lower()))
