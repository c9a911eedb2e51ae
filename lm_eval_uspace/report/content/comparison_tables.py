"""Tables that compare two scores on the same answers, and A-cone with random bases.

`sections` puts them under "Is the difference real?" and "Does the lens add anything?".
"""

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.random_bases import BASES, percentile
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.report.content.document import ReportTable, TableEntry, interval_entry
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import (
    confidence_level,
    interval_bounds,
    metric_name,
    part_of_total,
    percent,
)
from lm_eval_uspace.utils.grouping import group_by


def comparison_tables(comparisons: list[ScoreComparison], title: str) -> list[ReportTable]:
    """Return a table for each scope, with a row for each of its comparisons."""
    tables = []
    by_scope = group_by(comparisons, lambda comparison: comparison.scope)
    for scope, scope_comparisons in by_scope.items():
        level = confidence_level(scope_comparisons[0].result.level)
        has_truncated = any(comparison.with_truncated for comparison in scope_comparisons)
        header = ["Comparison", "Metric", "Verdict", f"Difference ({level} interval)"]
        if has_truncated:
            header.append("With truncated as wrong")
        header.append("Items")
        rows = [
            _comparison_row(comparison, has_truncated=has_truncated)
            for comparison in scope_comparisons
        ]
        tables.append(ReportTable(f"{title}: {scope.name}", header, rows, text_columns=3))
    return tables


def _comparison_row(comparison: ScoreComparison, *, has_truncated: bool) -> list[TableEntry]:
    """Return one row. `has_truncated` adds the difference with truncated answers as wrong."""
    pair = comparison.pair
    result = comparison.result
    row = [
        TableEntry(f"{score_title(pair.first)} against {score_title(pair.second)}"),
        TableEntry(metric_name(pair.metric)),
        TableEntry(f"{result.verdict}: {result.reason}" if result.reason else result.verdict),
        interval_entry(result, signed=True),
    ]
    if has_truncated:
        # A comparison without truncated answers is the same both ways.
        row.append(interval_entry(comparison.with_truncated or result, signed=True))
    row.append(TableEntry(part_of_total(result.n, result.n + result.missing)))
    return row


def random_bases_tables(among_random: dict[Scope, dict[str, Floats]]) -> list[ReportTable]:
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
