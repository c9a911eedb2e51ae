"""tables.tex: booktabs tables that compile alone, and also within a paper by \\input."""

import re
import unicodedata
from collections.abc import Sequence

from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.utils.formatting import printable, shortened

_START = r"""% Compile this file alone, or \input it into a document that loads booktabs.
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
_SIGNS = {
    **{sign: rf"\{sign}" for sign in "#$%&_{}"},
    # At the start of a row, these would be read as part of the line break before them.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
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
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
# LaTeX keeps only so many tables waiting for a page.
_TABLES_BETWEEN_BREAKS = 12


def latex(grids: Sequence[ReportTable]) -> str:
    blocks = [_START]
    for number, grid in enumerate(grids, 1):
        blocks.append(_table(grid))
        if number % _TABLES_BETWEEN_BREAKS == 0:
            blocks.append("\\clearpage\n")
    return "\n".join([*blocks, "\\uspaceEnd\n"])


def escaped(text: str) -> str:
    """In ASCII, so that every engine and font takes it. Other scripts become their code points."""
    return re.sub(
        "-(?=-)", "-{}", "".join(map(_sign, unicodedata.normalize("NFC", printable(text))))
    )


def _sign(char: str) -> str:
    if char in _SIGNS or char.isascii():
        return _SIGNS.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"


def _table(grid: ReportTable) -> str:
    columns = "l" * grid.text_columns + "r" * (len(grid.header) - grid.text_columns)
    lines = [
        r"\begin{table*}[htbp]",
        r"\centering\footnotesize",
        rf"\caption{{{escaped(f'{shortened(grid.title, 300)}. {grid.caption}'.strip())}}}",
        r"\smallskip",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        _row([TableEntry(heading) for heading in grid.header]),
        r"\midrule",
        *map(_row, grid.entries),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _row(entries: Sequence[TableEntry]) -> str:
    cells = (escaped(f"{shortened(entry.text)} {entry.detail}".strip()) for entry in entries)
    return " & ".join(cells) + r" \\"
