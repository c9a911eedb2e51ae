"""Split text into normalised words, so that a short answer can be compared with a gold.

`fold` removes the differences that never matter, such as case and accents. `split` cuts folded text
into words, and keeps a number such as -2.5 in one piece. `phrase_search.py` and `overlap.py`
compare the resulting lists. This code runs on every answer and alias, so it skips a slow pattern
whenever a quick check shows that the pattern cannot match.
"""

import re
import unicodedata

from lm_eval_uspace.matching import cjk_numbers, korean

# Letters that Unicode does not decompose into a plain letter, and symbols that have a common
# equivalent.
_PLAIN_CHARACTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "æ": "ae", "œ": "oe", "ı": "i"}
    | {
        "\N{MINUS SIGN}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{MODIFIER LETTER TURNED COMMA}": "'",
        "\N{MODIFIER LETTER APOSTROPHE}": "'",
        "\N{MUSIC SHARP SIGN}": "#",
        "\N{KATAKANA MIDDLE DOT}": "\N{MIDDLE DOT}",
        "_": " ",
    }
)
_DIGIT = re.compile(r"\d")
# The initials in "AN Wilson". `fold` separates them, so that they do not become the article "an".
_INITIALS_AN = re.compile(r"\bAN(?= [A-Z][a-z])")
# A fraction that is one character, such as ½ or ⅔.
_FRACTION_CHARACTER = re.compile("[\u00bc-\u00be\u2150-\u215e]")
# A minus sign that is written as a Unicode dash, such as the en dash, or as a word.
_MINUS = re.compile(
    # The dash must start the text, or follow white space, "(", "=" or the "*" of Markdown emphasis.
    r"(?:^|(?<=[\s(=*]))"
    r"(?<!\d )"  # After a number and a space, the dash marks a range instead.
    r"[\u2010-\u2013](?=\d)"  # The dash itself, directly before a digit.
    r"|\b[Mm]inus (?=\d)"  # Or the word, as in "minus 3".
)
# Unicode normalisation would turn "Lego™" into "LegoTM", and would split a "don't" that was typed
# with an acute accent. `fold` prevents both by first turning these signs into ordinary punctuation,
# namely an apostrophe.
_ACUTE_OR_TRADE_MARK = re.compile("[\N{ACUTE ACCENT}\N{TRADE MARK SIGN}]")
_COMBINING_ACCENT_OR_SOFT_HYPHEN = re.compile("[\u0300-\u036f\u00ad]")
# A run of kana, or of the single letters into which Unicode decomposes a Hangul syllable.
_KANA_OR_HANGUL_LETTERS = re.compile("[\u1100-\u11ff\u3040-\u30ff]+")
# Some patterns below match a character first, and only then check what precedes it. That is faster
# than checking at every position, but the lookbehind must repeat the character. For example,
# `-(?<!a-)` matches a "-" that does not follow an "a".
_LEADING_DECIMAL_POINT = re.compile(
    r"\."  # A point, as in ".5",
    r"(?<![\w.]\.)"  # unless it follows a word or a point, as in "2.5", "No.5" or "..5",
    r"(?=\d)"  # with a digit after it.
)
# A punctuation mark within a word, as in Spider-Man, C-3PO or 3-D. The point in 2.5 is not one.
# `[^\W\d]` matches a letter, and the `.` in each lookbehind is the mark that was just matched.
_INNER_PUNCTUATION = re.compile(
    r"[^\w\s]"  # The mark, which must be in one of two places:
    r"(?:(?<=[^\W\d].)(?=\w)"  # after a letter and before a letter or digit,
    r"|(?<=\d.)(?=[^\W\d]))"  # or after a digit and before a letter.
)

