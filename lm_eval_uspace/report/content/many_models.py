"""The summary across models, with which a report on many models opens.

It has a few sentences, a table of each score's median AUROC, and a chart with a row for each model.
The table and the chart give the raw AUROC, and the AUROC under each of the report's controls.
A "model" here is one scope of `layout.by_model`. That is usually a model's mean over its tasks, but
a task that is left out of this mean counts as a further scope.

Each model has a *leading comparison*, which answers the report's main question. By default, it
compares U-Lens with length. If the model has no U-Lens, its best score is compared with length.
`--compare` chooses another pair. The first score of the pair is the *tested score*.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.difficulty import DIFFICULTY
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import score_names
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content import topic
from lm_eval_uspace.report.content.charts import NO_VALUE, Chart, ChartRow, chart_figure
from lm_eval_uspace.report.content.document import Plot, ReportTable, Section, TableEntry
from lm_eval_uspace.report.content.leads import (
    MOST_SIDE_BY_SIDE,
    compared_scores,
    cut_to_first_screen,
    leading_comparison,
    many_answers_lack,
    outcome_clause,
    page_anchor,
)
from lm_eval_uspace.report.content.shown import filter_by_show, side_by_side_rows
from lm_eval_uspace.report.content.tallies import (
    count_out_of,
    count_with_noun,
    median_ignoring_nan,
    scope_noun,
    short_names,
    value_range,
)
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.utils.formatting import counted, join_with_and, percent
from lm_eval_uspace.utils.grouping import group_by

TITLE = "Across models"
Measure = Callable[[Scope, str], Interval]
"""Returns the raw AUROC, or the AUROC under one control, given a scope and a score's name."""
# This many tested scores get a sentence each. Any further ones share one sentence.
_MOST_NAMED_SCORES = 3
# The chart appends this mark to a model's label if many of its answers lack the plotted score.
_SPARSE_MARK = " *"


def across_models(analysis: Analysis, *, with_figure: bool) -> Section | None:
    """Build the summary, or return None if the report can show all its models side by side."""
    scopes = analysis.layout.by_model
    if len(scopes) <= MOST_SIDE_BY_SIDE:
        return None
    scopes_with_auroc = [scope for scope in scopes if _has_any_auroc(scope)]
    opening_text = list(_verdict_sentences(scopes, analysis))
    if not scopes_with_auroc:
        return Section(TITLE, answer=opening_text)
    measures = _measures(analysis)
    ranked = ranked_scores(scopes_with_auroc)
    # The plot shows one score for each model: the first of `preferred_names` that the model has.
    # If `--show` was given, only the scores that it lists remain, in its order.
    first_compared = compared_scores(analysis)[:1]  # Empty without `--compare`.
    preferred_names = filter_by_show(analysis.show, [*first_compared, *ranked])
    plot = _plot(analysis, scopes, preferred_names, measures, with_figure=with_figure)
    table = _table(analysis, scopes_with_auroc, ranked, measures)
    return Section(TITLE, answer=opening_text, tables=[table], plots=[plot])


def ranked_scores(scopes: Sequence[Scope]) -> list[str]:
    """Return the scores that compete with length in any of these scopes.

    U-Lens comes first, since the report's main question is about it. Among the others, a score
    that more scopes have comes earlier. Ties go to the higher median length-controlled AUROC, or
    to the higher median raw AUROC for a score that has no controlled one.
    """
    scopes_by_score: dict[str, list[Scope]] = {}
    for scope in scopes:
        # `rankable_scores` are the scores other than length that are neither fitted nor constant.
        for name in scope.rankable_scores:
            scopes_by_score.setdefault(name, []).append(scope)

    def sort_key(name: str) -> tuple[bool, int, float]:
        with_score = scopes_by_score[name]
        auroc = median_ignoring_nan(_length_controlled(scope, name).value for scope in with_score)
        if math.isnan(auroc):
            auroc = median_ignoring_nan(_raw(scope, name).value for scope in with_score)
        return name != "ulens", -len(with_score), _highest_first(auroc)

    return sorted(scopes_by_score, key=sort_key)


