"""Never pay for a token twice. Each reused run is held against a fresh one."""

import json
import shlex
import shutil
from functools import wraps
from pathlib import Path
from unittest import mock

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers as hf
from cli.test_score_command import contents
from driving import assert_same_traces, command, evaluate
from forks import run_forked
from made_runs import Report
from places import TESTS

from lm_eval_uspace import UspaceError, load_model, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.model.lens.basis import Basis
from lm_eval_uspace.sources.local import LocalSource
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.stored_scores import stored_scores

pytestmark = pytest.mark.slow

LIMIT = 24


@pytest.fixture(scope="module")
def lenses(tmp_path_factory):
    """Finished bases, so that no pass goes into a fit."""
    folder, generator = tmp_path_factory.mktemp("lenses"), torch.Generator().manual_seed(0)
    for name in "ab":
        matrix = torch.linalg.qr(torch.randn(32, 4, generator=generator))[0]
        Basis(matrix, {}).save(folder / f"{name}.safetensors")
    return [str(folder / f"{name}.safetensors") for name in "ab"]


@pytest.fixture
def go(thinker, lenses, tmp_path):
    """Runs the demo into `tmp_path / root`. Returns the run, with the forward `passes` it took."""

    def go(root="runs", model=thinker, seed=1234, limit=LIMIT, **args):
        passes, forward = [], hf.LlamaForCausalLM.forward

        @wraps(forward)
        def counting(*args, **options):
            passes.append(1)
            return forward(*args, **options)

        args = {"lens": lenses[0], "max_gen_toks": 16, **args}
        options = {"gen_kwargs": None, "bootstrap_iters": 0, "torch_random_seed": seed}
        with mock.patch.object(hf.LlamaForCausalLM, "forward", counting):
            results = evaluate(model, tmp_path / root, limit=limit, model_args=args, **options)
        (run,) = load_runs(results["config"]["uspace_runs"][0]["folder"])
        vars(run).update(passes=sum(passes), table=results["results"]["uspace_demo"])
        return run

    return go


def traces(run):
    return {trace.item_id: trace for trace in run.traces()}


def assert_as_fresh(run, fresh, *, every_token=True):
    actual, expected = traces(run), traces(fresh)
    assert run.fingerprint == fresh.fingerprint
    if every_token:
        finite = [key for key, trace in expected.items() if trace.finish != "non_finite"]
        assert_same_traces(
            {key: actual[key] for key in finite}, {key: expected[key] for key in finite}
        )
    for key, trace in expected.items():
        for name in ("text", "finish", "readout", "markers", "forced"):
            assert getattr(actual[key], name) == getattr(trace, name)
        assert score(actual[key]) == pytest.approx(score(trace), abs=1e-4, nan_ok=True)
    assert not list(run.path.rglob("generated/*"))


def forbid_generating(monkeypatch):
    monkeypatch.setattr(LocalSource, "generate", lambda *_: pytest.fail("it generated"))


def test_20_tokens_and_then_24_are_24_afresh(go, random_thinker, caplog):
    model = {"model": random_thinker, "thinking": False, "temperature": 1.0}
    first = go(**model, max_gen_toks=20)
    before = contents(first.path)
    later, fresh = go(**model, max_gen_toks=24), go("fresh", **model, max_gen_toks=24)
    assert_as_fresh(later, fresh)
    assert contents(first.path) == before
    assert later.passes < 0.6 * fresh.passes
    cut = sum(trace.finish == "length" for trace in first.traces())
    assert f"reusing {first.path}: {LIMIT - cut} copied, {cut} to continue; 0 to" in caplog.text


def test_a_marker_may_fall_in_the_continued_part(go):
    short, later = traces(go(max_gen_toks=4)), go()
    assert_as_fresh(later, go("fresh"))
    assert sum(t.markers > short[key].markers for key, t in traces(later).items()) > 5
    assert any(trace.markers and trace.finish == "length" for trace in short.values())


