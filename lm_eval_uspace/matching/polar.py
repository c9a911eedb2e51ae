"""Read the answer to a yes-or-no question, which linguists call a *polar* question.

Searching such an answer for its gold does not work: "Yes, it has no factors" contains "no". So the
careful rule reads which of the two the answer says, and takes true for yes and false for no.
"""

import re

from lm_eval_uspace.matching import words

# In English, Korean, Chinese and Japanese.
_YES_WORDS = ("yes", "true", "네", "예", "是", "是的", "对", "はい")
_NO_WORDS = ("no", "false", "아니요", "아니오", "否", "不是", "不", "いいえ")
_MEANS_YES = dict.fromkeys(_YES_WORDS, True) | dict.fromkeys(_NO_WORDS, False)

# LaTeX's commands, Markdown's marks and quotation marks.
_MARKUP = re.compile(r"\\\w+|[*_`$\"{}\u201c\u201d]")
# The question's "Yes or no?", which an answer may repeat before it answers.
_REPEATED_INSTRUCTION = re.compile(r"\b(?:yes or no|true or false)[:?]")
# A yes or a no, as in "yes, it is", "the answer is no." or "that is not true".
_YES_OR_NO = re.compile(
    rf"""
    (?P<negation>(?:\bnot|n['\u2019]t)\ )?
    \b(?P<word>{"|".join(_MEANS_YES)})
    # The word must stand by itself, unlike the "no" of "no factors", "no-one" or "the No. 1".
    (?<!\w\ no(?=\.\ \d))
    # So the end, punctuation, "is" in Korean or Japanese, or a new clause must follow.
    # After "yes", any word may.
    (?=\ *(?:$|[^\w\ -])|\ -|입니다|です|(?<=yes)\s
       |\ (?:it|the|they|he|she|i|there|this|because|since|as|but|and|or)\b)
    """,
    re.VERBOSE,
)
# Words after which a yes or no in the same clause is not asserted: "if yes" or "some say no".
_DISTANCING = re.compile(
    r"\b(?:if|whether|unless|(?:cannot|can['\u2019]t|not) (?:say|tell|sure)|some|many)\b[^.,;:\n]*$"
)
# How many characters before a yes or no are searched for `_DISTANCING`.
_DISTANCING_REACH = 60
# "Which band ...?" can have the gold Yes, and is no polar question.
# The question word starts a line or a sentence, or is its second word, as in "In which year".
_OPEN_QUESTION = re.compile(
    r"(?:^|\n|\. )(?:\w+ )?(?:what|which|whom?|whose|name)\b", re.IGNORECASE
)
# What makes a question polar even so: a clause that starts with a verb, or a word such as "true".
_POLAR_QUESTION = re.compile(
    r"(?:^|[,.:?\n]\s*)(?:is|are|was|were|do|does|did|can|could|has|have|had|will|would|should)\b"
    r"|\b(?:yes|true|whether)\b",
    re.IGNORECASE,
)


def expects_yes_or_no(main_gold: str, question: str) -> bool | None:
    """Return True if the right answer is yes, False if it is no, and None for other questions.

    `main_gold` is the item's first gold.
    """
    if _OPEN_QUESTION.search(question) and not _POLAR_QUESTION.search(question):
        return None
    # `fold` makes the gold lower case. A gold that is neither a yes nor a no gives None.
    return _MEANS_YES.get(words.fold(main_gold).strip(" ."))


def stated_yes_or_no(text: str) -> set[bool]:
    """Return what an answer says: True for a yes, False for a no, both, or neither."""
    # `fold` makes the text lower case, and removes accents.
    text = _MARKUP.sub("", words.fold(text))
    text = _REPEATED_INSTRUCTION.sub("", text)
    stated = set()
    for match in _YES_OR_NO.finditer(text):
        if _DISTANCING.search(text, max(0, match.start() - _DISTANCING_REACH), match.start()):
            continue
        means_yes = _MEANS_YES[match["word"]]
        stated.add(not means_yes if match["negation"] else means_yes)
    return stated
