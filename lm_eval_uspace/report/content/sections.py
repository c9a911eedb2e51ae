"""Assemble the report's `Document`: the order of its sections, and the text that introduces each.

The other modules of this package supply the sentences, tables and plots. `analysis.layout` lists
the scopes: `tasks` has one for each model and task, `by_model` one for each model, `main` those
that get a headline, and `every` all of them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib import rc_context

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.read.leaderboard import LeaderboardResult
from lm_eval_uspace.report.content import item_tables, topic
from lm_eval_uspace.report.content.budgets import BUDGET_CURVE
from lm_eval_uspace.report.content.comparison_tables import comparison_tables, random_bases_tables
from lm_eval_uspace.report.content.decisions import KEPT_ANSWERS
from lm_eval_uspace.report.content.document import (
    Document,
    Plot,
    ReportTable,
    Section,
    paragraphs_by_scope,
)
from lm_eval_uspace.report.content.drawing import STYLE
from lm_eval_uspace.report.content.findings import (
    comparison_sentences,
    length_sentences,
    lens_sentences,
)
from lm_eval_uspace.report.content.grading import (
    agreement_tables,
    dispute_tables,
    other_rules_answer,
    rule_definitions,
)
from lm_eval_uspace.report.content.headline import headline, overview
from lm_eval_uspace.report.content.leaderboard import leaderboard_section
from lm_eval_uspace.report.content.leads import leading_scores
from lm_eval_uspace.report.content.models import paired_section, side_by_side_section
from lm_eval_uspace.report.content.notes import notes
from lm_eval_uspace.report.content.origins import sources, terms
from lm_eval_uspace.report.content.plots import auroc_chart, auroc_plot, deferral_plot, length_plot
from lm_eval_uspace.report.content.samples import VOTES, WITHIN_QUESTION
from lm_eval_uspace.report.content.score_tables import paper_tables, score_tables
from lm_eval_uspace.report.content.studies import KINDS_OF_DOUBT, LAYER_STUDY, PADDING_STUDY
from lm_eval_uspace.report.content.topic import Topic
from lm_eval_uspace.utils.formatting import counted
from lm_eval_uspace.utils.grouping import group_by

# The sections that ask one question of each model and task, in the report's order.
TOPICS: Sequence[Topic[Any]] = (
    KEPT_ANSWERS,
    WITHIN_QUESTION,
    VOTES,
    KINDS_OF_DOUBT,
    LAYER_STUDY,
    PADDING_STUDY,
    BUDGET_CURVE,
)
# The title and introduction of each section that repeats the main tables on other answers.
# The keys are those of `analysis.subsets`.
_SUBSETS = {
    "like_for_like": (
        "Like for like",
        "Some scores cover only some items. Here every score is on the items that all cover.",
    ),
    "unforced": (
        "Without forced answers",
        "think_budget ended the thinking of some answers. Here those are left out, as the paper's "
        "protocol leaves out what hits a budget.",
    ),
    "with_truncated": (
        "With truncated answers",
        "The paper's protocol leaves out unfinished answers, but a stock task judges them like any "
        "other, and some tasks are meant to end at their budget. Here they count, by its verdict.",
    ),
}


@rc_context(STYLE)
def build_document(analysis: Analysis, leaderboard: list[LeaderboardResult]) -> Document:
    """Build the whole content of a report.

    Args:
        analysis: All the numbers.
        leaderboard: Results of built-in lm-eval tasks to set beside ours. It can be empty.
    """
    layout = analysis.layout
    comparisons = _comparisons_section(analysis)
    paired = paired_section(analysis.paired)
    side_by_side = side_by_side_section(analysis)

    sections = [paired, side_by_side, _scores_section(analysis)]
    for name, subset in analysis.subsets.items():
        title, introduction = _SUBSETS[name]
        sections.append(Section(title, [introduction], _subset_tables(title, subset)))
    sections += [comparisons, _lens_section(analysis)]
    sections += [entry.section(analysis) for entry in TOPICS]
    sections += [_grading_section(analysis), _left_out_section(analysis)]
    sections = [section for section in sections if section.tables or section.parts]
    if leaderboard:  # This section is shown even without a table, since its text says why.
        sections.append(leaderboard_section(leaderboard, layout.tasks))
    settings = _settings_section(analysis)
    if settings.tables or settings.parts:
        sections.append(settings)

    printable_tables = [*side_by_side.tables, *paired.tables]
    for scope in layout.every:
        printable_tables += paper_tables(scope)
    printable_tables += comparisons.tables

    chart = None
    if len(layout.main) == 1:
        chart = auroc_chart(layout.main[0], leading_scores(layout.main[0]))
    subject = "U-Lens" if analysis.against_length else "the best score"
    return Document(
        question=f"Does {subject} beat length?",
        headlines=[headline(scope, analysis) for scope in layout.main],
        overview=overview(analysis),
        chart=chart,
        sources=sources(analysis.cells),
        terms=terms(analysis),
        printable_tables=printable_tables,
        notes=notes(analysis),
        sections=sections,
    )


def _answer(analysis: Analysis, sentences: Callable[[Scope], Iterable[str]]) -> list[str]:
    """Answer a section's question, given a function that returns one scope's sentences."""
    by_scope = {scope.name: sentences(scope) for scope in analysis.layout.main}
    paragraphs = paragraphs_by_scope(by_scope, named=len(by_scope) > 1)
    return paragraphs or ["That cannot be said for these answers. The tables say why."]


def _scores_section(analysis: Analysis) -> Section:
    """Build the main section, with a subsection of tables and plots for each scope."""
    layout = analysis.layout
    scopes = layout.every
    text = [
        "Figures are in percent. Controlled means within ten bins of similar length, and the drop "
        "is raw minus controlled, both on the items in usable bins. Parentheses hold 95% "
        f"intervals from {scopes[0].resamples:,} resamples of the items.",
        "Under --grading paper the tables also have the paper's AUROC, raw / controlled: its mean "
        "over three large models, four tasks and three seeds. It is no figure to expect.",
    ]
    if len(scopes) > topic.MOST_ILLUSTRATED:
        text.append(f"Only the first {topic.MOST_ILLUSTRATED} tables have figures.")
    parts = []
    for index, scope in enumerate(scopes):
        plots = _scope_plots(scope, layout) if index < topic.MOST_ILLUSTRATED else []
        folded = scope not in layout.main
        parts.append(Section(scope.name, tables=score_tables(scope), plots=plots, folded=folded))
    answer = _answer(analysis, length_sentences)
    return Section("How much of each score is length?", text, parts=parts, answer=answer)


def _scope_plots(scope: Scope, layout: ScopeLayout) -> list[Plot]:
    """Draw a scope's plots. A mean over tasks or models gets only that of AUROC."""
    plots = [auroc_plot(scope)]
    if scope in layout.tasks:
        plots += [length_plot(scope), deferral_plot(scope)]
    return [plot for plot in plots if plot is not None]


