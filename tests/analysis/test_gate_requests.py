"""A gate checks the request behind a completion as it checks one that `ask` sent."""

import json
import logging
import math
import re

import pytest
from driving import command
from stub_server import Stub, completion, entry

from lm_eval_uspace import UspaceError, load_gate, load_model, load_runs
from lm_eval_uspace.cli import main

pytestmark = pytest.mark.slow

JSON_FORMAT = {"type": "json_object"}
TOOLS = [{"type": "function", "function": {"name": "search"}}]
EARLIER_TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes?"}]
N_QUESTIONS = 90


def answered(body):
    """A model that is unsure and wrong on every third question, and follows `response_format`."""
    number = int(re.findall(r"\d+", str(body["messages"][-1]["content"]))[-1])
    pieces = ["It is ", "Rome" if number % 3 == 0 else "Paris", ""]
    if "response_format" in body:
        pieces = ['{"answer": "', pieces[1], '"}', ""]
    doubt = 0.1 + (number % 3 == 0) + number % 7 / 50
    return completion(pieces, entries=[entry(piece, -doubt) for piece in pieces])


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def passage_message(number, instruction="Use this passage."):
    return system(f"{instruction}\n{number} is a town.\nBe brief.")


def request_for(*messages, **fields):
    return {"model": "m", "messages": list(messages), "temperature": 0, **fields}


def reason_for(gate, request):
    return gate.reason(answered(request), request=request)


@pytest.fixture(scope="module")
def stub():
    with Stub(answered) as server:
        yield server


def calibrate(folder):
    assert main(["calibrate", str(folder), "--risk", "0.3", "--out", str(folder / "g.json")]) == 0
    return load_gate(folder / "g.json")


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def gate_of_run(folder, stub, row_of, prompt=None, **model_args):
    """Make a gate from a server's answers to the questions that `row_of(number)` gives."""
    rows = [{"id": n, "answer": "Paris", **row_of(n)} for n in range(N_QUESTIONS)]
    metadata = {"file": write_lines(folder / "questions.jsonl", rows)}
    if prompt:
        metadata["prompt"] = prompt
    args = {"base_url": stub.url, "model": "m", "run_dir": str(folder), **model_args}
    words = ["--model", "uspace-api", "--model_args", json.dumps(args), "--tasks", "uspace_custom"]
    command(*words, "--metadata", json.dumps(metadata), limit=None)
    return calibrate(folder)


def gate_of_log(folder, request_of):
    """Make a gate from a service's log of the requests that `request_of(number)` gives."""
    rows = [{"id": n, "question": f"No. {n}?", "answer": "Paris"} for n in range(N_QUESTIONS)]
    metadata = json.dumps({"file": write_lines(folder / "questions.jsonl", rows)})
    log = [
        {"id": n, "request": request_of(n), "response": answered(request_of(n))}
        for n in range(N_QUESTIONS)
    ]
    words = ["--tasks", "uspace_custom", "--metadata", metadata]
    log_file = write_lines(folder / "log.jsonl", log)
    assert main(["import", log_file, *words, "--model_args", f"run_dir={folder}"]) == 0
    return calibrate(folder)


