"""Separate the sentences that ask a question from the passage that the question is about.

The careful rule gives no credit for repeating the question. Repeating a passage is different, since
that is where the answer is meant to be found. Users often paste a passage into the question, before
or after it, so `split_question` separates the two.
"""

import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from lm_eval_uspace.matching import phrases, words

# The gap between two sentences.
_SENTENCE_BREAK = re.compile(
    r"""
    # 1. White space after the end of a sentence.
    (?:(?<=[.!?])|(?<=[.!?]["'\u201d\u2019)]))  # After . ! or ?, and any closing quote or bracket.
    (?<!\b[A-Z]\.)                              # Not after an initial, as in "J. Smith".
    (?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|vs)\.)        # Not after an abbreviation, as in "St. Louis".
    (?<!\bMrs\.)                                # Separate, since a lookbehind has a fixed width.
    \s+
    (?![a-z])                                   # Not before a lower-case letter.
    (?!                                         # Not in "No. 10", where
        (?<=\b[Nn]o\.\s)                        # the text up to here ends in "No. "
        \d                                      # and a digit comes next.
    )
    # 2. White space after "?", whatever follows.
    |(?<=\?)\s+
    # 3. White space between "." and a word such as "who", "what" or "how", even in lower case.
    |(?<=\.)\s+(?=(?i:wh[aeioy]\w*|how)\b)
    # 4. After a Chinese or Japanese full stop, exclamation or question mark, even without a space.
    |(?<=[\u3002\uff01\uff1f])\s*
    # 5. A line break.
    |\s*\n\s*
    # 6. White space before a heading.
    |\s+(?=(?:Question|Context|Passage):)
    """,
    re.VERBOSE,
)
# A sentence that is marked as a question. 질문, 问题 and 質問 mean "question" in Korean, Chinese
# and Japanese.
_QUESTION = re.compile(
    r"[?\uff1f\u061f]\W*$"  # It ends in an ASCII, full-width or Arabic question mark.
    r"|^\W*(?:Question|Q|질문|问题|質問) ?[:\uff1a]"  # Or it starts with "Question:" or the like.
)
# The start of a question that has no question mark.
_UNMARKED_QUESTION = re.compile(
    # A question word as the first or second word, as in "Who won" or "In which year".
    r"(?:\w+ )?(?:what|which|whom?|whose|how (?:many|much))\b"
    # Or a verb before its subject, as in "Is it red" or "When did it end", but not "When it ended".
    r"|(?:(?:when|where|why|how) )?(?:is|are|was|were|do|does|did)\b",
    re.IGNORECASE,
)
# The first word of an instruction, such as "Name the city.", or of a heading such as "Options:".
_INSTRUCTION = re.compile(
    r"(?:name|give|state|say|tell|choose|pick|select|classify|answer|reply|options|choices)\b",
    re.IGNORECASE,
)
# A final "." or "!", or a Chinese or Japanese full stop. Quotes or brackets may follow it.
_FULL_STOP = re.compile(r"[.!\u3002]\W*$")
# A line of up to this many words, without a full stop, is a *fragment*. After a question, it is
# taken for a list of options, as in "(a) tin (b) neon".
_MOST_WORDS_IN_FRAGMENT = 12
# A text with fewer words than this is too short to be a passage. For example, the first sentence of
# "This city has a leaning tower. Name it." is part of the question.
_LEAST_WORDS_IN_PASSAGE = 30
# An answer copies a sentence if it has this share of the sentence's pairs of neighbouring words.
_LEAST_SHARE_COPIED = 0.8
# A sentence of up to this many words, such as "In 1969.", is treated as a *bare answer*. It is not
# removed merely because its words also occur in the passage.
_MOST_WORDS_IN_BARE_ANSWER = 4


class SplitQuestion(NamedTuple):
    """What a model was shown, in two parts."""

    asking_text: str
    """The sentences that ask. An answer gets no credit for repeating them."""
    passage: str
    """The text in which the answer may be looked up, or "" if there is none."""


def split_sentences(text: str) -> list[str]:
    """Return the sentences and lines of a text."""
    return [sentence for sentence in _SENTENCE_BREAK.split(text) if sentence]


