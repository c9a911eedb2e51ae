"""A person's labels: rows of answers.csv, each traced back to the answer that it is about."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_uspace.data.tables.csv_text import in_one_cell, unguarded
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec, as_truth
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.naming import has_tag
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore, answer_name, file_name
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import NAMED_SET, tagged
from lm_eval_uspace.utils.grouping import group_by

REPORTED = "reported"
"""The column of answers.csv that repeats `correct` as the report wrote it, to tell edits by."""
_NAMES = ("model", "task", "seed")
Typed = Mapping[str, str]
"""One row, by column."""


@dataclass(frozen=True)
class LabelRow:
    """A row of the file, with the one answer that it is about and each cell that holds it."""

    line: int
    correct: bool
    is_edited: bool
    """False where `correct` is still the report's verdict, and so no person's."""
    item_ids: dict[Cell, str]


@dataclass
class LabelCounts:
    """What became of a file's rows."""

    stored: int = 0
    turned: int = 0
    """Of those stored, the labels that contradict the rule."""
    unfinished: int = 0
    overruled: int = 0
    """Unedited rows that differ from a stored label, which stays."""


class _NamedCell:
    """One cell, under every name that a report may have given it."""

    def __init__(
        self, cell: Cell, runs: list[Run], store: VerdictStore, made_under: str | None
    ) -> None:
        self.cell, self.grader = cell, Grader([cell], store)
        self.reporter = Grader([cell], store, made_under)
        # A report gives the parts of a run one name, though each may have had a copy of the model.
        parts = (run for run in runs if run.settings.fingerprint == cell.run.settings.fingerprint)
        self.models = [in_one_cell(run.model) for run in parts]
        self.names = {
            "model": self.models[0],
            "task": cell.task,
            "seed": str(cell.seed),
        }
        self.ids = group_by(sorted(cell.planned()), lambda id_: _as_retyped(in_one_cell(id_)))

    @property
    def other_rules(self) -> list[str]:
        """Those that a report on it could also have been made under."""
        return [*self.grader.rules, *[JUDGE] * (JUDGE in self.grader.store.rules)]

    def under(self, rule: str, trace: Trace) -> bool | None:
        return self.grader.under(rule, self.cell, trace).correct

    def fits(self, typed: Typed, name: str) -> bool:
        cell, given = self.cell, typed[name]
        if not given or (_as_retyped(given) if name == "seed" else given) == self.names[name]:
            return True
        if name == "model":
            return any(self._has_the_name(model, given) for model in self.models)
        parts = NAMED_SET.fullmatch(given) if name == "task" else None
        if not parts or parts["task"] != cell.task:
            return False
        if parts["tag"] and not cell.items.part_of:
            hashes = cell.items.questions_sha256, cell.items.content_sha256
            return any(one.startswith(parts["tag"]) for one in hashes)
        file = (parts["file"] or "").removeprefix(cell.items.content_sha256[:8] + "/")
        return cell.file().as_posix().endswith(file)

    def _has_the_name(self, model: str, given: str) -> bool:
        run, tag = self.cell.run, given.removeprefix(f"{model} [").removesuffix("]")
        is_ours = tag == run.fingerprint or has_tag(run, self.cell.items.wording, tag)
        return given == model or (given == tagged(model, tag) and is_ours)

    def traces(self, item_id: str) -> list[Trace]:
        ids = self.ids.get(_as_retyped(item_id), [])
        # Beside 007, a typed 7 may be either, and the row's other columns must tell.
        if item_id in ids and item_id != _as_retyped(item_id):
            ids = [item_id]
        return [trace for id_ in ids if (trace := self.cell.find(id_))]


