"""The report's three sections on when and why a model doubts.

- `KINDS_OF_DOUBT` shows how the doubt divides among the basis's four directions. In its
  `DoubtShares`, `at_readout[kind]` is the share in wrong answers minus that in right ones, and
  `along[kind, verdict, tenth]` is the share in each tenth of the thinking, where `verdict` is
  "right" or "wrong".
- `LAYER_STUDY` shows the lens's scores at several blocks. In its `BlockSweep`,
  `estimates[block, score, metric]` is a value with its interval.
- `PADDING_STUDY` shows how scores react to filler text. In its `PaddingEffects`,
  `effects[tokens, score]` is the AUROC of padded against unpadded answers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from lm_eval_uspace.analysis.columns import TENTHS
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
from lm_eval_uspace.analysis.stats.arrays import BALANCED
from lm_eval_uspace.report.content.charts import NO_VALUE, Chart, ChartRow, chart_figure
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    TableEntry,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    GREY,
    LINES,
    VERDICT_LINES,
    column_figure,
    draw_intervals,
    draw_legend,
    small_figure,
)
from lm_eval_uspace.report.content.shown import as_chosen
from lm_eval_uspace.report.content.tallies import count_scopes, median_and_range, tally
from lm_eval_uspace.report.content.topic import Rows, TaskResults, per_task_topic, value_and_bounds
from lm_eval_uspace.report.glossary import KINDS, list_titles, score_title
from lm_eval_uspace.utils.formatting import (
    interval_bounds,
    metric_name,
    percent,
    with_interval,
)
from lm_eval_uspace.utils.grouping import group_by

_DISCLAIMER = "This protocol is not in the U-Space paper."
_KINDS_INTRODUCTION = (
    "The lens splits each token's doubt into four kinds, whose shares sum to 100%. A share says "
    "which words the hidden state leans towards, which need not be why an answer is wrong. The "
    "read-out is the token whose hidden state gives A-cone, at the end of the thinking or answer."
)
_LAYERS_INTRODUCTION = (
    "A block is one layer of the model, counted from 0. The same answers are read at several "
    "blocks, each with a basis fitted there. The best block is picked on these same answers, which "
    f"flatters it: confirm it on other questions. {_DISCLAIMER}"
)
_PADDING_INTRODUCTION = (
    'Padding is filler text, here counting ("1, 2, 3, ..."). It is put into each answer, before '
    "the end of its thinking or else at its start, and the answer is scored again. Each number is "
    "the AUROC of padded against unpadded answers. At 50 the score is blind to padding, above that "
    "padding raises it, and below that padding lowers it. A score that is a mean over tokens moves "
    f"towards its value on the counting, which can be higher or lower. {_DISCLAIMER}"
)
_RISES = "rises"
_FALLS = "falls"
_STAYS = "shows no clear change"
_CHANCE = 0.5
# The layer study's table has the main metrics. Its plots have the others too.
_MAIN_METRICS = ("auroc", "auroc_lc", BALANCED)
_OTHER_METRICS = ("auprc", "auprc_lc", "aurc", "aurc_lc", "prr")


def _kind_title(kind: str) -> str:
    return kind.replace("_", " ").capitalize()


def _kinds_tables(scope: Scope, shares: DoubtShares) -> Iterator[ReportTable]:
    rows = [
        (_kind_title(kind), interval_entry(gap, signed=True))
        for kind, gap in shares.at_readout.items()
    ]
    header = ["Kind", "Wrong minus right"]
    caption = "In points. The intervals are widened for the four comparisons."
    yield ReportTable(f"At the read-out: {scope.name}", header, rows, caption)


def _kinds_sentences(_scope: Scope, shares: DoubtShares) -> Iterator[str]:
    """Name the kinds of doubt whose share differs between wrong and right answers."""
    clauses = []
    for kind, gap in shares.at_readout.items():
        if gap.low > 0 or gap.high < 0:
            direction = "more" if gap.value > 0 else "less"
            size = percent(gap.value, signed=True)
            bounds = interval_bounds(gap.low, gap.high, signed=True)
            clauses.append(f"{direction} {_kind_title(kind).lower()}, by {size} points {bounds}")
    if clauses:
        yield f"At the read-out, wrong answers show {'; '.join(clauses)}."
    else:
        yield "At the read-out, no kind's share tells wrong answers from right ones here."


def _kinds_summary(all_shares: Mapping[Scope, DoubtShares]) -> Iterator[str]:
    """Say for each kind of doubt in how many models wrong answers have more or less of it."""
    for kind in KINDS:
        outcomes = {}
        for scope, shares in all_shares.items():
            gap = shares.at_readout[kind]
            amount = "no clear difference in"
            if gap.low > 0:
                amount = "more"
            elif gap.high < 0:
                amount = "less"
            outcomes[scope] = f"Wrong answers show {amount} {_kind_title(kind).lower()}"
        yield " ".join(tally(outcomes))


def _kinds_plots(_scope: Scope, shares: DoubtShares) -> Iterator[Plot]:
    """Yield a plot with a panel for each kind of doubt, showing its share along the thinking."""
    tenths = range(1, TENTHS + 1)
    figure = column_figure(3.4)
    panels = figure.subplots(2, 2, sharex=True)
    figure.subplots_adjust(left=0.18, bottom=0.14, right=0.98, top=0.85, wspace=0.45, hspace=0.35)
    lines = {}  # For the legend. The lines look the same in every panel.
    for axes, kind in zip(panels.flat, KINDS, strict=True):
        for verdict, style in VERDICT_LINES.items():
            intervals = [shares.along[kind, verdict, tenth] for tenth in tenths]
            lines[verdict] = draw_intervals(axes, tenths, intervals, style)
        axes.set_title(_kind_title(kind), fontsize=8)
        axes.set_xticks([1, 5, 10])
        axes.locator_params("y", nbins=3, integer=True, steps=None)
    figure.supxlabel("Tenth of the thinking", fontsize=8.5)
    figure.supylabel("Share (%)", fontsize=8.5)
    figure.legend(list(lines.values()), list(lines), loc="upper center", ncols=2)
    caption = (
        "Each kind's share along the thinking (or the answer, if there is none), for right and "
        "wrong answers, with 95% intervals."
    )
    yield Plot("kinds", caption, figure)


def _kinds_rows(shares: DoubtShares) -> Rows:
    for (kind, verdict, tenth), share in shares.along.items():
        yield [kind, verdict, tenth, *value_and_bounds(share), share.n]


def _layers_tables(scope: Scope, sweep: BlockSweep) -> Iterator[ReportTable]:
    """Yield a table with a row for each block, and a column for each score and metric."""
    columns = list(product(LENS_SCORES, _MAIN_METRICS))
    header = ["Block"]
    header += [f"{score_title(score)}, {metric_name(metric)}" for score, metric in columns]
    rows = []
    for block in sweep.blocks:
        remark = "(the paper's)" if block == sweep.papers_block else ""
        entries = [
            interval_entry(sweep.estimates[block, score, metric]) for score, metric in columns
        ]
        rows.append([TableEntry(str(block), remark), *entries])
    yield ReportTable(f"By block: {scope.name}", header, rows, f"{sweep.n:,} scored answers.")


def _layers_sentences(_scope: Scope, sweep: BlockSweep) -> Iterator[str]:
    """Give A-cone's AUROC at the paper's block, and at the block where it is highest."""
    aurocs = {block: sweep.estimates[block, "a_cone", "auroc"] for block in sweep.blocks}
    if sweep.left_out:
        yield (
            f"This is on {sweep.n:,} answers. {sweep.left_out:,} others were studied with other "
            "blocks or bases: run one study on all."
        )
    # All blocks are measured on the same answers, so the first tells whether AUROC is defined.
    if math.isnan(aurocs[sweep.blocks[0]].value):
        yield "That cannot be said: AUROC needs both right and wrong answers."
        return
    best = max(aurocs, key=lambda block: aurocs[block].value)
    if sweep.papers_block in aurocs:
        auroc = with_interval(aurocs[sweep.papers_block])
        yield f"At the paper's block, {sweep.papers_block}, A-cone has an AUROC of {auroc}."
    yield (
        f"A-cone's AUROC is highest at block {best}, with {with_interval(aurocs[best])}. The best "
        f"of {len(aurocs)} blocks can be high by luck, so confirm it on other questions."
    )


def _layers_summary(sweeps: Mapping[Scope, BlockSweep]) -> Iterator[str]:
    """Give A-cone's median AUROC at each model's highest block, and at the paper's."""
    highest = []
    at_papers_block = []
    for sweep in sweeps.values():
        aurocs = {block: sweep.estimates[block, "a_cone", "auroc"].value for block in sweep.blocks}
        highest.append(max(aurocs.values()))
        if sweep.papers_block in aurocs:
            at_papers_block.append(aurocs[sweep.papers_block])
    yield (
        f"Over {count_scopes(sweeps)}, A-cone's median AUROC is {median_and_range(highest)} at the "
        "block where it is highest. That block is picked on the same answers, which flatters it."
    )
    if at_papers_block:
        yield f"At the paper's block it is {median_and_range(at_papers_block)}."


