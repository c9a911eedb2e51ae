"""The report's two sections on several models.

The *side-by-side* section shows all models, each measured on its own answers. The *paired* section
is for `--compare-models A:B`, and compares two models on the items that they share.

A *gap* is A's value minus B's, with a confidence interval. Gaps are keyed by a score and a metric,
as in `("ulens", "auroc")`. A quantity that involves no score, such as the accuracy, has the
constant `ANSWERS` in the score's place.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis.counting import UNDECIDED_ADVICE
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS
from lm_eval_uspace.analysis.numbers.paired import (
    ANCHOR_RATE,
    MEAN_LENGTH,
    UNDECIDED_RIGHT,
    UNDECIDED_WRONG,
    ModelComparison,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import (
    ReportTable,
    Section,
    TableEntry,
    interval_entry,
    paragraphs_by_scope,
)
from lm_eval_uspace.report.content.leads import MOST_SIDE_BY_SIDE, side_by_side_table
from lm_eval_uspace.report.content.score_tables import all_answers_title
from lm_eval_uspace.report.content.shown import filter_by_show, side_by_side_rows
from lm_eval_uspace.report.content.topic import Rows, Topic, value_and_bounds
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import counted, metric_title, percent
from lm_eval_uspace.utils.grouping import group_by

_SIDE_BY_SIDE_CAPTION = (
    "Accuracy, and each score's {metric}, in percent with 95% intervals. Each model is measured "
    "on its own answers. --compare-models A:B tests the differences between two models."
)
_PAIRED_INTRODUCTION = (
    "A and B are measured on the items that they share, and resampled together. Accuracy and the "
    "scores use only the items whose answers are scored in both. Each interval is at 95%, so if "
    "there are many, a few will exclude 0 by chance. A difference in accuracy must also pass an "
    "exact sign test, or its interval is extended to include 0. This analysis is not in the "
    "U-Space paper."
)
_PERCENT = 100
_PER_THOUSAND = 1000

_SCORED_ACCURACY = "acc"
"""The accuracy on the items where the answers of both models are scored."""
_ACCURACY_WITH_FAILED = "acc_all"
"""The accuracy if failed answers, such as truncated ones, are included too."""
_PLAIN_AUROC = "auroc"
_LENGTH_CONTROLLED_AUROC = "auroc_lc"

_MIN_ITEMS_TO_COMPARE = 10
"""The fewest items that we compare. With fewer, a bootstrap interval is far too narrow."""
_UNKNOWN_UNIT = ""
"""The unit of length if a user's score table does not say what its lengths count."""


def _side_by_side_section(analysis: Analysis) -> Section:
    """Build two tables, without and with length control, for each task that has several models."""
    scopes = analysis.layout.tasks  # One scope for each model on each task.
    tables = []
    for task, model_scopes in group_by(scopes, lambda scope: scope.task).items():
        if len(model_scopes) > 1:
            tables += _side_by_side_tables(task, model_scopes)
    return Section("The models side by side", tables=tables, tex_tables=tables)


def _side_by_side_tables(task: str, model_scopes: list[Scope]) -> list[ReportTable]:
    """Build the two tables of one task. `model_scopes` has a scope for each model."""
    score_names, notes_on_omitted_scores = side_by_side_rows(model_scopes)
    n_models = len(model_scopes)
    # Each model normally has a column, but too many columns make a table too wide.
    is_better_transposed = n_models > MOST_SIDE_BY_SIDE and len(score_names) < n_models
    tables = []
    for metric in (_PLAIN_AUROC, _LENGTH_CONTROLLED_AUROC):
        table = side_by_side_table(model_scopes, score_names, [metric])
        if is_better_transposed:
            table = _with_models_as_rows(table)
        title = f"Models side by side: {task}, {metric_title(metric)}"
        description = _SIDE_BY_SIDE_CAPTION.format(metric=metric_title(metric))
        caption = " ".join([description, *notes_on_omitted_scores])
        tables.append(replace(table, title=title, caption=caption))
    return tables


def _with_models_as_rows(table: ReportTable) -> ReportTable:
    """Transpose a table that has a column for each model. The result has no title or caption."""
    old_row_headings = [str(row[0]) for row in table.rows]
    old_columns = list(zip(table.header, *table.rows, strict=True))
    return ReportTable(title="", header=["Model", *old_row_headings], rows=old_columns[1:])


