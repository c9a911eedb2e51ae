"""Grade and score the traces of run folders, one trace at a time."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from lm_eval_uspace.analysis.numbers.random_bases import RandomCones
from lm_eval_uspace.analysis.scored import (
    AddedUse,
    Answer,
    RunFacts,
    ScoredCell,
    if_any,
    score_name,
    tagged,
)
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.data.tables.csv_text import in_one_cell
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading.outcome import UNGRADED, Outcome, outcome, stored_outcome, unfit
from lm_eval_uspace.grading.rules import JUDGE, LABELS, RULES
from lm_eval_uspace.grading.task_verdicts import cell_rule, stored_verdicts, under_labels
from lm_eval_uspace.model.leaks import Leaks
from lm_eval_uspace.scores.choices import CHOICE_SCORES, SHELF, choice_outcome
from lm_eval_uspace.scores.single_pass import SCORES, absent_scores, score
from lm_eval_uspace.store.added import added_scores
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Floats as State
from lm_eval_uspace.store.trace import Trace


@dataclass(frozen=True)
class Grading:
    rule: str
    why: str


@dataclass(frozen=True)
class _Graded:
    id: str
    outcome: Outcome
    scores: dict[str, float]
    forced: bool = False
    answer: Answer | None = None
    by_task: bool | None = None
    """A stock task's own verdict, which it also gives an answer that is not scored."""
    absent: dict[str, str] = field(default_factory=dict)
    state: State | None = None
    retokenised: bool = False


def read_runs(runs: list[Run], rule: str | None) -> tuple[list[ScoredCell], Grading | None]:
    found = [(run, cell) for run in runs for cell in run.cells()]
    for run in runs:
        if not any(owner is run for owner, _ in found):
            raise UspaceError(
                f"{run.path} holds no task yet. Let its lm_eval command run, or name only the "
                "other run folders."
            )
    ours = {cell.grading for _, cell in found if not cell.items.is_stock}
    grading = _choose_rule(rule if rule in RULES else None, ours) if ours else None
    models = _model_labels(runs)
    item_sets = Counter(task for task, _ in {(c.task, c.items.content_sha256) for _, c in found})
    cells = []
    for run, cell in found:
        several = item_sets[cell.task] > 1
        task = tagged(cell.task, cell.items.content_sha256[:8]) if several else cell.task
        own_rule = grading.rule if grading and not cell.items.is_stock else cell_rule(cell, rule)
        cells.append(_read_cell(run, cell, models[run.fingerprint], task, own_rule))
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
    if run.of_choices:
        rows, random_bases = _read_choices(cell, rule), None
    else:
        rows, random_bases = _read_traces(cell, rule, len(planned), damaged, leaks)
    rows.sort(key=lambda row: row.id)
    ids = [row.id for row in rows]
    present = {"length", *(name for row in rows for name in row.scores)}
    names = [name for name in (*SCORES, *CHOICE_SCORES) if name in present]
    scores = {name: np.array([row.scores.get(name, np.nan) for row in rows]) for name in names}
    added = _join_added(cell, ids, scores)
    facts = RunFacts(
        run=run,
        cell=cell,
        rule=rule,
        pending=len({cell.trace_path(id_) for id_ in planned - set(ids)} - set(damaged)),
        damaged=damaged,
        answers=[row.answer for row in rows if row.answer],
        added=added,
        leaks=leaks,
        retokenised=sum(row.retokenised for row in rows),
        absent={name: why for row in rows for name, why in row.absent.items()},
        date=cell.date(),
        random_bases=random_bases,
    )
    status = np.array([row.outcome.status for row in rows], dtype=str)
    wrong = np.array([not (row.outcome.correct or row.by_task) for row in rows], dtype=bool)
    judged = np.array([row.by_task is not None for row in rows], dtype=bool) & (status != "scored")
    forced = np.array([row.forced for row in rows], dtype=bool)
    is_text = run.engine.get("of") == "logged samples" and run.block is None
    unit = "characters" if is_text else "tokens"
    read = ScoredCell(model, task, str(cell.seed), ids, status, wrong, scores, run.path, unit=unit)
    if len({row.state.shape for row in rows if row.state is not None and row.state.size}) == 1:
        read = replace(read, states=_stacked([row.state for row in rows]))
    return replace(read, facts=facts, forced=if_any(forced), judged=if_any(judged))


def _stacked(states: list[State | None]) -> State:
    """NaN for an answer that has none, as it was never replayed."""
    stacked = np.full(
        (len(states), max(len(s) for s in states if s is not None)), np.nan, np.float32
    )
    for row, state in enumerate(states):
        if state is not None and state.size:
            stacked[row] = state
    return stacked


def _read_choices(cell: Cell, rule: str) -> list[_Graded]:
    rows = []
    for id_, record in cell.records(SHELF).items():
        status, scores = choice_outcome(record["logprobs"][: record["options"]])
        correct = stored_verdicts(cell, id_, record["logprobs"]).get(rule)
        graded = Outcome(UNGRADED if correct is None else "scored", correct)
        rows.append(_Graded(id_, Outcome(status) if status else graded, scores))
    return rows


def _read_traces(
    cell: Cell, rule: str, expected: int, damaged: list[Path], leaks: Leaks
) -> tuple[list[_Graded], Floats | None]:
    stored = [name for name in (JUDGE, LABELS) if cell.has_verdicts(name)]
    base = under_labels(cell) if LABELS in (rule, *stored) else rule
    rules = dict.fromkeys(
        [*([] if cell.items.is_stock else ["paper", "careful"]), base, *stored, rule]
    )
    rows, cones = [], RandomCones()
    traces = cell.traces(damaged.append)
    label = f"Reading {cell.task}, seed {cell.seed}"
    for trace in tqdm(traces, label, total=expected, leave=False, disable=None, delay=1):
        answer = _answer(trace, cell, rules, base)
        row = _Graded(answer.id, answer.outcomes[rule], score(trace), bool(trace.forced), answer)
        if cell.items.is_stock and row.outcome.status not in ("scored", "non_finite"):
            by_task = stored_verdicts(cell, row.id, trace.answer)
            row = replace(row, by_task=by_task.get(base if rule == LABELS else rule))
        rows.append(
            replace(
                row, absent=absent_scores(trace), state=trace.state, retokenised=trace.retokenised
            )
        )
        leaks.see(trace)
        if row.outcome.status == "scored" and "a_cone" in row.scores:
            cones.add(trace.state)
    scored = [row for row in rows if row.outcome.status == "scored"]
    if not all("a_cone" in row.scores for row in rows):
        return rows, None
    wrong = np.array([not row.outcome.correct for row in scored], dtype=bool)
    return rows, cones.metrics(wrong, np.array([row.scores["length"] for row in scored]))


def _answer(trace: Trace, cell: Cell, rules: Collection[str], under: str) -> Answer:
    """`under` is the rule of an answer without a label, which is costly to look up each time."""
    outcomes = {rule: outcome(trace, rule, cell) for rule in rules if rule != LABELS}
    if LABELS in rules:
        label = None if unfit(trace) else stored_outcome(cell, trace, LABELS)
        outcomes[LABELS] = label or outcomes[under]
    texts = trace.item.with_options, " | ".join(trace.item.as_gold.answers), trace.answer
    question, gold, text = map(in_one_cell, texts)
    return Answer(
        trace.item_id, trace.item.kind, question, trace.item.shown_golds, gold, text, outcomes
    )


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
