"""Semantic Entropy (Farquhar et al. 2024): the entropy over the meanings of sampled answers.

The model answers each item several times. These *samples* are clustered by meaning, and the score
is the entropy over the clusters. How they are clustered depends on the item's kind:

- Free-text answers, of the kind "short", mean the same if each entails the other. A natural
  language inference (NLI) model decides that.
- Multiple-choice and maths answers mean the same if a grading rule extracts equal predictions.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import entr, softmax

from lm_eval_uspace.grading.rules import apply_rule, cluster_predictions
from lm_eval_uspace.grading.verdict import Gold
from lm_eval_uspace.scores.baselines.method import (
    MethodResult,
    TraceResults,
    baseline,
    in_groups,
    one_at_a_time,
)
from lm_eval_uspace.scores.baselines.samples import Sample, SampledMethod, with_question
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.files import Json

GROUP_SIZE = 16
"""How many items are clustered together, so that the NLI model gets large batches."""

Entails = Callable[[Sequence[tuple[str, str]]], tuple[list[bool], list[bool]]]
"""An NLI model, as a function of (premise, hypothesis) pairs.

It returns two lists: whether each premise entails its hypothesis, and whether each pair was cut
short to fit the model.
"""


class _Pair(NamedTuple):
    """Two texts of one item, to be tested for entailment."""

    item: int
    """The item's index in the `texts_by_item` of `cluster_texts`."""
    premise: str
    hypothesis: str


def entropies(samples: Sequence[Sample], clusters: Sequence[int]) -> list[float]:
    """Return Semantic Entropy and its discrete version, given each sample's cluster number.

    Semantic Entropy weights a sample by the geometric mean of its tokens' probabilities. The
    discrete version weights all samples equally.
    """
    # `sample.logprob` is the sum of the log-probabilities of the sample's tokens.
    mean_token_logprobs = [sample.logprob / sample.length for sample in samples]
    sample_weights = softmax(mean_token_logprobs)  # The geometric means, scaled to sum to 1.
    cluster_weights = np.bincount(clusters, weights=sample_weights)
    cluster_sizes = np.bincount(clusters).astype(float)
    return [_entropy(cluster_weights), _entropy(cluster_sizes)]


def _entropy(masses: np.ndarray) -> float:
    """Return the entropy of the distribution that is proportional to `masses`."""
    # `entr(p)` is -p log p. `abs` turns the -0.0 of a single cluster into 0.0.
    return abs(float(entr(masses / masses.sum()).sum()))


def cluster_texts(
    texts_by_item: Sequence[Sequence[str]], entails: Entails
) -> list[tuple[list[int], Counter[str]]]:
    """Cluster each item's texts by meaning.

    A cluster's first text is its *founder*. A text joins the first cluster whose founder both
    entails it and is entailed by it. Each round of the loop completes one cluster of every item, so
    that the NLI model gets many pairs at once.

    Returns:
        A tuple for each item: the cluster number of each text, and two counts. `nli_pairs` is how
        many pairs the NLI model read, and `nli_pairs_cut` is how many were cut short to fit it.
    """
    cluster_by_text: list[dict[str, int]] = [{} for _ in texts_by_item]
    counts = [Counter(nli_pairs=0, nli_pairs_cut=0) for _ in texts_by_item]

    def keep_entailed(pairs: list[_Pair]) -> list[_Pair]:
        """Run the NLI model, count its work, and return the pairs in which entailment holds."""
        is_entailed, was_cut = entails([(pair.premise, pair.hypothesis) for pair in pairs])
        for pair, cut in zip(pairs, was_cut, strict=True):
            counts[pair.item].update(nli_pairs=1, nli_pairs_cut=int(cut))
        return [pair for pair, entailed in zip(pairs, is_entailed, strict=True) if entailed]

    # At worst, each text is a cluster of its own.
    most_clusters = max((len(texts) for texts in texts_by_item), default=0)
    for cluster in range(most_clusters):
        # In each item, the first text that has no cluster yet becomes the new cluster's founder.
        forward_pairs = []
        for item, texts in enumerate(texts_by_item):
            distinct_texts = dict.fromkeys(texts)
            unclustered = [text for text in distinct_texts if text not in cluster_by_text[item]]
            if not unclustered:
                continue
            founder, *other_texts = unclustered
            cluster_by_text[item][founder] = cluster
            forward_pairs += [_Pair(item, founder, text) for text in other_texts]

        # The reverse direction is tested only for the texts that the founder entails.
        backward_pairs = [
            _Pair(pair.item, premise=pair.hypothesis, hypothesis=pair.premise)
            for pair in keep_entailed(forward_pairs)
        ]
        for pair in keep_entailed(backward_pairs):
            # In a backward pair, the premise is the text that joins the founder.
            cluster_by_text[pair.item][pair.premise] = cluster

    results = []
    for item, texts in enumerate(texts_by_item):
        clusters = [cluster_by_text[item][text] for text in texts]
        results.append((clusters, counts[item]))
    return results