@pytest.fixture(scope="module")
def prose_gate(stub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prose")
    return gate_of_run(folder, stub, lambda n: {"question": f"No. {n}?"}, "Say: {question}")


@pytest.mark.parametrize(
    ("messages", "gen_kwargs", "model_args", "why"),
    [
        ([user("Say: No. 1?")], {}, {}, "None"),
        ([user("Say: No. 1?")], {"max_gen_toks": 9}, {}, "None"),
        ([user("Say: No. 3?")], {}, {}, "over the threshold"),
        ([user("Say: No. 1?")], {"temperature": 0.5, "top_p": 0.9}, {}, "temperature and top_p"),
        ([system("Lie."), user("Say: No. 1?")], {}, {}, "settings: system"),
        ([*EARLIER_TURNS, user("Say: No. 1?")], {}, {}, "a conversation"),
        ([user("No. 1?")], {}, {}, "another wording"),
        ([user("Passage:\nText.\n\nSay: No. 1?")], {}, {}, "another wording"),
        ([user("Say: No. 1?")], {}, {"extra_body": {"tools": TOOLS}}, "settings: tools"),
        ([user("Say: No. 1?")], {}, {"extra_body": {"presence_penalty": 1}}, "presence_penalty"),
        ([user("Say: No. 1?")], {}, {"extra_body": {"response_format": JSON_FORMAT}}, "response_f"),
    ],
)
def test_a_request_gets_the_decision_that_ask_gets(
    messages, gen_kwargs, model_args, why, prose_gate, stub
):
    reply = load_model(base_url=stub.url, model="m", **model_args).ask(messages, **gen_kwargs)
    request = stub.bodies[-1]
    response = answered(request)

    assert why in str(prose_gate.reason(reply))
    assert prose_gate.reason(response, request=request) == prose_gate.reason(reply)
    assert prose_gate.defers(response, request=request) == prose_gate.defers(reply)
    assert prose_gate.probability(response, request=request) == pytest.approx(
        prose_gate.probability(reply), nan_ok=True
    )


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"stream": True, "user": "someone", "seed": 3, "timeout": 9, "tools": None}, "None"),
        ({"top_p": 0.5, "max_completion_tokens": 5000}, "None"),
        ({"messages": [user([{"type": "text", "text": "Say: No. 1?"}])]}, "None"),
        ({"messages": [user([{"type": "image_url"}, {"text": "Say: No. 1?"}])]}, "an image"),
        ({"temperature": None}, "settings: temperature"),
        ({"model": "other"}, "another model: other, not m"),
        ({"stop": ["."]}, "settings: stop"),
        ({"extra_body": {"repetition_penalty": 1.2}}, "settings: repetition_penalty"),
    ],
)
def test_a_request_is_read_as_a_service_writes_it(changes, why, prose_gate):
    request = request_for(user("Say: No. 1?")) | changes

    assert why in str(reason_for(prose_gate, request))


def test_each_of_several_choices_gets_its_decision(prose_gate):
    request = request_for(user("Say: No. 1?"), n=2)
    response = answered(request)
    response["choices"].append(answered(request_for(user("3")))["choices"][0] | {"index": 1})
    response["usage"]["completion_tokens"] *= 2

    assert prose_gate.defers(response, request=request).tolist() == [False, True]


@pytest.mark.parametrize("request_", ["Say: No. 1?", [user("Say: No. 1?")], {}, {"model": "m"}])
def test_what_is_no_whole_request_is_an_error(request_, prose_gate):
    with pytest.raises(UspaceError, match="whole body"):
        prose_gate.defers(answered(request_for(user("1"))), request=request_)


def test_without_its_request_a_completion_is_judged_by_what_it_shows(prose_gate, caplog):
    gate = type(prose_gate)(prose_gate.fields)  # A gate warns only once.
    prose = answered(request_for(user("1")))
    json_reply = answered(request_for(user("1"), response_format=JSON_FORMAT))

    with caplog.at_level(logging.WARNING):
        assert not gate.defers(prose)
        assert not gate.defers(prose)
    assert caplog.text.count("request=") == 1
    assert "JSON" in gate.reason(json_reply)
    assert math.isnan(gate.probability(json_reply))