def test_a_smaller_budget_is_cut_and_replays_only_where_the_readout_moves(go, monkeypatch, caplog):
    fresh, whole = go("fresh", max_gen_toks=5), traces(go())
    forbid_generating(monkeypatch)
    assert_as_fresh(go(max_gen_toks=5), fresh)
    moved = sum(t.readout != whole[key].readout for key, t in traces(fresh).items())
    assert 0 < moved < LIMIT
    assert f"{LIMIT - moved} copied, {moved} to replay" in caplog.text


def test_another_block_replays(go, monkeypatch):
    fresh = go("fresh", block=1)
    go()
    forbid_generating(monkeypatch)
    assert_as_fresh(reread := go(block=1), fresh)
    assert reread.passes < fresh.passes / 3


def test_another_basis_needs_no_model_until_each_token_is_asked_for(
    go, lenses, monkeypatch, tmp_path
):
    fresh = go("fresh", lens=lenses[1])
    go()
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "loaded", property(lambda _: pytest.fail("loaded the weights")))
        rebased = go(lens=lenses[1])
    assert_as_fresh(rebased, fresh, every_token=False)
    assert "reread=True" in Report(tmp_path / "out", rebased.path).html
    forbid_generating(monkeypatch)
    assert_as_fresh(go(lens=lenses[1], reread=True), fresh)


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_of_changes_gives_the_fresh_run(go, lenses, seed):
    draw = np.random.default_rng(seed)
    for step in range(5):
        args = {"max_gen_toks": int(draw.integers(8, 15)), "block": int(draw.integers(1, 3))}
        args |= {"lens": str(draw.choice(lenses)), "limit": int(draw.integers(6, 14))}
        args |= {"think_budget": int(draw.integers(1, 6))} if draw.random() < 0.5 else {}
        assert_as_fresh(go(**args), go(f"fresh{step}", **args), every_token=False)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 7},
        {"top_p": 0.5},
        {"dtype": "bfloat16"},
        {"thinking": False},
        {"rms_norm_eps": 0.1},
    ],
)
def test_nothing_is_reused_across_what_decides_the_tokens(go, change, caplog):
    go(limit=2)
    go(limit=2, max_gen_toks=20, **change)
    assert "reusing" not in caplog.text


def test_a_damaged_source_is_left_as_it_is_and_generated_again(go, caplog):
    first = go(limit=3)
    next(first.path.glob("traces/*/*/*/*.safetensors")).write_bytes(b"half")
    before = contents(first.path)
    assert_as_fresh(go(limit=3, block=1), go("fresh", limit=3, block=1))
    assert "It is not reused" in caplog.text
    assert contents(first.path) == before


def added_values(run):
    (cell,) = run.cells()
    return {
        stored.method: {k: r["values"] for k, r in stored.records().items()}
        for stored in stored_scores(cell)
    }


def test_what_depends_only_on_the_tokens_carries_over(go, tmp_path, capsys):
    from scores.test_baselines_judges import save_judge

    save_judge(tmp_path / "judge", ["score"])
    (tmp_path / "mine.py").write_text("def mine(trace):\n    return trace.state[0]")
    first = go(max_gen_toks=8, limit=12)
    words = ["--samples", "2", "--tokur_passes", "2", "--similarity_model", str(tmp_path / "judge")]
    words += ["--add", "p_true,tokur,sentence_sar"]
    assert main(["score", str(first.path), *words, "--add", f"{tmp_path}/mine.py:mine"]) == 0
    then, reread = added_values(first), go(max_gen_toks=8, limit=12, block=1)
    del then["mine"]
    assert added_values(reread) == then
    assert list(reread.path.rglob("verdicts/careful/*"))

    longer, fresh = go(limit=12), go("fresh", limit=12)
    carried = added_values(longer)
    assert carried["p_true"] == then["p_true"]
    assert len(carried.get("sentence_sar", ())) < len(then["sentence_sar"])
    for run in (longer, fresh):
        assert main(["score", str(run.path), *words]) == 0
    for method, values in added_values(fresh).items():
        for key, expected in values.items():
            assert added_values(longer)[method][key] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "change", [{"max_gen_toks": 16}, {"max_gen_toks": 16, "block": 1}, {"block": 1}]
)
def test_killing_it_loses_only_what_was_in_flight(go, thinker, lenses, tmp_path, change):
    first, args = go(max_gen_toks=4), {"lens": lenses[0], "max_gen_toks": 4, **change}
    before = contents(first.path)
    env = {"KILLABLE_OPTIONS": json.dumps({"model_args": args, "gen_kwargs": None})}
    script = TESTS / "killable.py"
    output = run_forked(script, thinker, tmp_path / "runs", LIMIT, "SIGKILL:9", envs=[env])
    written = Path(f"{tmp_path / 'runs'}.log").read_text().split()
    assert len(written) == len(set(written)) == LIMIT
    assert "9 already done" in output
    if "block" in change:  # What was continued had been kept for its replay.
        assert "0 to continue; 0 to generate, 9 already done" in output
    assert_as_fresh(go(**args), go("fresh", **args))
    assert contents(first.path) == before


