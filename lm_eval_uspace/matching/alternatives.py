"""Read a question that offers alternatives, such as "Which is larger, Mars or Venus?".

A wrong answer to such a question often names the gold too, as in "Mars is larger than Venus". The
careful rule therefore looks for the *rivals*, which are the offered alternatives that are not the
gold. These questions have no lettered options, and are graded as short answers. An *entry* is the
text of one alternative in the question's list, such as "Mars".
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from lm_eval_uspace.matching import phrases, words

# "Or" in English, German, Russian, Korean, Chinese and Japanese.
_OR_WORD = r"\b(?:or|versus|vs|oder|или|또는|아니면)\b|还是|還是|それとも"
# Korean, Japanese and Chinese also offer a choice as "of A and B, which ...?". This matches their
# "and" if "among" (중), "which" (どちら, 哪) or "who" (谁) follows later.
_AND_IN_A_CHOICE = r"[와과](?= [^?]* 중)|と(?=.*どちら)|[和与](?=.*[哪谁])"
_OR = f"{_OR_WORD}|{_AND_IN_A_CHOICE}"
# The other separators between the entries of a list. The pattern has three branches:
# - a semicolon, a question mark, a line break or a CJK comma (U+FF0C is the full-width comma);
# - a comma, colon or slash, unless a digit follows, as in 1,000, 10:30 and 1/2;
# - a list label before a space, such as "(b)", "b)" or "2.".
_SEPARATOR = r"[;?\n、\uff0c]|[,:/](?!\d)|\(?\b[a-e1-5][).](?= )"
# A *joiner* stands between two entries. It is either an "or" with an optional comma before it,
# which the group `word` captures, or a separator.
_JOINER = re.compile(rf"(?P<word>(?:, ?)?(?:{_OR}))|{_SEPARATOR}", re.IGNORECASE)
# A question that asks for a choice without needing "or". In such a question, "and" is read as "or".
_ASKS_TO_CHOOSE = re.compile(
    r"\b(?:which|who)\b.*(?:these|following|:)"  # "Which of these ...", or "Who won: Ali, Bo?"
    r"|^(?:of|between|out of)\b"  # "Out of Mars and Venus, ..."
    r"|\b(?:options|choices):",  # "Options: Mars, Venus"
    re.IGNORECASE,
)
_QUESTION_WORD = re.compile(r"\b(?:what|which|whom?|whose|when|where|how)\b", re.IGNORECASE)
# *Small words* are function words, which do not tell one alternative from another.
_SMALL_WORD_LIST = (
    "a an the of in on at by to for from with as is are was were it he she they either"
)
_SMALL_WORDS = frozenset(_SMALL_WORD_LIST.split())
# One word. `words.UNSPACED_RANGES` holds the character ranges of Thai, Japanese and Chinese.
_WORD = re.compile(
    r"[\u30a1-\u30fc]+"  # A run of katakana,
    rf"|[{words.UNSPACED_RANGES}]"  # or one character of a script that has no spaces,
    rf"|[^\W{words.UNSPACED_RANGES}]+"  # or a run of any other letters and digits,
    r"(?:['.-]\w+|[,:/]\d+)*"  # with any inner punctuation, as in O'Neill and 1,000.
)
# More words than this between two commas are a clause, and not an entry of a list.
_MOST_WORDS_IN_ENTRY = 4
# A comparative, such as "larger" or "more people". Other words in -er, such as "river", also match.
_COMPARATIVE = re.compile(r"\b(?:(?:more|less|fewer) \w+|\w{3,}er|worse)\b", re.IGNORECASE)


def is_listed_in_question(gold: str, question: str) -> bool:
    """Return whether the question lists the gold among its alternatives."""
    return any(_overlap(entry, gold) for entry in _alternatives(question, gold))


def rival_names(golds: Sequence[str], question: str) -> list[str]:
    """Return the names by which an answer may refer to a rival.

    The rival "Isaac Newton" gives "Isaac Newton", "Isaac" and "Newton". A name that is part of a
    gold is left out. The list is empty unless the question's text mentions a gold and offers
    alternatives.
    """
    golds_in_question = phrases.golds_in(question, golds)
    if not golds_in_question:
        return []
    names = []
    # The first gold is passed only as a guide to how many words an entry has.
    for entry in _alternatives(question, golds_in_question[0]):
        if not any(_overlap(entry, gold) for gold in golds_in_question):
            names.append(entry)
            names += [word for word in entry.split() if word[0].isupper()]
    # A rival can share a word with a gold, as "John Adams" does with "John Tyler". Drop that word.
    return [name for name in names if not any(_contains(gold, name) for gold in golds)]


def _overlap(entry: str, gold: str) -> bool:
    """Return whether one text contains the other, as "Pacific Ocean" contains "Pacific"."""
    return _contains(entry, gold) or _contains(gold, entry)


def _contains(text: str, phrase: str) -> bool:
    """Return whether a text contains a phrase, which is matched in the same way as a gold."""
    return phrases.contains_gold(text, phrase)


def wins_comparison(
    text: str, golds: Sequence[str], rivals: Sequence[str], question: str
) -> bool | None:
    """Return True if the gold is the X of "X is larger than Y", and False if a rival is.

    Returns:
        None unless the text compares a gold and a rival, using the question's own comparative. If
        the question asks which is larger, "Mars is smaller than Venus" gives None.
    """
    sides = re.split(r"\bthan\b", text)
    if len(sides) != 2:
        return None
    winner, loser = sides
    in_answer = set(_COMPARATIVE.findall(winner.lower()))
    in_question = set(_COMPARATIVE.findall(question.lower()))
    # A name such as Jupiter also ends in -er, so words that occur in a gold or a rival are dropped.
    names_text = " ".join([*golds, *rivals]).lower()
    shared_comparatives = [word for word in in_answer & in_question if word not in names_text]
    if not shared_comparatives:
        return None

    gold_wins = _mentions_any(winner, golds) and _mentions_any(loser, rivals)
    rival_wins = _mentions_any(winner, rivals) and _mentions_any(loser, golds)
    if gold_wins == rival_wins:  # The text supports both readings, or neither.
        return None
    return gold_wins


def _mentions_any(text: str, names: Sequence[str]) -> bool:
    """Return whether the text contains any of these names, matched in the same way as golds."""
    return bool(phrases.golds_in(text, names))


def _alternatives(question: str, gold: str) -> list[str]:
    """Return the alternatives that a question lists: "Is it tin or lead?" gives tin and lead.

    The question is cut at each "or" and separator, and the words next to each cut are taken. So the
    result may also have words that only happen to stand near a comma. If no punctuation or
    capitalised name shows where an entry ends, it is given as many words as the gold has.
    """
    if _ASKS_TO_CHOOSE.search(question):
        question = re.sub(r"\band\b", "or", question)
    elif not re.search(_OR, question, re.IGNORECASE):
        return []
    gold_length = len(_WORD.findall(gold))
    # A repeated word, such as "planet" in "the planet Mars or the planet Venus", does not
    # distinguish the alternatives, so it is skipped.
    word_counts = Counter(_WORD.findall(question.lower()))
    skipped = _SMALL_WORDS | {word for word, count in word_counts.items() if count > 1}
    joiners = list(_JOINER.finditer(question))
    # The pieces are the texts between the joiners. `split` also returns each joiner's group `word`,
    # as in ["tin ", "or", " lead"], and `[::2]` drops those.
    pieces = _JOINER.split(question)[::2]

    entries = []
    for index, joiner in enumerate(joiners):
        left = _WORD.findall(pieces[index])
        right = _WORD.findall(pieces[index + 1])
        joiner_is_or = bool(joiner["word"])
        if joiner_is_or:
            entries.append(_last_entry(left, gold_length, skipped))
            entries.append(_first_entry(right, gold_length, skipped))
        elif _looks_like_entry(right):  # "tin", after the comma in "Is it iron, tin or lead?"
            entries.append(right)
            # "Is it iron" ends in an entry too, but a question such as "Which is bigger" does not.
            if not _has_question_word(left):
                entries.append(_last_entry(left, gold_length, skipped))
    return [" ".join(entry) for entry in entries if entry]


def _looks_like_entry(piece: list[str]) -> bool:
    """Return whether the words after a separator are an entry, as opposed to a clause."""
    return 0 < len(piece) <= _MOST_WORDS_IN_ENTRY and not _has_question_word(piece)


def _has_question_word(piece: list[str]) -> bool:
    return bool(_QUESTION_WORD.search(" ".join(piece)))


def _last_entry(piece: list[str], gold_length: int, skipped: frozenset[str]) -> list[str]:
    """Return the entry that a list of words ends with. This mirrors `_first_entry`."""
    entry_backwards = _first_entry(piece[::-1], gold_length, skipped)
    return entry_backwards[::-1]


def _first_entry(piece: list[str], gold_length: int, skipped: frozenset[str]) -> list[str]:
    """Return the entry that a list of words starts with, after any `skipped` words.

    The entry has `gold_length` words, or more if it starts with a longer capitalised name.
    """
    # If skipping would leave no word, nothing is skipped.
    content = list(dropwhile(lambda word: word.lower() in skipped, piece)) or piece
    name = list(takewhile(lambda word: word[0].isupper(), content))
    entry = content[: max(len(name), gold_length)]
    # Drop small words at the end. For example, `_last_entry` passes "Is Mars" as ["Mars", "Is"],
    # and the capital letter makes "Is" look like part of the name.
    while entry and entry[-1].lower() in _SMALL_WORDS:
        entry.pop()
    return entry
