"""Which option an answer chooses."""

import re
import string
import unicodedata
from collections.abc import Iterator

LETTERS = string.ascii_uppercase


def paper_letter(text: str, own: str) -> str | None:
    """The last hit of the first pattern that has one, among the item's `own` letters."""
    for pattern in (rf"answer is \(?([{own}])", rf"[Aa]nswer:\s*([{own}])", rf"\b([{own}])\b"):
        if hits := re.findall(pattern, text):
            return hits[-1]
    return None


# Words that may follow a chosen letter, but never the article "a" or the pronoun "I".
_LINK = r"(?:because|since|as|and|or|is|which|but|so|with|for|given|based|due|here|rather|not)\b"
_NAMED = r"(?:(?:option|choice|letter)s?\b[ :]{0,2})"
_ADVERB = (
    r"(?:therefore|thus|then|indeed|clearly|probably|(?:most )?likely|actually|definitely|still"
    r"|simply|either|just|the)\b"
)
_IS = r"(?:is|was|are|remains|(?:would|should|must|will|has to|seems to|appears to) be)\b"
_GOOD = r"(?:correct|right|best|closest|final|most (?:likely|appropriate|accurate))"
_GAP = r"[\s:=,.>\"'\u201c\u2013\u2014-]{0,8}"
_LEAD = rf"{_GAP}(?:{_ADVERB}{_GAP}){{0,3}}{_NAMED}?"
_FOREIGN = (
    r"\b(?:respuesta|resposta|risposta|réponse|antwort|antwoord|jawaban(?:nya)?|ответ)"
    r"(?: \w+)??(?: (?:es|é|è|est|ist|lautet|is|adalah)\b| ?[:\u2014-])(?: (?:la|a|l'option)(?= ))?"
    r"|(?:答案|答え|正解|정답|故选)[是为為は은:]?(?:选项)?"
)

# Each of these ends where a letter is expected.
_STATED = re.compile(
    rf"(?<!wrong )(?<!incorrect )\b(?:answers?|{_GOOD} (?:option|choice|one|letter))"
    rf"(?:(?: to (?:\w+ ){{1,3}}?| here |,? therefore,? | ){_IS}|\"? ?[:=\n\u2013\u2014-]| (?=\())"
    rf"{_LEAD}|\bi(?: would| will|'d|'ll)? (?:choose|pick|select|go with){_LEAD}"
    rf"|<answer>\s?|\\boxed\{{ ?{_NAMED}?|(?:{_FOREIGN}){_GAP}",
    re.IGNORECASE,
)
_MENTIONED = re.compile(
    rf"\b{_NAMED}|(?:\b(?:is|be|it's|so|thus|hence|therefore|leaves|matches|to)|[:,.]) (?=\()"
    r"|^[ #>-]{0,4}",
    re.IGNORECASE | re.MULTILINE,
)
_PRAISED = re.compile(
    rf"(?<![^\s])(?=\(?[A-Z]\)? (?:is|seems) (?:the )?{_GOOD}(?: answer| option| choice| one|\.|$))"
)

