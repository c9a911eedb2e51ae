"""What the progress bar shows while the next group is at work."""

import pytest

from lm_eval_uspace.utils.console import Progress


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    return now


def test_a_slow_group_is_shown_whole(clock, capsys):
    with Progress("slow", 32) as bar:
        clock[0] = 300
        for _ in range(16):
            bar.finish_one()
        assert "16/32 [05:00<05:00" in capsys.readouterr().err.split("\r")[-1]


def test_fast_work_does_not_flood_a_log(clock, capsys):
    with Progress("fast", 1000) as bar:
        for _ in range(1000):
            clock[0] += 0.002
            bar.finish_one()
    assert capsys.readouterr().err.count("\r") < 6
