"""Render a report's `Document` as text: the full report in Markdown, or a summary for the terminal.

A `Headline` answers the report's main question for one scope, which is usually one model. It has a
verdict, such as "Yes for U-Lens", and the `gap` between the two scores that it compares. The
document's `how_to_read` text explains that gap. A headline's `key_questions` are further questions,
such as which score is best, each with a short answer and an explanation.

Other commands use `terminal_table` and `wrap_for_terminal` for their own output. All text goes
through `printable`, since names and answers can hold control characters.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence

from lm_eval_uspace.report.content.document import (
    Document,
    Headline,
    KeyQuestion,
    ReportTable,
    Section,
)
from lm_eval_uspace.report.content.leads import NO_WARNING
from lm_eval_uspace.utils.formatting import printable

# The report's web page uses these three headings too.
NOTES_TITLE = "Before you quote a number"
SOURCES_TITLE = "Where the numbers came from"
TERMS_TITLE = "What the names mean"
# Limits that keep the terminal's report to about one screen.
_MOST_WARNINGS = 3
_MOST_NOTE_LINES = 9
# Widths in the terminal, in characters.
_WRAP_WIDTH = 100
_WIDEST_TABLE = 120  # A wider table may be printed with less detail. See `terminal_table`.
# A character that Markdown could read as markup. An underscore inside a word, as in `mean_nll`, is
# not markup, and is left unescaped to keep such names readable. [^\W_] is a letter or a digit.
_MARKUP = re.compile(
    r"""
    [\\`*\[\]<>|&#~$@]  # Always special.
    | (?<![^\W_])_      # An underscore at the start of a word.
    | _(?![^\W_])       # An underscore at the end of a word.
    | :(?=//)           # The colon of "https://", which would make a link.
    | (?<=www)\.        # The dot of "www.", which would too.
    """,
    re.VERBOSE,
)
# A start of a line that could open a list, such as "-", "+", "1." or "12)".
_LIST_START = re.compile(r"^(\d*)([-+.)])")


def markdown_report(document: Document) -> str:
    """Return the report as Markdown, with all its text and tables but without plots."""
    headlines = document.headlines
    blocks = [
        "# Uncertainty report",
        f"## {_escape(document.question)}",
    ]
    if document.across_models:  # Only a report on many models has this summary section.
        blocks += _markdown_section(document.across_models, level=3)
        blocks.append("### Each model")
    blocks.append(_bullets([_verdict_line(headline) for headline in headlines]))
    blocks += [_paragraph(document.how_to_read), "## In short"]
    for headline in headlines:
        blocks.append(f"### {_escape(headline.scope_name)}")
        blocks.append(_bullets([_question_line(question) for question in headline.key_questions]))
    blocks += [f"### {SOURCES_TITLE}", _bullets(document.sources), "## Findings"]
    for headline in headlines:
        blocks += [f"### {_escape(headline.scope_name)}", _bullets(headline.findings)]
        blocks += [_code_block(command) for command in headline.commands]
    # `notes` are warnings. Each of `similar_notes` repeats one of them for another model.
    if document.notes:
        blocks += [f"## {NOTES_TITLE}", _bullets([*document.notes, *document.similar_notes])]
    for section in document.sections:
        blocks += _markdown_section(section, level=2)
    # A term is a score or a metric. Its `direction` is a sentence such as "Higher is better."
    definitions = [
        f"{term.title} ({name}): {term.meaning} {term.direction} {term.source}."
        for name, term in document.terms.items()
    ]
    blocks += [f"## {TERMS_TITLE}", _bullets(definitions)]
    return "\n\n".join(blocks) + "\n"


def _verdict_line(headline: Headline) -> str:
    """Answer the report's main question for one scope."""
    return f"{headline.scope_name}: {headline.verdict}: {headline.gap}."


def _question_line(question: KeyQuestion, most_sentences: int | None = None) -> str:
    """Join a question, its short answer, and up to `most_sentences` sentences of explanation.

    By default, the whole explanation is included.
    """
    sentences = question.sentences[:most_sentences]
    return " ".join([question.question, f"{question.short_answer}.", *sentences])


def _escape(text: str) -> str:
    """Put a backslash before all markup, for a table cell, a heading or the inside of a line."""
    return _MARKUP.sub(lambda match: "\\" + match.group(), printable(text).strip())


def _paragraph(text: str) -> str:
    """Escape text for the start of a line, where a leading "-" or "1." would also open a list."""
    # "1. a" becomes "1\. a", and "- a" becomes "\- a".
    return _LIST_START.sub(r"\1\\\2", _escape(text))


def _code_block(command: str) -> str:
    """Put a shell command in a Markdown code block.

    The command needs no escaping. Only a line that starts with backticks could close the block
    early, and a command is a single line that starts with a program's name.
    """
    return f"```sh\n{printable(command)}\n```"


def _bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {_paragraph(sentence)}" for sentence in sentences)


def _markdown_section(section: Section, level: int) -> Iterator[str]:
    """Yield the Markdown blocks of a section and its subsections. `level` is the heading level."""
    yield f"{'#' * level} {_escape(section.title)}"
    # The title is usually a question. `answer` answers it, and `text` introduces the tables.
    for paragraph in (*section.answer, *section.text):
        yield _paragraph(paragraph)
    for table in section.tables:
        if table.title and table.title != section.title:
            yield f"{'#' * (level + 1)} {_escape(table.title)}"
        yield _markdown_table(table)
        if table.caption:
            yield _paragraph(table.caption)
    for subsection in section.shown_parts:  # The subsections that have a table or an answer.
        yield from _markdown_section(subsection, level + 1)


def _markdown_table(table: ReportTable) -> str:
    rows = [
        [_escape(heading) for heading in table.header],
        # In Markdown, "--:" aligns a column to the right.
        ["---" if index < table.text_columns else "--:" for index in range(len(table.header))],
    ]
    for row in table.rows:
        rows.append([_escape(str(entry)) for entry in row])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def terminal_report(document: Document) -> str:
    """Return a summary of about one screen, which starts with the main question and its answer."""
    paragraphs = [*_main_answer(document), document.how_to_read]
    lines = [printable(document.question)] + [wrap_for_terminal(text, "  ") for text in paragraphs]
    blocks = ["\n".join(lines)]
    if document.across_models:  # Only a report on many models has this summary section.
        blocks += [terminal_table(table) for table in document.across_models.tables]
    if document.overview:  # A table of each model's best scores. None with too many models.
        blocks.append(terminal_table(document.overview))
    blocks += [_terminal_section(section) for section in document.sections if section.in_terminal]
    closing_lines = [
        *_trust_lines(document.headlines),
        *_command_lines(document.headlines),
        *_note_lines(document),
    ]
    blocks.append("\n".join(closing_lines))
    return "\n\n".join(blocks).rstrip()


def _main_answer(document: Document) -> list[str]:
    """Return the paragraphs that answer the report's main question in the terminal."""
    # Each model's verdict is listed, unless there are too many models. A summary then stands in for
    # them. The mean of the models has a headline too, which can be listed in either case.
    listed = [headline for headline in document.headlines if headline.is_listed]
    listed_models = [headline for headline in listed if not headline.is_mean_of_models]
    verdicts = [_verdict_line(headline) for headline in listed]
    if document.across_models and not listed_models:
        return [*document.across_models.answer, *verdicts]
    return verdicts


def _terminal_section(section: Section) -> str:
    """Return a section's title, opening paragraphs and tables as text for the terminal."""
    paragraphs = section.answer or section.text  # To save room, only one of them is printed.
    lines = [printable(section.title)]
    lines += [wrap_for_terminal(paragraph, "  ") for paragraph in paragraphs]
    lines += [terminal_table(table) for table in section.tables if table.in_terminal]
    return "\n".join(lines)


def _trust_lines(headlines: Sequence[Headline]) -> Iterator[str]:
    """Say whether the runs can be trusted. With only one headline, also say which score is best.

    A headline's first key question asks which score is best. Its last key question asks whether the
    run can be trusted.
    """
    if len(headlines) == 1:
        questions = headlines[0].key_questions
        yield wrap_for_terminal(_question_line(questions[0], most_sentences=1))
        yield wrap_for_terminal(_question_line(questions[-1]))
        return
    # Scopes with the same first warning share a line.
    names_by_warning: dict[str, list[str]] = {}
    for headline in headlines:
        trust = headline.key_questions[-1]
        if trust.short_answer != NO_WARNING:
            # There is at least one sentence, and the first names the most serious problem.
            warning = f"{trust.short_answer}. {trust.sentences[0]}"
            names_by_warning.setdefault(warning, []).append(headline.scope_name)
    warnings = list(names_by_warning.items())
    shown, hidden = warnings[:_MOST_WARNINGS], warnings[_MOST_WARNINGS:]
    for warning, names in shown:
        subject = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        yield wrap_for_terminal(f"Trust {subject}? {warning}")
    n_hidden = sum(len(names) for _warning, names in hidden)
    if n_hidden:
        yield f"Warnings not shown here: {n_hidden:,}. See the full report."


def _command_lines(headlines: Sequence[Headline]) -> list[str]:
    """Show the first shell command, if any, that resumes the generation of truncated answers."""
    for headline in headlines:
        if headline.commands:
            return ["To continue the truncated answers:", f"    {printable(headline.commands[0])}"]
    return []


def _note_lines(document: Document) -> list[str]:
    """Show as many of the first notes as fit in `_MOST_NOTE_LINES` lines, and at least one."""
    notes = [*document.notes, *document.similar_notes]
    if not notes:
        return []
    shown: list[str] = []
    n_lines = 0
    for note in notes:
        bullet = wrap_for_terminal(note, "- ")
        n_lines += bullet.count("\n") + 1
        if shown and n_lines > _MOST_NOTE_LINES:
            break
        shown.append(bullet)
    count = f" ({len(shown)} of {len(notes)})" if len(shown) < len(notes) else ""
    return [f"{NOTES_TITLE}{count}:", *shown]


def terminal_table(table: ReportTable) -> str:
    """Return a table in aligned columns, with its title and caption.

    An entry's *detail* is the confidence interval or remark that follows its value. If the table is
    too wide, and only its first column holds words, the details are left out. A table with more
    columns of words (`text_columns`) keeps them, since leaving them out would save little width.
    """
    lines = _aligned_lines(table, with_details=True)
    if max(map(len, lines)) > _WIDEST_TABLE and table.text_columns == 1:
        lines = _aligned_lines(table, with_details=False)
    return "\n".join([printable(table.title), *lines, wrap_for_terminal(table.caption)]).strip("\n")


def _aligned_lines(table: ReportTable, *, with_details: bool) -> list[str]:
    """Lay out a table's header and rows, with words left-aligned and numbers right-aligned."""
    rows = table.entries  # Each row is a list of `TableEntry` objects.
    columns = []  # The lines of each column, all of that column's width.
    for index, heading in enumerate(table.header):
        entries = [row[index] for row in rows]
        # `entry.text` is only the value, and `str(entry)` adds the detail.
        texts = [printable(str(entry) if with_details else entry.text) for entry in entries]
        # The heading is wrapped, so only its longest word has to fit.
        width = max(map(len, texts + heading.split()), default=0)
        lines = [*textwrap.wrap(heading, max(width, 1)), "-" * width, *texts]
        align = str.ljust if index < table.text_columns else str.rjust
        columns.append([align(line, width) for line in lines])
    # A column with a shorter heading gets blank lines on top.
    height = max(map(len, columns))
    for column in columns:
        blank = " " * len(column[0])
        while len(column) < height:
            column.insert(0, blank)
    return ["  ".join(pieces).rstrip() for pieces in zip(*columns, strict=True)]


def wrap_for_terminal(text: str, bullet: str = "") -> str:
    """Wrap text for the terminal.

    `bullet` starts the first line, and the other lines are indented by its width. Pass "- " for a
    list item, or spaces to indent the whole paragraph.
    """
    return textwrap.fill(
        printable(text),
        _WRAP_WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
