"""A server run's settings are those that were really applied, and its answers are one model's."""

import itertools
import json
import logging

import pytest
import tiny
from driving import command, traces_by_id
from made_runs import Report
from sources.test_server import THOUGHT, ask, served
from stub_server import Stub, completion, entry

from lm_eval_uspace import UspaceError, load_model, load_runs, score
from lm_eval_uspace.analysis.gate_conditions import GateConditions
from lm_eval_uspace.cli import main
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.server import ServerSource
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.request_settings import NEUTRAL_SAMPLING_VALUES


def like(answer):
    """A server that answers the probes as it does the items."""
    return Stub(answer, answer)


def generation(folder):
    return load_runs(folder)[0].settings.generation


def test_a_strict_host_gets_only_what_it_takes_and_the_rest_is_recorded(tmp_path, capsys):
    known = {"model", "messages", "max_completion_tokens", "seed", "frequency_penalty"}

    def answer(body):
        return completion(entries=[]) if set(body) <= known else (400, {"error": "unknown field"})

    with like(answer) as stub:
        ask(stub, tmp_path)
        ask(stub, tmp_path, gen_kwargs="max_gen_toks=50")
        assert (
            main(["check", "--model", "uspace-api", "--model_args", f"base_url={stub.url}", "m"])
            == 0
        )
    assert len(stub.bodies) == 12
    assert all(set(body) == known for body in stub.bodies)
    recorded = generation(tmp_path)
    assert {"temperature", "top_k", "repetition_penalty"} <= set(recorded.servers_own)
    assert not recorded.is_greedy
    assert "frequency_penalty" not in recorded.servers_own
    output = capsys.readouterr().out
    assert "as max_completion_tokens" in output
    assert "gave no log-probabilities" in output
    assert "the server's own temperature" in Report(tmp_path / "report", tmp_path).text


def test_neutral_values_are_sent_and_a_finished_run_needs_no_server(tmp_path):
    with Stub() as stub:
        ask(stub, tmp_path, gen_kwargs="temperature=0.7,top_k=20")
    assert all(
        body.items() >= {**NEUTRAL_SAMPLING_VALUES, "top_k": 20}.items() for body in stub.bodies
    )
    assert len(stub.probes) <= 6
    assert generation(tmp_path).servers_own is None
    ask(stub, tmp_path, gen_kwargs="temperature=0.7,top_k=20")


def test_answers_are_not_repeatable_where_temperature_is_ignored(tmp_path):
    numbers = itertools.count()
    with like(lambda _: completion([f"No. {next(numbers)}", ""])) as stub:
        for budget in (50, 60):
            ask(stub, tmp_path, gen_kwargs=f"max_gen_toks={budget}")
    assert len(stub.bodies) == 12
    assert not generation(tmp_path).is_greedy


@pytest.mark.parametrize(
    "is_on",
    [
        lambda body: body.get("chat_template_kwargs", {}).get("enable_thinking"),
        lambda body: body.get("chat_template_kwargs", {}).get("thinking"),
        lambda body: body.get("reasoning_effort") == "high",
        lambda body: body.get("thinking") == {"type": "enabled"},
    ],
)
def test_thinking_is_asked_for_in_the_servers_own_way(is_on, tmp_path):
    with like(lambda body: completion(THOUGHT) if is_on(body) else completion()) as stub:
        ask(stub, tmp_path, thinking=True)
    assert all(t.thinking and not t.failure_status for t in traces_by_id(tmp_path).values())


def test_a_server_that_thinks_gets_a_thinking_models_defaults(tmp_path):
    with like(lambda _: completion(THOUGHT)) as stub:
        ask(stub, tmp_path)
    assert {(b["temperature"], b["top_p"]) for b in stub.bodies} == {(0.6, 0.95)}
    assert min(body["max_tokens"] for body in stub.bodies) >= 8192


def scaled(body):
    first = entry("It")
    for candidate in (first, *first["top_logprobs"]):
        candidate["logprob"] /= body.get("temperature") or 1
    return completion(["It", ""], entries=[first, entry("")])


@pytest.mark.parametrize(("temperature", "has_scores"), [(0.6, False), (1, True), (0, True)])
def test_values_that_are_scaled_give_no_score(temperature, has_scores, tmp_path):
    with like(scaled) as stub:
        ask(stub, tmp_path, gen_kwargs=f"temperature={temperature}")
    for trace in traces_by_id(tmp_path).values():
        assert ("mean_nll" in score(trace)) == has_scores
        assert has_scores or "SGLANG_RETURN_ORIGINAL_LOGPROB" in trace.lacks["logprob"]


