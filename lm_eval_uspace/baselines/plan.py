"""What `uspace score` has to do in one run folder, and doing it."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_uspace.baselines.cases import Case, choose_cases
from lm_eval_uspace.baselines.feature_gaps import FeatureGaps
from lm_eval_uspace.baselines.ledger import Ledger
from lm_eval_uspace.baselines.method import Method
from lm_eval_uspace.baselines.model import RunModel
from lm_eval_uspace.baselines.own_score import OwnScore
from lm_eval_uspace.baselines.p_true import PTrue
from lm_eval_uspace.baselines.samples import Samples
from lm_eval_uspace.baselines.semantic_entropy import SemanticEntropy
from lm_eval_uspace.baselines.sentence_sar import SentenceSar
from lm_eval_uspace.baselines.text_model import TextCheckpoint
from lm_eval_uspace.baselines.tokur import Tokur
from lm_eval_uspace.progress import Progress
from lm_eval_uspace.traces.cell import Cell

logger = logging.getLogger(__name__)

SAMPLED = (SentenceSar, SemanticEntropy)
BUILT_IN = (Tokur, PTrue, FeatureGaps, *SAMPLED)


@dataclass(frozen=True)
class Request:
    """The command's options."""

    names: Sequence[str]
    own: Sequence[OwnScore]
    limit: int | None
    samples: int
    tokur_passes: int
    nli: TextCheckpoint
    similarity: TextCheckpoint
    grading: str | None
    train_task: str | None


class Step:
    """One method over all the chosen cells."""

    def __init__(self, method: Method, cases: dict[Cell, list[Case]]) -> None:
        self.method = method
        self.ledgers = {cell: Ledger(method, cell, own) for cell, own in cases.items()}
        self.waiting = [case for ledger in self.ledgers.values() for case in ledger.waiting]
        self.done = sum(map(len, cases.values())) - len(self.waiting)

    def describe(self) -> str:
        work = f": {self.method.estimate(self.waiting)}" if self.waiting else ""
        return f"{self.method.name}: {self.done:,} items done, {len(self.waiting):,} to score{work}"

    def run(self) -> int:
        """Returns how many items failed."""
        for ledger in self.ledgers.values():
            ledger.start()
        if not self.waiting:
            return 0
        defined, counts, missing = [], Counter[str](), set(self.waiting)
        with Progress(self.method.name, len(self.waiting)) as bar:
            for case, result in self.method.compute(self.waiting):
                defined.append(self.ledgers[case.cell].write(case, result))
                counts.update(result.counts)
                if case in missing:
                    missing.remove(case)
                    bar.finish_one()
        failed = len(missing)
        tally = {"scored": sum(defined), "undefined": defined.count(False), "failed": failed}
        words = [f"{name}={n:,}" for name, n in {**counts, **tally}.items() if n]
        logger.info("%s: %s", self.method.name, ", ".join(words))
        return failed


class Plan:
    """Making one loads no weights and writes nothing."""

    def __init__(self, model: RunModel, cells: Sequence[Cell], request: Request) -> None:
        self.model = model
        self.samples = Samples(model, request.samples)
        self.cases = {cell: choose_cases(cell, request.limit) for cell in cells}
        chosen = {cell: own for cell, own in self.cases.items() if own}
        steps = [Step(method, chosen) for method in self._methods(request, chosen)]
        self.unsampled = [step for step in steps if not isinstance(step.method, SAMPLED)]
        self.sampled = [step for step in steps if isinstance(step.method, SAMPLED)]
        self.to_sample = [*dict.fromkeys(case for step in self.sampled for case in step.waiting)]

    def describe(self) -> str:
        lines = [
            f"{cell.task}, seed {cell.seed}: {len(own):,} finished traces chosen"
            for cell, own in self.cases.items()
        ]
        lines += [step.describe() for step in self.unsampled]
        if self.to_sample:
            lines.append(f"samples: {self.samples.estimate(self.to_sample)}")
        lines += [step.describe() for step in self.sampled]
        return "\n  ".join([str(self.model.run.path), *lines])

    def check(self) -> None:
        self.samples.check(self.to_sample)
        for step in (*self.unsampled, *self.sampled):
            if step.waiting:
                step.method.check(step.waiting)

    def run(self) -> int:
        """Returns how many values are still missing. One large model is loaded at a time."""
        failed = sum(step.run() for step in self.unsampled)
        self.samples.draw(self.to_sample)
        self.model.unload()
        return failed + sum(step.run() for step in self.sampled)

    def _methods(self, request: Request, cases: dict[Cell, list[Case]]) -> list[Method]:
        """TokUR is the first to load the weights, since they may show that it cannot run."""
        model, names = self.model, request.names
        methods: list[Method] = [*request.own]
        if Tokur.name in names:
            methods.append(Tokur(model, request.tokur_passes))
        if PTrue.name in names:
            methods.append(PTrue(model))
        if FeatureGaps.name in names:
            task, limit = request.train_task, request.limit
            methods.append(
                FeatureGaps(model, cases, grading=request.grading, train_task=task, limit=limit)
            )
        if SentenceSar.name in names:
            methods.append(SentenceSar(self.samples, request.similarity))
        if SemanticEntropy.name in names:
            short = any(case.item.kind == "short" for own in cases.values() for case in own)
            nli = request.nli if short else None
            methods.append(SemanticEntropy(self.samples, nli, request.grading))
        return methods
