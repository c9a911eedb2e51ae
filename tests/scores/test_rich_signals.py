"""The top 20 and the hidden states that a user's score can ask for."""

import re
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import tiny
from driving import command, evaluate, traces_by_id
from engines import BLOCK, make_runner, small_chunks
from made_runs import make_trace
from places import TESTS
from stub_server import Stub, completion, entry

from lm_eval_uspace import UspaceError, load_model, load_runs, score, scorer
from lm_eval_uspace.cli import main
from lm_eval_uspace.model.engine import rich_signals
from lm_eval_uspace.scores import replayed
from lm_eval_uspace.scores.registry import all_scores
from lm_eval_uspace.scores.user_formula import UserFormula
from lm_eval_uspace.sources.chat.replay import WHY_PROMPT_UNCONFIRMED
from lm_eval_uspace.store.stored_scores import stored_scores
from lm_eval_uspace.store.trace_file import write_trace

BOTH = {"topk", "states"}
RICH_FILE = """
from lm_eval_uspace import scorer

@scorer(needs=("topk",))
def margin(trace):
    return (trace.topk_logprobs[:, 1] - trace.topk_logprobs[:, 0])[trace.chosen].mean()

@scorer(needs="states")
def drift(trace):
    return abs(trace.states[-1] - trace.states[0]).mean()
"""


def random_traces(n, shortest=4, longest=40):
    """Yield traces of random tokens, whose prompts share their start."""
    rng = np.random.default_rng(0)
    for index in range(n):
        trace = make_trace(rng, f"q{index}", wrong=False)
        prompt = [5, 6, 7, *rng.integers(5, tiny.VOCAB, rng.integers(1, 9))]
        tokens = rng.integers(5, tiny.VOCAB, rng.integers(shortest, longest + 1))
        logprob = np.zeros(len(tokens))
        yield replace(trace, prompt_ids=np.array(prompt), token_ids=tokens, logprob=logprob)


def plain_values(model, block, trace):
    """Return `margin` and `drift` from a plain transformers pass."""
    prompt, tokens = trace.prompt_ids.tolist(), trace.token_ids.tolist()
    logprobs, states = plain.forward(model, block, prompt, tokens)
    best = -np.sort(-logprobs)
    return {"margin": (best[:, 1] - best[:, 0]).mean(), "drift": abs(states[-1] - states[0]).mean()}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5", "gpt2"])
def test_both_signals_equal_a_plain_pass(family, monkeypatch):
    small_chunks(monkeypatch, 8)
    model = tiny.random_model(family)
    recorder = SimpleNamespace(forced_runner=make_runner(model))
    traces = [*random_traces(12, 16, 20), *random_traces(3, 1, 2)]
    results = dict(replayed.with_rich_signals(recorder, enumerate(traces), BOTH))
    assert len(results) == len(traces)
    for trace in results.values():
        prompt, tokens = trace.prompt_ids.tolist(), trace.token_ids.tolist()
        logprobs, states = plain.forward(model, BLOCK, prompt, tokens)
        best = -np.sort(-logprobs)[:, :20]
        np.testing.assert_allclose(trace.topk_logprobs, best, atol=1e-4)
        # Two candidates within rounding of each other may swap, so ids are compared by value.
        of_ids = np.take_along_axis(logprobs, trace.topk_ids.astype(int), axis=1)
        np.testing.assert_allclose(of_ids, best, atol=1e-4)
        np.testing.assert_allclose(trace.states, states, atol=1e-4)


def test_an_unconfirmed_template_gives_the_top_20_but_no_states():
    exec(RICH_FILE, {})
    (trace,) = random_traces(1)
    trace = replace(trace, lacks={"coordinates": WHY_PROMPT_UNCONFIRMED})
    recorder = SimpleNamespace(forced_runner=make_runner(tiny.random_model()))
    (scores,) = replayed.score_with_replay(
        recorder, [trace], [all_scores()[n] for n in ("margin", "drift")]
    )
    assert list(scores) == ["margin"]
    assert "trust_template=True" in scores.absent["drift"]


def test_memory_does_not_grow_with_the_number_of_answers(monkeypatch):
    monkeypatch.setattr(replayed, "WINDOW_TRACES", 16)
    monkeypatch.setattr(rich_signals, "MAX_STATE_BYTES", 4 * 10 * 32 * 4)  # Four answers' states.
    make_arrays = rich_signals._empty_fields
    arrays, stored_traces, counts = [], [], []

    def n_alive(references):
        return sum(reference() is not None for reference in references)

    def watched_arrays(*args):
        fields = make_arrays(*args)
        arrays.extend(weakref.ref(array) for array in fields.values())
        counts.append((n_alive(arrays), n_alive(stored_traces)))
        return fields

    def watched_traces(n):
        for trace in random_traces(n, 10, 10):
            stored_traces.append(weakref.ref(trace))
            yield trace.item_id, trace

    monkeypatch.setattr(rich_signals, "_empty_fields", watched_arrays)
    recorder = SimpleNamespace(forced_runner=make_runner(tiny.random_model()))
    n_yielded = sum(1 for _ in replayed.with_rich_signals(recorder, watched_traces(200), BOTH))
    most_arrays, most_traces = np.max(counts, axis=0)
    assert n_yielded == 200
    assert most_arrays <= 3 * (4 + 1)  # A batch, and the answer that the caller still holds.
    assert most_traces <= 16
    assert n_alive(arrays) == 0


