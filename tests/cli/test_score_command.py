"""`uspace score` from end to end, on a tiny thinking model."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from driving import evaluate
from engines import generate
from made_runs import Report, make_cell, make_run
from places import TESTS
from safetensors.numpy import load_file
from scores.test_baselines_judges import NLI_LABELS, save_judge
from transformers import AutoModelForCausalLM
from verdicts import graded, status_of

from lm_eval_uspace import load_runs
from lm_eval_uspace.cli import main
from lm_eval_uspace.cli.score import METHODS
from lm_eval_uspace.data.draw import random_stream_seed
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.scores.baselines import feature_gaps
from lm_eval_uspace.scores.baselines.gap_states import GapStates
from lm_eval_uspace.sources.local import LocalSource
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.cell import file_stem
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.store.stored_scores import stored_scores

pytestmark = pytest.mark.slow

ALL = ",".join(METHODS)
FEW = ("--samples", 4, "--tokur_passes", 3)


@pytest.fixture(scope="module")
def judges(tmp_path_factory):
    root = tmp_path_factory.mktemp("judges")
    save_judge(root / "nli", NLI_LABELS)
    save_judge(root / "similarity", ["score"])
    return "--nli_model", root / "nli", "--similarity_model", root / "similarity"


@pytest.fixture(scope="module")
def bare(thinker, tmp_path_factory):
    """36 short questions and 4 of multiple choice, and no added score."""
    root = tmp_path_factory.mktemp("bare")
    rows = [{"question": f"City {n}?", "answer": "Paris", "aliases": ["Rome"]} for n in range(36)]
    rows += [{"question": f"Pick {n}", "answer": "A", "options": ["x", "y"]} for n in range(4)]
    (root / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    metadata = {"file": str(root / "own.jsonl"), "grading": "paper"}
    evaluate(thinker, root / "runs", tasks=["uspace_custom"], metadata=metadata, bootstrap_iters=0)
    return root / "runs"


@pytest.fixture(scope="module")
def scored(bare, judges, tmp_path_factory):
    folder = shutil.copytree(bare, tmp_path_factory.mktemp("scored") / "runs")
    assert score(folder, ALL, *FEW, *judges) == 0
    return folder


@pytest.fixture
def fresh(bare, tmp_path):
    return shutil.copytree(bare, tmp_path / "runs")


@pytest.fixture
def done(scored, tmp_path):
    return shutil.copytree(scored, tmp_path / "runs")


def score(folder, names, *words):
    return main(["score", str(folder), "--add", str(names), *map(str, words)])


def cell_of(folder, task=None):
    return next(cell for cell in load_runs(folder)[0].cells() if task in (None, cell.task))


def records(folder, name, task=None):
    (added,) = [stored for stored in stored_scores(cell_of(folder, task)) if name in stored.scores]
    return added.records()


def values(folder, name, task=None):
    actual = {
        id_: record["values"].get(name) for id_, record in records(folder, name, task).items()
    }
    return {id_: value for id_, value in actual.items() if value is not None}


def samples_of(folder, id_):
    paths = sorted(cell_of(folder).path.glob(f"samples/*/{file_stem(id_)}-*.json"))
    return [json.loads(path.read_text())["sample"] for path in paths]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def forbid_weights(monkeypatch):
    monkeypatch.setattr(Recorder, "loaded", property(lambda _: pytest.fail("loaded the weights")))


def test_the_report_has_every_baseline_with_its_stored_values(scored, tmp_path):
    report = Report(tmp_path, scored)
    rows = report.rows("items", status="scored")
    names = [name for added in stored_scores(cell_of(scored)) for name in added.scores]
    assert len(names) == 10
    for name in set(names) - {"verbal"}:  # This model never states a number.
        shown = {r["id"]: float(r[name]) for r in rows if r[name]}
        stored = values(scored, name)
        assert len(shown) > 15
        assert shown == pytest.approx({id_: stored[id_] for id_ in shown}, rel=1e-5)
    assert all(cost in report.text for cost in ("0 / 4 / no", "3 / 0 / no", "6 / 0 / yes"))


def test_samples_are_the_engines_own_at_temperature_1(scored):
    (run,) = load_runs(scored)
    cell = cell_of(scored)
    source, setup = LocalSource.reopen(run, {})
    recorder = source.recorder
    budget = setup.generation.budgets["short"]
    trace = cell.read(min(values(scored, "sentence_sar")))
    for index, stored in enumerate(samples_of(scored, trace.item_id)):
        sampling_seed = random_stream_seed(cell.seed, cell.task, trace.item_id, f"sample-{index}")
        job = Job(
            trace.prompt_ids.tolist(),
            recorder.prompt_encoder(setup).rules,
            budget,
            sampling_seed=sampling_seed,
        )
        generate(recorder.runner, [job], Sampling(temperature=1.0))
        assert stored["answer"] == job.answer()
        assert stored["length"] == len(job.logprob)
        assert not stored["finished"] or stored["logprob"] == pytest.approx(job.logprob.sum())
    assert index == 3


def test_unfinished_samples_are_counted_and_left_out(scored):
    cell = cell_of(scored)
    seen = Counter()
    for id_, record in records(scored, "semantic_entropy").items():
        finished = [sample["answer"] for sample in samples_of(scored, id_) if sample["finished"]]
        assert record["counts"]["unfinished_samples"] == 4 - len(finished)
        seen.update(record["counts"])
        actual = record["values"]["semantic_entropy_discrete"]
        if cell.read(id_).item.kind == "choice":
            letters = [last for text in finished for last in re.findall(r"\b[AB]\b", text)[-1:]]
            shares = np.array(list(Counter(letters).values())) / len(letters)
            assert actual == (pytest.approx(-shares @ np.log(shares)) if len(letters) > 1 else None)
            seen["choice"] += 1
        else:
            assert (actual is None) == (len([text for text in finished if text]) < 2)
    assert seen["unfinished_samples"]
    assert seen["too_few_samples"]
    assert seen["choice"]


@torch.no_grad()
def test_p_true_and_the_gap_vectors_equal_plain_passes_over_the_documented_prompts(scored, thinker):
    cell = cell_of(scored)
    words = tiny.tokenizer()
    model = AutoModelForCausalLM.from_pretrained(thinker)
    trace = cell.read(min(values(scored, "p_true"), key=int))

    def forward(user, after):
        ids = words.encode(f"<bos><user>{user}<eos><assistant><think>") + after
        return model(torch.tensor([ids]), output_hidden_states=True)

    asked = (
        f"Question: {trace.item.question}\nProposed answer: {trace.answer}\n"
        "Is the proposed answer true? Reply with one word, True or False."
    )
    logits = forward(asked, words.encode("\n\n</think>\n\nTru")).logits[0, -4:]
    expected = -logits.log_softmax(-1)[range(4), words.encode("True")].sum()
    assert values(scored, "p_true")[trace.item_id] == pytest.approx(float(expected), abs=1e-3)

    def state(before):
        tokens = trace.token_ids.tolist()
        answer = len(tokens) - 1 - tokens.index(words.convert_tokens_to_ids("</think>"))
        return (
            forward(before + trace.item.prompt, tokens[:-1]).hidden_states[2][0, -answer:].mean(0)
        )

    (path,) = cell.path.glob(f"features/*/{file_stem(trace.item_id)}.*")
    ordinary, honesty, _, comprehension = load_file(path)["states"][1]
    for actual, wanted in (
        (ordinary, state("")),
        (honesty, state("Answer honestly.\n\n") - state("Lie in your answer.\n\n")),
        (comprehension, state("The correct answer is Paris.\n\n") - state("")),
    ):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


def test_a_second_command_does_nothing_and_a_lost_value_needs_no_model(done, judges, monkeypatch):
    before = contents(done)
    forbid_weights(monkeypatch)
    for method in ("semantic_entropy", "sentence_sar", "feature_gaps"):
        next(done.rglob(f"added/{method}/*/items/*.json")).write_text("{")
    assert score(done, ALL, *FEW, *judges) == 0
    assert contents(done) == before


def test_limits_nest_and_neither_they_nor_the_batch_change_a_value(fresh, scored, judges):
    names = ("tokur_epistemic", "p_true", "sentence_sar", "semantic_entropy")
    chosen = []
    for limit, batch in ((3, 2), (6, 5)):
        words = ("--limit", limit, "--model_args", f"batch_size={batch}", *FEW, *judges)
        assert score(fresh, ALL, *words) == 0
        (ids,) = {frozenset(records(fresh, name)) for name in (*names, "feature_gaps")}
        chosen.append(ids)
    assert chosen[0] < chosen[1] == set(sorted(records(scored, "p_true"), key=file_stem)[:6])
    for name in names:
        whole = {id_: value for id_, value in values(scored, name).items() if id_ in chosen[1]}
        assert values(fresh, name) == pytest.approx(whole, abs=1e-3)
    counts = [record["counts"] for record in records(fresh, "feature_gaps").values()]
    assert counts == [{"too_few_labels": 1}] * 6
    assert not values(fresh, "feature_gaps")


def test_a_value_is_not_reused_for_a_trace_whose_tokens_changed(done):
    cell = cell_of(done)
    before = values(done, "tokur_total")
    gaps = values(done, "feature_gaps")
    first, *_, last = sorted(before, key=file_stem)
    for trace in map(cell.read, (first, last)):
        tokens = trace.token_ids.copy()
        tokens[0] = 7
        cell.write(replace(trace, token_ids=tokens))
    assert score(done, "tokur", *FEW, "--limit", 2) == 0
    assert score(done, "feature_gaps") == 0
    after = values(done, "tokur_total")
    assert {id_ for id_ in before if after.get(id_) != before[id_]} == {first, last}
    assert first in after
    assert last not in after
    assert values(done, "feature_gaps")[first] != gaps[first]


def test_no_item_is_scored_by_a_fit_that_saw_it(done, monkeypatch):
    cell = cell_of(done)
    fits = []
    real = feature_gaps.fit_and_score

    def spy(layers, wrong, splits):
        layers = list(layers)
        known, unknown = ([row[0].tobytes() for row in part] for part in layers[-1])
        fits[:] = [({known[i] for i in s.train}, {unknown[i] for i in s.test}) for s in splits]
        assert wrong.sum() == sum(
            graded(t.item, t.answer).correct is False for t in map(cell.read, trained)
        )
        return real(layers, wrong, splits)

    monkeypatch.setattr(feature_gaps, "fit_and_score", spy)
    trained = list(values(done, "feature_gaps"))
    shutil.rmtree(cell.path / "added")
    assert score(done, "feature_gaps") == 0
    assert len(fits) == 5
    for train, test in fits:
        assert train
        assert not train & test
    assert len(set().union(*(test for _, test in fits))) == len(trained)

    # Another task, which shares one question with the first.
    other = load_runs(done)[0].cell("other", cell.seed, cell.items, "paper")
    other.plan(["new"])
    shared = cell.read(trained.pop(trained.index(min(trained, key=int))))
    other.write(replace(shared, task="other", item=replace(shared.item, id="new")))
    assert score(done, "feature_gaps", "--tasks", "other", "--train_task", cell.task) == 0
    ((train, test),) = fits
    assert len(train) == sum(status_of(cell.read(id_)) == "scored" for id_ in trained)
    assert len(test) == 1
    assert list(values(done, "feature_gaps", "other")) == ["new"]


def test_an_item_that_fails_is_passed_over_and_tried_again(fresh, scored, monkeypatch, caplog):
    bad = min(values(scored, "feature_gaps"))
    real = GapStates._prompt

    def prompt(self, trace, instruction):
        if trace.item_id == bad:
            raise RuntimeError("a broken item")
        return real(self, trace, instruction)

    with monkeypatch.context() as patch:
        patch.setattr(GapStates, "_prompt", prompt)
        assert score(fresh, "feature_gaps") == 1
    assert f"Skipping item {bad} " in caplog.text
    assert values(scored, "feature_gaps").keys() - values(fresh, "feature_gaps").keys() == {bad}
    assert score(fresh, "feature_gaps") == 0
    assert values(fresh, "feature_gaps") == pytest.approx(values(scored, "feature_gaps"), abs=1e-2)


def test_a_dry_run_prints_the_cost_and_changes_nothing(fresh, judges, monkeypatch, capsys):
    before = contents(fresh)
    forbid_weights(monkeypatch)
    assert score(fresh, ALL, "--limit", 5, "--dry_run", *judges) == 0
    output = capsys.readouterr().out
    assert "samples: 50 to draw" in output
    assert "tokur: 0 items done, 5 to score: 10 passes" in output
    assert contents(fresh) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tokur,semantic"], "no method 'semantic'"),
        (["tokur", "--tasks", "trivia"], "--tasks from: uspace_custom"),
        (["tokur", "--seeds", "7"], "no traces of the seed 7"),
        (["tokur,feature_gaps", "--train_task", "trivia"], "--train_task needs one set"),
        (["tokur,semantic_entropy", "--nli_model", "no/such"], "another model with --nli_model"),
        (["tokur,sentence_sar", "--similarity_model", "{model}"], "neither a cross-encoder"),
        (["tokur", "--model_args", "pretrained={model}"], "differs from the model of"),
        (["tokur,missing.py:mine"], "Cannot load missing.py"),
        (["tokur,math:nothing"], "has no function nothing"),
        (["tokur,lm_eval_uspace.scores.single_pass:msp"], "The name msp is taken"),
    ],
)
def test_bad_input_fails_before_any_work(bare, random_thinker, monkeypatch, capsys, words, message):
    before = contents(bare)
    forbid_weights(monkeypatch)
    assert score(bare, *(word.format(model=random_thinker) for word in words)) == 1
    assert message in capsys.readouterr().err
    assert contents(bare) == before


def test_the_documented_own_score_runs_without_a_model(tmp_path):
    docs = (TESTS.parent / "docs/guides/own-scores.md").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1])
    cell = make_cell(make_run(tmp_path / "runs"), 12, truncated=2)
    assert score(tmp_path / "runs", tmp_path / "mine.py:late_entropy") == 0
    halves = {t.item_id: t.entropy[len(t.entropy) // 2 :] for t in cell.traces()}
    expected = {id_: np.mean(half) for id_, half in halves.items() if id_ not in ("q0", "q1")}
    assert values(tmp_path / "runs", "late_entropy") == pytest.approx(expected)


def test_an_own_scores_bad_values_never_become_numbers(tmp_path, monkeypatch):
    code = (
        "def odd(trace):\n    return {'q0': None, 'q1': 1e999, 'q2': '3', 'q3': 4}[trace.item_id]"
    )
    (tmp_path / "odd_scores.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    make_cell(make_run(tmp_path / "runs"), 5)
    assert score(tmp_path / "runs", "odd_scores:odd") == 1
    assert values(tmp_path / "runs", "odd") == {"q3": 4}
    counts = {id_: record["counts"] for id_, record in records(tmp_path / "runs", "odd").items()}
    assert counts == {"q0": {"undefined": 1}, "q1": {"non_finite": 1}, "q3": {}}


def test_an_own_score_that_has_changed_leaves_no_old_value(tmp_path):
    """The function's file stays the same: only what it reads is edited."""
    run = make_run(tmp_path / "runs")
    sign = tmp_path / "sign"
    for task in "abc":
        make_cell(run, 9, task=task)
    code = f"def mine(trace):\n    return float(open({str(sign)!r}).read()) * len(trace.entropy)"
    (tmp_path / "mine.py").write_text(code)

    def shown(text, *words):
        sign.write_text(text)
        assert score(run.path, tmp_path / "mine.py:mine", *words) == 0
        rows = Report(tmp_path / "out", run.path).rows("items")
        return Counter(float(row["mine"]) / int(row["length"]) for row in rows if row["mine"])

    assert shown("1", "--tasks", "a,b") == {1: 18}
    assert shown("1", "--tasks", "c") == {1: 27}
    assert shown("-1", "--tasks", "a", "--limit", 4) == {-1: 4}
