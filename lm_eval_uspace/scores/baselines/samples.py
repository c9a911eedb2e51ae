"""Further answers to each question, drawn once and kept in the cell's folder."""

import logging
from argparse import _ArgumentGroup
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import ScoringMethod
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.sources.fill import answer_all
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

SAMPLING = Sampling(temperature=1.0)
USUAL_SAMPLES = 10
DTYPES = ("float32", "bfloat16", "float16")
SHELF = f"samples/{digest(asdict(SAMPLING))[:12]}"


@dataclass(frozen=True)
class Sample:
    answer: str
    logprob: float
    """Summed over the tokens that the model chose, the thinking and the stop token included.

    NaN where a server did not give them all.
    """
    length: int
    finished: bool

    @classmethod
    def of(cls, trace: Trace) -> "Sample":
        chosen, finished = trace.logprob[trace.chosen], trace.fault in (None, "no_answer")
        logprob = float(chosen.sum(dtype=np.float64)) if finished else 0.0
        return cls(trace.answer, logprob, len(chosen), finished)


class SampleSet:
    """The further answers that the chosen traces have, or are still to get."""

    def __init__(self, scoring: ScoringContext) -> None:
        self.scoring = scoring
        self.count: int = scoring.options.samples

    def settings(self) -> Json:
        return {"samples": self.count, **asdict(SAMPLING)}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        missing = self._missing(cases)
        tokens = sum(case.length for case, _ in missing)
        return f"{len(missing):,} to draw, about {tokens:,} tokens if as long as the traces"

    def check(self, cases: Sequence[TraceRef]) -> None:
        if self._missing(cases):
            _ = self.scoring.opened

    def draw(self, cases: Sequence[TraceRef]) -> None:
        """In one call for all cells, so that vLLM starts once. A failure keeps what was drawn."""
        if not (missing := self._missing(cases)):
            return
        source, setup = self.scoring.opened
        setup = setup.with_generation(**asdict(SAMPLING))
        prompts = {case: case.prompt_ids.tolist() for case, _ in missing}
        slots = {
            _request(case, index, prompts[case]): _slot(case, index) for case, index in missing
        }
        try:
            for request, trace in answer_all(
                source, setup, [*slots], GenerationMonitor("Sampling")
            ):
                slots[request].write({"id": trace.item_id, "sample": asdict(Sample.of(trace))})
        except UspaceError as error:
            logger.warning("%s\nOnly items with all their samples are scored.", error)

    def complete(self, cases: Sequence[TraceRef]) -> list[TraceRef]:
        lacking = {case for case, _ in self._missing(cases)}
        return [case for case in cases if case not in lacking]

    def usable(self, case: TraceRef) -> tuple[list[Sample], dict[str, int]]:
        """The finished samples that have an answer, and counts for the report."""
        drawn = [_read(case, index) for index in range(self.count)]
        finished = [sample for sample in drawn if sample and sample.finished]
        usable = [sample for sample in finished if sample.answer]
        return usable, {
            "samples": self.count,
            "unfinished_samples": self.count - len(finished),
            "samples_without_answer": len(finished) - len(usable),
        }

    def _missing(self, cases: Sequence[TraceRef]) -> list[tuple[TraceRef, int]]:
        return [(c, index) for c in cases for index in range(self.count) if not _read(c, index)]


def with_question(case: TraceRef, answer: str) -> str:
    return f"{case.item.question} {answer}"


def _slot(case: TraceRef, index: int) -> Artifact:
    """The budget and the stop strings follow from the run and the item's kind."""
    prompt = case.prompt_ids.tolist() or case.item.prompt
    key = digest([prompt, case.item.kind, case.stream(f"sample-{index}")])
    return case.cell.artifact(SHELF, case.item.id, key, f"-{index}.json")


def _request(case: TraceRef, index: int, prompt_ids: list[int]) -> AnswerRequest:
    cell = case.cell
    return AnswerRequest(
        case.item, cell.task, cell.seed, cell, index, f"{SHELF}/", prompt_ids=prompt_ids
    )


def _read(case: TraceRef, index: int) -> Sample | None:
    record = _slot(case, index).read()
    return Sample(**record["sample"]) if record else None


class SampledMethod(ScoringMethod):
    """Compares an item's samples by a small text model, which its options name."""

    sampled = True
    reader: str
    """How its options begin, as in --nli_model."""
    default_reader: str

    def __init__(self, scoring: ScoringContext) -> None:
        from lm_eval_uspace.model.loading import choose_device
        from lm_eval_uspace.model.text_model import TextCheckpoint

        super().__init__(scoring)
        device = choose_device(scoring.changes.get("device"))
        self.samples = SampleSet(scoring)
        name, dtype = (vars(self.options)[f"{self.reader}_{end}"] for end in ("model", "dtype"))
        self.checkpoint = TextCheckpoint(name, f"--{self.reader}_model", dtype, device)

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        about = "a folder, a hub name or name@revision (default: %(default)s)"
        group.add_argument(f"--{cls.reader}_model", default=cls.default_reader, help=about)
        group.add_argument(f"--{cls.reader}_dtype", choices=DTYPES, default="float32")
