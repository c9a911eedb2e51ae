"""Find the prediction in a maths answer that has no LaTeX box, for the careful rule.

An *expression* is a piece of maths. It is either *delimited*, as in $3 + 2x$, or *plain*, as in
3 + 2x. It is taken whole or not at all: reading only the 2 could make a wrong answer right.

Each expression is held in a `Span`. Its `start` and `end` include any delimiters, and its `content`
does not. A *cue* is a phrase that announces the answer, such as "the answer is". *CJK* stands for
Chinese, Japanese and Korean.
"""

import re

from lm_eval_uspace.matching import cjk_numbers
from lm_eval_uspace.matching.latex import Span, delimited_math, join_with_condition

# Only this many characters at the end of an answer are read.
_TAIL_LENGTH = 4000
# Python's ** for a power, as in x**2. It has a digit, a parenthesis or a lone letter on each side.
_LONE_LETTER = r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])"
_BASE_END = rf"(?:[\d)]|{_LONE_LETTER})"
_EXPONENT_START = rf"(?:[\d(]|{_LONE_LETTER})"
_POWER = rf"(?<={_BASE_END})\*\*{_EXPONENT_START}"
# A bold number directly before a letter: **2**x is 2x, and not the power 2**x.
_BOLD_BEFORE_LETTER = re.compile(r"(?<!\S)\*\*(?P<number>[\d.,]+)\*\*(?=[A-Za-z]+\b(?!\*))")
_MARKUP = re.compile(
    rf"(?!{_POWER})\*\*"  # Every other ** is taken for Markdown's mark for bold.
    r"|__|`"  # Markdown's other mark for bold, and its mark for code.
    r"|\$?\\boxed\{ ?\}\$?"  # An empty box.
)
_CUE = re.compile(
    r"\banswers?(?: \w+){0,4}? ?"  # "answer" and up to four more words: "answer to the problem".
    r"(?:\b(?:is|are|be)\b(?! not\b)"  # Then a verb: "is" or "must be", but not "is not".
    r"|[:=\n])"  # Or then a colon, an equals sign, or the line break after a heading.
    r"|(?:(?<!오)답|答案|答え|正解)"  # "Answer" in CJK, except for 오답 ("wrong answer").
    r"[은是为為は:\uff1a]",  # Then a character that acts as "is", or a normal or wide colon.
    re.IGNORECASE,
)
_NEGATION_SUFFIX = r"(?:not|n?['\u2019]t)"  # As in "cannot", "don't" and "can't".
_GIVING_UP = re.compile(
    r"\b(?:I|we)(?: \w+)? ?"  # "I" or "we", and perhaps one more word: "we are".
    rf"(?:(?:could|can|do|did) ?{_NEGATION_SUFFIX}|unable|not sure|give up)\b"
    r"|\b(?:stuck|no idea)\b"
    r"|모르겠|不知道|[わ分]かりません",  # "I don't know" in CJK.
    re.IGNORECASE,
)
# Words that rule out the expression after them, as in "Step 3", "not 3" or "less than 3".
_EXCLUDING_WORD_BEFORE = re.compile(
    r"\b(?:step|case|equation|eq\.|lemma|theorem|part|problem|question|figure|section|page|attempt"
    r"|not|than)\s*$"
    r"|不是\s*$",  # Chinese for "is not".
    re.IGNORECASE,
)
_LOOK_BACK_CHARACTERS = 20
# In Korean and Japanese, "not" follows the number, perhaps after a short unit.
_NEGATION_AFTER = re.compile(
    r"\w{0,2}[이가] 아[니닙닌]"  # Korean: 3이 아니라 ("not 3") or 3개가 아니라 ("not 3 pieces").
    r"|\w?では[なあ]"  # Japanese: 3ではなく ("not 3").
)
_SENTENCE_BREAK = re.compile(r"[.!?]\s")
_SINGLE_LETTER = re.compile(r"\s*[A-Za-z]\s*")
# A comma, "and" or "or", in English or CJK.
_LIST_SEPARATOR = re.compile(r",? (?:and|or|또는) |, |[와과] | ?(?:或者?|和|、|と|または) ?")
# Words after a number that change its meaning, as in "3 million" or "5 or more".
_MODIFIER = re.compile(
    r" (?:hundred|thousand|million|billion|trillion|or (?:more|less|fewer))\b"
    r"| ?(?:[万萬亿億]"  # Chinese and Japanese for "ten thousand" and "hundred million".
    rf"|\w? ?{cjk_numbers.BOUND})"  # An optional unit and a bound: 5개 이상 ("5 pieces or more").
    r"|[만억]"  # Korean for "ten thousand" and "hundred million", directly after the number.
)


