"""Tables that describe the report's input: statuses, lengths, added scores and run settings.

These tables form the report's last two topics, "What was left out?" and "Settings".
"""

from collections import Counter

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.columns import ALL_STATUSES
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.estimates import ACCURACIES, ANSWERS, Estimates
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.bins import bin_sizes
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.report.content.document import ReportTable, Section, TableEntry, interval_entry
from lm_eval_uspace.report.content.score_tables import all_answers_title, cost_text
from lm_eval_uspace.report.content.topic import Topic
from lm_eval_uspace.report.glossary import define_statuses
from lm_eval_uspace.utils.formatting import (
    NOT_AVAILABLE,
    flatten_settings,
    format_assignments,
    join_with_and,
    percent,
    remove_tag,
    truncate_text,
    utc_time,
)
from lm_eval_uspace.utils.grouping import group_by

_CELL_HEADER = ("Model", "Task", "Seed")


def _cell_entries(cell: ScoredCell) -> list[TableEntry]:
    """Return the entries under `_CELL_HEADER`, which name a cell at the start of its row."""
    task = cell.task
    last_run_time = ""
    items = cell.info.item_set
    if items and cell.info.date:  # Both are None unless the cell was read from a run folder.
        # A built-in task has its own items, so it needs no remark that they are not the paper's.
        if not items.is_paper and not items.is_builtin:
            task += " (not the paper's items)"
        # A tag such as `[1a2b3c4d]` marks one of several versions of a task. To show which version
        # is the newer, we give the time at which the run last added to this cell.
        has_tag = remove_tag(cell.task) != cell.task
        if has_tag:
            last_run_time = utc_time(cell.info.date)
    return [TableEntry(cell.model), TableEntry(task, detail=last_run_time), TableEntry(cell.seed)]


def _status_counts(cell: ScoredCell) -> Counter[str]:
    """Count a cell's items by status, including those that have no row in the answer table."""
    counts_without_row = {
        "missing": cell.n_missing,  # The item's request failed.
        "damaged": len(cell.info.damaged),  # The trace's file cannot be read.
        # An unfinished run is read in the shuffled order, up to the first item that it has yet to
        # finish. The remaining items are pending, even those that already have an answer.
        "pending": cell.info.pending,
    }
    return Counter(cell.status.tolist()) + Counter(counts_without_row)


def _left_out_sentence(cells: list[ScoredCell]) -> str:
    """Answer the question "What was left out?": how many answers were not scored, and why."""
    counts: Counter[str] = Counter()
    for cell in cells:
        counts += _status_counts(cell)
    del counts["scored"]
    total = sum(cell.n_asked for cell in cells)
    if not counts:
        return f"Nothing: all {total:,} answers were scored."
    details = join_with_and(f"{count:,} {status}" for status, count in counts.most_common())
    return f"{counts.total():,} of {total:,} answers: {details}."


def _status_table(cells: list[ScoredCell]) -> ReportTable:
    """Return a table of how many items of each cell have each status."""
    counts_by_cell = {cell: _status_counts(cell) for cell in cells}
    statuses = []
    for status in (*ALL_STATUSES, "damaged", "pending"):  # `ALL_STATUSES` includes "missing".
        if status == "scored" or any(counts[status] for counts in counts_by_cell.values()):
            statuses.append(status)
    # `cell.forced` is True for each answer whose thinking was ended by a forced marker.
    has_forced = any(cell.forced.any() for cell in cells)
    header = [*_CELL_HEADER, "Items", *statuses]
    if has_forced:
        header.append("Of all these, forced")  # These answers are also counted under a status.
    rows = []
    for cell, counts in counts_by_cell.items():
        numbers = [cell.n_asked] + [counts[status] for status in statuses]
        if has_forced:
            numbers.append(int(cell.forced.sum()))
        rows.append(_cell_entries(cell) + [TableEntry(f"{number:,}") for number in numbers])
    caption = "A row's statuses add up to its items. A status that no item has is not shown."
    caption = " ".join([caption, *define_statuses(statuses)])
    # The first `text_columns` columns hold words, and the others hold numbers.
    return ReportTable("Status", header, rows, caption, text_columns=len(_CELL_HEADER))