@pytest.mark.parametrize(
    ("reply", "args", "fix"),
    [
        (completion(), {"thinking": True}, "drop thinking=True"),
        (completion(finish="length"), {}, "max_gen_toks"),
        (completion([], finish="content_filter"), {}, "content filter"),
    ],
)
def test_a_run_whose_first_answers_are_all_unusable_stops(reply, args, fix, tmp_path):
    with like(lambda _: reply) as stub, pytest.raises(UspaceError, match=fix):
        ask(stub, tmp_path, limit=60, num_concurrent=2, **args)
    assert len(stub.bodies) <= 20


@pytest.mark.parametrize("change", [{"model": "other"}, {"provider": "Cheap"}])
def test_another_model_or_provider_stops_the_run(change, tmp_path):
    def answer(_body):
        return completion() | {"provider": "Good"} | (change if len(stub.bodies) > 3 else {})

    with Stub(answer) as stub:
        with pytest.raises(
            UspaceError, match=r"m \(Good\), but a new one came from .*(other|Cheap)"
        ):
            ask(stub, tmp_path, num_concurrent=1)
        assert len(traces_by_id(tmp_path)) == 3
        assert len(stub.bodies) == 4
        assert len(list(tmp_path.rglob("replies*/*.json"))) == 4
        stub.bodies.clear()
        ask(stub, tmp_path, num_concurrent=1)
    assert len(traces_by_id(tmp_path)) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "blocked",
    [
        (400, {"error": {"code": "content_filter"}}),
        (400, {"error": {"message": "Content Exists Risk"}}),
        (400, {"error": {"message": "Invalid prompt: your prompt was flagged as potentially..."}}),
        (403, {"error": {"message": 'm requires moderation. Your input was flagged for "x"'}}),
    ],
)
def test_an_empty_reply_is_asked_again_and_a_blocked_item_is_no_answer(blocked, tmp_path):
    def answer(body):
        if body == stub.bodies[0]:
            return blocked
        return completion() if stub.bodies.count(body) > 1 else completion([])

    with Stub(answer) as stub:
        for _ in range(2):
            results = ask(stub, tmp_path)["results"]["uspace_demo"]
    assert len(stub.bodies) == 12
    assert "auroc,mean_nll" in results
    assert sorted(str(t.failure_status) for t in traces_by_id(tmp_path).values()) == [
        "None"
    ] * 5 + ["no_answer"]


@pytest.mark.parametrize(("words", "generated"), [(6000, 4), (3000, 2000)])
def test_an_answer_from_a_cut_context_is_kept_but_not_scored(words, generated, tmp_path):
    window = 4096

    def answer(body):
        read = len(body["messages"][0]["content"].split())
        reply = completion(entries=[], used=generated if read > 2000 else 4)
        reply["usage"]["prompt_tokens"] = min(window, read + 10)
        return reply | {"system_fingerprint": "fp_ollama"}

    (tmp_path / "q.csv").write_text(f"id,question,answer\n1,Where?,Paris\n2,{'why ' * words},Paris")
    with like(answer) as stub:
        run = [
            "--model",
            "uspace-api",
            "--model_args",
            f"base_url={stub.url},model=m,run_dir={tmp_path / 'runs'}",
        ]
        run += [
            "--tasks",
            "uspace_custom",
            "--metadata",
            json.dumps({"file": str(tmp_path / "q.csv")}),
        ]
        results = command(*run)["results"]["uspace_custom"]
        report = Report(tmp_path / "report", tmp_path / "runs")
        assert results["missing,answers"] == 0.5
        assert str(results["acc,answers"]) == "nan"
        assert report.rows("items", id="2", status="missing")
        assert "OLLAMA_CONTEXT" in report.text
        window = 32768
        assert command(*run)["results"]["uspace_custom"]["acc,answers"] == 1
    assert len(stub.bodies) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "noise", "has_lens"),
    [("id", 0.01, True), ("id", 0.04, False), ("token_ids", 0.04, True)],
)
def test_lens_scores_need_a_confirmed_prompt(ids, noise, has_lens, random_thinker, tmp_path):
    with Stub(served(tiny.random_model(), ids, noise=noise)) as stub:
        ask(stub, tmp_path, replay=random_thinker)
    for trace in traces_by_id(tmp_path).values():
        assert ("ulens" in score(trace)) == has_lens
        assert "max_entropy" in score(trace)


