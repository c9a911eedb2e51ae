"""Name, before anything is generated, the rows of a user's file that may not be read as meant."""

import logging
import re
from collections.abc import Iterator

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tables.table import BLANKS, Row, Table
from lm_eval_uspace.matching import phrases
from lm_eval_uspace.matching.math_process import in_worker

logger = logging.getLogger(__name__)

# What JSON makes of \neq, \tan, \rho and the like when the backslash is single.
_LOST_LATEX = re.compile(
    r"\n(?:eq|abla|otin|mid|leq|geq|eg|u(?! ?=))(?![a-zA-Z])|(?<=[$\w] )\ne |(?<=\$)\n[eu]"
    r"|\t(?:anh?|au|o|op|ilde|riangle|frac|herefore)(?![a-zA-Z])|\r(?:ho|angle|ceil|floor|m\b)"
)
_DATE_CELL = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d")
# As spreadsheets shorten them in English, German, French, Spanish, Portuguese, Italian and Dutch.
_MONTH = (
    r"(?:janv?|ene|gen|feb|f[eé]vr?|mars?|mär|mrz|mrt|apr|avr|abr|ma[yig]|mei|jun|juin|giu|jul"
    r"|juil|lug|aug|août|ago|sept?|set|o[ck]t|out|ott|nov|de[cz]|déc|dic)\.?"
)
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
# What a spreadsheet saves as text for 1/2, 1-2 or 1:30. It adds the present year, so a date of an
# earlier century was typed as one. So was "2 Jan", and 1.2.10 is a version.
_SAVED_DATE = re.compile(
    rf"{_DAY}(?:[-/]|\. ?){_MONTH}(?:[-/ ](?:20)?\d\d)?|{_MONTH}(?:[-/]\d\d?| 0\d)"
    rf"|(?:{_DAY}(?:[-/]|\. ?){_DAY}(?:[-/]|\. ?)20\d\d|20\d\d[-/.]{_DAY}[-/.]{_DAY}"
    rf"|{_DAY}/{_DAY}/\d\d|[0-3]\d[-.][01]\d[-.]\d\d)(?:[ T]0?0:00(?::00)?)?"
    rf"|{_DAY}月{_DAY}日|\d\d:\d\d:00|\d\d?:\d\d:00 [AP]M",
    re.IGNORECASE,
)
# No reply is expected to repeat a gold of more words than this to the letter.
_MOST_GOLD_WORDS = 30


def warn_of_doubts(table: Table, items: list[tuple[Row, Item]]) -> None:
    lines_of: dict[str, list[int]] = {}
    for row, item in items:
        for doubt in (*_of_the_file(table, row, item), _of_the_gold(row, item)):
            if doubt:
                lines_of.setdefault(doubt, []).append(row.line)
    for doubt, lines in lines_of.items():
        listed = ", ".join(map(str, lines[:10])) + (", ..." if lines[10:] else "")
        logger.warning("%s, line %s (%d in all): %s.", table.path, listed, len(lines), doubt)


def _of_the_file(table: Table, row: Row, item: Item) -> Iterator[str]:
    """Traces of how the file was saved."""
    parts = [
        part for one in row.values.values() for part in (one if isinstance(one, list) else [one])
    ]
    if table.form == "json" and any(_LOST_LATEX.search(str(part)) for part in parts):
        yield "LaTeX such as \\neq or \\tan reads as a line break or tab. Double each backslash"
    dates = (_SAVED_DATE, _DATE_CELL) if table.form == "xlsx" else (_SAVED_DATE,)
    texts = (item.gold, *item.aliases, *item.options)
    if any(date.fullmatch(text) for date in dates for text in texts):
        yield (
            "an answer or option is a date or time, which a spreadsheet also makes of 1/2. If it "
            "should not be, format the column as text and type it again"
        )
    if any(alias.lower() in BLANKS for alias in item.aliases):
        yield (
            "an alias is only NA or the like, and so matches words such as Montana. If it stands "
            "for a missing value, leave it blank"
        )
    if item.options and item.options[-1] in ("NA", "nan", "NaN"):
        yield "the last option is NA. If it stands for a missing value, leave it blank"


def _of_the_gold(row: Row, item: Item) -> str | None:
    is_long = item.kind == "short" and len(item.gold.split()) > _MOST_GOLD_WORDS
    if is_long or re.search(r"#### |<<.*=.*>>", item.gold):
        return "the answer looks like a worked solution, which no reply will match. Keep its result"
    if item.kind == "math" and in_worker("gold", gold=item.gold, rule="careful").value is None:
        return "the answer cannot be read as maths, so only its very text will count as right"
    if item.kind != "short":
        return None
    if "|" in item.gold:
        return "the answer is read as one text. If it is several, move all but one to `aliases`"
    if not all(phrases.paper_form(gold) for gold in (item.gold, *item.aliases)):
        return (
            "an answer or alias is only punctuation or an article. The paper rule will call every "
            "reply right and the careful rule ignores it. Spell it out"
        )
    if re.fullmatch(r"-?\d+\.0", item.gold) and not item.aliases:
        return "the paper rule will not match an answer such as 12.0 with 12. Drop the .0"
    typed = row.values.get("aliases")
    if isinstance(typed, str) and item.aliases == (typed.strip(),) and re.search(r";|,\D", typed):
        return "the aliases are read as one. If they are several, put | between them"
    return None
