import json

import pytest
from verdicts import graded

from lm_eval_uspace import UspaceError
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.data.tasks import TaskItems


@pytest.fixture
def load(tmp_path):
    def load(content, **settings):
        path = tmp_path / "q.csv"
        path.write_bytes(content.encode())
        items, item_set = load_items("custom", file=path, **settings)
        return sorted(items, key=lambda item: item.id), item_set

    return load


def test_each_kind_gets_its_prompt_and_is_graded_as_that_kind(load):
    (short, choice, math), item_set = load(
        "question,answer,aliases,options,kind\n"
        "Who?,Mark Twain,Twain | Clemens,,\n"
        "Which?,b,,red | blue,\n"
        "Half?,1/2,,,Maths\n"
    )
    assert short.id == "1"
    assert short.gold == "Mark Twain"
    assert short.aliases == ("Twain", "Clemens")
    assert choice.prompt.startswith("The following are multiple choice questions (with answers). ")
    assert choice.prompt.endswith("Question:\nWhich?\nOptions:\nA. red\nB. blue")
    assert graded(short, "It was Clemens.").correct
    assert graded(choice, "the answer is (B)").correct
    assert graded(math, r"\boxed{0.5}").correct
    assert item_set.size == 3
    assert item_set.is_paper is False
    assert item_set.source == "own file q.csv"


def test_files_saved_in_different_ways_give_the_same_items_and_hash(load):
    rows = [("Bond's\nnumber?", "007"), ("Sodium, in short?", "NA"), ("Café price?", "1.50")]
    plain = 'question,answer\n"Bond\'s\nnumber?",007\n"Sodium, in short?",NA\nCafé price?,1.50\n'
    excel = (
        '\ufeffMy quiz;\r\n;\r\nAnswer; Question\r\n007;"Bond\'s\r\nnumber?"\r\n'
        "NA ;Sodium, in short?\r\n;\r\n1.50;Cafe\u0301 price?\r\n"
    )
    lines = "\n".join(json.dumps({"question": q, "answer": a}) for q, a in rows)
    items, _ = expected = load(plain)
    assert [(item.question, item.gold) for item in items] == rows
    assert load(excel) == load(lines.replace('"1.50"', "1.50")) == expected


def test_the_content_hash_follows_the_gold_though_the_ids_stay(load):
    before, after = (load(f"question,answer\nWho?,{gold}")[1] for gold in ("Ada", "Alan"))
    assert before.ids_sha256 == after.ids_sha256
    assert before.content_sha256 != after.content_sha256


@pytest.mark.parametrize(
    "cells",
    [
        {"options": ["1.50", "P(A|B)"]},
        {"options": '["1.50", "P(A|B)"]'},
        {"options": '[1.50, "P(A|B)"]'},
        {"choices": "['1.50', 'P(A|B)']"},
        {"options": "['1.50'\n 'P(A|B)']"},
        {"options": "1.50 | P(A|B)"},
        {"options": "A) 1.50\nB) P(A|B)"},
        {"A": "1.50", "B": "P(A|B)", "C": ""},
        {"option_a": "1.50", "option_b": "P(A|B)"},
    ],
)
def test_options_may_be_listed_in_any_usual_way(load, cells):
    (item,), _ = load(json.dumps({"question": "Which?", "answer": "B", **cells}))
    assert item.kind == "choice"
    assert item.options == ("1.50", "P(A|B)")
    assert item.gold == "B"


@pytest.mark.parametrize("answer", ["B", "b", "(B)", "B.", "Blue", "B. blue"])
def test_a_gold_may_be_the_letter_or_the_text(load, answer):
    assert load(f"question,answer,options\nWhich?,{answer},red|blue")[0][0].gold == "B"


def test_a_list_of_short_answers_is_a_gold_and_aliases(load):
    (item,), _ = load('{"question": "Who?", "answer": ["Twain", "Clemens"], "aliases": null}')
    assert item.gold == "Twain"
    assert item.aliases == ("Clemens",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,gold\nWho?,Ada", "no column named 'answer'"),
        ("id,question,answer\n7,Who?,Ada\n7,Why?,So", "line 3: the id '7' is also on line 2"),
        ("id,question,answer\n,Who?,Ada", "line 2: the id is blank"),
        ("question,answer,options\nWhich?,C,x|y", "line 2: the answer 'C' is not among the 2"),
        ("question,answer,options\nWhich?,1,x|y", "line 2: the answer '1' is not among the 2"),
        ("question,answer,options\nBlood?,A,O|A|B", "line 2: .* could mean option A or B"),
        ("question,answer,options\nWhich?,A,x;y", "line 2: the options read as"),
        ("question,answer,options\nWhich?,A,x||y", "line 2: the options read as"),
        ("question,answer,kind\nWhich?,A,choice", "line 2: .* has no options"),
        ("question,answer,kind\nWho?,Ada,essay", "line 2: there is no kind 'essay'"),
        ("question,answer\nWhich? A. x B. y,B", "every answer is a letter"),
        ('question,answer,aliases,kind\nWhere?,x,"[0, 1]",math', "one expression or several"),
        ("question,answer,aliases,kind\nWhat?,x,2|x|+1,math", "one expression or several"),
        ('{"question": "Half?", "answer": "\\frac12"}', "line 1: .* double each backslash"),
        ('{"question": "Who?", "answer": {"name": "Ada"}}', "line 1: the answer is an object"),
        ('{"question": "Roots?", "answer": [1, 2], "kind": "math"}', "line 1: .* is a list"),
        ("question,answer\nWho?,\n,Ada", "No row"),
    ],
)
def test_a_bad_row_is_refused_and_named(load, content, message):
    with pytest.raises(UspaceError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\nWho?,Ada\nWhy?,", "1 of the 2 rows"),
        ("question,answer\nWho?,Ada\nSign?,%", "line 3 (1 in all): an answer or alias is only"),
        ("question,answer,aliases\nWho?,Ada,King; Byron", "line 2 (1 in all): the aliases are"),
        ("question,answer\nHow many?,12.0", "Drop the .0"),
        ("question,answer,alias\nWho?,Ada,Byron", "['alias'] are not used"),
        ("question,answer,kind\nWhat?,It is 12 if n is 3,math", "cannot be read as maths"),
    ],
)
def test_a_doubtful_row_gets_one_warning(load, caplog, content, message):
    load(content)
    (warning,) = caplog.messages
    assert message in warning


def test_a_number_of_items_draws_from_the_file(load):
    content = "question,answer\n" + "".join(f"Q{n}?,A{n}\n" for n in range(20))
    few, everything = load(content, items=5)[0], load(content)[0]
    assert len(few) == 5
    assert len(everything) == 20
    assert set(few) < set(everything)


def test_the_task_without_a_file_says_how_to_give_one():
    with pytest.raises(UspaceError, match="--metadata"):
        load_items("custom")


@pytest.mark.parametrize("name", ["uspace_custom", "my_exam"])
@pytest.mark.parametrize(("first_column", "expected"), [("id", False), ("topic", True)])
def test_row_numbers_are_known_as_such_under_any_task_name(tmp_path, name, first_column, expected):
    path = tmp_path / "q.csv"
    path.write_text(f"{first_column},question,answer\n1,Who?,Twain\n")
    task = TaskItems.load(name, {"file": str(path)}, benchmark="custom")
    assert task.has_row_number_ids is expected


def test_another_tasks_file_does_not_make_the_demos_ids_row_numbers(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text("question,answer\nWho?,Twain\n")
    assert not TaskItems.load("uspace_demo", {"file": str(path)}).has_row_number_ids
