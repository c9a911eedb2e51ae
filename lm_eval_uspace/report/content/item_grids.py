"""Tables of what went in: statuses, lengths, added scores and the runs' settings."""

from collections import Counter

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import ACCURACIES, ANSWERS, Estimates
from lm_eval_uspace.analysis.scored import ALL_STATUSES, ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.bins import bin_sizes
from lm_eval_uspace.report.content.document import Entry, Grid, interval_entry
from lm_eval_uspace.report.content.score_grids import all_answers_title, cost_text
from lm_eval_uspace.utils import formatting
from lm_eval_uspace.utils.formatting import untagged
from lm_eval_uspace.utils.grouping import grouped

_NAMES = ("Model", "Task", "Seed")


def _names(cell: ScoredCell) -> list[Entry]:
    own = cell.facts and not (cell.facts.cell.items.is_paper or cell.facts.cell.items.is_stock)
    task = f"{cell.task} (not the paper's items)" if own else cell.task
    date = (
        formatting.when(cell.facts.date) if cell.facts and untagged(cell.task) != cell.task else ""
    )
    return [Entry(cell.model), Entry(task, date), Entry(cell.seed)]


def status_counts(cell: ScoredCell) -> Counter[str]:
    absent = {"missing": len(cell.missing), "damaged": len(cell.damaged), "pending": cell.pending}
    return Counter(cell.status.tolist()) + Counter(absent)


def left_out_answer(cells: list[ScoredCell]) -> str:
    counts, total = sum(map(status_counts, cells), Counter[str]()), sum(c.n_asked for c in cells)
    del counts["scored"]
    if not counts:
        return f"Nothing: all {total:,} answers were scored."
    each = formatting.listed(f"{n:,} {status}" for status, n in counts.most_common())
    return f"{counts.total():,} of {total:,} answers: {each}."


def status_grid(cells: list[ScoredCell]) -> Grid:
    counts = [status_counts(cell) for cell in cells]
    every = (*ALL_STATUSES, "damaged", "pending")
    shown = [name for name in every if name == "scored" or any(one[name] for one in counts)]
    rows = [
        [*_names(cell), *(Entry(f"{n:,}") for n in (cell.n_asked, *(one[name] for name in shown)))]
        for cell, one in zip(cells, counts, strict=True)
    ]
    if any(cell.forced.any() for cell in cells):
        shown.append("Of all these, forced")
        for cell, row in zip(cells, rows, strict=True):
            row.append(Entry(f"{cell.forced.sum():,}"))
    caption = "A row's statuses add up to its items. A status that no item has is not shown."
    return Grid("Status", [*_NAMES, "Items", *shown], rows, caption, 3)


def length_grid(cells: list[ScoredCell], estimates: Estimates) -> Grid:
    rows = []
    for cell in [cell for cell in cells if cell.ids]:
        wrong, length = cell.wrong[cell.scored], cell.length[cell.scored]
        accuracies = [interval_entry(estimates.of([cell], ANSWERS, m)) for m in ACCURACIES]
        share = Entry(formatting.percent(cell.usable_share))
        sizes, usable = bin_sizes(wrong, length)
        bins = f"{usable.sum()} of {(sizes > 0).sum()}"
        medians = [_median(length[~wrong]), _median(length[wrong])]
        rows.append([*_names(cell), *accuracies, *medians, Entry(bins), share])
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
    return Grid("Accuracy and length", header, rows, caption, 3)


def _median(lengths: Floats) -> Entry:
    return Entry(f"{np.median(lengths):,.10g}" if len(lengths) else formatting.NONE)


def added_grids(cells: list[ScoredCell]) -> list[Grid]:
    rows = [
        [
            cell.name,
            added.method,
            cost_text(added),
            *map(formatting.assignments, (added.settings, counts)),
        ]
        for cell in cells
        if cell.facts
        for added, counts in cell.facts.added.items()
    ]
    header = ["Answers of", "Method", "Extra passes / samples / labels", "Settings", "Counts"]
    caption = "Cost is per item. Counts are summed over the items."
    return [Grid("Added scores", header, rows, caption, len(header))] if rows else []


def run_grids(cells: list[ScoredCell]) -> list[Grid]:
    grids = []
    recorded = [(cell.model, cell.task, cell.facts) for cell in cells if cell.facts]
    for own in grouped(recorded, lambda one: one[2].run.path).values():
        model, _, facts = own[0]
        fields = {
            "folder": facts.run.path.resolve().name,
            **formatting.flattened(facts.run.settings.to_json()),
        }
        if facts.greedy:
            fields["decoding"] = "greedy, so other seeds would not be independent repeats"
        fields |= formatting.flattened(facts.run.manifest.get("provenance", {}), "provenance.")
        for _, task, one in own:
            items = one.cell.items
            whose = "the paper's" if items.is_paper else "not the paper's"
            whose = items.source if items.is_stock else whose
            fields[task] = f"{items.size:,} items, {whose}; ids' SHA-256 {items.ids_sha256}"
        rows = [[Entry(key), Entry(formatting.shortened(text))] for key, text in fields.items()]
        grids.append(Grid(model, ["Setting", "Value"], rows, text_columns=2))
    return grids
