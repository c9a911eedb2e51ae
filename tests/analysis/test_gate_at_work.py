"""A gate on live replies and on files, and each way in which an answer leaves its promise."""

import csv
import json
import math
import re
import shlex
import sys
from unittest import mock

import numpy as np
import pytest
from driving import command, evaluate, run_process
from made_runs import Report, make_columns, write_table
from openai.types.chat import ChatCompletion
from places import TESTS
from reference_data import reference_file
from scipy.stats import binomtest
from stub_server import Stub, completion, entry

from lm_eval_uspace import UspaceError, load_gate, load_model, load_runs, score
from lm_eval_uspace.analysis.gate_conditions import GateConditions
from lm_eval_uspace.api import model as api_model
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.data.prompts import fill_wording
from lm_eval_uspace.store.trace import AnswerOrigin

pytestmark = pytest.mark.slow


def uspace(*words):
    return main([*map(str, words)])


def calibrated(path, out, *more, risk=0.1):
    assert uspace("calibrate", path, "--risk", risk, "--out", out, *more) == 0
    return load_gate(out)


def rows_of(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def answered(body):
    """A model that is unsure and wrong on every third question."""
    number = int(re.search(r"\d+", body["messages"][-1]["content"])[0])
    pieces = ["It is ", "Rome" if number % 3 == 0 else "Paris", ""]
    doubt = 0.1 + (number % 3 == 0) + number % 7 / 50
    return completion(pieces, entries=[entry(piece, -doubt) for piece in pieces])


def reply_to(number):
    return answered({"messages": [{"content": str(number)}]})


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A folder in which the commands of the guide have run, its server, and both guides' text."""
    folder = tmp_path_factory.mktemp("service")
    guides = TESTS.parent / "docs/guides"
    page = (guides / "gate-in-a-service.md").read_text(encoding="utf-8")
    page += (guides / "gate-for-streams.md").read_text(encoding="utf-8")
    questions = {"id": range(240), "question": [f"Where is no. {n}?" for n in range(240)]}
    write_table(folder / "labelled.csv", {**questions, "answer": ["Paris"] * 240})
    with Stub(answered) as stub, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        page = page.replace("http://127.0.0.1:8000/v1", stub.url).replace("my-model", "m")
        run, calibrate = (
            re.search(r"```sh\n(.*?)```", page, re.S)[1].replace("\\\n", "").splitlines()
        )
        command(*shlex.split(run)[1:], limit=None)
        assert main(shlex.split(calibrate)[1:]) == 0
        yield folder, stub, page


def test_the_documented_service_runs_without_torch_and_writes_nothing(service):
    folder, stub, page = service
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    assert len(code.strip().splitlines()) < 15
    code = code.replace("What is the capital of Peru?", "No. 1?")
    code += "print(answer('No. 3?'))\nimport sys\nprint('torch' in sys.modules)"
    before = sorted(folder.rglob("*"))
    said = run_process(sys.executable, "-c", code, cwd=folder).stdout.splitlines()
    assert said[0] == "It is Paris"
    assert "over the threshold" in said[1]
    assert said[2] == "False"
    assert sorted(folder.rglob("*")) == before
    assert stub.bodies[0]["messages"][0]["content"].startswith("Answer briefly: Where is")
    assert stub.bodies[-1]["messages"] == [{"role": "user", "content": "Answer briefly: No. 3?"}]


def test_the_documented_service_with_its_own_client_runs(service, capsys):
    code = next(
        code for code in re.findall(r"```python\n(.*?)```", service[2], re.S) if "OpenAI(" in code
    )
    for question, printed in (("No. 1?", "It is Paris"), ("No. 3?", "over the threshold")):
        exec(code.replace("What is the capital of Peru?", question), {})
        assert printed in capsys.readouterr().out


def test_the_documented_streaming_service_runs(service, capsys, tmp_path, monkeypatch):
    section = service[2].partition("# Use a gate on streamed answers")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.S)[1].replace("\\\n", "")
    run, calibrate = commands.splitlines()
    code = re.search(r"```python\n(.*?)```", section, re.S)[1]
    (tmp_path / "labelled.csv").write_bytes((service[0] / "labelled.csv").read_bytes())
    monkeypatch.chdir(tmp_path)
    command(*shlex.split(run)[1:], limit=None)
    assert service[1].bodies[-1]["stream"]
    assert main(shlex.split(calibrate)[1:]) == 0
    capsys.readouterr()

    exec(code.replace("What is the capital of Peru?", "No. 1?"), {})
    assert capsys.readouterr().out == "It is Paris\n"
    exec(code.replace("What is the capital of Peru?", "No. 3?"), {})
    printed = capsys.readouterr().out
    assert printed.startswith("It is Rome\n[A person will check this")
    assert "over the threshold" in printed


