"""The helpers that shape text."""

import pytest

from lm_eval_uspace.utils.formatting import drop_cut_word


@pytest.mark.parametrize("space", [" ", "\n", "\r\n", "\n\n", "\t"])
def test_a_word_before_white_space_is_complete(space):
    assert drop_cut_word(f"Confidence: 95{space}", is_cut=True) == f"Confidence: 95{space}"


def test_the_last_word_is_dropped_only_from_a_truncated_text():
    assert drop_cut_word("Confidence: 9", is_cut=True) == "Confidence: "
    assert drop_cut_word("Confidence: 9", is_cut=False) == "Confidence: 9"
