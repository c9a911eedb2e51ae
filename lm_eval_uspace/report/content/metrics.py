"""The topics that show every score's metrics.

`SCORES_AND_LENGTH` asks how much of each score's performance is explained by answer length. Its
tables give each metric both *raw* (without length control) and length-controlled.

The other topics repeat these tables under another choice of answers (`LIKE_FOR_LIKE`,
`WITHOUT_FORCED`, `WITH_TRUNCATED`) or of grading rule (`OTHER_RULES`). All five topics are defined
at the end of this file.

A `ScopeLayout` holds the scopes for one such choice. This file uses four of its lists of scopes:

- `tasks`: one for each model and task.
- `by_model`: each model's mean over its tasks, and each task that is *set apart* from that mean,
  such as an outdated version of a question file.
- `main`: the scopes in `by_model`, and then any mean across models.
- `all_scopes`: the scopes in `main`, and then those in `tasks` that are not listed yet.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.estimates import (
    ACCURACIES,
    ANSWERS,
    AUROC_ALL,
    DROPS,
    RANDOM_AUPRC,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.score_names import score_names
from lm_eval_uspace.analysis.stats.arrays import METRICS
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.report.content import grading, topic
from lm_eval_uspace.report.content.document import Plot, ReportTable, Section
from lm_eval_uspace.report.content.findings import length_sentences
from lm_eval_uspace.report.content.many_models import ranked_scores
from lm_eval_uspace.report.content.plots import auroc_plot, deferral_plot, length_plot
from lm_eval_uspace.report.content.score_tables import printable_score_tables, score_tables
from lm_eval_uspace.report.content.tallies import (
    count_with_noun,
    median_and_range,
    median_ignoring_nan,
)
from lm_eval_uspace.report.content.topic import (
    Rows,
    Topic,
    as_paragraph,
    scopes_with_plots,
    section_from_parts,
    value_and_bounds,
)
from lm_eval_uspace.report.glossary import score_title

# Besides length, at most this many scores get a sentence in the summary over several scopes.
_MAX_SCORES_IN_SUMMARY = 3


def _scores_and_length_section(analysis: Analysis) -> Section:
    """Build the section of `SCORES_AND_LENGTH`, with a subsection for each scope."""
    layout = analysis.layout
    scopes = layout.all_scopes
    plotted_scopes = scopes_with_plots(analysis, scopes)
    title = "How much of each score is length?"
    introduction = _introduction(analysis, omits_plots=len(plotted_scopes) < len(scopes))
    subsections = [
        _scope_subsection(scope, layout, with_plots=scope in plotted_scopes) for scope in scopes
    ]
    if len(layout.main) > 1:
        # The section opens with a summary. If that is empty, the main scopes' opening paragraphs
        # can take its place. `named` puts the scope's name before each of them.
        summary = list(_median_auroc_sentences(layout.by_model))
        section = section_from_parts(title, introduction, subsections, summary=summary, named=True)
    else:
        section = section_from_parts(title, introduction, subsections, summary=None, named=False)
        # The HTML page shows the only main scope unfolded. It comes first in `all_scopes`.
        main_subsection, *other_subsections = section.parts
        unfolded = replace(main_subsection, folded=False)
        section = replace(section, parts=[unfolded, *other_subsections])
    tex_tables = [table for scope in scopes for table in printable_score_tables(scope)]
    return replace(section, tex_tables=tex_tables)


def _introduction(analysis: Analysis, *, omits_plots: bool) -> list[str]:
    """Return the paragraphs that explain how to read the tables of metrics."""
    n_resamples = analysis.layout.all_scopes[0].resamples  # All scopes have the same number.
    paragraphs = [
        "Numbers are in percent. Controlled means measured within ten bins of answers of similar "
        "length. A bin is usable if it has 20 answers or more, both right and wrong. The drop is "
        "raw minus controlled, both on the answers in usable bins. Parentheses hold 95% intervals, "
        f"from {n_resamples:,} bootstrap resamples of the questions."
    ]
    # The paper's numbers are shown only beside answers that were graded by the paper's rule.
    if any(cell.info.rule_in_use == PAPER_RULE for cell in analysis.cells):
        paragraphs.append(
            "Under --grading paper the tables also have the paper's AUROC, raw / controlled. That "
            "is its mean over three large models, four tasks and three seeds, so do not expect the "
            "same numbers from your run."
        )
    if omits_plots:
        max_models, max_scopes = topic.MOST_ILLUSTRATED_MODELS, topic.MOST_ILLUSTRATED
        paragraphs.append(
            f"Plots for each model are drawn for at most {max_models} models "
            f"and {max_scopes} tables. Report on fewer to get all of them."
        )
    return paragraphs


def _scope_subsection(scope: Scope, layout: ScopeLayout, *, with_plots: bool) -> Section:
    """Build a scope's subsection. Only a scope in `layout.main` gets an opening paragraph."""
    plots = _scope_plots(scope, layout) if with_plots else []
    opening_sentences = length_sentences(scope) if scope in layout.main else []
    return Section(
        title=scope.name,
        answer=as_paragraph(opening_sentences),
        text=_why_intervals_are_missing(scope),
        tables=score_tables(scope),
        plots=plots,
    )