def test_ask_and_read_give_the_scores_and_keep_no_large_array(random_thinker):
    exec(RICH_FILE, {})
    model = load_model(random_thinker)
    asked = model.ask(["Who?", "Why not?"], max_gen_toks=12)
    for reply in (*asked, model.read("Who?", "so</think>Rome")):
        expected = plain_values(tiny.random_model(), model.block, reply.trace)
        assert reply.scores["margin"] == pytest.approx(expected["margin"], abs=1e-4)
        assert reply.scores["drift"] == pytest.approx(expected["drift"], abs=1e-4)
        assert model.score(reply.trace)["drift"] == pytest.approx(expected["drift"], abs=1e-4)
        assert reply.trace.states is None
        assert reply.trace.topk_ids is None
    assert "--add drift" in score(asked[0].trace).absent["drift"]
    with pytest.raises(UspaceError, match="another dtype, block"):
        load_model(random_thinker, block=0, lens="off").score([asked[0].trace])


def test_the_documented_scores_run(random_thinker):
    for part in ("guides", "reference"):
        page = (TESTS.parent / "docs" / part / "own-scores.md").read_text(encoding="utf-8")
        exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], {})
    scores = load_model(random_thinker).read("Who?", "so</think>Rome").scores
    assert scores["late_entropy"] > 0
    assert scores["margin"] < 0
    assert scores["state_drift"] > 0


def test_the_signals_line_up_with_the_stored_ones(random_thinker):
    seen = []

    @scorer(needs=("topk", "states"))
    def spy(trace):
        seen.append(trace)

    model = load_model(random_thinker)
    model.ask("Who?", max_gen_toks=12, temperature=0)
    (trace,) = seen
    assert trace.topk_ids[:, 0].tolist() == trace.token_ids.tolist()
    np.testing.assert_allclose(trace.topk_logprobs.mean(1), trace.top_logprob, atol=1e-4)
    np.testing.assert_allclose(trace.states @ model.basis, trace.coordinates, atol=1e-4)


@pytest.mark.slow
def test_uspace_score_replays_and_stores_only_the_values(thinker, tmp_path):
    evaluate(thinker, tmp_path / "runs", limit=8)
    (tmp_path / "rich.py").write_text(RICH_FILE)
    arrays_before = {path: path.stat().st_size for path in tmp_path.rglob("*.safetensors")}
    references = f"{tmp_path}/rich.py:margin,{tmp_path}/rich.py:drift"
    assert main(["score", str(tmp_path / "runs"), "--add", references]) == 0
    assert {path: path.stat().st_size for path in tmp_path.rglob("*.safetensors")} == arrays_before
    (run,) = load_runs(tmp_path / "runs")
    traces = traces_by_id(tmp_path / "runs")
    methods = stored_scores(run.cells()[0])
    assert len(methods) == 2
    for stored in methods:
        assert stored.records().keys() == {key for key, t in traces.items() if not t.failure_status}
        for item_id, record in stored.records().items():
            expected = plain_values(tiny.scripted_thinker(), run.block, traces[item_id])
            assert record["values"][stored.method] == pytest.approx(expected[stored.method], 1e-3)


def test_a_live_completion_gives_its_own_top_20():
    seen = []

    @scorer(needs=("topk",))
    def spy(trace):
        seen.append(trace)

    entries = [entry("Par", -0.25), entry("is", -0.5)]
    score(completion(["Par", "is"], entries=entries, used=3))
    for listed in entries:
        for index, candidate in enumerate(listed["top_logprobs"]):
            candidate["id"] = 100 + index
        listed["top_logprobs"].reverse()
    score(completion(["Par", "is"], entries=entries))
    without_ids, with_ids = seen
    assert without_ids.topk_logprobs[0].tolist() == [-0.25, *(-2.25 - k for k in range(19))]
    assert np.isnan(without_ids.topk_logprobs[2]).all()  # The token was counted, but not listed.
    assert without_ids.topk_ids.tolist() == [[-1] * 20] * 3
    assert with_ids.topk_ids.tolist() == [list(range(100, 120))] * 2

    short = score(completion(["Paris", ""], entries=[entry("Paris", top=5), entry("", top=5)]))
    assert "did not give the 20 most likely" in short.absent["spy"]


def test_a_servers_run_serves_the_top_20_without_weights(tmp_path, capsys):
    (tmp_path / "rich.py").write_text(RICH_FILE)
    with Stub() as stub:
        arguments = f"base_url={stub.url},model=m,run_dir={tmp_path}/runs"
        command(
            "--model", "uspace-api", "--model_args", arguments, "--tasks", "uspace_demo", limit=3
        )
    add = ["score", str(tmp_path / "runs"), "--add"]
    assert main([*add, f"{tmp_path}/rich.py:margin"]) == 0
    (cell,) = load_runs(tmp_path / "runs")[0].cells()
    (stored,) = stored_scores(cell)
    margins = [record["values"]["margin"] for record in stored.records().values()]
    assert margins == pytest.approx([-2] * 3)

    assert main([*add, f"{tmp_path}/rich.py:drift"]) == 1
    assert "replay=WEIGHTS" in capsys.readouterr().err

    for trace in list(cell.traces()):  # As release 0.3 stored them.
        old_trace = replace(trace, topk_ids=None, topk_logprobs=None)
        write_trace(cell.trace_path(trace.item_id), old_trace)
    assert main([*add, f"{tmp_path}/rich.py:margin"]) == 1
    assert "an earlier release stored" in capsys.readouterr().err
    assert len(stored.records()) == 3


def test_a_direct_call_without_the_signal_names_the_remedy():
    def first_best(trace):
        return trace.topk_logprobs[0, 0]

    version = UserFormula(first_best, "first_best", source="a test").version
    decorated = scorer(needs=("topk",))(first_best)
    (trace,) = random_traces(1)
    with pytest.raises(UspaceError, match=r"model\.score\(trace\)"):
        decorated(trace)
    assert decorated(replace(trace, topk_logprobs=np.full((1, 20), -3.0))) == -3
    assert all_scores()["first_best"].formula.version == version
