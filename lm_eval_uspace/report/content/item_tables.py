"""Tables of what went in: statuses, lengths, added scores and the runs' settings."""

from collections import Counter

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import ACCURACIES, ANSWERS, Estimates
from lm_eval_uspace.analysis.scored import ALL_STATUSES, ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.bins import bin_sizes
from lm_eval_uspace.report.content.document import ReportTable, TableEntry, interval_entry
from lm_eval_uspace.report.content.score_tables import all_answers_title, cost_text
from lm_eval_uspace.utils.formatting import (
    NOT_AVAILABLE,
    assignments,
    flattened,
    join_with_and,
    percent,
    shortened,
    untagged,
    utc_time,
)
from lm_eval_uspace.utils.grouping import group_by

_NAMES = ("Model", "Task", "Seed")


def _names(cell: ScoredCell) -> list[TableEntry]:
    own = cell.facts and not (cell.facts.cell.items.is_paper or cell.facts.cell.items.is_builtin)
    task = f"{cell.task} (not the paper's items)" if own else cell.task
    date = utc_time(cell.facts.date) if cell.facts and untagged(cell.task) != cell.task else ""
    return [TableEntry(cell.model), TableEntry(task, date), TableEntry(cell.seed)]


def status_counts(cell: ScoredCell) -> Counter[str]:
    absent = {"missing": len(cell.missing), "damaged": len(cell.damaged), "pending": cell.pending}
    return Counter(cell.status.tolist()) + Counter(absent)


def left_out_answer(cells: list[ScoredCell]) -> str:
    counts, total = sum(map(status_counts, cells), Counter[str]()), sum(c.n_asked for c in cells)
    del counts["scored"]
    if not counts:
        return f"Nothing: all {total:,} answers were scored."
    each = join_with_and(f"{n:,} {status}" for status, n in counts.most_common())
    return f"{counts.total():,} of {total:,} answers: {each}."


def status_grid(cells: list[ScoredCell]) -> ReportTable:
    counts = [status_counts(cell) for cell in cells]
    every = (*ALL_STATUSES, "damaged", "pending")
    shown = [name for name in every if name == "scored" or any(one[name] for one in counts)]
    rows = [
        [
            *_names(cell),
            *(TableEntry(f"{n:,}") for n in (cell.n_asked, *(one[name] for name in shown))),
        ]
        for cell, one in zip(cells, counts, strict=True)
    ]
    if any(cell.forced.any() for cell in cells):
        shown.append("Of all these, forced")
        for cell, row in zip(cells, rows, strict=True):
            row.append(TableEntry(f"{cell.forced.sum():,}"))
    caption = "A row's statuses add up to its items. A status that no item has is not shown."
    return ReportTable("Status", [*_NAMES, "Items", *shown], rows, caption, 3)


def length_grid(cells: list[ScoredCell], estimates: Estimates) -> ReportTable:
    rows = []
    for cell in [cell for cell in cells if cell.ids]:
        wrong, length = cell.wrong[cell.scored], cell.length[cell.scored]
        accuracies = [interval_entry(estimates.of([cell], ANSWERS, m)) for m in ACCURACIES]
        share = TableEntry(percent(cell.usable_share))
        sizes, usable = bin_sizes(wrong, length)
        bins = f"{usable.sum()} of {(sizes > 0).sum()}"
        medians = [_median(length[~wrong]), _median(length[wrong])]
        rows.append([*_names(cell), *accuracies, *medians, TableEntry(bins), share])
    lengths = ["Median length, right", "Median length, wrong"]
    header = [
        *_NAMES,
        "Accuracy",
        all_answers_title(cells),
        *lengths,
        "Usable bins",
        "In usable bins",
    ]
    caption = "A usable bin has 20 scored items or more, with both right and wrong answers."
    return ReportTable("Accuracy and length", header, rows, caption, 3)


def _median(lengths: Floats) -> TableEntry:
    return TableEntry(f"{np.median(lengths):,.10g}" if len(lengths) else NOT_AVAILABLE)


def added_grids(cells: list[ScoredCell]) -> list[ReportTable]:
    rows = [
        [
            cell.name,
            added.method,
            cost_text(added),
            *map(assignments, (added.settings, counts)),
        ]
        for cell in cells
        if cell.facts
        for added, counts in cell.facts.added.items()
    ]
    header = ["Answers of", "Method", "Extra passes / samples / labels", "Settings", "Counts"]
    caption = "Cost is per item. Counts are summed over the items."
    return [ReportTable("Added scores", header, rows, caption, len(header))] if rows else []


def run_grids(cells: list[ScoredCell]) -> list[ReportTable]:
    grids = []
    recorded = [(cell.model, cell.task, cell.facts) for cell in cells if cell.facts]
    for own in group_by(recorded, lambda one: one[2].run.path).values():
        model, _, facts = own[0]
        fields = {
            "folder": facts.run.path.resolve().name,
            **flattened(facts.run.settings.to_json()),
        }
        if facts.greedy:
            fields["decoding"] = "greedy, so other seeds would not be independent repeats"
        fields |= flattened(facts.run.manifest.get("provenance", {}), "provenance.")
        for _, task, one in own:
            items = one.cell.items
            whose = "the paper's" if items.is_paper else "not the paper's"
            whose = items.source if items.is_builtin else whose
            fields[task] = f"{items.size:,} items, {whose}; ids' SHA-256 {items.ids_sha256}"
        rows = [[TableEntry(key), TableEntry(shortened(text))] for key, text in fields.items()]
        grids.append(ReportTable(model, ["Setting", "Value"], rows, text_columns=2))
    return grids
