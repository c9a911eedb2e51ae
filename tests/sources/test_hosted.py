"""Hosted reasoning models, as stubs that follow what their users report."""

import json
import re
from math import nan

import pytest
from driving import command, traces_by_id
from made_runs import Report, write_table
from sources.test_files import write_lines
from sources.test_server import NLL, THOUGHT, ask, trace_of
from sources.test_server_settings import generation, like, scaled
from stub_server import Stub, chunks_of, completion, entry, event_stream

from lm_eval_uspace import UspaceError, join_chunks, load_gate, load_model, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.scores.compute import absent_score_reasons
from lm_eval_uspace.sources.server import ServerSource

OUT_OF_BUDGET = {
    "error": {
        "message": "Could not finish the message because max_tokens or model output limit was "
        "reached. Please try again with higher max_tokens."
    }
}
ALWAYS_TAKEN = {"model", "messages", "max_completion_tokens", "seed", "reasoning_effort"}
TAKEN_WITHOUT_THINKING = {"logprobs", "top_logprobs", "temperature", "top_p"}


def certain(word, top=1):
    return completion([word], entries=[entry(word, 0.0, top)])


def plain_answer(body):
    top = body.get("top_logprobs", 0)
    return completion(["True", "."], entries=[entry("True", -0.25, top), entry(".", -0.75, top)])


def reasoning_model(answer=plain_answer, *, max_top=5, thinking_tokens=100, default="medium"):
    """Return a stub's function that behaves as OpenAI's newer models do."""

    def respond(body):
        thinks = body.get("reasoning_effort", default) != "none"
        taken = ALWAYS_TAKEN if thinks else ALWAYS_TAKEN | TAKEN_WITHOUT_THINKING
        if set(body) - taken or body.get("top_logprobs", 0) > max_top:
            return 400, {"error": {"message": "Unsupported parameter or value."}}
        hidden = thinking_tokens if thinks else 0
        if body["max_completion_tokens"] < hidden + 4:
            return 400, OUT_OF_BUDGET
        reply = answer(body)
        if not body.get("logprobs"):
            reply["choices"][0]["logprobs"] = None
        reply["usage"]["completion_tokens"] += hidden
        reply["usage"]["completion_tokens_details"] = {"reasoning_tokens": hidden}
        return reply

    return respond


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_top", "thinking_tokens"),
    [(5, 100), (1, 100), (19, 2000), (0, 100), (5, 0)],  # With 0, no easy question is thought on.
)
def test_without_thinking_the_log_probabilities_and_temperature_are_kept(max_top, thinking_tokens):
    with like(reasoning_model(max_top=max_top, thinking_tokens=thinking_tokens)) as stub:
        model = load_model(base_url=stub.url, model="m", thinking=False)
        reply = model.ask("Where?", temperature=0.5)
    (body,) = stub.bodies
    assert body["reasoning_effort"] == "none"
    assert body["temperature"] == 0.5
    assert body.get("top_logprobs", 0) == max_top
    assert reply.scores.keys() == {"length", "msp", *NLL}
    assert reply.scores["mean_nll"] == 0.5
    assert "20 most likely" in absent_score_reasons(reply.trace)["deepconf"]


def test_thinking_is_switched_on_though_that_costs_the_log_probabilities():
    with like(reasoning_model(default="none")) as stub:
        reply = load_model(base_url=stub.url, model="m", thinking=True).ask("Where?")
    assert reply.status == "scored"
    assert reply.scores == {"length": 102}


def test_scaled_values_are_noticed_under_the_switch():
    with like(reasoning_model(scaled)) as stub:
        model = load_model(base_url=stub.url, model="m", thinking=False)
        reply = model.ask("Where?", temperature=0.5)
    assert "scales" in absent_score_reasons(reply.trace)["mean_nll"]


@pytest.mark.parametrize(("stated_thinking", "has_scores"), [(0, True), (None, False)])
def test_tokens_that_frame_a_message_need_no_entry(stated_thinking, has_scores):
    reply = completion(["Paris"], used=4)
    reply["usage"]["completion_tokens_details"] = {"reasoning_tokens": stated_thinking}
    assert score(reply)["length"] == 4
    assert ("mean_nll" in score(reply)) == has_scores


@pytest.mark.parametrize(
    ("entries", "has_scores"),
    [
        ([entry("Paris", 0.0, 1)], True),
        ([entry("Par", 0.0, 1), entry("is", -0.0, 1)], True),
        ([entry("Paris", 0.0, 0)], False),
        ([entry("Par", 0.0, 1), entry("is", -9999.0, 1)], False),
        ([entry(" Paris", 0.0, 1)] * 100, False),
    ],
)
def test_zeros_count_where_the_top_list_shows_a_certain_token(entries, has_scores):
    scores = score(completion([listed["token"] for listed in entries], entries=entries))
    expected = {"msp": -1, **dict.fromkeys(NLL, 0)} if has_scores else {}
    assert scores == {"length": len(entries), **expected}


