"""Read numbers as Chinese, Japanese and Korean (CJK) write them.

These languages count in *myriads*, which are powers of 10,000: 万 or 만 is 10,000, and
亿, 億 or 억 is 100,000,000. They also put a *counter* after a number, which says what is counted,
as in 9개 (nine things) or 9人 (nine people). The grading rule `careful` uses these functions to
rewrite the numbers of both the answer and the gold in digits, for short answers and for maths.

A *scale* is a character that multiplies the digits before it: ten, hundred, thousand or a myriad.
A *numeral* is a character or a word for a number, such as 三 or 삼 (three). Chinese and Japanese
share the Han characters, and Korean is written in Hangul.
"""

import re
from decimal import Decimal

from lm_eval_uspace.matching import korean

CJK_RANGES = f"\u3041-\u30ff\u3400-\u9fff{korean.SYLLABLE_RANGE}"
"""The ranges of Japanese kana, Chinese (Han) characters and Korean Hangul, for use within []."""
BOUND = "(?:이상|이하|미만|초과|以上|以下|未満)"
"""A pattern for "or more", "or less", "under" and "over", which follow a number."""

_SMALL_SCALES = {"十": 10, "百": 100, "千": 1000, "십": 10, "백": 100, "천": 1000}
_MYRIADS = dict.fromkeys("万萬만", 10**4) | dict.fromkeys("亿億억", 10**8)
_MYRIADS |= dict.fromkeys("兆조", 10**12)
_ROUND_ZERO = "\N{IDEOGRAPHIC NUMBER ZERO}"  # A second way to write 零 (0), shaped like a circle.
# The numerals for 0 to 9 in Han characters and in Hangul, and then other ways to write 0 and 2.
_DIGIT_VALUES = {digit: value for value, digit in enumerate("零一二三四五六七八九")}
_DIGIT_VALUES |= {digit: value for value, digit in enumerate("영일이삼사오육칠팔구")}
_DIGIT_VALUES |= {_ROUND_ZERO: 0, "两": 2, "兩": 2}
# Korean has a second set of numerals, the *native* ones, which are used with most counters.
# 1 to 4 and 20 also have a short form, which is used before a counter. 11 to 19 are 열 (ten)
# followed by the word for 1 to 9.
_NATIVE_VALUES = {"하나": 1, "한": 1, "둘": 2, "두": 2, "셋": 3, "세": 3, "넷": 4, "네": 4}
_NATIVE_VALUES |= {"다섯": 5, "여섯": 6, "일곱": 7, "여덟": 8, "아홉": 9}
_NATIVE_VALUES |= {f"열{word}": 10 + value for word, value in _NATIVE_VALUES.items()}
_NATIVE_VALUES |= {"열": 10, "스물": 20, "스무": 20}

# Common counters, such as those for things, people, years and money. `_COUNTER` adds the Chinese
# and Japanese counters to the Korean ones.
_KOREAN_COUNTER = "개월|가지|마리|시간|[개명권장대살세번회원년월일시분초층곳병잔배]"
_COUNTER = re.compile(
    f"{_KOREAN_COUNTER}|[个個人名只隻本条條张張次回岁歲歳元円年月日天种種枚匹台冊件位倍つ]"
)
_NUMBER_WITH_COUNTER = re.compile(rf"(\d[\d,.]*) ?(?:{_COUNTER.pattern})")

