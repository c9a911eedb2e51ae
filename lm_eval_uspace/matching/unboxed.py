"""Find the final expression of a maths answer that has no LaTeX box, for the careful rule.

The expression may stand between delimiters such as $...$, or be plain text such as "3 + 2x". It is
taken whole or not at all: reading only the 2 of "3 + 2x" could make a wrong answer right.
"""

import re

from lm_eval_uspace.matching import cjk_numbers
from lm_eval_uspace.matching.latex import Span, delimited_math, join_with_condition

# Only this many characters at the end of an answer are read.
_MOST_CHARACTERS = 4000
_MARKUP = re.compile(
    # Markdown's ** for bold. This does not match the ** of a power, which both follows a digit or
    # ")" and precedes a digit or "(", as in 2**3 or (a)**(b).
    r"(?<![\d)])\*\*|\*\*(?![\d(])"
    r"|__|`"  # Markdown's other mark for bold, and its mark for code.
    r"|\$?\\boxed\{ ?\}\$?"  # An empty box.
)
# A *cue* is a phrase that announces the answer.
_ANSWER_CUE = re.compile(
    # "answer is", "answer to the problem is", "Answer:", "answer =", or "Answer" at the end of a
    # line, as in a heading. "answer is not" is no cue.
    r"\banswers?(?: \w+){0,4}? ?(?:\b(?:is|are|be)\b(?! not\b)|[:=\n])"
    # "Answer" in Korean, Chinese or Japanese, followed by "is" or a colon (U+FF1A is a wide colon).
    # The lookbehind excludes 오답, which is Korean for "wrong answer".
    r"|(?:(?<!오)답|答案|答え|正解)[은是为為は:\uff1a]",
    re.IGNORECASE,
)
_GIVING_UP = re.compile(
    # "I couldn't", "we are unable" or "I give up". U+2019 is a curly apostrophe.
    r"\b(?:I|we)(?: \w+)? ?(?:(?:could|can|do|did) ?(?:not|n?['\u2019]t)|unable|not sure|give up)\b"
    r"|\b(?:stuck|no idea)\b"
    r"|모르겠|不知道|[わ分]かりません",  # "I don't know" in Korean, Chinese and Japanese.
    re.IGNORECASE,
)
# Words that show that the next number is not the result, as in "Step 3", "not 3" or "less than 3".
# 不是 is Chinese for "is not".
_BEFORE_NON_RESULT = re.compile(
    r"\b(?:step|case|equation|eq\.|lemma|theorem|part|problem|question|figure|section|page|attempt"
    r"|not|than)\s*$|不是\s*$",
    re.IGNORECASE,
)
# In Korean and Japanese, "not" follows the number: 3이 아니라 and 3ではなく both mean "not 3".
# The `\w` allows for a short unit after the number, such as 개 ("pieces") in 3개가 아니라.
_AFTER_NON_RESULT = re.compile(r"\w{0,2}[이가] 아[니닙닌]|\w?では[なあ]")
# How many characters before an expression are searched for `_BEFORE_NON_RESULT`.
_NON_RESULT_REACH = 20
_SENTENCE_BREAK = re.compile(r"[.!?]\s")
_SINGLE_LETTER = re.compile(r"\s*[A-Za-z]\s*")
# A comma, "and" or "or", in English, Korean, Chinese or Japanese.
_LIST_JOINER = re.compile(r",? (?:and|or|또는) |, |[와과] | ?(?:或者?|和|、|と|または) ?")
# Words after a number that change its meaning, as in "3 million" or "5 or more".
_MODIFIER = re.compile(
    r" (?:hundred|thousand|million|billion|trillion|or (?:more|less|fewer))\b"
    # 万 and 萬 mean "ten thousand", and 亿 and 億 mean "hundred million". `BOUND` matches words
    # such as 이상 and 以上 ("or more"), which may follow a one-character unit.
    rf"| ?(?:[万萬亿億]|\w? ?{cjk_numbers.BOUND})"
    r"|[만억]"  # Korean for "ten thousand" and "hundred million", as in "$3$만".
)

