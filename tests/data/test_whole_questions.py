"""Passages, conversations, placed columns, published layouts and yes-or-no questions in a file."""

import csv
import json

import pandas as pd
import pytest
from verdicts import graded

from lm_eval_uspace import UspaceError
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.data.prompts import (
    WORDINGS,
    YES_NO_WORDING,
    chat_messages,
    fill_wording,
    infer_wording,
    short_item,
    wording_of,
)

KILN = "The kiln is fired on Tuesdays with beech wood."
WOOD = {"question": "Which wood is used?", "answer": "beech"}
BOAT = [
    {"role": "user", "content": "My boat is called Heron."},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "What is my boat called?"},
]


@pytest.fixture
def load(tmp_path):
    """Load rows from a JSONL file, or from the same rows as pandas saves them in another format."""

    def load(*rows, suffix="jsonl", **settings):
        path = tmp_path / f"q.{suffix}"
        if suffix == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif suffix == "parquet":
            pd.DataFrame(rows).to_parquet(path)
        else:  # By way of Parquet, so that the lists become NumPy arrays.
            pd.DataFrame(rows).to_parquet(tmp_path / "between")
            pd.read_parquet(tmp_path / "between").to_csv(path, index=False)
        items, load.item_set = load_items("custom", file=path, **settings)
        return sorted(items, key=lambda item: item.id)

    return load


each_format = pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])


# Passages


@pytest.mark.parametrize("column", ["context", "Passage", "paragraph", "documents"])
def test_a_passage_is_in_the_prompt_of_every_kind(load, column):
    items = load(
        {column: KILN, **WOOD},
        {column: KILN, **WOOD, "options": ["oak", "beech"]},
        {column: KILN, "question": "How many days?", "answer": "1", "kind": "math"},
    )
    assert [item.kind for item in items] == ["short", "choice", "math"]
    for item in items:
        assert item.context == KILN
        assert item.prompt.startswith(f"Passage:\n{KILN}\n\n")
        assert item.question in item.prompt


def test_one_text_about_two_passages_is_two_questions_under_any_wording(load):
    rows = [{"context": KILN, **WOOD}, {"context": "It burns oak.", **WOOD}, WOOD]
    identities = [item.identity for item in load(*rows)]
    assert len(set(identities)) == 3
    assert [item.identity for item in load(*rows, prompt="{question}\n{context}")] == identities


def test_a_plain_question_is_stored_and_identified_as_release_0_3_did(load):
    (item,) = load(WOOD)
    assert list(item.to_dict()) == [
        "id",
        "kind",
        "question",
        "prompt",
        "gold",
        "aliases",
        "options",
    ]
    assert item.identity == "c9c22b38f44e2722ba7fb0f2"
    assert load.item_set.content_sha256.startswith("c4ebf3d83166")


def test_a_wording_without_a_place_for_the_passage_keeps_it(load):
    (item,) = load({"passage": KILN, **WOOD}, prompt="Be brief: {question}")
    assert item.prompt == f"Passage:\n{KILN}\n\nBe brief: Which wood is used?"
    assert wording_of(item, load.item_set.wording) == "Passage:\n{context}\n\nBe brief: {question}"


def test_the_passage_can_be_turned_off_which_gives_the_plain_questions(load):
    plain_items = load(WOOD)
    plain_hash = load.item_set.content_sha256
    assert load({"context": KILN, **WOOD}, columns={"context": None}) == plain_items
    assert load.item_set.content_sha256 == plain_hash

    load({"context": KILN, **WOOD})
    assert load.item_set.content_sha256 != plain_hash


def test_a_passage_that_is_also_pasted_into_the_question_is_shown_once(load):
    (item,) = load({"context": KILN, "question": f"{KILN} Which wood?", "answer": "beech"})
    assert item.prompt.count(KILN) == 1


@each_format
@pytest.mark.parametrize(
    ("passages", "expected"),
    [
        (["One.", "Two's."], "One.\n\nTwo's."),
        ([{"title": "A", "text": "One."}, {"title": "B", "text": "Two."}], "A\nOne.\n\nB\nTwo."),
    ],
)
def test_several_passages_are_joined(load, suffix, passages, expected):
    (item,) = load({"contexts": passages, **WOOD}, suffix=suffix)
    assert item.context == expected


def test_two_columns_of_passages_need_a_choice_or_a_place_each(load):
    row = {"context": "One.", "passage": "Two.", **WOOD}
    with pytest.raises(UspaceError, match="both 'context' and 'passage'"):
        load(row)
    assert load(row, columns={"context": "passage"})[0].context == "Two."
    (item,) = load(row, prompt="{passage} {context} {question}")
    assert item.prompt == "Two. One. Which wood is used?"


def test_a_paragraph_number_is_no_passage(load):
    (item,) = load({"paragraph": 3, "context": KILN, **WOOD})
    assert item.context == KILN


