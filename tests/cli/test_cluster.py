"""Jobs side by side: shards, locks, and the commands that prepare a run."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from driving import assert_same_traces, command, evaluate, traces_by_id
from harness.test_stock_tasks import PICK, SAY, Bench
from made_runs import Report, make_trace
from places import TESTS
from scores.test_baselines_judges import save_judge
from stub_server import Stub, completion

from lm_eval_uspace import UspaceError, load_runs
from lm_eval_uspace.cli import main, trial
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.model import memory
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import open_source
from lm_eval_uspace.store.settings import GenerationSettings, Setup

pytestmark = pytest.mark.slow


def slurm_scripts():
    page = (TESTS.parent / "docs/guides/cluster.md").read_text(encoding="utf-8")
    return re.findall(r"```sh\n(#!/bin/bash\n.*?)```", page, re.DOTALL)


def slurm_options(script):
    """Slurm reads no directive after the first command."""
    head = re.match(r"(#.*\n)*", script)[0]
    return dict(re.findall(r"#SBATCH --([\w-]+)=?(.*)", head))


@pytest.mark.parametrize("index", [0, 1])
def test_the_slurm_scripts_ask_for_one_node_with_cores_and_memory(index):
    options = slurm_options(slurm_scripts()[index])
    gpus = int(options["gres"].removeprefix("gpu:"))
    assert options["nodes"] == "1"
    assert int(options["cpus-per-task"]) >= 2 + gpus
    assert int(options["mem"].removesuffix("G")) > 62
    assert re.fullmatch(r"\d+:\d\d:\d\d", options["time"])


@pytest.mark.parametrize(("index", "runs"), [(0, 3 * 3), (1, 1)])
def test_the_slurm_arrays_run_each_shard_once_and_offline(index, runs):
    script = slurm_scripts()[index]
    first, last = slurm_options(script)["array"].split("-")
    stand_ins = 'lm_eval() { echo "$HF_HUB_OFFLINE $*"; }; uspace() { lm_eval "$@"; }'
    loop = f"{stand_ins}\nfor SLURM_ARRAY_TASK_ID in {{{first}..{last}}}; do\n{script}done"
    commands = subprocess.check_output(["bash", "-euc", loop], text=True).splitlines()
    assert len(set(commands)) == len(commands) == 4 * runs
    assert all(line.startswith("1 ") for line in commands)
    for shard in range(4):
        assert sum(f"shard={shard}/4" in line for line in commands) == runs


def test_three_shards_in_processes_of_which_one_is_killed_equal_one_run(thinker, tmp_path):
    def start(index):
        options = json.dumps({"model_args": {"shard": f"{index}/3"}, "bootstrap_iters": 0})
        env = os.environ | {
            "KILLABLE_OPTIONS": options,
            "USPACE_CACHE_DIR": str(tmp_path / "cache"),
        }
        words = [
            TESTS / "killable.py",
            thinker,
            tmp_path / "runs",
            "30",
        ]
        if index == 1:
            words.append("SIGKILL:4")
        return subprocess.Popen(
            [sys.executable, *words], env=env, stderr=subprocess.PIPE, text=True
        )

    jobs = [start(index) for index in range(3)]
    output = "".join(job.communicate()[1] for job in jobs)
    assert [job.returncode for job in jobs] == [0] * 3, output[-3000:]
    assert output.count("Fitting the U-Space basis") == 1
    assert len((tmp_path / "runs.log").read_text().split()) == 30
    evaluate(thinker, tmp_path / "whole", limit=30, bootstrap_iters=0)
    assert_same_traces(traces_by_id(tmp_path / "runs"), traces_by_id(tmp_path / "whole"))
    sharded, whole = (
        Report(tmp_path / f"{name}-out", tmp_path / name) for name in ("runs", "whole")
    )
    assert sharded.rows("metrics") == whole.rows("metrics")


def test_two_jobs_on_one_server_run_pay_for_each_request_once(tmp_path):
    items, item_set = load_items("demo")
    together = threading.Barrier(2)

    def job(url):
        source = open_source("api", base_url=url, model="m")
        setup = source.setup({})
        run = open_run(tmp_path, source, source.settings(setup))
        together.wait()
        fill(source, setup, run, {run.cell("uspace_demo", 1, item_set, "careful"): items[:40]})

    with Stub(lambda _: time.sleep(0.02) or completion()) as stub, ThreadPoolExecutor() as pool:
        list(pool.map(job, [stub.url] * 2))
    assert len(stub.bodies) == len(traces_by_id(tmp_path)) == 40
    assert not list(tmp_path.rglob("*.lock"))


def test_shards_of_uspace_score_cover_the_run_once(thinker, tmp_path, capsys):
    evaluate(thinker, tmp_path / "runs", limit=18, bootstrap_iters=0)
    (tmp_path / "mine.py").write_text("def mine(trace):\n    return 1")
    words, counts = ["score", str(tmp_path / "runs"), "--add"], []
    for shard in ("0/2", "1/2"):
        assert (
            main([*words, f"p_true,{tmp_path}/mine.py:mine", "--model_args", f"shard={shard}"]) == 0
        )
        rows = Report(tmp_path / "out", tmp_path / "runs").rows("items", status="scored")
        counts.append(sum(bool(row["p_true"] and row["mine"]) for row in rows))
    assert 0 < counts[0] < counts[1] == len(rows)
    assert main([*words, "feature_gaps", "--model_args", "shard=0/2"]) == 1
    assert "cannot be sharded" in capsys.readouterr().err
    evaluate(thinker, tmp_path / "part", limit=18, model_args={"shard": "0/2"}, bootstrap_iters=0)
    assert main(["score", str(tmp_path / "part"), "--add", "feature_gaps"]) == 1
    assert "copy any separate run_dirs into one" in capsys.readouterr().err


def test_shards_of_few_shot_stock_tasks_get_the_prompts_of_one_run(thinker, tmp_path):
    bench = Bench(tmp_path)
    tasks = [bench.task("say", **SAY), bench.task("pick", **PICK)]

    def samples(root, more=""):
        args = f"pretrained={thinker},record=True,lens=off,run_dir={tmp_path / root}{more}"
        flags = ["--include_path", tmp_path, "--num_fewshot", 2, "--log_samples", "--device", "cpu"]
        results = command(
            "--model", "uspace-hf", "--model_args", args, "--tasks", ",".join(tasks), *flags
        )
        return sorted(
            (row["doc_id"], row["prompt_hash"], row["filter"]) for row in results["samples"]
        )

    assert sorted(samples("a", ",shard=0/2") + samples("b", ",shard=1/2")) == samples("whole")
    parts = Report(tmp_path / "out", tmp_path / "a", tmp_path / "b")
    rows = Report(tmp_path / "again", tmp_path / "whole").rows("items")
    assert [(r["id"], r["correct"]) for r in parts.rows("items")] == [
        (r["id"], r["correct"]) for r in rows
    ]
    assert len(rows) == 24
    assert len(load_runs(tmp_path / "a")) == 2


@pytest.mark.parametrize(
    ("shard", "cause"), [("3/3", "counted from 0"), (1, "I/N"), ("5/6", "fewer")]
)
def test_a_shard_that_cannot_be_is_refused(shard, cause, thinker, tmp_path):
    with pytest.raises(UspaceError, match=cause):
        evaluate(thinker, tmp_path, model_args={"shard": shard}, limit=4)


def test_check_and_fetch_take_a_config_and_flags_replace_its_keys(thinker, tmp_path, capsys):
    config = {"model": "uspace-hf", "model_args": {"pretrained": thinker}, "tasks": ["uspace_demo"]}
    config |= {"gen_kwargs": {"max_gen_toks": 9}, "seed": 41}
    (path := tmp_path / "run.yaml").write_text(json.dumps(config))
    assert main(["check", "--config", str(path)]) == 0
    assert "budget of 9" in capsys.readouterr().out
    words = [
        "--config",
        str(path),
        "--gen_kwargs",
        "max_gen_toks=7",
        "--seed",
        "42",
        "--log_samples",
    ]
    assert main(["check", *words, "--run"]) == 0
    output = capsys.readouterr().out
    assert "budget of 7" in output
    assert "tokur" in output
    assert "one would take" in output
    save_judge(tmp_path / "judge", ["score"])
    assert (
        main(["fetch", *words, "--add", "cocoa", "--similarity_model", str(tmp_path / "judge")])
        == 0
    )
    assert capsys.readouterr().out.count("Fetched") == 3
    assert main(["fetch", "--config", str(tmp_path / "none.yaml")]) == 1


def test_the_estimate_spans_the_real_budget_where_the_trial_cut_answers_off():
    setup = Setup(
        GenerationSettings(
            temperature=0,
            top_p=1,
            top_k=0,
            budgets={"short": 1000},
            stop_strings={},
            stop_tokens=[],
        )
    )
    cut = replace(
        make_trace(np.random.default_rng(0), "q", wrong=False, tokens=100), finish="length"
    )
    facts = trial._estimates(setup, [cut] * 4, {cut.task: 400}, 6, 0.6, 1, False)
    assert facts["whole run"].startswith("11 minutes to 110 minutes")
    assert " 0 seconds" not in facts["baselines"]
    assert "tokur" in facts["baselines"]
    assert facts["replay"].startswith("60 seconds to 10 minutes")


def test_an_apple_gpu_has_what_metal_allows_and_its_cache_is_emptied():
    figures = {"recommended_max_memory": lambda: 900, "driver_allocated_memory": lambda: 200}
    with mock.patch.multiple(
        torch.mps, empty_cache=mock.DEFAULT, is_available=lambda: True, **figures
    ) as mps:
        assert memory.free_bytes(torch.device("mps")) == 700
        memory.free_unused_memory()
    assert mps["empty_cache"].call_count == 2
