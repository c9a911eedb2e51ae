"""`uspace smoke` when something is broken. `.ci/run` calls it on the sound wheel."""

import shutil

import pytest

from lm_eval_uspace.cli import main, smoke


@pytest.mark.slow
def test_it_fails_without_the_registration_and_leaves_nothing(
    thinker, tmp_path, monkeypatch, capsys
):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "_lm_eval_uspace_startup.py").write_text("def watch(): pass")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(smoke, "_build", lambda folder: shutil.copytree(thinker, folder / "model"))
    assert main(["smoke"]) == 1
    output = capsys.readouterr().err
    assert "broke at: lm_eval" in output
    assert "does not find the plugin" in output
    assert not list((tmp_path / "temporary").iterdir())
