"""The report's two sections on several models: all side by side, and two of them paired.

The paired section answers `--compare-models A:B`. In its `ModelComparison`,
`gaps[task][score, metric]` is A minus B with an interval, and `model_values` has the values of A
and of B under the same keys. A result that involves no score, such as accuracy, has the constant
`ANSWERS` as the first part of its key: `gaps[task][ANSWERS, "acc"]`.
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

_CAPTION = (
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
# The results that involve no score. Each has a row label, and a multiplier for displaying it.
# The anchor rate is the share of the generated words that express doubt.
_ANSWER_METRICS = {
    "acc": ("Accuracy (%)", _PERCENT),
    "acc_all": ("Accuracy, {all_answers} (%)", _PERCENT),
    UNDECIDED_RIGHT: ("Accuracy, undecided as right (%)", _PERCENT),
    UNDECIDED_WRONG: ("Accuracy, undecided as wrong (%)", _PERCENT),
    MEAN_LENGTH: ("Mean length", 1),
    ANCHOR_RATE: ("Words of doubt in 1,000 words", _PER_THOUSAND),
}
# The plain AUROC, the AUROC within length bins, and the balanced version of the latter.
_SCORE_METRICS = ("auroc", "auroc_lc", BALANCED_AUROC)
# With fewer shared items, a bootstrap interval is far too narrow.
_FEWEST_ITEMS = 10
# The unit of length of a user's score table that does not name one, such as "tokens".
_UNSTATED_UNIT = ""


def _side_by_side_section(analysis: Analysis) -> Section:
    """Build two tables, without and with length control, for each task that has several models."""
    tables = []
    # `layout.tasks` has one scope for each pair of a model and a task.
    for task, scopes in group_by(analysis.layout.tasks, lambda scope: scope.task).items():
        if len(scopes) < 2:
            continue
        score_names, notes_on_omitted_scores = side_by_side_rows(scopes)
        for metric in ("auroc", "auroc_lc"):
            table = side_by_side_table(scopes, score_names, [metric])
            # The table has a column for each model and a row for each score. Swap the two if the
            # table is too wide, and has fewer scores than models.
            if len(scopes) > MOST_SIDE_BY_SIDE and len(score_names) < len(scopes):
                table = _transposed(table)
            title = f"Models side by side: {task}, {metric_title(metric)}"
            caption = " ".join(
                [_CAPTION.format(metric=metric_title(metric)), *notes_on_omitted_scores]
            )
            tables.append(replace(table, title=title, caption=caption))
    return Section("The models side by side", tables=tables, tex_tables=tables)


def _transposed(table: ReportTable) -> ReportTable:
    """Turn a table with a column for each model into one with a row for each model."""
    header = ["Model"] + [str(row[0]) for row in table.rows]  # Each row starts with its label.
    columns = zip(table.header, *table.rows, strict=True)  # Each column starts with its heading.
    _label_column, *model_columns = columns
    return ReportTable("", header, rows=model_columns)  # The caller sets the title.


def _paired_section(analysis: Analysis) -> Section:
    """Build the section on A minus B. It is empty if the user asked for no such comparison."""
    comparison = analysis.paired
    if comparison is None:
        return Section("")
    cells = [cell for cell in analysis.cells if cell.model in (comparison.first, comparison.second)]
    tables = []
    for task in comparison.gaps:
        tables.append(_answers_table(comparison, task, all_answers=all_answers_title(cells)))
        tables.append(_scores_table(comparison, task, analysis.show))
    # With several tasks, `gaps` ends with the mean over tasks, whose paragraph should come first.
    sentences = {task: _sentences(comparison, task) for task in reversed(comparison.gaps)}
    return Section(
        "How do the two runs differ?",
        text=[_PAIRED_INTRODUCTION],
        tables=tables,
        tex_tables=tables,
        # The reply to the section's title: a paragraph for each task, led by the task's name.
        answer=[_name_sides(comparison), *paragraphs_by_scope(sentences, named=True)],
        in_terminal=True,
    )


def _name_sides(comparison: ModelComparison) -> str:
    return f"A is {comparison.first}, and B is {comparison.second}."


def _sentences(comparison: ModelComparison, task: str) -> Iterator[str]:
    """Say how A and B differ on one task in accuracy, length, words of doubt and U-Lens."""
    gaps = comparison.gaps[task]
    on_scored = gaps[ANSWERS, "acc"]  # On the items where both models' answers were scored.
    # `acc_all` also includes the failed answers, such as truncated ones. They count as wrong,
    # unless a built-in task has graded them itself.
    on_all = gaps[ANSWERS, "acc_all"]
    # The next two gaps count the undecided answers as right and as wrong. If no answer is
    # undecided, the keys are absent, and both gaps equal `on_scored`.
    as_right = gaps.get((ANSWERS, UNDECIDED_RIGHT), on_scored)
    as_wrong = gaps.get((ANSWERS, UNDECIDED_WRONG), on_scored)
    if on_all.n < _FEWEST_ITEMS:  # A gap's `n` is the number of items that it was measured on.
        yield f"They share only {counted(on_all.n, 'item')}, which is too few to compare."
        return
    too_few_scored_in_both = on_scored.n < _FEWEST_ITEMS
    if too_few_scored_in_both or not _has_interval(on_scored):
        yield f"Their accuracy cannot be compared on these {on_scored.n:,} items."
    elif _has_interval(on_all) and _relation(on_scored) != _relation(on_all):
        yield (
            "Whether A is more accurate depends on the failed answers: the gap is "
            f"{_gap_entry(on_scored, _PERCENT)} points without them, and "
            f"{_gap_entry(on_all, _PERCENT)} with them."
        )
    elif any(_relation(gap) != _relation(on_scored) for gap in (as_right, as_wrong)):
        yield (
            "Whether A is more accurate depends on the undecided answers: the gap is "
            f"{_gap_entry(as_right, _PERCENT)} points with them as right, and "
            f"{_gap_entry(as_wrong, _PERCENT)} with them as wrong. {UNDECIDED_ADVICE}"
        )
    else:
        yield (
            f"On {on_scored.n:,} items, A's accuracy {_relation(on_scored)} B's: "
            f"{_gap_entry(on_scored, _PERCENT)} points."
        )
    yield _length_sentence(comparison, task)
    anchor_gap = gaps.get((ANSWERS, ANCHOR_RATE))
    if anchor_gap and not math.isnan(anchor_gap.value):
        yield (
            "A minus B in words that express doubt is "
            f"{_gap_entry(anchor_gap, _PER_THOUSAND)} per 1,000 words."
        )
    ulens_gap = gaps.get(("ulens", "auroc"))
    if ulens_gap and not math.isnan(ulens_gap.value):
        yield f"A minus B in the AUROC of U-Lens is {_gap_entry(ulens_gap, _PERCENT)} points."


def _length_sentence(comparison: ModelComparison, task: str) -> str:
    """Say how A and B differ in mean length, with a caveat if their units might differ."""
    gap = comparison.gaps[task].get((ANSWERS, MEAN_LENGTH))
    if gap is None:
        return "Their lengths cannot be compared, since some are in tokens and some in characters."
    sentence = f"A minus B in mean length is {_gap_entry(gap, scale=1)}"
    units_of_both_models = comparison.length_units[task]
    stated_units = units_of_both_models - {_UNSTATED_UNIT}
    if stated_units and _UNSTATED_UNIT in units_of_both_models:
        # The gap assumes that a user's score table has the same unit as the other lengths.
        stated_unit = next(iter(stated_units))
        return f"{sentence}, if the table's lengths are in {stated_unit} too."
    return f"{sentence}."


def _has_interval(gap: Interval) -> bool:
    """Return whether the gap has bounds. They are NaN if there is too little data."""
    return not math.isnan(gap.low)


def _relation(gap: Interval) -> str:
    """Say how A relates to B, given the interval of A minus B."""
    if gap.low > 0:
        return "is higher than"
    if gap.high < 0:
        return "is lower than"
    return "cannot be told apart from"


def _format_scaled(number: float, scale: float, *, signed: bool = False) -> str:
    """Format `number * scale` with the report's usual rounding: 12.34 is shown as "12.3"."""
    # `percent` is used only for its rounding, so the division cancels its factor of 100.
    return percent(number * scale / 100, signed=signed)


