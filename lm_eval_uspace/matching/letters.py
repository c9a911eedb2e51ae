"""Read which option a multiple-choice answer chooses.

`paper_letter` is the paper's rule, and `careful_letter` is ours. Both take the answer's text and
`item_letters`, the letters of the item's options, such as "ABCD". The careful rule builds on
`letters_after`, which finds the letters that follow a *cue* such as "the answer is". If a list
follows the cue, as in "(B) or (E)", that function gives `SEVERAL_LETTERS` in place of a letter.
"""

import re
import string
import unicodedata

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
"""The letters of options, in order."""

# A line that is only a letter: "B", "(b)" or "B.".
_LONE_LETTER = re.compile(r"\(?[A-Za-z]\)?\.?")
# A line that starts with an option: "B. ", "(B) " or "- B: ".
_OPTION_LINE = re.compile(r"^(?:- )?\(?[A-Z][.):] ", re.MULTILINE)
# A capital in brackets, such as "(B)".
_BRACKETED_CAPITAL = re.compile(
    r"(?<![A-Za-z0-9_^}\])])"  # Not attached to a formula on its left, as in "P(A)".
    r"\(([A-Z])\)"
    r"(?![A-Za-z0-9^_/])"  # Not attached to a formula on its right, as in "(B)^2".
)
# A unit's name just before its symbol: "joules " in "joules (J)". The list has only units with the
# symbols A to J, which are the letters of an item with up to ten options.
_UNIT_BEFORE = re.compile(
    r"\b(?:amp|ampere|bel|celsius|coulomb|fahrenheit|farad|gauss|henry|henrie|joule)"
    r"s? $"  # An optional plural ending, which also turns "henrie" into "henries".
)
# A text that ends in none of these characters is assumed to be cut off. The last two are the
# Chinese and the Devanagari full stop.
_FINAL_PUNCTUATION = (".", ")", "!", '"', "。", "\u0964")
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])[.!?](?=\s|$)"  # Final punctuation, but not after a lone capital: "B. Paris".
    r"|[。\n]"  # A Chinese full stop, or a line break.
    r"|$"  # The end of the searched text.
)
# The end of a clause. A negation in a later clause does not rule out a letter in brackets. For
# example, "(B), since it is not hot" still chooses B.
_CLAUSE_END = re.compile(r"[,;]| (?:since|because|as|but) ")
# Words that make a sentence hypothetical, and words that draw a conclusion.
_SUPPOSING = re.compile(r"\b(?:if|had|were|unless|otherwise|without|suppose)\b", re.IGNORECASE)
_CONCLUDING = re.compile(r"\b(?:so|thus|hence|therefore|leaves|conclusion)\b", re.IGNORECASE)
# A *dismissal* is a phrase that rules an option out. This pattern matches one within 40 characters
# after the letter, as in "(A) is clearly wrong" or "(A) is ruled out".
_DISMISSAL_AFTER = re.compile(
    r"[^.\n]{0,40}?(?:\b(?:not|cannot|wrong|incorrect|false|fails|out)\b|n't)"
)
# A dismissal just before a letter, as in "rather than (B)" or "rule out (A) and (B)".
_DISMISSAL_BEFORE = re.compile(
    r"(?:\b(?:not|cannot|out|eliminate|reject|neither|unlike|than|instead of)|n't)"
    r"(?: (?!but)\w+){0,2} "  # Up to two more words, but no "but": "not hot but (B)" chooses B.
    r"(?:\([A-Z]\),? (?:n?or |and )?)*$",  # Any letters that are dismissed with this one.
    re.IGNORECASE,
)

# The exact values of the following limits are just choices.
# How many characters are searched for the start or the end of a sentence.
_SENTENCE_REACH = 300
# How many characters around a letter are searched for words that rule it out.
_REACH_AFTER_BRACKETS = 60
_REACH_BEFORE_BRACKETS = 40
_REACH_BEFORE_MENTION = 30
# A long text that starts with "(a)" may be an argument with the parts (a), (b) and so on. In a text
# of up to this many characters, a leading "(a)" is read as option A.
_MOST_CHARACTERS_IN_BRIEF_ANSWER = 200

_MARKUP_REPLACEMENTS = [
    # LaTeX's font commands are unwrapped: \text{B} becomes B.
    (re.compile(r"\\(?:text|math|operatorname)\w{0,4} ?\{([^{}]{0,200})\}"), r"\1"),
    # A capital in bold is put in brackets, to keep its emphasis: **B** becomes (B).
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
    # Listed boxes become one statement: \boxed{A} or \boxed{B} becomes \boxed{A or B}.
    (re.compile(r"\}( {0,3}(?:or|and|,) {0,3})\\boxed\{"), r"\1"),
]


