"""The report's section on `uspace study layers`: A-cone and U-Lens at several blocks.

A `BlockSweep` holds the study's results for one model and task. Its entry
`estimates[block, score, metric]` is a value with a confidence interval. Its `papers_block` is the
read-out block that the paper's method would choose for the model. The user chooses which blocks to
study, so they need not include that one. `LENS_SCORES` are A-cone and U-Lens.

The best block is the one with the highest AUROC. Its AUROC tends to be too optimistic, because the
same answers are used both to choose the block and to measure it.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import product

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.studies import (
    LENS_SCORES,
    BlockSweep,
    layer_study,
)
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    TableEntry,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    GREY,
    LINE_STYLES,
    draw_intervals,
    draw_legend,
    small_figure,
)
from lm_eval_uspace.report.content.tallies import count_with_noun, median_and_range
from lm_eval_uspace.report.content.topic import PerTaskCsv, Rows, per_task_topic, value_and_bounds
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.utils.formatting import (
    format_with_interval,
    metric_title,
)

_INTRODUCTION = (
    "A block is one layer of the model, counted from 0. The same answers are read at several "
    "blocks, each with a basis fitted there. The best block is picked on these same answers, so "
    "its AUROC tends to be too high: confirm it on other questions. This protocol is not in the "
    "U-Space paper."
)
# The layer study's table has the main metrics. Its plots have the others too.
_MAIN_METRICS = ("auroc", "auroc_lc", BALANCED_AUROC)
_OTHER_METRICS = ("auprc", "auprc_lc", "aurc", "aurc_lc", "prr")


def _tables(scope: Scope, sweep: BlockSweep) -> Iterator[ReportTable]:
    """Yield a table with a row for each block, and a column for each score and metric."""
    columns = list(product(LENS_SCORES, _MAIN_METRICS))
    header = ["Block"]
    header += [f"{score_title(score)}, {metric_title(metric)}" for score, metric in columns]
    rows = []
    for block in sweep.blocks:
        remark = "(the paper's)" if block == sweep.papers_block else ""
        entries = [
            interval_entry(sweep.estimates[block, score, metric]) for score, metric in columns
        ]
        rows.append([TableEntry(str(block), remark), *entries])
    yield ReportTable(f"By block: {scope.name}", header, rows, f"{sweep.n:,} scored answers.")


def _sentences(_scope: Scope, sweep: BlockSweep) -> Iterator[str]:
    """Give A-cone's AUROC at the paper's block, if that block was studied, and at the best one."""
    aurocs = {block: sweep.estimates[block, "a_cone", "auroc"] for block in sweep.blocks}
    # If the study was run several times with different blocks or bases, the sweep uses only the
    # largest group of answers that were studied alike. `left_out` counts the answers outside it.
    if sweep.left_out:
        yield (
            f"This is on {sweep.n:,} answers. {sweep.left_out:,} others were studied with other "
            "blocks or bases: run one study on all."
        )
    # All blocks are measured on the same answers, so if one AUROC is NaN, all of them are.
    if math.isnan(aurocs[sweep.blocks[0]].value):
        yield "The blocks cannot be compared: AUROC needs both right and wrong answers."
        return
    best = max(aurocs, key=lambda block: aurocs[block].value)
    if sweep.papers_block in aurocs:
        auroc = format_with_interval(aurocs[sweep.papers_block])
        yield f"At the paper's block, {sweep.papers_block}, A-cone has an AUROC of {auroc}."
    yield (
        f"A-cone's AUROC is highest at block {best}, with "
        f"{format_with_interval(aurocs[best])}. The best "
        f"of {len(aurocs)} blocks can be high by luck, so confirm it on other questions."
    )


def _summary(sweeps: Mapping[Scope, BlockSweep]) -> Iterator[str]:
    """Give A-cone's median AUROC over several sweeps, at the best block and at the paper's block.

    A sweep whose AUROCs are undefined adds NaN to the lists, which `median_and_range` ignores.
    """
    highest = []
    at_papers_block = []
    for sweep in sweeps.values():
        aurocs = {block: sweep.estimates[block, "a_cone", "auroc"].value for block in sweep.blocks}
        highest.append(max(aurocs.values()))
        if sweep.papers_block in aurocs:
            at_papers_block.append(aurocs[sweep.papers_block])
    yield (
        f"Over {count_with_noun(sweeps)}, A-cone's median AUROC is {median_and_range(highest)} at "
        "the block where it is highest. That block is picked on the same answers, so its AUROC "
        "tends to be too high."
    )
    if at_papers_block:
        yield f"At the paper's block it is {median_and_range(at_papers_block)}."


def _plots(_scope: Scope, sweep: BlockSweep) -> Iterator[Plot]:
    """Yield a plot for each metric that is defined for some score at some block."""
    for metric in (*_MAIN_METRICS, *_OTHER_METRICS):
        values = [
            sweep.estimates[block, score, metric].value
            for block, score in product(sweep.blocks, LENS_SCORES)
        ]
        if not all(math.isnan(value) for value in values):
            yield _metric_by_block_plot(sweep, metric)


def _metric_by_block_plot(sweep: BlockSweep, metric: str) -> Plot:
    figure, axes = small_figure()
    lines = []
    styles = LINE_STYLES[1:]  # The first is grey and dotted, like the line at the paper's block.
    for score, style in zip(LENS_SCORES, styles, strict=False):  # There are spare styles.
        intervals = [sweep.estimates[block, score, metric] for block in sweep.blocks]
        lines.append(draw_intervals(axes, sweep.blocks, intervals, style))
    axes.axvline(sweep.papers_block, color=GREY, linestyle=":", linewidth=1)
    # Put a few ticks at whole block numbers. An axis normally spaces its ticks by 1, 2, 5 or 10.
    # `steps=None` lifts that restriction, so that a spacing of 3, 4 or 8 is possible too.
    axes.locator_params("x", nbins=6, integer=True, steps=None)
    name = metric_title(metric)
    name = name[0].upper() + name[1:]  # `capitalize` would put "AUROC" in lower case.
    axes.set(xlabel="Block", ylabel=f"{name} (%)")
    draw_legend(figure, lines, LENS_SCORES)
    caption = (
        f"{name} of {join_titles(LENS_SCORES)} by block, with 95% intervals. The "
        "dotted line is the paper's block."
    )
    return Plot(f"layers-{metric.replace('_', '-')}", caption, figure)


def _csv_rows(sweep: BlockSweep) -> Rows:
    for (block, score, metric), interval in sweep.estimates.items():
        yield [block, score, metric, *value_and_bounds(interval)]


LAYER_STUDY = per_task_topic(
    question="At which block does the doubt show?",
    text=[_INTRODUCTION],
    measure=layer_study,  # Computes the `BlockSweep` that the functions below present.
    sentences=_sentences,
    summary=_summary,
    tables=_tables,
    results={"layers": PerTaskCsv("block,score,metric,value,low,high", _csv_rows)},
    plots=_plots,
    most_in_terminal=math.inf,  # Print the section in the terminal, however many sweeps it has.
)
