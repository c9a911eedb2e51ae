"""Find option letters that follow a cue, such as the B in "the answer is (B)".

A *cue* is a pattern that ends where a chosen letter is expected. There are three, from the
strongest to the weakest: `STATEMENT_CUE`, `PRAISE_CUE` and `MENTION_CUE`. `letters_after` yields
the letter after each match of a cue, unless that letter is a word, a symbol or a list's bullet.
`letters.py` decides from these letters which option the answer chooses.

The caller must first remove formatting such as bold type, but leave LaTeX boxes and answer tags.
`item_letters` holds the letters of the item's options, such as "ABCD".
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

SEVERAL_LETTERS = "several"
"""The value returned instead of a letter when the text chooses several, as in "(B) or (E)"."""

# Parts of the cues.
OPTION_WORD = r"(?:(?:option|choice|letter)s?\b[ :]{0,2})"
"""A pattern for the "option " of "option B"."""
_FILLER_WORD = (
    r"(?:therefore|thus|then|indeed|clearly|probably|(?:most )?likely|actually|definitely|still"
    r"|simply|either|just|the)\b"
)
_IS = r"(?:is|was|are|remains|(?:would|should|must|will|has to|seems to|appears to) be)\b"
_CORRECT = r"(?:correct|right|best|closest|final|most (?:likely|appropriate|accurate))"
# Up to 8 spaces or punctuation marks. The escapes are an opening curly quote and two long dashes.
_GAP = r"[\s:=,.>\"'\u201c\u2013\u2014-]{0,8}"
# The text between a verb and the letter: ", therefore, option " in "is, therefore, option B".
_FILLER = rf"{_GAP}(?:{_FILLER_WORD}{_GAP}){{0,3}}{OPTION_WORD}?"
# "The answer is" in other languages: "respuesta correcta es la" or "Antwort:".
_FOREIGN_STATEMENT = (
    r"\b(?:respuesta|resposta|risposta|réponse|antwort|antwoord|jawaban(?:nya)?|ответ)"
    r"(?: \w+)??"  # An optional word, such as "correcta".
    r"(?: (?:es|é|è|est|ist|lautet|is|adalah)\b| ?[:\u2014-])"  # "is", or a colon or a dash.
    r"(?: (?:la|a|l'option)(?= ))?"  # An optional article, such as "la" in "es la B".
)

# A noun such as "answer" or "best option", but not "wrong answer".
_ANSWER_NOUN = rf"(?<!wrong )(?<!incorrect )\b(?:answers?|{_CORRECT} (?:option|choice|one|letter))"
# What links that noun to the letter. Each line is one alternative.
_LINK_AFTER_NOUN = (
    # " to this question is", " here is", ", therefore, is" or just " is".
    rf"(?: to (?:\w+ ){{1,3}}?| here |,? therefore,? | ){_IS}"
    r"|\"? ?[:=\n\u2013\u2014-]"  # ":", "=", a line break or a dash, as in `"answer": "B"`.
    r"| (?=\()"  # A space before an opening bracket, as in "answer (B)".
)

STATEMENT_CUE = re.compile(
    rf"{_ANSWER_NOUN}(?:{_LINK_AFTER_NOUN}){_FILLER}"  # "the answer is"
    rf"|\bi(?: would| will|'d|'ll)? (?:choose|pick|select|go with){_FILLER}"  # "I'd go with"
    rf"|<answer>\s?|\\boxed\{{ ?{OPTION_WORD}?"  # An answer tag or a LaTeX box.
    rf"|(?:{_FOREIGN_STATEMENT}){_GAP}",
    re.IGNORECASE,
)
"""The cue of an explicit statement, such as "the answer is" or "I choose"."""

PRAISE_CUE = re.compile(
    r"(?<!\S)"  # The start of the text, or a position after white space.
    # "B is correct." or "(B) seems the best option", but not "B is correct only if".
    rf"(?=\(?[A-Z]\)? (?:is|seems) (?:the )?{_CORRECT}(?: answer| option| choice| one|\.|$))"
)
"""The cue of a letter that is called right, as in "(B) is the correct answer".

