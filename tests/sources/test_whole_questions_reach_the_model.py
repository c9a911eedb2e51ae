"""A passage and every message of a conversation reach each source, and the baselines."""

import json

import pytest
import tiny
from driving import command, traces_by_id
from stub_server import Stub, completion

from lm_eval_uspace import UspaceError
from lm_eval_uspace.cli import main
from lm_eval_uspace.model.chat import ChatFormatter

KILN = "The kiln is fired with beech wood."
SAILING = {"role": "system", "content": "You sail."}
BOAT = [
    {"role": "user", "content": "My boat is called Heron."},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "What is my boat called?"},
]
ROWS = [
    {"id": "kiln", "context": KILN, "question": "Which wood?", "answer": "beech"},
    {"id": "boat", "question": [SAILING, *BOAT], "answer": "Heron"},
]
SENT = [{"role": "system", "content": "Be brief.\n\nYou sail."}, *BOAT]


def flags(folder, source, model_args, rows=ROWS, **metadata):
    """Write a file of questions, and return the flags that `lm_eval` and `uspace check` share."""
    file = folder / "q.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        *("--model", f"uspace-{source}", "--tasks", "uspace_custom"),
        *("--model_args", json.dumps({**model_args, "run_dir": str(folder / "runs")})),
        *("--metadata", json.dumps({"file": str(file), **metadata})),
        *("--system_instruction", "Be brief.", "--gen_kwargs", "max_gen_toks=60"),
    ]


@pytest.fixture
def server():
    with Stub() as stub:
        yield stub


def server_flags(folder, server, **changes):
    return flags(folder, "api", {"base_url": server.url, "model": "m"}, **changes)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The model arguments of a tiny model."""
    folder = tiny.save(tiny.scripted_thinker(poison=False), tmp_path_factory.mktemp("model"))
    return {"pretrained": str(folder), "lens": "off"}


def add_follow_up_scores(folder, model_args):
    words = ["--add", "verbal,p_true", "--model_args", model_args]
    assert main(["score", str(folder / "runs"), *words]) == 0


def test_a_server_is_sent_all_of_a_question_also_by_the_baselines(tmp_path, server):
    command(*server_flags(tmp_path, server), "--log_samples")
    passage, conversation = sorted((body["messages"] for body in server.bodies), key=len)
    assert KILN in passage[-1]["content"]
    assert conversation == SENT

    server.bodies.clear()
    add_follow_up_scores(tmp_path, f"base_url={server.url}")
    follow_ups = [body["messages"] for body in server.bodies]
    assert sum(KILN in str(messages) for messages in follow_ups) == 2
    assert sum("called Heron" in str(messages) for messages in follow_ups) == 2
    assert SENT in [messages[:4] for messages in follow_ups]


def test_an_answer_is_reused_only_if_the_model_saw_the_same(tmp_path, server):
    command(*server_flags(tmp_path, server, columns={"context": None}))
    server.bodies.clear()
    command(*server_flags(tmp_path, server))
    assert [KILN in str(body["messages"]) for body in server.bodies] == [True]

    server.bodies.clear()
    renamed = json.loads(json.dumps(ROWS).replace("called Heron", "called Tern"))
    command(*server_flags(tmp_path, server, rows=renamed))
    assert ["called Tern" in str(body["messages"]) for body in server.bodies] == [True]


def test_an_answer_that_was_asked_without_its_passage_is_imported_only_as_such(tmp_path, capsys):
    request = {"messages": [{"role": "user", "content": "Which wood?"}]}
    saved = tmp_path / "saved.jsonl"
    saved.write_text(json.dumps({"id": "kiln", "request": request, "response": completion()}))
    (tmp_path / "q.jsonl").write_text(json.dumps(ROWS[0]))
    metadata = {"file": str(tmp_path / "q.jsonl")}
    words = ["import", str(saved), "--tasks", "uspace_custom"]
    words += ["--model_args", f"run_dir={tmp_path / 'runs'}", "--metadata"]

    assert main([*words, json.dumps(metadata)]) == 1
    assert '"columns": {"context": null}' in capsys.readouterr().err
    assert main([*words, json.dumps(metadata | {"columns": {"context": None}})]) == 0


def test_check_shows_a_whole_conversation(tmp_path, server, capsys):
    assert main(["check", *server_flags(tmp_path, server, rows=ROWS[1:])]) == 0
    shown = capsys.readouterr().out
    for message in SENT:
        assert f"[{message['role']}]\n{message['content']}" in shown


@pytest.mark.slow
def test_local_weights_read_all_of_a_question(tmp_path, weights):
    # The model samples, and not every answer ends well. The baselines need some that do.
    repeats = [{**ROWS[1], "id": f"boat-{number}"} for number in range(4)]
    command(*flags(tmp_path, "hf", weights, rows=ROWS + repeats))
    traces = traces_by_id(tmp_path / "runs")

    tokenizer = tiny.tokenizer()
    turns = "".join(f"<{turn['role']}>{turn['content']}<eos>" for turn in SENT)
    assert tokenizer.decode(traces["boat"].prompt_ids) == f"<bos>{turns}<assistant><think>"
    assert KILN in tokenizer.decode(traces["kiln"].prompt_ids)
    add_follow_up_scores(tmp_path, f"pretrained={weights['pretrained']}")
    assert list(traces["boat"].item.messages) == [SAILING, *BOAT]


def test_a_long_passage_is_refused_and_never_cut(tmp_path, weights):
    rows = [{**ROWS[0], "context": KILN * 2000}]
    with pytest.raises(UspaceError, match="do not fit"):
        command(*flags(tmp_path, "hf", weights, rows=rows))


def test_a_template_that_drops_a_questions_system_message_is_refused(tmp_path, weights, capsys):
    dropping = tiny.THINKING_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    words = flags(tmp_path, "hf", weights | {"chat_template_args": {"chat_template": dropping}})
    words[words.index("Be brief.")] = ""
    assert main(["check", *words]) == 1
    assert "Item boat has a system message" in capsys.readouterr().err


def test_a_conversation_without_a_template_holds_one_question_at_most():
    tokenizer = tiny.tokenizer()
    plain = ChatFormatter(tokenizer, "plain")
    assert tokenizer.decode(plain.encode_conversation([SAILING, BOAT[0]])).endswith(
        "You sail.\n\nMy boat is called Heron."
    )
    assert plain.encode_conversation(BOAT) is None
