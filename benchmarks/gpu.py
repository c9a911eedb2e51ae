"""Try the engine on a GPU, with no download: random weights in the shape of a real model.

    python benchmarks/gpu.py > gpu.md         # Qwen3-8B's shape; needs about 30 GB
    python benchmarks/gpu.py --shape small    # also on a CPU

It checks exactness and the recovery from out of memory, and times decoding and the replay beside
stock transformers. It exits with 1 if a check fails. The output holds no name or path of yours.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from unittest import mock

import numpy as np
import torch
import transformers as hf

from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.pages import PAGE_TOKENS
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.scheduler import Scheduler
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_page, choose_reading
from lm_eval_uspace.model.memory import free_unused
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling

SHAPES = {
    "qwen3-8b": {
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "head_dim": 128,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8,
    },
    "small": {
        "vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2,
    },
}  # fmt: skip
# Rows, and the tokens of the prompt and of the answer.
WORK = {"qwen3-8b": [(32, 128, 256), (16, 2048, 256)], "small": [(4, 16, 16), (2, 512, 16)]}
SAMPLING = Sampling(1.0, 0.95, 20)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# For the largest gap in float32, and for the median gap in bfloat16, where it only finds faults.
EXACT, CLOSE = 1e-3, 0.1


def make_network(shape: dict, dtype: torch.dtype, rows: int) -> ModelRunner:
    torch.manual_seed(0)
    with DEVICE:
        model = hf.AutoModelForCausalLM.from_config(hf.Qwen3Config(**shape), dtype=dtype).eval()
    runner = ModelRunner(model, ModelOptions(), RowLimit(rows, fixed=True))
    choose_mode(runner)
    choose_reading(runner)
    return runner


def make_jobs(prompts: list[int], budgets: list[int]) -> list[Job]:
    random, rules = np.random.default_rng(0), StopRules(None, [], None)
    return [
        Job(random.integers(1, 2000, prompt).tolist(), rules, budget, stream=stream)
        for stream, (prompt, budget) in enumerate(zip(prompts, budgets, strict=True))
    ]


def decode(runner: ModelRunner, jobs: list[Job], page: int = 0) -> list[Job]:
    return list(Decoder(runner, jobs, SAMPLING, page=page).run())


@torch.inference_mode()
def plain_logprobs(runner: ModelRunner, job: Job) -> np.ndarray:
    ids = torch.tensor([job.prompt_ids + job.tokens], device=DEVICE)
    logits = runner.model(ids, use_cache=False, logits_to_keep=len(job.tokens) + 1).logits
    logprobs = logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, len(job.prompt_ids) :, None])[:, 0].cpu().numpy()


def gaps(runner: ModelRunner, jobs: list[Job]) -> np.ndarray:
    return np.concatenate([np.abs(job.logprob - plain_logprobs(runner, job)) for job in jobs])


@contextmanager
def little_memory(runner: ModelRunner, tokens: int) -> Iterator[None]:
    """Room for about 12 rows. On a GPU the error is a real one; on a CPU it is raised for it."""
    if DEVICE.type == "cuda":
        free_unused()
        spare = 12 * sum(runner.row_bytes(tokens).values()) + 2**29
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return

    def refuse(_block: object, inputs: tuple[torch.Tensor, ...]) -> None:
        if len(inputs[0]) > 12:
            raise torch.OutOfMemoryError

    with runner.architecture.blocks[1].register_forward_pre_hook(refuse):
        yield


def checks(shape: dict) -> Iterator[tuple[str, str, bool]]:
    """In float32, on four of the blocks."""
    runner = make_network({**shape, "num_hidden_layers": 4}, torch.float32, 64)
    sizes = [20, 600, 75, 200, 130, 64], [70, 30, 9, 66, 40, 3]
    page = choose_page(runner, make_jobs(*sizes))
    passed = runner.mode == "batched" and bool(runner.reads_in_batches) and page > 0
    yield "self-tests", f"{runner.mode}, pages of {page}", passed
    for name, size in (("padded", 0), ("in pages", page)):
        gap = gaps(runner, jobs := decode(runner, make_jobs(*sizes), size)).max()
        yield f"decoding {name}: largest gap to a plain pass", f"{gap:.1e}", gap < EXACT
    gap = gaps(runner, list(replay(runner, jobs))).max()
    yield "replay: the same", f"{gap:.1e}", gap < EXACT
    prompt, usual = (2048 if DEVICE.type == "cuda" else 16), Scheduler.out_of_memory
    with (
        mock.patch.object(Scheduler, "out_of_memory", autospec=True, side_effect=usual) as failures,
        little_memory(runner, prompt),
    ):
        jobs = decode(runner, make_jobs([prompt] * 64, [12] * 64), page)
    gap = gaps(runner, jobs).max()
    passed = failures.call_count > 0 and len(jobs) == 64 and gap < EXACT
    yield f"after {failures.call_count} errors of memory: the same", f"{gap:.1e}", passed


def seconds(work: Callable[[], object]) -> float:
    """The better of two, as the first warms up. Each piece of work ends by reading its result."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def timings(
    runner: ModelRunner, rows: int, prompt: int, tokens: int
) -> Iterator[tuple[str, str, bool]]:
    sizes, name = ([prompt] * rows, [tokens] * rows), f"{rows} rows of {prompt} + {tokens} tokens"
    jobs = decode(runner, make_jobs(*sizes), PAGE_TOKENS)
    gap = np.median(gaps(runner, jobs))
    yield f"{name}, bfloat16 in pages: median gap", f"{gap:.1e}", gap < CLOSE
    ids = torch.tensor([job.prompt_ids for job in jobs], device=DEVICE)
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": True, "top_p": 0.95}
    padded = seconds(lambda: decode(runner, make_jobs(*sizes)))
    paged = seconds(lambda: decode(runner, make_jobs(*sizes), PAGE_TOKENS))
    # lm-eval's `hf` model spends its time in this call, and records no signal.
    stock = seconds(lambda: runner.model.generate(ids, top_k=20, pad_token_id=0, **options).cpu())
    times = f"{padded:.2f} s, {paged:.2f} s, {stock:.2f} s"
    yield f"{name}: decoding padded, in pages, then stock `hf`'s generate", times, True
    ours = seconds(lambda: list(replay(runner, jobs)))
    stock = seconds(lambda: [plain_logprobs(runner, job) for job in jobs])
    yield f"{name}: replay, then a plain pass for each", f"{ours:.2f} s, {stock:.2f} s", True


def results(name: str) -> Iterator[tuple[str, str, bool]]:
    yield from checks(SHAPES[name])
    free_unused()
    runner = make_network(SHAPES[name], torch.bfloat16, 64)
    for work in WORK[name]:
        yield from timings(runner, *work)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "qwen3-8b" if DEVICE.type == "cuda" else "small"
    parser.add_argument("--shape", choices=SHAPES, default=usual)
    shape = parser.parse_args().shape
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "a CPU"
    versions = ", ".join(
        f"{one} {version(one)}" for one in ("lm-eval-uspace", "torch", "transformers")
    )
    print(f"Shape {shape} on {device}; {versions}\n\n| what | result | |\n|---|---|---|")
    failed = False
    for what, result, passed in results(shape):
        print(f"| {what} | {result} | {'ok' if passed else 'FAILED'} |", flush=True)
        failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
