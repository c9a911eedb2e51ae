"""Plan and carry out the work of `uspace score` or `uspace study` in one run folder.

A `ScoringPlan` has a `ScoringStep` for each *method*: a baseline, a user's formula or a study. The
command prints `describe()`, and then calls `check()` and `run()`. Each trace's result is stored as
soon as it is computed, so a command that was interrupted continues where it stopped. The exception
is a user's formula, whose values are always computed again.
"""

import logging
import math
from collections import Counter
from collections.abc import Sequence

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod
from lm_eval_uspace.scores.baselines.samples import SampleSet
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER, StoredScore, stored_scores
from lm_eval_uspace.utils.console import Progress

logger = logging.getLogger(__name__)


class ScoringStep:
    """The work of one method on all the cells that the command scores.

    Attributes:
        method: The method that computes the results. Its `scoring` holds the run, the command's
            options and the chosen traces, and is shared by all methods.
        refs_by_cell: References to the traces that are to be scored, for each cell that has any.
        value_names: The names of the values in each result.
        stored: For each cell in `refs_by_cell`, the place where the method's results are stored.
        waiting: The traces that still need a result.
        n_done: The number of traces whose stored result is reused.
    """

    def __init__(self, method: ScoringMethod) -> None:
        self.method = method
        self.refs_by_cell = {
            cell: refs for cell, refs in method.scoring.refs_by_cell.items() if refs
        }
        self.value_names = method.value_names()

        # The report shows the method's cost: its extra forward passes and sampled answers per item.
        # "labels" is 1 if the method is supervised, which means trained on graded answers.
        cost = {
            "passes": method.passes,
            "samples": method.options.samples if method.needs_samples else 0,
            "labels": int(method.is_supervised),
        }
        self.stored = {
            cell: StoredScore(
                cell=cell,
                method=method.name,
                scores=self.value_names,
                settings=method.settings(cell),
                cost=cost,
                root=method.root,  # The cell's subfolder for the results: "added" or "studies".
            )
            for cell in self.refs_by_cell
        }

        self.waiting: list[TraceRef] = []
        self.n_done = 0
        for trace_refs in self.refs_by_cell.values():
            for trace_ref in trace_refs:
                # `read` gives None if there is no result, or if it was computed from other inputs.
                if method.reuses_stored_values and self._artifact(trace_ref).read():
                    self.n_done += 1
                else:
                    self.waiting.append(trace_ref)

    def describe(self) -> str:
        """Return one line that says how much is done, and what the rest will cost."""
        line = f"{self.method.name}: {self.n_done:,} items done, {len(self.waiting):,} to score"
        if self.waiting:
            line += f": {self.method.estimate(self.waiting)}"
        return line

    def run(self) -> int:
        """Compute and store the waiting traces' results, and return how many got no result.

        A trace without a result is logged as "failed", and the next command tries it again. A
        result that `_store` finds empty or faulty is logged as "undefined", but is still stored.
        """
        # Two types of method depend on data outside the trace: a supervised method on its training
        # data, and a user's formula on any file that it reads. That data may have changed, and a
        # report must not mix values from the old and the new data.
        is_users_formula = not self.method.reuses_stored_values
        depends_on_outside_data = self.method.is_supervised or is_users_formula
        for cell, stored in self.stored.items():
            if depends_on_outside_data:
                self._clear_stale_values(cell)
            stored.make_current()  # Make reports use the values computed with the current settings.
        self._withdraw_outdated_cells()
        if not self.waiting:
            return 0

        unfinished = set(self.waiting)
        event_counts: Counter[str] = Counter()
        n_scored = 0
        n_undefined = 0
        with Progress(self.method.name, len(self.waiting)) as bar:
            for trace_ref, result in self.method.compute(self.waiting):
                is_defined = self._store(trace_ref, result)
                if is_defined:
                    n_scored += 1
                else:
                    n_undefined += 1
                event_counts.update(result.counts)  # For example, {"too_few_samples": 1}.
                # The trace may not have been waiting. A supervised method scores a whole cell again
                # if any of its traces is waiting, so that the cell never mixes two fits.
                if trace_ref in unfinished:
                    unfinished.remove(trace_ref)
                    bar.finish_one()

        totals = dict(event_counts)
        totals.update(scored=n_scored, undefined=n_undefined, failed=len(unfinished))
        summary = ", ".join(f"{name}={count:,}" for name, count in totals.items() if count)
        logger.info("%s: %s", self.method.name, summary)
        return len(unfinished)

    def _artifact(self, trace_ref: TraceRef) -> Artifact:
        """Return the file that holds, or will hold, a trace's result."""
        stored = self.stored[trace_ref.cell]
        return stored.artifact(trace_ref.item.id, self.method.key(trace_ref))

    def _clear_stale_values(self, cell: Cell) -> None:
        """Delete a cell's stored results, except the reused ones and those of other shards.

        A reused result is up to date, because its hash covers a supervised method's training data.
        The results of other shards are left to the processes that score them.
        """
        stored = self.stored[cell]
        waiting = set(self.waiting)
        reused_ids = {ref.item.id for ref in self.refs_by_cell[cell] if ref not in waiting}
        ids_to_keep = reused_ids | self.method.scoring.other_shards_ids[cell]
        # `records` has every stored result, by item id.
        for item_id in stored.records().keys() - ids_to_keep:
            # `key` is the hash of an artifact's inputs. It is not needed to delete the file.
            stored.artifact(item_id, key="").clear()

    def _withdraw_outdated_cells(self) -> None:
        """Hide the method's outdated values from reports, in the cells that this step skips.

        For example, a user may edit a formula, and then score only one of the run's tasks again.
        """
        for cell in self.method.scoring.run.cells():
            if cell in self.stored:
                continue
            for stored in stored_scores(cell):
                if stored.method == self.method.name and self.method.is_outdated(stored):
                    message = "%s has changed, so its values for %s, seed %d, are dropped."
                    logger.warning(message, stored.method, cell.task, cell.seed)
                    stored.withdraw()

    def _store(self, trace_ref: TraceRef, result: MethodResult) -> bool:
        """Write one trace's result, and return whether its scores are defined."""
        # `result.values` is empty if the scores are undefined for this trace, for example with too
        # few samples. A value that is absent or not finite is stored as None.
        values: dict[str, float | None] = dict.fromkeys(self.value_names)
        for name, value in zip(self.value_names, result.values, strict=False):
            if math.isfinite(value):
                values[name] = value

        # A study gives NaN on purpose, such as for a padded answer that is too long for the model.
        # For a score, NaN is a fault.
        is_study = self.method.root == STUDIES_FOLDER
        is_faulty = not is_study and not all(math.isfinite(value) for value in result.values)
        counts = dict(result.counts)
        if is_faulty:
            counts["non_finite"] = 1

        record = {"id": trace_ref.item.id, "values": values, "counts": counts}
        self._artifact(trace_ref).write(record)
        return len(result.values) > 0 and not is_faulty


