"""Try the engine on a GPU, with no download: random weights in the shape of a real model.

    python benchmarks/gpu.py > gpu.md         # Qwen3-8B's shape; needs about 30 GB
    python benchmarks/gpu.py --shape small    # also on a CPU

The script checks exactness and the recovery from running out of memory, and times decoding and the
replay beside plain transformers. It prints a Markdown table, and exits with 1 if a check fails. The
output holds no name or path of yours.

Neither lm-eval nor this package has to be installed: in a checkout, `PYTHONPATH=.` is enough.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple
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
from lm_eval_uspace.model.engine.self_test import (
    choose_decoding_mode,
    choose_forced_pass_mode,
    choose_page_size,
)
from lm_eval_uspace.model.memory import free_unused_memory
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling


class Workload(NamedTuple):
    """A batch to time: its rows, and the tokens of each row's prompt and answer."""

    rows: int
    prompt: int
    answer: int


class Result(NamedTuple):
    """One line of the printed table. A timing always passes."""

    what: str
    value: str
    passed: bool = True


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
WORKLOADS = {
    "qwen3-8b": [Workload(32, 128, 256), Workload(16, 2048, 256)],
    "small": [Workload(4, 16, 8), Workload(2, 256, 8)],
}
# The memory check gives the engine MAX_ROWS prompts of this length, and memory for FITTING_ROWS.
MEMORY_CHECK_PROMPT = {"qwen3-8b": 2048, "small": 128}
MAX_ROWS = 64
FITTING_ROWS = 12
SAMPLING = Sampling(temperature=1.0, top_p=0.95, top_k=20)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Bounds on the gap between the engine's log-probabilities and a plain pass: for the largest gap in
# float32, and for the median gap in bfloat16, where the bound only finds faults.
FLOAT32_BOUND = 1e-3
BFLOAT16_BOUND = 0.1


def make_runner(shape: dict, dtype: torch.dtype) -> ModelRunner:
    """Build a Qwen3 with random weights on the device, and run the engine's self-tests on it."""
    torch.manual_seed(0)
    with DEVICE:
        model = hf.AutoModelForCausalLM.from_config(hf.Qwen3Config(**shape), dtype=dtype).eval()
    runner = ModelRunner(model, ModelOptions(), RowLimit(MAX_ROWS, is_fixed=True))
    choose_decoding_mode(runner)
    choose_forced_pass_mode(runner)
    return runner


def make_jobs(prompt_lengths: list[int], budgets: list[int]) -> list[Job]:
    """Build jobs with random prompts, whose answers end only at their budgets."""
    random = np.random.default_rng(0)
    never_stop = StopRules(None, [], None)
    jobs = []
    for sampling_seed, (length, budget) in enumerate(zip(prompt_lengths, budgets, strict=True)):
        prompt = random.integers(1, 2000, length).tolist()
        jobs.append(Job(prompt, never_stop, budget, sampling_seed=sampling_seed))
    return jobs


def decode(runner: ModelRunner, jobs: list[Job], page: int = 0) -> list[Job]:
    """Generate for the jobs: in pages of `page` tokens, or padded if that is 0."""
    return list(Decoder(runner, jobs, SAMPLING, page=page).run())


@torch.inference_mode()
def plain_logprobs(runner: ModelRunner, job: Job) -> np.ndarray:
    """Compute the log-probabilities of a job's tokens by one forward pass, without the engine."""
    ids = torch.tensor([job.prompt_ids + job.tokens], device=DEVICE)
    logits = runner.model(ids, use_cache=False, logits_to_keep=len(job.tokens) + 1).logits
    logprobs = logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, len(job.prompt_ids) :, None])[:, 0].cpu().numpy()


def gaps(runner: ModelRunner, jobs: list[Job]) -> np.ndarray:
    """Return how far each token's recorded log-probability is from that of a plain pass."""
    return np.concatenate([np.abs(job.logprob - plain_logprobs(runner, job)) for job in jobs])


