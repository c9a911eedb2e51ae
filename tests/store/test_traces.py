import json
import shutil
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
from driving import run_process
from hypothesis import given, settings
from hypothesis import strategies as st
from made_runs import make_cell, make_run
from places import TESTS
from verdicts import status_of

from lm_eval_uspace import UspaceError, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.draw import random_stream_seed
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.rules import RULES, Verdict
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.scores.baselines.gap_states import GapStates
from lm_eval_uspace.scores.baselines.trace_refs import choose_traces
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import DamagedTraceError, read_trace, write_trace
from lm_eval_uspace.store.verdicts import VerdictStore

FORMAT_1 = TESTS / "fixtures" / "format-1"


def make_trace(count, text="x", item_id="1", seed=0):
    random = np.random.default_rng(seed)

    def floats(*shape):
        return random.normal(size=shape).astype(np.float32)

    ids = random.integers(0, 2**31, count, dtype=np.int32)
    return Trace(
        "task", seed, Item(item_id, "choice", text, text, "A", (text,), (text, "")), ids[:5], ids,
        "stop", True, 1, max(count - 2, 0), text, np.zeros(count, np.int32), text,
        floats(count), floats(count), floats(count), floats(count), floats(count, 4),
        floats(32), 384,
    )  # fmt: skip


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(0, 300), st.text(st.characters()), st.text(), st.integers(0, 2**32), st.data())
def test_a_trace_comes_back_whole_or_not_at_all(tmp_path_factory, count, text, id_, seed, data):
    path, trace = tmp_path_factory.mktemp("trace") / "t", make_trace(count, text, id_, seed)
    write_trace(path, trace)
    back = read_trace(path)
    for field in fields(Trace):
        np.testing.assert_equal(getattr(back, field.name), getattr(trace, field.name))
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1
    for damaged in (content, path.read_bytes()[: data.draw(st.integers(0, len(content) - 1))]):
        path.write_bytes(damaged)
        with pytest.raises(DamagedTraceError):
            read_trace(path)


def test_a_token_costs_under_64_bytes(tmp_path):
    write_trace(
        tmp_path / "t", replace(make_trace(10_000), text=" word" * 10_000, answer=" word" * 10_000)
    )
    assert (tmp_path / "t").stat().st_size < 10_000 * 64


@pytest.mark.parametrize("name", ["../../../../../out", "/tmp/out", "..", "a\0b", "x" * 5000])
def test_no_id_or_task_name_leaves_the_run_folder(name, tmp_path):
    run = Run.create(
        tmp_path / "run",
        model="m",
        settings=RunSettings(basis={"source": "made"}),
        basis=np.eye(4, dtype=np.float32),
    )
    cell = run.cell(name, 0, ItemSet("", 1, 0, "", "a" * 64, False), "paper")
    cell.write(make_trace(3, item_id=name))
    assert cell.trace_path(name).resolve().is_relative_to(tmp_path / "run" / "traces")
    assert cell.read(name).item_id == name


def test_of_two_jobs_that_start_at_once_the_first_basis_stays(tmp_path):
    first = np.eye(4, dtype=np.float32)
    for basis in (first, -first):
        run = Run.create(
            tmp_path / "run", model="m", settings=RunSettings(basis={"source": "made"}), basis=basis
        )
    assert (run.basis == first).all()
    assert len(list(tmp_path.iterdir())) == 1


def test_deepconf_windows_match_a_plain_loop():
    trace = make_trace(2300)
    means = [trace.top_logprob[i : i + 2048].mean(dtype=float) for i in range(2300 - 2047)]
    got, short = score(trace), score(make_trace(50))
    assert got["deepconf_tail"] == pytest.approx(means[-1])
    assert got["deepconf_lowest"] == pytest.approx(max(means))
    assert got["deepconf_bottom10"] == pytest.approx(np.mean(sorted(means)[-25:]))
    assert short["deepconf_bottom10"] == pytest.approx(short["deepconf"])


