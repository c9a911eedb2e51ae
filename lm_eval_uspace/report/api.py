"""The function `analyze` and the `Report` that it returns.

The command `uspace report` also builds a `Report`, and writes it to a folder.
"""

import html
from contextlib import AbstractContextManager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from lm_eval_uspace.analysis.export import seeds_as_numbers
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.options import ReportOptions
from lm_eval_uspace.analysis.read.inputs import as_paths
from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.content.sections import build_document
from lm_eval_uspace.report.glossary import using_titles_of
from lm_eval_uspace.report.views import Views, view_names
from lm_eval_uspace.report.write.text import terminal_report
from lm_eval_uspace.utils.console import enable_log_output
from lm_eval_uspace.utils.errors import UspaceError

# The columns that hold text. They are listed by name, because a text column that is None in every
# row would otherwise be taken for a numeric one.
_TEXT_COLUMNS = {"model", "task", "seed", "id", "score", "control", "metric", "note", "reason"}


def analyze(data: Any, **options: Any) -> "Report":
    """Measure how well each score finds wrong answers, as `uspace report` does.

    Args:
        data: A DataFrame, a path, or a list of DataFrames and paths. A DataFrame comes from
            `load_answers`, or is any table with the columns `correct` and `length`. Each further
            numeric column is a score, in which higher means more likely wrong. A path names a run
            folder, a score table or lm-eval's logged samples.
        **options: The flags of `uspace report`, with underscores for hyphens, such as
            `compare="mine:ulens"` or `resamples=2000`. A flag that can be repeated takes a list.

    Returns:
        The report, whose tables are computed when they are first used.

    Raises:
        UspaceError: If the data cannot be read, or an option is unknown or wrong.
    """
    # Lets the package's log messages reach the user, as they do on the command line.
    enable_log_output()
    entries = data if isinstance(data, list | tuple) else [data]
    if not entries:
        raise UspaceError('Pass at least one run folder or table, such as "uspace_runs".')
    inputs: list[Path | pd.DataFrame] = []
    for entry in entries:
        if isinstance(entry, pd.DataFrame):
            inputs.append(entry)
        else:
            inputs += as_paths([entry])
    return Report(inputs, ReportOptions.from_keywords(options))


class Report:
    """The results of an analysis. It shows a summary when printed or displayed in a notebook.

    Each CSV file of `uspace report` is an attribute of the same name, as a DataFrame: `metrics`,
    `averages`, `comparisons`, `best`, `items` and so on. `results` has all numbers in one table.
    """

    def __init__(self, inputs: list[Path | pd.DataFrame], options: ReportOptions) -> None:
        self._input_files = [entry for entry in inputs if isinstance(entry, Path)]
        self._analysis = Analysis(inputs, options)
        self._views = Views(self._analysis)

    def __getattr__(self, name: str) -> pd.DataFrame:
        # A *view* is one of the report's tables, such as `metrics`.
        if name not in view_names():
            raise AttributeError(
                f"A report has no {name!r}. Its tables: {', '.join(view_names())}."
            )
        frame = _with_numeric_columns(self._views[name])
        setattr(self, name, frame)  # Cache the table as an ordinary attribute.
        return frame

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *view_names()})

    @cached_property
    def results(self) -> pd.DataFrame:
        """Every result in one long table. Its column `table` names the CSV file of each row."""
        return _with_numeric_columns(self._views.long_table())

    def write(self, folder: str | PathLike[str] | None = None) -> Path:
        """Write the page, the tables, the plots and the CSV files, as `uspace report` does.

        Args:
            folder: Where to write. An earlier report there is replaced. The default is the option
                `out`, or else ./uspace_report.

        Returns:
            The path of the page, report.html.
        """
        # Imported here, since it loads Matplotlib, which nothing else of a report needs.
        from lm_eval_uspace.report.write.files import write_report

        out = self._analysis.options.out if folder is None else Path(folder).expanduser()
        check_output_folder(out, self._input_files)
        with self._using_stored_score_titles():
            # Keep the full document, so that printing the report now shows all that the command
            # `uspace report` prints.
            self._content = write_report(out, self._analysis, self._views)
        return out / "report.html"

    def __repr__(self) -> str:
        return terminal_report(self._content)

    def _repr_html_(self) -> str:
        """Return the summary for Jupyter."""
        return f"<pre>{html.escape(repr(self))}</pre>"

    @cached_property
    def _content(self) -> Document:
        """The document to print. It has only the report's summary until `write` replaces it."""
        with self._using_stored_score_titles():
            return build_document(self._analysis, with_sections=False)

    def _using_stored_score_titles(self) -> AbstractContextManager[None]:
        """Return a context in which each user-defined score gets the title stored in its run."""
        return using_titles_of(self._analysis.inputs.table)


def check_output_folder(out: Path, input_files: list[Path]) -> None:
    """Refuse a folder that a report cannot be written to, or where it would replace an input."""
    if any(folder.is_file() for folder in (out, *out.parents)):
        raise UspaceError(f"--out {out} is a file, or lies under one. Name a folder.")
    written = {(out / f"{name}.csv").resolve() for name in view_names()}
    for path in input_files:
        if path.resolve() in written:
            raise UspaceError(f"The report would overwrite its input {path}. Choose another --out.")


def _with_numeric_columns(view: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of a table in which columns of numbers are numeric, with NaN for None."""
    frame = view.copy()
    for name in frame.columns:
        values = frame[name]
        if values.dtype != object or name in _TEXT_COLUMNS:
            continue
        has_text = any(isinstance(value, str) for value in values)
        if not has_text:
            frame[name] = pd.to_numeric(values)
    if "seed" in frame:
        # "1234" becomes 1234. If any seed would change, as "007" would, all seeds stay strings.
        frame["seed"] = seeds_as_numbers(frame["seed"])
    return frame
