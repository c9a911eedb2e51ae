"""A new score, grading rule, source or setting is added in one place: see docs/design.md."""

import re
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
from driving import command, evaluate, traces_by_id
from lm_eval.api.registry import model_registry
from made_runs import Report, make_cell, make_run, make_trace, write_table
from places import TESTS
from sklearn.metrics import roc_auc_score

import lm_eval_uspace
from lm_eval_uspace import grade, score
from lm_eval_uspace.grading.rules import RULES, GradingRule
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.sources import SOURCES
from lm_eval_uspace.sources.source import Source
from lm_eval_uspace.store.backends import BackendInfo
from lm_eval_uspace.store.settings import GenerationSettings, Setup


@pytest.mark.slow
def test_the_score_in_the_docs_reaches_the_table_the_report_and_its_glossary(
    thinker, tmp_path, monkeypatch
):
    docs = (TESTS.parent / "docs/design.md").read_text(encoding="utf-8")
    monkeypatch.setitem(SCORES, "last_entropy", None)  # So that it goes again afterwards.
    exec(re.findall("```python\n(.*?)```", docs, re.DOTALL)[0], {})
    questions = {"question": [f"No. {i}?" for i in range(60)], "answer": ["Rome"] * 60}
    metadata = {"file": str(write_table(tmp_path / "q.csv", questions))}
    table = evaluate(thinker, tmp_path, tasks=["uspace_custom"], metadata=metadata)["results"]
    report, traces = Report(tmp_path / "out", tmp_path), traces_by_id(tmp_path)
    rows = report.rows("items", status="scored")
    expected = [traces[row["id"]].entropy[-1] for row in rows]
    assert [float(row["last_entropy"]) for row in rows] == pytest.approx(expected)
    auroc = roc_auc_score([row["correct"] == "0" for row in rows], expected)
    assert table["uspace_custom"]["auroc,last_entropy"] == pytest.approx(auroc)
    assert SCORES["last_entropy"].meaning in report.html
    assert "last_entropy" not in score(replace(traces[rows[0]["id"]], lacks={"distribution": "?"}))


def test_a_rule_reaches_grade_and_the_report(tmp_path, monkeypatch):
    monkeypatch.setitem(
        RULES, "lenient", GradingRule(lambda text, _gold: Verdict(text, True), version=1)
    )
    make_cell(make_run(tmp_path), 30)
    assert grade("triviaqa", "Rome", gold="Oslo", rule="lenient").correct
    assert (
        Report(tmp_path / "out", tmp_path, "--grading", "lenient").number("metrics", metric="acc")
        == 1
    )


class Parrot(Source):
    model, engine = "parrot", BackendInfo(name="parrot")

    def __init__(self, **_model_args):
        pass

    def setup(self, gen_kwargs, system=None):
        return Setup(
            GenerationSettings(
                temperature=0.0,
                top_p=1.0,
                top_k=0,
                budgets={"short": 9},
                stop_strings={"short": []},
                stop_tokens=[],
            )
        )

    def answer(self, setup, requests, monitor):
        for request in requests:
            trace = make_trace(np.random.default_rng(0), "", wrong=False, answer=request.item.gold)
            yield request, replace(trace, item=request.item, task=request.task, seed=request.seed)


def register_source(source_class, monkeypatch):
    name = source_class.engine.name
    module = ModuleType(f"lm_eval_uspace.sources.{name}")
    module.NewSource = source_class
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(SOURCES, name, f"{name}:NewSource")
    lm_eval_uspace.register()


def test_a_source_becomes_a_model_of_lm_eval(tmp_path, monkeypatch):
    register_source(Parrot, monkeypatch)
    assert "uspace-parrot" in model_registry
    words = ["--model", "uspace-parrot", "--model_args", f"run_dir={tmp_path}"]
    assert command(*words, "--tasks", "uspace_demo")["results"]["uspace_demo"]["acc,answers"] == 1
    assert len(Report(tmp_path / "out", tmp_path).rows("items", model="parrot")) == 12