def _highest_first(auroc: float) -> float:
    """Return a sort key that puts the highest AUROC first, and NaN last."""
    return 0 if math.isnan(auroc) else -auroc  # NaN sorts like the lowest possible AUROC, 0.


def _has_any_auroc(scope: Scope) -> bool:
    # Every scope has the score "length". If its AUROC is undefined, so is that of every score.
    return not math.isnan(_raw(scope, "length").value)


def _raw(scope: Scope, name: str) -> Interval:
    return scope.estimate(name, "auroc")


def _length_controlled(scope: Scope, name: str) -> Interval:
    return scope.estimate(name, "auroc_lc")


def _measures(analysis: Analysis) -> dict[str, Measure]:
    """Return each `Measure` that the summary shows, by its heading. Raw AUROC is first."""
    measures: dict[str, Measure] = {"AUROC": _raw, "Length-controlled": _length_controlled}
    for name, control in analysis.controls.items():
        if name != "length":
            title = "Difficulty" if name == DIFFICULTY else score_title(name)
            # Despite its name, `auroc_lc` here uses this control's bins instead of length bins.
            measures[f"{title}-controlled"] = partial(control.estimate, metric="auroc_lc")
    return measures


def _verdict_sentences(scopes: Sequence[Scope], analysis: Analysis) -> Iterator[str]:
    """Say for each tested score in how many models it wins, loses or ties its comparison."""
    leads = []
    without_verdict = []
    for scope in scopes:
        lead = leading_comparison(scope, analysis)
        # `result.reason` is set if the comparison has no verdict, and says why.
        if lead and not lead.result.reason:
            leads.append(lead)
        else:
            without_verdict.append(scope)
    # Group the comparisons by tested score. U-Lens comes first, and then the largest groups.
    groups = list(group_by(leads, lambda lead: lead.pair.first).values())
    groups.sort(key=lambda group: (group[0].pair.first != "ulens", -len(group)))
    subjects = [score_title(group[0].pair.first) for group in groups]
    further_groups = groups[_MOST_NAMED_SCORES:]
    if len(further_groups) > 1:  # A single further score keeps its own sentence.
        merged_group = list(chain.from_iterable(further_groups))
        groups = [*groups[:_MOST_NAMED_SCORES], merged_group]
        subjects = [*subjects[:_MOST_NAMED_SCORES], "Some other score"]
    for subject, group in zip(subjects, groups, strict=True):
        by_outcome = Counter(map(outcome_clause, group))  # Such as {"beats Length": 5}.
        clauses = [f"{outcome} in {count:,}" for outcome, count in by_outcome.most_common()]
        if len(group) == len(scopes):
            model_count = f"all {count_with_noun(scopes)}"
        else:
            model_count = f"{len(group):,} of {count_with_noun(scopes)}"
        if len(by_outcome) == 1:
            (outcome,) = by_outcome
            yield f"{subject} is the score tested in {model_count}, and {outcome} there."
        else:
            yield f"{subject} is the score tested in {model_count}. It {join_with_and(clauses)}."
    if without_verdict:
        yield f"There is no verdict for {count_out_of(without_verdict, scopes)}."


def _table_scores(
    analysis: Analysis, scopes: list[Scope], ranked: list[str]
) -> tuple[list[str], int]:
    """Return the scores that get a row in the table, and how many default scores get none.

    The default scores are length, the `ranked` scores and the scores that `--compare` names. Such
    a score gets no row if it repeats another, if `--show` omits it, or if the table is full.
    """
    compared = [
        name for name in compared_scores(analysis) if any(name in scope.scores for scope in scopes)
    ]
    # `--compare` can name a fitted or constant score, which is not in `ranked`.
    default_scores = list(dict.fromkeys(["length", *ranked, *compared]))
    if analysis.show is None:
        wanted = _without_duplicates(default_scores, scopes, keep=compared)
    else:
        all_scores = score_names(cell for scope in scopes for cell in scope.cells)
        wanted = filter_by_show(analysis.show, all_scores)
    # Limit the table's length by dropping scores from the end, but keep every compared score.
    shown = cut_to_first_screen(wanted, compared)
    hidden = [name for name in default_scores if name not in shown]
    return shown, len(hidden)


