"""Whether a short answer contains one of its golds."""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence

from lm_eval_uspace.matching.number_words import with_digits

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
_INNER_PUNCTUATION = re.compile(r"(?<=[^\W\d])[^\w\s](?=\w)|(?<=\d)[^\w\s](?=[^\W\d])")


def has_words(text: str) -> bool:
    return any(character.isalnum() for character in text)


def careful_match(text: str, golds: Sequence[str], question: str = "") -> str | None:
    """The first gold that occurs in whole words, and is no mere echo of the question."""
    answer, asked = _Text(text), _Text(question)
    for number, gold in enumerate(golds):
        found = set(answer.neighbours(gold))
        if found and (echoes := set(asked.neighbours(gold))):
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
    asked = _Text(re.sub(r"[,;/]|\(?\b[a-eA-E1-5][).](?= )", " comma ", question))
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


class _Text:
    """A text in each of the ways in which its words can be read."""

    def __init__(self, text: str) -> None:
        self.text, self.folded = text, _fold(text)
        self.split, self.joined = _readings(self.folded), _readings(_join(self.folded))
        self.lower_case = set(plain_words(" ".join(re.findall(r"\b[a-z]\w+", text))))

    def neighbours(self, gold: str) -> Iterator[tuple[str, str]]:
        """The words before and after each place where the gold stands."""
        folded = _fold(gold)
        if all(word in _ARTICLES for word in _words(folded)):
            # The note A or the band The The: a capital that opens no sentence, or is all of one.
            name = re.escape(gold.strip().title())
            alone = rf"(?<![\w-]){name}(?=[.,;!)*\"]|\s*$)(?!\.\w)|(?<=[a-z] ){name}(?= [a-z])"
            if has_words(gold) and re.search(alone, self.text):
                yield "", ""
            return
        readings = self.split + self.joined
        if len(folded.strip()) == 1 and folded.strip().isalpha():
            readings = self.joined  # Or the s of "it's" would be the symbol of sulphur.
        elif re.search(r"\d \d", folded):
            readings.append(re.findall(r"\w+", self.folded))  # TriviaQA spells 2.5 as "2 5".
        for wanted in _readings(folded) + _readings(_join(folded)):
            for words in readings:
                yield from self._places(words, wanted)

    def _places(self, words: list[str], gold: list[str]) -> Iterator[tuple[str, str]]:
        # The A of "vitamin A" is no article: without it, any vitamin would do.
        dropped = ("an", "the") if gold[-1:] == ["a"] else _ARTICLES
        words = ["", *(word for word in words if word not in dropped), ""]
        *head, last = [word for word in gold if word not in dropped] or [""]
        # A name keeps its s: Adam is not Adams.
        singulars = [one for one in self.lower_case if last in _with_plurals(one)]
        forms = [[*head, one] for one in (*_with_plurals(last), *singulars)] if last else []
        solid = {"".join(form) for form in forms if "".join(form).isalpha()}
        for start in range(1, len(words) - 1):
            if not (head[0] if head else last).startswith(words[start][:1]):
                continue
            for end in range(start + 1, min(start + len(head) + 3, len(words))):
                run = words[start:end]
                # Short words run together by chance: "to go" is not Togo.
                is_compound = "".join(run) in solid and min(map(len, run + head)) > 2
                if run in forms or is_compound:
                    yield words[start - 1], words[end]


def _readings(folded: str) -> list[list[str]]:
    one_kept, one_read = (with_digits(_words(folded), lone_one=flag) for flag in (False, True))
    return [one_kept] if one_kept == one_read else [one_kept, one_read]


def _fold(text: str) -> str:
    text = re.sub("(?=[\u00bc-\u00be\u2150-\u215e])", " ", text)  # 1½ is not 11/2.
    text = re.sub(r"(?<![^\s(*=])(?<!\d )[\u2010-\u2013](?=\d)|\b[Mm]inus (?=\d)", "-", text)
    text = re.sub("[\u00b4\u2122]", "'", text)  # These would decompose into a space and "TM".
    text = re.sub("[\u0300-\u036f\u00ad]", "", unicodedata.normalize("NFKD", text).casefold())
    return re.sub(r"(?<![\w.])\.(?=\d)", "0.", text.translate(_PLAIN))


def _join(text: str) -> str:
    """The other way to read punctuation: U.S.A. as USA, Spider-Man as Spiderman, & as "and"."""
    return _INNER_PUNCTUATION.sub("", text.replace("&", " and "))


def _words(text: str) -> list[str]:
    return [part for word in _WORD.findall(text) for part in _plain_numbers(word)]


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