@pytest.mark.parametrize(
    ("top_logprobs", "probed", "has_scores"),
    [(0, plain_answer, True), (20, plain_answer, False), (0, lambda _: certain("No", 0), False)],
)
def test_zeros_without_a_top_list_count_if_the_server_gives_real_values(
    top_logprobs, probed, has_scores
):
    with Stub(lambda _: certain("Paris", top=0), probed) as stub:
        reply = load_model(base_url=stub.url, model="m", top_logprobs=top_logprobs).ask("Where?")
    assert reply.scores.get("mean_nll") == (0 if has_scores else None)


def certain_unless_wrong(body):
    number = int(re.search(r"\d+", body["messages"][-1]["content"] + " 1")[0])
    if number % 3:
        return certain("Paris")
    return completion(["Rome"], entries=[entry("Rome", -1 - number / 1000, body["top_logprobs"])])


@pytest.mark.slow
@pytest.mark.parametrize("max_top", [5, 20])
def test_a_gate_is_made_from_certain_answers_and_keeps_them(max_top, tmp_path):
    questions = {"id": range(180), "question": [f"Where is no. {n}?" for n in range(180)]}
    write_table(tmp_path / "q.csv", {**questions, "answer": ["Paris"] * 180})
    metadata = json.dumps({"file": str(tmp_path / "q.csv")})
    gate_file = str(tmp_path / "gate.json")
    with Stub(
        reasoning_model(certain_unless_wrong, max_top=max_top), reasoning_model(max_top=max_top)
    ) as stub:
        args = f"base_url={stub.url},model=m,thinking=False,run_dir={tmp_path / 'runs'}"
        words = ["--model", "uspace-api", "--model_args", args, "--metadata", metadata]
        results = command(*words, "--tasks", "uspace_custom", limit=None)
        assert main(["calibrate", str(tmp_path / "runs"), "--risk", "0.1", "--out", gate_file]) == 0
        gate = load_gate(gate_file)
        model = load_model(base_url=stub.url, model="m", thinking=False)
        assert gate.reason(model.ask(gate.prompt("Where is no. 1000?"))) is None
        assert gate.defers(model.ask(gate.prompt("Where is no. 999?")))
    assert results["results"]["uspace_custom"]["auroc,mean_nll"] == 1
    assert gate.reason(certain("Paris")) is None
    request = stub.bodies[-1]
    assert gate.reason(certain("Paris"), request=request) is None
    assert gate.defers(certain("Paris", top=0), request=request)
    assert gate.reason(certain("Paris", top=0), request=request | {"top_logprobs": 0}) is None


def test_a_budget_that_ends_inside_the_thinking_is_a_truncation_in_ask():
    with like(reasoning_model()) as stub:
        model = load_model(base_url=stub.url, model="m")
        cut = model.ask("Where?", max_gen_toks=50)
        whole = model.ask("Where?")
    assert cut.status == "truncated"
    assert cut.scores == {"length": 50}
    assert whole.status == "scored"
    assert "seed" in stub.bodies[0]  # The probe took no such error for a refused field.


@pytest.mark.slow
def test_such_a_truncation_in_a_run_is_stored_and_takes_no_score_from_the_others(tmp_path):
    def answer(body):
        return (400, OUT_OF_BUDGET) if body == stub.bodies[0] else completion()

    with Stub(answer) as stub:
        for _ in range(2):
            ask(stub, tmp_path, gen_kwargs="max_gen_toks=50")
    report = Report(tmp_path / "report", tmp_path)
    (row,) = report.rows("items", status="truncated")
    assert len(stub.bodies) == 6
    assert float(row["length"]) == 50
    assert "There is no MSP" not in report.text


@pytest.mark.slow
@pytest.mark.parametrize("has_input", [True, False])
def test_such_a_truncation_in_a_batch_belongs_to_its_run(has_input, tmp_path):
    responses = [
        {"status_code": 200, "body": completion()},
        {"status_code": 400, "body": OUT_OF_BUDGET},
    ]
    folder = tmp_path / "batch"
    folder.mkdir()
    outputs = [{"custom_id": f"q{n}", "response": sent} for n, sent in enumerate(responses)]
    files = [write_lines(folder / "out.jsonl", outputs)]
    if has_input:
        body = {"messages": [{"role": "user", "content": "Where?"}], "max_completion_tokens": 50}
        inputs = [{"custom_id": f"q{n}", "body": body} for n in range(2)]
        files.append(write_lines(folder / "in.jsonl", inputs))
    assert main(["import", *map(str, files), "--model_args", f"run_dir={tmp_path / 'runs'}"]) == 0
    traces = traces_by_id(tmp_path / "runs")
    assert len(load_runs(tmp_path / "runs")) == 1
    assert traces["q1"].failure_status == "truncated"
    (row,) = Report(tmp_path / "report", tmp_path / "runs").rows("items", id="q1")
    assert float(row["length"] or "nan") == pytest.approx(50 if has_input else nan, nan_ok=True)