def _without_duplicates(names: list[str], scopes: list[Scope], *, keep: list[str]) -> list[str]:
    """Drop the scores whose values only repeat another score's, unless they are in `keep`."""
    distinct, _caption_sentences = side_by_side_rows(scopes)
    return [name for name in names if name in distinct or name in keep]


def _table(
    analysis: Analysis, scopes: list[Scope], ranked: list[str], measures: dict[str, Measure]
) -> ReportTable:
    """Return a table of each score's median AUROC over the scopes that have it, with the range.

    `ranked` is the result of `ranked_scores`.
    """
    shown, n_hidden = _table_scores(analysis, scopes, ranked)
    rows = []
    for name in shown:
        with_score = [scope for scope in scopes if name in scope.scores]
        row = [TableEntry(score_title(name))]
        for measure in measures.values():
            values = [measure(scope, name).value for scope in with_score]
            spread = value_range(values)
            median = median_ignoring_nan(values)
            row.append(TableEntry(percent(median), f"({spread})" if spread else ""))
        rows.append([*row, TableEntry(f"{len(with_score):,}")])
    caption = (
        "In percent, with the lowest and the highest value in parentheses. 50 is chance. A "
        "controlled AUROC compares only answers that are alike in the control, within ten bins."
    )
    # Our definition of difficulty does not apply if the user's table has a score of that name.
    user_gave_difficulty = DIFFICULTY in score_names(analysis.cells)
    if DIFFICULTY in analysis.controls and not user_gave_difficulty:
        caption += " Difficulty is the share of the other models that got the question wrong."
    if n_hidden > 0:
        caption += f" The report has {counted(n_hidden, 'more score')}."
    noun = scope_noun(analysis.layout.by_model)
    header = ["Score", *measures, noun.capitalize()]
    return ReportTable(f"The median over the {noun} that have each score", header, rows, caption)


def _plot(
    analysis: Analysis,
    scopes: list[Scope],
    preferred_names: list[str],
    measures: dict[str, Measure],
    *,
    with_figure: bool,
) -> Plot:
    """Plot a row for each scope, which shows the first of `preferred_names` that it has.

    Scores that are fitted or constant in the scope are skipped. If no score remains, the row shows
    length. A scope whose AUROCs are all undefined gets an empty row, marked "(no result)".

    The result always has the chart's data, but has a drawn figure only if `with_figure` is True.
    """
    score_of = {}
    for scope in scopes:
        if _has_any_auroc(scope):
            available = [name for name in preferred_names if name in scope.rankable_scores]
            score_of[scope] = available[0] if available else "length"
    plotted = set(score_of.values())
    labels = short_names(scopes)
    rows = []
    for scope in scopes:
        label = labels[scope]
        if scope in score_of:
            name = score_of[scope]
            intervals = [measure(scope, name) for measure in measures.values()]
            # The row ends with the AUROC of length, unless the plotted score is already length.
            intervals.append(NO_VALUE if name == "length" else _raw(scope, "length"))
            if len(plotted) > 1:
                label += f": {score_title(name)}"
            if many_answers_lack(scope, name):
                label += _SPARSE_MARK
        else:
            label += " (no result)"
            intervals = [NO_VALUE] * (len(measures) + 1)
        rows.append(ChartRow(label, intervals, link=page_anchor(scope, analysis)))
    rows.sort(key=lambda row: _highest_first(row.intervals[0].value))  # Sort by the raw AUROC.
    chart = Chart([*measures, "AUROC of length alone"], rows)

    # If the rows show different scores, each row's label names its score.
    subject = join_titles(plotted) if len(plotted) == 1 else "the named score"
    caption = (
        f"The AUROC of {subject} in each model, with 95% intervals, beside the AUROC of the "
        "answer's length alone. The dotted line is chance."
    )
    if any(row.label.endswith(_SPARSE_MARK) for row in rows):
        caption += f"{_SPARSE_MARK} Over 5% of this model's answers lack the score."
    # Tests turn off the report's slow drawing by setting its limit on plotted scopes to 0.
    is_drawing_enabled = topic.MOST_ILLUSTRATED != 0
    figure = chart_figure(chart) if with_figure and is_drawing_enabled else None
    return Plot("auroc", caption, figure, chart)
