"""The topics "Is the difference real?" and "Does the lens add anything?".

Both compare two scores on the same answers. The second also ranks A-cone among random bases.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.random_bases import BASES, percentile
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import (
    UNDECIDED_RIGHT,
    UNDECIDED_WRONG,
    WITH_FAILURES,
    Way,
)
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.report.content.document import ReportTable, Section, TableEntry, interval_entry
from lm_eval_uspace.report.content.findings import (
    comparison_sentences,
    describe_way,
    lens_sentences,
)
from lm_eval_uspace.report.content.topic import Rows, Topic, answer_by_scope
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import (
    confidence_level,
    counted,
    interval_bounds,
    metric_name,
    part_of_total,
    percent,
)
from lm_eval_uspace.utils.grouping import group_by


def _comparisons_section(analysis: Analysis) -> Section:
    """Build the section of paired comparisons between scores."""
    comparisons = analysis.comparisons
    text = []
    if comparisons:
        family = comparisons[0].family
        text.append(
            f"{family.about} Items are resampled within each task, in the same way for both "
            "scores and every seed. The intervals are widened for the "
            f"{counted(len(family.pairs), 'comparison')} in a table (Bonferroni). Only one that "
            "excludes 0 is a difference; one that holds 0 leaves the question open."
        )
    by_scope = group_by(comparisons, lambda comparison: comparison.scope)
    tables = _comparison_tables(comparisons, "Comparisons")
    return Section(
        "Is the difference real?",
        text=text,
        answer=answer_by_scope(
            analysis, lambda scope: comparison_sentences(by_scope.get(scope, []))
        ),
        tables=tables,
        printable=tables,
        in_terminal=bool(analysis.options.compare),
    )


def _lens_section(analysis: Analysis) -> Section:
    """Build the section that compares scores with and without the lens, and with random bases."""
    text = [analysis.lens[0].family.about] if analysis.lens else []
    tables = _comparison_tables(analysis.lens, "With and without the lens")
    tables += _random_bases_tables(analysis.among_random)
    answer = answer_by_scope(analysis, partial(lens_sentences, analysis=analysis))
    return Section("Does the lens add anything?", text, tables, answer=answer)


def _comparison_tables(comparisons: list[ScoreComparison], title: str) -> list[ReportTable]:
    """Return a table for each scope, with a row for each of its comparisons."""
    tables = []
    by_scope = group_by(comparisons, lambda comparison: comparison.scope)
    for scope, scope_comparisons in by_scope.items():
        level = confidence_level(scope_comparisons[0].result.level)
        ways = _ways_of(scope_comparisons)
        header = ["Comparison", "Metric", "Verdict", f"Difference ({level} interval)"]
        header += [f"With {describe_way(way, scope).replace(' answers', '')}" for way in ways]
        header.append("Items")
        rows = [_table_row(comparison, ways) for comparison in scope_comparisons]
        tables.append(ReportTable(f"{title}: {scope.name}", header, rows, text_columns=3))
    return tables


def _ways_of(comparisons: Sequence[ScoreComparison]) -> list[Way]:
    """Return the other ways of counting answers under which any of these was made."""
    return list(dict.fromkeys(way for each in comparisons for way in each.other_results))


def _table_row(comparison: ScoreComparison, ways: list[Way]) -> list[TableEntry]:
    pair = comparison.pair
    result = comparison.result
    other_results = [comparison.other_results.get(way, result) for way in ways]
    return [
        TableEntry(f"{score_title(pair.first)} against {score_title(pair.second)}"),
        TableEntry(metric_name(pair.metric)),
        TableEntry(f"{result.verdict}: {result.reason}" if result.reason else result.verdict),
        *(interval_entry(each, signed=True) for each in (result, *other_results)),
        TableEntry(part_of_total(result.n, result.n + result.missing)),
    ]


def _result_rows(comparisons: Sequence[ScoreComparison]) -> Rows:
    """Yield a row for each comparison. The columns on undecided answers are there only with any."""
    ways = {"with_truncated": WITH_FAILURES}
    if UNDECIDED_RIGHT in _ways_of(comparisons):
        ways |= {"undecided_right": UNDECIDED_RIGHT, "undecided_wrong": UNDECIDED_WRONG}
    header = ["model", "task", "family", "first", "second", "metric"]
    header += ["difference", "low", "high", "level", "n", "verdict", "reason"]
    for name in ways:
        header += [f"difference_{name}", f"low_{name}", f"high_{name}"]
    yield header
    for comparison in comparisons:
        scope = comparison.scope
        pair = comparison.pair
        result = comparison.result
        row: list[str | float | None] = [scope.model, scope.task, comparison.family.name]
        row += [pair.first, pair.second, pair.metric]
        row += [result.difference, result.low, result.high, result.level, result.n]
        row += [result.verdict, result.reason]
        for way in ways.values():
            other = comparison.other_results.get(way, result)  # The same, without such answers.
            row += [other.difference, other.low, other.high]
        yield row


def _planned_rows(analysis: Analysis) -> Rows:
    """Yield the comparisons that were chosen before looking, those of the lens among them."""
    return _result_rows([*analysis.comparisons, *analysis.lens])


def _best_score_rows(analysis: Analysis) -> Rows:
    """Yield the comparison of each scope's best score with length."""
    return _result_rows([ranking.against_length for ranking in analysis.best.values() if ranking])


def _random_bases_tables(among_random: dict[Scope, dict[str, Floats]]) -> list[ReportTable]:
    """Return a table that ranks A-cone among the same score under random bases, or no table.

    Args:
        among_random: By scope and metric, the metric's value under each random basis.
    """
    rows: list[list[TableEntry | str]] = []
    for scope, by_metric in among_random.items():
        for metric, random_values in by_metric.items():
            value = scope.estimate("a_cone", metric).value
            low, median, high = np.quantile(random_values, [0.025, 0.5, 0.975])
            random_entry = TableEntry(percent(median), interval_bounds(low, high))
            rank = percent(percentile(value, random_values))
            rows.append([scope.name, metric_name(metric), percent(value), random_entry, rank])
    if not rows:
        return []
    header = ["Answers of", "Metric", "A-cone", "Random bases: median (middle 95%)", "Percentile"]
    caption = (
        f"The stored hidden states under {BASES} random orthonormal bases. A percentile near 50 "
        "means that four random directions do as well as the U-Space basis."
    )
    return [ReportTable("A-cone among random bases", header, rows, caption, text_columns=2)]


COMPARISONS = Topic(
    _comparisons_section, results={"comparisons": _planned_rows, "best": _best_score_rows}
)
LENS = Topic(_lens_section)
