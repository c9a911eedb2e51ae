"""The report's folder is replaced whole or not at all."""

import errno
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from made_runs import Report, make_columns, write_table

from lm_eval_uspace import UspaceError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "after"),
    [(os, "fsync", 0), (os, "fsync", 12), (Path, "replace", 20), (Path, "replace", 40)],
)
def test_a_full_disk_leaves_the_earlier_report(owner, name, after, tmp_path, monkeypatch):
    out, usual, calls = tmp_path / "out", getattr(owner, name), count()
    Report(out, write_table(tmp_path / "old.csv", make_columns([("old", "t", 1)], 40)))
    (out / "answers.csv").write_text("edited")
    (out / "mine.txt").write_text("mine")
    before, new = (
        contents(out),
        write_table(tmp_path / "new.csv", make_columns([("new", "t", 1)], 40)),
    )

    def failing(*args):
        if next(calls) == after:
            raise OSError(errno.ENOSPC, "No space left on device")
        return usual(*args)

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(UspaceError, match="No space left.*unchanged"):
        Report(out, new)
    assert contents(out) == before
    assert Report(out, new).rows("items", model="new")
    assert [path.read_text() for path in (*out.glob("answers-edited-*"), out / "mine.txt")] == [
        "edited",
        "mine",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("most_bytes", [0, 1000])
def test_no_space_for_temporary_files_gives_one_clear_line(most_bytes, tmp_path):
    resource = pytest.importorskip("resource")
    table = write_table(tmp_path / "t.csv", make_columns([("m", "t", 1)], 40))
    done = subprocess.run(
        [sys.executable, "-B", "-m", "lm_eval_uspace.cli", "report", table],
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("uspace: error: Cannot write a temporary file")
    assert "TMPDIR" in line