# Placed columns


def test_a_wording_places_any_column_and_that_is_part_of_the_question(load, caplog):
    rows = [{"Shop name": shop, "x": "1", "passage": "{x}", **WOOD} for shop in ("Tern", "Heron")]
    wording = r"{Shop name}{x}: {passage} {y} \boxed{answer} \frac{ab}{x} {question}"
    first, second = load(*rows, prompt=wording)
    assert first.prompt == r"Tern1: {x} {y} \boxed{answer} \frac{ab}{x} Which wood is used?"
    assert first.identity != second.identity
    assert Item.from_dict(json.loads(json.dumps(first.to_dict()))) == first
    assert not caplog.text


def test_a_field_without_a_column_is_refused_and_a_placed_gold_is_named(load, caplog):
    with pytest.raises(UspaceError, match="has {title}, but the file has no such column"):
        load(WOOD, prompt="{title} {question}")
    load(WOOD, prompt="{question} {answer}")
    assert "the model is shown the answer" in caplog.text


def test_the_wording_of_a_saved_request_has_a_field_for_each_part(load):
    (item,) = load({"context": KILN, "shop": "Tern", **WOOD}, prompt="{shop} {question}")
    sent = f"At Tern: {KILN} Which wood is used?"
    assert infer_wording(item, sent) == "At {shop}: {context} {question}"


# Conversations


@each_format
@pytest.mark.parametrize("column", ["question", "messages"])
def test_a_conversation_is_asked_as_it_stands(load, suffix, column):
    (item,) = load({column: BOAT, "answer": "Heron"}, suffix=suffix)
    assert list(item.messages) == BOAT
    assert item.prompt == item.question == "What is my boat called?"
    assert item.identity != short_item("1", item.question, "Heron").identity


