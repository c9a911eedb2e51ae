"""Tell what each PATH is, read it, and make sure that no cell is counted twice."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.read.from_logs import log_cell
from lm_eval_uspace.analysis.read.from_npz import npz_files, read_npz
from lm_eval_uspace.analysis.read.from_runs import read_runs
from lm_eval_uspace.analysis.read.from_table import open_score_table, score_cells
from lm_eval_uspace.analysis.read.predictions import with_disagreement
from lm_eval_uspace.analysis.scored import FORCED, JUDGED, ScoredCell, seed_order
from lm_eval_uspace.data.logs import log_files, read_logs, refuse_other_logs
from lm_eval_uspace.data.tables.table import Table
from lm_eval_uspace.data.user_files import read_records
from lm_eval_uspace.grading.grader import check_grading_is_stored, usable_metrics
from lm_eval_uspace.store.run import MANIFEST, Run, load_runs
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and
from lm_eval_uspace.utils.grouping import group_by

FORMATS = (
    "What is read: run folders, the samples_*.jsonl that lm-eval's --log_samples writes, tables of "
    "scores in CSV, JSONL, xlsx or Parquet, and the U-Space authors' scores/ tree."
)


@dataclass(frozen=True)
class ReportInputs:
    """All that was read for a report or a gate."""

    cells: list[ScoredCell]
    grading: str
    """The rule for our own tasks, and why it is that one. Empty without a run of those."""
    notes: list[str]
    negated: set[str]
    """The scores that --confidence has turned round, in lower case."""
    columns: dict[str, str]
    """The tables' own names for ours, as --column gives them."""


def read_inputs(
    paths: list[Path],
    rule: str | None = None,
    columns: Sequence[str] = (),
    confidences: Sequence[str] = (),
    encoding: str | None = None,
    same_tasks: Sequence[str] = (),
) -> ReportInputs:
    """`columns`, `confidences` and `same_tasks` are as typed after their flags."""
    mapped = parse_columns(columns)
    # A confidence may be named as the table has it, or as --column renames it.
    ours = {theirs: name for name, theirs in mapped.items()}
    negated = {ours.get(name, name) for name in (text.strip().lower() for text in confidences)}
    seen: set[str] = set()
    runs: list[Run] = []
    files: list[Path] = []
    samples: list[Path] = []
    cells: list[ScoredCell] = []
    notes: list[str] = []
    for number, path in enumerate(paths, 1):
        if not path.exists():
            raise UspaceError(f"There is no {path}. Pass a run folder or a table of scores.")
        if (path / MANIFEST).is_file() or any(path.glob(f"*/{MANIFEST}")):
            runs += load_runs(path)
        elif found := npz_files(path):
            files += found
        elif found := log_files(path):
            samples += found
        elif path.is_dir():
            raise UspaceError(
                f"There is no run in {path}. Pass the run folder that lm_eval named as it ended, "
                f"or a table by its file name. {FORMATS}"
            )
        else:
            table = _table(path, mapped, encoding)
            seen |= set(table.mapped)
            cells += score_cells(table, number, {*table.mapped, *negated}, notes)
    if absent := [theirs for name, theirs in mapped.items() if name not in seen]:
        raise UspaceError(f"--column names {absent[0]!r}, but no table here has such a column.")
    cells += read_npz(list(dict.fromkeys(files)))
    _negate(cells, negated, notes)
    logs = read_logs(samples, notes)
    if rule and not (runs or logs):
        raise UspaceError("--grading needs a run folder: a score table holds no answers to grade.")
    store, stored = VerdictStore(runs), [cell for run in runs for cell in run.cells()]
    check_grading_is_stored(
        rule, stored, store, [n for log in logs for n in usable_metrics(log.metrics)]
    )
    if rule and cells:
        notes.append("--grading does not apply to tables, which keep their own verdicts.")
    cells += [log_cell(log, rule, notes) for log in logs]
    grading = _add_runs(runs, rule, store, cells, notes)
    cells = _once_each(_renamed(cells, same_tasks), notes)
    return ReportInputs(with_disagreement(cells, notes), grading, notes, negated, mapped)


def is_table(path: Path) -> bool:
    """Whether `read_inputs` would read it as a table of scores."""
    return path.is_file() and not npz_files(path) and not log_files(path)


def _table(path: Path, mapped: dict[str, str], encoding: str | None) -> Table:
    try:
        return open_score_table(path, mapped, encoding)
    except UspaceError:
        first = {}
        with suppress(UspaceError, StopIteration):
            first = next(read_records(path))[1]
        refuse_other_logs(path, first, FORMATS)
        raise


def parse_columns(columns: Sequence[str]) -> dict[str, str]:
    mapped: dict[str, str] = {}
    for text in columns:
        ours, _, theirs = (part.strip().lower() for part in text.partition("="))
        if not (ours and theirs) or ours in mapped or theirs in mapped.values():
            raise UspaceError(
                f"Cannot use --column {text}. Write our name and then yours, as in "
                "length=n_tokens, and each name only once."
            )
        mapped[ours] = theirs
    return mapped


