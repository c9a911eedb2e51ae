"""Time this checkout against release 0.2 (commit aabb064), side by side.

    python benchmarks/release.py OLD_PYTHON DATA [table] [runs] [careful] [title]

OLD_PYTHON has that release installed, with the same torch. DATA holds benchmarks/ and
evouna_triviaqa.jsonl.gz. Each contender is a process of its own, timed from its start to its end.
"""

import argparse
import csv
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil

from lm_eval_uspace import load_runs
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.store.backends import LocalSettings
from lm_eval_uspace.store.run import MANIFEST, Run, run_path
from lm_eval_uspace.store.settings import (
    GenerationSettings,
    RunSettings,
    WeightsIdentity,
)
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import write_trace
from lm_eval_uspace.utils.files import digest, write_json

MODELS, TASKS, SEEDS, ITEMS, WIDTH = 3, 4, 3, 1000, 576
USPACE = ["-c", "import sys; from lm_eval_uspace.cli import main; sys.exit(main())"]
GRADE = """
import json, sys, time
from lm_eval_uspace import grade
cases, start = json.load(open(sys.argv[1])), time.perf_counter()
verdicts = [grade("triviaqa", text, gold="", aliases=golds, question=asked, rule="careful").correct
            for text, golds, asked in cases]
json.dump([time.perf_counter() - start, verdicts], open(sys.argv[2], "w"))
"""


def timed(python: str, words: list[object], folder: Path, **env: object) -> tuple[float, float]:
    """Seconds, and the peak memory in GB of the process and all its children."""
    clean = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    with (folder / "log.txt").open("w") as log:
        start = time.perf_counter()
        process = psutil.Popen(
            [python, *map(str, words)],
            cwd=folder,
            env=clean | {name: str(value) for name, value in env.items()},
            stdout=log,
            stderr=log,
        )
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):  # Its `pss` counts a page that they share only once.
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=1)
    if process.returncode:
        sys.exit((folder / "log.txt").read_text()[-3000:])
    return time.perf_counter() - start, peak / 1e9


def row(work: str, old: float, new: float, remark: str = "") -> None:
    print(f"| {work} | {old:.1f} | {new:.1f} | {old / new:.2f} | {remark} |", flush=True)


def write_table(path: Path) -> None:
    """No score is tied, which is our slowest case. One answer in 50 is unscored."""
    rng = np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["model", "task", "seed", "id", "correct", *list(SCORES)[:9]])
        for cell in itertools.product(range(MODELS), range(TASKS), range(SEEDS)):
            wrong = rng.random(ITEMS) < 0.35
            length = np.exp(7 + 0.7 * wrong + rng.normal(size=ITEMS)).round()
            scores = 0.7 * wrong + rng.normal(size=(8, ITEMS))
            correct = [int(not value) if i % 50 else "" for i, value in enumerate(wrong)]
            writer.writerows([*cell, i, correct[i], length[i], *scores[:, i]] for i in range(ITEMS))


def made_trace(rng: np.random.Generator, item: Item, task: str, seed: int, other: Item) -> Trace:
    """About 300 tokens of thinking, and then a sentence with this item's gold or another's."""
    wrong = rng.random() < 0.35
    count = 4 + int(np.exp(5.3 + 0.5 * wrong + 0.6 * rng.normal()))
    answer = f"The answer to that question is {rng.choice((other if wrong else item).golds)}."
    pieces = [" so"] * (count - 3) + ["</think>", answer, "<eos>"]
    entropy = rng.gamma(2, 0.4 * np.exp(0.1 * wrong + 0.2 * rng.normal()), count)
    return Trace(
        *(task, seed, item, np.arange(50), np.arange(count), "stop", True, 1, count - 3),
        text="".join(pieces),
        text_ends=np.cumsum([*map(len, pieces)]),
        answer=answer,
        logprob=-entropy * rng.random(count),
        entropy=entropy,
        mean_logprob=entropy * rng.random(count) - 20,
        top_logprob=entropy - 9 + rng.random(count),
        coordinates=rng.normal(size=(count, 4)),
        state=rng.normal(size=WIDTH) + 0.05 * wrong,
        vocab_size=49152,
    )


