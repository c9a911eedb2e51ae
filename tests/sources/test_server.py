"""`uspace-api` against a stub. test_real_servers.py has real ones."""

import json
import logging
import math
import signal
import subprocess
import sys
import threading
import time
import zlib

import numpy as np
import plain
import pytest
import tiny
from driving import command, traces_by_id
from harness.test_stock_tasks import PICK, SAY, Bench
from made_runs import Report
from places import TESTS
from stub_server import Stub, completion, entropy, entry

from lm_eval_uspace import UspaceError, grade, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.scores.compute import absent_score_reasons
from lm_eval_uspace.sources.chat.parsing import read_completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.store.request_settings import NEUTRAL_SAMPLING_VALUES
from lm_eval_uspace.store.stored_scores import stored_scores

NLL = {"mean_nll", "sum_nll", "answer_nll"}
DEEPCONF = {"deepconf", "deepconf_tail", "deepconf_lowest", "deepconf_bottom10", "top_entropy"}
THOUGHT = ["<think>", "No", ".\n\n", "</think>", "\n\n", "Rome", "\n\n", "More", ""]


def trace_of(reply, stops=(), **reading):
    item = Item("1", "short", "?", "?", "Rome")
    return CompletionReader(**reading).trace(read_completion(reply), "t", 0, item, stops)


def test_the_scores_follow_from_the_numbers_and_a_21st_entry_is_left_out():
    entries = [entry("a", -0.2), entry("b", -1.0)]
    top = [[candidate["logprob"] for candidate in listed["top_logprobs"]] for listed in entries]
    entries[1]["top_logprobs"].insert(0, {"token": "rare", "logprob": -40.0})
    entries[1]["logprob"] = -40.0
    scores = score(trace_of(completion("ab", entries=entries)))
    assert scores.keys() == {"length", "msp", *NLL, *DEEPCONF}
    expected = (2, -math.exp(-0.2), 20.1, np.mean(top), np.mean([entropy(row) for row in top]))
    names = ("length", "msp", "mean_nll", "deepconf", "top_entropy")
    assert [scores[name] for name in names] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("reply", "names", "why"),
    [
        (completion(entries=[]), set(), "no log-probabilities"),
        (completion(used=90), set(), "fewer tokens"),
        (completion("ab", entries=[entry("a", 0.0, 0), entry("b", 0.0, 0)]), set(), "zeros"),
        (completion("ab", entries=[entry("a", 0.0), entry("b", 0.0)]), set(), "zeros"),
        (completion("ab", entries=[entry("a"), entry("b", 0.0, 0)]), set(), "zeros"),
        (
            completion("ab", entries=[entry("a"), {**entry("b"), "logprob": -9999.0}]),
            {"msp", *DEEPCONF},
            "-9999",
        ),
        (
            completion("ab", entries=[{**entry("a"), "logprob": None}, entry("b")]),
            DEEPCONF,
            "-9999",
        ),
        (completion("ab", entries=[entry("a"), entry("b", top=5)]), {"msp", *NLL}, "20 most"),
    ],
)
def test_numbers_that_are_not_whole_give_no_score(reply, names, why):
    trace = trace_of(reply)
    assert score(trace).keys() == {"length", *names}
    assert score(trace)["length"] == reply["usage"]["completion_tokens"]
    assert why in " ".join(absent_score_reasons(trace).values())


def test_one_certain_token_is_an_answer_and_its_zero_is_true():
    sure = {
        **entry("Rome", 0.0, 1),
        "top_logprobs": [{"token": "Rome", "logprob": 0.0}, {"token": "x", "logprob": -19.0}],
    }
    trace = trace_of(completion(["Rome"], entries=[sure]))
    assert trace.failure_status is None
    assert trace.answer == "Rome"
    assert score(trace)["mean_nll"] == 0


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", None])
@pytest.mark.parametrize("finish", ["stop", "length"])
def test_thinking_counts_and_stop_strings_fire_only_in_the_answer(field, finish):
    apart = {field: "No.", "content": "Rome\n\nMore"} if field else {}
    trace = trace_of(completion(THOUGHT, finish=finish, **apart), ["\n\n"])
    assert trace.failure_status is None
    assert trace.answer == "Rome"
    assert trace.thinking is True
    assert (score(trace)["length"], score(trace)["mean_nll"]) == pytest.approx((7, 0.4))


@pytest.mark.parametrize(
    ("reply", "reading", "status"),
    [
        (completion(THOUGHT[:3], finish="length"), {}, "truncated"),
        (completion(THOUGHT[:3]), {}, "no_marker"),
        (completion(THOUGHT[1:3]), {"thinking": True}, "no_marker"),
        (completion(THOUGHT[:3], reasoning="No.", content=None), {}, "no_marker"),
        (completion([*THOUGHT, "</think>"]), {}, "multi_marker"),
        (completion(["a", "|", "b"]), {"marker": "|"}, None),
        (completion(THOUGHT, reasoning=""), {}, None),
    ],
)
def test_statuses(reply, reading, status):
    assert trace_of(reply, **reading).failure_status == status