def paper_letter(text: str, item_letters: str) -> str | None:
    """Return the letter that the paper's rule reads from an answer, or None.

    The rule tries "answer is (X)", then "Answer: X", and then any lone capital. It takes the last
    match of the first pattern that has one.
    """
    letter = f"([{item_letters}])"
    for pattern in (rf"answer is \(?{letter}", rf"[Aa]nswer:\s*{letter}", rf"\b{letter}\b"):
        matches = re.findall(pattern, text)
        if matches:
            return matches[-1]
    return None


def careful_letter(text: str, item_letters: str) -> str | None:
    """Return the letter that an answer chooses, or None if it chooses no option or several.

    The rule looks for the following in order, and uses the first that it finds:

    1. The last statement of a choice, such as "the answer is (B)".
    2. The last letter that is praised as right, as in "(B) is correct".
    3. A last line that is only a letter.
    4. Weaker signs (see `_suggested_letters`), which count only if they point to one letter.
    """
    text = _without_markup(text)
    chosen = _stated_letters(text, item_letters)
    if not chosen:
        # `PRAISE_CUE` is a lookahead that matches just before the letter in "(B) is correct".
        chosen = [praised.letter for praised in letters_after(PRAISE_CUE, text, item_letters)]
    if chosen:
        return None if chosen[-1] == SEVERAL_LETTERS else chosen[-1]

    last_line = text.rpartition("\n")[2]
    if _LONE_LETTER.fullmatch(last_line):
        letter = last_line.strip("().").upper()
        if letter in item_letters:
            return letter

    suggested = _suggested_letters(text, item_letters)
    if len(suggested) == 1 and SEVERAL_LETTERS not in suggested:
        return suggested.pop()
    return None


def _without_markup(text: str) -> str:
    """Return the text without markup, blank lines and repeated spaces.

    Chinese, Japanese and Korean phrases for "the answer is" and the like are translated to English.
    """
    text = unicodedata.normalize("NFKC", text)  # Full-width letters and brackets become ASCII.
    for pattern, replacement in _MARKUP_REPLACEMENTS:
        text = pattern.sub(replacement, text)
    lines = [" ".join(cjk_letters.with_english_cues(line).split()) for line in text.splitlines()]
    return "\n".join(line for line in lines if line)


def _stated_letters(text: str, item_letters: str) -> list[str]:
    """Return the letter (or `SEVERAL_LETTERS`) of each statement such as "the answer is (B)".

    The letter follows the cue directly, or is the only one in brackets in the rest of the
    sentence, as in "the answer is Paris (B)".
    """
    # `letters_after` skips a cue that no letter follows directly, so not every cue has an entry.
    letter_by_cue_start = {
        cued.cue_start: cued.letter for cued in letters_after(STATEMENT_CUE, text, item_letters)
    }
    stated: list[str] = []
    for cue in STATEMENT_CUE.finditer(text):
        # "If it were hot, the answer would be (C)" does not replace an earlier statement.
        if stated and _is_hypothetical(text, cue):
            continue
        if cue.start() in letter_by_cue_start:
            stated.append(letter_by_cue_start[cue.start()])
            continue
        sentence_end = cue.end() + len(_rest_of_sentence(text, cue.end()))
        later_letters = _bracketed_letters(text, item_letters, cue.end(), sentence_end)
        if len(later_letters) == 1:
            stated.append(later_letters.pop())
    return stated


def _is_hypothetical(text: str, cue: re.Match[str]) -> bool:
    """Return whether a cue like "the answer would be" is in a sentence with a word like "if"."""
    if "would" not in cue.group():
        return False
    around_cue = _start_of_sentence(text, cue.start()) + _rest_of_sentence(text, cue.end())
    return bool(_SUPPOSING.search(around_cue))


def _start_of_sentence(text: str, position: int) -> str:
    """Return the text from the start of the sentence up to `position`."""
    text_before = text[max(0, position - _SENTENCE_REACH) : position]
    return re.split(r"[.!?]\s|\n", text_before)[-1]


def _rest_of_sentence(text: str, position: int) -> str:
    """Return the text from `position` to the end of the sentence."""
    end = _SENTENCE_END.search(text, position, position + _SENTENCE_REACH)
    assert end  # The pattern also matches at the end of the searched range.
    return text[position : end.start()]


