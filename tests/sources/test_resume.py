import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from driving import assert_same_traces, evaluate, traces_by_id, two_ranks
from forks import run_forked
from places import TESTS

from lm_eval_uspace import load_runs
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.recorder import Recorder

pytestmark = pytest.mark.slow

KILLABLE = TESTS / "killable.py"
LIMIT = 41


@pytest.fixture(scope="module")
def whole(thinker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, evaluate(thinker, folder, limit=LIMIT)["results"]


@pytest.fixture
def generated(monkeypatch):
    """The ids of the traces that are generated from here on."""
    ids, trace = [], Job.trace
    monkeypatch.setattr(Job, "trace", lambda *a, **k: ids.append(a[3].id) or trace(*a, **k))
    return ids


def assert_same_run(folder, whole):
    assert_same_traces(traces_by_id(folder), traces_by_id(whole[0]))
    logged = Path(f"{folder}.log").read_text().split()
    assert len(logged) == len(set(logged)) == LIMIT
    table = json.loads(Path(f"{folder}.json").read_text())["uspace_demo"]
    assert table == pytest.approx(whole[1]["uspace_demo"], nan_ok=True)


def test_a_run_that_is_killed_again_and_again_ends_as_an_uninterrupted_one(
    thinker, whole, tmp_path
):
    stops = ["SIGKILL:0", "SIGKILL:7", "SIGINT:11", "full_disk:5", "SIGKILL:16"]
    output = run_forked(KILLABLE, thinker, tmp_path / "run", LIMIT, *stops)
    assert "No space left on device" in output
    assert "39 already done" in output
    assert_same_run(tmp_path / "run", whole)


def test_two_processes_fit_one_basis_and_give_the_table_of_one(thinker, whole, tmp_path):
    words = [sys.executable, KILLABLE, thinker, tmp_path / "run", str(LIMIT)]
    env = os.environ | {"USPACE_CACHE_DIR": str(tmp_path / "cache")}
    with (tmp_path / "stderr").open("a") as log:  # Not forks: each must also exit cleanly.
        ranks = [subprocess.Popen(words, env=env | rank, stderr=log) for rank in two_ranks()]
    try:
        codes = [rank.wait(300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    output = (tmp_path / "stderr").read_text()
    assert codes == [0, 0], output[-3000:]
    assert output.count("Fitting the U-Space basis") == 1
    assert "21 to generate" in output
    assert "20 to generate" in output
    assert_same_run(tmp_path / "run", whole)


def test_more_items_seeds_and_tasks_add_to_one_folder(thinker, tmp_path, generated, monkeypatch):
    (questions := tmp_path / "q.csv").write_text("question,answer,kind\n1+1?,2,maths\n")
    runs = tmp_path / "runs"
    evaluate(thinker, runs, limit=3)
    evaluate(thinker, runs, limit=5)
    evaluate(thinker, runs, limit=2, torch_random_seed=41)
    evaluate(thinker, runs, tasks=["uspace_custom"], metadata={"file": str(questions)})
    (run,) = load_runs(runs)
    assert len(generated) == len(list(run.traces())) == 8
    assert len(run.cells()) == 3
    monkeypatch.setattr(Recorder, "loaded", property(lambda _: pytest.fail("loaded the weights")))
    evaluate(shutil.copytree(thinker, tmp_path / "moved").as_posix(), runs, limit=5)


def test_whatever_changes_a_trace_starts_another_folder(thinker, tmp_path, generated):
    (corpus := tmp_path / "corpus").write_text("Enough text for one passage of a fit.")
    other_template = tiny.save(
        tiny.scripted_thinker(), tmp_path / "a", "!" + tiny.THINKING_TEMPLATE
    )
    nudged = tiny.scripted_thinker()
    nudged.lm_head.weight.data[0, 9] += 1e-3
    changes = [
        {},
        {"pretrained": tiny.save(nudged, tmp_path / "b")},
        {"pretrained": other_template},
        {"dtype": "bfloat16"},
        {"rms_norm_eps": 0.1},
        {"top_p": 0.5},
        {"max_gen_toks": 3},
        {"thinking": False},
        {"block": 1},
        {"gain": "stored"},
    ]
    for change in changes:
        args = {"max_gen_toks": 2, "corpus": str(corpus), **change}
        evaluate(thinker, tmp_path / "runs", limit=1, gen_kwargs=None, model_args=args)
    assert len(load_runs(tmp_path / "runs")) == len(generated) == len(changes)


def test_an_edited_file_regenerates_only_the_changed_question(thinker, tmp_path, generated):
    path = tmp_path / "q.csv"
    for text in ("../a,Who?,Ann\nb,Where?,Rom", "../a,Who else?,Ann\nb,Where?,Rome"):
        path.write_text("id,question,answer\n" + text)
        evaluate(thinker, tmp_path / "runs", tasks=["uspace_custom"], metadata={"file": str(path)})
    assert sorted(generated) == ["../a", "../a", "b"]
    (run,) = load_runs(tmp_path / "runs")
    assert sorted(cell.read("b").item.gold for cell in run.cells()) == ["Rom", "Rome"]


def test_a_damaged_trace_is_named_set_aside_and_made_again(
    thinker, whole, tmp_path, generated, caplog
):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    cut, flipped, *_ = sorted(folder.glob("*/traces/*/*/*/*.safetensors"))
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    evaluate(thinker, folder, limit=LIMIT)
    assert len(generated) == len(list(folder.rglob("set-aside/*"))) == 2
    assert cut.name in caplog.text
    assert flipped.name in caplog.text
    assert_same_traces(traces_by_id(folder), traces_by_id(whole[0]))