def _layers_plots(_scope: Scope, sweep: BlockSweep) -> Iterator[Plot]:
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
    # The first style is skipped, since it is grey and dotted like the line at the paper's block.
    for score, style in zip(LENS_SCORES, LINES[1:], strict=False):
        intervals = [sweep.estimates[block, score, metric] for block in sweep.blocks]
        lines.append(draw_intervals(axes, sweep.blocks, intervals, style))
    axes.axvline(sweep.papers_block, color=GREY, linestyle=":", linewidth=1)
    axes.locator_params("x", nbins=6, integer=True, steps=None)
    name = metric_name(metric)
    name = name[0].upper() + name[1:]  # `capitalize` would put "AUROC" in lower case.
    axes.set(xlabel="Block", ylabel=f"{name} (%)")
    draw_legend(figure, lines, LENS_SCORES)
    caption = (
        f"{name} of {list_titles(LENS_SCORES)} by block, with 95% intervals. The "
        "dotted line is the paper's block."
    )
    return Plot(f"layers-{metric.replace('_', '-')}", caption, figure)


def _layers_rows(sweep: BlockSweep) -> Rows:
    for (block, score, metric), interval in sweep.estimates.items():
        yield [block, score, metric, *value_and_bounds(interval)]


def _padding_tables(scope: Scope, effects: PaddingEffects) -> Iterator[ReportTable]:
    """Yield a table with a row for each score, and a column for each amount of padding."""
    amounts = list(dict.fromkeys(tokens for tokens, _ in effects))
    # Other tables leave out a score that equals another. This one keeps it, since two scores that
    # are equal on the original answers can differ on the padded ones.
    names = as_chosen(scope.show, dict.fromkeys(name for _, name in effects))
    entries = {key: interval_entry(auroc) for key, auroc in effects.items()}
    rows: list[Sequence[TableEntry | str]] = []
    for name in names:
        aurocs = [entries.get((tokens, name), TableEntry("")) for tokens in amounts]
        rows.append([score_title(name), *aurocs])
    # Every padded answer has a length, so that score's count is the number of answers.
    rows.append(["Answers"] + [f"{effects[tokens, 'length'].n:,}" for tokens in amounts])
    header = ["Score"] + [f"{tokens:,} tokens" for tokens in amounts]
    caption = (
        "In percent, with 95% intervals. An answer that would no longer fit the model's context is "
        "left out."
    )
    yield ReportTable(f"Padded against unpadded: {scope.name}", header, rows, caption)


