"""Choose a wording (prompt template) for each question in a user's file, if the user gave none.

Multiple choice and maths have one wording each. Short questions have a usual wording, and special
ones for yes-or-no questions, for passages that may not contain the answer, and for conversations.

The wording must not reveal the answer. So a question is worded the same with the gold "yes" as with
the gold "no". And if any passage does not answer its question, every short question with a passage
gets the wording that allows the reply "unanswerable".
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
"""The yes or no that each gold stands for. The data set BoolQ writes true and false."""
_THIRD_ANSWERS = ("maybe", "unknown", "unclear", "uncertain", "neither", "it depends")
"""If a yes-or-no question has one of these golds, the file allows a third answer."""

# A clause that opens as a yes-or-no question does: "Is it", or "Didn't she". "Can you name" and
# "Do you know who" are excepted, since they ask for more than a yes. \u2019 is a curly apostrophe.
_AUXILIARY_FIRST = re.compile(
    r"\W*(?:is|are|was|were|am|do|does|did|has|have|had|can|could|will|would|shall|should|may"
    r"|might|must)(?:n?['\u2019]t)?\b(?! you (?:name|tell|give|list|know (?:wh|how)))",
    re.IGNORECASE,
)
# The start of a question that takes more than a yes or a no.
_OPEN_QUESTION = re.compile(r"\W*(?:who|whom|whose|what|which|why|how|name)\b", re.IGNORECASE)
# The words "yes or no" or "yes/no", and likewise for true and false, perhaps in quotation marks.
_SAYS_YES_OR_NO = re.compile(r"\byes\W{0,2}(?: or |/)\W?no\b", re.IGNORECASE)
_SAYS_TRUE_OR_FALSE = re.compile(r"\btrue\W{0,2}(?: or |/)\W?false\b", re.IGNORECASE)
# The gap after a sentence, or a line break. An initial ("J.") or a title of two letters ("St.")
# ends no sentence.
_SENTENCE_GAP = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+|\n")


def is_yes_no_question(question: str) -> bool:
    """Return whether an English question has the form of one that takes a yes or a no."""
    if _SAYS_YES_OR_NO.search(question):
        return True
    # The text may hold a passage too. What is asked is the last sentence with a question mark.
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

        # If the only golds are yes and no, this is a file of yes-or-no questions, whatever their
        # form or language. A file with only true and false may instead contain statements to check,
        # so most of its questions must also have the form of a yes-or-no question.
        golds = {_plain_gold(item) for item in short_items}
        yes_no_like = [item for item in short_items if is_yes_no_question(item.question)]
        is_like_boolq = golds == {"true", "false"} and len(yes_no_like) > len(short_items) / 2
        self._is_yes_no_file = golds == {"yes", "no"} or is_like_boolq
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
        if item.messages:
            return BARE_WORDING  # It adds nothing to the conversation's last message.
        return YES_NO_WORDING if self._is_yes_no(item) else WORDINGS["short"]

    def _is_yes_no(self, item: Item) -> bool:
        """Return whether an item should be asked with the instruction to answer yes or no."""
        if self._has_third_answer:  # Asking for yes or no would rule out a gold such as "maybe".
            return False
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