def _paired_section(analysis: Analysis) -> Section:
    """Build the paired section. Without `--compare-models`, it is empty and is not shown."""
    comparison = analysis.paired
    if comparison is None:
        return Section(title="")
    model_a, model_b = comparison.first, comparison.second
    compared_cells = [cell for cell in analysis.cells if cell.model in (model_a, model_b)]
    with_failed_title = all_answers_title(compared_cells)

    # If there are several tasks, their mean is listed as one more task, at the end.
    tasks = list(comparison.gaps)
    tables = []
    for task in tasks:
        tables.append(_accuracy_and_length_table(comparison, task, with_failed_title))
        tables.append(_auroc_gap_table(comparison, task, analysis.show))
    tasks_mean_first = reversed(tasks)
    sentences_by_task = {task: list(_describe_gaps(comparison, task)) for task in tasks_mean_first}
    task_paragraphs = paragraphs_by_scope(sentences_by_task, named=True)
    return Section(
        "How do the two runs differ?",
        answer=[_which_is_a_and_b(comparison), *task_paragraphs],  # This opens the section.
        text=[_PAIRED_INTRODUCTION],
        tables=tables,
        tex_tables=tables,
        in_terminal=True,
    )


def _which_is_a_and_b(comparison: ModelComparison) -> str:
    return f"A is {comparison.first}, and B is {comparison.second}."


def _describe_gaps(comparison: ModelComparison, task: str) -> Iterator[str]:
    """Yield the sentences on how A and B differ on one task."""
    gaps = comparison.gaps[task]
    n_shared_items = gaps[ANSWERS, _ACCURACY_WITH_FAILED].n
    if n_shared_items < _MIN_ITEMS_TO_COMPARE:
        yield f"They share only {counted(n_shared_items, 'item')}, which is too few to compare."
        return
    yield _accuracy_sentence(comparison, task)
    yield _length_sentence(comparison, task)
    doubt_word_gap = gaps.get((ANSWERS, ANCHOR_RATE))  # Anchors are words that express doubt.
    if doubt_word_gap is not None and not math.isnan(doubt_word_gap.value):
        yield (
            "A minus B in words that express doubt is "
            f"{_gap_text(doubt_word_gap, _PER_THOUSAND)} per 1,000 words."
        )
    ulens_gap = gaps.get(("ulens", _PLAIN_AUROC))
    if ulens_gap is not None and not math.isnan(ulens_gap.value):
        yield f"A minus B in the AUROC of U-Lens is {_gap_text(ulens_gap, _PERCENT)} points."


def _accuracy_sentence(comparison: ModelComparison, task: str) -> str:
    """Say which model is more accurate, or that this depends on failed or undecided answers."""
    gaps = comparison.gaps[task]
    scored_gap = gaps[ANSWERS, _SCORED_ACCURACY]
    if scored_gap.n < _MIN_ITEMS_TO_COMPARE or not _has_bounds(scored_gap):
        return f"Their accuracy cannot be compared on these {scored_gap.n:,} items."
    scored_verdict = _verdict(scored_gap)

    gap_with_failed = gaps[ANSWERS, _ACCURACY_WITH_FAILED]
    if _has_bounds(gap_with_failed) and _verdict(gap_with_failed) != scored_verdict:
        return (
            "Whether A is more accurate depends on the failed answers: the gap is "
            f"{_gap_text(scored_gap, _PERCENT)} points without them, and "
            f"{_gap_text(gap_with_failed, _PERCENT)} with them."
        )

    # These two keys are absent if no answer is undecided.
    gap_if_right = gaps.get((ANSWERS, UNDECIDED_RIGHT), scored_gap)
    gap_if_wrong = gaps.get((ANSWERS, UNDECIDED_WRONG), scored_gap)
    if _verdict(gap_if_right) != scored_verdict or _verdict(gap_if_wrong) != scored_verdict:
        return (
            "Whether A is more accurate depends on the undecided answers: the gap is "
            f"{_gap_text(gap_if_right, _PERCENT)} points with them as right, and "
            f"{_gap_text(gap_if_wrong, _PERCENT)} with them as wrong. {UNDECIDED_ADVICE}"
        )
    return (
        f"On {scored_gap.n:,} items, A's accuracy {scored_verdict} B's: "
        f"{_gap_text(scored_gap, _PERCENT)} points."
    )


def _length_sentence(comparison: ModelComparison, task: str) -> str:
    """Say how A and B differ in mean length, with a caveat if their units might differ."""
    gap = comparison.gaps[task].get((ANSWERS, MEAN_LENGTH))
    if gap is None:  # The comparison omits this gap if the units are known to differ.
        return "Their lengths cannot be compared, since some are in tokens and some in characters."
    sentence = f"A minus B in mean length is {_gap_text(gap, scale=1)}"
    units = comparison.length_units[task]
    known_unit = next((unit for unit in units if unit != _UNKNOWN_UNIT), None)
    if known_unit and _UNKNOWN_UNIT in units:
        # "The table" is the user's score table, whose unit is unknown.
        return f"{sentence}, if the table's lengths are in {known_unit} too."
    return f"{sentence}."