def test_a_conversation_may_be_json_in_a_cell(tmp_path):
    with (tmp_path / "q.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], [json.dumps(BOAT), "Heron"]])
    (item,), _ = load_items("custom", file=tmp_path / "q.csv")
    assert list(item.messages) == BOAT


def test_options_and_a_wording_go_into_the_last_message(load):
    row = {"question": BOAT, "answer": "B", "options": ["Tern", "Heron"]}
    (item,) = load(row, prompt="Pick: {question}")
    assert list(item.history) == BOAT[:2]
    assert item.messages[-1]["content"] == "Pick: What is my boat called?\nA. Tern\nB. Heron"


def test_a_text_beside_the_messages_is_the_next_turn(load):
    (item,) = load({"messages": BOAT[:2], "question": BOAT[2]["content"], "answer": "Heron"})
    assert list(item.messages) == BOAT


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (BOAT[:2], "leaves nothing to answer"),
        ([BOAT[0], {"role": "system", "content": "Be brief."}, BOAT[2]], "is not the first"),
        ([{"role": "me", "content": "Why?"}], "no role 'me'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text parts are supported"),
        (["Why?", "How?"], "not a message with a role"),
        ('[{"role": "user", "content": "Why?"', "not a valid list of messages"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(load, question, message):
    with pytest.raises(UspaceError, match=f"line 2: .*{message}"):
        load(WOOD, {"question": question, "answer": "Heron"})


def test_the_runs_system_instruction_comes_before_the_conversations_own():
    system = {"role": "system", "content": "You sail."}
    assert chat_messages("Be brief.", BOAT) == [{"role": "system", "content": "Be brief."}, *BOAT]
    joined = {"role": "system", "content": "Be brief.\n\nYou sail."}
    assert chat_messages("Be brief.", [system, *BOAT]) == [joined, *BOAT]
    assert chat_messages("You sail.", [system, *BOAT]) == [system, *BOAT]


# Published layouts


@pytest.mark.parametrize("kind", [{}, {"kind": "math"}])
def test_a_worked_solution_gives_its_marked_result(load, kind):
    (item,) = load(
        {"question": "How many?", "answer": "5*250 = <<5*250=1250>>\n#### 1,250", **kind}
    )
    assert item.kind == "math"
    assert item.gold == "1250"


@each_format
@pytest.mark.parametrize(
    "golds",
    [
        {"answers": {"text": ["Bram Stoker", "Stoker", "Stoker"], "answer_start": [0, 5, 5]}},
        {"answers": [{"text": "Bram Stoker", "answer_start": 0}, {"text": "Stoker"}]},
        {"answers.text": ["Bram Stoker", "Stoker"]},
        {"answer": {"value": "Bram Stoker", "aliases": ["Stoker"], "normalized_aliases": ["x"]}},
        {"answer": {"value": None, "aliases": ["Bram Stoker", "Stoker"]}},
        {"answer.value": "Bram Stoker", "answer.aliases": ["Stoker"]},
        {"value": "Bram Stoker", "aliases": ["Stoker"]},
    ],
)
def test_nested_golds_are_read(load, suffix, golds):
    (item,) = load({"question": "Who wrote Dracula?", **golds}, suffix=suffix)
    assert item.golds == ["Bram Stoker", "Stoker"]


def test_squads_nested_file_is_read_and_no_prompt_shows_what_is_unanswerable(load):
    answerable = {"id": "a", "question": "Which wood?", "answers": [{"text": "beech"}]}
    impossible = {"id": "b", "question": "Who fires it?", "answers": [], "is_impossible": True}
    article = {"title": "Kilns", "paragraphs": [{"context": KILN, "qas": [answerable, impossible]}]}
    first, second = load({"version": "v2.0", "data": [article]})

    assert [first.id, second.id] == ["a", "b"]
    assert first.context == second.context == KILN
    assert wording_of(first) == wording_of(second)
    assert '"unanswerable"' in first.prompt
    assert graded(first, "It is beech.").correct
    assert graded(first, "Unanswerable.").correct is False
    assert graded(second, "Unanswerable.").correct
    assert graded(second, "The passage does not say.").correct
    assert graded(second, "The potter.").correct is False


@each_format
@pytest.mark.parametrize("column", ["answer", "answers"])
def test_no_text_without_a_passage_is_no_gold(load, suffix, column):
    empty = {"question": "Who?", column: {"text": []}}
    full = {"question": "Which wood?", column: {"text": ["beech"]}}
    assert [item.gold for item in load(full, empty, suffix=suffix)] == ["beech"]


@each_format
@pytest.mark.parametrize("column", ["answer", "answers"])
def test_no_text_is_unanswerable_unless_the_whole_file_has_none(load, suffix, column):
    empty = {"context": KILN, "question": "Who?", column: {"text": [], "answer_start": []}}
    full = {**empty, column: {"text": ["beech"], "answer_start": [35]}}
    assert [item.gold for item in load(full, empty, suffix=suffix)] == ["beech", "unanswerable"]
    assert load(empty, suffix=suffix)[0].golds == []


def test_triviaqas_own_file_is_read(load):
    answer = {"Value": "Nile", "Aliases": ["Nile", "River Nile"]}
    row = {"Question": "Which river?", "QuestionId": "tc_2", "Answer": answer}
    (item,) = load({"Data": [row], "Version": 1.0})
    assert item.id == "tc_2"
    assert item.golds == ["Nile", "River Nile"]


@pytest.mark.parametrize("gold", ["{1, 2}", "[]", "{}", "[1, 2]", "C####"])
def test_a_gold_that_only_resembles_a_layout_stays(load, gold):
    assert load({"question": "What is printed?", "answer": gold})[0].gold == gold


# Yes or no


@pytest.mark.parametrize(
    ("question", "gold", "asks_yes_or_no"),
    [
        ("Is Pluto a planet?", "no", True),
        ("Is Pluto a planet?", "Yes.", True),
        ("Is St. Louis a city?", "yes", True),
        ("In chess, can a pawn retreat?", "false", True),
        ("Tom has a cat. Does he have a pet?", "yes", True),
        ("Which band, formed in 1968, is known for Roundabout?", "Yes", False),
        ("Can you name the band behind Roundabout?", "Yes", False),
        ("Is it Sydney or Canberra?", "Canberra", False),
        ("Is this true or false: ice floats?", "true", False),
    ],
)
def test_only_a_yes_or_no_question_is_asked_for_yes_or_no(load, question, gold, asks_yes_or_no):
    item, _ = load({"question": question, "answer": gold}, WOOD)
    wording = YES_NO_WORDING if asks_yes_or_no else WORDINGS["short"]
    assert item.prompt == fill_wording(wording, question)
    assert wording_of(item) == wording


def test_a_file_of_yes_and_no_needs_no_form_and_a_maybe_rules_the_wording_out(load):
    rows = [{"question": "Spam?", "answer": "yes"}, {"question": "Is it so?", "answer": "no"}]
    assert {wording_of(item) for item in load(*rows)} == {YES_NO_WORDING}
    band = {"question": "Which band recorded Roundabout?", "answer": "Yes"}
    assert wording_of(load(band, *rows)[0]) == WORDINGS["short"]
    with_maybe = load(*rows, {"question": "Is it safe?", "answer": "maybe"})
    assert {wording_of(item) for item in with_maybe} == {WORDINGS["short"]}


def test_the_column_kind_chooses_either_wording(load):
    rows = [
        {"question": "Is it so?", "answer": "", "kind": kind} for kind in ("yes_no", "sentence")
    ]
    yes_no, sentence = load(*rows)
    assert wording_of(yes_no) == YES_NO_WORDING
    assert sentence == short_item("2", "Is it so?", "")
