"""Further sampled answers to each item, for the baselines that compare several answers.

Semantic Entropy, SentenceSAR and CoCoA share the same samples. `ScoringPlan` draws them once
through `SampleSet`, which keeps each sample as an artifact in the cell's folder. `SampledMethod` is
the base class of those baselines.
"""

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
"""How the samples are drawn, whatever the run's own sampling settings are.

Temperature 1 without top-p or top-k draws from the model's unmodified distribution.
"""
DEFAULT_SAMPLES = 10
"""The default number of samples for each item."""
DTYPES = ("float32", "bfloat16", "float16")
"""The precisions in which the model that compares samples can run."""
ARTIFACT_KIND = f"samples/{digest(asdict(SAMPLING))[:12]}"
"""The folder within a cell that holds the samples. It is named by a hash of their settings."""


@dataclass(frozen=True)
class Sample:
    """One further answer to an item, in the form in which it is stored."""

    answer: str
    logprob: float
    """The log-probability, summed over the tokens that the model chose.

    The sum includes the thinking and the stop token. It is NaN if a server left out any token's
    log-probability. An unfinished sample is never used, and stores 0 here.
    """
    length: int
    """The number of tokens that the model chose."""
    finished: bool
    """Whether the generation ended normally. A finished sample may still have an empty answer."""

    @classmethod
    def from_trace(cls, trace: Trace) -> "Sample":
        """Reduce a newly generated trace to what the baselines need of it."""
        logprobs = trace.logprob[trace.chosen]  # `chosen` leaves out the forced tokens.
        # `failure_status` is None if the trace has an answer, and "no_answer" if the answer is
        # empty or was refused. Any other status, such as "truncated", makes the sample unfinished.
        finished = trace.failure_status in (None, "no_answer")
        logprob = float(logprobs.sum(dtype=np.float64)) if finished else 0.0
        return cls(answer=trace.answer, logprob=logprob, length=len(logprobs), finished=finished)


class SampleSet:
    """Draws and reads `count` samples, as set by `--samples`, for each trace being scored.

    The methods take each trace as a `TraceRef`, a small reference to the stored trace.
    """

    def __init__(self, scoring: ScoringContext) -> None:
        self.scoring = scoring
        self.count: int = scoring.options.samples

    def settings(self) -> Json:
        """Return the sample count and sampling options, to be stored with a baseline's scores."""
        return {"samples": self.count, **asdict(SAMPLING)}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the cost of drawing the samples that are not stored yet."""
        missing = self._missing(trace_refs)
        tokens = sum(trace_ref.length for trace_ref, _ in missing)
        return f"{len(missing):,} to draw, about {tokens:,} tokens at the stored answers' lengths"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` if samples are missing and the run's source cannot draw them."""
        if self._missing(trace_refs):
            # This rebuilds the source, and raises if its settings no longer match the run's.
            self.scoring.open_source()

    def draw(self, trace_refs: Sequence[TraceRef]) -> None:
        """Generate and store the missing samples.

        The traces may belong to several cells. All their requests go to the source in one call, so
        that vLLM starts only once. A `UspaceError` during generation is only logged, so that the
        traces whose samples are complete can still be scored.
        """
        missing = self._missing(trace_refs)
        if not missing:
            return
        source, run_setup = self.scoring.open_source()
        sampling_setup = run_setup.with_generation(**asdict(SAMPLING))

        # Convert each prompt once, so that a trace's requests share one list and save memory.
        prompts = {trace_ref: trace_ref.prompt_ids.tolist() for trace_ref, _ in missing}
        artifacts: dict[AnswerRequest, Artifact] = {}
        for trace_ref, index in missing:
            request = _sample_request(trace_ref, index, prompts[trace_ref])
            artifacts[request] = _sample_artifact(trace_ref, index)

        monitor = GenerationMonitor("Sampling")
        try:
            for request, trace in answer_all(source, sampling_setup, list(artifacts), monitor):
                sample = Sample.from_trace(trace)
                artifacts[request].write({"id": trace.item_id, "sample": asdict(sample)})
        except UspaceError as error:
            logger.warning("%s\nOnly items with all their samples are scored.", error)

    def with_all_samples(self, trace_refs: Sequence[TraceRef]) -> list[TraceRef]:
        """Return the traces whose samples are all stored."""
        incomplete = {trace_ref for trace_ref, _ in self._missing(trace_refs)}
        return [trace_ref for trace_ref in trace_refs if trace_ref not in incomplete]

    def usable(self, trace_ref: TraceRef) -> tuple[list[Sample], dict[str, int]]:
        """Return a trace's finished samples that have an answer, and counts for the report."""
        stored = [_read_sample(trace_ref, index) for index in range(self.count)]
        finished = [sample for sample in stored if sample is not None and sample.finished]
        with_answer = [sample for sample in finished if sample.answer]
        counts = {
            "samples": self.count,
            "unfinished_samples": self.count - len(finished),
            "samples_without_answer": len(finished) - len(with_answer),
        }
        return with_answer, counts

    def _missing(self, trace_refs: Sequence[TraceRef]) -> list[tuple[TraceRef, int]]:
        """Return the trace and the index of every sample that is not stored yet."""
        missing = []
        for trace_ref in trace_refs:
            for index in range(self.count):
                if _read_sample(trace_ref, index) is None:
                    missing.append((trace_ref, index))
        return missing


