"""Time the recording of a built-in lm-eval task against `--model hf` at several batch sizes.

    python benchmarks/builtin_task.py --task gsm8k --items 64

Each time is that of one whole call of `simple_evaluate`, with the loading of the model. The fit of
the lens is left out, since that happens only once for a model.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import lm_eval
import torch
from lm_eval.tasks import TaskManager
from markdown_table import print_header, print_row
from recording import save_arbitrary_basis

from lm_eval_uspace.sources.source import DEFAULT_MODEL


class Result(NamedTuple):
    """The time of one evaluation, and the text of each answer."""

    seconds: float
    answers: list[str]


def evaluate(
    args: argparse.Namespace,
    task_manager: TaskManager,
    *,
    model: str,
    batch_size: int,
    **model_args: object,
) -> Result:
    """Run the task once with the lm-eval model of this name."""
    start = time.perf_counter()
    results = lm_eval.simple_evaluate(
        model=model,
        model_args={"pretrained": args.model, "dtype": args.dtype, **model_args},
        batch_size=batch_size,
        device="cuda:0" if torch.cuda.is_available() else "cpu",
        tasks=[args.task],
        limit=args.items,
        task_manager=task_manager,
        bootstrap_iters=0,
    )
    seconds = time.perf_counter() - start
    # `resps` has a list of replies for each request, and an item has one request and one reply.
    answers = [sample["resps"][0][0] for sample in results["samples"][args.task]]
    return Result(seconds, answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--task", default="gsm8k")
    parser.add_argument("--items", type=int, default=64)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 32, 64])
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    task_manager = TaskManager()  # It indexes all of lm-eval's tasks, which is not to be timed.
    with tempfile.TemporaryDirectory() as folder:
        recorded = evaluate(
            args,
            task_manager,
            model="uspace-hf",
            batch_size=1,  # This is lm-eval's default, under which we choose the batch ourselves.
            record=True,
            lens=save_arbitrary_basis(args.model, Path(folder)),
            run_dir=folder,
        )
    print(f"{args.model}, {args.dtype}, {args.items} items of {args.task}")
    print_header("contender", "seconds", "times as long as ours", "answers equal to ours")
    print_row("uspace-hf, record=True", f"{recorded.seconds:.0f}", "", "")
    for batch_size in args.batches:
        plain = evaluate(args, task_manager, model="hf", batch_size=batch_size)
        pairs = zip(recorded.answers, plain.answers, strict=True)
        equal_count = sum(first == second for first, second in pairs)
        print_row(
            f"hf, batch {batch_size}",
            f"{plain.seconds:.0f}",
            f"{plain.seconds / recorded.seconds:.2f}",
            f"{equal_count / len(plain.answers):.0%}",
        )


if __name__ == "__main__":
    main()
