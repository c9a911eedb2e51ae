"""`aask` for asyncio, and `response_format` in `ask`."""

import asyncio
import threading

import pytest
from sources.test_server import ask
from stub_server import Stub, completion

from lm_eval_uspace import UspaceError, load_model, load_runs

JSON_FORMAT = {"type": "json_object"}


def ask_together(model, prompts, **options):
    async def gather():
        return await asyncio.gather(*(model.aask(prompt, **options) for prompt in prompts))

    return asyncio.run(gather())


def test_calls_are_in_flight_together_and_the_server_is_probed_once():
    prompts = [f"No. {number}?" for number in range(40)]
    together = threading.Barrier(len(prompts), timeout=60)

    def answer(body):
        together.wait()
        return completion([body["messages"][-1]["content"], ""])

    with Stub(answer) as stub:
        model = load_model(base_url=stub.url, model="m", num_concurrent=40, max_retries=0)
        replies = ask_together(model, prompts)
    assert [reply.answer for reply in replies] == prompts
    assert len(stub.probes) < 10


def test_the_loop_runs_while_a_call_waits_and_errors_reach_the_caller():
    has_arrived, may_answer = threading.Event(), threading.Event()

    def answer(_body):
        has_arrived.set()
        return completion() if may_answer.wait(60) else (400, {})

    async def service(model):
        call = asyncio.create_task(model.aask(["Who?", "Why?"]))
        while not has_arrived.is_set():
            await asyncio.sleep(0.001)
        may_answer.set()
        with pytest.raises(UspaceError, match="the keywords of ask"):
            await model.aask("Who?", temprature=1)
        return await call

    with Stub(answer) as stub:
        replies = asyncio.run(service(load_model(base_url=stub.url, model="m")))
    assert [reply.status for reply in replies] == ["scored", "scored"]


@pytest.mark.slow
def test_local_weights_give_the_answers_of_ask(random_thinker):
    model = load_model(random_thinker, lens="off")
    prompts = ["Who?", "Why?", "Where?"]
    replies = ask_together(model, prompts, max_gen_toks=6, seed=3)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = model.ask(prompt, max_gen_toks=6, seed=3)
        assert reply.trace.text == expected.trace.text
        assert reply.scores["mean_nll"] == expected.scores["mean_nll"]
    with pytest.raises(UspaceError, match="Only a server"):
        model.ask("Who?", response_format=JSON_FORMAT)


def test_a_format_is_sent_with_its_own_call_only():
    with Stub() as stub:
        model = load_model(base_url=stub.url, model="m")
        ask_together(model, ["Who?"], response_format=JSON_FORMAT)
        plain = model.ask("Who?")
        as_text = model.ask("Who?", response_format={"type": "text"})
        with pytest.raises(UspaceError, match="give a dict"):
            model.ask("Who?", response_format="json")
        model = load_model(base_url=stub.url, model="m", extra_body={"response_format": None})
        with pytest.raises(UspaceError, match="extra_body sets response_format"):
            model.ask("Who?", response_format=JSON_FORMAT)
    assert [body.get("response_format") for body in stub.bodies] == [JSON_FORMAT, None, None]
    assert as_text.trace.origin == plain.trace.origin


@pytest.mark.slow
def test_a_format_is_recorded_as_a_run_records_it(tmp_path):
    with Stub() as stub:
        ask(stub, tmp_path, limit=1, extra_body={"response_format": JSON_FORMAT})
        reply = load_model(base_url=stub.url, model="m").ask("Who?", response_format=JSON_FORMAT)
    (run,) = load_runs(tmp_path)
    assert reply.trace.origin.settings.engine.to_json() == run.settings.engine.to_json()
