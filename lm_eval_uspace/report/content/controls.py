"""The report's section on controls other than length, and A-cone's results under entropy control.

A controlled AUROC comes in two forms. The *binned* form is measured within bins of the control. The
*balanced* form also removes the control's effect within each bin. The sentences quote the balanced
form, because bins alone remove only part of the effect of a control such as difficulty.

The control's own column is also measured as a score, and is the last row of each scope's table.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.controls import A_CONE, CONTROLLED_METRICS, ENTROPY, Control
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC
from lm_eval_uspace.report.content.document import (
    MOST_PARAGRAPHS,
    ReportTable,
    Section,
    TableEntry,
    interval_entry,
    paragraphs_by_scope,
)
from lm_eval_uspace.report.content.shown import filter_by_show
from lm_eval_uspace.report.content.topic import Rows, Topic, value_and_bounds
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import (
    counted,
    format_with_interval,
    join_with_and,
    part_of_total,
    percent,
)

_INTRODUCTION = (
    "To control for a column, such as difficulty, answers are compared only with others that have "
    "a similar value in it. A score that stays above 50 knows something that this column does not "
    "tell. Difficulty is the share of the other models that got the question wrong, unless your "
    "table has a column of that name. --control names any other column. This analysis is not in "
    "the U-Space paper."
)
_CAPTION = (
    "The last row uses the control itself as a score. Its AUROC within the bins shows how much of "
    "the control's effect remains after binning. The balanced AUROC removes this remainder too."
)
# The sentences name at most this many scores, the highest first.
_MOST_QUOTED = 4


def entropy_sentences(scope: Scope, analysis: Analysis) -> Iterator[str]:
    """Say what A-cone adds to the entropy, which is the other factor of U-Lens.

    Nothing is said if too many of the scope's answers are missing or ungraded.
    """
    control = analysis.entropy_control  # None if the answers lack A-cone or the entropy.
    if control and not scope.lacks_many_answers:
        estimate = control.estimate(scope, A_CONE, BALANCED_AUROC)
        if not math.isnan(estimate.value):
            yield (
                "Among answers of equal entropy, A-cone has a balanced AUROC of "
                f"{format_with_interval(estimate)}, where 50 means that it adds nothing."
            )


def entropy_tables(analysis: Analysis) -> list[ReportTable]:
    """Return a table of A-cone among answers of equal entropy, if any scope has both scores."""
    control = analysis.entropy_control
    if not control:
        return []
    # `layout.main` holds the averages over tasks or models, plus any task that no average includes.
    scopes = [scope for scope in analysis.layout.main if A_CONE in control.scores(scope)]
    rows = [[TableEntry(scope.name), *_entries(control, scope, A_CONE)] for scope in scopes]
    # The first column's heading is completed by each row's name: "Answers of" <model>, <task>.
    header = _header(first_column="Answers of", control=control)
    return [ReportTable("A-cone among answers of equal entropy", header, rows)] if rows else []


def _section(analysis: Analysis) -> Section:
    """Build the section, with a subsection of tables for each model and task.

    `Section.answer` is a section's opening text, and not a model's answer. With few scopes, the
    opening has a sentence on each scope. With many scopes, the opening is a summary, and each
    scope's sentences open its subsection instead.
    """
    controls = list(analysis.controls.values())
    scopes = analysis.layout.tasks  # One scope for each model and task.
    has_many_scopes = len(scopes) > MOST_PARAGRAPHS
    subsections = []
    for scope in scopes:
        tables = [_table(control, scope) for control in controls if _has_column(control, scope)]
        if tables:
            scope_opening = []
            if has_many_scopes:
                scope_opening = [_scope_sentence(control, scope) for control in controls]
            subsections.append(
                Section(scope.name, tables=tables, folded=len(scopes) > 1, answer=scope_opening)
            )

    opening = []
    for control in controls:
        if has_many_scopes:
            opening.append(_summary_sentence(control, scopes))
        else:
            sentences = {scope.name: [_scope_sentence(control, scope)] for scope in scopes}
            opening += paragraphs_by_scope(sentences, named=len(scopes) > 1)
    subject = score_title(controls[0].name) if len(controls) == 1 else "each control"
    return Section(
        f"What does a score know beyond {subject}?",
        text=[_INTRODUCTION],
        parts=subsections,
        answer=opening,
        # The terminal prints this section only if the user passed `--control`.
        in_terminal=bool(analysis.options.control),
    )


def _has_column(control: Control, scope: Scope) -> bool:
    """Return whether every cell of the scope has the control's column."""
    return all(cell.info.key in control.values for cell in scope.cells)


def _measured_scores(control: Control, scope: Scope) -> list[str]:
    """Return the scores that have a balanced AUROC under a control, the highest first."""
    names = [name for name in control.scores(scope) if name != control.name]
    values = {name: control.estimate(scope, name, BALANCED_AUROC).value for name in names}
    defined = [name for name in names if not math.isnan(values[name])]
    return sorted(defined, key=lambda name: -values[name])


