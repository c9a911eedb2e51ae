"""SentenceSAR (Duan et al. 2024): the mean negative log-probability of an item's samples.

A *sample* is an extra answer that is drawn for the item. The probabilities of similar samples are
first added to each sample's own, with weights. So a model that gives one answer in many phrasings
gets a low uncertainty score. A small text model rates how similar two samples are. Another
baseline, `Cocoa`, uses the same samples and similarities with a different formula.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from lm_eval_uspace.scores.baselines.method import (
    MethodResult,
    TraceResults,
    baseline,
    one_at_a_time,
)
from lm_eval_uspace.scores.baselines.samples import SampledMethod, with_question
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:  # Importing it would load torch.
    from lm_eval_uspace.scores.baselines.similarity import Similarity

SCALE = 0.001
"""The other samples' probabilities are divided by this number before they are added to a sample's.

Duan et al. call it the temperature t. At 0.001, another sample with the same meaning counts 1,000
times as much as the sample itself.
"""


def sentence_sar(logprobs: ArrayLike, similarity: ArrayLike) -> float:
    """Compute SentenceSAR from the samples' probabilities p_i and their similarities s_ij.

        SentenceSAR = mean over i of -log(p_i + sum over j != i of (p_j * s_ij / SCALE))

    The sum is taken in log space, since the probability of a long sample underflows to 0.

    Args:
        logprobs: [n] The log-probability of each of n samples, log p_i.
        similarity: [n, n] The similarity s_ij of each pair of samples, from 0 to 1.
    """
    # A similarity of 0 gives a log-weight of minus infinity, which correctly adds nothing.
    with np.errstate(divide="ignore"):
        log_weights = np.log(np.asarray(similarity, np.float64) / SCALE)
    np.fill_diagonal(log_weights, 0)  # A sample's own probability has the weight 1.
    # [n, n] Entry (i, j) is the log of the term that sample j adds to the sum for sample i.
    log_terms = np.asarray(logprobs, np.float64) + log_weights
    return -float(logsumexp(log_terms, axis=1).mean())


@baseline
class SentenceSar(SampledMethod):
    """The SentenceSAR baseline. `Cocoa` subclasses it, and replaces `_score_trace`."""

    name = "sentence_sar"
    scores = (
        Score(
            name="sentence_sar",
            title="SentenceSAR",
            meaning="The mean negative log-probability of several sampled answers. Each "
            "answer's probability is first raised by those of the answers that are "
            "similar to it.",
            source="Duan et al. 2024",
        ),
    )
    text_model_kind = "similarity"  # Names the flags `--similarity_model` and `--similarity_dtype`.
    default_text_model = "cross-encoder/stsb-roberta-large"

    def settings(self, cell: Cell) -> Json:
        """Return how the samples are drawn, which model compares them, and the scale."""
        # The base class sets `samples`, which manages the samples, and `checkpoint`, which names
        # the similarity model. `identity` holds that model's name, version and dtype.
        return {**self.samples.settings(), "similarity": self.checkpoint.identity, "scale": SCALE}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the number of samples, and of pairs for the similarity model."""
        n_samples = self.samples.count
        # This is an upper bound, because unusable samples and repeated texts are not compared.
        n_pairs = len(trace_refs) * n_samples * (n_samples - 1) // 2
        return f"{n_samples} samples each, at most {n_pairs:,} pairs"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Fail early if the traces have no log-probabilities or the similarity model cannot run."""
        # `lacks` is a dict that says why each missing signal is missing. All traces have the same
        # source, so it is enough to check the first.
        reason = trace_refs[0].trace().lacks.get("logprob")
        if reason:
            raise UspaceError(f"{self.name} needs log-probabilities, but {reason}. Leave it out.")
        similarity = self._load_similarity_model("cpu")  # One short pair needs no GPU.
        similarity(["It rains.", "It is wet."])  # A trial on any two texts shows that it runs.

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Yield each trace with its score. A trace is skipped if a sample is not stored yet."""
        similarity = self._load_similarity_model(self.checkpoint.device)
        score_trace = partial(self._score_trace, similarity)
        return one_at_a_time(score_trace, self.samples.with_all_samples(trace_refs))

    def _load_similarity_model(self, device: str) -> "Similarity":
        # Imported here because it loads torch, which a report does not need.
        from lm_eval_uspace.scores.baselines.similarity import Similarity

        return Similarity(replace(self.checkpoint, device=device))

    def _score_trace(self, similarity: "Similarity", trace_ref: TraceRef) -> MethodResult:
        """Compute the score of one trace, which needs at least two usable samples."""
        # A usable sample is finished and has an answer. `counts` says, for the report, how many
        # samples there are in all, and how many are unfinished or have no answer.
        samples, counts = self.samples.usable(trace_ref)
        if len(samples) < 2:
            # A result without `values` leaves the score undefined. The count tells the report why.
            return MethodResult(counts={**counts, "too_few_samples": 1})
        # Each answer is preceded by the question, since a short answer alone is hard to compare.
        texts = [with_question(trace_ref, sample.answer) for sample in samples]
        # `n_cut` counts the inputs that were cut short to fit the similarity model.
        similarity_matrix, n_cut = similarity(texts)
        value = sentence_sar([sample.logprob for sample in samples], similarity_matrix)
        return MethodResult(values=[value], counts={**counts, "similarity_inputs_cut": n_cut})
