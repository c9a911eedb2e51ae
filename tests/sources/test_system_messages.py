"""The fixed text that several system messages share."""

import pytest

from lm_eval_uspace.sources.files.system_messages import Frame


@pytest.mark.parametrize(
    ("message", "shared"),
    [
        ("Use: A kiln. Be brief.", Frame("Use: ", " Be brief.")),
        ("Using a kiln, be brief.", Frame("Us", "e brief.")),
        ("Use", Frame("Use", "")),
        ("brief.", Frame("", "brief.")),
        ("", Frame("", "")),
    ],
)
def test_a_frame_shrinks_to_what_a_further_message_shares(message, shared):
    assert Frame("Use: ", " Be brief.").shared_with(message) == shared
