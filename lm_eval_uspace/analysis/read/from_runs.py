"""Run folders as `ScoredCell`s: each trace is graded and scored, and the parts of a run merge."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lm_eval_uspace.analysis.read.names import with_names
from lm_eval_uspace.analysis.scored import (
    ALONG,
    PREDICTION,
    SHARES,
    TENTHS,
    AddedUse,
    Answer,
    RunFacts,
    ScoredCell,
    if_any,
    score_name,
)
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.data.tables.csv_text import in_one_cell
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import digest
from lm_eval_uspace.grading.grader import UNGRADED, Grader, Outcome, split_grading
from lm_eval_uspace.grading.rules import DEFAULT_RULE, JUDGE, RULES
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.model.leaks import Leaks
from lm_eval_uspace.scores.choices import (
    CHOICE_SCORES,
    NO_TEXTS,
    SHELF,
    choice_outcome,
    ranked_values,
)
from lm_eval_uspace.scores.registry import absent_scores, free_scores, score
from lm_eval_uspace.store.added import added_scores
from lm_eval_uspace.store.cell import Cell, file_stem
from lm_eval_uspace.store.cone import category_shares
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.shard import whole_of
from lm_eval_uspace.store.trace import Floats as State
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore


@dataclass(frozen=True)
class Grading:
    """The rule for our own tasks, and why it is that one."""

    rule: str
    why: str


@dataclass(frozen=True)
class _Row:
    """One answer, without its tokens."""

    cell: Cell
    id: str
    question: str
    content: str
    """A hash of what the model gave, to tell a copy from another answer to the same item."""
    scores: dict[str, float]
    outcomes: dict[str, Outcome]
    by_task: bool | None = None
    """A stock task's own verdict, which it also gives an answer that is not scored."""
    answer: Answer | None = None
    forced: bool = False
    absent: dict[str, str] = field(default_factory=dict)
    state: State | None = None
    retokenised: bool = False
    unlisted: int = 0
    prediction: str = ""
    shares: Floats | None = None
    """[11, 4] The kinds of doubt by tenth of the thinking, and then at the read-out."""


def read_runs(
    runs: list[Run], asked: str | None, store: VerdictStore
) -> tuple[list[ScoredCell], Grading | None]:
    """`asked` is `--grading`."""
    cells = [cell for run in runs for cell in run.cells()]
    if empty := [run for run in runs if not any(cell.run is run for cell in cells)]:
        raise UspaceError(
            f"{empty[0].path} holds no task yet. Let its lm_eval command run, or name only the "
            "other run folders."
        )
    named, labels_count = split_grading(asked)
    grading = _one_rule(named, {cell.grading for cell in cells if not cell.items.is_stock})
    ours = grading.rule + f"+{LABELS}" * labels_count if grading else None
    read = [
        read_cell(parts, Grader(parts, store, asked if parts[0].items.is_stock else ours))
        for parts in _parts(cells)
    ]
    return with_names(read), grading


def _one_rule(named: str | None, recorded: set[str]) -> Grading | None:
    """Figures under different rules cannot be averaged, so our tasks all get the same."""
    if not recorded:
        return None
    if named in RULES:
        return Grading(str(named), "as --grading asks")
    if len(recorded) == 1:
        return Grading(recorded.pop(), "as the runs recorded")
    return Grading(DEFAULT_RULE, "since the runs recorded different rules; --grading chooses")


def _parts(cells: list[Cell]) -> Iterator[list[Cell]]:
    """The cells that are parts of one: they have the same settings, task, seed and questions."""

    def whole(cell: Cell) -> tuple[str, str, int, str]:
        items = cell.items.part_of or cell.items.content_sha256
        return cell.run.settings.fingerprint, cell.task, cell.seed, items

    for alike in grouped(sorted(cells, key=lambda c: c.items.content_sha256), whole).values():
        draws = grouped(alike, lambda cell: cell.items.content_sha256).values()
        asked = [{id_ for cell in draw for id_ in cell.planned()} for draw in draws]
        # Where two draws of a few-shot task's examples share an item, they are two runs of it.
        yield from [alike] if sum(map(len, asked)) == len(set().union(*asked)) else draws


