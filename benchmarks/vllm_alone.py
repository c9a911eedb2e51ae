"""Time `uspace-vllm` against vLLM alone on the same TriviaQA prompts, with the replay's share.

    python benchmarks/vllm_alone.py [--items 256]

Both are greedy, and both times include vLLM's start and exit. tests/sources/test_vllm.py says how
to install its CPU build.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from any_basis import any_basis

from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import DEFAULT_MODEL, open_source

BUDGET = 128
ALONE = """
import json, sys
from vllm import LLM, SamplingParams
job = json.load(open(sys.argv[1]))
outputs = LLM(**job["engine"]).generate(
    [{"prompt_token_ids": ids} for ids in job["prompts"]],
    SamplingParams(temperature=0, max_tokens=job["budget"]),
)
json.dump([list(one.outputs[0].token_ids) for one in outputs], open(sys.argv[1], "w"))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--items", type=int, default=256)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    shared = {"dtype": args.dtype, "enforce_eager": True, "max_model_len": 512}
    items, item_set = load_items("triviaqa")
    items = items[: args.items]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lens = any_basis(args.model, folder)
        source = open_source("vllm", pretrained=args.model, lens=lens, **shared)
        setup = source.setup({"max_gen_toks": BUDGET, "temperature": 0})
        run = open_run(folder / "runs", source, source.settings(setup))
        cell = run.cell("benchmark", 0, item_set, "careful")
        generate, ends = source.generate, []

        def noting_the_end(*arguments):
            jobs = list(generate(*arguments))
            ends.append(time.time())
            return iter(jobs)

        source.generate = noting_the_end
        start = time.time()
        fill(source, setup, run, {cell: items})
        ours = time.time() - start
        replay = start + ours - ends[-1]
        traces = [cell.read(item.id) for item in items]
        prompts = [trace.prompt_ids.tolist() for trace in traces]
        job = {"engine": {"model": args.model, **shared}, "prompts": prompts, "budget": BUDGET}
        (file := folder / "job.json").write_text(json.dumps(job))
        start = time.time()
        subprocess.run([sys.executable, "-c", ALONE, file], check=True, stdout=sys.stderr)
        alone, answers = time.time() - start, json.loads(file.read_text())
    same = sum(t.token_ids.tolist() == own for t, own in zip(traces, answers, strict=True))
    print(f"uspace-vllm: {ours:.0f} s, of which {replay:.0f} s for the replay.")
    print(f"vLLM alone: {alone:.0f} s. {same} of {len(items)} answers have the same tokens.")


if __name__ == "__main__":
    main()
