"""Read which option a multiple-choice answer chooses.

`paper_letter` is the paper's rule, and `careful_letter` is ours. Both take the answer's text and
`item_letters`, the letters of the item's options, such as "ABCD".

The careful rule looks for letters next to a *cue*. From the strongest to the weakest, the cues are:

- A *statement*: "the answer is B", "the answer would be B", "I choose B", or B in a LaTeX box.
- *Praise*: "B is correct".
- A *mention*: "option B", "that leaves (B)", or a B at the start of a line.

A *dismissal* is a phrase that rules an option out, as in "(A) is wrong" or "rather than (A)".

If a cue has more than one letter, as in "the answer is (B) or (E)", the private functions here
return the string `SEVERAL_LETTERS` in place of a letter.
"""

import re
import string
import unicodedata
from collections.abc import Iterator

from lm_eval_uspace.matching import cjk_letters
from lm_eval_uspace.matching.letter_cues import (
    MENTION_CUE,
    OPTION_WORD,
    PRAISE_CUE,
    SEVERAL_LETTERS,
    STATEMENT_CUE,
    CuedLetter,
    letters_after,
)

LETTERS = string.ascii_uppercase
"""The letters that options can have. An item with four options has the first four."""

# A whole line that is one letter: "B", "(b)" or "B.".
_LETTER_ONLY_LINE = re.compile(r"\(?[A-Za-z]\)?\.?")
# A line that starts with an option: "B. ", "(B) " or "- B: ".
_OPTION_LINE = re.compile(r"^(?:- )?\(?[A-Z][.):] ", re.MULTILINE)
# A capital in brackets, such as "(B)".
_BRACKETED_CAPITAL = re.compile(
    r"(?<![A-Za-z0-9_^}\])])"  # Not attached to a formula on its left, as in "P(A)".
    r"\(([A-Z])\)"
    r"(?![A-Za-z0-9^_/])"  # Not attached to a formula on its right, as in "(B)^2".
)
# The units whose symbols, A to J, are also the letters of the first ten options.
_UNIT = r"(?:amp|ampere|bel|celsius|coulomb|fahrenheit|farad|gauss|henry|joule)s?|henries?"
# A unit's name just before its symbol: "joules " in "joules (J)".
_UNIT_BEFORE = re.compile(rf"\b(?:{_UNIT}) $")

# The last characters of a text that looks complete. The final two are the Chinese and the
# Devanagari full stop.
_COMPLETE_ENDINGS = (".", ")", "!", '"', "。", "\u0964")
# The end of the sentence that contains a cue.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])[.!?](?=\s|$)"  # ".", "!" or "?", except after a single capital: "B. Paris".
    r"|[。\n]"  # A Chinese full stop, or a line break.
    r"|$"  # The end of the searched text.
)
_CLAUSE_END = re.compile(r"[,;]| (?:since|because|as|but) ")

_HYPOTHETICAL_WORD = re.compile(
    r"\b(?:if|had|were|unless|otherwise|without|suppose)\b", re.IGNORECASE
)
_CONCLUDING_WORD = re.compile(r"\b(?:so|thus|hence|therefore|leaves|conclusion)\b", re.IGNORECASE)
# A dismissal after a letter, as in "(A) is clearly wrong" or "(A) is ruled out".
_DISMISSAL_AFTER = re.compile(
    r"[^.\n]{0,40}?"  # A few words of the same sentence, such as " is clearly ".
    r"(?:\b(?:not|cannot|wrong|incorrect|false|fails|out)\b|n't)"
)
# A dismissal just before a letter, as in "rather than (B)" or "rule out (A) and (B)".
_DISMISSAL_BEFORE = re.compile(
    r"(?:\b(?:not|cannot|out|eliminate|reject|neither|unlike|than|instead of)|n't)"
    r"(?: (?!but)\w+){0,2} "  # Up to two more words, but no "but": "not hot but (B)" chooses B.
    r"(?:\([A-Z]\),? (?:n?or |and )?)*$",  # Any letters that are dismissed with this one.
    re.IGNORECASE,
)

