"""The plots of the report's main section, "How much of each score is length?".

They show each score's AUROC, the lengths of right and wrong answers, and the accuracy that is left
when doubtful answers go to a person. A function that makes a plot returns None if its scope has
nothing to plot.

A `Plot` can hold a *chart*, which is rows of values that the report's HTML page lays out itself,
and a *figure*, which is drawn with matplotlib.
"""

import math
from dataclasses import replace

import numpy as np

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import DISAGREEMENT, fitted_names, unfitted_names
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.report.content.charts import Chart, ChartRow, chart_figure
from lm_eval_uspace.report.content.document import Plot
from lm_eval_uspace.report.content.drawing import (
    LINE_STYLES,
    RIGHT_WRONG_STYLES,
    draw_legend,
    format_count_axis,
    small_figure,
)
from lm_eval_uspace.report.content.shown import omitted_row_sentences, scores_to_plot, shown_scores
from lm_eval_uspace.report.glossary import join_titles, score_title

# The footnote marks that can follow a score's label, with their explanations for the caption.
_FOOTNOTES = {
    "*": "On fewer answers.",
    "†": "Must be trained on graded answers.",
    "‡": "Needs further samples.",
}
# The x axis of the deferral plot: the share of answers handed to a person, in steps of 1%.
_DEFERRED_SHARES = np.linspace(0, 0.9, 91)
# A histogram of lengths has 24 bars, unless it shows integers on a linear axis. Then the bars have
# an integer width, and there are at most 30. These two values are arbitrary.
_N_BARS = 24
_MOST_BARS_FOR_INTEGERS = 30


def auroc_plot(scope: Scope) -> Plot | None:
    """Plot each score's raw and length-controlled AUROC, as both a chart and a figure."""
    plot = auroc_chart(scope, shown_scores(scope))
    if plot is None:
        return None
    assert plot.chart is not None  # `auroc_chart` always sets it.
    caption = " ".join([plot.caption, *omitted_row_sentences(scope)])
    return replace(plot, caption=caption, figure=chart_figure(plot.chart))


def auroc_chart(scope: Scope, names: list[str]) -> Plot | None:
    """Return the AUROC plot of the named scores, with a chart but without a figure.

    The report's first screen uses this form.
    """
    rows = []
    used_marks = []
    for name in _with_auroc(scope, names):
        marks = _footnote_marks(scope, name)
        used_marks += marks
        raw = scope.estimate(name, "auroc")
        controlled = scope.estimate(name, "auroc_lc")
        label = " ".join([score_title(name), *marks])
        rows.append(ChartRow(label, [raw, controlled]))
    if not rows:
        return None
    caption = (
        "AUROC, raw and length-controlled, with 95% intervals. The dotted line is chance. Two "
        "scores can differ here by chance: --compare A:B tests that."
    )
    for mark, meaning in _FOOTNOTES.items():
        if mark in used_marks:
            caption += f" {mark} {meaning}"
    return Plot("auroc", caption, figure=None, chart=Chart(["AUROC", "Length-controlled"], rows))


def _with_auroc(scope: Scope, names: list[str]) -> list[str]:
    """Return the names of the scores whose AUROC is defined."""
    return [name for name in names if not math.isnan(scope.estimate(name, "auroc").value)]


def _footnote_marks(scope: Scope, name: str) -> list[str]:
    """Return the marks of `_FOOTNOTES` that apply to a score."""
    marks = []
    if scope.estimate(name, "auroc").n < scope.n_scored:  # Some answers lack this score.
        marks.append("*")
    if name in fitted_names(scope.cells):
        marks.append("†")
    if name == DISAGREEMENT:
        # Our score `disagreement` compares several sampled answers to one question. An unrelated
        # column of the same name in a user's table is not listed in `costly_scores`.
        is_our_score = name in scope.cells[0].info.costly_scores
        if is_our_score:
            marks.append("‡")
    return marks


