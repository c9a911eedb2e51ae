"""A user's own questions, from a table with the columns `question` and `answer`."""

import logging
import re
from pathlib import Path

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading import phrases
from lm_eval_uspace.grading.letters import LETTERS
from lm_eval_uspace.grading.math_process import in_worker
from lm_eval_uspace.grading.rules import Kind
from lm_eval_uspace.questions import values
from lm_eval_uspace.questions.benchmarks import Candidate
from lm_eval_uspace.questions.item import Item
from lm_eval_uspace.questions.prompts import choice_item, math_item, short_item
from lm_eval_uspace.tables import Row, Table, read_table

logger = logging.getLogger(__name__)

_KIND_NAMES: dict[Kind, tuple[str, ...]] = {
    "short": ("short", "shortanswer"),
    "choice": ("choice", "multiplechoice", "mc", "mcq"),
    "math": ("math", "maths", "mathematics"),
}
_COLUMNS = ("id", "question", "answer", "aliases", "options", "choices", "kind", "subject")
_OPTION_COLUMN = re.compile(r"(?:(?:option|choice)[ _-]?)?([a-z])")


def read_questions(path: Path) -> list[Candidate]:
    """Every row, in file order. Without an `id` column the rows are numbered from 1."""
    table = read_table(path, required=[("question",), ("answer",)])
    option_columns = _option_columns(table)
    line_of: dict[str, int] = {}
    pool = []
    for number, row in enumerate(table.rows, 1):
        try:
            id_ = values.text(row.values.get("id", str(number)))
            if not id_:
                raise ValueError("the id is blank. Give every row one, or remove the column")
            if id_ in line_of:
                raise ValueError(f"the id {id_!r} is also on line {line_of[id_]}. Change one")
            line_of[id_] = row.line
            pool.append(Candidate(id_, "", _item(id_, row, option_columns)))
        except ValueError as error:
            raise UspaceError(f"{path}, line {row.line}: {error}.") from error
    items = [candidate.item for candidate in pool if candidate.item]
    _refuse_letters_without_options(table, items)
    _warn_of_doubts(table, pool)
    if unused := [name for name in table.columns if name not in (*_COLUMNS, *option_columns)]:
        logger.warning("%s: the columns %s are not used. Known: %s.", path, unused, list(_COLUMNS))
    return pool


def _option_columns(table: Table) -> list[str]:
    """The columns A, B, ... or option_a, option_b, ..., for as long as the letters run on."""
    named = {found[1]: name for name in table.columns if (found := _OPTION_COLUMN.fullmatch(name))}
    run = next((n for n, letter in enumerate(LETTERS.lower()) if letter not in named), len(LETTERS))
    return [named[letter] for letter in LETTERS.lower()[:run]] if run > 1 else []


def _item(id_: str, row: Row, option_columns: list[str]) -> Item | None:
    question, answers = values.text(row.values["question"]), _answers(row)
    if not question or not answers:
        return None
    options = _options(row, option_columns)
    kind = _kind(values.text(row.values.get("kind", "")), has_options=bool(options))
    if kind != "short" and len(answers) > 1:
        raise ValueError(f"the answer {answers} is a list. Write the one right answer as text")
    if kind == "choice":
        subject = values.text(row.values.get("subject", ""))
        return choice_item(id_, question, _gold_letter(answers[0], options), options, subject)
    aliases = answers[1:] + values.entries(row.values.get("aliases", ""), maths=kind == "math")
    make = math_item if kind == "math" else short_item
    return make(id_, question, answers[0], [alias for alias in aliases if alias])


def _answers(row: Row) -> list[str]:
    answers = values.quoted_list(row.values["answer"]) or [values.text(row.values["answer"] or "")]
    if answers[0].startswith('{"'):
        raise ValueError("the answer is an object. Write it as text, and other forms in aliases")
    return [answer for answer in answers if answer]


def _kind(name: str, *, has_options: bool) -> Kind:
    if not name:
        return "choice" if has_options else "short"
    for kind, names in _KIND_NAMES.items():
        if re.sub(r"[\s_-]", "", name.lower()) in names:
            if has_options != (kind == "choice"):
                having = "has" if has_options else "has no"
                raise ValueError(f"the kind is {name!r}, but the row {having} options. Mend one")
            return kind
    raise ValueError(f"there is no kind {name!r}. Write short, choice or math")


def _options(row: Row, option_columns: list[str]) -> list[str]:
    options = values.entries(row.values.get("options") or row.values.get("choices", ""))
    options = options or [values.text(row.values[name]) for name in option_columns]
    while options and not options[-1]:
        options.pop()
    if options and (not 2 <= len(options) <= len(LETTERS) or not all(options)):
        raise ValueError(
            f"the options read as {str(options)[:200]}, but there must be 2 to {len(LETTERS)} and "
            'none blank. Write them as first | second, or as ["first", "second"]'
        )
    # The prompt adds the letters, so ones that are already there would be doubled.
    labels = [re.match(rf"\(?{LETTERS[n]}[.):]\s+", text, re.I) for n, text in enumerate(options)]
    bare = [label.string[label.end() :] for label in labels if label]
    return bare if len(bare) == len(options) else options


def _gold_letter(answer: str, options: list[str]) -> str:
    """The answer may be an option's letter, its text, or both, as in "B. Paris"."""
    text_of = dict(zip(LETTERS, options, strict=False))
    meant = {letter for letter, option in text_of.items() if option == answer}
    meant = meant or {letter for letter, text in text_of.items() if text.lower() == answer.lower()}
    if found := re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", answer, re.DOTALL):
        letter = found[1].upper()
        if letter in text_of and found[2] in (None, "", text_of[letter]):
            meant.add(letter)
    if len(meant) > 1:
        raise ValueError(
            f"the answer {answer!r} could mean option {' or '.join(sorted(meant))}. Write the "
            f"letter in brackets, as in ({min(meant)})"
        )
    if not meant:
        raise ValueError(
            f"the answer {answer!r} is not among the {len(options)} options. Write a letter from "
            f"A to {max(text_of)}, or an option's text"
        )
    return meant.pop()


def _refuse_letters_without_options(table: Table, items: list[Item]) -> None:
    """Graded as a short answer, the gold B would match any text with a b in it."""
    if "kind" in table.columns or not items:
        return
    if all(item.kind == "short" and re.fullmatch(r"\(?[A-Ja-j]\)?", item.gold) for item in items):
        raise UspaceError(
            f"{table.path}: every answer is a letter, but there are no options. Add a column "
            "`options`, or a column `kind` that says short."
        )


def _warn_of_doubts(table: Table, pool: list[Candidate]) -> None:
    """Name, before anything is generated, the rows that would not be graded as meant."""
    doubts: dict[str, list[int]] = {}
    for row, candidate in zip(table.rows, pool, strict=True):
        if candidate.item and (doubt := _doubt(row, candidate.item)):
            doubts.setdefault(doubt, []).append(row.line)
    for doubt, lines in doubts.items():
        listed = ", ".join(map(str, lines[:10])) + (", ..." if lines[10:] else "")
        logger.warning("%s, line %s (%d in all): %s.", table.path, listed, len(lines), doubt)


def _doubt(row: Row, item: Item) -> str | None:
    if item.kind == "math" and in_worker("gold", gold=item.gold, rule="careful").value is None:
        return "the answer cannot be read as maths, so only its very text will count as right"
    if item.kind != "short":
        return None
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