A cue must end where the letter starts, but here the words come after the letter. So the pattern is
a lookahead, whose empty match lies just before the letter.
"""

MENTION_CUE = re.compile(
    rf"\b{OPTION_WORD}"  # "option B"
    # A word or a punctuation mark before a bracket, as in "leaves (B)" or "Paris: (B)".
    r"|(?:\b(?:is|be|it's|so|thus|hence|therefore|leaves|matches|to)|[:,.]) (?=\()"
    r"|^[ #>-]{0,4}",  # The start of a line, after any marks of a heading or a list.
    re.IGNORECASE | re.MULTILINE,
)
"""The cue of a letter that is only mentioned."""

# A letter, as in "B", "(B)" or "[B]". The conditional `(?(open)...)` takes a closing bracket only
# if there was an opening one. The closing bracket may be absent, as in "(B, Paris)".
_LETTER = re.compile(r"(?P<open>[(\[] ?)?(?P<letter>[A-Za-z])(?(open)(?: ?[)\]])?)")

# Text right after a letter which shows that the letter is part of a word or a formula.
_PART_OF_SOMETHING_LONGER = re.compile(
    r"[A-Za-z0-9]"  # Calcium, B12
    r"|[\u00c0-\u024f]"  # An accented Latin letter, as in Bézier.
    r"|[_^(+]"  # A_1, B^2, F(x), C++
    r"|['\u2019-]\w"  # I'm, C-14
    r"|\.[A-Za-z]\.|/[a-z]"  # e.g., J/kg
    # An operator, plain or in LaTeX, and the start of its second operand: E = mc, A \leq B
    r"| ?(?:[=<>≤≥≠≈+]|\\(?:[lgn]eq?|approx|propto|in|cdot|times|cup|cap|to)\b) ?[-\w\\]"
)
# Text after an "I" which shows that it is a Roman numeral, as in "I and II" or "(i), (iii)".
_MORE_ROMAN_NUMERALS = re.compile(r"\)?(?:,| and| or| &) \(?(?:ii|iii|iv)\b", re.IGNORECASE)
# Words that suggest that the letter before them is an option. In "A because", A is not an article.
_LINKING_WORD = (
    r"(?:because|since|as|and|or|is|which|but|so|with|for|given|based|due|here|rather|not)\b"
)
# A word after a letter, as in "B cells" or "A large", unless it is a linking word. A LaTeX command
# or a quotation after the letter also matches.
_NEXT_WORD = re.compile(rf" (?!{_LINKING_WORD})[\w\\\"]")

# What joins a second letter to a first: " or maybe ", ", " or "/".
_JOINER = re.compile(
    rf"(?:,? (?:or|and|&) (?:maybe |possibly |perhaps )?| ?[,/] ?)(?i:{OPTION_WORD})?"
)
# A joiner that includes the first option's text: " Paris and " in "(A) Paris and (B) Lyon".
# The second letter must look like an option's: "(B)", or "B." or "B)" before its text.
_JOINER_AFTER_TEXT = re.compile(r"[.:]? [^.\n]{1,80}? (?:and|or) (?=\([A-Z]\)|[A-Z][.)] \w)")
# Signs that the text between two letters is an explanation rather than an option's text.
_EXPLANATION = re.compile(r"\b(?:not|because|since|as|than|while)\b|[(;]")
# One more letter of an enumeration, such as ", (D)" or " and E".
_FURTHER_LETTER = r",? (?:and |or )?\(?[A-Z]\)?"
# Text after a second letter that shows a new clause, such as " is" in "(B), and (C) is wrong".
_NEW_CLAUSE = re.compile(
    r" (?:is|was|would|does|has|can|cannot|fails|being|having|seems|gives|ignores|only|merely)\b"
    # Further letters and a plural verb, such as " and (D) are" in "(B), (C) and (D) are wrong".
    rf"|(?:{_FURTHER_LETTER})+ (?:are|were|being|fail|do|would)\b"
    r"|,? (?:though|however)\b"
)
# The rest of an option's line, and the start of the next one: ". Paris\nB. ".
_NEXT_OPTION_LINE = re.compile(r"[.):]? .+\n\(?[A-Z][.):] ")
# How many characters after a letter are searched for the next entry of its list.
_LIST_REACH = 2000


class CuedLetter(NamedTuple):
    """A letter that follows a cue."""

    letter: str
    """The letter in upper case, or `SEVERAL_LETTERS`."""
    cue_start: int
    """The position at which the cue begins."""
    end: int
    """The position after the letter and its closing bracket, if it has one."""


def letters_after(
    cue: re.Pattern[str], text: str, item_letters: str, *, may_precede_word: bool = False
) -> Iterator[CuedLetter]:
    """Yield each of the item's letters that directly follows a match of the cue.

    With `may_precede_word`, a capital other than "A" and "I" counts even if another word follows
    it, as in "The answer is B cells". The caller tries this only if it found no clearer letter.
    """
    for cue_match in cue.finditer(text):
        letter_match = _letter_at(text, cue_match.end(), may_precede_word=may_precede_word)
        if not letter_match:
            continue
        letter = letter_match["letter"].upper()
        if letter not in item_letters or _heads_a_list(text, letter_match):
            continue
        if _is_joined_to_another(text, letter_match, item_letters):
            letter = SEVERAL_LETTERS
        yield CuedLetter(letter, cue_start=cue_match.start(), end=letter_match.end())


def _letter_at(text: str, start: int, *, may_precede_word: bool = False) -> re.Match[str] | None:
    """Return the match of `_LETTER` at `start`, or None if no option's letter stands there."""
    match = _LETTER.match(text, start)
    if not match:
        return None
    letter = match["letter"]
    if letter in "Ii" and _MORE_ROMAN_NUMERALS.match(text, match.end("letter")):
        return None
    has_closing_bracket = match.end() > match.end("letter")
    if has_closing_bracket:  # A letter in brackets stands alone, whatever follows it.
        return match
    if _PART_OF_SOMETHING_LONGER.match(text, match.end()):
        return None
    if _NEXT_WORD.match(text, match.end()):
        # Before another word, "A" may be the article, "I" the pronoun, and "x" a variable.
        may_be_a_word = letter in "AI" or letter.islower()
        if may_be_a_word or not may_precede_word:
            return None
    return match


