"""A gate words a new question as the labelled ones were, with passages and conversations too."""

import json
import re

import pytest
from driving import command
from stub_server import Stub, completion, entry

from lm_eval_uspace import UspaceError, load_gate, load_model
from lm_eval_uspace.analysis.gate_wordings import has_wording, worded_prompt
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.data.prompts import conversation_item, wording_of

KILN = "The kiln burns beech."
BOAT = [
    {"role": "user", "content": "My boat is Heron."},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "What is my boat?"},
]
ROWS = [
    {"question": "Which wood?", "answer": "beech"},
    {"question": "Which wood?", "answer": "beech", "context": KILN},
    {"question": "Is it oak?", "answer": "no"},
    {"question": "Is it oak or beech?", "answer": "beech", "context": KILN},
    {"question": "Is it oak?", "answer": "no", "context": KILN},
    {"question": "Which?", "answer": "B", "options": ["oak", "beech"], "context": KILN},
    {"question": BOAT, "answer": "Heron"},
]


def labelled(folder, rows, **settings):
    """Return the rows' items, and the wordings that a gate made from them would store."""
    (folder / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    items, item_set = load_items("custom", file=folder / "q.jsonl", **settings)
    wordings = sorted({(item.kind, wording_of(item, item_set.wording)) for item in items})
    return items, wordings


def prompt(wordings, question, options=(), context=None, **columns):
    defaults = {"subject": "", "kind": "", "is_imported": False}
    return worded_prompt(
        wordings, question, options=options, context=context, columns=columns, **defaults
    )


def as_asked(text):
    """Return the item of a live request, of which only the whole prompt is known."""
    return conversation_item("", [{"role": "user", "content": text}])


@pytest.mark.parametrize("own_wording", [None, "At {shop}: {question}"])
def test_each_labelled_question_is_worded_again_as_it_was_asked(tmp_path, own_wording):
    rows = [{**row, "shop": "Tern"} for row in ROWS]
    items, wordings = labelled(tmp_path, rows, prompt=own_wording)
    texts = [wording for _, wording in wordings]
    for item in items:
        question = [*item.history, {**BOAT[-1]}] if item.messages else item.question
        worded = prompt(wordings, question, item.options, item.context or None, **item.columns)
        assert worded == (list(item.messages) if item.messages else item.prompt)
        assert has_wording(item, texts)
        assert has_wording(as_asked(item.prompt), texts)


def test_a_gate_for_passages_does_not_hold_without_one_nor_the_reverse(tmp_path):
    (with_passage,), passage_wordings = labelled(tmp_path, [{**ROWS[1], "kind": "math"}])
    (plain,), plain_wordings = labelled(tmp_path, [{**ROWS[0], "kind": "math"}])

    for item, wordings in ((plain, passage_wordings), (with_passage, plain_wordings)):
        texts = [wording for _, wording in wordings]
        assert not has_wording(item, texts)
        assert not has_wording(as_asked(item.prompt), texts)
    with pytest.raises(UspaceError, match="Pass it as context="):
        prompt(passage_wordings, "Which wood?")
    with pytest.raises(UspaceError, match="Remove context="):
        prompt(plain_wordings, "Which wood?", context=KILN)


def test_a_placed_column_must_be_given_and_no_other(tmp_path):
    _, wordings = labelled(tmp_path, [{**ROWS[0], "shop": "Tern"}], prompt="{shop}: {question}")
    for columns in ({}, {"shop": "Tern", "town": "Marlow"}):
        with pytest.raises(UspaceError, match="needs shop="):
            prompt(wordings, "Which wood?", **columns)


def unsure_on_every_third(body):
    number = int(re.search(r"\d+", str(body["messages"]))[0])
    is_wrong = number % 3 == 0
    pieces = ["It is ", "Rome" if is_wrong else "Paris", ""]
    doubt = 0.1 + is_wrong + number % 7 / 50
    return completion(pieces, entries=[entry(piece, -doubt) for piece in pieces])


def tour(number):
    """Return a conversation with a system message, whose last message is always the same."""
    return [
        {"role": "system", "content": "You are a guide."},
        {"role": "user", "content": f"Think of stop {number}."},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Where is it?"},
    ]


@pytest.mark.slow
def test_a_gate_from_conversations_that_end_alike_keeps_a_new_conversation(tmp_path):
    labelled(tmp_path, [{"question": tour(number), "answer": "Paris"} for number in range(240)])
    runs = tmp_path / "runs"
    with Stub(unsure_on_every_third) as server:
        command(
            *("--model", "uspace-api", "--tasks", "uspace_custom"),
            *("--model_args", f"base_url={server.url},model=m,run_dir={runs}"),
            *("--metadata", json.dumps({"file": str(tmp_path / "q.jsonl")})),
            limit=None,
        )
        assert main(["calibrate", str(runs), "--risk", "0.1", "--out", str(tmp_path / "gate")]) == 0
        gate = load_gate(tmp_path / "gate")
        model = load_model(base_url=server.url, model="m")

        assert gate.prompt(tour(1000)) == tour(1000)
        assert gate.reason(model.ask(gate.prompt(tour(1000)))) is None
        assert "over the threshold" in gate.reason(model.ask(gate.prompt(tour(999))))


def test_a_wording_without_a_field_fits_only_its_own_text():
    wordings = ["Name the wood.", "Be brief. {question}"]
    assert has_wording(as_asked("Name the wood."), wordings)
    assert has_wording(as_asked("Be brief. Which wood?"), wordings)
    assert not has_wording(as_asked("Name the wood. Name the wood."), wordings)


def test_a_conversation_of_the_kind_sentence_gets_the_wording_that_a_task_gives_it():
    wordings = [("short", "{question}"), ("short", "Be brief. {question}")]
    rest = {"options": [], "subject": "", "context": None, "columns": {}, "is_imported": False}
    assert worded_prompt(wordings, BOAT, kind="", **rest) == BOAT
    worded = worded_prompt(wordings, BOAT, kind="sentence", **rest)
    assert worded[-1]["content"] == "Be brief. What is my boat?"