def final_expression(text: str) -> str | None:
    """Return the expression that an answer gives as its result, or None if it gives none.

    If a cue announces an expression, the last such cue decides. Otherwise the result is the last
    expression in the text, unless the model gives up. An expression that is part of a list is
    returned with that list: "1, 2 or 3" gives "1, 2, 3".
    """
    text = _BOLD_BEFORE_LETTER.sub(r"\g<number>", text[-_TAIL_LENGTH:])
    text = _MARKUP.sub("", text)
    text = _convert_cjk_numbers(text)
    expressions = [span for span in _all_expressions(text) if not _is_ruled_out(text, span)]

    for cue in reversed(list(_CUE.finditer(text))):
        following = [span for span in expressions if span.start >= cue.end()]
        if following and _are_in_one_sentence(text, cue.end(), following[0].start):
            return _as_prediction(text, _list_at_start(text, following))
    return _prediction_without_cue(text, expressions)


def _convert_cjk_numbers(text: str) -> str:
    """Write CJK numbers in digits.

    A number that is partly in digits, such as 3만 (30,000), is converted anywhere. A spelt-out
    number, such as 三万, could be part of a word, and so is converted only once a cue has occurred.
    """
    first_cue = _CUE.search(text)
    cue_end = first_cue.end() if first_cue else len(text)
    partly_converted = cjk_numbers.with_scales_as_digits(text[:cue_end])
    fully_converted = cjk_numbers.with_numerals_as_digits(text[cue_end:])
    return partly_converted + fully_converted


def _is_ruled_out(text: str, expression: Span) -> bool:
    """Return whether the words around an expression show that it is not the result: "Step 3"."""
    text_before = text[max(0, expression.start - _LOOK_BACK_CHARACTERS) : expression.start]
    return bool(
        _EXCLUDING_WORD_BEFORE.search(text_before) or _NEGATION_AFTER.match(text, expression.end)
    )


def _are_in_one_sentence(text: str, start: int, end: int) -> bool:
    """Return whether no sentence ends between two positions in the text."""
    return not _SENTENCE_BREAK.search(text[start:end])


def _prediction_without_cue(text: str, expressions: list[Span]) -> str | None:
    """Return the prediction that the last expressions make, or None if there is none."""
    # A single letter, as in "for all $n$", is the result only if there is nothing else.
    non_letters = [span for span in expressions if not _SINGLE_LETTER.fullmatch(span.content)]
    candidates = non_letters or expressions
    if not candidates or _gives_up_at(text, candidates[-1]):
        return None
    if len(candidates) > 1:
        # "$f(x) = cx$, where $c > 0$" gives "f(x) = cx, c > 0".
        with_condition = join_with_condition(text, candidates[-2], condition=candidates[-1])
        if with_condition:
            return with_condition
    return _as_prediction(text, _list_at_end(text, candidates))


def _gives_up_at(text: str, expression: Span) -> bool:
    """Return whether the model gives up in the expression's sentence, or in a later one."""
    sentence_so_far = _SENTENCE_BREAK.split(text[: expression.start])[-1]
    return bool(_GIVING_UP.search(sentence_so_far) or _GIVING_UP.search(text, expression.end))


def _list_at_start(text: str, expressions: list[Span]) -> list[Span]:
    """Return the first expression, and those that form a list with it, as in "1, 2 or 3"."""
    members = [expressions[0]]
    for span in expressions[1:]:
        if not _are_list_neighbours(text, members[-1], span):
            break
        members.append(span)
    return members


