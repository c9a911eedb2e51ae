"""What lm-eval logs of our tasks is plain enough for an experiment tracker."""

import json
import os
import sys

import pytest
from driving import evaluate, run_process, traces_by_id
from places import TESTS

from lm_eval_uspace import load_answers, score


@pytest.mark.slow
def test_each_answer_is_logged_once_with_plain_named_values(thinker, tmp_path):
    results = evaluate(thinker, tmp_path, limit=40, log_samples=True)
    samples = results["samples"]["uspace_demo"]
    traces = traces_by_id(tmp_path)
    answers = load_answers(tmp_path).set_index("id")
    assert sorted(sample["doc"]["id"] for sample in samples) == sorted(traces)
    assert len({sample["status"] for sample in samples}) > 1
    for sample in samples:
        trace, row = traces[sample["doc"]["id"]], answers.loc[sample["doc"]["id"]]
        assert {type(sample[name]) for name in sample["metrics"]} <= {bool, float, str, type(None)}
        assert sample["filtered_resps"] == [trace.answer]
        assert type(sample["resps"][0][0]) is str
        assert sample["status"] == row["status"]
        if row["status"] == "scored":
            assert sample["acc"] == row["correct"]
            assert sample["ulens"] == score(trace)["ulens"]
        else:
            assert sample["acc"] is None

    table = results["results"]["uspace_demo"]
    assert not [key for key in table if key.count("_stderr") > 1]
    assert {"acc,answers", "acc_stderr,answers", "auroc_lc_stderr,ulens"} <= table.keys()


@pytest.mark.slow
def test_weights_and_biases_logs_the_results_and_the_samples(thinker, tmp_path):
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for folder in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        env[f"WANDB_{folder}"] = str(tmp_path)
    done = run_process(
        *(sys.executable, TESTS / "driving.py", "--model", "uspace-hf", "--tasks", "uspace_demo"),
        *("--model_args", f"pretrained={thinker},run_dir={tmp_path}/runs", "--limit", 20),
        *("--gen_kwargs", "max_gen_toks=16", "--output_path", tmp_path / "out", "--log_samples"),
        *("--wandb_args", "project=test"),
        env=os.environ | env,
        cwd=tmp_path,
    )
    assert "Logging to W&B failed" not in done.stderr  # lm-eval logs this, and carries on.
    (file,) = tmp_path.glob("wandb/offline-run-*/**/uspace_demo_eval_results*.table.json")
    logged = json.loads(file.read_text())
    rows = [dict(zip(logged["columns"], row, strict=True)) for row in logged["data"]]
    lengths = [len(trace.token_ids) for trace in traces_by_id(tmp_path / "runs").values()]
    assert sorted(row["length"] for row in rows) == sorted(lengths)
    assert {"status", "acc", "ulens"} <= set(logged["columns"])
