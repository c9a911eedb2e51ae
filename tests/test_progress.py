"""What progress looks like on a terminal, in a notebook and in a log file."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from lm_eval_uspace.utils.console import Progress, progress_bar


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    monkeypatch.setattr(
        "lm_eval_uspace.utils.console.time", SimpleNamespace(monotonic=lambda: clock.now)
    )
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    return clock


@pytest.fixture(params=["terminal", "notebook"])
def live(request, clock, capsys, monkeypatch):
    if request.param == "terminal":
        monkeypatch.setattr(type(sys.stderr), "isatty", lambda _stream: True)
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))


def test_a_slow_batch_is_shown_whole(live, clock, capsys):
    with Progress("slow", 32) as bar:
        clock.now += 300
        for _ in range(16):
            bar.finish_one()
        assert "16/32 [05:00<05:00" in capsys.readouterr().err.split("\r")[-1]


def test_slow_work_shows_no_bar_until_the_delay_is_over(live, clock, capsys):
    with Progress("slow", 32, delay=400) as bar:
        clock.now += 300
        bar.finish_one()
        assert capsys.readouterr().err == ""
        clock.now += 300
        bar.finish_one()
        bar.finish_one()
        assert "3/32" in capsys.readouterr().err


def test_fast_work_is_redrawn_only_now_and_then(live, clock, capsys):
    with Progress("fast", 1000) as bar:
        for _ in range(1000):
            clock.now += 0.002
            bar.finish_one()
    assert 0 < capsys.readouterr().err.count("\r") < 6


def test_a_log_gets_a_line_every_half_minute_and_one_at_the_end(clock, capsys):
    with Progress("Generating", 1000) as bar:
        for _ in range(1000):
            clock.now += 0.625
            bar.add_tokens(50)
            bar.finish_one()
    log = capsys.readouterr().err
    lines = log.splitlines()
    assert "\r" not in log
    assert "\x1b" not in log
    assert len(lines) == 625 // 30 + 1
    assert all(line.startswith("Generating") for line in lines)
    assert "1000/1000 [10:25" in lines[-1]
    assert "80 tokens/s" in lines[-1]


def test_a_log_shows_life_while_no_trace_ends(clock, capsys):
    with Progress("Generating", 8) as bar:
        for _ in range(100):
            clock.now += 1
            bar.add_tokens(8)
        assert capsys.readouterr().err.count("0/8") == 3


def test_a_log_goes_on_when_fast_steps_turn_slow(clock, capsys):
    for step in progress_bar(range(1004), desc="Fitting"):
        clock.now += 0.002 if step < 1000 else 40
    counts = [line.split()[2] for line in capsys.readouterr().err.splitlines()]
    assert counts == ["1001/1004", "1002/1004", "1003/1004", "1004/1004", "1004/1004"]


@pytest.mark.parametrize(
    ("options", "lines"),
    [({}, 1), ({"delay": 5}, 0), ({"leave": False}, 0), ({"disable": True}, 0)],
)
def test_quick_work_leaves_in_a_log_what_it_leaves_on_a_terminal(options, lines, clock, capsys):
    with progress_bar(range(3), **options) as bar:
        for _ in bar:
            clock.now += 1
    assert capsys.readouterr().err.count("\n") == lines