@contextmanager
def little_memory(runner: ModelRunner, fitting_work: Callable[[], object]) -> Iterator[None]:
    """Leave only the memory for `FITTING_ROWS` rows.

    On a GPU the limit is real: it is the most that `fitting_work` takes. On a CPU, a hook raises
    the error for any larger batch.
    """
    if DEVICE.type == "cuda":
        free_unused_memory()
        torch.cuda.reset_peak_memory_stats()
        fitting_work()
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction(torch.cuda.max_memory_reserved() / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return

    def refuse_large_batches(_block: object, inputs: tuple[torch.Tensor, ...]) -> None:
        if len(inputs[0]) > FITTING_ROWS:
            raise torch.OutOfMemoryError

    with runner.architecture.blocks[1].register_forward_pre_hook(refuse_large_batches):
        yield


def check_exactness(runner: ModelRunner) -> Iterator[Result]:
    """Compare padded decoding, paged decoding and the replay with plain passes, on ragged rows."""
    prompt_lengths = [20, 600, 75, 200, 130, 64]
    budgets = [70, 30, 9, 66, 40, 3]
    page = choose_page_size(runner, make_jobs(prompt_lengths, budgets))
    passed = runner.mode == "batched" and bool(runner.can_batch_forced_passes) and page > 0
    yield Result("self-tests", f"{runner.mode}, pages of {page}", passed)
    for name, page_size in (("padded", 0), ("in pages", page)):
        jobs = decode(runner, make_jobs(prompt_lengths, budgets), page_size)
        gap = gaps(runner, jobs).max()
        what = f"decoding {name}: largest gap to a plain pass"
        yield Result(what, f"{gap:.1e}", gap < FLOAT32_BOUND)
    gap = gaps(runner, list(replay(runner, jobs))).max()
    yield Result("replay: the same", f"{gap:.1e}", gap < FLOAT32_BOUND)


def check_memory_recovery(runner: ModelRunner, prompt_length: int) -> Result:
    """Decode more rows than fit. Memory must run out, and every answer must still be exact."""

    def decode_rows(rows: int) -> list[Job]:
        jobs = make_jobs([prompt_length] * rows, budgets=[12] * rows)
        return decode(runner, jobs, PAGE_TOKENS if runner.supports_paging else 0)

    counting_failures = mock.patch.object(
        Scheduler,
        "shrink_after_out_of_memory",
        autospec=True,
        side_effect=Scheduler.shrink_after_out_of_memory,
    )
    with little_memory(runner, lambda: decode_rows(FITTING_ROWS)), counting_failures as failures:
        jobs = decode_rows(MAX_ROWS)
    gap = gaps(runner, jobs).max()
    passed = failures.call_count > 0 and len(jobs) == MAX_ROWS and gap < FLOAT32_BOUND
    return Result(f"after {failures.call_count} errors of memory: the same", f"{gap:.1e}", passed)


def seconds(work: Callable[[], object]) -> str:
    """Time `work` twice, since the first call warms up, and return the better time as text.

    The work must end by reading its result, so that the GPU has finished.
    """
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return f"{min(times):.2f} s"


def time_workload(runner: ModelRunner, workload: Workload) -> Iterator[Result]:
    """Check one batch in bfloat16, and time its decoding and its replay beside transformers."""
    name = f"{workload.rows} rows of {workload.prompt} + {workload.answer} tokens"

    def decode_batch(page: int) -> list[Job]:
        jobs = make_jobs([workload.prompt] * workload.rows, [workload.answer] * workload.rows)
        return decode(runner, jobs, page)

    jobs = decode_batch(PAGE_TOKENS)
    gap = np.median(gaps(runner, jobs))
    yield Result(f"{name}, bfloat16 in pages: median gap", f"{gap:.1e}", gap < BFLOAT16_BOUND)

    def generate() -> torch.Tensor:
        """lm-eval's `hf` model spends its time in this call, which records no signal."""
        return runner.model.generate(
            torch.tensor([job.prompt_ids for job in jobs], device=DEVICE),
            min_new_tokens=workload.answer,
            max_new_tokens=workload.answer,
            do_sample=True,
            top_p=SAMPLING.top_p,
            top_k=SAMPLING.top_k,
            pad_token_id=0,
        ).cpu()

    padded = seconds(lambda: decode_batch(page=0))
    paged = seconds(lambda: decode_batch(PAGE_TOKENS))
    what = f"{name}: decoding padded, in pages, then stock `hf`'s generate"
    yield Result(what, f"{padded}, {paged}, {seconds(generate)}")
    replayed = seconds(lambda: list(replay(runner, jobs)))
    plain = seconds(lambda: [plain_logprobs(runner, job) for job in jobs])
    yield Result(f"{name}: replay, then a plain pass for each", f"{replayed}, {plain}")


def results(shape_name: str) -> Iterator[Result]:
    """Run the checks in float32 on four blocks, then the timings in bfloat16 on the whole model."""
    shape = SHAPES[shape_name]
    runner = make_runner({**shape, "num_hidden_layers": 4}, torch.float32)
    yield from check_exactness(runner)
    yield check_memory_recovery(runner, MEMORY_CHECK_PROMPT[shape_name])
    del runner
    free_unused_memory()
    runner = make_runner(shape, torch.bfloat16)
    for workload in WORKLOADS[shape_name]:
        yield from time_workload(runner, workload)


def describe_version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} from a checkout"


def main() -> int:
    has_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b" if has_gpu else "small")
    shape_name = parser.parse_args().shape
    device = torch.cuda.get_device_name() if has_gpu else "a CPU"
    versions = ", ".join(map(describe_version, ("lm-eval-uspace", "torch", "transformers")))
    print(f"Shape {shape_name} on {device}; {versions}\n\n| what | result | |\n|---|---|---|")
    all_passed = True
    for what, value, passed in results(shape_name):
        print(f"| {what} | {value} | {'ok' if passed else 'FAILED'} |", flush=True)
        all_passed = all_passed and passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