# How many characters a search reads, in one direction. The exact numbers are arbitrary.
_SENTENCE_WINDOW = 300
_CLAUSE_WINDOW = 60
_WINDOW_BEFORE_BRACKET = 40
_WINDOW_BEFORE_MENTION = 30

_MOST_CHARACTERS_IN_BRIEF_ANSWER = 200
_FEWEST_LINES_IN_OPTION_LIST = 3

# Pairs of a pattern and its replacement. The order matters: a bold capital must be found before
# its asterisks are dropped.
_MARKUP_REPLACEMENTS = [
    # LaTeX's font commands are unwrapped: \text{B} becomes B.
    (re.compile(r"\\(?:text|math|operatorname)\w{0,4} ?\{([^{}]{0,200})\}"), r"\1"),
    # A bold capital keeps its emphasis as brackets, unless it already has them: **B** becomes (B).
    (re.compile(r"(?<!\()(\*\*|__)([A-Z])\.?\1"), r"(\2)"),
    # Other markup is dropped.
    (
        re.compile(
            r"\\[()\[\],;! ]|\\left|\\right"  # LaTeX's delimiters and spaces, such as \( and \;
            r"|[*`$]"  # Markdown's emphasis and code marks, and the $ around a formula.
            r"|(?<!\w)_+|(?<!_)_+(?!\w)"  # The underscores of _word_, but not that of x_1.
        ),
        "",
    ),
    # \boxed{A} or \boxed{B} becomes \boxed{A or B}. Otherwise the last box would count as chosen.
    (re.compile(r"\}( {0,3}(?:or|and|,) {0,3})\\boxed\{"), r"\1"),
]


def paper_letter(text: str, item_letters: str) -> str | None:
    """Return the letter that the paper's rule reads from an answer, or None.

    The rule tries "answer is (X)", then "Answer: X", and then X as a word of its own. It takes the
    last match of the first pattern that has one.
    """
    any_letter = f"([{item_letters}])"
    patterns = (rf"answer is \(?{any_letter}", rf"[Aa]nswer:\s*{any_letter}", rf"\b{any_letter}\b")
    for pattern in patterns:
        matches = re.findall(pattern, text)
        if matches:
            return matches[-1]
    return None


def careful_letter(text: str, item_letters: str) -> str | None:
    """Return the letter that an answer chooses, or None if it makes no single choice.

    The strongest evidence decides. If that evidence names several letters, as in "the answer is
    (B) or (E)", the result is None.
    """
    text = _normalized(text)
    letter = (
        _last_stated_letter(text, item_letters)
        or _last_praised_letter(text, item_letters)
        or _letter_alone_on_last_line(text, item_letters)
        or _hinted_letter(text, item_letters)
    )
    return None if letter == SEVERAL_LETTERS else letter


def _normalized(text: str) -> str:
    """Return the text in the plain form that the careful rule reads.

    Markup, blank lines and repeated spaces are removed. Chinese, Japanese and Korean cues are
    translated to English.
    """
    text = unicodedata.normalize("NFKC", text)  # Full-width letters and brackets become ASCII.
    for pattern, replacement in _MARKUP_REPLACEMENTS:
        text = pattern.sub(replacement, text)
    lines = [" ".join(cjk_letters.with_english_cues(line).split()) for line in text.splitlines()]
    return "\n".join(line for line in lines if line)


def _last_stated_letter(text: str, item_letters: str) -> str | None:
    """Return the letter of the last statement that has one, or None.

    The letter follows the cue directly, as in "the answer is (B)", or later in the sentence, as in
    "the answer is Paris (B)". A hypothetical statement never replaces an earlier letter.
    """
    direct_letter_by_cue_start = {
        statement.cue_start: statement.letter
        for statement in letters_after(STATEMENT_CUE, text, item_letters)
    }
    last_letter: str | None = None
    for cue in STATEMENT_CUE.finditer(text):
        if last_letter and _is_hypothetical(text, cue):
            continue
        direct_letter = direct_letter_by_cue_start.get(cue.start())
        letter = direct_letter or _letter_later_in_sentence(text, item_letters, cue.end())
        if letter:
            last_letter = letter
    return last_letter


