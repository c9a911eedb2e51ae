"""Decide whether an answer asserts a gold, or only mentions it.

"It is not Canberra" and "Sydney or Canberra" both contain the gold Canberra. `stance_on` finds the
gold's first mention, and looks at the words around it for a denial, an alternative, a comparison,
or someone else's view. Such a phrase is called a *sign*.

Only a *direct denial*, such as "It is not Canberra", shows that the answer is wrong. A *loose
denial*, such as "He never went to Canberra", has a negative word that may or may not be about the
gold. After a loose denial or any other sign, a judge or a person has to decide.

Doubt alone is not a sign. "Perhaps Canberra" is graded like "Canberra".
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from lm_eval_uspace.matching import cjk_numbers, korean, phrases, words


class Stance(Enum):
    """How a text mentions a gold. The values are used in messages, as in `denies "Canberra"`."""

    ASSERTS = "contains"
    DENIES = "denies"
    MAY_DENY = "may deny"
    HEDGES = "gives an alternative to"
    DISTANCES = "does not commit to"
    COMPARES = "compares something else with"


class _Mention(NamedTuple):
    """A gold's place in a text, as the text on either side of it."""

    before: str
    after: str


_KATAKANA = r"[\u30a1-\u30fc]"  # The Japanese script for foreign words and names.
# Like `\w`, but without the characters of scripts that use no spaces, such as Chinese.
_SPACED_WORD_CHARACTER = rf"[^\W{words.UNSPACED_RANGES}]"
# A mention starts and ends at the edge of a token. A token is a run of katakana, a word, or any
# other single character, such as a Chinese one.
_TOKEN = re.compile(rf"{_KATAKANA}+|{_SPACED_WORD_CHARACTER}+|\S")
# Markdown's marks for emphasis and code, and straight or curly double quotes.
_MARKUP = re.compile(r"[*_`\"\u201c\u201d]")
# How many characters on each side of a mention are searched for signs.
_SEARCHED_CHARACTERS = 200

# Parts of the signs below.

