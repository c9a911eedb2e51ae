"""Thinking that the chat template does not announce."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from driving import evaluate, traces_by_id
from made_runs import Report, make_trace

from lm_eval_uspace import UspaceError, load_model
from lm_eval_uspace.model.leaks import (
    find_thinking_marker,
    marker_of_opened_block,
    unknown_tokens,
)


@pytest.fixture(scope="module")
def quiet_thinker(tmp_path_factory):
    """It opens the thinking block itself, and its template knows nothing of that."""
    model, words = tiny.scripted_thinker(poison=False), tiny.tokenizer()
    start, opener = words.convert_tokens_to_ids(["<assistant>", "<think>"])
    with torch.no_grad():
        model.model.embed_tokens.weight[start, 4] = model.lm_head.weight[opener, 4] = 0
        model.model.embed_tokens.weight[start, 4] = 300
        model.lm_head.weight[opener, 4] = 8
    return tiny.save(model, tmp_path_factory.mktemp("quiet"), tiny.PLAIN_TEMPLATE)


@pytest.mark.parametrize(
    ("text", "opened", "any_thinking"),
    [
        ("<think>Maybe Paris or Tokyo</think>Rome", "</think>", True),
        ("\n<think>\nMaybe", "</think>", True),
        ("Well. <reasoning>Paris?</reasoning> Rome", "</reasoning>", True),
        ("<|channel>thought\nParis?<channel|>Rome", "<channel|>", True),
        ("Maybe Paris</think>Rome", None, True),
        ("<think>\n\n</think>\n\nRome", None, False),
        ("<|channel>thought\n<channel|>Rome", None, False),
        ("</think>Rome", None, False),
        ("R1 writes a <think> tag first.", None, False),
    ],
)
def test_only_a_block_with_text_in_it_is_thinking(text, opened, any_thinking):
    assert marker_of_opened_block(text) == opened
    assert bool(find_thinking_marker(text)) == any_thinking


@pytest.mark.slow
def test_the_run_stops_at_once_and_the_named_arguments_mend_it(quiet_thinker, tmp_path):
    with pytest.raises(
        UspaceError, match="thinking=True,think_end_token='</think>'.*thinking=False"
    ):
        evaluate(quiet_thinker, tmp_path / "a", limit=3)
    assert not traces_by_id(tmp_path / "a")
    with pytest.raises(UspaceError, match="This model thinks"):
        load_model(quiet_thinker).ask("Why?", max_gen_toks=9)
    mended = {"thinking": True, "think_end_token": "</think>"}
    evaluate(quiet_thinker, tmp_path / "b", limit=9, model_args=mended)
    answers = [trace.answer for trace in traces_by_id(tmp_path / "b").values()]
    assert any(answers)
    assert not any(word in answer for answer in answers for word in tiny.THOUGHTS)


@pytest.mark.slow
def test_an_explicit_no_warns_and_counts_and_the_stored_run_is_not_passed(
    quiet_thinker, tmp_path, caplog
):
    evaluate(quiet_thinker, tmp_path / "runs", limit=5, model_args={"thinking": False})
    assert "5 of the answers hold thinking" in caplog.text
    assert "5 of the answers hold thinking" in Report(tmp_path / "out", tmp_path / "runs").text
    with pytest.raises(UspaceError, match="This model thinks"):
        evaluate(quiet_thinker, tmp_path / "runs", limit=5)


@pytest.mark.slow
def test_an_unknown_special_token_within_answers_is_named(tmp_path, caplog):
    """The end of its thinking is a special token that no list of ours holds."""
    words = tiny.tokenizer(tiny.PLAIN_TEMPLATE, added=("<think>",))
    words.add_special_tokens({"additional_special_tokens": ["<unused0>"]})
    assert words.convert_tokens_to_ids("<unused0>") == tiny.tokenizer().convert_tokens_to_ids(
        "</think>"
    )
    evaluate(
        tiny.scripted_thinker(poison=False),
        tmp_path / "runs",
        limit=9,
        model_args={"tokenizer": words},
    )
    count = sum("<unused0>" in trace.text for trace in traces_by_id(tmp_path / "runs").values())
    message = f"{count} of the answers hold an unknown special token (<unused0>)"
    assert count > 3
    assert message in caplog.text
    assert message in Report(tmp_path / "out", tmp_path / "runs").text


def test_markup_that_stays_in_the_answer_is_no_special_token():
    trace = make_trace(np.random.default_rng(0), "q", wrong=False, answer="<b>")
    assert unknown_tokens(trace) == set()
    assert unknown_tokens(replace(trace, answer="")) == {"<b>"}
