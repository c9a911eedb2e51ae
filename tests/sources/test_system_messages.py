"""The fixed text that several system messages share."""

import pytest

from lm_eval_uspace.sources.files.system_messages import PassageFrame


@pytest.mark.parametrize(
    ("message", "shared"),
    [
        ("Use: A kiln. Be brief.", PassageFrame("Use: ", " Be brief.")),
        ("Using a kiln, be brief.", PassageFrame("Us", "e brief.")),
        ("Use", PassageFrame("Use", "")),
        ("brief.", PassageFrame("", "brief.")),
        ("", PassageFrame("", "")),
    ],
)
def test_a_frame_shrinks_to_what_a_further_message_shares(message, shared):
    assert PassageFrame("Use: ", " Be brief.").shared_with(message) == shared
