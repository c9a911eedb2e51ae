"""CoCoA (Vashurin et al. 2025): an answer's NLL, times how far further samples differ from it."""

from argparse import _ArgumentGroup
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lm_eval_uspace.scores.baselines.method import MethodResult, baseline
from lm_eval_uspace.scores.baselines.samples import with_question
from lm_eval_uspace.scores.baselines.sentence_sar import SentenceSar
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.scores.single_pass import mean_nll
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:
    from lm_eval_uspace.scores.baselines.similarity import Similarity


@baseline
class Cocoa(SentenceSar):
    """It has SentenceSAR's samples and similarity model, and so its options."""

    name = "cocoa"
    scores = (
        Score(
            "cocoa",
            "CoCoA",
            "Mean NLL, times how unlike the answer further sampled answers are.",
            "After Vashurin et al. 2025",
        ),
    )

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        group.description = "as for sentence_sar"

    def settings(self, cell: Cell) -> Json:
        return {**self.samples.settings(), "similarity": self.checkpoint.identity}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        return (
            f"{self.samples.count} samples each, at most {len(cases) * self.samples.count:,} pairs"
        )

    def _results(self, similarity: "Similarity", cases: Sequence[TraceRef]) -> list[MethodResult]:
        (case,) = cases
        (samples, counts), trace = self.samples.usable(case), case.trace()
        if not (samples and trace.has("logprob")):
            return [
                MethodResult(counts={**counts, "undefined" if samples else "too_few_samples": 1})
            ]
        others = [with_question(case, sample.answer) for sample in samples]
        values, cut = similarity.to_each(with_question(case, trace.answer), others)
        value = mean_nll(trace) * float(1 - values.mean())
        return [MethodResult([value], {**counts, "similarity_inputs_cut": cut})]
