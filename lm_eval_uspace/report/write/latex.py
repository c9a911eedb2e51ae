"""Write tables.tex: booktabs tables that compile alone, or within another document by \\input."""

import re
import unicodedata
from collections.abc import Sequence

from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.utils.formatting import printable, truncate_text

# The \ifx tests whether tables.tex is being input into another document: LaTeX sets \@nodocument to
# \relax at \begin{document}. If no document has begun, the \else branch begins one. tables.tex ends
# with our macro \uspaceEnd, which ends the document only if the \else branch began it.
_PREAMBLE = r"""% Compile this file alone, or \input it into a document that loads booktabs.
\makeatletter
\ifx\@nodocument\relax
  \def\uspaceEnd{}
\else
  \documentclass{article}
  \usepackage{booktabs}
  \setlength{\textwidth}{7in}
  \setlength{\oddsidemargin}{-0.25in}
  \begin{document}
  \def\uspaceEnd{\end{document}}
\fi
\makeatother
"""
# The LaTeX code for characters that have a special meaning in LaTeX, or that need a command.
_REPLACEMENTS = {
    **{sign: "\\" + sign for sign in "#$%&_{}"},
    # A table row ends with \\, and LaTeX reads \\[...] and \\* as variants of that command. The
    # braces prevent this when the next row starts with a bracket or a star.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": r"\`{}",
    "±": r"$\pm$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_ACCENT_COMMANDS = {
    "\N{COMBINING GRAVE ACCENT}": r"\`",
    "\N{COMBINING ACUTE ACCENT}": r"\'",
    "\N{COMBINING CIRCUMFLEX ACCENT}": r"\^",
    "\N{COMBINING TILDE}": r"\~",
    "\N{COMBINING DIAERESIS}": r"\"",
    "\N{COMBINING RING ABOVE}": r"\r",
    "\N{COMBINING CARON}": r"\v",
    "\N{COMBINING CEDILLA}": r"\c",
}
# A hyphen before another one, as in "--grading". LaTeX would join the two into a dash.
_HYPHEN_BEFORE_HYPHEN = re.compile("-(?=-)")
# LaTeX fails with "Too many unprocessed floats" if many tables wait for a page. A \clearpage after
# this many tables forces LaTeX to place the waiting ones.
_TABLES_BETWEEN_BREAKS = 12
# A longer title is truncated in the caption. The exact limit is a choice.
_MAX_TITLE_CHARACTERS = 300


def latex_tables(tables: Sequence[ReportTable]) -> str:
    """Return the text of a LaTeX file with these tables."""
    blocks = [_PREAMBLE]
    for number, table in enumerate(tables, start=1):
        blocks.append(_table(table))
        if number % _TABLES_BETWEEN_BREAKS == 0:
            blocks.append("\\clearpage\n")
    blocks.append("\\uspaceEnd\n")
    return "\n".join(blocks)


def _escape(text: str) -> str:
    """Escape text for LaTeX. The result is ASCII, which every TeX compiler and font accepts."""
    one_line = printable(text)  # Line breaks and other unprintable characters become spaces.
    # NFC joins a letter and its accent into one character, so that the two are escaped together.
    composed = unicodedata.normalize("NFC", one_line)
    escaped = "".join(_escape_character(character) for character in composed)
    return _HYPHEN_BEFORE_HYPHEN.sub("-{}", escaped)  # "--" becomes "-{}-".


def _escape_character(character: str) -> str:
    """Return one character as LaTeX. An unsupported one is shown by its code point: [U+4E2D]."""
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if character.isascii():
        return character
    # NFD splits a character such as "é" into its letter and its accent.
    decomposed = unicodedata.normalize("NFD", character)
    letter = decomposed[0]
    accent = decomposed[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENT_COMMANDS:
        return _ACCENT_COMMANDS[accent] + "{" + letter + "}"
    code_point = f"U+{ord(character):04X}"
    return _REPLACEMENTS["["] + code_point + _REPLACEMENTS["]"]


def _table(table: ReportTable) -> str:
    """Return one table as a `table*` environment, which spans the page's full width."""
    n_text_columns = table.text_columns  # The columns of text come first, and then the numbers.
    n_number_columns = len(table.header) - n_text_columns
    alignments = "l" * n_text_columns + "r" * n_number_columns
    caption = f"{truncate_text(table.title, _MAX_TITLE_CHARACTERS)}. {table.caption}".strip()
    lines = [
        r"\begin{table*}[htbp]",
        r"\centering\footnotesize",
        r"\caption{" + _escape(caption) + "}",
        r"\smallskip",
        r"\begin{tabular}{" + alignments + "}",
        r"\toprule",
        _row([TableEntry(heading) for heading in table.header]),
        r"\midrule",
        *map(_row, table.entries),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _row(entries: Sequence[TableEntry]) -> str:
    """Return one table row. An entry's `detail` is a confidence interval or a remark, or empty."""
    # `truncate_text` shortens a very long text, such as a model's name, to its default limit.
    texts = [f"{truncate_text(entry.text)} {entry.detail}".strip() for entry in entries]
    return " & ".join(map(_escape, texts)) + r" \\"
