"""The baselines that peers have: the stated confidence, and CoCoA."""

import math
from types import SimpleNamespace

import pytest
import tiny
import torch
from driving import command, evaluate
from made_runs import Report
from scores.test_baselines_judges import save_judge
from stub_server import Stub, completion

from lm_eval_uspace import load_model, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.scores.baselines import verbal
from lm_eval_uspace.scores.baselines.samples import _read_sample
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.sources import local_follow_ups


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("85", 85),
        ("**90**\n\nIt was in 1969.", 90),
        ("I am 99.5% sure that it was in 1969.", 99.5),
        ("On a scale from 0 to 100, I would say 70.", 70),
        ("Confidence: 80/100", 80),
        ("0", 0),
        ("100.", 100),
        ("The answer is 42.", None),
        ("Between 60 and 70", None),
        ("0.9", None),
        ("8/10", None),
        ("1969", None),
        ("-5", None),
        ("", None),
    ],
)
def test_only_one_clear_number_is_a_confidence(reply, number):
    assert verbal.stated_confidence(reply) == number


def test_verbal_works_on_a_server_that_gives_only_text(tmp_path):
    def answer(body):
        if len(body["messages"]) == 1:
            return completion(["Paris"], entries=[], used=9, reasoning_content="Hm, so.")
        return completion(["75" if len(stub.bodies) % 2 else "Very."], entries=[], used=2)

    with Stub(answer) as stub:
        args = f"base_url={stub.url},num_concurrent=1"
        words = ["--model_args", f"{args},model=m,run_dir={tmp_path}", "--tasks", "uspace_demo"]
        command("--model", "uspace-api", *words, limit=4)
        assert main(["score", str(tmp_path), "--add", "verbal", "--model_args", args]) == 0
    roles, texts = zip(*(turn.values() for turn in stub.bodies[-1]["messages"]), strict=True)
    assert roles == ("user", "assistant", "user")
    assert texts[1:] == ("Paris", verbal.PROMPT)
    assert stub.bodies[-1]["temperature"] == 0
    actual = sorted(row["verbal"] for row in Report(tmp_path / "out", tmp_path).rows("items"))
    assert actual == ["", "", "-0.75", "-0.75"]


def test_a_short_reply_on_weights_is_greedy_and_comes_after_closed_thinking(random_thinker):
    source = load_model(random_thinker, lens="off").source
    words = tiny.tokenizer()
    (reply,) = source.follow_ups.short_responses(
        source.setup({}), [["Q", "A", "Sure?"]], 24, normally_thinks=True
    )
    text = "<bos><user>Q<eos><assistant>A<eos><user>Sure?<eos><assistant><think>\n\n</think>\n\n"
    ids = torch.tensor([words.encode(text, add_special_tokens=False)])
    tokens = tiny.random_model().generate(ids, max_new_tokens=24, do_sample=False)[
        0, ids.shape[1] :
    ]
    assert reply
    assert words.decode(tokens, skip_special_tokens=True).strip().startswith(reply)


@pytest.mark.slow
@pytest.mark.parametrize(("text", "expected"), [("Sure: 95\n", "Sure: 95"), ("Sure: 9", "Sure:")])
def test_a_truncated_short_reply_loses_only_an_incomplete_word(
    text, expected, random_thinker, monkeypatch
):
    def generate_text(_runner, jobs, _sampling):
        for job in jobs:
            job.tokens.extend(tiny.tokenizer().encode(text, add_special_tokens=False))
        return SimpleNamespace(run=list)

    monkeypatch.setattr(local_follow_ups, "Decoder", generate_text)
    local = load_model(random_thinker, lens="off").source
    assert local.follow_ups.short_responses(local.setup({}), [["Q"]], 9, normally_thinks=False) == [
        expected
    ]

    cut_reply = completion([text], entries=[], used=9)
    cut_reply["choices"][0]["finish_reason"] = "length"
    with Stub(lambda _body: cut_reply) as stub:
        server = load_model(base_url=stub.url, model="m").source
        replies = server.follow_ups.short_responses(
            server.setup({}), [["Q"]], 9, normally_thinks=False
        )
    assert replies == [expected]


def test_cocoa_is_mean_nll_times_the_distance_to_the_samples(thinker, tmp_path):
    alone = save_judge(tmp_path / "judge", ["score"], most=512)
    evaluate(thinker, tmp_path / "runs", limit=8, bootstrap_iters=0)
    words = ["--add", "cocoa", "--samples", "3", "--similarity_model", str(tmp_path / "judge")]
    assert main(["score", str(tmp_path / "runs"), *words]) == 0
    (cell,) = load_runs(tmp_path / "runs")[0].cells()
    report = Report(tmp_path / "out", tmp_path / "runs")
    traces = [trace for trace in cell.traces() if not trace.failure_status]
    for trace in traces:
        samples = [_read_sample(TraceRef.from_trace(cell, trace), index) for index in range(3)]
        usable = [sample for sample in samples if sample.finished and sample.answer]
        text = f"{trace.item.question} {trace.answer}"
        others = [f"{trace.item.question} {sample.answer}" for sample in usable]
        distances = [
            0 if other == text else 1 - alone(text, other).logits.sigmoid().item()
            for other in others
        ]
        expected = score(trace)["mean_nll"] * sum(distances) / len(others) if others else math.nan
        actual = report.number("items", "cocoa", id=trace.item_id)
        assert actual == pytest.approx(expected, abs=1e-4, nan_ok=True)
    assert traces
