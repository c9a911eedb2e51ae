"""Further answers to each question, drawn once and kept in the cell's folder."""

import logging
from argparse import _ArgumentGroup
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.grading.outcome import unfit, unfit_status
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.sampling import Sampling
from lm_eval_uspace.model.text_model import TextCheckpoint
from lm_eval_uspace.progress import Progress
from lm_eval_uspace.scores.baselines.cases import Case
from lm_eval_uspace.scores.baselines.method import Method
from lm_eval_uspace.scores.baselines.scoring import Scoring
from lm_eval_uspace.sources.requests import Requests
from lm_eval_uspace.sources.server import ServerModel
from lm_eval_uspace.sources.watch import Watch
from lm_eval_uspace.store.slot import Slot

logger = logging.getLogger(__name__)

SAMPLING = Sampling(temperature=1.0)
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


class Samples:
    """The further answers that the chosen traces have, or are still to get."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.count: int = scoring.options.samples

    def settings(self) -> Json:
        return {"samples": self.count, **asdict(SAMPLING)}

    def estimate(self, cases: Sequence[Case]) -> str:
        missing = self._missing(cases)
        tokens = sum(case.length for case, _ in missing)
        return f"{len(missing):,} to draw, about {tokens:,} tokens if as long as the traces"

    def check(self, cases: Sequence[Case]) -> None:
        if self._missing(cases) and not self.scoring.served:
            _ = self.scoring.opened

    def draw(self, cases: Sequence[Case]) -> None:
        """In one call for all cells, so that vLLM starts once. A failure keeps what was drawn."""
        if not (missing := self._missing(cases)):
            return
        try:
            if self.scoring.served:
                _draw_from_server(*self.scoring.served, missing)
            else:
                self._draw_from_weights(missing)
        except UspaceError as error:
            logger.warning("%s\nOnly items with all their samples are scored.", error)

    def _draw_from_weights(self, missing: list[tuple[Case, int]]) -> None:
        prompts = {case: case.prompt_ids.tolist() for case, _ in missing}
        owners: dict[Job, tuple[Case, int]] = {}
        for case, index in missing:
            job = Job.of(
                self.scoring.setup, case.item, prompts[case], case.stream(f"sample-{index}")
            )
            job.stash = case.cell.slot(
                f"{SHELF}/generated", case.item.id, job.key, f"-{index}.json"
            )
            job.task = case.cell.task
            owners[job] = case, index
        for job in self.scoring.recorder.generate(
            [*owners], SAMPLING, Watch("Sampling", len(owners))
        ):
            _write(*owners[job], job)

    def complete(self, cases: Sequence[Case]) -> list[Case]:
        lacking = {case for case, _ in self._missing(cases)}
        return [case for case in cases if case not in lacking]

    def usable(self, case: Case) -> tuple[list[Sample], dict[str, int]]:
        """The finished samples that have an answer, and counts for the report."""
        drawn = [_read(case, index) for index in range(self.count)]
        finished = [sample for sample in drawn if sample and sample.finished]
        usable = [sample for sample in finished if sample.answer]
        return usable, {
            "samples": self.count,
            "unfinished_samples": self.count - len(finished),
            "samples_without_answer": len(finished) - len(usable),
        }

    def _missing(self, cases: Sequence[Case]) -> list[tuple[Case, int]]:
        return [(c, index) for c in cases for index in range(self.count) if not _read(c, index)]


def with_question(case: Case, sample: Sample) -> str:
    return f"{case.item.question} {sample.answer}"


def _slot(case: Case, index: int) -> Slot:
    """The budget and the stop strings follow from the run and the item's kind."""
    prompt = case.prompt_ids.tolist() or case.item.prompt
    key = digest([prompt, case.item.kind, case.stream(f"sample-{index}")])
    return case.cell.slot(SHELF, case.item.id, key, f"-{index}.json")


def _draw_from_server(
    model: ServerModel, requests: Requests, missing: list[tuple[Case, int]]
) -> None:
    requests = replace(requests, generation=replace(requests.generation, **asdict(SAMPLING)))

    def draw(wanted: tuple[Case, int]) -> int:
        (case, index), item = wanted, wanted[0].item
        fields = requests.fields(item, case.stream(f"sample-{index}"))
        completion = model.server.complete(model.body(requests.messages(item), fields))
        trace = model.reading.trace(
            completion, "", 0, item, requests.generation.stop_strings[item.kind]
        )
        logprob, finished = (
            float(trace.logprob.sum(dtype=np.float64)),
            unfit(trace) in (None, "no_answer"),
        )
        sample = Sample(trace.answer, logprob, len(trace.logprob), finished)
        _slot(case, index).write({"id": item.id, "sample": asdict(sample)})
        return completion.length

    with Progress("Sampling", len(missing)) as bar:
        for _, tokens in model.server.each(missing, draw):
            bar.add_tokens(tokens)
            bar.finish_one()


def _write(case: Case, index: int, job: Job) -> None:
    status = unfit_status(job.finish, bool(job.rules.marker), job.markers, len(job.tokens))
    finished = status in (None, "no_answer")
    chosen = np.delete(job.logprob, list(job.forced)) if finished else job.logprob
    logprob = float(chosen.sum(dtype=np.float64)) if finished else 0.0
    sample = Sample(job.answer(), logprob, len(chosen), finished)
    _slot(case, index).write({"id": case.item.id, "sample": asdict(sample)})


def _read(case: Case, index: int) -> Sample | None:
    record = _slot(case, index).read()
    return Sample(**record["sample"]) if record else None


class SampledMethod(Method):
    """Compares an item's samples by a small text model, which its options name."""

    sampled = True
    reader: str
    """How its options begin, as in --nli_model."""
    default_reader: str

    def __init__(self, scoring: Scoring) -> None:
        super().__init__(scoring)
        self.samples = Samples(scoring)
        name, dtype = (vars(self.options)[f"{self.reader}_{end}"] for end in ("model", "dtype"))
        self.checkpoint = TextCheckpoint(name, f"--{self.reader}_model", dtype, scoring.device)

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        about = "a folder, a hub name or name@revision (default: %(default)s)"
        group.add_argument(f"--{cls.reader}_model", default=cls.default_reader, help=about)
        group.add_argument(f"--{cls.reader}_dtype", choices=DTYPES, default="float32")