@pytest.mark.parametrize("added", [("<think>", "</think>"), ("<think>", "think")])
def test_a_forced_trace_answers_and_its_marker_enters_no_score(added, lenses, tmp_path):
    weights, words = tiny.scripted_thinker(poison=False), tiny.tokenizer(added=added)
    closing = words.encode("</think>")
    model = load_model(weights, tokenizer=words, lens=lenses[0])
    replies = model.ask([f"No. {i}?" for i in range(12)], think_budget=3, max_gen_toks=14)
    forced = [reply for reply in replies if reply.trace.forced]
    assert len(forced) > 3
    assert len(closing) == (1 if "</think>" in added else 4)
    for reply in forced:
        trace, end = reply.trace, 3 + len(closing)
        tokens = trace.token_ids.tolist()
        assert tokens[3:end] == closing
        assert trace.readout == end - 1
        assert trace.forced == range(3, end)
        logprobs, states = plain.assert_trace_matches(trace, weights, model.block, model.basis)
        chosen = [place for place in range(len(tokens)) if not 3 <= place < end]
        values = plain.signals(logprobs[chosen], [tokens[place] for place in chosen])
        expected = {
            "length": len(tokens),
            "mean_nll": -values["logprob"].mean(),
            "max_entropy": values["entropy"].max(),
            "predictive_entropy": values["entropy"].mean(),
            "self_certainty": values["mean_logprob"].mean() + np.log(tiny.VOCAB),
            "deepconf": values["top_logprob"].mean(),
            "deepconf_lowest": values["top_logprob"].mean(),
            "ulens": reply.scores["a_cone"] * values["entropy"][:3].mean(),
        }
        assert {name: reply.scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert any(reply.status == "scored" for reply in forced)


def test_forcing_starts_from_an_unforced_run_and_the_report_has_both_views(go, tmp_path, caplog):
    plain_run = go(limit=80)
    forced = go(limit=80, think_budget=3)
    assert_as_fresh(forced, go("fresh", limit=80, think_budget=3))
    assert "to continue; 0 to generate" in caplog.text
    marked = {key for key, trace in traces(forced).items() if trace.forced}
    assert forced.table["forced,answers"] == len(marked) / 80
    assert "forced,answers" not in plain_run.table

    report = Report(tmp_path / "out", forced.path)
    assert {row["id"] for row in report.rows("items", forced="1")} == marked
    for view, rows in (("own", {}), ("unforced", {"forced": "0"})):
        n = report.number("averages", "n", items=view, score="ulens", metric="auroc")
        assert n == len(report.rows("items", status="scored", **rows)) > 5
    assert Report(tmp_path / "again", report.out / "items.csv").rows("averages") == report.rows(
        "averages"
    )


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        ({"think_budget": 4, "thinking": False}, "runs without any"),
        ({"think_budget": 14}, "no room to answer"),
        ({"think_budget": 0}, "1 or more"),
    ],
)
def test_a_think_budget_that_cannot_work_is_refused(go, args, fix, tmp_path):
    with pytest.raises(UspaceError, match=fix):
        go(**args)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("as_release_0_1", [False, True])
