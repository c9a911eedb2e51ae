"""Find the final expression of a maths answer that has no LaTeX box, for the careful rule.

The expression may stand between delimiters such as $...$, or be plain text such as "3 + 2x". It is
taken whole or not at all: reading only the 2 of "3 + 2x" could make a wrong answer right.
"""

import re

from lm_eval_uspace.matching import cjk_numbers
from lm_eval_uspace.matching.latex import Span, delimited_math, join_with_condition

# Only this many characters at the end of an answer are read.
_MOST_CHARACTERS = 4000
# Markdown's bold and code marks, and an empty box. The ** of the power 2**3 is kept.
_MARKUP = re.compile(r"(?<![\d)])\*\*|\*\*(?![\d(])|__|`|\$?\\boxed\{ ?\}\$?")
# "answer is", "answer to the problem is" or "Answer:", but not "answer is not". The last
# part is the same in Korean, Chinese and Japanese.
_ANSWER_CUE = re.compile(
    r"\banswers?(?: \w+){0,4}? ?(?:\b(?:is|are|be)\b(?! not\b)|[:=\n])"
    r"|(?:(?<!오)답|答案|答え|正解)[은是为為は:\uff1a]",
    re.IGNORECASE,
)
# "I couldn't", "we are unable" or "stuck".
_GIVING_UP = re.compile(
    r"\b(?:I|we)(?: \w+)? ?(?:(?:could|can|do|did) ?(?:not|n?['\u2019]t)|unable|not sure|give up)\b"
    r"|\b(?:stuck|no idea)\b|모르겠|不知道|[わ分]かりません",
    re.IGNORECASE,
)
# A word after which a number is no result: "Step 3" names a place, and "not 3" rejects a value.
_BEFORE_NON_RESULT = re.compile(
    r"\b(?:step|case|equation|eq\.|lemma|theorem|part|problem|question|figure|section|page|attempt"
    r"|not|than)\s*$|不是\s*$",
    re.IGNORECASE,
)
# "Not" follows the value that it rejects in Korean and Japanese: 3이 아니라 or 3ではなく.
# A short word for what is counted may come between, such as the 개 of 3개가 아니라.
_AFTER_NON_RESULT = re.compile(r"\w{0,2}[이가] 아[니닙닌]|\w?では[なあ]")
# How many characters before an expression are searched for `_BEFORE_NON_RESULT`.
_NON_RESULT_REACH = 20
_SENTENCE_BREAK = re.compile(r"[.!?]\s")
_SINGLE_LETTER = re.compile(r"\s*[A-Za-z]\s*")
# A comma, "and" or "or", in English, Korean, Chinese or Japanese.
_LIST_JOINER = re.compile(r",? (?:and|or|또는) |, |[와과] | ?(?:或者?|和|、|と|または) ?")
# Words after a number that change its value: "3 million", "5 or more" or the 만 of "$3$만".
_MODIFIER = re.compile(
    r" (?:hundred|thousand|million|billion|trillion|or (?:more|less|fewer))\b"
    # The characters multiply by 10,000 or 100,000,000. `BOUND` is "or more" and its like.
    rf"| ?(?:[万萬亿億]|\w? ?{cjk_numbers.BOUND})|[만억]"
)

# A token of plain text: a run of characters other than spaces and CJK (Chinese, Japanese and
# Korean), without a final punctuation mark. The lookahead finds the token's end, where after at
# most one such mark no character from "!" to U+2FFF follows. That range has all but spaces and CJK.
_TOKEN = re.compile(r"[^\s\u3000-\ud7af\uff00-\uffef]+?(?=[.,;:!?]?(?![!-\u2fff]))")
# Letters that belong to maths: a LaTeX command, or a name such as sqrt.
_MATH_NAME = re.compile(r"\\[A-Za-z]+(?:\{[a-z ]+\})?|sqrt|pi|sin|cos|tan|log|ln|exp")
_PROSE_WORD = re.compile(
    r"[^\W\d_²³¹⁰-₉¼-¾⅐-⅞π]{3,}"  # Three letters in a row.
    r"|^(?:a[mnst]|b[ey]|i[fnst]|o[fnr]|[dgnst]o|up|[hw]e)$"  # A two-letter word: as, by, in, so.
)
# An operator or a relation, as a character or as a LaTeX command.
_OPERATOR = r"(?:[-+*/^=<>±\u2212\u00d7·÷≤≥≈]|\\(?:times|cdot|div|pm|[lg]eq?|approx))"
# The rest of a number that has a space in it: "2 1/2" or "10 000".
_REST_OF_NUMBER = re.compile(r" (?:\d+/\d+|\d{3})")
# What makes a run of tokens maths: a digit, a numeric symbol or a LaTeX command.
_NUMERIC = re.compile(r"[\d¼-¾⅐-⅞π²³]|\\[a-z]")
# What may surround plain maths: a list's bullet, an equals sign, a currency or quotation marks.
_SURROUNDINGS = re.compile(r"^(?:[-*=] |[$€£\"])|\"$")