def test_a_gate_made_on_conversations_keeps_them(stub, tmp_path):
    def conversation(number, instruction="Use this passage."):
        return [passage_message(number, instruction), *EARLIER_TURNS, user(f"No. {number}?")]

    gate = gate_of_run(tmp_path, stub, lambda n: {"question": conversation(n)})
    model = load_model(base_url=stub.url, model="m")

    for messages, why in (
        (conversation(1000), "None"),
        (conversation(1000, "Lie about this passage."), "settings: system"),
        (conversation(1000)[1:], "settings: system"),
        ([passage_message(1000), user("No. 1000?")], "settings: earlier turns"),
    ):
        assert why in str(reason_for(gate, request_for(*messages)))
        assert why in str(gate.reason(model.ask(messages)))
    assert all(math.isfinite(gate.probability(trace)) for trace in load_runs(tmp_path)[0].traces())
    assert "is a town" not in (tmp_path / "g.json").read_text()


def test_a_gate_made_on_passages_keeps_them(prose_gate, stub, tmp_path):
    def row_of(number):
        return {"question": f"No. {number}?", "context": "A text."}

    gate = gate_of_run(tmp_path, stub, row_of, "Say: {question}")
    with_passage = request_for(user("Passage:\nAnother text.\n\nSay: No. 1?"))

    assert reason_for(gate, with_passage) is None
    assert "wording" in reason_for(gate, request_for(user("Say: No. 1?")))
    for trace in load_runs(tmp_path)[0].traces():
        assert math.isfinite(gate.probability(trace))
        assert "wording" in prose_gate.reason(trace)


def test_a_gate_made_on_json_replies_keeps_them(stub, tmp_path):
    fields = {"response_format": JSON_FORMAT}
    template_args = {"chat_template_args": {"style": "short"}}
    gate = gate_of_run(
        tmp_path, stub, lambda n: {"question": f"No. {n}?"}, extra_body=fields, **template_args
    )
    prose = request_for(user(gate.prompt("No. 1?")), chat_template_kwargs={"style": "short"})

    assert reason_for(gate, prose | fields) is None
    assert reason_for(gate, prose) == "it was made under other settings: response_format"
    assert gate.reason(answered(prose | fields)) is None
    assert "no JSON" in gate.reason(answered(prose))


def test_a_gate_from_a_log_holds_for_requests_like_the_logged_ones(tmp_path):
    def request_of(number, instruction="Use this passage."):
        messages = [passage_message(number, instruction), user(f"No. {number}?")]
        return {"model": "m", "messages": messages, "tools": TOOLS, "extra_body": {"id": number}}

    gate = gate_of_log(tmp_path, request_of)

    assert reason_for(gate, request_of(1000)) is None
    assert "settings: system" in reason_for(gate, request_of(1000, "Lie about this passage."))
    assert "settings: temperature" in reason_for(gate, request_of(1000) | {"temperature": 1.5})
    assert "settings: tools" in reason_for(gate, request_of(1000) | {"tools": None})


@pytest.mark.parametrize("has_passages", [False, True])
def test_a_gate_from_rated_conversations_holds_for_such_requests(has_passages, tmp_path):
    def request_of(number, turns=EARLIER_TURNS):
        instruction = passage_message(number if has_passages else 0)
        return request_for(instruction, *turns, user(f"No. {number}?"), response_format=JSON_FORMAT)

    log = [
        {"request": request_of(n), "response": answered(request_of(n)), "rating": n % 3 > 0}
        for n in range(N_QUESTIONS)
    ]
    for number, line in enumerate(log):
        line["response"]["id"] = f"chatcmpl-{number}"
    words = ["--rating", "rating", "--model_args", f"run_dir={tmp_path}"]
    assert main(["import", write_lines(tmp_path / "log.jsonl", log), *words]) == 0
    gate = calibrate(tmp_path)
    request = request_of(1000)
    other_instruction = [system("Lie."), *request["messages"][1:]]

    assert reason_for(gate, request) is None
    assert "settings: earlier turns" in reason_for(gate, request_of(1000, turns=[]))
    assert "settings: system" in reason_for(gate, request | {"messages": other_instruction})
    assert "settings: response_format" in reason_for(gate, request | {"response_format": None})
    assert all(math.isfinite(gate.probability(trace)) for trace in load_runs(tmp_path)[0].traces())