def read_cell(
    parts: Sequence[Cell],
    grader: Grader,
    only: Collection[str] | None = None,
    *,
    keep: bool = False,
) -> ScoredCell:
    """The answers in a cell's parts, or `only` those to some items. `keep` is the grader's."""
    first, leaks, damaged = parts[0], Leaks(), list[Path]()
    planned = {id_ for cell in parts for id_ in cell.planned()} if only is None else set(only)
    found: dict[str, _Row] = {}
    problems: dict[str, str] = {}
    for cell in parts:
        if cell.run.settings.of_choices:
            _add_rows(found, _choice_rows(cell, grader, only))
            continue
        traces = cell.traces(damaged.append) if only is None else map(cell.read, only)
        for trace in tqdm(
            traces, f"Reading {cell.name}", len(planned), False, disable=None, delay=1
        ):
            if trace.problem:
                problems[trace.item_id] = trace.problem
                continue
            if trace.item_id not in found:
                leaks.see(trace)
            _add_rows(found, [_trace_row(cell, trace, grader, keep)])
    failed = {*problems, *(id_ for cell in parts for id_ in cell.failed())} & planned - found.keys()
    broken = {path.stem: path for path in damaged}
    lost = {
        id_: broken[file_stem(id_)] for id_ in planned - found.keys() if file_stem(id_) in broken
    }
    pending = _not_yet_counted(planned, {*found, *failed, *lost})
    ids = sorted(found.keys() - pending)
    rows = [found[id_] for id_ in ids]
    base_rule, rule = _rules_in_use(rows, grader)
    present = {"length", *(name for row in rows for name in row.scores)}
    names = [name for name in free_scores() if name in present]
    scores = {name: np.array([row.scores.get(name, np.nan) for row in rows]) for name in names}
    facts = RunFacts(
        parts=parts,
        rule=rule,
        base_rule=base_rule,
        pending=len(pending - lost.keys()),
        of_other_shards=max(0, whole_of(parts) - len(planned)),
        damaged=list(lost.values()),
        answers=[row.answer for row in rows if row.answer],
        added=[use for cell in parts for use in _join_added(cell, rows, scores)],
        leaks=leaks,
        retokenised=sum(row.retokenised for row in rows),
        unlisted=[row.unlisted for row in rows if row.unlisted],
        problems=Counter(why for id_, why in problems.items() if id_ in failed),
        absent={name: why for row in rows for name, why in row.absent.items()},
    )
    outcomes = [row.outcomes[rule] for row in rows]
    status = np.array([one.status for one in outcomes], dtype=str)
    judged = np.array([row.by_task is not None for row in rows], bool) & (status != "scored")
    right = [r.by_task if j else o.correct for r, o, j in zip(rows, outcomes, judged, strict=True)]
    is_text = first.run.settings.imported_from == "logged samples" and first.run.block is None
    has_states = len({row.state.shape for row in rows if row.state is not None and row.state.size})
    return ScoredCell(
        *(first.run.model, first.task, str(first.seed), ids, status),
        wrong=np.array([not one for one in right], bool),
        scores=scores,
        source=first.run.path,
        facts=facts,
        questions=[row.question for row in rows],
        missing=sorted(failed - pending),
        forced=if_any(np.array([row.forced for row in rows], bool)),
        judged=if_any(judged),
        unit="characters" if is_text else "tokens",
        columns=_columns(rows, status == "scored"),
        states=_stacked([row.state for row in rows]) if has_states == 1 else None,
    )


def _not_yet_counted(planned: set[str], ended: set[str]) -> set[str]:
    """The first item in the shuffled order that has not ended, and all after it.

    Short answers end first, and are more often right. So the later ones that have ended are no
    fair sample, but a beginning of the order is.
    """
    return set(dropwhile(ended.__contains__, shuffled(planned)))


def _add_rows(found: dict[str, _Row], rows: list[_Row]) -> None:
    for row in rows:
        if (first := found.setdefault(row.id, row)).content != row.content:
            raise UspaceError(
                f"{first.cell.run.path} and {row.cell.run.path} hold different answers to item "
                f"{row.id} of {row.cell.name}, so they are not parts of one run. Pass only one."
            )


def _trace_row(cell: Cell, trace: Trace, grader: Grader, keep: bool) -> _Row:
    store, item = grader.store, trace.item
    rules = [grader.metric] if grader.metric else grader.rules
    rules = [*rules, *[JUDGE] * (JUDGE in (*store.rules, grader.rule))]
    outcomes = {r: grader.under(r, cell, trace, keep=keep and r == grader.rule) for r in rules}
    if label := grader.label(cell, trace):
        outcomes[LABELS] = label
    texts = item.with_options, " | ".join(item.golds), trace.answer
    question, gold, text = map(in_one_cell, texts)
    is_judged = grader.metric and trace.fault not in (None, "non_finite")
    by_task = cell.task_verdicts(item.id, trace.answer) if is_judged else {}
    return _Row(
        cell=cell,
        id=item.id,
        question=item.identity if item.question else f"{cell.task} {item.id}",
        content=digest([trace.text, len(trace.token_ids), trace.finish]),
        scores=score(trace),
        outcomes=outcomes,
        by_task=by_task.get(str(grader.metric)),
        answer=Answer(
            cell,
            item.id,
            item.kind,
            question,
            item.shown_golds,
            gold,
            text,
            outcomes,
            bool(item.gold),
        ),
        forced=bool(trace.forced),
        absent=absent_scores(trace),
        state=trace.state,
        retokenised=trace.retokenised,
        unlisted=trace.unlisted,
        prediction=in_one_cell(_prediction(cell, trace, grader, outcomes)),
        shares=_shares(trace) if trace.has("coordinates") and len(trace.token_ids) else None,
    )