def test_an_empty_generation_is_counted_and_never_ranked():
    trace = make_trace(0)
    assert status_of(trace) == "no_answer"
    assert np.isnan(score(trace)["ulens"])


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """Never regenerate this fixture: it stands for what users have stored."""
    (run,) = load_runs(FORMAT_1)
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    assert run.block == 2
    assert run.basis.shape == (32, 4)
    traces = {trace.item_id: trace for trace in run.traces()}
    assert traces.keys() == expected.keys()
    for key, trace in traces.items():
        then = expected[key]
        assert trace.token_ids.tolist() == then["tokens"]
        assert status_of(trace) == then["status"]
        now = {name: score(trace)[name] for name in then["scores"]}
        assert now == pytest.approx(then["scores"], nan_ok=True)
    assert main(["report", str(FORMAT_1), "--out", str(tmp_path)]) == 0
    assert "last_entropy" in (tmp_path / "items.csv").read_text()


def test_what_format_1_derived_from_its_traces_is_not_made_again(capsys):
    """Samples, added scores, gap states and vLLM's tokens, under the keys of release 0.1."""
    folder = FORMAT_1.with_name("format-1-stores")
    words = ["score", str(folder), "--add", "semantic_entropy,p_true", "--dry_run", "--samples"]
    (cell,) = load_runs(folder)[0].cells()
    cases = choose_traces(cell, None)
    assert cases
    assert main([*words, "2"]) == 0
    assert capsys.readouterr().out.count(f"{len(cases)} items done, 0 to score") == 2
    assert main([*words, "3"]) == 0
    assert f"samples: {len(cases)} to draw" in capsys.readouterr().out
    assert all(GapStates(None).has(case, with_gaps=True) for case in cases)
    trace, sampling_seed = cell.read("1"), random_stream_seed(cell.seed, cell.task, "1")
    job = Job(trace.prompt_ids.tolist(), None, 16, sampling_seed=sampling_seed)
    assert cell.artifact("generated", "1", job.key).read()["tokens"] == trace.token_ids.tolist()


def test_a_stored_verdict_serves_only_its_own_answer_gold_and_rule(tmp_path, monkeypatch):
    cell = make_cell(make_run(tmp_path), 1)
    trace = replace(cell.read("q0"), answer="It is Oman.")
    grader = Grader([cell], VerdictStore([cell.run]))
    assert grader.verdict_by_rule("paper", cell, trace, keep=True).correct
    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, replace(rule, grade=lambda *_: Verdict("again", False)))
    assert grader.verdict_by_rule("paper", cell, trace).correct
    assert grader.verdict_by_rule(
        "paper", cell, replace(trace, item=replace(trace.item, id="x"))
    ).correct
    for changed in (
        replace(trace, answer="Oman"),
        replace(trace, item=replace(trace.item, gold="x")),
        replace(trace, item=replace(trace.item, question="Where?")),
    ):
        assert grader.verdict_by_rule("paper", cell, changed).prediction == "again"
    assert not grader.verdict_by_rule("careful", cell, trace).correct
    monkeypatch.setitem(RULES, "paper", replace(RULES["paper"], version=-1))
    assert not grader.verdict_by_rule("paper", cell, trace).correct


def test_a_newer_format_is_refused(tmp_path):
    (manifest,) = shutil.copytree(FORMAT_1, tmp_path / "runs").glob("*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UspaceError, match="format 99.*Upgrade"):
        load_runs(tmp_path / "runs")


@pytest.mark.slow
def test_reading_and_reporting_import_neither_torch_nor_lm_eval(tmp_path):
    program = (
        "import sys; from lm_eval_uspace.cli import main; main(['report', *sys.argv[1:]]);"
        "print('heavy:', sorted({'torch', 'transformers', 'lm_eval'} & set(sys.modules)))"
    )
    done = run_process(sys.executable, "-c", program, FORMAT_1, "--out", tmp_path)
    assert done.stdout.rstrip().endswith("heavy: []")
