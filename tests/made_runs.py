"""Run folders with made-up traces, built without a model, and the report on them."""

import argparse
import csv
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np

from lm_eval_uspace.cli import report as command
from lm_eval_uspace.data.draw import shuffle_key
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.report.content import topic
from lm_eval_uspace.store.run import Run, run_path
from lm_eval_uspace.store.settings import GenerationSettings, RunSettings, WeightsIdentity
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import digest

WIDTH = 32
BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, 4)))[0].astype(np.float32)
WORDS = [" so", " the", " capital", " might", " be", " wait", ",", " perhaps", " not", ".\n"]


def make_run(root, model="made/model", temperature=0.6):
    """Create an empty run folder under `root`."""
    weights = WeightsIdentity(
        weights_sha256=digest(model), vocabulary_sha256="", dtype="float32", loading={}
    )
    generation = GenerationSettings(
        temperature=temperature, top_p=1.0, top_k=0, budgets={}, stop_strings={}, stop_tokens=[]
    )
    settings = RunSettings(
        weights=weights, generation=generation, basis={"source": "made"}, block=3
    )
    path = run_path(root, model, settings)
    return Run.create(
        path, model=model, settings=settings, basis=BASIS, provenance={"device": "cpu"}
    )


def make_trace(rng, item_id, *, wrong, task="uspace_triviaqa", seed=41, answer=None, tokens=None):
    """Make a random trace that thinks, and then answers a question whose gold is Oman.

    Wrong answers are longer, have more entropy, and lean into the basis at the read-out.
    """
    tokens = tokens or 4 + int(np.exp(3 + 0.5 * wrong + 0.5 * rng.normal()))
    answer = answer or ("It is Rome." if wrong else "It is Oman.")
    pieces = [*rng.choice(WORDS, tokens - 3), "</think>", answer, "<eos>"]
    state = (rng.normal(size=WIDTH) + BASIS.sum(axis=1) * (wrong - 0.5)).astype(np.float32)
    coordinates = rng.normal(size=(tokens, 4)).astype(np.float32)
    coordinates[-3] = state @ BASIS
    entropy = rng.gamma(2, 0.4 * np.exp(0.1 * wrong + 0.2 * rng.normal()), tokens).astype(
        np.float32
    )
    return Trace(
        task=task,
        seed=seed,
        item=Item(item_id, "short", f"Which country is {item_id}?", "A prompt", "Oman"),
        prompt_ids=np.arange(5, dtype=np.int32),
        token_ids=np.arange(tokens, dtype=np.int32),
        finish="stop",
        thinking=True,
        markers=1,
        readout=tokens - 3,
        text="".join(pieces),
        text_ends=np.cumsum([len(piece) for piece in pieces], dtype=np.int32),
        answer=answer,
        logprob=-entropy * rng.random(tokens, np.float32),
        entropy=entropy,
        mean_logprob=entropy - 20,
        top_logprob=entropy - 9 + rng.random(tokens, np.float32),
        coordinates=coordinates,
        state=state,
        vocab_size=1000,
    )


def make_cell(
    run,
    n,
    *,
    task="uspace_triviaqa",
    seed=41,
    truncated=0,
    pending=0,
    grading="paper",
    paper=True,
    items=None,
):
    """Add a cell with the `n` answered items q0, q1, ... to a run, and return it.

    The first `truncated` of them hit the budget. `pending` more items are planned but have no
    trace. Their ids are chosen to come last in the shuffled order, as in an unfinished run.
    """
    rng = np.random.default_rng([seed, int(digest([run.model, task])[:8], 16)])
    items = items or ItemSet("made up", n + pending, 0, digest("ids"), digest([task, paper]), paper)
    cell = run.cell(task, seed, items, grading)
    ids = [f"q{i}" for i in range(n)]
    last = max(map(shuffle_key, ids), default=b"")
    later = (id_ for id_ in map("p{}".format, itertools.count()) if shuffle_key(id_) > last)
    cell.plan([*ids, *itertools.islice(later, pending)])
    for i in range(n):
        trace = make_trace(rng, f"q{i}", wrong=rng.random() < 0.4, task=task, seed=seed)
        cell.write(replace(trace, finish="length") if i < truncated else trace)
    return cell


def write_table(path, columns):
    """Write a dictionary of columns as a CSV file, and return its path."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def make_columns(cells, n=250):
    """A score table's columns, with `n` items for each (model, task, seed)."""
    rng = np.random.default_rng(0)
    keys = [(*cell, f"q{i}") for cell, i in itertools.product(cells, range(n))]
    model, task, seed, ids = zip(*keys, strict=True)
    wrong = rng.random(len(ids)) < 0.4
    return {
        "model": model,
        "task": task,
        "seed": seed,
        "id": ids,
        "correct": 1 - wrong,
        "length": np.exp(5 + 0.7 * wrong + rng.normal(size=len(ids))).astype(int),
        "good": (1.5 * wrong + rng.normal(size=len(ids))).round(5),
        "noise": rng.normal(size=len(ids)).round(5),
    }


class Report:
    """Runs `uspace report` with these arguments, and reads what it wrote into `out`.

    Only the first `figures` scopes of each section get plots.
    """

    def __init__(self, out, *arguments, figures=0):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        words = map(str, ["--resamples", 100, "--out", out, *arguments])
        with mock.patch.object(topic, "MOST_ILLUSTRATED", figures):  # Drawing is slow.
            assert command.run(parser.parse_args(list(words))) == 0
        self.out = out
        self.markdown = (out / "tables.md").read_text(encoding="utf-8")
        self.text = self.markdown.replace("\\", "")
        self.html = (out / "report.html").read_text(encoding="utf-8")

    def rows(self, name, **where):
        """Return the rows of the file `name`.csv whose fields have the values in `where`."""
        with (self.out / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            return [row for row in csv.DictReader(file) if where.items() <= row.items()]

    def number(self, name, column="value", **where):
        """Return a number from the only matching row. A blank is NaN."""
        (row,) = self.rows(name, **where)
        return float(row[column] or "nan")
