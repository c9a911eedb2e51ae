import random

import plain
import pytest
import tiny
from engines import BASIS, BLOCK, generate, make_runner
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.leaks import HARMONY_MARKER
from lm_eval_uspace.model.transcript import StopRules, Transcript
from lm_eval_uspace.sources.local import report_generation
from lm_eval_uspace.sources.monitor import ANSWERS_BEFORE_WARNING, GenerationMonitor
from lm_eval_uspace.store.settings import ThinkingMarker

WORDS = tiny.tokenizer()
THINK = ThinkingMarker(text="</think>", token=WORDS.convert_tokens_to_ids("</think>"))


def transcribe(text, marker=THINK, *, words=WORDS, budget=999, stops=()):
    transcript = Transcript(StopRules(words, [words.eos_token_id], marker), budget, stops)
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
    got = transcribe(
        f" so></think{last} Rome><eos>", ThinkingMarker(text="</think>", token=None), words=words
    )
    assert got.markers == 1
    assert got.readout == 4
    assert got.answer() == answer + ">"


@pytest.mark.parametrize("written", [">It\n", ">So\n"])
def test_a_stop_string_ends_an_answer_that_began_within_the_markers_token(written):
    words = tiny.tokenizer(added=["</", "think", ">It", ">So\n", "\n"])
    marker = ThinkingMarker(text="</think>", token=None)
    got = transcribe(f" so</think{written} Rome", marker, words=words, stops=["\n"])
    assert got.finish == "stop"
    assert got.rules.decode(got.tokens).endswith(written)
    assert got.answer() == written[1:3]


def test_the_six_tokens_of_gpt_oss_are_one_marker():
    added = ["<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>"]
    text = f"<|channel|>x<|message|> hmm{HARMONY_MARKER} Rome<eos>"
    got = transcribe(
        text, ThinkingMarker(text=HARMONY_MARKER, token=None), words=tiny.tokenizer(added=added)
    )
    assert got.markers == 1
    assert got.readout == 9
    assert got.answer() == "Rome"


def test_stop_strings_count_neither_in_thinking_nor_before_the_answer():
    got = transcribe(" hmm\n\n so</think>\n\n Rome\n\n Paris<eos>", stops=["\n\n"])
    assert got.finish == "stop"
    assert got.answer() == "Rome"
    assert len(got.tokens) == 10


def test_pieces_join_to_the_text_whatever_the_bytes():
    draw = random.Random(0)
    for _ in range(30):
        text = "".join(draw.choices(["é", "日", "🙂", " hmm", "a", "\n", "\ufffd", "<pad>"], k=20))
        got = transcribe(text, None)
        assert "".join(got.pieces()) == text
        assert len(got.pieces()) == len(got.tokens)


@pytest.mark.parametrize(
    ("text", "marker", "message"),
    [
        (" hmm hmm hmm hmm", THINK, "hit the token budget"),
        (" hmm<eos>", THINK, "lack the end-of-thinking marker"),
    ],
)
def test_a_run_that_goes_nowhere_is_reported_after_its_first_traces(text, marker, message, caplog):
    bad, sound = transcribe(text, marker, budget=4), transcribe("</think> A<eos>")
    for first, warned in ((sound, False), (bad, True)):
        with GenerationMonitor("").progress_bar(1000) as watch:
            for transcript in [first] + [bad] * (ANSWERS_BEFORE_WARNING - 1):
                assert not caplog.text
                report_generation(transcript, watch)
        assert (message in caplog.text) == warned


CLOSING = "\n</think>\n\n"
SPELT_OUT = (
    tiny.tokenizer(added=["</", "think", ">\n\n"]),
    ThinkingMarker(text="</think>", token=None),
)


def force(thought, answer, words=WORDS, marker=THINK, *, closing=CLOSING, stops=()):
    """The budget ends after `thought`. As under a stock task, white space is not stripped."""
    thinking = words.encode(thought, add_special_tokens=False)
    rules = StopRules(words, [words.eos_token_id], marker, len(thinking), True, closing=closing)
    transcript = Transcript(rules, 99, stops)
    transcript.push_all(thinking)
    transcript.push_all(list(transcript.tokens_to_force))
    transcript.push_all(words.encode(answer, add_special_tokens=False))
    return transcript