def _letter_later_in_sentence(text: str, item_letters: str, position: int) -> str | None:
    """Return the bracketed letter in the rest of a sentence, or None unless there is just one."""
    sentence_end = position + len(_sentence_text_after(text, position))
    matches = _bracketed_candidates(text, item_letters, position, sentence_end)
    return _sole_letter({match[1] for match in matches})


def _is_hypothetical(text: str, cue: re.Match[str]) -> bool:
    """Return whether a statement is like "If it were hot, the answer would be (C)"."""
    if "would" not in cue.group():
        return False
    around_cue = _sentence_text_before(text, cue.start()) + _sentence_text_after(text, cue.end())
    return bool(_HYPOTHETICAL_WORD.search(around_cue))


def _last_praised_letter(text: str, item_letters: str) -> str | None:
    """Return the last letter that is praised, as in "(B) is correct", or None."""
    # `PRAISE_CUE` matches the empty string before a praised letter, so the letter is "after" it.
    praised = list(letters_after(PRAISE_CUE, text, item_letters))
    return praised[-1].letter if praised else None


def _letter_alone_on_last_line(text: str, item_letters: str) -> str | None:
    """Return the option's letter that makes up the whole last line, or None."""
    last_line = text.rpartition("\n")[2]
    if not _LETTER_ONLY_LINE.fullmatch(last_line):
        return None
    letter = last_line.strip("().").upper()
    return letter if letter in item_letters else None


def _hinted_letter(text: str, item_letters: str) -> str | None:
    """Return the letter that weak evidence points to, or None unless there is just one."""
    letters = (
        _concluding_letters(text, item_letters)
        or _mentioned_letters(text, item_letters)
        or _loosely_stated_letters(text, item_letters)
        or _bracketed_letters_without_cue(text, item_letters, start=0)
    )
    return _sole_letter(letters)


def _concluding_letters(text: str, item_letters: str) -> set[str]:
    """Return the bracketed letters of a last sentence like "That leaves only (B)"."""
    last_separator = max(text.rfind(". "), text.rfind("\n"))  # -1 if there is none.
    last_sentence_start = last_separator + 1
    if not _CONCLUDING_WORD.search(text, last_sentence_start):
        return set()
    return _bracketed_letters_without_cue(text, item_letters, start=last_sentence_start)


def _mentioned_letters(text: str, item_letters: str) -> set[str]:
    """Return the letters of the mentions that may be a choice, such as "Option B fits"."""
    # An answer that discusses the options line by line mentions them without choosing one.
    if len(_OPTION_LINE.findall(text)) >= _FEWEST_LINES_IN_OPTION_LIST:
        return set()
    letters = set()
    for mention in letters_after(MENTION_CUE, text, item_letters):
        if mention.letter == SEVERAL_LETTERS:
            letters.add(SEVERAL_LETTERS)
        elif _refers_to_option(text, mention) and not _is_mention_dismissed(text, mention):
            letters.add(mention.letter)
    return letters


def _refers_to_option(text: str, mention: CuedLetter) -> bool:
    """Return whether a mentioned letter stands for an option, rather than for something else."""
    mention_text = text[mention.cue_start : mention.end]  # "option B", "leaves (B)" or just "B".
    if re.search(OPTION_WORD, mention_text, re.IGNORECASE):
        return True

    has_closing_bracket = mention_text.endswith((")", "]"))  # "(B)" or "[B]"
    next_character = text[mention.end : mention.end + 1]
    ends_phrase = next_character in ("", "\n", ".", ")", ":")  # "B." or "B: Paris"
    if not (has_closing_bracket or ends_phrase):
        return False

    letter_as_written = mention_text.rstrip(" )]")[-1]  # `mention.letter` is always a capital.
    if letter_as_written.isupper():
        return True
    # A lower-case "(a)" often numbers a step of a solution, so it must open a brief answer.
    opens_answer = mention.cue_start == 0
    return opens_answer and len(text) <= _MOST_CHARACTERS_IN_BRIEF_ANSWER


