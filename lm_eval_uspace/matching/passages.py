"""Tell the sentences that ask a question from the passage that it is about.

The careful rule gives no credit for repeating the question. Repeating a passage is different, since
that is where the answer is meant to be found. Users often paste a passage into the question, before
or after it, so `split_question` separates the two.
"""

import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from lm_eval_uspace.matching import phrases, words

_SENTENCE_BREAK = re.compile(
    r"""
    (?:(?<=[.!?])|(?<=[.!?]["'\u201d\u2019)]))  # A sentence's last mark,
    (?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|vs)\.)(?<!\bMrs\.)  # but not that of "J." or "St.",
    \s+(?![a-z])(?!(?<=\b[Nn]o\.\s)\d)          # and then no lower case, nor the rest of "No. 10".
    |(?<=\?)\s+|(?<=\.)\s+(?=(?i:wh[aeioy]\w*|how)\b)  # A question may be in lower case.
    |(?<=[\u3002\uff01\uff1f])\s*               # The CJK marks need no space.
    |\s*\n\s*
    |\s+(?=(?:Question|Context|Passage):)
    """,
    re.VERBOSE,
)
# A sentence that ends in a question mark, or is labelled as the question.
_QUESTION = re.compile(r"[?\uff1f\u061f]\W*$|^\W*(?:Question|Q|질문|问题|質問) ?[:\uff1a]")
# A question that lacks its mark. "When the war ended, ..." is none.
_UNMARKED_QUESTION = re.compile(
    r"(?:\w+ )?(?:what|which|whom?|whose|how (?:many|much))\b"
    r"|(?:(?:when|where|why|how) )?(?:is|are|was|were|do|does|did)\b",
    re.IGNORECASE,
)
_INSTRUCTION = re.compile(
    r"(?:name|give|state|say|tell|choose|pick|select|classify|answer|reply|options|choices)\b",
    re.IGNORECASE,
)
_FULL_STOP = re.compile(r"[.!\u3002]\W*$")
# A line of up to this many words, without a full stop, may list options: "(a) tin (b) neon".
_MOST_WORDS_IN_FRAGMENT = 12
# With fewer words than this, a text is a quiz question or its lead-in.
_LEAST_WORDS_IN_PASSAGE = 30
# An answer copies a sentence if it has this share of the sentence's pairs of neighbouring words.
_LEAST_SHARE_COPIED = 0.8
# A sentence of up to this many words is a bare answer, even if the passage has those words too.
_MOST_WORDS_IN_BARE_ANSWER = 4


class Question(NamedTuple):
    """What a model was shown, in two parts."""

    asking: str
    """The sentences that ask. Repeating them is an echo."""
    passage: str
    """The text in which the answer may be looked up, or "" if there is none."""


def sentences(text: str) -> list[str]:
    """Return the sentences and lines of a text."""
    return [sentence for sentence in _SENTENCE_BREAK.split(text) if sentence]


def split_question(question: str, main_gold: str, context: str = "") -> Question:
    """Separate a passage that is pasted into a question, and add it to the `context`.

    The sentences that do not ask are a passage if they are several and long, or if they contain the
    main gold, which the lead-in of a quiz question would not give away.
    """
    asking, other_text = _asking_and_other_text(question)
    has_several_sentences = "\n" in other_text
    looks_like_passage = has_several_sentences and is_as_long_as_passage(other_text)
    if looks_like_passage or phrases.contains(other_text, main_gold):
        return Question(asking, passage=f"{context}\n{other_text}".strip())
    return Question(question, passage=context)


def is_as_long_as_passage(text: str) -> bool:
    """Return whether a text has enough words to be a passage, or to hold one."""
    return len(words.plain_words(text)) >= _LEAST_WORDS_IN_PASSAGE


@lru_cache(maxsize=32)
def _asking_and_other_text(question: str) -> tuple[str, str]:
    """Return the sentences that ask, instruct or list options, and the others, one to a line."""
    parts = sentences(question)
    questions = [part for part in parts if _QUESTION.search(part)]
    if not questions:
        questions = [part for part in parts if _UNMARKED_QUESTION.match(part)]
    if not questions and not any(_INSTRUCTION.match(part) for part in parts):
        questions = parts[-1:]

    asking = []
    others = []
    follows_asking = False
    for part in parts:
        is_fragment = len(part.split()) <= _MOST_WORDS_IN_FRAGMENT and not _FULL_STOP.search(part)
        lists_options = follows_asking and is_fragment and ":" not in part
        follows_asking = part in questions or bool(_INSTRUCTION.match(part)) or lists_options
        if follows_asking:
            asking.append(part)
        else:
            others.append(part)
    return "\n".join(asking), "\n".join(others)


def without_copied_passage(text: str, passage: str) -> str:
    """Return the answer without what it copies, if it copies most of a passage's sentences.

    Quoting the one sentence that answers the question picks an answer, and that text is returned
    unchanged. Copying the passage picks nothing, though it is sure to contain the gold.
    """
    passage_sentences = sentences(passage)
    copied = [sentence for sentence in passage_sentences if _is_copied(sentence, into=text)]
    if len(copied) < 2 or len(copied) <= len(passage_sentences) / 2:
        return text
    new_sentences = []
    for sentence in sentences(text):
        is_from_passage = _is_copied(sentence, into=passage)
        holds_copy = any(_is_copied(original, into=sentence) for original in copied)
        is_bare_answer = len(words.plain_words(sentence)) <= _MOST_WORDS_IN_BARE_ANSWER
        if not holds_copy and (is_bare_answer or not is_from_passage):
            new_sentences.append(sentence)
    return "\n".join(new_sentences)


def _is_copied(sentence: str, *, into: str) -> bool:
    """Return whether a text contains a sentence, give or take a few words."""
    pairs = _word_pairs(sentence)
    return bool(pairs) and len(pairs & _word_pairs(into)) >= _LEAST_SHARE_COPIED * len(pairs)


@lru_cache(maxsize=256)
def _word_pairs(text: str) -> frozenset[tuple[str, str]]:
    return frozenset(pairwise(words.plain_words(text)))
