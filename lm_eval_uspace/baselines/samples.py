"""Further answers to each question, drawn once and kept in the cell's folder."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lm_eval_uspace.baselines.cases import Case, is_finished
from lm_eval_uspace.baselines.model import RunModel
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.signals import Sampling
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import digest, write_json
from lm_eval_uspace.traces.cell import file_stem

logger = logging.getLogger(__name__)

SAMPLING = Sampling(temperature=1.0)


@dataclass(frozen=True)
class Sample:
    answer: str
    logprob: float
    """Summed over all generated tokens, the thinking and the stop token included."""
    length: int
    finished: bool


class Samples:
    def __init__(self, model: RunModel, count: int) -> None:
        self.model = model
        self.count = count

    def settings(self) -> dict[str, Any]:
        return {"samples": self.count, **asdict(SAMPLING)}

    def estimate(self, cases: Sequence[Case]) -> str:
        missing = self._missing(cases)
        tokens = sum(case.length for case, _ in missing)
        return f"{len(missing):,} to draw, about {tokens:,} tokens if as long as the traces"

    def check(self, cases: Sequence[Case]) -> None:
        if self._missing(cases):
            _ = self.model.opened

    def draw(self, cases: Sequence[Case]) -> None:
        """In one call for all cells, so that vLLM starts once. A failure keeps what was drawn."""
        if not (missing := self._missing(cases)):
            return
        prompts = {case: case.prompt_ids.tolist() for case in cases}
        owners: dict[Job, tuple[Case, int]] = {}
        for case, index in missing:
            job = self.model.setup.job(case.item, prompts[case], case.stream(f"sample-{index}"))
            path = _path(case, index).resolve()
            job.stash = path.parent / "generated" / path.name
            owners[job] = case, index
        try:
            for job in self.model.runner.generate(self.model.run, [*owners], SAMPLING, "Sampling"):
                _write(*owners[job], job)
        except UspaceError as error:
            logger.warning("%s\nOnly items with all their samples are scored.", error)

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


def _path(case: Case, index: int) -> Path:
    folder = case.cell.path / "samples" / digest(asdict(SAMPLING))[:12]
    return folder / f"{file_stem(case.item.id)}-{index}.json"


def _key(case: Case, index: int) -> str:
    """The budget and the stop strings follow from the run and the item's kind."""
    return digest([case.prompt_ids.tolist(), case.item.kind, case.stream(f"sample-{index}")])


def _write(case: Case, index: int, job: Job) -> None:
    transcript = job.transcript
    finished = is_finished(transcript.finish, bool(transcript.rules.marker), transcript.markers)
    logprob = float(job.logprob.sum(dtype=np.float64)) if finished else 0.0
    sample = Sample(transcript.answer(), logprob, len(transcript.tokens), finished)
    fields = {"id": case.item.id, "key": _key(case, index), "sample": asdict(sample)}
    write_json(_path(case, index), fields)


def _read(case: Case, index: int) -> Sample | None:
    """None for one that is missing, damaged or for another prompt: it is then drawn again."""
    try:
        fields = json.loads(_path(case, index).read_bytes())
        return Sample(**fields["sample"]) if fields["key"] == _key(case, index) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
