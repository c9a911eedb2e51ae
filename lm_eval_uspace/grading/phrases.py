"""Whether a short answer contains one of its golds."""

import re
import string
import unicodedata
from collections.abc import Sequence

_ARTICLES = ("a", "an", "the")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def paper_form(text: str) -> str:
    text = text.lower().translate(_NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text).split())


def paper_match(text: str, golds: Sequence[str]) -> bool:
    """As the authors' code has it, so a gold such as "%" leaves nothing and matches any answer."""
    answer = paper_form(text)
    return any(paper_form(gold) in answer for gold in golds)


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


def is_usable(gold: str) -> bool:
    """Whether anything is left of a gold for the careful rule to look for."""
    return any(word not in _ARTICLES for word in _words(_fold(gold)))


def careful_match(text: str, golds: Sequence[str]) -> bool:
    """Whether a gold occurs in whole words, with case, accents and punctuation folded."""
    folded = _fold(text)
    split, joined = _words(folded), _words(_join(folded))
    for gold in filter(is_usable, golds):
        gold = _fold(gold)
        answers = [split, joined]
        if len(gold.strip()) == 1 and gold.strip().isalpha():
            answers = [joined]  # Or the s of "it's" would be the symbol of sulphur.
        elif re.search(r"\d \d", gold):
            answers.append(re.findall(r"\w+", folded))  # TriviaQA's aliases spell 2.5 as "2 5".
        for wanted in (_words(gold), _words(_join(gold))):
            if any(_contains(answer, wanted) for answer in answers):
                return True
    return False


def _fold(text: str) -> str:
    text = re.sub("(?=[\u00bc-\u00be\u2150-\u215e])", " ", text)  # 1½ is not 11/2.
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


def _contains(answer: list[str], gold: list[str]) -> bool:
    # The A of "vitamin A" is no article: without it, any vitamin would do.
    dropped = ("an", "the") if gold[-1] == "a" else _ARTICLES
    answer = [word for word in answer if word not in dropped]
    gold = [word for word in gold if word not in dropped]
    if not gold:
        return False
    line = f" {' '.join(answer)} "
    return any(f" {' '.join([*gold[:-1], last])} " in line for last in _with_plurals(gold[-1]))


def _with_plurals(word: str) -> list[str]:
    if len(word) < 3 or not word.isalpha():
        return [word]
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return [word, word + "es"]
    other = {"o": [word + "es"], "y": [word[:-1] + "ies"]}.get(word[-1], [])
    return [word, word + "s", *other]
