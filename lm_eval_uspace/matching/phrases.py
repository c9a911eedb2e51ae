"""Whether a short answer contains one of its golds."""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

from lm_eval_uspace.matching import names
from lm_eval_uspace.matching.number_words import NUMBER_WORD, with_digits

_ARTICLES = ("a", "an", "the")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def paper_form(text: str) -> str:
    text = text.lower().translate(_NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text).split())


def paper_match(text: str, golds: Sequence[str]) -> str | None:
    """As the authors' code has it, so a gold such as "%" leaves nothing and matches any answer."""
    answer = paper_form(text)
    return next((gold for gold in golds if paper_form(gold) in answer), None)


# What Unicode does not decompose into a plain letter, and signs with a plainer twin.
_PLAIN = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "æ": "ae", "œ": "oe", "ı": "i"}
    | {"\u2212": "-", "\u2044": "/", "\u02bb": "'", "\u02bc": "'", "\u266f": "#", "_": " "}
)
# Thai, kana and Han are written without spaces, so each character is a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# A number is one word with its sign, point and slash, and C++ and F# keep their signs. The
# Indic range holds vowel signs, which \w leaves out.
_LETTER = rf"(?:[^\W{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])"
_WORD = re.compile(
    rf"(?:(?<![\w.)-])-)?\d+(?:[.,/:]\d+)*(?:s\b)?|[{_UNSPACED}]|{_LETTER}+(?:[+#]+(?![\w+#]))?"
)
# The same for ASCII, at a third of the cost.
_ASCII_WORD = re.compile(
    r"[a-z][a-z0-9]*(?:[+#]+(?![\w+#]))?|(?:-(?<![\w.)-]-))?\d+(?:[.,/:]\d+)*(?:s\b)?", re.ASCII
)
_INNER_PUNCTUATION = re.compile(r"[^\w\s](?:(?<=[^\W\d].)(?=\w)|(?<=\d.)(?=[^\W\d]))")
_DIGIT = re.compile(r"\d")
_LONG_WORD = re.compile(r"(?<![a-z\d])[a-z]{3,}")
# The words that some reading drops or writes otherwise.
_RESPELT = re.compile(
    rf"the|and|minus|hundred|thousand|[mb]illion|first|second|third|\w+th|[ivxl]+|wwi+|world|war"
    rf"|{NUMBER_WORD}|\w\ws"
)


def has_words(text: str) -> bool:
    return any(character.isalnum() for character in text)


def careful_match(text: str, golds: Sequence[str], question: str = "") -> str | None:
    """The first gold that occurs in whole words, and is no mere echo of the question."""
    answer = _text(text)
    for number, gold in enumerate(golds):
        found = answer.neighbours(gold)
        if found and question and (echoes := _text(question).neighbours(gold)):
            if is_offered(gold, question):
                found = {pair for pair in found if "or" not in pair}
            elif number == 0:  # "Who lies in Grant's Tomb?" has to be answered somehow.
                copied = {(side, pair[side]) for pair in echoes for side in (0, 1) if pair[side]}
                found = {pair for pair in found if not copied & set(enumerate(pair))}
            else:
                found = set()
        if found:
            return gold
    return None


def is_offered(gold: str, question: str) -> bool:
    """Whether the question lists the gold among the things to choose from."""
    asked = _text(re.sub(r"[,;/]|\(?\b[a-eA-E1-5][).](?= )", " comma ", question))
    around = {word for pair in asked.neighbours(gold) for word in pair}
    has_or = re.search(r"\bor\b", question, re.IGNORECASE)
    among = re.search(
        r"\b(?:which|who)\b.*(?:these|following|:)|^(?:of|between|out of)\b", question.lower()
    )
    return bool(
        "or" in around or (has_or and "comma" in around) or (among and around & {"comma", "and"})
    )


def plain_words(text: str) -> list[str]:
    return _words(_fold(text))


