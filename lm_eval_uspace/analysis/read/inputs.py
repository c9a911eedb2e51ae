"""Tell what each PATH is, read it, and make sure that no cell is counted twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lm_eval_uspace.analysis.read.from_logs import log_cell, log_files, read_logs
from lm_eval_uspace.analysis.read.from_npz import npz_files, read_npz
from lm_eval_uspace.analysis.read.from_runs import Grading, read_runs
from lm_eval_uspace.analysis.read.from_table import open_score_table, score_cells
from lm_eval_uspace.analysis.scored import ScoredCell, grouped
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading.task_verdicts import check_asked
from lm_eval_uspace.store.run import MANIFEST, Run, load_runs
from lm_eval_uspace.words import listed


@dataclass(frozen=True)
class Inputs:
    cells: list[ScoredCell]
    grading: Grading | None
    """None without a run of our own tasks."""
    notes: list[str]
    negated: set[str]
    """The scores that --confidence has turned round, in lower case."""


def read_inputs(
    paths: list[Path],
    rule: str | None = None,
    columns: Sequence[str] = (),
    confidences: Sequence[str] = (),
) -> Inputs:
    """`columns` and `confidences` are as typed after --column and --confidence."""
    mapped = _mapped(columns)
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
                f"There is no run in {path}, no samples_*.jsonl of lm_eval --log_samples, and no "
                "<model>/<dataset>_s<seed>/<method>.npz. Pass the run folder that lm_eval named as "
                "it ended, or a table by its file name."
            )
        else:
            table = open_score_table(path, mapped)
            seen |= set(table.mapped)
            cells += score_cells(table, number, {*table.mapped, *negated}, notes)
    if absent := [theirs for name, theirs in mapped.items() if name not in seen]:
        raise UspaceError(f"--column names {absent[0]!r}, but no table here has such a column.")
    cells += read_npz(list(dict.fromkeys(files)))
    _negate(cells, negated, notes)
    logs = read_logs(samples, notes)
    if rule and not (runs or logs):
        raise UspaceError("--grading needs a run folder: a score table holds no answers to grade.")
    stored = [cell for run in runs for cell in run.cells()]
    check_asked(rule, stored, [name for log in logs for name in log.names])
    if rule and cells:
        notes.append("--grading does not apply to tables, which keep their own verdicts.")
    cells += [log_cell(log, rule, notes) for log in logs]
    grading = _add_runs(runs, rule, cells, notes)
    return Inputs(_once_each(cells, notes), grading, notes, negated)


def _mapped(columns: Sequence[str]) -> dict[str, str]:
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
            f"Negated as --confidence asks, so that higher means doubt: {listed(sorted(names))}."
        )


def _add_runs(
    runs: list[Run], rule: str | None, cells: list[ScoredCell], notes: list[str]
) -> Grading | None:
    folders = grouped(runs, lambda run: run.path.resolve()).values()
    notes += [f"{same[0].path} was given twice, and counts once." for same in folders if same[1:]]
    notes += filter(None, (same[0].strays_note() for same in folders))
    read, grading = read_runs([same[0] for same in folders], rule)
    cells[:0] = read
    return grading


def _once_each(cells: list[ScoredCell], notes: list[str]) -> list[ScoredCell]:
    kept = []
    for first, *others in grouped(cells, lambda c: (c.model, c.task, c.seed)).values():
        for other in others:
            if not _same(first, other):
                raise UspaceError(
                    f"{first.source} and {other.source} both hold {first.name}, with different "
                    "contents. Pass only one, or tell tables apart by a model, task or seed column."
                )
            notes.append(
                f"{other.source} repeats {first.name} from {first.source}: it counts once."
            )
        kept.append(first)
    return sorted(kept, key=lambda c: (c.model, c.task, len(c.seed), c.seed))


def _same(a: ScoredCell, b: ScoredCell) -> bool:
    return (
        (a.ids == b.ids or not (a.has_ids or b.has_ids))
        and np.array_equal(a.status, b.status)
        and np.array_equal(a.wrong, b.wrong)
        and a.scores.keys() == b.scores.keys()
        and all(np.array_equal(a.scores[n], b.scores[n], equal_nan=True) for n in a.scores)
    )