def length_plot(scope: Scope) -> Plot | None:
    """Plot histograms of the lengths of right and of wrong answers."""
    length = np.concatenate([cell.length[cell.scored] for cell in scope.cells])
    wrong = np.concatenate([cell.wrong[cell.scored] for cell in scope.cells])
    has_only_single_tokens = (length == 1).all()  # This happens in multiple-choice tasks.
    if len(length) == 0 or has_only_single_tokens:
        return None
    figure, axes = small_figure()
    shortest = length.min()
    longest = length.max()
    # Use a logarithmic axis for a wide range of lengths, but not if some answers are very short.
    # The first logarithmic bars would then be narrower than one token, so many would be empty.
    # The exact thresholds are arbitrary.
    logarithmic = shortest >= 10 and longest > 30 * shortest
    format_count_axis(axes, shortest, longest, logarithmic=logarithmic)
    edges = _histogram_edges(length, logarithmic=logarithmic)
    for verdict, lengths in {"right": length[~wrong], "wrong": length[wrong]}.items():
        if len(lengths) == 0:
            continue
        counts, _ = np.histogram(lengths, edges)
        shares = 100 * counts / len(lengths)  # Each of the two histograms sums to 100%.
        style = RIGHT_WRONG_STYLES[verdict]
        label = f"{verdict} ({len(lengths):,})"
        axes.stairs(shares, edges, fill=True, color=style.colour, alpha=0.15)
        axes.stairs(shares, edges, color=style.colour, linestyle=style.dashes, label=label)
    unit = scope.cells[0].info.unit  # Such as "tokens", or empty if the unit is unknown.
    axes.set(xlabel=f"Length in {unit}" if unit else "Length", ylabel="Share of group (%)")
    figure.legend(loc="upper center", ncols=2)
    return Plot("lengths", "Length of right and wrong answers, over all seeds.", figure)


def _histogram_edges(length: Floats, *, logarithmic: bool) -> Floats:
    """Return the edges of the bars of a histogram of these lengths."""
    shortest = length.min()
    longest = length.max()
    if logarithmic:
        return np.geomspace(shortest, longest, _N_BARS + 1)
    has_fractions = (length % 1).any()  # A score table can give lengths in any unit.
    if has_fractions:
        return np.histogram_bin_edges(length, _N_BARS)
    # The width is an integer, so that every bar covers the same number of possible lengths.
    n_possible_lengths = longest - shortest + 1
    width = np.ceil(n_possible_lengths / _MOST_BARS_FOR_INTEGERS)
    # The edges lie halfway between integers, so that no length falls on an edge.
    return np.arange(shortest - 0.5, longest + width, width)


def deferral_plot(scope: Scope) -> Plot | None:
    """Plot the accuracy of the kept answers against the share that is handed to a person.

    Each line is one score's curve, averaged over the cells. Fitted scores are not plotted.
    """
    if any(cell.n_scored == 0 for cell in scope.cells):  # Such a cell has no curve to average.
        return None
    # The plot has room for only a few scores. `scores_to_plot` chooses them by a quality value,
    # in which higher is better. The AURC (area under the risk-coverage curve) is an error rate, so
    # we negate it.
    negated_aurcs = {}
    for name in unfitted_names(scope.cells):
        aurc = scope.estimate(name, "aurc")
        # The curves are comparable only if each one covers all scored answers.
        if aurc.n == scope.n_scored:
            negated_aurcs[name] = -aurc.value
    names = scores_to_plot(scope, negated_aurcs)
    if not names:
        return None
    figure, axes = small_figure()
    lines = []
    # `scores_to_plot` returns at most one score per line style, and possibly fewer.
    for name, style in zip(names, LINE_STYLES, strict=False):
        curves = [
            kept_accuracy(cell.wrong[cell.scored], cell.scores[name][cell.scored])
            for cell in scope.cells
        ]
        accuracy = np.mean(curves, axis=0)
        lines += axes.plot(100 * _DEFERRED_SHARES, 100 * accuracy, style.dashes, color=style.colour)
    axes.set(xlabel="Answers handed to a person (%)", ylabel="Accuracy of the rest (%)")
    draw_legend(figure, lines, names)
    caption = f"Accuracy when the most doubtful answers go to a person, by {join_titles(names)}."
    return Plot("handing-over", caption, figure)


def kept_accuracy(wrong: Bools, score: Floats) -> Floats:
    """Compute the accuracy of the kept answers, for each of `_DEFERRED_SHARES`.

    The answers with the highest scores are deferred. Answers with equal scores form a group. If
    only part of a group is kept, the number of right answers is interpolated linearly, which gives
    the mean over all orders of the tied answers.
    """
    # The groups are numbered from the lowest score to the highest.
    _, group_of_answer, group_sizes = np.unique(score, return_inverse=True, return_counts=True)
    right_per_group = np.bincount(group_of_answer, weights=~wrong)
    # Entry i of these two arrays counts the answers, or the right answers, in the first i groups.
    cumulative_answers = np.append(0, group_sizes.cumsum())
    cumulative_right = np.append(0, right_per_group.cumsum())
    n_kept = (1 - _DEFERRED_SHARES) * len(wrong)
    n_kept_right = np.interp(n_kept, cumulative_answers, cumulative_right)
    return n_kept_right / n_kept