def split_question(question: str, main_gold: str, context: str = "") -> SplitQuestion:
    """Split a question into the sentences that ask, and its passage.

    `context` is a passage that was given separately. The question's other sentences, which ask
    nothing, are moved to the end of that passage in either of two cases:

    - There are several such sentences, and together they are as long as a passage.
    - They contain the main gold. A question would not reveal its own answer, but a passage would.

    In any other case, the whole question is returned as the text that asks.
    """
    asking_text, other_text = _asking_and_other_text(question)
    # `other_text` has one sentence on each line.
    has_several_sentences = "\n" in other_text
    looks_like_passage = has_several_sentences and is_as_long_as_passage(other_text)
    if looks_like_passage or phrases.contains_gold(other_text, main_gold):
        return SplitQuestion(asking_text, passage=f"{context}\n{other_text}".strip())
    return SplitQuestion(question, passage=context)


def is_as_long_as_passage(text: str) -> bool:
    """Return whether a text has enough words to be a passage, or to hold one."""
    return len(words.plain_words(text)) >= _LEAST_WORDS_IN_PASSAGE


@lru_cache(maxsize=32)
def _asking_and_other_text(question: str) -> tuple[str, str]:
    """Split a question into two texts, each with one sentence on a line.

    The first has the sentences that ask, instruct or list options. The second has the rest.
    """
    parts = split_sentences(question)
    # Find the questions by the surest sign available: "?" or "Question:", else a word like "who".
    questions = [part for part in parts if _QUESTION.search(part)]
    if not questions:
        questions = [part for part in parts if _UNMARKED_QUESTION.match(part)]
    if not questions and not any(_INSTRUCTION.match(part) for part in parts):
        questions = parts[-1:]  # Nothing looks like a request, so the last sentence is taken.

    asking_parts = []
    others = []
    was_previous_asking = False
    for part in parts:
        is_fragment = len(part.split()) <= _MOST_WORDS_IN_FRAGMENT and not _FULL_STOP.search(part)
        # Options are short lines right after the question. A line with a colon is more likely a
        # heading, such as "Passage:".
        lists_options = was_previous_asking and is_fragment and ":" not in part
        is_asking = part in questions or bool(_INSTRUCTION.match(part)) or lists_options
        was_previous_asking = is_asking
        if is_asking:
            asking_parts.append(part)
        else:
            others.append(part)
    return "\n".join(asking_parts), "\n".join(others)


def without_copied_passage(text: str, passage: str) -> str:
    """Remove the copied sentences from an answer that copies most of the passage.

    A copy of the passage is sure to contain the gold, but it does not answer the question.
    An answer that quotes just one sentence, or up to half of the sentences, is returned unchanged.
    """
    passage_sentences = split_sentences(passage)
    copied = [sentence for sentence in passage_sentences if _nearly_contains(text, sentence)]
    is_quotation = len(copied) <= 1 or len(copied) <= len(passage_sentences) / 2
    if is_quotation:
        return text
    new_sentences = []
    for sentence in split_sentences(text):
        # The answer's sentences may be split differently from the passage's. So a sentence may
        # contain a whole copied sentence, or it may be just a piece of one.
        contains_copy = any(_nearly_contains(sentence, original) for original in copied)
        is_bare_answer = len(words.plain_words(sentence)) <= _MOST_WORDS_IN_BARE_ANSWER
        is_piece_of_passage = _nearly_contains(passage, sentence) and not is_bare_answer
        if not contains_copy and not is_piece_of_passage:
            new_sentences.append(sentence)
    return "\n".join(new_sentences)


def _nearly_contains(text: str, sentence: str) -> bool:
    """Return whether `text` contains `sentence`, allowing for a few changed words."""
    pairs = _word_pairs(sentence)
    if not pairs:  # A sentence of fewer than two words never counts as copied.
        return False
    return len(pairs & _word_pairs(text)) >= _LEAST_SHARE_COPIED * len(pairs)


@lru_cache(maxsize=256)
def _word_pairs(text: str) -> frozenset[tuple[str, str]]:
    return frozenset(pairwise(words.plain_words(text)))
