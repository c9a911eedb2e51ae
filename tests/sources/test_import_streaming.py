"""`uspace import` reads its files in pieces, and holds few of their answers at a time."""

import json
import random
import tracemalloc

import pandas as pd
import pytest
from importing import run_import, snapshot, stored_traces, write_lines
from stub_server import completion

from lm_eval_uspace import UspaceError, score
from lm_eval_uspace.data import user_files
from lm_eval_uspace.data.tables import reading
from lm_eval_uspace.data.tables.json_format import json_values
from lm_eval_uspace.sources.files import saved

RECORDS = [{"a": [-1.5e-3, True, None, float("-inf")], "b": 'é\n"]😀', "n": n} for n in range(4)]
TEXTS = {
    "lines": "# Note\n" + "".join(json.dumps(record) + "\n" for record in RECORDS),
    "one line": json.dumps(RECORDS),
    "indented": json.dumps(RECORDS, indent=2, ensure_ascii=False),
}


def in_chunks(text, rng):
    start = text.index("{") + 1  # The first chunk shows whether an array opens.
    cuts = sorted(rng.sample(range(start, len(text)), 25))
    return [text[first:last] for first, last in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("layout", TEXTS)
def test_json_is_read_alike_wherever_its_chunks_end(layout):
    whole = list(json_values([TEXTS[layout]], json.JSONDecoder()))
    assert [value for _, value in whole] == RECORDS
    rng = random.Random(0)
    for _ in range(100):
        assert list(json_values(in_chunks(TEXTS[layout], rng), json.JSONDecoder())) == whole


def test_a_bad_line_is_refused_without_reading_the_rest():
    chunks = iter(['{"a": 1}\n{"a": oops, "padding": "some more text"}\n', *['{"a": 1}\n'] * 9])
    with pytest.raises(UspaceError, match="line 2: this is not valid JSON"):
        list(json_values(chunks, json.JSONDecoder()))
    assert len(list(chunks)) == 9


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(user_files, "_CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(saved, "ITEM_BYTES_AT_ONCE", 50_000)
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 50_000)
    monkeypatch.setattr(reading, "MAX_VALUE_CHARACTERS", 100)


def log_line(number):
    passage = f"Passage {number}. " + "x" * 40_000
    request = {"messages": [{"role": "user", "content": passage}]}
    pieces = [" a"] * 200
    entries = [{"token": piece, "logprob": -0.5 - number} for piece in pieces]
    return {"id": number, "request": request, "response": completion(pieces, entries=entries)}


@pytest.mark.slow
@pytest.mark.usefixtures("small_pieces")
def test_memory_does_not_grow_with_the_file(tmp_path):
    peaks = {}
    for count in (2, 10, 70):  # The first import loads the modules.
        path = write_lines(tmp_path / f"{count}.jsonl.gz", map(log_line, range(count)))
        tracemalloc.start()
        assert run_import(tmp_path / f"runs{count}", path) == 0
        _, peaks[count] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    added_text = 60 * 40_000
    assert peaks[70] - peaks[10] < added_text / 4
    scores = {trace.item_id: score(trace) for trace in stored_traces(tmp_path / "runs70")}
    assert {key: scores[key]["mean_nll"] for key in scores} == {str(n): 0.5 + n for n in range(70)}


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("last_line", [b'{"id": 9, "response": {"choi', b'{"id": "\xe9"}'])
def test_a_fault_in_the_last_line_stores_nothing(last_line, tmp_path, capsys):
    path = write_lines(tmp_path / "out.jsonl", map(log_line, range(3)))
    path.write_bytes(path.read_bytes() + last_line)
    assert run_import(tmp_path / "runs", path) == 1
    assert "line 4" in capsys.readouterr().err
    assert not snapshot(tmp_path / "runs")


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_the_limits_on_other_tables_do_not_apply(name, tmp_path):
    text = 'a, "b"\n' * 300
    frame = pd.DataFrame({"id": range(8), "response": text, "logprobs": [[-0.25] * 900] * 8})
    if name == "a.jsonl":
        frame.to_json(tmp_path / name, orient="records", lines=True)
    else:
        getattr(frame, f"to_{name[2:]}")(tmp_path / name)
    assert run_import(tmp_path / "runs", tmp_path / name) == 0
    traces = stored_traces(tmp_path / "runs")
    assert [trace.answer for trace in traces] == [text.strip()] * 8
    assert [score(trace)["length"] for trace in traces] == [900] * 8
