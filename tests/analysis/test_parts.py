"""Which cells are parts of one run, versions of one file, or different tasks."""

import json
import shutil

import numpy as np
import pytest
from driving import command, evaluate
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


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert {row["task"] for row in made.rows("items")} == names
    assert counts == [600, 600]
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


@pytest.mark.slow
def test_a_few_questions_of_each_do_not_make_two_files_one(tmp_path, server):
    runs = tmp_path / "runs"
    for topic in ("biology", "law"):
        run_file(server, runs, tmp_path / topic / "test.csv", topic, 40)
    mixed = {"question": ["biology 1?", "law 1?"], "answer": ["Paris"] * 2}
    metadata = json.dumps({"file": str(write_table(tmp_path / "try.csv", mixed))})
    command(*server(runs), "--tasks", "uspace_custom", "--metadata", metadata)
    names = {f"uspace_custom ({name}.csv)" for name in ("biology/test", "law/test", "try")}
    assert {row["task"] for row in Report(tmp_path / "out", runs).rows("items")} == names


@pytest.mark.slow
def test_seeds_of_a_few_shot_task_are_one_task_whatever_examples_they_draw(tmp_path, server):
    flags = ["--include_path", tmp_path, "--tasks", Bench(tmp_path).task("say", **SAY)]
    flags += ["--num_fewshot", 2, "--gen_kwargs", "do_sample=True,temperature=1"]
    for seed in (1, 2):
        command(*server(tmp_path / "runs"), *flags, "--seed", seed)
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert {(row["task"], row["seed"]) for row in report.rows("items")} == {
        ("say", s) for s in "12"
    }
    command(*server(tmp_path / "runs"), *flags, "--seed", "0,0,2,3")
    assert (
        len({row["task"] for row in Report(tmp_path / "out", tmp_path / "runs").rows("items")}) == 3
    )


def write_log(folder, ids, date):
    """Of a few-shot task in which items 0 to 9 ask the same questions as 10 to 19, and so on."""
    folder.mkdir()
    samples = [
        {
            "doc_id": id_,
            "doc": {"id": id_, "q": f"No. {id_ % 10}?"},
            "arguments": {"gen_args_0": {"arg_0": f"Example {id_}. No. {id_ % 10}?", "arg_1": {}}},
            "resps": [["so " * id_ + "Paris"]],
            "filter": "none",
            "metrics": ["acc"],
            "acc": id_ % 2,
        }
        for id_ in ids
    ]
    (folder / f"samples_t_{date}.jsonl").write_text("\n".join(map(json.dumps, samples)))
    results = {"model_name": "m", "configs": {"t": {"num_fewshot": 1}}}
    results["config"] = {"model_args": {"shard": folder.name}}
    results["n-samples"] = {"t": {"original": 30, "effective": len(ids)}}
    (folder / f"results_{date}.json").write_text(json.dumps(results))
    return folder


def test_logs_of_a_runs_parts_merge_and_show_their_repeats(tmp_path):
    parts = [
        write_log(tmp_path / "a", range(12), "2026-01-01T00-00-00.1"),
        write_log(tmp_path / "b", range(12, 30), "2026-01-02T00-00-00.1"),
    ]
    for part in parts:
        assert main(["import", str(part), "--model_args", f"run_dir={tmp_path / 'runs'}"]) == 0
    for paths in (parts, [tmp_path / "runs"]):
        report = Report(tmp_path / "out", *paths)
        assert [row["task"] for row in report.rows("items")] == ["t"] * 30
        assert "20 of 30 items repeat another's question" in report.text


def test_the_terminal_says_when_runs_recorded_different_rules(tmp_path, capsys):
    for rule in ("paper", "careful"):
        make_cell(make_run(tmp_path / "runs", rule), 30, grading=rule)
    Report(tmp_path / "out", tmp_path / "runs")
    assert "all are graded by careful here" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_parts_that_had_a_copy_of_the_model_each_take_their_reports_labels(thinker, tmp_path):
    copy = str(shutil.copytree(thinker, tmp_path / "copy"))
    folders = [str(tmp_path / name) for name in "ab"]
    for index, model in enumerate((thinker, copy)):
        evaluate(model, folders[index], limit=12, model_args={"shard": f"{index}/2"})
    rows = [row for row in Report(tmp_path / "out", *folders).rows("answers") if row["correct"]]
    columns = {name: [row[name] for row in rows] for name in ("model", "id")}
    labels = write_table(tmp_path / "l.csv", columns | {"correct": [1] * len(rows)})
    assert main(["grade", *folders, "--labels", str(labels)]) == 0
    assert Report(tmp_path / "out", *folders).number("metrics", metric="acc") == 1


@pytest.mark.slow
def test_a_label_follows_another_instruction_only_if_the_gold_is_the_same(tmp_path):
    """Each task asks about the same texts, and gets the same answers."""
    bench = Bench(tmp_path)
    golds = {"praise": "Oslo", "complaint": "Bern", "praise_again": "Oslo"}
    for name, gold in golds.items():
        bench.task(name, **SAY, description=f"{name}?", doc_to_target=gold)
    with Stub() as stub:
        args = f"base_url={stub.url},model=m,run_dir={tmp_path / 'runs'}"
        flags = ["--model", "uspace-api", "--model_args", args, "--include_path", tmp_path]
        command(*flags, "--tasks", ",".join(golds), limit=4)

    def label(task, correct):
        columns = {"task": [task] * 4, "id": range(4), "correct": [correct] * 4}
        labels = write_table(tmp_path / "l.csv", columns)
        assert main(["grade", str(tmp_path / "runs"), "--labels", str(labels)]) == 0
        report = Report(tmp_path / "out", tmp_path / "runs")
        return [report.number("metrics", task=name, metric="acc") for name in golds]

    assert label("praise", 1) == [1, 0, 1]
    assert label("complaint", 0) == [1, 0, 1]


def test_a_generative_task_with_choices_has_the_choice_as_its_gold(tmp_path, server):
    Bench(tmp_path).task("say", **SAY, doc_to_choice=["Oslo", "Bern", "Rome"], doc_to_target="n")
    command(*server(tmp_path / "runs"), "--include_path", tmp_path, "--tasks", "say", limit=3)
    rows = Report(tmp_path / "out", tmp_path / "runs").rows("answers")
    assert [row["gold"] for row in rows] == ["Oslo", "Bern", "Rome"]