def test_the_reports_command_continues_the_truncated_answers(
    as_release_0_1, thinker, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    Path("my q.csv").write_text(
        "question,answer\n" + "".join(f"No. {i}?,Rome\n" for i in range(30))
    )
    model = shutil.copytree(thinker, tmp_path / "it's a model").as_posix()
    command(
        "--model", "uspace-hf", "--model_args", json.dumps({"pretrained": model, "block": 1}),
        "--tasks", "uspace_custom", "--seed", "41", "--system_instruction", "Say `$HOME`.",
        "--gen_kwargs", '{"max_gen_toks": 4, "top_k": 7, "until": ["ome"]}',
        "--metadata", '{"file": "my q.csv", "grading": "careful"}',
    )  # fmt: skip
    if as_release_0_1:
        next(tmp_path.rglob("last-run.json")).unlink()
    (first,), report = load_runs("uspace_runs"), Report(tmp_path / "out", "uspace_runs")
    cut = sum(trace.finish == "length" for trace in first.traces())
    first_finding = report.text.split("## Findings")[1].split("\n- ")[1]
    assert first_finding.startswith(f"{cut} of 12 answers on uspace_custom")
    (line,) = [line for line in report.markdown.split("\n") if line.startswith("lm_eval ")]
    results = command(*shlex.split(line)[1:], limit=None)
    assert f"{12 - cut} copied, {cut} to continue; 0 to generate" in caplog.text
    assert results["config"]["uspace_runs"][0]["generation"]["budgets"]["short"] == 8


@pytest.mark.parametrize("system", [None, "Be brief.", "Think.\nBe brief."])
def test_the_reports_command_keeps_magistrals_system_instruction(system, tmp_path):
    controls = ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]", "[THINK]", "[/THINK]"]
    model = tiny.save(tiny.random_model(), tmp_path / "model", None, added=controls)
    Path(model, "SYSTEM_PROMPT.txt").write_text("Think first.")
    runs = tmp_path / "runs"
    evaluate(
        model,
        runs,
        model_args={"lens": "off", "prompt_format": "magistral"},
        limit=4,
        gen_kwargs={"max_gen_toks": 2},
        system_instruction=system,
    )
    report = Report(tmp_path / "out", runs)
    commands = [line for line in report.markdown.split("\n") if line.startswith("lm_eval ")]
    if system and "\n" in system:
        assert not commands
        assert "repeat your lm_eval command" in report.text
    else:
        assert shlex.join(["--system_instruction", system or "Think first."]) in commands[0]


def test_thinking_is_closed_as_the_template_closes_it_and_a_derailed_answer_is_not_graded(tmp_path):
    template = tiny.PLAIN_TEMPLATE + (
        "{% if add_generation_prompt %}<think>{% if enable_thinking is false %}"
        "{{ '\\n\\n' }}</think>{{ '\\n' }}{% endif %}{% endif %}"
    )
    folder = tiny.save(tiny.scripted_thinker(poison=False), tmp_path / "model", template)
    args = {"lens": "off", "think_budget": 2}
    table = evaluate(
        folder, tmp_path / "runs", model_args=args, limit=20, gen_kwargs={"max_gen_toks": 99}
    )
    (run,) = load_runs(tmp_path / "runs")
    assert run.settings.generation.closing == "\n</think>\n"
    forced = [trace for trace in run.traces() if trace.forced]
    assert {"".join(trace.pieces()[2:5]) for trace in forced} == {"\n</think>\n"}
    # After a line break this model thinks again.
    derailed = [trace for trace in forced if trace.markers > 1]
    assert len(derailed) > 5
    assert not any(trace.answer for trace in derailed)
    assert table["results"]["uspace_demo"]["scored,answers"] <= 1 - len(derailed) / 20
