"""`load_model(...).ask`, as in a notebook."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import plain
import pytest
import tiny

from lm_eval_uspace import UspaceError, load_model
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.sources import recorder

QUESTIONS = [f"What is no. {i}?" + " Say." * (i % 3) for i in range(12)]
WORDS = tiny.tokenizer()


@pytest.fixture(scope="module")
def model(thinker):
    return load_model(Path(thinker))


def tokens(reply):
    return reply.trace.token_ids.tolist()


def test_every_score_equals_a_plain_pass(model):
    weights = tiny.scripted_thinker()
    marker = WORDS.convert_tokens_to_ids("</think>")
    replies = [r for r in model.ask(QUESTIONS, max_gen_toks=9) if r.status != "non_finite"]
    assert {"scored", "truncated"} <= {reply.status for reply in replies}
    for reply in replies:
        logprobs, states = plain.assert_trace_matches(
            reply.trace, weights, model.block, model.basis
        )
        expected = plain.nine_scores(logprobs, states, model.basis, tokens(reply), marker)
        expected["think_entropy"] = expected["ulens"] / expected["a_cone"]
        expected |= {name: expected["deepconf"] for name in SCORES if "deepconf_" in name}
        expected["sum_nll"] = expected["length"] * expected["mean_nll"]
        start = tokens(reply).index(marker) + 1 if marker in tokens(reply) else len(logprobs)
        after = [-logprobs[t, token] for t, token in enumerate(tokens(reply)) if t >= start]
        expected["answer_nll"] = np.mean(after) if after else np.nan
        assert reply.scores == pytest.approx(expected, abs=1e-4, nan_ok=True)
        if reply.status == "scored":
            assert f"</think> {reply.answer}<eos>" in reply.trace.text


def test_a_list_is_batched_and_changes_no_answer(model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recorder, "load_weights", lambda *_: pytest.fail("loaded again"))
    rows = []
    with model.source.recorder.loaded.model.lm_head.register_forward_hook(
        lambda *call: rows.append(len(call[2]))
    ):
        together = model.ask(np.array(QUESTIONS), seed=7)
    assert max(rows) == len(QUESTIONS)
    assert [reply.trace.item.question for reply in together] == QUESTIONS
    assert [tokens(model.ask(text, seed=7)) for text in QUESTIONS] == list(map(tokens, together))
    assert list(map(tokens, model.ask(QUESTIONS, seed=8))) != list(map(tokens, together))
    assert model.ask([]) == []
    assert not list(tmp_path.iterdir())


def test_a_repeated_prompt_gives_further_samples(model):
    replies = model.ask(["Why?"] * 8)
    assert tokens(replies[0]) == tokens(model.ask("Why?"))
    assert len({reply.trace.text for reply in replies}) > 5


def test_messages_go_through_the_template_once(model):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]
    chat = [{"role": role, "content": text} for role, text in turns]
    whole, last, text = model.ask([chat, chat[-1:], "Why?"], temperature=0, max_gen_toks=3)
    expected = "".join(f"<{role}>{text}<eos>" for role, text in turns)
    assert WORDS.decode(whole.trace.prompt_ids) == f"<bos>{expected}<assistant><think>"
    assert last.trace.prompt_ids.tolist() == text.trace.prompt_ids.tolist()
    assert tokens(model.ask(chat, temperature=0, max_gen_toks=3)) == tokens(whole)
    assert len(chat) == 4


@pytest.mark.parametrize(
    ("prompt", "options", "fix"),
    [
        (None, {}, "Pass a text"),
        ({"role": "user", "content": "Why?"}, {}, "Pass a text"),
        (["Why?", 7], {}, "Pass a text"),
        ([{"role": "user"}], {}, "Pass a text"),
        (" ", {}, "nothing to answer"),
        ([{"role": "assistant", "content": "So"}], {}, "nothing to answer"),
        ("Why?", {"seed": None}, "whole number"),
        ("Why?", {"temprature": 1}, "Did you mean temperature"),
        ("x" * 5000, {}, "do not fit"),
    ],
)
def test_bad_input_names_the_fix(model, prompt, options, fix):
    with pytest.raises(UspaceError, match=fix):
        model.ask(prompt, **options)


def test_a_base_model_takes_one_turn_only():
    model = load_model(tiny.random_model(), tokenizer=tiny.tokenizer(None))
    assert WORDS.decode(model.ask("Why?", max_gen_toks=2).trace.prompt_ids) == "Why?"
    with pytest.raises(UspaceError, match="no chat template"):
        model.ask([{"role": "user", "content": text} for text in ("a", "b")])


def test_a_reply_shows_its_tokens_as_text_shaded_by_doubt(model):
    reply = next(reply for reply in model.ask(QUESTIONS) if reply.status == "scored")
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(reply._repr_html_())
    assert {tag for tag, _ in tags} == {"div", "span", "small"}
    assert "".join(texts).startswith(reply.trace.text)
    assert "<eos>" in reply.trace.text
    styles = [attributes["style"] for tag, attributes in tags if tag == "span"]
    shades = [float(style.rpartition(",")[2].removesuffix(")")) for style in styles]
    assert shades == pytest.approx(0.7 * reply.trace.entropy / 4, abs=0.006)


@pytest.mark.slow
def test_a_reply_without_a_lens_names_no_kind_of_doubt(thinker):
    shown = load_model(thinker, lens="off").ask("Who?", max_gen_toks=8)._repr_html_()
    assert "entropy" in shown
    assert "leans to" not in shown