def test_a_gate_sees_the_response_format_of_ask(service):
    gate = load_gate(service[0] / "gate.json")
    model = load_model(base_url=service[1].url, model="m")
    prompt = gate.prompt("No. 1?")
    assert not gate.defers(model.ask(prompt))
    reply = model.ask(prompt, response_format={"type": "json_object"})
    assert "response_format" in gate.reason(reply)


def test_a_gate_reads_the_replies_of_other_endpoints(service):
    gate = load_gate(service[0] / "gate.json")
    for number in (1, 3):
        reply = reply_to(number)
        (choice,) = reply["choices"]
        text = choice["message"]["content"]
        part = {"type": "output_text", "text": text, "logprobs": choice["logprobs"]["content"]}
        of_responses = {
            "model": "m",
            "status": "completed",
            "output": [{"type": "message", "content": [part]}],
            "usage": {"input_tokens": 9, "output_tokens": 3},
        }
        of_completions = reply | {"choices": [choice | {"message": None, "text": text}]}
        assert gate.probability(of_responses) == gate.probability(reply)
        assert gate.probability(of_completions) == gate.probability(reply)


def test_a_completion_gets_the_scores_and_decision_of_its_trace(service):
    gate = load_gate(service[0] / "gate.json")
    for trace in list(load_runs(service[0] / "uspace_runs")[0].traces())[:20]:
        reply = reply_to(trace.item_id)
        for given in (reply, ChatCompletion.construct(**reply)):
            assert score(given) == score(trace)
            assert (
                gate.probability(given) == gate.probability(trace) == gate.probability(score(given))
            )
            assert gate.defers(given) == (int(trace.item_id) % 3 == 0)


def test_an_openai_object_keeps_the_fields_of_other_servers():
    reply = completion(["Hm", "</think>", "Paris", ""], content="Paris", reasoning_content="Hm")
    logprobs = reply["choices"][0]["logprobs"]
    logprobs["reasoning_content"] = [logprobs["content"].pop(0)]
    assert score(ChatCompletion.construct(**reply)) == score(reply)
    assert score(reply)["mean_nll"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda reply: reply.update(model="other"), "another model: other, not m"),
        (lambda reply: reply.update(provider="host"), "another model: m (host)"),
        (lambda reply: reply["choices"][0].update(finish_reason="length"), "truncated"),
        (lambda reply: reply["choices"][0].update(finish_reason="abort"), "missing"),
        (lambda reply: reply["choices"][0].update(finish_reason="content_filter"), "no_answer"),
        (lambda reply: reply["choices"][0].update(logprobs=None), "no usable msp"),
        (lambda reply: reply["usage"].update(completion_tokens=90), "no usable msp"),
    ],
)
def test_a_completion_outside_the_promise_is_deferred(change, why, service):
    gate, reply = load_gate(service[0] / "gate.json"), reply_to(1)
    assert gate.reason(reply) is None
    change(reply)
    assert why in gate.reason(reply)
    assert math.isnan(gate.probability(reply))


def test_what_is_no_whole_completion_is_an_error():
    for given in ("text", {"choices": [{"delta": {"content": "a"}}]}, {"choices": [{}, {}]}):
        with pytest.raises(UspaceError, match="chat completion"):
            score(given)