def _subset_tables(title: str, subset: ScopeLayout) -> list[ReportTable]:
    """Return each model's main tables for other answers or verdicts, with `title` before theirs."""
    tables = []
    for scope in subset.by_model:
        for table in score_tables(scope):
            tables.append(replace(table, title=f"{title}, {table.title}"))
    return tables


def _comparisons_section(analysis: Analysis) -> Section:
    """Build the section of paired comparisons between scores."""
    comparisons = analysis.comparisons
    text = []
    if comparisons:
        family = comparisons[0].family
        text.append(
            f"{family.about} Items are resampled within each task, in the same way for both "
            "scores and every seed. The intervals are widened for the "
            f"{counted(len(family.pairs), 'comparison')} in a table (Bonferroni). Only one that "
            "excludes 0 is a difference; one that holds 0 leaves the question open."
        )
    by_scope = group_by(comparisons, lambda comparison: comparison.scope)
    chosen_by_user = any(comparison.family.name == "chosen" for comparison in comparisons)
    return Section(
        "Is the difference real?",
        text=text,
        answer=_answer(analysis, lambda scope: comparison_sentences(by_scope.get(scope, []))),
        tables=comparison_tables(comparisons, "Comparisons"),
        in_terminal=chosen_by_user,
    )


def _lens_section(analysis: Analysis) -> Section:
    """Build the section that compares scores with and without the lens, and with random bases."""
    text = [analysis.lens[0].family.about] if analysis.lens else []
    tables = comparison_tables(analysis.lens, "With and without the lens")
    tables += random_bases_tables(analysis.among_random)
    answer = _answer(analysis, partial(lens_sentences, analysis=analysis))
    return Section("Does the lens add anything?", text, tables, answer=answer)


def _grading_section(analysis: Analysis) -> Section:
    """Build the section that repeats the main tables under the other grading rules."""
    introduction = (
        "Every figure is measured against verdicts, and those can err. The main table is given "
        "again under each other rule that changes a verdict."
    )
    parts = []
    for rule, regraded in analysis.by_rule.items():
        title = f"Graded by {rule}"
        tables = _subset_tables(title, regraded)
        if tables:
            parts.append(Section(title, tables=tables, folded=True))
    return Section(
        "Does the finding survive the labels?",
        text=[introduction, *rule_definitions(analysis.cells)],
        tables=agreement_tables(analysis.cells) + dispute_tables(analysis.cells),
        parts=parts,
        answer=other_rules_answer(analysis),
    )


def _left_out_section(analysis: Analysis) -> Section:
    """Build the section on the answers that were not scored."""
    introduction = (
        "Only scored items enter the paper's metrics. Hitting the token budget is itself a "
        'warning, so the columns "Unscored as wrong" count every answer that was generated. '
        '"All answers" does too, by a stock task\'s own verdict where it has one.'
    )
    tables = [
        item_tables.status_table(analysis.cells),
        item_tables.length_table(analysis.cells, analysis.layout.estimates),
    ]
    answer = [item_tables.left_out_answer(analysis.cells)]
    return Section("What was left out?", [introduction], tables, answer=answer)


def _settings_section(analysis: Analysis) -> Section:
    """Build the section with the settings of each run and of each added score."""
    parts = [
        Section(table.title, tables=[table], folded=True)
        for table in item_tables.run_tables(analysis.cells)
    ]
    return Section("Settings", tables=item_tables.added_score_tables(analysis.cells), parts=parts)