class _Phrase:
    """One reading of a gold, with the forms in which its last word may stand."""

    def __init__(self, words: list[str]) -> None:
        # The A of "vitamin A" is no article: without it, any vitamin would do.
        self.dropped = ("an", "the") if words[-1:] == ["a"] else _ARTICLES
        *self.head, self.last = [word for word in words if word not in self.dropped] or [""]
        stem = self.last[:-3] if self.last.endswith("s") else self.last.removesuffix("y")
        self.stem = "".join(self.head) + (stem or self.last[:1])
        """What every form begins with, if written without spaces."""

    def places(self, words: list[str], text: "_Text") -> Iterator[tuple[str, str]]:
        head, last = self.head, self.last
        # A name keeps its s: Adam is not Adams.
        singulars = [one for one in _singulars(last) if one in text.lower_case]
        forms = [[*head, one] for one in (*_with_plurals(last), *singulars)] if last else []
        solid = {"".join(form) for form in forms if "".join(form).isalpha()}
        initial = self.stem[:1]
        for start in [at for at, word in enumerate(words) if word and word[0] == initial]:
            for end in range(start + 1, min(start + len(head) + 3, len(words))):
                run = words[start:end]
                # Short words run together by chance: "to go" is not Togo.
                is_compound = "".join(run) in solid and min(map(len, run + head)) > 2
                if run in forms or is_compound:
                    yield words[start - 1], words[end]


class _Gold:
    """A gold in each of the ways in which its words can be read."""

    def __init__(self, gold: str) -> None:
        folded = _fold(gold)
        words = _words(folded)
        self.is_article = all(word in _ARTICLES for word in words)
        self.way = "usual"
        if len(folded.strip()) == 1 and folded.strip().isalpha():
            self.way = "joined"  # Or the s of "it's" would be the symbol of sulphur.
        elif _DIGIT.search(folded) and re.search(r"\d \d", folded):
            self.way = "split at any sign"  # TriviaQA spells 2.5 as "2 5".
        readings = _readings(words)
        if (joined := _join(folded)) != folded:
            readings += _readings(_words(joined))
        self.phrases = [_Phrase(reading) for reading in readings]
        self.numbered = names.with_plain_numbers(gold)
        self.initialled = names.with_joined_initials(gold)


class _Text:
    """A text in each of the ways in which its words can be read."""

    def __init__(self, text: str) -> None:
        self.text, self.folded = text, _fold(text)
        self._known: dict[tuple[str, tuple[str, ...]], list[tuple[list[str], str]]] = {}

    @cached_property
    def lower_case(self) -> set[str]:
        return set(plain_words(" ".join(re.findall(r"\b[a-z]\w+", self.text))))

    @cached_property
    def letters(self) -> str:
        """All its readings without their spaces, in which any gold's `_telltale` would stand."""
        solids = (solid for _, solid in self._readings("usual", _ARTICLES))
        return " ".join([re.sub("[^a-z]+", "", self.folded), *solids])

    @cached_property
    def numbered(self) -> "_Text":
        return self._respelt(names.with_plain_numbers(self.text))

    @cached_property
    def initialled(self) -> "_Text":
        return self._respelt(names.with_joined_initials(self.text))

    def _respelt(self, text: str) -> "_Text":
        return self if text == self.text else _Text(text)

    def neighbours(self, gold: str) -> set[tuple[str, str]]:
        """The words before and after each place where the gold stands."""
        if (word := _telltale(gold)) and word not in self.letters:
            return set()
        wanted, found = _gold(gold), self._as_spelt(gold)
        if wanted.numbered != gold:
            found |= self.numbered._as_spelt(wanted.numbered)
        if wanted.initialled != gold or self.initialled is not self:
            name = wanted.initialled.strip()
            # Without a surname the capitals must be there: U. S. is not "us", nor A. L. "Al".
            has_capitals = not name.istitle() and name.upper() in self.initialled.text
            # Nor is Mr. James the writer M. R. James.
            joined = {word.title() for word in set(name.split()) - set(gold.split()) if word[1:]}
            is_a_word = joined and not joined.isdisjoint(re.findall(r"\w+", self.text))
            if (" " in name or has_capitals) and not is_a_word:
                found |= self.initialled._as_spelt(name)
        return found

    def _as_spelt(self, gold: str) -> set[tuple[str, str]]:
        wanted, found = _gold(gold), set[tuple[str, str]]()
        if wanted.is_article:
            return {("", "")} if self._names_article(gold) else set()
        for phrase in wanted.phrases:
            for words, solid in self._readings(wanted.way, phrase.dropped):
                if phrase.stem in solid:  # Rules out most aliases at once.
                    found.update(phrase.places(words, self))
        return found

    def _names_article(self, gold: str) -> bool:
        """The note A or the band The The: a capital that opens no sentence, or is all of one."""
        name = re.escape(gold.strip().title())
        alone = rf"(?<![\w-]){name}(?=[.,;!)*\"]|\s*$)(?!\.\w)|(?<=[a-z] ){name}(?= [a-z])"
        return has_words(gold) and bool(re.search(alone, self.text))

    def _readings(self, way: str, dropped: tuple[str, ...]) -> list[tuple[list[str], str]]:
        """Each as words between two empty ones, and as those words without spaces."""
        if (way, dropped) not in self._known:
            joined = _join(self.folded)
            readings = _readings(_words(joined))
            if way != "joined" and joined != self.folded:
                readings += _readings(_words(self.folded))
            if way == "split at any sign":
                readings.append(re.findall(r"\w+", self.folded))
            kept = [["", *[word for word in one if word not in dropped], ""] for one in readings]
            self._known[way, dropped] = [(words, "".join(words)) for words in kept]
        return self._known[way, dropped]