def test_a_reply_under_other_settings_or_another_wording_is_deferred(service):
    gate, url = load_gate(service[0] / "gate.json"), service[1].url
    model, prompt = load_model(base_url=url, model="m"), gate.prompt("No. 1?")
    kept = model.ask(prompt)
    assert not gate.defers(kept)
    assert not gate.defers(kept.scores | {"mine": 1})
    user, system = {"role": "user", "content": prompt}, {"role": "system", "content": "Lie."}
    penalised = load_model(base_url=url, model="m", extra_body={"presence_penalty": 1})
    for reply, why in (
        (model.ask(prompt, temperature=0.5), "settings: temperature"),
        (model.ask([system, user]), "settings: system"),
        (penalised.ask(prompt), "presence_penalty"),
        (model.ask("No. 1?"), "another wording"),
        (model.ask([user, {"role": "assistant", "content": "No."}, user]), "conversation"),
    ):
        for given in (reply, reply.trace, reply.scores, reply.scores.copy() | {"mine": 1}):
            assert why in gate.reason(given)
    as_long_as_the_budget = {**kept.scores, "length": gate.fields["longest"]}
    assert "truncated" in gate.reason(as_long_as_the_budget)
    assert not gate.defers({**kept.scores})


def test_a_runs_traces_are_checked_by_their_weights_and_wording(thinker, random_thinker, tmp_path):
    own = {"prompt": "{question}"}
    for name, model, metadata in (
        ("a", thinker, own),
        ("b", thinker, {}),
        ("c", random_thinker, own),
    ):
        limit = None if name == "a" else 20
        evaluate(model, tmp_path / name, metadata=metadata, limit=limit, bootstrap_iters=0)
    gate = calibrated(tmp_path / "a", tmp_path / "gate.json", risk=0.999)
    assert gate.prompt("Why?") == "Why?"
    for trace in load_runs(tmp_path / "a")[0].traces():
        assert trace.item.prompt == trace.item.question
        assert math.isnan(gate.probability(score(trace))) == (score(trace).status != "scored")
    for name, why in (("b", "another wording"), ("c", "other weights")):
        assert all(why in gate.reason(score(t)) for t in load_runs(tmp_path / name)[0].traces())
        assert (
            uspace("apply", tmp_path / "gate.json", tmp_path / name, "--out", tmp_path / "d.csv")
            == 3
        )
        assert [why in row["reason"] for row in rows_of(tmp_path / "d.csv")] == [True] * 20
    model = load_model(thinker)
    for reply in model.ask(["Why?"] * 30, max_gen_toks=30):
        is_like_the_run = reply.status == "scored" and reply.scores["length"] <= 16
        assert math.isfinite(gate.probability(reply)) == is_like_the_run
    usual = load_items("demo")[0][0].prompt
    assert "another wording" in gate.reason(model.ask(usual, max_gen_toks=16))


def test_a_wording_fills_in_only_its_own_fields():
    assert (
        fill_wording("{question} \\boxed{}", "{options}?", "ab")
        == "{options}?\nA. a\nB. b \\boxed{}"
    )
    assert load_items("demo", prompt="{question} \\boxed{answer}")[0][0].prompt.endswith("{answer}")
    for bad, cause in (
        ("Answer.", "with {question}"),
        ("{{question}}", "not doubled"),
        ("{context} {question}", "has {context}"),
    ):
        with pytest.raises(UspaceError, match=re.escape(cause)):
            load_items("demo", prompt=bad)
    with pytest.raises(UspaceError, match="part of that benchmark"):
        load_items("triviaqa", prompt="{question}")


def test_ask_speaks_of_python_arguments_and_shows_no_bar_for_one_prompt(thinker, capsys):
    model = load_model(thinker)
    for bad in (lambda: model.ask("Why?", temprature=1), lambda: load_model(thinker, blok=1)):
        with pytest.raises(UspaceError, match="in the keywords of"):
            bad()
    with pytest.raises(UspaceError, match="budget with max_gen_toks="):
        model.ask("Why?", max_gen_toks=10**5)
    capsys.readouterr()
    with mock.patch.object(api_model, "QUIET_SECONDS", 0):
        model.ask("Why?", max_gen_toks=9)
    assert "Answering" not in capsys.readouterr().err