# A negative word. "Not only X" and "not least X" affirm X, and so are excluded.
_NOT = r"(?:\b(?:not|never|cannot|neither|nor)\b|n['\u2019]t\b)(?! (?:only|just|merely|least)\b)"
# A negative word after other text. The space is optional, to match both "is not" and "isn't".
_THEN_NOT = rf" ?{_NOT}"
# An "or" that offers another answer. "1773 or earlier" and "tin or other metals" are excluded.
_OR = r"or\b(?! (?:so|more|less|earlier|later|other|thereabouts)\b)"
_MAYBE = r"\b(?:maybe|perhaps|possibly|(?:could|might|may)(?: also)? (?:be|have been))\b"
# What may stand between a sign and the gold: "in the ", or the "Jane " of the gold "Austen".
# `(?-i:...)` makes case matter again, so that only capitalised words are skipped.
_GAP_TO_GOLD = (
    r"(?:(?:in|on|at|by|from|to|of) )?(?:(?:the|an?) )?"
    r"(?-i:[A-Z](?:\.|[\w'-]*) ){0,3}$"  # Up to three initials or capitalised words.
)
# What may stand between the gold and a later sign: the " Ocean" after the gold "Pacific".
_REST_OF_NAME = r"^(?-i: [A-Z][\w'-]*){0,3}"
# Any text from a sign up to the gold, as long as no punctuation or "but" ends the clause.
_SAME_CLAUSE = r"(?:(?!\bbut\b)[^,;.:\n])*$"
# A word after which an earlier "not" no longer applies, as in "not Y but X" and "not until X".
_END_OF_DENIAL = r"(?:but|until|and|is|was|are|were)\b"
# Any other word, such as "went" in "never went to X".
_WORD_WITHIN_DENIAL = rf"(?!{_END_OF_DENIAL})[\w']+"
# Korean: an ending that marks a noun as the subject (이, 가) or the topic (은, 는).
_KOREAN_PARTICLE = "[이가은는]"
# Korean: a noun with the ending that it takes before "is not", such as 수도가 ("the capital").
_KOREAN_DENIED_NOUN = r"\w+[이가]"
# Korean: the start of a form of "is not", such as 아니다, 아닌, 아닐 or 아닙니다.
_KOREAN_IS_NOT = "아[니닌닐닙]"


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# The signs. A pattern named `..._BEFORE` is searched in the text before the gold, and ends at the
# gold. One named `..._AFTER` starts at the gold's end. In the examples, the gold is X.
_DENIAL_BEFORE = _any_of(
    # "Not X", "Y, not X", "It is not X", "Y and not X"
    rf"(?:^|[,.]|\b(?:is|was|are|were|and|but|it['\u2019]s)){_THEN_NOT} {_GAP_TO_GOLD}",
    "(?<!是)不是$",  # Chinese: "is not X", but not 是不是 ("whether it is X")
)
# Korean and Japanese put the "not" directly after the word that it denies. Each pattern has the
# forms for both "It is not X" and "not X, but Y".
_DENIAL_AFTER = _any_of(
    f"^{_KOREAN_PARTICLE}? (?:아(?:니라|니고|닙니다|니다|니에요)|말고)",  # Korean
    "^(?:では|じゃ)(?:な[くい]|ありません)",  # Japanese
)
_LOOSE_DENIAL_BEFORE = _any_of(
    # "never went to X", with up to three words in between
    rf"{_NOT}(?: {_WORD_WITHIN_DENIAL}){{0,3}} {_GAP_TO_GOLD}",
    # I do not think it is X
    rf"{_NOT} (?:think|believe|true|the case|know if)\b{_SAME_CLAUSE}",
    rf"\b(?:rather than|instead of|opposed to|unlike|except|any(?:one|thing) but) {_GAP_TO_GOLD}",
    rf"\b(?:no longer|(?:is|was|has|had) no) {_GAP_TO_GOLD}",
    rf"\b(?:wrongly|mistakenly|incorrectly|misconception|myth that|I doubt)\b{_SAME_CLAUSE}",
)
_LOOSE_DENIAL_AFTER = _any_of(
    # X is not the capital
    rf"{_REST_OF_NAME} "
    rf"(?:(?:is|was|are|were|does|did|has|could|would){_THEN_NOT}|(?:cannot|never)\b)",
    rf"{_REST_OF_NAME} (?:is|was|would be) (?:wrong|incorrect|false)\b",
    # Korean: "X is not the capital" (X는 수도가 아닙니다), but not "X or Y" (X 아니면 Y)
    f"^{_KOREAN_PARTICLE}? (?:{_KOREAN_DENIED_NOUN} )?{_KOREAN_IS_NOT}(?!면)",
    "^不是",  # Chinese: "X is not"
)
_ALTERNATIVE_BEFORE = _any_of(
    rf"\b(?:either|torn between)\b{_SAME_CLAUSE}",
    r"\bpossible answers\b[^.]*$",  # Possible answers: Y, X
    r"\bbetween \d+ and $",  # Between 5 and X
    rf"\bor (?:(?:else|maybe|perhaps|possibly|it is|it was) )?{_GAP_TO_GOLD}",  # Y or X
    rf"{_MAYBE}.*{_MAYBE}{_SAME_CLAUSE}",  # Maybe Y, maybe X
    r"\b(?:또는|혹은|아니면) $",  # Korean: "Y or X", with a separate word for "or"
    r"(?:거나|인지) $",  # Korean: "Y or X", where "or" is an ending of Y
    r"或者?是?$",  # Chinese: "Y or X"
    r"(?:または|あるいは)$",  # Japanese: "Y or X"
    rf"{_KATAKANA}か$",  # Japanese: "Y or X", where Y ends in katakana and か is "or"
    r"^\w+ ?/ ?$",  # Y/X
)
_ALTERNATIVE_AFTER = _any_of(
    rf"{_REST_OF_NAME},? \(?{_OR}",  # X or Y
    rf"^(?:, \w+(?: \w+)?){{1,3}},? {_OR}",  # X, Y or Z
    # "X, but it could also be Y", where Y begins like a name or a number.
    rf"^[,;.] (?:but |and )?(?:it )?{_MAYBE} (?-i:[A-Z\d])",
    r"^ (?:또는|혹은|아니면)",  # Korean: "X or Y", with a separate word for "or"
    r"^(?:이?거나|인지) ",  # Korean: "X or Y", where "or" is an ending of X
    r"^일 수도 ",  # Korean: "It could also be X"
    r"^或",  # Chinese: "X or Y"
    r"^(?:または|あるいは|か(?!ら))",  # Japanese: "X or Y". か is "or", but から is "from".
    # Korean: "X or Y" (X나 Y), followed by "is" (입니다), "would be" (일) or "among" (중).
    r"^이?나 \w+(?:입니다|일 | 중 )",
    r"^(?:[와과] \w+)? 중 하나",  # Korean: "one of X and Y"
    r"^ ?/ ?\w+\.?$",  # X/Y
)
# The writer reports the gold as someone else's view, questions it, or retracts it.
_DISTANCE_BEFORE = _any_of(
    r"\b(?:some|many|others|most)(?: people| sources| would| might| may)* "
    rf"(?:say|think|believe|claim|assume|guess)\b{_SAME_CLAUSE}",  # Some say X
    rf"\b(?:often|commonly) (?:thought|assumed|believed) to be {_GAP_TO_GOLD}",
    rf"\bwhether\b{_SAME_CLAUSE}",
)
_DISTANCE_AFTER = _any_of(
    r"^\? \w",  # Is it X? No.
    r"^[^.]*[.,]+\s(?:no,? )?(?:wait|actually|sorry|I mean|correction)[,:]",  # X. No wait, Y.
)
# Before "than X", these words can be part of an answer that asserts X, as in "more than X years
# ago" and "none other than X". They are never treated as a sign, even in "Y is more than X".
_AMBIGUOUS_BEFORE_THAN = "more|less|fewer|other|later|earlier"
_COMPARISON_BEFORE = _any_of(
    rf"\b(?!{_AMBIGUOUS_BEFORE_THAN})\w+ than {_GAP_TO_GOLD}",  # Y is larger than X
)
# A quick test: every sign above contains one of these words or characters. Most answers have none,
# and so need no slow search for the mention.
_PART_OF_ANY_SIGN = _any_of(
    r"\b(?:no|not|never|cannot|n?either|n?or|than|instead|unlike|except|wrong|incorrect|false)\b",
    r"\b(?:opposed|anyone|anything|doubt|between|possible)\b",
    r"\b(?:wrongly|mistakenly|incorrectly|misconception|myth|maybe|perhaps|possibly|whether)\b",
    r"\b(?:could|might|may|some|many|others|most|often|commonly)\b",
    r"\b(?:wait|actually|sorry|mean|correction)\b",
    rf"n['\u2019]t\b|[/?{cjk_numbers.CJK_RANGES}]",
)