# A number in digits, such as 12, 1,000 or 2.5.
_DIGITS = r"\d+(?:,\d{3})*(?:\.\d+)?"
_SCALE = f"[{''.join(_SMALL_SCALES)}{''.join(_MYRIADS)}]"
# The space after the digits in "3 万" or "3 만 원". In Korean, the space is accepted only if the
# myriad is followed by the counter 원 (won), 명 (people) or 개 (things), because 만 and 억 can
# also start ordinary words, such as 만에 ("after").
_SPACE_BEFORE_MYRIAD = r" (?=[万萬亿億]|[만억] ?[원명개])"
# The digits after the last scale.
_LAST_DIGITS = (
    r"(?:\d,\d{3}|\d{1,4})(?:\.\d+)?"  # The 5000 of 3만5000, also if written 5,000 or 5000.5.
    r"|(?<=[만억]) (?:\d,\d{3}|\d{3,4})"  # The same after a space, which only 만 and 억 allow.
)
# A number that mixes digits and scales, such as 1억 2천만 5000.
_SCALED_NUMBER = re.compile(
    # It cannot start within another number, or after the ordinal prefix: 제3조 is "Article 3".
    r"(?<![\d.제第])"
    rf"{_DIGITS}(?:{_SPACE_BEFORE_MYRIAD})?{_SCALE}+"  # 1억
    rf"(?: ?{_DIGITS}{_SCALE}+)*"  # 2천만
    rf"(?:{_LAST_DIGITS})?"  # 5000
    r"(?!\d)"  # The match must not end in the middle of a run of digits.
    # The scale must not be the start of a word: 만큼 (as much as), 千克 (kilogram),
    # 千米 (kilometre), 千瓦 (kilowatt), 千卡 (kilocalorie) or 百分 (percent).
    r"(?![큼克米瓦卡分])"
)
_HAN_DIGITS = f"零一二两兩三四五六七八九{_ROUND_ZERO}"
_HAN_SCALES = "十百千万萬亿億兆"
# 一 (1) at the start of a number. It has stricter rules than the other digits, because it also
# means "a", as in 一个.
_LEADING_ONE = (
    r"一(?=\W|$"  # It is the whole number.
    rf"|[{_HAN_SCALES}]"  # A scale follows: 一百 is 100.
    rf"|{_ROUND_ZERO}"  # A zero follows, as when 10 is written digit by digit.
    # Two more digits follow: 一九八四 is 1984. One is not enough, since 一两 means "one or two".
    rf"|[{_HAN_DIGITS}]{{2}})"
)
# 100 or 1,000 at the start of a longer number. Japanese omits the 一 before them: 百二十 is 120.
_LEADING_SCALE = "[百千](?=[一二三四五六七八九十百])"
# A number that is spelt out in Han characters, such as 三万五千 (35,000).
_HAN_NUMBER = (
    # It cannot start within another number, or after the ordinal prefix: 第三 is "third".
    rf"(?<![\d第{_HAN_DIGITS}{_HAN_SCALES}])"
    # Nor can it be the end of a decimal or a fraction: 三点五 is 3.5, and 三分之二 is 2/3.
    rf"(?<![{_HAN_DIGITS}十]点)(?<![{_HAN_DIGITS}十]分[之の])"
    # It starts with a numeral from 2 to 10, or in some cases with 1, 100 or 1,000.
    rf"(?:[二两兩三四五六七八九十]|{_LEADING_ONE}|{_LEADING_SCALE})"
    rf"[{_HAN_DIGITS}{_HAN_SCALES}]*"
    # The word must end here, or continue with the で of です ("is") or with a counter. So
    # 九です and 九个 are numbers, but the 三 of 三国 ("Three Kingdoms") is not.
    rf"(?=\W|$|で|{_COUNTER.pattern})"
)
# A number that is spelt out in Hangul, such as 삼만 (30,000). Hangul numerals are also ordinary
# words, so the number must contain a scale, and be followed by a counter or by "is".
_HANGUL_NUMBER = (
    r"(?<!\S)"  # The start of a word.
    r"(?:[일이삼사오육칠팔구]?[십백천만억])+"  # Scales, each with an optional numeral before it.
    r"[일이삼사오육칠팔구]?"  # The numeral for the units.
    r"(?= ?[원년개명]|입니다)"  # The counter for won, years, things or people, or 입니다 ("is").
)
_SPELT_NUMBER = re.compile(f"{_HAN_NUMBER}|{_HANGUL_NUMBER}")
# Pairs of numerals that give a rough count when they stand alone: 两三 is "two or three", and not
# 23. Within a longer number they are ordinary digits: 一九四五 is 1945.
_ROUGH_COUNT = re.compile("[两兩二]三|三[四五]|四五|五六|六七|七八|八九")
# A number that ends with one numeral right after a hundred or a larger scale. 三万五 is 30,005 in
# Japanese, but in Chinese it is short for 三万五千 (35,000).
_SHORTENED_END = re.compile("[百千万萬亿億兆][一二两兩三四五六七八九]$")
_KANA = re.compile("[\u3041-\u30ff]")  # Only Japanese is written with these characters.
# A native Korean numeral, such as 아홉 (nine), followed by one of these:
_NATIVE_NUMBER = re.compile(
    rf"\b(?:{'|'.join(_NATIVE_VALUES)})"
    rf"(?= (?:{_KOREAN_COUNTER})"  # A space and any counter: 아홉 개.
    r"|[개명살]"  # The counter for things, people or age, without a space: 아홉개.
    r"|입니다"  # "is": 아홉입니다.
    # The end of the text, unless the numeral's last character is 네, 한 or 세. These three are
    # also ordinary words (네 is "yes").
    r"|(?<![네한세])\W*$)"
)
# One step of reading a number: a run of digits, or a single numeral or scale.
_NUMBER_PART = re.compile(rf"{_DIGITS}|\S")
# The denominator comes first: 3분의 1 and 3分之1 are a third.
_FRACTION = re.compile(r"(\d+) ?(?:분의|分之|分の) ?(\d+)")