# An answer is searched for each alias, and an alias in the answers of each model and seed.
_text = lru_cache(maxsize=32)(_Text)
_gold = lru_cache(maxsize=2**15)(_Gold)


def _telltale(gold: str) -> str:
    """Letters that every spelling of this gold has, if there are such.

    Most aliases are in no answer, and this rules them out before their readings are worked out.
    """
    for word in _LONG_WORD.findall(gold.lower()) if gold.isascii() else ():
        if not _RESPELT.fullmatch(word):
            return word[:-3] if word.endswith("s") else word.removesuffix("y")
    return ""


def _readings(words: list[str]) -> list[list[str]]:
    one_kept = with_digits(words, lone_one=False)
    one_read = with_digits(words, lone_one=True) if "one" in one_kept else one_kept
    return [one_kept] if one_kept == one_read else [one_kept, one_read]


def _fold(text: str) -> str:
    if "AN " in text:  # The initials of AN Wilson are no article.
        text = re.sub(r"\bAN(?= [A-Z][a-z])", "A N", text)
    if text.isascii() and not _DIGIT.search(text):
        return text.lower().replace("_", " ")
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", text)  # 1½ is not 11/2.
    if "inus " in text or not text.isascii():
        text = re.sub(r"(?<![^\s(*=])(?<!\d )[\u2010-\u2013](?=\d)|\b[Mm]inus (?=\d)", "-", text)
    text = re.sub("[\u00b4\u2122]", "'", text)  # These would decompose into a space and "TM".
    text = re.sub("[\u0300-\u036f\u00ad]", "", unicodedata.normalize("NFKD", text).casefold())
    return re.sub(r"\.(?<![\w.]\.)(?=\d)", "0.", text.translate(_PLAIN))


def _join(text: str) -> str:
    """The other way to read punctuation: U.S.A. as USA, Spider-Man as Spiderman, & as "and"."""
    return _INNER_PUNCTUATION.sub("", text.replace("&", " and "))


def _words(text: str) -> list[str]:
    words = (_ASCII_WORD if text.isascii() else _WORD).findall(text)
    if not re.search(r"[.,]\d", text):
        return words
    return [part for word in words for part in ([word] if word.isalnum() else _plain_numbers(word))]


def _plain_numbers(word: str) -> list[str]:
    """1,000 is 1000 and 2.50 is 2.5."""
    if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?", word):
        word = word.replace(",", "")
    if re.fullmatch(r"-?\d+\.\d+", word):
        word = word.rstrip("0").rstrip(".")
    return [word] if word.count(",") < 2 else word.split(",")


def _with_plurals(word: str) -> list[str]:
    if len(word) < 3 or not word.isalpha():
        return [word]
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return [word, word + "es"]
    other = {"o": [word + "es"], "y": [word[:-1] + "ies"]}.get(word[-1], [])
    return [word, word + "s", *other]


def _singulars(word: str) -> list[str]:
    """The words that this one may be the plural of."""
    shorter = (word[:-1], word[:-2], word[:-3] + "y") if word.endswith("s") else ()
    return [one for one in shorter if word in _with_plurals(one)]
