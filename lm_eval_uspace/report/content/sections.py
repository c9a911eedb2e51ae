"""The order of the report, and the few words that introduce each part."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib import rc_context

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.read.leaderboard import LeaderboardResult
from lm_eval_uspace.report.content import figures, item_tables, topic
from lm_eval_uspace.report.content.budgets import BUDGET_CURVE
from lm_eval_uspace.report.content.comparison_tables import comparison_grids, random_grids
from lm_eval_uspace.report.content.decisions import KEEPING
from lm_eval_uspace.report.content.document import Document, Section, answers_by_scope
from lm_eval_uspace.report.content.drawing import STYLE
from lm_eval_uspace.report.content.findings import (
    comparison_sentences,
    length_sentences,
    lens_sentences,
)
from lm_eval_uspace.report.content.grading import (
    agreement_grids,
    dispute_grids,
    labels_answer,
    rule_definitions,
)
from lm_eval_uspace.report.content.headline import headline, overview
from lm_eval_uspace.report.content.leaderboard import leaderboard_section
from lm_eval_uspace.report.content.leads import leading_scores
from lm_eval_uspace.report.content.models import paired_section, side_by_side_section
from lm_eval_uspace.report.content.notes import notes
from lm_eval_uspace.report.content.origins import sources, terms
from lm_eval_uspace.report.content.samples import VOTES, WITHIN
from lm_eval_uspace.report.content.score_tables import paper_grids, score_grids
from lm_eval_uspace.report.content.studies import KINDS_OF_DOUBT, LAYER_STUDY, PADDING_STUDY
from lm_eval_uspace.report.content.topic import Topic
from lm_eval_uspace.utils.formatting import counted
from lm_eval_uspace.utils.grouping import group_by

TOPICS: Sequence[Topic[Any]] = (
    KEEPING, WITHIN, VOTES, KINDS_OF_DOUBT, LAYER_STUDY, PADDING_STUDY, BUDGET_CURVE,
)  # fmt: skip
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
def document(analysis: Analysis, stock: list[LeaderboardResult]) -> Document:
    comparisons, paired = _comparisons(analysis), paired_section(analysis.paired)
    layout, models = analysis.layout, side_by_side_section(analysis)
    subsets = [_subset(*_SUBSETS[name], own) for name, own in analysis.subsets.items()]
    sections = [paired, models, _scores(analysis), *subsets, comparisons, _lens(analysis)]
    sections += [one.section(analysis) for one in TOPICS]
    sections += [_labels(analysis), _left_out(analysis)]
    sections = [section for section in sections if section.grids or section.parts]
    if stock:
        beside = leaderboard_section(stock, layout.tasks)
        sections.append(replace(beside, in_terminal=True))
    if (runs := _runs(analysis)).grids or runs.parts:
        sections.append(runs)
    for_paper = [grid for scope in layout.every for grid in paper_grids(scope)]
    first, *others = layout.main
    return Document(
        question=f"Does {'U-Lens' if analysis.against_length else 'the best score'} beat length?",
        headlines=[headline(scope, analysis) for scope in layout.main],
        overview=overview(analysis),
        chart=None if others else figures.auroc_chart(first, leading_scores(first)),
        sources=sources(analysis.cells),
        terms=terms(analysis),
        paper_grids=[*models.grids, *paired.grids, *for_paper, *comparisons.grids],
        notes=notes(analysis),
        sections=sections,
    )


def _answers(analysis: Analysis, sentences: Callable[[Scope], Iterable[str]]) -> list[str]:
    by_scope = {scope.name: sentences(scope) for scope in analysis.layout.main}
    found = answers_by_scope(by_scope, named=len(by_scope) > 1)
    return found or ["That cannot be said for these answers. The tables say why."]


def _scores(analysis: Analysis) -> Section:
    scopes = analysis.layout.every
    text = [
        "Figures are in percent. Controlled means within ten bins of similar length, and the drop "
        "is raw minus controlled, both on the items in usable bins. Parentheses hold 95% "
        f"intervals from {scopes[0].resamples:,} resamples of the items.",
        "Under --grading paper the tables also have the paper's AUROC, raw / controlled: its mean "
        "over three large models, four tasks and three seeds. It is no figure to expect.",
    ]
    if len(scopes) > topic.MOST_ILLUSTRATED:
        text.append(f"Only the first {topic.MOST_ILLUSTRATED} tables have figures.")
    parts = [_scope(scope, analysis, i < topic.MOST_ILLUSTRATED) for i, scope in enumerate(scopes)]
    answer = _answers(analysis, length_sentences)
    return Section("How much of each score is length?", text, parts=parts, answer=answer)


def _scope(scope: Scope, analysis: Analysis, illustrated: bool) -> Section:
    main = scope in analysis.layout.main
    pictures = [figures.raw_against_controlled(scope)] if illustrated else []
    if illustrated and scope in analysis.layout.tasks:
        pictures += [figures.lengths(scope), figures.handing_over(scope)]
    grids = score_grids(scope)
    return Section(scope.name, (), grids, [p for p in pictures if p], folded=not main)


def _subset(title: str, text: str, subset: ScopeLayout) -> Section:
    grids = [
        replace(grid, title=f"{title}, {grid.title}")
        for scope in subset.by_model
        for grid in score_grids(scope)
    ]
    return Section(title, [text], grids)


def _comparisons(analysis: Analysis) -> Section:
    text = []
    if analysis.comparisons:
        family = analysis.comparisons[0].family
        text = [
            f"{family.about} Items are resampled within each task, in the same way for both "
            f"scores and every seed. The intervals are widened for the "
            f"{counted(len(family.pairs), 'comparison')} in a table (Bonferroni). Only one that "
            "excludes 0 is a difference; one that holds 0 leaves the question open."
        ]
    by_scope = group_by(analysis.comparisons, lambda one: one.scope)
    answer = _answers(analysis, lambda scope: comparison_sentences(by_scope.get(scope, [])))
    is_asked = any(one.family.name == "chosen" for one in analysis.comparisons)
    grids = comparison_grids(analysis.comparisons, "Comparisons")
    return Section("Is the difference real?", text, grids, answer=answer, in_terminal=is_asked)


def _lens(analysis: Analysis) -> Section:
    text = [analysis.lens[0].family.about] if analysis.lens else []
    grids = comparison_grids(analysis.lens, "With and without the lens")
    grids += random_grids(analysis.among_random)
    answer = _answers(analysis, partial(lens_sentences, analysis=analysis))
    return Section("Does the lens add anything?", text, grids, answer=answer)


def _labels(analysis: Analysis) -> Section:
    text = (
        "Every figure is measured against verdicts, and those can err. The main table is given "
        "again under each other rule that changes a verdict."
    )
    parts = [_subset(f"Graded by {rule}", "", subset) for rule, subset in analysis.by_rule.items()]
    parts = [Section(part.title, grids=part.grids, folded=True) for part in parts if part.grids]
    grids = agreement_grids(analysis.cells) + dispute_grids(analysis.cells)
    heading = "Does the finding survive the labels?"
    texts = [text, *rule_definitions(analysis.cells)]
    return Section(heading, texts, grids, parts=parts, answer=labels_answer(analysis))


def _left_out(analysis: Analysis) -> Section:
    text = (
        "Only scored items enter the paper's metrics. Hitting the token budget is itself a "
        'warning, so the columns "Unscored as wrong" count every answer that was generated. '
        '"All answers" does too, by a stock task\'s own verdict where it has one.'
    )
    grids = [
        item_tables.status_grid(analysis.cells),
        item_tables.length_grid(analysis.cells, analysis.layout.estimates),
    ]
    return Section(
        "What was left out?", [text], grids, answer=[item_tables.left_out_answer(analysis.cells)]
    )


def _runs(analysis: Analysis) -> Section:
    runs = [Section(g.title, grids=[g], folded=True) for g in item_tables.run_grids(analysis.cells)]
    return Section("Settings", grids=item_tables.added_grids(analysis.cells), parts=runs)
