import random

import pytest
import tiny

from lm_eval_uspace.model.leaks import HARMONY
from lm_eval_uspace.model.transcript import Rules, Transcript
from lm_eval_uspace.sources.local import show
from lm_eval_uspace.sources.watch import FIRST, Watch
from lm_eval_uspace.store.settings import Marker

WORDS = tiny.tokenizer()
THINK = Marker("</think>", WORDS.convert_tokens_to_ids("</think>"))


def transcribe(text, marker=THINK, *, words=WORDS, budget=999, stops=()):
    transcript = Transcript(Rules(words, [words.eos_token_id], marker), budget, stops)
    transcript.push_all(words.encode(text, add_special_tokens=False))
    return transcript


@pytest.mark.parametrize(
    ("text", "marker", "budget", "expected"),
    [
        (" hmm so</think> Paris<eos>", THINK, 9, ("stop", 1, 2, "Paris")),
        (" hmm</think> A</think> B<eos>", THINK, 9, ("stop", 2, 1, "A</think> B")),
        (" hmm so well<eos>", THINK, 9, ("stop", 0, 2, "")),
        (" hmm so well maybe", THINK, 3, ("length", 0, 1, "")),
        (" hmm so</think> A", THINK, 3, ("length", 1, 2, "")),
        (" Paris<pad> Rome<eos>", None, 4, ("stop", 0, 2, "Paris Rome")),
        ("<eos>", None, 9, ("stop", 0, 0, "")),
    ],
)
def test_finish_markers_readout_and_answer(text, marker, budget, expected):
    got = transcribe(text, marker, budget=budget)
    assert (got.finish, got.markers, got.readout, got.answer()) == expected


@pytest.mark.parametrize(("last", "answer"), [(">", "Rome"), (">\n", "Rome"), (">It", "It Rome")])
def test_a_spelt_out_marker_is_read_at_its_last_token_even_if_that_merges(last, answer):
    words = tiny.tokenizer(added=["</", "think", ">\n", ">It"])
    got = transcribe(f" so></think{last} Rome><eos>", Marker("</think>", None), words=words)
    assert (got.markers, got.readout, got.answer()) == (1, 4, answer + ">")


def test_the_six_tokens_of_gpt_oss_are_one_marker():
    added = ["<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>"]
    text = f"<|channel|>x<|message|> hmm{HARMONY} Rome<eos>"
    got = transcribe(text, Marker(HARMONY, None), words=tiny.tokenizer(added=added))
    assert (got.markers, got.readout, got.answer()) == (1, 9, "Rome")


def test_stop_strings_count_neither_in_thinking_nor_before_the_answer():
    got = transcribe(" hmm\n\n so</think>\n\n Rome\n\n Paris<eos>", stops=["\n\n"])
    assert (got.finish, got.answer(), len(got.tokens)) == ("stop", "Rome", 10)


def test_pieces_join_to_the_text_whatever_the_bytes():
    draw = random.Random(0)
    for _ in range(30):
        text = "".join(draw.choices(["é", "日", "🙂", " hmm", "a", "\n", "\ufffd", "<pad>"], k=20))
        got = transcribe(text, None)
        assert "".join(got.pieces()) == text and len(got.pieces()) == len(got.tokens)


@pytest.mark.parametrize(
    ("text", "marker", "said"),
    [
        (" hmm hmm hmm hmm", THINK, "hit the token budget"),
        (" hmm<eos>", THINK, "lack the end-of-thinking marker"),
    ],
)
def test_a_run_that_goes_nowhere_is_reported_after_its_first_traces(text, marker, said, caplog):
    bad, sound = transcribe(text, marker, budget=4), transcribe("</think> A<eos>")
    for first, warned in ((sound, False), (bad, True)):
        with Watch("").over(1000) as watch:
            for transcript in [first] + [bad] * (FIRST - 1):
                assert not caplog.text
                show(transcript, watch)
        assert (said in caplog.text) == warned