def _suggested_letters(text: str, item_letters: str) -> set[str]:
    """Return the letters that an answer suggests without stating a choice.

    `text` comes from `_without_markup`. Four searches are tried in order, and the first one that
    finds any letter decides.
    """
    # 1. A last sentence that draws a conclusion: "That leaves only (B)."
    last_separator = max(text.rfind(". "), text.rfind("\n"))  # -1 if there is none.
    last_sentence_start = last_separator + 1
    if _CONCLUDING.search(text, last_sentence_start):
        letters = _bracketed_letters(
            text, item_letters, last_sentence_start, len(text), strict=True
        )
        if letters:
            return letters

    # 2. A mention: "Option B fits."
    letters = _mentioned_letters(text, item_letters)
    if letters:
        return letters

    # 3. A statement whose letter might be part of a name: "The answer is B cells."
    # `_stated_letters` skips such a statement, because a word follows the letter.
    statements = letters_after(STATEMENT_CUE, text, item_letters, may_precede_word=True)
    letters = {statement.letter for statement in statements}
    if letters:
        return letters

    # 4. A letter in brackets anywhere.
    return _bracketed_letters(text, item_letters, 0, len(text), strict=True)


def _bracketed_letters(
    text: str, item_letters: str, start: int, end: int, *, strict: bool = False
) -> set[str]:
    """Return the item's letters that appear in brackets in `text[start:end]`, such as "(B)".

    A letter is skipped if it is dismissed, or if it is a unit's symbol as in "joules (J)".

    Pass `strict=True` if no cue such as "the answer is" comes before the letters. This adds three
    rules:

    - An abbreviation is skipped, as in "the force (F)".
    - A letter that follows a line break is skipped, as in a list of the options.
    - A text that is cut off gives no letters, because it may not have reached its choice.
    """
    letters: set[str] = set()
    is_cut_off = not text.endswith(_FINAL_PUNCTUATION)
    if strict and is_cut_off:
        return letters
    for match in _BRACKETED_CAPITAL.finditer(text, start, end):
        letter = match[1]
        before = text[max(0, match.start() - _REACH_BEFORE_BRACKETS) : match.start()]
        after = text[match.end() : match.end() + _REACH_AFTER_BRACKETS]
        if letter not in item_letters or _UNIT_BEFORE.search(before.lower()):
            continue
        rest_of_clause = _CLAUSE_END.split(after)[0]
        if _DISMISSAL_AFTER.match(rest_of_clause) or _DISMISSAL_BEFORE.search(before):
            continue
        follows_line_break = before.endswith(("\n", "\n- "))
        if strict and (_abbreviates_noun(letter, before) or follows_line_break):
            continue
        letters.add(letter)
    return letters


def _abbreviates_noun(letter: str, text_before: str) -> bool:
    """Return whether the letter is the initial of the noun before it, as in "the net force (F)"."""
    # An article or "its", an optional word, and a noun of at least four letters.
    noun_phrase = rf"\b(?:the|an?|its) (?:\w+ )?{letter.lower()}\w{{3,}} $"
    return bool(re.search(noun_phrase, text_before.lower()))


def _mentioned_letters(text: str, item_letters: str) -> set[str]:
    """Return the letters (or `SEVERAL_LETTERS`) that are mentioned as options and not dismissed."""
    letters: set[str] = set()
    # An answer that discusses the options line by line mentions them without choosing one.
    lists_the_options = len(_OPTION_LINE.findall(text)) >= 3
    if lists_the_options:
        return letters
    for mention in letters_after(MENTION_CUE, text, item_letters):
        if mention.letter == SEVERAL_LETTERS:
            letters.add(SEVERAL_LETTERS)
        elif _is_option(text, mention) and not _is_dismissed(text, mention):
            letters.add(mention.letter)
    return letters


def _is_option(text: str, mention: CuedLetter) -> bool:
    """Return whether a mentioned letter is called an option, or is set off as in "(B)" or "B."."""
    # The cue and its letter, such as "option B" or "leaves (B)". The start of a line is a cue too,
    # so the text can be just "B".
    mention_text = text[mention.cue_start : mention.end]
    if re.search(OPTION_WORD, mention_text, re.IGNORECASE):
        return True
    next_character = text[mention.end : mention.end + 1]
    is_set_off = mention_text.endswith((")", "]")) or next_character in ("", "\n", ".", ")", ":")
    letter_as_written = mention_text.rstrip(" )]")[-1]  # `mention.letter` is always upper case.
    is_capital = letter_as_written.isupper()
    # A lower-case "(a)" or "(i)" often numbers a part of an argument. It is read as an option only
    # at the start of a brief answer.
    starts_brief_answer = mention.cue_start == 0 and len(text) <= _MOST_CHARACTERS_IN_BRIEF_ANSWER
    return is_set_off and (is_capital or starts_brief_answer)


def _is_dismissed(text: str, mention: CuedLetter) -> bool:
    before = text[max(0, mention.cue_start - _REACH_BEFORE_MENTION) : mention.cue_start]
    return bool(_DISMISSAL_AFTER.match(text, mention.end) or _DISMISSAL_BEFORE.search(before))
