"""The short tables that the `lm_eval` command prints when it ends.

They have to be quick to compute, so the metrics have no intervals. The only bootstrap is that of
the comparison between U-Lens and length.
"""

import numpy as np

from lm_eval_uspace.analysis.cell import describe_lacking_answers
from lm_eval_uspace.analysis.numbers.comparisons import compare_ulens_with_length
from lm_eval_uspace.analysis.numbers.estimates import average
from lm_eval_uspace.analysis.numbers.layout import make_layout
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import RESAMPLES
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.report.content.document import ReportTable
from lm_eval_uspace.report.content.findings import undecided_sentences
from lm_eval_uspace.report.content.leads import gap_text, short_verdict
from lm_eval_uspace.report.glossary import score_title, using_titles_of
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.utils.formatting import percent

# More tables would push lm-eval's results table off the screen. `uspace report` shows every scope.
_MOST_TABLES = 2


def summary_tables(table: AnswerTable) -> list[ReportTable]:
    """Return a table of raw and length-controlled AUROC for each of the first few scopes.

    A table's caption says whether U-Lens beats length, unless the scope has no U-Lens score or many
    of its answers are lacking. If some answers are undecided, the caption also gives two
    accuracies: one that counts these answers as wrong, and one that counts them as right.
    """
    scopes = []
    # The layout lists the report's scopes. Its `main` scopes are each model's mean over tasks, any
    # task that is not part of such a mean, and the mean across models.
    for scope in make_layout(table, RESAMPLES).main:
        if all(cell.n_scored > 0 for cell in scope.cells):  # Otherwise a cell has no metrics.
            scopes.append(scope)
    scopes = scopes[:_MOST_TABLES]
    comparisons = compare_ulens_with_length(scopes)
    header = ["Score", "AUROC", "Controlled"]
    tables = []
    for scope in scopes:
        comparison = comparisons.get(scope)  # None if the scope has no U-Lens score.
        finding = ""
        if scope.lacks_many_answers:
            finding = f"No finding can be stated, since {describe_lacking_answers(scope.cells)}."
        elif comparison:
            verdict = short_verdict(comparison)
            finding = f"Does U-Lens beat length? {verdict}: {gap_text(comparison)}."
        caption = " ".join([finding, *undecided_sentences(scope)]).strip()
        with using_titles_of(table):  # Lets `score_title` find the titles of the user's scores.
            rows = _rows(scope)
        tables.append(ReportTable(_title(scope), header, rows, caption=caption))
    return tables


def _rows(scope: Scope) -> list[list[str]]:
    """Return [title, AUROC, length-controlled AUROC] for each score to show.

    The scores shown are those in lm-eval's results table (`in_table`), and the user's formulas.
    """
    # If only a biased sample of the answers is labelled, an AUROC would mislead.
    if scope.has_severe_label_bias:
        return []
    shown = {name for name, score in SCORES.items() if score.in_table}
    for cell in scope.cells:
        shown.update(cell.info.formulas.keys())
    names = [name for name in scope.scores if name in shown]
    metrics = ["auroc", "auroc_lc"]  # "lc" means length-controlled.
    by_cell = {cell: cell.measure(names, metrics, rows=cell.scored) for cell in scope.cells}
    mean_aurocs = average(by_cell)  # The shape is [scores, metrics].
    rows = []
    for name, (raw, controlled) in zip(names, mean_aurocs, strict=True):
        rows.append([score_title(name), percent(raw), percent(controlled)])
    return rows


def _title(scope: Scope) -> str:
    """Name the task, and say how many answers were scored and how many of those are right."""
    task = scope.task
    is_sharded = any(cell.info.n_in_other_shards for cell in scope.cells)
    if is_sharded:  # This process has answered only its own share of the items.
        task += ", one shard"
    n_asked = sum(cell.n_asked for cell in scope.cells)
    title = f"{task}: {scope.n_scored:,} of {n_asked:,} answers scored"
    if scope.lacks_many_answers:  # An accuracy on the scored answers alone would mislead.
        return title
    accuracy_by_cell = {}
    for cell in scope.cells:
        error_rate = cell.wrong[cell.scored].mean()
        accuracy_by_cell[cell] = np.array([1 - error_rate])  # `average` takes and returns arrays.
    accuracy = percent(average(accuracy_by_cell)[0])
    if len(scope.cells) > 1:
        return f"{title}, {accuracy}% right on average over tasks and seeds"
    return f"{title}, {accuracy}% of those right"
