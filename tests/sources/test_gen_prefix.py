"""A task that writes the start of the answer runs only on a server that really continues it."""

import itertools

import pytest
from driving import command, traces_by_id
from harness.test_stock_tasks import METRIC, Bench
from sources.test_server_settings import like
from stub_server import completion

from lm_eval_uspace import UspaceError, load_model

REQUEST_NUMBERS = itertools.count()


def templated(body, *, continues, opens_turn):
    """Return a completion whose count of the prompt follows from a chat template."""
    turns = [len(message["content"].split()) + 2 for message in body["messages"]]
    reply = completion([" Paris", ""])
    reply["usage"]["prompt_tokens"] = sum(turns) - continues + opens_turn
    return reply


def vllm(body):
    continues = body.get("continue_final_message", False)
    return templated(body, continues=continues, opens_turn=body.get("add_generation_prompt", True))


def llama_cpp(body):
    if body.get("continue_final_message") and body["add_generation_prompt"]:
        return 400, {"error": "Cannot set both."}
    continues = body["messages"][-1]["role"] == "assistant"
    reply = templated(body, continues=continues, opens_turn=not continues)
    if continues:
        reply["choices"][0]["message"]["content"] = body["messages"][-1]["content"] + " Paris"
    return reply


def proxy_without_counts(body):
    return completion([" Paris" if body.get("continue_final_message") else "It is Paris", ""])


def refusing(body):
    return (400, {}) if "continue_final_message" in body else completion()


def ignoring(body):
    return templated(body, continues=False, opens_turn=True)


def ending_the_turn(body):
    return templated(body, continues=False, opens_turn=body.get("add_generation_prompt", True))


def ignoring_without_counts(_body):
    return completion([f"No. {next(REQUEST_NUMBERS)}", ""])


@pytest.mark.parametrize(
    ("answer", "can_continue"),
    [
        (vllm, True),
        (llama_cpp, True),
        (proxy_without_counts, True),
        (refusing, False),
        (ignoring, False),
        (ending_the_turn, False),
        (ignoring_without_counts, False),
        (lambda _: completion(), False),
    ],
)
def test_it_takes_a_sign_that_the_server_continues(answer, can_continue):
    with like(answer) as stub:
        source = load_model(base_url=stub.url, model="m").source
        assert source._requests.checks.can_continue == can_continue


def run_prefixed(stub, folder):
    settings = {"generation_kwargs": {"until": ["."]}, "metric_list": [METRIC]}
    task = Bench(folder).task("prefixed", gen_prefix="The answer is", **settings)
    args = f"base_url={stub.url},model=m,run_dir={folder / 'runs'}"
    words = ["--model", "uspace-api", "--model_args", args, "--apply_chat_template"]
    return command(*words, "--include_path", folder, "--tasks", task, limit=3)


@pytest.mark.slow
@pytest.mark.parametrize("answer", [vllm, llama_cpp])
def test_the_prefix_is_continued_and_a_finished_run_needs_no_server(answer, tmp_path):
    with like(answer) as stub:
        run_prefixed(stub, tmp_path)
    results = run_prefixed(stub, tmp_path)
    assert len(stub.bodies) == 3
    for body in stub.bodies:
        assert body["messages"][-1] == {"role": "assistant", "content": "The answer is"}
        assert body["continue_final_message"] is True
        assert body["add_generation_prompt"] is False
    assert {trace.answer for trace in traces_by_id(tmp_path / "runs").values()} == {" Paris"}
    assert "auroc,mean_nll" in results["results"]["prefixed"]


@pytest.mark.slow
def test_a_server_that_ignores_the_request_is_refused_with_the_tasks_name(tmp_path):
    with like(ignoring) as stub, pytest.raises(UspaceError, match="task prefixed .*gen_prefix"):
        run_prefixed(stub, tmp_path)
    assert not stub.bodies


@pytest.mark.slow
def test_a_replay_leaves_the_models_turn_open(random_thinker):
    recorder = load_model(random_thinker, lens="off").source.recorder
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Rome"}]
    chat = recorder.prompt_encoder(recorder.default_setup(None)).chat
    assert chat.apply_template(messages).endswith("Rome")
    assert not chat.apply_template(messages, add_generation_prompt=False).endswith("Rome")
