"""Warn about rows in a user's file of questions that may not be read as the user meant them.

`custom.py`, which reads that file, calls `warn_about_rows` before anything is generated, so the
user can fix the file without losing work. A row with a warning is still used. There are three
kinds of warning: signs that saving the file damaged a value, rows that are read in a special way,
and golds that the grading rules will handle badly.

The messages call the gold "the answer", as the user's file does. In this module, what the model
writes is therefore called a "reply".
"""

import logging
import re
from collections.abc import Iterator

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.question_columns import QuestionTable
from lm_eval_uspace.data.tables.table import BLANK_SPELLINGS, Row, Table
from lm_eval_uspace.matching import phrases
from lm_eval_uspace.matching.math_process import run_in_math_worker

logger = logging.getLogger(__name__)

# Matches what is left of a LaTeX command that was written in JSON with a single backslash. JSON
# reads \n as a line break, \t as a tab and \r as a carriage return. These escapes mean the same in
# the pattern, so `\neq` below matches a line break followed by "eq", and not the intact command.
_LOST_LATEX = re.compile(
    r"(?:\neq|\nabla|\notin|\nmid|\nleq|\ngeq|\neg)(?![a-zA-Z])"
    # A damaged \nu looks like a line that starts with "u". Exclude a real line such as "u = 3".
    r"|\nu(?! ?=)(?![a-zA-Z])"
    # A damaged \ne looks like a line that starts with "e", so require a sign of a formula.
    r"|(?<=[$\w] )\ne "  # It has a space on each side: x \ne y
    r"|(?<=\$)(?:\ne|\nu)"  # It directly follows a dollar sign: $\ne, and likewise $\nu
    r"|(?:\tan|\tanh|\tau|\to|\top|\tilde|\triangle|\tfrac|\therefore)(?![a-zA-Z])"
    r"|\rho|\rangle|\rceil|\rfloor|\rm\b"
)
# A date or time cell of an xlsx file, as our reader shows it: 1776-07-04 or 01:30:45.
_DATE_CELL = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d")
# A month as spreadsheets shorten it in English, German, French, Spanish, Portuguese, Italian and
# Dutch.
_MONTH = (
    r"(?:janv?|ene|gen|feb|f[eé]vr?|mars?|mär|mrz|mrt|apr|avr|abr|ma[yig]|mei|jun|juin|giu|jul"
    r"|juil|lug|aug|août|ago|sept?|set|o[ck]t|out|ott|nov|de[cz]|déc|dic)\.?"
)
# A day or a month as a number, from 1 to 31. Their order in a date depends on the country.
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
# The separator between the parts of a date: a hyphen, a slash, or a dot with an optional space.
_DATE_SEPARATOR = r"(?:[-/]|\. ?)"
_NUMERIC_DATE = (
    rf"{_DAY}{_DATE_SEPARATOR}{_DAY}{_DATE_SEPARATOR}20\d\d"  # 1/2/2024
    rf"|20\d\d[-/.]{_DAY}[-/.]{_DAY}"  # 2024-01-02
    rf"|{_DAY}/{_DAY}/\d\d"  # 1/2/24
    r"|[0-3]\d[-.][01]\d[-.]\d\d"  # 01.02.24, but not a version number such as 1.2.10
)
_MIDNIGHT = r"[ T]0?0:00(?::00)?"  # " 0:00" or "T00:00:00"
# A spreadsheet turns an input such as 1/2, 1-2 or 1:30 into a date or a time, and saves it in one
# of these forms. It fills in the current year, so a year of four digits must start with 20 here.
# A date such as 7/4/1776 was typed on purpose.
_SAVED_DATE = re.compile(
    rf"{_DAY}{_DATE_SEPARATOR}{_MONTH}(?:[-/ ](?:20)?\d\d)?"  # 2-Jan or 02. Jan 24, but not 2 Jan
    rf"|{_MONTH}(?:[-/]\d\d?| 0\d)"  # Jan-02 or Jan 02
    rf"|(?:{_NUMERIC_DATE})(?:{_MIDNIGHT})?"  # 1/2/2024 or 1/2/2024 0:00
    rf"|{_DAY}月{_DAY}日"  # 1月2日, which is January 2 in Chinese and Japanese
    r"|\d\d:\d\d:00|\d\d?:\d\d:00 [AP]M",  # 01:30:00 or 1:30:00 AM
    re.IGNORECASE,
)
# The marks of a worked solution in GSM8K's style: "#### 42" or "<<6*7=42>>".
_WORKED_SOLUTION = re.compile(r"#### |<<.*=.*>>")
# A semicolon, or a comma that is not part of a number such as 1,000.
_LIST_SEPARATOR = re.compile(r";|,\D")
# A gold of more words than this is too long for a reply to match it. The limit is arbitrary.
_MOST_GOLD_WORDS = 30
_MOST_LINES_IN_WARNING = 10