def store_labels(
    path: Path, runs: list[Run], encoding: str | None = None, made_under: str | None = None
) -> LabelCounts:
    """Store the labels in a file: all of them, or none and an error that names the row at fault.

    `made_under` is the `--grading` of the report that wrote the file, if that lacks `reported`.
    """
    store, counts = VerdictStore(runs), LabelCounts()
    stored = (cell for run in runs if not run.settings.of_choices for cell in run.cells())
    cells = {cell: _NamedCell(cell, runs, store, made_under) for cell in stored}
    for row in _read_rows(path, list(cells.values()), encoding, is_sure=bool(made_under)):
        answers = [(cell, cell.read(item_id)) for cell, item_id in row.item_ids.items()]
        finished = [(cell, trace) for cell, trace in answers if not trace.fault]
        if not finished:
            counts.unfinished += row.is_edited
            continue
        grader = cells[finished[0][0]].grader
        if not row.is_edited:
            label = grader.label(*finished[0])
            counts.overruled += bool(label and label.correct != row.correct)
            continue
        before = grader.under(grader.rule, *finished[0])
        reason = f"line {row.line} of {path.name}"
        verdict = Verdict(before.prediction, row.correct, reason=reason, by=path.name)
        for cell, trace in finished:
            grader.save(LABELS, cell, trace, verdict)
        counts.stored += 1
        counts.turned += before.correct not in (None, row.correct)
    return counts


def _read_rows(
    path: Path, cells: list[_NamedCell], encoding: str | None, *, is_sure: bool
) -> list[LabelRow]:
    """Each answer once. An edited row stands for the unedited ones of the same answer."""
    table = read_table(path, ColumnSpec.of([("id",), ("correct",)], {}), encoding)
    has_reported = REPORTED in table.columns
    reported = table.booleans(REPORTED) if has_reported else [None] * len(table.rows)
    rows: dict[str, LabelRow] = {}
    better_fit = Counter[str]()
    by_place: dict[tuple[tuple[Cell, str], ...], LabelRow] = {}
    for row, correct, before in zip(table.rows, table.booleans("correct"), reported, strict=True):
        if correct is None:
            continue
        typed = {name: str(value).strip() for name, value in row.values.items()}
        try:
            found = _meant(typed, cells)
            named, trace = found[0]
            if "gold" in table.columns and not has_reported:
                # It is a report's file that lacks the column, so that report's rule stands in.
                before = named.under(named.reporter.rule, trace)
                for rule in [] if is_sure else named.other_rules:
                    fits = [verdict == correct for verdict in (named.under(rule, trace), before)]
                    better_fit[rule] += fits[0] - fits[1]
            item_ids = {one.cell: its_trace.item_id for one, its_trace in found}
            new = LabelRow(row.line, correct, correct != before, item_ids)
            name = file_name(LABELS, named.cell, trace)
            first = rows.setdefault(name, new)
            twin = by_place.setdefault((*item_ids.items(),), new)
            # Another seed's row may hold the same answer, and need not have been edited too.
            for other in (twin, first) if first.is_edited and new.is_edited else (twin,):
                if other.correct != correct:
                    raise ValueError(
                        f"line {other.line} says the opposite of this answer. Keep one"
                    )
            if new.is_edited:
                rows[name] = replace(new, item_ids=first.item_ids | item_ids)
        except ValueError as error:
            raise UspaceError(f"{path}, line {row.line}: {error}. No label was stored.") from error
    if not rows:
        raise UspaceError(
            f"{path} has no label for these runs. Fill its column `correct` with 1 and 0."
        )
    if likelier := list(+better_fit):
        raise UspaceError(
            f"{path} has no column `{REPORTED}`, so only the rule of its report shows which rows "
            f"you changed, and it is nearer to {likelier[0]} than to the run's own. Name that "
            "report's rule with --grading. No label was stored."
        )
    return list(rows.values())


def _meant(typed: Typed, cells: list[_NamedCell]) -> list[tuple[_NamedCell, Trace]]:
    """The answer that a row is about, in each cell that holds it."""
    names = {name: unguarded(typed.get(name, "")) for name in (*_NAMES, "id")}
    for name in _NAMES:
        if not (fitting := [one for one in cells if one.fits(names, name)]):
            known = sorted({one.names[name] for one in cells})
            raise ValueError(
                f"there is no {name} {names[name]!r} here, only {known}. Name the folder that "
                "the report was made from, or remove the row"
            )
        cells = fitting
    found = [(one, trace) for one in cells for trace in one.traces(names["id"])]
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
    if len({(answer_name(one.cell, trace), *one.names.values()) for one, trace in found}) > 1:
        raise ValueError(
            f"the id {names['id']!r} fits {len(found)} answers. Keep the columns model, task, "
            "seed and answer, or name one run folder"
        )
    return found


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