def test_follow_ups_get_a_budget_and_a_switch_that_the_server_takes():
    with like(reasoning_model()) as stub:
        source = ServerSource(base_url=stub.url, model="m", thinking=False)
        assert source.follow_ups.word_logprobs(
            source.setup({}), ["Is it?"], "True", normally_thinks=False
        ) == [-0.25]
        source = ServerSource(base_url=stub.url, model="m")
        assert source.follow_ups.short_responses(
            source.setup({}), [["Sure?"]], 24, normally_thinks=True
        ) == ["True."]


@pytest.mark.slow
def test_a_run_whose_probe_dropped_the_log_probabilities_resumes_as_it_began(tmp_path):
    def without_log_probabilities(body):
        if body.keys() & TAKEN_WITHOUT_THINKING:
            return 400, {}
        return reasoning_model()(body)

    with like(without_log_probabilities) as stub:
        ask(stub, tmp_path, limit=2, thinking=False)
    (manifest_file,) = tmp_path.glob("*/manifest.json")
    manifest = json.loads(manifest_file.read_text())
    del manifest["server"]["traits"]["max_top_logprobs"]  # Release 0.3 did not know it.
    manifest_file.write_text(json.dumps(manifest))
    with like(reasoning_model()) as stub:
        ask(stub, tmp_path, limit=3, thinking=False)
    assert len(load_runs(tmp_path)) == 1
    assert len(stub.bodies) == 1
    assert "temperature" in generation(tmp_path).servers_own


def streams_long_answers(reply, *, knows_options=True):
    """Return a stub's function that behaves as Fireworks does."""

    def respond(body):
        if body["max_tokens"] > 4096 and not body.get("stream"):
            return 400, {"error": "Requests with max_tokens > 4096 must have stream=true"}
        if "stream_options" in body and not knows_options:
            return 422, {"error": "Extra inputs are not permitted: stream_options"}
        return reply

    return respond


@pytest.mark.parametrize(
    ("reply", "knows_options"),
    [
        (completion(["It", "\u2028 is", " Łódź", ""]), True),
        (completion(), False),
        (completion(entries=[]), True),
        (completion(THOUGHT, reasoning_content="No.", content="Rome\n\nMore"), True),
        (completion(THOUGHT[:3], finish="length"), True),
    ],
)
def test_a_server_that_must_stream_gives_the_same_replies(reply, knows_options):
    with like(streams_long_answers(reply, knows_options=knows_options)) as stub:
        model = load_model(base_url=stub.url, model="m")
        whole = model.ask("Where?", max_gen_toks=4096)
        streamed = model.ask("Where?", max_gen_toks=8192)
        stub.bodies.clear()
        model.ask("Why?", max_gen_toks=8192)
    assert len(stub.bodies) == 1
    assert streamed.status == whole.status
    assert streamed.answer == whole.answer
    assert streamed.trace.pieces() == whole.trace.pieces()
    assert streamed.scores == pytest.approx(dict(whole.scores), nan_ok=True)


def test_extra_body_can_ask_for_streams():
    with Stub() as stub:
        reply = load_model(base_url=stub.url, model="m", extra_body={"stream": True}).ask("Where?")
    assert stub.bodies[0]["stream_options"] == {"include_usage": True}
    assert reply.scores == score(completion())


@pytest.mark.parametrize(
    "stream",
    [
        event_stream(chunks_of(completion())[:3]),
        event_stream(chunks_of(completion()))[:400],
        event_stream([*chunks_of(completion()), {"error": {"message": "overloaded"}}]),
        b"<html>",
    ],
)
def test_a_stream_that_breaks_off_is_no_answer(stream):
    with Stub(streams_long_answers(stream)) as stub:
        model = load_model(base_url=stub.url, model="m")
        with pytest.raises(UspaceError, match="1 of 1 answers are missing"):
            model.ask("Where?", max_gen_toks=8192)


def test_joined_chunks_have_the_token_ids_and_an_unfinished_stream_is_missing():
    chunks = chunks_of(completion())
    for token_id, chunk in enumerate(chunks[1:5]):
        chunk["choices"][0]["token_ids"] = [token_id]
    assert trace_of(join_chunks(chunks)).token_ids.tolist() == [0, 1, 2, 3]
    assert score(join_chunks(chunks[:3])).status == "missing"
    assert score(join_chunks([])).status == "missing"
    with pytest.raises(UspaceError, match="not their texts"):
        join_chunks(["It", " is"])
