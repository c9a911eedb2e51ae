"""Read numbers as Chinese, Japanese and Korean (CJK) write them.

These languages count in *myriads*, which are powers of 10,000: 万 or 만 is 10,000, and
亿, 億 or 억 is 100,000,000. They also put a *counter* after a number, which says what is counted,
as in 9개 (nine things) or 9人 (nine people). The careful rule respells both the answer and the gold
with these functions, for short answers and for maths.

A *scale* is a character that multiplies the digits before it: ten, hundred, thousand or a myriad.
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
_DIGIT_VALUES = {digit: value for value, digit in enumerate("零一二三四五六七八九")}
_DIGIT_VALUES |= {digit: value for value, digit in enumerate("영일이삼사오육칠팔구")}
_DIGIT_VALUES |= {"\N{IDEOGRAPHIC NUMBER ZERO}": 0, "两": 2, "兩": 2}
# Korean's native numerals, which are used with most counters. One to four have a second, shorter
# form that stands before a counter. 열 is ten, and also starts 11 to 19.
_NATIVE_VALUES = {"하나": 1, "한": 1, "둘": 2, "두": 2, "셋": 3, "세": 3, "넷": 4, "네": 4}
_NATIVE_VALUES |= {"다섯": 5, "여섯": 6, "일곱": 7, "여덟": 8, "아홉": 9}
_NATIVE_VALUES |= {f"열{word}": 10 + value for word, value in _NATIVE_VALUES.items()}
_NATIVE_VALUES |= {"열": 10, "스물": 20, "스무": 20}

# Common counters, such as those for things, people, years and money.
_KOREAN_COUNTER = "개월|가지|마리|시간|[개명권장대살세번회원년월일시분초층곳병잔배]"
_COUNTER = re.compile(
    f"{_KOREAN_COUNTER}|[个個人名只隻本条條张張次回岁歲歳元円年月日天种種枚匹台冊件位倍つ]"
)
_NUMBER_WITH_COUNTER = re.compile(rf"(\d[\d,.]*) ?(?:{_COUNTER.pattern})")

_DIGITS = r"\d+(?:,\d{3})*(?:\.\d+)?"
_SCALE = f"[{''.join(_SMALL_SCALES)}{''.join(_MYRIADS)}]"
# A number that mixes digits and scales. The comments show the parts of 1억 2천만 5000.
# A space may precede the first scale, as in "3 万". In Korean a counter must then
# follow, as in "3 만 원". The last digits may be set off by a space only after 만 or 억.
_SCALED_NUMBER = re.compile(
    rf"""
    (?<![\d.제第])                      # 제3조 is "Article 3".
    {_DIGITS}(?:[ ](?=[万萬亿億]|[만억][ ]?[원명개]))?{_SCALE}+  # 1억
    (?:[ ]?{_DIGITS}{_SCALE}+)*         # 2천만
    (?:\d{{1,4}}(?![\d.,]\d)|(?<=[만억])[ ]\d{{3,4}}(?!\d))?  # 5000
    (?![큼克米瓦卡分])                  # 3만큼 is "as much as 3", and 3千克 is "3 kilograms".
    """,
    re.VERBOSE,
)
# A number without digits: first in Han characters, and then in Hangul.
_SPELT_NUMBER = re.compile(
    # 三万五千, 九个 or 九です, but not the 三 of 三国. A lone 一 is mostly the article "a".
    r"(?<![\d第])(?!一\w)[一二两兩三四五六七八九十]"
    r"[零一二两兩三四五六七八九十百千万萬亿億\u3007]*"
    rf"(?=\W|$|で|{_COUNTER.pattern})"
    # 삼만 원 or 삼만입니다. Without a scale or a clear end, these syllables are ordinary words.
    r"|(?<!\S)(?:[일이삼사오육칠팔구]?[십백천만억])+[일이삼사오육칠팔구]?(?= ?[원년개명]|입니다)"
)
# A native numeral before a counter (아홉 개, "nine things"), before "is" (아홉입니다), or at the
# end of the text. 네, 한 and 세 do not count at the end, since they are also ordinary words.
_NATIVE_NUMBER = re.compile(
    rf"\b(?:{'|'.join(_NATIVE_VALUES)})(?= (?:{_KOREAN_COUNTER})|[개명살]|입니다|(?<![네한세])\W*$)"
)
# One step of reading a number: a run of digits, or a single numeral or scale.
_NUMBER_PART = re.compile(rf"{_DIGITS}|\S")
# The denominator comes first: 3분의 1 and 3分之1 are a third.
_FRACTION = re.compile(r"(\d+) ?(?:분의|分之|分の) ?(\d+)")


def with_scales_as_digits(text: str) -> str:
    """Multiply out the scales after digits: 3만 becomes 30000, and 1億2千万 becomes 120000000.

    A fraction such as 3분의 1 becomes 1/3.
    """
    if text.isascii():
        return text
    return _FRACTION.sub(r"\2/\1", _SCALED_NUMBER.sub(_in_digits, text))


def with_numerals_as_digits(text: str) -> str:
    """Write spelt-out numbers in digits: 三万 becomes 30000, and 아홉 개 becomes 9 개."""
    if text.isascii():
        return text
    text = _SPELT_NUMBER.sub(_in_digits, with_scales_as_digits(text))
    return _NATIVE_NUMBER.sub(lambda match: str(_NATIVE_VALUES[match[0]]), text)


def without_counter(gold: str) -> str | None:
    """Return the number of a gold such as 9개, or None if the gold is anything else."""
    match = _NUMBER_WITH_COUNTER.fullmatch(gold.strip())
    return match[1] if match else None


def starts_with_counter(word: str) -> bool:
    """Return whether the word after a number says what is counted."""
    return bool(_COUNTER.match(word))


def _in_digits(match: re.Match[str]) -> str:
    """Return the value of a matched number, which may mix digits, numerals and scales."""
    total = Decimal(0)  # The finished myriads, such as the 1억 of 1억 2천3백만.
    group = Decimal(0)  # The thousands, hundreds and tens since then.
    units = Decimal(0)  # The digits that no scale has followed yet.
    for part in _NUMBER_PART.findall(match[0]):
        if part in _SMALL_SCALES:
            factor = units if units else Decimal(1)  # A bare 十 is ten.
            group += factor * _SMALL_SCALES[part]
            units = Decimal(0)
        elif part in _MYRIADS:
            count = group + units
            if count:
                total += count * _MYRIADS[part]
            else:  # A bare 만 is 10,000, and the 亿 of 3万亿 multiplies all that came before.
                total = max(total, Decimal(1)) * _MYRIADS[part]
            group = Decimal(0)
            units = Decimal(0)
        elif part in _DIGIT_VALUES:
            units = 10 * units + _DIGIT_VALUES[part]  # A year is spelt digit by digit: 一九八八.
        else:
            units = Decimal(part.replace(",", ""))
    # `normalize` drops the zeros after the point, and the format "f" prevents an exponent.
    return f"{(total + group + units).normalize():f}"
