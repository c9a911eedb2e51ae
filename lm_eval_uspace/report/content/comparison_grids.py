"""Tables of paired comparisons, and of a_cone among random bases."""

import numpy as np

from lm_eval_uspace import words
from lm_eval_uspace.analysis.numbers.analysis import AmongRandom
from lm_eval_uspace.analysis.numbers.comparisons import Compared
from lm_eval_uspace.analysis.numbers.random_bases import BASES
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.report import glossary
from lm_eval_uspace.report.content.document import Entry, Grid, interval_entry


def comparison_grids(compared: list[Compared], title: str) -> list[Grid]:
    """One table per scope."""
    grids = []
    for scope, own in grouped(compared, lambda one: one.scope).items():
        level = words.level(own[0].result.level)
        header = ["Comparison", "Metric", "Verdict", f"Difference ({level} interval)", "Items"]
        rows = [_comparison_row(one) for one in own]
        if any(one.with_truncated for one in own):
            header.insert(4, "With truncated as wrong")
            for one, row in zip(own, rows, strict=True):
                row.insert(4, interval_entry(one.with_truncated or one.result, signed=True))
        grids.append(Grid(f"{title}: {scope.name}", header, rows, "", 3))
    return grids


def _comparison_row(one: Compared) -> list[Entry]:
    pair, result = one.pair, one.result
    return [
        Entry(f"{glossary.title(pair.first)} against {glossary.title(pair.second)}"),
        Entry(words.metric_name(pair.metric)),
        Entry(f"{result.verdict}: {result.reason}" if result.reason else result.verdict),
        interval_entry(result, signed=True),
        Entry(words.part(result.n, result.n + result.missing)),
    ]


def random_grids(among_random: list[AmongRandom]) -> list[Grid]:
    rows = []
    for one in among_random:
        low, median, high = np.quantile(one.random, [0.025, 0.5, 0.975])
        texts = [one.scope.name, words.metric_name(one.metric), words.percent(one.value)]
        random = Entry(words.percent(median), words.between(low, high))
        rows.append([*map(Entry, texts), random, Entry(words.percent(one.percentile))])
    header = ["Answers of", "Metric", "A-cone", "Random bases: median (middle 95%)", "Percentile"]
    caption = (
        f"The stored hidden states under {BASES} random orthonormal bases. A percentile near 50 "
        "means that four random directions do as well as the U-Space basis."
    )
    return [Grid("A-cone among random bases", header, rows, caption, 2)] if rows else []
