"""The order of the report, and the few words that introduce each part."""

from dataclasses import replace

from lm_eval_uspace.analysis.numbers.analysis import Analysis, Subset
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.read.leaderboard import StockResult
from lm_eval_uspace.report.content import figures, item_grids
from lm_eval_uspace.report.content.budgets import curve_grid
from lm_eval_uspace.report.content.comparison_grids import comparison_grids, random_grids
from lm_eval_uspace.report.content.decisions import INTRODUCTION, decision_grids
from lm_eval_uspace.report.content.document import Document, Section
from lm_eval_uspace.report.content.findings import findings
from lm_eval_uspace.report.content.grading import agreement_grids, dispute_grids
from lm_eval_uspace.report.content.headline import headlines
from lm_eval_uspace.report.content.leaderboard import leaderboard_section
from lm_eval_uspace.report.content.notes import notes
from lm_eval_uspace.report.content.origins import sources, terms
from lm_eval_uspace.report.content.score_grids import paper_grids, score_grids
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
    beside = (
        [leaderboard_section(stock, analysis.layout.tasks, analysis.estimates)] if stock else []
    )
    comparisons = _comparisons(analysis)
    sections = [
        _scores(analysis),
        _subset("Like for like", _LIKE_FOR_LIKE, analysis.like_for_like),
        _subset("Without forced answers", _UNFORCED, analysis.unforced),
        _subset("With truncated answers", _WITH_TRUNCATED, analysis.with_truncated),
        comparisons,
        _decisions(analysis),
        _lens(analysis),
        _labels(analysis),
        _left_out(analysis),
        _budgets(analysis),
        *beside,
        _runs(analysis),
    ]
    filled = [
        section for section in sections if section.grids or section.parts or section in beside
    ]
    for_paper = [
        grid for scope in analysis.layout.every for grid in paper_grids(scope, analysis.estimates)
    ]
    return Document(
        headlines=headlines(analysis),
        sources=sources(analysis.cells),
        terms=terms(analysis),
        paper_grids=[*for_paper, *comparisons.grids],
        findings=findings(analysis),
        notes=notes(analysis),
        sections=filled,
    )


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
    return Section("How much of each score is length?", text, parts=parts)


def _scope(scope: Scope, analysis: Analysis, illustrated: bool) -> Section:
    main, estimates = scope in analysis.layout.main, analysis.estimates
    pictures = [figures.raw_against_controlled(scope, estimates)] if illustrated else []
    if illustrated and scope in analysis.layout.tasks:
        pictures += [figures.lengths(scope), figures.handing_over(scope, estimates)]
    grids = score_grids(scope, estimates, in_terminal=main)
    return Section(scope.name, (), grids, [p for p in pictures if p], folded=not main)


def _subset(title: str, text: str, subset: Subset) -> Section:
    grids = [
        replace(grid, title=f"{title}, {grid.title}", in_terminal=number == 0)
        for scope in subset.scopes
        for number, grid in enumerate(score_grids(scope, subset.estimates, in_terminal=True))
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
        pictures = [figures.by_budget(curve)] if number < MOST_ILLUSTRATED else []
        parts.append(Section(scope.name, (), [curve_grid(scope, curve)], pictures, folded=True))
    return Section("What if the budget were smaller?", [text], parts=parts)


def _comparisons(analysis: Analysis) -> Section:
    text = []
    if analysis.comparisons:
        family = analysis.comparisons[0].family
        text = [
            f"{family.about} Items are resampled within each task, in the same way for both "
            f"scores and every seed. The level is Bonferroni's for "
            f"{count(len(family.pairs), 'comparison')} within one table. Only an interval that "
            "excludes 0 is a difference; one that holds 0 leaves the question open."
        ]
    grids = comparison_grids(analysis.comparisons, "Comparisons", in_terminal=True)
    return Section("Is the difference real?", text, grids)


def _decisions(analysis: Analysis) -> Section:
    parts = []
    for number, (scope, one) in enumerate(analysis.decisions.items()):
        drawn = one.reliability if number < MOST_ILLUSTRATED else None
        pictures = [figures.reliability(drawn)] if drawn else []
        parts.append(Section(scope.name, (), decision_grids(scope, one), pictures, folded=True))
    return Section("Which answers could be kept?", [INTRODUCTION], parts=parts)


def _lens(analysis: Analysis) -> Section:
    text = [analysis.lens[0].family.about] if analysis.lens else []
    grids = comparison_grids(analysis.lens, "With and without the lens", in_terminal=False)
    return Section("Does the lens add anything?", text, grids + random_grids(analysis.among_random))


def _labels(analysis: Analysis) -> Section:
    text = (
        "Every figure is measured against verdicts, and those can err. The main table is given "
        "again under each other rule that changes a verdict."
    )
    parts = [_subset(f"Graded by {rule}", "", subset) for rule, subset in analysis.by_rule.items()]
    parts = [
        Section(part.title, grids=[replace(g, in_terminal=False) for g in part.grids], folded=True)
        for part in parts
        if part.grids
    ]
    grids = agreement_grids(analysis.cells) + dispute_grids(analysis.cells)
    return Section("Does the finding survive the labels?", [text], grids, parts=parts)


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
    return Section("What was left out?", [text], grids)


def _runs(analysis: Analysis) -> Section:
    runs = [Section(g.title, grids=[g], folded=True) for g in item_grids.run_grids(analysis.cells)]
    return Section("Settings", grids=item_grids.added_grids(analysis.cells), parts=runs)