def _has_bounds(gap: Interval) -> bool:
    """Return whether the gap's bounds are defined. They are NaN if there is too little data."""
    return not math.isnan(gap.low)


def _verdict(gap: Interval) -> str:
    """Return one of three verdicts, as a phrase that fits between "A" and "B"."""
    if gap.low > 0:
        return "is higher than"
    if gap.high < 0:
        return "is lower than"
    return "cannot be told apart from"


def _format_scaled(number: float, scale: float, *, signed: bool = False) -> str:
    """Format `number * scale` with the report's usual rounding: 0.0123 * 1000 gives "12.3"."""
    scaled = number * scale
    return percent(scaled / 100, signed=signed)  # `percent(x)` formats 100 * x, with no "%" sign.


def _scaled_gap_entry(gap: Interval, scale: float) -> TableEntry:
    """Format a gap for a table, with its value and bounds multiplied by `scale`."""
    value = _format_scaled(gap.value, scale, signed=True)
    low = _format_scaled(gap.low, scale, signed=True)
    high = _format_scaled(gap.high, scale, signed=True)
    bounds = f"({low}, {high})" if _has_bounds(gap) else ""
    return TableEntry(value, bounds)


def _gap_text(gap: Interval, scale: float) -> str:
    """Format a gap for a sentence, as in "+2.0 (+0.5, +3.5)"."""
    return str(_scaled_gap_entry(gap, scale))


def _paired_caption(comparison: ModelComparison) -> str:
    return f"{_which_is_a_and_b(comparison)} Paired 95% intervals."


def _accuracy_and_length_table(
    comparison: ModelComparison, task: str, with_failed_title: str
) -> ReportTable:
    """Return a table of A, B and their gap, for the quantities that involve no score.

    `with_failed_title` names the accuracy that includes failed answers, such as "All answers".
    """
    heading_and_scale_by_quantity = {
        _SCORED_ACCURACY: ("Accuracy (%)", _PERCENT),
        _ACCURACY_WITH_FAILED: (f"Accuracy, {with_failed_title.lower()} (%)", _PERCENT),
        UNDECIDED_RIGHT: ("Accuracy, undecided as right (%)", _PERCENT),
        UNDECIDED_WRONG: ("Accuracy, undecided as wrong (%)", _PERCENT),
        MEAN_LENGTH: ("Mean length", 1),
        ANCHOR_RATE: ("Words of doubt in 1,000 words", _PER_THOUSAND),
    }
    gaps = comparison.gaps[task]
    rows = []
    for quantity, (heading, scale) in heading_and_scale_by_quantity.items():
        key = (ANSWERS, quantity)
        if key not in gaps:
            continue
        value_a, value_b = comparison.model_values[task][key]
        rows.append(
            [
                TableEntry(heading),
                TableEntry(_format_scaled(value_a, scale)),
                TableEntry(_format_scaled(value_b, scale)),
                _scaled_gap_entry(gaps[key], scale),
            ]
        )
    header = ["Result", "A", "B", "A minus B"]
    return ReportTable(f"The answers of A and B: {task}", header, rows, _paired_caption(comparison))


def _auroc_gap_table(comparison: ModelComparison, task: str, show: list[str] | None) -> ReportTable:
    """Return a table of each score's gaps in AUROC, in percentage points.

    `show` has the scores that `--show` names, or is None for all scores.
    """
    metrics = (_PLAIN_AUROC, _LENGTH_CONTROLLED_AUROC, BALANCED_AUROC)
    gaps = comparison.gaps[task]
    scores_with_auroc = [score for score, metric in gaps if metric == _PLAIN_AUROC]
    rows = []
    for score in filter_by_show(show, scores_with_auroc):
        entries = [interval_entry(gaps[score, metric], signed=True) for metric in metrics]
        n_items = gaps[score, _PLAIN_AUROC].n
        rows.append([TableEntry(score_title(score)), *entries, TableEntry(f"{n_items:,}")])
    header = ["Score", *map(metric_title, metrics), "Items"]
    return ReportTable(f"The scores, A minus B: {task}", header, rows, _paired_caption(comparison))


def _gap_csv_rows(analysis: Analysis) -> Rows:
    """Yield the CSV header, and a row for each gap between the models of `--compare-models`."""
    yield ["task", "score", "metric", "value", "low", "high", "n"]
    if analysis.paired:
        for task, gaps in analysis.paired.gaps.items():
            for (score, metric), gap in gaps.items():
                yield [task, score, metric, *value_and_bounds(gap), gap.n]


TWO_MODELS = Topic(_paired_section, results={"models": _gap_csv_rows})  # Written as models.csv.
SIDE_BY_SIDE = Topic(_side_by_side_section)
