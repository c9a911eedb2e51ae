"""Tables of paired comparisons, and of a_cone among random bases."""

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.random_bases import BASES, percentile
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.report import glossary
from lm_eval_uspace.report.content.document import ReportTable, TableEntry, interval_entry
from lm_eval_uspace.utils.formatting import (
    confidence_level,
    interval_bounds,
    metric_name,
    part_of_total,
    percent,
)
from lm_eval_uspace.utils.grouping import group_by


def comparison_grids(compared: list[ScoreComparison], title: str) -> list[ReportTable]:
    """One table per scope."""
    grids = []
    for scope, own in group_by(compared, lambda one: one.scope).items():
        level = confidence_level(own[0].result.level)
        header = ["Comparison", "Metric", "Verdict", f"Difference ({level} interval)", "Items"]
        rows = [_comparison_row(one) for one in own]
        if any(one.with_truncated for one in own):
            header.insert(4, "With truncated as wrong")
            for one, row in zip(own, rows, strict=True):
                row.insert(4, interval_entry(one.with_truncated or one.result, signed=True))
        grids.append(ReportTable(f"{title}: {scope.name}", header, rows, "", 3))
    return grids


def _comparison_row(one: ScoreComparison) -> list[TableEntry | str]:
    pair, result = one.pair, one.result
    return [
        TableEntry(f"{glossary.title(pair.first)} against {glossary.title(pair.second)}"),
        TableEntry(metric_name(pair.metric)),
        TableEntry(f"{result.verdict}: {result.reason}" if result.reason else result.verdict),
        interval_entry(result, signed=True),
        TableEntry(part_of_total(result.n, result.n + result.missing)),
    ]


def random_grids(among_random: dict[Scope, dict[str, Floats]]) -> list[ReportTable]:
    rows: list[list[TableEntry | str]] = []
    for scope, by_metric in among_random.items():
        for metric, values in by_metric.items():
            own = scope.estimate("a_cone", metric).value
            low, median, high = np.quantile(values, [0.025, 0.5, 0.975])
            random = TableEntry(percent(median), interval_bounds(low, high))
            place = percent(percentile(own, values))
            rows.append([scope.name, metric_name(metric), percent(own), random, place])
    header = ["Answers of", "Metric", "A-cone", "Random bases: median (middle 95%)", "Percentile"]
    caption = (
        f"The stored hidden states under {BASES} random orthonormal bases. A percentile near 50 "
        "means that four random directions do as well as the U-Space basis."
    )
    return [ReportTable("A-cone among random bases", header, rows, caption, 2)] if rows else []
