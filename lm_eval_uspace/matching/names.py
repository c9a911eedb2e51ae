"""One spelling for the parts of a name that have several: its number, and its initials."""

import re
import unicodedata

from lm_eval_uspace.matching.number_words import NUMBER_WORD, with_digits

_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_TENS = ("", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx")
# No king or sequel needs C, D or M, which are far more often letters. So is a lone L.
_ROMAN = {
    ten + unit: 10 * tens + units
    for tens, ten in enumerate(_TENS)
    for units, unit in enumerate(_UNITS)
    if ten + unit not in ("", "l")
}
_IRREGULAR = {"first": "one", "second": "two", "third": "three", "fifth": "five"}
_IRREGULAR |= {"eighth": "eight", "ninth": "nine", "twelfth": "twelve"}
_ORDINAL = rf"(?:{'|'.join(_IRREGULAR)}|{NUMBER_WORD}th|(?:twen|thir|for|fif)tieth)"
_NUMBERED = re.compile(
    r"\b(?P<name>[^\W\d_]{3,}) (?:"
    rf"(?:the )?(?P<ordinal>\d\d?(?:st|nd|rd|th)|(?:[a-z]{{3,5}}ty[ -])?{_ORDINAL})"
    rf"|(?P<cardinal>\d\d?|{NUMBER_WORD}(?:[ -]{NUMBER_WORD})?)(?! {NUMBER_WORD}\b)"
    r"|(?P<roman>[ivxl]+)"
    r")\b(?![.,/:]\d|[-%]| (?:hundred|thousand|million|billion))",
    re.IGNORECASE,
)
_NO_NAMES = {"the", "and", "for", "was", "are", "malcolm", "generation", "planet", "vitamin"}
_NO_NAMES |= {"chromosome", "model"}
# What goes on after "Henry the first", where a noun would show that it only counts something.
_GOES_ON = re.compile(
    r"(?! [a-z])| (?:of|in|on|at|by|to|from|with|as|and|or|but|who|whose|which|when|is|was|has"
    r"|had|did|took|became|won|lost|built|wrote|began|broke|made|gave|came|went|led|fought|sent|held"
    r"|[a-z]+ed)\b"
)
_COUNTED = re.compile(r" (?:(?:year|month|week|day|hour|time|decade)s?|centur(?:y|ies))\b")
_PRONOUN_I = re.compile(
    r"['\u2019](?:m|d|ll|ve)\b| (?:am|think|believe|guess|suppose|know|do|don|have|would|can)\b"
    r"| (?:suspect|recall|remember|reckon|hope)\b"
)
_WORLD_WAR = re.compile(r"\bWW ?(II?|[12])\b|\b(First|Second|1st|2nd) World War\b", re.IGNORECASE)
_INITIALS = re.compile(
    r"(?<![\w'\u2019])(?:[A-ZÀ-Þ](?:(?:\.[ -]?| )[A-ZÀ-Þ]\b)+|[a-z](?:(?:\.[ -]?| )[a-z]\b)+)"
    r"(?!['\u2019](?!s\b))\.?"
)


def with_plain_numbers(text: str) -> str:
    """Henry VIII, Henry the Eighth and Henry 8 all become "Henry nr8".

    The mark keeps that 8 from matching one that follows the name by chance, past a comma or so.
    """
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text)
    plain = _WORLD_WAR.sub(_world_war, plain)
    parts, done, at = [], 0, 0
    while found := _NUMBERED.search(plain, at):
        at = found.end("name")
        if found["name"].lower() not in _NO_NAMES and (number := _number(found)):
            parts.append(f"{plain[done:at]} nr{number}")
            done = at = found.end()
    return "".join(parts) + plain[done:] if parts else text


def with_joined_initials(text: str) -> str:
    """J. R. R. Tolkien and J R R Tolkien become JRR Tolkien."""
    return _INITIALS.sub(_joined, text)


def _world_war(found: re.Match[str]) -> str:
    return f"World War {found[1] or (1 if found[2].lower() in ('first', '1st') else 2)}"


def _number(found: re.Match[str]) -> int | None:
    rest = found.string[found.end() : found.end() + 30]
    if roman := found["roman"]:
        is_word = roman.istitle() and len(roman) > 1  # Li, Xi and Liv are names.
        is_pronoun = roman.lower() == "i" and _PRONOUN_I.match(rest)
        is_versus = roman in ("v", "x") and re.match(r"\.? [A-Z]", rest)
        return None if is_word or is_pronoun or is_versus else _ROMAN.get(roman.lower())
    spelt = found["ordinal"] or found["cardinal"]
    if _COUNTED.match(rest):
        return None
    if spelt[0].islower() or (found["ordinal"] and spelt[0].isdigit()):
        is_adverb = spelt == "first" and " the " not in found[0] and re.match(" (?!of )", rest)
        if is_adverb or not _GOES_ON.match(rest):
            return None
    if spelt == "one" and rest.startswith(" of"):
        return None
    if spelt[0].isdigit():
        return int(re.sub(r"\D", "", spelt))
    words = [
        _IRREGULAR.get(word, word.replace("ieth", "y").removesuffix("th"))
        for word in re.split("[ -]", spelt.lower())
    ]
    value = " ".join(with_digits(words, lone_one=True))
    return int(value) if value.isdigit() else None


def _joined(found: re.Match[str]) -> str:
    letters = re.sub(r"\W", "", found[0])
    # An article is passed over, so that any Wilson would do for A. N. Wilson.
    is_article = letters.lower() in ("an", "the")
    # In "Elizabeth I. I hope", the last letter begins a sentence.
    goes_on = found[0][-1] in "AI" and re.match(" [a-z]", found.string[found.end() :][:2])
    return found[0] if is_article or (goes_on and " " in found[0][-3:]) else f"{letters} "
