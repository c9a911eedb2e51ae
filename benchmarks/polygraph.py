"""Time `uspace-hf` against LM-Polygraph on the same TriviaQA items, and compare their results.

    python benchmarks/polygraph.py .venv-polygraph

The argument is the folder of a virtual environment for LM-Polygraph. If it does not exist, it is
made, with our versions of torch and transformers. `polygraph_peer.py` runs in that environment.

Both tools answer greedily in float32, and loading is not timed. LM-Polygraph gives four scores,
with its attention maps turned off, and is tried at several batch sizes. We give every score, choose
the batch size ourselves, and write each trace to disk.
"""

import argparse
import json
import logging
import subprocess
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from recording import record, save_arbitrary_basis

from lm_eval_uspace import score
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources.local import LocalSource
from lm_eval_uspace.sources.source import DEFAULT_MODEL
from lm_eval_uspace.utils.files import Json

BUDGET = 128
PEER_SCRIPT = Path(__file__).with_name("polygraph_peer.py")


class Result(NamedTuple):
    """One tool's time for all items, and its answers. An answer has its `tokens` and its scores."""

    seconds: float
    answers: list[Json]


def polygraph_python(environment: Path) -> Path:
    """Return the Python of LM-Polygraph's environment, and make that first if it is missing."""
    python = environment / "bin" / "python"
    if not environment.exists():
        venv.create(environment, with_pip=True)
        requirements = ["lm-polygraph==0.7.0"]
        for name in ("torch", "transformers"):
            public_version = version(name).partition("+")[0]  # Without a suffix such as "+cpu".
            requirements.append(f"{name}=={public_version}")
        subprocess.run([python, "-m", "pip", "install", *requirements], check=True)
    return python


def run_uspace(model: str, items: list[Item], item_set: ItemSet, folder: Path) -> Result:
    """Answer and score the items with `uspace-hf`."""
    source = LocalSource(model, dtype="float32", lens=save_arbitrary_basis(model, folder))
    setup = source.setup({"max_gen_toks": BUDGET, "temperature": 0})
    _ = source.recorder.loaded  # This loads the weights, before the timing starts.
    start = time.perf_counter()
    traces = record(source, setup, items, item_set)
    answers = [{"tokens": trace.token_ids.tolist(), **score(trace)} for trace in traces]
    return Result(time.perf_counter() - start, answers)


def run_polygraph(
    python: Path, model: str, items: list[Item], batch_sizes: list[int], folder: Path
) -> dict[int, Result]:
    """Answer and score the items with LM-Polygraph, once at each batch size."""
    prompts = [item.prompt for item in items]
    job = {"model": model, "prompts": prompts, "budget": BUDGET, "batch_sizes": batch_sizes}
    job_file = folder / "job.json"
    results_file = folder / "results.json"
    job_file.write_text(json.dumps(job))
    subprocess.run([python, PEER_SCRIPT, job_file, results_file], check=True)
    results = [Result(**fields) for fields in json.loads(results_file.read_text())]
    return dict(zip(batch_sizes, results, strict=True))


def print_agreement(our_answers: list[Json], peer_answers: list[Json]) -> None:
    """Print how many answers have the same tokens, and each score's largest gap on those."""
    gaps: dict[str, list[float]] = {name: [] for name in peer_answers[0] if name != "tokens"}
    same_count = 0
    for our_answer, peer_answer in zip(our_answers, peer_answers, strict=True):
        if our_answer["tokens"] == peer_answer["tokens"]:
            same_count += 1
            for name in gaps:
                gaps[name].append(abs(our_answer[name] - peer_answer[name]))
    print(f"{same_count} of {len(our_answers)} answers have the same tokens. On those:")
    for name, score_gaps in gaps.items():
        print(f"  {name} is within {max(score_gaps):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--items", type=int, default=256)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 32])
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    python = polygraph_python(args.environment)
    items, item_set = load_items("triviaqa")
    items = items[: args.items]
    with tempfile.TemporaryDirectory() as folder:
        our_result = run_uspace(args.model, items, item_set, Path(folder))
        peer_results = run_polygraph(python, args.model, items, args.batches, Path(folder))

    print(f"uspace-hf: {our_result.seconds:.1f} s")
    for batch_size, result in peer_results.items():
        ratio = result.seconds / our_result.seconds
        print(f"LM-Polygraph, batch {batch_size}: {result.seconds:.1f} s, {ratio:.2f} times ours")
    fastest = min(peer_results.values(), key=lambda result: result.seconds)
    print_agreement(our_result.answers, fastest.answers)


if __name__ == "__main__":
    main()