def test_a_key_in_extra_body_is_sent_and_written_nowhere(tmp_path, caplog, capsys):
    key = "abcdefghijklmnopqrstuvwxyz"
    extra = {"auth": {"value": key}, "safe_prompt": False}
    with Stub(
        lambda body: (400, {"error": "x" * 275 + key}) if len(stub.bodies) == 1 else completion()
    ) as stub:
        with pytest.raises(UspaceError, match="missing") as raised:
            ask(stub, tmp_path, extra_body=extra, num_concurrent=1)
        results = ask(stub, tmp_path, extra_body=extra)
        words = ["score", str(tmp_path), "--add", "p_true", "--model_args", f"base_url={stub.url}"]
        assert main(words) == 1
        assert "same extra_body again" in capsys.readouterr().err
        assert main([*words[:-1], json.dumps({"base_url": stub.url, "extra_body": extra})]) == 0
    assert all(body["auth"] == {"value": key} for body in stub.bodies)
    Report(tmp_path / "report", tmp_path)
    logged = "".join(r.getMessage() for r in caplog.records if r.name.startswith("lm_eval_uspace"))
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert key[:8] not in f"{json.dumps(results)}{raised.value}{logged}{written}"


def test_lm_eval_does_not_print_a_key(tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO)
    extra = {"api_key": "hunter2"}
    with Stub() as stub:
        ask(stub, tmp_path, extra_body=extra)
    printed = caplog.text + "".join(capsys.readouterr())
    assert "'api_key': '[hidden]'" in printed
    assert "hunter2" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values", "runs"),
    [
        ("lora_path", ["medical-qa-checkpoint-1000", "medical-qa-checkpoint-2000"], 2),
        ("stop_token", ["<a>", "<b>"], 2),
        ("api_key", ["old-one", "new-one"], 1),
        ("token", ["old-one", "new-one"], 1),
        ("upstream", ["sk-old", "sk-new"], 1),
        ("identity", ["eyJa.b.c", "eyJd.e.f"], 1),
        ("api_base", ["https://bob:pw@a.example", "https://bob:pw@b.example"], 2),
        ("connection", ["Name=a;AccountKey=x", "Name=b;AccountKey=x"], 2),
    ],
)
def test_a_setting_that_looks_like_a_key_still_tells_runs_apart(name, values, runs, tmp_path):
    with Stub() as stub:
        for value in (*values, values[0]):
            ask(stub, tmp_path, extra_body={name: value})
    assert len(load_runs(tmp_path)) == runs
    assert len(stub.bodies) == 6 * runs
    assert not any(values[0] in path.read_text() for path in tmp_path.rglob("*.json"))


def test_a_temperature_in_extra_body_reaches_no_probe_and_no_baseline(tmp_path):
    with like(scaled) as stub:
        ask(stub, tmp_path, extra_body={"temperature": 0.7})
        assert {body["temperature"] for body in stub.bodies} == {0.7}
        stub.bodies.clear()
        words = ["score", str(tmp_path), "--add", "verbal", "--model_args", f"base_url={stub.url}"]
        assert main(words) == 0
        assert {body["temperature"] for body in stub.bodies} == {0}
    assert not any("mean_nll" in score(trace) for trace in traces_by_id(tmp_path).values())
    assert generation(tmp_path).temperature == 0.7
    assert generation(tmp_path).servers_own is None


@pytest.mark.slow
@pytest.mark.parametrize("first", range(4))
def test_a_probe_that_fails_is_no_finding(first, tmp_path):
    """The server is down from its `first` probe on."""
    with Stub(scaled, lambda body: (503, {}) if len(stub.probes) > first else scaled(body)) as stub:
        with pytest.raises(UspaceError, match="failed on the short requests.*status 503"):
            ask(stub, tmp_path, gen_kwargs="temperature=0.7", max_retries=0)
        assert not stub.bodies
        stub.probed = lambda body: (429, {}) if len(stub.probes) % 2 else scaled(body)
        ask(stub, tmp_path, gen_kwargs="temperature=0.7", max_retries=0)
    assert all(body.items() >= NEUTRAL_SAMPLING_VALUES.items() for body in stub.bodies)
    assert not any("mean_nll" in score(trace) for trace in traces_by_id(tmp_path).values())


def test_a_server_that_refuses_every_probe_is_not_said_to_be_tried(tmp_path, capsys):
    with Stub(scaled, lambda _: (400, {})) as stub:
        ask(stub, tmp_path, gen_kwargs="temperature=0.7")
        main(["check", "--model", "uspace-api", "--model_args", f"base_url={stub.url}", "m"])
    assert "for every token" not in capsys.readouterr().out
    assert all("At temperature 0" in t.lacks["logprob"] for t in traces_by_id(tmp_path).values())


def test_a_short_context_still_gets_the_neutral_values(tmp_path):
    with like(lambda body: (400, {}) if body["max_tokens"] > 500 else completion()) as stub:
        ask(stub, tmp_path)
    assert all(body.items() >= NEUTRAL_SAMPLING_VALUES.items() for body in stub.bodies)