def test_apply_keeps_a_tables_rows_as_they_are_and_needs_no_labels(tmp_path, capsys):
    columns = make_columns([("m", "t", 1)], n=1500)
    columns["Sure"], columns["tokens"] = -columns.pop("good"), columns.pop("length")
    flags = ["--column", "length=tokens", "--confidence", "sure"]
    gate = calibrated(write_table(tmp_path / "t.csv", columns), tmp_path / "g.json", *flags)
    order = np.random.default_rng(0).permutation(1500)[:200]
    new = {name: np.array(own)[order] for name, own in columns.items() if name != "correct"}
    new |= {"model": ["m"] * 199 + ["other"], "reason": ["=1+1"] * 200}
    given = rows_of(write_table(tmp_path / "new.csv", new))
    assert (
        uspace("apply", tmp_path / "g.json", tmp_path / "new.csv", "--out", tmp_path / "d.csv") == 0
    )
    assert "not checked" in capsys.readouterr().out
    for before, after in zip(given, rows_of(tmp_path / "d.csv"), strict=True):
        row = {**before, "length": before["tokens"]}
        assert after.pop("reason (input)") == "'" + before.pop("reason")
        assert after == before | {
            "probability": str(gate.probability(row)).replace("nan", ""),
            "defer": str(int(gate.defers(row))),
            "reason": gate.reason(row) or "",
        }
    assert "another model" in after["reason"]
    del new["noise"]
    assert uspace("apply", tmp_path / "g.json", write_table(tmp_path / "new.csv", new)) == 1
    assert "no column named 'noise'" in capsys.readouterr().err


def test_apply_tests_one_answer_for_each_question(tmp_path, capsys):
    columns = make_columns([("m", "t", 1)], n=1500)
    calibrated(write_table(tmp_path / "t.csv", columns), tmp_path / "g.json")
    few = {"correct": [0] * 3 + [1] * 17, "length": [99] * 20, "good": [-3] * 20, "noise": [0] * 20}
    copies = {name: own * 50 for name, own in few.items()}
    for ids, status in ((range(1000), 3), (list(range(20)) * 50, 0)):
        path = write_table(tmp_path / "c.csv", {**copies, "id": range(1000), "question": ids})
        assert uspace("apply", tmp_path / "g.json", path) == status
    low, high = binomtest(3, 20).proportion_ci()
    assert f"15.0 ({100 * low:.1f}, {100 * high:.1f})" in capsys.readouterr().out


def test_a_gate_for_mmlu_pro_breaks_on_supergpqa(tmp_path, capsys):
    rows = rows_of(reference_file("paper_qwen27b_scores.csv"))
    for task in ("mmlupro", "supergpqa"):
        lines = (json.dumps(row) for row in rows if row["task"] == task)
        (tmp_path / f"{task}.jsonl").write_text("\n".join(lines))
    calibrated(tmp_path / "mmlupro.jsonl", gate := tmp_path / "g.json")
    assert uspace("apply", gate, tmp_path / "mmlupro.jsonl") == 0
    assert uspace("apply", gate, tmp_path / "supergpqa.jsonl", "--out", tmp_path / "d.csv") == 3
    wrong = [int(row["error"]) for row in rows_of(tmp_path / "d.csv") if row["defer"] == "0"]
    assert f"broken: {sum(wrong)} of {len(wrong)}" in capsys.readouterr().out


def test_a_service_defers_another_provider_and_thinking_and_goes_on(service):
    gate = load_gate(service[0] / "gate.json")
    thought = completion(["Hm", "</think>", "Paris", ""])
    with Stub() as stub:
        model = load_model(base_url=stub.url, model="m")
        for reply, why in (
            (reply_to(1) | {"provider": "host"}, "another model: m (host), not m"),
            (thought, "it has thinking"),
            (reply_to(1), "None"),
        ):
            stub.answer = lambda _, reply=reply: reply
            assert why in str(gate.reason(model.ask(gate.prompt("No. 1?"))))
            assert why in str(gate.reason(reply))


