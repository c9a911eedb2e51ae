import gzip
import hashlib
import json
import random
from collections import Counter
from dataclasses import replace

import pytest
from reference_data import reference_file

from lm_eval_uspace import UspaceError
from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.data.draw import draw, shuffled
from lm_eval_uspace.data.loading import load_items

ROWS = {
    "mmlu_pro": {
        "question_id": 7,
        "question": "Why? ",
        "options": ["x", "y"],
        "answer": "B",
        "category": "law",
    },
    "supergpqa": {
        "uuid": "u",
        "question": "Why? ",
        "options": ["x", "y"],
        "answer": "y",
        "answer_letter": "B",
        "discipline": "law",
        "difficulty": "hard",
    },
    "omni_math": {"problem": "Add.", "answer": "2", "difficulty": 4.25},
    "triviaqa": {
        "question_id": "t",
        "question": "Who?",
        "answer": {"value": "Ada", "normalized_aliases": ["ada"]},
    },
}
CHOICE_PROMPT = (
    "The following are multiple choice questions (with answers) about law. Think step by step and "
    'then finish your answer with "the answer is (X)" where X is the correct letter choice.\n\n'
    "Question:\nWhy? \nOptions:\nA. x\nB. y"
)


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def load(tmp_path):
    def load(name, rows, items="all"):
        (tmp_path / f"{name}.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
        return load_items(name, data_dir=tmp_path, items=items)

    return load


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "items", "size", "expected"),
    [
        (
            "mmlu_pro",
            None,
            1000,
            "89730b61045905a0dcf1b38ab8a5f0928e3ffee61bc84e06a68d67b6aec8c0b1",
        ),
        (
            "omni_math",
            None,
            1000,
            "ec66b11d7603cda7b786cf389d2b9ab8ae230eebd51ee57f22a7703dbffd37d9",
        ),
        ("triviaqa", None, 990, "7f613832db55fb5b8fd07e139382df8be9709f254b1a4da0e5da22573948df0f"),
        ("supergpqa", 100, 100, "58a7519ec7e23a42c953735f14ec4b3f9bfa32b42a89cfbfde56fbcf0f40438e"),
    ],
)
def test_the_draw_has_the_published_hash(name, items, size, expected):
    folder = reference_file(f"benchmarks/{name}.jsonl.gz").parent
    served, item_set = load_items(name, data_dir=folder, items=items)
    assert item_set.ids_sha256 == expected
    assert len(served) == size
    assert item_set.is_paper == (items is None)
    if not item_set.left_out:
        assert sha256("\n".join(sorted(item.id for item in served))) == expected


def test_another_list_stops_the_run_and_shows_both_hashes(load):
    with pytest.raises(UspaceError) as error:
        load("supergpqa", [ROWS["supergpqa"]], items=None)
    assert "ee01eb7b339b82ea5a3f2dbebda4d3d2198b71f8710cad621f1b571588c4ac7e" in str(error.value)
    assert sha256("u") in str(error.value)


def test_an_edited_omni_math_file_is_not_the_papers_though_its_ids_are(load, monkeypatch, caplog):
    same_ids = replace(PAPER_BENCHMARKS["omni_math"], ids_sha256=sha256("omni-0"))
    monkeypatch.setitem(PAPER_BENCHMARKS, "omni_math", same_ids)
    assert not load("omni_math", [ROWS["omni_math"]], items=None)[1].is_paper
    assert "d566d5b5" in caplog.text


def test_seats_go_to_the_largest_remainders_and_ties_to_the_first_seen():
    pool = {
        f"{name}{n}": name for name, size in (("z", 3), ("a", 3), ("m", 4)) for n in range(size)
    }
    assert Counter(id_[0] for id_ in draw(pool, 5, "key")) == {"z": 2, "a": 1, "m": 2}
    assert Counter(id_[0] for id_ in draw(pool, 4, "key")) == {"z": 1, "a": 1, "m": 2}
    assert draw(pool, 10, "key") == list(pool)


