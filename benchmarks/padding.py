"""Time decoding with a paged key-value cache against a padded one, under the same memory limit.

    python benchmarks/padding.py SCORES.csv

A padded cache gives every row of a batch the length of the longest. A paged cache gives each row
only the pages that it fills, so more rows fit.

The answers' lengths are drawn from the column `length` of SCORES.csv, such as the U-Space paper's
per-item scores for Qwen3.5-27B. Those lengths, the prompts of 512 tokens and the budget of 65,536
are all divided by --scale. The cache may hold four rows at the full budget, which is about what one
H100 leaves beside that model. The weights are random, in the shape of SmolLM2-135M with a third of
its blocks. The decoder does not know beforehand where an answer ends.
"""

import argparse
import csv
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from markdown_table import print_header, print_row
from transformers import AutoModelForCausalLM, LlamaConfig

from lm_eval_uspace.model import memory
from lm_eval_uspace.model.engine.batch import PaddedBatch, PagedBatch
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_decoding_mode, choose_page_size
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling

CONFIG = LlamaConfig(
    vocab_size=8192,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=10,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
)
PROMPT_TOKENS = 512
BUDGET = 65_536
ROWS_AT_BUDGET = 4
STOP_TOKEN = 0


class CacheUse(NamedTuple):
    """How full the cache is at one step of decoding. All but `rows` count token positions."""

    rows: int
    filled: int
    """The positions that hold a real token."""
    attended: int
    """The positions that attention reads, which include the padding."""
    allocated: int
    """All positions in memory, which include those that are kept free for growth."""


def make_jobs(lengths: list[int], scale: int) -> list[Job]:
    """Build jobs with random prompts, whose answers are dictated to have these lengths."""
    rng = np.random.default_rng(0)
    rules = StopRules(tokenizer=None, stop_tokens=[STOP_TOKEN], marker=None)
    jobs = []
    for length in lengths:
        # Random tokens start at 1, so that none is the stop token.
        prompt = rng.integers(1, CONFIG.vocab_size, size=PROMPT_TOKENS // scale).tolist()
        answer = rng.integers(1, CONFIG.vocab_size, size=length - 1).tolist()
        job = Job(prompt, rules, budget=BUDGET // scale)
        job.tokens_to_force = [*answer, STOP_TOKEN]
        jobs.append(job)
    return jobs


def cache_use(batch: PaddedBatch) -> CacheUse:
    """Count the positions in a batch's cache, by its first layer."""
    rows = len(batch.lengths)
    layer = batch.cache.layers[0]
    if isinstance(batch, PagedBatch):
        attended = batch.page * len(batch.pages.owner)
        keys = layer.pools[0]
    else:
        attended = rows * max(batch.lengths)
        keys = layer.buffers[0]
    # The keys are [rows or pages, heads, positions, head size].
    allocated = keys.shape[0] * keys.shape[2]
    return CacheUse(rows=rows, filled=sum(batch.lengths), attended=attended, allocated=allocated)


def decode(
    runner: ModelRunner, jobs: list[Job], page_size: int, limit_bytes: float
) -> list[CacheUse]:
    """Decode the jobs, and return the cache's use at each step. A page size of 0 means padding."""
    uses = []
    original_step = PaddedBatch.step

    def counting_step(batch: PaddedBatch, tokens: torch.Tensor) -> object:
        result = original_step(batch, tokens)
        uses.append(cache_use(batch))
        return result

    # The engine takes only a share of the free memory, and that share is to be the limit.
    free_bytes = limit_bytes / memory.USABLE_SHARE
    with (
        mock.patch.object(PaddedBatch, "step", counting_step),  # `PagedBatch.step` calls it too.
        mock.patch.object(memory, "free_bytes", lambda _device: free_bytes),
    ):
        list(Decoder(runner, jobs, Sampling(), page=page_size, padded_first=True).run())
    return uses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path)
    parser.add_argument("--traces", type=int, default=128)
    parser.add_argument("--scale", type=int, default=32)
    args = parser.parse_args()

    with args.scores.open(newline="") as file:
        all_lengths = [int(row["length"]) for row in csv.DictReader(file)]
    drawn_lengths = np.random.default_rng(0).choice(all_lengths, args.traces, replace=False)
    lengths = np.maximum(2, drawn_lengths // args.scale).tolist()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).to(device).eval()
    runner = ModelRunner(model, ModelOptions(), RowLimit())
    choose_decoding_mode(runner)
    bytes_by_device = runner.row_bytes((PROMPT_TOKENS + BUDGET) // args.scale)
    limit_bytes = ROWS_AT_BUDGET * sum(bytes_by_device.values())
    page_sizes = {"pages": choose_page_size(runner, make_jobs(lengths, args.scale)), "padded": 0}

    print(f"{len(lengths)} traces, {sum(lengths):,} tokens, {limit_bytes / 1e6:.0f} MB, {device}")
    print_header("cache", "seconds", "steps", "mean rows", "padding", "with space kept free")
    for name, page_size in page_sizes.items():
        jobs = make_jobs(lengths, args.scale)
        start = time.perf_counter()
        uses = decode(runner, jobs, page_size, limit_bytes)
        seconds = time.perf_counter() - start
        total = CacheUse(*np.sum(uses, axis=0))
        print_row(
            name,
            f"{seconds:.1f}",
            f"{len(uses):,}",
            f"{total.rows / len(uses):.1f}",
            f"{1 - total.filled / total.attended:.1%}",
            f"{1 - total.filled / total.allocated:.1%}",
        )


if __name__ == "__main__":
    main()