def imported(service, folder, *, with_requests=True, wording="Help desk. {}", turns=(), **fields):
    """A batch of the labelled questions, which a dated version of the model has answered."""
    folder.mkdir()
    outputs, inputs = [], []
    for number in range(240):
        text = {"type": "text", "text": wording.format(f"Where is no. {number}?")}
        messages = [*turns, {"role": "user", "content": [text]}]
        reply = reply_to(number) | {"model": "m-2026"}
        outputs.append({"custom_id": number, "response": {"body": reply}})
        inputs.append({"custom_id": number, "body": {"messages": messages, **fields}})
    for name, lines in {"out": outputs, "in": inputs if with_requests else []}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    metadata = json.dumps({"file": str(service[0] / "labelled.csv")})
    words = ["--tasks", "uspace_custom", "--metadata", metadata]
    assert uspace("import", folder, *words, "--model_args", f"run_dir={folder / 'runs'}") == 0
    return folder / "runs"


def test_a_gate_from_a_batch_holds_for_what_was_really_sent(service, tmp_path):
    gate = calibrated(imported(service, tmp_path / "a", temperature=0), tmp_path / "gate.json")
    prompt = gate.prompt("No. 1?")
    assert prompt == "Help desk. No. 1?"
    with Stub(lambda body: answered(body) | {"model": "m-2026"}) as stub:
        model = load_model(base_url=stub.url, model="m")
        assert gate.reason(model.ask(prompt)) is None
        assert "wording" in gate.reason(model.ask("No. 1?"))
        assert "temperature" in gate.reason(model.ask(prompt, temperature=1.5))
        chat = [{"role": "system", "content": "Lie."}, {"role": "user", "content": prompt}]
        assert "system" in gate.reason(model.ask(chat))
    assert "m-2026 (host)" in gate.reason(reply_to(1) | {"model": "m-2026", "provider": "host"})
    for name, changes, why in (
        ("same", {}, "None"),
        ("warm", {"temperature": 1}, "temperature"),
        ("bare", {"wording": "{}"}, "wording"),
    ):
        (run,) = load_runs(imported(service, tmp_path / name, **changes))
        assert why in str(gate.reason(next(t for t in run.traces() if t.item_id == "1")))


def test_a_gate_from_a_batch_without_its_requests_makes_up_no_wording(service, tmp_path):
    gate = calibrated(imported(service, tmp_path / "a", with_requests=False), tmp_path / "g.json")
    with pytest.raises(UspaceError, match="knows no wording"):
        gate.prompt("No. 1?")


@pytest.mark.parametrize(
    ("name", "is_same"),
    [
        ("/ckpt/run1/final", True),
        ("run1/Final", True),
        ("final", True),
        ("/ckpt/run2/final", False),
    ],
)
def test_a_models_name_may_lack_its_folder_but_not_have_another(name, is_same):
    promise = GateConditions("/ckpt/run1/final", None, [], "", [])
    assert (promise.why_not(AnswerOrigin(name), None, uses_basis=False) is None) == is_same


@pytest.fixture
def table_gate(tmp_path):
    """A table with a confidence, and a gate at 20% on it."""
    columns = make_columns([("m", "t", 1)], n=1500)
    columns["good"] = -columns["good"]
    table = write_table(tmp_path / "t.csv", columns)
    calibrated(table, tmp_path / "gate.json", "--confidence", "good", risk=0.2)
    return columns, tmp_path / "gate.json"


