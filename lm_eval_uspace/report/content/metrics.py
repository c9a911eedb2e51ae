"""The topics that show every score's metrics.

The main topic asks how much of each score's performance is explained by answer length. The other
topics repeat its tables on other sets of answers, and under the other grading rules. Each `Topic`,
at the end of this file, has a function that builds its section, and one for each of its CSV files.

A `Section` has a title, which is usually a question. Its `answer` is the opening paragraphs that
state the finding, its `text` introduces the tables, and its `parts` are subsections.

A `ScopeLayout` lists the report's scopes in several ways:

- `tasks` has a scope for each model and task.
- `by_model` has each model's mean over its tasks, plus any task that is left out of that mean.
- `main` is `by_model` followed by the mean across models.
- `all_scopes` is `main` followed by the remaining `tasks`.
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
    section_from_parts,
    value_and_bounds,
)
from lm_eval_uspace.report.glossary import score_title

# The summary over several models has a sentence on length, and on this many other scores.
_MOST_SUMMARISED_SCORES = 3


def _scores_section(analysis: Analysis) -> Section:
    """Build the main section, with a subsection of tables and plots for each scope."""
    layout = analysis.layout
    scopes = layout.all_scopes
    n_resamples = scopes[0].resamples  # It is the same for every scope.
    text = [
        "Numbers are in percent. Controlled means measured within ten bins of answers of similar "
        "length. A bin is usable if it has 20 answers or more, both right and wrong. The drop is "
        "raw minus controlled, both on the answers in usable bins. Parentheses hold 95% intervals, "
        f"from {n_resamples:,} bootstrap resamples of the questions."
    ]
    if any(cell.info.rule_in_use == PAPER_RULE for cell in analysis.cells):
        text.append(
            "Under --grading paper the tables also have the paper's AUROC, raw / controlled. That "
            "is its mean over three large models, four tasks and three seeds, so do not expect the "
            "same numbers from your run."
        )
    plotted_scopes = topic.scopes_with_plots(analysis, scopes)
    if len(plotted_scopes) < len(scopes):
        text.append(
            f"Plots for each model are drawn for at most {topic.MOST_ILLUSTRATED_MODELS} models "
            f"and {topic.MOST_ILLUSTRATED} tables. Report on fewer to get all of them."
        )
    parts = []
    tex_tables = []
    for scope in scopes:
        plots = _scope_plots(scope, layout) if scope in plotted_scopes else []
        finding = as_paragraph(length_sentences(scope)) if scope in layout.main else []
        part = Section(
            scope.name,
            text=_why_intervals_are_withheld(scope),
            tables=score_tables(scope),
            plots=plots,
            answer=finding,
        )
        parts.append(part)
        tex_tables += printable_score_tables(scope)
    title = "How much of each score is length?"
    # The section opens with `summary`, or with the parts' findings if `summary` is empty or None.
    # With `named=True`, each of these findings starts with the name of its scope.
    if len(layout.main) > 1:
        summary = list(_length_summary(layout.by_model))
        section = section_from_parts(title, text, parts, summary, named=True)
    else:
        section = section_from_parts(title, text, parts, summary=None, named=False)
        # The HTML page shows subsections collapsed ("folded"). Expand the first subsection,
        # which belongs to the only main scope.
        main_part, *task_parts = section.parts
        section = replace(section, parts=[replace(main_part, folded=False), *task_parts])
    return replace(section, tex_tables=tex_tables)


def _why_intervals_are_withheld(scope: Scope) -> list[str]:
    """Return a sentence for each distinct reason why a number of this scope has no interval."""
    sentences = []
    for score, metric in _score_metric_pairs(scope.scores, METRICS):
        estimate = scope.estimate(score, metric)
        # `reason` says why either the value or only its interval is missing.
        has_value = not math.isnan(estimate.value)
        if estimate.reason and has_value:
            sentences.append(f"Some numbers have no interval ({estimate.reason}).")
    return list(dict.fromkeys(sentences))


def _length_summary(scopes: list[Scope]) -> Iterator[str]:
    """Give the median AUROC of length and of the leading scores, raw and length-controlled."""
    for name in ["length", *ranked_scores(scopes)[:_MOST_SUMMARISED_SCORES]]:
        scopes_with_auroc = []
        for scope in scopes:
            if name in scope.scores and not math.isnan(scope.estimate(name, "auroc").value):
                scopes_with_auroc.append(scope)
        if not scopes_with_auroc:
            continue
        raw = median_and_range([scope.estimate(name, "auroc").value for scope in scopes_with_auroc])
        controlled = [scope.estimate(name, "auroc_lc").value for scope in scopes_with_auroc]
        model_count = count_with_noun(scopes_with_auroc)  # Such as "6 models".
        sentence = f"{score_title(name)} has a median AUROC of {raw} over {model_count}"
        if not math.isnan(median_ignoring_nan(controlled)):
            sentence += f", and of {median_and_range(controlled)} under length control"
        yield f"{sentence}."


def _scope_plots(scope: Scope, layout: ScopeLayout) -> list[Plot]:
    """Draw a scope's plots. A mean over tasks or models gets only the AUROC plot."""
    # If the labelled answers are not a random sample, the report computes no metrics to plot.
    if scope.has_severe_label_bias:
        return []
    plots = [auroc_plot(scope)]
    if scope in layout.tasks:
        plots += [length_plot(scope), deferral_plot(scope)]
    return [plot for plot in plots if plot is not None]


