"""A stock task under record=True, against `--model hf` at several batch sizes.

    python benchmarks/stock.py --task gsm8k --items 64

Each contender is one whole `simple_evaluate`, loading included. No basis is fitted, since that
happens once for a model and speed does not depend on where it points.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import lm_eval
import torch
from any_basis import any_basis
from lm_eval.tasks import TaskManager


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", default="gsm8k")
    parser.add_argument("--items", type=int, default=64)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 32, 64])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    common = {"tasks": [args.task], "limit": args.items, "task_manager": TaskManager()}
    common |= {"bootstrap_iters": 0, "device": "cuda:0" if torch.cuda.is_available() else "cpu"}

    def timed(model: str, batch_size: int, **more: object) -> tuple[float, list[str]]:
        model_args = {"pretrained": args.model, "dtype": args.dtype, **more}
        start = time.perf_counter()
        results = lm_eval.simple_evaluate(
            model=model, model_args=model_args, batch_size=batch_size, **common
        )
        return time.perf_counter() - start, [
            s["resps"][0][0] for s in results["samples"][args.task]
        ]

    with tempfile.TemporaryDirectory() as folder:
        lens = any_basis(args.model, Path(folder))
        ours, answers = timed("uspace-hf", 1, record=True, lens=lens, run_dir=folder)
    print(f"{args.model}, {args.dtype}, {args.items} items of {args.task}\n")
    print(
        "| contender | seconds | times as long as ours | answers equal to ours |\n|---|---|---|---|"
    )
    print(f"| uspace-hf, record=True | {ours:.0f} | | |", flush=True)
    for batch_size in args.batches:
        seconds, theirs = timed("hf", batch_size)
        same = sum(a == b for a, b in zip(answers, theirs, strict=True)) / len(answers)
        print(
            f"| hf, batch {batch_size} | {seconds:.0f} | {seconds / ours:.2f} | {same:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