_PUNCTUATION = ".,;:!?"
# The CJK (Chinese, Japanese, Korean) scripts, and the wide forms that are used with them.
_CJK = r"\u3000-\ud7af\uff00-\uffef"
_WORD_CHARACTER = rf"[^\s{_CJK}]"
_WORD_END = (
    r"(?:\Z"  # The end of the text.
    r"|[\x00-\x20]"  # An ASCII space or control character, such as a line break.
    r"|[\u3000-\U0010ffff])"  # A CJK character, or any later one, such as most emoji.
)
# Splits "is 3.5." into "is", "3.5" and ".".
_TOKEN = re.compile(
    rf"[{_PUNCTUATION}](?={_WORD_END})"  # The punctuation mark that ends a word: ".".
    rf"|{_WORD_CHARACTER}+?(?=[{_PUNCTUATION}]?{_WORD_END})"  # A word without that mark: "3.5".
)
# Letters that belong to maths: a LaTeX command such as \frac or \text{cm}, or a name such as sqrt.
_MATH_NAME = re.compile(r"\\[A-Za-z]+(?:\{[a-z ]+\})?|sqrt|pi|sin|cos|tan|log|ln|exp")
_SUPER_AND_SUBSCRIPTS = "²³¹⁰-₉"
_FRACTIONS = "¼-¾⅐-⅞"
_NOT_A_LETTER = rf"[\d_{_SUPER_AND_SUBSCRIPTS}{_FRACTIONS}π]"  # `\w` matches these too.
_LETTER = rf"(?:(?!{_NOT_A_LETTER})\w)"  # A letter of any script.
_TWO_LETTER_WORDS = "am|an|as|at|be|by|do|go|he|if|in|is|it|no|of|on|or|so|to|up|we"
# Prose has three letters in a row, or is a common two-letter word. Thus "xy" is not prose.
_PROSE_WORD = re.compile(rf"{_LETTER}{{3,}}|^(?:{_TWO_LETTER_WORDS})$")
# An operator or a relation, as a character or as a LaTeX command. U+2212 is the minus sign, and
# U+00D7 is the multiplication sign.
_OPERATOR = r"(?:[-+*/^=<>±\u2212\u00d7·÷≤≥≈]|\\(?:times|cdot|div|pm|[lg]eq?|approx))"
# The rest of a number that has a space in it: "2 1/2" or "10 000".
_REST_OF_NUMBER = re.compile(r" (?:\d+/\d+|\d{3})")
# Plain text counts as maths only if it has a digit, a numeric symbol or a LaTeX command.
_NUMERIC = re.compile(rf"[\d{_FRACTIONS}π²³]|\\[a-z]")
# What may surround plain maths: a list's bullet, an equals sign, a currency sign or quotes.
_SURROUNDINGS = re.compile(r"^(?:[-*=] |[$€£\"])|\"$")


def final_expression(text: str) -> str | None:
    """Return the expression that an answer ends on, or None if there is none.

    We look for the last cue, such as "the answer is", that has an expression after it in the same
    sentence, and return the first expression after that cue. Without such a cue, the result is the
    last expression in the text, or None if the model gives up there. An expression that is part of
    a list is returned with that list: "1, 2 or 3" gives "1, 2, 3".
    """
    text = _MARKUP.sub("", text[-_MOST_CHARACTERS:])
    text = _with_digits(text)
    expressions = [span for span in _all_expressions(text) if _may_be_result(text, span)]

    for cue in reversed(list(_ANSWER_CUE.finditer(text))):
        after_cue = [span for span in expressions if span.start >= cue.end()]
        if after_cue and not _SENTENCE_BREAK.search(text[cue.end() : after_cue[0].start]):
            return _leading_list(text, after_cue)
    return _last_expression(text, expressions)


def _with_digits(text: str) -> str:
    """Write CJK numbers in digits.

    A number that has digits, such as 3만 (30,000), is converted anywhere. A number that is spelt
    out, such as 三万, could be part of a word, and so is converted only after the first cue.
    """
    cue = _ANSWER_CUE.search(text)
    cue_end = cue.end() if cue else len(text)
    up_to_cue = cjk_numbers.with_scales_as_digits(text[:cue_end])  # Converts only 3만.
    after_cue = cjk_numbers.with_numerals_as_digits(text[cue_end:])  # Converts 3만 and 三万.
    return up_to_cue + after_cue


def _may_be_result(text: str, span: Span) -> bool:
    """Return False if the words around an expression rule it out, as in "Step 3" or "not 3"."""
    text_before = text[max(0, span.start - _NON_RESULT_REACH) : span.start]
    return not (_BEFORE_NON_RESULT.search(text_before) or _AFTER_NON_RESULT.match(text, span.end))


def _last_expression(text: str, expressions: list[Span]) -> str | None:
    """Return the last expression, together with any list or condition that it is part of.

    Return None if there is no expression, or if the model gives up in that sentence or later.
    """
    # A single letter, as in "for all $n$", is the result only if there is nothing else.
    values = [span for span in expressions if not _SINGLE_LETTER.fullmatch(span.content)]
    if not values:
        values = expressions
    if not values:
        return None

    last = values[-1]
    sentence_so_far = _SENTENCE_BREAK.split(text[: last.start])[-1]
    if _GIVING_UP.search(sentence_so_far) or _GIVING_UP.search(text, last.end):
        return None
    if len(values) > 1:
        # "$f(x) = cx$, where $c > 0$" gives "f(x) = cx, c > 0". `joined` is None if the last value
        # is not a condition on the one before it.
        joined = join_with_condition(text, formula=values[-2], condition=last)
        if joined:
            return joined
    # Walk back from the last value to the one that starts its list.
    first = len(values) - 1
    while first > 0 and _are_listed(text, values[first - 1], values[first]):
        first -= 1
    return _leading_list(text, values[first:])