def _why_intervals_are_missing(scope: Scope) -> list[str]:
    """Return a sentence for each distinct reason why a metric has a value but no interval."""
    reasons: list[str] = []
    for score, metric in _result_keys(scope.scores, METRICS):
        estimate = scope.estimate(score, metric)
        if math.isnan(estimate.value):
            continue  # `estimate.reason` then explains the missing value, and not the interval.
        if estimate.reason and estimate.reason not in reasons:
            reasons.append(estimate.reason)
    return [f"Some numbers have no interval ({reason})." for reason in reasons]


def _median_auroc_sentences(scopes: list[Scope]) -> Iterator[str]:
    """Yield a sentence on the median AUROC over the scopes, for length and a few other scores."""
    other_scores = ranked_scores(scopes)[:_MAX_SCORES_IN_SUMMARY]  # U-Lens first, never length.
    for score in ["length", *other_scores]:
        measured_scopes = [scope for scope in scopes if _has_auroc(scope, score)]
        if not measured_scopes:
            continue
        raw = [scope.estimate(score, "auroc").value for scope in measured_scopes]
        controlled = [scope.estimate(score, "auroc_lc").value for scope in measured_scopes]
        sentence = (
            f"{score_title(score)} has a median AUROC of {median_and_range(raw)} "
            f"over {count_with_noun(measured_scopes)}"  # Such as "over 6 models".
        )
        has_controlled_median = not math.isnan(median_ignoring_nan(controlled))
        if has_controlled_median:
            sentence += f", and of {median_and_range(controlled)} under length control"
        yield f"{sentence}."


def _has_auroc(scope: Scope, score: str) -> bool:
    return score in scope.scores and not math.isnan(scope.estimate(score, "auroc").value)


def _scope_plots(scope: Scope, layout: ScopeLayout) -> list[Plot]:
    """Draw a scope's plots, skipping any for which the scope has no data."""
    if scope.has_severe_label_bias:  # No score is measured on such labels.
        return []
    plots = [auroc_plot(scope)]
    is_one_model_and_task = scope in layout.tasks
    if is_one_model_and_task:
        plots += [length_plot(scope), deferral_plot(scope)]
    return [plot for plot in plots if plot is not None]


def _topic_on_other_answers(*, layout_name: str, title: str, introduction: str) -> Topic:
    """Define a topic that repeats the tables of metrics under another choice of answers.

    `layout_name` names that choice, as a key of `Analysis.subset_layouts`. A model whose answers
    the choice does not change gets no table.
    """

    def build_section(analysis: Analysis) -> Section:
        tables = _score_tables_by_model(analysis.subset_layouts[layout_name], title_prefix=title)
        return Section(title, text=[introduction], tables=tables)

    return Topic(build_section)


def _score_tables_by_model(layout: ScopeLayout, *, title_prefix: str) -> list[ReportTable]:
    tables = []
    for scope in layout.by_model:
        for table in score_tables(scope):
            tables.append(replace(table, title=f"{title_prefix}, {table.title}"))
    return tables


def _other_rules_section(analysis: Analysis) -> Section:
    """Build the section that repeats the tables of metrics under each rule that is not in use."""
    introduction = (
        "Every result depends on which answers are graded as right, and grading rules make "
        "mistakes. The main table is repeated under each other rule that grades some answer "
        'differently. In a rule\'s reasons, "the gold" is the reference answer.'
    )
    # This section says whether the report's leading comparison keeps its verdict under each rule.
    findings_section = grading.findings_under_other_rules(analysis)
    subsections = list(findings_section.parts)
    for rule, regraded_layout in analysis.by_rule.items():
        title = f"Graded by {rule}"
        tables = _score_tables_by_model(regraded_layout, title_prefix=title)
        if tables:  # The layout is empty if the rule grades no answer differently.
            subsections.append(Section(title, tables=tables, folded=True))
    how_often_rules_agree = grading.agreement_tables(analysis.cells)
    answers_on_which_rules_differ = grading.dispute_tables(analysis.cells)
    return Section(
        title="Does the finding hold under other grading rules?",
        answer=findings_section.answer,
        text=[introduction, *grading.rule_definitions(analysis.cells)],
        tables=how_often_rules_agree + answers_on_which_rules_differ,
        parts=subsections,
    )