@baseline
class SemanticEntropy(SampledMethod):
    """The baseline that measures how far an item's samples differ in meaning."""

    name = "semantic_entropy"
    scores = (
        Score(
            name="semantic_entropy",
            title="Semantic Entropy",
            meaning="Several answers are sampled and grouped by meaning. The score is the "
            "entropy over those groups, with each answer weighted by its probability.",
            source="Farquhar et al. 2024",
        ),
        Score(
            name="semantic_entropy_discrete",
            title="Discrete Semantic Entropy",
            meaning="The same as Semantic Entropy, except that every sampled answer has the "
            "same weight.",
            source="Farquhar et al. 2024",
        ),
    )
    text_model_kind = "nli"  # Names the flags `--nli_model` and `--nli_dtype`.
    default_text_model = "microsoft/deberta-v2-xlarge-mnli"

    @cached_property
    def needs_nli(self) -> bool:
        """Whether any item to score has a free-text answer. Letters and maths need no NLI model."""
        for trace_refs in self.scoring.refs_by_cell.values():
            if any(_is_free_text(trace_ref) for trace_ref in trace_refs):
                return True
        return False

    def settings(self, cell: Cell) -> Json:
        """Return how the samples are drawn, and the settings that decide how they are clustered."""
        return {
            **self.samples.settings(),
            # `self.checkpoint` describes the NLI model. `identity` is its name, version and dtype.
            "nli": self.checkpoint.identity if self.needs_nli else None,
            # `_score_by_prediction` chooses its string rule from the cell's grading rule.
            "prediction_rule": self.scoring.grader(cell).rule,
        }

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the number of samples, and of pairs for the NLI model."""
        n_samples = self.samples.count
        n_free_text = sum(_is_free_text(trace_ref) for trace_ref in trace_refs)
        # Assume that no sample entails another. Then every pair is tested, in one direction only.
        n_pairs = n_free_text * n_samples * (n_samples - 1) // 2
        description = f"{n_samples} samples each"
        if n_pairs > 0:
            description += f", about {n_pairs:,} NLI pairs if all answers differ"
        return description

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Try the NLI model on one pair, so that a bad choice fails before samples are drawn."""
        if self.needs_nli:
            entails = self._load_nli_model("cpu")  # One short pair needs no GPU.
            entails([("It rains.", "It is wet.")])

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Yield both entropies for each trace whose samples have all been generated."""
        sampled_refs = self.samples.with_all_samples(trace_refs)
        free_text_refs = [ref for ref in sampled_refs if _is_free_text(ref)]
        other_refs = [ref for ref in sampled_refs if not _is_free_text(ref)]

        yield from one_at_a_time(self._score_by_prediction, other_refs)
        if free_text_refs:
            entails = self._load_nli_model(self.checkpoint.device)
            score_group = partial(self._score_by_entailment, entails)
            yield from in_groups(score_group, free_text_refs, GROUP_SIZE)

    def _load_nli_model(self, device: str) -> Entails:
        # Imported here because it loads torch, which a report does not need.
        from lm_eval_uspace.model.text_model import EntailmentModel

        return EntailmentModel(replace(self.checkpoint, device=device))

    def _score_by_entailment(
        self, entails: Entails, trace_refs: Sequence[TraceRef]
    ) -> list[MethodResult]:
        """Score a group of free-text items, whose samples the NLI model clusters."""
        samples_and_counts = []
        texts_by_item = []
        for trace_ref in trace_refs:
            # A usable sample is finished and has an answer. `counts` says, for the report, how many
            # samples there are in all, and how many are unfinished or have no answer.
            samples, counts = self.samples.usable(trace_ref)
            samples_and_counts.append((samples, counts))
            # The question goes before each answer, since a short answer alone is hard to compare.
            texts_by_item.append([with_question(trace_ref, sample.answer) for sample in samples])

        results = []
        for item, (clusters, nli_counts) in enumerate(cluster_texts(texts_by_item, entails)):
            samples, counts = samples_and_counts[item]
            results.append(_to_result(samples, clusters, {**counts, **nli_counts}))
        return results

    def _score_by_prediction(self, trace_ref: TraceRef) -> MethodResult:
        """Score a multiple-choice or maths item, whose samples are clustered by prediction."""
        item = trace_ref.item
        samples, counts = self.samples.usable(trace_ref)
        # Extracting a prediction needs a string rule, `paper` or `careful`. If the cell has another
        # grading rule, such as the judge, use `careful`.
        rule = "paper" if self.scoring.grader(trace_ref.cell).rule == "paper" else "careful"
        # `apply_rule` needs a gold, so an item without one gets an arbitrary placeholder. Only the
        # prediction is used below, and not whether it matches the gold.
        placeholder_golds = ["A"]
        gold = replace(Gold.from_item(item), answers=item.golds or placeholder_golds)

        readable_samples = []
        predictions = []
        for sample in samples:
            prediction = apply_rule(rule, sample.answer, gold).prediction
            if prediction:
                readable_samples.append(sample)
                predictions.append(prediction)
            else:
                counts["samples_without_answer"] += 1
        return _to_result(readable_samples, cluster_predictions(item.kind, predictions), counts)


def _is_free_text(trace_ref: TraceRef) -> bool:
    return trace_ref.item.kind == "short"


def _to_result(
    samples: Sequence[Sample], clusters: Sequence[int], counts: dict[str, int]
) -> MethodResult:
    """Return an item's entropies, or a result without values if it has fewer than two samples."""
    # One sample always has entropy 0, which would rank the item as the most certain of all.
    if len(samples) < 2:
        return MethodResult(values=(), counts={**counts, "too_few_samples": 1})
    return MethodResult(entropies(samples, clusters), counts)
