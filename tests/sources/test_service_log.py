"""From a service's log of requests, responses and ratings to a gate."""

import random

import pytest
from importing import documented, run_commands, run_import, snapshot, write_lines
from made_runs import Report
from stub_server import completion, entry

from lm_eval_uspace import UspaceError, load_gate
from lm_eval_uspace.sources.files.ratings import RatingReader


def log_line(topic, logprob=-0.1, **more):
    """Return a line whose conversation differs from the others' only in its first turn."""
    messages = [
        {"role": "system", "content": "You are a help desk."},
        {"role": "user", "content": f"I have a question about order {topic}."},
        {"role": "assistant", "content": "Go ahead."},
        {"role": "user", "content": "When will it come?"},
    ]
    pieces = ["On", " Monday", "."]
    response = completion(pieces, entries=[entry(piece, logprob, top=0) for piece in pieces])
    request = {"model": "m", "messages": messages, "temperature": 0, "logprobs": True}
    return {"request": request, "response": response, **more}


def labels(tmp_path):
    rows = Report(tmp_path / "out", tmp_path / "runs").rows("items")
    return {row["id"]: row["correct"] for row in rows}


@pytest.mark.slow
def test_the_documented_commands_make_a_gate_for_conversations(tmp_path, monkeypatch):
    rng = random.Random(0)
    lines = []
    for topic in range(240):
        is_bad = topic % 4 == 0
        logprob = -rng.uniform(1, 2) if is_bad else -rng.uniform(0.01, 0.5)
        rating = "down" if is_bad else "up"
        lines.append(log_line(topic, logprob, rating=rating if topic % 7 else None))
    write_lines(tmp_path / "service.jsonl", lines)
    monkeypatch.chdir(tmp_path)
    run_commands(documented("guides/gate-from-a-log.md", "2. Import it and make the gate", "sh"))

    gate = load_gate("gate.json")
    sure, unsure = log_line("new", -0.1), log_line("new", -1.8)
    assert not gate.defers(sure["response"], request=sure["request"])
    assert gate.defers(unsure["response"], request=unsure["request"])
    assert "temperature" in gate.reason(
        sure["response"], request=sure["request"] | {"temperature": 1}
    )


@pytest.mark.slow
def test_a_rating_labels_exactly_its_answer(tmp_path):
    ratings = {"a": "Thumbs_Up", "b": -1, "c": None, "d": True, "e": "\N{THUMBS DOWN SIGN}"}
    lines = [log_line(key, id=key, feedback={"thumbs": ratings[key]}) for key in ratings]
    path = write_lines(tmp_path / "log.jsonl", lines)
    assert run_import(tmp_path / "runs", path, "--rating", "feedback.thumbs") == 0
    before = snapshot(tmp_path / "runs")
    assert run_import(tmp_path / "runs", path, "--rating", "feedback.thumbs") == 0
    assert snapshot(tmp_path / "runs") == before
    assert labels(tmp_path) == {"a": "1", "b": "0", "c": "", "d": "1", "e": "0"}


@pytest.mark.slow
@pytest.mark.parametrize("ratings", [("up", "down"), ("down", "up")])
def test_equal_answers_each_keep_their_own_rating(ratings, tmp_path):
    lines = [log_line("same", id=rating, rating=rating) for rating in ratings]
    path = write_lines(tmp_path / "log.jsonl", lines)
    assert run_import(tmp_path / "runs", path, "--rating", "rating") == 0
    assert labels(tmp_path) == {"up": "1", "down": "0"}


@pytest.mark.parametrize(
    ("ratings", "cause"),
    [((1, 5), "line 2: the rating 5"), ((-1, 0), "line 2: the rating 0"), ((None,), "--rating")],
)
def test_unclear_ratings_are_refused(ratings, cause, tmp_path, capsys):
    lines = [log_line(topic, rating=rating) for topic, rating in enumerate(ratings)]
    path = write_lines(tmp_path / "log.jsonl", lines)
    assert run_import(tmp_path / "runs", path, "--rating", "rating") == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("rating", "label"),
    [
        ("thumbs -1", False),
        ("Thumb_-1", False),
        ("thumbs +1", True),
        ("thumbs_1", True),
        ("thumbs-up", True),
        ("ThumbsDown", False),
        ("thumbs - down", False),
    ],
)
def test_a_thumb_keeps_its_sign(rating, label):
    assert RatingReader("rating").label({"rating": rating}, "line 1") is label


@pytest.mark.parametrize("rating", ["thumbs-1", "thumbs - 1"])
def test_a_dash_that_may_be_a_minus_sign_is_refused(rating):
    with pytest.raises(UspaceError, match="neither good nor bad"):
        RatingReader("rating").label({"rating": rating}, "line 1")
