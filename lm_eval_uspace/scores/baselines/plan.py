"""What `uspace score` has to do in one run folder, and doing it."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod
from lm_eval_uspace.scores.baselines.samples import SampleSet
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.stored_scores import STUDIES, StoredScore, stored_scores
from lm_eval_uspace.utils.console import Progress

logger = logging.getLogger(__name__)


class ScoringStep:
    """One method over all the chosen cells."""

    def __init__(self, method: ScoringMethod) -> None:
        self.method = method
        self.cases = {cell: own for cell, own in method.scoring.cases.items() if own}
        self.names = method.value_names()
        samples = method.options.samples if method.sampled else 0
        cost = {"passes": method.passes, "samples": samples, "labels": int(method.supervised)}
        self.added = {
            cell: StoredScore(
                cell, method.name, self.names, method.settings(cell), cost, method.root
            )
            for cell in self.cases
        }
        every = [case for own in self.cases.values() for case in own]
        self.waiting = [case for case in every if not (method.resumes and self._slot(case).read())]
        self.done = len(every) - len(self.waiting)

    def describe(self) -> str:
        work = f": {self.method.estimate(self.waiting)}" if self.waiting else ""
        return f"{self.method.name}: {self.done:,} items done, {len(self.waiting):,} to score{work}"

    def run(self) -> int:
        """Returns how many items failed."""
        missing = set(self.waiting)
        for cell, added in self.added.items():
            # A value from another fit, or from a function as it once was, must not stay.
            if self.method.supervised or not self.method.resumes:
                kept = {case.item.id for case in self.cases[cell] if case not in missing}
                for item_id in added.records().keys() - kept - self.method.scoring.of_others[cell]:
                    added.artifact(item_id, "").clear()
            added.start()
        self._drop_outdated()
        if not self.waiting:
            return 0
        defined, counts = [], Counter[str]()
        with Progress(self.method.name, len(self.waiting)) as bar:
            for case, result in self.method.compute(self.waiting):
                defined.append(self._write(case, result))
                counts.update(result.counts)
                if case in missing:
                    missing.remove(case)
                    bar.finish_one()
        tally = {"scored": sum(defined), "undefined": defined.count(False), "failed": len(missing)}
        words = [f"{name}={n:,}" for name, n in {**counts, **tally}.items() if n]
        logger.info("%s: %s", self.method.name, ", ".join(words))
        return len(missing)

    def _slot(self, case: TraceRef) -> Artifact:
        return self.added[case.cell].artifact(case.item.id, self.method.key(case))

    def _drop_outdated(self) -> None:
        others = [cell for cell in self.method.scoring.run.cells() if cell not in self.added]
        for added in (added for cell in others for added in stored_scores(cell)):
            if added.method == self.method.name and self.method.outdated(added):
                message = "%s has changed, so its values for %s, seed %d, are dropped."
                logger.warning(message, added.method, added.cell.task, added.cell.seed)
                added.withdraw()

    def _write(self, case: TraceRef, result: MethodResult) -> bool:
        """Returns whether the scores are defined."""
        values: dict[str, float | None] = dict.fromkeys(self.names)
        finite = all(map(math.isfinite, result.values))
        for name, value in zip(self.names, result.values, strict=False):
            values[name] = value if math.isfinite(value) else None
        # A study's values are many, and some may be absent by design.
        finite |= self.method.root == STUDIES
        counts = result.counts if finite else {**result.counts, "non_finite": 1}
        self._slot(case).write({"id": case.item.id, "values": values, "counts": counts})
        return bool(result.values) and finite


class ScoringPlan:
    """The steps in one run folder. Making one loads no weights and writes nothing."""

    def __init__(self, scoring: ScoringContext, methods: Sequence[ScoringMethod]) -> None:
        self.scoring = scoring
        self.samples = SampleSet(scoring)
        steps = [
            ScoringStep(method) for method in sorted(methods, key=lambda one: not one.goes_first)
        ]
        self.unsampled = [step for step in steps if not step.method.sampled]
        self.sampled = [step for step in steps if step.method.sampled]
        self.to_sample = [*dict.fromkeys(case for step in self.sampled for case in step.waiting)]

    def describe(self) -> str:
        lines = [
            f"{cell.task}, seed {cell.seed}: {len(own):,} finished traces chosen"
            for cell, own in self.scoring.cases.items()
        ]
        lines += [step.describe() for step in self.unsampled]
        if self.to_sample:
            lines.append(f"samples: {self.samples.estimate(self.to_sample)}")
        lines += [step.describe() for step in self.sampled]
        return "\n  ".join([str(self.scoring.run.path), *lines])

    def check(self) -> None:
        self.samples.check(self.to_sample)
        for step in (*self.unsampled, *self.sampled):
            if step.waiting:
                step.method.check(step.waiting)

    def run(self) -> int:
        """Returns how many values are still missing. One large model is loaded at a time."""
        failed = sum(step.run() for step in self.unsampled)
        self.samples.draw(self.to_sample)
        self.scoring.unload()
        return failed + sum(step.run() for step in self.sampled)
