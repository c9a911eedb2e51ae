"""LM-Polygraph's side of `polygraph.py`, which runs this script in LM-Polygraph's environment.

    python polygraph_peer.py JOB.json RESULTS.json

The job has a `model`, its `prompts`, a `budget` of tokens and the `batch_sizes` to try. The results
are a list with the `seconds` and the `answers` at each batch size.
"""

import json
import sys
import time
from pathlib import Path

import torch
from lm_polygraph import WhiteboxModel, estimators
from lm_polygraph.stat_calculators import EntropyCalculator, GreedyProbsCalculator
from transformers import AutoModelForCausalLM, AutoTokenizer

# Each of LM-Polygraph's estimators, under the name of our score that should equal it.
ESTIMATORS = {
    "mean_nll": estimators.Perplexity(),
    "predictive_entropy": estimators.MeanTokenEntropy(),
    "self_certainty": estimators.SelfCertainty(),
    "sum_nll": estimators.MaximumSequenceProbability(),
}


def answer_batch(model: WhiteboxModel, prompts: list[str], budget: int) -> list[dict]:
    """Answer the prompts greedily in one batch, and return each answer's tokens and scores."""
    stats = GreedyProbsCalculator(output_attentions=False)({}, prompts, model, budget)
    stats |= EntropyCalculator()(stats, prompts, model, budget)
    answers = [{"tokens": tokens} for tokens in stats["greedy_tokens"]]
    for name, estimator in ESTIMATORS.items():
        for answer, value in zip(answers, estimator(stats), strict=True):
            answer[name] = float(value)
    return answers


def main(job_file: Path, results_file: Path) -> None:
    job = json.loads(job_file.read_text())
    prompts = job["prompts"]
    weights = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    model = WhiteboxModel(weights, tokenizer, job["model"], instruct=True)

    results = []
    for batch_size in job["batch_sizes"]:
        start = time.perf_counter()
        answers = []
        for first in range(0, len(prompts), batch_size):
            answers += answer_batch(model, prompts[first : first + batch_size], job["budget"])
        results.append({"seconds": time.perf_counter() - start, "answers": answers})
    results_file.write_text(json.dumps(results))


if __name__ == "__main__":
    main(job_file=Path(sys.argv[1]), results_file=Path(sys.argv[2]))
