"""What the report says of a padding study whose intervals are withheld."""

from unittest import mock

from lm_eval_uspace.analysis.numbers.verdicts import without_zero_width_on_few_items
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.padding_study import _sentences, _summary

WITHHELD = without_zero_width_on_few_items(Interval(1.0, low=1.0, high=1.0, stderr=0.0, n=3))
UNCLEAR = Interval(0.5, low=0.3, high=0.7, stderr=0.1, n=3)
SCOPE = mock.Mock(scores=[], cells=[])


def test_a_study_without_any_interval_has_too_few_answers():
    effects = {(8, "length"): WITHHELD, (8, "msp"): WITHHELD}
    assert list(_sentences(SCOPE, effects)) == [
        "With 8 tokens of padding, there are too few answers to tell whether any score changes."
    ]
    (summary,) = _summary({SCOPE: effects})
    assert "MSP has too few answers" in summary


def test_a_score_without_an_interval_is_not_said_to_stay():
    text = " ".join(_sentences(SCOPE, {(8, "length"): WITHHELD, (8, "msp"): UNCLEAR}))
    assert "no clear change: MSP." in text
    assert "too few answers to tell for Length." in text
