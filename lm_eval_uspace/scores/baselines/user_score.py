"""Compute and store the values of a user's formula.

`uspace score --add` runs a `UserScore`. After an evaluation, `store_user_scores` stores the values
that lm-eval's table and the report cannot compute from a stored trace by themselves.

Values are stored under the formula's version, so those of two formulas are never mixed.
"""

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from lm_eval_uspace.scores import plugins
from lm_eval_uspace.scores.absence import why_absent
from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod, TraceResults
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, choose_traces, total_tokens
from lm_eval_uspace.scores.compute import compute_scores
from lm_eval_uspace.scores.registry import Score, user_formulas
from lm_eval_uspace.scores.replayed import rich_needs, with_rich_signals
from lm_eval_uspace.scores.user_formula import FormulaError, UserFormula
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.stored_scores import StoredScore, stored_scores
from lm_eval_uspace.utils.console import OnceLogger, Progress
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:  # Importing the recorder would load torch.
    from lm_eval_uspace.sources.recorder import Recorder

logger = logging.getLogger(__name__)

TRACES_TO_RECHECK = 50
"""How many of a cell's traces `is_outdated` scores again, to compare with their stored values."""


class UserScore(ScoringMethod):
    """The method that runs a user's formula on the chosen traces.

    Args:
        scoring: The context of the command.
        formula: The formula, whose name the score takes.
    """

    runs_first = True  # A formula is quick, so it need not wait for the baselines.
    reuses_stored_values = (
        False  # A file that the function reads may have changed, though its code has not.
    )

    def __init__(self, scoring: ScoringContext, formula: UserFormula) -> None:
        super().__init__(scoring)
        self.formula = formula
        self.name = formula.name
        self.scores = (Score.from_user_formula(formula),)
        self.takes_replay = _takes_replay(formula, scoring.run)
        self.passes = 1 if self.takes_replay else 0
        self._log = OnceLogger(__name__)

    def settings(self, cell: Cell) -> Json:
        """Return the formula's name, version and description."""
        return self.formula.settings()

    def is_outdated(self, stored: StoredScore) -> bool:
        """Return whether a cell's stored values come from another version of the function.

        A function can change while its code stays the same, through a file that it reads. So it is
        also run again on some of the cell's traces, and must give the stored values. A formula
        that takes a replay is spared this, since a replay's rounding depends on the batch.
        """
        if stored.formula_version != self.formula.version:
            return True
        if self.takes_replay:
            return False
        records = stored.records()
        chosen = choose_traces(stored.cell, TRACES_TO_RECHECK)
        trace_refs = [trace_ref for trace_ref in chosen if trace_ref.item.id in records]

        stored_values = {}
        for trace_ref in trace_refs:
            stored_values[trace_ref.item.id] = records[trace_ref.item.id]["values"][self.name]

        current_values = {}
        for trace_ref, result in self.compute(trace_refs):
            # A value that is undefined or not finite would be stored as None.
            is_defined = len(result.values) > 0 and math.isfinite(result.values[0])
            current_values[trace_ref.item.id] = result.values[0] if is_defined else None
        return current_values != stored_values

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the replay, if the formula takes one."""
        if self.takes_replay:
            return f"one replay of {total_tokens(trace_refs):,} tokens"
        return "no model needed"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` if the weights are not at hand, or no trace has what is needed."""
        if self.takes_replay:
            self.scoring.open_source()
            return
        traces = (trace_ref.trace() for trace_ref in trace_refs)
        reasons = (why_absent(self.name, self.formula.needs, trace) for trace in traces)
        # Both are generators, so loading stops at the first trace that lacks nothing.
        first_reason = next(reasons)
        if first_reason and all(reasons):  # Every trace lacks a signal.
            raise UspaceError(f"{self.scoring.run.path} cannot give {self.name}: {first_reason}.")

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Call the formula on each trace. One on which it fails is left out, with a warning."""
        recorder = self.scoring.recorder if self.takes_replay else None
        traces = ((trace_ref, trace_ref.trace()) for trace_ref in trace_refs)
        for trace_ref, trace in with_rich_signals(recorder, traces, rich_needs(self.scores)):
            reason = why_absent(self.name, self.formula.needs, trace)
            if reason:
                self._log.warning(f"Some answers get no {self.name}: {reason}.")
                yield trace_ref, MethodResult(counts={"lacks_signal": 1})
                continue
            try:
                value = self.formula.evaluate(trace)
            except FormulaError as error:
                logger.warning("Skipping %s for %s: %s", trace_ref.name, self.name, error)
                continue
            if value is None:
                yield trace_ref, MethodResult(counts={"undefined": 1})
            else:
                yield trace_ref, MethodResult([value])


def _takes_replay(formula: UserFormula, run: RunFolder) -> bool:
    """Return whether a formula's signals must be computed with the run's weights."""
    # `rich_needs` are the rich signals that it reads. `weights` is None for a run without any.
    return bool(formula.rich_needs and run.settings.weights)


def user_formulas_for_cell(cells: Iterable[Cell]) -> dict[str, UserFormula]:
    """Return the registered formulas, and those that `uspace score` has added to these cells.

    An added formula is loaded again from its file. If that is gone or has changed, it is left out
    with a warning.
    """
    formulas = user_formulas()
    versions = {}
    for cell in cells:
        for stored in stored_scores(cell):
            # Only a user's score has a version. Its `method` is the score's name.
            if stored.formula_version and stored.method not in formulas:
                versions[stored.method] = stored.formula_version
    for name, version in versions.items():
        formula = plugins.recall(name, version)
        if formula:
            formulas[name] = formula
        else:
            logger.warning(
                "The score %s gets no new values here, since its function is not installed, or "
                "has moved or changed. Add it again with `uspace score FOLDER --add file.py:%s`, "
                "and repeat this command.",
                name,
                name,
            )
    return formulas


def store_user_scores(recorder: "Recorder | None", cell: Cell, item_ids: Collection[str]) -> None:
    """Compute and store users' scores for these items of a cell.

    Two kinds of score are stored: those that take a replay, which they share, and those that
    `uspace score` has added to the cell before. The report computes any other registered score from
    the traces.
    """
    added_names = {stored.method for stored in stored_scores(cell)}
    definitions = []
    stored_by_name = {}
    for name, formula in user_formulas_for_cell([cell]).items():
        takes_replay = _takes_replay(formula, cell.run)
        if takes_replay or name in added_names:
            # What the score takes for each item, which is stored for the report.
            cost = {"passes": int(takes_replay), "samples": 0, "labels": 0}
            stored_by_name[name] = StoredScore(cell, name, [name], formula.settings(), cost)
            definitions.append(Score.from_user_formula(formula))
    if not definitions:
        return

    # Truncated answers get values too. A built-in task grades them, and its metric `auroc_all`
    # counts them.
    trace_refs = [TraceRef.from_trace(cell, cell.read(item_id)) for item_id in item_ids]
    waiting: dict[TraceRef, list[Score]] = {}
    needs = set()
    for definition in definitions:
        stored = stored_by_name[definition.name]
        for trace_ref in trace_refs:
            # Only a value that costs a replay is reused. Any other is cheap to compute again.
            artifact = stored.artifact(trace_ref.item.id, trace_ref.key)
            is_reused = stored.cost["passes"] and artifact.read()
            if not is_reused:
                waiting.setdefault(trace_ref, []).append(definition)
                needs.update(rich_needs([definition]))

    if waiting:
        traces = ((trace_ref, trace_ref.trace()) for trace_ref in waiting)
        with Progress("Users' scores", len(waiting)) as bar:
            for trace_ref, trace in with_rich_signals(recorder, traces, needs):
                # A score that fails has no value here, and the next command tries it again.
                for name, value in compute_scores(trace, waiting[trace_ref]).items():
                    _store_value(stored_by_name[name], trace_ref, value)
                bar.finish_one()
    for stored in stored_by_name.values():
        # `start` makes reports show the score. A new score must first have at least one value.
        if stored.method in added_names or stored.records():
            stored.start()


def _store_value(stored: StoredScore, trace_ref: TraceRef, value: float) -> None:
    """Write one item's value as `uspace score` would, unless its file already holds just that."""
    is_defined = math.isfinite(value)
    record = {
        "id": trace_ref.item.id,
        "values": {stored.method: value if is_defined else None},
        "counts": {} if is_defined else {"undefined": 1},
    }
    artifact = stored.artifact(trace_ref.item.id, trace_ref.key)
    record_as_stored = record | {"key": artifact.key}  # Writing adds the key.
    if artifact.read() != record_as_stored:
        artifact.write(record)
