"""A real server, on request. docs/reference/servers.md has the commands that start one."""

import json
import math
import os

import pytest
import torch
from driving import command, traces_by_id

from lm_eval_uspace import score
from lm_eval_uspace.data.loading import load_items

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BEYOND_ASCII = [
    "Which Czech composer, Antonín D., wrote the New World Symphony?",
    "What is Łódź?",
    "Repeat this: 🌊 海",
    "Where is São Tomé and Príncipe?",
]


@pytest.mark.skipif(
    not os.environ.get("USPACE_TEST_SERVER"), reason="set USPACE_TEST_SERVER to a server's base_url"
)
def test_greedy_answers_and_scores_are_those_of_our_own_loop(tmp_path):
    """It must serve SmolLM2-135M-Instruct in float32 under that name."""
    items = load_items("triviaqa", data_dir=f"{os.environ['USPACE_TEST_DATA']}/benchmarks")[0]
    questions = [*BEYOND_ASCII, *(item.question for item in items[:20])]
    rows = (json.dumps({"id": n, "question": q, "answer": "x"}) for n, q in enumerate(questions))
    (tmp_path / "q.jsonl").write_text("\n".join(rows))
    torch.save({"J": {19: torch.eye(576)}}, tmp_path / "lens.pt")  # A fit would take minutes.

    def traces(model, args):
        words = ["--model", model, "--model_args", f"{args},run_dir={tmp_path / 'runs'}"]
        metadata = json.dumps({"file": str(tmp_path / "q.jsonl")})
        results = command(*words, "--tasks", "uspace_custom", "--metadata", metadata, limit=None)
        return traces_by_id(results["config"]["uspace_runs"][0]["folder"])

    server = f"base_url={os.environ['USPACE_TEST_SERVER']},model={NAME},num_concurrent=4"
    weights = f"{NAME},dtype=float32,lens={tmp_path / 'lens.pt'}"
    bare, replayed = (
        traces("uspace-api", server),
        traces("uspace-api", f"{server},replay={weights}"),
    )
    local = traces("uspace-hf", f"pretrained={weights}")
    assert len(local) == 24
    assert sum(not trace.answer.isascii() for trace in local.values()) >= 3
    gaps = []
    for key, trace in local.items():
        local_scores, server_scores = score(trace), score(bare[key])
        assert bare[key].answer == trace.answer
        assert server_scores["length"] == local_scores["length"]
        assert math.isfinite(server_scores["mean_nll"])
        assert math.isfinite(server_scores["deepconf"])
        assert score(replayed[key])["ulens"] == pytest.approx(local_scores["ulens"], abs=1e-3)
        gaps += (
            []
            if bare[key].unlisted
            else [abs(server_scores["mean_nll"] - local_scores["mean_nll"])]
        )
    print(f"{24 - len(gaps)} with unlisted tokens; largest other gap in mean_nll: {max(gaps):.5f}")
    assert max(gaps) < 0.01
