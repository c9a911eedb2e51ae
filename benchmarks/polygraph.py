"""Time us beside LM-Polygraph on the same model and TriviaQA items, and compare the results.

    python benchmarks/polygraph.py .venv-polygraph

That folder gets an environment of its own for the peer, with our torch and transformers, unless it
exists. Both answer greedily in float32, and loading is not timed. The peer gives its four scores,
with its attention maps turned off, and counts at its best batch size. We give every score, choose
the batch ourselves, and write each trace to disk.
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

from any_basis import any_basis

from lm_eval_uspace import score
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import DEFAULT_MODEL, open_source

BUDGET = 128


def peer_python(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not folder.exists():
        venv.create(folder, with_pip=True)
        same = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
        subprocess.run([python, "-m", "pip", "install", *same, "lm-polygraph==0.7.0"], check=True)
    return python


def ours(model: str, count: int, folder: Path) -> tuple[float, list[str], list[dict]]:
    """Seconds, the prompts, and each answer's tokens and scores."""
    source = open_source("hf", pretrained=model, dtype="float32", lens=any_basis(model, folder))
    setup = source.setup({"max_gen_toks": BUDGET, "temperature": 0})
    items, item_set = load_items("triviaqa")
    items = items[:count]
    assert source.recorder.loaded
    start = time.perf_counter()
    run = open_run(folder / "runs", source, source.settings(setup))
    cell = run.cell("benchmark", 0, item_set, "careful")
    fill(source, setup, run, {cell: items})
    traces = [cell.read(item.id) for item in items]
    answers = [{"tokens": trace.token_ids.tolist(), **score(trace)} for trace in traces]
    return time.perf_counter() - start, [item.prompt for item in items], answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--items", type=int, default=256)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 32])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    python = peer_python(args.environment)
    with tempfile.TemporaryDirectory() as folder:
        seconds, prompts, answers = ours(args.model, args.items, Path(folder))
        job = {"model": args.model, "prompts": prompts, "budget": BUDGET, "batches": args.batches}
        (file := Path(folder, "job.json")).write_text(json.dumps(job))
        subprocess.run([python, Path(__file__).with_name("polygraph_peer.py"), file], check=True)
        rounds = json.loads(file.read_text())
    print(f"uspace-hf: {seconds:.1f} s")
    for one in rounds:
        ratio = one["seconds"] / seconds
        print(f"LM-Polygraph, batch {one['batch']}: {one['seconds']:.1f} s, {ratio:.2f} times ours")
    best = min(rounds, key=lambda one: one["seconds"])
    pairs = zip(answers, best["answers"], strict=True)
    same = [(own, theirs) for own, theirs in pairs if own["tokens"] == theirs["tokens"]]
    print(f"{len(same)} of {len(answers)} answers have the same tokens. On those:")
    for name in sorted(same[0][1].keys() - {"tokens"}):
        print(f"  {name} within {max(abs(own[name] - theirs[name]) for own, theirs in same):.1e}")


if __name__ == "__main__":
    main()