# After these words, "or" joins two names of one thing: "It is called the perigee or low point."
# "Called either X or Y" is excluded, and so is treated as offering two answers.
_NAMING = re.compile(r"\b(?:called|(?:known|label+ed|referred to) as)(?! either)(?: \S+){0,4} $")
# The words that "or" adds to a gold: "Burma" in "Myanmar or Burma".
_WORDS_AFTER_OR = re.compile(r",? \(?or((?: [\w'-]+){1,4})")
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
# In a sentence of up to this many words besides the gold, any "or" signals an alternative.
_MOST_WORDS_IN_BRIEF_SENTENCE = 8
_ANY_DENIAL = _any_of(
    _NOT,
    f"{_KOREAN_IS_NOT}(?!면)",  # Korean: "is not". With 면 after it, the word means "or".
    "않",  # Korean: "does not"
    "不是",  # Chinese: "is not"
    "では(?:な|ありません)",  # Japanese: "is not", in its plain and its polite form
)


def stance_on(golds: Sequence[str], text: str, question: str = "") -> Stance:
    """Return the stance of the first mention of a gold. `text` must contain at least one gold.

    If the question has a negative word, the answer may only be repeating that word. "The emu
    cannot fly" does not deny the emu if the question is "Which bird cannot fly?". For such a
    question, a direct denial gives only `MAY_DENY`. A loose denial is ignored if it follows the
    gold, as in this example, since that is where a repeated question usually puts it.
    """
    if not _PART_OF_ANY_SIGN.search(text):
        return Stance.ASSERTS
    mention = _first_mention(golds, text)
    before = _MARKUP.sub("", mention.before[-_SEARCHED_CHARACTERS:])
    after = _MARKUP.sub("", mention.after[:_SEARCHED_CHARACTERS])
    question_denies = has_denial(question)

    if _DENIAL_BEFORE.search(before) or _DENIAL_AFTER.search(after):
        # A later mention may undo the denial, as in "It is not X. Well, it is X."
        may_be_taken_back = bool(phrases.golds_in(mention.after, golds))
        return Stance.MAY_DENY if question_denies or may_be_taken_back else Stance.DENIES
    if _LOOSE_DENIAL_BEFORE.search(before):
        return Stance.MAY_DENY
    if _LOOSE_DENIAL_AFTER.search(after) and not question_denies:
        return Stance.MAY_DENY
    if _has_alternative(before, after, golds):
        return Stance.HEDGES
    if _DISTANCE_BEFORE.search(before) or _DISTANCE_AFTER.search(after):
        return Stance.DISTANCES
    # If the question itself has "than", the answer's comparison may only repeat it.
    if _COMPARISON_BEFORE.search(before) and " than " not in question:
        return Stance.COMPARES
    return Stance.ASSERTS