def _negate(cells: list[ScoredCell], names: set[str], notes: list[str]) -> None:
    """Run folders are not among `cells`, since their scores all point the same way."""
    scores = sorted({name.lower() for cell in cells for name in cell.scores} - {"length"})
    if absent := sorted(names - set(scores)):
        raise UspaceError(
            f"--confidence names {absent[0]!r}, which is no score of a table here. Choose from: "
            f"{', '.join(scores) or 'none'}."
        )
    for cell in cells:
        cell.scores.update({n: -values for n, values in cell.scores.items() if n.lower() in names})
    if names:
        notes.append(
            "Negated as --confidence asks, so that higher means doubt: "
            f"{join_with_and(sorted(names))}."
        )


def _add_runs(
    runs: list[Run],
    rule: str | None,
    store: VerdictStore,
    cells: list[ScoredCell],
    notes: list[str],
) -> str:
    folders = group_by(runs, lambda run: run.path.resolve()).values()
    notes += [f"{same[0].path} was given twice, and counts once." for same in folders if same[1:]]
    notes += filter(None, (same[0].describe_stray_files() for same in folders))
    read, grading = read_runs([same[0] for same in folders], rule, store)
    for cell in read:
        if cell.facts and (others := cell.facts.parts[1:]):
            paths = join_with_and(
                dict.fromkeys(str(part.run.path) for part in (cell.facts.cell, *others))
            )
            notes.append(
                f"{cell.name} is merged from {paths}. Where an answer is in both, it counts once."
            )
    cells[:0] = read
    return grading


def _renamed(cells: list[ScoredCell], same_tasks: Sequence[str]) -> list[ScoredCell]:
    """Only the user can know that two tasks' ids name the same questions."""
    for text in same_tasks:
        tasks = sorted({cell.task for cell in cells})
        pairs = [(a, b) for a in tasks for b in tasks if a != b and text == f"{a}={b}"]
        if not pairs:
            raise UspaceError(
                f"Cannot use --same-task {text}. Write two of these with = between: "
                f"{', '.join(tasks)}."
            )
        kept, other = pairs[0]
        cells = [replace(cell, task=kept) if cell.task == other else cell for cell in cells]
    return cells


def _once_each(cells: list[ScoredCell], notes: list[str]) -> list[ScoredCell]:
    kept = []
    for first, *others in group_by(cells, lambda c: (c.model, c.task, c.seed)).values():
        for other in others:
            if _same(first, other):
                said = f"{other.source} repeats {first.name} from {first.source}: it counts once."
            else:
                said = f"{first.name} is merged from {first.source} and {other.source}."
                first = _merged(first, other)
            notes.append(said)
        kept.append(first)
    return sorted(kept, key=lambda c: (c.model, c.task, seed_order(c)))


def _merged(a: ScoredCell, b: ScoredCell) -> ScoredCell:
    """Two tables' parts of one model's answers. Only names and ids can show that they are that."""
    is_named = all(cell.has_ids and cell.is_named and not cell.facts for cell in (a, b))
    is_new = ~np.isin(b.ids, a.ids)
    if not (is_named and _same(a.only(np.isin(a.ids, b.ids)), b.only(~is_new))):
        raise UspaceError(
            f"{a.source} and {b.source} both hold {a.name}, with different contents. Pass only "
            "one, or tell tables apart by a model, task or seed column."
        )
    ids = [*a.ids, *np.array(b.ids)[is_new].tolist()]
    order = sorted(range(len(ids)), key=ids.__getitem__)

    def joined(first: NDArray, second: NDArray) -> NDArray:
        return np.concatenate([first, second[is_new]])[order]

    return replace(
        a,
        ids=sorted(ids),
        status=joined(a.status, b.status),
        wrong=joined(a.wrong, b.wrong),
        scores={name: joined(a.scores[name], b.scores[name]) for name in a.scores},
        columns={n: joined(a.columns[n], b.columns[n]) for n in a.columns if n in b.columns}
        | {FORCED: joined(a.forced, b.forced), JUDGED: joined(a.judged, b.judged)},
        questions=joined(*(np.array(one.questions or one.ids) for one in (a, b))).tolist()
        if a.questions
        else None,
        missing=sorted({*a.missing, *b.missing} - set(ids)),
    )


def _same(a: ScoredCell, b: ScoredCell) -> bool:
    return (
        (a.ids == b.ids or not (a.has_ids or b.has_ids))
        and np.array_equal(a.status, b.status)
        and np.array_equal(a.wrong, b.wrong)
        and a.scores.keys() == b.scores.keys()
        and all(np.array_equal(a.scores[n], b.scores[n], equal_nan=True) for n in a.scores)
    )