class ScoringPlan:
    """All steps in one run folder. Creating a plan loads no weights and writes nothing.

    Steps that need no sampled answers run first, and then the samples are drawn. After that the
    run's model is freed, to make room for the models that compare the samples.
    """

    def __init__(self, scoring: ScoringContext, methods: Sequence[ScoringMethod]) -> None:
        self.scoring = scoring
        self.samples = SampleSet(scoring)

        # A method sets `runs_first` if it is quick, or if it may reject the loaded model, so that
        # the user sees the error early. Both lists of steps below start with these methods.
        first_methods = [method for method in methods if method.runs_first]
        later_methods = [method for method in methods if not method.runs_first]
        steps = [ScoringStep(method) for method in first_methods + later_methods]
        self.unsampled_steps = [step for step in steps if not step.method.needs_samples]
        self.sampled_steps = [step for step in steps if step.method.needs_samples]

        # The sampled steps share their samples, so each trace is listed only once.
        waiting_for_samples = []
        for step in self.sampled_steps:
            waiting_for_samples += step.waiting
        self.to_sample = list(dict.fromkeys(waiting_for_samples))
        """The traces whose items need sampled answers."""

    def describe(self) -> str:
        """Return the run's path, followed by an indented line for each cell and each step."""
        lines = [str(self.scoring.run.path)]
        for cell, refs in self.scoring.refs_by_cell.items():
            lines.append(f"{cell.task}, seed {cell.seed}: {len(refs):,} finished traces chosen")
        lines += [step.describe() for step in self.unsampled_steps]
        if self.to_sample:
            lines.append(f"samples: {self.samples.estimate(self.to_sample)}")
        lines += [step.describe() for step in self.sampled_steps]
        return "\n  ".join(lines)

    def check(self) -> None:
        """Raise any error that can be foreseen, before costly work begins."""
        self.samples.check(self.to_sample)
        for step in self.unsampled_steps + self.sampled_steps:
            if step.waiting:
                step.method.check(step.waiting)

    def run(self) -> int:
        """Run all steps, and return how many results are still missing."""
        n_failed = 0
        for step in self.unsampled_steps:
            n_failed += step.run()
        self.samples.draw(self.to_sample)
        self.scoring.unload()  # Free the run's model.
        for step in self.sampled_steps:
            n_failed += step.run()
        return n_failed