def _gap_entry(gap: Interval, scale: float) -> TableEntry:
    """Format a difference and its interval, multiplied by `scale`.

    In a sentence, the entry prints as the value followed by its interval.
    """
    value = _format_scaled(gap.value, scale, signed=True)
    low = _format_scaled(gap.low, scale, signed=True)
    high = _format_scaled(gap.high, scale, signed=True)
    bounds = f"({low}, {high})" if _has_interval(gap) else ""
    return TableEntry(value, bounds)


def _paired_caption(comparison: ModelComparison) -> str:
    return f"{_name_sides(comparison)} Paired 95% intervals."


def _answers_table(comparison: ModelComparison, task: str, all_answers: str) -> ReportTable:
    """Return a table of A, B and their difference, for each of `_ANSWER_METRICS`.

    `all_answers` completes the label of `acc_all`, the accuracy that includes failed answers. It is
    "Unscored as wrong" or "All answers".
    """
    gaps = comparison.gaps[task]
    rows = []
    for metric, (label, scale) in _ANSWER_METRICS.items():
        if (ANSWERS, metric) not in gaps:
            continue
        row = [TableEntry(label.format(all_answers=all_answers.lower()))]
        for value in comparison.model_values[task][ANSWERS, metric]:
            row.append(TableEntry(_format_scaled(value, scale)))
        row.append(_gap_entry(gaps[ANSWERS, metric], scale))
        rows.append(row)
    header = ["Result", "A", "B", "A minus B"]
    return ReportTable(f"The answers of A and B: {task}", header, rows, _paired_caption(comparison))


def _scores_table(comparison: ModelComparison, task: str, show: list[str] | None) -> ReportTable:
    """Return a table of A minus B, for each score and each of `_SCORE_METRICS`."""
    gaps = comparison.gaps[task]
    # Keep only the scores that `--show` names. If `show` is None, all scores are kept.
    names = filter_by_show(show, [name for name, metric in gaps if metric == "auroc"])
    rows = []
    for name in names:
        entries = [interval_entry(gaps[name, metric], signed=True) for metric in _SCORE_METRICS]
        n_items = gaps[name, "auroc"].n
        rows.append([TableEntry(score_title(name)), *entries, TableEntry(f"{n_items:,}")])
    header = ["Score", *map(metric_title, _SCORE_METRICS), "Items"]
    return ReportTable(f"The scores, A minus B: {task}", header, rows, _paired_caption(comparison))


def _gap_rows(analysis: Analysis) -> Rows:
    """Yield the CSV header, and a row for each gap between the models of `--compare-models`."""
    yield ["task", "score", "metric", "value", "low", "high", "n"]
    if analysis.paired:
        for task, gaps in analysis.paired.gaps.items():
            for (score, metric), gap in gaps.items():
                yield [task, score, metric, *value_and_bounds(gap), gap.n]


# A `Topic` takes the function that builds its section, and its CSV tables by name.
TWO_MODELS = Topic(_paired_section, results={"models": _gap_rows})
SIDE_BY_SIDE = Topic(_side_by_side_section)
