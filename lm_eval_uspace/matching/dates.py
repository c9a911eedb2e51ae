"""Give a date one spelling, so that "July 14, 1789" in an answer matches the gold "14 July 1789".

`phrase_search.py` applies `with_plain_dates` to both the answer and the gold. We use the order day,
month, year, because "14 July 1789" then contains the less exact golds "14 July" and "July 1789".
"""

import re

from lm_eval_uspace.matching import names

_MONTH_LIST = (
    "January February March April May June July August September October November December"
)
_MONTHS = _MONTH_LIST.split()
_MONTH_BY_ABBREVIATION = {month[:3].lower(): month for month in _MONTHS}

_MONTH_SPELLINGS = "|".join([*_MONTHS, *_MONTH_BY_ABBREVIATION, "sept"])
_MONTH = rf"(?P<month>{_MONTH_SPELLINGS})\b"
# A day of the month: 4, 04, 4th, fourth or twenty-fourth. `ORDINAL` matches a word like "fourth".
_DAY = rf"(?P<day>[0-3]?\d(?:st|nd|rd|th)?|(?:(?:twenty|thirty)[ -])?{names.ORDINAL})"
# The first two patterns do not match the year, which already stands at the end of such a date.
_DATE_PATTERNS = [
    # "14 July", "14th of July" or "14-Jul". The lookbehind rejects a day that is the end of a
    # longer word or number, such as the 14 in "3.14 July" or "10:14 July".
    rf"(?<![\w.,:/-]){_DAY}(?: of |[ -]){_MONTH}",
    # July 14, Jul. 14th or July the fourteenth, but not the time in "July 10:30".
    rf"\b{_MONTH}\.? (?:the )?{_DAY}\b(?![.,:]\d)",
    # 1789-07-14
    r"\b(?P<year>\d{4})[-/.](?P<month>[01]?\d)[-/.](?P<day>[0-3]?\d)\b",
    # 14/07/1789. The day must be at least 13, since 04/07/1789 could be in July or in April.
    r"\b(?P<day>1[3-9]|[23]\d)[-/.](?P<month>[01]?\d)[-/.](?P<year>\d{4})\b",
    # 07/14/1789, again with a day of at least 13.
    r"\b(?P<month>[01]?\d)[-/.](?P<day>1[3-9]|[23]\d)[-/.](?P<year>\d{4})\b",
    # Korean 1789년 7월 14일, or Chinese and Japanese 1789年7月14日. The year is optional, and
    # Chinese may have 号 in place of 日.
    r"(?<!\d)(?:(?P<year>\d{4})[년年] ?)?(?P<month>[01]?\d)[월月] ?(?P<day>[0-3]?\d)[일日号]",
]
_DATES = [re.compile(pattern, re.IGNORECASE) for pattern in _DATE_PATTERNS]
# A quick check that lets most texts skip the slower patterns in `_DATES`. Every date contains two
# digits with a separator ("7-1"), a digit and the character for "month" ("7月"), or a month's name.
_MAY_HAVE_DATE = re.compile(rf"\d[-/.]\d|\d\s*[월月]|\b{_MONTH}", re.IGNORECASE)


def with_plain_dates(text: str) -> str:
    """Return the text with each date written as in "14 July 1789", or "14 July" without a year."""
    if not _MAY_HAVE_DATE.search(text):
        return text
    for date in _DATES:
        text = date.sub(_plain_date, text)
    return text


def _plain_date(match: re.Match[str]) -> str:
    """Return the replacement for a match of one of `_DATES`."""
    if not match["month"].isdigit():
        month = _MONTH_BY_ABBREVIATION[match["month"].casefold()[:3]]
    elif 1 <= int(match["month"]) <= len(_MONTHS):
        month = _MONTHS[int(match["month"]) - 1]
    else:
        return match[0]  # There is no such month, so this is not a date.
    # `number_value` reads "04", "4th" and "fourth" alike as 4.
    day_and_month = f"{names.number_value(match['day'])} {month}"
    year = match.groupdict().get("year")  # Not every pattern has this group.
    return f"{day_and_month} {year}" if year else day_and_month