def _result_keys(scores: list[str], metrics: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (score, metric) keys of the accuracies, and then of each score's metrics.

    An accuracy belongs to no score, so its key has a placeholder, as in `(ANSWERS, "acc")`.
    """
    accuracy_keys = [(ANSWERS, accuracy) for accuracy in ACCURACIES]
    return accuracy_keys + list(product(scores, metrics))


# The CSV files. Besides the usual `METRICS`, they have these:
# - `RANDOM_AUPRC`: the length-controlled AUPRC that a random score would get.
# - `AUROC_ALL`: the AUROC with the failed answers included, and counted as wrong.
# - `DROPS`: each raw metric minus its length-controlled version.
# The column `n` counts the answers that were measured, and `n_in_bins` those of them in usable
# bins. `n_in_bins` is blank for a raw metric.
_CELL_METRICS = (*METRICS, RANDOM_AUPRC, AUROC_ALL)
_SCOPE_METRICS = (*METRICS, RANDOM_AUPRC, *DROPS, AUROC_ALL)


def _cell_rows(analysis: Analysis) -> Rows:
    """Yield a CSV header, and then a row for each cell, score and metric."""
    yield ["model", "task", "seed", "score", "metric", "value", "low", "high", "n", "n_in_bins"]
    for cell in analysis.cells:
        has_answers = bool(cell.ids)
        if not has_answers:
            continue
        for score, metric in _result_keys(score_names([cell]), _CELL_METRICS):
            # A cell's own value and interval are obtained as an average over that one cell.
            estimate = analysis.layout.estimates.average([cell], score, metric)
            numbers = [*value_and_bounds(estimate), estimate.n, estimate.in_bins]
            yield [cell.model, cell.task, cell.seed, score, metric, *numbers]


def _scope_rows_by_answers(analysis: Analysis) -> Rows:
    """Return the CSV rows of every scope, and then of each model under other choices of answers.

    The column `items` names the choice of answers, such as "unforced". The usual choice is "own":
    each score is measured on all the scored answers that have that score.
    """
    scopes_by_choice = {"own": analysis.layout.all_scopes}
    for layout_name, layout in analysis.subset_layouts.items():
        scopes_by_choice[layout_name] = layout.by_model
    return _scope_rows(scopes_by_choice, choice_column="items")


def _scope_rows_by_rule(analysis: Analysis) -> Rows:
    """Return the CSV rows of each model under each rule that grades some answer differently."""
    scopes_by_rule = {rule: layout.by_model for rule, layout in analysis.by_rule.items()}
    return _scope_rows(scopes_by_rule, choice_column="rule")


def _scope_rows(scopes_by_choice: dict[str, list[Scope]], *, choice_column: str) -> Rows:
    """Yield a CSV header, and then a row for each choice, scope, score and metric.

    A choice, of answers or of grading rule, is named in `choice_column`. The column `sd` is the
    standard deviation over seeds or models, and `cells` is the number of cells that were averaged.
    """
    key_columns = ["model", "task", choice_column, "score", "metric"]
    number_columns = ["value", "low", "high", "sd", "n", "cells"]
    yield [*key_columns, *number_columns, "note", "n_in_bins"]
    for choice, scopes in scopes_by_choice.items():
        for scope in scopes:
            note = _scope_note(scope)
            for score, metric in _result_keys(scope.scores, _SCOPE_METRICS):
                estimate = scope.estimate(score, metric)
                keys = [scope.model, scope.task, choice, score, metric]
                numbers = [*value_and_bounds(estimate), estimate.sd, estimate.n, estimate.n_cells]
                yield [*keys, *numbers, note, estimate.in_bins]


def _scope_note(scope: Scope) -> str:
    """Return why a task is set apart, or else any remarks on the limits of a mean."""
    if scope.why_set_apart:
        return f"Set apart: {scope.why_set_apart}."
    return " ".join(scope.remarks)


# A topic's `results` are its CSV files, by name.
SCORES_AND_LENGTH = Topic(
    _scores_and_length_section, results={"metrics": _cell_rows, "averages": _scope_rows_by_answers}
)
LIKE_FOR_LIKE = _topic_on_other_answers(
    layout_name="like_for_like",
    title="Like for like",
    introduction=(
        "Some scores exist for only some of the answers. Here all are measured on the answers that "
        "have every score."
    ),
)
WITHOUT_FORCED = _topic_on_other_answers(
    layout_name="unforced",
    title="Without forced answers",
    introduction=(
        "think_budget ended the thinking of some answers. Here those are left out, as the paper's "
        "protocol leaves out what hits a budget."
    ),
)
WITH_TRUNCATED = _topic_on_other_answers(
    layout_name="with_truncated",
    title="With truncated answers",
    introduction=(
        "The paper's protocol leaves out truncated and other failed answers. But a built-in "
        "lm-eval task grades them too, and some tasks are meant to end at their token budget. "
        "Here they count, as the task grades them."
    ),
)
OTHER_RULES = Topic(_other_rules_section, results={"rules": _scope_rows_by_rule})