def _length_table(cells: list[ScoredCell], estimates: Estimates) -> ReportTable:
    """Return a table of each cell's accuracy, median lengths and usable length bins."""
    rows = []
    for cell in cells:
        if not cell.ids:  # The cell has no answers.
            continue
        wrong = cell.wrong[cell.scored]
        length = cell.length[cell.scored]
        answers_per_bin, is_bin_usable = bin_sizes(wrong, length)
        n_nonempty_bins = (answers_per_bin > 0).sum()
        row = _cell_entries(cell)
        for metric in ACCURACIES:  # Over the scored answers, and over all answers.
            # An accuracy depends on no score, so `ANSWERS` stands in for the score's name.
            accuracy = estimates.average([cell], ANSWERS, metric)
            row.append(interval_entry(accuracy))
        row.append(_median_entry(length[~wrong]))
        row.append(_median_entry(length[wrong]))
        row.append(TableEntry(f"{is_bin_usable.sum()} of {n_nonempty_bins}"))
        # `usable_share` is the share of the scored answers that lie in usable bins.
        row.append(TableEntry(percent(cell.usable_share)))
        rows.append(row)
    header = [
        *_CELL_HEADER,
        "Accuracy",
        # The accuracy over all answers. Its title is "Unscored as wrong", or "All answers" if a
        # built-in task gave its own verdict on answers that are not scored.
        all_answers_title(cells),
        "Median length, right",
        "Median length, wrong",
        "Usable bins",
        "In usable bins",
    ]
    caption = "A usable bin has 20 scored items or more, with both right and wrong answers."
    return ReportTable("Accuracy and length", header, rows, caption, text_columns=len(_CELL_HEADER))


def _median_entry(lengths: Floats) -> TableEntry:
    if len(lengths) == 0:
        return TableEntry(NOT_AVAILABLE)
    # `.10g` writes 1,234 or 1,234.5, without an exponent or a trailing ".0".
    return TableEntry(f"{np.median(lengths):,.10g}")


def _added_score_tables(table: AnswerTable) -> list[ReportTable]:
    """Return a list of one table, with the methods that `uspace score` added, or [] if none."""
    rows = []
    # `run_folder_cells` gives the cells from run folders, each with the facts about its run.
    for cell, run_facts in table.run_folder_cells():
        # `problem_counts` says how often the method met each problem, such as `too_few_samples`.
        for method_record, _score_names, problem_counts in run_facts.added:
            settings = format_assignments(method_record.settings)
            cost = cost_text(method_record)
            counts = format_assignments(problem_counts)
            rows.append([cell.name, method_record.method, cost, settings, counts])
    if not rows:
        return []
    cost_title = "Extra passes / samples / labels"
    header = ["Answers of", "Method", cost_title, "Settings", "Counts"]
    caption = "Passes and samples are per item. Counts are summed over the items."
    return [ReportTable("Added scores", header, rows, caption, text_columns=len(header))]


def _run_tables(table: AnswerTable) -> list[ReportTable]:
    """Return a table for each run folder, with its settings, provenance and item sets."""
    facts_by_cell = dict(table.run_folder_cells())
    cells_by_folder = group_by(facts_by_cell, lambda cell: facts_by_cell[cell].run.path)
    tables = []
    for run_cells in cells_by_folder.values():
        # All these cells belong to the same run, so its settings are read from the first cell.
        run_facts = facts_by_cell[run_cells[0]]
        fields = {"folder": run_facts.run.path.resolve().name}
        fields |= flatten_settings(run_facts.run.settings.to_json())
        if run_cells[0].info.is_greedy:
            fields["decoding"] = "greedy, so other seeds would not be independent repeats"
        fields |= flatten_settings(run_facts.run.manifest.get("provenance", {}), "provenance.")
        for cell in run_cells:
            stored_cell = facts_by_cell[cell].cell  # The cell as it is stored in the run folder.
            fields[cell.task] = _describe_items(stored_cell.items)
        rows = [[TableEntry(key), TableEntry(truncate_text(text))] for key, text in fields.items()]
        tables.append(ReportTable(run_cells[0].model, ["Setting", "Value"], rows, text_columns=2))
    return tables


def _describe_items(items: ItemSet) -> str:
    if items.is_builtin:
        origin = items.source  # Where the questions came from.
    elif items.is_paper:
        origin = "the paper's"
    else:
        origin = "not the paper's"
    return f"{items.size:,} items, {origin}; ids' SHA-256 {items.ids_sha256}"


def _left_out_section(analysis: Analysis) -> Section:
    """Build the section on the answers that were not scored."""
    introduction = (
        "An answer is scored if it was finished and could be graded. The paper's metrics use only "
        "scored answers. But an answer that hits the token budget is itself a sign of trouble, so "
        'the columns "Unscored as wrong" count every answer that was generated. The columns '
        '"All answers" also count every answer, but use the verdict of a built-in lm-eval task '
        "where there is one."
    )
    cells = analysis.cells
    tables = [_status_table(cells), _length_table(cells, analysis.layout.estimates)]
    return Section("What was left out?", [introduction], tables, answer=[_left_out_sentence(cells)])


def _settings_section(analysis: Analysis) -> Section:
    """Build the section with the settings of each run and of each added score."""
    run_tables = _run_tables(analysis.table)
    parts = [Section(table.title, tables=[table], folded=True) for table in run_tables]
    return Section("Settings", tables=_added_score_tables(analysis.table), parts=parts)


LEFT_OUT = Topic(_left_out_section)
SETTINGS = Topic(_settings_section)
