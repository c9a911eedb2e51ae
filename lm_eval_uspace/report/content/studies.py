"""The sections on when and why the model doubts: its kinds of doubt, the layers, and padding."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.studies import (
    LENS_SCORES,
    BlockSweep,
    DoubtShares,
    PaddingEffects,
    kinds,
    layers,
    padding,
)
from lm_eval_uspace.analysis.scored import TENTHS
from lm_eval_uspace.analysis.stats.arrays import BALANCED
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    TableEntry,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    COLUMN_INCHES,
    GREY,
    draw_intervals,
    draw_key,
    small_figure,
)
from lm_eval_uspace.report.content.topic import Rows, Topic, figures_of
from lm_eval_uspace.report.glossary import KINDS, title
from lm_eval_uspace.utils.formatting import (
    interval_bounds,
    join_with_and,
    metric_name,
    percent,
    with_interval,
)

_OURS = "The protocol is ours, and not the paper's."
_OF_KINDS = (
    "The lens splits each token's doubt into four kinds, whose shares sum to 100%. A share says "
    "which words the hidden state leans towards, which need not be why an answer is wrong."
)
_OF_LAYERS = (
    "The same answers are read at several blocks, each with a basis fitted there. The highest "
    f"block is picked after looking, so it gets no verdict: try it on other questions. {_OURS}"
)
_OF_PADDING = (
    'Counting ("1, 2, 3, ...") is put into each answer, before the end of its thinking or else at '
    "its start, and the answer is scored again. A figure is the AUROC of padded against unpadded "
    "answers: 50 is blind to padding, above that padding raises the score, and below that it "
    f"lowers it. Counting is easy to predict, so it pulls a mean over tokens down. {_OURS}"
)
_MAIN_METRICS = ("auroc", "auroc_lc", BALANCED)
_OTHER_METRICS = ("auprc", "auprc_lc", "aurc", "aurc_lc", "prr")


def _kinds_grids(scope: Scope, found: DoubtShares) -> Iterator[ReportTable]:
    rows = [(_kind(k), interval_entry(gap, signed=True)) for k, gap in found.at_readout.items()]
    caption = "In points. The intervals allow for the four comparisons."
    yield ReportTable(
        f"At the read-out: {scope.name}", ["Kind", "Wrong minus right"], rows, caption
    )


def _kind(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _kinds_answer(_scope: Scope, found: DoubtShares) -> Iterator[str]:
    differing = [
        f"{'more' if gap.value > 0 else 'less'} {_kind(kind).lower()}, by "
        f"{percent(gap.value, signed=True)} points "
        f"{interval_bounds(gap.low, gap.high, signed=True)}"
        for kind, gap in found.at_readout.items()
        if gap.low > 0 or gap.high < 0
    ]
    if differing:
        yield f"At the read-out, wrong answers show {'; '.join(differing)}."
    else:
        yield "At the read-out, no kind's share tells wrong answers from right ones here."


def _along(_scope: Scope, found: DoubtShares) -> Iterator[Plot]:
    figure, tenths = Figure((COLUMN_INCHES, 3.4)), range(1, TENTHS + 1)
    grid = figure.subplots(2, 2, sharex=True)
    figure.subplots_adjust(0.18, 0.14, 0.98, 0.85, wspace=0.45, hspace=0.35)
    for axes, kind in zip(grid.flat, KINDS, strict=True):
        lines = [
            draw_intervals(axes, tenths, [found.along[kind, verdict, n] for n in tenths], line)
            for line, verdict in ((1, "right"), (2, "wrong"))
        ]
        axes.set_title(_kind(kind), fontsize=8)
        axes.set_xticks([1, 5, 10])
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    figure.supxlabel("Tenth of the thinking", fontsize=8.5)
    figure.supylabel("Share (%)", fontsize=8.5)
    figure.legend(lines, ["right", "wrong"], loc="upper center", ncols=2)
    caption = (
        "Each kind's share along the thinking (or the answer, if there is none), for right and "
        "wrong answers, with 95% intervals."
    )
    yield Plot("kinds", caption, figure)


def _layers_grids(scope: Scope, sweep: BlockSweep) -> Iterator[ReportTable]:
    columns = list(product(LENS_SCORES, _MAIN_METRICS))
    header = ["Block", *(f"{title(score)}, {metric_name(metric)}" for score, metric in columns)]
    rows = [
        [
            TableEntry(str(block), "(the paper's)" * (block == sweep.papers_block)),
            *(interval_entry(sweep.figures[block, score, metric]) for score, metric in columns),
        ]
        for block in sweep.blocks
    ]
    yield ReportTable(f"By block: {scope.name}", header, rows, f"{sweep.n:,} scored answers.")


def _layers_answer(_scope: Scope, sweep: BlockSweep) -> Iterator[str]:
    aurocs = {block: sweep.figures[block, "a_cone", "auroc"] for block in sweep.blocks}
    if sweep.left_out:
        yield (
            f"This is on {sweep.n:,} answers. {sweep.left_out:,} others were studied with other "
            "blocks or bases: run one study on all."
        )
    if math.isnan(aurocs[sweep.blocks[0]].value):
        yield "That cannot be said: AUROC needs both right and wrong answers."
        return
    best = max(aurocs, key=lambda block: aurocs[block].value)
    if sweep.papers_block in aurocs:
        own = with_interval(aurocs[sweep.papers_block])
        yield f"At the paper's block, {sweep.papers_block}, A-cone has an AUROC of {own}."
    yield (
        f"A-cone's AUROC is highest at block {best}, with {with_interval(aurocs[best])}. That is "
        f"the pick of {len(aurocs)} after looking, and no finding."
    )


def _by_block(sweep: BlockSweep, metric: str) -> Plot | None:
    found = {s: [sweep.figures[block, s, metric] for block in sweep.blocks] for s in LENS_SCORES}
    if all(math.isnan(one.value) for own in found.values() for one in own):
        return None
    figure, axes = small_figure()
    lines = [draw_intervals(axes, sweep.blocks, found[s], n) for n, s in enumerate(LENS_SCORES, 1)]
    axes.axvline(sweep.papers_block, color=GREY, linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    name = metric_name(metric)[0].upper() + metric_name(metric)[1:]
    axes.set(xlabel="Block", ylabel=f"{name} (%)")
    caption = (
        f"{name} of {draw_key(figure, lines, [*LENS_SCORES])} by block, with 95% intervals. The "
        "dotted line is the paper's block."
    )
    return Plot(f"layers-{metric.replace('_', '-')}", caption, figure)


def _layers_pictures(_scope: Scope, sweep: BlockSweep) -> Iterable[Plot]:
    return filter(None, (_by_block(sweep, metric) for metric in (*_MAIN_METRICS, *_OTHER_METRICS)))


def _padding_grids(scope: Scope, effects: PaddingEffects) -> Iterator[ReportTable]:
    counts, names = (list(dict.fromkeys(own)) for own in zip(*effects, strict=True))
    entries = {key: interval_entry(one) for key, one in effects.items()}
    rows = [[title(name), *(entries.get((n, name), "") for n in counts)] for name in names]
    rows.append(["Answers", *(f"{effects[n, 'length'].n:,}" for n in counts)])
    header = ["Score", *(f"{n:,} tokens" for n in counts)]
    caption = "In percent, with 95% intervals. An answer that would pass the context is left out."
    yield ReportTable(f"Padded against unpadded: {scope.name}", header, rows, caption)


def _padding_answer(_scope: Scope, effects: PaddingEffects) -> Iterator[str]:
    most = max(tokens for tokens, _ in effects)
    found = {name: one for (tokens, name), one in effects.items() if tokens == most}
    named = [name for name in ("length", "mean_nll", *LENS_SCORES) if name in found]
    each = join_with_and(f"{title(name)} has {with_interval(found[name])}" for name in named)
    yield f"With {most:,} tokens of padding, where 50 is blind to it, {each}."


def _kinds_rows(found: DoubtShares) -> Rows:
    return ([*key, *figures_of(one), one.n] for key, one in found.along.items())


def _rows(figures: Mapping[Any, Interval]) -> Rows:
    return ([*key, *figures_of(one)] for key, one in figures.items())


KINDS_OF_DOUBT = Topic(
    "What kind of doubt is it?",
    [_OF_KINDS, " ".join(f"{_kind(kind)} is {meaning}." for kind, meaning in KINDS.items())],
    kinds,
    _kinds_answer,
    _kinds_grids,
    {"kinds.csv": ("kind,answers,tenth,value,low,high,n", _kinds_rows)},
    _along,
)
LAYER_STUDY = Topic(
    "At which block does the doubt show?",
    [_OF_LAYERS],
    layers,
    _layers_answer,
    _layers_grids,
    {"layers.csv": ("block,score,metric,value,low,high", lambda sweep: _rows(sweep.figures))},
    _layers_pictures,
    most_in_terminal=math.inf,
)
PADDING_STUDY = Topic(
    "How far does each score move when only the length changes?",
    [_OF_PADDING],
    padding,
    _padding_answer,
    _padding_grids,
    {"padding.csv": ("tokens,score,value,low,high", _rows)},
    most_in_terminal=math.inf,
)
