"""The report's section on controls other than length, such as the question's difficulty.

Under a control, a score has three AUROCs:

- The *raw* AUROC ignores the control.
- The *binned* AUROC compares only answers that are in the same bin of the control.
- The *balanced* AUROC also removes the effect that the control still has within a bin.

The tables show all three, and the text quotes the raw and the balanced AUROC.

`entropy_sentences` and `entropy_tables` present A-cone in the same form, with the entropy as the
control. They belong to another section, "Does the lens add anything?".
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

_RAW_AUROC = "auroc"
_BINNED_AUROC = "auroc_lc"  # This name is used for bins of any control, and not only of length.
_MAX_SCORES_IN_SENTENCE = 4

_INTRODUCTION = (
    "To control for a column, such as difficulty, answers are compared only with others that have "
    "a similar value in that column. A score whose AUROC stays above 50 knows something that the "
    "column does not tell. Difficulty is the share of the other models that got the question "
    "wrong, unless your score table has its own difficulty column. --control names any other "
    "column. This analysis is not in the U-Space paper."
)
_CAPTION = (
    "The last row uses the control itself as a score. Its AUROC within the bins shows how much of "
    "the control's effect remains after binning. The balanced AUROC removes this remainder too."
)


def _section(analysis: Analysis) -> Section:
    """Build the section: an opening with the findings, and subsections with the tables."""
    controls = list(analysis.controls.values())  # If there are none, the section is not shown.
    scopes = analysis.layout.tasks  # One scope for each model and task.

    # A paragraph on each scope opens the section. If that would take too many paragraphs, a summary
    # opens the section, and the findings on each scope go into its subsection.
    needs_summary = len(scopes) > MOST_PARAGRAPHS
    if needs_summary:
        opening = [_summary_sentence(control, scopes) for control in controls]
    else:
        opening = _scope_paragraphs(controls, scopes)

    subject = score_title(controls[0].name) if len(controls) == 1 else "each control"
    # Difficulty can be added as a control automatically. The terminal then omits the section.
    user_named_a_control = bool(analysis.options.control)
    return Section(
        f"What does a score know beyond {subject}?",
        answer=opening,  # The answer to the question in the title.
        text=[_INTRODUCTION],
        parts=_subsections(controls, scopes, with_findings=needs_summary),
        in_terminal=user_named_a_control,
    )


def _scope_paragraphs(controls: Sequence[Control], scopes: Sequence[Scope]) -> list[str]:
    """Return a paragraph for each control and scope. It names its scope if there are several."""
    paragraphs = []
    for control in controls:
        sentences = {scope.name: [_scope_sentence(control, scope)] for scope in scopes}
        paragraphs += paragraphs_by_scope(sentences, named=len(scopes) > 1)
    return paragraphs


def _subsections(
    controls: Sequence[Control], scopes: Sequence[Scope], *, with_findings: bool
) -> list[Section]:
    """Return a subsection for each scope that has a control, with a table for each such control."""
    starts_collapsed = len(scopes) > 1
    subsections = []
    for scope in scopes:
        tables = [
            _control_table(control, scope) for control in controls if _has_control(scope, control)
        ]
        if not tables:
            continue
        findings = []
        if with_findings:
            findings = [_scope_sentence(control, scope) for control in controls]
        subsections.append(
            Section(scope.name, answer=findings, tables=tables, folded=starts_collapsed)
        )
    return subsections


def _has_control(scope: Scope, control: Control) -> bool:
    """Return whether every cell of the scope has values for the control."""
    keys_of_cells_with_values = control.values.keys()
    return all(cell.info.key in keys_of_cells_with_values for cell in scope.cells)


def _scope_sentence(control: Control, scope: Scope) -> str:
    """Give the raw and balanced AUROCs of a scope's best scores, or say why there is no finding."""
    control_title = score_title(control.name)
    if not _has_control(scope, control):
        return f"These answers have no {control_title}."
    if scope.lacks_many_answers:
        return _lacking_answers_sentence(control_title)
    best_scores = _scores_by_balanced_auroc(control, scope)[:_MAX_SCORES_IN_SENTENCE]
    if not best_scores:
        return _too_few_answers_sentence(control_title)

    clauses = []
    for score in best_scores:
        raw = control.estimate(scope, score, _RAW_AUROC)
        balanced = control.estimate(scope, score, BALANCED_AUROC)
        clauses.append(
            f"from {percent(raw.value)} to {format_with_interval(balanced)} "
            f"for {score_title(score)}"
        )
    return f"Under the balanced control for {control_title}, AUROC goes {join_with_and(clauses)}."


def _summary_sentence(control: Control, scopes: Sequence[Scope]) -> str:
    """Give the raw and balanced AUROCs of the best scores, as medians over the scopes."""
    control_title = score_title(control.name)
    scopes_by_score: dict[str, list[Scope]] = {}
    for scope in scopes:
        if not _has_control(scope, control) or scope.lacks_many_answers:
            continue
        for score in _scores_by_balanced_auroc(control, scope):
            scopes_by_score.setdefault(score, []).append(scope)
    if all(scope.lacks_many_answers for scope in scopes):
        return _lacking_answers_sentence(control_title)
    if not scopes_by_score:
        return _too_few_answers_sentence(control_title)

    def median_of(score: str, metric: str) -> float:
        estimates = [control.estimate(scope, score, metric) for scope in scopes_by_score[score]]
        return median(estimate.value for estimate in estimates)

    best_first = sorted(scopes_by_score, key=lambda score: -median_of(score, BALANCED_AUROC))
    clauses = []
    for score in best_first[:_MAX_SCORES_IN_SENTENCE]:
        scope_count = _describe_scope_count(len(scopes_by_score[score]), scopes)
        clauses.append(
            f"from {percent(median_of(score, _RAW_AUROC))} to "
            f"{percent(median_of(score, BALANCED_AUROC))} "
            f"for {score_title(score)} ({scope_count})"
        )
    changes = join_with_and(clauses)
    return f"Under the balanced control for {control_title}, the median AUROC goes {changes}."


