"""Make all files of a report, on several cores, and write them into its folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib import rc_context

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.report.content.answers import answer_table
from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.content.drawing import MATPLOTLIB_STYLE
from lm_eval_uspace.report.content.sections import build_document
from lm_eval_uspace.report.views import Views, view_names
from lm_eval_uspace.report.write.csv_files import report_csv_text
from lm_eval_uspace.report.write.folder import plot_folder_files, write_folder
from lm_eval_uspace.report.write.latex import latex_tables
from lm_eval_uspace.report.write.page import html_page
from lm_eval_uspace.report.write.plot_files import add_small_font, render_plot
from lm_eval_uspace.report.write.text import markdown_report
from lm_eval_uspace.utils.parallel import in_parallel


def write_report(out: Path, analysis: Analysis, views: Views) -> Document:
    """Write the HTML page, the tables, the plots and the CSV files. Return the report's content.

    `views` gives the report's tables as DataFrames, by name. Each becomes one CSV file.
    """
    # Give Matplotlib a font with fewer glyphs, which makes the plots' PDF files faster to write.
    add_small_font()
    # Build the content first, because that computes the results and caches them in `analysis`. The
    # worker processes that `in_parallel` forks then inherit the cache.
    with rc_context(MATPLOTLIB_STYLE):
        content = build_document(analysis)
    csv_jobs = {f"{name}.csv": partial(_csv_text, views, name) for name in view_names()}
    texts = in_parallel("Tables", csv_jobs)

    # The HTML page lists the individual answers. Preparing that list takes as long as several
    # plots, so it is one more job beside them. A job's key is either "answers" or a plot.
    all_scopes = analysis.layout
    jobs: dict[Any, Callable[[], Any]] = {"answers": partial(answer_table, all_scopes)}
    for _title, plot in content.titled_plots():
        jobs[plot] = partial(render_plot, plot)
    results = in_parallel("Drawing", jobs)
    answers = results.pop("answers")
    plot_files = results  # {plot: {extension: the file's bytes}}

    texts["tables.md"] = markdown_report(content)
    texts["report.html"] = html_page(content, answers, plot_files)
    texts["tables.tex"] = latex_tables(content.printable_tables)
    # A text may hold half of a UTF-16 surrogate pair, which UTF-8 cannot encode. Write a \u escape.
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    write_folder(out, files | plot_folder_files(content, plot_files))
    return content


def _csv_text(views: Views, name: str) -> str:
    return report_csv_text(f"{name}.csv", views[name])