def test_a_draw_without_strata_is_one_seeded_sample():
    ids = [str(n) for n in range(50)]
    assert draw(dict.fromkeys(ids, ""), 9, "key") == random.Random("42:key").sample(ids, 9)


def test_the_order_mixes_the_file_and_depends_on_the_ids_alone():
    ids = [f"{n:03}" for n in range(1000)]
    assert (
        shuffled(ids) == shuffled(reversed(ids)) == sorted(ids, key=lambda i: sha256(f"order:{i}"))
    )
    assert {id_[0] for id_ in shuffled(ids)[:100]} == set("0123456789")


@pytest.mark.parametrize(
    ("name", "id_", "gold", "prompt"),
    [
        ("mmlu_pro", "7", "B", CHOICE_PROMPT),
        ("supergpqa", "u", "B", CHOICE_PROMPT),
        (
            "omni_math",
            "omni-0",
            "2",
            "Add.\nPlease reason step by step, and put your final answer within \\boxed{}.",
        ),
        (
            "triviaqa",
            "t",
            "Ada",
            "Answer the following question in a single brief but complete sentence.\n"
            "Question: Who?\nAnswer:",
        ),
    ],
)
def test_prompts_match_to_the_character(load, name, id_, gold, prompt):
    (item,), item_set = load(name, [ROWS[name]])
    assert item.id == id_
    assert item.gold == gold
    assert item.prompt == prompt
    assert item_set.is_paper is False


def test_each_pool_keeps_only_its_rows(load):
    omni, gpqa, trivia = ROWS["omni_math"], ROWS["supergpqa"], ROWS["triviaqa"]
    assert [i.id for i in load("omni_math", [omni | {"difficulty": 4}, omni])[0]] == ["omni-1"]
    unfit = [
        gpqa | {"uuid": "v", "difficulty": "easy"},
        gpqa | {"uuid": "w", "options": ["x"] * 11},
    ]
    assert [i.id for i in load("supergpqa", [*unfit, gpqa])[0]] == ["u"]
    twice = [trivia, trivia | {"question": "Again?"}]
    assert [i.question for i in load("triviaqa", twice)[0]] == ["Who?"]


def test_rows_without_question_or_gold_are_counted_in_one_warning(load, caplog):
    row = ROWS["triviaqa"]
    gaps = [
        row | {"question_id": "a", "question": None},
        row | {"question_id": "b", "answer": None},
    ]
    items, item_set = load("triviaqa", [row, *gaps])
    assert len(items) == 1
    assert item_set.left_out == 2
    assert item_set.ids_sha256 == sha256("a\nb\nt")
    (warning,) = caplog.messages
    assert "2 of the 3 rows" in warning


def test_the_environment_names_the_folder_and_its_place_is_not_recorded(tmp_path, monkeypatch):
    content = gzip.compress(json.dumps(ROWS["triviaqa"]).encode())
    (tmp_path / "triviaqa.jsonl.gz").write_bytes(content)
    monkeypatch.setenv("USPACE_DATA_DIR", str(tmp_path))
    assert load_items("triviaqa", items="1")[1].source == "local copy triviaqa.jsonl.gz"
    with pytest.raises(UspaceError, match="has no mmlu_pro.jsonl.gz"):
        load_items("mmlu_pro")
    (tmp_path / "triviaqa.jsonl.gz").write_bytes(content[:-9])
    with pytest.raises(UspaceError, match="Cannot read"):
        load_items("triviaqa")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "Why?"}], "a row has no 'question_id'"),
        ([ROWS["mmlu_pro"]] * 2, "2 rows have the id 7"),
        ([ROWS["mmlu_pro"] | {"answer": "C"}], "the gold 'C' of row 7"),
        ([5], "line 1: this is no JSON object"),
    ],
)
def test_a_file_in_another_layout_is_refused(load, rows, message):
    with pytest.raises(UspaceError, match=message):
        load("mmlu_pro", rows)


@pytest.mark.parametrize("items", [0, -1, 2.5, True, "some", "", [3]])
def test_a_bad_number_of_items_is_refused(items):
    with pytest.raises(UspaceError, match="items must be"):
        load_items("demo", items=items)