def _subset_topic(*, subset: str, title: str, introduction: str) -> Topic:
    """Define a topic that repeats the main tables on another subset of the answers.

    `subset` is a key of `Analysis.subset_layouts`. A model gets no table if that subset has the
    same answers as the model's main table. A section without tables is not shown.
    """

    def section(analysis: Analysis) -> Section:
        tables = _repeated_tables(title, analysis.subset_layouts[subset])
        return Section(title, text=[introduction], tables=tables)

    return Topic(section)


def _repeated_tables(title: str, layout: ScopeLayout) -> list[ReportTable]:
    """Return each model's score tables for this layout, with `title` as a prefix to each title."""
    tables = []
    for scope in layout.by_model:
        for table in score_tables(scope):
            tables.append(replace(table, title=f"{title}, {table.title}"))
    return tables


def _other_rules_section(analysis: Analysis) -> Section:
    """Build the section that repeats the main tables under the other grading rules."""
    introduction = (
        "Every result depends on which answers are graded as right, and grading rules make "
        "mistakes. The main table is repeated under each other rule that grades some answer "
        "differently."
    )
    # `findings` is a `Section` that says whether the report's main verdict depends on the rule.
    findings = grading.findings_under_other_rules(analysis)
    parts = list(findings.parts)
    for rule, regraded_layout in analysis.by_rule.items():
        title = f"Graded by {rule}"
        tables = _repeated_tables(title, regraded_layout)
        if tables:  # There are none if this rule changes no answer's verdict.
            parts.append(Section(title, tables=tables, folded=True))
    agreement_tables = grading.agreement_tables(analysis.cells)
    # These tables quote each rule's reason for its verdict, such as "42 equals the gold".
    dispute_tables = grading.dispute_tables(analysis.cells)
    dispute_legend = 'In a rule\'s reasons, "the gold" is the reference answer.'
    return Section(
        "Does the finding hold under other grading rules?",
        text=[f"{introduction} {dispute_legend}", *grading.rule_definitions(analysis.cells)],
        tables=agreement_tables + dispute_tables,
        parts=parts,
        answer=findings.answer,
    )


def _score_metric_pairs(names: list[str], metrics: Sequence[str]) -> list[tuple[str, str]]:
    """Return (score, metric) pairs: first the accuracies, then the metrics of each named score."""
    # An accuracy belongs to no score, so the placeholder `ANSWERS` stands for the score's name.
    accuracies = [(ANSWERS, metric) for metric in ACCURACIES]
    return accuracies + list(product(names, metrics))