def test_hidden_thinking_counts_wherever_usage_has_it():
    for usage in ({"completion_tokens": 54}, {"completion_tokens": 4, "total_tokens": 63}):
        reply = completion()
        reply["usage"] |= {**usage, "completion_tokens_details": {"reasoning_tokens": 50}}
        assert score(trace_of(reply, thinking=True)) == {"length": 54}
    uncounted = trace_of(completion(reasoning="A long thought."))
    assert uncounted.failure_status == "missing"
    assert "length is unknown" in uncounted.problem


def ask(stub, folder, limit=6, gen_kwargs=None, **args):
    args = {"base_url": stub.url, "model": "m", "run_dir": str(folder), **args}
    more = ["--gen_kwargs", gen_kwargs] if gen_kwargs else []
    words = ["--model", "uspace-api", "--model_args", json.dumps(args), "--tasks", "uspace_demo"]
    return command(*words, *more, limit=limit)


@pytest.mark.slow
def test_a_run_resumes_and_never_pays_twice(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("OPENAI_BASE_URL", "not an address")
    caplog.set_level(logging.INFO)
    with Stub() as stub, Stub() as moved:
        results = ask(stub, tmp_path, gen_kwargs="until=END")
        ask(moved, tmp_path, limit=8, gen_kwargs="until=END")
        ask(moved, tmp_path / "", limit=8, gen_kwargs="max_gen_toks=50")
    assert len(stub.bodies) == 6
    assert len(moved.bodies) == 2
    assert stub.keys == {"Bearer sk-secret"}
    basic_fields = {
        "model",
        "messages",
        "logprobs",
        "top_logprobs",
        "max_tokens",
        "temperature",
        "top_p",
    }
    sent = {key for body in stub.bodies for key in body}
    assert sent == {*basic_fields, *NEUTRAL_SAMPLING_VALUES, "seed", "return_token_ids"}
    scores = {key[6:] for key in results["results"]["uspace_demo"] if key.startswith("auroc,")}
    assert scores == {"length", "msp", "mean_nll", "deepconf", "top_entropy"}
    assert "takes a replay" in caplog.text
    assert "has answers from" in caplog.text
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "sk-secret" not in json.dumps(results) + caplog.text
    assert b"sk-secret" not in stored
    report = Report(tmp_path / "report", load_runs(tmp_path)[0].path)
    assert "takes a replay" in report.text
    assert len(report.rows("answers")) == 8


def test_sampled_answers_are_not_kept_for_being_short(tmp_path):
    with Stub() as stub:
        for budget in (50, 60):
            ask(stub, tmp_path, gen_kwargs=f"temperature=1,max_gen_toks={budget}")
    assert len(stub.bodies) == 12
    assert len({body["seed"] for body in stub.bodies}) == 6


def test_requests_are_in_flight_together(tmp_path):
    together = threading.Barrier(4, timeout=20)
    with Stub(lambda _: together.wait() * 0 or completion()) as stub:
        ask(stub, tmp_path, limit=8, num_concurrent=4, max_retries=0)
    assert len(traces_by_id(tmp_path)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("fault", [429, 503, "slow"])
def test_passing_faults_are_retried(fault, tmp_path):
    def answer(body):
        if stub.bodies.count(body) > 1:
            return completion()
        return time.sleep(2) if fault == "slow" else (fault, {})

    with Stub(answer) as stub:
        ask(stub, tmp_path, timeout=1)
    assert len(traces_by_id(tmp_path)) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [(500, {}), (400, {}), (200, b"<html>"), completion(finish="abort")]
)
def test_an_item_that_keeps_failing_is_left_for_the_next_run(fault, tmp_path):
    with Stub(lambda body: fault if body == stub.bodies[0] else completion()) as stub:
        with pytest.raises(UspaceError, match="1 of 6 answers are missing"):
            ask(stub, tmp_path)
        assert len(traces_by_id(tmp_path)) == 5
        stub.answer, stub.bodies = lambda _: completion(), []
        ask(stub, tmp_path)
    assert len(stub.bodies) == 1
    assert len(traces_by_id(tmp_path)) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "fix"),
    [
        (401, "Check OPENAI_API_KEY"),
        (404, "Check model"),
        (307, "Redirects are not followed"),
        (400, "in a row"),
    ],
)
def test_a_fault_of_every_request_is_one_error(status, fix, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with Stub(lambda _: (status, {"error": "bad sk-secret"})) as stub:
        with pytest.raises(UspaceError, match=fix) as raised:
            ask(stub, tmp_path, limit=200, num_concurrent=2)
        assert "sk-secret" not in f"{raised.value}{caplog.text}"
        assert len(stub.bodies) < 20
    with pytest.raises(UspaceError, match="Cannot reach"):
        ask(stub, tmp_path, max_retries=0)


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        ({"base_url": None}, "no default"),
        ({"base_url": "http://me:pw@127.0.0.1/v1"}, "not contain a secret"),
        ({"model": None}, "model=NAME"),
        ({"api_key": "x"}, "set OPENAI_API_KEY"),
        ({"num_concurrent": 0}, "from 1"),
        ({"num_concurent": 2}, "Did you mean num_concurrent"),
        ({"block": 1}, "replay=WEIGHTS"),
        ({"think_budget": 5}, "Drop think_budget"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(args, fix, tmp_path):
    with Stub() as stub, pytest.raises(UspaceError, match=fix):
        ask(stub, tmp_path, **args)
    assert not stub.bodies


@pytest.mark.slow
def test_ctrl_c_loses_only_what_is_in_flight_and_no_model_library_is_ours(tmp_path):
    hanging, over = threading.Semaphore(0), threading.Event()

    def answer(_body):
        if len(stub.bodies) > 5:
            hanging.release()
            over.wait(60)
        return completion()

    code = (
        "import signal, sys, lm_eval_uspace.harness.model, lm_eval_uspace.harness.task\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from driving import command; command(*sys.argv[1:])"
    )
    with Stub(answer) as stub:
        args = f"base_url={stub.url},model=m,num_concurrent=1,run_dir={tmp_path}"
        words = ["--model", "uspace-api", "--model_args", args, "--tasks", "uspace_demo"]
        with subprocess.Popen([sys.executable, "-c", code, *words], cwd=TESTS) as child:
            try:
                assert hanging.acquire(timeout=100)
                child.send_signal(signal.SIGINT)
                assert child.wait(30) != 0
            finally:
                child.kill()
        over.set()
        command(*words)
    assert len(stub.bodies) == 13
    assert len(traces_by_id(tmp_path)) == 12


@pytest.mark.parametrize("flags", [[], ["--apply_chat_template", "--num_fewshot", 1]])
def test_a_stock_task_is_recorded_and_one_of_choices_is_refused(flags, tmp_path):
    bench = Bench(tmp_path)
    say, pick = bench.task("say", **SAY), bench.task("pick", **PICK)
    with Stub(lambda body: completion([" A" if body["seed"] % 2 else " B", "\n", "x"])) as stub:
        args = f"base_url={stub.url},model=m,run_dir={tmp_path / 'runs'}"
        words = ["--model", "uspace-api", "--model_args", args, "--include_path", tmp_path, *flags]
        results = command(*words, "--tasks", say)
        with pytest.raises(UspaceError, match="no likelihood"):
            command(*words, "--tasks", pick)
    assert "auroc,mean_nll" in results["results"]["say"]
    assert {len(body["messages"]) for body in stub.bodies} == {3 if flags else 1}
    assert Report(tmp_path / "report", tmp_path / "runs").rows("metrics", score="top_entropy")


def served(model, ids="id", system=(), noise=0, miscount=0):
    """A server on these weights, as llama.cpp (`id`), vLLM (`token_ids`) or a proxy gives them."""
    words, lock = tiny.tokenizer(), threading.Lock()

    def answer(body):
        text = words.apply_chat_template(
            [*system, *body["messages"]], tokenize=False, add_generation_prompt=True
        )
        prompt, rng = (
            words.encode(text, add_special_tokens=False),
            np.random.default_rng(body["seed"]),
        )
        pieces = [*rng.choice(tiny.THOUGHTS, 9), "</think>", rng.choice(tiny.ANSWERS), "<eos>"]
        tokens = words.convert_tokens_to_ids(pieces)
        with lock:
            logprobs = plain.forward(model, 1, prompt, tokens)[0]
        entries = [
            entry(str(p), row[t] - noise) | ({"id": t} if ids == "id" else {})
            for p, t, row in zip(pieces, tokens, logprobs, strict=True)
        ]
        reply = completion(
            pieces, entries=entries, reasoning="".join(pieces[:9]), content=pieces[10]
        )
        reply["usage"]["prompt_tokens"] = len(prompt) + miscount
        if ids == "token_ids":
            reply["choices"][0]["token_ids"], reply["prompt_token_ids"] = tokens, prompt
        return reply

    return answer


@pytest.mark.slow
@pytest.mark.parametrize("ids", ["id", "token_ids", None])
def test_a_replay_adds_the_rest_to_replies_that_are_paid_for(ids, random_thinker, tmp_path):
    model = tiny.random_model()
    with Stub(served(model, ids)) as stub:
        before = ask(stub, tmp_path, limit=10)["config"]["uspace_runs"][0]["folder"]
        results = ask(stub, tmp_path, limit=12, replay=random_thinker)
    (run,) = load_runs(results["config"]["uspace_runs"][0]["folder"])
    assert len(stub.bodies) == 12
    assert "auroc,ulens" in results["results"]["uspace_demo"]
    traces = traces_by_id(run.path)
    for item_id, bare in traces_by_id(before).items():
        trace = traces[item_id]
        plain.assert_trace_matches(trace, model, run.block, run.basis)
        assert trace.answer == bare.answer
        assert trace.readout == 9
        assert trace.retokenised == (ids is None)
        for name in ("length", "mean_nll", "top_entropy"):
            assert score(trace)[name] == pytest.approx(score(bare)[name], abs=1e-4)
    assert main(["score", str(run.path), "--add", "p_true", "--limit", "2"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"seed": 1}, "other or quantised weights"),
        # As much as another system prompt moved those of SmolLM2-135M-Instruct.
        ({"noise": 0.04, "miscount": -9}, r"The server counts \d+ tokens in the prompt of item"),
        ({"system": [{"role": "system", "content": "Be brief."}]}, "another chat template"),
        (
            {"system": [{"role": "system", "content": "Be brief."}], "ids": "token_ids"},
            "another template",
        ),
    ],
)
def test_other_weights_or_another_template_stop_the_replay_early(
    answer, cause, random_thinker, tmp_path
):
    with Stub(served(tiny.random_model(seed=answer.pop("seed", 0)), **answer)) as stub:
        with pytest.raises(UspaceError, match=cause):
            ask(stub, tmp_path, limit=40, replay=random_thinker)
        assert len(stub.bodies) == 8
        assert not traces_by_id(tmp_path)
        ask(stub, tmp_path, limit=8)
    assert len(stub.bodies) == 8