def _padding_directions(effects: PaddingEffects) -> dict[str, str]:
    """Say of each score whether it rises, falls or stays under the largest amount of padding."""
    largest = max(tokens for tokens, _ in effects)
    directions = {}
    for (tokens, name), auroc in effects.items():
        if tokens != largest:
            continue
        if auroc.low > _CHANCE:
            directions[name] = _RISES
        elif auroc.high < _CHANCE:
            directions[name] = _FALLS
        else:
            directions[name] = _STAYS
    return directions


def _padding_sentences(scope: Scope, effects: PaddingEffects) -> Iterator[str]:
    """Say which scores the largest amount of padding raises, which it lowers, and which stay."""
    largest = max(tokens for tokens, _ in effects)
    directions = _padding_directions(effects)
    names = group_by(directions, lambda name: directions[name])
    listed = {direction: list_titles(alike) for direction, alike in names.items()}
    yield f"With {largest:,} tokens of padding, these scores rise: {listed.get(_RISES, 'none')}."
    yield f"These fall: {listed.get(_FALLS, 'none')}."
    yield f"These stay, with no clear change: {listed.get(_STAYS, 'none')}."
    studied = {name for _, name in effects}
    # `formulas` has the user's own scores. The study lacks one that was added or changed since.
    left_out = [
        name
        for name in scope.scores
        if name not in studied and any(name in cell.info.formulas for cell in scope.cells)
    ]
    if left_out:
        yield (
            f"The study lacks the current version of {list_titles(left_out)}. Run `uspace study "
            "padding` again to include it."
        )


