"""The kinds of reply and table that `uspace import` reads, and the manual's recipes."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from importing import (
    FIELD,
    by_item,
    documented,
    run_commands,
    run_import,
    snapshot,
    stored_traces,
    write_lines,
)
from made_runs import Report
from stub_server import completion

from lm_eval_uspace import load_runs, score

QUESTIONS = FIELD / "responses_api" / "q.csv"
ASKED = {"k1": "Which metal is liquid at room temperature?", "k2": "What is the capital of Chile?"}
ROWS = [
    {"id": "k1", "response": "It is mercury.", "logprobs": [-0.1, -0.2, -0.3, -0.4]},
    {"id": "k2", "response": "Lima.", "logprobs": [-0.1, -0.2]},
]


def assert_the_two_answers(run_dir):
    scores = [score(trace) for trace in stored_traces(run_dir)]
    assert [values["length"] for values in scores] == [4, 2]
    assert [values["mean_nll"] for values in scores] == pytest.approx([0.25, 0.15])
    assert [trace.answer for trace in stored_traces(run_dir)] == ["It is mercury.", "Lima."]


def request_for(kind, question):
    if kind == "text_completion":
        return {"model": "demo", "prompt": f"Q: {question}\nA:", "temperature": 0}
    parts = [{"type": "input_text", "text": question}]
    return {"instructions": "Be brief.", "input": [{"role": "user", "content": parts}]}


@pytest.mark.parametrize("form", ["batch", "batch with input", "bare", "beside its request"])
@pytest.mark.parametrize("kind", ["responses_api", "text_completion"])
def test_replies_of_the_other_endpoints_import(kind, form, tmp_path):
    files = [FIELD / kind / "out.jsonl"]
    lines = [json.loads(line) for line in files[0].read_text().splitlines()]
    replies = {line["custom_id"]: line["response"]["body"] for line in lines}
    requests = {item_id: request_for(kind, ASKED[item_id]) for item_id in ASKED}
    if form == "batch with input":
        records = [{"custom_id": item_id, "body": requests[item_id]} for item_id in ASKED]
        files.append(write_lines(tmp_path / "in.jsonl", records))
    elif form == "bare":
        records = [replies[item_id] | {"id": item_id} for item_id in ASKED]
        files = [write_lines(tmp_path / "out.jsonl", records)]
    elif form == "beside its request":
        records = [{"id": key, "request": requests[key], "response": replies[key]} for key in ASKED]
        files = [write_lines(tmp_path / "out.jsonl", records)]
    assert run_import(tmp_path / "runs", *files, questions=QUESTIONS) == 0
    assert_the_two_answers(tmp_path / "runs")
    (run,) = load_runs(tmp_path / "runs")
    if kind == "responses_api" and form in ("batch with input", "beside its request"):
        assert run.settings.request.system == "Be brief."


def test_choices_for_several_prompts_are_not_taken_for_samples(tmp_path, capsys):
    record = {"request": {"prompt": ["Who?", "When?"]}, "response": completion()}
    assert run_import(tmp_path / "runs", write_lines(tmp_path / "out.jsonl", [record])) == 1
    assert "several prompts" in capsys.readouterr().err


@pytest.mark.slow
def test_several_choices_are_samples_with_their_own_lengths(tmp_path):
    path = FIELD / "several_choices" / "out.jsonl"
    assert run_import(tmp_path / "runs", path, questions=QUESTIONS) == 0
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert by_item(report, "correct") == {"k1": ["1", "1", "0"], "k2": ["0", "1", "0"]}
    lengths = [score(trace)["length"] for trace in stored_traces(tmp_path / "runs")]
    assert lengths == [4, 2, 3, 2, 2, 3]
    assert [cell.seed for cell in load_runs(tmp_path / "runs")[0].cells()] == [
        1234,
        12340001,
        12340002,
    ]

    before = snapshot(tmp_path / "runs")
    assert run_import(tmp_path / "runs", path, questions=QUESTIONS) == 0
    assert snapshot(tmp_path / "runs") == before
    assert run_import(tmp_path / "runs", path, "--seed", 1235, questions=QUESTIONS) == 0
    assert len(stored_traces(tmp_path / "runs")) == 12


def with_choices(item_id, *texts):
    choices = [completion([text])["choices"][0] | {"index": n} for n, text in enumerate(texts)]
    body = completion(used=len(texts)) | {"choices": choices}
    return {"custom_id": item_id, "response": {"body": body}}


@pytest.mark.slow
def test_several_choices_get_votes(tmp_path):
    options = {"options": ["Oslo", "Rome"], "answer": "A"}
    rows = [{"id": key, "question": f"Where is {key}?", **options} for key in ("k1", "k2")]
    questions = write_lines(tmp_path / "q.jsonl", rows)
    records = [with_choices("k1", "A", "A", "B"), with_choices("k2", "B", "B", "B")]
    path = write_lines(tmp_path / "out.jsonl", records)
    assert run_import(tmp_path / "runs", path, questions=questions) == 0
    report = Report(tmp_path / "out", tmp_path / "runs")
    shares = by_item(report, "disagreement")
    assert [float(share) for share in shares["k1"]] == [0.5, 0.5, 1]
    assert [float(share) for share in shares["k2"]] == [0, 0, 0]
    assert report.rows("votes")


def test_a_failed_request_lacks_all_samples_and_a_smaller_one_lacks_none(tmp_path):
    questions = tmp_path / "q.csv"
    questions.write_text(QUESTIONS.read_text() + "k3,Who?,Ada\n")
    records = [with_choices("k1", "A", "B"), with_choices("k2", "C")]
    records.append({"custom_id": "k3", "error": {"code": "expired"}})
    path = write_lines(tmp_path / "out.jsonl", records)
    assert run_import(tmp_path / "runs", path, questions=questions) == 0
    (run,) = load_runs(tmp_path / "runs")
    assert [cell.failed() for cell in run.cells()] == [{"k3"}, {"k3"}]


def test_a_conflict_in_a_later_sample_stores_nothing(tmp_path, capsys):
    first = write_lines(tmp_path / "a.jsonl", [with_choices("k1", "A", "B")])
    assert run_import(tmp_path / "runs", first) == 0
    before = snapshot(tmp_path / "runs")
    records = [with_choices("k1", "A", "other"), with_choices("k2", "C", "D")]
    assert run_import(tmp_path / "runs", write_lines(tmp_path / "b.jsonl", records)) == 1
    assert "another answer" in capsys.readouterr().err
    assert snapshot(tmp_path / "runs") == before


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig"),
    "utf16.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "numpy.csv": lambda frame, path: frame.assign(logprobs=frame.logprobs.map(np.array)).to_csv(
        path
    ),
    "upper.jsonl": lambda frame, path: frame.rename(columns=str.upper).to_json(
        path, orient="records", lines=True
    ),
    "array.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "columns.json": lambda frame, path: frame.to_json(path),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_imports_in_every_format(name, tmp_path):
    WRITERS[name](pd.DataFrame(ROWS), tmp_path / name)
    assert run_import(tmp_path / "runs", tmp_path / name, questions=QUESTIONS) == 0
    assert_the_two_answers(tmp_path / "runs")


@pytest.mark.parametrize(
    "change", [{}, {"length": 90}, {"logprobs": [-0.1, None, -0.3]}, {"logprobs": [0.0, 0.0]}]
)
def test_importing_a_table_speaks_of_no_server_or_generation(change, tmp_path, capsys, caplog):
    caplog.set_level("INFO")
    path = write_lines(tmp_path / "a.jsonl", [ROWS[0], ROWS[1] | change])
    assert run_import(tmp_path / "runs", path) == 0
    output = "".join(capsys.readouterr()) + caplog.text
    assert "2 to import" in output
    assert "generat" not in output.lower().replace(str(tmp_path), "")
    assert "the server" not in output


def test_a_tables_optional_columns_apply(tmp_path):
    rows = [
        ROWS[0] | {"seed": 1, "model": "org/demo", "Finish Reason": "length"},
        ROWS[0] | {"seed": 2.0, "model": "org/demo", "logprobs": [-0.1, None, -0.3, -0.4]},
        ROWS[0] | {"seed": 3, "model": "org/demo", "length": 90},
    ]
    assert run_import(tmp_path / "runs", write_lines(tmp_path / "a.jsonl", rows)) == 0
    truncated, with_gap, with_hidden_tokens = stored_traces(tmp_path / "runs")
    assert load_runs(tmp_path / "runs")[0].model == "org/demo"
    assert truncated.failure_status == "truncated"
    assert with_gap.seed == 2
    assert math.isnan(score(with_gap).get("mean_nll", math.nan))
    assert score(with_hidden_tokens) == {"length": 90}


@pytest.mark.parametrize(
    ("other_logprobs", "mean_nll"), [([-0.1, -0.2, -0.3, -0.4], 0), ([0, 0, 0, 0], None)]
)
def test_a_certain_answer_keeps_its_zeros_among_real_values(other_logprobs, mean_nll, tmp_path):
    rows = [ROWS[0] | {"logprobs": other_logprobs}, ROWS[1] | {"logprobs": [0.0, -0.0]}]
    path = write_lines(tmp_path / "a.jsonl", rows)
    assert run_import(tmp_path / "runs", path) == 0
    assert score(stored_traces(tmp_path / "runs")[1]).get("mean_nll") == mean_nll
    # Alone, the answer's zeros would not be trusted. It is still the same answer.
    assert run_import(tmp_path / "runs", write_lines(path, rows[1:])) == 0


@pytest.mark.slow
def test_a_table_of_texts_alone_has_lengths_in_characters(tmp_path):
    (tmp_path / "a.csv").write_text("id,response\nk1,It is mercury.\nk2,Lima.\n")
    assert run_import(tmp_path / "runs", tmp_path / "a.csv", questions=QUESTIONS) == 0
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert [score(trace) for trace in stored_traces(tmp_path / "runs")] == [
        {"length": 14},
        {"length": 5},
    ]
    assert by_item(report, "correct") == {"k1": ["1"], "k2": ["0"]}
    assert load_runs(tmp_path / "runs")[0].settings.length_unit == "characters"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"logprobs": [0.9, 0.8]}, "above 0"),
        ({"logprobs": "[-0.1 ... -0.2]"}, "'...' in `logprobs` is not a number"),
        ({"logprobs": "-0,1; -0,2"}, "above 0"),
        ({"logprobs": None}, "length is unknown"),
        ({"response": "word " * 50}, "too long for 2 tokens"),
        ({"response": ["A", "B"]}, "a row of its own"),
        ({"seed": "first"}, "not a whole number"),
        ({"id": ""}, "`id` is blank"),
        ({"id": "k1"}, "column `seed`"),
        ({"id": "k9"}, "has no item 'k9'"),
        ({"question": "Who?"}, "another question"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_imported(change, cause, tmp_path, capsys):
    path = write_lines(tmp_path / "a.jsonl", [ROWS[0], ROWS[1] | change])
    assert run_import(tmp_path / "runs", path, questions=QUESTIONS) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert "line 2" in message
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "pattern",
    [
        "inspect_log.json",
        "early_sample_log.d",
        "vllm_offline_dump/out.jsonl",
        "vllm_offline_dump/q.csv",
        "lighteval_details/out",
        "lighteval_details/**/*.parquet",
    ],
)
def test_an_unknown_file_gets_the_formats_and_the_recipes(pattern, tmp_path, capsys):
    (path,) = FIELD.glob(pattern)
    assert run_import(tmp_path / "runs", path) == 1
    message = capsys.readouterr().err
    assert "/v1/responses" in message
    assert "docs/guides/other-tools.md has recipes" in message
    assert "KeyError" not in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "inputs", "correct", "lengths"),
    [
        ("From vLLM's offline results", "vllm_offline_dump", "10", [4, 2]),
        ("From lighteval's details", "lighteval_details", "10", [4, 2]),
        ("From inspect_ai's logs", "inspect_log.json", "1010", [5, 2, 4, 5]),
    ],
)
def test_the_manuals_recipes_work(heading, inputs, correct, lengths, tmp_path, monkeypatch):
    if (FIELD / inputs).is_dir():
        shutil.copytree(FIELD / inputs, tmp_path, dirs_exist_ok=True)
    else:
        shutil.copy(FIELD / inputs, tmp_path)
    monkeypatch.chdir(tmp_path)
    if inputs == "vllm_offline_dump":
        shutil.copy("q.csv", "questions.csv")
    exec(documented("guides/other-tools.md", heading, "python"), {})
    run_commands(documented("guides/other-tools.md", "Import the table", "sh"))

    verdicts = by_item(Report(tmp_path / "report", "uspace_runs"), "correct")
    assert "".join(verdict for (verdict,) in verdicts.values()) == correct
    assert [score(trace)["length"] for trace in stored_traces("uspace_runs")] == lengths
    if inputs == "vllm_offline_dump":
        assert_the_two_answers("uspace_runs")
