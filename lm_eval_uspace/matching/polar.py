"""Read the answer to a yes-or-no question, which linguists call a *polar* question.

Searching such an answer for its gold does not work: "Yes, it has no factors" contains "no". So the
`careful` grading rule works out whether the answer says yes or no. The word "true" means yes, and
"false" means no.
"""

import re

from lm_eval_uspace.matching import words

# In English, Korean, Chinese and Japanese.
_YES_WORDS = ("yes", "true", "네", "예", "是", "是的", "对", "はい")
_NO_WORDS = ("no", "false", "아니요", "아니오", "否", "不是", "不", "いいえ")
_MEANS_YES = dict.fromkeys(_YES_WORDS, True) | dict.fromkeys(_NO_WORDS, False)

# LaTeX commands and delimiters, Markdown's emphasis marks, and straight or curly double quotes.
_MARKUP = re.compile(r"\\\w+|[*_`$\"{}\u201c\u201d]")
# The question's "Yes or no?", which an answer may repeat before it answers.
_REPEATED_INSTRUCTION = re.compile(r"\b(?:yes or no|true or false)[:?]")
# A yes or a no, as in "yes, it is", "the answer is no." or "that is not true".
# U+2019 is the curly apostrophe.
_YES_OR_NO = re.compile(
    rf"""
    (?P<negation>(?:\bnot|n['\u2019]t)\ )?
    \b(?P<word>{"|".join(_MEANS_YES)})
    # One of these must follow the word. This rejects "no factors" and "no-one".
    (?=
        \ *(?:$|[^\w\ -])  # The end of the text or line, or punctuation other than a hyphen.
        |\ -               # A dash, as in "no - it is odd".
        |입니다|です        # "is" in Korean or Japanese.
        |(?<=yes)\s        # Any white space after "yes", which unlike "no" never qualifies a noun.
        # The first word of a new clause, as in "no it is not".
        |\ (?:it|the|they|he|she|i|there|this|because|since|as|but|and|or)\b
    )
    """,
    re.VERBOSE,
)
# A "no." between a word and a digit abbreviates "number", as in "the no. 1".
_NO_AS_NUMBER = re.compile(r"(?<=\w )no\. \d")
# After one of these words, a yes or no is not the model's own answer: "if yes", "some say no".
# The pattern is searched for in the text before the yes or no. Its final `[^.,;:\n]*$` allows none
# of those separators in between, so that the word must be in the same clause as the yes or no.
_DISTANCING = re.compile(
    r"\b(?:if|whether|unless|(?:cannot|can['\u2019]t|not) (?:say|tell|sure)|some|many)\b[^.,;:\n]*$"
)
# How many characters before a yes or no are searched for `_DISTANCING`.
_DISTANCING_REACH = 60
# A question with a word such as "which" is open, not polar. Its gold can still be "Yes", which is
# also the name of a band. The word must be first or second in a line or sentence: "In which year".
_OPEN_QUESTION = re.compile(
    r"(?:^|\n|\. )(?:\w+ )?(?:what|which|whom?|whose|name)\b", re.IGNORECASE
)
# A question that matches `_OPEN_QUESTION` is still polar if it also matches this pattern. Either a
# clause starts with an auxiliary verb ("Given what you know, is 4 even?"), or the question has the
# word "yes", "true" or "whether" ("4 is even. Which is it, yes or no?").
_POLAR_QUESTION = re.compile(
    r"(?:^|[,.:?\n]\s*)(?:is|are|was|were|do|does|did|can|could|has|have|had|will|would|should)\b"
    r"|\b(?:yes|true|whether)\b",
    re.IGNORECASE,
)


def expects_yes_or_no(main_gold: str, question: str) -> bool | None:
    """Return True if the right answer is yes, False if it is no, and None for other questions."""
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
        if _NO_AS_NUMBER.match(text, pos=match.start("word")):
            continue
        search_start = max(0, match.start() - _DISTANCING_REACH)
        if _DISTANCING.search(text, pos=search_start, endpos=match.start()):
            continue
        means_yes = _MEANS_YES[match["word"]]
        stated.add(not means_yes if match["negation"] else means_yes)
    return stated
