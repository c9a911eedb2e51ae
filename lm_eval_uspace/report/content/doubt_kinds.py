"""The report's section on which kinds of doubt the model shows in right and wrong answers.

In this file, a *kind* is one of the four categories of doubt, such as ambiguity. A kind's *share*
measures how far a token's hidden state points along that kind's direction of the basis, relative to
the other three directions. A token's four shares sum to 100%. `DOUBT_KINDS` maps the name of each
kind to its definition.

A `DoubtShares` holds two dictionaries, whose entries are values with confidence intervals:

- `at_readout[kind]` is the *gap*: the read-out token's mean share in wrong answers, minus its mean
  share in right answers.
- `by_tenth_of_thinking[kind, verdict, tenth]` is the mean share in one tenth of the thinking.
  `verdict` is "right" or "wrong", and `tenth` is from 1 to 10.
"""

from collections.abc import Iterator, Mapping

from lm_eval_uspace.analysis.columns import N_TENTHS
from lm_eval_uspace.analysis.numbers.doubt_shares import DoubtShares, doubt_shares
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    RIGHT_WRONG_STYLES,
    column_figure,
    draw_intervals,
)
from lm_eval_uspace.report.content.tallies import outcome_sentences
from lm_eval_uspace.report.content.topic import PerTaskCsv, Rows, per_task_topic, value_and_bounds
from lm_eval_uspace.report.glossary import DOUBT_KINDS
from lm_eval_uspace.utils.formatting import (
    format_interval,
    percent,
)

_INTRODUCTION = (
    "The basis splits each token's doubt into four kinds, whose shares sum to 100%. A share says "
    "which words the hidden state leans towards, which need not be why an answer is wrong. The "
    "read-out is the token whose hidden state gives A-cone, at the end of the thinking or answer."
)
# The distance between two y ticks is one of these numbers times a power of ten.
_TICK_SPACINGS = [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10]


def _kind_title(kind: str) -> str:
    return kind.replace("_", " ").capitalize()


def _tables(scope: Scope, shares: DoubtShares) -> Iterator[ReportTable]:
    rows = [
        (_kind_title(kind), interval_entry(gap, signed=True))
        for kind, gap in shares.at_readout.items()
    ]
    header = ["Kind", "Wrong minus right"]
    caption = (
        "Differences are in percentage points. The intervals are widened because four kinds are "
        "tested (the Bonferroni correction)."
    )
    yield ReportTable(f"At the read-out: {scope.name}", header, rows, caption)


def _sentences(_scope: Scope, shares: DoubtShares) -> Iterator[str]:
    """Name the kinds whose share differs between one scope's wrong and right answers."""
    clauses = []
    for kind, gap in shares.at_readout.items():
        interval_excludes_zero = gap.low > 0 or gap.high < 0
        if interval_excludes_zero:
            direction = "more" if gap.value > 0 else "less"
            size = percent(gap.value, signed=True)
            bounds = format_interval(gap.low, gap.high, signed=True)
            clauses.append(f"{direction} {_kind_title(kind).lower()}, by {size} points {bounds}")
    if clauses:
        yield f"At the read-out, wrong answers show {'; '.join(clauses)}."
    else:
        yield "At the read-out, no kind's share tells wrong answers from right ones here."


def _summary(all_shares: Mapping[Scope, DoubtShares]) -> Iterator[str]:
    """Say for each kind of doubt how many models show more, or less, of it in wrong answers."""
    for kind in DOUBT_KINDS:
        outcomes = {}
        for scope, shares in all_shares.items():
            gap = shares.at_readout[kind]
            if gap.low > 0:
                amount = "more"
            elif gap.high < 0:
                amount = "less"
            else:
                amount = "no clear difference in"
            outcomes[scope] = f"Wrong answers show {amount} {_kind_title(kind).lower()}"
        # Each distinct outcome becomes one sentence, such as "Wrong answers show more ambiguity in
        # 2 of 6 models (model-a and model-b)."
        yield " ".join(outcome_sentences(outcomes))


def _plots(_scope: Scope, shares: DoubtShares) -> Iterator[Plot]:
    """Yield a plot with a panel for each kind of doubt, showing its share along the thinking."""
    tenths = range(1, N_TENTHS + 1)
    figure = column_figure(height=3.4)  # In inches.
    panels = figure.subplots(2, 2, sharex=True)
    figure.subplots_adjust(left=0.18, bottom=0.14, right=0.98, top=0.85, wspace=0.45, hspace=0.35)
    legend_lines = {}  # All panels use the same styles, so the legend takes the last panel's lines.
    for axes, kind in zip(panels.flat, DOUBT_KINDS, strict=True):
        for verdict, style in RIGHT_WRONG_STYLES.items():
            intervals = [shares.by_tenth_of_thinking[kind, verdict, tenth] for tenth in tenths]
            legend_lines[verdict] = draw_intervals(axes, tenths, intervals, style)
        axes.set_title(_kind_title(kind), fontsize=8)
        axes.set_xticks([1, 5, 10])
        # Use few y ticks, at whole numbers.
        axes.locator_params("y", nbins=3, integer=True, steps=_TICK_SPACINGS)
    figure.supxlabel("Tenth of the thinking", fontsize=8.5)
    figure.supylabel("Share (%)", fontsize=8.5)
    figure.legend(list(legend_lines.values()), list(legend_lines), loc="upper center", ncols=2)
    caption = (
        "Each kind's share along the thinking (or along the answer, if the model does not think), "
        "for right and wrong answers, with 95% intervals."
    )
    yield Plot("kinds", caption, figure)


def _csv_rows(shares: DoubtShares) -> Rows:
    for (kind, verdict, tenth), share in shares.by_tenth_of_thinking.items():
        yield [kind, verdict, tenth, *value_and_bounds(share), share.n]


_KIND_DEFINITIONS = " ".join(
    f"{_kind_title(kind)} is {text}." for kind, text in DOUBT_KINDS.items()
)
KINDS_OF_DOUBT = per_task_topic(
    question="What kind of doubt is it?",
    text=[_INTRODUCTION, _KIND_DEFINITIONS],
    measure=doubt_shares,
    sentences=_sentences,
    summary=_summary,
    tables=_tables,
    # The CSV column `answers` holds the verdict, "right" or "wrong".
    results={"kinds": PerTaskCsv("kind,answers,tenth,value,low,high,n", _csv_rows)},
    plots=_plots,
)