@pytest.mark.parametrize(
    ("thought", "model", "closing", "tokens_to_force"),
    [
        (" hmm so", (), None, ["</think>"]),
        (" hmm so", (), CLOSING, ["\n", "</think>", "\n", "\n"]),
        (" hmm\n", (), CLOSING, ["</think>", "\n", "\n"]),
        (" hmm\n", (), "\n\n</think>", ["\n", "</think>"]),
        (" hmm so", SPELT_OUT, CLOSING, ["\n", "</", "think", ">\n\n"]),
        (" hmm <", SPELT_OUT, CLOSING, ["\n", "</", "think", ">\n\n"]),
        (" hmm\n</", SPELT_OUT, CLOSING, ["think", ">\n\n"]),
        (" hmm</think", SPELT_OUT, None, [">"]),
    ],
)
def test_forcing_dictates_what_the_closing_still_lacks(thought, model, closing, tokens_to_force):
    got = force(thought, "Rome\n\n", *model, closing=closing, stops=["\n\n"])
    pieces = got.pieces()
    assert "".join(pieces[: got.forced.start]) == thought
    assert [pieces[place] for place in got.forced] == tokens_to_force
    assert got.readout in got.forced
    assert ">" in pieces[got.readout]
    assert got.markers == 1
    assert got.finish == "stop"
    assert got.answer() == "Rome"


def test_the_marker_stays_its_own_token_where_the_tokenizer_would_merge_it():
    words = tiny.tokenizer(added=["</think>", "\n</think>\n\n"])
    marker = ThinkingMarker(text="</think>", token=words.convert_tokens_to_ids("</think>"))
    assert len(words.encode(CLOSING)) == 1
    got = force(" hmm", "Rome<eos>", words, marker)
    assert got.forced == range(1, 5)
    assert got.readout == 2
    assert got.tokens[2] == marker.token


def test_the_closing_gets_no_space_from_a_tokenizer_that_starts_each_text_with_one():
    core = Tokenizer(models.BPE({"▁": 0, "\n": 1, "</think>": 2}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words = PreTrainedTokenizerFast(tokenizer_object=core)
    assert words.encode("\n") == [0, 1]
    assert StopRules(
        words, [], ThinkingMarker(text="</think>", token=2), closing=CLOSING
    ).closing == [
        1,
        2,
        1,
        1,
    ]


@pytest.mark.parametrize("closing", ["\n", "</think> Answer:"])
def test_a_closing_is_the_marker_and_white_space_only(closing):
    with pytest.raises(ValueError, match="is not the marker"):
        StopRules(WORDS, [], THINK, closing=closing)


@pytest.mark.slow
@pytest.mark.parametrize("steps_at_once", [1, 8])
def test_the_engine_writes_the_whole_closing_and_reads_the_state_at_the_marker(steps_at_once):
    model, rules = tiny.random_model(), StopRules(WORDS, [], THINK, 3, closing=CLOSING)
    jobs = [Job(list(range(5 + row)), rules, 10, sampling_seed=row) for row in range(3)]
    for job in generate(make_runner(model), jobs, steps_at_once=steps_at_once):
        assert rules.decode(job.tokens[3:7]) == CLOSING
        assert job.forced == range(3, 7)
        assert job.readout == 4
        trace = job.trace("", 0, None, make_runner(model).architecture)
        plain.assert_trace_matches(trace, model, BLOCK, BASIS)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Rome<eos>", "Rome"),
        ("The user asks for <b>Rome</b><eos>", "The user asks for <b>Rome</b>"),
        ("Rome<system>", "Rome"),
        ("<user>Answer: Rome<eos>", ""),
        ("Rome\n<assistant> hmm", ""),
        ("<｜User｜> Rome<eos>", ""),
        ("<think> maybe Rome<eos>", ""),
        (" maybe Paris</think> Rome<eos>", ""),
    ],
)
def test_a_forced_answer_that_starts_a_new_turn_or_thinks_again_is_none(text, answer):
    words = tiny.tokenizer(added=["<think>", "</think>", "<｜User｜>"])
    got = force(" hmm", text, words, stops=["<system>"])
    assert got.derailed == (not answer)
    assert got.answer() == answer


def test_a_spelt_out_opener_derails_too_and_an_unforced_trace_never_does():
    assert force(" hmm", "<think> Rome<eos>", *SPELT_OUT).answer() == ""
    assert transcribe(" hmm</think><user> Rome<eos>").answer() == "Rome"
