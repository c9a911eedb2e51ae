"""From paths to a report folder."""

from collections.abc import Sequence
from pathlib import Path

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import write_atomically
from lm_eval_uspace.report.content.sections import document
from lm_eval_uspace.report.content.viewer import shown_traces
from lm_eval_uspace.report.numbers.analysis import analyse
from lm_eval_uspace.report.read.inputs import read_inputs
from lm_eval_uspace.report.read.stock_results import read_stock
from lm_eval_uspace.report.write.csv_files import CSV_FILES, csv_text
from lm_eval_uspace.report.write.page import page
from lm_eval_uspace.report.write.text import markdown, terminal
from lm_eval_uspace.stats.intervals import check_resampling


def write_report(
    paths: list[Path],
    out: Path,
    *,
    grading: str | None,
    compare: Sequence[str],
    leaderboard: Sequence[Path],
    resamples: int,
) -> str:
    """Write the files, and return the text for the terminal."""
    check_resampling(resamples)
    _check_out(out, paths)
    stock = [result for path in dict.fromkeys(leaderboard) for result in read_stock(path)]
    analysis = analyse(read_inputs(paths, grading), compare, resamples)
    content = document(analysis, stock)
    texts = {name: csv_text(rows(analysis)) for name, rows in CSV_FILES.items()}
    texts["tables.md"] = markdown(content)
    texts["report.html"] = page(content, shown_traces(analysis.layout.tasks))
    for name, text in texts.items():
        write_atomically(out / name, text.encode(errors="backslashreplace"))
    return f"{terminal(content)}\n\nThe whole report is {out / 'report.html'}"


def _check_out(out: Path, paths: list[Path]) -> None:
    if any(folder.is_file() for folder in (out, *out.parents)):
        raise UspaceError(f"--out {out} is a file, or lies under one. Name a folder.")
    written = {(out / name).resolve() for name in CSV_FILES}
    for path in paths:
        if path.resolve() in written:
            raise UspaceError(f"The report would overwrite its input {path}. Choose another --out.")
