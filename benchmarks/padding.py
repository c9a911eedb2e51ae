"""Pages against one padded cache, on traces with the paper's lengths, under one memory limit.

    python benchmarks/padding.py SCORES.csv

SCORES.csv has a column `length`, as the paper's per-item scores for Qwen3.5-27B do. Lengths, the
prompts of 512 tokens and the budget of 65,536 are all divided by --scale. The cache may hold four
rows at the full budget, which is about what one H100 leaves beside that model. Weights are random,
in the shape of SmolLM2-135M with a third of its blocks, and no row knows its end beforehand.
"""

import argparse
import csv
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from lm_eval_uspace.model import memory
from lm_eval_uspace.model.engine.batch import PaddedBatch, PagedBatch
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_page_size
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling

SHAPE = {
    "vocab_size": 8192, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 10,
    "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192,
}  # fmt: skip
PROMPT, BUDGET, ROWS_AT_BUDGET, STOP = 512, 65_536, 4, 0


def make_jobs(lengths: list[int], scale: int) -> list[Job]:
    random, rules, jobs = np.random.default_rng(0), StopRules(None, [STOP], None), []
    for length in lengths:
        prompt = random.integers(1, SHAPE["vocab_size"], PROMPT // scale).tolist()
        jobs.append(Job(prompt, rules, BUDGET // scale))
        jobs[-1].dictated = [*random.integers(1, SHAPE["vocab_size"], length - 1).tolist(), STOP]
    return jobs


def measure(runner: ModelRunner, jobs: list[Job], page: int, limit: float) -> str:
    steps, step = [], PaddedBatch.step

    def counting(batch: PaddedBatch, tokens: torch.Tensor) -> object:
        result, rows = step(batch, tokens), len(batch.lengths)
        is_paged = isinstance(batch, PagedBatch)
        read = page * len(batch.pages.owner) if is_paged else rows * max(batch.lengths)
        layer = batch.cache.layers[0]
        reserved = (layer.pools if is_paged else layer.buffers)[0][:, 0, :, 0].numel()
        steps.append((rows, sum(batch.lengths), read, reserved))
        return result

    with (
        mock.patch.object(PaddedBatch, "step", counting),
        mock.patch.object(memory, "free_bytes", lambda _: limit / memory.USABLE_SHARE),
    ):
        started = time.perf_counter()
        list(Decoder(runner, jobs, Sampling(), page=page, padded_first=True).run())
        seconds = time.perf_counter() - started
    rows, real, read, reserved = np.sum(steps, axis=0)
    shares = f"{1 - real / read:.1%} | {1 - real / reserved:.1%}"
    return f"{seconds:.1f} | {len(steps):,} | {rows / len(steps):.1f} | {shares}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path)
    parser.add_argument("--traces", type=int, default=128)
    parser.add_argument("--scale", type=int, default=32)
    args = parser.parse_args()
    with args.scores.open(newline="") as file:
        every = [int(row["length"]) for row in csv.DictReader(file)]
    drawn = np.random.default_rng(0).choice(every, args.traces, replace=False)
    lengths = np.maximum(2, drawn // args.scale).tolist()
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16).eval()
    runner = ModelRunner(
        model.to("cuda" if torch.cuda.is_available() else "cpu"), ModelOptions(), RowLimit()
    )
    choose_mode(runner)
    limit = ROWS_AT_BUDGET * sum(runner.row_bytes((PROMPT + BUDGET) // args.scale).values())
    print(f"{len(lengths)} traces, {sum(lengths):,} tokens, {limit / 1e6:.0f} MB, {runner.device}")
    print("| cache | seconds | steps | mean rows | padding | with space kept free |")
    print("|---|---|---|---|---|---|")
    pages = choose_page_size(runner, make_jobs(lengths, args.scale))
    for name, page in (("pages", pages), ("padded", 0)):
        print(f"| {name} | {measure(runner, make_jobs(lengths, args.scale), page, limit)} |")


if __name__ == "__main__":
    main()
