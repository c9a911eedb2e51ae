"""CoCoA (Vashurin et al. 2025): an answer's mean NLL times its dissimilarity to other samples.

NLL is the negative log-likelihood of a token. The *samples* are further answers that the model
generates for the same question. A separate *similarity model* rates how alike two texts are, from 0
to 1. The dissimilarity is 1 minus the mean similarity between the run's answer and each sample.
"""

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

if TYPE_CHECKING:  # Importing it would load torch.
    from lm_eval_uspace.scores.baselines.similarity import Similarity


@baseline
class Cocoa(SentenceSar):
    """The CoCoA baseline.

    It inherits from `SentenceSar` to share its samples, similarity model and options. The inherited
    `compute` loads that model, and calls `_score_trace` for each trace.
    """

    name = "cocoa"
    scores = (
        Score(
            name="cocoa",
            title="CoCoA",
            meaning="Mean NLL multiplied by the answer's average dissimilarity to other answers "
            "sampled for the same question.",
            source="After Vashurin et al. 2025",
        ),
    )

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        """Point the help text to the options of `SentenceSar`, which has already added them."""
        group.description = "as for sentence_sar"

    def settings(self, cell: Cell) -> Json:
        """Return how the samples are drawn, and which model compares them."""
        similarity_model = self.checkpoint.identity  # Its name, version and dtype.
        return {**self.samples.settings(), "similarity": similarity_model}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the cost: how many samples are drawn, and how many text pairs are compared."""
        # This is an upper bound, since samples with the same text are compared only once.
        max_pairs = len(trace_refs) * self.samples.count
        return f"{self.samples.count} samples each, at most {max_pairs:,} pairs"

    def _score_trace(self, similarity: "Similarity", trace_ref: TraceRef) -> MethodResult:
        """Compute CoCoA for one trace.

        The result has no value if no sample is usable or the trace has no log-probabilities. Its
        `counts` then record the reason, and the report adds them up over all traces.
        """
        # `self.samples` draws and stores the samples. A usable one is finished and has an answer.
        # `counts` tallies the drawn and the unusable samples, under keys like "unfinished_samples".
        samples, counts = self.samples.usable(trace_ref)
        trace = trace_ref.trace()
        if not samples:
            return MethodResult(counts={**counts, "too_few_samples": 1})
        if not trace.has("logprob"):
            return MethodResult(counts={**counts, "undefined": 1})

        # Put the question before each answer, since a short answer alone is hard to compare.
        answer_text = with_question(trace_ref, trace.answer)
        sample_texts = [with_question(trace_ref, sample.answer) for sample in samples]
        # `n_cut` counts the inputs that were cut short to fit the similarity model.
        similarities, n_cut = similarity.similarities_to(answer_text, sample_texts)
        value = mean_nll(trace) * float(1 - similarities.mean())
        return MethodResult(values=[value], counts={**counts, "similarity_inputs_cut": n_cut})
