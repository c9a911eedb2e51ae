"""Tables of paired comparisons, and of a_cone among random bases."""

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import Compared
from lm_eval_uspace.analysis.numbers.random_bases import BASES, percentile
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.report import glossary
from lm_eval_uspace.report.content.document import Entry, Grid, interval_entry
from lm_eval_uspace.utils import formatting
from lm_eval_uspace.utils.grouping import grouped


def comparison_grids(compared: list[Compared], title: str) -> list[Grid]:
    """One table per scope."""
    grids = []
    for scope, own in grouped(compared, lambda one: one.scope).items():
        level = formatting.level(own[0].result.level)
        header = ["Comparison", "Metric", "Verdict", f"Difference ({level} interval)", "Items"]
        rows = [_comparison_row(one) for one in own]
        if any(one.with_truncated for one in own):
            header.insert(4, "With truncated as wrong")
            for one, row in zip(own, rows, strict=True):
                row.insert(4, interval_entry(one.with_truncated or one.result, signed=True))
        grids.append(Grid(f"{title}: {scope.name}", header, rows, "", 3))
    return grids


def _comparison_row(one: Compared) -> list[Entry | str]:
    pair, result = one.pair, one.result
    return [
        Entry(f"{glossary.title(pair.first)} against {glossary.title(pair.second)}"),
        Entry(formatting.metric_name(pair.metric)),
        Entry(f"{result.verdict}: {result.reason}" if result.reason else result.verdict),
        interval_entry(result, signed=True),
        Entry(formatting.part(result.n, result.n + result.missing)),
    ]


def random_grids(among_random: dict[Scope, dict[str, Floats]]) -> list[Grid]:
    rows: list[list[Entry | str]] = []
    for scope, by_metric in among_random.items():
        for metric, values in by_metric.items():
            own = scope.estimate("a_cone", metric).value
            low, median, high = np.quantile(values, [0.025, 0.5, 0.975])
            random = Entry(formatting.percent(median), formatting.between(low, high))
            place = formatting.percent(percentile(own, values))
            rows.append(
                [scope.name, formatting.metric_name(metric), formatting.percent(own), random, place]
            )
    header = ["Answers of", "Metric", "A-cone", "Random bases: median (middle 95%)", "Percentile"]
    caption = (
        f"The stored hidden states under {BASES} random orthonormal bases. A percentile near 50 "
        "means that four random directions do as well as the U-Space basis."
    )
    return [Grid("A-cone among random bases", header, rows, caption, 2)] if rows else []
