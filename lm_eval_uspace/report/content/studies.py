"""The sections on when and why the model doubts: its kinds of doubt, the layers, and padding."""

import math
from collections.abc import Iterator

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.studies import LENS_SCORES, Kinds, Layers, Padding
from lm_eval_uspace.analysis.scored import TENTHS
from lm_eval_uspace.analysis.stats.arrays import BALANCED
from lm_eval_uspace.report.content.document import (
    Entry,
    Grid,
    Picture,
    Section,
    answers_by_scope,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    COLUMN_INCHES,
    GREY,
    STYLE,
    draw_intervals,
    draw_key,
    small_figure,
)
from lm_eval_uspace.report.glossary import KINDS, title
from lm_eval_uspace.words import between, listed, metric_name, percent, with_interval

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


def kinds_section(analysis: Analysis, most_illustrated: int) -> Section:
    parts = []
    for number, (scope, kinds) in enumerate(analysis.kinds.items()):
        rows = [
            [Entry(_kind(k)), interval_entry(gap, signed=True)]
            for k, gap in kinds.at_readout.items()
        ]
        caption = "In points. The intervals allow for the four comparisons."
        grid = Grid(f"At the read-out: {scope.name}", ["Kind", "Wrong minus right"], rows, caption)
        pictures = [_along(kinds)] if number < most_illustrated else []
        parts.append(Section(scope.name, (), [grid], pictures, folded=len(analysis.kinds) > 1))
    meanings = " ".join(f"{_kind(kind)} is {meaning}." for kind, meaning in KINDS.items())
    answer = answers_by_scope({s.name: [_kinds_answer(own)] for s, own in analysis.kinds.items()})
    return Section("What kind of doubt is it?", [_OF_KINDS, meanings], parts=parts, answer=answer)


def _kind(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _kinds_answer(kinds: Kinds) -> str:
    differing = [
        f"{'more' if gap.value > 0 else 'less'} {_kind(kind).lower()}, by "
        f"{percent(gap.value, signed=True)} points {between(gap.low, gap.high, signed=True)}"
        for kind, gap in kinds.at_readout.items()
        if gap.low > 0 or gap.high < 0
    ]
    if not differing:
        return "At the read-out, no kind's share tells wrong answers from right ones here."
    return f"At the read-out, wrong answers show {'; '.join(differing)}."


@rc_context(STYLE)
def _along(kinds: Kinds) -> Picture:
    figure, tenths = Figure((COLUMN_INCHES, 3.4)), range(1, TENTHS + 1)
    grid = figure.subplots(2, 2, sharex=True)
    figure.subplots_adjust(0.18, 0.14, 0.98, 0.85, wspace=0.45, hspace=0.35)
    for axes, kind in zip(grid.flat, KINDS, strict=True):
        lines = [
            draw_intervals(axes, tenths, [kinds.along[kind, verdict, n] for n in tenths], line)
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
    return Picture("kinds", caption, figure)


def layers_section(analysis: Analysis, most_illustrated: int) -> Section:
    parts = []
    for number, (scope, layers) in enumerate(analysis.layers.items()):
        header = [
            "Block",
            *(f"{title(s)}, {metric_name(m)}" for s in LENS_SCORES for m in _MAIN_METRICS),
        ]
        rows = [
            [
                Entry(str(block), "(the paper's)" * (block == layers.papers_block)),
                *(
                    interval_entry(layers.figures[block, s, m])
                    for s in LENS_SCORES
                    for m in _MAIN_METRICS
                ),
            ]
            for block in layers.blocks
        ]
        grid = Grid(f"By block: {scope.name}", header, rows, f"{layers.n:,} scored answers.")
        metrics = (*_MAIN_METRICS, *_OTHER_METRICS) if number < most_illustrated else ()
        pictures = [picture for metric in metrics if (picture := _by_block(layers, metric))]
        parts.append(Section(scope.name, (), [grid], pictures, folded=len(analysis.layers) > 1))
    answer = answers_by_scope({s.name: _layers_answer(one) for s, one in analysis.layers.items()})
    heading = "At which block does the doubt show?"
    return Section(heading, [_OF_LAYERS], parts=parts, answer=answer, in_terminal=True)


def _layers_answer(layers: Layers) -> Iterator[str]:
    aurocs = {block: layers.figures[block, "a_cone", "auroc"] for block in layers.blocks}
    if math.isnan(aurocs[layers.blocks[0]].value):
        yield "That cannot be said: AUROC needs both right and wrong answers."
        return
    best = max(aurocs, key=lambda block: aurocs[block].value)
    if layers.papers_block in aurocs:
        own = with_interval(aurocs[layers.papers_block])
        yield f"At the paper's block, {layers.papers_block}, A-cone has an AUROC of {own}."
    yield (
        f"A-cone's AUROC is highest at block {best}, with {with_interval(aurocs[best])}. That is "
        f"the pick of {len(aurocs)} after looking, and no finding."
    )


@rc_context(STYLE)
def _by_block(layers: Layers, metric: str) -> Picture | None:
    found = {s: [layers.figures[block, s, metric] for block in layers.blocks] for s in LENS_SCORES}
    if all(math.isnan(one.value) for own in found.values() for one in own):
        return None
    figure, axes = small_figure()
    lines = [draw_intervals(axes, layers.blocks, found[s], n) for n, s in enumerate(LENS_SCORES, 1)]
    axes.axvline(layers.papers_block, color=GREY, linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    name = metric_name(metric)[0].upper() + metric_name(metric)[1:]
    axes.set(xlabel="Block", ylabel=f"{name} (%)")
    caption = (
        f"{name} of {draw_key(figure, lines, [*LENS_SCORES])} by block, with 95% intervals. The "
        "dotted line is the paper's block."
    )
    return Picture(f"layers-{metric.replace('_', '-')}", caption, figure)


def padding_section(analysis: Analysis) -> Section:
    grids = []
    for scope, padding in analysis.padding.items():
        counts, names = (list(dict.fromkeys(own)) for own in zip(*padding, strict=True))
        rows = [
            [
                Entry(title(name)),
                *(
                    interval_entry(padding[n, name]) if (n, name) in padding else Entry("")
                    for n in counts
                ),
            ]
            for name in names
        ]
        rows.append([Entry("Answers"), *(Entry(f"{padding[n, 'length'].n:,}") for n in counts)])
        header = ["Score", *(f"{n:,} tokens" for n in counts)]
        caption = (
            "In percent, with 95% intervals. An answer that would pass the context is left out."
        )
        grids.append(Grid(f"Padded against unpadded: {scope.name}", header, rows, caption))
    answer = answers_by_scope({s.name: _padding_answer(one) for s, one in analysis.padding.items()})
    heading = "How far does each score move when only the length changes?"
    return Section(heading, [_OF_PADDING], grids, answer=answer, in_terminal=True)


def _padding_answer(padding: Padding) -> Iterator[str]:
    most = max(tokens for tokens, _ in padding)
    found = {name: one for (tokens, name), one in padding.items() if tokens == most}
    named = [name for name in ("length", "mean_nll", *LENS_SCORES) if name in found]
    each = listed(f"{title(name)} has {with_interval(found[name])}" for name in named)
    yield f"With {most:,} tokens of padding, where 50 is blind to it, {each}."