def _list_at_end(text: str, expressions: list[Span]) -> list[Span]:
    """Return the last expression, preceded by those that form a list with it."""
    members = [expressions[-1]]
    for span in reversed(expressions[:-1]):
        if not _are_list_neighbours(text, span, members[0]):
            break
        members.insert(0, span)
    return members


def _are_list_neighbours(text: str, left: Span, right: Span) -> bool:
    """Return whether only a comma, "and" or "or" separates the two expressions."""
    return bool(_LIST_SEPARATOR.fullmatch(text[left.end : right.start]))


def _as_prediction(text: str, expressions: list[Span]) -> str:
    """Write one or more expressions in LaTeX, separated by commas.

    A `_MODIFIER` after the last one is kept, so that "3 million" is not graded as 3.
    """
    latex = ", ".join(span.content for span in expressions)
    modifier = _MODIFIER.match(text, expressions[-1].end)
    if modifier:
        latex += r"\text{" + modifier.group() + "}"
    return latex


def _all_expressions(text: str) -> list[Span]:
    """Return the delimited and the plain expressions, in the order of the text."""
    delimited = [span for span in delimited_math(text) if not _is_between_prices(text, span)]
    # Overwrite the delimited expressions with line breaks, so that they are not found again.
    # All positions stay the same, and a plain expression never continues across a line break.
    for span in delimited:
        text = text[: span.start] + "\n" * (span.end - span.start) + text[span.end :]
    return sorted(delimited + _plain_expressions(text))


def _is_between_prices(text: str, span: Span) -> bool:
    """Return whether a digit follows the closing delimiter, as with "$5 to $" in "$5 to $10"."""
    next_character = text[span.end : span.end + 1]  # "" at the end of the text.
    return next_character.isdigit()


# The rest of this module finds the plain expressions. It splits the text into *words*, such as
# "is", "3.5" and "+", drops the words that are prose, and joins neighbouring words into *chunks*.

_PUNCTUATION = ".,;:!?"
_CJK_RANGES = r"\u3000-\ud7af\uff00-\uffef"  # The scripts, and their wide punctuation and letters.
_WORD_END = (
    r"(?:\Z"  # The end of the text.
    r"|[\x00-\x20]"  # An ASCII space or control character, such as a line break.
    r"|[\u3000-\U0010ffff])"  # A CJK character or a later one, so that most emoji end a word.
)
_FINAL_PUNCTUATION = rf"[{_PUNCTUATION}](?={_WORD_END})"
_WORD_CHARACTER = rf"[^\s{_CJK_RANGES}]"  # Anything but white space and CJK text.
_WORD = rf"{_WORD_CHARACTER}+?(?={_FINAL_PUNCTUATION}|{_WORD_END})"
# Finds "is", "3.5" and "." in "is 3.5.", and only "3" in "答案是3个".
_WORD_OR_PUNCTUATION = re.compile(f"{_FINAL_PUNCTUATION}|{_WORD}")

# Letters that belong to maths: a LaTeX command such as \frac or \text{cm}, or a name such as sqrt.
# They can be anywhere in a word, as in "2pi".
_MATH_NAME = re.compile(r"\\[A-Za-z]+(?:\{[a-z ]+\})?|sqrt|pi|sin|cos|tan|log|ln|exp")
_SUPER_AND_SUBSCRIPTS = "²³¹⁰-₉"  # The range from ⁰ to ₉, and the three digits that it lacks.
_FRACTIONS = "¼-¾⅐-⅞"  # Two ranges of characters.
_MATH_CHARACTER = rf"[\d_{_SUPER_AND_SUBSCRIPTS}{_FRACTIONS}π]"
_LETTER = rf"(?:(?!{_MATH_CHARACTER})\w)"  # `\w` alone would also match the maths characters.
_TWO_LETTER_WORDS = "am|an|as|at|be|by|do|go|he|if|in|is|it|no|of|on|or|so|to|up|we"
_SIGN_OF_PROSE = re.compile(rf"{_LETTER}{{3,}}|^(?:{_TWO_LETTER_WORDS})$")

