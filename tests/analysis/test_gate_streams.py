"""A gate defers an answer whose scores differ from the labelled ones' by the stop token."""

import json
import math

import pytest
from importing import run_import, write_lines
from made_runs import write_table
from stub_server import chunks_of, completion, entry

from lm_eval_uspace import join_chunks, load_gate, score
from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.cli import main
from lm_eval_uspace.sources.chat.live import live_trace

LISTED = ["It is ", "Paris", ""]
UNLISTED = ["It is ", "Paris"]
REMEDY = "stream both or neither"


def answer(pieces, doubt=0.1, counted=3):
    return completion(pieces, entries=[entry(piece, -doubt) for piece in pieces], used=counted)


def streamed(reply, **options):
    return join_chunks(chunks_of(reply, **options))


def make_gate(folder, stop_token):
    """Import 150 answers whose listed tokens end with `stop_token`, and make a gate of them."""
    ids = [f"q{n}" for n in range(150)]
    columns = {"id": ids, "question": [f"Where is {name}?" for name in ids]}
    questions = write_table(folder / "q.csv", columns | {"answer": ["Paris"] * len(ids)})
    lines = []
    for n, name in enumerate(ids):
        is_wrong = n % 3 == 0
        pieces = ["It is ", "Rome" if is_wrong else "Paris", *stop_token]
        reply = answer(pieces, doubt=0.1 + is_wrong + n % 7 / 50)
        lines.append({"custom_id": name, "response": {"status_code": 200, "body": reply}})
    log = write_lines(folder / "a.jsonl", lines)
    assert run_import(folder / "runs", log, questions=questions) == 0
    path = folder / "gate.json"
    assert main(["calibrate", str(folder / "runs"), "--risk", "0.2", "--out", str(path)]) == 0
    return folder


@pytest.fixture(scope="module")
def with_token(tmp_path_factory):
    return make_gate(tmp_path_factory.mktemp("with"), stop_token=[""])


@pytest.fixture(scope="module")
def without_token(tmp_path_factory):
    return make_gate(tmp_path_factory.mktemp("without"), stop_token=[])


@pytest.mark.slow
@pytest.mark.parametrize("with_usage", [True, False])
def test_a_stream_without_the_stop_token_is_deferred(with_token, with_usage):
    gate = load_gate(with_token / "gate.json")
    reply = streamed(answer(UNLISTED), with_usage=with_usage)
    assert "lacks the stop token's log-probability" in gate.reason(reply)
    assert REMEDY in gate.reason(reply)
    assert math.isnan(gate.probability(reply))
    assert REMEDY in gate.reason(score(reply))


@pytest.mark.slow
def test_a_gate_from_such_streams_takes_them_and_defers_a_whole_completion(without_token):
    gate = load_gate(without_token / "gate.json")
    assert not gate.defers(streamed(answer(UNLISTED)))
    assert "has the stop token's log-probability" in gate.reason(answer(LISTED))


@pytest.mark.parametrize("stop_token", ["", "<|im_end|>"])
def test_a_stream_that_loses_nothing_is_decided_like_the_whole(with_token, stop_token):
    gate = load_gate(with_token / "gate.json")
    whole = answer([*UNLISTED, stop_token])
    whole["choices"][0]["message"]["content"] = "It is Paris"
    assert not gate.defers(streamed(whole))
    assert gate.probability(streamed(whole)) == gate.probability(whole)


def test_an_unlisted_part_of_a_character_is_not_taken_for_the_stop_token(with_token):
    reply = answer(["It is ", "Orléans", ""], counted=4)
    assert not math.isnan(load_gate(with_token / "gate.json").probability(reply))


def test_an_answer_that_ends_at_a_stop_string_has_no_stop_token_to_lack():
    trace = live_trace(answer(["Paris", "\n", "More", ""], counted=4), stops=["\n"])
    assert score(trace).origin.ending.scores_stop_token(["\n"]) is None


def test_a_gate_that_did_not_record_the_stop_token_decides_as_before(with_token):
    fields = json.loads((with_token / "gate.json").read_bytes())
    del fields["holds_for"]["scores_stop_token"]
    assert not Gate(fields).defers(streamed(answer(UNLISTED)))


def test_apply_defers_stored_answers_for_the_stop_token(with_token, without_token, tmp_path):
    out = tmp_path / "out.csv"
    main(["apply", str(with_token / "gate.json"), str(without_token / "runs"), "--out", str(out)])
    assert out.read_text(encoding="utf-8-sig").count(REMEDY) == 150
