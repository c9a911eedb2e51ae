"""Semantic Entropy (Farquhar et al. 2024): the entropy over the meanings of sampled answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy.special import entr, softmax

from lm_eval_uspace.grading.rules import apply_rule, cluster_predictions
from lm_eval_uspace.grading.verdict import Gold
from lm_eval_uspace.scores.baselines.method import MethodResult, Results, baseline, in_groups
from lm_eval_uspace.scores.baselines.samples import Sample, SampledMethod, with_question
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.files import Json

GROUP = 16
Entails = Callable[[Sequence[tuple[str, str]]], tuple[list[bool], list[bool]]]


def entropies(samples: Sequence[Sample], clusters: Sequence[int]) -> list[float]:
    """With the weights softmax(l / T), and with equal weights."""
    weights = softmax([sample.logprob / sample.length for sample in samples])
    masses = (np.bincount(clusters, weights), np.bincount(clusters).astype(float))
    return [abs(float(entr(mass / mass.sum()).sum())) for mass in masses]


def cluster_texts(
    items: Sequence[Sequence[str]], entails: Entails
) -> list[tuple[list[int], Counter[str]]]:
    """For each item, its texts' clusters and counts of the pairs that were read and cut.

    A text joins the first cluster whose first member it entails both ways. Each round settles
    one cluster of every item, so that the model gets many pairs at once.
    """
    found: list[dict[str, int]] = [{} for _ in items]
    counts = [Counter(nli_pairs=0, nli_pairs_cut=0) for _ in items]

    def entailed(asked: list[tuple[int, str, str]]) -> list[tuple[int, str, str]]:
        verdicts, cuts = entails([(premise, hypothesis) for _, premise, hypothesis in asked])
        for (item, _, _), cut in zip(asked, cuts, strict=True):
            counts[item].update(nli_pairs=1, nli_pairs_cut=int(cut))
        return [one for one, verdict in zip(asked, verdicts, strict=True) if verdict]

    for cluster in range(max(map(len, items), default=0)):
        forward = []
        for item, texts in enumerate(items):
            if waiting := [text for text in dict.fromkeys(texts) if text not in found[item]]:
                found[item][waiting[0]] = cluster
                forward += [(item, waiting[0], text) for text in waiting[1:]]
        backward = [(item, text, first) for item, first, text in entailed(forward)]
        for item, text, _ in entailed(backward):
            found[item][text] = cluster
    return [([found[i][text] for text in texts], counts[i]) for i, texts in enumerate(items)]


@baseline
class SemanticEntropy(SampledMethod):
    name = "semantic_entropy"
    scores = (
        Score(
            "semantic_entropy",
            "Semantic Entropy",
            "The entropy over the meanings of several sampled answers, weighted by their "
            "probability.",
            "Farquhar et al. 2024",
        ),
        Score(
            "semantic_entropy_discrete",
            "Discrete Semantic Entropy",
            "Semantic Entropy with equal weights for the samples.",
            "Farquhar et al. 2024",
        ),
    )
    reader, default_reader = "nli", "microsoft/deberta-v2-xlarge-mnli"

    @cached_property
    def needs_nli(self) -> bool:
        """Letters and maths are clustered without a model."""
        return any(case.item.kind == "short" for own in self.scoring.cases.values() for case in own)

    def settings(self, cell: Cell) -> Json:
        return {
            **self.samples.settings(),
            "nli": self.checkpoint.identity if self.needs_nli else None,
            "prediction_rule": self.scoring.grader(cell).rule,
        }

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        count = self.samples.count
        pairs = sum(case.item.kind == "short" for case in cases) * count * (count - 1) // 2
        nli = f", about {pairs:,} NLI pairs if all answers differ" if pairs else ""
        return f"{count} samples each{nli}"

    def check(self, cases: Sequence[TraceRef]) -> None:
        if self.needs_nli:
            self._entailment("cpu")([("It rains.", "It is wet.")])

    def compute(self, cases: Sequence[TraceRef]) -> Results:
        cases = self.samples.complete(cases)
        others = [case for case in cases if case.item.kind != "short"]
        yield from in_groups(lambda group: [self._by_prediction(*group)], others, 1)
        if short := [case for case in cases if case.item.kind == "short"]:
            yield from in_groups(
                partial(self._by_entailment, self._entailment(self.checkpoint.device)), short, GROUP
            )

    def _entailment(self, device: str) -> Entails:
        from lm_eval_uspace.model.text_model import Entailment

        return Entailment(replace(self.checkpoint, device=device))

    def _by_entailment(self, entails: Entails, cases: Sequence[TraceRef]) -> list[MethodResult]:
        drawn = {case: self.samples.usable(case) for case in cases}
        texts = [
            [with_question(case, sample.answer) for sample in drawn[case][0]] for case in cases
        ]
        clustered = zip(drawn.values(), cluster_texts(texts, entails), strict=True)
        return [
            _result(samples, clusters, {**counts, **more})
            for (samples, counts), (clusters, more) in clustered
        ]

    def _by_prediction(self, case: TraceRef) -> MethodResult:
        samples, counts = self.samples.usable(case)
        rule = "paper" if self.scoring.grader(case.cell).rule == "paper" else "careful"
        # Only the predictions are used, so any gold does where the item has none.
        gold = replace(Gold.from_item(case.item), answers=case.item.golds or ["A"])
        verdicts = [apply_rule(rule, sample.answer, gold) for sample in samples]
        read = [(s, v.prediction) for s, v in zip(samples, verdicts, strict=True) if v.prediction]
        counts["samples_without_answer"] += len(samples) - len(read)
        clusters = cluster_predictions(case.item.kind, [prediction for _, prediction in read])
        return _result([sample for sample, _ in read], clusters, counts)


def _result(
    samples: Sequence[Sample], clusters: Sequence[int], counts: dict[str, int]
) -> MethodResult:
    # One sample always has entropy 0, which would rank the item as the most certain of all.
    if len(samples) < 2:
        return MethodResult(counts={**counts, "too_few_samples": 1})
    return MethodResult(entropies(samples, clusters), counts)