@pytest.mark.parametrize("takes_max_tokens", [True, False])
def test_a_model_that_forbids_log_probabilities_is_asked_without(takes_max_tokens):
    def answer(body):
        if "max_tokens" in body and not takes_max_tokens:
            return 400, {"error": "Unsupported parameter: 'max_tokens'"}
        if body.keys() & {"logprobs", "top_logprobs"}:
            return 403, {"error": "You are not allowed to request logprobs from this model"}
        return completion(entries=[])

    with like(answer) as stub:
        reply = load_model(base_url=stub.url, model="m").ask("Where?")
    assert reply.status == "scored"
    assert reply.scores == {"length": 4}


def test_a_context_that_only_the_budget_passes_is_noticed():
    def answer(body):
        read = len(body["messages"][0]["content"].split())
        reply = completion(entries=[], used=8300 if body["max_tokens"] > 8000 else 1)
        reply["usage"]["prompt_tokens"] = min(8191, read + 10)
        return reply | {"system_fingerprint": "fp_ollama"}

    with like(answer) as stub:
        reply = load_model(base_url=stub.url, model="m").ask("Where?", max_gen_toks=9000)
    assert reply.status == "missing"


@pytest.mark.parametrize(
    ("window", "kept", "read", "generated", "status"),
    [
        (4096, 4, 3000, 1096, "scored"),
        (4096, 4, 3000, 1097, "missing"),
        (4096, 5, 3000, 1097, "missing"),
        (4096, 4, 5000, 4, "missing"),
        (6144, 5, 7000, 4, "missing"),
        (6144, 5, 2050, 4, "scored"),
        (32768, 4, 40000, 4, "missing"),
        (32768, 5, 40000, 4, "missing"),
        (32768, 4, 1026, 4, "scored"),
    ],
)
def test_an_ollama_that_cuts_to_half_its_window_loses_only_the_cut_answers(
    window, kept, read, generated, status
):
    def answer(body):
        text = body["messages"][0]["content"]
        tokens = text.count("字") or len(text.split()) + 10
        reply = completion(entries=[], used=generated if "字" in text else 1)
        cut_length = window - (window - kept) // 2
        reply["usage"]["prompt_tokens"] = tokens if tokens < window else cut_length
        return reply | {"system_fingerprint": "fp_ollama"}

    with like(answer) as stub:
        reply = load_model(base_url=stub.url, model="m").ask("字" * read, max_gen_toks=2000)
    assert reply.status == status


def test_extra_body_is_recorded_as_sent_and_leaves_the_switch_and_the_samples_seeds(tmp_path):
    extra = {"seed": 42, "max_tokens": 30, "chat_template_kwargs": {"mood": "calm"}}
    with like(lambda _: completion(THOUGHT)) as stub:
        ask(stub, tmp_path, limit=1, thinking=True, extra_body=extra)
        (run,) = load_runs(tmp_path)
        source, setup = ServerSource.reopen(run, {"base_url": stub.url})
        item = next(run.traces()).item
        list(
            source.answer(
                setup,
                [AnswerRequest(item, "t", 1, sample=n) for n in range(3)],
                GenerationMonitor(""),
            )
        )
    assert {"mood", "enable_thinking"} <= stub.bodies[0]["chat_template_kwargs"].keys()
    assert stub.bodies[0]["seed"] == 42
    assert len({body["seed"] for body in stub.bodies}) == 4
    assert set(generation(tmp_path).budgets.values()) == {30}


def test_a_probe_that_a_filter_blocks_shows_nothing_of_the_scale():
    def probed(body):
        is_blocked = "village" in body["messages"][0]["content"]
        return (400, {"error": {"code": "content_filter"}}) if is_blocked else scaled(body)

    with Stub(scaled, probed) as stub:
        reply = load_model(base_url=stub.url, model="m").ask("Where?", temperature=0.5)
    assert reply.scores.keys() == {"length"}


def test_a_gate_does_not_ask_for_a_top_k_that_the_server_refused(tmp_path):
    def answer(body):
        return (400, {"error": "unknown field"}) if "top_k" in body else completion()

    with like(answer) as stub:
        ask(stub, tmp_path, gen_kwargs="temperature=0.7,top_k=20")
    assert "top_k" in generation(tmp_path).servers_own
    settings = load_runs(tmp_path)[0].settings.to_json()
    conditions = GateConditions(model="m", settings=settings, tasks=[], labels="", wordings=[])
    sent = stub.bodies[-1]
    assert "top_k" not in sent
    assert conditions.why_not_request(sent) is None
    assert "temperature" in conditions.why_not_request(sent | {"temperature": 0.2})
