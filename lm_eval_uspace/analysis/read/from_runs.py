"""Run folders as `ScoredCell`s: each trace is graded and scored, and the parts of a run merge."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import dropwhile
from pathlib import Path

import numpy as np

from lm_eval_uspace.analysis.read.answer_rows import (
    AnswerRow,
    choice_row,
    stacked_columns,
    stacked_states,
    trace_row,
)
from lm_eval_uspace.analysis.read.names import with_names
from lm_eval_uspace.analysis.scored import (
    FINISHED,
    RunFacts,
    ScoredCell,
    score_name,
)
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.grading.grader import Grader, split_grading
from lm_eval_uspace.grading.rules import DEFAULT_RULE, JUDGE, RULES
from lm_eval_uspace.model.leaks import LeakCounter
from lm_eval_uspace.scores.choices import (
    CHOICES_ARTIFACT_KIND,
)
from lm_eval_uspace.scores.registry import free_scores
from lm_eval_uspace.sources.files.saved import IMPORTED
from lm_eval_uspace.store.cell import Cell, file_stem
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import SAMPLES
from lm_eval_uspace.store.shard import sharded_item_count
from lm_eval_uspace.store.stored_scores import StoredScore, stored_scores
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.parallel import in_parallel


def read_runs(
    runs: list[Run], asked: str | None, store: VerdictStore
) -> tuple[list[ScoredCell], str]:
    """The cells and, if any is of our own tasks, their rule and why. `asked` is `--grading`."""
    cells = [cell for run in runs for cell in run.cells()]
    if empty := [run for run in runs if not any(cell.run is run for cell in cells)]:
        raise UspaceError(
            f"{empty[0].path} holds no task yet. Let its lm_eval command run, or name only the "
            "other run folders."
        )
    named, labels_count = split_grading(asked)
    recorded = {cell.grading for cell in cells if not cell.items.is_builtin}
    rule, why = _one_rule(named, recorded)
    ours = rule + f"+{LABELS}" * labels_count

    def read_parts(parts: list[Cell]) -> ScoredCell:
        return read_cell(parts, Grader(parts, store, asked if parts[0].items.is_builtin else ours))

    read = in_parallel("Reading", {own[0]: partial(read_parts, own) for own in _parts(cells)})
    return with_names([*read.values()]), f"the {rule} rule, {why}" if recorded else ""


def _one_rule(named: str | None, recorded: set[str]) -> tuple[str, str]:
    """Figures under different rules cannot be averaged, so our tasks all get the same."""
    if named in RULES:
        return str(named), "as --grading asks"
    if len(recorded) == 1:
        return min(recorded), "as the runs recorded"
    return DEFAULT_RULE, "since the runs recorded different rules; --grading chooses"


def _parts(cells: list[Cell]) -> Iterator[list[Cell]]:
    """The cells that are parts of one: they have the same settings, task, seed and questions."""

    def whole(cell: Cell) -> tuple[str, str, int, str]:
        items = cell.items.part_of or cell.items.content_sha256
        return cell.run.settings.fingerprint, cell.task, cell.seed, items

    for alike in group_by(sorted(cells, key=lambda c: c.items.content_sha256), whole).values():
        draws = group_by(alike, lambda cell: cell.items.content_sha256).values()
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
    first, leaks, damaged = parts[0], LeakCounter(), list[Path]()
    planned = {id_ for cell in parts for id_ in cell.planned()} if only is None else set(only)
    found: dict[str, AnswerRow] = {}
    problems: dict[str, str] = {}
    for cell in parts:
        if cell.run.settings.is_multiple_choice_run:
            for id_, record in cell.records(CHOICES_ARTIFACT_KIND).items():
                if only is None or id_ in only:
                    _add_row(found, choice_row(cell, record, str(grader.metric)))
            continue
        traces = cell.traces(damaged.append) if only is None else map(cell.read, only)
        for trace in traces:
            if trace.problem:
                problems[trace.item_id] = trace.problem
                continue
            if trace.item_id not in found:
                leaks.see(trace)
            _add_row(found, trace_row(cell, trace, grader, keep))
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
        added={a: n for cell in parts for a, n in _join_added(cell, rows, scores).items()},
        leaks=leaks,
        retokenised=sum(row.retokenised for row in rows),
        unlisted=[row.unlisted for row in rows if row.unlisted],
        problems=Counter(why for id_, why in problems.items() if id_ in failed),
        absent={name: why for row in rows for name, why in row.absent.items()},
    )
    status = np.array([row.verdicts[rule].status for row in rows], dtype=str)
    is_text = first.run.settings.imported_from == SAMPLES and first.run.block is None
    return ScoredCell(
        *(first.run.model, first.task, str(first.seed), ids, status),
        wrong=np.array([not (row.verdicts[rule].correct or row.by_task) for row in rows], bool),
        scores=scores,
        source=first.run.path,
        facts=facts,
        questions=_questions(parts, rows),
        missing=sorted(failed - pending),
        pending=len(pending - lost.keys()),
        damaged=list(lost.values()),
        of_other_shards=max(0, sharded_item_count(parts) - len(planned)),
        answers=[row.answer for row in rows if row.answer],
        unit="characters" if is_text else "tokens",
        columns=stacked_columns(rows, np.isin(status, FINISHED)),
        states=stacked_states(rows),
    )


def _questions(parts: Sequence[Cell], rows: list[AnswerRow]) -> list[str]:
    of_logs = (cell for cell in parts if cell.run.settings.imported_from == SAMPLES)
    noted = {id_: one for cell in of_logs for id_, one in cell.records(IMPORTED).items()}
    return [noted.get(row.id, {}).get("question", row.question) for row in rows]


def _not_yet_counted(planned: set[str], ended: set[str]) -> set[str]:
    """The first item in the shuffled order that has not ended, and all after it.

    Short answers end first, and are more often right. So the later ones that have ended are no
    fair sample, but a beginning of the order is.
    """
    return set(dropwhile(ended.__contains__, shuffled(planned)))


def _add_row(found: dict[str, AnswerRow], row: AnswerRow) -> None:
    if (first := found.setdefault(row.id, row)).content != row.content:
        raise UspaceError(
            f"{first.cell.run.path} and {row.cell.run.path} hold different answers to item "
            f"{row.id} of {row.cell.name}, so they are not parts of one run. Pass only one."
        )


def _rules_in_use(rows: list[AnswerRow], grader: Grader) -> tuple[str, str]:
    """The base rule and the one that counts. Afterwards every row has the same rules' verdicts."""
    has_judge = any(row.verdicts[JUDGE].by for row in rows if JUDGE in row.verdicts)
    has_labels = any(LABELS in row.verdicts for row in rows)
    # A stock task that the judge has not read keeps its own metric.
    base = grader.rule if has_judge else grader.metric or grader.rule
    for row in rows:
        if not has_judge and base != JUDGE:
            row.verdicts.pop(JUDGE, None)
        if has_labels:
            row.verdicts.setdefault(LABELS, row.verdicts[base])
    return base, LABELS if has_labels and grader.labels_count else base


def _join_added(
    cell: Cell, rows: list[AnswerRow], scores: dict[str, Floats]
) -> dict[StoredScore, Counter[str]]:
    """Put one part's added scores among `scores`, with NaN for the items that lack them."""
    uses, taken = {}, set(free_scores()) & set(scores)
    for added in stored_scores(cell):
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
        uses[added] = Counter[str]()
        for id_ in records.keys() & {row.id for row in rows}:
            uses[added].update(records[id_]["counts"])
    return uses
