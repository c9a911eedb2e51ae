"""Time `uspace-vllm` against vLLM alone on the same TriviaQA prompts, with the replay's share.

    python benchmarks/vllm_alone.py [--items 256]

Both are greedy, and both times include vLLM's start and exit. tests/sources/test_vllm.py says how
to install vLLM's CPU build.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from recording import record, save_arbitrary_basis

from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import DEFAULT_MODEL
from lm_eval_uspace.sources.vllm import VllmSource
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.utils.files import Json

BUDGET = 128
# This program reads a job from its first argument, and writes the answers' tokens to its second.
VLLM_PROGRAM = """
import json, sys
from pathlib import Path
from vllm import LLM, SamplingParams

job = json.loads(Path(sys.argv[1]).read_text())
results = LLM(**job["engine"]).generate(
    [{"prompt_token_ids": ids} for ids in job["prompts"]],
    SamplingParams(temperature=0, max_tokens=job["budget"]),
)
answers = [list(result.outputs[0].token_ids) for result in results]
Path(sys.argv[2]).write_text(json.dumps(answers))
"""


class TimedVllmSource(VllmSource):
    """A `VllmSource` that notes the time at which vLLM is done and the replay begins."""

    replay_start: float

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, monitor: GenerationMonitor
    ) -> Iterator[Job]:
        finished_jobs = list(super().generate(jobs, sampling, monitor))
        self.replay_start = time.perf_counter()
        yield from finished_jobs


def run_vllm_alone(engine_args: Json, prompts: list[list[int]], folder: Path) -> list[list[int]]:
    """Answer the prompts with vLLM in a process of its own, and return each answer's tokens."""
    job_file = folder / "job.json"
    answers_file = folder / "answers.json"
    job_file.write_text(json.dumps({"engine": engine_args, "prompts": prompts, "budget": BUDGET}))
    command = [sys.executable, "-c", VLLM_PROGRAM, str(job_file), str(answers_file)]
    subprocess.run(command, check=True, stdout=sys.stderr)  # vLLM's log stays out of the results.
    return json.loads(answers_file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--items", type=int, default=256)
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    vllm_args = {"dtype": args.dtype, "enforce_eager": True, "max_model_len": 512}
    items, item_set = load_items("triviaqa")
    items = items[: args.items]
    with tempfile.TemporaryDirectory() as folder:
        lens = save_arbitrary_basis(args.model, Path(folder))
        source = TimedVllmSource(args.model, lens=lens, **vllm_args)
        setup = source.setup({"max_gen_toks": BUDGET, "temperature": 0})
        start = time.perf_counter()
        traces = record(source, setup, items, item_set)
        end = time.perf_counter()
        replay_seconds = end - source.replay_start
        print(f"uspace-vllm: {end - start:.0f} s, of which {replay_seconds:.0f} s for the replay.")

        prompts = [trace.prompt_ids.tolist() for trace in traces]
        start = time.perf_counter()
        answers = run_vllm_alone({"model": args.model, **vllm_args}, prompts, Path(folder))
        print(f"vLLM alone: {time.perf_counter() - start:.0f} s.")

    pairs = zip(traces, answers, strict=True)
    same_count = sum(trace.token_ids.tolist() == answer for trace, answer in pairs)
    print(f"{same_count} of {len(items)} answers have the same tokens.")


if __name__ == "__main__":
    main()