_LETTER = re.compile(r"(?P<open>[(\[] ?)?(?P<letter>[A-Za-z])(?(open)(?: ?[)\]])?)")
# The letter starts something longer: Calcium, I'm, C-14, e.g., E = mc^2.
_RUNS_ON = re.compile(
    r"[A-Za-z0-9\u00c0-\u024f^_(+]|['\u2019-]\w|\.[A-Za-z]\.|/[a-z]"
    r"| ?(?:[=<>≤≥≠≈+]|\\(?:[lgn]eq?|approx|propto|in|cdot|times|cup|cap|to)\b) ?[-\w\\]"
)
_ROMAN_LIST = re.compile(r"\)?(?:,| and| or| &) \(?(?:ii|iii|iv)\b", re.IGNORECASE)
_NEXT_WORD = re.compile(rf" (?!{_LINK})[\w\\\"]")
_JOINED = re.compile(rf"(?:,? (?:or|and|&) (?:maybe |possibly |perhaps )?| ?[,/] ?)(?i:{_NAMED})?")
_OWN_CLAUSE = re.compile(
    r" (?:is|was|would|does|has|can|cannot|fails|being|having|seems|gives|ignores|only|merely)\b"
    r"|(?:,? (?:and |or )?\(?[A-Z]\)?)+ (?:are|were|being|fail|do|would)\b|,? (?:though|however)\b"
)
# After a chosen option's text, a second option with its own.
_SECOND_OPTION = re.compile(r"[.:]? [^.\n]{1,80}? (?:and|or) (?=\([A-Z]\)|[A-Z][.)] \w)")
_BRACKETED = re.compile(r"(?<![A-Za-z0-9_^}\])])\(([A-Z])\)(?![A-Za-z0-9^_/])")
_ENDINGS = (".", ")", "!", '"', "。", "\u0964")
_UNIT = re.compile(
    r"\b(?:amp(?:ere)?|bel|celsius|coulomb|fahrenheit|farad|gauss|henr(?:y|ie)|joule)s? $"
)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])[.!?](?=\s|$)|[。\n]|$")
_SUPPOSING = re.compile(r"\b(?:if|had|were|unless|otherwise|without|suppose)\b", re.IGNORECASE)
_CONCLUDING = re.compile(r"\b(?:so|thus|hence|therefore|leaves|conclusion)\b", re.IGNORECASE)
_DENIED = re.compile(r"[^.\n]{0,40}?(?:\b(?:not|cannot|wrong|incorrect|false|fails|out)\b|n't)")
_DENIAL = re.compile(
    r"(?:\b(?:not|cannot|out|eliminate|reject|neither|unlike|than|instead of)|n't)"
    r"(?: (?!but)\w+){0,2} (?:\([A-Z]\),? (?:n?or |and )?)*$",
    re.IGNORECASE,
)
_SEVERAL = "several"


def careful_letter(text: str, own: str) -> str | None:
    """The letter of the last statement of an answer, else the only letter put forward at all.

    None where the answer names no option, or several.
    """
    plain = _without_markup(text)
    for stated in (
        _statements(plain, own),
        [one for one, _ in _letters_after(_PRAISED, plain, own)],
    ):
        if stated:
            return None if stated[-1] == _SEVERAL else stated[-1]
    last_line = plain.rpartition("\n")[2]
    if re.fullmatch(r"\(?[A-Za-z]\)?\.?", last_line) and last_line.strip("().").upper() in own:
        return last_line.strip("().").upper()
    named = (
        _concluded(plain, own)
        or _mentioned(plain, own)
        or {letter for letter, _ in _letters_after(_STATED, plain, own, sure=False)}
        or _bracketed(plain, own, 0, len(plain), loose=True)
    )
    return named.pop() if len(named) == 1 and _SEVERAL not in named else None


def _statements(text: str, own: str) -> list[str]:
    """What each statement of an answer chooses: at once, or later in its sentence."""
    direct = {start: letter for letter, (start, _) in _letters_after(_STATED, text, own)}
    stated: list[str] = []
    for cue in _STATED.finditer(text):
        opening = re.split(r"[.!?]\s|\n", text[max(0, cue.start() - 300) : cue.start()])[-1]
        if stated and "would" in cue[0] and _SUPPOSING.search(opening + _rest(text, cue.end())):
            continue  # An aside on what else could have been.
        later = _bracketed(text, own, cue.end(), cue.end() + len(_rest(text, cue.end())))
        if cue.start() in direct:
            stated.append(direct[cue.start()])
        elif len(later) == 1:
            stated.append(later.pop())
    return stated


def _rest(text: str, start: int) -> str:
    """Of the sentence."""
    end = _SENTENCE_END.search(text, start, start + 300)
    return text[start : end.start()] if end else ""


def _concluded(text: str, own: str) -> set[str]:
    """The letters of a last sentence that draws a conclusion."""
    start = max(text.rfind(mark, 0, -1) for mark in (". ", "\n")) + 1
    concludes = _CONCLUDING.search(text, start)
    return _bracketed(text, own, start, len(text), loose=True) if concludes else set()


def _bracketed(text: str, own: str, start: int, end: int, *, loose: bool = False) -> set[str]:
    """Own capitals in brackets that are not dismissed, and neither head a list nor are a symbol.

    With no statement to go by (`loose`), "the force (F)" is taken for a symbol too, and a text
    that breaks off has none.
    """
    letters: set[str] = set()
    if loose and not text.endswith(_ENDINGS):
        return letters
    for found in _BRACKETED.finditer(text, start, end):
        before = text[max(0, found.start() - 40) : found.start()]
        noun = rf"\b(?:the|an?|its) (?:\w+ )?{found[1].lower()}\w{{3,}} $"
        is_symbol = _UNIT.search(before.lower()) or (loose and re.search(noun, before.lower()))
        clause = re.split(r"[,;]| (?:since|because|as|but) ", text[found.end() :][:60])[0]
        denied = _DENIED.match(clause) or _DENIAL.search(before)
        heads_list = loose and before.endswith(("\n", "\n- "))
        if found[1] in own and not (is_symbol or denied or heads_list):
            letters.add(found[1])
    return letters


