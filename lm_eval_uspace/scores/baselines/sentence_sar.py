"""SentenceSAR (Duan et al. 2024): a sample's probability, raised by that of similar samples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from lm_eval_uspace.scores.baselines.method import MethodResult, Results, baseline, in_groups
from lm_eval_uspace.scores.baselines.samples import SampledMethod, with_question
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:
    from lm_eval_uspace.scores.baselines.similarity import Similarity

SCALE = 0.001


def sentence_sar(logprobs: ArrayLike, similarity: ArrayLike) -> float:
    """-mean_i log(p_i + Σ_{j≠i} p_j s_ij / 0.001), in log space: long traces underflow any p."""
    with np.errstate(divide="ignore"):
        log_weights = np.log(np.asarray(similarity, np.float64) / SCALE)
    np.fill_diagonal(log_weights, 0)
    return -float(logsumexp(np.asarray(logprobs, np.float64) + log_weights, axis=1).mean())


@baseline
class SentenceSar(SampledMethod):
    name = "sentence_sar"
    scores = (
        Score(
            "sentence_sar",
            "SentenceSAR",
            "How unlikely several sampled answers are, once similar ones support each other.",
            "Duan et al. 2024",
        ),
    )
    reader, default_reader = "similarity", "cross-encoder/stsb-roberta-large"

    def settings(self, cell: Cell) -> Json:
        return {**self.samples.settings(), "similarity": self.checkpoint.identity, "scale": SCALE}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        count = self.samples.count
        return f"{count} samples each, at most {len(cases) * count * (count - 1) // 2:,} pairs"

    def check(self, cases: Sequence[TraceRef]) -> None:
        if why := cases[0].trace().lacks.get("logprob"):
            raise UspaceError(f"{self.name} needs log-probabilities, but {why}. Leave it out.")
        self._similarity("cpu")(["It rains.", "It is wet."])

    def compute(self, cases: Sequence[TraceRef]) -> Results:
        work = partial(self._results, self._similarity(self.checkpoint.device))
        return in_groups(work, self.samples.complete(cases), 1)

    def _similarity(self, device: str) -> "Similarity":
        from lm_eval_uspace.scores.baselines.similarity import Similarity

        return Similarity(replace(self.checkpoint, device=device))

    def _results(self, similarity: "Similarity", cases: Sequence[TraceRef]) -> list[MethodResult]:
        (case,) = cases
        samples, counts = self.samples.usable(case)
        if len(samples) < 2:
            return [MethodResult(counts={**counts, "too_few_samples": 1})]
        matrix, cut = similarity([with_question(case, sample.answer) for sample in samples])
        value = sentence_sar([sample.logprob for sample in samples], matrix)
        return [MethodResult([value], {**counts, "similarity_inputs_cut": cut})]
