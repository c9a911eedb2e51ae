"""LM-Polygraph's side of polygraph.py, which runs this in the peer's environment."""

import json
import sys
import time
from pathlib import Path

import torch
from lm_polygraph import WhiteboxModel, estimators
from lm_polygraph.stat_calculators import EntropyCalculator, GreedyProbsCalculator
from transformers import AutoModelForCausalLM, AutoTokenizer

# By our names.
ESTIMATORS = {
    "mean_nll": estimators.Perplexity(),
    "predictive_entropy": estimators.MeanTokenEntropy(),
    "self_certainty": estimators.SelfCertainty(),
    "sum_nll": estimators.MaximumSequenceProbability(),
}


def answer(model: WhiteboxModel, prompts: list[str], budget: int) -> list[dict]:
    stats = GreedyProbsCalculator(output_attentions=False)({}, prompts, model, budget)
    stats |= EntropyCalculator()(stats, prompts, model, budget)
    scores = {name: estimator(stats) for name, estimator in ESTIMATORS.items()}
    return [
        {"tokens": tokens, **{name: float(own[row]) for name, own in scores.items()}}
        for row, tokens in enumerate(stats["greedy_tokens"])
    ]


def main(file: Path) -> None:
    job = json.loads(file.read_text())
    weights = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    model = WhiteboxModel(weights, tokenizer, job["model"], instruct=True)
    rounds = []
    for batch in job["batches"]:
        start, answers = time.perf_counter(), []
        for first in range(0, len(job["prompts"]), batch):
            answers += answer(model, job["prompts"][first : first + batch], job["budget"])
        rounds.append({"batch": batch, "seconds": time.perf_counter() - start, "answers": answers})
    file.write_text(json.dumps(rounds))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