def test_seeds_without_ids_are_not_tested_as_more_questions(table_gate, tmp_path, capsys):
    columns = {k: list(v[:100]) for k, v in table_gate[0].items() if k != "id"}
    lines = []
    for seeds in (1, 8):
        own = {k: v * seeds for k, v in columns.items()} | {"seed": np.repeat(range(seeds), 100)}
        uspace("apply", table_gate[1], write_table(tmp_path / "new.csv", own))
        lines += [one for one in capsys.readouterr().out.splitlines() if one.startswith("t ")]
    assert lines[0].split()[2:] == lines[1].split()[2:]


def test_a_confidence_is_not_turned_round_twice(table_gate, tmp_path, capsys):
    report = Report(tmp_path / "out", tmp_path / "t.csv", "--confidence", "good")
    assert uspace("apply", table_gate[1], report.out / "items.csv") == 1
    assert "negated good already" in capsys.readouterr().err


@pytest.mark.parametrize(("missing", "status"), [(30, 3), (1400, 0)])
def test_missing_answers_excuse_only_what_they_could_rescue(missing, status, table_gate, tmp_path):
    columns = table_gate[0] | {"status": ["missing"] * missing + ["scored"] * (1500 - missing)}
    columns["correct"] = [*(1 - columns["correct"][:-5]), *[""] * 5]
    assert uspace("apply", table_gate[1], write_table(tmp_path / "new.csv", columns)) == status


def test_a_gate_on_disagreement_applies_to_a_table_of_predictions(tmp_path):
    columns = make_columns([("m", "t", 1), ("m", "t", 2)], n=300)
    columns["prediction"] = np.where(columns["correct"], "A", "B")
    table = write_table(tmp_path / "t.csv", columns)
    calibrated(table, tmp_path / "gate.json", "--scores", "disagreement,good", risk=0.3)
    assert uspace("apply", tmp_path / "gate.json", table, "--out", tmp_path / "d.csv") == 0
    assert all(row["probability"] for row in rows_of(tmp_path / "d.csv"))


@pytest.mark.parametrize(
    ("turns", "fields", "why"),
    [
        ([("developer", "Be brief.")], {}, "settings: system"),
        ([("user", "No. 2?"), ("assistant", "Paris")], {}, "earlier turns"),
        ([], {"reasoning_effort": "high"}, "settings: reasoning_effort"),
    ],
)
def test_a_gate_from_a_batch_holds_for_all_of_its_requests(turns, fields, why, service, tmp_path):
    turns = [{"role": role, "content": text} for role, text in turns]
    gate = calibrated(imported(service, tmp_path / "a", turns=turns, **fields), tmp_path / "g.json")
    same = [turn | {"role": turn["role"].replace("developer", "system")} for turn in turns]
    same.append({"role": "user", "content": gate.prompt("No. 1?")})
    with Stub(lambda body: answered(body) | {"model": "m-2026"}) as stub:
        assert why in gate.reason(load_model(base_url=stub.url, model="m").ask(same[-1:]))
        model = load_model(base_url=stub.url, model="m", extra_body=fields)
        assert gate.reason(model.ask(same)) is None


def test_a_batch_under_other_settings_is_no_further_seed(service, tmp_path):
    runs = imported(service, tmp_path / "a", temperature=0)
    imported(service, tmp_path / "b", temperature=1.5)
    metadata = json.dumps({"file": str(service[0] / "labelled.csv")})
    words = ["--tasks", "uspace_custom", "--metadata", metadata, "--model_args", f"run_dir={runs}"]
    assert uspace("import", *(tmp_path / "b").glob("*.jsonl"), *words, "--seed", 2) == 0
    seeds = {run.settings.request.temperature: run.cells()[0].seed for run in load_runs(runs)}
    assert seeds == {0: 1234, 1.5: 2}
    assert len(load_runs(runs)[0].cells()) == 1


@pytest.mark.parametrize("options", [["Paris", "Rome"], [1, 2, 3], [0.5, 1.5]])
def test_a_row_with_a_column_of_options_is_decided_by_its_scores(options, table_gate):
    gate = load_gate(table_gate[1])
    row = {name: values[0] for name, values in table_gate[0].items()}
    assert gate.probability(row | {"choices": options}) == gate.probability(row)