def with_question(trace_ref: TraceRef, answer: str) -> str:
    """Put the question before an answer, since a short answer alone is hard to compare."""
    return f"{trace_ref.item.question} {answer}"


def _sample_artifact(trace_ref: TraceRef, index: int) -> Artifact:
    """Return the file of one sample, keyed by a hash of what its generation depends on.

    The key need not include the budget or the stop strings, because the run's settings and the
    item's kind ("short", "choice" or "math") determine both.
    """
    # A trace from a server may lack the prompt's tokens. The prompt's text is then hashed instead.
    has_prompt_ids = len(trace_ref.prompt_ids) > 0
    prompt = trace_ref.prompt_ids.tolist() if has_prompt_ids else trace_ref.item.prompt
    sampling_seed = trace_ref.random_seed(f"sample-{index}")
    key = digest([prompt, trace_ref.item.kind, sampling_seed])
    return trace_ref.cell.artifact(ARTIFACT_KIND, trace_ref.item.id, key, ending=f"-{index}.json")


def _sample_request(trace_ref: TraceRef, index: int, prompt_ids: list[int]) -> AnswerRequest:
    """Build the request that asks the source for one sample."""
    return AnswerRequest(
        item=trace_ref.item,
        task=trace_ref.cell.task,
        seed=trace_ref.cell.seed,
        cell=trace_ref.cell,
        sample=index,
        # The source saves its own files for this sample here, such as a server's completion.
        artifact_folder=f"{ARTIFACT_KIND}/",
        prompt_ids=prompt_ids,
    )


def _read_sample(trace_ref: TraceRef, index: int) -> Sample | None:
    """Return a stored sample, or None if it has not been drawn."""
    record = _sample_artifact(trace_ref, index).read()
    return Sample(**record["sample"]) if record else None


class SampledMethod(ScoringMethod):
    """A baseline that compares an item's samples with each other, or with the stored answer.

    A small text model makes the comparisons. For example, a natural language inference (NLI) model
    says whether two answers agree.
    """

    needs_samples = True
    text_model_kind: str
    """The prefix of the text model's options: "nli" gives `--nli_model` and `--nli_dtype`."""
    default_text_model: str
    """The hub name of the text model that is used by default."""

    def __init__(self, scoring: ScoringContext) -> None:
        # Imported here because they load torch, which a report does not need.
        from lm_eval_uspace.model.placement import choose_device
        from lm_eval_uspace.model.text_model import HelperCheckpoint

        super().__init__(scoring)
        device = choose_device(scoring.model_args.get("device"))
        self.samples = SampleSet(scoring)
        model_name = getattr(self.options, f"{self.text_model_kind}_model")
        dtype = getattr(self.options, f"{self.text_model_kind}_dtype")
        # No weights are loaded yet. `option` is the flag that error messages tell the user to fix.
        self.checkpoint = HelperCheckpoint(
            model_name, option=f"--{self.text_model_kind}_model", dtype=dtype, device=device
        )

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        """Add the options that choose the text model and its precision."""
        group.add_argument(
            f"--{cls.text_model_kind}_model",
            default=cls.default_text_model,
            help="a folder, a hub name or name@revision (default: %(default)s)",
        )
        group.add_argument(f"--{cls.text_model_kind}_dtype", choices=DTYPES, default="float32")
