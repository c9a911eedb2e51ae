"""Against the real vLLM, so these run only on request. docs/performance.md has the command."""

import json
import os

import plain
import pytest
import tiny
import transformers as hf
from driving import evaluate, traces_by_id

from lm_eval_uspace import UspaceError, load_runs
from lm_eval_uspace.backends import vllm
from lm_eval_uspace.cli import main
from lm_eval_uspace.traces.added import added_scores
from lm_eval_uspace.traces.cell import Cell

real = pytest.mark.skipif(not os.environ.get("USPACE_TEST_VLLM"), reason="set USPACE_TEST_VLLM=1")
ARGS = {"enforce_eager": True, "enable_chunked_prefill": False, "dtype": "float32"}


def test_without_vllm_the_error_names_the_extra(thinker, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "find_spec", lambda _: None)
    with pytest.raises(UspaceError, match=r"\[vllm\]"):
        evaluate(thinker, tmp_path, model_name="uspace-vllm")


@real
def test_either_half_resumes_and_the_signals_equal_a_plain_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    model = tiny.scripted_thinker(hf.LlamaConfig(**{**tiny.SHAPE, "head_dim": 64}), poison=False)
    folder, runs = tiny.save(model, tmp_path / "model"), tmp_path / "runs"
    rows = [{"question": f"No. {i}?", "options": ["x", "y"], "answer": "A"} for i in range(24)]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    asked, child, write = [], vllm._child, Cell.write
    monkeypatch.setattr(vllm, "_child", lambda p: asked.append(len(p["requests"])) or child(p))

    def run(**args):
        task = {"tasks": ["uspace_custom"], "metadata": {"file": str(tmp_path / "q.jsonl")}}
        return evaluate(folder, runs, model_name="uspace-vllm", model_args=ARGS | args, **task)

    def stop_at_the_tenth(cell, trace, _derived):
        if len(list(cell.traces())) == 10:
            raise KeyboardInterrupt
        write(cell, trace)

    with pytest.raises(UspaceError, match="Did you mean tensor_parallel_size"):
        run(tensor_paralel_size=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Cell, "write", stop_at_the_tenth)
        run()
    # As if vLLM had been stopped with two generations to go, and one more had been cut short.
    first, second, third, *rest = runs.rglob("generated/*.json")
    first.unlink(), second.unlink(), third.write_text('{"tok')
    assert (
        len(rest) == 11 and run(max_num_seqs=4)["results"]["uspace_custom"]["scored,answers"] > 0.1
    )
    assert asked == [24, 3] and not list(runs.rglob("generated/*"))

    (saved,), traces = load_runs(runs), traces_by_id(runs).values()
    assert len(traces) == 24 and len({trace.text for trace in traces}) > 15
    for trace in traces:
        plain.assert_trace_matches(trace, model, saved.block, saved.basis)
        assert (trace.finish == "stop") == trace.text.endswith("<eos>")

    assert main(["score", str(runs), "--add", "semantic_entropy"]) == 0
    records = added_scores(saved.cells()[0])[0].records().values()
    assert asked[2:] == [10 * len(records)]
    assert any(record["values"]["semantic_entropy"] for record in records)