def _leading_list(text: str, expressions: list[Span]) -> str:
    """Join the first expression with those that continue its list, as in "1, 2 or 3".

    A `_MODIFIER` after the list, such as "million", is kept, since "3 million" must not match 3.
    """
    listed = [expressions[0]]
    for span in expressions[1:]:
        if not _are_listed(text, listed[-1], span):
            break
        listed.append(span)
    latex = ", ".join(span.content for span in listed)
    modifier = _MODIFIER.match(text, listed[-1].end)
    if modifier:
        latex += r"\text{" + modifier[0] + "}"
    return latex


def _are_listed(text: str, left: Span, right: Span) -> bool:
    """Return whether only a comma, "and" or "or" separates the two expressions."""
    return bool(_LIST_JOINER.fullmatch(text[left.end : right.start]))


def _all_expressions(text: str) -> list[Span]:
    """Return the delimited and the plain maths in a text, in order."""
    # Skip a span that is directly followed by a digit. In "from $5 to $10", the dollar signs mark
    # prices, and "$5 to $" is not maths.
    delimited = [
        span for span in delimited_math(text) if not text[span.end : span.end + 1].isdigit()
    ]
    # Overwrite the delimited maths with line breaks, so that it is not found again as plain maths.
    # All positions stay the same, and a plain expression never continues across a line break.
    for span in delimited:
        text = text[: span.start] + "\n" * (span.end - span.start) + text[span.end :]
    return sorted(delimited + _plain_expressions(text))


def _plain_expressions(text: str) -> list[Span]:
    """Return the expressions that are written without delimiters, such as "3 + 2x".

    Neighbouring tokens that are not prose are joined into *chunks*. A chunk is an expression if it
    contains a number or a LaTeX command.
    """
    chunks: list[tuple[int, int]] = []  # The start and end of each chunk.
    for token in _TOKEN.finditer(text):
        without_math_names = _MATH_NAME.sub(" ", token[0])  # So that "sqrt(2)" is not prose.
        is_prose = _PROSE_WORD.search(without_math_names.lower())
        is_punctuation = token[0] in _PUNCTUATION
        if is_prose or is_punctuation:
            continue
        if chunks:
            chunk_start, chunk_end = chunks[-1]
            if _continues(text[chunk_start:chunk_end], addition=text[chunk_end : token.end()]):
                chunks[-1] = (chunk_start, token.end())
                continue
        chunks.append(token.span())

    spans = [Span(start, end, _trimmed(text[start:end])) for start, end in chunks]
    return [span for span in spans if _NUMERIC.search(span.content)]


def _continues(chunk: str, addition: str) -> bool:
    """Return whether the next token belongs to the same expression as the tokens in `chunk`.

    `addition` is all the text from the end of the chunk to the end of that token, such as " 2x".
    """
    # Only a single space, perhaps after a comma, may come between.
    if not re.fullmatch(r",? \S+", addition):
        return False
    # Within brackets every token continues the chunk, even after a comma, as in "(1, 2)".
    if _unclosed_brackets(chunk, opening="([{", closing=")]}") > 0:
        return True
    if addition.startswith(","):
        return False
    meet_at_operator = re.search(rf"{_OPERATOR}$", chunk) or re.match(rf" {_OPERATOR}", addition)
    form_one_number = chunk[-1].isdigit() and _REST_OF_NUMBER.fullmatch(addition)
    return bool(meet_at_operator or form_one_number)


def _trimmed(chunk: str) -> str:
    """Remove a chunk's `_SURROUNDINGS`, and an unmatched parenthesis at its start or end.

    Such a parenthesis belongs to the sentence: "(about 5)" has the chunk "5)". A parenthesis can
    also be matched by a square bracket, so that the interval "(0, 1]" stays whole.
    """
    chunk = _SURROUNDINGS.sub("", chunk)
    unclosed = _unclosed_brackets(chunk, opening="([", closing=")]")
    if unclosed > 0:
        return chunk.removeprefix("(")
    if unclosed < 0:
        return chunk.removesuffix(")")
    return chunk


def _unclosed_brackets(text: str, opening: str, closing: str) -> int:
    """Return the number of opening brackets minus the number of closing ones."""
    opened = sum(text.count(bracket) for bracket in opening)
    closed = sum(text.count(bracket) for bracket in closing)
    return opened - closed
