"""The report as Markdown, and its main tables for the terminal."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import accumulate

from lm_eval_uspace.report.content.document import Document, Headline, ReportTable, Section
from lm_eval_uspace.report.content.leads import HOW_TO_READ, NO_WARNING
from lm_eval_uspace.utils.formatting import printable
from lm_eval_uspace.utils.grouping import group_by

NOTES_TITLE = "Before you quote a number"
SOURCES_TITLE = "Where the numbers came from"
TERMS_TITLE = "What the names mean"
_GAP = "Each is the gap in AUROC, with the interval to quote. If that includes 0, it may be chance."
_MOST_LEADS, _MOST_WARNINGS, _NOTE_LINES = 12, 3, 9
_WIDTH = 100
_WIDEST_TABLE = 120
# An underscore within a word is no markup, and escaping it would spoil every score's name.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def markdown(document: Document) -> str:
    blocks = ["# Uncertainty report", f"## {document.question}"]
    blocks += [_bullets([_lead(lead, document) for lead in document.headlines]), HOW_TO_READ]
    blocks.append("## In short")
    for headline in document.headlines:
        blocks += [f"### {_escaped(headline.about)}", _bullets(_replies(headline))]
    blocks += [f"### {SOURCES_TITLE}", _bullets(document.sources), "## Findings"]
    for finding in document.headlines:
        blocks += [f"### {_escaped(finding.about)}", _bullets(finding.findings)]
        blocks += map(_code_block, finding.commands)
    if document.notes:
        blocks += [f"## {NOTES_TITLE}", _bullets(document.notes)]
    for section in document.sections:
        blocks += _markdown_section(section, 2)
    meanings = [
        f"{term.title} ({key}): {term.meaning} {term.direction} {term.source}."
        for key, term in document.terms.items()
    ]
    return "\n\n".join([*blocks, f"## {TERMS_TITLE}", _bullets(meanings)]) + "\n"


def _lead(lead: Headline, document: Document) -> str:
    whose = f" for {lead.score}" if lead.score and lead.score not in document.question else ""
    return f"{lead.about}: {lead.verdict}{whose}, {lead.gap}."


def _replies(headline: Headline) -> list[str]:
    return [" ".join([one.question, f"{one.short}.", *one.sentences]) for one in headline.replies]


def _escaped(text: str) -> str:
    """For a cell, a heading or the inside of a line."""
    return _MARKUP.sub(r"\\\g<0>", printable(text).strip())


def _paragraph(text: str) -> str:
    """The start of a line could also open a list."""
    return re.sub(r"^(\d*)([-+.)])", r"\1\\\2", _escaped(text))


def _code_block(command: str) -> str:
    """One line that begins with a word cannot end the fence."""
    return f"```sh\n{printable(command)}\n```"


def _bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {_paragraph(sentence)}" for sentence in sentences)


def _markdown_section(section: Section, depth: int) -> Iterator[str]:
    yield f"{'#' * depth} {_escaped(section.title)}"
    yield from map(_paragraph, (*section.answer, *section.text))
    for grid in section.grids:
        if grid.title != section.title:
            yield f"{'#' * (depth + 1)} {_escaped(grid.title)}"
        rule = ["---" if i < grid.text_columns else "--:" for i in range(len(grid.header))]
        rows = [[_escaped(str(entry)) for entry in row] for row in grid.rows]
        lines = [[_escaped(title) for title in grid.header], rule, *rows]
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
        if grid.caption:
            yield _paragraph(grid.caption)
    for part in [part for part in section.parts if part.grids]:
        yield from _markdown_section(part, depth + 1)


def terminal(document: Document) -> str:
    """About one screen, with the answer first. The files have the rest."""
    shown = document.headlines[:_MOST_LEADS]
    lines = [document.question, *(wrapped(_lead(lead, document), "  ") for lead in shown)]
    if more := len(document.headlines) - len(shown):
        lines.append(f"  The report has {more:,} more.")
    blocks = ["\n".join([*lines, wrapped(_GAP, "  ")])]
    if document.overview:
        blocks.append(terminal_grid(document.overview))
    for section in [section for section in document.sections if section.in_terminal]:
        lines = [wrapped(text, "  ") for text in section.answer or section.text]
        tables = [terminal_grid(grid) for grid in section.grids if grid.in_terminal]
        blocks.append("\n".join([printable(section.title), *lines, *tables]))
    return "\n\n".join([*blocks, "\n".join(_cautions(document))]).rstrip()


def _cautions(document: Document) -> Iterator[str]:
    first, *others = document.headlines
    if not others:
        best = first.replies[0]
        yield wrapped(" ".join([best.question, f"{best.short}.", *best.sentences[:1]]))
        yield wrapped(_replies(first)[-1])
    doubted = [one for one in document.headlines if others and one.replies[-1].short != NO_WARNING]
    alike = group_by(doubted, lambda one: (one.replies[-1].short, one.replies[-1].sentences[0]))
    for (short, why), own in list(alike.items())[:_MOST_WARNINGS]:
        whose = own[0].about + f" and {len(own) - 1} more" * bool(own[1:])
        yield wrapped(f"Trust {whose}? {short}. {why}")
    if commands := [command for one in document.headlines for command in one.commands]:
        yield f"To continue the truncated answers:\n    {printable(commands[0])}"
    notes = [wrapped(note, "- ") for note in document.notes]
    ends = accumulate(note.count("\n") + 1 for note in notes)
    fitting = max(1, sum(end <= _NOTE_LINES for end in ends))
    if notes:
        part = f" ({fitting} of {len(notes)})" if fitting < len(notes) else ""
        yield "\n".join([f"{NOTES_TITLE}{part}:", *notes[:fitting]])


def terminal_grid(grid: ReportTable) -> str:
    lines = _aligned(grid, [[str(entry) for entry in row] for row in grid.rows])
    # Where words make the table wide, dropping the intervals would gain little.
    if max(map(len, lines)) > _WIDEST_TABLE and grid.text_columns == 1:
        lines = _aligned(grid, [[entry.text for entry in row] for row in grid.entries])
    return "\n".join([printable(grid.title), *lines, wrapped(grid.caption)]).strip("\n")


def _aligned(grid: ReportTable, rows: list[list[str]]) -> list[str]:
    columns = []
    for i, (title, *texts) in enumerate(zip(grid.header, *rows, strict=True)):
        texts = [printable(text) for text in texts]
        width = max(map(len, [*texts, *title.split(), ""]))
        lines = [*textwrap.wrap(title, width or 1), "-" * width, *texts]
        columns.append([t.ljust(width) if i < grid.text_columns else t.rjust(width) for t in lines])
    height = max(map(len, columns))
    padded = [[" " * len(lines[0])] * (height - len(lines)) + lines for lines in columns]
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]


def wrapped(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
