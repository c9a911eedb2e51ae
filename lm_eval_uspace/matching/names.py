"""Normalise the number and the initials in a name, which can each be spelt in several ways.

The careful rule respells both the answer and the gold with these functions. "Henry the Eighth" then
matches "Henry VIII", and "JRR Tolkien" matches "J. R. R. Tolkien". Most of the code serves to
distinguish such names from ordinary phrases that look similar, such as "scored two goals".
"""

import re
import unicodedata

from lm_eval_uspace.matching.number_words import NUMBER_WORD, with_digits


def _roman_numerals() -> dict[str, int]:
    """Return the values of the Roman numerals from 1 to 89, in lower case.

    C, D, M and a lone L are left out. They are far more often letters than the number in a name.
    """
    tens = ("", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx")
    units = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
    values = {}
    for value in range(1, 90):
        values[tens[value // 10] + units[value % 10]] = value
    del values["l"]
    return values


_ROMAN_VALUES = _roman_numerals()
_IRREGULAR_ORDINALS = {
    "first": "one",
    "second": "two",
    "third": "three",
    "fifth": "five",
    "eighth": "eight",
    "ninth": "nine",
    "twelfth": "twelve",
}
ORDINAL = rf"(?:{'|'.join(_IRREGULAR_ORDINALS)}|{NUMBER_WORD}th|(?:twen|thir|for|fif)tieth)"
"""A pattern for a one-word ordinal, such as "eighth". The round tens go up to "fiftieth"."""
# A word of three or more letters, followed by a number in one of three forms.
# `NUMBER_WORD` is one word for a number below 100. `[a-z]{3,5}ty` is "twenty" to "ninety".
_NAME_WITH_NUMBER = re.compile(
    r"\b(?P<name>[^\W\d_]{3,}) (?:"
    # Henry the 8th, John the Twenty-Third
    rf"(?:the )?(?P<ordinal>\d\d?(?:st|nd|rd|th)|(?:[a-z]{{3,5}}ty[ -])?{ORDINAL})"
    # Apollo 13, Apollo Thirteen. The lookahead rejects a list, as in "count one two three".
    rf"|(?P<cardinal>\d\d?|{NUMBER_WORD}(?:[ -]{NUMBER_WORD})?)(?! {NUMBER_WORD}\b)"
    # Henry VIII
    r"|(?P<roman>[ivxl]+)"
    # Reject a number that goes on, as in 8.5, 8,000, 8/9, 8:30, 8-bit, 8% or "eight hundred".
    r")\b(?![.,/:]\d|[-%]| (?:hundred|thousand|million|billion))",
    re.IGNORECASE,
)
# Words that never start a name with a number.
_UNNUMBERED_WORDS = {
    # These are not names, although a number often follows them, as in "the First".
    *("the", "and", "for", "was", "are"),
    # These take a letter that only looks like a Roman numeral, as in "Malcolm X".
    *("malcolm", "generation", "planet", "vitamin", "chromosome", "model"),
}

# How many characters after a number are checked for signs that it is not part of a name. The
# patterns below look at one word at most, so the exact limit is just a choice.
_CHARACTERS_AFTER_NUMBER = 30
# Common prepositions, conjunctions, relative pronouns and verbs.
_NOT_A_NOUN = (
    r"(?:of|in|on|at|by|to|from|with|as|and|or|but|who|whose|which|when|is|was|has"
    r"|had|did|took|became|won|lost|built|wrote|began|broke|made|gave|came|went|led|fought|sent|held"
    r"|[a-z]+ed)\b"
)
# Matches any other lower-case word: "prize" in "gave Henry the first prize", but not "ruled" in
# "Henry the first ruled".
_POSSIBLE_NOUN = re.compile(rf" (?!{_NOT_A_NOUN})[a-z]")
# Matches if the number is an amount of time, as in "reigned 8 years".
_UNIT_OF_TIME = re.compile(r" (?:(?:year|month|week|day|hour|time|decade)s?|centur(?:y|ies))\b")
# Matches if "I" is the pronoun, as in "Elizabeth I think".
_AFTER_PRONOUN_I = re.compile(
    r"['\u2019](?:m|d|ll|ve)\b| (?:am|think|believe|guess|suppose|know|do|don|have|would|can)\b"
    r"| (?:suspect|recall|remember|reckon|hope)\b"
)
# Matches if "v" or "x" joins two names, as in "Roe v. Wade".
_AFTER_VERSUS = re.compile(r"\.? [A-Z]")

# WWII, WW 2 or Second World War.
_WORLD_WAR = re.compile(
    r"\bWW ?(?P<number>II?|[12])\b|\b(?P<ordinal>First|Second|1st|2nd) World War\b", re.IGNORECASE
)
# Two or more single letters of the same case: "J. R. R.", "J.-P." or "j r r".
_INITIALS = re.compile(
    r"(?<![\w'\u2019])"  # The first letter starts a word. U+2019 is the curly apostrophe.
    # The letters are separated by ".", ". ", ".-" or a space. À-Þ are the accented capitals.
    r"(?:[A-ZÀ-Þ](?:(?:\.[ -]?| )[A-ZÀ-Þ]\b)+|[a-z](?:(?:\.[ -]?| )[a-z]\b)+)"
    r"(?!['\u2019](?!s\b))"  # The last letter may take 's, but is not the O of O'Neill.
    r"\.?"
)


def with_plain_numbers(text: str) -> str:
    """Respell the numbers in names: Henry VIII, Henry the Eighth and Henry 8 become "Henry nr8".

    The prefix "nr" prevents a match with an unrelated number after the name, as in "Henry, 8".
    A text with no such name is returned unchanged.
    """
    # NFKC turns a single-character Roman numeral, such as U+2167, into letters ("VIII").
    normalised = text if text.isascii() else unicodedata.normalize("NFKC", text)
    normalised = _WORLD_WAR.sub(_as_world_war_with_number, normalised)

    parts = []
    copied_up_to = 0
    search_from = 0
    while match := _NAME_WITH_NUMBER.search(normalised, search_from):
        number = None if match["name"].lower() in _UNNUMBERED_WORDS else _number_of_name(match)
        if number:  # Neither None nor 0. Only numbers from 1 up are respelt.
            parts.append(f"{normalised[copied_up_to : match.end('name')]} nr{number}")
            copied_up_to = match.end()
            search_from = match.end()
        else:
            # Resume before the rejected number, because that word may itself be a name. In "Queen
            # Liv II", "Liv" is rejected as a Roman numeral, and "Liv II" is tried next.
            search_from = match.end("name")
    if not parts:
        return text
    return "".join(parts) + normalised[copied_up_to:]


def _as_world_war_with_number(match: re.Match[str]) -> str:
    """Respell a match of `_WORLD_WAR` as a name with a number, such as "World War II"."""
    if match["number"]:
        return f"World War {match['number']}"
    return "World War 1" if match["ordinal"].lower() in ("first", "1st") else "World War 2"


def _number_of_name(match: re.Match[str]) -> int | None:
    """Return the number in a match of `_NAME_WITH_NUMBER`, or None if it is not part of a name."""
    text_after = match.string[match.end() : match.end() + _CHARACTERS_AFTER_NUMBER]
    if match["roman"]:
        return _roman_value(match["roman"], text_after)

    number_text = match["ordinal"] or match["cardinal"]
    if _UNIT_OF_TIME.match(text_after):
        return None
    # A capitalised word ("Eighth") or plain digits ("8") are accepted as part of the name. A
    # lower-case word or an ordinal in digits often belongs to the next word instead, as in "scored
    # two goals" or "finished 8th overall", so the text after it is checked.
    is_ordinal_in_digits = bool(match["ordinal"]) and number_text[0].isdigit()
    may_belong_to_next_word = number_text[0].islower() or is_ordinal_in_digits
    if may_belong_to_next_word and _POSSIBLE_NOUN.match(text_after):
        return None
    # "first" is an adverb in "Henry first married", but a number in "Henry first of England".
    is_first_without_the = number_text == "first" and " the " not in match[0]
    precedes_word_other_than_of = text_after.startswith(" ") and not text_after.startswith(" of ")
    if is_first_without_the and precedes_word_other_than_of:
        return None
    # "Henry one of the kings" is not Henry I.
    if number_text == "one" and text_after.startswith(" of"):
        return None
    return number_value(number_text)


def _roman_value(numeral: str, text_after: str) -> int | None:
    """Return the value of a Roman numeral, or None if its letters mean something else here."""
    is_name = numeral.istitle() and len(numeral) > 1  # Li, Xi and Liv are names.
    is_pronoun = numeral.lower() == "i" and _AFTER_PRONOUN_I.match(text_after)
    is_versus = numeral in ("v", "x") and _AFTER_VERSUS.match(text_after)
    if is_name or is_pronoun or is_versus:
        return None
    return _ROMAN_VALUES.get(numeral.lower())


def number_value(number_text: str) -> int | None:
    """Return the value of a number such as "8", "8th", "eight" or "Twenty-Third".

    The result is None if the words are two separate numbers, as in "one two".
    """
    if number_text[0].isdigit():
        return int(re.sub(r"\D", "", number_text))
    cardinals = []
    for word in re.split("[ -]", number_text.lower()):
        if word in _IRREGULAR_ORDINALS:
            cardinals.append(_IRREGULAR_ORDINALS[word])
        else:  # "twentieth" becomes "twenty", and "sixth" becomes "six".
            cardinals.append(word.replace("ieth", "y").removesuffix("th"))
    # `with_digits` turns ["twenty", "three"] into ["23"], and ["one", "two"] into ["1", "2"].
    # It leaves a lone "one" as a word unless `convert_lone_one` is set.
    digits = " ".join(with_digits(cardinals, convert_lone_one=True))
    return int(digits) if digits.isdigit() else None


def with_joined_initials(text: str) -> str:
    """Write initials together: J. R. R. Tolkien and J R R Tolkien become JRR Tolkien."""
    return _INITIALS.sub(_joined_initials, text)


def _joined_initials(match: re.Match[str]) -> str:
    """Return the replacement for a match of `_INITIALS`."""
    initials = match[0]
    letters = re.sub(r"\W", "", initials)
    # Do not join initials that would spell an article, because matching later drops articles.
    # "A. N. Wilson" would become "AN Wilson" and then "Wilson", which matches any Wilson.
    if letters.lower() in ("an", "the"):
        return initials
    # A final "A" or "I" can be a word that begins a sentence, as in "Elizabeth I. I hope". It is
    # read as a word if a lower-case word follows.
    may_end_with_word = initials.endswith((" A", " I"))
    text_after = match.string[match.end() : match.end() + 2]
    if may_end_with_word and re.match(" [a-z]", text_after):
        return initials
    # The space replaces the last full stop, so that "J.R.R.Tolkien" stays two words.
    return f"{letters} "
