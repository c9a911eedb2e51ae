"""Grade and score the traces of run folders, one trace at a time."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.report.read.random_bases import RandomCones
from lm_eval_uspace.report.read.scored import AddedUse, RunFacts, ScoredCell, score_name, tagged
from lm_eval_uspace.scores.leaks import Leaks
from lm_eval_uspace.scores.outcome import Outcome, outcome
from lm_eval_uspace.scores.single_pass import SCORES, score
from lm_eval_uspace.stats.arrays import Floats
from lm_eval_uspace.traces.added import added_scores
from lm_eval_uspace.traces.cell import Cell
from lm_eval_uspace.traces.run import Run


@dataclass(frozen=True)
class Grading:
    rule: str
    why: str


@dataclass(frozen=True)
class _Graded:
    id: str
    outcome: Outcome
    other: Outcome
    """Under the rule that was not chosen."""
    scores: dict[str, float]
    forced: bool


def read_runs(runs: list[Run], rule: str | None) -> tuple[list[ScoredCell], Grading]:
    found = [(run, cell) for run in runs for cell in run.cells()]
    for run in runs:
        if not any(owner is run for owner, _ in found):
            raise UspaceError(
                f"{run.path} holds no task yet. Let its lm_eval command run, or name only the "
                "other run folders."
            )
    grading = _choose_rule(rule, {cell.grading for _, cell in found})
    models = _model_labels(runs)
    item_sets = Counter(task for task, _ in {(c.task, c.items.content_sha256) for _, c in found})
    cells = []
    for run, cell in found:
        several = item_sets[cell.task] > 1
        task = tagged(cell.task, cell.items.content_sha256[:8]) if several else cell.task
        cells.append(_read_cell(run, cell, models[run.fingerprint], task, grading.rule))
    return cells, grading


def _choose_rule(asked: str | None, recorded: set[str]) -> Grading:
    if asked:
        return Grading(asked, "as --grading asks")
    if len(recorded) == 1:
        return Grading(recorded.pop(), "as the runs recorded")
    return Grading("paper", "since the runs recorded different rules; --grading chooses")


def _model_labels(runs: list[Run]) -> dict[str, str]:
    """By fingerprint. Runs with the same one are the same model, whatever it was called."""
    names = {run.fingerprint: run.model for run in reversed(runs)}
    uses = Counter(names.values())
    return {key: tagged(name, key) if uses[name] > 1 else name for key, name in names.items()}


def _read_cell(run: Run, cell: Cell, model: str, task: str, rule: str) -> ScoredCell:
    damaged: list[Path] = []
    planned = cell.planned()
    leaks = Leaks()
    rows, random_bases = _read_traces(cell, rule, len(planned), damaged, leaks)
    rows.sort(key=lambda row: row.id)
    ids = [row.id for row in rows]
    scores = {name: np.array([row.scores[name] for row in rows]) for name in SCORES}
    added = _join_added(cell, ids, scores)
    pairs = [{row.outcome.correct, row.other.correct} for row in rows]
    facts = RunFacts(
        run=run,
        cell=cell,
        rule=rule,
        pending=len({cell.trace_path(id_) for id_ in planned - set(ids)} - set(damaged)),
        damaged=damaged,
        flipped=pairs.count({True, False}),
        read_by_one=sum(len(pair) == 2 and None in pair for pair in pairs),
        grader_problems=Counter(filter(None, (row.outcome.grader_problem for row in rows))),
        added=added,
        leaks=leaks,
        date=cell.date(),
        random_bases=random_bases,
    )
    status = np.array([row.outcome.status for row in rows], dtype=str)
    wrong = np.array([not row.outcome.correct for row in rows], dtype=bool)
    forced = np.array([row.forced for row in rows], dtype=bool)
    columns = ids, status, wrong, scores
    return ScoredCell(
        model,
        task,
        str(cell.seed),
        *columns,
        run.path,
        facts=facts,
        forced=forced if forced.any() else None,
    )


def _read_traces(
    cell: Cell, rule: str, expected: int, damaged: list[Path], leaks: Leaks
) -> tuple[list[_Graded], Floats]:
    other_rule = "careful" if rule == "paper" else "paper"
    rows, cones = [], RandomCones()
    traces = cell.traces(damaged.append)
    label = f"Reading {cell.task}, seed {cell.seed}"
    for trace in tqdm(traces, label, total=expected, leave=False, disable=None, delay=1):
        row = _Graded(
            trace.item_id,
            outcome(trace, rule, cell),
            outcome(trace, other_rule, cell),
            score(trace),
            bool(trace.forced),
        )
        rows.append(row)
        leaks.see(trace)
        if row.outcome.status == "scored":
            cones.add(trace.state)
    scored = [row for row in rows if row.outcome.status == "scored"]
    wrong = np.array([not row.outcome.correct for row in scored], dtype=bool)
    return rows, cones.metrics(wrong, np.array([row.scores["length"] for row in scored]))


def _join_added(cell: Cell, ids: list[str], scores: dict[str, Floats]) -> list[AddedUse]:
    """Put the added scores among `scores`, with NaN for the items that lack them."""
    uses = []
    for added in added_scores(cell):
        records = added.records()
        for name in added.scores:
            if score_name(name) in scores:
                raise UspaceError(
                    f"Two methods give a score named {name} in {cell.path}. Delete "
                    f"its folder added/{added.method}, and add it again under another name."
                )
            values = [records[id_]["values"].get(name) if id_ in records else None for id_ in ids]
            scores[score_name(name)] = np.array(values, dtype=np.float64)
        counts: Counter[str] = Counter()
        for id_ in records.keys() & set(ids):
            counts.update(records[id_]["counts"])
        uses.append(AddedUse(added, counts))
    return uses
