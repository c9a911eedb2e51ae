"""Peak memory beyond weights and KV cache, for a short and a long trace.

    python benchmarks/memory.py

Each case runs in a process of its own, on random weights. On a CPU it reads Linux's peak resident
size; on a GPU, torch's peak allocation.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from lm_eval_uspace.model.architecture import cache_value_count
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_reading
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling

LENGTHS = (1_000, 10_000)
PROMPT = list(range(64))
# Narrow and shallow, for speed, with the vocabulary and attention heads of SmolLM3-3B.
SHAPE = {
    "vocab_size": 128_000, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3,
    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128,
    "max_position_embeddings": 16_384,
}  # fmt: skip


def measure(way: str, length: int) -> float:
    """Megabytes."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16)
    model = model.to(device).eval()
    runner = ModelRunner(model, ModelOptions(), RowLimit())
    choose_mode(runner)
    choose_reading(runner)
    assert runner.mode == "batched"
    job = Job(PROMPT, StopRules(None, [], None), length)
    before = _reset_peak(device)
    if way == "decoding":
        list(Decoder(runner, [job], Sampling(1.0, 0.95, 20)).run())
    else:
        job.push_all(range(length))
        list(replay(runner, [job]))
    assert len(job.logprob) == length
    cache = 2 * cache_value_count(model.config, len(PROMPT) + length)
    return (_peak(device) - before - cache) / 1e6


def _peak(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _reset_peak(device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=2, metavar=("WAY", "TOKENS"), help="measure only this")
    if case := parser.parse_args().case:
        print(measure(case[0], int(case[1])))
        return
    print(
        "| MB beyond weights and cache | 1,000 tokens | 10,000 tokens | growth |\n|---|---|---|---|"
    )
    for way in ("decoding", "replay"):
        words = [sys.executable, __file__, "--case", way]
        short, long = (float(subprocess.check_output([*words, str(n)])) for n in LENGTHS)
        print(f"| {way} | {short:.0f} | {long:.0f} | {long - short:.0f} |", flush=True)


if __name__ == "__main__":
    main()
