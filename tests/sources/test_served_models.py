"""Shards that were answered by two different served models are refused, and both are named."""

import shutil

import pytest
from driving import command
from stub_server import Stub, completion

from lm_eval_uspace import UspaceError, load_answers, load_runs
from lm_eval_uspace.cli import main

BOTH_NAMES = r"m-may.*m-june|m-june.*m-may"


def run_shard(run_dir, index, before_answer=lambda: None, **served_as):
    def answer(_body):
        before_answer()
        return completion() | served_as

    with Stub(answer) as stub:
        args = f"base_url={stub.url},model=m,num_concurrent=1,run_dir={run_dir},shard={index}/2"
        command("--model", "uspace-api", "--model_args", args, "--tasks", "uspace_demo", limit=6)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """A folder with the first shard of one model, and the second shard of it and of another."""
    folder = tmp_path_factory.mktemp("shards")
    run_shard(folder / "first", 0, model="m-may")
    run_shard(folder / "same", 1, model="m-may", provider="host")
    run_shard(folder / "other", 1, model="m-june")
    return folder


@pytest.mark.slow
def test_shards_of_one_model_merge(shards):
    assert len(load_answers(shards / "first", shards / "same")) == 6


def test_folders_of_two_models_do_not_merge(shards, tmp_path, capsys):
    folders = [str(shards / "first"), str(shards / "other")]

    with pytest.raises(UspaceError, match=BOTH_NAMES):
        load_answers(*folders)
    for words in (["report"], ["calibrate", "--risk", "0.5"]):
        assert main([*words, *folders, "--out", str(tmp_path / "out")]) == 1
        message = capsys.readouterr().err
        assert "m-may" in message
        assert "m-june" in message


def test_folders_that_were_copied_together_are_neither_read_nor_resumed(shards, tmp_path):
    for name in ("first", "other"):
        shutil.copytree(shards / name, tmp_path, dirs_exist_ok=True)

    with pytest.raises(UspaceError, match=BOTH_NAMES):
        load_answers(tmp_path)
    with pytest.raises(UspaceError, match=BOTH_NAMES):
        run_shard(tmp_path, 1, model="m-june")


def test_a_job_sees_the_model_of_a_job_that_began_after_it(shards, tmp_path):
    def finish_the_other_shard():
        shutil.copytree(shards / "first", tmp_path, dirs_exist_ok=True)

    with pytest.raises(UspaceError, match=BOTH_NAMES):
        run_shard(tmp_path, 1, finish_the_other_shard, model="m-june")

    (run,) = load_runs(tmp_path)
    assert len(list(run.traces())) == 3
