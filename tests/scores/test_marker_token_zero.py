"""A thinking marker whose token has the id 0 is a single token like any other."""

from types import SimpleNamespace

from lm_eval_uspace.model.follow_up_questions import _marker_tokens
from lm_eval_uspace.scores.studies import padding
from lm_eval_uspace.store.settings import ThinkingMarker

MARKER = ThinkingMarker(text="</think>", token=0)


def test_a_short_reply_uses_the_id_and_does_not_encode_the_text():
    assert _marker_tokens(tokenizer=None, marker=MARKER) == [0]


def test_the_filler_goes_before_the_read_out():
    recorder = SimpleNamespace(prompt_encoder=lambda _setup: SimpleNamespace(marker=MARKER))
    study = SimpleNamespace(recorder=recorder, setup=None)
    trace = SimpleNamespace(readout=5, forced=range(0))
    assert padding.PaddingStudy._filler_position(study, trace) == 5