def _prediction(cell: Cell, trace: Trace, grader: Grader, outcomes: dict[str, Outcome]) -> str:
    """The letter or the maths that the rule has read. A free sentence has none."""
    if grader.metric:
        return cell.task_prediction(trace.item_id, trace.answer, grader.metric)
    return "" if trace.item.kind == "short" else outcomes[grader.rule].prediction or ""


def _shares(trace: Trace) -> Floats:
    """As `_Row.shares`. Without thinking, the tenths are of the answer."""
    shares = category_shares(trace.coordinates[: trace.readout + 1])
    tenths = np.arange(len(shares)) * TENTHS // len(shares)
    sums = np.column_stack([np.bincount(tenths, own, TENTHS) for own in shares.T])
    with np.errstate(invalid="ignore"):
        return np.vstack([sums / np.bincount(tenths, minlength=TENTHS)[:, None], shares[-1]])


def _columns(rows: list[_Row], scored: Bools) -> dict[str, NDArray]:
    columns = {}
    if any(row.prediction for row in rows):
        columns[PREDICTION] = np.where(scored, np.array([r.prediction for r in rows], object), "")
    if any(row.shares is not None for row in rows):
        unknown = np.full((TENTHS + 1, len(SHARES)), np.nan)
        shares = np.array([unknown if row.shares is None else row.shares for row in rows])
        columns |= {ALONG: shares[:, :-1], **dict(zip(SHARES, shares[:, -1].T, strict=True))}
    return columns


def _choice_rows(cell: Cell, grader: Grader, only: Collection[str] | None) -> list[_Row]:
    rows, metric = [], str(grader.metric)
    for id_, record in cell.records(SHELF).items():
        if only is None or id_ in only:
            values = ranked_values(
                record["logprobs"], record["options"], record.get("texts"), metric
            )
            status, scores = choice_outcome(values)
            correct = None if status else cell.task_verdicts(id_, record["logprobs"]).get(metric)
            outcome = Outcome(status or (UNGRADED if correct is None else "scored"), correct)
            # Another batch rounds the log-likelihoods otherwise, and that is no other answer.
            pick = str(np.argmax(record["logprobs"][: record["options"]]))
            absent = {} if values else dict.fromkeys(CHOICE_SCORES, NO_TEXTS)
            question = record.get("question") or record["key"]
            row = _Row(cell, id_, question, pick, scores, {metric: outcome}, absent=absent)
            rows.append(replace(row, prediction=str(np.argmax(values)) if values else ""))
    return rows


def _rules_in_use(rows: list[_Row], grader: Grader) -> tuple[str, str]:
    """The base rule and the one that counts. Afterwards every row has the same rules' outcomes."""
    has_judge = any(row.outcomes[JUDGE].by for row in rows if JUDGE in row.outcomes)
    has_labels = any(LABELS in row.outcomes for row in rows)
    # A stock task that the judge has not read keeps its own metric.
    base = grader.rule if has_judge else grader.metric or grader.rule
    for row in rows:
        if not has_judge and base != JUDGE:
            row.outcomes.pop(JUDGE, None)
        if has_labels:
            row.outcomes.setdefault(LABELS, row.outcomes[base])
    return base, LABELS if has_labels and grader.labels_count else base


def _stacked(states: list[State | None]) -> State:
    """NaN for an answer that has none, as it was never replayed."""
    stacked = np.full(
        (len(states), max(len(s) for s in states if s is not None)), np.nan, np.float32
    )
    for row, state in enumerate(states):
        if state is not None and state.size:
            stacked[row] = state
    return stacked


def _join_added(cell: Cell, rows: list[_Row], scores: dict[str, Floats]) -> list[AddedUse]:
    """Put one part's added scores among `scores`, with NaN for the items that lack them."""
    uses, taken = [], set(free_scores()) & set(scores)
    for added in added_scores(cell):
        records = added.records()
        for name in added.scores:
            if (column := score_name(name)) in taken:
                raise UspaceError(
                    f"Two methods give a score named {name} in {cell.path}. Delete "
                    f"its folder added/{added.method}, and add it again under another name."
                )
            taken.add(column)
            own = [
                records[row.id]["values"].get(name) if row.id in records else None for row in rows
            ]
            values = np.array(own, dtype=np.float64)
            before = scores.get(column, values)
            scores[column] = np.where(np.isnan(before), values, before)
        counts: Counter[str] = Counter()
        for id_ in records.keys() & {row.id for row in rows}:
            counts.update(records[id_]["counts"])
        uses.append(AddedUse(added, counts))
    return uses