def write_runs(root: Path, data: Path) -> None:
    """On real TriviaQA items, with no verdict stored, and in the format that both releases read."""
    rng, pool = np.random.default_rng(0), load_items("triviaqa", data_dir=data, items=5000)[0]
    for model in [f"model{number}" for number in range(MODELS)]:
        weights = WeightsIdentity(
            weights_sha256=digest(model), vocabulary_sha256="", dtype="", loading={}
        )
        generation = GenerationSettings(
            temperature=1, top_p=1, top_k=0, budgets={}, stop_strings={}, stop_tokens=[]
        )
        settings = RunSettings(
            engine=LocalSettings(),
            weights=weights,
            prompt={"format": "plain", "system": None},
            marker=None,
            generation=generation,
            basis={"source": "fit"},
            block=19,
        )
        path = run_path(root, model, settings)
        run = Run.create(
            path, model=model, settings=settings, basis=np.eye(WIDTH, 4, dtype="f"), provenance={}
        )
        write_json(path / MANIFEST, run.manifest | {"format": 2})
        for number, seed in itertools.product(range(TASKS), range(SEEDS)):
            items, task = pool[number * ITEMS :][:ITEMS], f"task{number}"
            item_set = ItemSet("TriviaQA", ITEMS, 0, digest(task), digest(task), False)
            cell = run.cell(task, seed, item_set, "careful")
            cell.plan(item.id for item in items)
            released = {name: value for name, value in asdict(item_set).items() if value != ""}
            fields = {"task": task, "seed": seed, "grading": "careful", "items": released}
            write_json(cell.path / "cell.json", fields)
            for item, other in zip(items, reversed(items), strict=True):
                write_trace(cell.trace_path(item.id), made_trace(rng, item, task, seed, other))


def reports(pythons: list[str], folder: Path, path: str, work: str) -> None:
    found = [timed(p, [*USPACE, "report", path, "--out", n], folder) for n, p in enumerate(pythons)]
    bounds = [{}, {}]
    for number, own in enumerate(bounds):
        with (folder / f"{number}/metrics.csv").open(newline="") as file:
            for one in csv.DictReader(file):
                if one["low"] and not one["score"].startswith("combined"):
                    own[(*one.values(),)[:5]] = np.array([one["low"], one["high"]], float)
    gap = max(np.abs(bounds[0][key] - bounds[1][key]).max() for key in bounds[0])
    row(work, found[0][0], found[1][0], f"{found[1][1]:.2f} GB; intervals within {gap:.0e}")


def table(pythons: list[str], folder: Path, _data: Path) -> None:
    write_table(folder / "scores.csv")
    reports(pythons, folder, "scores.csv", "report on 36,000 answers, from a table")


def runs(pythons: list[str], folder: Path, data: Path) -> None:
    write_runs(folder / "runs", data / "benchmarks")
    reports(pythons, folder, "runs", "the same from run folders")


def careful(pythons: list[str], folder: Path, data: Path) -> None:
    """One real answer to each question, so that no cache has seen its aliases."""
    items = load_items("triviaqa", data_dir=data / "benchmarks", items="all")[0]
    golds = {item.question.strip().lower(): item.golds for item in items}
    with gzip.open(data / "evouna_triviaqa.jsonl.gz", "rt") as file:
        answers = {
            row["question"]: row["answer"]
            for row in map(json.loads, file)
            if row["system"] == "gpt35"
        }
    cases = [[a, golds[key], q] for q, a in answers.items() if (key := q.strip().lower()) in golds]
    (folder / "cases.json").write_text(json.dumps(cases))
    found = []
    for python in pythons:
        timed(python, ["-c", GRADE, "cases.json", "verdicts.json"], folder)
        found.append(json.loads((folder / "verdicts.json").read_text()))
    (old, before), (new, now) = found
    changed = sum(a != b for a, b in zip(before, now, strict=True))
    remark = f"{len(cases) / new:,.0f} a second; {changed} of {len(cases):,} verdicts differ"
    row("`careful` on short answers", old, new, remark)


def title(pythons: list[str], folder: Path, data: Path) -> None:
    """In float32, so that the tokens can be compared."""
    seconds, tokens = [], []
    for number, python in enumerate(pythons):
        words = ["-m", "lm_eval", "--model", "uspace-hf", "--tasks", "uspace_triviaqa"]
        words += ["--model_args", f"dtype=float32,run_dir=title{number}"]
        places = {
            "USPACE_CACHE_DIR": folder / f"cache{number}",
            "USPACE_DATA_DIR": data / "benchmarks",
        }
        seconds.append(timed(python, words, folder, **places)[0])
        (run,) = load_runs(folder / f"title{number}")
        tokens.append({trace.item_id: trace.token_ids.tolist() for trace in run.traces()})
    same = sum(own == tokens[1][id_] for id_, own in tokens[0].items())
    row("the title command in float32, from a cold cache", *seconds, f"{same} of 990 answers equal")


def main() -> None:
    works: dict[str, Callable] = {work.__name__: work for work in (table, runs, careful, title)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old_python")
    parser.add_argument("data", type=Path)
    parser.add_argument("works", nargs="*", default=list(works))
    args = parser.parse_args()
    print("| work | 0.2 (s) | now (s) | ratio | |\n|---|--:|--:|--:|---|")
    for name in args.works:
        with tempfile.TemporaryDirectory() as folder:
            works[name]([args.old_python, sys.executable], Path(folder), args.data.resolve())


if __name__ == "__main__":
    main()
