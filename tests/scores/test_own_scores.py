"""A user's score gets the same treatment as ours: in lm-eval's table, a report, a study, a gate."""

import json
import re

import numpy as np
import plugins
import pytest
from driving import evaluate, traces_by_id
from made_runs import Report, make_cell, make_run, write_table
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, analyze, load_answers, load_gate, load_model, score, scorer
from lm_eval_uspace.analysis.columns import FORCED, NOT_SCORES, TASK_CORRECT
from lm_eval_uspace.analysis.export import TEXT_COLUMNS
from lm_eval_uspace.analysis.score_names import DISAGREEMENT, FITTED_SCORES
from lm_eval_uspace.cli import main
from lm_eval_uspace.harness.metrics import SHARES
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.scores.reserved_names import LM_EVAL_NAMES, RESERVED_NAMES
from lm_eval_uspace.sources.recorder import Recorder

PLUGIN = """
from lm_eval_uspace import scorer

@scorer(label="Text & <size>")
def text_size(trace):
    '''How many characters were written.'''
    return len(trace.text) + trace.entropy[0]

@scorer(label="Runner-up", needs=("topk",))
def runner_up(trace):
    return trace.topk_logprobs[:, 1].mean()

@scorer
def always_fails(trace):
    raise KeyError("oops")
"""
ADDED = """
from lm_eval_uspace import scorer

@scorer(label="State norm", needs=("states",))
def state_norm(trace):
    return (trace.states ** 2).sum()

def twice_length(trace):
    return 2 * len(trace.token_ids)
"""
GOOD = """
from lm_eval_uspace import scorer

@scorer(label="My label")
def mine(trace):
    return ("Rome" in trace.answer) + trace.entropy[0] / 9
"""


def uspace(*words):
    assert main([*map(str, words)]) == 0


def run_questions(model, tmp_path, limit):
    """Answer the first of 60 questions, and return lm-eval's results for the task."""
    questions = {"question": [f"No. {i}?" for i in range(60)], "answer": ["Rome"] * 60}
    metadata = {"file": str(write_table(tmp_path / "q.csv", questions))}
    options = {"tasks": ["uspace_custom"], "metadata": metadata, "limit": limit}
    return evaluate(model, tmp_path / "runs", **options)["results"]["uspace_custom"]


def auroc_in(report, name):
    rows = report.rows("items", status="scored")
    return roc_auc_score([row["correct"] == "0" for row in rows], [float(r[name]) for r in rows])


@pytest.mark.slow
def test_a_plugins_scores_are_found_by_name_everywhere(thinker, tmp_path, monkeypatch, caplog):
    site, runs = tmp_path / "site", tmp_path / "runs"
    plugins.install(monkeypatch, site, "paper", PLUGIN, {"paper": "paper"})
    plugins.install(monkeypatch, site, "broken", "1 / 0", {"lost": "broken:lost"})
    table = run_questions(thinker, tmp_path, limit=60)
    assert "always_fails has no value where its formula fails" in caplog.text
    assert "auroc,always_fails" not in table

    uspace("study", "padding", runs, "--multiples", "2", "--limit", 10)
    report = Report(tmp_path / "out", runs, figures=1)
    traces = traces_by_id(runs)
    for row in report.rows("items", status="scored"):
        trace = traces[row["id"]]
        assert float(row["text_size"]) == pytest.approx(len(trace.text) + trace.entropy[0])
    for name in ("text_size", "runner_up"):
        assert table[f"auroc,{name}"] == pytest.approx(auroc_in(report, name))
        assert report.rows("padding", score=name)
    assert report.number("padding", score="text_size") > 0.7  # It sees the filler's text.
    assert "Text &amp; &lt;size&gt;" in report.html
    assert "<size>" not in report.html
    assert "How many characters were written." in report.html
    assert "There is no always_fails: it raised KeyError" in report.text
    assert "There is no Runner-up" not in report.text

    gate_file = tmp_path / "gate.json"
    uspace("calibrate", runs, "--risk", 0.9, "--scores", "text_size,runner_up", "--out", gate_file)
    gate = load_gate(gate_file)
    model = load_model(thinker)
    prompts = [gate.prompt(f"No. {i}?") for i in range(8)]
    replies = model.ask(prompts, max_gen_toks=16)
    reply = next(reply for reply in replies if reply.status == "scored")
    assert 0 < gate.probability(reply) < 1
    reason = gate.reason(reply.trace)
    assert "no usable runner_up: the signals that runner_up needs are not stored" in reason

    with monkeypatch.context() as patch:  # Its values are stored, so the weights stay unloaded.
        patch.setattr(Recorder, "loaded", None)
        assert run_questions(thinker, tmp_path, limit=60)["auroc,runner_up"] > 0

    plugins.uninstall(site)
    assert "from paper 1.0, which is not installed" in gate.reason(reply.trace)
    assert "Runner-up" in Report(tmp_path / "later", runs).text


