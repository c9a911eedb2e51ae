"""Measure the peak memory that one answer needs beyond the weights and the key-value cache.

    python benchmarks/memory.py

A short and a long answer are each decoded, and each replayed, on a model with random weights. Every
case runs in a process of its own. On a CPU the measure is Linux's peak resident size, and on a GPU
it is torch's peak allocation.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import torch
from markdown_table import print_header, print_row
from transformers import AutoModelForCausalLM, LlamaConfig

from lm_eval_uspace.model.architecture import cache_value_count
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_decoding_mode, choose_forced_pass_mode
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling

SHORT_LENGTH = 1_000
LONG_LENGTH = 10_000
PROMPT = list(range(64))
DTYPE = torch.bfloat16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The vocabulary and attention heads are those of SmolLM3-3B. The rest is small, for speed.
CONFIG = LlamaConfig(
    vocab_size=128_000,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=3,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=128,
    max_position_embeddings=16_384,
)


def measure_megabytes(work: str, length: int) -> float:
    """Return the extra memory of "decoding" or of a "replay", for an answer of `length` tokens."""
    model = AutoModelForCausalLM.from_config(CONFIG, dtype=DTYPE).to(DEVICE).eval()
    runner = ModelRunner(model, ModelOptions(), RowLimit())
    # The self-tests run first, so that their memory is not measured.
    choose_decoding_mode(runner)
    choose_forced_pass_mode(runner)
    assert runner.mode == "batched"
    never_stop = StopRules(tokenizer=None, stop_tokens=[], marker=None)
    job = Job(PROMPT, never_stop, budget=length)

    reset_peak()
    bytes_before = peak_bytes()
    if work == "decoding":
        list(Decoder(runner, [job], Sampling(temperature=1.0, top_p=0.95, top_k=20)).run())
    else:
        job.push_all(range(length))
        list(replay(runner, [job]))
    assert len(job.logprob) == length
    cache_bytes = DTYPE.itemsize * cache_value_count(model.config, len(PROMPT) + length)
    return (peak_bytes() - bytes_before - cache_bytes) / 1e6


def peak_bytes() -> int:
    """Return the most memory that was in use since `reset_peak`."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    # Linux gives the peak in a line such as "VmHWM:   1234 kB".
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def reset_peak() -> None:
    """Set the peak to the memory that is in use now."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # 5 is Linux's code for this reset.


def measure_in_new_process(work: str, length: int) -> float:
    """Call `measure_megabytes` in a process that holds no freed memory from an earlier case."""
    return float(subprocess.check_output([sys.executable, __file__, "--case", work, str(length)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case", nargs=2, metavar=("WORK", "TOKENS"), help="measure one case, such as replay 1000"
    )
    args = parser.parse_args()
    if args.case:
        work, length = args.case
        print(measure_megabytes(work, int(length)))
        return

    print_header(
        "MB beyond weights and cache",
        f"{SHORT_LENGTH:,} tokens",
        f"{LONG_LENGTH:,} tokens",
        "growth",
    )
    for work in ("decoding", "replay"):
        short = measure_in_new_process(work, SHORT_LENGTH)
        long = measure_in_new_process(work, LONG_LENGTH)
        print_row(work, f"{short:.0f}", f"{long:.0f}", f"{long - short:.0f}")


if __name__ == "__main__":
    main()