def _padding_summary(all_effects: Mapping[Scope, PaddingEffects]) -> Iterator[str]:
    """Say for a few well-known scores in how many models padding raises or lowers them."""
    by_scope = {scope: _padding_directions(effects) for scope, effects in all_effects.items()}
    for name in (*LENS_SCORES, "mean_nll", "msp"):
        outcomes = {}
        for scope, directions in by_scope.items():
            if name in directions:
                outcomes[scope] = f"With padding, {score_title(name)} {directions[name]}"
        if outcomes:
            yield " ".join(tally(outcomes))


def _padding_plots(scope: Scope, effects: PaddingEffects) -> Iterator[Plot]:
    """Yield a plot with a row for each score, and a mark for each amount of padding."""
    amounts = list(dict.fromkeys(tokens for tokens, _ in effects))
    rows = []
    for name in as_chosen(scope.show, dict.fromkeys(name for _, name in effects)):
        aurocs = [effects.get((tokens, name), NO_VALUE) for tokens in amounts]
        rows.append(ChartRow(score_title(name), aurocs))
    if not rows:
        return
    chart = Chart([f"{tokens:,} tokens" for tokens in amounts], rows)
    caption = (
        "AUROC of padded against unpadded answers, with 95% intervals. Padding raises a score to "
        "the right of the dotted line, and lowers one to its left."
    )
    yield Plot("padding", caption, chart_figure(chart), chart)


def _padding_rows(effects: PaddingEffects) -> Rows:
    for (tokens, score), auroc in effects.items():
        yield [tokens, score, *value_and_bounds(auroc)]


_KIND_DEFINITIONS = " ".join(f"{_kind_title(kind)} is {text}." for kind, text in KINDS.items())
KINDS_OF_DOUBT = per_task_topic(
    question="What kind of doubt is it?",
    text=[_KINDS_INTRODUCTION, _KIND_DEFINITIONS],
    measure=kinds,
    sentences=_kinds_sentences,
    summary=_kinds_summary,
    tables=_kinds_tables,
    results={"kinds": TaskResults("kind,answers,tenth,value,low,high,n", _kinds_rows)},
    plots=_kinds_plots,
)
LAYER_STUDY = per_task_topic(
    question="At which block does the doubt show?",
    text=[_LAYERS_INTRODUCTION],
    measure=layers,
    sentences=_layers_sentences,
    summary=_layers_summary,
    tables=_layers_tables,
    results={"layers": TaskResults("block,score,metric,value,low,high", _layers_rows)},
    plots=_layers_plots,
    most_in_terminal=math.inf,
)
PADDING_STUDY = per_task_topic(
    question="How far does each score move when only the length changes?",
    text=[_PADDING_INTRODUCTION],
    measure=padding,
    sentences=_padding_sentences,
    summary=_padding_summary,
    plots=_padding_plots,
    tables=_padding_tables,
    results={"padding": TaskResults("tokens,score,value,low,high", _padding_rows)},
    most_in_terminal=math.inf,
)
