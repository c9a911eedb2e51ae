"""A person's labels: rows of answers.csv, each traced back to the answer that it is about."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lm_eval_uspace.analysis.scored import grouped, tagged
from lm_eval_uspace.data.tables.csv_text import in_one_cell, unguarded
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import Columns, as_truth
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Trace

_NAMES = ("model", "task", "seed")
Typed = Mapping[str, str]
"""One row, by column."""


@dataclass(frozen=True)
class Label:
    cell: Cell
    item_id: str
    correct: bool
    line: int


class _Answers:
    """The traces of one cell, under every name that a report may have given them."""

    def __init__(self, run: Run, cell: Cell) -> None:
        self.cell = cell
        self.names = {
            "model": {run.model, tagged(run.model, run.fingerprint)},
            "task": {cell.task, tagged(cell.task, cell.items.content_sha256[:8])},
            "seed": {str(cell.seed)},
        }
        self.ids = grouped(sorted(cell.planned()), _as_retyped)

    def fits(self, typed: Typed, name: str) -> bool:
        given = typed.get(name)
        return not given or (_as_retyped(given) if name == "seed" else given) in self.names[name]

    def traces(self, item_id: str) -> list[Trace]:
        ids = self.ids.get(_as_retyped(item_id), [])
        # Beside 007, a typed 7 may be either, and the row's other columns must tell.
        if item_id in ids and item_id != _as_retyped(item_id):
            ids = [item_id]
        return [self.cell.read(id_) for id_ in ids if self.cell.trace_path(id_).is_file()]


def read_labels(path: Path, runs: list[Run]) -> list[Label]:
    """All of the file's labels, or an error that names the first row at fault."""
    table = read_table(path, Columns.of([("id",), ("correct",)], {}))
    cells = [_Answers(run, cell) for run in runs if not run.of_choices for cell in run.cells()]
    labels: dict[tuple[Path, str], Label] = {}
    for row, correct in zip(table.rows, table.booleans("correct"), strict=True):
        if correct is None:
            continue
        typed = {name: str(value).strip() for name, value in row.values.items()}
        try:
            for cell, trace in _meant(typed, cells):
                label = Label(cell, trace.item_id, correct, row.line)
                first = labels.setdefault((cell.path, trace.item_id), label)
                if first.correct != correct:
                    raise ValueError(
                        f"line {first.line} says the opposite of this answer. Keep one"
                    )
        except ValueError as error:
            raise UspaceError(f"{path}, line {row.line}: {error}. No label was stored.") from error
    if not labels:
        raise UspaceError(f"{path} has no label. Fill its column `correct` with 1 and 0.")
    return list(labels.values())


def _meant(typed: Typed, cells: list[_Answers]) -> Iterator[tuple[Cell, Trace]]:
    """Several only where runs share the very answer, as those of two lenses do."""
    names = {name: unguarded(typed.get(name, "")) for name in (*_NAMES, "id")}
    for name in _NAMES:
        if not (fitting := [one for one in cells if one.fits(names, name)]):
            known = sorted({min(one.names[name], key=len) for one in cells})
            raise ValueError(
                f"there is no {name} {names[name]!r} here, only {known}. Name the folder that "
                "the report was made from, or remove the row"
            )
        cells = fitting
    found = [(one.cell, trace) for one in cells for trace in one.traces(names["id"])]
    if not found:
        raise ValueError(f"no answer here has the id {names['id']!r}. Mend or remove the row")
    for name in [name for name in ("question", "answer") if name in typed]:
        same = [one for one in found if _is_same(typed[name], _shown(one[1])[name])]
        if not same:
            raise ValueError(
                f"the {name} of {names['id']!r} has changed: the run has "
                f"{_shown(found[0][1])[name]!r:.80}, and the row {typed[name]!r:.80}. Label it "
                f"again from a new answers.csv. If only the spreadsheet changed the text, delete "
                f"the column `{name}`"
            )
        found = same
    is_named = all(
        names[name] or len({min(one.names[name]) for one in cells}) == 1 for name in _NAMES
    )
    if len({(t.item.prompt, t.answer) for _, t in found}) > 1 or (found[1:] and not is_named):
        raise ValueError(
            f"the id {names['id']!r} fits {len(found)} answers. Keep the columns model, task, "
            "seed and answer, or name one run folder"
        )
    yield from found


def _shown(trace: Trace) -> dict[str, str]:
    return {"question": in_one_cell(trace.item.with_options), "answer": in_one_cell(trace.answer)}


def _is_same(typed: str, stored: str) -> bool:
    """But for what saving does to spaces, numbers, truth values and signs beyond its encoding."""
    stored = " ".join(stored.split())
    for text in (" ".join(one.split()) for one in (typed, unguarded(typed))):
        if _as_retyped(text) == _as_retyped(stored):
            return True
        if stored.lower() in ("true", "false") and as_truth(text) == as_truth(stored):
            return True
        if "?" in text and re.fullmatch(_with_lost_signs(stored), text):
            return True
    return False


def _with_lost_signs(text: str) -> str:
    """A pattern. Windows counts a sign beyond the basic plane as two."""
    return "".join(
        re.escape(sign) if sign.isascii() else rf"(?:{sign}|\?{{{1},{1 + (ord(sign) > 0xFFFF)}}})"
        for sign in text
    )


def _as_retyped(text: str) -> str:
    """A spreadsheet saves 007 as 7, and 2.50 as 2.5 or 2,5."""
    number = re.fullmatch(r"\+?(-?)0*(\d+?)(?:[.,](\d*?)0*)?", text)
    return f"{number[1]}{int(number[2])}.{number[3] or ''}".rstrip(".") if number else text