def has_denial(text: str) -> bool:
    """Return whether a text has a word such as "not" anywhere."""
    return bool(_ANY_DENIAL.search(text))


def _has_alternative(before: str, after: str, golds: Sequence[str]) -> bool:
    """Return whether the text around a gold offers a different answer. A synonym is not one."""
    if _NAMING.search(before):
        return False
    if _ALTERNATIVE_BEFORE.search(before):
        return True
    words_after_or = _WORDS_AFTER_OR.match(after)
    # What follows the "or" is another of the golds, so both name the same thing.
    if words_after_or and phrases.golds_in(words_after_or[1], golds):
        return False
    if _ALTERNATIVE_AFTER.search(after):
        return True
    # In a brief sentence, an "or" probably offers an alternative even if it is not next to the
    # gold. For example, the word "dark" separates it from the gold "blue" in "Red or dark blue".
    rest_of_sentence = _SENTENCE_END.split(before)[-1] + _SENTENCE_END.split(after)[0]
    is_brief = len(rest_of_sentence.split()) <= _MOST_WORDS_IN_BRIEF_SENTENCE
    return is_brief and bool(re.search(rf"\b{_OR}", rest_of_sentence))


def _first_mention(golds: Sequence[str], text: str) -> _Mention:
    """Return the text on either side of the first gold in it.

    `phrases.contains_gold` compares normalised words, so it cannot report where a gold is. Two
    binary searches locate the gold instead. The first finds the shortest prefix of the text that
    contains a gold. The second finds the shortest suffix of that prefix that still contains it.
    """
    tokens = list(_TOKEN.finditer(text))

    def has_gold(start: int, end: int) -> bool:
        return any(phrases.contains_gold(text[start:end], gold) for gold in golds)

    # `bisect_left(tokens, True, key=test)` gives the index of the first token that passes `test`,
    # or `hi` if none does. Grow the prefix until it has a gold, to find the gold's last token.
    # The whole text is known to have a gold, so the text's final token needs no test.
    last = bisect_left(tokens, True, hi=len(tokens) - 1, key=lambda token: has_gold(0, token.end()))
    end = tokens[last].end()
    # Now move the start to the right until the gold is lost. The gold begins one token earlier.
    too_far = bisect_left(
        tokens, True, hi=last + 1, key=lambda token: not has_gold(token.start(), end)
    )
    start = tokens[max(too_far - 1, 0)].start()

    # Korean attaches endings such as "is" to a noun. They belong to the text after the gold, so the
    # last token is cut at the earliest position at which the gold is still complete.
    if korean.is_syllable(text[end - 1]):
        ends = range(tokens[last].start() + 1, end)
        end = next((shorter for shorter in ends if has_gold(start, shorter)), end)
    return _Mention(before=text[:start], after=text[end:])