UNSPACED_RANGES = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""The ranges of Thai, Japanese kana and Chinese characters, which put no spaces between words."""
_WORD_CHARACTER = (
    # Any character that \w matches, except for Thai, Japanese, Chinese and Korean ones.
    rf"(?:[^\W{UNSPACED_RANGES}{korean.SYLLABLE_RANGE}]"
    # Or any character of an Indian script but its full stops. \w would miss the vowel signs.
    r"|[\u0900-\u0963\u0966-\u0dff])"
)
# A "-" is a minus sign unless it follows a word, ".", ")" or "-". In 3-5, it is not one.
_SIGN = r"(?<![\w.)-])-"
_FAST_SIGN = r"-(?<![\w.)-]-)"  # The same, with the character matched first.
_UNSIGNED_NUMBER = r"\d+(?:[.,/:]\d+)*(?:s\b)?"  # 2.5, 1/2, 10:30 or 1960s.
_NAME_SUFFIX = r"[+#]+(?![\w+#])"  # The end of C++ or F#.
_WORD = re.compile(
    rf"(?:{_SIGN})?{_UNSIGNED_NUMBER}"  # A number, such as -2.5.
    r"|[\u30a1-\u30fa\u30fc]+"  # A run of katakana is a word: パン is not in パンダ (panda).
    rf"|[{UNSPACED_RANGES}]"  # Any other Thai, Japanese or Chinese character is one word.
    rf"|[{korean.SYLLABLE_RANGE}]+"  # A run of Korean syllables: DNA가 gives DNA and 가.
    rf"|{_WORD_CHARACTER}+(?:{_NAME_SUFFIX})?"  # A word in any other script.
)
# A pattern that finds the same words as `_WORD` in ASCII text, and is about three times as fast.
_ASCII_WORD = re.compile(
    rf"[a-z][a-z0-9]*(?:{_NAME_SUFFIX})?"  # A word.
    rf"|(?:{_FAST_SIGN})?{_UNSIGNED_NUMBER}",  # A number.
    re.ASCII,
)
_POINT_OR_COMMA_IN_NUMBER = re.compile(r"[.,]\d")
_WITH_THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")  # 1,000 or 1,234.5
_DECIMAL = re.compile(r"-?\d+\.\d+")


def plain_words(text: str) -> list[str]:
    """Return the normalised words of a text: "Café No. 1,000" gives cafe, no and 1000."""
    return split(fold(text))


def fold(text: str) -> str:
    """Return the text in lower case, without accents, and with standard spellings of numbers.

    For example, "minus 3" becomes "-3", and ".5" becomes "0.5".
    """
    if "AN " in text:
        text = _INITIALS_AN.sub("A N", text)
    # In ASCII text without digits, the steps below would change only the case and the underscores.
    if text.isascii() and not _DIGIT.search(text):
        return text.lower().replace("_", " ")

    text = _FRACTION_CHARACTER.sub(r" \g<0>", text)  # Without a space, 1½ would become 11/2.
    may_have_unicode_dash = not text.isascii()
    if "minus " in text or "Minus " in text or may_have_unicode_dash:
        text = _MINUS.sub("-", text)
    text = _ACUTE_OR_TRADE_MARK.sub("'", text)
    text = unicodedata.normalize("NFKD", text).casefold()  # This splits é into e and its accent.
    text = _COMBINING_ACCENT_OR_SOFT_HYPHEN.sub("", text)
    # NFKD has also decomposed Korean syllables and Japanese kana, so NFC recomposes them. Unlike an
    # accent, a kana's voicing mark must be kept: かき (kaki) and かぎ (kagi) are different words.
    text = _KANA_OR_HANGUL_LETTERS.sub(lambda run: unicodedata.normalize("NFC", run[0]), text)
    # This writes a Chinese, Japanese or Korean number such as 3만 as 30000.
    text = cjk_numbers.with_scales_as_digits(text.translate(_PLAIN_CHARACTERS))
    return _LEADING_DECIMAL_POINT.sub("0.", text)


def join_at_punctuation(text: str) -> str:
    """Remove the punctuation within words, and write & as "and".

    `split` alone reads Spider-Man as two words and U.S.A. as three. After this function, it reads
    them as Spiderman and USA.
    """
    return _INNER_PUNCTUATION.sub("", text.replace("&", " and "))


def split(folded_text: str) -> list[str]:
    """Return the words of a text that `fold` has returned, with one spelling for each number."""
    pattern = _ASCII_WORD if folded_text.isascii() else _WORD
    words = pattern.findall(folded_text)
    if not _POINT_OR_COMMA_IN_NUMBER.search(folded_text):
        return words
    normalised = []
    for word in words:
        if word.isalnum():
            normalised.append(word)
        else:  # Such as "1,000". `_plain_numbers` leaves other words, such as "c++", unchanged.
            normalised.extend(_plain_numbers(word))
    return normalised


def _plain_numbers(word: str) -> list[str]:
    """Return the numbers in a word: 1,000 gives 1000, 2.50 gives 2.5, and 1,2,3 gives all three."""
    if _WITH_THOUSANDS.fullmatch(word):
        word = word.replace(",", "")
    if _DECIMAL.fullmatch(word):
        word = word.rstrip("0").rstrip(".")
    is_list = word.count(",") >= 2  # A single comma may be a decimal comma, as in 2,5.
    return word.split(",") if is_list else [word]


def with_plurals(word: str) -> list[str]:
    """Return a word and its possible English plurals. A number or a very short word has none."""
    if len(word) < 3 or not word.isalpha():
        return [word]
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return [word, word + "es"]
    if word.endswith("o"):
        return [word, word + "s", word + "es"]
    if word.endswith("y"):  # Both are possible, as in "days" and "cities".
        return [word, word + "s", word.removesuffix("y") + "ies"]
    return [word, word + "s"]


def singulars(word: str) -> list[str]:
    """Return the words that this one may be the plural of."""
    if not word.endswith("s"):
        return []
    candidates = (word[:-1], word[:-2], word[:-3] + "y")  # For the endings -s, -es and -ies.
    return [singular for singular in candidates if word in with_plurals(singular)]


def stem(word: str) -> str:
    """Return a prefix that the word shares with all of its possible singulars and plurals.

    Both "city" and "cities" give "cit". The prefix may be shorter than necessary, or even empty:
    "cats" gives "c", and "bus" gives "".
    """
    if word.endswith("s"):
        return word[: -len("ies")]  # Drop enough letters for the longest plural ending.
    return word.removesuffix("y")
