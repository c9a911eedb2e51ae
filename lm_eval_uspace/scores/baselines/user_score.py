"""Compute and store the values of a user's formula.

`uspace score --add` runs a `UserScore`. After an evaluation, `store_user_scores` stores the values
of the formulas that need a replay or were added with `--add`. lm-eval's results table and the
report cannot run such formulas themselves, and so read the stored values.

Each version of a formula has a separate folder, so values from two versions are never mixed.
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
        scoring: The run, the options and the model that `uspace score` works with.
        formula: The user's formula. The score is named after it.
    """

    runs_first = True  # A formula is quick, so it need not wait for the baselines.
    # `uspace score --add` always computes the values again. A formula may read a data file, so its
    # values can change while its version stays the same.
    reuses_stored_values = False

    def __init__(self, scoring: ScoringContext, formula: UserFormula) -> None:
        super().__init__(scoring)
        self.formula = formula
        self.name = formula.name
        self.scores = (Score.from_user_formula(formula),)
        self.needs_replay = _needs_replay(formula, scoring.run)
        self.passes = 1 if self.needs_replay else 0  # Extra forward passes for each item.
        self._log = OnceLogger(__name__)

    def settings(self, cell: Cell) -> Json:
        """Return the formula's name, version and description."""
        return self.formula.settings()

    def is_outdated(self, stored: StoredScore) -> bool:
        """Return whether the formula would no longer give a cell's stored values.

        Comparing versions is not enough, because a data file that the formula reads may have
        changed. So the formula is also run again on some of the cell's traces. This second check is
        skipped if the formula needs a replay. A replay's rounding depends on the batch, so the new
        values could differ even if nothing has changed.
        """
        if stored.formula_version != self.formula.version:
            return True
        if self.needs_replay:
            return False
        records = stored.records()
        chosen = choose_traces(stored.cell, TRACES_TO_RECHECK)
        trace_refs = [trace_ref for trace_ref in chosen if trace_ref.item.id in records]

        stored_values = {}
        for trace_ref in trace_refs:
            stored_values[trace_ref.item.id] = records[trace_ref.item.id]["values"][self.name]

        current_values = {}
        for trace_ref, result in self.compute(trace_refs):
            value = result.values[0] if len(result.values) > 0 else math.nan
            # Stored records have None in place of a missing or non-finite number.
            current_values[trace_ref.item.id] = value if math.isfinite(value) else None
        return current_values != stored_values

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the cost of scoring these traces, for the user to read before the work."""
        if self.needs_replay:
            return f"one replay of {total_tokens(trace_refs):,} tokens"
        return "no model needed"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` if none of the traces can be scored. `trace_refs` is never empty."""
        if self.needs_replay:
            # This raises if the model's current settings differ from those in the run's manifest.
            self.scoring.open_source()
            return
        reasons = []
        for trace_ref in trace_refs:
            reason = why_absent(self.name, self.formula.needs, trace_ref.trace())
            if not reason:
                return  # This trace has every signal that the formula needs.
            reasons.append(reason)
        raise UspaceError(f"{self.scoring.run.path} cannot give {self.name}: {reasons[0]}.")

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Call the formula on each trace. If the formula fails, warn and skip that trace.

        A result without a value gives the reason in `counts`, such as {"undefined": 1}. The report
        adds up these counts over all items.
        """
        recorder = self.scoring.recorder if self.needs_replay else None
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


def _needs_replay(formula: UserFormula, run: RunFolder) -> bool:
    """Return whether the formula reads rich signals and the run has weights to compute them."""
    return bool(formula.rich_needs and run.settings.weights)


def user_formulas_for_cells(cells: Iterable[Cell]) -> dict[str, UserFormula]:
    """Return the registered formulas, and those that `uspace score` has added to these cells.

    An added formula is loaded again from its Python file. If the file is gone or the code has
    changed, the formula is left out with a warning.
    """
    formulas = user_formulas()
    versions = {}  # If the cells have different versions of a formula, the last cell's is used.
    for cell in cells:
        for stored in stored_scores(cell):
            # `stored.method` is the score's name. `formula_version` is None for a baseline.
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

    A score is stored if it needs a replay, or if `uspace score` has added it to the cell before.
    Other registered scores are not stored, because the report computes them from the traces. One
    replay of a trace serves all scores.

    `recorder` is None if the run has no weights.
    """
    added_names = {stored.method for stored in stored_scores(cell)}
    definitions = []
    stored_by_name = {}
    for name, formula in user_formulas_for_cells([cell]).items():
        needs_replay = _needs_replay(formula, cell.run)
        if needs_replay or name in added_names:
            # The report shows this cost: the extra forward passes and generations for each item,
            # and whether the score is trained on labels.
            cost = {"passes": int(needs_replay), "samples": 0, "labels": 0}
            stored_by_name[name] = StoredScore(
                cell, method=name, scores=[name], settings=formula.settings(), cost=cost
            )
            definitions.append(Score.from_user_formula(formula))
    if not definitions:
        return

    # Failed answers, such as truncated ones, need values too: some metrics count them as wrong.
    trace_refs = [TraceRef.from_trace(cell, cell.read(item_id)) for item_id in item_ids]
    scores_to_compute: dict[TraceRef, list[Score]] = {}
    signals_to_replay = set()
    for definition in definitions:
        stored = stored_by_name[definition.name]
        needs_replay = stored.cost["passes"] > 0
        for trace_ref in trace_refs:
            artifact = stored.artifact(trace_ref.item.id, trace_ref.key)
            # A stored value is reused only if that saves a replay, since other values are cheap.
            # `read` returns None unless the stored value was computed from this same trace.
            is_reused = needs_replay and artifact.read()
            if not is_reused:
                scores_to_compute.setdefault(trace_ref, []).append(definition)
                signals_to_replay.update(rich_needs([definition]))

    if scores_to_compute:
        traces = ((trace_ref, trace_ref.trace()) for trace_ref in scores_to_compute)
        with Progress("Users' scores", len(scores_to_compute)) as bar:
            for trace_ref, trace in with_rich_signals(recorder, traces, signals_to_replay):
                # `compute_scores` omits a score that fails, so the next command tries it again.
                for name, value in compute_scores(trace, scores_to_compute[trace_ref]).items():
                    _store_value(stored_by_name[name], trace_ref, value)
                bar.finish_one()

    for name, stored in stored_by_name.items():
        is_new_to_cell = name not in added_names
        if is_new_to_cell and not stored.records():
            continue  # Do not add a score without any results to the report.
        stored.make_current()  # Reports now read this version of the formula, and no earlier one.


def _store_value(stored: StoredScore, trace_ref: TraceRef, value: float) -> None:
    """Write one item's value in the format of `uspace score`, unless the file would not change."""
    is_defined = math.isfinite(value)
    record = {
        "id": trace_ref.item.id,
        "values": {stored.method: value if is_defined else None},
        "counts": {} if is_defined else {"undefined": 1},
    }
    artifact = stored.artifact(trace_ref.item.id, trace_ref.key)
    record_as_stored = record | {"key": artifact.key}  # `write` adds this hash of the inputs.
    if artifact.read() != record_as_stored:
        artifact.write(record)
