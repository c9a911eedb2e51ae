"""Responses of /v1/responses and /v1/completions, and responses with several choices."""

import pytest
from openai.types import Completion as TextCompletion
from openai.types.responses import Response
from stub_server import completion, entry

from lm_eval_uspace import UspaceError, score
from lm_eval_uspace.sources.chat.live import live_trace, live_traces

PIECES = ["It", " is", " mercury", "."]
LOGPROBS = [-0.1, -0.2, -0.3, -0.4]


def responses_api(*earlier_output, thinking_tokens=0, **changes):
    entries = [entry(piece, value, top=0) for piece, value in zip(PIECES, LOGPROBS, strict=True)]
    part = {"type": "output_text", "text": "".join(PIECES), "logprobs": entries}
    return {
        "object": "response",
        "status": "completed",
        "model": "m",
        "output": [*earlier_output, {"type": "message", "role": "assistant", "content": [part]}],
        "usage": {
            "input_tokens": 20,
            "output_tokens": 4 + thinking_tokens,
            "output_tokens_details": {"reasoning_tokens": thinking_tokens},
            "total_tokens": 24 + thinking_tokens,
        },
        **changes,
    }


def text_completion(echoed=()):
    tokens = [*echoed, *PIECES]
    values = [None, -5.0][: len(echoed)] + LOGPROBS
    logprobs = {"tokens": tokens, "token_logprobs": values, "top_logprobs": None}
    choice = {"index": 0, "text": "".join(tokens), "finish_reason": "stop", "logprobs": logprobs}
    return {
        "object": "text_completion",
        "model": "m",
        "choices": [choice],
        "usage": {"prompt_tokens": 2, "completion_tokens": 4},
    }


def several(*replies, unlisted=0, **usage):
    choices = [reply["choices"][0] | {"index": index} for index, reply in enumerate(replies)]
    total = sum(reply["usage"]["completion_tokens"] for reply in replies) + unlisted
    usage = {"prompt_tokens": 9, "completion_tokens": total, **usage}
    return completion() | {"choices": choices, "usage": usage}


@pytest.mark.parametrize(
    "response",
    [
        responses_api(),
        responses_api({"type": "reasoning", "summary": []}),
        Response.construct(**responses_api()),
        text_completion(),
        text_completion(echoed=["Which", "?"]),
        TextCompletion.construct(**text_completion()),
    ],
)
def test_other_endpoints_give_the_same_answer_and_scores(response):
    trace = live_trace(response)
    assert trace.answer == "It is mercury."
    assert score(response).status == "scored"
    assert score(response)["length"] == 4
    assert score(response)["mean_nll"] == pytest.approx(0.25)


def test_a_summary_is_not_the_thinking():
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Metals."}]}
    response = responses_api(summary, thinking_tokens=60)
    assert score(response) == {"length": 64}
    assert live_trace(response).thinking
    assert live_trace(response).answer == "It is mercury."


@pytest.mark.parametrize(
    ("reason", "changes", "status"),
    [
        ("max_output_tokens", {"status": "incomplete"}, "truncated"),
        ("max_output_tokens", {"status": "incomplete", "output": []}, "truncated"),
        ("content_filter", {"status": "incomplete"}, "no_answer"),
        (None, {"output": [{"content": [{"type": "refusal", "refusal": "No."}]}]}, "no_answer"),
        (None, {"output": [{"type": "function_call", "name": "look_up"}]}, "missing"),
        (None, {"status": "failed"}, "missing"),
        (None, {"status": "in_progress"}, "missing"),
    ],
)
def test_an_unfinished_response_has_its_status(reason, changes, status):
    response = responses_api(incomplete_details={"reason": reason}, **changes)
    assert score(response).status == status


@pytest.mark.parametrize(("unlisted", "lengths"), [(0, [4, 2, 3]), (2, [5, 3, 3])])
def test_each_choice_has_its_own_length(unlisted, lengths):
    cut = completion(["No", " idea", " at"], finish="length")
    response = several(completion(PIECES), completion(["Lima", "."]), cut, unlisted=unlisted)
    response["choices"].reverse()
    scores = [score(trace) for trace in live_traces(response)]
    assert [values["length"] for values in scores] == lengths
    assert [values["mean_nll"] for values in scores] == pytest.approx([0.25, 0.15, 0.2])
    assert [values.status for values in scores] == ["scored", "scored", "truncated"]
    with pytest.raises(UspaceError, match="3 choices"):
        score(response)


@pytest.mark.parametrize(
    "response",
    [
        several(completion(PIECES, entries=[]), completion(["Lima", "."], entries=[])),
        several(completion(PIECES), completion(PIECES), unlisted=1),
        several(
            completion(PIECES),
            completion(PIECES),
            unlisted=2,
            completion_tokens_details={"reasoning_tokens": 2},
        ),
    ],
)
def test_a_sum_that_cannot_be_divided_gives_no_length(response):
    assert [trace.failure_status for trace in live_traces(response)] == ["missing", "missing"]


def test_a_choice_that_broke_off_does_not_take_the_others_with_it():
    response = several(completion(finish="abort"), completion(PIECES))
    assert [trace.failure_status for trace in live_traces(response)] == ["missing", None]