def _heads_a_list(text: str, letter_match: re.Match[str]) -> bool:
    """Return whether a letter only marks an entry of a list, and so is not a choice.

    A lower-case "(a)" marks an entry if "(b)" follows later, as in the steps of a solution. A
    capital marks an entry if it starts a line and the next line starts with such a mark, as when
    the model repeats the options.
    """
    letter = letter_match["letter"]
    start, end = letter_match.span()
    text_after = text[end : end + _LIST_REACH]
    if letter.islower():
        next_letter = chr(ord(letter) + 1)
        next_entry = rf"(?:^|\s)\(?{re.escape(next_letter)}\) "  # " (b) " or " b) "
        return bool(re.search(next_entry, text_after))
    starts_line = start == 0 or text[start - 1] == "\n"
    return starts_line and bool(_NEXT_OPTION_LINE.match(text_after))


def _is_joined_to_another(text: str, letter_match: re.Match[str], item_letters: str) -> bool:
    """Return whether a letter is chosen together with another, as in "(B) or (E)"."""
    end = letter_match.end()
    joiner = _JOINER.match(text, end) or _JOINER_AFTER_TEXT.match(text, end)
    if not joiner or _EXPLANATION.search(joiner[0]):
        return False
    second_match = _letter_at(text, joiner.end())
    if not second_match or _NEW_CLAUSE.match(text, second_match.end()):
        return False
    first = letter_match["letter"]
    second = second_match["letter"]
    # Option letters are all upper case or all lower case, so the a in "(B), a" is not an option.
    have_same_case = first.isupper() == second.isupper()
    return first != second and have_same_case and second.upper() in item_letters