def with_scales_as_digits(text: str) -> str:
    """Multiply out the scales after digits: 3만 becomes 30000, and 1億2千万 becomes 120000000.

    A fraction such as 3분의 1 becomes 1/3.
    """
    if text.isascii():  # A shortcut for speed: no pattern could match.
        return text
    text = _SCALED_NUMBER.sub(_in_digits, text)
    return _FRACTION.sub(r"\2/\1", text)


def with_numerals_as_digits(text: str) -> str:
    """Write spelt-out numbers in digits: 三万 becomes 30000, and 아홉 개 becomes 9 개.

    The text also gets the changes that `with_scales_as_digits` makes.
    """
    if text.isascii():
        return text
    text = _SPELT_NUMBER.sub(_in_digits_if_clear, with_scales_as_digits(text))
    return _NATIVE_NUMBER.sub(lambda match: str(_NATIVE_VALUES[match[0]]), text)


def without_counter(gold: str) -> str | None:
    """Return "9" for the gold 9개, or None if the gold is not a number with a counter."""
    match = _NUMBER_WITH_COUNTER.fullmatch(gold.strip())
    return match[1] if match else None


def starts_with_counter(word: str) -> bool:
    """Return whether a word starts with a counter, such as 개 or 人."""
    return bool(_COUNTER.match(word))


def _in_digits_if_clear(match: re.Match[str]) -> str:
    """Return a spelt-out number in digits, or unchanged if its value is vague or ambiguous."""
    number = match[0]
    # `_in_digits` reads 三万五 in the Japanese way, which is safe only in a Japanese text.
    is_japanese = bool(_KANA.search(match.string))
    is_ambiguous = _SHORTENED_END.search(number) and not is_japanese
    if _ROUGH_COUNT.fullmatch(number) or is_ambiguous:
        return number
    return _in_digits(match)


def _in_digits(match: re.Match[str]) -> str:
    """Return the value of a matched number, which may mix digits, numerals and scales."""
    # The examples show the values after reading 1억 2천3백45.
    total = Decimal(0)  # The value up to the last myriad: 100,000,000.
    group = Decimal(0)  # The thousands, hundreds and tens after that myriad: 2,300.
    units = Decimal(0)  # The digits after the last scale: 45.
    for part in _NUMBER_PART.findall(match[0]):
        if part in _SMALL_SCALES:
            factor = units if units else Decimal(1)  # 十 without a number before it is 1 * 10.
            group += factor * _SMALL_SCALES[part]
            units = Decimal(0)
        elif part in _MYRIADS:
            myriad = _MYRIADS[part]
            count = group + units
            if count and myriad <= total:  # The 2천만 of 1억 2천만 is added to the 1억.
                total += count * myriad
            else:
                # The myriad multiplies everything before it: 1万2000亿 is 12,000 * 亿.
                # If nothing is before it, it multiplies 1: 만 is 10,000.
                multiplier = total + count
                total = (multiplier or Decimal(1)) * myriad
            group = Decimal(0)
            units = Decimal(0)
        elif part in _DIGIT_VALUES:
            # Numerals in a row are decimal digits, as in the year 二零二四 (2024).
            units = 10 * units + _DIGIT_VALUES[part]
        else:
            units = Decimal(part.replace(",", ""))
    # `normalize` drops the zeros after the point, and the format "f" prevents an exponent.
    return f"{(total + group + units).normalize():f}"
