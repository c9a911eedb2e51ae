"""Which cells are parts of one run, versions of one file, or different tasks."""

import json
import shutil

import numpy as np
import pytest
from driving import command
from harness.test_stock_tasks import SAY, Bench
from made_runs import Report, make_cell, make_columns, make_run, make_trace, write_table
from stub_server import Stub, completion

from lm_eval_uspace import UspaceError, load_gate
from lm_eval_uspace.cli import main


@pytest.fixture
def server():
    def answer(body):
        word = "Paris" if body["seed"] % 2 else "Rome"
        return completion([" so"] * (body["seed"] % 31) + [f" {word}", ""])

    with Stub(answer) as stub:
        yield lambda runs: [
            "--model",
            "uspace-api",
            "--model_args",
            f"base_url={stub.url},model=m,run_dir={runs}",
        ]


def run_file(server, runs, path, topic, n):
    path.parent.mkdir(exist_ok=True)
    write_table(path, {"question": [f"{topic} {i}?" for i in range(n)], "answer": ["Paris"] * n})
    metadata = json.dumps({"file": str(path)})
    command(*server(runs), "--tasks", "uspace_custom", "--metadata", metadata, limit=None)


def test_only_the_same_item_with_another_answer_is_a_conflict(tmp_path):
    make_cell(make_run(tmp_path / "a"), 30)
    other = make_cell(make_run(tmp_path / "b"), 30)
    assert len(Report(tmp_path / "out", tmp_path / "a", tmp_path / "b").rows("items")) == 30
    other.write(make_trace(np.random.default_rng(1), "q7", wrong=True))
    with pytest.raises(UspaceError, match="different answers to item q7"):
        Report(tmp_path / "out", tmp_path / "a", tmp_path / "b")


def test_parts_of_a_table_merge(tmp_path):
    columns = make_columns([("m", "t", 1)])
    whole = Report(tmp_path / "whole", write_table(tmp_path / "all.csv", columns))
    parts = [
        write_table(tmp_path / f"{name}.csv", {k: list(v[rows]) for k, v in columns.items()})
        for name, rows in (("a", slice(100, None)), ("b", slice(120)))
    ]
    assert Report(tmp_path / "out", *parts).rows("metrics") == whole.rows("metrics")
    write_table(parts[1], columns | {"correct": 1 - columns["correct"]})
    with pytest.raises(UspaceError, match="different contents"):
        Report(tmp_path / "out", *parts)


def test_samples_of_a_few_shot_task_merge_unless_they_overlap(tmp_path, server):
    bench = Bench(tmp_path)
    flags = ["--include_path", tmp_path, "--tasks", bench.task("say", **SAY), "--num_fewshot", 1]
    for name, places in (("a", [0, 1, 2]), ("b", [3, 4, 5]), ("c", [2, 3])):
        command(
            *server(tmp_path / name), *flags, "--samples", json.dumps({"say": places}), limit=None
        )
    rows = Report(tmp_path / "out", tmp_path / "a", tmp_path / "b").rows("items")
    assert [(row["task"], row["id"]) for row in rows] == [("say", str(i)) for i in range(6)]
    rows = Report(tmp_path / "out", tmp_path / "a", tmp_path / "c").rows("items")
    assert len({row["task"] for row in rows}) == 2


def test_files_of_one_name_are_two_tasks_and_a_moved_and_grown_one_is_a_version(tmp_path, server):
    runs = tmp_path / "runs"
    for topic in ("biology", "law"):
        run_file(server, runs, tmp_path / topic / "test.csv", topic, 300)

    def averaged():
        made = Report(tmp_path / "out", runs)
        assert main(["calibrate", str(runs), "--risk", "0.6", "--out", str(tmp_path / "g")]) == 0
        evidence = load_gate(tmp_path / "g").fields["evidence"]
        in_mean = made.number("averages", "n", task="mean over tasks", metric="acc", items="own")
        return made, in_mean, evidence["fitted_on"] + evidence["tested_on"]

    made, *counts = averaged()
    names = {f"uspace_custom ({topic}/test.csv)" for topic in ("biology", "law")}
    assert {row["task"] for row in made.rows("items")} == names and counts == [600, 600]
    row = made.rows("answers", task="uspace_custom (law/test.csv)", correct="0")[0]
    labels = write_table(
        tmp_path / "l.csv", {k: [row[k]] for k in ("task", "id")} | {"correct": [1]}
    )
    assert main(["grade", str(runs), "--labels", str(labels)]) == 0
    shutil.rmtree(tmp_path / "law")
    run_file(server, runs, tmp_path / "moved" / "test.csv", "law", 301)
    made, *counts = averaged()
    assert counts == [601, 601]
    assert {one["correct"] for one in made.rows("answers", question=row["question"])} == {"1"}