def _describe_scope_count(count: int, all_scopes: Sequence[Scope]) -> str:
    """Say over how many scopes a median is taken, as in "6 models" or "6 tables".

    The report's reader does not know the word "scope", but sees one table for each scope.
    """
    differ_only_in_model = len({scope.task for scope in all_scopes}) == 1
    if differ_only_in_model:
        return counted(count, "model")
    return counted(count, "table")


def _scores_by_balanced_auroc(control: Control, scope: Scope) -> list[str]:
    """Return the scores from the highest balanced AUROC to the lowest.

    The control itself is left out, and so is any score whose balanced AUROC is undefined.
    """
    auroc_by_score = {}
    for score in _scores_besides_control(control, scope):
        auroc = control.estimate(scope, score, BALANCED_AUROC).value
        if not math.isnan(auroc):
            auroc_by_score[score] = auroc
    return sorted(auroc_by_score, key=lambda score: -auroc_by_score[score])


def _scores_besides_control(control: Control, scope: Scope) -> list[str]:
    """Return the names of a scope's scores, without the control, which is measured as one too."""
    return [score for score in control.scores(scope) if score != control.name]


def _lacking_answers_sentence(control_title: str) -> str:
    return f"Too many answers are missing or ungraded for a finding on {control_title}."


def _too_few_answers_sentence(control_title: str) -> str:
    # It takes 200 answers to fill ten bins with the 20 answers that make a bin usable.
    return f"Control for {control_title} needs about 200 scored answers, both right and wrong."


def _control_table(control: Control, scope: Scope) -> ReportTable:
    """Return a table with a row for each shown score, and a last row for the control as a score."""
    # `--show` selects only the rows of tables. The findings consider every score.
    shown_scores = filter_by_show(scope.show, _scores_besides_control(control, scope))
    rows = [
        _table_row(score_title(score), control, scope, score)
        for score in [*shown_scores, control.name]
    ]
    title = f"Control for {score_title(control.name)}: {scope.name}"
    return ReportTable(title, _table_header("Score", control), rows, _CAPTION)


def _table_header(first_heading: str, control: Control) -> list[str]:
    binned_heading = f"In bins of {score_title(control.name)}"
    return [first_heading, "AUROC", binned_heading, "Balanced", "Answers"]


def _table_row(row_title: str, control: Control, scope: Scope, score: str) -> list[TableEntry]:
    """Return a row with a score's raw, binned and balanced AUROC, and its number of answers."""
    raw = control.estimate(scope, score, _RAW_AUROC)
    binned = control.estimate(scope, score, _BINNED_AUROC)
    balanced = control.estimate(scope, score, BALANCED_AUROC)
    if score == control.name:
        # The control's own binned AUROC is shown without an interval, which would be far too narrow
        # for a control with few distinct values.
        binned_entry = TableEntry(percent(binned.value))
    else:
        binned_entry = interval_entry(binned)
    n_with_score_and_control = raw.n
    return [
        TableEntry(row_title),
        TableEntry(percent(raw.value)),
        binned_entry,
        interval_entry(balanced),
        TableEntry(part_of_total(n_with_score_and_control, scope.n_scored)),
    ]


def _csv_rows(analysis: Analysis) -> Rows:
    """Yield the header of controls.csv, and then its rows. Each value is a mean over seeds."""
    yield ["model", "task", "score", "control", "metric", "value", "low", "high", "n"]
    controls = dict(analysis.controls)
    if analysis.entropy_control and ENTROPY not in controls:
        controls[ENTROPY] = analysis.entropy_control
    # These rows need no fitted scores. Avoid `analysis.layout`, whose first use trains them.
    scopes = analysis.unfitted_layout.tasks
    for scope in scopes:
        for control in controls.values():
            for score in control.scores(scope):
                for metric in CONTROLLED_METRICS:
                    estimate = control.estimate(scope, score, metric)
                    row_key = [scope.model, scope.task, score, control.name, metric]
                    yield [*row_key, *value_and_bounds(estimate), estimate.n]


CONTROLS = Topic(_section, results={"controls": _csv_rows})


def entropy_sentences(scope: Scope, analysis: Analysis) -> Iterator[str]:
    """Yield a sentence with A-cone's balanced AUROC under the entropy control, if there is one.

    U-Lens is A-cone times the entropy, so this AUROC shows how much A-cone contributes.
    """
    control = analysis.entropy_control
    if control is None or scope.lacks_many_answers:
        return
    balanced = control.estimate(scope, A_CONE, BALANCED_AUROC)
    if math.isnan(balanced.value):  # For example, the scope has too few answers to fill a bin.
        return
    yield (
        "Among answers of equal entropy, A-cone has a balanced AUROC of "
        f"{format_with_interval(balanced)}, where 50 means that it adds nothing."
    )


def entropy_tables(analysis: Analysis) -> list[ReportTable]:
    """Return a list with the table of A-cone under the entropy control, or [] if it has no rows."""
    control = analysis.entropy_control
    if control is None:
        return []
    main_scopes = analysis.layout.main  # The scopes for which the report states a main result.
    rows = [
        _table_row(scope.name, control, scope, A_CONE)
        for scope in main_scopes
        if A_CONE in control.scores(scope)
    ]
    if not rows:
        return []
    scope_heading = "Answers of"  # Each row completes it: "Answers of my-model, gsm8k".
    header = _table_header(scope_heading, control)
    return [ReportTable("A-cone among answers of equal entropy", header, rows)]