# An operator or a relation, as a character or as a LaTeX command. U+2212 is the minus sign, and
# U+00D7 is the multiplication sign.
_OPERATOR = r"(?:[-+*/^=<>±\u2212\u00d7·÷≤≥≈]|\\(?:times|cdot|div|pm|[lg]eq?|approx))"
# The rest of a number that has a space in it: "2 1/2" or "10 000".
_REST_OF_NUMBER = re.compile(r" (?:\d+/\d+|\d{3})")
_NUMBER_OR_LATEX_COMMAND = re.compile(rf"[\d{_FRACTIONS}π²³]|\\[a-z]")
_DECORATION = re.compile(
    r"^(?:[-*=] "  # At the start, a list's bullet or an equals sign,
    r"|[$€£\"])"  # or a currency sign or a quote.
    r"|\"$"  # At the end, a quote.
)


def _plain_expressions(text: str) -> list[Span]:
    """Return the chunks that contain a number or a LaTeX command, such as "3 + 2x"."""
    chunk_bounds: list[tuple[int, int]] = []
    for match in _WORD_OR_PUNCTUATION.finditer(text):
        word = match.group()
        if _is_prose(word) or word in _PUNCTUATION:
            continue
        if chunk_bounds:
            start, end = chunk_bounds[-1]
            if _can_extend(chunk=text[start:end], addition=text[end : match.end()]):
                chunk_bounds[-1] = (start, match.end())
                continue
        chunk_bounds.append(match.span())

    chunks = [Span(start, end, _trim_chunk(text[start:end])) for start, end in chunk_bounds]
    return [chunk for chunk in chunks if _NUMBER_OR_LATEX_COMMAND.search(chunk.content)]


def _is_prose(word: str) -> bool:
    """Return whether a word has three letters in a row, or is a common word of two letters.

    The letters of a `_MATH_NAME` do not count. Thus "xy" and "sqrt(2)" are not prose.
    """
    without_math_names = _MATH_NAME.sub(" ", word)
    return bool(_SIGN_OF_PROSE.search(without_math_names.lower()))


def _can_extend(chunk: str, addition: str) -> bool:
    """Return whether `chunk + addition` is still one expression, as "3 +" and " 2x" are.

    `addition` is the text from the end of the chunk to the end of the next word that is not prose.
    """
    # Only a single space, perhaps after a comma, may separate the chunk from the word.
    if not re.fullmatch(r",? \S+", addition):
        return False
    is_within_brackets = _bracket_balance(chunk, opening="([{", closing=")]}") > 0
    if is_within_brackets:  # A comma does not end the chunk here, as in "(1, 2)".
        return True
    if addition.startswith(","):
        return False
    meet_at_operator = re.search(rf"{_OPERATOR}$", chunk) or re.match(rf" {_OPERATOR}", addition)
    form_one_number = chunk[-1].isdigit() and _REST_OF_NUMBER.fullmatch(addition)
    return bool(meet_at_operator or form_one_number)


def _trim_chunk(chunk: str) -> str:
    """Remove a chunk's `_DECORATION`, and an unpaired parenthesis at its start or end.

    Such a parenthesis belongs to the sentence: "(about 5)" has the chunk "5)".
    """
    chunk = _DECORATION.sub("", chunk)
    # Square brackets count too, so that the interval "(0, 1]" stays whole.
    balance = _bracket_balance(chunk, opening="([", closing=")]")
    if balance > 0:
        return chunk.removeprefix("(")
    if balance < 0:
        return chunk.removesuffix(")")
    return chunk


def _bracket_balance(text: str, opening: str, closing: str) -> int:
    """Return the number of opening brackets minus the number of closing ones."""
    opened = sum(text.count(bracket) for bracket in opening)
    closed = sum(text.count(bracket) for bracket in closing)
    return opened - closed
