"""A server is a model like any other: it has `ask`, and `uspace check` tries it."""

import math

import pytest
import tiny
from sources.test_server import served
from stub_server import Stub, completion

from lm_eval_uspace import UspaceError, load_model
from lm_eval_uspace.cli import main


def test_ask_gives_the_scores_of_the_replies_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]
    chat = [{"role": role, "content": text} for role, text in turns]
    with Stub(lambda body: completion([body["messages"][-1]["content"], ""])) as stub:
        model = load_model(base_url=stub.url, model="m")
        replies = model.ask(["Who?", chat, chat[:2]], max_gen_toks=7)
        assert chat in [body["messages"] for body in stub.bodies]
        assert stub.bodies[0]["max_tokens"] == 7
        stub.answer = lambda _: (400, {})
        with pytest.raises(UspaceError, match="1 of 1 answers are missing .status 400"):
            model.ask("Who?")
    assert [(reply.answer, reply.status) for reply in replies] == [
        (t, "scored") for t in ("Who?", "Why?", "Hi")
    ]
    assert replies[0].scores["mean_nll"] == pytest.approx(0.15)
    assert "Who?" in replies[0]._repr_html_()
    assert model.basis is None
    assert model.block is None
    assert not list(tmp_path.iterdir())


def test_ask_with_a_replay_has_the_lens(random_thinker):
    with Stub(served(tiny.random_model())) as stub:
        model = load_model(base_url=stub.url, model="m", replay=random_thinker)
        assert math.isfinite(model.ask("Why?", max_gen_toks=20).scores["ulens"])
    assert model.basis.shape == (32, 4)


def test_check_tries_a_server(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with Stub() as stub:
        words = ["check", "--model", "uspace-api", "--model_args"]
        assert main([*words, f"base_url={stub.url},model=m", "--run", "--limit", "3"]) == 0
        output = capsys.readouterr().out
        assert "3 scored" in output
        assert "takes a replay" in output
        assert not list(tmp_path.iterdir())
        stub.answer = lambda _: (401, {})
        assert main([*words, f"base_url={stub.url}", "m", "--run"]) == 1


def test_ask_gives_back_every_reply_that_was_paid_for():
    def answer(body):
        number = int(body["messages"][-1]["content"])
        return (500, {}) if number == 3 else completion(finish="length") | {"provider": f"{number}"}

    with Stub(answer) as stub:
        replies = load_model(base_url=stub.url, model="m").ask([*map(str, range(30))])
    assert [reply.status for reply in replies] == ["truncated"] * 3 + ["missing"] + [
        "truncated"
    ] * 26
    assert replies[7].trace.origin.served_model == "m (7)"


def test_ask_keeps_the_earlier_replies_when_the_server_stops_serving():
    with Stub(lambda _: (404, {}) if len(stub.bodies) > 5 else completion()) as stub:
        model = load_model(base_url=stub.url, model="m", num_concurrent=1)
        replies = model.ask([*map(str, range(8))])
    assert [reply.status for reply in replies] == ["scored"] * 5 + ["missing"] * 3