def _without_markup(text: str) -> str:
    """Plain text, in which a letter that was set in bold stands in brackets."""
    text = unicodedata.normalize("NFKC", text)
    text = re.sub(r"\\(?:text|math|operatorname)\w{0,4} ?\{([^{}]{0,200})\}", r"\1", text)
    text = re.sub(r"(?<!\()(\*\*|__)([A-Z])\.?\1", r"(\2)", text)
    text = re.sub(r"\\[()\[\],;! ]|\\left|\\right|[*`$]|(?<!\w)_+|(?<!_)_+(?!\w)", "", text)
    text = re.sub(r"\}( {0,3}(?:or|and|,) {0,3})\\boxed\{", r"\1", text)  # A list is one statement.
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if line)


def _letters_after(
    cue: re.Pattern[str], text: str, own: str, *, sure: bool = True
) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each own letter that follows the cue, with the span of the two together."""
    for found in cue.finditer(text):
        first = _letter_at(text, found.end(), sure=sure)
        if first and first["letter"].upper() in own and not _labels_a_part(text, first):
            letter = _SEVERAL if _has_rival(text, first, own) else first["letter"].upper()
            yield letter, (found.start(), first.end())


def _letter_at(text: str, start: int, *, sure: bool = True) -> re.Match[str] | None:
    """The option letter at `start`. Unless `sure`, it may run into a word, as "B cells" does."""
    found = _LETTER.match(text, start)
    if not found or (found["letter"] in "Ii" and _ROMAN_LIST.match(text, found.end("letter"))):
        return None
    if found.end() > found.end("letter"):
        return found
    if _RUNS_ON.match(text, found.end()):
        return None
    if _NEXT_WORD.match(text, found.end()):
        doubtful = sure or found["letter"] in "AI" or found["letter"].islower()
        return None if doubtful else found
    return found


def _labels_a_part(text: str, found: re.Match[str]) -> bool:
    """Whether the letter heads a list, of options repeated or of parts (a), (b) of a solution."""
    letter, after = found["letter"], text[found.end() : found.end() + 2000]
    if letter.islower():
        return bool(re.search(rf"(?:^|\s)\(?{re.escape(chr(ord(letter) + 1))}\) ", after))
    opens_line = text[found.start() - 1 : found.start()] in ("", "\n")
    return opens_line and bool(re.match(r"[.):]? .+\n\(?[A-Z][.):] ", after))


def _has_rival(text: str, first: re.Match[str], own: str) -> bool:
    """Whether the letter opens a list such as "(B) or (E)"."""
    joined = _JOINED.match(text, first.end()) or _SECOND_OPTION.match(text, first.end())
    if joined and re.search(r"\b(?:not|because|since|as|than|while)\b|[(;]", joined[0]):
        return False
    second = _letter_at(text, joined.end()) if joined else None
    if second is None or _OWN_CLAUSE.match(text, second.end()):
        return False
    a, b = first["letter"], second["letter"]
    return a != b and a.isupper() == b.isupper() and b.upper() in own


def _mentioned(text: str, own: str) -> set[str]:
    """Letters named as options, or opening a line, and not dismissed in the same breath."""
    named: set[str] = set()
    if len(re.findall(r"^(?:- )?\(?[A-Z][.):] ", text, re.MULTILINE)) > 2:
        return named  # It goes through the options, and may have stopped at any of them.
    for letter, (start, end) in _letters_after(_MENTIONED, text, own):
        labelled = re.search(_NAMED, text[start:end], re.IGNORECASE)
        closed = text[end - 1] in ")]" or text[end : end + 1] in ("", "\n", ".", ")", ":")
        # In running text, (a) and (i) number the parts of an argument.
        is_part = letter not in text[max(start, end - 3) : end] and (start > 0 or len(text) > 200)
        denied = _DENIED.match(text, end) or _DENIAL.search(text[max(0, start - 30) : start])
        if letter == _SEVERAL or ((labelled or (closed and not is_part)) and not denied):
            named.add(letter)
    return named
