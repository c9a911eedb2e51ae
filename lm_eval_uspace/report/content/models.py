"""Several models: side by side on each task, and two of them paired."""

import math
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS
from lm_eval_uspace.analysis.numbers.paired import ANCHOR_RATE, MEAN_LENGTH, ModelComparison
from lm_eval_uspace.analysis.scored import score_names
from lm_eval_uspace.analysis.stats.arrays import BALANCED
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import (
    ReportTable,
    Section,
    TableEntry,
    answers_by_scope,
    interval_entry,
)
from lm_eval_uspace.report.content.leads import MOST_MODELS, side_by_side
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import counted, interval_bounds, metric_name, percent
from lm_eval_uspace.utils.grouping import group_by

_CAPTION = (
    "Accuracy, and each score's AUROC, raw / length-controlled, in percent and each on its own "
    "answers. --compare-models A:B tests the differences between two models."
)
_OF_PAIRS = (
    "Both are measured on the items that both have, and resampled together. Accuracy and the "
    "scores are on the answers that are scored in both. The intervals are at 95% each, so among "
    "many some exclude 0 by chance. This part is ours, and not the paper's."
)
_OF_ANSWERS = {
    "acc": ("Accuracy (%)", 100),
    "acc_all": ("Accuracy, unscored as wrong (%)", 100),
    MEAN_LENGTH: ("Mean length", 1),
    ANCHOR_RATE: ("Words of doubt in 1,000 words", 1000),
}
# With fewer, a bootstrap interval is far too narrow.
_FEWEST_ITEMS = 10
_METRICS = ("auroc", "auroc_lc", BALANCED)


def side_by_side_section(analysis: Analysis) -> Section:
    grids = []
    for task, scopes in group_by(analysis.layout.tasks, lambda scope: scope.task).items():
        if scopes[1:]:
            names = score_names(cell for scope in scopes for cell in scope.cells)
            grid = side_by_side(scopes, names)
            grid = _transposed(grid) if len(scopes) > max(MOST_MODELS, len(names)) else grid
            grids.append(replace(grid, title=f"Models side by side: {task}", caption=_CAPTION))
    return Section("The models side by side", grids=grids)


def _transposed(grid: ReportTable) -> ReportTable:
    """Many models and few scores fit a page only with a row for each model."""
    (_, *names), *rows = zip(grid.header, *grid.rows, strict=True)
    return ReportTable("", ["Model", *map(str, names)], rows)


def paired_section(paired: ModelComparison | None) -> Section:
    if paired is None:
        return Section("")
    grids = [grid for task in paired.gaps for grid in _paired_grids(paired, task)]
    # The mean over the tasks, where there is one, is the last.
    sentences = {task: _answer(paired, task) for task in reversed(paired.gaps)}
    answer = answers_by_scope(sentences, named=True)
    return Section(
        "How do the two runs differ?",
        [_OF_PAIRS],
        grids,
        answer=[f"A is {paired.first}, and B is {paired.second}.", *answer],
        in_terminal=True,
    )


def _answer(paired: ModelComparison, task: str) -> Iterator[str]:
    gaps = paired.gaps[task]
    scored, every = gaps[ANSWERS, "acc"], gaps[ANSWERS, "acc_all"]
    if every.n < _FEWEST_ITEMS:
        yield f"They share only {counted(every.n, 'item')}, which is too few to compare."
        return
    if math.isnan(scored.low) or scored.n < _FEWEST_ITEMS:
        yield f"Their accuracy cannot be compared on these {scored.n:,} items."
    elif not math.isnan(every.low) and _sign(scored) != _sign(every):
        yield (
            f"Whether A is more accurate depends on the unfinished answers: the gap is "
            f"{_scaled(scored, 100)} points without them, and {_scaled(every, 100)} with them as "
            "wrong."
        )
    else:
        how = {1: "is higher than", 0: "cannot be told from", -1: "is lower than"}[_sign(scored)]
        yield f"On {scored.n:,} items, A's accuracy {how} B's: {_scaled(scored, 100)} points."
    yield f"A minus B in mean length is {_scaled(gaps[ANSWERS, MEAN_LENGTH], 1)}."
    if (anchors := gaps.get((ANSWERS, ANCHOR_RATE))) and not math.isnan(anchors.value):
        yield f"In words of doubt it is {_scaled(anchors, 1000)} in 1,000 words."
    if (lens := gaps.get(("ulens", "auroc"))) and not math.isnan(lens.value):
        yield f"In the AUROC of U-Lens it is {_scaled(lens, 100)}."


def _sign(gap: Interval) -> int:
    return (gap.low > 0) - (gap.high < 0)


def _scaled(gap: Interval, scale: float) -> TableEntry:
    value, low, high = (one * scale / 100 for one in (gap.value, gap.low, gap.high))
    return TableEntry(percent(value, signed=True), interval_bounds(low, high, signed=True))


def _paired_grids(paired: ModelComparison, task: str) -> list[ReportTable]:
    gaps, sides = paired.gaps[task], paired.sides[task]
    caption = f"A is {paired.first}, and B is {paired.second}. Paired 95% intervals."
    of_answers = [
        [
            TableEntry(name),
            *(TableEntry(percent(value * scale / 100)) for value in sides[ANSWERS, metric]),
            _scaled(gaps[ANSWERS, metric], scale),
        ]
        for metric, (name, scale) in _OF_ANSWERS.items()
        if (ANSWERS, metric) in gaps
    ]
    of_scores = [
        [
            TableEntry(title(name)),
            *(interval_entry(gaps[name, metric], signed=True) for metric in _METRICS),
            TableEntry(f"{gaps[name, 'auroc'].n:,}"),
        ]
        for name, own in gaps
        if own == "auroc"
    ]
    header = ["Score", *map(metric_name, _METRICS), "Items"]
    return [
        ReportTable(
            f"The answers of A and B: {task}",
            ["Figure", "A", "B", "A minus B"],
            of_answers,
            caption,
        ),
        ReportTable(f"The scores, A minus B: {task}", header, of_scores, caption),
    ]
