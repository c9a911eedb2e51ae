"""Our accuracy beside a stock lm-eval task's, with all that makes them differ."""

from functools import partial
from pathlib import PurePosixPath

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import (
    ANSWERS,
    LEVEL,
    BootstrapSeries,
    Estimate,
    combine,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.read.leaderboard import LeaderboardResult
from lm_eval_uspace.report.content.document import ReportTable, Section, TableEntry, interval_entry
from lm_eval_uspace.utils.formatting import (
    NOT_AVAILABLE,
    assignments,
    counted,
    join_with_and,
    percent,
    untagged,
)

_CAPTION = (
    "Accuracy in percent. The stock tasks exclude nothing, so the figure to set beside theirs is "
    "ours over all items, with the unscored ones counted as wrong."
)


def leaderboard_section(results: list[LeaderboardResult], scopes: list[Scope]) -> Section:
    header = ["Ours", "Stock task", "Items", "Stock", "Ours, all", "Ours, scored", "Difference"]
    rows, differences, text = [], [], []
    files = {stock.path for stock in results}
    for stock in results:
        partners = _partners(stock, scopes)
        if not partners:
            text.append(
                f"{stock.path.name} has {stock.task.name} at {percent(stock.accuracy)}% for "
                f"{stock.model}. This report has no run of that model on that benchmark."
            )
        for scope in partners:
            rows += _rows(stock, scope, name_file=len(files) > 1)
            title = f"What differs: {scope.name} and {stock.task.name} ({stock.path.name})"
            table = _differences(stock, scope)
            differences.append(ReportTable(title, ["", "Stock", "Ours"], table, text_columns=3))
    accuracy = (
        [ReportTable("Accuracy", header, rows, _CAPTION, 3, in_terminal=True)] if rows else []
    )
    return Section("Beside the leaderboard", text, [*accuracy, *differences])


def _same_model(stock: LeaderboardResult, scope: Scope) -> bool:
    """A local copy of a model has the last part of its hub name."""
    ours, theirs = PurePosixPath(untagged(scope.model)), PurePosixPath(stock.model)
    return ours.name.lower() == theirs.name.lower()


def _partners(stock: LeaderboardResult, scopes: list[Scope]) -> list[Scope]:
    """Runs of the same model. Failing that the only model there is, which `_rows` points out."""
    same_task = [scope for scope in scopes if untagged(scope.task) in stock.task.ours]
    if len({scope.model for scope in scopes}) == 1:
        return same_task
    return [scope for scope in same_task if _same_model(stock, scope)]


def _rows(stock: LeaderboardResult, scope: Scope, *, name_file: bool) -> list[list[TableEntry]]:
    other = "" if _same_model(stock, scope) else f" of ANOTHER MODEL, {stock.model}"
    names = [
        TableEntry(scope.name),
        TableEntry(stock.task.name + other, stock.path.stem * name_file),
    ]
    ours = [interval_entry(scope.estimate(ANSWERS, m)) for m in ("acc_all", "acc")]
    none = TableEntry(NOT_AVAILABLE)
    rows = [[*names, TableEntry("each its own"), TableEntry(percent(stock.accuracy)), *ours, none]]
    if n := len({id_ for cell in scope.cells for id_ in cell.ids} & (stock.right or {}).keys()):
        *figures, gap = _on_shared_items(stock.right or {}, scope)
        entries = [*map(interval_entry, figures), none, interval_entry(gap, signed=True)]
        rows.append([*names, TableEntry(f"{n:,} shared"), *entries])
    return rows


def _on_shared_items(right: dict[str, float], scope: Scope) -> list[Estimate]:
    """The stock task's accuracy, ours with the unscored items as wrong, and ours minus theirs."""
    theirs, ours, gaps = {}, {}, {}
    for cell in scope.cells:
        values = np.array([right.get(id_, np.nan) for id_ in cell.ids])
        if n := int((~np.isnan(values)).sum()):
            mean = partial(scope.estimates.resamplers[cell].mean_series, resamples=scope.resamples)
            theirs[cell] = BootstrapSeries(mean(values), n)
            ours[cell] = BootstrapSeries(mean(np.where(np.isnan(values), np.nan, ~cell.wrong)), n)
            gaps[cell] = BootstrapSeries(ours[cell].values - theirs[cell].values, n)
    return [combine(series, LEVEL) for series in (theirs, ours, gaps)]


def _differences(stock: LeaderboardResult, scope: Scope) -> list[tuple[str, str, str]]:
    facts, unknown = scope.cells[0].facts, "not recorded in a score table"
    ids = {id_ for cell in scope.cells for id_ in cell.ids}
    total = sum(len(cell.ids) for cell in scope.cells)
    items = f"{stock.n:,}"
    if len(stock.parts) < len(stock.task.parts):
        items += f", from {len(stock.parts)} of the {len(stock.task.parts)} subjects"
    if stock.right is None:
        items += "; run it with --log_samples to compare on shared items"
    else:
        items += f", with {len(ids & stock.right.keys()):,} ids in common"
    generation = facts.run.settings.to_json().get("generation", {}) if facts else None
    return [
        ("Model", stock.model, scope.model),
        ("Shots", join_with_and(map(str, stock.shots)), "0" if facts else unknown),
        ("Items", items, f"{len(ids):,}, under {counted(len(scope.cells), 'seed')}"),
        (
            "Prompt",
            f"lm-eval's, {'with' if stock.chat_template else 'without'} a chat template",
            "the paper's" if facts else unknown,
        ),
        (
            "Generation",
            assignments(stock.generation) or "none",
            unknown if generation is None else assignments(generation),
        ),
        (
            "Grading",
            stock.task.grading,
            f"the {facts.rule} rule, on the answer without its thinking" if facts else unknown,
        ),
        (
            "Exclusions",
            "none: an unfinished or unreadable answer is wrong",
            f'{total - scope.n_scored:,} of {total:,} unscored: wrong in "all", not in "scored"',
        ),
    ]
