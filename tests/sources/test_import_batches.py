"""Imported answers that were asked for in different ways are different runs."""

import pytest
from importing import documented, run_commands, run_import, snapshot, stored_traces, write_lines
from made_runs import Report
from stub_server import completion

from lm_eval_uspace import load_runs
from lm_eval_uspace.data.loading import load_items

ITEMS = load_items("demo")[0][:12]
TASK = ("--tasks", "uspace_demo")


def line(item, system=None, answer="No", **fields):
    messages = [{"role": "user", "content": item.prompt}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    request = {"model": "m", "messages": messages, **fields}
    return {"id": item.id, "request": request, "response": completion([answer, "."])}


def batch(items=ITEMS, **settings):
    return [line(item, **settings) for item in items]


def with_passages(instruction, items=ITEMS, **settings):
    return [line(item, f"{instruction} Passage: secret {item.id}.", **settings) for item in items]


def sizes_by(run_dir, setting):
    runs = load_runs(run_dir)
    return {getattr(run.settings.request, setting): len(list(run.traces())) for run in runs}


def manifests(run_dir):
    return "".join(path.read_text() for path in run_dir.glob("*/manifest.json"))


@pytest.mark.slow
@pytest.mark.parametrize("task", [TASK, ()], ids=["task", "no task"])
@pytest.mark.parametrize("way", ["one file", "one command", "two commands"])
@pytest.mark.parametrize("overlap", [True, False], ids=["same questions", "other questions"])
@pytest.mark.parametrize(
    ("setting", "first", "second"),
    [("system", "Be brief.", "Be sure."), ("system", None, "Be sure."), ("temperature", 0, 0.7)],
)
def test_two_batches_are_two_runs(setting, first, second, overlap, way, task, tmp_path):
    first_batch = batch(ITEMS[:3], **{setting: first})
    second_batch = batch(ITEMS[:2] if overlap else ITEMS[3:5], **{setting: second})
    files = [
        write_lines(tmp_path / "a.jsonl", first_batch),
        write_lines(tmp_path / "b.jsonl", second_batch),
    ]
    both = write_lines(tmp_path / "both.jsonl", first_batch + second_batch)
    commands = {"one file": [[both]], "one command": [files], "two commands": zip(files)}
    for paths in commands[way]:
        assert run_import(tmp_path / "runs", *paths, *task) == 0
    assert sizes_by(tmp_path / "runs", setting) == {first: 3, second: 2}

    before = snapshot(tmp_path / "runs")
    assert run_import(tmp_path / "runs", both, *task) == 0
    assert snapshot(tmp_path / "runs") == before


def test_the_flag_names_the_instruction_of_bare_replies(tmp_path):
    records = [{"id": item.id, "response": completion()} for item in ITEMS]
    path = write_lines(tmp_path / "a.jsonl", records)
    for system in ("Be brief.", "Be sure."):
        assert run_import(tmp_path / "runs", path, *TASK, "--system_instruction", system) == 0
    assert sizes_by(tmp_path / "runs", "system") == {"Be brief.": 12, "Be sure.": 12}


def test_a_passage_that_the_task_has_is_cut_from_the_instruction(tmp_path):
    rows = [
        {"id": key, "question": "Who wrote it?", "context": f"secret {key}", "answer": "Ada"}
        for key in ("a", "b")
    ]
    questions = write_lines(tmp_path / "q.jsonl", rows)
    records = []
    for instruction in ("Trust", "Doubt"):
        for row in rows:
            system = {"role": "system", "content": f"{instruction} {row['context']}"}
            request = {"messages": [system, {"role": "user", "content": row["question"]}]}
            records.append({"id": row["id"], "request": request, "response": completion()})
    path = write_lines(tmp_path / "a.jsonl", records)
    assert run_import(tmp_path / "runs", path, questions=questions) == 0
    assert sizes_by(tmp_path / "runs", "system") == {"Trust {context}": 2, "Doubt {context}": 2}
    assert "secret" not in manifests(tmp_path / "runs")


def test_what_changes_no_answer_makes_no_new_run(tmp_path):
    records = batch(ITEMS[:6], temperature=1, user="a") + batch(ITEMS[6:], temperature=1.0, seed=3)
    for record in records:
        record["request"]["trace_id"] = record["id"]
    assert run_import(tmp_path / "runs", write_lines(tmp_path / "a.jsonl", records), *TASK) == 0
    assert sizes_by(tmp_path / "runs", "temperature") == {1: 12}


@pytest.mark.slow
def test_the_runs_are_named_by_what_differs_and_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    right = [line(item, answer=item.gold, temperature=0) for item in ITEMS[:9]]
    write_lines(tmp_path / "cold.jsonl", right + batch(ITEMS[9:], answer="Zork", temperature=0))
    write_lines(tmp_path / "warm.jsonl", batch(answer="Zork", temperature=0.7))
    block = documented("reference/importing.md", "Batches with different settings", "sh")
    import_command, report_command = block.splitlines()
    run_commands(import_command)
    report = Report(tmp_path / "out", *report_command.split()[2:])
    models = {row["model"] for row in report.rows("items")}
    assert models == {"m [temperature=0.0]", "m [temperature=0.7]"}
    assert report.number("models", metric="acc", task="uspace_demo") == 0.75


@pytest.mark.parametrize("task", [TASK, ()], ids=["task", "no task"])
def test_passages_belong_to_their_questions(task, tmp_path):
    records = with_passages("Use the passage.")
    retried = write_lines(tmp_path / "retried.jsonl", records[-1:])
    assert (
        run_import(tmp_path / "runs", write_lines(tmp_path / "a.jsonl", records[:-1]), *task) == 0
    )
    assert run_import(tmp_path / "runs", retried, *task) == 0
    assert list(sizes_by(tmp_path / "runs", "system").values()) == [12]
    for trace in stored_traces(tmp_path / "runs"):
        assert f"secret {trace.item_id}" in trace.item.background

    other = write_lines(tmp_path / "b.jsonl", with_passages("Doubt the passage."))
    assert run_import(tmp_path / "runs", other, *task) == 0
    assert list(sizes_by(tmp_path / "runs", "system").values()) == [12, 12]
    assert "secret" not in manifests(tmp_path / "runs")


@pytest.mark.parametrize("task", [TASK, ()], ids=["task", "no task"])
def test_a_lone_message_beside_an_instruction_is_not_cut_into_a_passage(task, tmp_path):
    lone = "Use this: Oslo is cold. Be brief."
    files = [
        write_lines(tmp_path / "a.jsonl", batch(ITEMS[:11], system="Be sure.")),
        write_lines(tmp_path / "b.jsonl", batch(ITEMS[11:], system=lone)),
    ]
    assert run_import(tmp_path / "runs", *files, *task) == 0
    assert sizes_by(tmp_path / "runs", "system") == {"Be sure.": 11, lone: 1}
    assert not any(trace.item.context for trace in stored_traces(tmp_path / "runs"))


def test_one_system_message_before_empty_ones_is_imported(tmp_path):
    records = batch(system="Use this: Oslo is cold.")
    for record in records[1:]:
        record["request"]["messages"][0]["content"] = ""
    assert run_import(tmp_path / "runs", write_lines(tmp_path / "a.jsonl", records), *TASK) == 0
    assert sum(sizes_by(tmp_path / "runs", "system").values()) == 12


def test_an_instruction_is_no_part_of_the_question(tmp_path):
    records = batch(system="Be brief.") + batch(system="Be sure.")
    assert run_import(tmp_path / "runs", write_lines(tmp_path / "a.jsonl", records)) == 0
    assert len({trace.item.identity for trace in stored_traces(tmp_path / "runs")}) == 12


def as_batch_files(folder, name, records):
    inputs = [{"custom_id": record["id"], "body": record["request"]} for record in records]
    outputs = [
        {"custom_id": record["id"], "response": {"body": record["response"]}} for record in records
    ]
    input_file = write_lines(folder / f"{name}_in.jsonl", inputs)
    return input_file, write_lines(folder / f"{name}_out.jsonl", outputs)


def test_each_output_takes_its_own_input(tmp_path, capsys):
    as_batch_files(tmp_path / "files", "a", batch(system="Say A.", answer="A"))
    _, output = as_batch_files(tmp_path / "files", "b", batch(system="Say B.", answer="B"))
    assert run_import(tmp_path / "runs", tmp_path / "files", *TASK) == 0
    for run in load_runs(tmp_path / "runs"):
        assert {f"Say {trace.answer}" for trace in run.traces()} == {run.settings.request.system}

    output.rename(output.with_name("results.jsonl"))
    assert run_import(tmp_path / "runs", tmp_path / "files", *TASK) == 1
    assert "either could be the input" in capsys.readouterr().err


@pytest.mark.parametrize("input_first", [True, False])
def test_an_output_is_one_run_with_or_without_its_input(input_first, tmp_path):
    files = as_batch_files(tmp_path, "a", batch(temperature=0.7))
    commands = [files, files[1:]] if input_first else [files[1:], files]
    for paths in commands:
        assert run_import(tmp_path / "runs", *paths, *TASK) == 0
    assert len(stored_traces(tmp_path / "runs")) == 12


def test_a_failed_request_is_missing_only_in_its_own_run(tmp_path):
    records = batch(ITEMS[:3], temperature=0) + batch(ITEMS[3:6], temperature=1)
    records[0] |= {"response": None, "error": "timeout"}
    assert run_import(tmp_path / "runs", write_lines(tmp_path / "a.jsonl", records)) == 0
    runs = load_runs(tmp_path / "runs")
    failed = {run.settings.request.temperature: run.cells()[0].failed() for run in runs}
    assert failed == {0: {ITEMS[0].id}, 1: set()}


def test_a_refusal_of_another_question_never_replaces_an_answer_with_its_id(tmp_path, capsys):
    answered = line(ITEMS[0])
    refused = line(ITEMS[1]) | {"id": ITEMS[0].id}
    refused["response"]["choices"][0]["finish_reason"] = "content_filter"
    runs = tmp_path / "runs"
    run_import(runs, write_lines(tmp_path / "first.jsonl", [answered]))
    before = snapshot(runs)

    second_file = write_lines(tmp_path / "second.jsonl", [refused])
    assert run_import(runs, second_file) != 0

    assert "has another answer" in capsys.readouterr().err
    assert snapshot(runs) == before