def _is_mention_dismissed(text: str, mention: CuedLetter) -> bool:
    """Return whether a mention is like "option A is wrong" or "rather than option A"."""
    before = _text_before(text, mention.cue_start, _WINDOW_BEFORE_MENTION)
    return bool(_DISMISSAL_AFTER.match(text, mention.end) or _DISMISSAL_BEFORE.search(before))


def _loosely_stated_letters(text: str, item_letters: str) -> set[str]:
    """Return the stated letters, even those that may begin a term: "The answer is B cells"."""
    statements = letters_after(STATEMENT_CUE, text, item_letters, may_precede_word=True)
    return {statement.letter for statement in statements}


def _bracketed_letters_without_cue(text: str, item_letters: str, start: int) -> set[str]:
    """Return the bracketed letters in `text[start:]` that may be a choice even without a cue."""
    # A text that stops in mid-sentence may not have reached its choice.
    if not text.endswith(_COMPLETE_ENDINGS):
        return set()
    letters = set()
    for match in _bracketed_candidates(text, item_letters, start, len(text)):
        letter = match[1]
        before = _text_before(text, match.start(), _WINDOW_BEFORE_BRACKET)
        # A line such as "(B) Paris" may only list an option, without choosing it.
        is_list_entry = before.endswith(("\n", "\n- "))
        if not (is_list_entry or _is_abbreviation(letter, before)):
            letters.add(letter)
    return letters


def _bracketed_candidates(
    text: str, item_letters: str, start: int, end: int
) -> Iterator[re.Match[str]]:
    """Yield a match for each of the item's letters in brackets in `text[start:end]`.

    A letter is skipped if it is dismissed, or if it is a unit's symbol as in "joules (J)".
    """
    for match in _BRACKETED_CAPITAL.finditer(text, start, end):
        letter = match[1]
        before = _text_before(text, match.start(), _WINDOW_BEFORE_BRACKET)
        if letter not in item_letters or _UNIT_BEFORE.search(before.lower()):
            continue
        # A later clause cannot dismiss the letter: "(B), since it is not hot" still chooses B.
        after = text[match.end() : match.end() + _CLAUSE_WINDOW]
        rest_of_clause = _CLAUSE_END.split(after)[0]
        if _DISMISSAL_AFTER.match(rest_of_clause) or _DISMISSAL_BEFORE.search(before):
            continue
        yield match


def _is_abbreviation(letter: str, text_before: str) -> bool:
    """Return whether the letter is the initial of the word before it, as in "the net force (F)"."""
    abbreviated_phrase = (
        r"\b(?:the|an?|its) "  # "the "
        r"(?:\w+ )?"  # An optional word: "net ".
        rf"{letter.lower()}\w{{3,}} $"  # The initial and at least three more characters: "force ".
    )
    return bool(re.search(abbreviated_phrase, text_before.lower()))


def _sentence_text_before(text: str, position: int) -> str:
    """Return the text from the start of the sentence up to `position`."""
    sentences = re.split(r"[.!?]\s|\n", _text_before(text, position, _SENTENCE_WINDOW))
    return sentences[-1]


def _sentence_text_after(text: str, position: int) -> str:
    """Return the text from `position` to the end of the sentence."""
    end = _SENTENCE_END.search(text, position, position + _SENTENCE_WINDOW)
    assert end  # The pattern also matches at the end of the window.
    return text[position : end.start()]


def _text_before(text: str, position: int, n_characters: int) -> str:
    return text[max(0, position - n_characters) : position]


def _sole_letter(letters: set[str]) -> str | None:
    return next(iter(letters)) if len(letters) == 1 else None