def final_expression(text: str) -> str | None:
    """Return the expression that an answer ends on, or None if it has none or gives up.

    That is the first expression after the last "the answer is", or else the last one of all.
    Expressions that form a list with it are included, and are joined with commas.
    """
    text = _MARKUP.sub("", text[-_MOST_CHARACTERS:])
    text = _with_digits(text)
    expressions = [span for span in _all_expressions(text) if _may_be_result(text, span)]

    for cue in reversed(list(_ANSWER_CUE.finditer(text))):
        after_cue = [span for span in expressions if span.start >= cue.end()]
        # The expression must be in the same sentence as the "the answer is".
        if after_cue and not _SENTENCE_BREAK.search(text[cue.end() : after_cue[0].start]):
            return _leading_list(text, after_cue)
    return _last_expression(text, expressions)


def _with_digits(text: str) -> str:
    """Write CJK numbers in digits.

    A number that has digits, such as 3만 (30,000), is converted anywhere. One that is spelt out,
    such as 三万, could be part of a word, and so is converted only after "the answer is".
    """
    cue = _ANSWER_CUE.search(text)
    cue_end = cue.end() if cue else len(text)
    before_cue = cjk_numbers.with_scales_as_digits(text[:cue_end])
    return before_cue + cjk_numbers.with_numerals_as_digits(text[cue_end:])


def _may_be_result(text: str, span: Span) -> bool:
    text_before = text[max(0, span.start - _NON_RESULT_REACH) : span.start]
    return not (_BEFORE_NON_RESULT.search(text_before) or _AFTER_NON_RESULT.match(text, span.end))


def _last_expression(text: str, expressions: list[Span]) -> str | None:
    """Return the last expression with its list or condition, unless the answer gives up there."""
    # A single letter, as in "for all $n$", is the result only if there is nothing else.
    values = [span for span in expressions if not _SINGLE_LETTER.fullmatch(span.content)]
    if not values:
        values = expressions
    if not values:
        return None

    last = values[-1]
    start_of_sentence = _SENTENCE_BREAK.split(text[: last.start])[-1]
    if _GIVING_UP.search(start_of_sentence) or _GIVING_UP.search(text, last.end):
        return None
    if len(values) > 1:
        # "$f(x) = cx$, where $c > 0$" gives "f(x) = cx, c > 0". Unrelated values give None.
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

    A `_MODIFIER` after the list, such as "million", is kept as LaTeX text.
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
    return bool(_LIST_JOINER.fullmatch(text[left.end : right.start]))


def _all_expressions(text: str) -> list[Span]:
    """Return the delimited and the plain maths in a text, in order."""
    # In "from $5 to $10" the signs are not delimiters, which the digit after the second one shows.
    delimited = [
        span for span in delimited_math(text) if not text[span.end : span.end + 1].isdigit()
    ]
    # Line breaks overwrite those spans. They keep the positions, and end any run of plain maths.
    for span in delimited:
        text = text[: span.start] + "\n" * (span.end - span.start) + text[span.end :]
    return sorted(delimited + _plain_expressions(text))


def _plain_expressions(text: str) -> list[Span]:
    """Return each run of tokens that belong together, are not prose, and hold a number."""
    runs: list[tuple[int, int]] = []  # The start and end of each run.
    for token in _TOKEN.finditer(text):
        is_prose = _PROSE_WORD.search(_MATH_NAME.sub(" ", token[0]).lower())
        if is_prose or token[0] in ".,;:!?":
            continue
        if runs:
            run_start, run_end = runs[-1]
            if _continues(run=text[run_start:run_end], addition=text[run_end : token.end()]):
                runs[-1] = (run_start, token.end())
                continue
        runs.append(token.span())

    spans = [Span(start, end, _trimmed(text[start:end])) for start, end in runs]
    return [span for span in spans if _NUMERIC.search(span.content)]


def _continues(run: str, addition: str) -> bool:
    """Return whether the next token belongs to the same expression as the tokens in `run`.

    `addition` is all the text from the end of the run to the end of that token, such as " 2x".
    """
    # Only a single space, perhaps after a comma, may come between.
    if not re.fullmatch(r",? \S+", addition):
        return False
    # Within brackets every token continues the run, even after a comma, as in "(1, 2)".
    if _unclosed_brackets(run, opening="([{", closing=")]}") > 0:
        return True
    if addition.startswith(","):
        return False
    meet_at_operator = re.search(rf"{_OPERATOR}$", run) or re.match(rf" {_OPERATOR}", addition)
    form_one_number = run[-1].isdigit() and _REST_OF_NUMBER.fullmatch(addition)
    return bool(meet_at_operator or form_one_number)


def _trimmed(run: str) -> str:
    """Return a run without its `_SURROUNDINGS`, or a bracket that belongs to the sentence."""
    run = _SURROUNDINGS.sub("", run)
    unclosed = _unclosed_brackets(run, opening="([", closing=")]")
    if unclosed > 0:
        return run.removeprefix("(")
    if unclosed < 0:
        return run.removesuffix(")")
    return run


def _unclosed_brackets(text: str, opening: str, closing: str) -> int:
    """Return the number of opening brackets minus the number of closing ones."""
    opened = sum(text.count(bracket) for bracket in opening)
    closed = sum(text.count(bracket) for bracket in closing)
    return opened - closed