def _scope_sentence(control: Control, scope: Scope) -> str:
    """Say what the control does to the best few scores of one model and task."""
    title = score_title(control.name)
    if not _has_column(control, scope):
        return f"These answers have no {title}."
    if scope.lacks_many_answers:
        return f"Too many answers are missing or ungraded for a finding on {title}."
    clauses = []
    for name in _measured_scores(control, scope)[:_MOST_QUOTED]:
        raw = percent(control.estimate(scope, name, "auroc").value)
        balanced = format_with_interval(control.estimate(scope, name, BALANCED_AUROC))
        clauses.append(f"from {raw} to {balanced} for {score_title(name)}")
    if not clauses:
        return _too_few_answers_sentence(title)
    return f"Under the balanced control for {title}, AUROC goes {join_with_and(clauses)}."


def _summary_sentence(control: Control, scopes: Sequence[Scope]) -> str:
    """Say what the control does to each score, as medians over many models and tasks."""
    scopes_by_score: dict[str, list[Scope]] = {}
    for scope in scopes:
        if scope.lacks_many_answers:
            continue
        for name in _measured_scores(control, scope):
            scopes_by_score.setdefault(name, []).append(scope)

    def median_of(name: str, metric: str) -> float:
        estimates = [control.estimate(scope, name, metric) for scope in scopes_by_score[name]]
        return median(estimate.value for estimate in estimates)

    # The sentence counts the scopes behind each median, as "6 models" if there is only one task.
    # Otherwise it says "12 tables", since the report shows each scope as a table.
    has_one_task = len({scope.task for scope in scopes}) == 1
    scope_noun = "model" if has_one_task else "table"
    clauses = []
    for name in sorted(scopes_by_score, key=lambda name: -median_of(name, BALANCED_AUROC)):
        count = counted(len(scopes_by_score[name]), scope_noun)
        clauses.append(
            f"from {percent(median_of(name, 'auroc'))} to "
            f"{percent(median_of(name, BALANCED_AUROC))} "
            f"for {score_title(name)} ({count})"
        )
    title = score_title(control.name)
    if not clauses:
        return _too_few_answers_sentence(title)
    changes = join_with_and(clauses[:_MOST_QUOTED])
    return f"Under the balanced control for {title}, the median AUROC goes {changes}."


def _too_few_answers_sentence(title: str) -> str:
    # A control has ten bins, and a bin needs at least 20 answers.
    return f"Control for {title} needs about 200 scored answers, both right and wrong."


def _header(first_column: str, control: Control) -> list[str]:
    return [first_column, "AUROC", f"In bins of {score_title(control.name)}", "Balanced", "Answers"]


def _table(control: Control, scope: Scope) -> ReportTable:
    """Return a table with a row for each score that `--show` allows, and then the control's row."""
    rows = []
    other_names = [name for name in control.scores(scope) if name != control.name]
    for name in [*filter_by_show(scope.show, other_names), control.name]:
        rows.append([TableEntry(score_title(name)), *_entries(control, scope, name)])
    title = f"Control for {score_title(control.name)}: {scope.name}"
    return ReportTable(title, _header("Score", control), rows, _CAPTION)


def _entries(control: Control, scope: Scope, score: str) -> list[TableEntry]:
    """Return a score's raw, binned and balanced AUROC, and the number of its answers."""
    raw = control.estimate(scope, score, "auroc")
    # Under a control, `auroc_lc` is the AUROC within bins of that control, and not of length.
    binned = control.estimate(scope, score, "auroc_lc")
    balanced = control.estimate(scope, score, BALANCED_AUROC)
    binned_entry = interval_entry(binned)
    if score == control.name:
        # Omit the interval, which can be far too narrow if the score is the control itself. The
        # balanced AUROC does not have this problem. See "Limits" in docs/reference/controls.md.
        binned_entry = TableEntry(percent(binned.value))
    return [
        TableEntry(percent(raw.value)),
        binned_entry,
        interval_entry(balanced),
        TableEntry(part_of_total(raw.n, scope.n_scored)),  # "480 of 500", or "500" if all count.
    ]


def _result_rows(analysis: Analysis) -> Rows:
    """Yield each model's and task's results under each control, averaged over its seeds."""
    yield ["model", "task", "score", "control", "metric", "value", "low", "high", "n"]
    controls = dict(analysis.controls)
    if analysis.entropy_control:
        # If the user passed `--control` for the entropy, keep that control, which has more scores.
        controls.setdefault(ENTROPY, analysis.entropy_control)
    # These rows have no fitted scores, so we use the layout that does not compute them.
    for scope in analysis.unfitted_layout.tasks:
        for control in controls.values():
            for score in control.scores(scope):
                names = [scope.model, scope.task, score, control.name]
                for metric in CONTROLLED_METRICS:
                    estimate = control.estimate(scope, score, metric)
                    yield [*names, metric, *value_and_bounds(estimate), estimate.n]


# Each key of `results` names a table of results, which is written as a CSV file.
CONTROLS = Topic(_section, results={"controls": _result_rows})