def warn_about_rows(questions: QuestionTable, rows_with_items: list[tuple[Row, Item]]) -> None:
    """Log one warning for each kind of problem, with the lines that have it."""
    table = questions.table
    lines_by_problem: dict[str, list[int]] = {}
    for row, item in rows_with_items:
        problems = list(_saving_problems(table, row, item))
        problems += _reading_remarks(questions, row, item)
        gold_problem = _gold_problem(row, item)
        if gold_problem:
            problems.append(gold_problem)
        for problem in problems:
            lines_by_problem.setdefault(problem, []).append(row.line)

    for problem, lines in lines_by_problem.items():
        listed = ", ".join(str(line) for line in lines[:_MOST_LINES_IN_WARNING])
        if len(lines) > _MOST_LINES_IN_WARNING:
            listed += ", ..."
        logger.warning("%s, line %s (%d in all): %s.", table.path, listed, len(lines), problem)


def _reading_remarks(questions: QuestionTable, row: Row, item: Item) -> Iterator[str]:
    """Yield a message for each way in which our reading of a row may surprise the user."""
    if questions.passage_column and not row.values[questions.passage_column]:
        yield "the passage is blank, so the question is asked without one"
    # A row with no `kind` becomes "math" in only one case: its gold ends in "####" and a number.
    is_inferred_maths = item.kind == "math" and not row.values.get("kind")
    if is_inferred_maths:
        yield "the answer looks like a worked solution. Only what follows #### is graded, as maths"


def _saving_problems(table: Table, row: Row, item: Item) -> Iterator[str]:
    """Yield a message for each sign that the program which saved the file changed a value."""
    if table.file_format == "json" and _has_lost_latex(row):
        yield "LaTeX such as \\neq or \\tan reads as a line break or tab. Double each backslash"
    golds_and_options = (item.gold, *item.aliases, *item.options)
    if any(_looks_like_date(text, table.file_format) for text in golds_and_options):
        yield (
            "an answer or option is a date or time. If a spreadsheet converted it from a value "
            "such as 1/2, format the column as text and type it again"
        )
    # `BLANK_SPELLINGS` are the usual ways to write a missing value, such as NA and null. The
    # paper's rule finds an alias even within a word, so the alias NA matches the end of "Montana".
    if any(alias.lower() in BLANK_SPELLINGS for alias in item.aliases):
        yield (
            "an alias is only NA or a similar marker, so a reply that contains those letters, "
            "such as Montana, can match it. If it means a missing value, leave it blank"
        )
    # A row may leave its last option columns empty, and R or pandas may save those as NA or nan.
    # `BLANK_SPELLINGS` is too broad here, because it would also match a real option such as "None".
    if item.options and item.options[-1] in ("NA", "nan", "NaN"):
        yield "the last option is NA. If it stands for a missing value, leave it blank"


def _has_lost_latex(row: Row) -> bool:
    """Return whether a value of the row has a LaTeX command that JSON read as an escape."""
    for value in row.values.values():
        entries = value if isinstance(value, list) else [value]
        if any(_LOST_LATEX.search(str(entry)) for entry in entries):
            return True
    return False


def _looks_like_date(text: str, file_format: str) -> bool:
    """Return whether the text is an xlsx date cell, or a date that a spreadsheet saved as text."""
    if file_format == "xlsx" and _DATE_CELL.fullmatch(text):
        return True
    return bool(_SAVED_DATE.fullmatch(text))


def _gold_problem(row: Row, item: Item) -> str | None:
    """Return a message about the first problem with the row's gold, or None if it has none."""
    is_long = item.kind == "short" and len(item.gold.split()) > _MOST_GOLD_WORDS
    # A solution that ends in "#### 18" was already cut down to "18". This finds other solutions.
    if is_long or _WORKED_SOLUTION.search(item.gold):
        return (
            "the answer looks like a worked solution, which no reply will match. Replace it with "
            "its final result"
        )
    if item.kind == "math":
        # Parse the gold in a worker process, in the same way as the grading rule `careful` does.
        # `value` is None if the gold cannot be parsed.
        expression = run_in_math_worker("gold", gold=item.gold, rule="careful").value
        if expression is None:
            return "the answer cannot be read as maths, so a reply must match its text exactly"
    if item.kind != "short":
        return None

    if "|" in item.gold:
        return (
            "the answer is read as one text, although it contains |. If it lists several accepted "
            "answers, keep one and move the others to `aliases`"
        )
    # `paper_form` removes punctuation and articles, as the paper's rule does. So "The" becomes "",
    # which every reply contains.
    if not all(phrases.paper_form(gold) for gold in (item.gold, *item.aliases)):
        return (
            "an answer or alias is only punctuation or an article. The paper rule will call every "
            "reply right and the careful rule ignores it. Spell it out"
        )
    # A gold such as "12.0" gets no warning if it has aliases, since one of them may be "12".
    is_whole_number_with_decimal = re.fullmatch(r"-?\d+\.0", item.gold)
    if is_whole_number_with_decimal and not item.aliases:
        return "the paper rule will not match an answer such as 12.0 with 12. Drop the .0"
    aliases_value = row.values.get("aliases")
    if isinstance(aliases_value, str):
        # A string is split into aliases only at "|", so "Twain, Clemens" is read as a single alias.
        is_read_as_one = item.aliases == (aliases_value.strip(),)
        if is_read_as_one and _LIST_SEPARATOR.search(aliases_value):
            return "the aliases are read as one. If they are several, put | between them"
    return None
