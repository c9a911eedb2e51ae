"""The order of the report, and the few words that introduce each part."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from lm_eval_uspace.analysis.numbers.analysis import Analysis, Subset
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.read.leaderboard import StockResult
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.report.content import figures, item_grids
from lm_eval_uspace.report.content.budgets import budget_answer, curve_grid
from lm_eval_uspace.report.content.comparison_grids import comparison_grids, random_grids
from lm_eval_uspace.report.content.decisions import INTRODUCTION, decision_answer, decision_grids
from lm_eval_uspace.report.content.document import Document, Section, answers_by_scope
from lm_eval_uspace.report.content.findings import (
    comparison_sentences,
    findings,
    length_sentences,
    lens_sentences,
)
from lm_eval_uspace.report.content.grading import (
    agreement_grids,
    dispute_grids,
    labels_answer,
    rule_definitions,
)
from lm_eval_uspace.report.content.headline import headlines, leads, overview
from lm_eval_uspace.report.content.leaderboard import leaderboard_section
from lm_eval_uspace.report.content.leads import leading_scores
from lm_eval_uspace.report.content.models import paired_section, side_by_side_section
from lm_eval_uspace.report.content.notes import notes
from lm_eval_uspace.report.content.origins import sources, terms
from lm_eval_uspace.report.content.samples import votes_section, within_section
from lm_eval_uspace.report.content.score_grids import paper_grids, score_grids
from lm_eval_uspace.report.content.studies import kinds_section, layers_section, padding_section
from lm_eval_uspace.words import count

# Drawing is slow and the page must stay small, so only this many tables get figures.
MOST_ILLUSTRATED = 24
_LIKE_FOR_LIKE = (
    "Some scores cover only some items. Here every score is on the items that all cover."
)
_WITH_TRUNCATED = (
    "The paper's protocol leaves out unfinished answers, but a stock task judges them like any "
    "other, and some tasks are meant to end at their budget. Here they count, by its verdict."
)
_UNFORCED = (
    "think_budget ended the thinking of some answers. Here those are left out, as the paper's "
    "protocol leaves out what hits a budget."
)


def document(analysis: Analysis, stock: list[StockResult]) -> Document:
    comparisons, paired = _comparisons(analysis), paired_section(analysis.paired)
    models, decisions = side_by_side_section(analysis), _decisions(analysis)
    sections = [
        paired,
        models,
        _scores(analysis),
        _subset("Like for like", _LIKE_FOR_LIKE, analysis.like_for_like),
        _subset("Without forced answers", _UNFORCED, analysis.unforced),
        _subset("With truncated answers", _WITH_TRUNCATED, analysis.with_truncated),
        comparisons,
        decisions,
        within_section(analysis),
        votes_section(analysis, MOST_ILLUSTRATED),
        _lens(analysis),
        kinds_section(analysis, MOST_ILLUSTRATED),
        layers_section(analysis, MOST_ILLUSTRATED),
        padding_section(analysis),
        _labels(analysis),
        _left_out(analysis),
        _budgets(analysis),
    ]
    sections = [s for s in sections if s.grids or s.parts or (s is decisions and s.answer)]
    if stock:
        beside = leaderboard_section(stock, analysis.layout.tasks, analysis.estimates)
        sections.append(replace(beside, in_terminal=True))
    if (runs := _runs(analysis)).grids or runs.parts:
        sections.append(runs)
    for_paper = [
        grid for scope in analysis.layout.every for grid in paper_grids(scope, analysis.estimates)
    ]
    (question, lines), (first, *others) = leads(analysis), analysis.layout.main
    names = leading_scores(first, analysis.estimates)
    return Document(
        question=question,
        leads=lines,
        headlines=headlines(analysis),
        overview=overview(analysis),
        chart=None if others else figures.auroc_chart(first, analysis.estimates, names),
        sources=sources(analysis.cells),
        terms=terms(analysis),
        paper_grids=[*models.grids, *paired.grids, *for_paper, *comparisons.grids],
        findings=findings(analysis),
        notes=notes(analysis),
        sections=sections,
    )


def _answers(analysis: Analysis, sentences: Callable[[Scope], Iterable[str]]) -> list[str]:
    found = answers_by_scope({scope.name: sentences(scope) for scope in analysis.layout.main})
    return found or ["That cannot be said for these answers. The tables say why."]


def _scores(analysis: Analysis) -> Section:
    scopes = analysis.layout.every
    text = [
        "Figures are in percent. Controlled means within ten bins of similar length, and the drop "
        "is raw minus controlled, both on the items in usable bins. Parentheses hold 95% "
        f"intervals from {analysis.estimates.resamples:,} resamples of the items.",
        "Under --grading paper the tables also have the paper's AUROC, raw / controlled: its mean "
        "over three large models, four tasks and three seeds. It is no figure to expect.",
    ]
    if len(scopes) > MOST_ILLUSTRATED:
        text.append(f"Only the first {MOST_ILLUSTRATED} tables have figures.")
    parts = [_scope(scope, analysis, i < MOST_ILLUSTRATED) for i, scope in enumerate(scopes)]
    answer = _answers(analysis, partial(length_sentences, estimates=analysis.estimates))
    return Section("How much of each score is length?", text, parts=parts, answer=answer)


def _scope(scope: Scope, analysis: Analysis, illustrated: bool) -> Section:
    main, estimates = scope in analysis.layout.main, analysis.estimates
    pictures = [figures.raw_against_controlled(scope, estimates)] if illustrated else []
    if illustrated and scope in analysis.layout.tasks:
        pictures += [figures.lengths(scope), figures.handing_over(scope, estimates)]
    grids = score_grids(scope, estimates)
    return Section(scope.name, (), grids, [p for p in pictures if p], folded=not main)


def _subset(title: str, text: str, subset: Subset) -> Section:
    grids = [
        replace(grid, title=f"{title}, {grid.title}")
        for scope in subset.scopes
        for grid in score_grids(scope, subset.estimates)
    ]
    return Section(title, [text], grids)


def _budgets(analysis: Analysis) -> Section:
    text = (
        "The paper's protocol leaves out each answer that hits the token budget. These are the "
        "figures that a smaller budget would have given. For a table of scores, a budget is in the "
        "unit of its length column."
    )
    parts = []
    for number, (scope, curve) in enumerate(analysis.curves.items()):
        picture = figures.by_budget(curve) if number < MOST_ILLUSTRATED else None
        pictures = [picture] if picture else []
        parts.append(Section(scope.name, (), [curve_grid(scope, curve)], pictures, folded=True))
    answer = answers_by_scope({s.name: [budget_answer(own)] for s, own in analysis.curves.items()})
    return Section("What if the budget were smaller?", [text], parts=parts, answer=answer)


def _comparisons(analysis: Analysis) -> Section:
    text = []
    if analysis.comparisons:
        family = analysis.comparisons[0].family
        text = [
            f"{family.about} Items are resampled within each task, in the same way for both "
            f"scores and every seed. The intervals are widened for the "
            f"{count(len(family.pairs), 'comparison')} in a table (Bonferroni). Only one that "
            "excludes 0 is a difference; one that holds 0 leaves the question open."
        ]
    by_scope = grouped(analysis.comparisons, lambda one: one.scope)
    answer = _answers(analysis, lambda scope: comparison_sentences(by_scope.get(scope, [])))
    is_asked = any(one.family.name == "chosen" for one in analysis.comparisons)
    grids = comparison_grids(analysis.comparisons, "Comparisons")
    return Section("Is the difference real?", text, grids, answer=answer, in_terminal=is_asked)


def _decisions(analysis: Analysis) -> Section:
    parts = []
    for number, (scope, one) in enumerate(analysis.decisions.items()):
        drawn = one.reliability if number < MOST_ILLUSTRATED else None
        pictures = [figures.reliability(drawn)] if drawn else []
        parts.append(Section(scope.name, (), decision_grids(scope, one), pictures, folded=True))
    answers = {s.name: [decision_answer(s, one)] for s, one in analysis.decisions.items()}
    parts = [part for part in parts if part.grids]
    heading, answer = "Which answers could be kept?", answers_by_scope(answers)
    return Section(heading, [INTRODUCTION], parts=parts, answer=answer)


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
    heading, texts = (
        "Does the finding survive the labels?",
        [text, *rule_definitions(analysis.cells)],
    )
    return Section(heading, texts, grids, parts=parts, answer=labels_answer(analysis))


def _left_out(analysis: Analysis) -> Section:
    text = (
        "Only scored items enter the paper's metrics. Hitting the token budget is itself a "
        'warning, so the columns "Unscored as wrong" count every answer that was generated. '
        '"All answers" does too, by a stock task\'s own verdict where it has one.'
    )
    grids = [
        item_grids.status_grid(analysis.cells),
        item_grids.length_grid(analysis.cells, analysis.estimates),
    ]
    return Section(
        "What was left out?", [text], grids, answer=[item_grids.left_out_answer(analysis.cells)]
    )


def _runs(analysis: Analysis) -> Section:
    runs = [Section(g.title, grids=[g], folded=True) for g in item_grids.run_grids(analysis.cells)]
    return Section("Settings", grids=item_grids.added_grids(analysis.cells), parts=runs)
