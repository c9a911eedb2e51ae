"""Choose a wording (prompt template) for each question in a user's file, if the user gave none.

Multiple choice and maths have one wording each. Short questions have a usual wording, and special
ones for yes-or-no questions, for passages that may not contain the answer, and for conversations.

The wording must not reveal the gold. For example, one wording allows the answer "unanswerable". If
only the unanswerable questions had that wording, it would give them away. So if a file has any such
question, all its short questions with a passage get that wording, unless a row selects another one
in its column `kind`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import (
    BARE_WORDING,
    UNANSWERABLE,
    UNANSWERABLE_WORDING,
    WORDINGS,
    YES_NO_WORDING,
    with_wording,
)

_WORDING_BY_KIND_NAME = {"yesno": YES_NO_WORDING, "sentence": WORDINGS["short"]}
"""The wordings that a user can select for a short question by writing a name in the column `kind`.

`WORDINGS["short"]` is the usual wording of a short question, which asks for one brief sentence.
"""
_YES_NO_BY_GOLD = {"yes": "yes", "no": "no", "true": "yes", "false": "no"}
"""The golds that mean yes or no. Some data sets, such as BoolQ, write them as true and false."""
_THIRD_ANSWERS = ("maybe", "unknown", "unclear", "uncertain", "neither", "it depends")
"""If a yes-or-no question has one of these golds, the file allows a third answer."""

# The start of a yes-or-no question, which is an auxiliary verb: "Is it" or "Didn't she".
_AUXILIARY_FIRST = re.compile(
    r"\W*(?:is|are|was|were|am|do|does|did|has|have|had|can|could|will|would|shall|should|may"
    r"|might|must)"
    r"(?:n?['\u2019]t)?\b"  # The ending of "isn't" or "can't", with a straight or curly apostrophe.
    # "Can you name ..." and "Do you know who ..." ask for a fact, so they must not match.
    r"(?! you (?:name|tell|give|list|know (?:wh|how)))",
    re.IGNORECASE,
)
# The start of a question that cannot be answered with yes or no.
_OPEN_QUESTION = re.compile(r"\W*(?:who|whom|whose|what|which|why|how|name)\b", re.IGNORECASE)
# "yes or no" or "yes/no", and the same for true and false. `\W` allows punctuation around the "or",
# as in: 'yes', or 'no'.
_SAYS_YES_OR_NO = re.compile(r"\byes\W{0,2}(?: or |/)\W?no\b", re.IGNORECASE)
_SAYS_TRUE_OR_FALSE = re.compile(r"\btrue\W{0,2}(?: or |/)\W?false\b", re.IGNORECASE)
# The gap after a sentence, or a line break. An initial ("J.") or a title of two letters ("St.")
# ends no sentence.
_SENTENCE_GAP = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+|\n")


def is_yes_no_question(question: str) -> bool:
    """Return whether an English question is phrased as a yes-or-no question."""
    if _SAYS_YES_OR_NO.search(question):
        return True
    # The text may hold a passage too. The question is the last sentence that ends in "?", or the
    # last sentence of all if none ends so.
    sentences = _SENTENCE_GAP.split(question)
    with_question_mark = [sentence for sentence in sentences if sentence.endswith("?")]
    sentence = with_question_mark[-1] if with_question_mark else sentences[-1]
    if _OPEN_QUESTION.match(sentence):
        return False
    # A clause may come first, as in "In chess, can a pawn retreat?"
    return any(_AUXILIARY_FIRST.match(clause) for clause in re.split("[,:]", sentence))


class WordingChooser:
    """Chooses the wordings for the items of one file, from what the file holds as a whole."""

    def __init__(self, items: Sequence[Item]) -> None:
        short_items = [item for item in items if item.kind == "short"]
        self._has_unanswerable = any(
            item.context and item.gold == UNANSWERABLE for item in short_items
        )

        # If the only golds are yes and no, this is a file of yes-or-no questions, even if our
        # English patterns do not recognise them. A file with only true and false may instead
        # contain statements to check, so most of its questions must also match the patterns.
        golds = {_plain_gold(item) for item in short_items}
        yes_no_like = [item for item in short_items if is_yes_no_question(item.question)]
        most_are_yes_no_like = len(yes_no_like) > len(short_items) / 2
        true_means_yes = golds == {"true", "false"} and most_are_yes_no_like
        self._is_yes_no_file = golds == {"yes", "no"} or true_means_yes
        self._has_third_answer = any(_plain_gold(item) in _THIRD_ANSWERS for item in yes_no_like)

    def with_default_prompt(self, item: Item, kind_name: str, subject: str) -> Item:
        """Return the item with its prompt.

        Args:
            item: One of the file's items.
            kind_name: The row's value in the column `kind`, in lower case and without separators
                ("Yes/No" becomes "yesno"), or "" if it has none.
            subject: The row's value in the column `subject`, which the multiple-choice wording
                mentions, or "".
        """
        wording = self._wording(item, kind_name)
        # The model is told to say yes or no, so "true" gets the alias "yes", and "false" gets "no".
        if wording == YES_NO_WORDING and _plain_gold(item) in ("true", "false"):
            item = replace(item, aliases=(*item.aliases, _YES_NO_BY_GOLD[_plain_gold(item)]))
        return with_wording(item, wording, subject)

    def _wording(self, item: Item, kind_name: str) -> str:
        if kind_name in _WORDING_BY_KIND_NAME:
            return _WORDING_BY_KIND_NAME[kind_name]
        if item.kind != "short":
            return WORDINGS[item.kind]
        if item.context and self._has_unanswerable:
            return UNANSWERABLE_WORDING
        if item.messages:  # The item is a conversation, whose messages are sent unchanged.
            return BARE_WORDING
        return YES_NO_WORDING if self._is_yes_no(item) else WORDINGS["short"]

    def _is_yes_no(self, item: Item) -> bool:
        """Return whether an item should be asked with the instruction to answer yes or no."""
        if self._has_third_answer:  # Asking for yes or no would rule out a gold such as "maybe".
            return False
        # "Yes" and "no" get the same wording, so the wording does not reveal which one is right.
        if _plain_gold(item) not in _YES_NO_BY_GOLD:
            return False
        if _SAYS_TRUE_OR_FALSE.search(item.question):  # The question already says how to answer.
            return False
        if is_yes_no_question(item.question):
            return True
        # The gold alone is not enough: "Which band recorded Roundabout?" asks for the band "Yes".
        return self._is_yes_no_file and not _OPEN_QUESTION.match(item.question)


def _plain_gold(item: Item) -> str:
    """Return the item's gold in lower case and without a final full stop: "Yes." gives "yes"."""
    return item.gold.lower().rstrip(".")