def _metric_rows(analysis: Analysis) -> Rows:
    """Yield a CSV header, and then a row for each cell, score and metric.

    `n_in_bins` counts the answers in usable length bins. It is blank for a raw metric.
    """
    yield ["model", "task", "seed", "score", "metric", "value", "low", "high", "n", "n_in_bins"]
    # `RANDOM_AUPRC` is a random score's length-controlled AUPRC. `AUROC_ALL` is the AUROC with
    # failed answers counted as wrong.
    metrics = (*METRICS, RANDOM_AUPRC, AUROC_ALL)
    for cell in analysis.cells:
        if not cell.ids:  # The cell has no answers.
            continue
        for score, metric in _score_metric_pairs(score_names([cell]), metrics):
            # The average over a single cell is that cell's own estimate.
            estimate = analysis.layout.estimates.average([cell], score, metric)
            numbers = [*value_and_bounds(estimate), estimate.n, estimate.in_bins]
            yield [cell.model, cell.task, cell.seed, score, metric, *numbers]


def _average_rows(analysis: Analysis) -> Rows:
    """Yield every scope's averages, and then each model's averages on each subset of the answers.

    The column `items` says which answers a row is measured on. It is `own` for the main tables,
    where each score is measured on the answers that have it. Otherwise it is the `subset` of a
    topic that `_subset_topic` defines.
    """
    groups = {"own": analysis.layout.all_scopes}
    for name, layout in analysis.subset_layouts.items():
        groups[name] = layout.by_model
    return _scope_rows("items", groups)


def _rule_rows(analysis: Analysis) -> Rows:
    """Yield each model's averages under each other grading rule."""
    groups = {rule: layout.by_model for rule, layout in analysis.by_rule.items()}
    return _scope_rows("rule", groups)


def _scope_rows(group_column: str, groups: dict[str, list[Scope]]) -> Rows:
    """Yield every metric of some groups of scopes, with the group's name in `group_column`."""
    header = f"model,task,{group_column},score,metric,value,low,high,sd,n,cells,note,n_in_bins"
    yield header.split(",")
    # Each of the `DROPS` is a raw metric minus its length-controlled version.
    metrics = (*METRICS, RANDOM_AUPRC, *DROPS, AUROC_ALL)
    for group, scopes in groups.items():
        for scope in scopes:
            if scope.why_set_apart:  # The reason why this task is left out of its model's mean.
                note = f"Set apart: {scope.why_set_apart}."
            else:
                note = " ".join(scope.remarks)
            for score, metric in _score_metric_pairs(scope.scores, metrics):
                estimate = scope.estimate(score, metric)
                names = [scope.model, scope.task, group, score, metric]
                numbers = [*value_and_bounds(estimate), estimate.sd, estimate.n, estimate.n_cells]
                yield [*names, *numbers, note, estimate.in_bins]


SCORES_AND_LENGTH = Topic(
    _scores_section, results={"metrics": _metric_rows, "averages": _average_rows}
)
LIKE_FOR_LIKE = _subset_topic(
    subset="like_for_like",
    title="Like for like",
    introduction=(
        "Some scores exist for only some of the answers. Here all are measured on the answers that "
        "have every score."
    ),
)
WITHOUT_FORCED = _subset_topic(
    subset="unforced",
    title="Without forced answers",
    introduction=(
        "think_budget ended the thinking of some answers. Here those are left out, as the paper's "
        "protocol leaves out what hits a budget."
    ),
)
WITH_TRUNCATED = _subset_topic(
    subset="with_truncated",
    title="With truncated answers",
    introduction=(
        "The paper's protocol leaves out truncated and other failed answers. But a built-in "
        "lm-eval task grades them too, and some tasks are meant to end at their token budget. "
        "Here they count, as the task grades them."
    ),
)
OTHER_RULES = Topic(_other_rules_section, results={"rules": _rule_rows})