@pytest.mark.parametrize(("noise", "miscount"), [(0.04, 0), (0.01, 5)])
def test_rounding_or_an_estimated_count_alone_does_not_stop_the_replay(
    noise, miscount, random_thinker, tmp_path, caplog
):
    with Stub(served(tiny.random_model(), noise=noise, miscount=miscount)) as stub:
        ask(stub, tmp_path, limit=4, replay=random_thinker)
    assert len(traces_by_id(tmp_path)) == 4
    assert ("count different numbers of prompt tokens" in caplog.text) == bool(miscount)


def test_baselines_and_the_judge_use_the_server(tmp_path, capsys):
    def answer(body):
        asked = body["messages"][-1]["content"]
        if "Reference answer" in asked:
            return completion(["<think>", "No", "</think>", "Yes."])
        if "True or False" in asked:
            return completion(["True"], entries=[entry("True", -0.25)], finish="length")
        return completion(
            ["The answer is (", "AB"[zlib.crc32(str(body["seed"]).encode()) % 2], ")"]
        )

    rows = [{"question": f"No. {i}?", "options": ["x", "y"], "answer": "A"} for i in range(3)]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Stub(answer) as stub:
        args = f"base_url={stub.url},model=m,run_dir={tmp_path / 'runs'}"
        metadata = json.dumps({"file": str(tmp_path / "q.jsonl")})
        command(
            "--model",
            "uspace-api",
            "--model_args",
            args,
            "--tasks",
            "uspace_custom",
            "--metadata",
            metadata,
        )
        words = [
            "score",
            str(tmp_path / "runs"),
            "--add",
            "p_true,semantic_entropy",
            "--samples",
            "6",
        ]
        assert main(words) == 1
        assert "base_url=URL" in capsys.readouterr().err
        assert main([*words[:2], "--add", "tokur"]) == 1
        assert "replay=" in capsys.readouterr().err
        for _ in range(2):
            assert main([*words, "--model_args", f"base_url={stub.url}"]) == 0
        assert len(stub.bodies) == 3 + 3 + 18
        assert stub.bodies[-1]["temperature"] == 1
        judge = f"base_url={stub.url},model=m"
        assert grade(
            "triviaqa", "The city of light.", gold="Paris", rule="judge", judge=judge
        ).correct
    p_true, entropies = (
        stored.records().values()
        for stored in stored_scores(load_runs(tmp_path / "runs")[0].cells()[0])
    )
    assert [record["values"]["p_true"] for record in p_true] == [0.25] * 3
    assert (
        0 < max(record["values"]["semantic_entropy"] for record in entropies) <= math.log(2) + 1e-9
    )
