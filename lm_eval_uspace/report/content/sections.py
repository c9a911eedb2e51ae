"""Assemble the report's `Document`: its first screen, and then a section for each of `TOPICS`.

The *first screen* is the summary at the top of the report.
"""

from collections.abc import Sequence

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.report.content import (
    budgets,
    cascade,
    comparison_tables,
    controls,
    decisions,
    doubt_kinds,
    item_tables,
    layer_study,
    leaderboard,
    metrics,
    models,
    padding_study,
    samples,
)
from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.content.headline import headline, overview
from lm_eval_uspace.report.content.leads import (
    compared_scores,
    first_screen_scores,
    how_to_read,
    main_question,
)
from lm_eval_uspace.report.content.many_models import across_models
from lm_eval_uspace.report.content.notes import notes
from lm_eval_uspace.report.content.origins import glossary_terms, source_sentences
from lm_eval_uspace.report.content.plots import auroc_chart
from lm_eval_uspace.report.content.topic import Topic

TOPICS: Sequence[Topic] = (
    models.TWO_MODELS,
    cascade.CASCADE,
    models.SIDE_BY_SIDE,
    metrics.SCORES_AND_LENGTH,
    controls.CONTROLS,
    metrics.LIKE_FOR_LIKE,
    metrics.WITHOUT_FORCED,
    metrics.WITH_TRUNCATED,
    comparison_tables.COMPARISONS,
    comparison_tables.LENS,
    decisions.KEPT_ANSWERS,
    samples.WITHIN_QUESTION,
    samples.VOTES,
    doubt_kinds.KINDS_OF_DOUBT,
    layer_study.LAYER_STUDY,
    padding_study.PADDING_STUDY,
    budgets.BUDGET_CURVE,
    metrics.OTHER_RULES,
    item_tables.LEFT_OUT,
    leaderboard.LEADERBOARD,
    item_tables.SETTINGS,
)
"""The report's topics, in order. A topic that has no results for the inputs gets no section."""


def build_document(analysis: Analysis, *, with_sections: bool = True) -> Document:
    """Build the content of a report.

    With `with_sections=False`, the document has only the first screen, plus the section on
    comparisons if the user passed `--compare`. The figure across models is not drawn. That is
    enough for a printed summary.
    """
    # Each main scope gets a headline on the first screen. These scopes are each model's mean over
    # tasks, any task that is left out of such a mean, and the mean across models.
    main_scopes = analysis.layout.main
    topics = TOPICS
    if not with_sections:
        topics = [comparison_tables.COMPARISONS] if analysis.options.compare else []
    sections = [topic.section(analysis) for topic in topics]
    # With a single scope, the web page shows this chart in place of the table `overview`.
    chart = None
    if len(main_scopes) == 1:
        (scope,) = main_scopes
        named_in_compare_flag = compared_scores(analysis)
        chart = auroc_chart(scope, first_screen_scores(scope, named_in_compare_flag))
    # Notes are warnings for the reader. If many differ only in their model or their numbers, the
    # first few are in `main_notes` and the rest are in `similar_notes`.
    main_notes, similar_notes = notes(analysis)
    return Document(
        question=main_question(analysis),
        how_to_read=how_to_read(analysis),
        headlines=[headline(scope, analysis) for scope in main_scopes],
        across_models=across_models(analysis, with_figure=with_sections),
        overview=overview(analysis),
        chart=chart,
        sources=source_sentences(analysis.table),  # How the answers were made and graded.
        terms=glossary_terms(analysis),
        # These tables are also written as LaTeX, to tables.tex.
        printable_tables=[table for section in sections for table in section.tex_tables],
        notes=main_notes,
        similar_notes=similar_notes,
        sections=[section for section in sections if not section.is_empty],
    )