@pytest.mark.slow
def test_an_added_score_is_in_lm_evals_table_and_the_padding_study(thinker, tmp_path, caplog):
    runs, file = tmp_path / "runs", tmp_path / "mine.py"
    file.write_text(ADDED)
    run_questions(thinker, tmp_path, limit=20)
    uspace("score", runs, "--add", f"{file}:state_norm,{file}:twice_length")
    table = run_questions(thinker, tmp_path, limit=40)  # The new answers get values too.
    uspace("study", "padding", runs, "--multiples", "2", "--limit", 8)
    report = Report(tmp_path / "out", runs)
    assert table["auroc,twice_length"] == table["auroc,length"]
    assert table["auroc,state_norm"] == pytest.approx(auroc_in(report, "state_norm"))
    padded_length = report.number("padding", score="length")
    assert report.number("padding", score="twice_length") == padded_length
    assert report.rows("padding", score="state_norm")
    assert "State norm" in report.text
    assert not [path for path in runs.rglob("*.json") if str(file) in path.read_text()]

    file.write_text(ADDED.replace("2 * len", "-2 * len"))
    uspace("study", "padding", runs, "--multiples", "2", "--limit", 8, "--dry_run")
    assert "twice_length gets no new values here" in caplog.text
    uspace("score", runs, "--add", f"{file}:twice_length")
    report = Report(tmp_path / "out", runs)
    assert not report.rows("padding", score="twice_length")
    assert "lacks the current version of twice_length" in report.text


@pytest.mark.slow
def test_stored_values_of_another_formula_stay_apart_from_the_registered_one(tmp_path):
    make_cell(make_run(tmp_path / "runs"), 30)
    (tmp_path / "mine.py").write_text(GOOD)
    uspace("score", tmp_path / "runs", "--add", f"{tmp_path}/mine.py:mine")
    stored = load_answers(tmp_path / "runs")["mine"]

    (tmp_path / "same.py").write_text(f"# Another file.\n{GOOD}")
    exec(compile((tmp_path / "same.py").read_text(), tmp_path / "same.py", "exec"), {})
    assert [name for name in load_answers(tmp_path / "runs") if "mine" in name] == ["mine"]

    @scorer
    def mine(trace):
        return None if trace.item_id == "q0" else 5

    answers = load_answers(tmp_path / "runs")
    (tagged,) = [name for name in answers if name.startswith("mine [")]
    assert answers[tagged].tolist() == stored.tolist()
    assert answers["mine"].isna().sum() == 1
    assert set(answers["mine"].dropna()) == {5}
    assert "added under another formula" in Report(tmp_path / "out", tmp_path / "runs").text


def test_a_label_never_passes_for_another_scores(tmp_path):
    make_cell(make_run(tmp_path / "runs"), 30)

    @scorer(label="U-Lens")
    def variant(trace):
        return trace.entropy[0]

    assert "U-Lens (variant)" in Report(tmp_path / "out", tmp_path / "runs").text


@pytest.mark.slow
def test_a_gate_says_which_formula_it_lacks(tmp_path, monkeypatch, capsys, caplog):
    runs, gate_file = tmp_path / "runs", tmp_path / "gate.json"
    trace = make_cell(make_run(runs), 300, task="quiz").read("q0")
    plugins.install(monkeypatch, tmp_path / "1", "good", GOOD, {"mine": "good:mine"})
    uspace("calibrate", runs, "--risk", 0.2, "--out", gate_file)
    gate = load_gate(gate_file)
    old_scores = score(trace)
    chance = gate.probability(trace)
    assert "mine" in gate.names
    assert 0 < chance < 1, gate.reason(trace)

    plugins.uninstall(tmp_path / "1")
    assert gate.defers(trace)
    assert "needs the score mine from good 1.0, which is not installed" in gate.reason(trace)
    assert "which is not installed" in caplog.text
    assert gate.probability(score(trace) | {"mine": old_scores["mine"]}) == chance
    assert main(["apply", str(gate_file), str(runs)]) == 3
    assert "not installed" in " ".join(capsys.readouterr().out.split())

    newer = GOOD.replace("/ 9", "/ 8")
    plugins.install(monkeypatch, tmp_path / "2", "good", newer, {"mine": "good:mine"}, "2.0")
    for answer in (trace, dict(score(trace))):
        assert np.isnan(gate.probability(answer))
        assert re.search("version .* of the score mine, from good 1.0", gate.reason(answer))
    assert gate.probability(old_scores) == chance
    assert main(["apply", str(gate_file), str(runs)]) == 3

    fields = json.loads(gate_file.read_text())
    del fields["formulas"]
    gate_file.write_text(json.dumps(fields))
    with pytest.raises(UspaceError, match="has changed"):
        load_gate(gate_file)


def test_every_other_use_of_a_name_is_reserved():
    columns = {*NOT_SCORES, FORCED, TASK_CORRECT, *TEXT_COLUMNS, *FITTED_SCORES, DISAGREEMENT}
    assert columns <= RESERVED_NAMES
    assert set(SHARES) <= LM_EVAL_NAMES


def test_a_stored_label_is_shown_only_in_the_report_on_its_run(tmp_path):
    runs, file = tmp_path / "runs", tmp_path / "mine.py"
    make_cell(make_run(runs), 30)
    file.write_text(GOOD)
    uspace("score", runs, "--add", f"{file}:mine")
    SCORES.pop("mine", None)  # Only the run folder knows the label now.
    unrelated = load_answers(runs)[["correct", "length", "msp"]].rename(columns={"msp": "mine"})

    # A report's text is made when it is first shown, so both are read before either is shown.
    of_run = analyze(runs, resamples=100)
    of_frame = analyze(unrelated, resamples=100)
    assert "My label" in repr(of_run)
    assert "My label" not in repr(of_frame)
    assert re.search("^mine  ", repr(of_frame), re.MULTILINE)
